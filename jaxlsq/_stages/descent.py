"""The third rung under side conditions: a descent from face to face, on the triangle of `[X y]`.

It starts from a feasible point and stays feasible. Each step heads for the minimum of its face, and
holds the first coefficient that meets an edge on the way. At a minimum it frees the one that gains
most. The objective never rises, and where it stands still Bland's rule chooses, so no face recurs.

A column is freed only if it gains more than rounding, so the free ones stay independent however
collinear or wide X is. Only the lasso can gain along a null direction, and that ends at an edge.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, choose, join, namespace, nonzero, only, pad
from .._kernels.factorisations import solve_upper, triangle
from .._kernels.products import diagonal_matrix, dot, matvec, norm, vecmat
from .._kernels.settling import settle
from .._status import Status
from .elimination import feasible_point, first
from .faces import Framed, Problem, most_rank
from .qr import Reduced, triangle_solution
from .rank import Inverse, column_scale, invert
from .scaling import Scaling
from .sides import Sides, clipped
from .solved import Face, Solved, status_where
from .spec import Spec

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
    tied: Array  # [..., p]: the signs of held ones that could move at no cost
    has_stalled: Array  # [...]
    steps: Array  # [...]; negative at the optimum
    going: Array


class _Minimum(NamedTuple):
    """That of a face."""

    coef: Array
    signs: Array
    slope: Array  # the reduced gradient, with the lasso's slope for the free coefficients
    noise: Array  # the rounding of that
    tie: Array  # what the rank rule takes for no slope
    margin: Array
    is_singular: Array  # [...]
    is_idle: Array  # [...]: singular, with nothing to gain along the null direction


def _widest(problem: Problem) -> int:
    """The most free coefficients that a step meets: one more than can be independent."""
    (rows, p), has_ridge = problem.T.shape[-2:], problem.sqrt_ridge is not None
    return min(most_rank(rows, p, problem.sides, has_ridge=has_ridge) + 1, p)


def _minimum(problem: Problem, coef: Array, signs: Array, eps: Array) -> _Minimum:
    """`eps` `[..., 1]` is the relative size of what counts as rounding."""
    sides = problem.sides
    framed = Framed.of(problem, coef, signs != 0, _widest(problem))
    solved, slots, e = framed.solved, framed.slots, framed.e[..., 0]
    signs = only(solved.basic & (signs == 0), sides.signs_at(coef), signs)
    Q, R, W, is_singular = framed.factored(problem)
    penalty = sides.less_slope(0 * coef, signs)
    along = only(framed.is_loose, solved.reduce(penalty), 0)
    bias, fitted = vecmat(slots.take(along), W), vecmat(e, Q)
    target = framed.coef(solve_upper(R, (fitted + bias)[..., None]).mT)[..., 0, :]

    # Projecting twice leaves the residual orthogonal to the free columns to its own rounding, and
    # not just to that of y. The slope of a nearly collinear column depends on that.
    r = e - matvec(Q, fitted)
    r = r - matvec(Q, vecmat(r, Q))
    terms = abs(choose(is_singular, coef, target)) + abs(framed.base)
    size = (norm(problem.Y[..., 0]) + norm(terms * problem.lengths))[..., None]
    r = only(norm(r)[..., None] > eps * size, r, 0) - matvec(Q, bias)
    rows = problem.T.shape[-2]
    gradient = vecmat(r[..., framed.top : framed.top + rows], problem.T)
    if (sqrt_ridge := problem.sqrt_ridge) is not None:
        below = only(signs != 0, slots.put(r[..., framed.top + rows :]), -sqrt_ridge * coef)
        gradient = gradient + sqrt_ridge * below
    noise = NOISE * eps * solved.terms(problem.lengths * norm(r)[..., None] + abs(penalty))
    terms = solved.terms(problem.scales * (size + problem.rest) + abs(penalty))
    tie = TIE * problem.cutoff[..., None] * terms + np.finfo(coef.dtype).tiny

    step = target - coef
    gain = dot(along, step) - TIE * problem.cutoff * dot(solved.terms(abs(penalty)), abs(step))
    rounding = eps * size / nonzero(problem.lengths)
    margin = solved.margin(choose(is_singular, coef, target), rounding, framed.is_loose)
    slope = solved.reduce(gradient + penalty)
    return _Minimum(
        target, signs, slope, noise, tie, margin, is_singular, is_singular & ~(gain > 0)
    )


def _descend(problem: Problem, state: _Descent) -> _Descent:
    sides, coef = problem.sides, state.coef
    rounds = state.steps[..., None] // (PATIENCE * (coef.shape[-1] + 1))
    eps = (1 + rounds).astype(coef.dtype) * np.finfo(coef.dtype).eps
    found = _minimum(problem, coef, state.signs, eps)
    signs, (low, high) = found.signs, sides.segment(found.signs)

    under = (signs != 0) & (found.coef < low + found.margin)
    meets = under | ((signs != 0) & (found.coef > high - found.margin))
    edge, step = only(under, low, high), found.coef - coef
    share = only(meets, clipped((edge - coef) / nonzero(step), 0, 1), 2)
    nearest = share.min(-1, keepdims=True)
    blocks = first(meets & (share == nearest))
    is_blocked, entered = meets.any(-1), state.entered & (signs != 0)
    in_vain = found.is_idle | (found.is_singular & ~is_blocked)
    in_vain = (in_vain & entered.any(-1)) | (blocks & entered & (edge == coef)).any(-1)
    moved = choose(is_blocked, only(blocks, edge, coef + nearest * step), found.coef)
    moved = only(~in_vain[..., None] & (signs != 0), clipped(moved, low, high), coef)
    holds = choose(in_vain, entered, blocks)
    # A point that is only solved for again differs by rounding, which is no progress.
    has_moved = entered.any(-1) & ~in_vain & (nearest[..., 0] > 0)
    barred = (state.barred & ~has_moved[..., None]) | (entered & in_vain[..., None])

    at_minimum = ~is_blocked & ~in_vain
    is_open = at_minimum[..., None] & (signs == 0)
    pull = sides.pull(coef, found.slope, found.noise) * (is_open & ~barred)
    gains = abs(sides.less_slope(found.slope, pull)) / nonzero(problem.lengths) * (pull != 0)
    is_best = (gains == gains.max(-1, keepdims=True)) | state.has_stalled[..., None]
    enters = first((pull != 0) & is_best)
    is_optimal, steps = at_minimum & ~enters.any(-1), state.steps + 1
    return _Descent(
        coef=moved,
        signs=signs * ~holds + pull * enters,
        entered=choose(at_minimum, enters, entered & ~holds),
        barred=barred,
        tied=sides.pull(coef, found.slope, -found.tie) * is_open,
        has_stalled=only(
            at_minimum | in_vain, state.has_stalled & ~has_moved, nearest[..., 0] == 0
        ),
        steps=only(is_optimal, -1, steps).astype(np.int32),
        going=~is_optimal & (steps < MAX_STEPS * (coef.shape[-1] + 1)),
    )


def _optimum(problem: Problem, going: Array) -> tuple[Array, Array, Array]:
    """The coefficients, the signs of the face that decides their rank, and the status `[...]`."""
    xp, sides, p = namespace(problem.T), problem.sides, problem.T.shape[-1]
    vertex = feasible_point(sides, xp.broadcast_to(problem.lengths, (*going.shape, p)))
    none, never = xp.zeros_like(vertex.basic), xp.zeros_like(going)
    signs = sides.signs_at(vertex.coef) * vertex.basic
    start = _Descent(
        vertex.coef,
        signs,
        none,
        none,
        0 * signs,
        never,
        0 * vertex.steps,
        going & vertex.is_feasible,
    )
    end = settle(_descend, problem, start, columns=p)

    # The optimum is unique unless the free columns are collinear with those that tie with them.
    signs = sides.face_of(end.coef)
    tied = only(end.signs != 0, end.signs, only(signs != 0, signs, end.tied))
    is_loose, most = tied != 0, _widest(problem)
    if xp is not np or (tied != signs).any():
        *_, is_singular = Framed.of(problem, end.coef, is_loose, most).factored(problem)
        signs = choose(is_singular | (is_loose.sum(-1) > most), tied, signs)
    status = status_where(
        (end.steps >= 0, Status.NOT_CONVERGED),
        (~vertex.is_feasible & ~vertex.gave_up, Status.INFEASIBLE),
    )
    return end.coef, signs, status


def _inverse(
    problem: Problem, framed: Framed, mean: Array | None, units: Array, *, always_svd: bool
) -> Inverse:
    """`rank.invert` on a face, in terms of all the coefficients."""
    xp, slots, (rows, width) = namespace(framed.K), framed.slots, framed.K.shape[-2:]
    side, k, is_used = min(rows, width), framed.e.shape[-1], framed.is_used
    T = triangle(join([framed.K, framed.e], core=2))[..., :side, :]
    # The root is the solution's response to the data, and not to the constraints.
    data = diagonal_matrix(slots.take(framed.is_loose)[..., :side].astype(T.dtype))
    B = join([only(is_used[..., :side, None], T[..., width:], 0), data], core=2)
    mean = None if mean is None else only(is_used, slots.take(mean), 0)
    R = framed.with_unused_slots(T[..., :width])
    found = invert(R, B, mean, slots.take(units), problem.cutoff, always_svd)

    is_moved = (framed.is_loose | framed.solved.basic) & ~framed.solved.is_pinned(framed.is_loose)
    root = only(is_moved[..., None], slots.put(found.coef[..., k:, :]).mT, 0)
    others = (~is_used[..., :side]).sum(-1, dtype=np.int32)
    rank = found.rank - others - framed.solved.basic.sum(-1, dtype=np.int32)
    identified = join([found.identified[..., :1], slots.put(found.identified[..., 1:]) | ~is_moved])
    return Inverse(root, framed.coef(found.coef[..., :k, :]), xp.maximum(rank, 0), identified)


def finished(solved: Solved, spec: Spec, rows: int) -> Solved:
    """An unscaled answer, from a triangle of so many `rows`. Any root gets its widest shape."""
    root, sides = solved.factor.root, spec.sides
    assert sides is not None
    columns = most_rank(rows, solved.coef.shape[-1], sides, has_ridge=spec.ridge is not None)
    root = None if root is None else pad(root, -1, after=columns - root.shape[-1])
    # A bound may have underflowed in the scaled units.
    coef = sides.for_targets().clip(solved.coef)
    return solved._replace(coef=coef, factor=solved.factor._replace(root=root))


def scaled_sides(spec: Spec, scaling: Scaling) -> Sides:
    """In the units of `scaling`. Those that fail their problem ask for nothing."""
    assert spec.sides is not None
    sides = spec.sides.where(spec.sides.is_valid() & spec.sides.has_room())
    return sides.scaled(scaling.x, scaling.y[..., :1], scaling.w[..., None])


def solve_triangle(
    T: Array, scaling: Scaling, spec: Spec, *, always_svd: bool
) -> tuple[Solved, Array]:
    """`qr.solve_triangle`, under the side conditions of `spec`."""
    assert spec.sides is not None
    xp, p, reduced = namespace(T), scaling.x.shape[-1], Reduced.of(T, scaling)
    T, ridge, sides = reduced.T, scaling.penalty(spec), scaled_sides(spec, scaling)
    sqrt_ridge, lengths = None if ridge is None else xp.sqrt(ridge), norm(T[..., :p], -2)
    lengths = lengths if sqrt_ridge is None else xp.hypot(lengths, sqrt_ridge)
    scales, rest = column_scale(lengths, reduced.mean), norm(T[..., p:, p:], -2)
    R, Y = T[..., :p, :p], T[..., :p, p:]
    problem = Problem(R, Y, rest, sqrt_ridge, lengths, scales, spec.cutoff, sides)

    is_sound = scaling.status < Status.TOO_FEW_ROWS.value
    batch = np.broadcast_shapes(T.shape[:-2], spec.batch)
    coef = xp.zeros((*batch, p), T.dtype)
    signs, status = sides.face_of(coef), xp.zeros(batch, np.int32)
    if sides.has_edges:
        coef, signs, status = _optimum(problem, xp.broadcast_to(is_sound[..., 0], batch))
    framed = Framed.of(problem, coef, signs != 0, p)
    inverse = _inverse(problem, framed, reduced.mean, scaling.x, always_svd=always_svd)
    count = framed.is_loose.sum(-1, dtype=np.int32)
    if sides.has_edges:
        least = _least_norm(inverse, framed, sides, coef, signs)
        coef = choose(inverse.rank < count, least, coef)
        inverse = inverse._replace(coef=coef[..., None, :])
    # Only now do the coefficients show how far constraints that repeat others may disagree.
    holds = framed.solved.for_targets().holds(inverse.coef) | ~xp.isfinite(inverse.coef).all(-1)
    is_feasible = (holds | (status != 0)[..., None]) & spec.sides.has_room()[..., None]
    status = xp.maximum(status[..., None], status_where((~is_feasible, Status.INFEASIBLE)))

    solved, total = triangle_solution(reduced, inverse, lengths, count, scaling, spec)
    face = Face(signs[..., None, :], sides.has_lasso()[..., None])
    return solved._replace(face=face).with_status(only(is_sound, status, 0)), total


def _least_norm(inverse: Inverse, framed: Framed, sides: Sides, coef: Array, signs: Array) -> Array:
    """The optimum of least norm on the face, if that lies within the segments, and else `coef`."""
    slope = only(framed.is_loose, framed.solved.reduce(sides.less_slope(0 * coef, signs)), 0)
    least = inverse.coef[..., 0, :] + matvec(inverse.root, vecmat(slope, inverse.root))
    least, (low, high) = framed.solved.complete(least), sides.segment(signs)
    inside = clipped(least, low, high)
    is_inside = (
        abs(least - inside) <= abs(framed.solved.margin(least, 0 * least, framed.is_loose))
    ).all(-1)
    return choose(is_inside, inside, coef)
