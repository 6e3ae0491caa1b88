"""How a result's properties get their values: at once where that is possible, or else compiled."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax

from .._kernels.arrays import Array, NumpyOrJax
from .._runners.buffers import writable
from .._runners.compiling import portable
from .._stages.solved import Solved
from .about import swap_targets


def stored(array: Any) -> NumpyOrJax:
    """An array that a result holds, as users get it: from NumPy, writable or else a scalar."""
    if type(array) is not np.ndarray:
        return array
    return writable(array) if array.ndim else array[()]


def stored_by_target(array: Array, several_targets: bool) -> NumpyOrJax:
    """`stored`, with any axis of targets moved last."""
    if not several_targets:
        return stored(array)
    if isinstance(array, np.ndarray):
        return stored(array.mT)
    return _call(_transposed, array)


def evaluate(
    statistic: Callable[[Solved], Array], solved: Solved, swap: bool = False
) -> NumpyOrJax:
    """`statistic(solved)`. With `swap`, its last two axes change places."""
    return stored(_call(_evaluate, solved, statistic=statistic, swap=swap))


def _call(function: Callable[..., Any], tree: Any, **static: Any) -> NumpyOrJax:
    """The result of `jax.eval_shape` holds only shapes, and so do its properties."""
    leaf = tree.status if isinstance(tree, Solved) else tree
    if "jax" in sys.modules and isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.eval_shape(functools.partial(function, **static), tree)
    return function(tree, **static)


@portable
def _transposed(array: Array) -> Array:
    return array.mT


@portable
def _evaluate(solved: Solved, *, statistic: Callable[[Solved], Array], swap: bool) -> Array:
    return swap_targets(statistic(solved), swap)
