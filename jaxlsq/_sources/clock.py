"""The time of each row of a table, by which weights decay.

Every decay comes straight from two times. A product of many rounded decays would drift.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, namespace
from .._kernels.doubled import Doubled
from .._kernels.selection import places_in
from .._stages.packed import take


class Clock(NamedTuple):
    """A row's weight halves each time `ticks · rate` grows by one."""

    ticks: Doubled  # [rows]: doubled, so that differences are exact
    rate: Array

    @classmethod
    def of(cls, ticks: np.ndarray, rate: float, dtype: np.dtype) -> Clock:
        ticks = ticks - ticks.min()
        hi = ticks.astype(dtype)
        lo = (ticks - hi.astype(ticks.dtype)).astype(dtype)
        return cls(Doubled(hi, lo), np.asarray(rate, dtype))

    def halvings(self, row: Array, now: Array) -> Array:
        """The age of each `row` at the time of the row `now`, in halflives."""
        hi, lo = (take(part, now) - take(part, row) for part in self.ticks)
        return namespace(hi).maximum(hi + lo, 0) * self.rate

    def decay(self, row: Array, now: Array) -> Array:
        age = self.halvings(row, now)
        return namespace(age).exp2(-age)

    def power(self, exponent: float) -> Clock:
        """The clock whose decays are this power of these."""
        return self._replace(rate=exponent * self.rate)

    def stopped_in_gaps(self, counts: Array) -> tuple[Clock, Array]:
        """With each row at the time of the last that `counts`, and the decay since that one.

        However long a gap, the newest weight of a window is then 1, and does not underflow.
        """
        xp, rank = namespace(counts), counts.cumsum(dtype=np.int32)
        last = places_in(rank, rank)
        stopped = self._replace(ticks=Doubled(*(take(part, last) for part in self.ticks)))
        return stopped, self.decay(last, xp.arange(len(counts), dtype=np.int32))

    def horizon(self, start: np.ndarray, halvings: float) -> np.ndarray:
        """For each row, the first from its `start` on that is at most so many halflives old."""
        now = np.arange(len(start), dtype=np.int32)
        low, high = start, now
        while (low < high).any():
            middle = low + (high - low) // 2
            is_old = self.halvings(middle, now) > halvings
            low, high = np.where(is_old, middle + 1, low), np.where(is_old, high, middle)
        return low
