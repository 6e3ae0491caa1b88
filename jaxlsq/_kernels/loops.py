"""Branches and loops: Python's own on NumPy values, and those of `jax.lax` on JAX's."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from . import trees
from .arrays import Array, is_jax
from .lazy import lax
from .platforms import device_tuning

T = TypeVar("T")


def cond(holds: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if is_jax(holds):
        return lax.cond(holds, if_true, if_false)
    return if_true() if holds else if_false()


def while_loop(going: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    if is_jax(*trees.leaves(state)):
        return lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def scan(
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
        return lax.scan(step, state, items, reverse=reverse, unroll=unroll)
    stacked = None
    for i in reversed(range(count)) if reverse else range(count):
        state, result = step(state, trees.with_leaves(items, [leaf[i] for leaf in leaves]))
        if result is not None:
            if stacked is None:
                stacked = np.empty((count, *result.shape), result.dtype)
            stacked[i] = result
    return state, stacked


def fold(step: Callable[[T, Any], T], state: T, items: Any, *, is_light: bool = False) -> T:
    """`functools.reduce` over the first axis of `items`."""
    return scan(lambda state, item: (step(state, item), None), state, items, is_light=is_light)[0]
