"""The least-squares effects of the levels of some factors, with no matrix of dummies.

With D those dummies, the effects α of a column v solve `DᵀWD α = DᵀW v`. The block of the largest
factor is diagonal, so it is removed exactly, and conjugate gradients solve for the others. That is
repeated from the true residual until its gradient is rounding, which proves the answer. On the
host, an iteration that falls behind is restarted with a dense preconditioner.
"""

import dataclasses
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from jax import lax

from .._kernels import sizes, trees
from .._kernels.arrays import Array, constant, is_jax, join, namespace, nonzero, only, variation
from .._kernels.blocks import add
from .._kernels.levels import at_rows, level_sums
from .._kernels.loops import while_loop
from .._kernels.products import dot
from .._kernels.trees import static
from .._methods.deferred import implicit, vanishing
from .schur import inverse_root

# By the bytes of the dtype: the gradient that may be left, relative to the column, beyond the
# rounding of the longest sum; and the fall in it that one round aims for, short of that rounding.
TOLERANCE, ROUND_FALL = {8: 2.0**-42, 4: 2.0**-17}, {8: 2.0**-40, 4: 2.0**-13}
MAX_ROUNDS, MAX_STEPS = 6, 10_000


@trees.register
@dataclasses.dataclass(frozen=True)
class Levels:
    """Factors, the largest first. Effects are `[..., c, levels]`, those of all side by side."""

    codes: tuple[Array, ...]  # [..., 1, n]
    w: Array | None  # [..., 1, n]: finite
    weight: Array  # [..., 1, levels]
    tolerance: Array  # [..., 1]
    counts: tuple[int, ...] = static()

    @classmethod
    def of(
        cls, codes: tuple[Array, ...], counts: tuple[int, ...], w: Array | None, dtype: np.dtype
    ) -> Levels:
        xp = namespace(w, *codes)
        pairs = zip(codes, counts, strict=True)
        rows = join([level_sums(xp.ones_like(own, dtype), own, size) for own, size in pairs])
        tolerance = TOLERANCE[dtype.itemsize] + np.finfo(dtype).eps * xp.sqrt(rows.max(-1))
        levels = cls(codes, None, rows, tolerance, counts)
        return levels if w is None else dataclasses.replace(levels, w=w, weight=levels.sums(w))

    def split(self, effects: Array, first: int = 0) -> list[Array]:
        """Those of each factor, from the `first` on."""
        edges = itertools.accumulate(self.counts[first:], initial=0)
        return [effects[..., a:b] for a, b in itertools.pairwise(edges)]

    def fitted(self, effects: Array, first: int = 0) -> Array:
        """`D α`, for the factors from the `first` on."""
        return add(map(at_rows, self.split(effects, first), self.codes[first:], strict=True))

    def sums(self, u: Array, first: int = 0, stop: int | None = None) -> Array:
        """`DᵀW u`, for some of the factors."""
        u, some = u if self.w is None else self.w * u, slice(first, stop)
        pairs = zip(self.codes[some], self.counts[some], strict=True)
        return join([level_sums(u, own, size) for own, size in pairs])

    def gram(self, effects: Array) -> Array:
        return self.sums(self.fitted(effects))

    def length(self, gradient: Array) -> Array:
        """`[..., c]`: that of a gradient, for dummies of unit length."""
        return namespace(gradient).sqrt(dot(gradient / nonzero(self.weight), gradient))


class Solver:
    """Finds effects for one set of `Levels`, from any thread."""

    def __init__(self, levels: Levels) -> None:
        self.levels, self._lock = levels, threading.Lock()
        self._root: list[np.ndarray | None] = []

    def effects(self, v: Array, size: Array) -> tuple[Array, Array]:
        """Those of columns `v` `[..., c, n]` of this `size`, and `[..., c]` if they converged."""
        if not is_jax(v):
            return self._refined(self._gradient(self.levels, v), size)
        fixed = Solver(constant(self.levels))
        found, has_converged = fixed._refined(
            self._gradient(fixed.levels, constant(v)), constant(size)
        )
        return implicit(found, _newton, (self.levels, v)), has_converged

    @staticmethod
    def _gradient(levels: Levels, v: Array) -> Callable[[Array | None], Array]:
        return lambda effects: levels.sums(v if effects is None else v - levels.fitted(effects))

    def inverse(self, gradient: Array) -> Array:
        """Effects whose `gram` is this."""

        def left(effects: Array | None) -> Array:
            return gradient if effects is None else gradient - self.levels.gram(effects)

        return self._refined(left, self.levels.length(gradient))[0]

    def _refined(
        self, gradient_at: Callable[[Array | None], Array], size: Array
    ) -> tuple[Array, Array]:
        levels, first = self.levels, gradient_at(None)
        xp, allowed = namespace(first), levels.tolerance * size

        def is_left(state: _Round) -> Array:
            return levels.length(state.gradient) > allowed

        def one_round(state: _Round) -> _Round:
            change, steps, is_behind = self._step(state, allowed)
            effects = state.effects + change
            return _Round(effects, gradient_at(effects), state.rounds + 1, steps, is_behind)

        def is_going(state: _Round) -> Array:
            return is_left(state).any() & (state.rounds < MAX_ROUNDS) & (state.steps < MAX_STEPS)

        zero = xp.zeros((), np.int32)
        end = while_loop(
            is_going, one_round, _Round(xp.zeros_like(first), first, zero, zero, zero > 0)
        )
        return end.effects, levels.length(end.gradient) <= allowed

    def _step(self, state: _Round, allowed: Array) -> tuple[Array, Array, Array]:
        """Effects that remove the gradient; the steps so far; and whether they fell behind."""
        levels, size = self.levels, self.levels.counts[0]
        weight, others = nonzero(levels.weight[..., :size]), nonzero(levels.weight[..., size:])
        own = state.gradient[..., :size] / weight
        if len(levels.counts) == 1:
            return own, state.steps, state.is_behind

        def schur(effects: Array) -> Array:
            u = levels.fitted(effects, 1)
            # In this order NumPy subtracts in place.
            return -levels.sums(at_rows(levels.sums(u, 0, 1) / weight, levels.codes[0]) - u, 1)

        may_factor = self._may_factor()
        root = self._dense_root() if may_factor and state.is_behind else None

        def precondition(r: Array) -> Array:
            return r / others if root is None else ((r @ root) @ root.T).astype(r.dtype)

        r = state.gradient[..., size:] - levels.sums(at_rows(own, levels.codes[0]), 1)
        patience = None
        if may_factor and not state.is_behind:
            patience = (
                sizes.SCHUR_STEPS + r.shape[-1] ** 3 / sizes.SCHUR_WORK / levels.codes[0].size
            )
        end = _conjugate_gradients(
            schur, precondition, r, others, allowed / 2, state.steps, patience
        )
        own = own - levels.sums(levels.fitted(end.effects, 1), 0, 1) / weight
        return join([own, end.effects]), end.steps, state.is_behind | end.going.any()

    def _may_factor(self) -> bool:
        levels = self.levels
        is_one = not is_jax(levels.weight) and math.prod(levels.weight.shape[:-1]) == 1
        return is_one and sum(levels.counts[1:]) <= sizes.SCHUR_LEVELS

    def _dense_root(self) -> np.ndarray | None:
        with self._lock:
            if not self._root:
                codes, w = trees.map(np.ravel, (self.levels.codes, self.levels.w))
                self._root.append(inverse_root(codes, self.levels.counts, w))
        return self._root[0]


class _Round(NamedTuple):
    effects: Array
    gradient: Array
    rounds: Array
    steps: Array
    is_behind: Array


class _Iterate(NamedTuple):
    effects: Array
    residual: Array
    direction: Array
    energy: Array  # [..., c]: `residual·precondition(residual)`
    squares: Array  # [..., c]: the squared length of the residual
    pace: Array  # [..., c]: the factor by which the last step changed that
    going: Array  # [..., c]
    steps: Array


def _conjugate_gradients(
    apply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    r: Array,
    weight: Array,
    allowed: Array,
    steps: Array,
    patience: float | None,
) -> _Iterate:
    """Solve a singular system. It stops short of the rounding in r, which no effects can remove.

    Given a `patience`, it also stops if at its last pace it would need more steps than that.
    """
    xp, first = namespace(r), dot(r / weight, r)
    least = xp.maximum(allowed * allowed, ROUND_FALL[r.dtype.itemsize] ** 2 * first)

    def step(state: _Iterate) -> _Iterate:
        z = precondition(state.residual)
        energy = dot(z, state.residual)
        direction = z + (energy / nonzero(state.energy))[..., None] * state.direction
        direction = only(state.going[..., None], direction, 0)
        image = apply(direction)
        curvature = dot(direction, image)
        length = only(curvature > 0, energy / nonzero(curvature), 0)[..., None]
        residual = state.residual - length * image
        squares = dot(residual / weight, residual)
        pace = squares / nonzero(state.squares)
        going = (curvature > 0) & (squares > least)
        effects = state.effects + length * direction
        return _Iterate(effects, residual, direction, energy, squares, pace, going, state.steps + 1)

    def is_going(state: _Iterate) -> Array:
        going = state.going.any() & (state.steps < MAX_STEPS)
        if patience is None:
            return going
        return going & ~(state.going & (state.squares * state.pace**patience > least)).any()

    none = xp.zeros_like(r)
    return while_loop(
        is_going, step, _Iterate(none, r, none, 0 * first, first, 0 * first, first > least, steps)
    )


def _newton(moved: tuple[Levels, Array], given: tuple[Levels, Array], effects: Array) -> Array:
    """The effects for the `moved` data, to first order, by the `given` Gram matrix."""
    (levels, v), solver = moved, Solver(constant(given[0]))
    gradient = variation(levels.sums(v - levels.fitted(effects)))

    def solve(_: Any, gradient: Array) -> Array:
        return solver.inverse(gradient)

    return effects + vanishing(
        lax.custom_linear_solve(given[0].gram, gradient, solve, symmetric=True)
    )
