"""One regression for each row, on the window that ends there."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from .._inputs.call import Call, read_call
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
from .._inputs.series import Series, Span, read_series
from .._inputs.side_conditions import BoundsOption, ConstraintsOption, ForEach, SideOptions
from .._kernels import trees
from .._kernels.arrays import Array, is_symbolic, namespace
from .._kernels.platforms import device_tuning
from .._methods.schedule import Schedule
from .._methods.solve import Method, solve
from .._methods.tables import as_given, map_tables, tables_in_tile, with_features
from .._methods.targets import each_design_once
from .._results.aligned import RollingFit
from .._results.warning import warn_unless_ok
from .._runners.buffers import contiguous
from .._runners.host import Host
from .._runners.runner import Runner
from .._sources.clock import Clock
from .._sources.dense import Dense
from .._sources.plan import Plan
from .._sources.runs import Runs
from .._sources.windows import plan_scans
from .._stages.packed import packing
from .._stages.rows import Rows
from .._stages.solved import Solved, Spread
from .._stages.spec import Keep, Spec
from .._statistics import sandwich
from .._statistics.decay import classical_spread, effective_rows, relative_to, sandwich_spread
from .._statistics.inference import with_known_variance
from .._statistics.labelled import Timed
from .._statistics.sandwich import Kind, Sandwich
from .._status import Status
from .execution import execute, is_traced
from .finishing import describe
from .memory import check_size


def fit_rolling(
    X: ArrayInput | None,
    y: ArrayInput,
    window: Span | None = None,
    *,
    time: LabelInput | None = None,
    halflife: Span | None = None,
    groups: LabelInput | None = None,
    intercept: bool = True,
    weights: ArrayInput | None = None,
    ridge: ArrayInput = 0.0,
    lasso: ForEach = 0.0,
    bounds: BoundsOption = None,
    constraints: ConstraintsOption = None,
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
        min_obs: An entry with fewer rows that count is NaN, with status `TOO_FEW_ROWS`, which
            warns unless the series has only just begun. By default the whole of a window of rows,
            or else the number of parameters.
        cov: As in `fit`. All but `"classical"`, `"known"` and None need NumPy arrays, and reread
            each window.
        method: As in `fit`. The same holds for all but `"auto"`, `"qr"` and `"pinv"`.
        intercept, weights, ridge, lasso, bounds, constraints, missing, rcond: As in `fit`.

    Returns:
        A `Fit` with one problem for each row: `coef` is `[..., n, p]` or `[..., n, p, k]`.

    Example:
        >>> fit_rolling([0, 1, 2, 3], [0, 1, 3, 6], 2).coef
        array([[nan], [ 1.], [ 2.], [ 3.]])
    """
    by = {} if groups is None else key_columns(groups, X=X, y=y)
    sides = SideOptions(bounds, constraints, lasso)
    call = read_call(
        "fit_rolling",
        X,
        y,
        ridge=ridge,
        sides=sides,
        cov=cov,
        groups=by,
        intercept=intercept,
        weights=weights,
        missing=missing,
        min_obs=0,
        rcond=rcond,
    )
    if any(map(is_symbolic, call.layout.batch)):
        raise ValueError(
            "fit_rolling plans its windows for a fixed number of series, but the leading axes are "
            f"{call.layout.batch}. To export it for any number, apply jax.vmap to one series."
        )
    problems, (tables, targets) = math.prod(call.layout.batch) * call.k, _designs(call)
    check_size("windows", tables * call.n, call, targets)
    solver = check_method(method, sides)
    if call.layout.device:
        check_summary("in fit_rolling on JAX arrays", solver, call.cov)
    check_indexes(X=X, y=y, time=time)
    series, keys = read_series(call.n, window, time, halflife, by, X, y)
    call = dataclasses.replace(
        call, min_obs=_read_min_obs(min_obs, series.rows, call.p + call.intercept)
    )

    sums, dtype, traced = packing(max(call.p, 1), targets), call.layout.dtype, is_traced(call)
    at_once = tables_in_tile(tables, call.n * sums.count * dtype.itemsize) if traced else tables
    stacked, plan, rounds, is_in_step = series.repeated(at_once), None, 0, False
    clock = stacked.clock and Clock.of(*stacked.clock, dtype)
    if traced:
        plan = plan_scans(stacked.start, sums, dtype, device_tuning(), decays=clock is not None)
        # Spare rounds are cheap, and let other windows reuse the compiled code.
        rounds = 4 * math.ceil(plan.rounds / 4)
        is_in_step = stacked.order is None and bool(plan.step_of_row[-1] < len(stacked.start))
    job = _Rolling(solver, call.cov, rounds, is_in_step, at_once)
    arrays = stacked._replace(clock=None, rows=None, heads=None)
    solved = execute(job, call, arrays, clock, plan, follows_sharding=False)
    if not call.layout.device:
        status = _past_the_start(solved, series.repeated(problems), call)
        warn_unless_ok(status, call.intercept, solved.trace)
    about = describe(call, Labels.of(X, y).replace(keys=keys))
    return RollingFit(solved, about.replace(by=tuple(by)), None)


def _designs(call: Call) -> tuple[int, int]:
    """How many tables of rows the call has, and how many targets share each."""
    if (problems := math.prod(call.layout.batch) * call.k) <= 1:
        return problems, 1
    shapes = trees.map(lambda a: np.broadcast_to(np.int8(0), a.shape), call.data)
    source = dataclasses.replace(call, data=shapes).source()
    tables = problems if source.has_targets_apart else math.prod(source.design_batch)
    return tables, problems // tables if call.n else 1


@dataclasses.dataclass(frozen=True)
class _Rolling:
    method: Method
    cov: Kind
    rounds: int
    is_in_step: bool
    tables: int  # that are stacked and solved at once

    def __call__(
        self, run: Runner, series: Series, clock: Clock | None, plan: Plan | None
    ) -> Solved:
        source: Dense = run.source
        of_designs = functools.partial(self._of_designs, series, clock, plan)
        is_empty = math.prod(source.batch) * source.targets * source.rows_in_all == 0
        in_tiles = functools.partial(map_tables, of_designs, size=self.tables)
        solved = of_designs(source) if is_empty else each_design_once(in_tiles, source)
        axes, ridge = len(source.batch), source.spec.ridge
        solved = trees.map(lambda a: a.swapaxes(axes, axes + 1), solved)
        if solved.ridge is not None or ridge is None:
            return solved
        return solved._replace(ridge=ridge[..., None, None, :])

    def _of_designs(
        self, series: Series, clock: Clock | None, plan: Plan | None, source: Dense
    ) -> Solved:
        """`[..., k, n]`, with a ridge only if each window has its own."""
        shape = (*source.batch, source.rows_in_all)
        given, options = _as_table(source, shape, series)
        given = given if plan is not None else trees.map(contiguous, given)
        table, spec = with_features(given, options)
        schedule = Schedule(series.start, series.order, plan, self.rounds, self.is_in_step)
        if clock is None:
            solved = self._solve(schedule, table, spec, None)
        else:
            clock, since = clock.stopped_in_gaps(table.counts())
            since = schedule.by_problem(since)[:, None]
            solved = self._solve_decayed(schedule, table, relative_to(since, spec), clock)
            solved = solved._replace(rss=solved.rss * since)
        if isinstance(self.cov, Sandwich) and solved.factor.root is not None:
            runs = schedule.on_host(table, spec, clock).as_runs()
            solved = solved._replace(spread=_sandwich(runs, solved, self.cov))
        elif self.cov == "known":
            solved = with_known_variance(solved)

        def by_row(a: Array) -> Array:
            if math.prod(shape) * source.targets == 0:
                a = a[:0].reshape(math.prod(shape), source.targets, *a.shape[2:])
            return a.reshape(shape + a.shape[1:]).swapaxes(len(shape) - 1, len(shape))

        solved = as_given(solved, given)
        is_own = source.spec.ridge is not None and clock is not None and source.features
        return trees.map(by_row, solved if is_own else solved._replace(ridge=None))

    def _solve(self, schedule: Schedule, table: Rows, spec: Spec, clock: Clock | None) -> Solved:
        if schedule.plan is not None or self.method in SUMMARY_METHODS:
            solved = schedule.solve(table, spec, clock, self.method)
        else:
            refit = functools.partial(solve, method=self.method)
            runs = schedule.on_host(table, spec, clock).as_runs()
            solved = Host(runs).map(refit, work=self.method.work)
        return solved._replace(ridge=None if spec.ridge is None else spec.ridge[:, None])

    def _solve_decayed(self, schedule: Schedule, table: Rows, spec: Spec, clock: Clock) -> Solved:
        solved = self._solve(schedule, table, spec, clock)
        solved = solved._replace(effective=effective_rows(schedule, table, spec, clock))
        if spec.keep is not Keep.COVARIANCE:
            return solved
        if solved.factor.root is not None and not isinstance(self.cov, Sandwich):
            solved = solved._replace(spread=classical_spread(schedule, table, spec, clock, solved))
        # Decayed weights are no precisions, so there is no likelihood.
        unknown = namespace(solved.rss).full(solved.factor.nobs.shape, np.nan, solved.rss.dtype)
        return solved._replace(factor=solved.factor._replace(log_weights=unknown))


def _sandwich(runs: Runs, solved: Solved, kind: Sandwich) -> Spread:
    runs = runs._replace(needs_ranks=isinstance(kind, Timed))
    if runs.clock is not None:
        return sandwich_spread(runs, solved, kind)
    return Host(runs).map(
        functools.partial(sandwich.spread_of, kind=kind), solved, work=sandwich.WORK
    )


def _past_the_start(solved: Solved, series: Series, call: Call) -> Array:
    """The statuses, but OK where a series has not yet had as many rows as an entry needs."""

    def by_position(a: Array) -> np.ndarray:
        a = np.broadcast_to(a, solved.status.shape)
        flat = (a.mT if call.layout.several_targets else a).ravel()
        return flat if series.order is None else flat[series.order]

    if series.heads is None:
        return solved.status
    status = by_position(solved.status).copy()
    short = np.flatnonzero(status == Status.TOO_FEW_ROWS.value)
    if series.unkeyed is not None:
        status[series.unkeyed] = Status.OK.value
    # A series begins at its first row that counts, or if it has none, at its first row.
    heads, has_rows = series.heads, by_position(solved.factor.nobs) > 0
    filled = np.append(np.flatnonzero(has_rows[1:] & ~has_rows[:-1]) + 1, len(status))
    begins = np.where(has_rows[heads], heads, filled[filled.searchsorted(heads)])
    begins = np.where(begins < np.append(heads[1:], np.intp(len(status))), begins, heads)
    is_early = short - begins[heads.searchsorted(short, "right") - 1] + 1 < call.min_obs
    status[short[is_early]] = Status.OK.value
    return status


def _as_table(source: Dense, shape: tuple[int, ...], series: Series) -> tuple[Rows, Spec]:
    """The rows of all series, one after another, and the options of their windows."""
    xp, count = namespace(source.rows.X), math.prod(shape) if source.targets else 0

    def flat(a: Array) -> Array:
        rest = a.shape[len(shape) :]
        if count == 0:
            return xp.zeros((1, *rest), a.dtype)
        return xp.broadcast_to(a, shape + rest).reshape(count, *rest)

    def by_window(a: Array) -> Array:
        axes = len(shape) - 1
        is_shared = math.prod(a.shape[:axes]) == 1
        return a.reshape(1, *a.shape[axes:]) if is_shared else flat(xp.expand_dims(a, axes))

    table = trees.map(flat, source.rows)
    if count == 0:
        table = table.replace(Y=xp.zeros((1, 1), table.dtype))
    if series.order is not None:
        table = trees.map(lambda a: a[series.order], table)
    if series.unkeyed is not None:
        weights = xp.where(series.unkeyed, 0, 1 if table.weights is None else table.weights)
        table = table.replace(weights=weights.astype(table.dtype))
    return table, trees.map(by_window, source.spec)


def _read_min_obs(min_obs: Any, rows: int | None, params: int) -> int:
    if min_obs is None:
        return min(rows or max(params, 1), np.iinfo(np.int32).max)
    least = check_min_obs(min_obs)
    if rows is not None and least > rows:
        raise ValueError(f"min_obs={least} is more than the {rows} rows of a window")
    return least
