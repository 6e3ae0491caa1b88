"""Telling numbers from the NaN that stands for an undefined statistic."""

from .._kernels.arrays import Array, only


def not_negative(values: Array) -> Array:
    """`values >= 0`, but false for NaN. XLA assumes that the plain test holds for any square."""
    return (values >= 0) & (values == values)


def product(defined: Array | bool, first: Array, second: Array) -> Array:
    """Two sizes multiplied, where `defined`. Neither sends NaN to the other's gradient."""
    defined = defined & not_negative(first) & not_negative(second)
    return only(defined, first) * only(defined, second)
