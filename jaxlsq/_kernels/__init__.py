"""Arithmetic on batches of small matrices, and every choice of it by shape and platform."""
