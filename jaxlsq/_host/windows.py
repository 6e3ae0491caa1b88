"""Plan the steps in which the scans visit the rows of all windows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._solvers.windows import BLOCKS_IN_TILE, LANE, Decay, Steps
from .arrays import namespace


class Plan(NamedTuple):
    """The steps that give the windows `start[i] … i`."""

    steps: Steps  # with the number of each step's block in place of its anchor
    heads: np.ndarray  # each block's first row
    oldest: np.ndarray  # the start of that row's window
    step_of_row: np.ndarray
    rounds: int  # no block spans more than 2**rounds lanes
    whole: bool  # whether each tile holds whole blocks, and so needs no first pass


def plan(
    start: np.ndarray,
    clock: tuple[np.ndarray, float] | None,
    lanes: Callable[[int], tuple[int, int]],
) -> Plan:
    """Plan the scans for starts that never fall, with weights that halve at `ticks · rate`.

    `lanes(count)` gives the shape `(tiles, lanes)` that holds at least `count` lanes.
    """
    n = len(start)
    # A block lasts as long as its first row stays in the window.
    following, heads = np.bincount(start, minlength=n).cumsum(), [0]
    while (row := following.item(heads[-1])) < n:
        heads.append(row)
    first = np.array(heads, np.int32)
    head = first.repeat(np.diff(first, append=n))

    # Each row takes one step, and more if several rows leave before the next one enters.
    gone = np.minimum(np.append(start[1:], np.int32(n)), head) - start
    counts = np.maximum(gone, 1)
    lengths = np.add.reduceat(counts, first)
    longest, capacity = int(lengths.max()), LANE * lanes(math.ceil(lengths.sum() / LANE))[1]
    whole = gone.any() and clock is None and longest * BLOCKS_IN_TILE <= capacity
    if whole:
        ends, filled = lengths.cumsum(), 0
        while (block := ends.searchsorted(filled + capacity, "right")) < len(first):
            counts[first[block] - 1] += filled + capacity - ends[block - 1]
            filled = ends[block - 1]
    step_of_row = counts.cumsum(dtype=np.int32) - counts
    total = int(step_of_row[-1] + counts[-1])
    tiles, width = lanes(math.ceil(total / LANE))
    size = tiles * width * LANE
    counts[-1] += size - total

    enter, begins = np.full(size, -1, np.int32), np.zeros(size, bool)
    enter[step_of_row] = np.arange(n, dtype=np.int32)
    begins[step_of_row[first]] = begins[total:] = True
    lengths = np.diff(step_of_row[first], append=size)
    leave, decay = None, None
    if gone.any():
        leave = (start - step_of_row).repeat(counts) + np.arange(size, dtype=np.int32)
        leave[leave >= (start + gone).repeat(counts)] = -1
    if clock is not None:
        ticks, rate = clock

        def between(earlier: np.ndarray, later: np.ndarray) -> Any:
            return np.exp2(-rate * np.maximum(later - earlier, 0))

        now, origin = ticks.repeat(counts), ticks[first].repeat(lengths)
        decay = Decay(between(np.roll(now, 1), now), None, None)
        if leave is not None:
            decay = Decay(decay.step, between(ticks[leave], origin), between(origin, now))  # type: ignore[arg-type]
    numbers = np.arange(len(first), dtype=np.int32).repeat(lengths)
    steps = Steps(enter, leave, begins, numbers, decay)  # type: ignore[arg-type]
    steps = jax.tree.map(lambda a: a.reshape(tiles, width, LANE), steps)
    rounds = (longest // LANE + 1).bit_length()
    return Plan(steps, first, start[first], step_of_row, rounds, bool(whole))


def with_anchors(steps: Steps, heads: Any, oldest: Any, valid: Any) -> Steps:
    """`steps`, with each block anchored at a `valid` row that its first window with any holds.

    That is the block's own first row, which all its windows hold, unless it is a gap.
    """
    xp = namespace(valid)
    rank = valid.cumsum(dtype=np.int32)
    before, after = (xp.searchsorted(rank, rank[heads] + extra) for extra in (0, 1))
    inside = (rank[heads] > 0) & (before >= oldest)
    anchors = xp.where(inside, before, xp.minimum(after, len(rank) - 1)).astype(np.int32)
    return steps._replace(anchor=anchors[steps.anchor])
