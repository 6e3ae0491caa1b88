"""One formula for both kinds of array: NumPy needs no compiling, and JAX can be transformed."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from .._host.arrays import namespace, on_device
from .._kernels import factorisations, products
from .._solvers.derivative import variation
from .solution import Values

F = TypeVar("F", bound=Callable[..., Any])


def portable(function: F) -> F:
    """Compile `function` for JAX arrays; run it quietly on NumPy's. Keyword-only means static."""
    compiled = jax.jit(function, static_argnames=inspect.getfullargspec(function).kwonlyargs)

    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        if on_device(*jax.tree.leaves(arguments)):
            return compiled(*arguments, **static)
        with np.errstate(all="ignore"):
            result = function(*arguments, **static)
        return jax.tree.map(lambda a: a[()] if isinstance(a, np.ndarray) else a, result)

    return call  # type: ignore[return-value]


def only(defined: Values, values: Values, otherwise: Values = np.nan) -> Values:
    """`values` where they are `defined`. Put on a formula's inputs, it keeps NaN from gradients."""
    if not on_device(defined, values):
        if np.all(defined) and np.broadcast(defined, values).shape == np.shape(values):
            return values
        return np.where(defined, values, otherwise)
    return jax.numpy.where(defined, values, otherwise)


def lift(array: Values, axes: int) -> Values:
    """`array` with new leading axes, so that it has `axes` in all."""
    return array[(None,) * (axes - array.ndim)]


def finite(values: Values) -> Values:
    return only(namespace(values).isfinite(values), values, 0)


def nonzero(divisor: Values) -> Values:
    return only(divisor != 0, divisor, 1)


def root_of(squares: Values) -> Values:
    """The square root: NaN below zero, and with a zero derivative at zero."""
    positive = squares > 0
    root = namespace(squares).sqrt(only(positive, squares, 1))
    return only(squares >= 0, only(positive, root, 0))


def matmul(A: Values, B: Values) -> Values:
    if on_device(A, B):
        return products.einsum("...ij,...jk->...ik", A, B)
    return A @ B


def dot(u: Values, v: Values) -> Values:
    """The inner product along the last axis."""
    return (u * v).sum(-1) if on_device(u, v) else np.einsum("...i,...i->...", u, v)


def length(v: Values) -> Values:
    """The Euclidean length along the last axis, free of overflow and underflow in the squares."""
    xp, info = namespace(v), np.finfo(v.dtype)
    if xp is np:
        squares = dot(v, v)
        if ((squares > info.tiny / info.eps) & (squares < np.inf)).all():
            return np.sqrt(squares)
    largest = nonzero(constant(xp.abs(v)).max(-1, keepdims=True, initial=0))
    scaled = v / largest
    if xp is not np:  # XLA would divide by the square instead.
        scaled = jax.lax.optimization_barrier(scaled)
    return largest[..., 0] * root_of(dot(scaled, scaled))


def constant(values: Values) -> Values:
    return jax.lax.stop_gradient(values) if on_device(values) else values


def svd(A: Values) -> tuple[Values, Values, Values]:
    """The thin SVD, with no derivative. Entries that are not finite count as zero."""
    A = constant(finite(A))
    if on_device(A):
        U, s, Vt = factorisations.svd(A) if A.size else jax.numpy.linalg.svd(A, False)
        return U, s, Vt
    return np.linalg.svd(A, full_matrices=False)


def straighten(V: Values) -> Values:
    """A root of `V⁻¹`, for a V that `svd` has made the identity: it restores the derivatives."""
    identity = lift(namespace(V).eye(V.shape[-1], dtype=V.dtype), V.ndim)
    if not on_device(V) or not V.size:
        return identity
    return factorisations.inverse_cholesky(identity + variation(V))


def fold(step: Callable[[Values, Values], Values], state: Values, items: Values) -> Values:
    """`functools.reduce` over the first axis of `items`."""
    if on_device(state):
        return jax.lax.scan(lambda state, item: (step(state, item), None), state, items)[0]
    return functools.reduce(step, items, state)
