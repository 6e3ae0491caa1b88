"""Accuracy against multiple-precision arithmetic and NIST: `python -m benchmarks.accuracy`."""
