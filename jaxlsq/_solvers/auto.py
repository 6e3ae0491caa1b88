"""The ladder: solve every problem the fast way, estimate its error, and repair where needed.

1. The normal equations, in one pass over the data.
2. One Newton step from the true residuals, with the same factor.
3. QR, the SVD of its triangle where the rank is in doubt, and refinement in doubled precision.

Between rungs, NOT_CONVERGED marks a problem for the second and ILL_CONDITIONED for the third.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._kernels.products import dot
from .._status import Status
from . import wide
from .cholesky import (
    GRAM_ERROR,
    PROMISE,
    Conditioning,
    Sizes,
    amplification,
    is_refinable,
    residual_sums,
    solve_normal_equations,
    take_step,
    tile_size,
)
from .precise import Precise
from .problem import Estimate, Factor, Problem, Solved, status_where
from .tiling import map_problems, map_tiles, repair

# The estimated relative error of each coefficient that the first rung may leave, in eps.
FIRST_RUNG_ERROR = 2**13
# The same for the second, whose failure costs far more: nine digits, or three in float32.
SECOND_RUNG_ERROR = {8: 2.0**-31, 4: 2.0**-10}
# Beyond this the first rung is refined even where a large residual would excuse its error.
MAX_AMPLIFICATION = 128
# The second rung inherits the shift, so it may not have inflated the columns by more than this.
MAX_SHIFT_LOSS = 64
# Rounding errors are taken to average out only over more rows than this.
AVERAGED_ROWS = 32
# The second rung is cheap, so it can take more of the batch at once than the third.
SECOND_RUNG_SHARE = 1 / 16
# The third rung stops once its error is this many eps, which saves most problems a step.
THIRD_RUNG_ERROR = 16

Designs = tuple[Factor, Conditioning]
Targets = tuple[Estimate, Sizes]


@dataclasses.dataclass(frozen=True)
class Auto:
    """The default: as fast as the normal equations where they are safe, and as safe as the SVD."""

    def solve(self, problem: Problem) -> Solved:
        precise = Precise(THIRD_RUNG_ERROR)
        if wide.suits(problem):
            factor, estimate = map_problems(wide.solve_by_rows, problem)
        elif problem.X.shape[-2] < problem.X.shape[-1] and problem.ridge is None:
            return precise.solve(problem)
        else:
            rungs = functools.partial(_first_two_rungs, problem)
            factor, estimate = map_tiles(rungs, tile_size(problem), problem)

        def third_rung(tile: Problem, *_: Any) -> Solved:
            solved = precise.solve_tile(tile)
            return solved if factor.root is not None else (solved[0]._replace(root=None), solved[1])

        flagged = estimate.status == Status.ILL_CONDITIONED.value
        return repair(third_rung, problem, (factor, estimate), flagged)


@dataclasses.dataclass(frozen=True)
class FirstRungs:
    """The first two rungs for every problem, leaving ILL_CONDITIONED where the third is needed.

    It compiles several times faster than `Auto`, for a caller that can look at the status.
    """

    def solve(self, problem: Problem) -> Solved:
        designs, targets = _first_rung(problem)
        return designs[0], _second_rung(problem, designs, targets)


def _first_two_rungs(problem: Problem, start: Array, tile: Problem) -> Solved:
    """The first rung for a tile of `problem`, and the second for those of it that need one."""
    (factor, conditioning), (estimate, sizes) = _first_rung(tile)
    flagged = estimate.status == Status.NOT_CONVERGED.value
    _, estimate = repair(
        lambda part, state, given: (None, _second_rung(part, given[0], (state[1], given[1]))),
        problem,
        (None, estimate),
        jnp.broadcast_to(flagged, (*tile.batch, flagged.shape[-1])),
        given=((factor, conditioning), sizes),
        share=SECOND_RUNG_SHARE,
        start=start,
    )
    return factor, estimate


def _first_rung(problem: Problem) -> tuple[Designs, Targets]:
    return judge(problem, *solve_normal_equations(problem))


def judge(problem: Problem, designs: Designs, targets: Targets) -> tuple[Designs, Targets]:
    """Mark which rung each solution of the normal equations needs. It reads no row of `problem`."""
    (factor, conditioning), (estimate, sizes) = designs, targets
    gain, residual = amplification(problem, conditioning), estimate.residual
    promised = PROMISE * sizes.scaled_coef + 10 * conditioning.least[..., None] * residual
    done = GRAM_ERROR * gain * sizes.terms / 2 <= promised
    done &= conditioning.worst[..., None] <= MAX_AMPLIFICATION

    # Digits of a coefficient far below its standard error are not worth a second pass.
    scatter = residual / jnp.sqrt(factor.nobs.astype(residual.dtype))[..., None]
    noise = jnp.sqrt(conditioning.worst)[..., None] * sizes.terms
    done &= noise <= FIRST_RUNG_ERROR * jnp.maximum(sizes.weakest, scatter)
    if problem.intercept:
        signal, extra = _intercept_signal(conditioning, estimate, sizes)
        done &= noise + extra <= FIRST_RUNG_ERROR * jnp.maximum(signal, scatter)
    if problem.statistics:  # The residual sum of squares came from a subtraction.
        done &= jnp.square(sizes.terms / residual) <= FIRST_RUNG_ERROR

    hopeful = is_refinable(problem, conditioning) & jnp.isfinite(sizes.terms)
    status = status_where((~done, Status.NOT_CONVERGED))
    status = jnp.where(hopeful, status, Status.ILL_CONDITIONED.value)
    too_few = hopeful & (factor.nobs[..., None] < problem.min_obs)
    status = jnp.where(too_few, Status.TOO_FEW_ROWS.value, status)
    return (factor, conditioning), (estimate._replace(status=status), sizes)


def _second_rung(problem: Problem, designs: Designs, targets: Targets) -> Estimate:
    return judge_step(problem, designs, targets, residual_sums(problem, designs[0], targets[0]))


def judge_step(
    problem: Problem, designs: Designs, targets: Targets, residuals: tuple[Array, ...]
) -> Estimate:
    """Take the second rung's step, and mark where it falls short. It reads no row of `problem`."""
    (factor, conditioning), (before, sizes) = designs, targets
    estimate = take_step(problem.ridge, factor, before, residuals)
    worst, eps = conditioning.worst[..., None], problem.eps
    tolerance = SECOND_RUNG_ERROR[problem.X.dtype.itemsize] / eps
    noise = sizes.terms + jnp.sqrt(worst) * estimate.residual

    done = sizes.terms <= MAX_SHIFT_LOSS * (sizes.scaled_coef + estimate.residual)
    done &= conditioning.shift_loss[..., None] <= MAX_SHIFT_LOSS

    def is_known(signal: Array, error: Array) -> Array:
        # A number that the rounding of y alone could erase has no digits to find.
        return (error <= tolerance * signal) | (signal <= eps * sizes.terms)

    # Among many well-conditioned columns some coefficient is always small. There the rounding of
    # each residual averages out, and digits far below the standard error are not worth a QR.
    rows = factor.nobs.astype(noise.dtype)[..., None]
    benign = worst <= MAX_AMPLIFICATION
    averaged = noise * jnp.where(benign, jnp.sqrt(jnp.minimum(AVERAGED_ROWS / rows, 1)), 1)
    scatter = jnp.where(benign, estimate.residual / jnp.sqrt(rows), 0)

    assert factor.root is not None
    signals = jnp.abs(estimate.coef) / jnp.sqrt(dot(factor.root, factor.root))[..., None, :]
    known = jax.vmap(is_known, (-1, None), -1)(signals, averaged).all(-1)
    done &= known | (averaged <= tolerance * scatter)
    if problem.intercept:
        signal, extra = _intercept_signal(conditioning, estimate, sizes)
        done &= is_known(signal, averaged + extra) | (averaged + extra <= tolerance * scatter)
    if problem.statistics:
        done &= is_known(estimate.residual, sizes.terms)

    refined = (before.status == Status.OK.value) | (before.status == Status.NOT_CONVERGED.value)
    verdict = status_where((~done & (before.status != Status.OK.value), Status.ILL_CONDITIONED))
    status = jnp.where(refined, verdict, before.status)
    return estimate._replace(status=status)


def _intercept_signal(
    conditioning: Conditioning, estimate: Estimate, sizes: Sizes
) -> tuple[Array, Array]:
    """The least change in y that would erase the intercept, and the like for the terms in it."""
    assert conditioning.reach is not None
    assert estimate.intercept is not None and sizes.cancelled is not None
    reach = conditioning.reach[..., None]
    return jnp.abs(estimate.intercept) / reach, sizes.cancelled / reach
