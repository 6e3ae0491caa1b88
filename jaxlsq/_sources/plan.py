"""Plan the steps in which the scans visit the rows of all windows.

With windows of four rows, the blocks begin at rows 0, 4, 8 and so on:

    row      0 1 2 3 | 4 5 6 7 | 8
    enters   0 1 2 3 | 4 5 6 7 | 8
    leaves   - - - - | 1 2 3 - | 5

The window that ends at row 5 is the rows that have entered since its block began, 4 and 5, and
those that leave from its step to the end of the block, 2 and 3.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, namespace
from .._kernels.selection import places_in
from .._stages.rows import Rows


class Times(NamedTuple):
    """For each step, the rows at whose times its weights stand."""

    now: Array
    previous: Array  # that of the step before
    block: Array  # the block's first row


class Steps(NamedTuple):
    """Arrays `[scans, lanes, lane]`, or one scan of them. The row −1 is none."""

    enter: Array  # the row that enters, whose window this step gives
    leave: Array | None  # the oldest row of the suffix; None if no row ever leaves
    head: Array  # whether a block begins
    anchor: Array  # the row that the block's sums are taken about
    times: Times | None  # None unless weights decay


class Plan(NamedTuple):
    """The steps that give the windows `start[i] … i`."""

    steps: Steps  # with the number of each step's block in place of its anchor
    heads: np.ndarray  # each block's first row
    oldest: np.ndarray  # the start of that row's window
    step_of_row: np.ndarray
    rounds: int  # no block spans more than 2**rounds lanes
    whole: bool  # whether each scan holds whole blocks, and so needs no first pass


def plan(
    start: np.ndarray,
    lane: int,
    shape_for: Callable[[int], tuple[int, int]],
    *,
    decays: bool,
    may_pad: bool,
) -> Plan:
    """Plan the scans for starts that never fall.

    `shape_for(count)` gives the shape `(scans, lanes)` that holds at least `count` lanes, each of
    `lane` steps. With `may_pad`, idle steps may be added so that no block crosses a scan.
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
    capacity = lane * shape_for(math.ceil(lengths.sum() / lane))[1]
    padding = _padding(lengths, capacity) if may_pad and gone.any() and not decays else None
    rounds = (int(lengths.max()) // lane + 1).bit_length()
    if padding is not None:
        counts[first[1:] - 1] += padding[:-1]
    step_of_row = counts.cumsum(dtype=np.int32) - counts
    total = int(step_of_row[-1] + counts[-1])
    scans, width = shape_for(math.ceil(total / lane))
    size = scans * width * lane
    counts[-1] += size - total

    enter = np.full(size, -1, np.int32)
    begins: np.ndarray = np.zeros(size, bool)
    enter[step_of_row] = np.arange(n, dtype=np.int32)
    begins[step_of_row[first]] = begins[total:] = True
    lengths = np.diff(step_of_row[first], append=size)
    leave, times = None, None
    if gone.any():
        leave = np.full(size, -1, np.int32)
        leave[step_of_row] = np.where(gone > 0, start, np.int32(-1))
        several = np.flatnonzero(gone > 1)
        rows, each = several.repeat(gone[several]), gone[several]
        later = np.arange(len(rows)) - (each.cumsum() - each).repeat(each)
        leave[step_of_row[rows] + later] = start[rows] + later
    if decays:
        now = np.arange(n, dtype=np.int32).repeat(counts)
        times = Times(now, np.roll(now, 1), first.repeat(lengths))
    numbers = np.arange(len(first), dtype=np.int32).repeat(lengths)
    steps = Steps(enter, leave, begins, numbers, times)
    steps = trees.map(lambda a: a.reshape(scans, width, lane), steps)
    return Plan(steps, first, start[first], step_of_row, rounds, padding is not None)


def _padding(lengths: np.ndarray, capacity: int) -> np.ndarray | None:
    """The idle steps after each block that keep it within one scan; None if that wastes much."""
    if lengths.max() > capacity:
        return None
    ends, filled, padding = lengths.cumsum(), 0, np.zeros_like(lengths)
    while (block := ends.searchsorted(filled + capacity, "right")) < len(lengths):
        padding[block - 1], filled = filled + capacity - ends[block - 1], ends[block - 1]
    return padding if padding.sum() <= sizes.WHOLE_BLOCK_WASTE * ends[-1] else None


def anchored_steps(plan: Plan, table: Rows) -> Steps:
    """The steps, with each block anchored at a row that counts, and is sound in X.

    That is the block's first row, which all its windows hold. If that is a gap, it is the nearest
    good row before it in the same window, or else the next one after it.
    """
    xp, good = namespace(table.X), table.is_sound(with_targets=False) & table.counts()
    rank = good.cumsum(dtype=np.int32)
    before, after = places_in(rank, xp.stack([rank[plan.heads], rank[plan.heads] + 1]))
    inside = (rank[plan.heads] > 0) & (before >= plan.oldest)
    anchors = xp.where(inside, before, xp.minimum(after, len(rank) - 1)).astype(np.int32)
    return plan.steps._replace(anchor=anchors[plan.steps.anchor])
