"""The first two rungs under side conditions: block pivoting on the Gram matrix.

Each step minimises over a face by Cholesky, and then changes sides for every coefficient that
breaks a condition of the optimum (Júdice and Pires). That seldom takes five steps, but it may
cycle. So while the count of such coefficients fails to fall, only the first changes (Murty), and
after `MAX_STEPS` the problem goes to the third rung.

The optimum moves by at most ‖G⁻¹‖ times any error in the gradient, whichever face it lies on. So
the error estimate of the normal equations holds as it stands, given the inverse of G on the *open*
face, which holds no coefficient.
"""

from typing import NamedTuple

import numpy as np

from .._kernels import blocks, trees
from .._kernels.arrays import Array, broadcast, namespace, nonzero, only
from .._kernels.factorisations import inverse_cholesky_of_part
from .._kernels.gram import Moments
from .._kernels.products import across_matvec, across_vecmat, diagonal, dot, stored_across
from .._kernels.selection import first
from .._kernels.settling import for_each_mask, settle
from .elimination import Elimination, eliminate
from .error import Bounds, has_half_digits
from .newton import Step
from .normal import Answer, System
from .rank import condition
from .rows import Origin
from .sides import Sides
from .solved import Face, Solved
from .spec import Spec

MAX_STEPS = 32
# Steps in a row that may change many coefficients without bringing their count down.
CHANCES = 3
# What a held coefficient may still gain, in units of the rounding of its gradient.
NOISE = 2


class _Quadratic(NamedTuple):
    """Maximise `2·gradient·δ − δᵀGδ` less the lasso, for `coef = start + δ`."""

    G: Array  # [..., p, p]
    lengths: Array  # [..., p]: those of the columns
    start: Array | None  # [..., p]; None is zero
    gradient: Array  # [..., p]
    sides: Sides
    # For unit columns, the gradient's rounding is `floor + growth·‖z‖`.
    floor: Array  # [...]
    growth: Array  # [...]

    def gradient_at(self, coef: Array) -> Array:
        return self.gradient - across_matvec(self.G, self.change(coef))

    def change(self, coef: Array) -> Array:
        return coef if self.start is None else coef - self.start

    def noise(self, coef: Array) -> Array:
        z = coef * self.lengths
        size = namespace(z).sqrt(dot(z, z))
        return (NOISE * (self.floor + self.growth * size))[..., None]


class _Factored(NamedTuple):
    """What a `Factor` needs of a face."""

    root: Array | None  # [..., p, p]
    rank: Array  # [...]
    cond: Array  # [...]


class _Search(NamedTuple):
    coef: Array  # [..., p]
    signs: Array  # [..., p]
    gain: Array  # [...]: how far the smooth part of the objective lies under that at the start
    factored: _Factored
    steps: Array  # [...]; `MAX_STEPS` or more if the optimum was not found
    fewest: Array  # [...]: the least count of broken conditions so far
    chances: Array
    going: Array


def _factor(given: tuple[Array, Array, Sides], is_free: Array) -> tuple[Elimination, _Factored]:
    """A face, from G, the lengths of the columns, and the side conditions.

    `root rootᵀ` is the inverse of G on it. The root has a column for each loose coefficient.
    """
    G, lengths, sides = given
    solved = eliminate(sides, is_free, lengths)
    is_loose, reduced = is_free & ~solved.basic, solved.reduce_rows(solved.reduce_rows(G).mT)
    root = solved.extend_columns(inverse_cholesky_of_part(reduced.mT, is_loose))
    rank, vif = is_loose.sum(-1, dtype=np.int32), dot(root, root) * diagonal(G)
    return solved, _Factored(root, rank, condition(vif.sum(-1), vif.max(-1), rank.astype(G.dtype)))


def _newton_step(
    solved: Elimination, root: Array, is_loose: Array, coef: Array, slope: Array
) -> Array:
    """The minimum of a face, from the `slope` at a point on it."""
    return solved.complete_apart(coef + across_matvec(root, across_vecmat(slope, root)), is_loose)


def _pivot(problem: _Quadratic, state: _Search) -> _Search:
    xp, sides, lengths = namespace(state.coef), problem.sides, problem.lengths
    is_free, equations = (
        state.signs != 0,
        Sides() if sides.A is None else sides._replace(lasso=None),
    )
    solved, factored = for_each_mask(_factor, (problem.G, lengths, equations), is_free)
    is_loose, root = is_free & ~solved.basic, factored.root
    assert root is not None
    # The last point may lie far off, and a step from there would cancel.
    coef = (
        state.coef * ~is_free if problem.start is None else only(is_free, problem.start, state.coef)
    )
    coef, signs = solved.complete(coef), state.signs
    if sides.A is not None:
        signs = only(solved.basic & (signs == 0), sides.signs_at(sides.clip(coef)), signs)
    slope = sides.less_slope(problem.gradient_at(coef), signs)
    coef = _newton_step(solved, root, is_loose, coef, slope)

    gradient, noise = problem.gradient_at(coef), problem.noise(coef)
    slope = solved.reduce(sides.less_slope(gradient, signs))
    pull = sides.pull(coef, slope, solved.terms(noise * lengths)) * (signs == 0)
    margin = solved.margin(coef, noise * (0.5 / lengths), is_loose)
    (low, high), is_free = sides.segment(signs), signs != 0
    under, over = is_free & (coef < low + margin), is_free & (coef > high - margin)
    changes = under | over | (pull != 0)

    count = changes.sum(-1, dtype=np.int32)
    chances = only(count < state.fewest, CHANCES, state.chances - 1).astype(np.int32)
    if xp is not np or chances.min() < 0:
        changes = only((chances < 0)[..., None], first(changes), changes)
    gain = dot(problem.change(coef), problem.gradient + gradient)
    coef = _to_edges(
        solved.within(coef, low, high, is_loose), changes & under, changes & over, low, high
    )
    is_optimal = (count == 0) & xp.isfinite(gain) & solved.holds(coef)
    steps = only(is_optimal, 0, only(count == 0, MAX_STEPS, state.steps + 1)).astype(np.int32)
    if sides.A is not None:  # A pinned coefficient stays free during the search, even on an edge.
        signs = only(is_optimal[..., None] & solved.is_pinned(is_loose), sides.face_of(coef), signs)
    return _Search(
        coef=coef,
        signs=signs * ~changes + pull * changes,
        gain=gain,
        factored=factored._replace(root=None) if state.factored.root is None else factored,
        steps=steps,
        fewest=xp.minimum(count, state.fewest),
        chances=chances,
        going=~is_optimal & (steps < MAX_STEPS),
    )


def _to_edges(coef: Array, under: Array, over: Array, low: Array, high: Array) -> Array:
    """Clipping has moved all but those that stopped within rounding of an edge."""
    under, over = under & (coef != low), over & (coef != high)
    if namespace(coef) is np and not (under | over).any():
        return coef
    return only(under & ~over, low, only(over & ~under, high, coef))


def _search(
    problem: _Quadratic, coef: Array, signs: Array, going: Array, *, keep_root: bool
) -> _Search:
    """From a point within the bounds, and a face that holds only coefficients on an edge."""
    xp, (*batch, p) = namespace(coef), coef.shape
    one = xp.ones((1,) * len(batch), np.int32)
    blank = xp.full(one.shape, np.nan, coef.dtype)
    root = xp.zeros((*one.shape, p, p), coef.dtype) if keep_root else None
    going = xp.broadcast_to(going, batch)
    steps = only(going, 0, MAX_STEPS).astype(np.int32)
    start = _Search(
        coef, signs, blank, _Factored(root, one, blank), steps, one * (p + 1), one * CHANCES, going
    )
    return settle(_pivot, problem, start, columns=p)


class _Found(NamedTuple):
    coef: Array  # [..., k, p]
    gain: Array  # [..., k]
    is_optimal: Array  # [..., k]
    signs: Array  # [..., p]
    factored: _Factored


def solve_moments(
    sums: Moments, origin: Origin | None, spec: Spec, *, keep_root: bool
) -> tuple[Solved, Bounds]:
    """`normal.solve_moments`, under the side conditions of `spec`."""
    xp, sides, system = namespace(sums.yy), spec.sides, System.of(sums, origin, spec, side=1)
    assert sides is not None
    G, xy, lengths = map(stored_across, (system.G[0, 0], system.xy[0], xp.sqrt(system.summed[0])))
    solved, factored = _factor(
        (G, lengths, Sides(A=sides.A, b=sides.b)), xp.ones_like(lengths, bool)
    )
    root, each = factored.root, solved.for_targets()
    assert root is not None

    # The minimum of the open face, which is the answer unless there are edges.
    coef = each.complete(0 * lengths[..., None, :])
    slope = xy if sides.A is None else xy - across_matvec(G[..., None, :, :], coef)
    coef = _newton_step(each, root[..., None, :, :], ~each.basic, coef, slope)
    if sides.has_edges:
        eps = xp.full(lengths.shape[:-1], spec.eps, G.dtype)
        floor = spec.eps * xp.sqrt(sums.yy[..., 0])
        problem = _Quadratic(G, lengths, None, xy[..., 0, :], sides, floor=floor, growth=eps)
        found = _from_open_face(problem, coef[..., 0, :], dot(root, root), keep_root=keep_root)
    else:
        gain = dot(coef, 2 * xy - across_matvec(G[..., None, :, :], coef))
        found = _Found(coef, gain, xp.asarray(each.holds(coef)), sides.face_of(lengths), factored)

    is_exact = (found.signs == 0) | solved.is_pinned(~solved.basic)
    inverse, constraints = blocks.Root({(0, 0): root}, 1), solved.basic.sum(-1)
    result, bounds = system.measured(
        Answer(inverse, [found.coef], found.gain, is_exact, constraints)
    )
    bounds = bounds._replace(magnitude=only(found.is_optimal, bounds.magnitude), gram=G)
    return _on_face(result, found.factored, Face.of(found.signs, sides)), bounds


def _from_open_face(
    problem: _Quadratic, coef: Array, variance: Array, *, keep_root: bool
) -> _Found:
    """Search from its minimum `coef`, given the diagonal of its inverse."""
    xp, sides = namespace(coef), problem.sides
    going = has_half_digits(dot(variance, problem.lengths**2)) & sides.is_usable()
    # The first guess is where each coefficient would end if it alone had an edge.
    if sides.lasso is not None:
        coef = xp.sign(coef) * xp.maximum(abs(coef) - sides.lasso / 2 * variance, 0)
    coef = sides.clip(coef)
    coef = xp.broadcast_to(coef, broadcast(going.shape, coef.shape[:-1]) + coef.shape[-1:])
    end = _search(problem, coef, sides.face_of(coef), going, keep_root=keep_root)
    one_target = trees.with_axis((end.coef, end.gain, end.steps < MAX_STEPS), going.ndim)
    return _Found(*one_target, end.signs, end.factored)


def _on_face(solved: Solved, factored: _Factored, face: Face) -> Solved:
    factored, face = trees.with_axis((factored, face), factored.rank.ndim)
    return solved._replace(factor=solved.factor._replace(**factored._asdict()), face=face)


def step(solved: Solved, gradient: Array, bounds: Bounds, spec: Spec) -> Step:
    """The second rung: search again from the true `gradient`, which may change the face."""
    xp, sides, G = namespace(gradient), spec.sides, bounds.gram
    assert sides is not None and G is not None and solved.face is not None
    coef, lengths = solved.coef[..., 0, :], xp.sqrt(diagonal(G))
    # Rounding the residuals only changes y, which G⁻¹ magnifies by no more than its root.
    floor = spec.eps * (solved.residual + bounds.magnitude / xp.sqrt(bounds.inflation))[..., 0]
    problem = _Quadratic(G, nonzero(lengths), coef, gradient[..., 0, :], sides, floor, 0 * floor)
    going = xp.isfinite(floor) & has_half_digits(bounds.inflation[..., 0])
    found = _search(problem, coef, solved.face.signs[..., 0, :], going, keep_root=True)
    moved = _on_face(solved, found.factored, Face.of(found.signs, sides))
    gain = only(found.steps < MAX_STEPS, found.gain)[..., None]
    change = (found.coef - coef)[..., None, :]
    return Step(moved._replace(coef=found.coef[..., None, :]), change, gain)
