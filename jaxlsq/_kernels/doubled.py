"""Arithmetic in twice the working precision, and exact scaling by powers of two."""

from typing import Any, NamedTuple, cast

import numpy as np
lazy from jax import lax

from .arrays import Array, bitcast, is_jax, namespace


class Doubled(NamedTuple):
    """The unevaluated sum `hi + lo`."""

    hi: Array
    lo: Array

    @classmethod
    def of(cls, value: Array) -> Doubled:
        return cls(value, namespace(value).zeros_like(value))

    @classmethod
    def of_float64(cls, value: Array) -> Doubled:
        """As a pair of float32. XLA may skip a rounding, so the bits are cut off instead."""
        dropped = np.finfo(np.float64).nmant - np.finfo(np.float32).nmant
        return cls(*(part.astype(np.float32) for part in _cut(value, dropped)))

    def widened(self) -> Array:
        return self.hi.astype(np.float64) + self.lo.astype(np.float64)

    def rounded(self) -> Array:
        return self.hi + self.lo

    def normalised(self) -> Doubled:
        """The same number with `lo` under half a unit in the last place of `hi`."""
        return two_sum(self.hi, self.lo)

    def at(self, *index: Any) -> Doubled:
        return Doubled(self.hi[index], self.lo[index])

    def plus(self, other: Doubled) -> Doubled:
        hi, error = two_sum(self.hi, other.hi)
        return Doubled(hi, error + (self.lo + other.lo))

    def times(self, factor: Array) -> Doubled:
        hi, error = two_product(self.hi, factor)
        return Doubled(hi, error + self.lo * factor)

    def sum(self, axis: int) -> Doubled:
        if is_jax(self.hi):
            zero = np.zeros((), self.hi.dtype)
            return lax.reduce(self, Doubled(zero, zero), Doubled.plus, (axis % self.hi.ndim,))
        terms = Doubled(*(np.moveaxis(cast(np.ndarray, part), axis, 0) for part in self))
        while (half := len(terms.hi) // 2) > 0:
            pairs = terms.at(slice(half)).plus(terms.at(slice(half, 2 * half)))
            if len(terms.hi) % 2:
                pairs.hi[0], pairs.lo[0] = pairs.at(0).plus(terms.at(-1))
            terms = pairs
        return terms.at(0)


def two_sum(a: Array, b: Array) -> Doubled:
    """`a + b` exactly (Knuth)."""
    hi = a + b
    from_b = hi - a
    return Doubled(hi, (a - (hi - from_b)) + (b - from_b))


def two_product(a: Array, b: Array) -> Doubled:
    """`a b` to doubled precision.

    Dekker's version subtracts the rounded product, which a fused multiply-add may skip rounding.
    Here the only products are of half-length numbers: they are exact, fused or not.
    """
    (a_hi, a_lo), (b_hi, b_lo) = _halves(a), _halves(b)
    leading, middle = a_hi * b_hi, two_sum(a_hi * b_lo, a_lo * b_hi)
    hi = leading + middle.hi
    return Doubled(hi, (middle.hi - (hi - leading)) + (middle.lo + a_lo * b_lo))


def _bits(value: Array) -> Array:
    return bitcast(value, np.dtype(f"int{8 * value.dtype.itemsize}"))


def _halves(value: Array) -> Doubled:
    return _cut(value, np.finfo(value.dtype).nmant // 2 + 1)


def _cut(value: Array, dropped: int) -> Doubled:
    """`value` without its last so many bits, and those bits."""
    hi = bitcast(_bits(value) & -(1 << dropped), value.dtype)
    return Doubled(hi, value - hi)


def _normal(power: Array, info: np.finfo) -> Array:
    """`power`, kept where both its power of two and the reciprocal of that are normal numbers."""
    xp = namespace(power)
    return xp.minimum(xp.maximum(power, info.minexp), -info.minexp)


def exponent(magnitude: Array) -> Array:
    """`floor(log2(magnitude))`, kept where its power of two has a normal reciprocal; 0 for 0."""
    info = np.finfo(magnitude.dtype)
    unbiased = (_bits(magnitude) >> info.nmant) - (info.maxexp - 1)
    return namespace(magnitude).where(magnitude > 0, _normal(unbiased, info), 0)


def mantissa_and_exponent(value: Array) -> tuple[Array, Array]:
    """m in [1, 2) and e with `value = m * 2**e`, for positive normal numbers."""
    info, bits = np.finfo(value.dtype), _bits(value)
    power = (bits >> info.nmant) - (info.maxexp - 1)
    return bitcast(bits - (power << info.nmant), value.dtype), power


def is_subnormal(value: Array) -> Array:
    """By the bits, since XLA's arithmetic reads such a number as zero."""
    size = _bits(value) & np.iinfo(_bits(value).dtype).max
    return (size > 0) & (size < 1 << np.finfo(value.dtype).nmant)


def visible(value: Array) -> Array:
    """`value`, with a small normal number in place of any that XLA would read as zero."""
    if not is_jax(value):
        return value
    xp, least = namespace(value), 4 * np.finfo(value.dtype).tiny
    return xp.where(is_subnormal(value), xp.where(_bits(value) < 0, -least, least), value)


def data_times_power_of_two(value: Array, power: Array) -> Array:
    """`times_power_of_two` for the user's own numbers, which may be subnormal."""
    scaled = times_power_of_two(value, power)
    if not is_jax(value):
        return scaled
    xp, info, bits = namespace(value), np.finfo(value.dtype), _bits(value)
    steps = (bits & (1 << info.nmant) - 1).astype(value.dtype) * info.eps
    exact = times_power_of_two(xp.where(bits < 0, -steps, steps), power + info.minexp)
    return xp.where(is_subnormal(value), exact, scaled)


def times_power_of_two(value: Array, power: Array) -> Array:
    """`value * 2**power`, exact unless the result leaves the dtype's range."""
    if not is_jax(value, power) and np.size(power) == np.size(value):
        return np.ldexp(cast(np.ndarray, value), cast(np.ndarray, power))
    info = np.finfo(value.dtype)
    for part in (power >> 1, power - (power >> 1)):
        biased = _normal(part, info) + (info.maxexp - 1)
        value = value * bitcast(biased << info.nmant, value.dtype)
    return value
