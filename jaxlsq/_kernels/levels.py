"""Move values between rows `[..., n]` and the levels `[..., size]` that their codes name."""

import math

import numpy as np
lazy import jax.numpy as jnp

from .arrays import Array, broadcast, is_jax, namespace
from .loops import while_loop
from .reductions import flat_slots

# Greater than any code, for the minimum over no rows.
NONE = np.iinfo(np.int32).max


def at_rows(values: Array, codes: Array) -> Array:
    """The value of each row's level."""
    if codes.size == codes.shape[-1]:
        return namespace(values, codes).take(values, codes.reshape(-1), -1, mode="clip")
    return namespace(values, codes).take_along_axis(values, codes, -1)


def level_sums(values: Array, codes: Array, size: int) -> Array:
    if is_jax(values, codes):
        blank, index = _scatter(values, codes, size, 0)
        return blank.at[index].add(values)
    batch, cells, values = _cells(values, codes, size)
    sums = np.bincount(cells, values, math.prod(batch) * size)
    return sums.reshape(*batch, size).astype(values.dtype, copy=False)


def level_minima(values: Array, codes: Array, size: int) -> Array:
    """Of int32 values; `NONE` for a level with no row."""
    if is_jax(values, codes):
        blank, index = _scatter(values, codes, size, NONE)
        return blank.at[index].min(values)
    batch, cells, values = _cells(values, codes, size)
    least = np.full(math.prod(batch) * size, NONE, values.dtype)
    np.minimum.at(least, cells, values)
    return least.reshape(*batch, size)


def _scatter(values: Array, codes: Array, size: int, blank: int) -> tuple[jnp.ndarray, tuple]:
    batch = broadcast(values.shape[:-1], codes.shape[:-1])
    start = jnp.full((*batch, size), blank, values.dtype)
    if codes.size == codes.shape[-1]:
        return start, (..., codes.reshape(-1))
    return start, (*jnp.indices((*batch, 1), sparse=True)[:-1], codes)


def _cells(
    values: Array, codes: Array, size: int
) -> tuple[tuple[int, ...], np.ndarray, np.ndarray]:
    """The batch; then the place of each value among the levels of all of it, and the values."""
    shape = broadcast(values.shape, codes.shape)
    if math.prod(shape[:-1]) != 1:
        codes = flat_slots(codes, shape[:-1], size)
    # `bincount` would copy a view that cannot be written to.
    whole = values if values.shape == shape else np.broadcast_to(values, shape)
    return shape[:-1], np.ravel(codes), np.ravel(whole)


def components(
    first: tuple[Array, int], second: tuple[Array, int], counts: Array | None
) -> tuple[Array, Array]:
    """The sets of levels that rows connect, for two factors given as codes and a size.

    Each level of either gets the least level of the `second` in its set, or `NONE` if it has no row
    that `counts`. Sets are joined by their roots, so the rounds grow as the logarithm of a chain.
    """
    (codes, size), (other, other_size) = first, second
    xp = namespace(codes, other, counts)

    def across(labels: Array, source: Array, target: Array, size: int) -> Array:
        rows = at_rows(labels, source)
        return level_minima(rows if counts is None else xp.where(counts, rows, NONE), target, size)

    def shortened(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return at_rows_of_own(state[0]), state[0]

    def at_rows_of_own(parent: Array) -> Array:
        return xp.take_along_axis(parent, parent, -1)

    def joined(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        roots = state[0]
        own = across(roots, other, codes, size)
        near = across(own, codes, other, other_size)
        parent = xp.minimum(roots, level_minima(near, roots, other_size))
        parent, _ = while_loop(lambda s: (s[0] != s[1]).any(), shortened, (parent, roots))
        return parent, own, near, (parent != roots).any()

    batch = broadcast(*(a.shape[:-1] for a in (codes, other, counts) if a is not None))
    roots = xp.broadcast_to(xp.arange(other_size, dtype=np.int32), (*batch, other_size))
    start = roots, xp.zeros((*batch, size), np.int32), roots, xp.ones((), bool)
    _, own, near, _ = while_loop(lambda state: state[3], joined, start)
    return own, near
