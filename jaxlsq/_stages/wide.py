"""The first rung for more columns than rows: the n × n form of the normal equations.

With A and b the weighted, centred X and y, `coef = Λ⁻¹Aᵀα` where `(AΛ⁻¹Aᵀ + I) α = b`, and α is the
residual. Without ridge, `coef = Aᵀα` where `AAᵀα = b` is the solution of least norm.
"""

from typing import NamedTuple

import numpy as np

from .._kernels import sizes
from .._kernels.arrays import Array, finite, join, lift, namespace, only
from .._kernels.factorisations import inverse_cholesky, qr, solve_upper, triangle
from .._kernels.products import diagonal, dot, identity_like, matmul, matvec, norm, vecmat
from .._kernels.selection import top
from .._status import Status
from .error import GRAM_ERROR, PROMISE, allowance, has_half_digits, in_range, sum_error
from .rank import column_scale, surely_full_rank
from .rows import Rows, first_moments, means
from .solved import Centre, Factor, Solved, status_where
from .spec import Keep, Spec


def suits(n: int, p: int, spec: Spec) -> bool:
    """Whether the n × n form can solve this shape of problem, and is worth using."""
    if spec.ridge is None:  # Centring or a dropped row would make AAᵀ singular.
        return n < p and spec.keep is Keep.COEF
    if spec.sides is not None and p <= sizes.FACTORED_COLUMNS:
        return False  # Block pivoting on the Gram matrix takes far fewer steps than a descent.
    return p > max(2 * n, sizes.NARROW_RIDGE_COLUMNS)


def row_system(A: Array, ridge: Array | None, ones: Array | None) -> Array:
    """The matrix `[..., n, n]` that α solves. `ones` is the intercept's column at unit length."""
    if ridge is None:
        return matmul(A, A.mT)
    if ridge.shape[-1] == 1:
        K = matmul(A, A.mT) / ridge[..., None]
    else:  # NumPy halves the work of a product whose two sides are the same.
        B = A * ridge[..., None, :] ** -0.5
        K = matmul(B, B.mT)
    if ones is not None:
        # Centring leaves a lone eigenvalue of 1 along `ones`. Raising it does not change α.
        K = K + diagonal(K).mean(-1)[..., None, None] * ones[..., None] * ones[..., None, :]
    return K + identity_like(K)


class Centred(NamedTuple):
    """Whole rows, weighted, and centred if there is an intercept."""

    A: Array  # [..., n, p]
    b: Array  # [..., k, n]
    w: Array | None  # [..., n]
    centre: Centre | None
    y_mean: Array | None  # [..., k]
    ones: Array | None  # [..., n]: the intercept's column at unit length

    @classmethod
    def of(cls, rows: Rows, *, intercept: bool) -> Centred:
        X, Y, w = rows.counted()
        xp = namespace(X)
        sqrt_w = xp.ones_like(X[..., 0]) if w is None else xp.sqrt(w)
        centre = y_mean = ones = None
        if intercept:
            origin = means(*first_moments(X, Y, w))
            X, Y = X - origin.x[..., None, :], Y - origin.y[..., None, :]
            rest = means(*first_moments(X, Y, w))
            X, Y = X - rest.x[..., None, :], Y - rest.y[..., None, :]
            centre = Centre(origin.x, rest.x, xp.sqrt(dot(sqrt_w, sqrt_w)))
            y_mean, ones = origin.y + rest.y, sqrt_w / centre.sqrt_weight[..., None]
        A = X if w is None else X * sqrt_w[..., None]
        return cls(A, Y.mT * sqrt_w[..., None, :], w, centre, y_mean, ones)


def solve_by_rows(rows: Rows, spec: Spec, *, with_root: bool) -> tuple[Solved, Array]:
    """The solution, and `[..., k]` whether it is sure to keep the promise."""
    A, b, w, centre, y_mean, ones = Centred.of(rows, intercept=spec.intercept)
    xp, (n, p), ridge = namespace(A), A.shape[-2:], spec.ridge
    nobs, log_weights = rows.tally(w, likelihood=spec.likelihood)
    mean = None if centre is None else centre.sqrt_weight[..., None] * centre.shift

    K = row_system(A, ridge, ones)
    W = inverse_cholesky(K)
    alpha = matvec(W[..., None, :, :], vecmat(b, W[..., None, :, :]))
    metric = xp.ones_like(A[..., 0, :1]) if ridge is None else only(ridge > 0, ridge)
    coef = vecmat(alpha, A[..., None, :, :]) / metric[..., None, :]
    # One step from the true residual costs far less than K did.
    gap = b - matvec(A[..., None, :, :], coef)
    step = matvec(
        W[..., None, :, :], vecmat(gap if ridge is None else gap - alpha, W[..., None, :, :])
    )
    alpha, coef = alpha + step, coef + vecmat(step, A[..., None, :, :]) / metric[..., None, :]

    # The estimate of `error.py`, for K: the error in Λ^½·coef, carried to unit columns by the
    # longest of them. The step shrinks that, and leaves the rounding of Aᵀα and of the gap.
    squares = dot(A, A, -2) + (0 if ridge is None else ridge)
    stretch, row_squares, variance = squares / metric, diagonal(K), dot(W, W)
    inflation = xp.maximum(dot(variance, row_squares) - n, 0) + 2
    gamma = sum_error(min(p, sizes.PRODUCT_ROWS)) * (1 + n**0.5 / 4)
    gain = gamma * xp.sqrt(inflation * stretch.max(-1))[..., None]
    z, total = xp.sqrt(dot(coef * squares[..., None, :], coef)), xp.sqrt(dot(b, b))
    error = gain * xp.sqrt(dot(alpha * row_squares[..., None, :], alpha))
    error = error * xp.minimum(gamma * spec.eps * inflation, 1)[..., None]
    error = error + norm(stretch)[..., None] * norm(alpha)
    error = error + GRAM_ERROR * xp.sqrt(stretch.max(-1) * variance.sum(-1))[..., None] * z
    if ridge is None:
        residual, allowed = xp.zeros_like(z), PROMISE * z
        root = matmul(matmul(A.mT, W), W.mT) if with_root else None
        cond, trace = xp.full_like(inflation, np.inf), variance.sum(-1) * squares.max(-1)
    else:
        residual = xp.sqrt(dot(alpha, alpha))
        root = None
        if spec.keep is Keep.COVARIANCE:
            root = _ridge_root(A, w, metric, intercept=spec.intercept)
        kappa_squared = squared_condition(stretch, row_squares)
        cond = xp.sqrt(kappa_squared)
        trace = (xp.square(column_scale(xp.sqrt(squares), mean)) / metric).max(-1)
        allowed = allowance(PROMISE, z, kappa_squared[..., None], xp.sqrt(dot(alpha, b)))

    sound = in_range(row_squares).all(-1) & in_range(squares).all(-1)
    sound = sound & surely_full_rank(trace, p, spec.cutoff) & has_half_digits(inflation)
    done = sound[..., None] & in_range(total * total)
    done = done & (error <= xp.minimum(allowed, z / spec.eps**0.5))
    intercept = None
    if centre is not None and y_mean is not None:
        intercept = y_mean - dot((centre.shift + centre.offset)[..., None, :], coef)
    rank = xp.full(inflation.shape, n if ridge is None else p, np.int32)
    identified = xp.full((*rank.shape, spec.intercept + p), ridge is not None)
    factor = Factor(root, rank, cond, nobs, identified, centre, log_weights)
    status = status_where((xp.full(z.shape, ridge is None), Status.RANK_DEFICIENT))
    return Solved.of(factor, coef, intercept, y_mean, residual, total, status=status, rung=1), done


def squared_condition(stretch: Array, row_squares: Array) -> Array:
    """At most κ², from the squared lengths of the columns and rows of `A Λ^-½`, each plus 1."""
    # Some combination of the n + 1 longest columns is zero but for its penalty.
    least = top(stretch, row_squares.shape[-1] + 1)[0][..., -1]
    return least * namespace(least).maximum(row_squares.max(-1) / stretch.max(-1), 1)


def _row_span(B: Array, w: Array | None, *, intercept: bool) -> tuple[Array, Array]:
    """Q `[..., m, n]` and R of `Bᵀ = Q R`, for rows B `[..., n, m]` in some order.

    Dropped rows add no direction, and nor does the last of centred ones. Their columns of Q are
    zero: any others would have a variance, and degrees of freedom, that only cancel.
    """
    xp, n = namespace(B), B.shape[-2]
    counts = xp.ones(B.shape[:-1], bool) if w is None else xp.broadcast_to(w != 0, B.shape[:-1])
    # Last of those that count comes the heaviest, which the others determine best.
    if w is not None:
        order = xp.argsort(only(counts, w, np.inf), -1)
        B = xp.take_along_axis(B, order[..., None], -2)
    Q, R = qr(finite(B.mT))
    place = lift(xp.arange(n, dtype=np.int32), counts.ndim)
    kept = place < counts.sum(-1, keepdims=True, dtype=np.int32) - int(intercept)
    return only(kept[..., None, :], Q, 0), only(kept[..., None], R, 0)


def _ridge_root(A: Array, w: Array | None, ridge: Array, *, intercept: bool) -> Array:
    """`[..., p, n]`: with `Λ^-½ Aᵀ = Q R`, the Gram matrix is `RRᵀ + I` on the span of `Λ^-½ Q`."""
    scale = 1 / namespace(A).sqrt(ridge)[..., None]
    Q, R = _row_span(A * scale.mT, w, intercept=intercept)
    S = triangle(join([R.mT, identity_like(R)], -2, core=2))
    return scale * matmul(Q, solve_upper(S, identity_like(S)))


def with_narrow_root(solved: Solved, rows: Rows, spec: Spec) -> Solved:
    """A QR solution of wide ridge, with its root cut down to what `solve_by_rows` gives."""
    factor, root = solved.factor, solved.factor.root
    if root is None or spec.keep is not Keep.COVARIANCE:
        return solved._replace(factor=factor._replace(root=None))
    w, centre = rows.row_weights(), factor.centre
    X = rows.measured(rows.X, centre and centre.shift[..., 0, :], w)
    X = rows.measured(X, centre and centre.offset[..., 0, :], w)
    w = None if w is None else w[..., None, :]
    Q, _ = _row_span(matmul(X[..., None, :, :], root), w, intercept=spec.intercept)
    return solved._replace(factor=factor._replace(root=matmul(root, Q)))
