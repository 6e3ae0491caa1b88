"""Cholesky, QR, SVD and triangular solves for batches of matrices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .products import FUSED_COLUMNS

# Before this release a batched LAPACK call blocks a CPU pool thread while it waits for the others,
# so that two calls at once can deadlock. Calls on single matrices do not use the pool.
SAFE_BATCHED_LAPACK = (0, 12)
# For so many matrices of so few columns, loops across the batch beat a call to LAPACK for each.
# Older releases of XLA do not vectorise them.
ACROSS_BATCH, ACROSS_COLUMNS = 64, 24 if jax.__version_info__ >= (0, 12) else 0


def _lapack(routine: Callable[..., Any]) -> Callable[..., Any]:
    """Make a routine on matrices with equal leading axes safe to call from several threads."""
    if jax.__version_info__ >= SAFE_BATCHED_LAPACK:
        return routine

    def one_by_one(*matrices: Array) -> Any:
        batch = matrices[0].shape[:-2]
        flat = [A.reshape(-1, *A.shape[-2:]) for A in matrices]
        results = lax.map(lambda operands: routine(*operands), flat)
        return jax.tree.map(lambda A: A.reshape(*batch, *A.shape[1:]), results)

    @functools.wraps(routine)
    def dispatch(*matrices: Array) -> Any:
        if math.prod(matrices[0].shape[:-2]) <= 1:
            return routine(*matrices)
        return lax.platform_dependent(*matrices, cpu=one_by_one, default=routine)

    return dispatch


def identity_like(A: Array) -> Array:
    """Identity matrices with the leading axes, row count and dtype of `A`."""
    return jnp.broadcast_to(jnp.eye(A.shape[-2], dtype=A.dtype), (*A.shape[:-1], A.shape[-2]))


def inverse_cholesky(G: Array) -> Array:
    """The upper triangle W with `W Wᵀ = G⁻¹`; not finite unless G is positive definite."""
    if G.shape[-1] == 1:
        return 1 / jnp.sqrt(G)
    if G.shape[-1] > ACROSS_COLUMNS or math.prod(G.shape[:-2]) < ACROSS_BATCH:
        return _inverse_cholesky(G)
    return lax.platform_dependent(G, cpu=_inverse_cholesky_across, default=_inverse_cholesky)


def _inverse_cholesky_across(G: Array) -> Array:
    """Eliminate in place with the batch on the last axis, leaving D and `L⁻¹` of `G = L D Lᵀ`."""
    p = G.shape[-1]
    index = jnp.arange(p, dtype=jnp.int32)[:, None]

    def eliminate(A: Array, k: Array) -> tuple[Array, None]:
        row = lax.optimization_barrier(lax.dynamic_index_in_dim(A, k, 0, False))
        share = jnp.where(index > k, row, 0) / lax.dynamic_index_in_dim(row, k, 0)
        kept = ((index != k)[None] | (index <= k)[:, None]).astype(A.dtype)
        kept, row = lax.optimization_barrier((kept, jnp.where(index == k, 1, row)))
        return A * kept - share[:, None] * row[None], None

    A, _ = lax.scan(eliminate, jnp.moveaxis(G.reshape(-1, p, p), 0, -1), index[:-1, 0])
    L = jnp.where(index[None] < index[:, None], A, (index[None] == index[:, None]).astype(A.dtype))
    return (L / jnp.sqrt(A.reshape(p * p, -1)[:: p + 1, None])).T.reshape(G.shape)


@_lapack
def _inverse_cholesky(G: Array) -> Array:
    L = lax.linalg.cholesky(G, symmetrize_input=False)
    return lax.linalg.triangular_solve(
        L, identity_like(G), left_side=True, lower=True, transpose_a=True
    )


@_lapack
def triangle(A: Array) -> Array:
    """R of the Householder QR of `A` `[..., n, p]`, with `min(n, p)` rows."""
    # Without the barrier, XLA brings the whole input behind a tile into LAPACK's column order.
    return jnp.linalg.qr(lax.optimization_barrier(A.ravel()).reshape(A.shape), mode="r")


@_lapack
def qr(A: Array) -> tuple[Array, Array]:
    """The thin Householder QR of `A`, for the few uses that need Q itself."""
    Q, R = jnp.linalg.qr(A)
    return Q, R


def solve_upper(R: Array, B: Array) -> Array:
    """`R⁻¹ B` by back substitution."""
    if max(B.shape[-2:]) > FUSED_COLUMNS or math.prod(R.shape[:-2]) < ACROSS_BATCH:
        return _solve_upper(R, B)
    rows: dict[int, Array] = {}
    for i in reversed(range(R.shape[-1])):
        known = sum(R[..., i, j, None] * row for j, row in rows.items())
        rows[i] = (B[..., i, :] - known) / R[..., i, i, None]
    return jnp.stack([rows[i] for i in sorted(rows)], -2)


@_lapack
def _solve_upper(R: Array, B: Array) -> Array:
    return lax.linalg.triangular_solve(R, B, left_side=True, lower=False)


@_lapack
def svd(A: Array) -> tuple[Array, Array, Array]:
    """The thin SVD `U, s, Vᵀ`. `A` must be finite: LAPACK can spin for ever on an infinity."""
    U, s, Vt = jnp.linalg.svd(A, full_matrices=False)
    return U, s, Vt
