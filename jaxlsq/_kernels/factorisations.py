"""Cholesky, QR, SVD and triangular solves for batches of matrices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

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
    return 1 / jnp.sqrt(G) if G.shape[-1] == 1 else _inverse_cholesky(G)


@_lapack
def _inverse_cholesky(G: Array) -> Array:
    L = lax.linalg.cholesky(G, symmetrize_input=False)
    return lax.linalg.triangular_solve(
        L, identity_like(G), left_side=True, lower=True, transpose_a=True
    )


@_lapack
def triangle(A: Array) -> Array:
    """R of the Householder QR of `A` `[..., n, p]`, with `min(n, p)` rows."""
    return jnp.linalg.qr(A, mode="r")


@_lapack
def qr(A: Array) -> tuple[Array, Array]:
    """The thin Householder QR of `A`, for the few uses that need Q itself."""
    Q, R = jnp.linalg.qr(A)
    return Q, R


@_lapack
def solve_upper(R: Array, B: Array) -> Array:
    """`R⁻¹ B` by back substitution."""
    return lax.linalg.triangular_solve(R, B, left_side=True, lower=False)


@_lapack
def svd(A: Array) -> tuple[Array, Array, Array]:
    """The thin SVD `U, s, Vᵀ`. `A` must be finite: LAPACK can spin for ever on an infinity."""
    U, s, Vt = jnp.linalg.svd(A, full_matrices=False)
    return U, s, Vt
