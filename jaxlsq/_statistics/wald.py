"""Wald's F test of linear restrictions on the parameters."""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, constant, finite, lift, namespace, nonzero, only
from .._kernels.products import dot, matmul, norm
from .._stages.solved import Solved
from .._stages.spec import DEFAULT_RCOND_IN_EPS
from . import inference
from .undefined import not_negative
from .whitening import (
    constant_svd,
    finite_root,
    identity,
    inestimable,
    less_means,
    may_be_deficient,
    straighten,
    whiten,
)


class FStatistic(NamedTuple):
    """Each field has the shape of `status`, and is NaN where it is undefined."""

    statistic: Array
    df_num: Array
    df_denom: Array


class Restrictions(NamedTuple):
    """Rows `[..., r]` of `contrasts @ params = values`, as each problem sees them."""

    slopes: Array  # [..., r, p]: their entries for the coefficients
    centred: Array  # [..., r, p]: those, less the intercept's entry times the means of X
    whitened: Array  # [..., r, q]
    gap: Array  # [..., r]: how far each is from holding


def restrictions(solved: Solved, contrasts: Array, values: Array) -> Restrictions:
    axes = solved.status.ndim + 2
    L = lift(contrasts, axes)
    lead, slopes = (L[..., 0], L[..., 1:]) if solved.has_intercept else (0 * L.sum(-1), L)
    centred = less_means(solved, slopes, lead)
    gap = dot(centred, finite(solved.coef)[..., None, :]) - lift(values, axes - 1)
    if solved.y_mean is not None:
        gap = gap + lead * finite(solved.y_mean)[..., None]
    return Restrictions(slopes, centred, whiten(solved, centred, lead), gap)


def contrast_f(solved: Solved, contrasts: Array, values: Array) -> FStatistic:
    """The test of `contrasts` `[r, P]` `@ params = values` `[r]`.

    Rows that repeat others add nothing, and what the data cannot estimate is left out.
    """
    W, gap, cutoff = _estimable_restrictions(solved, contrasts, values)
    is_possible: Array | bool = True

    # Making the rows orthonormal first keeps their condition number from being squared.
    size = constant(norm(W))[..., None]
    if solved.face is not None:
        size, slack = size_on_face(solved, contrasts, size), _slack(solved, contrasts, values)
    size = nonzero(size)
    U, s, _ = constant_svd(W / size)
    kept = s > cutoff * (s[..., :1] if solved.face is None else 1)
    if solved.face is not None:
        # What the side conditions fix has no variance. It drops out if it holds already.
        along = only(kept[..., None, :], U, 0)
        fixed = constant(gap / size - matmul(along, matmul(along.mT, gap / size)))
        is_possible = norm(fixed, -2)[..., 0] <= norm(slack / size[..., 0])
    T = only(kept[..., None], U.mT / nonzero(s)[..., None], 0)
    W, gap = matmul(T, W / size), matmul(T, gap / size)

    scale, meat = inference.scale_and_meat(solved)
    V = matmul(W if meat is None else matmul(W, meat), W.mT)
    gap = gap / nonzero(finite(scale))[..., None, None]
    least = inference.variance_floor(solved)
    if least is not None and meat is not None:
        least = least + inference.form_rounding(W, meat).max(-1, initial=0)
    squares, definite = _quadratic_form(V, gap, kept, least, near_identity=meat is None)
    count = namespace(W).broadcast_to(kept.sum(-1).astype(gap.dtype), squares.shape)
    df = inference.df_tests(solved)
    has_value = (scale > 0) & definite | (scale == 0) & (squares > 0)
    statistic = only(scale != 0, squares / nonzero(count), np.inf)
    statistic = only((df > 0) & (count > 0) & has_value & is_possible, statistic)
    return FStatistic(statistic, _df_num(solved, count.copy()), df)


def overall_f(solved: Solved) -> FStatistic:
    """The test that all the coefficients but the intercept are zero."""
    xp, dtype, p = namespace(solved.coef), solved.coef.dtype, solved.coef.shape[-1]
    varies = not_negative(solved.unexplained)
    # R² gives F to about nobs·eps, which is too coarse in float32.
    if p and (solved.spread is not None or solved.face is not None or dtype.itemsize < 8):
        slopes = xp.eye(p, p + solved.has_intercept, int(solved.has_intercept), dtype)
        test = contrast_f(solved, slopes, xp.zeros(p, dtype))
        return test._replace(statistic=only(varies, test.statistic))
    count, df = solved.factor.rank.astype(dtype), inference.df_tests(solved)
    unexplained = only((df > 0) & (count > 0) & varies, solved.unexplained)
    statistic = xp.maximum(1 - unexplained, 0) / unexplained * (df / count)
    return FStatistic(statistic, _df_num(solved, count), df)


def size_on_face(solved: Solved, contrasts: Array, length: Array) -> Array:
    """`[..., r, 1]`: the size of each whitened row's terms, or its `length` if that is more."""
    L = abs(lift(contrasts, length.ndim))
    terms = norm(matmul(L[..., int(solved.has_intercept) :], abs(finite_root(solved))))[..., None]
    return constant(namespace(length).maximum(terms, length))


def _slack(solved: Solved, contrasts: Array, values: Array) -> Array:
    """`[..., r]`: the rounding of each row's gap."""
    L = abs(lift(contrasts, solved.status.ndim + 2))
    reach = dot(L, abs(finite(inference.parameters(solved)))[..., None, :])
    return constant(np.finfo(L.dtype).eps ** 0.5 * (reach + abs(lift(values, L.ndim - 1))))


def _df_num(solved: Solved, count: Array) -> Array:
    """Under a penalty nothing is tested, and `count` would depend on the form of the root."""
    return only(inference.unbiased(solved) & (solved.factor.rank >= 0), count)


def _estimable_restrictions(
    solved: Solved, contrasts: Array, values: Array
) -> tuple[Array, Array, Array | float]:
    """The restrictions that the data can test, and the cutoff on their singular values.

    They come as whitened rows `[..., r, q]`, and as how far each is from holding `[..., r, 1]`.
    """
    axes, eps = solved.status.ndim + 2, np.finfo(contrasts.dtype).eps
    slopes, centred, W, gap = restrictions(solved, contrasts, values)
    gap, cutoff = gap[..., None], DEFAULT_RCOND_IN_EPS * eps
    if not may_be_deficient(solved):
        return W, gap, cutoff

    outside, size = inestimable(solved, slopes, centred)
    U, s, _ = constant_svd(outside / nonzero(size)[..., None])
    U = only(s[..., None, :] > eps**0.5, U, 0)
    keep = identity(U, len(contrasts), axes) - matmul(U, U.mT)
    keep = only(abs(keep) > eps**0.5, keep, 0) / nonzero(size)[..., None, :]
    cutoff = namespace(s).where((s > eps**0.5).any(-1, keepdims=True), eps**0.5, cutoff)
    return matmul(keep, W), matmul(keep, gap), cutoff


def _quadratic_form(
    V: Array, e: Array, kept: Array, least: Array | None, *, near_identity: bool
) -> tuple[Array, Array | bool]:
    """`eᵀV⁻¹e` over the rows that are `kept`, and whether V is positive definite there.

    A variance up to `least` counts as none.
    """
    xp = namespace(V)
    definite: Array | bool = True
    if not near_identity:
        typical = constant(xp.abs(V).max((-2, -1), keepdims=True, initial=0))
        V = V + only(~kept[..., None], identity(V, V.shape[-1], V.ndim) * typical, 0)
        U, s, Vt = constant_svd(V)
        floor = DEFAULT_RCOND_IN_EPS * V.shape[-1] * np.finfo(V.dtype).eps * s[..., :1]
        floor = floor if least is None else floor + least[..., None]
        definite = ((s > floor) & (dot(U.mT, Vt) > 0)).all(-1)
        T = U.mT / xp.sqrt(nonzero(s))[..., None]
        V, e = matmul(matmul(T, V), T.mT), matmul(T, e)
    e = matmul(straighten(only(xp.asarray(definite)[..., None, None], V, 0)).mT, e)
    return dot(e[..., 0], e[..., 0]), definite
