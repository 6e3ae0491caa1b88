"""Check a fit against the rows that it came from."""

import dataclasses
import numbers
import warnings
from typing import Any

import numpy as np

from .._host.arguments import read
from .._host.arrays import on_device
from .._host.frames import check_indexes
from .._host.warning import FitWarning
from .._statistics.diagnostics import Diagnostics, diagnostics
from .._statistics.fit import Fit
from .._statistics.portable import length, lift
from .._status import Status
from .fit import fit as refit


def diagnose(fit: Fit, X: Any, y: Any = None, *, weights: Any = None, lags: int = 1) -> Diagnostics:
    """Residuals, influence, collinearity, and tests of a fit's assumptions.

    Args:
        fit: The result of `fit` or `ols`.
        X: The rows that were fitted. After `ols`, the frame.
        y: Their targets; not needed after `ols`.
        weights: Their weights; not needed if `ols` took them from a column.
        lags: How many earlier rows the test for serial correlation looks at.

    Example:
        >>> import jaxlsq
        >>> x, y = [0, 1, 2, 9], [1, 3, 2, 7]
        >>> diagnose(jaxlsq.fit(x, y), x, y).leverage
        array([0.43, 0.33, 0.27, 0.97])
    """
    if not isinstance(fit, Fit) or fit._METHOD is not None:
        raise TypeError(f"diagnose takes a least-squares Fit, got {type(fit).__name__}")
    if fit.keys is not None:
        raise ValueError("diagnose takes one group or window at a time: pass fit[key] and its rows")
    if not (isinstance(lags, numbers.Integral) and lags > 0):
        raise ValueError(f"lags must be a positive integer, got {lags!r}")
    if weights is None and y is None and fit._labels.formula is not None:
        weights = fit._labels.formula.weights(X)
    if weights is None and fit._log_weights is not None:
        raise ValueError("the fit was weighted, so diagnose needs the same weights")
    check_indexes(X=X, weights=weights)
    X, y = fit._data(X, y)
    (_, _, w, *_), layout = read(X, y, weights)
    several, batch = (
        fit._several_targets,
        fit.status.shape[: fit.status.ndim - fit._several_targets],
    )
    extra = len(batch) - len(layout.batch)
    if extra < 0 or any(a not in (1, b) for a, b in zip(layout.batch, batch[extra:], strict=True)):
        raise ValueError(f"the data have leading axes {layout.batch}, but the fit has {batch}")

    if fit._factor.root is None and fit._ridge is None:
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            exact = refit(X, y, intercept=fit.has_intercept, weights=w, missing="drop")
        fit = dataclasses.replace(fit, _factor=exact._factor, rank=exact.rank)
    w = np.ones(X.shape[-2], y.dtype) if w is None else w.astype(y.dtype)
    if several:
        X, y, w = X[..., None, :, :], y.mT, w[..., None, :]
    axes = fit.status.ndim + 1
    X, y, w = lift(X, axes + 1), lift(y, axes), lift(w, axes)
    result, nobs, residual = diagnostics(fit, X, y, w, lags=int(lags))
    if not on_device(residual):
        _check_same_data(
            fit, nobs, residual, length(np.nan_to_num(y * np.sqrt(abs(w)), posinf=0, neginf=0))
        )
    return result


def _check_same_data(fit: Fit, nobs: np.ndarray, residual: np.ndarray, size: np.ndarray) -> None:
    # Rounding and a method's own tolerance stay far under this.
    tolerance = np.finfo(fit.rss.dtype).eps ** (1 / 3)
    same = (nobs == fit.nobs) & (
        abs(residual - fit._residual) <= tolerance * (residual + tolerance * size)
    )
    if (~same & (fit.status == Status.OK)).any():
        raise ValueError(
            "these are not the rows and weights that were fitted: their count or their residual "
            "sum of squares differs. For new rows, use residuals or predict_interval."
        )
