"""Solve problems that share one table of rows, from sums that are made for all of them at once."""

import dataclasses
import functools
from collections.abc import Callable

from .._kernels import trees
from .._kernels.arrays import Array, constant
from .._kernels.lazy import jax, jnp, lax
from .._runners.host import Host
from .._runners.traced import Traced
from .._sources.dense import Dense
from .._sources.plan import Plan
from .._sources.scatter import group_sums, sorted_runs
from .._sources.summed import Spans, Summed
from .._sources.tree import Clock, Tree
from .._sources.windows import Windows, all_window_sums
from .._stages.rows import Rows
from .._stages.solved import Solved
from .._stages.spec import Keep, Spec
from .bases import Sharing, Table
from .derivative import with_derivatives_of_sums
from .solve import Method, without_blank_feature


def solve_scattered(given: Rows, options: Spec, codes: Array, count: int, method: Method) -> Solved:
    """`[count, k]` groups, inside a trace. A code outside `0 … count − 1` leaves its row out."""
    table, spec = _with_features(given, options)
    inside = (codes >= 0) & (codes <= min(count - 1, jnp.iinfo(codes.dtype).max))
    codes = jnp.where(inside, codes.astype(jnp.int32), count)

    def of_target(y: Array) -> Solved:
        rows = table.replace(Y=y[:, None])
        spans = functools.partial(sorted_runs, codes, count)
        add_up = functools.partial(group_sums, groups=count)
        add_up = jax.tree_util.Partial(add_up, spec=spec, codes=codes)
        summed = Table(rows, add_up, Sharing.of_groups(codes, count))
        return _solve_sums(summed, spec, None, spans, method)

    if table.Y.shape[1] == 1:
        solved = of_target(table.Y[:, 0])
    else:
        solved = trees.map(lambda a: a[:, :, 0].swapaxes(0, 1), lax.map(of_target, table.Y.T))
    solved = solved._replace(ridge=None if options.ridge is None else options.ridge[:, None])
    return _as_given(solved, given)


def solve_scanned(
    given: Rows,
    options: Spec,
    plan: Plan,
    rounds: int,
    start: Array,
    order: Array | None,
    clock: Clock | None,
    method: Method,
) -> Solved:
    """`[rows, 1]` windows, inside a trace. The arguments are those of `Windows`, and their plan."""
    table, spec = _with_features(given, options)
    position = jnp.arange(len(start), dtype=jnp.int32)
    position = position if order is None else position.at[order].set(position)
    add_up = functools.partial(all_window_sums, rounds=rounds)
    add_up = jax.tree_util.Partial(add_up, spec=spec, plan=plan, position=position)
    summed = Table(table, add_up, Sharing.of_windows(plan.heads, position))
    spans = None, start[position], position + 1
    return _as_given(_solve_sums(summed, spec, clock, lambda: spans, method), given)


def solve_windows(windows: Windows, method: Method) -> Solved:
    """`[rows, 1]` windows, on the host."""
    table, spec = _with_features(windows.table, windows.spec)
    source = dataclasses.replace(windows, table=table, spec=spec)
    return _as_given(method.solve(Host(source), spec.keep), windows.table)


def _solve_sums(
    table: Table,
    spec: Spec,
    clock: Clock | None,
    spans: Callable[[], Spans],
    method: Method,
) -> Solved:
    rows = constant(table.rows)
    sums = table.add_up(rows)
    source = Summed(constant(sums), constant(spec), Tree.blank(rows, None, clock), spans)
    solved = method.solve(Traced(source), Keep.COVARIANCE)
    return with_derivatives_of_sums(solved, constant(sums), table, spec).trimmed(spec.keep)


def _with_features(table: Rows, spec: Spec) -> tuple[Rows, Spec]:
    full = Dense(table, spec).with_features()
    return full.rows, full.spec


def _as_given(solved: Solved, table: Rows) -> Solved:
    return solved if table.X.shape[-1] else without_blank_feature(solved)
