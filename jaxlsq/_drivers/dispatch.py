"""Send a checked call to the device, or through the host's staging."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from .._host import staging
from .._host.arguments import Data, Layout
from .._host.warning import warn_unless_ok
from .._solvers.auto import Auto, FirstRungs
from .._solvers.problem import Problem
from .._solvers.solve import Method
from .._status import Status
from . import tall
from .sharding import across_devices

AUTO, FIRST_RUNGS = Auto(), FirstRungs()


class Judged(Protocol):
    """A public result: a pytree with a verdict on each problem."""

    @property
    def status(self) -> Any: ...


S = TypeVar("S", bound=Judged)

# (problem, method, several_targets, differentiable) to the public result; hashable.
Compute = Callable[[Problem, Method, bool, bool], S]


@dataclasses.dataclass(frozen=True)
class _Staged:
    """A computation on data from the host, which is never differentiated."""

    compute: Compute
    method: Method
    several_targets: bool

    def __call__(self, problem: Problem, method: Method | None = None) -> Any:
        return self.compute(problem, method or self.method, self.several_targets, False)


def dispatch(
    compute: Compute[S],
    data: Data,
    layout: Layout,
    method: Method,
    *,
    reads_rows: bool = True,
    **options: Any,
) -> S:
    """Run `compute` on the `Problem` that `data` and `options` describe.

    `reads_rows` says whether it does more with them than solve the problem as it stands.
    """
    if layout.device:
        compute = across_devices(compute, data, layout)
        return _on_device(compute, data, layout, method, tuple(options.items()))
    problem, result = layout.problem(data, **options), None
    if not reads_rows and tall.suits(problem, layout.dtype) and method == AUTO:
        result = tall.run(_Staged(compute, method, layout.several_targets), problem, layout.dtype)
    if result is None:
        result = on_host(compute, problem, layout, method)
    warn_unless_ok(result.status, problem.intercept, getattr(result, "trace", None))
    return result


def on_host(compute: Compute[S], problem: Problem, layout: Layout, method: Method) -> S:
    """Run `compute` on a problem of NumPy arrays, without a warning."""

    def run(method: Method) -> S:
        function = _Staged(compute, method, layout.several_targets)
        return staging.run(function, problem, layout.dtype, count_rows=problem.statistics)

    if method == AUTO and staging.is_small(problem):  # Compile the last rung only if it is needed.
        result = run(FIRST_RUNGS)
        if not np.count_nonzero(result.status == Status.ILL_CONDITIONED.value):
            return result
    return run(method)


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4))
def _on_device(
    compute: Compute[S], data: Data, layout: Layout, method: Method, options: tuple[Any, ...]
) -> S:
    data = jax.tree.map(lambda a: a.astype(layout.dtype), data)._replace(clusters=data.clusters)
    return compute(layout.problem(data, **dict(options)), method, layout.several_targets, True)
