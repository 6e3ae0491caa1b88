"""Solve every window of a table, on the host or inside a trace."""

from typing import NamedTuple

from .._kernels.arrays import Array, constant, namespace
from .._kernels.lazy import jnp
from .._runners.host import Host
from .._runners.runner import Runner
from .._runners.traced import Traced
from .._sources.clock import Clock
from .._sources.plan import Plan
from .._sources.summed import Summed
from .._sources.tree import Tree
from .._sources.windows import Windows, all_window_sums
from .._stages.rows import Rows
from .._stages.solved import Solved
from .._stages.spec import Spec
from .solve import Method
from .tables import solve_summed


class Schedule(NamedTuple):
    """Which rows each window holds, as in `Windows`, and for a trace the plan of their scans."""

    start: Array
    order: Array | None
    plan: Plan | None
    rounds: int

    def by_problem(self, values: Array) -> Array:
        """From a value for each position to one for each window, in the order of the rows."""
        return values if self.order is None else values[namespace(values).argsort(self.order)]

    def runner(self, table: Rows, spec: Spec, clock: Clock | None) -> Runner:
        """For the windows of a table that has a feature."""
        if self.plan is None:
            return Host(Windows(table, spec, self.start, self.order, clock))  # type: ignore[arg-type]
        position = self.by_problem(jnp.arange(len(self.start), dtype=jnp.int32))
        sums = all_window_sums(table, spec, clock, self.plan, self.rounds, position)
        spans = None, self.start[position], position + 1
        return Traced(Summed(sums, spec, Tree.blank(constant(table), None, clock), lambda: spans))


def solve_windows(run: Runner, method: Method) -> Solved:
    """`[rows, 1]`: the answers for a `Schedule.runner`."""
    if isinstance(run.source, Summed):
        return solve_summed(run.source, method)
    return method.solve(run, run.source.spec.keep)
