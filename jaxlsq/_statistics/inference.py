"""Degrees of freedom, standard errors and intervals, from a `Solved` alone.

Arrays lead with the axes of `status`, so parameters are `[..., P]`, with any targets before them.
The functions are stages: they run on NumPy or JAX arrays, and leave it to the caller to compile
them and to silence NumPy's warnings.
"""

import math

import numpy as np

from .._kernels.arrays import (
    Array,
    constant,
    finite,
    join,
    lift,
    namespace,
    nonzero,
    only,
    pad,
    safe_sqrt,
)
from .._kernels.products import diagonal, dot, matmul, norm
from .._stages.solved import Solved, Spread
from .._stages.spec import DEFAULT_RCOND_IN_EPS
from .distributions import log_t_tail, probability, t_quantile
from .undefined import not_negative, product
from .whitening import finite_root, identified, identity, less_means, with_lead

# The rounding of a quadratic form, in eps of its terms.
SUM_ROUNDING = 8

# What was solved


def intercept(solved: Solved) -> Array:
    """Zero if there is none."""
    if solved.intercept is not None:
        return solved.intercept
    return namespace(solved.coef).zeros(solved.status.shape, solved.coef.dtype)


def parameters(solved: Solved) -> Array:
    """`[..., P]`: any intercept, then the coefficients."""
    if solved.intercept is None:
        return solved.coef
    return join([solved.intercept[..., None], solved.coef])


def estimates(solved: Solved) -> Array:
    """`parameters`, with NaN in place of those that the data do not identify."""
    return only(identified(solved), parameters(solved))


def active(solved: Solved) -> Array:
    """`[..., p]`: the coefficients that are held on an edge."""
    if solved.face is None:
        return namespace(solved.coef).zeros(solved.coef.shape, bool)
    return (solved.face.signs == 0) & ~solved.failed[..., None]


def has_error(solved: Solved) -> Array:
    """`[..., P]`: the parameters that the data determine, and that no edge holds."""
    determined = identified(solved)
    if (lost := lost_without_a_cluster(solved)) is not None:
        determined = determined & ~lost
    if solved.face is None:
        return determined
    return determined & ~pad(active(solved), -1, before=int(solved.has_intercept))


def lost_without_a_cluster(solved: Solved) -> Array | None:
    """`[..., P]`: the parameters that some refit of a jackknife does not determine."""
    if solved.spread is None or (variances := solved.spread.variances) is None:
        return None
    return variances != variances


def nobs(solved: Solved) -> Array:
    return _for_each(solved, solved.factor.nobs)


def rung(solved: Solved) -> Array:
    return _for_each(solved, solved.rung)


def rank(solved: Solved) -> Array:
    """With the intercept and absorbed terms; −1 without a factor, or else 0 after a failure."""
    factor = solved.factor
    counted = factor.rank
    if solved.has_intercept:
        counted = counted + ((counted >= 0) & (factor.nobs > 0)).astype(counted.dtype)
    if solved.absorbed is not None:
        counted = only(counted >= 0, counted + solved.absorbed.rank, counted)
    if factor.cond is not None:
        counted = only(~solved.failed, counted, 0)
    return _for_each(solved, counted)


def cond(solved: Solved) -> Array:
    if solved.factor.cond is not None:
        return only(~solved.failed, solved.factor.cond)
    real = np.finfo(solved.coef.dtype).dtype
    return namespace(solved.coef).full(solved.status.shape, np.nan, real)


def _for_each(solved: Solved, values: Array) -> Array:
    """`values` with an entry of its own for each problem."""
    if values.shape == solved.status.shape:
        return values
    return namespace(values).broadcast_to(values, solved.status.shape).copy()


def unbiased(solved: Solved) -> Array:
    """Whether each problem was solved without a penalty, as tests and intervals need."""
    plain = ~solved.failed if solved.face is None else ~solved.failed & ~solved.face.has_lasso
    return plain & _has_no_ridge(solved)


def _has_no_ridge(solved: Solved) -> Array | bool:
    return True if solved.ridge is None else (solved.ridge == 0).all(-1)


# Known variances


def with_known_variance(solved: Solved) -> Solved:
    """`solved`, for weights that are exactly 1/variance: σ is 1, on endless degrees of freedom."""
    ones = namespace(solved.coef).ones(solved.status.shape, solved.coef.dtype)
    meat = None if solved.spread is None else solved.spread.meat
    return solved._replace(spread=Spread(ones, meat, np.inf * ones))


def has_known_variance(solved: Solved) -> Array | bool:
    spread = solved.spread
    return False if spread is None or spread.df is None else spread.df == np.inf


# Degrees of freedom


def _penalised_root(solved: Solved) -> tuple[Array, Array] | None:
    """`root` and `ridge · root`, whose product the penalty adds to the whitened Gram matrix.

    No square root of the ridge is taken, since that has no derivative at 0.
    """
    if solved.ridge is None or solved.factor.root is None:
        return None
    root = finite(solved.factor.root)
    return root, finite(solved.ridge)[..., None] * root


def _hat_trace(solved: Solved) -> tuple[Array, Array, Array | int]:
    """Where the trace of the hat matrix is known, and that trace as `directions − shrinkage`.

    With G the centred Gram matrix, `rootᵀ(G + ridge)root` is the identity on the columns of root
    that are not zero, so the trace of `G root rootᵀ` is their number less `‖√ridge·root‖²`. An
    intercept adds one. The two terms stay apart, so that a small shrinkage keeps its digits.
    """
    factor, pair = solved.factor, _penalised_root(solved)
    directions, known = factor.rank, ~solved.failed & (factor.rank >= 0)
    if pair is not None:
        directions = namespace(directions).minimum(
            directions, (pair[0] != 0).any(-2).sum(-1, dtype=np.int32)
        )
    elif solved.ridge is not None:
        known = known & _has_no_ridge(solved)
    if solved.has_intercept:
        directions = directions + (factor.nobs > 0).astype(directions.dtype)
    if solved.absorbed is not None:
        directions = directions + solved.absorbed.rank
    return known, directions, 0 if pair is None else (pair[0] * pair[1]).sum((-2, -1))


def df_used(solved: Solved) -> Array:
    """The trace of the hat matrix, with the intercept; NaN where it is unknown."""
    known, directions, shrinkage = _hat_trace(solved)
    return only(known, directions.astype(solved.coef.dtype) - shrinkage)


def sample_size(solved: Solved) -> Array:
    """`nobs`, or if weights decay, the number of equal rows that they are worth."""
    return solved.factor.nobs if solved.effective is None else solved.effective.rows


def df_resid(solved: Solved) -> Array:
    """`sample_size − df_used`."""
    known, directions, shrinkage = _hat_trace(solved)
    df = (sample_size(solved) - directions).astype(solved.coef.dtype) + shrinkage
    if solved.effective is not None:
        has_residual = (solved.factor.nobs > directions) | (shrinkage > 0)
        df = only(has_residual & (df > 0), df, 0)
    return only(known, df)


def df_model(solved: Solved) -> Array:
    df = df_used(solved) - int(solved.has_intercept)
    return df if solved.absorbed is None else df - solved.absorbed.rank.astype(df.dtype)


def _positive_df(solved: Solved) -> Array:
    df = df_resid(solved)
    return only(df > 0, df)


def _has_scale(solved: Solved) -> Array:
    """Whether σ is known, or there are residuals to estimate it from."""
    df = df_resid(solved)
    return (df > 0) | (has_known_variance(solved) & (df == 0))


def df_tests(solved: Solved) -> Array:
    """The degrees of freedom of t, and of F's denominator; NaN where there can be no test."""
    df = _positive_df(solved)
    if solved.spread is not None and solved.spread.df is not None:
        df = only(_has_scale(solved) & (solved.spread.df > 0), solved.spread.df)
    return only(unbiased(solved), df)


# The model as a whole


def sigma(solved: Solved) -> Array:
    df = _positive_df(solved)
    if solved.scale is not None:
        return only(df > 0, solved.scale)
    weight = 1 if solved.effective is None else solved.effective.weight
    estimate = only(df > 0, solved.residual) / namespace(df).sqrt(df * weight)
    if (is_known := has_known_variance(solved)) is False:
        return estimate
    return only(is_known & _has_scale(solved), 1, estimate)


def _unexplained(solved: Solved) -> Array:
    return solved.unexplained if solved.absorbed is None else solved.absorbed.unexplained


def r2(solved: Solved) -> Array:
    return 1 - _unexplained(solved)


def within_r2(solved: Solved) -> Array:
    return 1 - (solved.unexplained if solved.absorbed is None else solved.absorbed.within)


def adjusted_r2(solved: Solved) -> Array:
    df, unexplained = _positive_df(solved), _unexplained(solved)
    means = int(solved.has_intercept) if solved.absorbed is None else solved.absorbed.has_constant
    total = sample_size(solved).astype(df.dtype) - means
    defined = (df > 0) & not_negative(unexplained)
    return 1 - only(defined, unexplained) * (total / only(defined, df))


def log_likelihood(solved: Solved) -> Array:
    xp, factor = namespace(solved.residual), solved.factor
    has_noise, is_known = (
        (factor.nobs != rank(solved)) | ~unbiased(solved),
        has_known_variance(solved),
    )
    defined = ~solved.failed & (factor.nobs > 0) & (has_noise | is_known)
    n, residual = factor.nobs.astype(solved.residual.dtype), only(defined, solved.residual)
    value = -n * xp.log(only(is_known, 1, residual) / xp.sqrt(n / (2 * math.pi * math.e)))
    value = only(
        is_known, -(only(is_known, residual, 0) ** 2 + n * math.log(2 * math.pi)) / 2, value
    )
    return value if factor.log_weights is None else value + only(defined, factor.log_weights) / 2


def aic(solved: Solved) -> Array:
    return 2 * df_used(solved) - 2 * log_likelihood(solved)


def bic(solved: Solved) -> Array:
    xp = namespace(solved.coef)
    cost = xp.log(xp.maximum(solved.factor.nobs, 1).astype(solved.coef.dtype))
    return cost * df_used(solved) - 2 * log_likelihood(solved)


# Standard errors


def _scale(solved: Solved) -> Array:
    if (spread := solved.spread) is None:
        return sigma(solved)
    defined = _has_scale(solved)
    return only(defined if spread.df is None else defined & (spread.df > 0), spread.scale)


def scale_and_meat(solved: Solved) -> tuple[Array, Array | None]:
    """The covariance `scale² meat` of whitened parameters. Where there is none, scale is NaN."""
    scale = _scale(solved)
    if (spread := solved.spread) is not None and spread.meat is not None:
        return only((spread.meat == spread.meat).all((-2, -1)), scale), finite(spread.meat)
    if (pair := _penalised_root(solved)) is None:
        return scale, None
    root, penalised = (pad(a, -1, before=int(solved.has_intercept)) for a in pair)
    return scale, identity(root, root.shape[-1], root.ndim) - matmul(root.mT, penalised)


def variance_floor(solved: Solved) -> Array | None:
    return None if solved.spread is None else solved.spread.floor


def unscaled_error(W: Array, meat: Array | None, floor: Array | None = None) -> Array:
    """`√(wᵀ meat w)` for each whitened row of W, which may lack its leading zeros.

    It is NaN where the variance is only rounding, given a `Spread.floor`.
    """
    length = norm(W)
    if meat is None:
        return length
    skip, length = meat.shape[-1] - W.shape[-1], constant(length)
    W, meat = W / nonzero(length)[..., None], lift(meat[..., skip:, skip:], W.ndim)
    variance = dot(matmul(W, meat), W)
    if floor is None:
        return _error(length, variance, False)
    floor = lift(floor[..., None], variance.ndim)
    is_rounding = (abs(variance) <= floor + form_rounding(W, meat)) & (floor > 0)
    return _error(length, variance, is_rounding & (length > 0))


def form_rounding(W: Array, meat: Array) -> Array:
    """The rounding error of `wᵀ meat w` for each row of W."""
    terms = constant(dot(abs(W), safe_sqrt(abs(diagonal(meat)))[..., None, :]))
    return SUM_ROUNDING * np.finfo(W.dtype).eps * terms * terms


def _error(length: Array, variance: Array, is_rounding: Array | bool) -> Array:
    """From the length of a whitened row, and the variance in its direction."""
    # Only the meat of two-way clusters can be negative by more than rounding.
    is_zero = (variance < 0) & (variance > -DEFAULT_RCOND_IN_EPS * np.finfo(variance.dtype).eps)
    is_known = namespace(variance).logical_not(is_rounding)
    return only(is_known, nonzero(length) * safe_sqrt(only(is_known & ~is_zero, variance, 0)))


def _whitened_parameters(solved: Solved) -> list[Array]:
    """`whiten` of any intercept `[..., 1, q]`, and of the coefficients less their leading zero."""
    W = finite_root(solved)
    if not solved.has_intercept:
        return [W]
    origin = namespace(W).zeros((*(1,) * (W.ndim - 1), W.shape[-2]), W.dtype)
    return [with_lead(solved, matmul(less_means(solved, origin), W), 1.0), W]


def _parameter_rows(solved: Solved) -> Array:
    """`[..., P, q]`: `whiten` of each parameter."""
    *first, W = _whitened_parameters(solved)
    return join([*first, with_lead(solved, W, 0.0)], -2, core=2)


def unit_parameters(solved: Solved) -> Array:
    """`[..., P, q]`: each parameter in whitened coordinates, divided by its constant length."""
    B = _parameter_rows(solved)
    return B / constant(nonzero(norm(B)))[..., None]


def _own_variances(solved: Solved) -> tuple[Array, Array] | None:
    """For a sandwich: each parameter's whitened length, and the variance in its direction."""
    if solved.spread is None or solved.spread.variances is None:
        return None
    return constant(join(list(map(norm, _whitened_parameters(solved))))), finite(
        solved.spread.variances
    )


def stderr(solved: Solved) -> Array:
    if (own := _own_variances(solved)) is None:
        scale, meat = scale_and_meat(solved)
        errors = join([unscaled_error(W, meat) for W in _whitened_parameters(solved)])
    else:
        scale, errors = _scale(solved), _error(*own, has_no_variance(solved))
    return product(has_error(solved), scale[..., None], errors)


def _is_fixed(solved: Solved) -> Array:
    """`[..., P]`: the coefficients that the side conditions leave no room to vary."""
    if solved.face is None:
        return namespace(solved.coef).zeros_like(identified(solved))
    return pad((finite_root(solved) == 0).all(-1), -1, before=int(solved.has_intercept))


def has_no_variance(solved: Solved) -> Array:
    """`[..., P]`: the parameters to which a sandwich gives no variance beyond rounding."""
    spread, known = solved.spread, identified(solved)
    if spread is None or spread.variances is None or spread.floor is None:
        return namespace(known).zeros_like(known)
    has_noise, known = (_scale(solved) > 0) & (spread.floor > 0), known & ~_is_fixed(solved)
    return known & has_noise[..., None] & (abs(spread.variances) <= spread.floor[..., None])


def covariance(solved: Solved) -> Array:
    """`[..., P, P]`."""
    scale, meat = scale_and_meat(solved)
    B = _parameter_rows(solved) * finite(scale)[..., None, None]
    V = matmul(B if meat is None else matmul(B, meat), B.mT)
    if (own := _own_variances(solved)) is not None:
        # A jackknife may have these variances and no meat.
        V, scale = only(not_negative(scale)[..., None, None], V), _scale(solved)
        variances = (finite(scale)[..., None] * own[0]) ** 2 * own[1]
        V = only(identity(V, V.shape[-1], V.ndim) == 0, V, variances[..., None])
    known = has_error(solved) & not_negative(scale)[..., None] & ~has_no_variance(solved)
    return only(known[..., None] & known[..., None, :], V)


# Tests and intervals of single parameters


def tvalues(solved: Solved) -> Array:
    is_tested = unbiased(solved)[..., None]
    is_tested = is_tested if solved.face is None else is_tested & ~_is_fixed(solved)
    return t_ratio(is_tested, parameters(solved), stderr(solved))


def t_ratio(is_tested: Array, estimate: Array, error: Array) -> Array:
    """Infinite for an exact fit, unless the estimate is zero too."""
    defined = is_tested & ((error > 0) | (error == 0) & (estimate != 0))
    t = only(defined & (error > 0), estimate, 1) / only(error > 0, error, 1)
    exact = namespace(t).copysign(np.inf, constant(estimate)).astype(t.dtype)
    return only(defined, only(error != 0, t, exact))


def log_pvalues(solved: Solved) -> Array:
    return log_t_tail(tvalues(solved), df_tests(solved)[..., None])


def pvalues(solved: Solved) -> Array:
    return probability(log_pvalues(solved))


def interval(solved: Solved, middle: Array, error: Array, level: float) -> Array:
    """`[..., r, 2]`: the limits around `middle` `[..., r]`, whose standard error is `error`."""
    return limits(middle, error, lift(df_tests(solved)[..., None], error.ndim), level)


def limits(estimate: Array, error: Array, df: Array, level: float) -> Array:
    """Lower and upper limits, along a new last axis."""
    half = product(True, t_quantile(df, level=level), error)
    middle = only(not_negative(half), estimate)
    return namespace(half).stack([middle - half, middle + half], -1)


def conf_int(solved: Solved, level: float) -> Array:
    """`[..., P, 2]`."""
    return interval(solved, parameters(solved), stderr(solved), level)
