"""Problems whose rows are runs of one NumPy table: groups, or windows.

A run is gathered with others of about its length, and padded with rows of weight 0. The tile is
then a dense batch like any other, with every method and covariance.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._kernels import sizes, trees
from .._kernels.reductions import ranks
from .._runners.buffers import Buffers
from .._runners.host import Cut, cut, padded_rows
from .._runners.picking import pick
from .._runners.runner import Piece, Work
from .._stages.rows import Rows
from .._stages.spec import Spec
from .clock import Clock
from .dense import Dense


class Runs(NamedTuple):
    """A source for the host. Problem i has the rows `order[start[i]:stop[i]]` of the table."""

    table: Rows  # with no batch, at least one row, and contiguous arrays
    spec: Spec  # with one axis, of the runs
    start: np.ndarray
    stop: np.ndarray
    order: np.ndarray | None = None
    clock: Clock | None = None  # with ages from each run's end
    needs_ranks: bool = False  # whether `Rows.clusters` may skip no code within a run

    @property
    def batch(self) -> tuple[int, ...]:
        return self.start.shape

    @property
    def features(self) -> int:
        return self.table.X.shape[-1]

    def saving(self) -> float:
        if self.table.X.shape[-1] > sizes.COMPILED_COLUMNS or self.spec.sides is not None:
            return 0
        return int((self.stop - self.start).sum()) * self.table.row_bytes * sizes.GATHER_WEIGHT

    @property
    def in_place(self) -> bool:
        return False

    def is_one_tile(self, work: Work) -> bool:
        return False

    def pieces(self, chosen: np.ndarray | None, work: Work, large: bool) -> Iterator[Piece]:
        lengths = self.stop - self.start
        least = self.table.X.shape[-1] + 1  # So that no tile is wide, and all factors are square.
        room = sizes.CPU.tile_bytes * (1 if large or work.copies else sizes.GATHERED_TILES)
        for height, members in buckets(lengths if chosen is None else lengths[chosen], least):
            rows = padded_rows(height, sizes.GATHERED_ROW_STEPS) if large else height
            most = room // max(self._blank(rows).problem_bytes(work), 1)
            fills = large and (most > 1 or work.cost == np.inf)
            runs = members if chosen is None else chosen[members]
            for tile in cut(
                len(runs) if len(runs) == len(lengths) else runs, most, work, large=fills
            ):
                yield Piece(
                    *tile, functools.partial(self._load, tile, rows if tile.compiles else height)
                )

    def _blank(self, rows: int) -> Dense:
        """One problem with so many rows, for its size."""
        X, Y = (np.empty((rows, a.shape[1]), a.dtype) for a in (self.table.X, self.table.Y))
        return Dense(Rows(X, Y, None, self.table.dtype), self.spec)

    def _load(self, tile: Cut, height: int, buffers: Buffers) -> Dense:
        last = self.stop[tile.picked, None] - 1
        position = self.start[tile.picked, None] + np.arange(height)
        present = position <= last
        np.minimum(position, last, out=position)  # Padding repeats a row that is in the cache.
        index = position if self.order is None else self.order.take(position, mode="clip")

        def take(name: str) -> np.ndarray | None:
            if (a := getattr(self.table, name)) is None:
                return None
            return a.take(index, 0, buffers.get(name, index.shape + a.shape[1:], a.dtype), "clip")

        weights = present if (own := take("weights")) is None else np.where(present, own, 0)
        if self.clock is not None:
            decayed = weights * self.clock.decay(position, last)
            # A weight that underflows must still count as a row.
            weights = np.where(
                weights > 0, np.maximum(decayed, np.finfo(self.table.dtype).tiny), weights
            )
        if weights is present and not tile.compiles and present[:, -1].all():
            weights = None
        numbers = take("X"), take("Y"), weights
        if tile.compiles:  # JAX takes neither long doubles nor the other byte order.
            numbers = trees.map(lambda a: a.astype(self.table.dtype, copy=False), numbers)
        X, Y, weights = numbers
        rows = self.table.replace(X=X, Y=Y, weights=weights, clusters=take("clusters"))
        if rows.clusters is not None and (self.needs_ranks or max(rows.cluster_bounds) > height):
            bounds = tuple(min(bound, height) for bound in rows.cluster_bounds)
            rows = rows.replace(clusters=ranks(np.asarray(rows.clusters), 1), cluster_bounds=bounds)
        return Dense(rows, pick(self.spec, self.batch, tile.picked), in_place=tile.compiles)


def buckets(lengths: np.ndarray, least: int) -> Iterator[tuple[int, np.ndarray]]:
    """Row counts, each with the runs to pad to it: few, yet with little padding."""
    rows = int(lengths.max(initial=least))
    if rows * len(lengths) - lengths.sum() <= sizes.FREE_PADDING:
        yield rows, np.arange(len(lengths))
        return
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        own = lengths[waiting]
        rows = max(int(own[0]), least)
        wasteful = (rows - np.maximum(own, least)).cumsum() > own.cumsum() // 8 + sizes.FREE_PADDING
        count = wasteful.argmax() if wasteful.any() else len(own)
        yield rows, np.sort(waiting[:count])
        waiting = waiting[count:]
