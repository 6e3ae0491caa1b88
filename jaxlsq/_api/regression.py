"""Regression: least squares with an intercept, weights, a penalty and missing rows."""

import dataclasses
from typing import Any

from .._inputs.call import read_call
from .._inputs.conversion import ArrayInput
from .._inputs.labels import Labels
from .._inputs.nuisance import AbsorbOption, split_weights
from .._inputs.options import CovOption, MethodOption, MissingOption
from .._inputs.side_conditions import BoundsOption, ConstraintsOption, ForEach, SideOptions
from .._methods.solve import Method, solve
from .._results.fit import Fit
from .._runners.runner import Runner
from .._stages.solved import Solved
from .._statistics.sandwich import Kind, with_sandwich
from .execution import execute, rows_given
from .finishing import finish
from .panels import fit_panel


def fit(
    X: ArrayInput | None,
    y: ArrayInput,
    *,
    intercept: bool = True,
    absorb: AbsorbOption = None,
    controls: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    counts: ArrayInput | None = None,
    ridge: ArrayInput = 0.0,
    lasso: ForEach = 0.0,
    bounds: BoundsOption = None,
    constraints: ConstraintsOption = None,
    cov: CovOption = "classical",
    missing: MissingOption = None,
    min_obs: int = 1,
    method: MethodOption = "auto",
    rcond: float | None = None,
) -> Fit:
    """Minimise `Σ wᵢ(yᵢ − intercept − xᵢ·coef)² + Σ ridgeⱼ·coefⱼ²` for each problem of a batch.

    Args:
        X: `[..., n, p]`, a SciPy sparse matrix, or a frame, whose names are kept. A 1-D array
            is one feature, and None is no feature.
        y: `[..., n]`, or `[..., n, k]` for several targets.
        intercept: Whether to fit one. It is never penalised.
        absorb: Fixed effects: a label for each row, or a tuple, dict or frame of such factors. A
            tuple in place of one factor is their interaction.
        controls: `[..., n, q]`: columns that are fitted and not reported. With these or `absorb`,
            the intercept is absorbed too, and the result is a `PanelFit`.
        weights: Precision weights `[..., n]`, or `[..., n, k]` for each of k ≠ n targets. A row of
            weight 0 counts for nothing.
        counts: `[..., n]`: how many equal rows each stands for.
        ridge: A scalar, `[..., 1]` or `[..., p]`. Leading axes of all arrays broadcast.
        lasso: Adds `Σ lassoⱼ·|coefⱼ|`. Shaped like `ridge`, or a dict by the features' names.
        bounds: `(lower, upper)` for `coef`. Each is None, or given as `lasso` is.
        constraints: `(A, b)` for `A·coef = b`, with A `[p]` or `[..., m, p]` and b a scalar or
            `[..., m]`; or equations among the features' names, such as `"x0 + x1 = 1"`.
        cov: The covariance behind standard errors and tests: `"classical"`, `"known"`, `"HC0"`
            to `"HC3"`, `Cluster(groups)`, `HAC(lags)`, or None to keep nothing
            that only they need.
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
    sides = SideOptions(bounds, constraints, lasso)
    options: dict[str, Any] = {
        "ridge": ridge,
        "sides": sides,
        "cov": cov,
        "intercept": intercept,
        "weights": weights,
        "missing": missing,
        "min_obs": min_obs,
        "rcond": rcond,
    }
    has_more = absorb is not None or controls is not None or counts is not None
    if has_more or split_weights(weights, X, y)[1] is not None:
        options |= {"absorb": absorb, "controls": controls, "counts": counts, "method": method}
        return fit_panel(X, y, Labels.of(X, y), {"X": X, "y": y}, **options)
    call = read_call("fit", X, y, takes_sparse=True, **options)
    solved = execute(Regression(call.method(method, sides), call.cov), call)
    return Fit(solved, finish(solved, call, Labels.of(X, y)), rows_given(call.n, solved.status))


@dataclasses.dataclass(frozen=True)
class Regression:
    """The job of `fit`: the solution of dense problems, with their penalty and covariance."""

    method: Method
    cov: Kind

    def __call__(self, run: Runner) -> Solved:
        solved, ridge = solve(run, self.method), run.source.spec.ridge
        if ridge is not None:
            solved = solved._replace(ridge=ridge[..., None, :])
        return with_sandwich(run, solved, self.cov)
