"""The one batching rule: every axis becomes either a batch of designs or more targets.

Results put the targets on a last batch axis: a factor's arrays begin `[..., k]` and an estimate's
too, with a length of 1 wherever the factor is shared.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from .problem import Drop, Problem, Solved

Solver = Callable[[Problem], Solved]


def batched(solve: Solver) -> Solver:
    """Let `solve` take broadcast arguments, and make `vmap` add an axis to its batch.

    Left to itself, `vmap` would run the repairs for every problem.
    """

    @custom_vmap
    def call(problem: Problem) -> Solved:
        return _solve_each_design_once(solve, problem)

    @call.def_vmap
    def add_axis(size: int, mapped: list[Problem], problem: Problem) -> tuple[Solved, Solved]:
        solved = call(jax.tree.map(lambda a, m: a if m else a[None], problem, mapped[0]))
        varies = jax.tree.map(lambda a: len(a) == size, solved)
        return jax.tree.map(lambda a, v: a if v else a[0], solved, varies), varies

    return call


@custom_vmap
def any_in_batch(flags: Array) -> Array:
    """`flags.any()`, taken over mapped axes too, so that a `cond` on it stays lazy under `vmap`."""
    return flags.any()


@any_in_batch.def_vmap
def _(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags), False


def targets_apart(problem: Problem) -> Problem:
    """`problem` with its targets on a last batch axis, like a `Result`."""
    axis = problem.X.ndim - 2
    apart = jax.tree.map(lambda a: jnp.expand_dims(a, axis), problem)
    return apart.replace(Y=problem.Y.mT[..., None])


def _solve_each_design_once(solve: Solver, problem: Problem) -> Solved:
    batch, (n, k) = problem.batch, problem.Y.shape[-2:]
    rank = len(batch)
    if problem.drop is Drop.ANY and k > 1:  # Each target has its own rows, and so its own design.
        apart = jax.tree.map(lambda a: jnp.expand_dims(a, rank), problem)
        solved = _solve_each_design_once(solve, apart.replace(Y=problem.Y.mT[..., None]))
        return jax.tree.map(lambda a: a.squeeze(rank + 1), solved)

    designs = problem.design_batch
    shared = [axis for axis in range(rank) if designs[axis] < batch[axis]]
    beside_k = range(rank + 1 - len(shared), rank + 1)
    own = [1 if axis in shared else problem.Y.shape[axis] for axis in range(rank)]
    targets = [batch[axis] for axis in shared] + [k]
    Y = jnp.moveaxis(problem.Y, shared, beside_k).reshape(*own, n, math.prod(targets))
    factor, estimate = solve(problem.replace(Y=Y))

    def unfold(a: Array) -> Array:
        rest = a.shape[rank + 1 :]
        a = jnp.broadcast_to(a, (*designs, math.prod(targets), *rest))
        a = a.squeeze(shared).reshape(
            *(d for i, d in enumerate(designs) if i not in shared), *targets, *rest
        )
        return jnp.moveaxis(a, range(rank - len(shared), rank), shared)

    return jax.tree.map(lambda a: jnp.expand_dims(a, rank), factor), jax.tree.map(unfold, estimate)
