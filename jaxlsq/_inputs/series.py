"""Which rows each window holds: from `window`, `time`, `halflife` and groups, never from data."""

import datetime
import math
import numbers
import re
from typing import Any, NamedTuple

import numpy as np

from .._kernels.arrays import is_tracer
from .frames import column_names, frame_names, index_of, wrap
from .keys import encode, sort_rows
from .labels import Keys
from .missing import is_masked
from .times import Times, read_times

UNITS = {"w": "W", "d": "D", "h": "h", "min": "m", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}

# A number of rows, a span of numeric time, or a duration such as "30d".
type Span = int | float | str | datetime.timedelta | np.timedelta64


class Series(NamedTuple):
    """Rows at positions in which each series is one run, and the window `start[i] … i` of each."""

    start: np.ndarray
    order: np.ndarray | None  # the row at each position, unless that is the position
    clock: tuple[np.ndarray, float] | None  # weights halve at `ticks · rate`
    rows: int | None  # in a whole window, if it counts rows
    unkeyed: np.ndarray | None  # which positions belong to no group
    heads: np.ndarray | None  # the position at which each series begins

    def repeated(self, count: int) -> Series:
        """The same windows in `count` tables, one after another; one spare row if that is none."""
        n = len(self.start)
        if count * n == 0:
            return Series(np.zeros(1, np.int32), None, None, None, None, None)
        if count == 1:
            return self
        first = np.arange(count, dtype=np.int32)[:, None] * n
        return self._replace(
            start=(first + self.start).ravel(),
            order=None if self.order is None else (first + self.order).ravel(),
            clock=self.clock and (np.tile(self.clock[0], count), self.clock[1]),
            unkeyed=None if self.unkeyed is None else np.tile(self.unkeyed, count),
            heads=None if self.heads is None else (first + self.heads).ravel(),
        )


def read_series(
    n: int, window: Any, time: Any, halflife: Any, by: dict[str, Any], *data: Any
) -> tuple[Series, Keys]:
    """The windows of `n` rows, and the labels of their entries, which `data` may supply."""
    first, order, unkeyed, labels = np.zeros(n, np.int32), None, None, {}
    zones: dict[str, str] = {}
    heads = np.zeros(1, np.int32)
    if by:
        keys, codes = encode(by, n)
        order, starts, stops = sort_rows(codes, len(keys))
        loose = n - (stops - starts).sum()
        first[loose:] = starts.repeat(stops - starts)
        heads = np.union1d(heads, starts[starts < n])
        for name, column in keys.columns.items():
            labels[name] = (_with_gap(column) if loose else column)[codes]
        zones |= keys.zones
        unkeyed = np.arange(n) < loose if loose else None

    stamps = None if time is None else _read_time(time, n)
    name, (row_labels, zone) = _row_labels(time, stamps, n, data)
    while name in labels:
        name += "_"
    labels[name] = row_labels
    if zone is not None:
        zones[name] = zone
    times = None if stamps is None else stamps.values
    if times is not None:
        times = times if order is None else times[order]
        falls = (times[1:] < times[:-1]) & (first[1:] == first[:-1])
        if (falls := falls if unkeyed is None else falls & ~unkeyed[1:]).any():
            row = falls.argmax() + 1 if order is None else order[falls.argmax() + 1]
            raise ValueError(
                f"time must not fall within a series, but does at row {row}; sort first"
            )

    start, rows, clock = first, None, None
    if window is not None:
        ticks, span = _measure("window", window, times, n)
        if times is not None and (times.dtype.kind not in "Mm" or _is_duration(window)):
            start = _span_starts(ticks, span, first)
        elif isinstance(window, numbers.Integral):
            start, rows = np.maximum(np.arange(n, dtype=np.int32) - min(span - 1, n), first), span
        else:
            raise TypeError(f"window must be a whole number of rows, got {window!r}")
    if unkeyed is not None:
        start = np.where(unkeyed, np.arange(n, dtype=np.int32), start)
    if halflife is not None:
        ticks, span = _measure("halflife", halflife, times, n)
        clock = ticks, 1 / span
    keys = Keys(labels, integers_are_labels=False, zones=zones)
    return Series(start, order, clock, rows, unkeyed, heads), keys


def _with_gap(column: np.ndarray) -> np.ndarray:
    """`column`, and then a missing label."""
    if column.dtype.kind in "Mm":
        return np.append(column, np.array("NaT", column.dtype))
    return np.append(column.astype(object), np.array(None))


def _row_labels(time: Any, stamps: Times | None, n: int, data: Any) -> tuple[str, Times]:
    """What names the rows: the times, or else a pandas index, or else their positions."""
    if stamps is not None:
        return (column_names(time) or ("time",))[0], stamps
    for index in map(index_of, data):
        if index is not None and len(index) == n:
            dates = read_times(wrap("the index", index)) if index.dtype.kind in "Mm" else None
            values, zone = dates or (index.to_numpy(), None)
            return "row" if index.name is None else str(index.name), Times(values.copy(), zone)
    return "row", Times(np.arange(n))


def _read_time(time: Any, n: int) -> Times:
    """A copy of `time`, as `n` numbers, dates or durations."""
    if is_tracer(time):
        raise TypeError("time decides which rows each window holds, so it cannot be traced")
    series = wrap("time", time) if frame_names("time", time) is None else None
    masked = np.ma.getmask(time) if is_masked(time) else False
    column = np.asarray(time) if series is None else series
    time, zone = read_times(column) or (column if series is None else series.to_numpy(), None)
    if time.dtype.kind not in "iufMm" or time.shape != (n,):
        raise ValueError(
            f"time must be {n} numbers or dates, one for each row; got {time.dtype} of shape "
            f"{time.shape}"
        )
    if not (known := np.isfinite(time) & np.logical_not(masked)).all():
        raise ValueError(f"time is missing or infinite at row {known.argmin()}")
    return Times(time.copy(), zone)


def _is_duration(value: Any) -> bool:
    return isinstance(value, str | datetime.timedelta | np.timedelta64)


def _measure(name: str, length: Any, time: np.ndarray | None, n: int) -> tuple[np.ndarray, Any]:
    """A clock for the rows, and `length` on it. Beside dates or no time, a number counts rows."""
    dated = time is not None and time.dtype.kind in "Mm"
    size: float
    if _is_duration(length):
        if not dated:
            raise ValueError(f"{name}={length!r} is a duration, so time= must give dates")
        assert time is not None
        span = _duration(name, length)
        elapsed = time - time[:1] + np.zeros((), span.dtype)
        clock, size = elapsed.astype(np.int64), int(span.astype(elapsed.dtype).astype(np.int64))
    elif isinstance(length, numbers.Real) and not isinstance(length, bool):
        size = int(length) if isinstance(length, numbers.Integral) else float(length)
        clock = np.arange(n) if time is None or dated else time
        clock = clock.astype(np.float64 if clock.dtype.kind == "f" else np.int64, copy=False)
    else:
        raise TypeError(f"{name} must be a Python number or a duration, got {length!r}")
    if not 0 < size < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {length!r}")
    return clock, size


def _duration(name: str, length: Any) -> np.timedelta64:
    if isinstance(length, str):
        match = re.fullmatch(r"(\d+) ?([a-z]+)", length.replace("D", "d").replace("W", "w"))
        if match and match[2] in UNITS:
            return np.array([int(match[1])], f"m8[{UNITS[match[2]]}]")[0]
    else:
        span = getattr(length, "to_timedelta64", lambda: np.timedelta64(length))()
        if np.datetime_data(span.dtype)[0] not in ("Y", "M", "generic"):
            return span
    raise ValueError(
        f"{name} must be a duration of fixed length, such as '30d', in one of the units "
        f"{', '.join(UNITS)}; got {length!r}"
    )


def _span_starts(clock: np.ndarray, span: Any, first: np.ndarray) -> np.ndarray:
    """For each row, the oldest one of its series with `clock > own clock − span`.

    `first` is the first row of each row's series. The clock never falls within a series.
    """
    limit = clock - (math.ceil(span) if clock.dtype.kind == "i" else span)
    if first.any():  # Ranks make one sorted array of all the series.
        times = np.unique(clock)
        clock, limit = (
            first.astype(np.int64) * (len(times) + 1) + times.searchsorted(values, "right")
            for values in (clock, limit)
        )
    return np.minimum(clock.searchsorted(limit, "right"), np.arange(len(clock))).astype(np.int32)
