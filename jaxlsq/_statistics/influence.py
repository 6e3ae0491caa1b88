"""How well a fit's assumptions hold, row by row and as tests.

Arrays lead with the axes of `status`: `X` is `[..., n, p]`, and `y` and `w` are `[..., n]`.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import (
    Array,
    constant,
    finite,
    lift,
    namespace,
    nonzero,
    only,
    pad,
    safe_sqrt,
)
from .._kernels.products import dot, matmul, norm
from .._stages.solved import Solved
from .._stages.spec import DEFAULT_RCOND_IN_EPS
from .._status import Status
from . import inference, prediction
from .deletion import Deletion
from .undefined import not_negative
from .wald import FStatistic
from .whitening import constant_svd, finite_root, identified, less_means, straighten, whiten

# Residuals under this many eps of the target's size are rounding, and say nothing of the model.
ROUNDING = 8


class ByRow(NamedTuple):
    """Each field is `[..., n]`, and NaN where it is undefined."""

    fitted: Array
    residuals: Array
    leverage: Array
    standardised: Array
    studentised: Array
    cooks_distance: Array


class Findings(NamedTuple):
    by_row: ByRow
    vif: Array  # [..., p]
    durbin_watson: Array
    curvature: FStatistic
    heteroscedasticity: FStatistic
    serial_correlation: FStatistic
    # These equal the fit's own if the rows are those that it came from.
    nobs: Array
    residual: Array


class _Sample(NamedTuple):
    """The rows as the fit sees them. All values are finite."""

    known: Array  # [..., n]: whether the row has a fitted value
    observed: Array  # [..., n]: whether it has a residual too
    counts: Array  # [..., n]: whether it has a positive weight too
    nobs: Array  # [...], in the dtype of the data
    sqrt_w: Array  # [..., n]: 0 where the row does not count
    centred: Array  # [..., n, p]
    whitened: Array  # [..., n, q]
    Q: Array  # [..., n, q]: the weighted whitened rows, whose columns are orthonormal
    baseline: Array  # [..., 1]: the fitted value at the means
    above_baseline: Array  # [..., n]: the fitted values less that
    residuals: Array  # [..., n], not weighted
    residual: Array  # [...]: their weighted length
    e: Array  # [..., n]: the weighted residuals, scaled to length 1
    noisy: Array  # [...]: whether the residuals are more than rounding
    testable: Array  # [...]: noisy, not penalised, and with residual degrees of freedom
    df: Array  # [...]: those degrees of freedom; 1 where the problem is not testable


def examine(solved: Solved, X: Array, y: Array, w: Array, lags: int) -> Findings:
    sample = _sample(solved, X, y, w)
    return Findings(
        by_row=_by_row(solved, sample, w),
        vif=_variance_inflation(solved, sample),
        durbin_watson=_durbin_watson(sample),
        curvature=_curvature(sample),
        heteroscedasticity=_heteroscedasticity(sample, solved.has_intercept),
        serial_correlation=_serial_correlation(sample, lags),
        nobs=sample.nobs,
        residual=sample.residual,
    )


def are_fitted_rows(solved: Solved, found: Findings, y: Array, w: Array) -> Array:
    """Whether the rows give the fit's own count and residual. Only an OK fit can tell otherwise."""
    # Rounding and a method's own tolerance stay far under this.
    tolerance = np.finfo(solved.coef.dtype).eps ** (1 / 3)
    size = norm(finite(y * safe_sqrt(namespace(w).abs(w))))
    close = abs(found.residual - solved.residual) <= tolerance * (found.residual + tolerance * size)
    return (found.nobs == solved.factor.nobs) & close | (solved.status != Status.OK.value)


def _sample(solved: Solved, X: Array, y: Array, w: Array) -> _Sample:
    xp = namespace(y)
    whole = xp.isfinite(X).all(-1)
    centred = less_means(solved, only(whole[..., None], X, 0))
    baseline = finite(prediction.baseline(solved))
    above_baseline = dot(centred, finite(solved.coef)[..., None, :])
    residuals = (finite(y) - baseline) - above_baseline

    known = whole & xp.isfinite(solved.residual)[..., None]
    observed = known & xp.isfinite(y)
    counts = observed & (w > 0)
    if xp is np and counts.all():  # Targets then go on sharing their design.
        counts = lift(np.full(y.shape[-1], True), y.ndim)
    sqrt_w = safe_sqrt(only(counts, w, 0))
    weighted = sqrt_w * only(counts, residuals, 0)
    residual, whitened = norm(weighted), whiten(solved, centred)

    noisy = residual > ROUNDING * np.finfo(y.dtype).eps * norm(sqrt_w * finite(y))
    df = inference.df_resid(solved)
    testable = inference.unbiased(solved) & (df > 0) & noisy
    return _Sample(
        known=known,
        observed=observed,
        counts=counts,
        nobs=counts.sum(-1).astype(y.dtype),
        sqrt_w=sqrt_w,
        centred=centred,
        whitened=whitened,
        Q=sqrt_w[..., None] * only(counts[..., None], whitened, 0),
        baseline=baseline,
        above_baseline=above_baseline,
        residuals=residuals,
        residual=residual,
        e=weighted / nonzero(residual)[..., None],
        noisy=noisy,
        testable=testable,
        df=only(testable, df, 1),
    )


def _by_row(solved: Solved, sample: _Sample, w: Array) -> ByRow:
    (e, room), df = Deletion.of(solved).room(sample.Q, sample.e), sample.df[..., None]
    xp = namespace(e)
    leverage = xp.minimum(dot(sample.Q, sample.Q), 1)
    has_factor = not_negative(inference.df_used(solved))[..., None]
    free = sample.testable[..., None] & sample.counts & (room > 0)
    room = only(free, room, 1)
    standardised = e * xp.sqrt(df / room)
    others = xp.maximum(1 - e * e / room, 0)  # the share of rss that the other rows hold
    studentised = e * safe_sqrt((df - 1) / room) / nonzero(safe_sqrt(others))
    studentised = only(others > 0, studentised, xp.copysign(np.inf, constant(e)).astype(e.dtype))
    rank = nonzero(inference.rank(solved).astype(e.dtype))[..., None]
    return ByRow(
        fitted=only(sample.known, sample.baseline + sample.above_baseline),
        residuals=only(sample.observed, sample.residuals),
        leverage=only(sample.observed & not_negative(w) & has_factor, leverage),
        standardised=only(free, standardised),
        studentised=only(free & (df > 1), studentised),
        cooks_distance=only(free, standardised**2 * leverage / room / rank),
    )


def _variance_inflation(solved: Solved, sample: _Sample) -> Array:
    weighted = sample.sqrt_w[..., None] * only(sample.counts[..., None], sample.centred, 0)
    vif = (norm(finite_root(solved)) * norm(weighted.mT)) ** 2
    vif = only(identified(solved)[..., int(solved.has_intercept) :], vif, np.inf)
    vif = vif if solved.face is None else only(~inference.active(solved), vif)
    return only((inference.unbiased(solved) & (solved.factor.rank >= 0))[..., None], vif)


def _durbin_watson(sample: _Sample) -> Array:
    """From the pairs of neighbours that both count, scaled up to as many as there would be."""
    e, pairs = sample.e, sample.counts[..., 1:] & sample.counts[..., :-1]
    steps, paired = only(pairs, e[..., 1:] - e[..., :-1], 0), pairs.sum(-1).astype(e.dtype)
    return only(
        sample.noisy & (paired > 0), dot(steps, steps) * (sample.nobs - 1) / nonzero(paired)
    )


def _curvature(sample: _Sample) -> FStatistic:
    """Ramsey's RESET: add the squares and cubes of the fitted values."""
    xp, u = namespace(sample.e), only(sample.counts, sample.above_baseline, 0)
    u = u / constant(nonzero(xp.abs(u).max(-1, keepdims=True, initial=0)))
    return _added_columns(sample, sample.sqrt_w[..., None] * xp.stack([u**2, u**3], -1))


def _serial_correlation(sample: _Sample, lags: int) -> FStatistic:
    """Breusch and Godfrey's test: add the residuals of earlier rows."""
    padded, n = pad(sample.e, -1, before=lags), sample.e.shape[-1]
    lagged = namespace(padded).stack([padded[..., j : j + n] for j in range(lags)], -1)
    return _added_columns(sample, only(sample.counts[..., None], lagged, 0))


def _heteroscedasticity(sample: _Sample, has_intercept: bool) -> FStatistic:
    """Koenker's test: regress the squared residuals on X and a constant, without weights."""
    e, counts = sample.e, sample.counts
    share = counts.astype(e.dtype) / nonzero(sample.nobs)[..., None]
    slopes = _unit_columns(only(counts[..., None], sample.whitened[..., int(has_intercept) :], 0))
    slopes = only(counts[..., None], slopes - matmul(share[..., None, :], slopes), 0)
    squares = only(counts, e * e - dot(share, e * e)[..., None], 0)
    explained, rest, added = _project(slopes, squares)
    return _ratio(sample, explained, rest, added, sample.nobs - 1 - added)


def _added_columns(sample: _Sample, A: Array) -> FStatistic:
    """The test that the weighted columns `A` `[..., n, a]` would explain none of the residuals."""
    A = _unit_columns(A)
    for _ in range(2):  # The second time removes what the factor's error left.
        A = A - matmul(sample.Q, matmul(sample.Q.mT, A))
    explained, rest, added = _project(A, sample.e)
    return _ratio(sample, explained, rest, added, sample.df - added)


def _ratio(sample: _Sample, explained: Array, rest: Array, added: Array, df: Array) -> FStatistic:
    """F for sums of squares `explained` and `rest`, on `added` and `df` degrees of freedom."""
    defined = sample.testable & (added > 0) & (df > 0) & (explained + rest > 0)
    statistic = only(rest > 0, explained / nonzero(rest) * df / nonzero(added), np.inf)
    return FStatistic(only(defined, statistic), only(sample.testable, added), only(defined, df))


def _unit_columns(A: Array) -> Array:
    return A / constant(nonzero(norm(A.mT)))[..., None, :]


def _project(A: Array, e: Array) -> tuple[Array, Array, Array]:
    """The squared lengths of `e` within and outside the span of `A`, and that span's dimension.

    The columns of `A` had unit length before anything was taken out of them.
    """
    xp, eps = namespace(A), np.finfo(A.dtype).eps
    U, s, _ = constant_svd(matmul(A.mT, A))
    kept = s > DEFAULT_RCOND_IN_EPS * eps * xp.maximum(s[..., :1], eps**0.5)
    A = matmul(A, only(kept[..., None, :], U / xp.sqrt(nonzero(s))[..., None, :], 0))
    A = matmul(A, straighten(matmul(A.mT, A)))
    within = matmul(A, matmul(A.mT, e[..., None]))[..., 0]
    return dot(within, within), dot(e - within, e - within), kept.sum(-1).astype(A.dtype)
