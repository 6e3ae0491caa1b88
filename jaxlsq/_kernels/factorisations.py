"""Cholesky, QR, SVD and triangular solves for batches of matrices. None of them ever raises."""

import functools
import math

import numpy as np
lazy import jax.numpy as jnp
lazy from jax import lax

from . import sizes
from .arrays import Array, choose, finite, is_jax, lift, namespace, nominal_size
from .platforms import device_tuning
from .products import diagonal, identity_like, is_stored_across


def inverse_cholesky(G: Array) -> Array:
    """The upper triangle W with `W Wᵀ = G⁻¹`; not finite unless G is positive definite."""
    if G.shape[-1] == 1:
        return 1 / namespace(G).sqrt(G)
    if not is_jax(G):
        return _inverse_cholesky_numpy(G)
    return _inverse_cholesky_across(G) if is_across(G) else _inverse_cholesky(G)


def inverse_cholesky_of_part(G: Array, kept: Array) -> Array:
    """`inverse_cholesky` of the rows and columns that are `kept` `[..., p]`; zero elsewhere."""
    if is_stored_across(kept):
        return _part_across(np.asarray(G.T), np.asarray(kept.T)).T
    xp, p = namespace(G, kept), G.shape[-1]
    if xp is np and kept.size == p and G.size == p * p:
        return _part_alone(np.reshape(G, (p, p)), np.ravel(kept)).reshape(G.shape)
    both = kept[..., None] & kept[..., None, :]
    identity = lift(xp.eye(G.shape[-1], dtype=G.dtype), both.ndim)
    return xp.where(both, inverse_cholesky(xp.where(both, G, identity)), 0)


def _part_alone(G: np.ndarray, kept: np.ndarray) -> Array:
    """One matrix may be large, so only its part is factored."""
    if kept.all():
        return inverse_cholesky(G)
    part = inverse_cholesky(G.compress(kept, 0).compress(kept, 1))
    rows, W = np.zeros((len(part), len(G)), G.dtype), np.zeros_like(G, order="C")
    rows[:, kept] = part
    W[kept] = rows
    return W


def _part_across(G: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """`_inverse_cholesky_across` for NumPy, where a row that is not kept is zero."""
    A = np.empty((len(kept), *kept.shape), G.dtype)
    for i, row in enumerate(A):
        row[:i], row[i:] = 0, G[i, i:]
        row -= np.einsum("k...,kj...->j...", A[:i, i], A[:i]) if i else 0
        scale = kept[i] / np.sqrt(row[i] * kept[i] + ~kept[i])
        A[:i, i], row[i] = 0, 1
        row *= scale
    return A


def is_across(G: Array) -> bool:
    """Whether these matrices are factored by loops across the batch, and so are stored that way."""
    if not is_jax(G):
        return False
    is_narrow = G.shape[-1] <= device_tuning().across_columns
    return is_narrow and nominal_size(G.shape[:-2]) >= sizes.ACROSS_BATCH


def _inverse_cholesky_numpy(G: Array) -> Array:
    """NumPy refuses a whole batch for one matrix, so that one is found by halving."""
    try:
        return _invert_upper(np.linalg.cholesky(G).mT)
    except np.linalg.LinAlgError:
        flat = G.reshape(-1, *G.shape[-2:])
        if len(flat) == 1:
            return np.full_like(G, np.nan)
        halves = flat[: len(flat) // 2], flat[len(flat) // 2 :]
        return np.concatenate(list(map(_inverse_cholesky_numpy, halves))).reshape(G.shape)


def _invert_upper(R: np.ndarray) -> np.ndarray:
    if (p := R.shape[-1]) <= sizes.INVERTED_COLUMNS:
        return np.linalg.inv(R)
    W, a, b = np.zeros(R.shape, R.dtype), slice(p // 2), slice(p // 2, p)
    W[..., a, a], W[..., b, b] = _invert_upper(R[..., a, a]), _invert_upper(R[..., b, b])
    W[..., a, b] = -(W[..., a, a] @ R[..., a, b]) @ W[..., b, b]
    return W


def _inverse_cholesky_across(G: Array) -> Array:
    """Row by row and in place, with the batch on the last axis, for `G = RᵀR`.

    A finished row holds that of `R⁻ᵀ` up to the diagonal, and then what later rows need of R.
    """
    p, stored = G.shape[-1], lax.optimization_barrier
    index = jnp.arange(p, dtype=jnp.int32)[:, None]

    def add_row(A: Array, i: Array, most: int) -> tuple[Array, None]:
        column = stored(jnp.where(index < i, lax.dynamic_index_in_dim(A, i, 1, False), 0))
        row = jnp.where(index >= i, lax.dynamic_index_in_dim(A, i, 0, False), 0)
        row = stored(row - sum(column[k : k + 1] * A[k] for k in range(most)))
        pivot = stored(jnp.sqrt(lax.dynamic_index_in_dim(row, i, 0)))
        row = stored(jnp.where(index == i, 1, row) / pivot)
        # These zeros depend on the row, so that XLA writes them in place once that is made.
        A = lax.dynamic_update_index_in_dim(A, 0 * row, i, 1)
        return lax.dynamic_update_index_in_dim(A, row, i, 0), None

    A = jnp.moveaxis(G.reshape(-1, p, p), 0, -1)
    for rows in np.array_split(np.arange(p, dtype=np.int32), math.ceil(p / sizes.ACROSS_ROWS)):
        A, _ = lax.scan(functools.partial(add_row, most=int(rows[-1])), A, rows)
    return A.T.reshape(G.shape)


def _inverse_cholesky(G: Array) -> Array:
    L = lax.linalg.cholesky(G, symmetrize_input=False)
    return lax.linalg.triangular_solve(
        L, identity_like(G), left_side=True, lower=True, transpose_a=True
    )


def triangle(A: Array) -> Array:
    """R of the Householder QR of `A` `[..., n, p]`, with `min(n, p)` rows."""
    if is_jax(A):
        # Without the barrier, XLA brings the whole input behind a tile into LAPACK's column order.
        A = lax.optimization_barrier(A.ravel()).reshape(A.shape)
    return namespace(A).linalg.qr(A, mode="r")


def qr(A: Array) -> tuple[Array, Array]:
    """The thin Householder QR of `A`, for the few uses that need Q itself."""
    Q, R = namespace(A).linalg.qr(A)
    return Q, R


def solve_upper(R: Array, B: Array) -> Array:
    """`R⁻¹ B` by back substitution; not finite if R is singular."""
    if max(B.shape[-2:]) > sizes.FUSED_COLUMNS or nominal_size(R.shape[:-2]) < sizes.ACROSS_BATCH:
        return _solve_upper(R, B)
    rows: dict[int, Array] = {}
    for i in reversed(range(R.shape[-1])):
        known = sum(R[..., i, j, None] * row for j, row in rows.items())
        rows[i] = (B[..., i, :] - known) / R[..., i, i, None]
    return namespace(R).stack([rows[i] for i in sorted(rows)], -2)


def _solve_upper(R: Array, B: Array) -> Array:
    if is_jax(R):
        return lax.linalg.triangular_solve(R, B, left_side=True, lower=False)
    # NumPy has no triangular solve, but its LU of an upper triangle neither pivots nor rounds.
    is_finite = np.isfinite(np.asarray(R)).all((-2, -1))
    regular = (abs(diagonal(R)) >= np.finfo(R.dtype).tiny).all(-1) & is_finite
    solution: np.ndarray = np.linalg.solve(choose(regular, R, identity_like(R)), B)
    return choose(regular, solution, np.nan)


def svd(A: Array) -> tuple[Array, Array, Array]:
    """The thin SVD `U, s, Vᵀ`. What is not finite counts as zero: LAPACK would spin or raise."""
    U, s, Vt = namespace(A).linalg.svd(finite(A), full_matrices=False)
    return U, s, Vt
