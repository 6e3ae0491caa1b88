"""Cholesky, QR, SVD and triangular solves for batches of matrices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this order, Cholesky unrolled across the batch beats LAPACK and compiles in half a second.
UNROLLED_ORDER = 8
# Below this many matrices, LAPACK's cost per call is less than that of compiling the unrolled form.
UNROLLED_BATCH = 64
# Before this release a batched LAPACK call blocks a CPU pool thread while it waits for the others,
# so that two calls at once can deadlock. Calls on single matrices do not use the pool.
SAFE_BATCHED_LAPACK = (0, 12)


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
    if G.shape[-1] <= UNROLLED_ORDER and math.prod(G.shape[:-2]) >= UNROLLED_BATCH:
        return _unrolled_inverse_cholesky(G)
    return lapack_inverse_cholesky(G)


@_lapack
def lapack_inverse_cholesky(G: Array) -> Array:
    """`inverse_cholesky` by the platform's library, which compiles at once."""
    L = lax.linalg.cholesky(G, symmetrize_input=False)
    return lax.linalg.triangular_solve(
        L, identity_like(G), left_side=True, lower=True, transpose_a=True
    )


def _unrolled_inverse_cholesky(G: Array) -> Array:
    # Eliminating [G | I] gives [R | Wᵀ]. The two triangles share one array: row j holds Wᵀ up to
    # its diagonal and R beyond it.
    p = G.shape[-1]
    column = jnp.expand_dims(jnp.arange(p), range(G.ndim - 2))
    rows: list[Array] = []
    for j in range(p):
        row = jnp.where(column >= j, G[..., j, :], 0)
        for i, above in enumerate(rows):
            row -= above[..., j, None] * jnp.where((column <= i) | (column >= j), above, 0)
        rows.append(jnp.where(column == j, 1, row) / jnp.sqrt(row[..., j, None]))
    return jnp.triu(jnp.stack(rows, -1))


@_lapack
def triangle(A: Array) -> Array:
    """R of the Householder QR of `A` `[..., n, p]`, with `min(n, p)` rows."""
    return jnp.linalg.qr(A, mode="r")


@_lapack
def solve_upper(R: Array, B: Array) -> Array:
    """`R⁻¹ B` by back substitution."""
    return lax.linalg.triangular_solve(R, B, left_side=True, lower=False)


@_lapack
def svd(A: Array) -> tuple[Array, Array, Array]:
    """The thin SVD `U, s, Vᵀ`. `A` must be finite: LAPACK can spin for ever on an infinity."""
    U, s, Vt = jnp.linalg.svd(A, full_matrices=False)
    return U, s, Vt
