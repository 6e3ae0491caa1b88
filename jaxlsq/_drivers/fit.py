"""Regression: least squares with an intercept, weights, a penalty and missing rows."""

import dataclasses
from typing import Any, Literal

from .._host.arguments import read
from .._host.labels import NO_LABELS, Labels
from .._solvers.problem import Problem
from .._solvers.solve import Method, solve
from .._statistics.covariance import Kind, Sandwich, sandwich, sum_log_weights
from .._statistics.fit import Fit
from . import options
from .cov import CovOption, check_cov
from .dispatch import dispatch


def fit(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    ridge: Any = 0.0,
    cov: CovOption = "classical",
    missing: Literal["drop", "flag"] | None = None,
    min_obs: int = 1,
    method: options.MethodOption = "auto",
    rcond: float | None = None,
) -> Fit:
    """Minimise `Σ wᵢ(yᵢ − intercept − xᵢ·coef)² + Σ ridgeⱼ·coefⱼ²` for each problem of a batch.

    Args:
        X: `[..., n, p]`, or a frame, whose names are kept. A 1-D array is one feature, and
            None is no feature.
        y: `[..., n]`, or `[..., n, k]` for several targets.
        intercept: Whether to fit one. It is never penalised.
        weights: Precision weights `[..., n]`. A row of weight 0 counts for nothing.
        ridge: A scalar, `[..., 1]` or `[..., p]`. Leading axes of all four arrays broadcast.
        cov: The covariance behind standard errors and tests: `"classical"`, `"HC0"` to `"HC3"`,
            `Cluster(groups)`, `HAC(lags)`, or None to keep nothing that only they need.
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
    kind, data = check_cov(cov, data, layout, X=X, y=y)
    result = dispatch(
        ComputeFit(kind, weighted=weights is not None),
        data,
        layout,
        options.check_method(method),
        reads_rows=isinstance(kind, Sandwich),
        intercept=options.check_flag("intercept", intercept),
        drop=options.check_missing(missing, data, layout),
        min_obs=options.check_min_obs(min_obs),
        rcond=options.check_rcond(rcond),
        statistics=True,
    )
    rows = None if layout.device else data.y.shape[-1 - layout.several_targets]
    return result.labelled(Labels.of(X, y), rows)


@dataclasses.dataclass(frozen=True)
class ComputeFit:
    cov: Kind
    weighted: bool  # by the user, and not just to mark the rows that pad the problem

    def __call__(self, problem: Problem, method: Method, several: bool, traced: bool) -> Fit:
        result = solve(problem.replace(clusters=None), method, traced)
        likelihood = self.weighted and self.cov is not None
        fit = Fit.of(
            result,
            several,
            cov=self.cov,
            spread=sandwich(self.cov, problem, result),
            ridge=None if problem.ridge is None else problem.ridge[..., None, :],
            log_weights=sum_log_weights(problem) if likelihood else None,
        )
        # Rows from the host have been padded, so there the caller counts them.
        return fit.labelled(NO_LABELS, problem.X.shape[-2]) if traced else fit
