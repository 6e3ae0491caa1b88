"""Equality constraints, solved for some coefficients in terms of the others.

Gauss and Jordan turn `A β = b` into `E β = f`, where each row of E has a 1 for its own *basic*
coefficient and 0 for those of other rows. Any values of the rest then give one β that satisfies the
constraints. A row that repeats others gets no basic coefficient.

What cancels to rounding becomes an exact zero. It is judged against the size of its own terms, so
neither the scale of a row nor that of a column matters.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, broadcast, constant, join, lift, namespace, nonzero, only
from .._kernels.loops import fold
from .._kernels.products import across_matmul, across_matvec, across_vecmat, stored_across
from .._kernels.settling import settle
from .sides import Sides
from .spec import DEFAULT_RCOND_IN_EPS

# The search for a feasible point takes the largest pivot for so many steps a coefficient, and then
# Bland's rule, which is slower but cannot cycle. It gives up after the second number.
GREEDY_STEPS, MAX_STEPS = 2, 64


@trees.register
@dataclasses.dataclass(frozen=True)
class Elimination:
    """The case of no constraints, and what all cases offer. Vectors are `[..., p]`."""

    basic: Array  # [..., p]

    def for_targets(self) -> Self:
        index = (*[slice(None)] * (self.basic.ndim - 1), None)
        return trees.map(lambda a: a[index], self)

    def complete(self, coef: Array) -> Array:
        """`coef`, with the basic coefficients that satisfy the constraints."""
        return coef

    def extend(self, change: Array) -> Array:
        """`L change`: with the change in the basic coefficients that keeps them satisfied."""
        return change

    def reduce(self, gradient: Array) -> Array:
        """`Lᵀ gradient`: the gradient in each other coefficient, if the basic ones follow it."""
        return gradient

    def extend_columns(self, root: Array) -> Array:
        """`L root`."""
        return root

    def reduce_rows(self, M: Array) -> Array:
        """`M L`."""
        return M

    def terms(self, size: Array) -> Array:
        """The size of the terms in `reduce` of a vector whose entries are up to `size`."""
        return size

    def margin(self, coef: Array, noise: Array, is_loose: Array) -> Array:
        """How near an edge a coefficient counts as on it: by the `noise` of a loose one.

        A basic one that no loose one moves is *pinned*. It stays free even if it has passed an edge
        by rounding, so its margin is negative.
        """
        return noise

    def holds(self, coef: Array) -> Array | bool:
        """`[...]`: whether `coef` satisfies every constraint, up to rounding."""
        return True

    def is_pinned(self, is_loose: Array) -> Array:
        return self.basic


@trees.register
@dataclasses.dataclass(frozen=True)
class Eliminated(Elimination):
    """`E β = f`. Then `L = I − PᵀE`."""

    E: Array  # [..., m, p]
    f: Array  # [..., m]
    P: Array  # [..., m, p]: 1 at the basic coefficient of each row that has one
    noise: Array  # [..., m, p + 1]: the rounding in E and f

    def complete(self, coef: Array) -> Array:
        others = only(~self.basic, coef, 0)
        return others + across_vecmat(self.f - across_matvec(self.E, others), self.P)

    def extend(self, change: Array) -> Array:
        return change - across_vecmat(across_matvec(self.E, change), self.P)

    def reduce(self, gradient: Array) -> Array:
        return gradient - across_vecmat(across_matvec(self.P, gradient), self.E)

    def extend_columns(self, root: Array) -> Array:
        return root - across_matmul(self.P.mT, across_matmul(self.E, root))

    def reduce_rows(self, M: Array) -> Array:
        return M - across_matmul(across_matmul(M, self.P.mT), self.E)

    def terms(self, size: Array) -> Array:
        return size + across_vecmat(across_matvec(self.P, size), abs(self.E))

    def rounding(self, coef: Array) -> Array:
        """`[..., m]`: that of `E coef − f`."""
        return across_matvec(self.noise[..., :-1], abs(coef)) + self.noise[..., -1]

    def margin(self, coef: Array, noise: Array, is_loose: Array) -> Array:
        rounding = across_vecmat(self.rounding(coef), self.P)
        return only(self.is_pinned(is_loose), -rounding, only(self.basic, rounding, noise))

    def holds(self, coef: Array) -> Array:
        return (abs(across_matvec(self.E, coef) - self.f) <= 2 * self.rounding(coef)).all(-1)

    def is_pinned(self, is_loose: Array) -> Array:
        is_still = ~((self.E != 0) & is_loose[..., None, :]).any(-1, keepdims=True)
        return ((self.P != 0) & is_still).any(-2)


def eliminate(sides: Sides, is_free: Array, lengths: Array) -> Elimination:
    """With free coefficients as the basic ones, and held ones only where those do not suffice.

    Among them the pivot is the largest once the columns of X, of these `lengths`, have length 1.
    The result has the derivatives of A and b.
    """
    xp = namespace(is_free, lengths, *sides)
    if sides.A is None or sides.b is None:
        return Elimination(xp.zeros((*[1] * (is_free.ndim - 1), is_free.shape[-1]), bool))
    (m, p), dtype = sides.A.shape[-2:], sides.A.dtype
    tolerance = DEFAULT_RCOND_IN_EPS * float(np.finfo(dtype).eps)
    can_move = sides.bounds[0] < sides.bounds[1] if sides.has_edges else True
    weight = only(can_move, 1 / nonzero(constant(lengths)), 0)
    batch = broadcast(sides.A.shape[:-2], sides.b.shape[:-1], is_free.shape[:-1], weight.shape[:-1])
    rows = lift(xp.arange(m, dtype=np.int32)[:, None], len(batch) + 2)
    columns = lift(xp.arange(p + 1, dtype=np.int32), len(batch) + 1)

    def pivot_on(state: tuple[Array, Array, Array], i: Array) -> tuple[Array, Array, Array]:
        M, size, P = state
        row, row_size = M[..., i, :], size[..., i, :]
        score = abs(constant(row[..., :p])) * weight
        free_score = score * is_free
        score = only((free_score > 0).any(-1, keepdims=True), free_score, score)
        has_pivot = (score > 0).any(-1, keepdims=True)
        is_pivot = has_pivot & (columns == score.argmax(-1, keepdims=True))
        column, column_size = (
            only(is_pivot[..., None, :], a, 0).sum(-1)[..., None] for a in state[:2]
        )
        pivot = nonzero(column[..., i, :])
        row, row_size = (a[..., None, :] for a in (row / pivot, row_size / abs(constant(pivot))))
        new_size = xp.maximum(abs(constant(column)) * row_size, column_size * abs(constant(row)))
        size = only(rows == i, row_size, xp.maximum(size, new_size))
        M = only(rows == i, row, M - column * row)
        # A quotient may be approximate, but a basic column must be exact.
        M = only(is_pivot[..., None, :], (rows == i).astype(dtype), M)
        M = M - only(abs(M) <= tolerance * size, constant(M), 0)
        return M, size, P | ((rows == i) & is_pivot[..., None, :])

    M = xp.broadcast_to(join([sides.A, sides.b[..., None]], core=2), (*batch, m, p + 1))
    M = stored_across(M)
    start = M, abs(constant(M)), xp.zeros_like(M, bool)
    M, size, P = fold(pivot_on, start, xp.arange(m, dtype=np.int32))
    P = P[..., :p]
    return Eliminated(P.any(-2), M[..., :p], M[..., p], P.astype(dtype), tolerance * size)


class Vertex(NamedTuple):
    """A point within the bounds, and which of its coefficients are basic."""

    coef: Array  # [..., p]
    basic: Array  # [..., p]
    is_feasible: Array  # [...]: whether it satisfies the constraints that have one
    steps: Array
    going: Array

    @property
    def gave_up(self) -> Array:
        return ~self.is_feasible & (self.steps >= MAX_STEPS * self.coef.shape[-1])


def feasible_point(sides: Sides, lengths: Array) -> Vertex:
    """By the dual simplex method with no objective, from the point nearest zero.

    A basic coefficient that passes a bound is held there, and another that can make up for it takes
    its place. If there is none, its row of E proves that no point satisfies the conditions.
    """
    xp, p = namespace(lengths), lengths.shape[-1]
    batch = broadcast(sides.batch, lengths.shape[:-1])
    coef, going = sides.clip(xp.zeros((*batch, p), lengths.dtype)), xp.ones(batch, bool)
    start = Vertex(coef, xp.zeros(coef.shape, bool), going, xp.zeros(batch, np.int32), going)
    return start if sides.A is None else settle(_exchange, (sides, lengths), start, columns=p)


def _exchange(given: tuple[Sides, Array], state: Vertex) -> Vertex:
    (sides, lengths), xp, p = given, namespace(state.coef), state.coef.shape[-1]
    solved = eliminate(sides, state.basic, lengths)
    assert isinstance(solved, Eliminated)
    (lower, upper), wanted = sides.bounds, solved.complete(state.coef)
    coef = sides.clip(wanted)
    is_out = abs(wanted - coef) > across_vecmat(solved.rounding(wanted), solved.P)
    leaves = first(is_out)
    row = across_vecmat(across_matvec(solved.P, leaves * xp.sign(wanted - coef)), solved.E)
    helps = ~solved.basic & (((row > 0) & (coef < upper)) | ((row < 0) & (coef > lower)))
    score = helps * abs(row) / nonzero(lengths)
    is_best = (score == score.max(-1, keepdims=True)) | (state.steps > GREEDY_STEPS * p)[..., None]
    basic, steps = (solved.basic & ~leaves) | first(helps & is_best), state.steps + 1
    is_feasible = ~is_out.any(-1)
    return Vertex(coef, basic, is_feasible, steps, helps.any(-1) & (steps < MAX_STEPS * p))


def first(flags: Array) -> Array:
    """`flags` `[..., p]`, with only the first of them set."""
    return flags & (flags.cumsum(-1, dtype=np.int32) == 1)
