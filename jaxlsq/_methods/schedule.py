"""Solve every window of a table, on the host or inside a trace."""

import functools
from typing import NamedTuple, cast

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from .._kernels.arrays import Array, constant, namespace
from .._runners.host import Host
from .._runners.runner import Runner
from .._runners.traced import Traced
from .._sources.clock import Clock
from .._sources.plan import Plan
from .._sources.summed import Spans, Summed
from .._sources.tree import Tree
from .._sources.windows import Windows, all_window_sums, traced_steps
from .._stages.rows import Rows
from .._stages.solved import Solved
from .._stages.spec import Spec
from .bases import Sharing, Table
from .solve import Method
from .tables import solve_sums


class Schedule(NamedTuple):
    """Which rows each window holds, as in `Windows`, and for a trace the plan of their scans."""

    start: Array
    order: Array | None
    plan: Plan | None
    rounds: int
    is_in_step: bool  # whether the windows are the first steps of the plan, in order

    def by_problem(self, values: Array) -> Array:
        """From a value for each position to one for each window, in the order of the rows."""
        return values if self.order is None else values[namespace(values).argsort(self.order)]

    def on_host(self, table: Rows, spec: Spec, clock: Clock | None) -> Windows:
        return Windows(
            table, spec, cast(np.ndarray, self.start), cast(np.ndarray, self.order), clock
        )

    def runner(self, table: Rows, spec: Spec, clock: Clock | None) -> Runner:
        """For the windows of a table that has a feature."""
        if self.plan is None:
            return Host(self.on_host(table, spec, clock))
        shared, spans = self._in_trace(table, spec, clock)
        tree = Tree.blank(constant(table), None, clock)
        return Traced(Summed(shared.add_up(table), spec, tree, lambda: spans))

    def solve(self, table: Rows, spec: Spec, clock: Clock | None, method: Method) -> Solved:
        """`[rows, k]`: their answers, by a method that needs only summaries of the rows."""
        if self.plan is None:
            return method.solve(self.runner(table, spec, clock), spec.keep)
        shared, spans = self._in_trace(table, spec, clock)
        return solve_sums(shared, spec, clock, lambda: spans, method)

    def _in_trace(self, table: Rows, spec: Spec, clock: Clock | None) -> tuple[Table, Spans]:
        assert self.plan is not None
        position = self.by_problem(jnp.arange(len(self.start), dtype=jnp.int32))
        add_up = functools.partial(all_window_sums, rounds=self.rounds)
        step = None if self.is_in_step else self.plan.step_of_row[position]
        steps = traced_steps(self.plan, table)
        given = {"spec": spec, "clock": clock, "steps": steps, "step": step}
        sharing = Sharing.of_windows(self.plan.heads, position)
        shared = Table(table, jax.tree_util.Partial(add_up, **given), sharing)
        return shared, (None, self.start[position], position + 1)
