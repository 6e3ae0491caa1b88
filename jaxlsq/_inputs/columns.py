"""Columns as formulas see them: pandas series whose type follows from their values alone.

Neither a null nor the library that a column came from changes how it behaves.

    floats            NumPy's, with NaN
    integers          int64, or Int64 if there is a null; unsigned only if they need to be
    booleans          bool, or "boolean" if there is a null
    dates, durations  in nanoseconds where those can hold them, with their zone and NaT
    text              objects
    categories        as they are in pandas and in a Polars enum; other libraries' are text
"""
# mypy: disable-error-code="import-untyped"

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from .frames import (
    backend_of,
    check_indexes,
    check_integers,
    index_of,
    objects_to_numbers,
    series_to_numbers,
    wrap,
)
from .keys import encode
from .missing import is_masked
from .named_columns import NamedColumns
from .numbering import Numbered, number
from .times import Times, read_times, seconds, zone_name


class Columns(Mapping[str, Any]):
    """A frame's columns, each read once, when it is first asked for."""

    def __init__(
        self,
        frame: Any,
        by: Sequence[str] = (),
        groups: Mapping[str, Any] | None = None,
        zones: Mapping[str, str] | None = None,
    ) -> None:
        """Rows form `groups`, or else those of the columns `by`. Dates are shown in `zones`."""
        self.source = NamedColumns(frame)
        self.rows, self.by = self.source.rows, tuple(by)
        self.index = pd.RangeIndex(self.rows) if self.source.index is None else self.source.index
        self._groups, self._zones, self._read = groups, zones or {}, dict[str, Any]()

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.names)

    def __len__(self) -> int:
        return len(self.source.names)

    def __contains__(self, name: object) -> bool:
        return name in self.source

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self.named(name)

    def named(self, name: str) -> Any:
        """The column, or an error that lists those there are."""
        if name not in self._read:
            column = typed(f"column {name!r}", self.source.native(name), self.index)
            self._read[name] = self._in_zone(name, column)
        return self._read[name]

    @functools.cached_property
    def codes(self) -> np.ndarray | None:
        """The group of each row, or −1; None if the rows are all one series."""
        groups = self._groups
        if groups is None and all(name in self for name in self.by):
            groups = {name: self.source.native(name) for name in self.by}
        return encode(groups, self.rows)[1] if groups else None

    def check_index(self, name: str, value: Any, rows: np.ndarray | None = None) -> None:
        """A pandas series that stands beside these `rows`, or all, must have their labels."""
        if (index := self.source.index) is not None and index_of(value) is not None:
            check_indexes(
                frame=pd.Series(False, index if rows is None else index[rows]), **{name: value}
            )

    def zones(self) -> tuple[tuple[str, str], ...]:
        """Those of the columns that have been read."""
        found = {name: zone_of(column) for name, column in self._read.items()}
        return tuple((name, zone) for name, zone in found.items() if zone is not None)

    def _in_zone(self, name: str, column: Any) -> Any:
        if (zone := self._zones.get(name)) is None or column.dtype.kind != "M":
            return column
        if zone_of(column) is not None:
            return column.dt.tz_convert(zone)
        if zone != "UTC":
            raise ValueError(
                f"column {name!r} had the time zone {zone} in the fit, but here has none; "
                "give it one"
            )
        return column.dt.tz_localize(zone)


def zone_of(column: Any) -> str | None:
    return zone_name(getattr(column.dtype, "tz", None))


def typed(name: str, column: Any, index: Any) -> Any:
    """A column of any container as a series on `index`, in the types that are listed above."""
    if isinstance(column, pd.Series) and isinstance(column.dtype, np.dtype):
        values = _of_array(name, column.to_numpy())
    elif (series := wrap(name, column)) is not None:
        values = _of_series(name, series)
    elif isinstance(column, list | tuple):
        values = _of_objects(name, np.fromiter(column, object, len(column)))
    else:
        array = np.asarray(column)
        if array.ndim != 1:
            raise ValueError(f"{name} must have one axis, got shape {array.shape}")
        if is_masked(column):
            values = with_gaps(typed(name, array, index), np.ma.getmaskarray(column)).array
        else:
            values = _of_array(name, array)
    return pd.Series(values, index, dtype=values.dtype, copy=False)


def _of_array(name: str, values: np.ndarray) -> Any:
    kind = values.dtype.kind
    if kind in "iu":
        needs_unsigned = kind == "u" and values.max(initial=0) > np.iinfo(np.int64).max
        return values.astype(np.uint64 if needs_unsigned else np.int64, copy=False)
    if kind in "Mm":
        return _of_times(Times(values))
    if kind in "OSTU":
        return _of_objects(name, values.astype(object, copy=False))
    if kind == "c":
        raise TypeError(f"{name} must be real, got dtype {values.dtype}")
    return values if values.dtype in (bool, np.float32) else values.astype(float, copy=False)


def _of_objects(name: str, items: np.ndarray) -> Any:
    if pd.api.types.infer_dtype(items) == "string":
        return items
    present = ~pd.isna(items)
    kind = pd.api.types.infer_dtype(values := items[present])
    if kind in ("boolean", "integer"):
        for dtype in (bool,) if kind == "boolean" else (np.int64, np.uint64):
            with contextlib.suppress(OverflowError):
                return _nullable(np.array(values.tolist(), dtype), present)
    if kind in ("empty", "floating", "mixed-integer-float"):
        return np.where(present, items, np.nan).astype(float)
    if kind == "period":
        return pd.array(np.where(present, items, pd.NaT))
    if (times := read_times(items)) is not None:
        return _of_times(times)
    if kind != "integer":
        with contextlib.suppress(TypeError):
            return objects_to_numbers(name, items)
    return np.where(present, items, np.nan)


def _of_series(name: str, series: Any) -> Any:
    native, dtype = series.to_native(), series.dtype
    if backend_of(native) == "pandas" and isinstance(
        native.dtype, pd.CategoricalDtype | pd.PeriodDtype
    ):
        return native.array
    if (times := read_times(series)) is not None:
        return _of_times(times)
    if dtype in (nw.Int128, nw.UInt128, nw.Object):
        return _of_objects(name, np.fromiter(series.to_list(), object, len(series)))
    if dtype.is_integer() or dtype == nw.Boolean:
        values = series.drop_nulls().to_numpy()
        values = _of_array(name, values) if len(values) else values.astype(float)
        return _nullable(values, ~series.is_null().to_numpy())
    with contextlib.suppress(TypeError):
        return _of_array(name, series_to_numbers(name, series))
    distinct, codes, _ = number(name, native)
    if dtype == nw.Enum:
        return pd.Categorical.from_codes(codes, distinct).set_categories(
            dtype.categories, ordered=True
        )
    if dtype == nw.Categorical and distinct.dtype != object:
        return pd.Categorical.from_codes(codes, distinct)
    return np.append(distinct.astype(object), np.nan)[codes]


def _nullable(values: np.ndarray, present: np.ndarray) -> Any:
    """A column that has `values` in the rows that are `present`, and nulls in the others."""
    if present.all():
        return values
    return pd.array(values).take(np.where(present, present.cumsum() - 1, -1), allow_fill=True)


def _of_times(times: Times) -> Any:
    values = pd.Series(times.values).array
    with contextlib.suppress(pd.errors.OutOfBoundsDatetime, pd.errors.OutOfBoundsTimedelta):
        values = values.as_unit("ns")
    return values if times.zone is None else values.tz_localize("UTC").tz_convert(times.zone)


def with_gaps(column: Any, gaps: np.ndarray) -> Any:
    """A typed series, with nulls in further rows."""
    if not gaps.any():
        return column
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biu":
        column = pd.Series(pd.array(column.to_numpy()), column.index)
    return column.mask(gaps)


def times_of(column: Any) -> Times | None:
    """The dates, durations or periods of a typed series; None if it holds anything else."""
    holds_times = column.dtype.kind in "Mm" or isinstance(column.dtype, pd.PeriodDtype)
    return read_times(wrap("the times", column)) if holds_times else None


def holds_labels(column: Any) -> bool:
    """Whether a typed series holds text or categories, and not numbers or times."""
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) != "integer"
    return column.dtype.kind == "O" and not isinstance(column.dtype, pd.PeriodDtype)


def to_floats(name: str, column: Any) -> np.ndarray:
    """A typed series of numbers or times as float64, with NaN."""
    if (times := times_of(column)) is not None:
        return seconds(name, times.values)
    if column.dtype.kind in "iu":
        check_integers(name, column.dropna().to_numpy())
    return column.to_numpy(float, na_value=np.nan)


def levels_of(name: str, column: Any) -> Numbered:
    """The levels of a typed series: a category's in their own order, and any others sorted."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels, codes = column.cat.categories, column.cat.codes.to_numpy()
    else:
        distinct, codes, zone = number(name, column)
        levels = pd.Index(distinct, dtype=object if distinct.dtype == object else None)
        levels = levels if zone is None else levels.tz_localize("UTC").tz_convert(zone)
    values = levels.to_numpy()
    # Whole numbers are levels of their own kind, whether or not a gap has made them floats.
    if values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and (values % 1 == 0).all():
        values = values.astype(np.int64)
    return Numbered(values, codes)
