"""The normal equations, with an estimate of the error that they have made."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._kernels import gram
from .._kernels.factorisations import inverse_cholesky
from .._kernels.products import diagonal_matrix, dot, fused_vecmat, matvec, nonzero, sums, vecmat
from .._status import Status
from .precise import rss_after_step
from .problem import Drop, Estimate, Factor, Problem, Solved, count_rows, status_where
from .rank import column_scale, condition, surely_full_rank
from .scaling import common_shift, survey
from .tiling import map_problems, sum_rows

# Rows summed one after another. Equal terms bias the rounding, by up to a quarter of this in eps.
FUSED_ROWS = 256
# The same for a library's matrix product, which splits its own sums.
PRODUCT_ROWS = 2048
# Rows whose mean is subtracted before summing: enough to land within the spread of the data.
SHIFT_SAMPLES = 4
# The error of an entry of the scaled Gram matrix, in eps.
GRAM_ERROR = 4


class Conditioning(NamedTuple):
    """How far the scaled Gram matrix, as it was summed, magnifies its rounding."""

    worst: Array  # [...]: bounds the inverse's largest eigenvalue; not finite if the factor failed
    least: Array  # [...]: κ² is at least this
    shift_loss: Array  # [...]: the largest ratio of a summed square to the centred one


class Sizes(NamedTuple):
    """The lengths that rounding errors are measured against, for each target."""

    terms: Array  # [..., k]: of the scaled coefficients and y, as they were summed
    scaled_coef: Array  # [..., k]: of the coefficients of the centred, unit columns


@dataclasses.dataclass(frozen=True)
class Cholesky:
    """Cholesky on the scaled Gram matrix. It reads X once, but squares the condition number.

    It says `ILL_CONDITIONED` where it may have lost half the digits; `"auto"` repairs those.
    """

    def solve(self, problem: Problem) -> Solved:
        (factor, conditioning), (estimate, sizes) = solve_normal_equations(problem)
        error = GRAM_ERROR * problem.eps * amplification(problem, conditioning) * sizes.terms
        allowed = problem.eps**0.5 * sizes.scaled_coef
        allowed += 10 * problem.eps * conditioning.least[..., None] * estimate.residual
        trusted = (error <= allowed) & is_refinable(problem, conditioning)
        if problem.statistics:  # The residual's length from the moments has only half its digits.
            estimate = estimate._replace(
                residual=map_problems(newton_step, problem, factor, estimate).residual
            )
        invalid = lax.cond(
            trusted.all(),
            lambda: jnp.zeros_like(trusted),
            lambda: map_problems(lambda tile: survey(tile).invalid, problem),
        )
        status = status_where(
            (~trusted, Status.ILL_CONDITIONED),
            (factor.nobs[..., None] < problem.min_obs, Status.TOO_FEW_ROWS),
            (invalid, Status.INVALID_DATA),
        )
        return factor, estimate._replace(status=status)


def amplification(problem: Problem, conditioning: Conditioning) -> Array:
    """`[..., 1]`: about the Frobenius norm of the scaled inverse Gram matrix."""
    return conditioning.worst[..., None] + math.sqrt(problem.X.shape[-1])


def is_refinable(problem: Problem, conditioning: Conditioning) -> Array:
    """`[..., 1]`: whether the factor has half its digits, so that one Newton step has them all."""
    return GRAM_ERROR * conditioning.worst[..., None] * problem.eps**0.5 <= 1


def solve_normal_equations(
    problem: Problem,
) -> tuple[tuple[Factor, Conditioning], tuple[Estimate, Sizes]]:
    """One pass over the rows, then Cholesky. The caller judges the result."""
    data = problem.replace(ridge=None)  # Penalties alone do not multiply the passes.
    block = FUSED_ROWS if gram.is_fused(data.X, data.Y) else PRODUCT_ROWS
    shift, level = _sample_means(data) if problem.intercept else (None, None)
    if gram.is_tabulated(data.X, data.design_batch):
        if shift is not None:
            shift = common_shift(shift, data.X.shape[:-2])
        moments, nobs = map_problems(_tabulated_moments, data, shift, level)
    elif gram.is_fused(data.X, data.Y) or _is_plain(data):
        moments, nobs = sum_rows(_moments, data, shift, level, block=block)
    else:
        moments, nobs = map_problems(
            lambda *tile: sum_rows(_moments, *tile, block=block), data, shift, level
        )
    return solve_moments(moments, shift, level, nobs, problem.ridge, problem.cutoff)


def _is_plain(problem: Problem) -> bool:
    """Whether X enters the product as it stands, with no altered copy to keep small."""
    return problem.weights is None and problem.drop is Drop.NOTHING and not problem.intercept


def _sample_means(problem: Problem) -> tuple[Array, Array]:
    """Rough means of X and Y. A poor choice costs a repair, never accuracy."""
    n = problem.X.shape[-2]
    samples = min(n, SHIFT_SAMPLES)
    picked = slice(n // samples // 2, None, n // samples)
    weights = None if problem.weights is None else problem.weights[..., picked]
    X, Y, w = problem.replace(
        X=problem.X[..., picked, :], Y=problem.Y[..., picked, :], weights=weights
    ).rows()
    w = jnp.ones_like(X[..., 0]) if w is None else w
    share = w / nonzero(w.sum(-1, keepdims=True))
    return vecmat(share, X), vecmat(share, Y)


def _moments(rows: Problem, shift: Array | None, level: Array | None) -> tuple[gram.Moments, Array]:
    X, Y, w = rows.rows(shift, level)
    return gram.moments(X, Y, _poison_negative(w), rows.intercept), count_rows(w, X)


def _poison_negative(w: Array | None) -> Array | None:
    return None if w is None else jnp.where(w < 0, jnp.nan, w)


def _tabulated_moments(
    tile: Problem, shift: Array | None, level: Array | None
) -> tuple[gram.Moments, Array]:
    def block_moments(
        rows: Problem, shift: Array | None, level: Array | None
    ) -> tuple[gram.Moments, Array]:
        _, Y, w = rows.rows(shift, level)
        assert w is not None
        X = rows.X if shift is None else rows.X - shift[..., None, :]
        # A bad row of the shared X must fail only the problems in which it counts.
        bad = ~jnp.isfinite(X * X).all(-1)
        poisoned = jnp.where((w < 0) | (bad & (w != 0)), jnp.nan, w)
        X = jnp.where(bad[..., None], 0, X)
        return gram.tabulated_moments(X, Y, poisoned, rows.intercept), count_rows(w, X)

    return sum_rows(block_moments, tile, shift, level, block=PRODUCT_ROWS)


def solve_moments(
    moments: gram.Moments,
    shift: Array | None,
    level: Array | None,
    nobs: Array,
    ridge: Array | None,
    cutoff: float,
) -> tuple[tuple[Factor, Conditioning], tuple[Estimate, Sizes]]:
    """Solve from the moments of `[X − shift, Y − level]`, with an intercept if there is a shift."""
    G, xy, yy = moments.xx, moments.xy, moments.yy
    p, info = G.shape[-1], jnp.finfo(G.dtype)
    if ridge is not None:
        ridge = jnp.broadcast_to(ridge, (*ridge.shape[:-1], p))
        G += diagonal_matrix(jnp.where(ridge < 0, jnp.nan, ridge))
    summed = jnp.diagonal(G, axis1=-2, axis2=-1)
    offset, unit, mean = None, None, None
    if shift is not None and level is not None:
        assert moments.x is not None and moments.y is not None and moments.weight is not None
        offset, rise = (first / moments.weight[..., None] for first in (moments.x, moments.y))
        G -= moments.x[..., None] * offset[..., None, :]
        xy -= moments.y[..., None] * offset[..., None, :]
        yy = jnp.maximum(yy - moments.y * rise, 0)
        unit, level = jnp.sqrt(moments.weight), level + rise
        mean = unit[..., None] * (shift + offset)
    centred = jnp.diagonal(G, axis1=-2, axis2=-1)

    # Cholesky is invariant to the scaling of columns, so only the error estimate needs it.
    root = inverse_cholesky(G)
    whitened = vecmat(xy, root[..., None, :, :])
    coef = matvec(root[..., None, :, :], whitened)
    rss = yy - dot(whitened, whitened)
    if ridge is not None:
        rss -= dot(ridge[..., None, :] * coef, coef)

    def in_range(squares: Array) -> Array:
        return (squares > info.tiny / info.eps**2) & (squares < info.max * info.eps**2)

    variance = dot(root, root)
    scale = column_scale(jnp.sqrt(centred), mean)
    sound = in_range(summed).all(-1) & surely_full_rank(variance * scale * scale, cutoff)
    # For unit columns Σ(λ + 1/λ − 2) = trace(G⁻¹) − p, and no term of that sum is negative.
    worst = jnp.where(sound, jnp.maximum(dot(variance, summed) - p, 0) + 2, jnp.inf)
    conditioning = Conditioning(worst, (variance * centred).max(-1), (summed / centred).max(-1))

    def length(squares: Array) -> Array:
        return jnp.sqrt(dot(coef * squares[..., None, :], coef))

    terms = jnp.where(in_range(moments.yy), length(summed) + jnp.sqrt(moments.yy), jnp.nan)
    intercept = None
    if shift is not None and level is not None and offset is not None:
        intercept = level - dot((shift + offset)[..., None, :], coef)
    batch = worst.shape
    factor = Factor(
        root=root,
        rank=jnp.full(batch, p, jnp.int32),
        cond=condition(variance * centred),
        nobs=nobs,
        identified=jnp.ones((*batch, p + (shift is not None)), bool),
        shift=shift,
        offset=offset,
        unit=unit,
    )
    residual, total = jnp.broadcast_arrays(jnp.sqrt(jnp.maximum(rss, 0)), jnp.sqrt(yy))
    estimate = Estimate(coef, intercept, level, residual, total, jnp.zeros(rss.shape, jnp.int32))
    return (factor, conditioning), (estimate, Sizes(terms, length(centred)))


def newton_step(problem: Problem, factor: Factor, estimate: Estimate) -> Estimate:
    """Refine once from the true residuals, in working precision and with the same factor."""

    def gradient(
        rows: Problem, shift: Array | None, level: Array | None, coef: Array, base: Array
    ) -> tuple[Array, Array, Array]:
        X, Y, w = rows.rows(shift, level)
        X = X[..., None, :, :]
        r = Y.mT - matvec(X, coef)
        if rows.intercept:
            r += base[..., None]
        weighted = r if w is None else r * w[..., None, :]
        total, squares = sums([weighted, weighted * r])
        return fused_vecmat(weighted, X), total, squares

    assert factor.root is not None
    root, coef, level = factor.root[..., None, :, :], estimate.coef, estimate.level
    offset = jnp.zeros_like(coef) if factor.offset is None else factor.offset[..., None, :]
    g, total, squares = sum_rows(
        gradient, problem, factor.shift, level, coef, dot(offset, coef), block=PRODUCT_ROWS
    )
    ridge = problem.ridge
    if ridge is not None:
        g -= ridge[..., None, :] * coef
    lift = jnp.zeros_like(total)
    if factor.unit is not None:
        g -= offset * total[..., None]
        lift = total / factor.unit[..., None]
    whitened = vecmat(g, root)
    change = matvec(root, whitened)
    moved = jnp.sqrt(dot(whitened, whitened) + lift * lift)
    rss = rss_after_step(squares, moved, coef, change, ridge)
    estimate = estimate._replace(coef=coef + change, residual=jnp.sqrt(rss))
    if factor.shift is None or factor.unit is None or level is None:
        return estimate
    level += lift / factor.unit[..., None]
    intercept = level - dot(factor.shift[..., None, :] + offset, estimate.coef)
    return estimate._replace(level=level, intercept=intercept)
