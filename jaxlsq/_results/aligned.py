"""Fits whose problems go with rows: each row has its own group, or its own window."""

import dataclasses
import numbers
from typing import Any, cast

import numpy as np

from .._inputs.conversion import ArrayInput, LabelInput, RowsInput
from .._inputs.keys import columns_like, encode, locate, sort_rows
from .._inputs.named_columns import NamedColumns, is_single
from .._kernels import trees
from .._kernels.arrays import Array, NumpyOrJax, is_tracer, lift, namespace, only
from .._runners.compiling import portable
from .._stages.solved import Solved
from . import indexing, new_rows
from .fit import Fit
from .hypothesis import check_level
from .new_rows import IntervalKind


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Aligned(Fit):
    """A batch whose last axis holds groups or windows."""

    def take(self, index: indexing.Positions) -> Any:
        """`self[index]` by position alone. A single group or window is a plain `Fit`."""
        items, picked = indexing.by_position(index, self.status.shape), super().take(index)
        if indexing.keeps_axis(items[-1 - self.about.several_targets]):
            return picked
        return Fit(picked.solved, picked.about.replace(by=()), picked.rows_given)

    def _predict(self, X: RowsInput, rows: Array, index: Array) -> NumpyOrJax:
        values = _predict(self.solved, index, rows, several=self.about.several_targets)
        return self._where_determined(values, X, rows, index)

    def _residuals(self, X: RowsInput, rows: Array, targets: Array, index: Array) -> NumpyOrJax:
        values = _residuals(self.solved, index, rows, targets, several=self.about.several_targets)
        return self._where_determined(values, X, rows, index)

    def _where_determined(
        self, values: Array, X: RowsInput, rows: Array, index: Array
    ) -> NumpyOrJax:
        if new_rows.has_empty_cells(self.solved, self.about, X):
            several = self.about.several_targets
            values = new_rows.without(
                values, _undetermined(self.solved, index, rows, several=several)
            )
        return cast(NumpyOrJax, values)

    def _limits(
        self, rows: Array, index: Array, level: float, kind: IntervalKind, weights: ArrayInput
    ) -> NumpyOrJax:
        precision = new_rows.read_precision(kind, weights, len(index))
        solved, several = self._with_covariance(), self.about.several_targets
        found = _limits(solved, index, rows, precision, level=check_level(level), several=several)
        return cast(NumpyOrJax, found)


@trees.register
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GroupFit(_Aligned):
    """The result of `fit_groups`: a `Fit` with one problem for each of its sorted `keys`.

    Given `groups`, the methods on new rows take each row by its own group's fit, in row order, and
    give NaN for a key that was never seen. After `ols` they read the groups from the frame.
    Otherwise they take every row by every group, as for any batch.
    """

    def predict(self, X: RowsInput, *, groups: LabelInput | None = None) -> NumpyOrJax:
        """Fitted values `[m]` or `[m, k]`, each by the fit of its row's group."""
        if (labels := self._labels(X, groups)) is None:
            return super().predict(X)
        rows = new_rows.read_design(self.solved, self.about, X, _concrete(labels))
        return self._predict(X, rows, self._index(labels, None if X is None else len(rows)))

    def residuals(
        self, X: RowsInput, y: ArrayInput | None = None, *, groups: LabelInput | None = None
    ) -> NumpyOrJax:
        """`y − predict(X, groups=groups)`."""
        if (labels := self._labels(X, groups, y)) is None:
            return super().residuals(X, y)
        rows, targets = new_rows.read_data(self.solved, self.about, X, y, _concrete(labels))
        index = self._index(labels, len(targets if X is None else rows))
        return self._residuals(X, rows, targets, index)

    def predict_interval(
        self,
        X: RowsInput,
        level: float = 0.95,
        *,
        kind: IntervalKind = "prediction",
        weights: ArrayInput = 1.0,
        groups: LabelInput | None = None,
    ) -> NumpyOrJax:
        """`Fit.predict_interval`, for each row by the fit of its group."""
        if (labels := self._labels(X, groups)) is None:
            return super().predict_interval(X, level, kind=kind, weights=weights)
        rows = new_rows.read_design(self.solved, self.about, X, _concrete(labels))
        index = self._index(labels, None if X is None else len(rows))
        return self._limits(rows, index, level, kind, weights)

    def _labels(self, X: Any, groups: Any, y: Any = None) -> Any:
        """The columns of the rows' keys, or a tracer; None if every row goes with every problem."""
        keys, by = self.about.labels.keys, self.about.by
        if groups is None:
            if not by or not new_rows.is_by_name(self.about, X) or is_single(X):
                return None
            columns = NamedColumns(X)
            groups = {name: columns.native(name) for name in by}
        if keys is None:
            raise ValueError("this fit lost its keys when it was indexed by a traced array")
        if is_tracer(groups):
            return groups
        is_row = getattr(X, "ndim", None) == 1 and new_rows.is_record(self.about, X)
        return columns_like(keys, groups, X=None if is_row else X, y=y)

    def _index(self, groups: Any, rows: int | None) -> Array:
        """The problem of each row, or −1."""
        keys = self.about.labels.keys
        assert keys is not None
        if not is_tracer(groups):
            count = len(next(iter(groups.values())))
            index = locate(keys, groups, count if rows is None or count == 1 else rows)
            return index if rows is None else np.broadcast_to(index, rows)
        if keys.values.dtype.kind not in "iu" or groups.ndim != 1:
            raise TypeError("groups can be traced only if the keys are one column of integers")
        order = keys.values.argsort()
        return _look_up(keys.values[order], order, groups)


@portable
def _look_up(known: Array, places: Array, groups: Array) -> Array:
    """The place of each of the `groups` among the sorted `known` keys, or −1."""
    found = namespace(groups).searchsorted(known, groups)
    return only(known[found] == groups, places[found], -1)


@trees.register
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RollingFit(_Aligned):
    """The result of `fit_rolling`: a `Fit` with one problem for each row, whose window ends there.

    The methods on rows take row i by entry `i − lag` of its series, and give NaN where there is
    none. With `lag=1` no row is predicted by a fit that has seen it.
    """

    def predict(self, X: RowsInput, *, lag: int = 0) -> NumpyOrJax:
        """Fitted values `[..., n]` or `[..., n, k]` at the n rows of the series."""
        rows = new_rows.read_design(self.solved, self.about, X)
        index = self._index(lag, None if X is None else rows)
        return self._predict(X, rows, index)

    def residuals(self, X: RowsInput, y: ArrayInput | None = None, *, lag: int = 0) -> NumpyOrJax:
        """`y − predict(X, lag=lag)`."""
        rows, targets = new_rows.read_data(self.solved, self.about, X, y)
        index = self._index(lag, rows)
        return self._residuals(X, rows, targets, index)

    def predict_interval(
        self,
        X: RowsInput,
        level: float = 0.95,
        *,
        kind: IntervalKind = "prediction",
        weights: ArrayInput = 1.0,
        lag: int = 0,
    ) -> NumpyOrJax:
        """`Fit.predict_interval`, for each row by the entry `lag` before it."""
        rows = new_rows.read_design(self.solved, self.about, X)
        index = self._index(lag, None if X is None else rows)
        return self._limits(rows, index, level, kind, weights)

    def _index(self, lag: int, rows: Array | None) -> np.ndarray:
        """The problem of each row, or −1."""
        n, keys = self.status.shape[-1 - self.about.several_targets], self.about.labels.keys
        if not (isinstance(lag, numbers.Integral) and lag >= 0):
            raise ValueError(f"lag must be a non-negative integer, got {lag!r}")
        if rows is not None and rows.shape[-2] != n:
            raise ValueError(
                f"X must have the {n} rows of the series, got {rows.shape[-2]}. To predict new "
                "rows by the latest window, index the fit first, as in f[-1].predict(X)."
            )
        index = np.maximum(np.arange(n) - lag, -1)
        if not self.about.by or keys is None or lag == 0:
            return index
        distinct, codes = encode({name: keys.columns[name] for name in self.about.by}, n)
        order = sort_rows(codes, len(distinct))[0]
        order = np.arange(n) if order is None else order
        earlier = np.empty_like(index)
        earlier[order] = np.where(index >= 0, order[index], -1)
        return np.where(codes[earlier] == codes, earlier, -1)


def _concrete(labels: Any) -> new_rows.Groups:
    """The columns that tell a formula's series apart. With a single key there is one series."""
    if is_tracer(labels):
        return None
    return labels if len(next(iter(labels.values()))) > 1 else {}


# In these stages each row is a problem of its own, with the answer at its `index` and one row.


@portable
def _predict(solved: Solved, index: Array, X: Array, *, several: bool) -> Array:
    each = _for_rows(_without_covariance(solved), index, several)
    return _by_row(new_rows.predict(each, X[..., None, :], several=several), index, int(several))


@portable
def _residuals(solved: Solved, index: Array, X: Array, y: Array, *, several: bool) -> Array:
    each = _for_rows(_without_covariance(solved), index, several)
    X, y = X[..., None, :], namespace(y).expand_dims(y, -1 - several)
    return _by_row(new_rows.residuals(each, X, y, several=several), index, int(several))


@portable
def _limits(
    solved: Solved, index: Array, X: Array, weights: Array, *, level: float, several: bool
) -> Array:
    each, X, weights = _for_rows(solved, index, several), X[..., None, :], weights[..., None]
    found = new_rows.limits(each, X, weights, level=level, several=several)
    return _by_row(found, index, 1 + several)


@portable
def _undetermined(solved: Solved, index: Array, X: Array, *, several: bool) -> Array:
    each = _for_rows(solved._replace(spread=None), index, several)
    return new_rows.undetermined(each, X[..., None, :], several=several).squeeze(-1 - several)


def _without_covariance(solved: Solved) -> Solved:
    return solved._replace(factor=solved.factor._replace(root=None), spread=None)


def _for_rows(solved: Solved, index: Array, several: bool) -> Solved:
    shape = solved.status.shape
    items: list[Any] = [slice(None)] * len(shape)
    items[-1 - several] = index
    return indexing.select(solved._replace(trace=None), items, shape)


def _by_row(values: Array, index: Array, trailing: int) -> Array:
    """Drop the axis of each problem's single row, with NaN for the rows that have no problem."""
    values = values.squeeze(-1 - trailing)
    return only(lift((index >= 0)[(..., *[None] * trailing)], values.ndim), values)
