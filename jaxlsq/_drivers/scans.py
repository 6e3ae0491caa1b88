"""Fit every window of a table: by the scans, and again from its rows wherever a window is hard."""

import functools
import itertools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._host import staging, windows
from .._host.arguments import Layout
from .._host.arrays import namespace
from .._host.pieces import Collector, padded
from .._host.series import Series
from .._host.threads import host_call, map_pieces
from .._kernels import blocks
from .._kernels.doubled import Doubled
from .._solvers import sums
from .._solvers.problem import Problem, Solved, status_where
from .._solvers.runs import Clock, Tree, repair_runs
from .._solvers.solve import METHODS, Method
from .._solvers.triangles import solve_summary
from .._solvers.windows import LANE, Handover, Steps, hand_over, window_sums
from .._statistics.covariance import Sandwich
from .._statistics.fit import Fit
from .._status import Status
from . import runs
from .fit import ComputeFit
from .options import SUMMARY_METHODS

# The sums of one tile, of which the scans keep three, fit the second-level cache.
TILE_BYTES = 2**19
# Fewer lanes than this do not fill the vector registers.
MIN_LANES = 8
# Tiles in one call from the host, so that they share its overhead and its workspace.
TILES_PER_CALL = 8
# Up to this many rows, a hard window is cheaper to fit on its own than to build from the tree.
SHORT_WINDOW = 256
# Longer ones are fitted on their own too, and so refined, while all together have this many rows.
GATHERED_ROWS = 2**22
# Hard windows that the tree solves in one call from the host.
TREE_PIECE = 1024
# From this many rows on, staging and planning are worth a thread each.
THREADED_ROWS = 2**16


def on_device(
    compute: ComputeFit,
    layout: Layout,
    always_svd: bool | None,
    problem: Problem,
    series: Series,
    min_obs: int,
) -> Fit:
    """One fit for each row of `series`, as a single differentiable computation."""
    plan = _plan(problem, series, layout.dtype, multiple=1)
    clock = _clock(series.clock, layout.dtype, len(series.start))
    static = compute, layout, always_svd, plan.rounds
    return _traced(*static, problem, plan, series._replace(clock=None, rows=None), clock, min_obs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _traced(
    compute: ComputeFit,
    layout: Layout,
    always_svd: bool | None,
    rounds: int,
    problem: Problem,
    plan: windows.Plan,
    series: Series,
    clock: Clock | None,
    min_obs: Array,
) -> Fit:
    table = _as_table(jax.tree.map(lambda a: a.astype(layout.dtype), problem), layout, series)
    full = runs.with_features(table)
    steps = windows.with_anchors(plan.steps, plan.heads, plan.oldest, _is_valid(table))

    @jax.checkpoint
    def visit(tile: tuple[Steps, Handover | None]) -> tuple[Solved, Array, sums.Sums]:
        totals, solved = _first_rung(full, *tile, min_obs)
        by_step = jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), totals)
        return solved, totals.log_weights, by_step

    results = _in_step_order(lax.map(visit, (steps, hand_over(full, steps, rounds))))
    solved, log_weights, totals = jax.tree.map(lambda a: a[plan.step_of_row], results)
    stop = jnp.arange(1, len(series.start) + 1, dtype=jnp.int32)
    spans = None, jnp.asarray(series.start), stop
    solved = repair_runs(full, solved, lambda: spans, clock, always_svd)
    design = jax.tree.map(jnp.transpose, totals).design(full)
    fit = runs.present(compute, table, solved, log_weights, design)
    back = None if series.order is None else stop.at[series.order].set(stop - 1)

    def by_row(a: Array) -> Array:
        a = jnp.broadcast_to(a, stop.shape + a.shape[1:])
        return a if back is None else a[back]

    return jax.tree.map(by_row, fit)


def on_host(
    compute: ComputeFit,
    layout: Layout,
    method: Method,
    problem: Problem,
    series: Series,
    min_obs: int,
) -> Fit:
    """One fit for each row of `series`, in pieces that pass through the cache."""
    table, n = _as_table(problem, layout, series), len(series.start)
    out: Collector[Fit] = Collector(n)
    rows = np.arange(n) if series.order is None else series.order

    def gather(hard: np.ndarray, table: Problem) -> None:
        ridge = table.ridge if table.ridge is None or len(table.ridge) == 1 else table.ridge[hard]
        each = runs.Runs(series.start[hard], hard + 1, rows[hard], None, ridge, series.clock)  # type: ignore[arg-type]
        runs.fit_runs(compute, table, layout, method, each, out)

    if isinstance(compute.cov, Sandwich) or method not in SUMMARY_METHODS:
        gather(np.arange(n), table.replace(min_obs=min_obs))
        return out.whole

    def stage() -> Problem:
        return padded(table, staging.padded_rows(n, staging.is_small(table)), layout.dtype)

    def prepare() -> windows.Plan:
        plan = _plan(table, series, layout.dtype, TILES_PER_CALL)
        steps = windows.with_anchors(plan.steps, plan.heads, plan.oldest, _is_valid(table))
        return plan._replace(steps=steps)

    jobs: list[Any] = [stage, prepare]
    staged, plan = (job() for job in jobs) if n < THREADED_ROWS else map_pieces(operator.call, jobs)
    if staged.ridge is not None and len(staged.ridge) > 1:
        staged = staged.replace(
            ridge=np.resize(staged.ridge, (len(staged.X), staged.ridge.shape[1]))
        )
    with host_call():
        staged = jax.device_put(staged)
    _scan(compute, staged, plan, series, min_obs, out)

    status = out.whole.status if series.order is None else out.whole.status[rows]
    hard = np.flatnonzero(
        status == Status.ILL_CONDITIONED.value
        if method == METHODS["auto"]
        else status < Status.TOO_FEW_ROWS.value
    )
    short = hard + 1 - series.start[hard] <= max(SHORT_WINDOW, GATHERED_ROWS // max(len(hard), 1))
    if short.any():
        gather(hard[short], table)
    if not short.all():
        always_svd = bool(SUMMARY_METHODS[method])
        _climb(compute, always_svd, staged, series, hard[~short], rows[hard[~short]], out)
    return out.whole


def _scan(
    compute: ComputeFit,
    staged: Problem,
    plan: windows.Plan,
    series: Series,
    min_obs: int,
    out: Collector,
) -> None:
    """Put the first rung's fit of every window in `out`."""
    steps = plan.steps
    with host_call():
        handed = None if plan.whole else _hand_over(staged, steps, plan.rounds)
        tiles = steps, jax.tree.map(np.asarray, handed)
    count = min(TILES_PER_CALL, len(steps.enter))
    size = steps.enter[:count].size

    def fit_piece(piece: int) -> None:
        bounds = np.array([piece, piece + 1], np.int32) * size
        first, stop = plan.step_of_row.searchsorted(bounds)
        if first == stop:
            return
        own = jax.tree.map(lambda a: a[piece * count : (piece + 1) * count], tiles)
        chosen = plan.step_of_row[first:stop] - piece * size
        fit = jax.tree.map(np.asarray, _fit_tiles(compute, staged, own, min_obs))
        # Slices copy several times faster than arrays of indices, if there are few.
        cuts = [0, *np.flatnonzero(np.diff(chosen) > 1)[: count + 1] + 1, len(chosen)]
        for i, j in itertools.pairwise(cuts):
            rows, part = slice(first + i, first + j), chosen[i:j]
            if part[-1] - part[0] == j - i - 1:
                part = slice(part[0], part[-1] + 1)
            out.put(rows if series.order is None else series.order[rows], fit, part)

    map_pieces(fit_piece, range(len(steps.enter) // count))


@functools.partial(jax.jit, static_argnums=2)
def _hand_over(table: Problem, steps: Steps, rounds: int) -> Handover:
    return hand_over(runs.with_features(table), steps, rounds)


@functools.partial(jax.jit, static_argnums=0)
def _fit_tiles(
    compute: ComputeFit, table: Problem, tiles: tuple[Steps, Handover | None], min_obs: Array
) -> Fit:
    def visit(tile: tuple[Steps, Handover | None]) -> tuple[Solved, Array]:
        totals, (factor, estimate) = _first_rung(runs.with_features(table), *tile, min_obs)
        # A loop that both solves and interleaves the coefficients does not vectorise.
        p = estimate.coef.shape[-1]
        coef: Any = blocks.cut(
            estimate.coef, p if blocks.is_unrolled(p, totals.weight.shape) else 1
        )
        return (factor, estimate._replace(coef=coef)), totals.log_weights

    # Outside the loop, because XLA would repeat the whole solve for each array that it reorders.
    (factor, estimate), log_weights = _in_step_order(lax.map(visit, tiles))
    solved = factor, estimate._replace(coef=blocks.join(estimate.coef))
    return runs.present(compute, _ridge_at(table, tiles[0].enter.ravel()), solved, log_weights)


def _climb(
    compute: ComputeFit,
    always_svd: bool,
    table: Problem,
    series: Series,
    hard: np.ndarray,
    into: np.ndarray,
    out: Collector,
) -> None:
    """Fit the windows that end at the positions `hard` by QR, from the tree."""
    start, stop = np.zeros((2, len(table.X)), np.int32)
    start[hard], stop[hard] = series.start[hard], hard + 1
    with host_call():
        tree = _grow(table, _clock(series.clock, table.X.dtype, len(start)), start, stop)
    logs = out.whole._log_weights

    def fit_piece(first: int) -> None:
        own, rows = np.resize(hard[first:][:TREE_PIECE], TREE_PIECE), into[first:][:TREE_PIECE]
        log_weights = None if logs is None else np.resize(logs[rows], TREE_PIECE)
        fit = _fit_spans(compute, always_svd, table, tree, start[own], stop[own], log_weights)
        out.put(rows, fit, slice(len(rows)))

    map_pieces(fit_piece, range(0, len(hard), TREE_PIECE))


@jax.jit
def _grow(table: Problem, clock: Clock | None, start: Array, stop: Array) -> Any:
    return Tree.over(runs.with_features(table), None, clock, start, stop)._replace(table=None)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fit_spans(
    compute: ComputeFit,
    always_svd: bool,
    table: Problem,
    tree: Tree,
    start: Array,
    stop: Array,
    log_weights: Array | None,
) -> Fit:
    full = runs.with_features(table)
    summary = tree._replace(table=full).summarise(start, stop)
    solved = solve_summary(summary, _ridge_at(full, stop - 1), always_svd)
    return runs.present(compute, _ridge_at(table, stop - 1), solved, log_weights)


def _as_table(problem: Problem, layout: Layout, series: Series) -> Problem:
    """The rows of all series and targets, one after another, with a ridge for each or for all."""
    n, k = problem.Y.shape[-2:]
    shape, axes = (*layout.batch, k, n), len(layout.batch)
    count = math.prod(shape)

    def flat(a: Any) -> Any:
        rest = a.shape[len(shape) :]
        if count == 0:
            return namespace(a).zeros((1, *rest), a.dtype)
        a = namespace(a).broadcast_to(a, shape + rest).reshape(count, *rest)
        return a if series.order is None else a[series.order]

    X, weights, clusters = jax.tree.map(
        lambda a: flat(namespace(a).expand_dims(a, axes)),
        (problem.X, problem.weights, problem.clusters),
    )
    Y, ridge = flat(problem.Y.mT[..., None]), problem.ridge
    if series.unkeyed is not None:
        given = 1 if weights is None else weights
        weights = namespace(Y).where(series.unkeyed, 0, given).astype(layout.dtype)
    if ridge is not None:
        one = math.prod(ridge.shape[:-1]) == 1
        ridge = ridge.reshape(1, ridge.shape[-1]) if one else flat(ridge[..., None, None, :])
    return problem.replace(X=X, Y=Y, weights=weights, ridge=ridge, clusters=clusters)


def _is_valid(table: Problem) -> Any:
    xp = namespace(table.Y)
    valid = xp.isfinite(table.Y[:, 0])
    if xp is jnp or not xp.isfinite(table.X.sum()):
        valid &= xp.isfinite(table.X).all(-1)
    return (
        valid if table.weights is None else valid & (table.weights > 0) & (table.weights < np.inf)
    )


def _tiling(table: Problem, itemsize: int, multiple: int, count: int) -> tuple[int, int]:
    """Tiles, and lanes in each, for `count` lanes: rounded up, to reuse compiled code."""
    most = TILE_BYTES // (sums.count(table.X.shape[-1]) * LANE * itemsize)
    lanes = max(min(1 << most.bit_length(), 1 << (count - 1).bit_length()), MIN_LANES)
    tiles = math.ceil(count / lanes)
    multiple = min(multiple, 1 << (tiles - 1).bit_length())
    return multiple * staging.padded_rows(math.ceil(tiles / multiple), small=False), lanes


def _ridge_at(problem: Problem, index: Array) -> Problem:
    ridge = problem.ridge
    if ridge is None:
        return problem
    shared = len(ridge) == 1
    return problem.replace(
        ridge=jnp.expand_dims(ridge[0], range(index.ndim)) if shared else ridge[index]
    )


def _first_rung(
    table: Problem, tile: Steps, handed: Handover | None, min_obs: Array
) -> tuple[sums.Sums, Solved]:
    totals = window_sums(table, tile, handed)
    factor, estimate = totals.solve(_ridge_at(table, tile.enter.T))
    # `min_obs` follows the window, so it is data here: a new window compiles nothing.
    short = status_where((factor.nobs[..., None] < min_obs, Status.TOO_FEW_ROWS))
    return totals, (factor, estimate._replace(status=jnp.maximum(estimate.status, short)))


def _in_step_order(tree: Any) -> Any:
    """Arrays `[tiles, LANE, lanes, ...]` as `[steps, ...]`."""
    return jax.tree.map(
        lambda a: a.swapaxes(1, 2).reshape(math.prod(a.shape[:3]), *a.shape[3:]), tree
    )


def _clock(clock: tuple[np.ndarray, float] | None, dtype: np.dtype, rows: int) -> Clock | None:
    if clock is None:
        return None
    ticks = np.pad(clock[0] - clock[0].min(), (0, rows - len(clock[0])))
    hi = ticks.astype(dtype)
    lo = (ticks - hi.astype(ticks.dtype)).astype(dtype)
    return Clock(Doubled(hi, lo), np.asarray(clock[1], dtype))  # type: ignore[arg-type]


def _plan(table: Problem, series: Series, dtype: np.dtype, multiple: int) -> windows.Plan:
    tiling = functools.partial(_tiling, table, dtype.itemsize, multiple)
    plan = windows.plan(series.start, series.clock, tiling)
    decay = jax.tree.map(lambda a: a.astype(dtype, copy=False), plan.steps.decay)
    # Spare rounds are cheap, and let other windows reuse the compiled code.
    return plan._replace(steps=plan.steps._replace(decay=decay), rounds=-(-plan.rounds // 4) * 4)
