"""The first rung for more columns than rows: the n × n form of the normal equations.

With A and b the weighted, centred X and y, `coef = Λ⁻¹Aᵀα` where `(AΛ⁻¹Aᵀ + I) α = b`, and α is the
residual. Without ridge, `coef = Aᵀα` where `AAᵀα = b` is the solution of least norm.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._kernels.factorisations import identity_like, inverse_cholesky
from .._kernels.products import diagonal, dot, matmul, matvec, vecmat
from .._status import Status
from .cholesky import GRAM_ERROR, PROMISE, in_range
from .problem import Estimate, Factor, Problem, Solved, count_rows, status_where
from .rank import column_scale, surely_full_rank

# Under this many columns the p × p form is cheap, and gives a factor for the statistics.
MIN_RIDGE_COLUMNS = 32


def suits(problem: Problem) -> bool:
    """Whether the n × n form can solve this shape of problem, and is worth using."""
    n, p = problem.X.shape[-2:]
    if problem.ridge is None:  # Centring or a dropped row would make AAᵀ singular.
        return n < p and not problem.statistics
    return p > max(2 * n, MIN_RIDGE_COLUMNS)


def row_system(A: Array, ridge: Array | None, ones: Array | None) -> Array:
    """The matrix `[..., n, n]` that α solves. `ones` is the intercept's column at unit length."""
    if ridge is None:
        return matmul(A, A.mT)
    K = matmul(A / ridge[..., None, :], A.mT)
    if ones is not None:
        # Centring leaves a lone eigenvalue of 1 along `ones`. Raising it does not change α.
        K += diagonal(K).mean(-1)[..., None, None] * ones[..., None] * ones[..., None, :]
    return K + identity_like(K)


def solve_by_rows(problem: Problem) -> Solved:
    """Solve, and mark ILL_CONDITIONED what may miss the promise. Under ridge there is no root."""
    X, Y, w = problem.rows()
    (n, p), eps, ridge = X.shape[-2:], problem.eps, problem.ridge
    nobs, weights = count_rows(w, X), jnp.ones_like(X[..., 0]) if w is None else w
    shift = offset = level = unit = ones = mean = None
    if problem.intercept:
        unit = jnp.sqrt(weights.sum(-1))
        ones = jnp.sqrt(weights) / unit[..., None]
        shift, level = (vecmat(ones * ones, columns) for columns in (X, Y))
        X, Y = X - shift[..., None, :], Y - level[..., None, :]
        offset, rise = (vecmat(ones * ones, columns) for columns in (X, Y))
        X, Y = X - offset[..., None, :], Y - rise[..., None, :]
        level, mean = level + rise, unit[..., None] * shift
    A, b = X * jnp.sqrt(weights)[..., None], Y.mT * jnp.sqrt(weights)[..., None, :]

    K = row_system(A, ridge, ones)
    W = inverse_cholesky(K)
    alpha = matvec(W[..., None, :, :], vecmat(b, W[..., None, :, :]))
    metric = jnp.ones_like(A[..., 0, :1]) if ridge is None else jnp.where(ridge > 0, ridge, jnp.nan)
    coef = vecmat(alpha, A[..., None, :, :]) / metric[..., None, :]

    # The error in Λ^½·coef, carried to unit columns by the longest of them.
    squares = dot(A, A, -2) + (0 if ridge is None else ridge)
    stretch, rows, variance = squares / metric, diagonal(K), dot(W, W)
    worst = jnp.maximum(dot(variance, rows) - n, 0) + 2
    gain = GRAM_ERROR * jnp.sqrt(n * worst * stretch.max(-1))[..., None]
    error = gain * jnp.sqrt(dot(alpha * rows[..., None, :], alpha))
    z = jnp.sqrt(dot(coef * squares[..., None, :], coef))
    total, allowed = jnp.sqrt(dot(b, b)), PROMISE * z
    if ridge is None:
        residual, root = jnp.zeros_like(z), matmul(matmul(A.mT, W), W.mT)
        cond, trace = jnp.full_like(worst, jnp.inf), variance.sum(-1) * squares.max(-1)
    else:
        residual, root = jnp.sqrt(dot(alpha, alpha)), None
        # Some combination of the n + 1 longest columns is zero but for its penalty.
        least = lax.top_k(stretch, n + 1)[0][..., n] * jnp.maximum(
            rows.max(-1) / stretch.max(-1), 1
        )
        cond = jnp.sqrt(least)
        trace = (jnp.square(column_scale(jnp.sqrt(squares), mean)) / metric).max(-1)
        allowed += 10 * least[..., None] * jnp.sqrt(dot(alpha, b))

    sound = in_range(rows).all(-1) & in_range(squares).all(-1)
    sound &= surely_full_rank(trace, p, problem.cutoff) & (GRAM_ERROR * worst * eps**0.5 <= 1)
    done = (
        sound[..., None] & in_range(total * total) & (error <= jnp.minimum(allowed, z / eps**0.5))
    )
    status = status_where(
        (ridge is None, Status.RANK_DEFICIENT),
        (~done, Status.ILL_CONDITIONED),
        (done & (nobs[..., None] < problem.min_obs), Status.TOO_FEW_ROWS),
    )
    intercept = None
    if shift is not None and offset is not None and level is not None:
        intercept = level - dot((shift + offset)[..., None, :], coef)
    rank = jnp.full(worst.shape, n if ridge is None else p, jnp.int32)
    identified = jnp.full((*worst.shape, problem.intercept + p), ridge is not None)
    factor = Factor(root, rank, cond, nobs, identified, shift, offset, unit)
    return factor, Estimate(coef, intercept, level, residual, total, status)
