"""Read the rows that users give to a fit's methods, and evaluate the fit at them.

Arrays here have the user's order of axes: y and fitted values are `[..., m]` or `[..., m, k]`.
"""

from typing import Literal

import numpy as np

from .._inputs.arguments import read
from .._inputs.conversion import ArrayInput, RowsInput, as_array, narrow
from .._inputs.frames import check_indexes, to_numbers
from .._kernels.arrays import Array, is_jax
from .._kernels.lazy import JaxArray, jax
from .._runners.compiling import portable
from .._stages.solved import Solved
from .._statistics import prediction
from .about import About, swap_targets, target_names

IntervalKind = Literal["prediction", "confidence"]


def read_design(solved: Solved, about: About, X: RowsInput) -> Array:
    """New rows as an array `[..., m, p]`: a frame by its formula, or by its columns' names."""
    p = solved.coef.shape[-1]
    nothing: np.ndarray = np.zeros((1, 0), bool)
    rows = nothing if X is None else _features(about, X)
    given, rows = rows.shape, _as_column(rows) if rows.ndim == 1 else rows
    if rows.shape[-1:] != (p,):
        raise ValueError(
            f"X must have shape [..., m, {p}], got {given}. For a single row, pass X[None]."
        )
    return _like_results(solved, "X", rows, -2)


def read_data(
    solved: Solved, about: About, X: RowsInput, y: ArrayInput | None
) -> tuple[Array, Array]:
    """Rows and their targets, as arrays. A formula finds the targets in `X`."""
    several, formula = about.several_targets, about.labels.formula
    check_indexes(X=X, y=y)
    if y is None:
        if formula is None:
            raise TypeError("y is needed, unless the fit was made by ols")
        targets = formula.response(X, target_names(solved, about))
        y = targets if several else targets[:, 0]
    elif several and (named := to_numbers("y", y, about.labels.targets)) is not None:
        y = named
    data, layout = read(None if X is None else _features(about, X), y)
    if layout.several_targets != several:
        expected = "[..., n, k]" if several else "[..., n]"
        raise ValueError(f"y must be {expected}, as it was in the fit; got {data.y.shape}")
    return read_design(solved, about, data.X), _like_results(solved, "y", data.y, -1 - several)


def read_precision(kind: IntervalKind, weights: ArrayInput, rows: int) -> Array:
    """The weights of what an interval covers: a new observation, or a mean, which has no noise."""
    if kind not in ("prediction", "confidence"):
        raise ValueError(f"kind must be 'prediction' or 'confidence', got {kind!r}")
    precision = as_array("weights", weights if kind == "prediction" else np.inf)
    if precision.shape[-1:] not in ((), (1,), (rows,)):
        raise ValueError(f"weights must be a scalar or [..., {rows}], got {precision.shape}")
    return precision


def _features(about: About, X: RowsInput) -> Array:
    labels = about.labels
    if labels.formula is not None and not isinstance(X, np.ndarray | JaxArray):
        return labels.formula.design(X)
    named = to_numbers("X", X, labels.features)
    return as_array("X", X) if named is None else named


def _like_results(solved: Solved, name: str, array: Array, row_axis: int) -> Array:
    """`array` in the fit's dtype. Among NumPy arrays, the wider of the two is kept."""
    dtype = solved.coef.dtype
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, got dtype {array.dtype}")
    if not is_jax(solved.coef, array):
        return array.astype(np.result_type(array.dtype, dtype), copy=False)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    array = narrow(name, array, dtype, row_axis)
    return array if array.dtype == dtype else _cast(array, dtype=dtype)


@portable
def _as_column(values: Array) -> Array:
    return values[:, None]


@portable
def _cast(array: Array, *, dtype: np.dtype) -> Array:
    return array.astype(dtype)


def for_targets(array: Array, core: int, several_targets: bool) -> Array:
    """`array` with an axis that all targets share, before its last `core` axes."""
    if not several_targets or array.ndim < core:
        return array
    return array[(..., None, *[slice(None)] * core)]


@portable
def predict(solved: Solved, X: Array, *, several: bool) -> Array:
    return swap_targets(prediction.fitted(solved, for_targets(X, 2, several)), several)


@portable
def residuals(solved: Solved, X: Array, y: Array, *, several: bool) -> Array:
    X, y = for_targets(X, 2, several), swap_targets(y, several)
    return swap_targets(prediction.residuals(solved, X, y), several)


@portable
def limits(solved: Solved, X: Array, weights: Array, *, level: float, several: bool) -> Array:
    X, weights = for_targets(X, 2, several), for_targets(weights, 1, several)
    found = prediction.limits(solved, X, weights, level)
    return found.swapaxes(-3, -2) if several else found
