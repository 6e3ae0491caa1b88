"""QR of runs of consecutive rows, at a cost that grows only with the logarithm of their length.

A binary tree holds the triangles of aligned blocks of rows. A run is its two ragged ends and at
most two nodes of each level. Only the nodes under the runs that were asked for are ever factored.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, is_jax, namespace, pad
from .._kernels.doubled import visible
from .._kernels.loops import fold, while_loop
from .._kernels.platforms import device_tuning
from .._kernels.reductions import count_codes
from .._kernels.settling import update
from .._runners.threads import in_threads
from .._stages import packed
from .._stages.rows import Rows
from .._stages.triangles import Triangle, merge
from .clock import Clock


class Tree(NamedTuple):
    """A table of rows, with no batch, and the triangles of some of its blocks."""

    table: Rows
    order: Array | None  # the row of the table at each position, unless that is the position
    clock: Clock | None
    nodes: Triangle  # in a heap: node 0 is empty, and node i has the children 2i and 2i + 1
    height: Array  # of each node above the leaves

    @classmethod
    def blank(cls, table: Rows, order: Array | None, clock: Clock | None) -> Tree:
        """The tree in which no node has been factored."""
        xp, (n, p), dtype = namespace(table.X), table.X.shape, table.dtype
        k = table.Y.shape[-1]
        levels = ((n - 1) // sizes.TREE_LEAF).bit_length()
        heights = [xp.full(1 << depth, levels - depth, np.int32) for depth in range(levels + 1)]
        size = 2 << levels
        nodes = Triangle(
            xp.zeros((size, p + 2, 1 + p + k), dtype),
            xp.zeros((size, p + k), dtype),
            xp.zeros(size, np.int32),
            xp.zeros((size, k), bool),
            xp.zeros(size, dtype),
        )
        return cls(table, order, clock, nodes, xp.concatenate([heights[0], *heights]))

    def grown(self, start: Array, stop: Array) -> Tree:
        """With the nodes that serve the runs of positions `start ≤ i < stop`."""
        xp, leaves = namespace(start), len(self.height) // 2
        first, end = _whole_leaves(start, stop)
        edges = count_codes(first, leaves) - count_codes(xp.maximum(first, end), leaves)
        needed = [edges.cumsum() > 0]
        while len(needed[0]) > 1:
            needed.insert(0, needed[0].reshape(-1, 2).all(-1))
        wanted = xp.concatenate([xp.zeros(1, bool), *needed])

        def leaf(node: Array) -> Triangle:
            positions = (node - leaves)[None] * sizes.TREE_LEAF + _column(sizes.TREE_LEAF)
            return merge(self._rows(positions, self._last(node)))

        def parent(tree: Tree, node: Array) -> Triangle:
            return merge(tree._nodes(2 * node[None] + _column(2), self._last(node)))

        def add_level(nodes: Triangle, height: Array) -> Triangle:
            function = functools.partial(parent, self._replace(nodes=nodes))
            return _update(function, nodes, wanted & (self.height == height))

        nodes = _update(leaf, self.nodes, wanted & (self.height == 0))
        return self._replace(
            nodes=fold(add_level, nodes, xp.arange(1, len(needed), dtype=np.int32))
        )

    def summarise(self, start: Array, stop: Array) -> Triangle:
        """The summary of each run, with the weights that stand at its last row."""
        xp, leaf, (first, end) = namespace(start), sizes.TREE_LEAF, _whole_leaves(start, stop)
        before = start[None] + _column(leaf)
        after = xp.maximum(first, end)[None] * leaf + _column(leaf)
        before = xp.where(before < xp.minimum(first * leaf, stop)[None], before, -1)
        ends = xp.concatenate([before, xp.where(after < stop[None], after, -1)])

        def climb(state: tuple[Array, Array, Triangle]) -> tuple[Array, Array, Triangle]:
            left, right, total = state
            odd = (left < right)[None] & (xp.stack([left, right]) % 2 == 1)
            outer = self._nodes(xp.where(odd, xp.stack([left, right - 1]), 0), stop - 1)
            parts = trees.map(lambda a, b: xp.concatenate([a[None], b]), total, outer)
            return (left + 1) // 2, right // 2, merge(parts)

        leaves = len(self.height) // 2
        state = first + leaves, end + leaves, merge(self._rows(ends, stop - 1))
        return while_loop(lambda state: (state[0] < state[1]).any(), climb, state)[2]

    def _last(self, node: Array) -> Array:
        """Each node's last position, at whose time its weights stand."""
        leaves = len(self.height) // 2
        last = (((node + 1) << self.height[node]) - leaves) * sizes.TREE_LEAF - 1
        return namespace(last).clip(last, 0, len(self.table.X) - 1)

    def _rows(self, position: Array, now: Array) -> Triangle:
        xp = namespace(position)
        index = position if self.order is None else packed.take(self.order, position)
        rows = packed.gather(self.table, xp.where(position >= 0, index, -1))
        z, w, tallies = packed.Terms.of(rows, likelihood=True)
        root = xp.sqrt(w)
        root = (
            root if self.clock is None else root * self.clock.power(0.5).decay(position, now[None])
        )
        T = pad(root[..., None, None], -1, after=len(z))
        anchor, invalid = (xp.moveaxis(a, 0, -1) for a in (visible(z), tallies[2:] > 0))
        return Triangle(T, anchor, tallies[0].astype(np.int32), invalid, tallies[1])

    def _nodes(self, node: Array, now: Array) -> Triangle:
        parts = trees.map(lambda a: a[node], self.nodes)
        if self.clock is None:
            return parts
        root = self.clock.power(0.5).decay(self._last(node), now[None])
        return parts._replace(T=parts.T * root[..., None, None])


def _column(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32)[:, None]


def _whole_leaves(start: Array, stop: Array) -> tuple[Array, Array]:
    return (start + sizes.TREE_LEAF - 1) // sizes.TREE_LEAF, stop // sizes.TREE_LEAF


def _update(function: Callable[[Array], Triangle], nodes: Triangle, flags: Array) -> Triangle:
    """`nodes`, with `function(index)` in the flagged ones."""
    if is_jax(flags):
        return update(function, nodes, flags, min(device_tuning().tree_tile, len(flags)))

    def fill(index: np.ndarray) -> None:
        for whole, part in zip(nodes, function(index), strict=True):
            whole[index] = part

    flagged, size = np.flatnonzero(flags), sizes.HOST_TREE_TILE
    in_threads(fill, [flagged[first : first + size] for first in range(0, len(flagged), size)])
    return nodes
