"""Sums whose rounding does not grow with their length, sums by code, and moving sums."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from . import sizes
from .arrays import Array, broadcast, is_jax, join, pad
from .doubled import mantissa_and_exponent
from .platforms import device_tuning


def sums(terms: Sequence[Array]) -> list[Array]:
    """Sum each term over its last axis, reading their common inputs as few times as possible."""
    if not is_jax(*terms):
        return [term.sum(-1) for term in terms]
    return _reduce_together(terms, operator.add, 0)


def column_maxima(parts: Sequence[Array]) -> list[Array]:
    """The largest entry of each column of each part `[..., n, p]`. None of them may be NaN."""
    p = parts[0].shape[-1]
    is_fused = p <= sizes.FUSED_COLUMNS and parts[0].size >= p * sizes.MIN_FUSED_ROWS
    if not (is_jax(*parts) and is_fused):
        return [part.max(-2) for part in parts]
    columns = [part[..., j] for part in parts for j in range(p)]
    found = _reduce_together(columns, lambda a, b: jnp.where(a > b, a, b), -np.inf)
    return [jnp.stack(found[start : start + p], -1) for start in range(0, len(found), p)]


def _reduce_together(
    terms: Sequence[Array], combine: Callable[[Array, Array], Array], start: float
) -> list[Array]:
    terms = jnp.broadcast_arrays(*terms)
    size = math.ceil(len(terms) / math.ceil(len(terms) / device_tuning().sums_per_pass))
    totals: list[Array] = []
    for first in range(0, len(terms), size):
        group = tuple(terms[first : first + size])
        starts = tuple(np.array(start, term.dtype) for term in group)
        totals += lax.reduce(
            group, starts, lambda a, b: tuple(map(combine, a, b, strict=True)), (group[0].ndim - 1,)
        )
    return totals


def add_blocks(parts: Array) -> Array:
    """The sum over the first axis of the sums of blocks of rows."""
    if len(parts) == 1:
        return parts[0]
    if is_jax(parts):
        # The barrier keeps XLA from merging the blocks of a matrix product into one long sum.
        return lax.optimization_barrier(parts).sum(0, parts.dtype)
    # NumPy adds in pairs only along the last axis.
    half = len(parts) // 2
    pairs = parts[:half] + parts[half : 2 * half]
    if len(parts) % 2:
        pairs = np.concatenate([pairs, parts[-1:]])
    return add_blocks(pairs)


def sum_of_logs(w: Array) -> Array:
    """`Σ log w` over the last axis, for positive and finite w."""
    if not is_jax(w):
        return np.log(w).sum(-1)
    # XLA's logarithm of each entry would cost as much as a fit, so mantissas are multiplied first.
    count = max(math.ceil(w.shape[-1] / sizes.MANTISSA_BLOCK), 1)
    size = math.ceil(w.shape[-1] / count)
    padding = [(0, 0)] * (w.ndim - 1) + [(0, count * size - w.shape[-1])]
    blocks = jnp.pad(w, padding, constant_values=1).reshape(*w.shape[:-1], count, size)
    mantissa, power = mantissa_and_exponent(blocks)
    product, power = lax.reduce(
        (mantissa, power),
        (np.ones((), w.dtype), np.zeros((), power.dtype)),
        lambda a, b: (a[0] * b[0], a[1] + b[1]),
        (w.ndim,),
    )
    return (jnp.log(product) + math.log(2) * power.astype(w.dtype)).sum(-1)


def count_codes(codes: Array, bound: int) -> Array:
    """How often each of `0 … bound − 1` occurs among `codes`, which are not negative."""
    if is_jax(codes):
        return jnp.zeros(bound, jnp.int32).at[codes].add(1, mode="drop")
    return np.bincount(codes, minlength=bound)[:bound].astype(np.int32)


class SumsByCode:
    """For each code under `bound`, the sums of the rows that have it, added a part at a time.

    NumPy adds in place, so that a part costs nothing for the codes that it lacks, and in float64,
    since it adds one row after another.
    """

    def __init__(self, bound: int) -> None:
        self.bound = bound
        self._totals: Any = None  # [c, ..., bound] for NumPy, and [..., bound, c] for JAX

    def add(self, blocks: Sequence[Array], codes: Array) -> None:
        """`blocks` `[..., c, n]` are the columns of the rows, whose `codes` are `[..., n]`."""
        if is_jax(*blocks):
            own = _scattered(join(blocks, -2, core=2).mT, codes, self.bound)
            self._totals = own if self._totals is None else self._totals + own
            return
        columns = [block[..., j, :] for block in blocks for j in range(block.shape[-2])]
        shape = broadcast(codes.shape, *(column.shape for column in columns))
        if self._totals is None:
            self._totals = np.zeros((len(columns), *shape[:-1], self.bound))
        slots = flat_slots(codes, shape[:-1], self.bound)
        for total, column in zip(self._totals, columns, strict=True):
            terms = np.broadcast_to(column.astype(total.dtype, copy=False), shape)
            np.add.at(total.reshape(-1), slots, terms.ravel())

    def totals(self, dtype: np.dtype) -> Array:
        """`[..., c, bound]`."""
        if is_jax(self._totals):
            return self._totals.mT
        return np.moveaxis(self._totals.astype(dtype, copy=False), 0, -2)


def flat_slots(codes: Array, batch: tuple[int, ...], bound: int) -> np.ndarray:
    """Where each of the `codes` `[..., n]` falls in a flattened array `[*batch, bound]`."""
    return np.ravel(codes + bound * np.arange(math.prod(batch)).reshape(*batch, 1))


def ranks(codes: np.ndarray, axis: int) -> np.ndarray:
    """The distinct `codes` along `axis`, numbered from 0 in their order."""
    order, found = codes.argsort(axis), np.empty(codes.shape, np.int32)
    ordered = np.take_along_axis(codes, order, axis)
    is_fresh = np.diff(ordered, axis=axis, prepend=ordered.take([0], axis)) != 0
    np.put_along_axis(found, order, is_fresh.cumsum(axis, dtype=np.int32), axis)
    return found


def _scattered(columns: Array, codes: Array, bound: int) -> Array:
    """`[..., bound, q]`: the sums of the rows of `columns` `[..., n, q]` that have each code."""
    *batch, _, q = columns.shape
    if codes.ndim == 1:
        return jnp.zeros((*batch, bound, q), columns.dtype).at[..., codes, :].add(columns)
    if len(codes) == 1:
        return jax.vmap(lambda a: _scattered(a, codes[0], bound))(columns)
    return jax.vmap(lambda a, c: _scattered(a, c, bound))(columns, codes)


def moving_sums(rows: Array, width: int) -> Array:
    """`[..., n + width − 1, q]`: the sums of all runs of `width` rows, with zeros past the ends.

    Runs are doubled in length, so the cost grows with `log(width)`, and nothing is subtracted.
    """
    total, length = rows, 1
    for digit in bin(width)[3:]:
        total, length = pad(total, -2, after=length) + pad(total, -2, before=length), 2 * length
        if digit == "1":
            total, length = pad(total, -2, after=1) + pad(rows, -2, before=length), length + 1
    return total
