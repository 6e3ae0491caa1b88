"""Matrix products and lengths. Leading axes broadcast, and a shared operand is never copied."""

import functools
import math
import operator
from typing import Literal

import numpy as np
lazy import jax.numpy as jnp
lazy from jax import lax

from . import sizes
from .arrays import Array, barrier, broadcast, constant, is_jax, lift, namespace, nonzero, safe_sqrt
from .platforms import device_tuning
from .reductions import sums

# Anything lower lets a GPU round float32 operands to ten bits.
PRECISION = "highest"


def einsum(subscripts: str, *operands: Array) -> Array:
    return jnp.einsum(subscripts, *operands, precision=PRECISION)


def matmul(A: Array, B: Array) -> Array:
    if is_jax(A, B):
        return jnp.matmul(A, B, precision=PRECISION)
    if B.ndim > 2 and A.ndim >= B.ndim and 0 < B.size == B.shape[-2] * B.shape[-1]:
        # NumPy would call BLAS once for each matrix of A.
        rows = _thin_product(A.reshape(-1, A.shape[-1]), B.reshape(B.shape[-2:]))
        return rows.reshape(*A.shape[:-1], B.shape[-1])
    return A @ B


def _thin_product(A: Array, B: Array, order: Literal["C", "F"] = "C") -> Array:
    """`A B`. If B is thin, in blocks for which BLAS starts no threads to contend with ours."""
    if 0 < A.size < B.size:
        return _thin_product(B.mT, A.mT, "F" if order == "C" else "C").mT
    out = np.empty((len(A), B.shape[1]), np.result_type(A, B), order)
    height, whole = sizes.UNTHREADED_PRODUCT // B.size, 0
    if min(B.shape) <= sizes.THREADED_COLUMNS and sizes.PRODUCT_BLOCK <= height < len(A):
        whole = len(A) // height * height
        A_blocks, blocks = (a[:whole].reshape(-1, height, a.shape[1]) for a in (A, out))
        np.matmul(A_blocks, B, out=blocks)
    np.matmul(A[whole:], B, out=out[whole:])
    return out


def minus_product(C: Array, A: Array, B: Array) -> Array:
    """`C − A B`, for a C no larger than the product. NumPy writes it over that product."""
    if isinstance(product := matmul(A, B), np.ndarray) and isinstance(C, np.ndarray):
        return np.subtract(C, product, out=product)
    return C - product


def cross(A: Array, B: Array) -> Array:
    """`AᵀB`."""
    return einsum("...ni,...nj->...ij", A, B) if is_jax(A, B) else A.mT @ B


def is_shared(A: Array, v: Array) -> bool:
    """Whether each matrix of `A` `[..., n, p]` meets several vectors of `v` `[..., m]`."""
    batch = A.shape[:-2]
    return math.prod(batch) != math.prod(broadcast(batch, v.shape[:-1]))


def matvec(A: Array, v: Array) -> Array:
    """`A v` for `A` `[..., n, p]` and `v` `[..., p]`."""
    if not is_jax(A, v):
        return vecmat(v, A.mT)
    if A.shape[-1] > 1 and is_shared(A, v):
        return einsum("...np,...p->...n", A, v)
    return dot(A, v[..., None, :])


def vecmat(u: Array, A: Array) -> Array:
    """`Aᵀ u` for `u` `[..., n]` and `A` `[..., n, p]`."""
    if type(u) is type(A) is np.ndarray and u.ndim == 1 and A.ndim == 2:
        return u @ A
    if is_jax(u, A):
        if A.shape[-2] > 1 and is_shared(A, u):
            return einsum("...n,...np->...p", u, A)
        return dot(A, u[..., None], -2)
    if A.shape[-2] == 1:
        return u * A[..., 0, :]
    if A.ndim > 2 and A.shape[-3] == 1 and u.ndim > 1:  # The vectors of one matrix form a matrix.
        return matmul(u[..., None, :, :], A)[..., 0, :, :]
    return matmul(u[..., None, :], A)[..., 0, :]


def suits_across(count: int, columns: int) -> bool:
    """Whether NumPy should hold so many small problems with the batch last in memory."""
    return count >= sizes.ACROSS_BATCH and columns <= sizes.CPU.across_columns


def stored_across(a: Array) -> Array:
    """`a` `[batch, ..., p]`, held that way if it suits. Elementwise arithmetic keeps it so."""
    is_suited = not is_jax(a) and a.ndim > 1 and suits_across(len(a), a.shape[-1])
    return np.asfortranarray(a) if is_suited else a


def is_stored_across(a: Array) -> bool:
    if type(a) is not np.ndarray or a.ndim < 2 or a.strides[0] != a.itemsize:
        return False
    return suits_across(len(a), a.shape[-1])


def across_matvec(A: Array, v: Array) -> Array:
    """`matvec`, which keeps a batch that `is_stored_across` that way."""
    if not (is_stored_across(A) or is_stored_across(v)):
        return matvec(A, v)
    if A.size == math.prod(A.shape[-2:]) and v.size == len(v) * v.shape[-1]:
        rows = _thin_product(v.reshape(len(v), -1), A.reshape(A.shape[-2:]).T, order="F")
        return rows.reshape(*v.shape[:-1], -1)
    return np.einsum("...np,...p->...n", A, v, order="F")


def across_matmul(A: Array, B: Array) -> Array:
    """`matmul` likewise. A trace writes out a short product, which then fuses."""
    if is_jax(A, B) and A.shape[-1] <= sizes.FUSED_COLUMNS:
        return dot(A[..., None], B[..., None, :, :], -2)
    if is_stored_across(A) or is_stored_across(B):
        return np.einsum("...ij,...jk->...ik", A, B, order="F")
    return matmul(A, B)


def across_vecmat(u: Array, A: Array) -> Array:
    return vecmat(u, A) if is_jax(u, A) else across_matvec(A.mT, u)


def fused_vecmat(u: Array, A: Array) -> Array:
    """`vecmat`, in its fastest form, for code that is never differentiated."""
    if not is_jax(u, A) or is_shared(A, u):
        return vecmat(u, A)
    if A.shape[-1] > device_tuning().sums_per_pass:
        # XLA's product of two rows is faster than that of one.
        return matmul(jnp.stack([u, u], -2), A)[..., 0, :]
    return jnp.stack(sums([A[..., j] * u for j in range(A.shape[-1])]), -1)


def dot(u: Array, v: Array, axis: int = -1) -> Array:
    """The inner product along `axis`. A short one is unrolled, to fuse with its neighbours."""
    count = u.shape[axis]
    if type(u) is type(v) is np.ndarray and axis == -1 and count == v.shape[-1] > 1:
        if is_stored_across(u):
            return np.einsum("...p,...p", u, v, order="F")
        return np.vecdot(u, v) if count <= sizes.UNTHREADED_DOT else np.einsum("...p,...p", u, v)
    if count != v.shape[axis] or count == 0:
        return (u * v).sum(axis)
    if not is_jax(u, v):
        return (u * v).squeeze(axis) if count == 1 else np.einsum("...ni,...ni->...i", u, v)
    if count > sizes.UNROLLED_TERMS:
        return (u * v).sum(axis)
    return functools.reduce(
        operator.add, map(operator.mul, _unstack(u, axis), _unstack(v, axis), strict=True)
    )


def _unstack(v: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(v, j, v.ndim + axis, keepdims=False) for j in range(v.shape[axis])]


def norm(v: Array, axis: int = -1) -> Array:
    """The Euclidean length along one of the last two axes, free of overflow and underflow."""
    xp, info = namespace(v), np.finfo(v.dtype)
    if xp is np:
        squares = dot(v, v, axis)
        if ((squares > info.tiny / info.eps) & (squares < np.inf)).all():
            return np.sqrt(squares)
    size = constant(xp.abs(v))
    if is_jax(v) and 0 < v.shape[axis] <= sizes.FUSED_COLUMNS:
        peak = functools.reduce(jnp.maximum, _unstack(size, axis))
    else:
        peak = size.max(axis, initial=0)
    # The barrier keeps XLA from dividing by the square instead.
    unit = barrier(v / xp.expand_dims(nonzero(peak), axis))
    return nonzero(peak) * safe_sqrt(dot(unit, unit, axis))


def _has_short_rows(X: Array) -> bool:
    """NumPy's loops run along the last axis in memory, and are slow if that is short."""
    if is_jax(X) or X.size < sizes.BY_COLUMNS_ENTRIES:
        return False
    return X.shape[-1] <= min(sizes.BY_COLUMNS, X.shape[-2])


def by_columns(X: Array) -> Array:
    """`X` `[..., n, p]`, laid out as suits arithmetic on its entries."""
    return np.ascontiguousarray(X.mT).mT if _has_short_rows(X) else X


def minus_row(X: Array, row: Array) -> Array:
    """`by_columns(X − row)` for `row` `[..., p]`, in the dtype of `row`."""
    if _has_short_rows(X):
        return np.subtract(X.mT, row[..., None], order="C", dtype=row.dtype).mT
    return X.astype(row.dtype, copy=False) - row[..., None, :]


def diagonal(A: Array) -> Array:
    """`[..., p, p]` to `[..., p]`, as a strided slice, which fuses where a gather would not."""
    p = A.shape[-1]
    if p == 1:
        return A[..., 0]
    if not is_jax(A):
        return A.diagonal(0, -2, -1)
    return lax.slice_in_dim(A.reshape(*A.shape[:-2], p * p), 0, None, p + 1, -1)


def diagonal_matrix(v: Array) -> Array:
    """`[..., p]` to `[..., p, p]`."""
    xp = namespace(v)
    return xp.where(lift(xp.eye(v.shape[-1], dtype=bool), v.ndim + 1), v[..., None], 0)


def identity_like(A: Array) -> Array:
    """Identity matrices with the leading axes, row count and dtype of `A`."""
    xp = namespace(A)
    return xp.broadcast_to(xp.eye(A.shape[-2], dtype=A.dtype), (*A.shape[:-1], A.shape[-2]))
