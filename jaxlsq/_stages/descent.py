"""The search of the third rung: a descent from face to face, on the triangle of `[X y]`.

It starts from a feasible point and stays feasible. Each step heads for the minimum of its face, and
holds the first coefficient that meets an edge on the way. At a minimum it frees the one that gains
most. The objective never rises, and where it stands still Bland's rule chooses, so no face recurs.

A column is freed only if it gains more than rounding, so the free ones stay independent however
collinear or wide X is. Only the lasso can gain along a null direction, and that ends at an edge.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, choose, namespace, nonzero, only
from .._kernels.factorisations import solve_upper
from .._kernels.products import dot, matvec, norm, vecmat
from .._kernels.selection import first
from .._kernels.settling import settle
from .._status import Status
from .faces import Framed, Problem, most_rank
from .feasibility import feasible_point
from .solved import status_where

# It seldom takes three steps for each coefficient, but rounding can make a face recur. So after
# each `PATIENCE` of them one more eps counts as rounding, and after `MAX_STEPS` it gives up.
PATIENCE, MAX_STEPS = 4, 32
# The rounding of a gradient, in eps of its terms.
NOISE = 4
# A held coefficient is tied with the free ones if moving it costs under so many cutoffs.
TIE = 8


class _Descent(NamedTuple):
    coef: Array  # [..., p]
    signs: Array  # [..., p]
    entered: Array  # [..., p]: the coefficient that was freed last
    barred: Array  # [..., p]: those that were freed in vain since the point last moved
    moving: Array  # [..., p]: the free coefficients that are not pinned
    tied: Array  # [..., p]: the signs of held ones that could move at no cost
    has_stalled: Array  # [...]: whether the last edge was met without moving
    steps: Array  # [...]; negative at the optimum
    going: Array


class _Minimum(NamedTuple):
    """That of a face. If the face is singular, it lies far out along the null direction."""

    framed: Framed
    coef: Array  # [..., p]
    signs: Array  # [..., p]: with any held coefficient that has had to become basic
    residual: Array  # [..., rows of K]
    size: Array  # [..., 1]: m = ‖y‖ + ‖z‖, with the terms that cancel in z
    is_singular: Array  # [...]


def optimum(problem: Problem, going: Array) -> tuple[Array, Array, Array]:
    """The coefficients, the signs of the face that decides their rank, and the status `[...]`."""
    xp, sides, p = namespace(problem.T), problem.sides, problem.T.shape[-1]
    vertex = feasible_point(sides, xp.broadcast_to(problem.lengths, (*going.shape, p)))
    none, signs = xp.zeros_like(vertex.basic), sides.signs_at(vertex.coef) * vertex.basic
    start = _Descent(
        coef=vertex.coef,
        signs=signs,
        entered=none,
        barred=none,
        moving=none,
        tied=0 * signs,
        has_stalled=xp.zeros_like(going),
        steps=0 * vertex.steps,
        going=going & vertex.is_feasible,
    )
    end = settle(_descend, problem, start, columns=p)

    # The optimum is unique unless the free columns are collinear with those that tie with them.
    signs = only(end.moving, end.signs, sides.face_of(end.coef))
    tied = only(end.signs != 0, end.signs, only(signs != 0, signs, end.tied))
    is_free, most = tied != 0, _widest(problem)
    if xp is not np or (tied != signs).any():
        *_, is_singular = Framed.of(problem, end.coef, is_free, most).factored(problem)
        signs = choose(is_singular | (is_free.sum(-1) > most), tied, signs)
    status = status_where(
        (end.steps >= 0, Status.NOT_CONVERGED),
        (~vertex.is_feasible & ~vertex.gave_up, Status.INFEASIBLE),
    )
    return end.coef, signs, status


def _widest(problem: Problem) -> int:
    """The most free coefficients that a step meets: one more than can be independent."""
    (rows, p), has_ridge = problem.T.shape[-2:], problem.sqrt_ridge is not None
    return min(most_rank(rows, p, problem.sides, has_ridge=has_ridge) + 1, p)


def _descend(problem: Problem, state: _Descent) -> _Descent:
    coef, limit = state.coef, state.coef.shape[-1] + 1
    rounds = state.steps[..., None] // (PATIENCE * limit)
    eps = (1 + rounds).astype(coef.dtype) * np.finfo(coef.dtype).eps
    found = _minimum(problem, coef, state.signs, eps)
    moved, blocks, share = _up_to_an_edge(problem, coef, found, eps)
    is_blocked, entered = blocks.any(-1), state.entered & (found.signs != 0)

    # Only rounding can have freed a coefficient that turns straight back, or that opens a null
    # direction with nothing to gain or no end. It is held again, and barred until the point moves.
    is_idle = found.is_singular & ~(is_blocked & _lasso_gains(problem, coef, found))
    in_vain = (entered & (is_idle[..., None] | (blocks & (moved == coef)))).any(-1)
    holds = choose(in_vain, entered, blocks)
    has_moved = entered.any(-1) & ~in_vain & (share > 0)
    barred = (state.barred & ~has_moved[..., None]) | (entered & in_vain[..., None])

    at_minimum = ~is_blocked & ~in_vain
    freed, tied = _to_free(problem, found, ~barred, state.has_stalled, eps)
    freed = freed * at_minimum[..., None]
    is_optimal, steps = at_minimum & (freed == 0).all(-1), state.steps + 1
    return _Descent(
        coef=choose(in_vain, coef, moved),
        signs=found.signs * ~holds + freed,
        entered=choose(at_minimum, freed != 0, entered & ~holds),
        barred=barred,
        moving=(found.signs != 0) & ~found.framed.solved.is_pinned(found.framed.is_loose),
        tied=tied,
        has_stalled=only(at_minimum | in_vain, state.has_stalled & ~has_moved, share == 0),
        steps=only(is_optimal, -1, steps).astype(np.int32),
        going=~is_optimal & (steps < MAX_STEPS * limit),
    )


def _minimum(problem: Problem, coef: Array, signs: Array, eps: Array) -> _Minimum:
    """With `K = Q R` and the lasso's reduced slope c, it solves `R β = Qᵀe − R⁻ᵀc`."""
    framed = Framed.of(problem, coef, signs != 0, _widest(problem))
    signs = only(framed.solved.basic & (signs == 0), problem.sides.signs_at(coef), signs)
    (Q, R, W, is_singular), e = framed.factored(problem), framed.e[..., 0]
    bias, fitted = vecmat(framed.slots.take(_slope(problem, framed, signs)), W), vecmat(e, Q)
    target = framed.coef(solve_upper(R, (fitted - bias)[..., None]).mT)[..., 0, :]

    # Projecting twice leaves the residual orthogonal to the free columns to its own rounding, and
    # not just to that of y. The slope of a nearly collinear column depends on that.
    r = e - matvec(Q, fitted)
    r = r - matvec(Q, vecmat(r, Q))
    terms = abs(choose(is_singular, coef, target)) + abs(framed.base[..., 0, :])
    size = (norm(problem.Y[..., 0]) + norm(terms * problem.lengths))[..., None]
    r = only(norm(r)[..., None] > eps * size, r, 0) + matvec(Q, bias)
    return _Minimum(framed, target, signs, r, size, is_singular)


def _slope(problem: Problem, framed: Framed, signs: Array) -> Array:
    """c: half the lasso's slope in each loose coefficient, as the basic ones follow it."""
    slope = problem.sides.slope(signs).astype(problem.T.dtype)
    return only(framed.is_loose, framed.solved.reduce(slope), 0)


def _lasso_gains(problem: Problem, coef: Array, found: _Minimum) -> Array:
    """`[...]`: whether the lasso falls on the way to the minimum, by more than a tie."""
    framed, step = found.framed, found.coef - coef
    terms = framed.solved.terms(abs(problem.sides.slope(found.signs)).astype(step.dtype))
    fall = -dot(_slope(problem, framed, found.signs), step)
    return fall > TIE * problem.cutoff * dot(terms, abs(step))


def _up_to_an_edge(
    problem: Problem, coef: Array, found: _Minimum, eps: Array
) -> tuple[Array, Array, Array]:
    """The point where the way to the minimum ends, any coefficient that ends it, and its share."""
    solved, is_loose, is_free = found.framed.solved, found.framed.is_loose, found.signs != 0
    (low, high), step = problem.sides.segment(found.signs), found.coef - coef
    rounding = eps * found.size / nonzero(problem.lengths)
    margin = solved.margin(choose(found.is_singular, coef, found.coef), rounding, is_loose)
    under = is_free & (found.coef < low + margin)
    meets, edge = under | (is_free & (found.coef > high - margin)), only(under, low, high)
    shares = only(meets, namespace(step).clip((edge - coef) / nonzero(step), 0, 1), 1)
    share = shares.min(-1, keepdims=True)
    blocks = first(meets & (shares == share))
    moved = only(blocks, edge, only(share < 1, coef + share * step, found.coef))
    return only(is_free, solved.within(moved, low, high, is_loose), coef), blocks, share[..., 0]


def _to_free(
    problem: Problem, found: _Minimum, is_allowed: Array, has_stalled: Array, eps: Array
) -> tuple[Array, Array]:
    """At a minimum: signs for the one coefficient to free, if any, and for those that are tied.

    The slope of a held column x errs by eps·‖x‖·‖r‖. It is a tie up to cutoff·‖x‖·m, since the rank
    rule allows x to change by so much.
    """
    (framed, coef, signs, r, size, _), sides = found, problem.sides
    solved, below, is_held = framed.solved, framed.top + problem.T.shape[-2], signs == 0
    gradient, lasso = vecmat(r[..., framed.top : below], problem.T), abs(sides.slope(signs))
    if (sqrt_ridge := problem.sqrt_ridge) is not None:
        gradient = gradient + sqrt_ridge * only(
            is_held, -sqrt_ridge * coef, framed.slots.put(r[..., below:])
        )
    slope = solved.reduce(sides.less_slope(gradient, signs))
    noise = NOISE * eps * solved.terms(problem.lengths * norm(r)[..., None] + lasso)
    tie = (
        TIE
        * problem.cutoff[..., None]
        * solved.terms(problem.scales * (size + problem.rest) + lasso)
    )

    pull = sides.pull(coef, slope, noise) * (is_held & is_allowed)
    gains = only(pull != 0, abs(sides.less_slope(slope, pull)) / nonzero(problem.lengths), 0)
    is_best = (gains == gains.max(-1, keepdims=True)) | has_stalled[..., None]
    tied = sides.pull(coef, slope, -tie - np.finfo(coef.dtype).tiny) * is_held
    return pull * first((pull != 0) & is_best), tied
