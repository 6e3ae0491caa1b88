"""Turn the labels of rows into sorted keys and integer codes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._kernels import sizes
from .._kernels.lazy import JaxArray, Tracer
from .frames import check_indexes, column_names, factorise, wrap
from .labels import Keys


def key_columns(groups: Any, **given: Any) -> dict[str, Any]:
    """One column of labels or several, by name. Their pandas indexes must be those of `given`."""
    frame = wrap("groups", groups)
    if hasattr(frame, "columns"):
        columns = {str(series.name): series.to_native() for series in frame.iter_columns()}
    elif isinstance(groups, Mapping):
        columns = {str(name): column for name, column in groups.items()}
    else:
        parts = [groups]
        if isinstance(groups, np.ndarray | JaxArray) and groups.ndim == 2:
            parts = list(groups.T)
        elif isinstance(groups, list) and groups and isinstance(groups[0], tuple):
            parts = list(zip(*groups, strict=True))
        elif isinstance(groups, list | tuple) and groups and _is_column(groups[0]):
            parts = list(groups)
        names = [(column_names(part) or ("group",))[0] for part in parts]
        if len(set(names)) < len(names):
            names = [f"{name}_{j}" for j, name in enumerate(names)]
        columns = dict(zip(names, parts, strict=True))
    if not columns or not all(map(_is_column, columns.values())):
        raise TypeError(
            "groups must hold a label for each row, or be a frame, dict or tuple of such columns; "
            f"got {groups!r:.60}. Only ols looks up columns by name."
        )
    for column in columns.values():
        check_indexes(**given, groups=column)
    return columns


def _is_column(value: Any) -> bool:
    sized = hasattr(value, "__len__") and not isinstance(value, str | bytes)
    return sized and getattr(value, "ndim", 1) == 1


def encode(columns: Mapping[str, Any], n: int) -> tuple[Keys, np.ndarray]:
    """The sorted distinct keys, and the position of each of `n` rows' key: −1 if it is missing."""
    keys: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        if isinstance(column, Tracer):
            raise TypeError(
                "traced groups must be one array of integers, given to fit_groups with num_groups"
            )
        if len(column) != n:
            raise ValueError(f"groups must have a label for each of {n} rows, got {len(column)}")
        distinct, own = _number(column)
        if not keys:
            keys, codes = {name: distinct}, own
            continue
        known, radix = (codes >= 0) & (own >= 0), max(len(distinct), 1)
        pairs, numbered = _number(codes[known].astype(np.int64) * radix + own[known])
        keys = {other: values[pairs // radix] for other, values in keys.items()}
        keys[name], codes = distinct[pairs % radix], np.full(n, -1, np.int32)
        codes[known] = numbered
    return Keys(keys), codes


def _number(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """`factorise`, with shortcuts for the labels that long tables have."""
    series = wrap("groups", column)
    if series is not None and len(series) and not series.null_count():
        import narwhals.stable.v2 as nw

        if series.dtype in (nw.String, nw.Categorical, nw.Enum):
            # The frame's own library hashes text without making a Python object of each label.
            present = series.unique()
            distinct, positions = factorise("groups", present.to_native())
            codes = series.replace_strict(present.to_list(), positions.tolist())
            return distinct, codes.to_numpy().astype(np.int32)
        column = series.to_numpy() if series.dtype.is_integer() else column
    elif series is None and not isinstance(column, np.ndarray):
        # NumPy would turn the numbers among text into text, and NaN into a label.
        mixed = (values := np.asarray(column)).dtype.kind in "US"
        column = np.array(column, object) if mixed else values
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu" and column.size:
        low, high = column.min(), column.max()
        if int(high) - int(low) < min(sizes.DENSE_SPAN * column.size, np.iinfo(column.dtype).max):
            offsets = column - low if low else column
            seen = np.zeros(int(high - low) + 1, bool)
            seen[offsets] = True
            distinct = np.flatnonzero(seen).astype(column.dtype) + low
            return distinct, (seen.cumsum(dtype=np.int32) - 1).take(offsets)
    return factorise("groups", column)


def locate(keys: Keys, groups: Any, n: int) -> np.ndarray:
    """The position in `keys` of each of `n` rows' key: −1 if it is missing or was never seen."""
    columns = key_columns(groups)
    if len(columns) != len(keys.columns):
        raise ValueError(
            f"groups must have the columns {list(keys.columns)}, as in the fit; got {list(columns)}"
        )
    if set(columns) == set(keys.columns):
        columns = {name: columns[name] for name in keys.columns}
    asked, codes = encode(columns, n)

    def items(own: Keys) -> Any:
        # Dates are compared in one unit, whichever each was given in.
        columns = (
            column.astype("M8[us]") if column.dtype.kind == "M" else column
            for column in own.columns.values()
        )
        return zip(*(column.tolist() for column in columns), strict=True)

    position = {key: i for i, key in enumerate(items(keys))}
    return np.array([*(position.get(key, -1) for key in items(asked)), -1])[codes]


def sort_rows(codes: np.ndarray, groups: int) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """A stable order of the rows by code, None if they are in it, and each group's run in it."""
    order = None
    if (codes[1:] < codes[:-1]).any():
        # Sorting plain integers is several times faster than argsort.
        bits = len(codes).bit_length()
        packed = codes.astype(np.int64)
        packed <<= bits
        packed |= np.arange(len(codes))
        packed.sort()
        edges = packed.searchsorted(np.arange(groups + 1) << bits)
        order = np.bitwise_and(packed, (1 << bits) - 1, packed)
    else:
        edges = codes.searchsorted(np.arange(groups + 1, dtype=codes.dtype))
    return order, edges[:-1], edges[1:]
