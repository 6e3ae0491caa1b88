"""Send a checked call to the device, or through the host's staging."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax

from .._host import staging
from .._host.arguments import Data, Layout
from .._host.warning import warn_unless_ok
from .._solvers.auto import Auto, FirstRungs
from .._solvers.problem import Problem
from .._solvers.solve import Method
from .._status import Status
from .sharding import across_devices


class Judged(Protocol):
    """A public result: a pytree with a verdict on each problem."""

    @property
    def status(self) -> Any: ...


S = TypeVar("S", bound=Judged)

# (problem, method, several_targets, differentiable) to the public result; hashable.
Compute = Callable[[Problem, Method, bool, bool], S]


def dispatch(compute: Compute[S], data: Data, layout: Layout, method: Method, **options: Any) -> S:
    """Run `compute` on the `Problem` that `data` and `options` describe."""
    if layout.device:
        compute = across_devices(compute, data, layout)
        return _on_device(compute, data, layout, method, tuple(options.items()))
    problem = layout.problem(data, **options)
    result = on_host(compute, problem, layout, method)
    warn_unless_ok(result.status, problem.intercept, getattr(result, "trace", None))
    return result


def on_host(compute: Compute[S], problem: Problem, layout: Layout, method: Method) -> S:
    """Run `compute` on a problem of NumPy arrays, without a warning."""

    def run(method: Method) -> S:
        function = functools.partial(_staged, compute, method, layout.several_targets)
        return staging.run(function, problem, layout.dtype, count_rows=problem.statistics)

    result = None
    if method == Auto() and staging.is_small(
        problem
    ):  # Compile the last rung only if it is needed.
        result = run(FirstRungs())
    if result is None or (result.status == Status.ILL_CONDITIONED.value).any():
        result = run(method)
    return result


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4))
def _on_device(
    compute: Compute[S], data: Data, layout: Layout, method: Method, options: tuple[Any, ...]
) -> S:
    data = jax.tree.map(lambda a: a.astype(layout.dtype), data)._replace(clusters=data.clusters)
    return compute(layout.problem(data, **dict(options)), method, layout.several_targets, True)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _staged(compute: Compute[S], method: Method, several_targets: bool, problem: Problem) -> S:
    return compute(problem, method, several_targets, False)
