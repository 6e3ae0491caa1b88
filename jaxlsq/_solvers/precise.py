"""QR, then refinement from residuals in doubled precision."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._kernels.doubled import Doubled
from .._kernels.products import dot, matvec, nonzero, vecmat
from .problem import Estimate, Factor, Problem, Solved
from .qr import solve_scaled
from .scaling import Frame, survey
from .tiling import map_blocks, map_rows

# Even at the rank cutoff each step gains about a digit.
MAX_STEPS = 16
# A step multiplies the error in the fitted values by at most this many times κ·eps.
CONTRACTION = 8
# Rows in one block of doubled sums, whose error is this many times eps².
BLOCK_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class Precise:
    """The exact solution of the given floating-point problem, rounded. The slowest direct method.

    `slack` is the relative error, in eps, at which a coefficient needs no further step.
    """

    slack: float = 0.25

    def solve(self, problem: Problem) -> Solved:
        return map_blocks(self.solve_tile, problem)

    def solve_tile(self, tile: Problem) -> Solved:
        frame = survey(tile)
        factor, estimate = solve_scaled(tile, frame)
        return frame.unscale(tile, factor, _refine(tile, frame, factor, estimate, self.slack))


class _State(NamedTuple):
    steps: Array
    coef: Doubled  # [..., k, p]
    intercept: Doubled  # [..., k]
    rss: Array  # [..., k]
    last: Array  # [..., k]: how far the last step moved the fitted values
    active: Array  # [..., k]


def _gradient(
    rows: Problem, frame: Frame, coef: Doubled, intercept: Doubled
) -> tuple[Doubled, Doubled, Doubled]:
    """`Xᵀ W r`, `Σ w r` and `Σ w r²` for `r = y − intercept − X coef`."""
    scaled = frame.scale(rows)
    X, w = scaled.X[..., None, :, :], scaled.weights
    r = coef.at(..., None, slice(None)).times(-X).sum(-1).plus(Doubled.of(scaled.Y.mT))
    r = r.plus(Doubled(-intercept.hi, -intercept.lo).at(..., None)).normalised()
    weighted = r if w is None else r.times(w[..., None, :])
    squares = Doubled.of(weighted.hi * r.hi)
    return weighted.at(..., None).times(X).sum(-2), weighted.sum(-1), squares.sum(-1)


def _refine(
    problem: Problem, frame: Frame, factor: Factor, estimate: Estimate, slack: float
) -> Estimate:
    """Iterate `coef += G⁺ Xᵀ W r`, with `G⁺` from the QR factor and all else in doubled precision.

    The factor is exact for a matrix within eps of X, so the error in the fitted values shrinks by
    κ·eps a step, not κ²·eps. Holding `coef` doubled keeps its rounding from feeding that error.
    """
    assert factor.root is not None
    root, ridge, eps = factor.root[..., None, :, :], frame.penalty(problem), problem.eps
    reach = jnp.sqrt(dot(root, root))  # how far each coefficient can move for a unit of fit
    # Scaled columns hold entries under 2, which bounds their lengths, and so κ.
    length = 2 * jnp.sqrt(frame.nobs.astype(root.dtype) + 1)[..., None]
    kappa = length * jnp.sqrt(dot(reach, reach))
    if factor.cond is not None:
        kappa = jnp.minimum(kappa, factor.cond[..., None] * root.shape[-2] ** 0.5)
    contraction = jnp.minimum(CONTRACTION * eps * kappa, 1)

    def step(state: _State) -> _State:
        parts = map_rows(_gradient, problem, frame, state.coef, state.intercept, block=BLOCK_ROWS)
        gradient, total, squares = (part.sum(0) for part in parts)
        if ridge is not None:
            gradient = gradient.plus(state.coef.times(-ridge[..., None, :]))
        if factor.shift is None or factor.offset is None or factor.unit is None:
            mean, unit, lift = (
                jnp.zeros_like(reach),
                jnp.ones_like(kappa),
                jnp.zeros_like(state.rss),
            )
        else:
            shift, offset = factor.shift[..., None, :], factor.offset[..., None, :]
            for centre in (shift, offset):
                gradient = gradient.plus(total.at(..., None).times(-centre))
            mean, unit = shift + offset, nonzero(factor.unit)[..., None]
            lift = total.rounded() / unit
        whitened = vecmat(gradient.rounded(), root)
        change = matvec(root, whitened)
        moved = jnp.sqrt(dot(whitened, whitened) + lift * lift)
        take = state.active & (moved < state.last)

        change = jnp.where(take[..., None], change, 0)
        coef = state.coef.plus(Doubled.of(change)).normalised()
        intercept = state.intercept.plus(Doubled.of(jnp.where(take, lift / unit, 0)))
        intercept = intercept.plus(Doubled.of(change).times(-mean).sum(-1)).normalised()
        rss = rss_after_step(squares.rounded(), moved, state.coef.hi, change, ridge)

        left = contraction * moved
        settled = (left[..., None] * reach <= slack * eps * jnp.abs(coef.hi)).all(-1)
        if problem.intercept:
            leverage = vecmat(mean, root)
            spread = jnp.sqrt(dot(leverage, leverage)) + 1 / unit
            settled &= left * spread <= slack * eps * jnp.abs(intercept.hi)
        # A coefficient that is exactly zero has no relative error to meet.
        settled |= left <= eps**2 * estimate.total
        rss = jnp.where(take, rss, state.rss)
        return _State(state.steps + 1, coef, intercept, rss, moved, take & ~settled)

    rss = jnp.square(estimate.residual)
    start = _State(
        steps=jnp.int32(0),
        coef=Doubled.of(estimate.coef),
        intercept=Doubled.of(
            jnp.zeros_like(rss) if estimate.intercept is None else estimate.intercept
        ),
        rss=rss,
        last=jnp.full_like(rss, jnp.inf),
        active=jnp.broadcast_to(~frame.invalid, rss.shape),
    )
    end = lax.while_loop(lambda s: (s.steps < MAX_STEPS) & s.active.any(), step, start)
    return estimate._replace(
        coef=end.coef.hi,
        intercept=end.intercept.hi if problem.intercept else None,
        residual=jnp.sqrt(end.rss),
    )


def rss_after_step(
    rss: Array, moved: Array, coef: Array, change: Array, ridge: Array | None
) -> Array:
    """The residual sum of squares after a Newton step, which lowers the objective by `moved²`."""
    rss -= moved * moved
    if ridge is not None:
        rss -= dot(ridge[..., None, :] * change, 2 * coef + change)
    return jnp.maximum(rss, 0)
