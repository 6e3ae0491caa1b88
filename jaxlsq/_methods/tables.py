"""Solve problems that share one table of rows, from sums that are made for all of them at once."""

import dataclasses
import functools

from .._kernels import trees
from .._kernels.arrays import Array, constant
from .._kernels.lazy import jnp, lax
from .._runners.traced import Traced
from .._sources.dense import Dense
from .._sources.scatter import group_sums, sorted_runs
from .._sources.summed import Summed
from .._sources.tree import Tree
from .._stages.rows import Rows
from .._stages.solved import Solved
from .._stages.spec import Keep, Spec
from .derivative import with_derivatives_of_sums
from .solve import Method, without_blank_feature


def solve_scattered(given: Rows, options: Spec, codes: Array, count: int, method: Method) -> Solved:
    """`[count, k]` groups, inside a trace. A code outside `0 … count − 1` leaves its row out."""
    table, spec = with_features(given, options)
    inside = (codes >= 0) & (codes <= min(count - 1, jnp.iinfo(codes.dtype).max))
    codes = jnp.where(inside, codes.astype(jnp.int32), count)

    def of_target(y: Array) -> Solved:
        rows = table.replace(Y=y[:, None])
        spans = functools.partial(sorted_runs, codes, count)
        sums, tree = group_sums(rows, spec, codes, count), Tree.blank(constant(rows), None, None)
        return solve_summed(Summed(sums, spec, tree, spans), method)

    if table.Y.shape[1] == 1:
        solved = of_target(table.Y[:, 0])
    else:
        solved = trees.map(lambda a: a[:, :, 0].swapaxes(0, 1), lax.map(of_target, table.Y.T))
    solved = solved._replace(ridge=None if options.ridge is None else options.ridge[:, None])
    return as_given(solved, given)


def solve_summed(source: Summed, method: Method) -> Solved:
    """Inside a trace, with the derivatives of the sums."""
    sums, spec = source.sums, source.spec
    fixed = dataclasses.replace(source, sums=constant(sums), spec=constant(spec))
    solved = method.solve(Traced(fixed), Keep.COVARIANCE)
    return with_derivatives_of_sums(solved, sums, spec).trimmed(spec.keep)


def with_features(table: Rows, spec: Spec) -> tuple[Rows, Spec]:
    """`Dense.with_features`, for a table."""
    full = Dense(table, spec).with_features()
    return full.rows, full.spec


def as_given(solved: Solved, table: Rows) -> Solved:
    """Without any column that `with_features` added to `table`."""
    return solved if table.X.shape[-1] else without_blank_feature(solved)
