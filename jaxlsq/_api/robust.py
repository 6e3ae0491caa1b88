"""Regression that resists outliers in y."""

import dataclasses
import math
import numbers
from typing import Any, Literal

from .._inputs.call import read_call
from .._inputs.conversion import ArrayInput
from .._inputs.labels import Labels
from .._inputs.options import MissingOption
from .._models.m_estimate import MEstimate, m_estimate
from .._models.reweighting import Bisquare, Huber, Reweighting
from .._results.about import About
from .._results.robust_fit import RobustFit
from .._results.warning import warn_unless_ok
from .._runners.runner import Runner
from .execution import execute, rows_given

LOSSES: dict[str, type[Huber | Bisquare]] = {"huber": Huber, "bisquare": Bisquare}


def fit_robust(
    X: ArrayInput | None,
    y: ArrayInput,
    *,
    loss: Literal["huber", "bisquare"] = "huber",
    tuning: float | None = None,
    max_steps: int = 500,
    tol: float | None = None,
    intercept: bool = True,
    weights: ArrayInput | None = None,
    missing: MissingOption = None,
    min_obs: int = 1,
    rcond: float | None = None,
) -> RobustFit:
    """Minimise `Σ loss(√wᵢ·rᵢ / scale)`, where the scale comes from the median of `√wᵢ·|rᵢ|`.

    It resists outliers in y, but not rows that lie far out in X. Options not listed here are those
    of `fit`.

    Args:
        X: `[..., n, p]`, or a frame. None is no feature, which gives a robust mean.
        y: `[..., n]`, or `[..., n, k]` for several targets, each with its own scale and weights.
        loss: `"huber"` bounds the pull of an outlier; `"bisquare"` removes it. The latter can have
            several minima, and starts from Huber's solution.
        tuning: The loss's threshold, in scales: by default 1.345 or 4.685.
        max_steps: A problem that needs more reweighted solves is `NOT_CONVERGED`.
        tol: Stop when a step moves the fitted values by under this many scales; by default √eps.

    Example:
        >>> f = fit_robust([0, 1, 2, 3, 4, 5, 6], [1, 3, 5, 70, 9, 11, 13], loss="bisquare")
        >>> print(f.params, f.weights)
        [1. 2.] [1. 1. 1. 0. 1. 1. 1.]
    """
    if not isinstance(loss, str) or loss not in LOSSES:
        raise ValueError(f"loss must be 'huber' or 'bisquare', got {loss!r}")
    if not (isinstance(max_steps, numbers.Integral) and 0 < max_steps < 2**31):
        raise ValueError(f"max_steps must be a positive integer, got {max_steps!r}")
    tuning, tol = _check_positive("tuning", tuning), _check_positive("tol", tol)
    rule = LOSSES[loss]() if tuning is None else LOSSES[loss](tuning)
    call = read_call(
        "fit_robust",
        X,
        y,
        intercept=intercept,
        weights=weights,
        missing=missing,
        min_obs=min_obs,
        rcond=rcond,
    )
    solved, row_weights, steps = execute(_Robust(Reweighting(rule, int(max_steps), tol)), call)
    if not call.layout.device:
        warn_unless_ok(solved.status, call.intercept)
    about = About(call.layout.several_targets, "Huber's, for M-estimates", Labels.of(X, y))
    return RobustFit(solved, about, rows_given(call.n, solved.status), row_weights, steps)


def _check_positive(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be None or a positive Python number, got {value!r}")
    return None if value is None else float(value)


@dataclasses.dataclass(frozen=True)
class _Robust:
    reweighting: Reweighting

    def __call__(self, run: Runner) -> MEstimate:
        return m_estimate(run, self.reweighting)
