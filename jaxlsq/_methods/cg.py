"""Conjugate gradients for least squares."""

import dataclasses
from typing import Any

from .._kernels.arrays import Array, choose, namespace
from .._kernels.doubled import times_power_of_two
from .._kernels.products import dot
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._sources.sparse import Sparse
from .._stages.scaling import Scaling
from .._stages.solved import Solved, Trace
from .._stages.spec import Keep
from .._status import Status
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

# Columns in the user's units converge more slowly. They get so many steps for each of the fit's.
LEAST_NORM_STEPS = 50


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
    z, trace = end.z, Trace(end.steps, xp.zeros_like(end.active))
    if isinstance(source, Sparse) and (status == Status.RANK_DEFICIENT).any():
        patience = min(LEAST_NORM_STEPS * (int(end.steps.max()) + 4), max_steps)
        z = _of_least_norm(data, scaling, z, tolerance.aim, patience)
    coef = z / data.scale[..., None, :]
    return data.solution(scaling, coef, None, unguarded_length(end.residual), status, trace)


def _of_least_norm(data: Standardised, scaling: Scaling, z: Any, aim: float, steps: int) -> Any:
    """With the same fit as z, the least norm in the user's units; or z, if that is not found.

    From zero, conjugate gradients stay in the span of the rows, in the units that they are given.
    """
    power = scaling.x - scaling.x.max()
    unit = times_power_of_two(data.scale / data.scale.max(), power)[..., None, :]
    operator = Operator.of(data.A / (1 / unit), data.penalty * unit[..., 0, :] ** 2)
    given = Operator.of(data.A, data.penalty)
    fitted, allowed = given.forward(z), (aim * unguarded_length(z)) ** 2

    def done(state: Iterate) -> Array:
        change = state.z * unit - z
        return dot(state.residual, state.residual) + dot(given.penalty * change, change) <= allowed

    end = conjugate_gradients(operator, fitted, given.penalty * unit * z, done, steps)
    # Much longer coefficients would leave rounding in the fit that the iteration does not see.
    is_modest = unguarded_length(end.z * unit) * aim ** (1 / 3) <= unguarded_length(z)
    return choose(done(end) & is_modest, end.z * unit, z)
