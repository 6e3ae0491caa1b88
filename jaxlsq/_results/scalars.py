"""Labels and other single values as JSON, for the types that JSON lacks.

Each type is taken apart into a list of simpler values, from which it can be made again exactly.
"""

import datetime
import decimal
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._status import Status


class Scalar(NamedTuple):
    split: Callable[[Any], list[Any]]
    build: Callable[..., Any]


def _pandas() -> Any:
    try:
        import pandas  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError("the stored labels are pandas objects, so they need pandas") from error
    return pandas


def _zone(value: Any) -> Any:
    """The name of a time's zone, or its fixed offset if it has no name; None without a zone."""
    zone = value.tzinfo
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or value.utcoffset()


def _tzinfo(zone: str | datetime.timedelta | None) -> datetime.tzinfo | None:
    if isinstance(zone, str):
        return zoneinfo.ZoneInfo(zone)
    return None if zone is None else datetime.timezone(zone)


def _clock(kind: Any) -> Scalar:
    """For `datetime` and `time`. Their `fold` says which pass through a repeated hour it is."""
    return Scalar(
        lambda value: [value.replace(tzinfo=None).isoformat(), _zone(value), value.fold],
        lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=_tzinfo(zone), fold=fold),
    )


def _timestamp(instant: np.datetime64, zone: str | datetime.timedelta | None) -> Any:
    stamp = _pandas().Timestamp(instant)
    return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(_tzinfo(zone))


def _split_numpy(value: np.generic) -> list[Any]:
    dated = value.dtype.kind in "Mm"
    return [value.dtype.str, (value.astype(np.int64) if dated else value).item()]


SCALARS = {
    "float": Scalar(lambda value: [repr(value)], float),  # JSON has no NaN and no infinity.
    "complex": Scalar(lambda value: [value.real, value.imag], complex),
    "bytes": Scalar(lambda value: [value.hex()], bytes.fromhex),
    "Decimal": Scalar(lambda value: [str(value)], decimal.Decimal),
    "UUID": Scalar(lambda value: [str(value)], uuid.UUID),
    "date": Scalar(lambda value: [value.isoformat()], datetime.date.fromisoformat),
    "datetime": _clock(datetime.datetime),
    "time": _clock(datetime.time),
    "timedelta": Scalar(lambda v: [v.days, v.seconds, v.microseconds], datetime.timedelta),
    "Status": Scalar(lambda value: [int(value)], Status),
    "numpy.dtype": Scalar(lambda value: [value.str], np.dtype),
    "numpy.scalar": Scalar(_split_numpy, lambda dtype, item: np.array(item).astype(dtype)[()]),
    "pandas.Timestamp": Scalar(lambda value: [value.to_datetime64(), _zone(value)], _timestamp),
    "pandas.Timedelta": Scalar(lambda v: [v.to_timedelta64()], lambda v: _pandas().Timedelta(v)),
    "pandas.Period": Scalar(
        lambda value: [value.ordinal, value.freqstr],
        lambda ordinal, freq: _pandas().Period(ordinal=ordinal, freq=freq),
    ),
    "pandas.Interval": Scalar(
        lambda value: [value.left, value.right, value.closed],
        lambda *parts: _pandas().Interval(*parts),
    ),
    "pandas.NaTType": Scalar(lambda _: [], lambda: _pandas().NaT),
    "pandas.NAType": Scalar(lambda _: [], lambda: _pandas().NA),
}
BUILT_IN = {
    kind: kind.__name__
    for kind in (
        *(float, complex, bytes, decimal.Decimal, uuid.UUID, Status),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
    )
}


def scalar_name(value: object) -> str | None:
    """The entry of `SCALARS` for exactly this type. A subclass would come back as its base."""
    kind = type(value)
    if kind in BUILT_IN:
        return BUILT_IN[kind]
    if isinstance(value, np.generic):
        fits = value.dtype.kind in "biuSUMm" or value.dtype.char in "efdFD"
        return "numpy.scalar" if fits else None
    if isinstance(value, np.dtype):
        return "numpy.dtype" if value.kind in "biufc" else None
    name = f"pandas.{kind.__name__}"
    is_pandas = "pandas" in sys.modules and kind.__module__.partition(".")[0] == "pandas"
    return name if is_pandas and name in SCALARS else None
