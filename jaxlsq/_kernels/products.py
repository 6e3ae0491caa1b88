"""Matrix products and sums. Leading axes broadcast, and a shared operand is never copied."""

import functools
import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

# Sums that one fused loop carries; more than this no longer fit in the CPU's registers.
SUMS_PER_PASS = 15
# Up to this many columns, fused loops beat a library's matrix product.
FUSED_COLUMNS = 8
# A sum of up to this many products is faster written out than as a reduction.
UNROLLED_TERMS = 16

# Anything lower lets a GPU round float32 operands to ten bits.
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def sums(terms: Sequence[Array]) -> list[Array]:
    """Sum each term over its last axis, reading their common inputs as few times as possible."""
    terms = jnp.broadcast_arrays(*terms)
    size = math.ceil(len(terms) / math.ceil(len(terms) / SUMS_PER_PASS))
    totals: list[Array] = []
    for start in range(0, len(terms), size):
        group = tuple(terms[start : start + size])
        zeros = tuple(jnp.zeros((), term.dtype) for term in group)
        totals += lax.reduce(
            group, zeros, lambda a, b: tuple(map(operator.add, a, b)), (group[0].ndim - 1,)
        )
    return totals


def is_shared(A: Array, v: Array) -> bool:
    """Whether each matrix of `A` `[..., n, p]` meets several vectors of `v` `[..., m]`."""
    batch = A.shape[:-2]
    return math.prod(batch) < math.prod(jnp.broadcast_shapes(batch, v.shape[:-1]))


def matvec(A: Array, v: Array) -> Array:
    """`A v` for `A` `[..., n, p]` and `v` `[..., p]`."""
    if A.shape[-1] > 1 and is_shared(A, v):
        return einsum("...np,...p->...n", A, v)
    return dot(A, v[..., None, :])


def vecmat(u: Array, A: Array) -> Array:
    """`Aᵀ u` for `u` `[..., n]` and `A` `[..., n, p]`."""
    if A.shape[-2] > 1 and is_shared(A, u):
        return einsum("...n,...np->...p", u, A)
    return dot(A, u[..., None], -2)


def fused_vecmat(u: Array, A: Array) -> Array:
    """`vecmat`, in its fastest form, for code that is never differentiated."""
    if is_shared(A, u):
        return vecmat(u, A)
    if A.shape[-1] > SUMS_PER_PASS:  # XLA's product of two rows is faster than its product of one.
        return matmul(jnp.stack([u, u], -2), A)[..., 0, :]
    return jnp.stack(sums([A[..., j] * u for j in range(A.shape[-1])]), -1)


def dot(u: Array, v: Array, axis: int = -1) -> Array:
    """The inner product along `axis`. A short one is unrolled, to fuse with its neighbours."""
    if not 0 < u.shape[axis] == v.shape[axis] <= UNROLLED_TERMS:
        return (u * v).sum(axis)
    return functools.reduce(operator.add, map(operator.mul, _unstack(u, axis), _unstack(v, axis)))


def _unstack(v: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(v, j, v.ndim + axis, keepdims=False) for j in range(v.shape[axis])]


def norm(v: Array, axis: int = -1) -> Array:
    """The Euclidean length, free of overflow and underflow in the squares."""
    peak = jnp.max(jnp.abs(v), axis, keepdims=True, initial=0)
    # The barrier keeps XLA from dividing by the square instead.
    scaled = lax.optimization_barrier(v / nonzero(peak))
    return peak.squeeze(axis) * jnp.sqrt(jnp.square(scaled).sum(axis))


def nonzero(divisor: Array) -> Array:
    """`divisor` with ones in place of zeros, for quotients whose numerator is then zero too."""
    return jnp.where(divisor == 0, 1, divisor)


def diagonal(A: Array) -> Array:
    """`[..., p, p]` to `[..., p]`, as a strided slice, which fuses where a gather would not."""
    p = A.shape[-1]
    if p == 1:
        return A[..., 0]
    return lax.slice_in_dim(A.reshape(*A.shape[:-2], p * p), 0, None, p + 1, -1)


def diagonal_matrix(v: Array) -> Array:
    """`[..., p]` to `[..., p, p]`."""
    return jnp.where(jnp.eye(v.shape[-1], dtype=bool), v[..., None], 0)
