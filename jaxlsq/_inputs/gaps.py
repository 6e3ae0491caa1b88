"""Which rows of a function's result are missing.

A gap travels in the values themselves, so a lag moves it and `fillna` fills it. But `x > 2` is
False where x is missing, and so is much that is built on it. Such rows must stay gaps.
"""
# mypy: disable-error-code="import-untyped"

import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues

from .columns import holds_labels, times_of, typed, with_gaps
from .numbering import number
from .times import split_seconds

# Stand-ins for a gap that lie beyond every threshold, even in float32.
FAR = 1e30
# A point of a column's range that is no mean, end or quantile of it, and no round number.
PIVOT = (5**0.5 - 1) / 2
# Two evaluations agree to this share of a column's range. Running sums round differently.
AGREEMENT = 1e-6


def unwrapped(value: Any) -> tuple[Any, Any]:
    """The values of a transform's result, and formulaic's notes on them if it made any."""
    metadata = getattr(value, "__formulaic_metadata__", None)
    return (value if metadata is None else value.__wrapped__), metadata


def has_rows(value: Any, rows: int) -> bool:
    """Whether `value` is a column, or several, with this many rows."""
    value = unwrapped(value)[0]
    if isinstance(value, dict):
        return bool(value) and all(has_rows(column, rows) for column in value.values())
    return getattr(value, "shape", ())[:1] == (rows,)


def missing_rows(value: Any) -> np.ndarray:
    value = unwrapped(value)[0]
    if isinstance(value, dict):
        return np.logical_or.reduce([missing_rows(column) for column in value.values()])
    missing = np.asarray(pd.isna(value if hasattr(value, "isna") else np.asarray(value)))
    return missing.any(tuple(range(1, missing.ndim)))


def gaps_among(values: Any, rows: int) -> np.ndarray:
    """The rows in which any column among `values` is missing. They may be nested in lists."""
    gaps = np.zeros(rows, bool)
    for value in values:
        if type(value) in (list, tuple):
            gaps |= gaps_among(value, rows)
        elif has_rows(value, rows):
            gaps |= missing_rows(value)
    return gaps


def mask(result: Any, gaps: np.ndarray, index: Any) -> Any:
    """`result`, of one column or several, with these rows missing."""
    if not gaps.any() or not (gaps & ~missing_rows(result)).any():
        return result
    values, metadata = unwrapped(result)
    if isinstance(values, dict):
        values = {key: mask(column, gaps, index) for key, column in values.items()}
    elif isinstance(values, pd.DataFrame):
        values = values.astype(float).mask(np.broadcast_to(gaps[:, None], values.shape))
    elif np.ndim(values) > 1:
        values = np.where(gaps[:, None], np.nan, values)
    elif isinstance(values, pd.Series) and values.dtype.kind in "Mm":  # It keeps its unit.
        values = values.mask(gaps).set_axis(index)
    else:
        values = with_gaps(typed("the result", values, index), gaps)
    return values if metadata is None else FactorValues(values, metadata)


def hidden_gaps(result: Any, gaps: np.ndarray, again: Callable[..., Any]) -> np.ndarray:
    """Those `gaps` in a function's arguments that it has taken for values.

    `again(change)` calls the function with `change` applied to each argument. A function that
    handles gaps on purpose gives them another result than it gives to an extreme value, or to an
    ordinary one. If it makes a column for each value, it gives them one too.
    """
    if not gaps.any():
        return gaps
    missing = missing_rows(result)
    moves_gaps = (missing & ~gaps).any()
    if moves_gaps or not (hidden := gaps & ~missing).any():
        return np.zeros_like(gaps)
    with warnings.catch_warnings(action="ignore"):
        try:
            found = as_matrix(result)
            others = [as_matrix(again(lambda a, x=x: _filled(a, x))) for x in (-FAR, FAR, None)]
            if any(other.shape != found.shape for other in others):
                return hidden & ~found.any(-1)
            return hidden & np.logical_or.reduce([agree(found, other) for other in others])
        except Exception:  # A user's function may refuse the stand-ins in any way it likes.
            return hidden


def _filled(value: Any, far: float | None) -> Any:
    """`value` with a stand-in for each gap: `far`, or else a number among its own."""
    if not isinstance(value, pd.Series) or not isinstance(value.dtype, np.dtype):
        return value
    if value.dtype.kind == "O":
        return value.mask(value.isna(), f"text beyond {far}")
    if value.dtype.kind != "f":
        return value
    if far is None:
        far = value.min() + PIVOT * (value.max() - value.min())
    return value.mask(value.isna(), far)


def as_matrix(result: Any) -> np.ndarray:
    """Any result as floats `[n, width]`, to compare it with another. Labels become their hashes."""
    values = unwrapped(result)[0]
    if isinstance(values, dict):
        return np.hstack([as_matrix(column) for column in values.values()])
    if np.ndim(values) > 1:
        return np.asarray(values, float)
    column = typed("the result", values, pd.RangeIndex(len(values)))
    if holds_labels(column):
        distinct, codes, _ = number("the result", column)
        hashes = [zlib.crc32(ascii(str(label)).encode()) for label in distinct]
        return np.array([*hashes, np.nan])[codes, None]
    if (times := times_of(column)) is not None:
        return np.add(*split_seconds(times.values))[:, None]
    return column.to_numpy(float, na_value=np.nan)[:, None]


def agree(whole: np.ndarray, other: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
    """For each of these `rows` of `whole`, whether `other` has the same values and gaps."""
    if other.shape != whole[rows].shape:
        return np.zeros(len(whole[rows]), bool)
    finite = np.isfinite(whole)
    low, high = (
        whole.min(0, where=finite, initial=np.inf),
        whole.max(0, where=finite, initial=-np.inf),
    )
    tolerance = AGREEMENT * np.maximum(high - low, 0)
    return np.isclose(other, whole[rows], 64 * np.finfo(float).eps, tolerance, equal_nan=True).all(
        -1
    )
