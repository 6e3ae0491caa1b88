"""The sums of unsorted groups of rows, inside a trace: no shape depends on their sizes."""

import math
from collections.abc import Callable

from .._kernels import sizes
from .._kernels.arrays import Array
from .._kernels.lazy import JaxArray, jax, jnp, lax
from .._kernels.loops import varying_like
from .._kernels.platforms import device_tuning
from .._kernels.reductions import count_codes
from .._stages import packed
from .._stages.packed import Packed, Packing, Terms
from .._stages.rows import Rows
from .._stages.spec import Spec


def group_sums(table: Rows, spec: Spec, codes: Array, groups: int) -> Packed:
    """The sums of each group, about one of its own rows. The code `groups` leaves a row out."""

    def terms_at(index: Array) -> Terms:
        return Terms.of(packed.gather(table, index), likelihood=spec.likelihood)

    n, packing = len(table.X), Packing.of(table)
    index = jnp.arange(n, dtype=jnp.int32)
    good = jnp.where(terms_at(index).w > 0, index, -1)
    last = jnp.full(groups, -1, jnp.int32).at[codes].max(good, mode="drop")
    anchor = lax.stop_gradient(jnp.where(((last >= 0) & spec.intercept)[None], terms_at(last).z, 0))

    def products(index: Array) -> Array:
        return packing.multiply(terms_at(index).factors(anchor[:, codes[index]])).T

    blank = varying_like(jnp.zeros(packing.count, table.dtype), table, codes)
    return Packed(_add_up(products, codes, groups, n, blank).T, anchor, packing)


def _add_up(
    terms: Callable[[Array], Array], codes: Array, groups: int, most: int, blank: Array
) -> Array:
    """Sum `terms(i)` by `codes[i]`, for groups of at `most` so many terms.

    Rounding grows with the length of a running sum, so a long group is dealt at random into short
    ones, whose totals are then added in the same way.
    """
    serial = sizes.SCATTER_ROWS
    if most <= serial:
        return _scatter(terms, codes, groups, blank)
    n = len(codes)
    counts = count_codes(codes, groups)
    parts, slots = (
        (counts + serial - 1) // serial,
        n // serial + groups,
    )
    ends = parts.cumsum(dtype=jnp.int32)
    deal = (_scramble(jnp.arange(n, dtype=jnp.uint32)) >> 1).astype(jnp.int32)
    slot = jnp.where(codes < groups, ends[codes] - 1 - deal % jnp.maximum(parts[codes], 1), slots)
    totals = _scatter(terms, slot, slots, blank)
    owner = count_codes(ends, slots).cumsum(dtype=jnp.int32)
    return _add_up(lambda i: totals[i], owner, groups, math.ceil(most / serial), blank)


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
    def add(totals: JaxArray, first: Array) -> tuple[Array, None]:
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
