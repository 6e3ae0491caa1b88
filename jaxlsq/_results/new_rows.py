"""Read the rows that users give to a fit's methods, and evaluate the fit at them.

Arrays here have the user's order of axes: y and fitted values are `[..., m]` or `[..., m, k]`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
lazy import jax

from .._inputs.arguments import read
from .._inputs.conversion import ArrayInput, RowsInput, as_array, narrow
from .._inputs.frames import check_indexes, column_names, frame_names, index_of, to_numbers
from .._inputs.labels import Formula
from .._inputs.messages import warn_caller
from .._inputs.named_columns import NamedColumns, holds_records, is_single
from .._inputs.sparse_input import compress, is_sparse
from .._kernels.arrays import Array, finite, is_jax, is_jax_array, lift, namespace, only
from .._kernels.products import norm
from .._runners.compiling import portable
from .._stages.solved import Solved
from .._statistics import prediction
from .._statistics.whitening import inestimable, less_means, may_be_deficient
from .about import About, swap_targets, target_names

type IntervalKind = Literal["prediction", "confidence"]
# The columns of labels whose groups a formula's lags stay within, if not those of the frame.
Groups = Mapping[str, Any] | None


def read_design(
    solved: Solved, about: About, X: RowsInput, groups: Groups = None, *, takes_sparse: bool = False
) -> Array:
    """New rows as an array `[..., m, p]`: a frame by its formula, or by its columns' names."""
    p = solved.coef.shape[-1]
    nothing: np.ndarray = np.zeros((1, 0), bool)
    rows = nothing if X is None else _features(about, X, groups, takes_sparse)
    if p > 1 and rows.shape == (p,) and index_of(X) is not None:  # A row of a frame.
        rows = rows[None]
    given, rows = rows.shape, _as_column(rows) if rows.ndim < 2 else rows
    if rows.shape[-1:] != (p,):
        raise ValueError(
            f"X must have shape [..., m, {p}], got {given}. For a single row, pass X[None]."
        )
    return _like_results(solved, "X", rows, -2)


def read_data(
    solved: Solved,
    about: About,
    X: RowsInput,
    y: ArrayInput | None,
    groups: Groups = None,
    *,
    takes_sparse: bool = False,
) -> tuple[Array, Array]:
    """Rows and their targets, as arrays. A formula finds the targets in `X`."""
    several, formula = about.several_targets, about.labels.formula
    if y is not None and index_of(X) is not None and not is_record(about, X):
        check_indexes(X=X, y=y)
    if y is None:
        if formula is None:
            raise TypeError("y is needed, unless the fit was made by ols")
        targets = formula.response(X, target_names(solved, about), groups)
        y = targets if several else targets[:, 0]
    elif several and about.labels.targets is not None:
        y = _by_name("y", y, about.labels.targets)
    rows = None if X is None else _features(about, X, groups, takes_sparse)
    rows = _as_column(rows) if rows is not None and rows.ndim == 0 else rows
    data, layout = read(
        rows, _as_column(as_array("y", y))[0] if is_single(y) else y, takes_sparse=takes_sparse
    )
    if layout.several_targets != several:
        expected = "[..., n, k]" if several else "[..., n]"
        raise ValueError(f"y must be {expected}, as it was in the fit; got {data.y.shape}")
    rows = read_design(solved, about, data.X, takes_sparse=takes_sparse)
    return rows, _like_results(solved, "y", data.y, -1 - several)


def read_precision(kind: IntervalKind, weights: ArrayInput, rows: int) -> Array:
    """The weights of what an interval covers: a new observation, or a mean, which has no noise."""
    if kind not in ("prediction", "confidence"):
        raise ValueError(f"kind must be 'prediction' or 'confidence', got {kind!r}")
    precision = as_array("weights", weights if kind == "prediction" else np.inf)
    if precision.shape[-1:] not in ((), (1,), (rows,)):
        raise ValueError(f"weights must be a scalar or [..., {rows}], got {precision.shape}")
    return precision if is_jax(precision) else precision.copy()  # JAX may read it late.


def is_by_name(about: About, X: RowsInput) -> bool:
    """Whether a formula reads `X`. An array holds the formula's columns themselves."""
    is_array = is_sparse(X) or ((isinstance(X, np.ndarray) or is_jax_array(X)) and X.ndim > 0)
    return about.labels.formula is not None and X is not None and not is_array


def is_record(about: About, X: RowsInput) -> bool:
    """Whether `X` is a dict, a list of records, or one row of a frame."""
    formula = about.labels.formula
    names = about.labels.features if formula is None else formula.variables(formula.terms)
    return holds_records(X, names or ())


def _features(about: About, X: RowsInput, groups: Groups, takes_sparse: bool) -> Array:
    if takes_sparse and is_sparse(X):
        return compress(X)
    formula, names = about.labels.formula, about.labels.features
    if formula is not None and is_by_name(about, X):
        return formula.design(_as_frame(formula, X), groups)
    if names is not None:
        return _by_name("X", X, names)
    if holds_records(X, ()) and not isinstance(X, tuple):
        raise TypeError("X gives columns by name, but the fit was made from an array with none")
    return as_array("X", X)


def _by_name(name: str, value: Any, columns: Sequence[str]) -> Array:
    """These `columns` of a frame or of records. An array has no names, and is taken as it is."""
    if holds_records(value, columns):
        given = NamedColumns(value)
        parts = [as_array(f"column {own!r} of {name}", given.native(own)) for own in columns]
        return namespace(*parts).stack(parts, -1)
    named = to_numbers(name, value, columns)
    return as_array(name, value) if named is None else named


def _as_frame(formula: Formula, X: Any) -> Any:
    """A single value or a single series stands for the column of a formula that reads only one."""
    names = formula.variables(formula.terms)
    if frame_names("X", X) is not None or holds_records(X, names):
        return X
    if len(names) == 1 and (is_single(X) or column_names(X) == names):
        return {names[0]: X}
    if is_single(X):
        raise TypeError(f"the formula reads the columns {list(names)}; give a dict of their values")
    return X


def _like_results(solved: Solved, name: str, array: Array, row_axis: int) -> Array:
    """`array` in the fit's dtype. Among NumPy arrays, the wider of the two is kept."""
    dtype = solved.coef.dtype
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, got dtype {array.dtype}")
    if not is_jax(solved.coef, array):
        return array.astype(np.result_type(array.dtype, dtype), copy=False)
    if is_sparse(array):
        raise TypeError("a fit of JAX arrays takes no sparse rows; pass X.toarray()")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    array = narrow(name, array, dtype, row_axis)
    return array if array.dtype == dtype else _cast(array, dtype=dtype)


@portable
def _as_column(values: Array) -> Array:
    return values.reshape(-1, 1) if values.ndim == 0 else values[:, None]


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


def has_empty_cells(solved: Solved, about: About, X: RowsInput) -> bool:
    """Whether `X` is a frame that could hold a combination of levels on which a fit had no row."""
    formula = about.labels.formula
    if formula is None or not formula.state().levels or not is_by_name(about, X):
        return False
    return solved.factor.root is not None and may_be_deficient(solved)


@portable
def undetermined(solved: Solved, X: Array, *, several: bool) -> Array:
    """Shaped like `predict`: the fitted values that would change with the order of the levels."""
    X = for_targets(X, 2, several)
    is_number = namespace(X).isfinite(prediction.fitted(solved, X))
    X = lift(finite(X), is_number.ndim + 1)
    outside = norm(inestimable(solved, X, less_means(solved, X))[0])
    return swap_targets(is_number & (outside > 0), several)


def without(values: Array, undetermined: Array) -> Array:
    """`values` with NaN where they are `undetermined`, and a warning if there are any."""
    if not is_jax(undetermined) and (count := np.count_nonzero(undetermined & (values == values))):
        warn_caller(
            f"{count} of the fitted values are NaN, because the fit does not determine them: it "
            "had no row with their combination of levels, or its columns were collinear",
            RuntimeWarning,
        )
    return only(~undetermined, values)


def where_determined(values: Array, solved: Solved, about: About, X: RowsInput, rows: Array) -> Any:
    """Fitted values or residuals at `rows`, the design of `X`, less those in empty cells."""
    if not has_empty_cells(solved, about, X):
        return values
    return without(values, undetermined(solved, rows, several=about.several_targets))
