"""How many effects are independent, which of them clusters nest, and which are set to zero.

The dummies of two factors lose one dimension for each set of levels that rows connect. With more
factors, each loses the most that it does with any one earlier factor. That is exact for two, and
for more it can only overstate the rank, and so the standard errors.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, namespace, only
from .._kernels.blocks import add
from .._kernels.levels import NONE, at_rows, components, level_minima

# The codes `[..., n]` of a factor, and its number of levels.
type Coded = tuple[Array, int]


class Count(NamedTuple):
    rank: Array  # [...]
    nested: Array  # [...]: the effects that the clusters account for
    # For each factor after the first: the `components` of the first's levels, and of its own.
    sets: tuple[tuple[Array, Array], ...]


def count(
    factors: Sequence[Coded],
    present: Sequence[Array],
    counts: Array | None,
    clusters: Sequence[Array],
) -> Count:
    """From the levels `[..., size]` that are `present`, and the rows `[..., n]` that count."""
    xp = namespace(*present)
    levels = [own.sum(-1, dtype=np.int32) for own in present]
    rank, sets = add(levels), list[tuple[Array, Array]]()
    for j, factor in enumerate(factors[1:], 1):
        found = [components(earlier, factor, counts) for earlier in factors[:j]]
        own = xp.arange(factor[1], dtype=np.int32)
        lost = ((roots == own).sum(-1, dtype=np.int32) for _, roots in found)
        rank, sets = rank - functools.reduce(xp.maximum, lost), [*sets, found[0]]

    nested = 0 * rank
    for factor, number in zip(factors, levels, strict=True):
        ways = (is_nested(factor, way, counts) for way in clusters)
        nested = nested + functools.reduce(xp.logical_or, ways, False) * (number - 1)
    return Count(rank, xp.maximum(xp.minimum(nested, rank - 1), 0), tuple(sets))


def is_nested(factor: Coded, clusters: Array, counts: Array | None) -> Array:
    """`[...]`: whether all the rows of each level lie in one cluster."""
    clusters = clusters.astype(np.int32)
    least = level_minima(clusters if counts is None else only(counts, clusters, NONE), *factor)
    differs = at_rows(least, factor[0]) != clusters
    return ~(differs if counts is None else differs & counts).any(-1)


def with_references(effects: Sequence[Array], sets: Sequence[tuple[Array, Array]]) -> list[Array]:
    """The same fit, with 0 for the first level of each later factor in each of its `sets`."""
    first, *others = effects
    xp, shifted = namespace(first), list[Array]()
    for own, (of_first, of_own) in zip(others, sets, strict=True):
        at_first, at_own = (
            xp.take_along_axis(own, only(roots != NONE, roots, 0), -1)
            for roots in (of_first, of_own)
        )
        first, shifted = first + at_first, [*shifted, own - at_own]
    return [first, *shifted]
