"""Coordinates in which the design's columns are orthonormal under the weights.

A combination of parameters is a row `[c₀, c]`. `whiten` maps it to those coordinates, where the
covariance is known. They are any intercept's, then one for each column of the factor's root.
"""

import numpy as np
lazy import jax.numpy as jnp

from .._kernels import factorisations
from .._kernels.arrays import (
    Array,
    constant,
    finite,
    is_jax,
    join,
    lift,
    namespace,
    nonzero,
    only,
    variation,
)
from .._kernels.products import matmul, norm
from .._stages.solved import Solved
from .._stages.spec import DEFAULT_RCOND_IN_EPS


def identity(like: Array, size: int, axes: int) -> Array:
    """One identity matrix, with leading axes of length 1 so that it has `axes` in all."""
    return lift(namespace(like).eye(size, dtype=like.dtype), axes)


def constant_svd(A: Array) -> tuple[Array, Array, Array]:
    """The thin SVD, with no derivative. Entries that are not finite count as zero."""
    A = constant(finite(A))
    if is_jax(A) and not A.size:
        U, s, Vt = jnp.linalg.svd(A, full_matrices=False)
        return U, s, Vt
    return factorisations.svd(A)


def straighten(V: Array) -> Array:
    """A root of `V⁻¹`, for a V that `constant_svd` made the identity. It restores derivatives."""
    ones = identity(V, V.shape[-1], V.ndim)
    if not is_jax(V) or not V.size:
        return ones
    return factorisations.inverse_cholesky(ones + variation(V))


def finite_root(solved: Solved) -> Array:
    """`[..., p, m]`. Zeros stand in for a missing root, whose problems have no covariance."""
    if solved.factor.root is not None:
        return finite(solved.factor.root)
    coef = solved.coef
    p = coef.shape[-1]
    return namespace(coef).zeros((*(1,) * solved.status.ndim, p, min(p, 1)), coef.dtype)


def identified(solved: Solved) -> Array:
    """`[..., P]`: which parameters the data determine; all, if the method cannot tell."""
    if solved.factor.identified is not None:
        return solved.factor.identified
    size = solved.coef.shape[-1] + solved.has_intercept
    return namespace(solved.coef).ones((*(1,) * solved.status.ndim, size), bool)


def may_be_deficient(solved: Solved) -> bool:
    return is_jax(solved.coef) or not identified(solved).all()


def less_means(solved: Solved, X: Array, lead: Array | None = None) -> Array:
    """Rows `[..., r, p]` less the mean row, or less `lead` `[..., r]` times the mean row."""
    if (centre := solved.factor.centre) is None:
        return X
    for mean in (centre.shift, centre.offset):
        mean = lift(finite(mean)[..., None, :], X.ndim)
        X = X - (mean if lead is None else lead[..., None] * mean)
    return X


def whiten(solved: Solved, centred: Array, lead: Array | float = 1.0) -> Array:
    """`[..., r, q]`: the combinations `lead·mean(y) + centred·coef` in whitened coordinates."""
    return with_lead(solved, matmul(centred, lift(finite_root(solved), centred.ndim)), lead)


def with_lead(solved: Solved, W: Array, lead: Array | float) -> Array:
    """`W` `[..., r, m]`, led by the coordinate of `lead·mean(y)` if there is an intercept."""
    if (centre := solved.factor.centre) is None:
        return W
    first = lead / lift(nonzero(finite(centre.sqrt_weight))[..., None], W.ndim - 1)
    return join([first[..., None], W])


def inestimable(solved: Solved, rows: Array, centred: Array) -> tuple[Array, Array]:
    """The part `[..., r, p]` of each of the `centred` `rows` that the data cannot estimate.

    The null space involves only coefficients that are not identified, and root spans the rest, with
    any constraints. Also returns the length `[..., r]` of each row's entries for those.
    """
    xp, eps = namespace(centred), np.finfo(centred.dtype).eps
    loose = ~identified(solved)[..., int(solved.has_intercept) :]
    span, face = finite_root(solved), solved.face
    spanned = solved.factor.rank - (~loose).sum(-1, dtype=solved.factor.rank.dtype)
    if face is not None:
        spanned = loose.sum(-1, dtype=face.nullity.dtype) - face.nullity
    if face is not None and face.A is not None:
        span = join([span, finite(face.A).mT], core=2)
        span = span / nonzero(norm(span, -2))[..., None, :]
    U, _, _ = constant_svd(only(loose[..., None], span, 0))
    column = lift(xp.arange(U.shape[-1]), U.ndim)
    U = lift(only(column < spanned[..., None, None], U, 0), centred.ndim)
    cancelled = xp.abs(rows) + xp.abs(rows - centred)
    part, cancelled = (
        only(lift(loose[..., None, :], a.ndim), constant(a), 0) for a in (centred, cancelled)
    )
    outside = part - matmul(matmul(part, U), U.mT)
    noise = eps**0.5 * norm(part) + DEFAULT_RCOND_IN_EPS * eps * norm(cancelled)
    return only((norm(outside) > noise)[..., None], outside, 0), norm(part)
