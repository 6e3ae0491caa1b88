"""Regression: least squares with an intercept, weights, a penalty and missing rows."""

from typing import Any, Literal

from .._host.arguments import read
from .._solvers.problem import Problem
from .._solvers.solve import Method, solve
from .._statistics.fit import Fit
from . import options
from .dispatch import dispatch


def fit(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    ridge: Any = 0.0,
    missing: Literal["drop", "flag"] | None = None,
    min_obs: int = 1,
    method: options.MethodOption = "auto",
    rcond: float | None = None,
) -> Fit:
    """Minimise `Σ wᵢ(yᵢ − intercept − xᵢ·coef)² + Σ ridgeⱼ·coefⱼ²` for each problem of a batch.

    Args:
        X: `[..., n, p]`. A 1-D array is one feature, and None is no feature.
        y: `[..., n]`, or `[..., n, k]` for several targets.
        intercept: Whether to fit one. It is never penalised.
        weights: Precision weights `[..., n]`. A row of weight 0 counts for nothing.
        ridge: A scalar, `[..., 1]` or `[..., p]`. Leading axes of all four arrays broadcast.
        missing: `"drop"` leaves out a row with a NaN, for that problem and target alone; `"flag"`
            fails the problem. By default `"flag"` for JAX arrays and `"drop"` for anything else.
        min_obs: A problem with fewer rows that count is NaN, with status `TOO_FEW_ROWS`.
        method: As in `lstsq`.
        rcond: As in `lstsq`, for the centred columns.

    Returns:
        JAX arrays if any array argument is one, and NumPy arrays otherwise.

    Example:
        >>> fit([1, 2, 3, 4], [2, 4, 5, 9]).params
        array([-0.5,  2.2])
    """
    data, layout = read(X, y, weights, options.check_ridge(ridge))
    options.check_real("fit", layout)
    return dispatch(
        _compute,
        data,
        layout,
        options.check_method(method),
        intercept=options.check_flag("intercept", intercept),
        drop=options.check_missing(missing, data, layout),
        min_obs=options.check_min_obs(min_obs),
        rcond=options.check_rcond(rcond),
        statistics=True,
    )


def _compute(problem: Problem, method: Method, several: bool, differentiable: bool) -> Fit:
    return Fit.of(solve(problem, method, differentiable), several)
