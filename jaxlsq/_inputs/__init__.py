"""Users' arrays, frames, labels, times and formulas, turned into numbers and names."""
