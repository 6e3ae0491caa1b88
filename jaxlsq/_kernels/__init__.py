"""Arithmetic on batches of small matrices, for NumPy and JAX alike, and the table of sizes."""
