"""The normal equations, with an estimate of the error that they have made."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._kernels import blocks, gram
from .._kernels.products import (
    diagonal,
    diagonal_matrix,
    dot,
    fused_vecmat,
    matvec,
    nonzero,
    sums,
    vecmat,
)
from .._status import Status
from .precise import rss_after_step
from .problem import (
    DEFAULT_RCOND_IN_EPS,
    Drop,
    Estimate,
    Factor,
    Problem,
    Solved,
    count_rows,
    status_where,
)
from .rank import condition, surely_full_rank
from .scaling import common_shift, survey
from .tiling import TILE_BYTES, map_problems, map_tiles, sum_rows

# Rows summed one after another. Equal terms bias the rounding, by up to a quarter of this in eps.
FUSED_ROWS = 256
# The same for a library's matrix product, which splits its own sums.
PRODUCT_ROWS = 2048
# Rows whose mean is subtracted before summing: enough to land within the spread of the data.
SHIFT_SAMPLES = 4
# The promise: an error under eps·((PROMISE + 10κ)‖z‖ + 10κ²‖r‖).
PROMISE = 1000
# The error of an entry of the scaled Gram matrix, in eps.
GRAM_ERROR = 4
# The arrays of about p × p numbers that one problem keeps alive at once.
WORKSPACE_MATRICES = 2
# The workspace of fused loops is still recycled by the allocator at this many tiles.
UNTILED_TILES = 8


class Conditioning(NamedTuple):
    """How far the scaled Gram matrix, as it was summed, magnifies its rounding."""

    worst: Array  # [...]: bounds the inverse's largest eigenvalue; not finite if the factor failed
    least: Array  # [...]: κ² is at least this
    shift_loss: Array  # [...]: the largest ratio of a summed square to the centred one
    reach: Array | None  # [...]: how far the intercept moves for a unit change in y


class Sizes(NamedTuple):
    """The lengths that rounding errors are measured against, for each target."""

    terms: Array  # [..., k]: of the scaled coefficients and y, as they were summed
    scaled_coef: Array  # [..., k]: of the coefficients of the centred, unit columns
    weakest: Array  # [..., k]: of the least change in y that would erase some coefficient
    cancelled: Array | None  # [..., k]: of the terms whose difference is the intercept


@dataclasses.dataclass(frozen=True)
class Cholesky:
    """Cholesky on the scaled Gram matrix. It reads X once, but squares the condition number.

    It says `ILL_CONDITIONED` where it may have lost half the digits; `"auto"` repairs those.
    """

    def solve(self, problem: Problem) -> Solved:
        factor, estimate = map_tiles(lambda _, tile: _solve_tile(tile), tile_size(problem), problem)
        suspect = estimate.status == Status.ILL_CONDITIONED.value
        invalid = lax.cond(
            suspect.any(),
            lambda: map_problems(lambda tile: survey(tile).invalid, problem),
            lambda: jnp.zeros_like(suspect),
        )
        verdict = status_where(
            (factor.nobs[..., None] < problem.min_obs, Status.TOO_FEW_ROWS),
            (invalid, Status.INVALID_DATA),
        )
        return factor, estimate._replace(status=jnp.maximum(estimate.status, verdict))


def _solve_tile(problem: Problem) -> Solved:
    (factor, conditioning), (estimate, sizes) = solve_normal_equations(problem)
    error = GRAM_ERROR * problem.eps * amplification(problem, conditioning) * sizes.terms
    allowed = problem.eps**0.5 * sizes.scaled_coef
    allowed += 10 * problem.eps * conditioning.least[..., None] * estimate.residual
    trusted = (error <= allowed) & is_refinable(problem, conditioning)
    if problem.statistics:  # The residual's length from the moments has only half its digits.
        refined = map_problems(newton_step, problem, factor, estimate)
        estimate = estimate._replace(residual=refined.residual)
    return factor, estimate._replace(status=status_where((~trusted, Status.ILL_CONDITIONED)))


def tile_size(problem: Problem) -> int:
    """How many problems `solve_normal_equations` should be given at once.

    Touching fresh memory costs more than the arithmetic, so a tile's workspace is kept small.
    """
    X, Y = problem.X, problem.Y
    (n, p), k = X.shape[-2:], Y.shape[-1]
    workspace, data = WORKSPACE_MATRICES * (p + 1) * (p + k), n * (p + k)
    budget = TILE_BYTES // X.dtype.itemsize
    if gram.is_tabulated(X, problem.replace(ridge=None).design_batch):
        return budget // (workspace + n * (1 + k))
    altered = problem.weights is not None or problem.drop is not Drop.NOTHING or problem.intercept
    in_place = n <= FUSED_ROWS if gram.is_fused(X, Y) else n <= PRODUCT_ROWS and not altered
    if in_place and gram.is_one_pass(X, Y, problem.intercept):
        return budget // workspace
    # Cutting tiles copies X, which is worth avoiding if the whole workspace is small.
    count = math.prod(problem.batch)
    if in_place and count * workspace <= budget * (UNTILED_TILES if gram.is_fused(X, Y) else 1):
        return count
    return budget // (workspace + data)


def amplification(problem: Problem, conditioning: Conditioning) -> Array:
    """`[..., 1]`: about the Frobenius norm of the scaled inverse Gram matrix."""
    return conditioning.worst[..., None] + math.sqrt(problem.X.shape[-1])


def in_range(squares: Array) -> Array:
    """Whether sums of squares are clear of overflow, and of the digits lost near underflow."""
    info = jnp.finfo(squares.dtype)
    return (squares > info.tiny / info.eps**2) & (squares < info.max * info.eps**2)


def is_refinable(problem: Problem, conditioning: Conditioning) -> Array:
    """`[..., 1]`: whether the factor has half its digits, so that one Newton step has them all."""
    return GRAM_ERROR * conditioning.worst[..., None] * problem.eps**0.5 <= 1


def solve_normal_equations(
    problem: Problem,
) -> tuple[tuple[Factor, Conditioning], tuple[Estimate, Sizes]]:
    """One pass over the rows, then Cholesky. The caller judges the result."""
    return solve_moments(*sum_moments(problem), problem.ridge, problem.cutoff)


def sum_moments(problem: Problem) -> tuple[gram.Moments, Array | None, Array | None, Array]:
    """The moments of `[X − shift, Y − level]`, then the shift, the level and the row count."""
    data = problem.replace(ridge=None)  # Penalties alone do not multiply the passes.
    shift, level = sample_means(data) if problem.intercept else (None, None)
    if gram.is_tabulated(data.X, data.design_batch):
        shift = None if shift is None else common_shift(shift, data.X.shape[:-2])
        moments, nobs = sum_rows(_tabulated_moments, data, shift, level, block=PRODUCT_ROWS)
    else:
        moments, nobs = shifted_moments(data, shift, level)
    return moments, shift, level, nobs


def shifted_moments(
    problem: Problem, shift: Array | None, level: Array | None
) -> tuple[gram.Moments, Array]:
    """The moments of `[X − shift, Y − level]`, and the row count. Both add up over rows."""
    block = FUSED_ROWS if gram.is_fused(problem.X, problem.Y) else PRODUCT_ROWS
    return sum_rows(_moments, problem, shift, level, block=block)


def sample_means(problem: Problem, count: int = SHIFT_SAMPLES) -> tuple[Array, Array]:
    """Rough means of X and Y. A poor choice costs a repair, never accuracy."""
    n = problem.X.shape[-2]
    samples = min(n, count)
    picked = slice(n // samples // 2, None, n // samples)
    weights = None if problem.weights is None else problem.weights[..., picked]
    X, Y, w = problem.replace(
        X=problem.X[..., picked, :], Y=problem.Y[..., picked, :], weights=weights
    ).rows()
    w = jnp.ones_like(X[..., 0]) if w is None else w
    share = w / nonzero(dot(w, jnp.ones_like(w))[..., None])
    return vecmat(share, X), vecmat(share, Y)


def _moments(rows: Problem, shift: Array | None, level: Array | None) -> tuple[gram.Moments, Array]:
    X, Y, w = rows.rows(shift, level)
    return gram.moments(X, Y, _poison_negative(w), rows.intercept), count_rows(w, X)


def _poison_negative(w: Array | None) -> Array | None:
    return None if w is None else jnp.where(w < 0, jnp.nan, w)


def _tabulated_moments(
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


def solve_moments(
    moments: gram.Moments,
    shift: Array | None,
    level: Array | None,
    nobs: Array,
    ridge: Array | None,
    cutoff: float,
) -> tuple[tuple[Factor, Conditioning], tuple[Estimate, Sizes]]:
    """Solve from the moments of `[X − shift, Y − level]`, with an intercept if there is a shift."""
    G, xy, x = gram.in_blocks(moments)
    G, yy, side = dict(G), moments.yy, len(xy)
    p = side * xy[0].shape[-1]
    if ridge is not None:
        ridge = jnp.broadcast_to(jnp.where(ridge < 0, jnp.nan, ridge), (*ridge.shape[:-1], p))
        for j, block in enumerate(blocks.cut(ridge, side)):
            G[j, j] += diagonal_matrix(block)
    summed = [diagonal(G[j, j]) for j in range(side)]
    offset, mean, unit = None, None, None
    if shift is not None and level is not None:
        assert x is not None and moments.y is not None and moments.weight is not None
        share = 1 / moments.weight[..., None]
        offset, rise = [block * share for block in x], moments.y * share
        G = {
            (i, j): block - x[i][..., None] * offset[j][..., None, :] for (i, j), block in G.items()
        }
        xy = [b - moments.y[..., None] * o[..., None, :] for b, o in zip(xy, offset, strict=True)]
        yy, level = jnp.maximum(yy - moments.y * rise, 0), level + rise
        mean, unit = list(map(jnp.add, blocks.cut(shift, side), offset)), jnp.sqrt(moments.weight)
    centred = [diagonal(G[j, j]) for j in range(side)]

    # Cholesky is invariant to the scaling of columns, so only the error estimate needs it.
    root = blocks.Root.of(G)
    whitened, variance = root.whiten(xy), root.variance()
    coef = root.apply(whitened)

    def by_target(v: blocks.Vector) -> blocks.Vector:
        return [block[..., None, :] for block in v]

    def squared_length(squares: blocks.Vector) -> Array:
        return blocks.inner(map(jnp.multiply, coef, by_target(squares)), coef)

    rss = yy - blocks.inner(whitened, whitened)
    if ridge is not None:
        rss -= squared_length(blocks.cut(ridge, side))
    trace = judged = blocks.inner(variance, centred)
    least = blocks.largest(map(jnp.multiply, variance, centred))
    intercept, reach, cancelled, shift_loss = None, None, None, jnp.ones_like(trace)
    if mean is not None and unit is not None and level is not None:
        lost = [unit[..., None] * block / DEFAULT_RCOND_IN_EPS for block in mean]
        judged += blocks.inner(map(jnp.multiply, variance, lost), lost)  # See `column_scale`.
        shift_loss = blocks.largest(map(jnp.divide, summed, centred))
        mean = by_target(mean)
        leverage = root.whiten(mean)
        reach = jnp.sqrt(blocks.inner(leverage, leverage)[..., 0] + share[..., 0])
        intercept = level - blocks.inner(mean, coef)
        cancelled = jnp.abs(level) + blocks.inner(map(jnp.abs, mean), map(jnp.abs, coef))

    sound = blocks.every(map(in_range, summed)) & surely_full_rank(judged, p, cutoff)
    # For unit columns Σ(λ + 1/λ − 2) = trace(G⁻¹) − p, and no term of that sum is negative.
    worst = jnp.where(sound, jnp.maximum(blocks.inner(variance, summed) - p, 0) + 2, jnp.inf)
    terms = jnp.sqrt(squared_length(summed)) + jnp.sqrt(moments.yy)
    signals = (-c / v * c for c, v in zip(coef, by_target(variance), strict=True))
    sizes = Sizes(
        terms=jnp.where(in_range(moments.yy), terms, jnp.nan),
        scaled_coef=jnp.sqrt(squared_length(centred)),
        weakest=jnp.sqrt(-blocks.largest(signals)),
        cancelled=cancelled,
    )
    factor = Factor(
        root=root.joined(),
        rank=jnp.full(worst.shape, p, jnp.int32),
        cond=condition(trace, least, p),
        nobs=nobs,
        identified=jnp.ones((*worst.shape, p + (shift is not None)), bool),
        shift=shift,
        offset=None if offset is None else blocks.join(offset),
        unit=unit,
    )
    residual, total = jnp.broadcast_arrays(jnp.sqrt(jnp.maximum(rss, 0)), jnp.sqrt(yy))
    status = jnp.zeros(rss.shape, jnp.int32)
    estimate = Estimate(blocks.join(coef), intercept, level, residual, total, status)
    return (factor, Conditioning(worst, least, shift_loss, reach)), (estimate, sizes)


def newton_step(problem: Problem, factor: Factor, estimate: Estimate) -> Estimate:
    """Refine once from the true residuals, in working precision and with the same factor."""
    return take_step(problem.ridge, factor, estimate, residual_sums(problem, factor, estimate))


def residual_sums(problem: Problem, factor: Factor, estimate: Estimate) -> tuple[Array, ...]:
    """`(X − shift)ᵀ W r`, `Σ w r` and `Σ w r²` for the residuals r of `estimate`."""

    def gradient(
        rows: Problem, shift: Array | None, level: Array | None, coef: Array, base: Array
    ) -> tuple[Array, Array, Array]:
        X, Y, w = rows.rows(shift, level)
        X = X[..., None, :, :]
        r = Y.mT - matvec(X, coef)
        if rows.intercept:
            r += base[..., None]
        weighted = r if w is None else r * w[..., None, :]
        balance, squares = sums([weighted, weighted * r])
        return fused_vecmat(weighted, X), balance, squares

    coef, offset = estimate.coef, factor.offset
    base = dot(jnp.zeros_like(coef) if offset is None else offset[..., None, :], coef)
    return sum_rows(gradient, problem, factor.shift, estimate.level, coef, base, block=PRODUCT_ROWS)


def take_step(
    ridge: Array | None, factor: Factor, estimate: Estimate, residuals: tuple[Array, ...]
) -> Estimate:
    """The Newton step that `residual_sums` call for."""
    assert factor.root is not None
    root, coef, level = factor.root[..., None, :, :], estimate.coef, estimate.level
    offset = jnp.zeros_like(coef) if factor.offset is None else factor.offset[..., None, :]
    g, balance, squares = residuals
    if ridge is not None:
        g -= ridge[..., None, :] * coef
    lift = jnp.zeros_like(balance)
    if factor.unit is not None:
        g -= offset * balance[..., None]
        lift = balance / factor.unit[..., None]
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
