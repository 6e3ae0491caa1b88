"""Dates and durations as numbers of a chosen unit, in any calendar of the CF conventions."""

import sys
from typing import Any, Literal

import numpy as np

from .conversion import as_array
from .missing import is_missing
from .times import read_times

type TimeUnit = Literal["second", "minute", "hour", "day", "year", "decade", "century"]

SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
YEARS_IN = {"year": 1, "decade": 10, "century": 100}
# The days in a mean year, by cftime's name for the calendar. Any other has the Gregorian year.
DAYS_IN_YEAR = {"360_day": 360, "noleap": 365, "all_leap": 366, "julian": 365.25}
GREGORIAN_YEAR = 365.2425


def check_time_unit(unit: Any) -> None:
    if unit not in (units := [*SECONDS_IN, *YEARS_IN]):
        raise ValueError(f"time_unit must be one of {', '.join(map(repr, units))}; got {unit!r}")


def in_units(values: np.ndarray, name: str, unit: TimeUnit) -> np.ndarray:
    """`values` in float64, with durations counted in `unit`, and dates in `unit` since 1970."""
    first = next((item for item in values.flat if not is_missing(item)), None)
    if "cftime" in sys.modules and isinstance(first, sys.modules["cftime"].datetime):
        epoch = first.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
        seconds = [np.nan if is_missing(t) else (t - epoch).total_seconds() for t in values.flat]
        return np.reshape(seconds, values.shape) / _seconds_in(unit, first.calendar)
    if (times := read_times(values)) is None:
        return np.asarray(as_array(name, values), float)
    # Flat, since the test for times that float64 blurs would take the wrong axis for the rows.
    flat = np.asarray(as_array(name, times.values.ravel()))
    return flat.reshape(values.shape) / _seconds_in(unit, "standard")


def _seconds_in(unit: TimeUnit, calendar: str) -> float:
    if unit in SECONDS_IN:
        return SECONDS_IN[unit]
    return YEARS_IN[unit] * DAYS_IN_YEAR.get(calendar, GREGORIAN_YEAR) * SECONDS_IN["day"]
