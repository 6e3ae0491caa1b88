"""The sums of unsorted groups of rows, inside a trace: no shape depends on their sizes."""

import math
from collections.abc import Callable
from typing import NamedTuple

lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from .._kernels import sizes
from .._kernels.arrays import Array
from .._kernels.loops import varying_like
from .._kernels.platforms import device_tuning
from .._kernels.reductions import count_codes
from .._stages import packed
from .._stages.packed import Packed, Packing, Terms
from .._stages.rows import Rows
from .._stages.spec import Spec


class Dealt(NamedTuple):
    """Where the rows of a table go, whatever basis they are taken in."""

    codes: Array  # each row's group; their count leaves it out
    anchors: Array  # for each group, the row that its sums are taken about, or −1
    slots: list[Array]  # for each round of adding, the slot that each term goes to

    @classmethod
    def of(cls, table: Rows, codes: Array, groups: int) -> Dealt:
        index = jnp.arange(len(codes), dtype=jnp.int32)
        good = jnp.where(table.is_sound(with_targets=False) & table.counts(), index, -1)
        last = jnp.full(groups, -1, jnp.int32).at[codes].max(good, mode="drop")
        return cls(codes, last, _slots(codes, groups, len(codes)))


def group_sums(table: Rows, spec: Spec, dealt: Dealt) -> Packed:
    """The sums of each group, about one of its own rows."""

    def terms_at(index: Array) -> Terms:
        return Terms.of(packed.gather(table, index), likelihood=spec.likelihood)

    (codes, last, slots), packing = dealt, Packing.of(table)
    anchor = lax.stop_gradient(jnp.where(((last >= 0) & spec.intercept)[None], terms_at(last).z, 0))

    def products(index: Array) -> Array:
        return packing.multiply_apart(terms_at(index).factors(anchor[:, codes[index]])).T

    blank = varying_like(jnp.zeros(packing.count, table.dtype), table, codes)
    counts = [len(a) for a in (*slots[1:], last)]
    totals = _scatter(products, slots[0], counts[0], blank)
    for slot, count in zip(slots[1:], counts[1:], strict=True):
        totals = jnp.broadcast_to(blank, (count, len(blank))).at[slot].add(totals, mode="drop")
    return Packed(totals.T, anchor, packing)


def _slots(codes: Array, groups: int, most: int) -> list[Array]:
    """`Dealt.slots`, for groups of at `most` so many terms.

    Rounding grows with the length of a running sum, so a long group is dealt at random into short
    ones, whose totals are then added in the same way.
    """
    serial, n = sizes.SCATTER_ROWS, len(codes)
    if most <= serial:
        return [codes]
    parts, slots = (count_codes(codes, groups) + serial - 1) // serial, n // serial + groups
    ends = parts.cumsum(dtype=jnp.int32)
    deal = (_scramble(jnp.arange(n, dtype=jnp.uint32)) >> 1).astype(jnp.int32)
    slot = jnp.where(codes < groups, ends[codes] - 1 - deal % jnp.maximum(parts[codes], 1), slots)
    owner = count_codes(ends, slots).cumsum(dtype=jnp.int32)
    return [slot, *_slots(owner, groups, math.ceil(most / serial))]


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser, so that no period in the rows sends a group to a single slot."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)


def _scatter(terms: Callable[[Array], Array], codes: Array, size: int, blank: Array) -> Array:
    n = len(codes)
    steps = math.ceil(n * blank.nbytes / device_tuning().repair_bytes)
    height = math.ceil(n / steps)

    @jax.checkpoint
    def add(totals: jax.Array, first: Array) -> tuple[Array, None]:
        index = first + jnp.arange(height, dtype=jnp.int32)
        inside = jnp.minimum(index, n - 1)
        into = jnp.where(index < n, codes[inside], size)
        return totals.at[into].add(terms(inside), mode="drop"), None

    totals = jnp.broadcast_to(blank, (size, len(blank)))
    return lax.scan(add, totals, jnp.arange(steps, dtype=jnp.int32) * height)[0]


def sorted_runs(codes: Array, groups: int) -> tuple[Array, Array, Array]:
    """An order of the rows in which each group is one run, and where each starts and stops."""
    counts = count_codes(codes, groups)
    stop = counts.cumsum(dtype=jnp.int32)
    return jnp.argsort(codes).astype(jnp.int32), stop - counts, stop
