"""The median, by a few counting passes from a guess. On the CPU, a sort costs a hundred passes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class _Bracket(NamedTuple):
    """Bounds on the two middle values, which become those values."""

    passes: Array
    low: Array
    high: Array
    pivot: Array
    open: Array


def middle_values(sizes: Array, count: Array, guess: Array) -> tuple[Array, Array]:
    """The two middle values of the `count` least `sizes` `[..., n]`; equal if that is odd.

    Sizes are neither negative nor NaN, and infinite where they do not count.
    """
    first, second = (count + 1) // 2, count // 2 + 1
    zero, infinity = jnp.zeros((), sizes.dtype), jnp.full((), jnp.inf, sizes.dtype)

    def narrow(state: _Bracket) -> _Bracket:
        left = sizes <= state.pivot[..., None]
        rank, below, above = lax.reduce(
            (left.astype(count.dtype), jnp.where(left, sizes, 0), jnp.where(left, jnp.inf, sizes)),
            (jnp.zeros((), count.dtype), zero, infinity),
            lambda a, b: (a[0] + b[0], _larger(a[1], b[1]), _smaller(a[2], b[2])),
            (sizes.ndim - 1,),
        )
        low = jnp.where(rank < first, above, jnp.where(rank == first, below, state.low))
        high = jnp.where(rank >= second, below, jnp.where(rank == second - 1, above, state.high))
        low, high = jnp.where(state.open, low, state.low), jnp.where(state.open, high, state.high)
        found = (rank == first) | (rank == second - 1) | (low == high)

        # The sizes of residuals lie about evenly up to their median, which suggests where it is.
        # Bisection of the bits takes every third pass, and so bounds the number of passes.
        even = state.pivot * first.astype(sizes.dtype) / jnp.maximum(rank, 1).astype(sizes.dtype)
        lower, upper = _bits(low), _bits(high)
        pivot = jnp.clip(_bits(even), lower, upper - 1)
        bisect = (state.passes % 3 == 2) & (((lower > 0) & (high < jnp.inf)) | (state.passes > 8))
        pivot = jnp.where(bisect, lower + (upper - lower) // 2, pivot)
        pivot = lax.bitcast_convert_type(pivot, sizes.dtype)
        # Subnormal numbers compare as zero, so that the bracket may not be able to close on one.
        pivot = jnp.where(pivot < high, pivot, low)
        return _Bracket(state.passes + 1, low, high, pivot, state.open & ~found)

    shape = sizes.shape[:-1]
    guess = jnp.broadcast_to(jnp.where((guess > 0) & (guess < jnp.inf), guess, 0), shape)
    low, high = jnp.broadcast_to(zero, shape), jnp.broadcast_to(infinity, shape)
    start = _Bracket(jnp.int32(0), low, high, guess, jnp.broadcast_to(count > 0, shape))
    end = lax.while_loop(lambda state: state.open.any(), narrow, start)
    return end.low, end.high


def _larger(a: Array, b: Array) -> Array:
    return lax.select(a > b, a, b)


def _smaller(a: Array, b: Array) -> Array:
    return lax.select(a < b, a, b)


def _bits(size: Array) -> Array:
    return lax.bitcast_convert_type(size, jnp.dtype(f"int{8 * size.dtype.itemsize}"))
