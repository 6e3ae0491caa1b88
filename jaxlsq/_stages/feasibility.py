"""A point that satisfies both the bounds and the constraints, or the proof that there is none."""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, broadcast, namespace, nonzero
from .._kernels.products import across_matvec, across_vecmat
from .._kernels.selection import first
from .._kernels.settling import settle
from .elimination import Eliminated, eliminate
from .sides import Sides

# The search takes the largest pivot for so many steps a coefficient, and then
# Bland's rule, which is slower but cannot cycle. It gives up after the second number.
GREEDY_STEPS, MAX_STEPS = 2, 64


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
    is_out = abs(wanted - coef) > solved.rounding(wanted)
    leaves = first(is_out)
    row = across_vecmat(across_matvec(solved.P, leaves * xp.sign(wanted - coef)), solved.E)
    helps = ~solved.basic & (((row > 0) & (coef < upper)) | ((row < 0) & (coef > lower)))
    score = helps * abs(row) / nonzero(lengths)
    is_best = (score == score.max(-1, keepdims=True)) | (state.steps > GREEDY_STEPS * p)[..., None]
    basic, steps = (solved.basic & ~leaves) | first(helps & is_best), state.steps + 1
    is_feasible = ~is_out.any(-1)
    return Vertex(coef, basic, is_feasible, steps, helps.any(-1) & (steps < MAX_STEPS * p))
