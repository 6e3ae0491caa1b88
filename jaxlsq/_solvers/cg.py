"""Conjugate gradients for least squares."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from .krylov import (
    Iterate,
    Operator,
    Standardised,
    Tolerance,
    check_options,
    conjugate_gradients,
    default_steps,
    length,
    probe,
)
from .problem import Problem, Solved, Trace
from .scaling import survey
from .tiling import map_blocks


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConjugateGradient:
    """CGLS on unit columns. It never forms XᵀX, so it suits many features of modest condition.

    Args:
        tol: The relative error of the scaled coefficients to reach. By default it works towards
            eps^¾ and accepts √eps.
        max_steps: By default `200 + 40 p`.
    """

    tol: float | None = None
    max_steps: int | None = None

    def __post_init__(self) -> None:
        check_options(self.tol, self.max_steps)

    def solve(self, problem: Problem) -> Solved:
        return map_blocks(self._solve_tile, problem)

    def _solve_tile(self, problem: Problem) -> Solved:
        frame = survey(problem)
        data = Standardised.of(problem, frame)
        operator, zero = Operator.of(data.A, data.penalty), jnp.zeros_like(data.scale[..., None, :])
        steps = default_steps(problem.X.shape[-1])
        max_steps = steps if self.max_steps is None else self.max_steps
        spectrum = probe(operator, zero, max(steps, max_steps))
        tolerance = Tolerance.of(self.tol, problem)

        def misfit(state: Iterate) -> Array:
            return length(state.residual) + length(operator.penalty * state.z)

        def done(state: Iterate) -> Array:
            goal = tolerance.aim * length(state.z) / spectrum.inverse
            return state.gradient <= goal + tolerance.noise * misfit(state)

        end = conjugate_gradients(operator, data.b, zero, done, max_steps)
        status = tolerance.status(spectrum, end.gradient, length(end.z), misfit(end))
        coef = end.z / data.scale[..., None, :]
        trace = Trace(end.steps, jnp.zeros_like(end.active))
        solved = data.solution(
            frame, coef, data.intercept(frame, coef), length(end.residual), status, trace
        )
        return frame.unscale(problem, *solved)
