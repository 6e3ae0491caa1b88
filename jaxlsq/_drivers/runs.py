"""What groups and windows share: both are runs of rows in one table.

On the host, a run is gathered with others of about its size, padded with rows of weight 0, and
fitted as any batch is. So it has every method and covariance, and the whole ladder of `"auto"`.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .._host import staging
from .._host.arguments import Layout
from .._host.pieces import Collector, check_output
from .._host.threads import map_pieces
from .._solvers.derivative import Design
from .._solvers.problem import Problem, Solved
from .._solvers.solve import Method, conclude, with_blank_feature, without_blank_feature
from .._solvers.tiling import TILE_BYTES
from .._statistics.covariance import Clustered, Kind, Sandwich
from .._statistics.fit import Fit
from .dispatch import on_host
from .fit import ComputeFit

# Padding of this many rows costs far less than compiling for one more size.
FREE_PADDING = 2**14
# Numbers that a `Fit` keeps for each problem, beside its vectors and matrices.
SCALAR_FIELDS = 10


def refuse_sandwich(cov: Kind, where: str) -> None:
    if isinstance(cov, Sandwich):
        raise ValueError(
            f"cov={str(cov)!r} is not available {where}, which keeps only a summary of the rows; "
            "use 'classical' or None"
        )


def check_size(what: str, count: int, p: int, cov: Kind, layout: Layout) -> None:
    """Refuse `count` fits that would not fit in memory."""
    matrices = 0 if cov is None else 1 + isinstance(cov, Sandwich)
    size = count * (SCALAR_FIELDS + 3 * p + matrices * p * p) * layout.dtype.itemsize
    cure = "fit part of the data at a time"
    if matrices:
        cure += f", or pass cov=None, which keeps no {p} × {p} matrix for each"
    check_output(f"the fits of {count} {what}", size, layout.device, cure)


def with_features(problem: Problem) -> Problem:
    """`problem`, with the blank feature that the solvers need if it has none."""
    return problem if problem.X.shape[-1] else with_blank_feature(problem)


def present(
    compute: ComputeFit,
    problem: Problem,
    solved: Solved,
    log_weights: Any,
    design: Design | None = None,
) -> Fit:
    """The `Fit` of one target for each summary. `problem` is as it was before `with_features`."""
    result = conclude(*_with_target_axis(solved), design)
    return Fit.of(
        result if problem.X.shape[-1] else without_blank_feature(result),
        several_targets=False,
        cov=compute.cov,
        ridge=None if problem.ridge is None else problem.ridge[..., None, :],
        log_weights=log_weights[..., None] if compute.weighted and compute.cov else None,
    )


def _with_target_axis(solved: Solved) -> Solved:
    factor, estimate = solved
    axis = estimate.status.ndim - 1
    return jax.tree.map(lambda a: jax.numpy.expand_dims(a, axis), factor), estimate


def with_targets(fit: Fit, several: bool) -> Fit:
    """Read the last batch axis of `fit` as its targets, or drop it if there are not `several`."""
    if several:
        return dataclasses.replace(fit, coef=fit.coef.mT, _several_targets=True)
    axis = fit.status.ndim - 1
    return jax.tree.map(lambda a: a.squeeze(axis), fit)


class Runs(NamedTuple):
    """Problems whose rows are `order[start:stop]` of a table."""

    start: np.ndarray
    stop: np.ndarray
    into: np.ndarray  # where each one's result goes
    order: np.ndarray | None = None
    ridge: np.ndarray | None = None  # [1, ·], or one for each run
    clock: tuple[np.ndarray, float] | None = None  # weights halve at `ticks · rate`, back from stop


def fit_runs(
    compute: ComputeFit, table: Problem, layout: Layout, method: Method, runs: Runs, out: Collector
) -> None:
    """Fit runs of the rows of a NumPy table, which has no batch and at least one row."""
    # `take` would copy the whole of an array that is not contiguous, each time.
    table = jax.tree.map(np.ascontiguousarray, table.replace(ridge=None))
    p, k = table.X.shape[-1], table.Y.shape[-1]

    def fit_piece(piece: tuple[int, int, np.ndarray]) -> None:
        rows, size, members = piece
        problem = _gather(table, runs, np.resize(members, size), rows)
        own, cov = compute, compute.cov
        if isinstance(cov, Clustered) and max(cov.bounds) > rows:
            problem = problem.replace(clusters=_renumber(problem.clusters))
            cov = dataclasses.replace(cov, bounds=(rows,) * len(cov.bounds))
            own = dataclasses.replace(compute, cov=cov)
        fit = on_host(own, problem, layout._replace(batch=(size,)), method)
        out.put(runs.into[members], fit, slice(len(members)))

    pieces = []
    for rows, members in _buckets(runs.stop - runs.start, least=p + 1):
        most = max(TILE_BYTES // (rows * (p + k + 1) * layout.dtype.itemsize), 1)
        count = -(-len(members) // most)
        size = staging.padded_rows(-(-len(members) // count), small=False)
        if len(members) <= (few := staging.SMALL_BYTES // (8 * rows * (p + k))):
            size = min(staging.padded_rows(len(members), small=True), few)  # As for a small `fit`.
        pieces += [(rows, size, members[i : i + size]) for i in range(0, len(members), size)]
    map_pieces(fit_piece, pieces)


def _buckets(sizes: np.ndarray, least: int) -> Iterator[tuple[int, np.ndarray]]:
    """Row counts, each with the runs to pad to it: few, as each is compiled, yet not wasteful."""
    waiting, allowance = np.argsort(-sizes, kind="stable"), sizes.sum() // 8 + FREE_PADDING
    while len(waiting):
        own = sizes[waiting]
        rows = staging.padded_rows(max(int(own[0]), least), small=own.sum() <= FREE_PADDING)
        wasteful = (rows - own).cumsum() > own.cumsum() // 2 + allowance
        count = max(wasteful.argmax(), 1) if wasteful.any() and rows > own[-1] else len(own)
        count = len(own) if rows <= max(2 * least, staging.MIN_ROWS) else count
        yield rows, np.sort(waiting[:count])
        waiting = waiting[count:]


def _gather(table: Problem, runs: Runs, members: np.ndarray, rows: int) -> Problem:
    last = runs.stop[members, None] - 1
    position = runs.start[members, None] + np.arange(rows)
    present = position <= last
    np.minimum(position, last, out=position)  # Padding repeats a row that is in the cache.
    index = position if runs.order is None else runs.order.take(position, mode="clip")

    def take(a: np.ndarray) -> np.ndarray:
        into = staging.aligned(index.shape + a.shape[1:], a.dtype, np.empty)
        return a.take(index, 0, into, "clip")

    problem = jax.tree.map(take, table)
    weights = present if problem.weights is None else np.where(present, problem.weights, 0)
    if runs.clock is not None:
        ticks, rate = runs.clock
        decayed = weights * np.exp2(-rate * (ticks[last] - ticks[position]))
        # A weight that underflows must still count as a row.
        floor = np.finfo(table.X.dtype if table.X.dtype.kind == "f" else float).tiny
        weights = np.where(weights > 0, np.maximum(decayed, floor), weights)
    ridge = runs.ridge if runs.ridge is None or len(runs.ridge) == 1 else runs.ridge[members]
    return problem.replace(weights=weights, ridge=ridge)


def _renumber(codes: Any) -> np.ndarray:
    """Number the distinct codes `[runs, rows, ways]` from 0 within each run."""
    order = codes.argsort(1)
    ordered = np.take_along_axis(codes, order, 1)
    ranks = (np.diff(ordered, axis=1, prepend=ordered[:, :1]) != 0).cumsum(1, dtype=np.int32)
    np.put_along_axis(codes, order, ranks, 1)
    return codes
