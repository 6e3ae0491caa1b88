"""Speed and accuracy measurements, run from the checkout with `python -m benchmarks`."""
