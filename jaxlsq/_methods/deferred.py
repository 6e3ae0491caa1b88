"""Give a value the derivatives of a model, which is not even traced unless they are taken."""

from collections.abc import Callable
from typing import Any

lazy import jax
lazy import jax.numpy as jnp

from .._kernels.arrays import Array, constant
from .._kernels.loops import varying_like


def differentiable[T, D](value: T, model: Callable[[D], T], data: D) -> T:
    """`value`, with the derivatives of `model(data)`, to every order.

    The model must take all the arrays that it needs from `data`. Under `vmap`, a part of it may
    vary along the mapped axis only if the same part of `value` does.
    """
    return implicit(value, lambda moved, _data, _value: model(moved), data)


def implicit[T, D](value: T, model: Callable[[D, D, T], T], data: D) -> T:
    """`differentiable`, for a `model(moved, data, value)` that holds only to first order.

    Its slope in `moved`, at `data`, must be that of the value for all data nearby. Higher
    derivatives then come from differentiating that slope.
    """

    @jax.custom_jvp
    def held(value: T, data: D) -> T:
        return value

    def push(primals: tuple[T, D], tangents: tuple[Any, Any]) -> tuple[T, T]:
        structure: Any  # JAX ships no stub for this class
        leaves, structure = jax.tree.flatten(primals[1])
        moves = structure.flatten_up_to(tangents[1])
        zero = jax.custom_derivatives.SymbolicZero
        value = held(*primals)
        moving = [i for i, move in enumerate(moves) if not isinstance(move, zero)]

        def of_moving(*arrays: Array) -> T:
            given = dict(zip(moving, arrays, strict=True))
            moved = structure.unflatten(given.get(i, a) for i, a in enumerate(leaves))
            found = model(moved, primals[1], value)
            found = jax.tree.map(lambda a, like: jnp.broadcast_to(a, like.shape), found, primals[0])
            return varying_like(found, primals[0])

        _, change = jax.jvp(of_moving, [leaves[i] for i in moving], [moves[i] for i in moving])
        return value, change

    held.defjvp(push, symbolic_zeros=True)
    return held(varying_like(constant(value), data), data)


def vanishing(a: Array) -> Array:
    """`variation(a)`, but `a` itself is never computed: XLA drops the branch not taken."""
    return differentiable(jnp.where(False, a, 0), lambda a: a, a)
