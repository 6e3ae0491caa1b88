"""pandas, Polars and Arrow in and out, through Narwhals, which loads only when one appears."""

import datetime
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._kernels import sizes

BACKENDS = ("pandas", "polars", "pyarrow")
SECOND = np.timedelta64(1, "s")


def backend_of(value: Any) -> str | None:
    """The library that `value` belongs to, if it is one that makes frames."""
    if type(value) is np.ndarray or value is None:
        return None
    for kind in type(value).__mro__:
        if (library := kind.__module__.partition(".")[0]) in BACKENDS:
            return library
    return None


def wrap(name: str, value: Any) -> Any:
    """`value` as a Narwhals frame or series; None if it is neither."""
    if (backend := backend_of(value)) is None:
        return None
    import narwhals.stable.v2 as nw

    library = sys.modules[backend]
    if backend == "pyarrow" and isinstance(value, library.Array):
        value = library.chunked_array([value])
    elif backend == "pyarrow" and isinstance(value, library.RecordBatch):
        value = library.Table.from_batches([value])
    elif backend == "pandas" and isinstance(value, library.Index | library.Categorical):
        value = library.Series(value)
    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; call its collect() first")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def column_names(value: Any) -> tuple[str, ...] | None:
    """The names of a frame's columns, or that of a series that has one."""
    if (wrapped := wrap("the frame", value)) is None:
        return None
    if hasattr(wrapped, "columns"):
        return tuple(map(str, wrapped.columns))
    return None if wrapped.name is None or wrapped.name == "" else (str(wrapped.name),)


def to_numbers(name: str, value: Any, columns: Sequence[str] | None = None) -> np.ndarray | None:
    """A frame as `[n, p]`, or a series as `[n]`; None for anything else.

    Nulls become NaN, and dates and durations seconds. `columns` picks a frame's columns by name.
    """
    if (wrapped := wrap(name, value)) is None:
        return None
    if not hasattr(wrapped, "columns"):
        return series_to_numbers(name, wrapped)
    position = {str(column): j for j, column in enumerate(wrapped.columns)}
    if columns is not None and tuple(position) != tuple(columns):
        if absent := [column for column in columns if column not in position]:
            raise ValueError(f"{name} lacks the columns {absent}; it has {list(position)}")
        wrapped = wrapped[:, [position[column] for column in columns]]
    if backend_of(value) == "pandas":  # One block of plain numbers needs no copy.
        dtypes = set((native := wrapped.to_native()).dtypes)
        if len(dtypes) == 1 and all(isinstance(d, np.dtype) and d.kind in "biuf" for d in dtypes):
            return native.to_numpy()
    parts = [series_to_numbers(f"column {s.name!r} of {name}", s) for s in wrapped.iter_columns()]
    if not parts:
        return np.zeros((len(wrapped), 0), bool)
    single = all(part.dtype in (np.float32, bool) for part in parts)
    single &= any(part.dtype == np.float32 for part in parts)
    # Every later step reads by rows, and blocks that fit the cache are cheap to interleave.
    table = np.empty((len(wrapped), len(parts)), np.float32 if single else np.float64)
    for start in range(0, len(table), sizes.FRAME_ROWS):
        rows = slice(start, start + sizes.FRAME_ROWS)
        for j, part in enumerate(parts):
            table[rows, j] = part[rows]
    return table


def series_to_numbers(name: str, series: Any) -> np.ndarray:
    """A Narwhals series as numbers."""
    import narwhals.stable.v2 as nw

    dtype = series.dtype
    if dtype == nw.Object:
        return np.array([_number(name, item) for item in series.fill_null(np.nan).to_list()], float)
    if dtype == nw.Date:
        series = series.cast(nw.Datetime("ms"))
    if dtype in (nw.Date, nw.Datetime, nw.Duration):
        if getattr(dtype, "time_zone", None):
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        times = series.to_numpy()
        return (times - np.zeros((), times.dtype)) / SECOND
    if len(series) == (nulls := series.null_count()):
        return np.full(nulls, np.nan)
    if not (dtype.is_numeric() or dtype == nw.Boolean):
        raise TypeError(_not_numeric(name, "text" if dtype == nw.String else f"{dtype} values"))
    if dtype in (nw.Decimal, nw.Int128, nw.UInt128) or (nulls and not dtype.is_float()):
        series = series.cast(nw.Float64)
    return series.to_numpy()


def _number(name: str, item: Any) -> float:
    if isinstance(item, datetime.datetime) and item.tzinfo is not None:
        return item.timestamp()
    if isinstance(item, datetime.date):
        return float((np.datetime64(item, "us") - np.datetime64(0, "us")) / SECOND)
    if isinstance(item, str | bytes) or not hasattr(item, "__float__"):
        raise TypeError(_not_numeric(name, "text" if isinstance(item, str) else repr(type(item))))
    return float(item)


def _not_numeric(name: str, found: str) -> str:
    return (
        f"{name} holds {found}, not numbers. Convert it or leave it out; for a category, use "
        "jaxlsq.ols with a formula."
    )


def check_indexes(**arguments: Any) -> None:
    """Rows are paired by position, so pandas arguments must agree on their labels."""
    if (pandas := sys.modules.get("pandas")) is None:
        return
    kinds = pandas.DataFrame, pandas.Series
    indexed = [(name, a.index) for name, a in arguments.items() if isinstance(a, kinds)]
    for name, index in indexed[1:]:
        if not index.equals(indexed[0][1]):
            raise ValueError(
                f"the indexes of {indexed[0][0]} and {name} differ, and rows are paired by "
                "position. Align them first, or pass .to_numpy() if they are already in step."
            )


def with_index_of(frame: Any, table: np.ndarray) -> Any:
    """`table` with the row labels of `frame`, which only pandas has."""
    if backend_of(frame) != "pandas":
        return table
    return sys.modules["pandas"].DataFrame(table, index=frame.index, copy=False)


def factorise(name: str, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct labels, and each label's position among them: −1 where it is missing."""
    if (series := wrap(name, labels)) is not None:
        if hasattr(series, "columns"):
            raise TypeError(f"{name} must be one column of labels, got a frame")
        present = ~series.is_null().to_numpy()
        values = (series if present.all() else series.filter(~series.is_null())).to_numpy()
    else:
        values = np.asarray(labels)
        may_hold_none = values.dtype == object
        present = values != np.array(None) if may_hold_none else np.full(values.shape, True)
        values = values[present]
    if not (known := values == values).all():  # NaN and NaT
        present[present], values = known, values[known]
    codes = np.full(present.shape, -1, np.int32)
    if values.dtype == object:  # Hashing Python objects is many times faster than sorting them.
        items = values.tolist()
        try:
            position = {item: i for i, item in enumerate(sorted(set(items)))}
        except TypeError as error:
            raise TypeError(f"the labels of {name} must be of one type: {error}") from None
        distinct = np.fromiter(position, object, len(position))
        codes[present] = np.fromiter(map(position.__getitem__, items), np.int32, len(items))
    else:
        distinct, codes[present] = np.unique(values, return_inverse=True)
    return distinct, codes


def make_frame(columns: Mapping[str, np.ndarray], backend: str | None) -> Any:
    """A frame of `backend`, or of the first library that is installed."""
    import narwhals.stable.v2 as nw

    if backend is None:
        backend = next(filter(importlib.util.find_spec, BACKENDS), None)
        if backend is None:
            raise ImportError("a frame needs pandas, polars or pyarrow; install one of them")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS} or None, got {backend!r}")
    data = {
        name: values.tolist() if values.dtype == object and backend == "polars" else values
        for name, values in columns.items()
    }
    return nw.from_dict(data, backend=importlib.import_module(backend)).to_native()
