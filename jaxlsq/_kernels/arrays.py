"""Elementwise helpers that take NumPy and JAX arrays alike.

Code that is written against `namespace` runs at once on NumPy arrays, and can be compiled and
differentiated on JAX's. It never uses `+=` and the like, which would overwrite a NumPy array.
"""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from . import sizes, trees

# Public signatures name the two classes. Inner code is checked against what they share.
type NumpyOrJax = np.ndarray | jax.Array

if TYPE_CHECKING:
    from .array_protocol import Array as Array
else:
    Array = NumpyOrJax


# Asking whether a value is a `jax.Array` costs as much as a small operation, so these come first.
_HOST_TYPES = frozenset(
    [np.ndarray, np.float64, np.float32, np.bool_, float, int, bool, type(None)]
)


def is_jax_array(value: object) -> TypeIs[jax.Array]:
    """Whether it is a JAX array or tracer. It never imports JAX, which takes half a second."""
    return "jax" in sys.modules and isinstance(value, jax.Array)


def is_tracer(value: object) -> bool:
    return is_jax(value) and isinstance(value, jax.core.Tracer)


def is_jax(*values: object) -> bool:
    """Whether any of the values is a JAX array or tracer."""
    if _HOST_TYPES.issuperset(map(type, values)):
        return False
    return any(map(is_jax_array, values))


def namespace(*values: object) -> Any:
    """`jax.numpy` if any of the values belongs to it, and otherwise `numpy`."""
    return np if _HOST_TYPES.issuperset(map(type, values)) or not is_jax(*values) else jnp


def constant[T](tree: T) -> T:
    """`tree`, without derivatives."""
    return lax.stop_gradient(tree) if is_jax(*trees.leaves(tree)) else tree


def variation(a: Array) -> Array:
    """Zero, with the derivatives of `a`."""
    return a - constant(a)


def barrier(a: Array) -> Array:
    """`a`, stored as it is: XLA moves no operation across this."""
    return lax.optimization_barrier(a) if is_jax(a) else a


def only(
    defined: Array | bool, values: Array | float, otherwise: Array | float | np.generic = np.nan
) -> Array:
    """`values` where they are `defined`. Put on a formula's inputs, it keeps NaN from gradients."""
    if is_jax(defined, values, otherwise):
        return jnp.where(defined, values, otherwise)
    # A copy is worth avoiding only if it is large.
    if isinstance(values, np.ndarray) and values.size > sizes.SMALL_ARRAY:
        everywhere = np.count_nonzero(defined) == np.size(defined)
        if everywhere and np.broadcast(defined, values, otherwise).shape == values.shape:
            return values
    return np.where(defined, values, otherwise)


def finite(values: Array) -> Array:
    """`values` with zeros in place of NaN and infinity."""
    return only(namespace(values).isfinite(values), values, 0)


def nonzero(divisor: Array) -> Array:
    """`divisor` with ones in place of zeros, for quotients whose numerator is then zero too."""
    return only(divisor != 0, divisor, 1)


def safe_sqrt(squares: Array) -> Array:
    """The square root: NaN below zero, and with a zero derivative at zero."""
    if not is_jax(squares):
        return np.sqrt(squares)
    positive = squares > 0
    # XLA takes a square for no less than zero even if it is NaN, so that is asked apart.
    return only(
        (squares >= 0) & (squares == squares),
        only(positive, jnp.sqrt(only(positive, squares, 1)), 0),
    )


def lift(array: Array, axes: int) -> Array:
    """`array` with new leading axes, so that it has `axes` in all."""
    return array[(None,) * (axes - array.ndim)]


def choose(mask: Array, new: Array | float, old: Array | float) -> Array:
    """`where`, for a mask that has only the leading axes of the values."""
    axes = max(np.ndim(new), np.ndim(old))
    return only(mask[(..., *(None,) * (axes - mask.ndim))], new, old)


def pad(array: Array, axis: int, before: int = 0, after: int = 0) -> Array:
    """`array` with zeros added along one axis."""
    if not before and not after:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = before, after
    return namespace(array).pad(array, widths)


def join(parts: Sequence[Array], axis: int = -1, core: int = 1) -> Array:
    """Concatenate along one of the last `core` axes, broadcasting the axes before those."""
    if len(parts) == 1:
        return parts[0]
    xp, shapes = namespace(*parts), {part.shape[:-core] for part in parts}
    if len(shapes) > 1:
        batch = broadcast(*shapes)
        parts = [xp.broadcast_to(part, batch + part.shape[-core:]) for part in parts]
    return xp.concatenate(parts, axis)


def is_symbolic(length: object) -> bool:
    """Whether the length of an axis is left open, as `jax.export` allows."""
    return not isinstance(length, int | np.integer)


def nominal_size(shape: tuple[int, ...]) -> float:
    """The number of entries, for the choice of a kernel. A symbolic one counts as endless."""
    size = math.prod(shape)
    return math.inf if is_symbolic(size) else size


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """`np.broadcast_shapes`, but quick for the usual cases, and for symbolic lengths too."""
    if shapes.count(first := shapes[0]) == len(shapes):
        return first
    if shapes[1:] == ((1,) * len(first),):
        return first
    try:
        return np.broadcast_shapes(*shapes)
    except TypeError:
        return jnp.broadcast_shapes(*shapes)


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def bitcast(value: Array, dtype: np.dtype) -> Array:
    """The bits of `value`, read as another type of the same size."""
    return lax.bitcast_convert_type(value, dtype) if is_jax(value) else value.view(dtype)
