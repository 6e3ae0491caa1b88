"""One regression for each row, on the window that ends there."""

import dataclasses
import datetime
import math
from typing import Any

import numpy as np

from .._inputs.call import read_call
from .._inputs.conversion import ArrayInput, LabelInput
from .._inputs.frames import check_indexes
from .._inputs.keys import key_columns
from .._inputs.labels import Labels
from .._inputs.options import (
    SUMMARY_METHODS,
    CovOption,
    MethodOption,
    MissingOption,
    check_method,
    check_min_obs,
    check_summary,
)
from .._inputs.series import Series, read_series
from .._kernels import trees
from .._kernels.arrays import Array, namespace
from .._kernels.platforms import device_tuning
from .._methods.solve import Method
from .._methods.tables import solve_scanned, solve_windows
from .._results.aligned import RollingFit
from .._results.warning import warn_unless_ok
from .._runners.runner import Runner
from .._sources.dense import Dense
from .._sources.plan import Plan
from .._sources.tree import Clock
from .._sources.windows import Windows, plan_scans
from .._stages.rows import Rows
from .._stages.solved import Solved
from .._stages.spec import Keep, Spec
from .._statistics.sandwich import Kind, Sandwich
from .._status import Status
from .execution import execute, is_traced
from .memory import check_size
from .regression import Regression, describe

# A number of rows, or a span of time.
Length = float | str | datetime.timedelta | np.timedelta64


def fit_rolling(
    X: ArrayInput | None,
    y: ArrayInput,
    window: Length | None = None,
    *,
    time: LabelInput | None = None,
    halflife: Length | None = None,
    groups: LabelInput | None = None,
    intercept: bool = True,
    weights: ArrayInput | None = None,
    ridge: ArrayInput = 0.0,
    cov: CovOption = "classical",
    missing: MissingOption = None,
    min_obs: int | None = None,
    method: MethodOption = "auto",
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
    call = read_call(
        "fit_rolling",
        X,
        y,
        ridge=ridge,
        cov=cov,
        intercept=intercept,
        weights=weights,
        missing=missing,
        min_obs=0,
        rcond=rcond,
    )
    tables = math.prod(call.layout.batch) * call.k
    check_size("windows", tables * call.n, call)
    solver = check_method(method)
    if call.layout.device:
        check_summary("in fit_rolling on JAX arrays", solver, call.cov)
    check_indexes(X=X, y=y, time=time)
    by = {} if groups is None else key_columns(groups, X=X, y=y)
    series, keys = read_series(call.n, window, time, halflife, by, X, y)
    call = dataclasses.replace(
        call, min_obs=_read_min_obs(min_obs, series.rows, call.p + call.intercept)
    )

    series, plan, rounds = series.repeated(tables), None, 0
    clock: Any = series.clock
    if is_traced(call):
        plan = plan_scans(
            series.start, series.clock, max(call.p, 1), call.layout.dtype, device_tuning()
        )
        # Spare rounds are cheap, and let other windows reuse the compiled code.
        clock, rounds = clock and Clock.of(clock, call.layout.dtype), 4 * math.ceil(plan.rounds / 4)
    job = _Rolling(solver, call.cov, rounds, forgets=halflife is not None)
    solved = execute(
        job, call, series._replace(clock=None, rows=None), clock, plan, follows_sharding=False
    )
    if not call.layout.device:
        status = np.where(solved.status == Status.TOO_FEW_ROWS.value, 0, solved.status)
        warn_unless_ok(status, call.intercept, solved.trace)
    about = describe(call, Labels.of(X, y).replace(keys=keys))
    return RollingFit(solved, about.replace(by=tuple(by)), None)


@dataclasses.dataclass(frozen=True)
class _Rolling:
    method: Method
    cov: Kind
    rounds: int
    forgets: bool

    def __call__(self, run: Runner, series: Series, clock: Any, plan: Plan | None) -> Solved:
        source: Dense = run.source
        shape = (*source.batch, source.targets, source.rows_in_all)
        table, spec = _as_table(source, shape, series)
        method = self.method
        if plan is not None:
            solved = solve_scanned(
                table, spec, plan, self.rounds, series.start, series.order, clock, method
            )
        else:
            windows = Windows(
                trees.map(np.ascontiguousarray, table), spec, series.start, series.order, clock
            )
            if method in SUMMARY_METHODS and not isinstance(self.cov, Sandwich):
                solved = solve_windows(windows, method)
            else:
                solved = run.over(windows.as_runs()).map(
                    Regression(method, self.cov), work=method.work
                )

        def by_row(a: Array) -> Array:
            a = a[: math.prod(shape), 0].reshape(shape + a.shape[2:])
            return a.swapaxes(len(shape) - 2, len(shape) - 1)

        solved = trees.map(by_row, solved._replace(ridge=None))
        if source.spec.ridge is not None:
            solved = solved._replace(ridge=source.spec.ridge[..., None, None, :])
        if self.forgets and spec.keep is Keep.COVARIANCE:  # Decayed weights are no precisions.
            unknown = namespace(solved.rss).full((1,) * len(shape), np.nan, solved.rss.dtype)
            solved = solved._replace(factor=solved.factor._replace(log_weights=unknown))
        return solved


def _as_table(source: Dense, shape: tuple[int, ...], series: Series) -> tuple[Rows, Spec]:
    """The rows of all series and targets, one after another, and the options of their windows."""
    apart, xp, count = source.targets_apart(), namespace(source.rows.X), math.prod(shape)

    def flat(a: Array) -> Array:
        rest = a.shape[len(shape) :]
        if count == 0:
            return xp.zeros((1, *rest), a.dtype)
        return xp.broadcast_to(a, shape + rest).reshape(count, *rest)

    def by_window(a: Array) -> Array:
        axes = len(shape) - 1
        is_shared = math.prod(a.shape[:axes]) == 1
        return a.reshape(1, *a.shape[axes:]) if is_shared else flat(xp.expand_dims(a, axes))

    table = trees.map(flat, apart.rows)
    if series.order is not None:
        table = trees.map(lambda a: a[series.order], table)
    if series.unkeyed is not None:
        weights = xp.where(series.unkeyed, 0, 1 if table.weights is None else table.weights)
        table = table.replace(weights=weights.astype(table.dtype))
    return table, trees.map(by_window, apart.spec)


def _read_min_obs(min_obs: Any, rows: int | None, params: int) -> int:
    if min_obs is None:
        return min(rows or max(params, 1), np.iinfo(np.int32).max)
    least = check_min_obs(min_obs)
    if rows is not None and least > rows:
        raise ValueError(f"min_obs={least} is more than the {rows} rows of a window")
    return least
