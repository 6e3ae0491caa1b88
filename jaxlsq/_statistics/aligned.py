"""Fits whose problems go with rows: each row has its own group, or its own window."""

import dataclasses
import numbers
from typing import Any, Literal

import jax
import numpy as np

from .._host.arrays import as_array, namespace
from .._host.keys import encode, locate, sort_rows
from .._host.labels import NO_LABELS
from .._solvers.problem import static
from . import indexing
from .fit import Fit
from .inference import lift
from .solution import Values

Interval = Literal["prediction", "confidence"]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Aligned(Fit):
    """A batch whose last axis holds groups or windows. `index` says which one each row takes."""

    _by: tuple[str, ...] = static(())  # the key columns that name a group

    @classmethod
    def from_fit(cls, fit: Fit, by: tuple[str, ...] = ()) -> Any:
        return cls(**vars(fit), _by=by)

    def take(self, index: Any) -> Any:
        """`self[index]` by position alone. A single group or window is a plain `Fit`."""
        items = indexing.by_position(index, self.status.shape)
        last, picked = items[-1 - self._several_targets], super().take(index)
        return picked if isinstance(last, slice) or np.ndim(last) else _plain(picked)

    def _each_row(self, index: Values, with_root: bool) -> Fit:
        fit = _plain(self).labelled(NO_LABELS)
        if not with_root:
            fit = dataclasses.replace(fit, _factor=fit._factor._replace(root=None), _spread=None)
        return fit.take((..., index, slice(None)) if self._several_targets else (..., index))

    def _by_row(self, values: Values, index: Values, trailing: int = 0) -> Values:
        """Drop the axis of each problem's single row, with NaN for the rows that have none."""
        trailing += self._several_targets
        values = values.squeeze(-1 - trailing)
        known = lift((index >= 0)[(..., *[None] * trailing)], values.ndim)
        return namespace(values).where(known, values, np.nan)

    def _predict_rows(self, X: Values, index: Values) -> Values:
        return self._by_row(self._each_row(index, False).predict(X[..., None, :]), index)

    def _residual_rows(self, X: Values, y: Values, index: Values) -> Values:
        several = self._several_targets
        X, y = X[..., None, :], namespace(y).expand_dims(y, -1 - several)
        y = lift(y, X.ndim - 1 + several)
        return self._by_row(self._each_row(index, False).residuals(X, y), index)

    def _interval_rows(
        self, X: Values, index: Values, level: float, kind: Interval, weights: Any
    ) -> Values:
        weights = as_array("weights", weights)
        limits = self._each_row(index, True).predict_interval(
            X[..., None, :], level, kind=kind, weights=weights[..., None]
        )
        return self._by_row(limits, index, trailing=1)


def _plain(fit: Fit) -> Fit:
    return Fit(**{field.name: getattr(fit, field.name) for field in dataclasses.fields(Fit)})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GroupFit(_Aligned):
    """The result of `fit_groups`: a `Fit` with one problem for each of its sorted `keys`.

    Given `groups`, the methods on new rows take each row by its own group's fit, in row order, and
    give NaN for a key that was never seen. After `ols` they read the groups from the frame.
    Otherwise they take every row by every group, as for any batch.
    """

    def predict(self, X: Any, *, groups: Any = None) -> Values:
        """Fitted values `[m]` or `[m, k]`, each by the fit of its row's group."""
        rows = self._design(X)
        index = self._index(X, groups, rows)
        return self._predict(rows) if index is None else self._predict_rows(rows, index)

    def residuals(self, X: Any, y: Any = None, *, groups: Any = None) -> Values:
        """`y − predict(X, groups=groups)`."""
        rows, targets = self._data(X, y)
        index = self._index(X, groups, targets if X is None else rows)
        if index is None:
            return super().residuals(X, y)
        return self._residual_rows(rows, targets, index)

    def predict_interval(
        self,
        X: Any,
        level: float = 0.95,
        *,
        kind: Interval = "prediction",
        weights: Any = 1.0,
        groups: Any = None,
    ) -> Values:
        """`Fit.predict_interval`, for each row by the fit of its group."""
        rows = self._design(X)
        if (index := self._index(X, groups, rows)) is None:
            return super().predict_interval(rows, level, kind=kind, weights=weights)
        return self._interval_rows(rows, index, level, kind, weights)

    def _index(self, X: Any, groups: Any, rows: Values) -> Values | None:
        keys = self._labels.keys
        if groups is None:
            if not self._by or isinstance(X, np.ndarray | jax.Array):
                return None
            groups = {name: X[name] for name in self._by}
        if keys is None:
            raise ValueError("this fit lost its keys when it was indexed by a traced array")
        if not isinstance(groups, jax.core.Tracer):
            count = len(groups) if X is None and np.ndim(groups) == 1 else len(rows)
            return locate(keys, groups, count)
        if keys.values.dtype.kind not in "iu" or groups.ndim != 1:
            raise TypeError("groups can be traced only if the keys are one column of integers")
        order = keys.values.argsort()
        found = jax.numpy.searchsorted(known := jax.numpy.asarray(keys.values[order]), groups)
        return jax.numpy.where(known[found] == groups, jax.numpy.asarray(order)[found], -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RollingFit(_Aligned):
    """The result of `fit_rolling`: a `Fit` with one problem for each row, whose window ends there.

    The methods on rows take row i by entry `i − lag` of its series, and give NaN where there is
    none. With `lag=1` no row is predicted by a fit that has seen it.
    """

    def predict(self, X: Any, *, lag: int = 0) -> Values:
        """Fitted values `[..., n]` or `[..., n, k]` at the n rows of the series."""
        rows = self._design(X)
        return self._predict_rows(rows, self._index(lag, None if X is None else rows))

    def residuals(self, X: Any, y: Any = None, *, lag: int = 0) -> Values:
        """`y − predict(X, lag=lag)`."""
        rows, targets = self._data(X, y)
        return self._residual_rows(rows, targets, self._index(lag, rows))

    def predict_interval(
        self,
        X: Any,
        level: float = 0.95,
        *,
        kind: Interval = "prediction",
        weights: Any = 1.0,
        lag: int = 0,
    ) -> Values:
        """`Fit.predict_interval`, for each row by the entry `lag` before it."""
        rows = self._design(X)
        index = self._index(lag, None if X is None else rows)
        return self._interval_rows(rows, index, level, kind, weights)

    def _index(self, lag: int, rows: Values | None) -> np.ndarray:
        n, keys = self.status.shape[-1 - self._several_targets], self._labels.keys
        if not (isinstance(lag, numbers.Integral) and lag >= 0):
            raise ValueError(f"lag must be a non-negative integer, got {lag!r}")
        if rows is not None and rows.shape[-2] != n:
            raise ValueError(
                f"X must have the {n} rows of the series, got {rows.shape[-2]}. To predict new "
                "rows by the latest window, index the fit first, as in f[-1].predict(X)."
            )
        index = np.maximum(np.arange(n) - lag, -1)
        if not self._by or keys is None or lag == 0:
            return index
        distinct, codes = encode({name: keys.columns[name] for name in self._by}, n)
        order = sort_rows(codes, len(distinct))[0]
        order = np.arange(n) if order is None else order
        earlier = np.empty_like(index)
        earlier[order] = np.where(index >= 0, order[index], -1)
        return np.where(codes[earlier] == codes, earlier, -1)
