"""Conjugate gradients for least squares."""

import dataclasses

from .._kernels.arrays import Array, namespace
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._stages.solved import Solved, Trace
from .._stages.spec import Keep
from .krylov import (
    Iterate,
    Operator,
    Standardised,
    Tolerance,
    check_options,
    conjugate_gradients,
    default_steps,
    probe,
    unguarded_length,
)
from .targets import map_blocks


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConjugateGradient:
    """CGLS on unit columns. It never forms XᵀX, so it suits many features of modest condition.

    Args:
        tol: The relative error of the scaled coefficients to reach. By default it works towards
            eps^¾ and accepts √eps.
        max_steps: By default `200 + 40 p`, up to 20000.
    """

    tol: float | None = None
    max_steps: int | None = None

    def __post_init__(self) -> None:
        check_options(self.tol, self.max_steps)

    @property
    def work(self) -> Work:
        return Work(4, copies=True)

    def solve(self, run: Runner, keep: Keep) -> Solved:
        def step(tile: Runner) -> Solved:
            return tile.call(_solve, method=self).trimmed(keep)

        return map_blocks(run, step, self.work)


def _solve(source: Dense, *, method: ConjugateGradient) -> Solved:
    xp, scaling = namespace(source.rows.X), source.survey()
    data = Standardised.of(source, scaling)
    operator, zero = Operator.of(data.A, data.penalty), xp.zeros_like(data.scale[..., None, :])
    steps = default_steps(source.features)
    max_steps = steps if method.max_steps is None else method.max_steps
    spectrum = probe(operator, zero, max(steps, max_steps))
    tolerance = Tolerance.of(method.tol, source.features, source.spec.eps)

    def misfit(state: Iterate) -> Array:
        return unguarded_length(state.residual) + unguarded_length(operator.penalty * state.z)

    def done(state: Iterate) -> Array:
        goal = tolerance.aim * unguarded_length(state.z) / spectrum.inverse
        return state.gradient <= goal + tolerance.noise * misfit(state)

    end = conjugate_gradients(operator, data.b, zero, done, max_steps)
    status = tolerance.status(spectrum, end.gradient, unguarded_length(end.z), misfit(end))
    coef, trace = end.z / data.scale[..., None, :], Trace(end.steps, xp.zeros_like(end.active))
    return data.solution(scaling, coef, None, unguarded_length(end.residual), status, trace)
