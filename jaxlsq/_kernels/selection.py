"""Order statistics: the largest few, the median, and places in a sorted array.

XLA's sort costs a hundred passes on the CPU, so it finds a median by a few counting passes from a
guess. Numbers that are not negative are ordered as their bits are, and XLA vectorises the
reductions of integers where it will not those of floats. So all that work is on bits.
"""

from typing import NamedTuple

import numpy as np
lazy import jax.numpy as jnp
lazy from jax import lax

from .arrays import Array, is_jax
from .loops import while_loop
from .platforms import device_tuning

# After this many passes, the search bisects even a bracket that is still open at one end.
PATIENCE = 8


class _Bracket(NamedTuple):
    """Bounds on the two middle values, which become those values."""

    passes: Array
    low: Array
    high: Array
    pivot: Array
    open: Array


def top(values: Array, count: int) -> tuple[Array, Array]:
    """The `count` largest `values` along the last axis, the largest first, and their positions."""
    if is_jax(values):
        largest, index = lax.top_k(values, count)
        return largest, index
    index = np.argsort(-values, -1, kind="stable")[..., :count]
    return np.take_along_axis(values, index, -1), index


def places_in(ordered: Array, values: Array) -> Array:
    """For each of the `values`, the first place in `ordered` whose entry is no less."""
    if not is_jax(ordered, values):
        return np.searchsorted(np.asarray(ordered), np.asarray(values))
    is_short = len(ordered).bit_length() <= device_tuning().unrolled_steps
    return jnp.searchsorted(ordered, values, method="scan_unrolled" if is_short else "scan")


def middle_values(sizes: Array, count: Array, guess: Array) -> tuple[Array, Array]:
    """The two middle values of the `count` least `sizes` `[..., n]`; equal if that is odd.

    Sizes are neither negative nor NaN, and infinite where they do not count.
    """
    if not is_jax(sizes):
        places = np.stack([np.maximum(count - 1, 0) // 2, count // 2], -1)
        middle = np.take_along_axis(np.sort(sizes, -1), places, -1)
        return middle[..., 0], middle[..., 1]
    real, integer = sizes.dtype, jnp.dtype(f"int{8 * sizes.dtype.itemsize}")
    bits, count = sizes.view(integer), count.astype(integer)
    first, second = (count + 1) // 2, count // 2 + 1
    zero, infinity = jnp.zeros((), integer), jnp.full((), jnp.inf, real).view(integer)

    def narrow(state: _Bracket) -> _Bracket:
        left = bits <= state.pivot[..., None]
        rank, below, above = lax.reduce(
            (left.astype(integer), jnp.where(left, bits, zero), jnp.where(left, infinity, bits)),
            (zero, zero, infinity),
            lambda a, b: (a[0] + b[0], lax.max(a[1], b[1]), lax.min(a[2], b[2])),
            (bits.ndim - 1,),
        )
        low = jnp.where(state.open & (rank < first), above, state.low)
        low = jnp.where(state.open & (rank == first), below, low)
        high = jnp.where(state.open & (rank >= second), below, state.high)
        high = jnp.where(state.open & (rank == second - 1), above, high)
        found = (rank == first) | (rank == second - 1) | (low >= high)

        # The sizes of residuals lie about evenly up to their median, which suggests where it is.
        # Bisection takes every third pass, and so bounds the number of passes.
        even = state.pivot.view(real) * first.astype(real) / jnp.maximum(rank, 1).astype(real)
        closed = (low > zero) & (high < infinity)
        bisect = (state.passes % 3 == 2) & (closed | (state.passes >= PATIENCE))
        pivot = jnp.clip(even.view(integer), low, high - 1)
        pivot = jnp.where(bisect, low + (high - low) // 2, pivot)
        return _Bracket(state.passes + 1, low, high, pivot, state.open & ~found)

    start = jnp.broadcast_arrays(zero, infinity, jnp.abs(guess).view(integer), count > 0)
    end = while_loop(lambda state: state.open.any(), narrow, _Bracket(jnp.int32(0), *start))
    return end.low.view(real), end.high.view(real)


def first(flags: Array) -> Array:
    """`flags` `[..., p]`, with only the first of them set."""
    return flags & (flags.cumsum(-1, dtype=np.int32) == 1)
