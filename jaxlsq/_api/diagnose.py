"""Check a fit against the rows that it came from."""

import numbers
import warnings

from .._inputs.arguments import read
from .._inputs.conversion import ArrayInput, RowsInput
from .._inputs.frames import check_indexes
from .._kernels import trees
from .._kernels.arrays import Array, is_jax, lift, namespace
from .._results.about import swap_targets
from .._results.diagnostics import Diagnostics
from .._results.fit import Fit
from .._results.hypothesis import FTest
from .._results.new_rows import for_targets, read_data
from .._results.robust_fit import RobustFit
from .._results.warning import FitWarning
from .._runners.compiling import portable
from .._stages.solved import Solved
from .._statistics import influence
from .regression import fit as refit


def diagnose(
    fit: Fit,
    X: RowsInput,
    y: ArrayInput | None = None,
    *,
    weights: ArrayInput | None = None,
    lags: int = 1,
) -> Diagnostics:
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
    if not isinstance(fit, Fit) or isinstance(fit, RobustFit):
        raise TypeError(f"diagnose takes a least-squares Fit, got {type(fit).__name__}")
    if fit.solved.absorbed is not None:
        raise ValueError("diagnose takes no fit with effects, controls or instruments")
    if fit.keys is not None:
        raise ValueError("diagnose takes one group or window at a time: pass fit[key] and its rows")
    if not (isinstance(lags, numbers.Integral) and lags > 0):
        raise ValueError(f"lags must be a positive integer, got {lags!r}")
    solved, about = fit.solved, fit.about
    if weights is None and y is None and about.labels.formula is not None:
        weights = about.labels.formula.weights(X)
    if weights is None and solved.factor.log_weights is not None:
        raise ValueError("the fit was weighted, so diagnose needs the same weights")
    check_indexes(X=X, weights=weights)
    rows, targets = read_data(solved, about, X, y)
    data, layout = read(rows, targets, weights)
    _check_batch(layout.batch, solved.status.shape[: solved.status.ndim - about.several_targets])
    if solved.factor.root is None and solved.face is not None:
        raise ValueError(
            "under side conditions diagnose needs the factor; fit again without cov=None"
        )
    if solved.factor.root is None and solved.ridge is None:
        solved = _with_factor(solved, rows, targets, data.weights)

    arrays = rows, targets, data.weights
    found, same = _examine(solved, *arrays, lags=int(lags), several=about.several_targets)
    if not is_jax(same) and not same.all():
        raise ValueError(
            "these are not the rows and weights that were fitted: their count or their residual "
            "sum of squares differs. For new rows, use residuals or predict_interval. A fit with "
            "counts cannot be diagnosed; fit its repeated rows."
        )
    return Diagnostics(
        **found.by_row._asdict(),
        vif=found.vif,
        durbin_watson=found.durbin_watson,
        curvature=FTest(*found.curvature, 2, about),
        heteroscedasticity=FTest(*found.heteroscedasticity, rows.shape[-1], about),
        serial_correlation=FTest(*found.serial_correlation, int(lags), about),
        about=about,
    )


def _check_batch(given: tuple[int, ...], fitted: tuple[int, ...]) -> None:
    extra = len(fitted) - len(given)
    if extra < 0 or any(a not in (1, b) for a, b in zip(given, fitted[extra:], strict=True)):
        raise ValueError(f"the data have leading axes {given}, but the fit has {fitted}")


def _with_factor(solved: Solved, X: Array, y: Array, weights: Array | None) -> Solved:
    """`solved`, with the factor that its method or `cov=None` did not keep."""
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        exact = refit(X, y, intercept=solved.has_intercept, weights=weights, missing="drop").solved
    factor = exact.factor
    if extra := solved.status.ndim - exact.status.ndim:
        factor = trees.map(lambda a: lift(a, a.ndim + extra), factor)
    return solved._replace(factor=factor._replace(nobs=solved.factor.nobs))


@portable
def _examine(
    solved: Solved, X: Array, y: Array, w: Array | None, *, lags: int, several: bool
) -> tuple[influence.Findings, Array]:
    """The findings in the user's order of axes, and whether each problem's rows are the fit's."""
    w = namespace(y).ones(X.shape[-2], y.dtype) if w is None else w.astype(y.dtype)
    axes = solved.status.ndim + 1
    X, w = lift(for_targets(X, 2, several), axes + 1), lift(for_targets(w, 1, several), axes)
    y = lift(swap_targets(y, several), axes)
    found = influence.examine(solved, X, y, w, lags)
    by_row, vif = trees.map(lambda a: swap_targets(a, several), (found.by_row, found.vif))
    return found._replace(by_row=by_row, vif=vif), influence.are_fitted_rows(solved, found, y, w)
