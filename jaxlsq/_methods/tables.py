"""Solve problems that share one table of rows, from sums that are made for all of them at once."""

import functools
import math
from collections.abc import Callable

lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from .._kernels import sizes, trees
from .._kernels.arrays import Array, constant
from .._kernels.platforms import device_tuning
from .._runners.picking import flatten, spread
from .._runners.traced import Traced
from .._sources.clock import Clock
from .._sources.dense import Dense
from .._sources.scatter import Dealt, group_sums, sorted_runs
from .._sources.summed import Spans, Summed
from .._sources.tree import Tree
from .._stages.rows import Rows
from .._stages.solved import Solved
from .._stages.spec import Keep, Spec
from .bases import Sharing, Table
from .derivative import with_derivatives_of_sums
from .solve import Method, without_blank_feature


def solve_scattered(given: Rows, options: Spec, codes: Array, count: int, method: Method) -> Solved:
    """`[count, k]` groups, inside a trace. A code outside `0 … count − 1` leaves its row out."""
    table, spec = with_features(given, options)
    inside = (codes >= 0) & (codes <= min(count - 1, jnp.iinfo(codes.dtype).max))
    codes = jnp.where(inside, codes.astype(jnp.int32), count)

    def of_targets(Y: Array) -> Solved:
        spans = functools.partial(sorted_runs, codes, count)
        rows = table.replace(Y=Y)
        add_up = jax.tree_util.Partial(group_sums, spec=spec, dealt=Dealt.of(rows, codes, count))
        summed = Table(rows, add_up, Sharing.of_groups(codes, count))
        return solve_sums(summed, spec, None, spans, method)

    if table.Y.shape[1] == 0 or Dense(table, spec).has_targets_apart:
        solved = lax.map(of_targets, table.Y.T[..., None])
        solved = trees.map(lambda a: a[:, :, 0].swapaxes(0, 1), solved)
    else:
        solved = of_targets(table.Y)
    solved = solved._replace(ridge=None if options.ridge is None else options.ridge[:, None])
    return as_given(solved, given)


def solve_sums(
    table: Table,
    spec: Spec,
    clock: Clock | None,
    spans: Callable[[], Spans],
    method: Method,
) -> Solved:
    """Inside a trace, with derivatives."""
    rows = constant(table.rows)
    sums = table.add_up(rows)
    source = Summed(constant(sums), constant(spec), Tree.blank(rows, None, clock), spans)
    solved = method.solve(Traced(source), Keep.COVARIANCE)
    return with_derivatives_of_sums(solved, constant(sums), table, spec).trimmed(spec.keep)


def tables_in_tile(count: int, each: int) -> int:
    """How many of `count` tables a trace takes at once, if `each` has so many bytes of sums."""
    most = max(sizes.SCANS_OF_TABLES * device_tuning().scan_bytes // max(each, 1), 1)
    return count and math.ceil(count / math.ceil(count / most))


def map_tables(solve: Callable[[Dense], Solved], source: Dense, *, size: int) -> Solved:
    """`solve(source)`, for `size` tables at a time, whose derivatives then stay in the cache too.

    `Traced.map` slices inside its loop, so its gradient would write all of X at every step.
    """
    batch, count = source.batch, math.prod(source.batch)
    if size >= count:
        return solve(source)
    tiles = math.ceil(count / size)

    def stacked(a: Array) -> Array:
        rest = a.shape[len(batch) :]
        a = flatten(spread(a, batch), batch)
        return jnp.concatenate([a, a[: tiles * size - count]]).reshape(tiles, size, *rest)

    def joined(a: Array) -> Array:
        return a.reshape(tiles * size, *a.shape[2:])[:count].reshape(batch + a.shape[2:])

    return trees.map(joined, lax.map(solve, trees.map(stacked, source)))


def with_features(table: Rows, spec: Spec) -> tuple[Rows, Spec]:
    """`Dense.with_features`, for a table."""
    full = Dense(table, spec).with_features()
    return full.rows, full.spec


def as_given(solved: Solved, table: Rows) -> Solved:
    """Without any column that `with_features` added to `table`."""
    return solved if table.X.shape[-1] else without_blank_feature(solved)
