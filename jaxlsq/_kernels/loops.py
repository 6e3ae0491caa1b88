"""Branches and loops: Python's own on NumPy values, and those of `jax.lax` on JAX's.

Inside `jax.shard_map`, a value's type says along which axes of the mesh it varies, and a branch or
a step may not change that. So what starts as a constant is marked as varying like the data.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax
lazy from jax import lax

from . import trees
from .arrays import Array, is_jax
from .platforms import device_tuning


def varying_like[T](tree: T, *others: Any) -> T:
    """`tree`, with each array varying along every axis that any of them or of the `others` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    def axes_of(a: Array) -> frozenset[str]:
        return jax.typeof(a).manual_axis_type.varying

    axes = frozenset[str]().union(*map(axes_of, filter(is_jax, trees.leaves((tree, others)))))

    def widen(a: Array) -> Array:
        missing = axes - axes_of(a)
        return lax.pcast(a, tuple(sorted(missing)), to="varying") if missing else a

    return trees.map(widen, tree)


def any_in_batch(flags: Array) -> Array:
    """`flags.any()`, taken over mapped axes too, so that a `cond` on it stays lazy under `vmap`."""
    call = jax.custom_batching.custom_vmap(lambda flags: flags.any())
    call.def_vmap(lambda size, mapped, flags: (any_in_batch(flags), False))
    return call(flags)


def cond[T](holds: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if not is_jax(holds):
        return if_true() if holds else if_false()
    return lax.cond(
        holds, lambda: varying_like(if_true(), holds), lambda: varying_like(if_false(), holds)
    )


def if_any[T](flags: Array, careful: Callable[[], T], quick: Callable[[], T]) -> T:
    """`careful()` if any flag is set, even in a neighbour under `vmap`, and otherwise `quick()`."""
    return cond(any_in_batch(flags) if is_jax(flags) else flags.any(), careful, quick)


def while_loop[T](going: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    if is_jax(*trees.leaves(state)):
        start = varying_like(state)
        return lax.while_loop(going, lambda state: varying_like(step(state), start), start)
    while going(state):
        state = step(state)
    return state


def scan[T](
    step: Callable[[T, Any], tuple[T, Any]],
    state: T,
    items: Any,
    *,
    reverse: bool = False,
    is_light: bool = False,
) -> tuple[T, Any]:
    """`lax.scan`. Each step gives the next state, and one array or None to be stacked.

    A step `is_light` if it is only elementwise arithmetic.
    """
    leaves = trees.leaves(items)
    count = len(leaves[0])
    if is_jax(*trees.leaves(state), *leaves):
        unroll = is_light and count <= device_tuning().unrolled_steps
        start = varying_like(state, items)

        def typed_step(state: T, item: Any) -> tuple[T, Any]:
            state, result = step(state, item)
            return varying_like(state, start), result

        return lax.scan(typed_step, start, items, reverse=reverse, unroll=unroll)
    stacked = None
    for i in reversed(range(count)) if reverse else range(count):
        state, result = step(state, trees.with_leaves(items, [leaf[i] for leaf in leaves]))
        if result is not None:
            if stacked is None:
                stacked = np.empty((count, *result.shape), result.dtype)
            stacked[i] = result
    return state, stacked


def fold[T](step: Callable[[T, Any], T], state: T, items: Any, *, is_light: bool = False) -> T:
    """`functools.reduce` over the first axis of `items`."""
    return scan(lambda state, item: (step(state, item), None), state, items, is_light=is_light)[0]
