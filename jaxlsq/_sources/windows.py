"""Every window of one table, as a source for either runner."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
lazy import jax.numpy as jnp
lazy from jax import lax

from .._kernels import sizes, trees
from .._kernels.arrays import Array, barrier, constant
from .._kernels.gram import Moments
from .._kernels.trees import static
from .._runners.buffers import Buffers
from .._runners.passes import map_stacked
from .._runners.picking import pick
from .._runners.runner import Piece, Span, Work
from .._stages.error import Summing
from .._stages.packed import Packed, Packing, take
from .._stages.rows import Origin, Rows
from .._stages.spec import Spec
from .clock import Clock
from .plan import Plan, Steps, anchored_steps, plan
from .runs import Runs
from .scans import Handover, Lanes, flattened, hand_over, places, window_sums
from .summary import Summarised
from .summed import FromTree
from .tree import Tree


def plan_scans(
    start: np.ndarray,
    packing: Packing,
    dtype: np.dtype,
    tuning: sizes.Tuning,
    *,
    decays: bool,
    may_pad: bool = False,
    group: int = 1,
) -> Plan:
    """For scans whose number is a multiple of `group`."""
    least = sizes.MIN_LANES
    most = tuning.scan_bytes // (packing.count * tuning.lane * dtype.itemsize)
    # With an odd multiple, the sums of one window do not compete for the same lines of the cache.
    most = least * (most // least | 1)

    def shape_for(count: int) -> tuple[int, int]:
        lanes = min(most, least * math.ceil(count / least))
        return group * math.ceil(count / (lanes * group)), lanes

    return plan(start, tuning.lane, shape_for, decays=decays, may_pad=may_pad)


def traced_steps(plan: Plan, table: Rows) -> Steps:
    """`anchored_steps`, inside a trace."""
    # Under `jit` the plan is a constant, on which XLA's compiler would compute for seconds.
    steps = trees.map(barrier, trees.map(jnp.asarray, plan.steps))
    return anchored_steps(plan._replace(steps=steps), constant(table))


def all_window_sums(
    table: Rows, spec: Spec, clock: Clock | None, steps: Steps, rounds: int, step: Array | None
) -> Packed:
    """`[count, windows]`, inside a trace, with derivatives.

    Each window has its `step`, unless they are the first steps in order.
    """

    def visit(scan: tuple[Steps, Handover]) -> Packed:
        return window_sums(Lanes.of(table, spec, clock, *scan), spec, rounds)

    def by_window(a: Array) -> Array:
        a = a.swapaxes(0, 1).mT.reshape(a.shape[1], -1)
        return a[:, : len(table.X)] if step is None else take(a.T, barrier(step)).T

    handed = hand_over(table, spec, clock, steps, rounds)
    return trees.map(by_window, map_stacked(visit, (steps, handed)))


@trees.register
@dataclasses.dataclass(frozen=True)
class Scans:
    """A tile of windows on the host: one problem for each step of some scans."""

    lanes: Lanes
    spec: Spec
    rounds: int = static()

    has_moments: ClassVar[bool] = True
    rereads: ClassVar[bool] = False
    is_wide: ClassVar[bool] = False

    @property
    def batch(self) -> tuple[int, ...]:
        return (self.lanes.head.size,)

    @property
    def summing(self) -> Summing:
        return Summing(self.lanes.head.shape[-2])

    def tile_size(self, work: Work) -> int:
        """One scan, whose sums are then solved while they are in the cache."""
        return math.prod(self.lanes.head.shape[1:])

    def part(self, span: Span) -> Scans:
        scan = span.start // span.size
        lanes = trees.map(lambda a: lax.dynamic_slice_in_dim(a, scan, 1), self.lanes)
        return Scans(lanes, pick(self.spec, self.batch, span), self.rounds)

    def moments(self) -> tuple[Moments, Origin | None]:
        visit = functools.partial(window_sums, spec=self.spec, rounds=self.rounds)
        sums = map_stacked(visit, self.lanes)
        # XLA would add up each sum again in every loop that reads it, and vectorise none of them.
        return trees.map(barrier, flattened(sums)).moments(self.spec)


@dataclasses.dataclass(frozen=True)
class Windows:
    """A source for the host. The window that ends at position i holds those from `start[i]` on."""

    table: Rows  # one row for each position, with contiguous arrays
    spec: Spec  # with one axis, of the problems
    start: np.ndarray
    order: np.ndarray | None  # the problem at each position, unless that is the position
    clock: Clock | None

    has_moments: ClassVar[bool] = True
    rereads: ClassVar[bool] = False
    is_wide: ClassVar[bool] = False
    in_place: ClassVar[bool] = False

    @property
    def batch(self) -> tuple[int, ...]:
        return self.start.shape

    def as_runs(self) -> Runs:
        """The same problems, each with its own rows."""
        position = np.arange(len(self.start))
        if self.order is not None:
            position[self.order] = np.arange(len(position))
        return Runs(self.table, self.spec, self.start[position], position + 1, None, self.clock)

    @property
    def features(self) -> int:
        return self.table.X.shape[-1]

    def saving(self) -> float:
        if self.spec.sides is not None:
            return 0
        each = Packing.of(self.table).count * self.table.dtype.itemsize
        return len(self.start) * each * sizes.WINDOW_WEIGHT

    def is_one_tile(self, work: Work) -> bool:
        return False

    def pieces(self, chosen: np.ndarray | None, work: Work, large: bool) -> Iterator[Piece]:
        """All the windows come from scans. Chosen ones come from their rows, or from the tree."""
        return self._scanned(large) if chosen is None else self._again(chosen, work, large)

    def _scanned(self, compiles: bool) -> Iterator[Piece]:
        table, spec, clock, tuning = self.table, self.spec, self.clock, sizes.CPU
        group = sizes.SCANS_PER_TILE if compiles else 1
        if not compiles:
            # Matrices that are not unrolled are large enough to fill the cache one scan at a time.
            width = sizes.NUMPY_SCANS if self.features <= sizes.FUSED_COLUMNS else 1
            lane = min(tuning.lane, max(len(self.start) // sizes.NUMPY_LANES, sizes.MIN_LANE_STEPS))
            tuning = tuning._replace(lane=lane, scan_bytes=width * tuning.scan_bytes)
        shape = Packing.of(table), table.dtype, tuning
        found = plan_scans(self.start, *shape, decays=clock is not None, may_pad=True, group=group)
        # Compiled code should suit any window.
        rounds = found.steps.enter.shape[1].bit_length() if compiles else found.rounds
        steps = anchored_steps(found, table)
        handed = None if found.whole else hand_over(table, spec, clock, steps, found.rounds, group)
        size = steps.enter[:group].size
        place = places(np.arange(size), steps.enter.shape)
        edges = found.step_of_row.searchsorted(
            np.arange(len(steps.enter) // group + 1, dtype=np.int32) * size
        )

        def load(number: int, problems: np.ndarray, buffers: Buffers) -> Scans:
            own = trees.map(lambda a: a[number * group : (number + 1) * group], (steps, handed))
            lanes = Lanes.of(table, spec, clock, *own)
            return Scans(lanes, pick(spec, self.batch, problems), rounds)

        for number, (first, stop) in enumerate(itertools.pairwise(edges)):
            if first < stop:
                into = slice(first, stop) if self.order is None else self.order[first:stop]
                kept = place.take(found.step_of_row[first:stop] - number * size)
                position = steps.enter[number * group : (number + 1) * group].mT.ravel().clip(0)
                problems = position if self.order is None else self.order[position]
                tile = functools.partial(load, number, problems)
                yield Piece(into, kept, problems, compiles, tile, loops=compiles)

    def _again(self, chosen: np.ndarray, work: Work, large: bool) -> Iterator[Piece]:
        runs = self.as_runs()
        lengths = (runs.stop - runs.start)[chosen]
        is_gathered = lengths <= max(sizes.SHORT_WINDOW, sizes.GATHERED_ROWS // len(chosen))
        if self.clock is not None:  # The tree holds square roots of weights, which last longer.
            is_gathered[:] = False
        if len(short := chosen[is_gathered]):
            size = int(lengths[is_gathered].sum()) * self.table.row_bytes * sizes.GATHER_WEIGHT
            yield from runs.pieces(short, work, large and size > sizes.MODEST_BYTES)
        if not len(long := chosen[~is_gathered]):
            return
        tree = Tree.blank(self.table, None, self.clock)
        source = FromTree(
            tree.grown(runs.start[long], runs.stop[long]), self.spec, runs.start, runs.stop
        )

        def load(some: np.ndarray, buffers: Buffers) -> Summarised:
            return source.part(some)

        for first in range(0, len(long), sizes.HOST_TREE_TILE):
            some = long[first : first + sizes.HOST_TREE_TILE]
            yield Piece(some, slice(None), some, False, functools.partial(load, some))
