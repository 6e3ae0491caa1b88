"""QR of runs of consecutive rows, at a cost that grows only with the logarithm of their length.

A binary tree holds the triangles of aligned blocks of rows. A run is its two ragged ends and at
most two nodes of each level. Only the nodes under the runs that were asked for are ever factored.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._kernels.doubled import Doubled
from .._status import Status
from .problem import Problem, Solved
from .sums import Rows
from .triangles import Triangle, merge, solve_summary

T = TypeVar("T")

# Rows in a leaf: about as many as make LAPACK's work equal to the cost of calling it.
LEAF = 16
# Triangles factored in one step of a loop: the most work that one hard run can waste.
TILE = 64


class Clock(NamedTuple):
    """A row's weight halves each time `ticks · rate` grows by one."""

    ticks: Doubled  # [rows]: doubled, so that differences are exact
    rate: Array

    def decay(self, row: Array, now: Array) -> Array:
        hi, lo = (part[now] - part[row] for part in self.ticks)
        return jnp.exp2(-jnp.maximum(hi + lo, 0) * self.rate)


class Tree(NamedTuple):
    """A table of rows, with one target and no batch, and the triangles of some of its blocks."""

    table: Problem
    order: Array | None  # the row of the table at each position, unless that is the position
    clock: Clock | None
    nodes: Triangle  # in a heap: node 0 is empty, and node i has the children 2i and 2i + 1
    last: Array  # each node's last position, at whose time its weights stand

    @classmethod
    def over(
        cls, table: Problem, order: Array | None, clock: Clock | None, start: Array, stop: Array
    ) -> "Tree":
        """The tree that serves the runs of positions `start ≤ i < stop`."""
        (n, p), dtype = table.X.shape, table.X.dtype
        levels = ((n - 1) // LEAF).bit_length()
        leaves = 1 << levels
        first, end = _whole_leaves(start, stop)
        edges = (
            jnp.zeros(leaves + 1, jnp.int32).at[first].add(1).at[jnp.maximum(first, end)].add(-1)
        )
        needed = [edges.cumsum()[:-1] > 0]
        for _ in range(levels):
            needed.insert(0, needed[0].reshape(-1, 2).all(-1))
        wanted = jnp.concatenate([jnp.zeros(1, bool), *needed])

        size = 2 * leaves
        index = jnp.arange(size, dtype=jnp.int32)
        height = levels - (31 - lax.clz(jnp.maximum(index, 1)))
        last = jnp.clip((((index + 1) << height) - leaves) * LEAF - 1, 0, n - 1)
        empty = Triangle(
            jnp.zeros((size, p + 2, p + 2), dtype),
            jnp.zeros((size, p + 1), dtype),
            jnp.zeros(size, jnp.int32),
            jnp.zeros(size, bool),
        )
        tree = cls(table, order, clock, empty, last)

        def leaf(_: Triangle, node: Array) -> Triangle:
            return merge(tree._rows((node - leaves) * LEAF + _column(LEAF), last[node]))

        def parent(nodes: Triangle, node: Array) -> Triangle:
            return merge(tree._replace(nodes=nodes)._nodes(2 * node + _column(2), last[node]))

        def level(up: Array, nodes: Triangle) -> Triangle:
            return _update(parent, nodes, wanted & (height == up))

        nodes = _update(leaf, empty, wanted & (height == 0))
        return tree._replace(nodes=lax.fori_loop(1, levels + 1, level, nodes))

    def summarise(self, start: Array, stop: Array) -> Triangle:
        """The summary of each run, with the weights that stand at its last row."""
        first, end = _whole_leaves(start, stop)
        before, after = start + _column(LEAF), jnp.maximum(first, end) * LEAF + _column(LEAF)
        before = jnp.where(before < jnp.minimum(first * LEAF, stop), before, -1)
        ends = jnp.concatenate([before, jnp.where(after < stop, after, -1)])

        def climb(state: tuple[Array, Array, Triangle]) -> tuple[Array, Array, Triangle]:
            left, right, total = state
            odd = (left < right) & (jnp.stack([left, right]) % 2 == 1)
            outer = self._nodes(jnp.where(odd, jnp.stack([left, right - 1]), 0), stop - 1)
            parts = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), total, outer)
            return (left + 1) // 2, right // 2, merge(parts)

        leaves = len(self.last) // 2
        state = first + leaves, end + leaves, merge(self._rows(ends, stop - 1))
        return lax.while_loop(lambda state: (state[0] < state[1]).any(), climb, state)[2]

    def _rows(self, position: Array, now: Array) -> Triangle:
        index = position if self.order is None else self.order[position]
        z, w, (counted, bad, _) = Rows.at(self.table, jnp.where(position >= 0, index, -1))
        if self.clock is not None:
            w *= self.clock.decay(position, now)
        T = jnp.pad(jnp.sqrt(w)[..., None, None], [(0, 0)] * (w.ndim + 1) + [(0, len(z))])
        return Triangle(T, jnp.moveaxis(z, 0, -1), counted.astype(jnp.int32), bad > 0)

    def _nodes(self, node: Array, now: Array) -> Triangle:
        parts = jax.tree.map(lambda a: a[node], self.nodes)
        if self.clock is None:
            return parts
        decay = self.clock.decay(self.last[node], now)
        return parts._replace(T=parts.T * jnp.sqrt(decay)[..., None, None])


def _column(count: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32)[:, None]


def _whole_leaves(start: Array, stop: Array) -> tuple[Array, Array]:
    return (start + LEAF - 1) // LEAF, stop // LEAF


def _update(function: Callable[[T, Array], T], state: T, flagged: Array) -> T:
    """Replace the flagged entries of `state` by `function(state, index)`, a tile at a time."""
    queue = jnp.flatnonzero(flagged, size=len(flagged)).astype(jnp.int32)
    total, size = flagged.sum(dtype=jnp.int32), min(TILE, len(flagged))

    def step(carry: tuple[Array, T]) -> tuple[Array, T]:
        done, state = carry
        index = queue[jnp.minimum(done + jnp.arange(size, dtype=jnp.int32), total - 1)]
        new = function(state, index)
        return done + size, jax.tree.map(lambda a, b: a.at[index].set(b), state, new)

    return lax.while_loop(lambda carry: carry[0] < total, step, (jnp.int32(0), state))[1]


def repair_runs(
    problem: Problem,
    solved: Solved,
    runs: Callable[[], tuple[Array | None, Array, Array]],
    clock: Clock | None,
    always_svd: bool | None,
) -> Solved:
    """Solve again by QR the runs of a table that are ILL_CONDITIONED in `solved`.

    `runs` gives the order of the rows and each problem's start and stop, and is called only if
    there is work. `problem.ridge` has one entry, or one for each run. With `always_svd` True or
    False, in place of None, all runs that have not failed are solved again.
    """
    problem, status = lax.stop_gradient(problem), solved[1].status[:, 0]
    flagged = status == Status.ILL_CONDITIONED.value
    if always_svd is not None:
        flagged = status < Status.TOO_FEW_ROWS.value

    def repair() -> Solved:
        order, start, stop = runs()
        tree = Tree.over(problem, order, clock, start, jnp.where(flagged, stop, start))

        def solve(_: Solved, index: Array) -> Solved:
            ridge = problem.ridge
            ridge = ridge if ridge is None or len(ridge) == 1 else ridge[index]
            summary = tree.summarise(start[index], stop[index])
            return solve_summary(summary, problem.replace(ridge=ridge), bool(always_svd))

        return _update(solve, solved, flagged)

    return lax.cond(flagged.any(), repair, lambda: solved)
