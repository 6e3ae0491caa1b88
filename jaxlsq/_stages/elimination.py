"""Equality constraints, solved for some coefficients in terms of the others.

Gauss and Jordan turn `A β = b` into `E β = f`, where each row of E has a 1 for its own *basic*
coefficient and 0 for those of other rows. Any values of the rest then give one β that satisfies the
constraints. A row that repeats others gets no basic coefficient.

The result is exact for a system within eps·S of `[A b]`, where S holds the largest term that each
entry met. With `T [A b] = [E f]`, it therefore errs by up to eps·|T|·S. That decides whether a row
repeats others, and whether a coefficient lies on an edge. An entry becomes an exact zero only if it
is rounding beside its own terms, which disturbs the constraints no more than rounding does. All
these tests go entry by entry, so neither the scale of a row nor that of a column matters.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, broadcast, constant, join, lift, namespace, nonzero, only, pad
from .._kernels.loops import fold
from .._kernels.products import (
    across_matmul,
    across_matvec,
    across_vecmat,
    identity_like,
    stored_across,
)
from .._kernels.selection import first
from .error import PROMISE
from .sides import Sides
from .spec import DEFAULT_RCOND_IN_EPS

# How far rounding may move a basic coefficient, in eps of the sum of all the terms behind it.
ROUNDING = 4
# How far a constraint may be from holding, in eps of its terms, as the promise allows coefficients.
SLACK = PROMISE


@trees.register
@dataclasses.dataclass(frozen=True)
class Elimination:
    """The case of no constraints, and what all cases offer. Vectors are `[..., p]`."""

    basic: Array  # [..., p]

    def for_targets(self) -> Self:
        return trees.with_axis(self, self.basic.ndim - 1)

    def complete(self, coef: Array) -> Array:
        """`coef`, with the basic coefficients that satisfy the constraints."""
        return coef

    def complete_apart(self, coef: Array, is_loose: Array) -> Array:
        """`complete`, with the held coefficients first, so that they drown no small loose one."""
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
        """How near an edge a coefficient counts as meeting it: for a loose one, its `noise`.

        A basic one may pass an edge by rounding, so its margin is negative. Holding it there could
        move a long column a long way.
        """
        return noise

    def within(self, coef: Array, low: Array, high: Array, is_loose: Array) -> Array:
        """`coef`, clipped. What is pinned within rounding of an edge is put on it."""
        return namespace(coef).clip(coef, low, high)

    def is_pinned(self, is_loose: Array) -> Array:
        """`[..., p]`: the basic coefficients that no loose one moves."""
        return self.basic

    def is_consistent(self, coef: Array) -> Array | bool:
        """`[...]`: whether rows that repeat others agree with them at `coef`, up to rounding."""
        return True

    def holds(self, coef: Array) -> Array | bool:
        """`[...]`: whether `coef` satisfies the constraints as they were given, up to rounding."""
        return True


@trees.register
@dataclasses.dataclass(frozen=True)
class Eliminated(Elimination):
    """`E β = f`. Then `L = I − PᵀE`."""

    E: Array  # [..., m, p]
    f: Array  # [..., m]
    P: Array  # [..., m, p]: 1 at the basic coefficient of each row that has one
    noise: Array  # [..., m, p + 1]: the rounding in E and f
    given: Array  # [..., m, p + 1]: `[A b]`
    S: Array  # [..., m, p + 1]

    def complete(self, coef: Array) -> Array:
        others = only(~self.basic, coef, 0)
        return others + across_vecmat(self.f - across_matvec(self.E, others), self.P)

    def complete_apart(self, coef: Array, is_loose: Array) -> Array:
        return self.complete(coef * ~is_loose) + self.extend(coef * is_loose)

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
        """`[..., p]`: that of the basic coefficients."""
        return across_vecmat(_sum_of_terms(self.noise, coef), self.P)

    def margin(self, coef: Array, noise: Array, is_loose: Array) -> Array:
        own = ROUNDING * np.finfo(coef.dtype).eps * self._behind(coef)
        return only(self.basic, -only(self.is_pinned(is_loose), self.rounding(coef), own), noise)

    def _behind(self, coef: Array) -> Array:
        """`[..., p]`: the size of the terms that make each basic coefficient."""
        return across_vecmat(across_matvec(abs(self.E), abs(coef)) + abs(self.f), self.P)

    def within(self, coef: Array, low: Array, high: Array, is_loose: Array) -> Array:
        reach = self.rounding(coef) * self.is_pinned(is_loose)
        return only(coef <= low + reach, low, only(coef >= high - reach, high, coef))

    def is_pinned(self, is_loose: Array) -> Array:
        is_still = ~((self.E != 0) & is_loose[..., None, :]).any(-1, keepdims=True)
        return ((self.P != 0) & is_still).any(-2)

    def is_consistent(self, coef: Array) -> Array:
        miss, allowed = abs(across_matvec(self.E, coef) - self.f), _sum_of_terms(self.noise, coef)
        return ((miss <= DEFAULT_RCOND_IN_EPS / ROUNDING * allowed) | (self.P != 0).any(-1)).all(-1)

    def holds(self, coef: Array) -> Array:
        miss = abs(across_matvec(self.given[..., :-1], coef) - self.given[..., -1])
        terms = _sum_of_terms(self.S, abs(coef) + self._behind(coef))
        return (miss <= SLACK * np.finfo(coef.dtype).eps * terms).all(-1)


def _sum_of_terms(sizes: Array, coef: Array) -> Array:
    """`sizes·|[coef, 1]|`."""
    return across_matvec(sizes[..., :-1], abs(coef)) + sizes[..., -1]


class _Tableau(NamedTuple):
    M: Array  # [..., m, p + 1]: `[E f]` so far
    T: Array  # [..., m, m]
    size: Array  # [..., m, p + 1]: the largest term that each entry of M has met
    S: Array  # [..., m, p + 1]: that, for each row when its turn came
    P: Array  # [..., m, p + 1]


def eliminate(sides: Sides, is_free: Array, lengths: Array) -> Elimination:
    """With free coefficients as the basic ones, and held ones only where those do not suffice.

    Among them the pivot is the largest once the columns of X, of these `lengths`, have length 1.
    The result has the derivatives of A and b.
    """
    xp = namespace(is_free, lengths, *sides)
    if sides.A is None or sides.b is None:
        return Elimination(xp.zeros((*[1] * (is_free.ndim - 1), is_free.shape[-1]), bool))
    (m, p), dtype = sides.A.shape[-2:], sides.A.dtype
    can_move = sides.bounds[0] < sides.bounds[1] if sides.has_edges else True
    weight = only(can_move, 1 / nonzero(constant(lengths)), 0)
    batch = broadcast(sides.A.shape[:-2], sides.b.shape[:-1], is_free.shape[:-1], weight.shape[:-1])

    given = join([sides.A, sides.b[..., None]], core=2)
    M = stored_across(xp.broadcast_to(given, (*batch, m, p + 1)))
    size, T = abs(constant(M)), stored_across(identity_like(M))
    step = functools.partial(_pivot_on_row, pad(weight, -1, after=1), pad(is_free, -1, after=1))
    start = _Tableau(M, T, size, size, xp.zeros_like(size))
    M, T, _, S, P = fold(step, start, xp.arange(m, dtype=np.int32))
    noise = ROUNDING * np.finfo(dtype).eps * across_matmul(abs(T), S)
    return Eliminated((P[..., :p] != 0).any(-2), M[..., :p], M[..., p], P[..., :p], noise, given, S)


def _pivot_on_row(weight: Array, is_free: Array, tableau: _Tableau, i: Array) -> _Tableau:
    (M, T, size, S, P), xp = tableau, namespace(tableau.M)
    tolerance = DEFAULT_RCOND_IN_EPS * float(np.finfo(M.dtype).eps)
    is_own = lift(xp.arange(M.shape[-2], dtype=np.int32)[:, None] == i, M.ndim)
    S, row = only(is_own, size, S), M[..., i, :]

    noise = across_vecmat(abs(T[..., i, :]), S)
    noise = noise + across_vecmat(across_matvec(P, noise), abs(constant(M)))
    score = only(abs(row) > tolerance * noise, abs(constant(row)) * weight, 0)
    has_free = (score * is_free > 0).any(-1, keepdims=True)
    score = only(has_free, score * is_free, score)
    is_pivot = first((score > 0) & (score == score.max(-1, keepdims=True)))
    # If a held coefficient has to be basic, no free one may move it.
    row = row - only(is_free & ~has_free, constant(row), 0)

    column = only(is_pivot[..., None, :], M, 0).sum(-1, keepdims=True)
    pivot = nonzero(column[..., i, :])[..., None]
    row, own = row[..., None, :] / pivot, T[..., i, :][..., None, :] / constant(pivot)
    terms = column * row
    M, T = only(is_own, row, M - terms), only(is_own, own, T - constant(column) * own)
    size = constant(only(is_own, size / abs(pivot), xp.maximum(size, abs(terms))))
    # A quotient may be approximate, but a basic column must be exact.
    M = only(is_pivot[..., None, :], is_own.astype(M.dtype), M)
    M = M - only((abs(M) <= tolerance * size) & ~is_pivot[..., None, :] & (P == 0), constant(M), 0)
    return _Tableau(M, T, size, S, P + is_own * is_pivot[..., None, :])
