"""pandas, Polars and Arrow in and out, through Narwhals, which loads only when one appears."""

import functools
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy import narwhals.stable.v2 as nw

from .._runners.buffers import by_rows
from .messages import warn_if_blurred
from .missing import is_missing
from .times import OFFSET, as_numpy, is_time, read_times, seconds

BACKENDS = ("pandas", "polars", "pyarrow")
PLAIN_POLARS = {"Boolean", "Float32", "Float64"} | {
    f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)
}
# Float64 holds every integer below this.
EXACT_INTEGERS = 2**53


def backend_of(value: Any) -> str | None:
    """The library that `value` belongs to, if it is one that makes frames."""
    return _backend_of_class(value.__class__)


@functools.lru_cache
def _backend_of_class(kind: type) -> str | None:
    libraries = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((library for library in libraries if library in BACKENDS), None)


def plain_numbers(value: Any) -> np.ndarray | None:
    """A series that holds only what NumPy holds, as that array; None for anything else.

    Narwhals takes longer to wrap a column than NumPy takes to fit a short one.
    """
    if (backend := backend_of(value)) is None or backend == "pyarrow":
        return None
    if not (isinstance(value, sys.modules[backend].Series) and len(value)):
        return None
    dtype = value.dtype
    if backend == "pandas":
        return value.to_numpy() if _is_plain(dtype) else None
    is_plain = type(dtype).__name__ in PLAIN_POLARS and not value.null_count()
    return value.to_numpy() if is_plain else None


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _refuse_lazy(name: str, value: Any) -> None:
    if backend_of(value) == "polars" and isinstance(value, sys.modules["polars"].LazyFrame):
        raise TypeError(f"{name} is a lazy frame; call its collect() first")


def wrap(name: str, value: Any) -> Any:
    """`value` as a Narwhals frame or series; None if it is neither."""
    if (backend := backend_of(value)) is None:
        return None
    _refuse_lazy(name, value)
    if backend == "pandas":
        value = _plain_pandas(value)
    if backend_of(value) == "pyarrow":
        value = _plain_arrow(value)
    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def _plain_pandas(value: Any) -> Any:
    """A column of any class and storage as a dense series, or as the Arrow array inside it."""
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.MultiIndex):
        value = value.to_flat_index()
    if isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        value = pandas.Series(value)
    if not isinstance(value, pandas.Series):
        return value
    if isinstance(value.dtype, pandas.ArrowDtype):
        return sys.modules["pyarrow"].array(value.array)
    return value.sparse.to_dense() if isinstance(value.dtype, pandas.SparseDtype) else value


def _plain_arrow(value: Any) -> Any:
    """A table, or a chunked array in a layout that Arrow's own functions can work on."""
    arrow = sys.modules["pyarrow"]
    if isinstance(value, arrow.RecordBatch):
        return arrow.Table.from_batches([value])
    if isinstance(value, arrow.Array):
        value = arrow.chunked_array([value])
    if not isinstance(value, arrow.ChunkedArray):
        return value
    if arrow.types.is_run_end_encoded(value.type):
        value = importlib.import_module("pyarrow.compute").run_end_decode(value)
    plain = {"string_view": arrow.large_string(), "binary_view": arrow.large_binary()}
    if arrow.types.is_dictionary(kind := value.type) and str(kind.value_type) in plain:
        return value.cast(arrow.dictionary(kind.index_type, plain[str(kind.value_type)]))
    return value.cast(plain[str(kind)]) if str(kind) in plain else value


def frame_names(name: str, value: Any) -> tuple[str, ...] | None:
    """The names of a frame's columns, which may repeat; None if `value` is no frame."""
    if (backend := backend_of(value)) is None:
        return None
    if backend != "pyarrow" and isinstance(value, sys.modules[backend].Series):
        return None  # Polars is slow to say that it lacks an attribute.
    _refuse_lazy(name, value)
    attribute = "column_names" if backend == "pyarrow" else "columns"
    return tuple(map(str, getattr(value, attribute))) if hasattr(type(value), attribute) else None


def column_at(frame: Any, position: int) -> Any:
    """One column, in the frame's own library. Narwhals refuses a frame in which a name repeats."""
    if (backend := backend_of(frame)) == "pandas":
        return frame.iloc[:, position]
    return frame.to_series(position) if backend == "polars" else frame.column(position)


def position_of(column: str, names: Sequence[str]) -> int:
    if (count := names.count(column)) > 1:
        raise ValueError(f"the frame has {count} columns named {column!r}; rename or drop some")
    return names.index(column)


def column_names(value: Any) -> tuple[str, ...] | None:
    """The names of a frame's columns, or that of a series that has one."""
    if backend_of(value) is None:
        return None
    if (names := frame_names("the frame", value)) is not None:
        return names
    name = getattr(value, "name", None)
    return None if name is None or name == "" else (str(name),)


def to_numbers(name: str, value: Any, columns: Sequence[str] | None = None) -> np.ndarray | None:
    """A frame as `[n, p]`, or a series as `[n]`; None for anything else.

    Nulls become NaN, and dates and durations seconds. `columns` picks a frame's columns by name.
    """
    if (names := frame_names(name, value)) is None:
        return _column_to_numbers(name, value)
    columns, distinct = names if columns is None else tuple(columns), set(names)
    if absent := [column for column in columns if column not in distinct]:
        raise ValueError(f"{name} lacks the columns {absent}; it has {list(names)}")
    is_whole = columns == names and len(distinct) == len(names)
    positions = range(len(names)) if is_whole else [position_of(c, names) for c in columns]
    if backend_of(value) == "pandas":  # One block of plain numbers needs no copy.
        dtypes = set((picked := value if is_whole else value.iloc[:, positions]).dtypes)
        if len(dtypes) == 1 and all(map(_is_plain, dtypes)):
            return picked.to_numpy()
    parts = []
    for j in positions:
        label = f"column {names[j]!r} of {name}"
        part = _column_to_numbers(label, column_at(value, j))
        assert part is not None
        check_integers(label, part)
        parts.append(part)
    if not parts:
        return np.zeros((len(value), 0), bool)
    kinds = {part.dtype.char for part in parts}
    return by_rows(parts, np.dtype("f" if kinds - {"?"} == {"f"} else "d"))


def _column_to_numbers(name: str, value: Any) -> np.ndarray | None:
    if (plain := plain_numbers(value)) is not None:
        return plain
    series = wrap(name, value)
    return None if series is None else series_to_numbers(name, series)


def are_large(integers: np.ndarray) -> bool:
    """Whether float64 would round some of these."""
    if integers.dtype.kind not in "iu" or integers.itemsize < 8 or not integers.size:
        return False
    return max(int(integers.max()), -int(integers.min())) >= EXACT_INTEGERS


def check_integers(name: str, values: np.ndarray, axis: int = 0) -> None:
    """Warn if `values` are integers whose differences along `axis` float64 would lose."""
    if are_large(values):
        warn_if_blurred(name, values, axis)


def series_to_numbers(name: str, series: Any) -> np.ndarray:
    """A Narwhals series as numbers."""
    if (times := read_times(series)) is not None:
        return seconds(name, times.values)
    dtype = series.dtype
    if dtype == nw.Object:
        return objects_to_numbers(name, series.to_numpy())
    if len(series) == (nulls := series.null_count()):
        return np.full(nulls, np.nan)
    if not (dtype.is_numeric() or dtype == nw.Boolean or "halffloat" in _arrow_type(series)):
        raise TypeError(_not_numeric(name, "text" if dtype == nw.String else f"{dtype} values"))
    if dtype in (nw.Decimal, nw.Int128, nw.UInt128):
        return objects_to_numbers(name, np.fromiter(series.to_list(), object, len(series)))
    if not nulls or dtype.is_float():
        return series.to_numpy()
    present, numbers = ~series.is_null().to_numpy(), np.full(len(series), np.nan)
    numbers[present] = values = series.drop_nulls().to_numpy()
    check_integers(name, values)
    return numbers


def _arrow_type(series: Any) -> str:
    return str(getattr(series.to_native(), "type", ""))


def objects_to_numbers(name: str, items: np.ndarray) -> np.ndarray:
    """An array of Python's numbers and times as floats."""
    return np.array([_number(name, item) for item in items.flat], float).reshape(items.shape)


def _number(name: str, item: Any) -> float:
    if is_missing(item):
        return np.nan
    if is_time(item):
        return float(seconds(name, np.asarray(as_numpy(item))))
    if isinstance(item, str | bytes) or not hasattr(item, "__float__"):
        raise TypeError(_not_numeric(name, "text" if isinstance(item, str) else repr(type(item))))
    return float(item)


def _not_numeric(name: str, found: str) -> str:
    return (
        f"{name} holds {found}, not numbers. Convert it or leave it out; for a category, use "
        "jaxlsq.ols with a formula."
    )


def index_of(value: Any) -> Any:
    """The row labels of a pandas frame or series; None for anything else."""
    pandas = sys.modules.get("pandas")
    has_index = pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)
    return value.index if has_index else None


def check_indexes(**arguments: Any) -> None:
    """Rows are paired by position, so pandas arguments must agree on their labels."""
    indexed = [(name, i) for name, a in arguments.items() if (i := index_of(a)) is not None]
    for name, index in indexed[1:]:
        if not index.equals(indexed[0][1]):
            raise ValueError(
                f"the indexes of {indexed[0][0]} and {name} differ, and rows are paired by "
                "position. Align them first, or pass .to_numpy() if they are already in step."
            )


def with_index(index: Any, table: np.ndarray) -> Any:
    """`table` with these row labels of pandas', if there are any."""
    if index is None:
        return table
    return sys.modules["pandas"].DataFrame(table, index=index, copy=False)


def make_frame(
    columns: Mapping[str, np.ndarray], backend: str | None, zones: Mapping[str, str] | None = None
) -> Any:
    """A frame of `backend`, or of the first library that is installed.

    `zones` gives the time zone of those columns of dates that have one, and so are in UTC.
    """
    if backend is None:
        backend = next(filter(importlib.util.find_spec, BACKENDS), None)
        if backend is None:
            raise ImportError("a frame needs pandas, polars or pyarrow; install one of them")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS} or None, got {backend!r}")
    data = {
        name: _for_polars(values) if backend == "polars" else values
        for name, values in columns.items()
    }
    frame = nw.from_dict(data, backend=importlib.import_module(backend))
    for name, zone in (zones or {}).items():
        dates = frame[name].dt.replace_time_zone("UTC")
        is_known = backend != "polars" or not OFFSET.fullmatch(zone)  # Polars has no bare offsets.
        frame = frame.with_columns(dates.dt.convert_time_zone(zone) if is_known else dates)
    return frame.to_native()


def _for_polars(values: np.ndarray) -> Any:
    """Polars infers types only from lists, and has no unit of time between a day and a ms."""
    if values.dtype.kind in "Mm" and values.dtype != "M8[D]":
        return values.astype(np.result_type(values.dtype, f"{values.dtype.kind}8[ms]"))
    return values.tolist() if values.dtype == object else values
