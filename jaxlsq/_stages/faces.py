"""The least-squares problem on a face, from the triangle of `[X y]`.

Only the free coefficients take part, so a wide problem with few of them stays small. They are moved
to the first *slots*: the basic ones, and then the *loose* ones, which nothing else determines. With
`E β = f` and L from the elimination, and M the triangle above √ridge, they solve

    ⎡ D E ⎤       ⎡     D f     ⎤
    ⎣ M L ⎦ β  ≈  ⎣ y − M·base ⎦

where `base` is β with zeros for the loose. Basic columns of `M L` are zero, so the first rows hold
exactly, whatever the lengths D that weigh them. This matrix K is singular just where the
coefficients are not determined, and so the usual rank rule applies to it.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, is_jax, join, lift, namespace, nonzero, only, pad
from .._kernels.doubled import times_power_of_two
from .._kernels.factorisations import qr, solve_upper
from .._kernels.products import (
    diagonal,
    diagonal_matrix,
    identity_like,
    matmul,
    matvec,
    norm,
)
from .elimination import Eliminated, Elimination, eliminate
from .sides import Sides


class Problem(NamedTuple):
    """Minimise `‖y − T β‖² + Σ ridgeⱼ·βⱼ²` under the side conditions, for each column y of Y."""

    T: Array  # [..., r, p]
    Y: Array  # [..., r, k]
    rest: Array  # [..., k]: the length of the part of y that no coefficients explain
    sqrt_ridge: Array | None  # [..., p]
    lengths: Array  # [..., p]: of the columns, with their ridge
    scales: Array  # [..., p]: what the rank rule divides them by
    cutoff: Array  # [...]
    sides: Sides
    # [..., k]: if targets have units of their own, the power of two that takes b to each.
    powers: Array | None


def most_rank(rows: int, p: int, sides: Sides, *, has_ridge: bool) -> int:
    """That of K on any face, for a triangle of so many `rows`."""
    return p if has_ridge else min(p, rows + (0 if sides.A is None else sides.A.shape[-2]))


class Slots(NamedTuple):
    """An order of the coefficients, of which the first so many are used."""

    order: Array  # [..., width]: the coefficient in each slot
    place: Array  # [..., p]: the slot of each coefficient; `width` if it has none

    @classmethod
    def of(cls, basic: Array, is_loose: Array, most: int) -> Slots:
        """A trace has `most` slots, and NumPy only as many as some problem fills."""
        xp, width = namespace(is_loose), most
        if not is_jax(is_loose):
            width = min(int(np.max((basic | is_loose).sum(-1), initial=1)), most)
        order = xp.argsort(-2 * basic.astype(np.int8) - is_loose, stable=True)
        return cls(order[..., :width], xp.minimum(xp.argsort(order), width))

    def take(self, values: Array) -> Array:
        """From `[..., p]`, or `[..., r, p]`, to the slots."""
        order = self.order if values.ndim == self.order.ndim else self.order[..., None, :]
        return namespace(order).take_along_axis(values, order, -1)

    def put(self, values: Array) -> Array:
        """The reverse, with zeros for the coefficients that have no slot."""
        place = self.place if values.ndim == self.place.ndim else self.place[..., None, :]
        return namespace(place).take_along_axis(pad(values, -1, after=1), place, -1)


class Framed(NamedTuple):
    """`K β ≈ e`. The columns of slots that hold no free coefficient are zero."""

    K: Array  # [..., rows, width]: those of the constraints, of T, and of any ridge
    e: Array  # [..., rows, k]
    top: int  # the rows of the constraints
    solved: Elimination
    slots: Slots
    is_loose: Array  # [..., p]
    base: Array  # [..., k, p]

    @classmethod
    def of(cls, problem: Problem, coef: Array, is_free: Array, most: int) -> Framed:
        """The face on which the coefficients that are not free keep their values in `coef`."""
        solved = eliminate(problem.sides, is_free, problem.lengths)
        is_loose, T = is_free & ~solved.basic, problem.T
        slots = Slots.of(solved.basic, is_loose, most)
        base = solved.complete(only(~is_free, coef, 0))[..., None, :]
        if problem.powers is not None:
            base = times_power_of_two(base, problem.powers[..., None])
        M, e = [slots.take(T)], [problem.Y - matvec(T[..., None, :, :], base).mT]
        if problem.sqrt_ridge is not None:
            M.append(diagonal_matrix(slots.take(problem.sqrt_ridge)))
            e.append(-slots.take(problem.sqrt_ridge[..., None, :] * base).mT)
        K, top = join(M, -2, core=2), 0
        if isinstance(solved, Eliminated):
            top = min(solved.E.shape[-2], K.shape[-1])
            E = matmul(slots.take(solved.P).mT[..., :top, :], slots.take(solved.E))
            D = slots.take(only(solved.basic, nonzero(problem.lengths), 0))[..., :top, None]
            K = join([D * E, K - matmul(K[..., :top], E)], -2, core=2)
            e.insert(0, D * slots.take(base).mT[..., :top, :])
        K = only(slots.take(is_loose | solved.basic)[..., None, :], K, 0)
        return cls(K, join(e, -2, core=2), top, solved, slots, is_loose, base)

    @property
    def is_used(self) -> Array:
        """`[..., width]`."""
        return self.slots.take(self.is_loose | self.solved.basic)

    def coef(self, values: Array) -> Array:
        """`[..., k, p]`: all the coefficients, from the `values` `[..., k, width]` of the loose."""
        loose = only(self.is_loose[..., None, :], self.slots.put(values), 0)
        return self.base + self.solved.for_targets().extend(loose)

    def with_unused_slots(self, R: Array) -> Array:
        """The triangle of K, with a 1 for each unused slot, so that those cost it no rank."""
        xp, (side, width) = namespace(R), R.shape[-2:]
        is_diagonal = lift(xp.eye(side, width, dtype=bool), R.ndim)
        return only(~(is_diagonal & ~self.is_used[..., None, :]), R, 1)

    def factored(self, problem: Problem) -> tuple[Array, Array, Array, Array]:
        """Q and R of K, `R⁻¹`, and whether K is surely singular by the rank rule.

        If it is, R gets a pivot of the size of rounding, so that `R⁻¹` points along the null space.
        """
        xp, (rows, width), eps = namespace(self.K), self.K.shape[-2:], np.finfo(self.K.dtype).eps
        Q, R = qr(pad(self.K, -2, after=max(width - rows, 0)))
        R = self.with_unused_slots(R)
        scales = xp.maximum(self.slots.take(problem.scales), norm(R, -2))
        least = eps / 2 * scales
        R = R + diagonal_matrix(only(self.is_used & (abs(diagonal(R)) < least), 2 * least, 0))
        W = solve_upper(R, identity_like(R))
        # No row of the inverse is longer than 1/σmin.
        reach = only(self.is_used, norm(W) * scales, 0).max(-1)
        is_singular = ~(reach * xp.maximum(problem.cutoff, 4 * eps) < 1)
        return only(self.is_used[..., None, :], Q[..., :rows, :], 0), R, W, is_singular
