"""One regression for each row, on the window that ends there."""

import dataclasses
import math
from typing import Any, Literal

import jax
import numpy as np

from .._host.arguments import read
from .._host.arrays import namespace
from .._host.frames import check_indexes
from .._host.keys import key_columns
from .._host.labels import Labels
from .._host.series import read_series
from .._host.warning import warn_unless_ok
from .._statistics.aligned import RollingFit
from .._status import Status
from . import options, runs, scans
from .cov import CovOption, check_cov
from .fit import ComputeFit

ON_DEVICE = "in fit_rolling on JAX arrays"


def fit_rolling(
    X: Any,
    y: Any,
    window: Any = None,
    *,
    time: Any = None,
    halflife: Any = None,
    groups: Any = None,
    intercept: bool = True,
    weights: Any = None,
    ridge: Any = 0.0,
    cov: CovOption = "classical",
    missing: Literal["drop", "flag"] | None = None,
    min_obs: int | None = None,
    method: options.MethodOption = "auto",
    rcond: float | None = None,
) -> RollingFit:
    """`fit` the window that ends at each row. Entry i uses no row after i.

    Args:
        X: `[..., n, p]` or a frame, as in `fit`. Leading axes are separate series.
        y: `[..., n]`, or `[..., n, k]` for several targets, each with its own gaps.
        window: A number of rows; None for all rows so far; or, with `time`, a span that holds the
            rows in `(time − window, time]`. A span is a duration such as `"30d"` beside dates, and
            a number beside numbers.
        time: A date or a number for each row, never falling within a series.
        halflife: A row's weight halves with each so much of its age, measured as `window` is.
        groups: As in `fit_groups`: each group's rows are then a series of their own.
        min_obs: An entry with fewer rows that count is NaN, with status `TOO_FEW_ROWS`, and gives
            no warning. By default the whole of a window of rows, or else the number of parameters.
        cov: As in `fit`. All but `"classical"` and None need NumPy arrays, and refit each window.
        method: As in `fit`. The same holds for all but `"auto"`, `"qr"` and `"pinv"`.
        intercept, weights, ridge, missing, rcond: As in `fit`.

    Returns:
        A `Fit` with one problem for each row: `coef` is `[..., n, p]` or `[..., n, p, k]`.

    Example:
        >>> fit_rolling([0, 1, 2, 3], [0, 1, 3, 6], 2).coef
        array([[nan], [ 1.], [ 2.], [ 3.]])
    """
    data, layout = read(X, y, weights, options.check_ridge(ridge))
    options.check_real("fit_rolling", layout)
    kind, data = check_cov(cov, data, layout, X=X, y=y)
    problem = layout.problem(
        data,
        intercept=options.check_flag("intercept", intercept),
        drop=options.check_missing(missing, data, layout),
        rcond=options.check_rcond(rcond),
        statistics=True,
    )
    (n, p), k = problem.X.shape[-2:], problem.Y.shape[-1]
    shape = (*layout.batch, k, n)
    runs.check_size("windows", math.prod(shape), p, kind, layout)
    solver = options.check_method(method)
    compute = ComputeFit(kind, weighted=weights is not None or halflife is not None)
    if layout.device:
        runs.refuse_sandwich(kind, ON_DEVICE)
        always_svd = options.by_triangle(solver, ON_DEVICE)

    check_indexes(X=X, y=y, time=time)
    by = {} if groups is None else key_columns(groups, X=X, y=y)
    series, keys = read_series(n, window, time, halflife, by, X, y)
    least = _read_min_obs(min_obs, series.rows, p + problem.intercept)
    series = series.repeated(math.prod(shape[:-1]))
    if layout.device:
        result = scans.on_device(compute, layout, always_svd, problem, series, least)
    else:
        result = scans.on_host(compute, layout, solver, problem, series, least)
        status = np.where(result.status == Status.TOO_FEW_ROWS.value, 0, result.status)
        warn_unless_ok(status[: math.prod(shape)], problem.intercept, result.trace)

    def unflatten(a: Any) -> Any:
        a = a[: math.prod(shape)].reshape(shape + a.shape[1:])
        return a.swapaxes(len(shape) - 2, len(shape) - 1)

    result = runs.with_targets(jax.tree.map(unflatten, result), layout.several_targets)
    if halflife is not None and kind is not None:  # Weights that forget are no likelihood's.
        unknown = namespace(result.rss).full_like(result.rss, np.nan)
        result = dataclasses.replace(result, _log_weights=unknown)
    return RollingFit.from_fit(result.labelled(Labels.of(X, y).replace(keys=keys)), tuple(by))


def _read_min_obs(min_obs: Any, rows: int | None, params: int) -> int:
    if min_obs is None:
        return min(rows or max(params, 1), np.iinfo(np.int32).max)
    least = options.check_min_obs(min_obs)
    if rows is not None and least > rows:
        raise ValueError(f"min_obs={least} is more than the {rows} rows of a window")
    return least
