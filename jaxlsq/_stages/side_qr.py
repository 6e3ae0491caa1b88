"""The third rung under side conditions: find the face, and solve on it by the rank rule."""

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, choose, join, namespace, only, pad
from .._kernels.doubled import times_power_of_two
from .._kernels.factorisations import triangle
from .._kernels.products import diagonal_matrix, matvec, norm, vecmat
from .._status import Status
from .descent import optimum
from .faces import Framed, Problem, most_rank
from .qr import Reduced, triangle_solution
from .rank import Inverse, column_scale, invert
from .scaling import Scaling
from .sides import Sides
from .solved import Face, Solved, status_where
from .spec import Spec


def scaled_sides(spec: Spec, scaling: Scaling) -> Sides:
    """In the units of `scaling`. Without edges there may be several targets, so b keeps its own."""
    assert spec.sides is not None
    y = scaling.y if spec.has_edges else 0 * scaling.y[..., :1]
    return spec.sides.usable().scaled(scaling.x, y, scaling.w[..., None])


def solve_triangle(
    T: Array, scaling: Scaling, spec: Spec, *, always_svd: bool
) -> tuple[Solved, Array]:
    """`qr.solve_triangle`, under the side conditions of `spec`."""
    assert spec.sides is not None
    xp, p, reduced = namespace(T), scaling.x.shape[-1], Reduced.of(T, scaling)
    problem = _problem(reduced, scaling, spec)
    sides, is_sound = problem.sides, scaling.status < Status.TOO_FEW_ROWS.value
    batch = np.broadcast_shapes(T.shape[:-2], spec.batch)
    coef = xp.zeros((*batch, p), T.dtype)
    signs, status = sides.face_of(coef), xp.zeros(batch, np.int32)
    if sides.has_edges:
        coef, signs, status = optimum(problem, xp.broadcast_to(is_sound[..., 0], batch))

    framed = Framed.of(problem, coef, signs != 0, p)
    inverse = _inverse(problem, framed, reduced.mean, scaling.x, always_svd=always_svd)
    count = framed.is_loose.sum(-1, dtype=np.int32)
    if sides.has_edges:
        coef = choose(inverse.rank < count, _least_norm(inverse, framed, sides, coef, signs), coef)
        inverse = inverse._replace(coef=coef[..., None, :])
    solved, total = triangle_solution(reduced, inverse, problem.lengths, count, scaling, spec)

    status = only(
        (status == 0)[..., None], _verdict(problem, framed, inverse.coef), status[..., None]
    )
    status = only(spec.sides.has_room()[..., None], status, np.int32(Status.INFEASIBLE))
    face = trees.with_axis(Face.of(signs, spec.sides, count - inverse.rank), len(batch))
    return solved._replace(face=face).with_status(only(is_sound, status, 0)), total


def finished(solved: Solved, spec: Spec, rows: int) -> Solved:
    """An unscaled answer, from a triangle of so many `rows`. Any root gets its widest shape."""
    root, sides = solved.factor.root, spec.sides
    assert sides is not None
    columns = most_rank(rows, solved.coef.shape[-1], sides, has_ridge=spec.ridge is not None)
    root = None if root is None else pad(root, -1, after=columns - root.shape[-1])
    # A bound may have underflowed in the scaled units.
    coef = sides.for_targets().clip(solved.coef)
    return solved._replace(coef=coef, factor=solved.factor._replace(root=root))


def _problem(reduced: Reduced, scaling: Scaling, spec: Spec) -> Problem:
    xp, T, p, ridge = namespace(reduced.T), reduced.T, scaling.x.shape[-1], scaling.penalty(spec)
    sqrt_ridge, lengths = None if ridge is None else xp.sqrt(ridge), norm(T[..., :p], -2)
    lengths = lengths if sqrt_ridge is None else xp.hypot(lengths, sqrt_ridge)
    return Problem(
        T=T[..., :p, :p],
        Y=T[..., :p, p:],
        rest=norm(T[..., p:, p:], -2),
        sqrt_ridge=sqrt_ridge,
        lengths=lengths,
        scales=column_scale(lengths, reduced.mean),
        cutoff=spec.cutoff,
        sides=scaled_sides(spec, scaling),
        powers=None if spec.has_edges else -scaling.y,
    )


def _verdict(problem: Problem, framed: Framed, coef: Array) -> Array:
    """`[..., k]`: on the constraints. How far repeated ones may disagree depends on `coef`."""
    xp, solved = namespace(coef), framed.solved.for_targets()
    if problem.powers is not None:
        coef = times_power_of_two(coef, -problem.powers[..., None])
    is_number = xp.isfinite(coef).all(-1)
    return status_where(
        (~(is_number & solved.holds(coef)), Status.ILL_CONDITIONED),
        (is_number & xp.logical_not(solved.is_consistent(coef)), Status.INFEASIBLE),
    )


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


def _least_norm(inverse: Inverse, framed: Framed, sides: Sides, coef: Array, signs: Array) -> Array:
    """The optimum of least norm on the face, if that lies within the segments, and else `coef`."""
    solved, is_loose, root = framed.solved, framed.is_loose, inverse.root
    slope = only(is_loose, solved.reduce(sides.slope(signs).astype(coef.dtype)), 0)
    least = solved.complete(inverse.coef[..., 0, :] - matvec(root, vecmat(slope, root)))
    inside = solved.within(least, *sides.segment(signs), is_loose)
    rounding = abs(solved.margin(least, 0 * least, is_loose))
    return choose((abs(least - inside) <= rounding).all(-1), inside, coef)
