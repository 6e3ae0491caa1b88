"""Regression that resists outliers in y."""

import dataclasses
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp

from .._host.arguments import read
from .._host.labels import NO_LABELS, Labels
from .._solvers.auto import Auto
from .._solvers.problem import Problem
from .._solvers.reweighting import Bisquare, Huber, Reweighting
from .._solvers.solve import Method, with_blank_feature, with_empty_row, without_blank_feature
from .._statistics.robust import RobustFit, conclude_robust
from . import options
from .dispatch import dispatch

LOSSES: dict[str, type[Huber | Bisquare]] = {"huber": Huber, "bisquare": Bisquare}


def fit_robust(
    X: Any,
    y: Any,
    *,
    loss: Literal["huber", "bisquare"] = "huber",
    tuning: float | None = None,
    max_steps: int = 500,
    tol: float | None = None,
    intercept: bool = True,
    weights: Any = None,
    missing: Literal["drop", "flag"] | None = None,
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
    data, layout = read(X, y, weights)
    options.check_real("fit_robust", layout)
    result = dispatch(
        _Compute(Reweighting(rule, int(max_steps), tol)),
        data,
        layout,
        Auto(),
        intercept=options.check_flag("intercept", intercept),
        drop=options.check_missing(missing, data, layout),
        min_obs=options.check_min_obs(min_obs),
        rcond=options.check_rcond(rcond),
        statistics=True,
    )
    if layout.device:
        return result.labelled(Labels.of(X, y))
    n = data.y.shape[-1 - layout.several_targets]
    given = result.weights[..., :n, :] if layout.several_targets else result.weights[..., :n]
    return dataclasses.replace(result, weights=given).labelled(Labels.of(X, y), n)


def _check_positive(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be None or a positive Python number, got {value!r}")
    return None if value is None else float(value)


@dataclasses.dataclass(frozen=True)
class _Compute:
    reweighting: Reweighting

    def __call__(self, problem: Problem, method: Method, several: bool, traced: bool) -> RobustFit:
        n, p = problem.X.shape[-2:]
        problem = problem if n else with_empty_row(problem)
        problem = problem if p else with_blank_feature(problem)
        state = self.reweighting.solve(problem, repairs=method == Auto())
        result, spread, scale, weights = conclude_robust(
            problem, state, self.reweighting.loss, traced
        )
        if not p:
            result = without_blank_feature(result)
        steps, weights = state.steps - 1, weights[..., :n].mT
        if not several:
            scale, steps, weights = jax.tree.map(lambda a: a[..., 0], (scale, steps, weights))
        fit = RobustFit.of(
            result,
            several,
            cov="Huber's, for M-estimates",
            spread=spread,
            log_weights=jnp.full_like(result.rss, jnp.nan),  # There is no Gaussian likelihood.
            scale=scale,
            weights=weights,
            steps=steps,
        )
        return fit.labelled(NO_LABELS, n) if traced else fit
