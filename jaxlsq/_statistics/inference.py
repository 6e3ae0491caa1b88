"""Standard errors, intervals and Wald tests, from a fit alone.

Arrays here keep the targets on the last batch axis: parameters are `[..., k, P]`. A combination of
parameters is a row `[c₀, c]`; `whiten` maps it to coordinates in which the covariance is known.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from .._host.arrays import namespace, on_device
from .._solvers.problem import DEFAULT_RCOND_IN_EPS
from .._status import Status
from .distributions import log_t_tail, t_quantile
from .portable import (
    constant,
    dot,
    finite,
    length,
    lift,
    matmul,
    nonzero,
    only,
    portable,
    root_of,
    straighten,
    svd,
)
from .solution import Values

if TYPE_CHECKING:
    from .fit import Fit


def coefficients(fit: "Fit") -> Values:
    return fit.coef.mT if fit._several_targets else fit.coef


def parameters(fit: "Fit") -> Values:
    return fit.params.mT if fit._several_targets else fit.params


def _identity(like: Values, size: int, axes: int) -> Values:
    return lift(namespace(like).eye(size, dtype=like.dtype), axes)


def _solved(fit: "Fit") -> Values:
    return fit.status < Status.TOO_FEW_ROWS.value


def unbiased(fit: "Fit") -> Values:
    """Whether each problem was solved without a penalty, as tests and intervals need."""
    return _solved(fit) if fit._ridge is None else _solved(fit) & (fit._ridge == 0).all(-1)


def _penalty_rows(fit: "Fit") -> Values:
    """`√ridge · root`: its Gram matrix is what the penalty adds to the whitened one."""
    return root_of(finite(fit._ridge))[..., None] * finite(fit._factor.root)


@portable
def df_resid(fit: "Fit") -> Values:
    known = _solved(fit) & (fit.rank >= 0)
    df = (fit.nobs - fit.rank).astype(fit.rss.dtype)
    if fit._ridge is not None and fit._factor.root is None:
        known &= unbiased(fit)
    elif fit._ridge is not None:
        df = df + (_penalty_rows(fit) ** 2).sum((-2, -1))
    return only(known, df)


@portable
def df_used(fit: "Fit") -> Values:
    """The trace of the hat matrix."""
    rank = fit.rank.astype(fit.rss.dtype)
    if fit._ridge is not None and fit._factor.root is not None:
        rank = rank - (_penalty_rows(fit) ** 2).sum((-2, -1))
    return only(df_resid(fit) >= 0, rank)


def _positive_df(fit: "Fit") -> Values:
    df = df_resid(fit)
    return only(df > 0, df)


@portable
def sigma(fit: "Fit") -> Values:
    df = _positive_df(fit)
    return only(df > 0, fit._residual) / namespace(df).sqrt(df)


@portable
def adjusted_r2(fit: "Fit") -> Values:
    df, total = _positive_df(fit), (fit.nobs - fit.has_intercept).astype(fit.rss.dtype)
    defined = (df > 0) & (fit._unexplained >= 0)
    return 1 - only(defined, fit._unexplained) * (total / only(defined, df))


@portable
def log_likelihood(fit: "Fit") -> Values:
    xp, defined = namespace(fit.rss), _solved(fit) & (fit.nobs > 0) & (fit.nobs != fit.rank)
    if fit._ridge is not None:
        defined |= _solved(fit) & ~unbiased(fit) & (fit.nobs > 0)
    n = fit.nobs.astype(fit.rss.dtype)
    value = -n * xp.log(only(defined, fit._residual) / xp.sqrt(n / (2 * math.pi * math.e)))
    return value if fit._log_weights is None else value + only(defined, fit._log_weights) / 2


@portable
def df_tests(fit: "Fit") -> Values:
    """The degrees of freedom of t, and of F's denominator; NaN where there can be no test."""
    df = _positive_df(fit)
    if fit._spread is not None and fit._spread.df is not None:
        df = only((df > 0) & (fit._spread.df > 0), fit._spread.df)
    return only(unbiased(fit), df)


def _spread(fit: "Fit") -> tuple[Values, Values | None]:
    """The scale, NaN where there is no covariance, and the meat."""
    if (spread := fit._spread) is not None:
        defined = df_resid(fit) > 0
        defined = defined if spread.df is None else defined & (spread.df > 0)
        return only(defined, spread.scale), None if spread.meat is None else finite(spread.meat)
    if fit._ridge is None or fit._factor.root is None:
        return sigma(fit), None
    xp, rows = namespace(fit.rss), _penalty_rows(fit)
    rows = xp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(int(fit.has_intercept), 0)])
    return sigma(fit), _identity(rows, rows.shape[-1], rows.ndim) - matmul(rows.mT, rows)


def root(fit: "Fit") -> Values:
    """Zeros stand in for a missing factor: its problems have no degrees of freedom."""
    if fit._factor.root is not None:
        return finite(fit._factor.root)
    p = coefficients(fit).shape[-1]
    return namespace(fit.rss).zeros((*(1,) * fit.status.ndim, p, min(p, 1)), fit.rss.dtype)


def identified(fit: "Fit") -> Values:
    if fit._factor.identified is not None:
        return fit._factor.identified
    size = coefficients(fit).shape[-1] + fit.has_intercept
    return namespace(fit.rss).ones((*(1,) * fit.status.ndim, size), bool)


def centre(fit: "Fit", X: Values, lead: Values | None = None) -> Values:
    """Rows `[..., r, p]` less the mean row, times `lead` `[..., r]` if that is given."""
    for mean in (fit._factor.shift, fit._factor.offset):
        if mean is not None:
            mean = lift(finite(mean)[..., None, :], X.ndim)
            X = X - (mean if lead is None else lead[..., None] * mean)
    return X


def whiten(fit: "Fit", centred: Values, lead: Values | float = 1.0) -> Values:
    """`[..., r, q]`: the combinations `lead·mean(y) + centred·coef` in whitened coordinates."""
    return _with_lead(fit, matmul(centred, lift(root(fit), centred.ndim)), lead)


def _with_lead(fit: "Fit", W: Values, lead: Values | float) -> Values:
    if not fit.has_intercept:
        return W
    xp = namespace(W)
    unit = xp.ones_like(fit.rss) if fit._factor.unit is None else nonzero(finite(fit._factor.unit))
    first = (lead / lift(unit[..., None], W.ndim - 1))[..., None]
    shape = np.broadcast_shapes(first.shape[:-1], W.shape[:-1])
    return xp.concatenate([xp.broadcast_to(a, (*shape, a.shape[-1])) for a in (first, W)], -1)


def _whitened_parameters(fit: "Fit") -> list[Values]:
    """`whiten` of any intercept `[..., 1, q]`, and of the coefficients less their leading zero."""
    W = root(fit)
    if not fit.has_intercept:
        return [W]
    origin = namespace(W).zeros((*(1,) * (W.ndim - 1), W.shape[-2]), W.dtype)
    return [_with_lead(fit, matmul(centre(fit, origin), W), 1.0), W]


def _reach(W: Values, meat: Values | None) -> Values:
    """`√(wᵀ meat w)` for each row of W, which may lack leading zeros."""
    size = length(W)
    if meat is None:
        return size
    skip = meat.shape[-1] - W.shape[-1]
    W = W / constant(nonzero(size))[..., None]
    variance = dot(matmul(W, lift(meat[..., skip:, skip:], W.ndim)), W)
    # Only the meat of two-way clusters can be negative by more than rounding.
    rounded = (variance < 0) & (variance > -DEFAULT_RCOND_IN_EPS * np.finfo(W.dtype).eps)
    return constant(nonzero(size)) * root_of(only(~rounded, variance, 0))


def _scaled(defined: Values, scale: Values, reach: Values) -> Values:
    defined = defined & (scale >= 0) & (reach >= 0)
    return only(defined, scale) * only(defined, reach)


def _side_by_side(parts: list[Values], axis: int) -> Values:
    xp, batch = namespace(parts[0]), np.broadcast_shapes(*(a.shape[:axis] for a in parts))
    return xp.concatenate([xp.broadcast_to(a, batch + a.shape[axis:]) for a in parts], axis)


@portable
def stderr(fit: "Fit") -> Values:
    scale, meat = _spread(fit)
    reach = _side_by_side([_reach(W, meat) for W in _whitened_parameters(fit)], -1)
    return _scaled(identified(fit), scale[..., None], reach)


@portable
def covariance(fit: "Fit") -> Values:
    (scale, meat), (*first, W) = _spread(fit), _whitened_parameters(fit)
    B = _side_by_side([*first, _with_lead(fit, W, 0.0)], -2) * finite(scale)[..., None, None]
    known = identified(fit) & (scale >= 0)[..., None]
    V = matmul(B if meat is None else matmul(B, meat), B.mT)
    return only(known[..., None] & known[..., None, :], V)


@portable
def tvalues(fit: "Fit") -> Values:
    error, params = stderr(fit), parameters(fit)
    defined = unbiased(fit)[..., None] & ((error > 0) | ((error == 0) & (params != 0)))
    t = only(defined & (error > 0), params, 1) / only(error > 0, error, 1)
    exact = namespace(t).copysign(np.inf, constant(params)).astype(t.dtype)
    return only(defined, only(error != 0, t, exact))


@portable
def log_pvalues(fit: "Fit") -> Values:
    return log_t_tail(tvalues(fit), df_tests(fit)[..., None])


@portable
def probability(log_p: Values) -> Values:
    return namespace(log_p).exp(only(log_p <= 0, log_p))


def _interval(fit: "Fit", middle: Values, error: Values, level: float) -> Values:
    """`[..., r, 2]`."""
    t = lift(t_quantile(df_tests(fit), level=level)[..., None], error.ndim)
    half = _scaled(True, t, error)
    middle = only(half >= 0, middle)
    return namespace(half).stack([middle - half, middle + half], -1)


@portable
def conf_int(fit: "Fit", *, level: float) -> Values:
    return _interval(fit, parameters(fit), stderr(fit), level)


@portable
def predict_interval(
    fit: "Fit", X: Values, fitted: Values, weights: Values, *, level: float
) -> Values:
    """Around `fitted` `[..., m]`, for new rows of the given `weights`; infinite for the mean."""
    (scale, meat), usable = _spread(fit), namespace(X).isfinite(fitted) & (weights > 0)
    X = finite(X)
    centred = centre(fit, X)
    if _may_be_deficient(fit):
        usable &= length(_stray(fit, centred, abs(X) + abs(X - centred))[0]) == 0
    error = _scaled(usable, lift(scale[..., None], usable.ndim), _reach(whiten(fit, centred), meat))
    noise = lift(finite(sigma(fit))[..., None], usable.ndim) / only(weights > 0, weights, 1) ** 0.5
    both = namespace(error).stack(
        [finite(error), namespace(error).broadcast_to(noise, error.shape)], -1
    )
    return _interval(fit, fitted, only(error >= 0, length(both)), level)


def _may_be_deficient(fit: "Fit") -> bool:
    return on_device(fit.rss) or not identified(fit).all()


def _stray(fit: "Fit", centred: Values, sizes: Values) -> tuple[Values, Values]:
    """The part `[..., r, p]` of each row that the data cannot estimate, and what it is a part of.

    The null space involves only coefficients that are not identified, and root spans the rest.
    `sizes` are those of the terms that cancelled in `centred`.
    """
    xp, eps = namespace(centred), np.finfo(centred.dtype).eps
    loose = ~identified(fit)[..., int(fit.has_intercept) :]
    U, _, _ = svd(only(loose[..., None], root(fit), 0))
    spanned = fit.rank - fit.has_intercept - (~loose).sum(-1, dtype=fit.rank.dtype)
    column = lift(xp.arange(U.shape[-1]), U.ndim)
    U = lift(only(column < spanned[..., None, None], U, 0), centred.ndim)
    part, sizes = (
        only(lift(loose[..., None, :], a.ndim), constant(a), 0) for a in (centred, sizes)
    )
    stray = part - matmul(matmul(part, U), U.mT)
    noise = eps**0.5 * length(part) + DEFAULT_RCOND_IN_EPS * eps * length(sizes)
    return only((length(stray) > noise)[..., None], stray, 0), length(part)


@portable
def wald(fit: "Fit", contrasts: Values, values: Values) -> tuple[Values, Values]:
    """F for `contrasts` `[r, P]` `@ params = values` `[r]`, and how many restrictions it tests.

    Rows that repeat others add nothing, and what the data cannot estimate is left out.
    """
    xp, axes = namespace(fit.rss), fit.status.ndim + 2
    L, eps = lift(contrasts, axes), np.finfo(contrasts.dtype).eps
    lead, slopes = (L[..., 0], L[..., 1:]) if fit.has_intercept else (0 * L.sum(-1), L)
    centred = centre(fit, slopes, lead)
    W = whiten(fit, centred, lead)
    gap = dot(centred, finite(coefficients(fit))[..., None, :]) - lift(values, axes - 1)
    if fit._level is not None:
        gap = gap + lead * finite(fit._level)[..., None]
    gap, cutoff = gap[..., None], DEFAULT_RCOND_IN_EPS * eps

    if _may_be_deficient(fit):
        stray, part = _stray(fit, centred, abs(slopes) + abs(slopes - centred))
        U, s, _ = svd(stray / nonzero(part)[..., None])
        U = only(s[..., None, :] > eps**0.5, U, 0)
        keep = _identity(U, len(contrasts), axes) - matmul(U, U.mT)
        keep = only(abs(keep) > eps**0.5, keep, 0) / nonzero(part)[..., None, :]
        W, gap = matmul(keep, W), matmul(keep, gap)
        cutoff = xp.where((s > eps**0.5).any(-1, keepdims=True), eps**0.5, cutoff)

    # Making the rows orthonormal first keeps their condition number from being squared.
    size = constant(nonzero(length(W)))[..., None]
    U, s, _ = svd(W / size)
    kept = s > cutoff * s[..., :1]
    T = only(kept[..., None], U.mT / nonzero(s)[..., None], 0)
    W, gap = matmul(T, W / size), matmul(T, gap / size)

    scale, meat = _spread(fit)
    V = matmul(W if meat is None else matmul(W, meat), W.mT)
    squares, definite = _quadratic_form(
        V, gap / nonzero(finite(scale))[..., None, None], kept, meat is None
    )
    count = xp.broadcast_to(kept.sum(-1).astype(gap.dtype), squares.shape)
    defined = (
        (df_tests(fit) > 0) & (count > 0) & ((scale > 0) & definite | (scale == 0) & (squares > 0))
    )
    statistic = only(scale != 0, squares / nonzero(count), np.inf)
    return only(defined, statistic), only(df_resid(fit) >= 0, count)


def _quadratic_form(
    V: Values, e: Values, kept: Values, near_identity: bool
) -> tuple[Values, Values]:
    """`eᵀV⁻¹e` over the rows that are `kept`, and whether V is positive definite there."""
    xp, definite = namespace(V), True
    if not near_identity:
        identity = _identity(V, V.shape[-1], V.ndim)
        typical = constant(abs(V).max((-2, -1), keepdims=True, initial=0))
        V = V + only(~kept[..., None], identity * typical, 0)
        U, s, Vt = svd(V)
        floor = DEFAULT_RCOND_IN_EPS * V.shape[-1] * np.finfo(V.dtype).eps * s[..., :1]
        definite = ((s > floor) & (dot(U.mT, Vt) > 0)).all(-1)
        T = U.mT / xp.sqrt(nonzero(s))[..., None]
        V, e = matmul(matmul(T, V), T.mT), matmul(T, e)
    e = matmul(straighten(only(xp.asarray(definite)[..., None, None], V, 0)).mT, e)
    return dot(e[..., 0], e[..., 0]), definite


@portable
def overall_f(fit: "Fit") -> tuple[Values, Values]:
    """`wald` for all the coefficients but the intercept."""
    xp, dtype, p = namespace(fit.rss), fit.rss.dtype, coefficients(fit).shape[-1]
    # R² gives F to about nobs·eps, which is too coarse in float32.
    if p and (fit._spread is not None or dtype.itemsize < 8):
        slopes = xp.eye(p, p + fit.has_intercept, int(fit.has_intercept), dtype)
        statistic, count = wald(fit, slopes, xp.zeros(p, dtype))
        return only(fit._unexplained >= 0, statistic), count
    count, df = (fit.rank - fit.has_intercept).astype(dtype), df_tests(fit)
    defined = (df > 0) & (count > 0) & (fit._unexplained >= 0)
    unexplained = only(defined, fit._unexplained)
    statistic = xp.maximum(1 - unexplained, 0) / unexplained * (df / count)
    return statistic, only(df_resid(fit) >= 0, count)
