"""The sums of unsorted groups of rows, with no shape that depends on their sizes."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import sums
from .cholesky import FUSED_ROWS
from .problem import Problem
from .sums import Rows, Sums
from .tiling import TILE_BYTES


def group_sums(table: Problem, codes: Array, groups: int) -> Sums:
    """The sums of each group, about one of its own rows. The code `groups` leaves a row out."""
    n, p = table.X.shape
    index = jnp.arange(n, dtype=jnp.int32)
    counts = Rows.at(lax.stop_gradient(table), index).w > 0
    last = jnp.full(groups, -1, jnp.int32).at[codes].max(jnp.where(counts, index, -1), mode="drop")
    anchor = lax.stop_gradient(Rows.at(table, last).z)
    anchor = anchor if table.intercept else jnp.zeros_like(anchor)

    def terms(index: Array) -> Array:
        return Rows.at(table, index).terms(anchor[:, codes[index]]).T

    blank = jnp.zeros(sums.count(p), table.X.dtype)
    return Sums(_add_up(terms, codes, groups, n, blank).T, anchor)


def _add_up(
    terms: Callable[[Array], Array], codes: Array, groups: int, most: int, blank: Array
) -> Array:
    """Sum `terms(i)` by `codes[i]`, for groups of at `most` so many terms.

    Rounding grows with the length of a running sum, so a long group is dealt at random into short
    ones, whose totals are then added in the same way.
    """
    if most <= FUSED_ROWS:
        return _scatter(terms, codes, groups, blank)
    n = len(codes)
    sizes = jnp.zeros(groups, jnp.int32).at[codes].add(1, mode="drop")
    parts, slots = (sizes + FUSED_ROWS - 1) // FUSED_ROWS, n // FUSED_ROWS + groups
    ends = parts.cumsum(dtype=jnp.int32)
    deal = (_scramble(jnp.arange(n, dtype=jnp.uint32)) >> 1).astype(jnp.int32)
    slot = jnp.where(codes < groups, ends[codes] - 1 - deal % jnp.maximum(parts[codes], 1), slots)
    totals = _scatter(terms, slot, slots, blank)
    owner = jnp.zeros(slots, jnp.int32).at[ends].add(1, mode="drop").cumsum(dtype=jnp.int32)
    return _add_up(lambda i: totals[i], owner, groups, math.ceil(most / FUSED_ROWS), blank)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser, so that no period in the rows sends a group to a single slot."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)


def _scatter(terms: Callable[[Array], Array], codes: Array, size: int, blank: Array) -> Array:
    n = len(codes)
    steps = math.ceil(n * blank.nbytes / (TILE_BYTES // 4))
    height = math.ceil(n / steps)

    @jax.checkpoint
    def add(totals: Array, first: Array) -> tuple[Array, None]:
        index = first + jnp.arange(height, dtype=jnp.int32)
        inside = jnp.minimum(index, n - 1)
        into = jnp.where(index < n, codes[inside], size)
        return totals.at[into].add(terms(inside), mode="drop"), None

    totals = jnp.broadcast_to(blank, (size, len(blank)))
    return lax.scan(add, totals, jnp.arange(steps, dtype=jnp.int32) * height)[0]


def sorted_runs(codes: Array, groups: int) -> tuple[Array, Array, Array]:
    """An order of the rows in which each group is one run, and where each starts and stops."""
    sizes = jnp.zeros(groups, jnp.int32).at[codes].add(1, mode="drop")
    stop = sizes.cumsum(dtype=jnp.int32)
    return jnp.argsort(codes).astype(jnp.int32), stop - sizes, stop
