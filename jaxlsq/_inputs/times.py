"""Dates, durations and periods, read exactly, whatever their unit, zone and library."""

import datetime
import re
import sys
import zoneinfo
from typing import Any, NamedTuple

import numpy as np
lazy import narwhals.stable.v2 as nw

from .messages import warn_if_blurred
from .missing import is_missing

SECOND = np.timedelta64(1, "s")
OFFSET = re.compile(r"([+-])(\d\d):?(\d\d)")
# A time of day, and the offset from UTC that may follow it.
ZONED_TEXT = re.compile(r"(.*:\d\d(?:\.\d+)?) ?(Z|[+-]\d\d:?\d\d)")


class Times(NamedTuple):
    """A column of dates or of durations. A period is the date at which it starts."""

    values: np.ndarray  # datetime64, in UTC if there is a zone, or timedelta64; NaT if missing
    zone: str | None = None  # a name such as "Europe/Paris", or an offset such as "+05:30"


def is_period(item: Any) -> bool:
    return "pandas" in sys.modules and isinstance(item, sys.modules["pandas"].Period)


def is_time(item: Any) -> bool:
    kinds = datetime.date, datetime.timedelta, np.datetime64, np.timedelta64
    return isinstance(item, kinds) or is_period(item)


def read_times(column: Any) -> Times | None:
    """A NumPy array or a Narwhals series as times; None if it holds anything else."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind in "Mm":
            return Times(column)
        return _of_objects(column) if column.dtype == object else None
    native, pandas = column.to_native(), sys.modules.get("pandas")
    if pandas is not None and isinstance(native, pandas.Series):
        if isinstance(native.dtype, pandas.PeriodDtype):
            return Times(native.dt.to_timestamp().to_numpy())
        if isinstance(native.dtype, pandas.DatetimeTZDtype):
            return Times(native.dt.tz_convert(None).to_numpy(), zone_name(native.dtype.tz))
        return read_times(native.to_numpy()) if isinstance(native.dtype, np.dtype) else None
    if column.dtype == nw.Date:
        return Times(column.cast(nw.Datetime("ms")).to_numpy().astype("M8[D]"))
    if column.dtype in (nw.Datetime, nw.Duration):
        return Times(column.to_numpy(), getattr(column.dtype, "time_zone", None))
    return None


def _of_objects(items: np.ndarray) -> Times | None:
    first = next((item for item in items.flat if not is_missing(item)), None)
    if not is_time(first):
        return None
    kind, values = type(as_numpy(first)), []
    gap = np.array("NaT", as_numpy(first).dtype)[()]
    for item in items.flat:
        if is_missing(item):
            values.append(gap)
        elif is_time(item) and type(value := as_numpy(item)) is kind:
            values.append(value)
        else:
            return None
    return Times(np.array(values).reshape(items.shape), zone_name(getattr(first, "tzinfo", None)))


def as_numpy(time: Any) -> Any:
    """One time as a NumPy scalar. NumPy itself would drop the nanoseconds of pandas' objects."""
    if isinstance(time, np.generic):
        return time
    if is_period(time):
        time = time.to_timestamp()
    if hasattr(time, "to_numpy"):
        return time.to_numpy()
    if isinstance(time, datetime.timedelta):
        return np.timedelta64(time)
    if isinstance(time, datetime.datetime) and (offset := time.utcoffset()) is not None:
        return np.datetime64(time.replace(tzinfo=None)) - np.timedelta64(offset)
    return np.datetime64(time)


def zone_name(zone: Any) -> str | None:
    """The name of a `tzinfo` of the standard library, pytz or dateutil, or else its offset."""
    if zone is None:
        return None
    path = re.search(r"zoneinfo/([\w/+-]+)", repr(zone))
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None) or (path and path[1]):
        return name
    minutes = int((zone.utcoffset(None) or datetime.timedelta()).total_seconds() // 60)
    sign = "-" if minutes < 0 else "+"
    return f"{sign}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"


def _tzinfo(zone: str) -> datetime.tzinfo:
    if zone in ("UTC", "Z"):
        return datetime.UTC
    if (match := OFFSET.fullmatch(zone)) is None:
        return zoneinfo.ZoneInfo(zone)
    offset = datetime.timedelta(hours=int(match[2]), minutes=int(match[3]))
    return datetime.timezone(-offset if match[1] == "-" else offset)


def as_objects(times: Times) -> np.ndarray:
    """Dates that carry their zone: pandas' if that is loaded, and otherwise Python's."""
    assert times.zone is not None
    zone, pandas = _tzinfo(times.zone), sys.modules.get("pandas")
    if pandas is not None:
        return pandas.DatetimeIndex(times.values, tz="UTC").tz_convert(zone).to_numpy(object)
    plain = times.values.astype("M8[us]").tolist()
    zoned = (time and time.replace(tzinfo=datetime.UTC).astimezone(zone) for time in plain)
    return np.fromiter(zoned, object, len(plain))


def split_seconds(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whole seconds and their fraction, NaN if missing. The unit never changes a pair."""
    if values.dtype.kind == "m" and np.datetime_data(values.dtype)[0] in ("Y", "M"):
        raise TypeError(f"durations of dtype {values.dtype} have no fixed length; use days")
    whole = values.astype(f"{values.dtype.kind}8[s]")
    return whole.astype(np.int64), (values - whole) / SECOND


def seconds(name: str, values: np.ndarray) -> np.ndarray:
    """Durations in seconds, and dates in seconds since 1970."""
    whole, fraction = split_seconds(values)
    if values.ndim and np.any(fraction > 0):
        present = ~np.isnat(values)
        ticks = values.astype(np.int64)
        warn_if_blurred(name, np.where(present, ticks, ticks[present][0]), max(values.ndim - 2, 0))
    return whole + fraction


def on_clock_of(known: np.ndarray, zone: str | None, label: Any) -> Any:
    """The NumPy time that `label` means among the `known` times; None if it is no such time.

    Text is read as ISO 8601, or as a period among periods. A date with no zone is one in `zone`.
    """
    first = next((item for item in known.flat if not is_missing(item)), None)
    if first is None:
        return None
    kind, zone = type(as_numpy(first)), zone or zone_name(getattr(first, "tzinfo", None))
    try:
        if isinstance(label, str) and is_period(first):
            label = type(first)(label, first.freq)
        elif isinstance(label, str) and (match := ZONED_TEXT.fullmatch(label)):
            label, zone = np.datetime64(match[1]), match[2]
        elif isinstance(label, str):
            label = np.datetime64(label)
    except ValueError:
        return None
    if not is_time(label) or is_missing(label) or type(time := as_numpy(label)) is not kind:
        return None
    if zone is None or getattr(label, "tzinfo", None) is not None:
        return time
    offset = time.astype("M8[s]").item().replace(tzinfo=_tzinfo(zone)).utcoffset()
    return time - np.timedelta64(offset)
