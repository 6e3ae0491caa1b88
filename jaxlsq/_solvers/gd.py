"""Gradient descent, driven by `jax.grad` of the objective."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._kernels.doubled import times_power_of_two
from .._kernels.products import dot, nonzero
from .._status import Status
from .krylov import (
    Operator,
    Standardised,
    Tolerance,
    check_options,
    default_steps,
    length,
    probe,
    random_vector,
)
from .problem import Problem, Solved, Trace, status_where
from .scaling import Frame, survey
from .tiling import map_blocks

# Power iterations for the largest eigenvalue, and the margin on it. They can miss it from an
# unlucky start, so the descent also shortens its step if it meets a greater curvature.
POWER_STEPS, STEP_MARGIN = 16, 1.1
# A loss that has grown by this factor is not coming back.
DIVERGENCE = 1e3
# The analytic gradient may differ from autodiff's by this many eps of its terms.
GRADIENT_AGREEMENT = 64


class _State(NamedTuple):
    z: Array  # where the gradient is taken
    anchor: Array  # the last point that a gradient step reached
    run: Array  # steps since momentum last restarted
    brake: Array  # what the step is divided by
    loss: Array
    gradient: Array
    disagreement: Array
    steps: Array
    active: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientDescent:
    """Gradient descent, for teaching and comparison; `"auto"` is faster and more accurate.

    Args:
        tol: The relative error of the scaled coefficients to reach. By default it works towards
            eps^¾ and accepts √eps.
        max_steps: The most steps to take.
        step: A fixed step: `params -= step * gradient`. By default, the largest safe one.
        momentum: Nesterov's, restarted whenever it points uphill.
        scale: Descend on centred columns of unit length, and not on the columns as given.
        start: The first iterate: a number, or one for each parameter, any intercept first. By
            default zero, except that under `scale` the intercept starts at the mean of y.
        history: Keep `trace.losses` and `trace.iterates`.
        verify: Compare the analytic gradient with autodiff's at every iterate, and report it in
            `trace.gradient_error` and `trace.verified`.
    """

    tol: float | None = None
    max_steps: int = 10_000
    step: float | None = None
    momentum: bool = True
    scale: bool = True
    start: Any = None
    history: bool = False
    verify: bool = False

    def __post_init__(self) -> None:
        check_options(self.tol, self.max_steps)
        if self.step is not None:
            if not 0 < self.step < np.inf:
                raise ValueError(f"step must be a positive number or None, got {self.step!r}")
            object.__setattr__(self, "step", float(self.step))
        if self.start is not None:
            start = np.asarray(self.start, float)
            if start.ndim > 1 or not np.isfinite(start).all():
                raise ValueError(f"start must be a finite number or vector, got {self.start!r}")
            object.__setattr__(self, "start", tuple(np.atleast_1d(start).tolist()))

    def solve(self, problem: Problem) -> Solved:
        count = problem.intercept + problem.X.shape[-1]
        if self.start is not None and len(self.start) not in (1, count):
            raise ValueError(
                f"start must have one entry for each of the {count} parameters, any intercept "
                f"first; got {len(self.start)}"
            )
        return map_blocks(self._solve_tile, problem)

    def _solve_tile(self, problem: Problem) -> Solved:
        frame = survey(problem)
        data = Standardised.of(problem, frame)
        space = _Coordinates.of(problem, frame, data, self.scale)
        operator, b = Operator.of(space.A, space.penalty), space.b
        zero = jnp.zeros_like(space.scale[..., None, :])
        spectrum = probe(operator, zero, default_steps(zero.shape[-1]))
        tolerance = Tolerance.of(self.tol, problem)
        rate = self._rate(operator, space.metric[..., None, :])

        def objective(z: Array) -> tuple[Array, Array]:
            residual = b - operator.forward(z)
            loss = dot(residual, residual) + dot(operator.penalty * z, z)
            return loss.sum(), loss

        def evaluate(z: Array) -> tuple[Array, Array, Array]:
            gradient, loss = jax.grad(objective, has_aux=True)(z)
            if not self.verify:
                return loss, gradient, jnp.zeros_like(loss)
            analytic = 2 * (operator.adjoint(operator.forward(z) - b) + operator.penalty * z)
            terms = 2 * (jnp.abs(z).sum(-1) + length(b))
            return loss, gradient, jnp.abs(analytic - gradient).max(-1) / nonzero(terms)

        def size(z: Array) -> Array:
            return length(z[..., problem.intercept :])

        def review(state: _State) -> _State:
            floor = tolerance.noise * (length(state.z) + jnp.sqrt(state.loss)) / 2
            goal = tolerance.aim * size(state.z) / spectrum.inverse + floor
            going = (length(state.gradient) / 2 > goal) & (state.loss <= DIVERGENCE * ceiling)
            return state._replace(active=state.active & going & (state.steps < self.max_steps))

        def advance(state: _State) -> _State:
            anchor = state.z - rate * state.gradient / state.brake[..., None]
            move = anchor - state.anchor
            uphill = dot(state.gradient, move) > 0
            run = jnp.where(uphill | (not self.momentum), 0, state.run + 1)
            z = anchor + (run / (run + 3))[..., None] * move
            z = jnp.where(state.active[..., None], z, state.z)
            loss, gradient, gap = evaluate(z)
            steps = state.steps + state.active.astype(jnp.int32)
            gap = jnp.maximum(gap, state.disagreement)
            brake, change = state.brake, z - state.z
            if self.step is None:
                curvature = dot(gradient - state.gradient, change)
                curvature /= nonzero(dot(change / nonzero(rate), change))
                brake = jnp.where(curvature > brake, STEP_MARGIN * curvature, brake)
            return review(_State(z, anchor, run, brake, loss, gradient, gap, steps, state.active))

        z = jnp.zeros_like(operator.adjoint(b) + zero)
        if self.start is not None:
            z = space.from_params(
                jnp.broadcast_to(jnp.asarray(self.start, z.dtype), z.shape), frame
            )
        loss, gradient, gap = evaluate(z)
        ceiling = loss + problem.eps * dot(b, b)
        steps, active = jnp.zeros(loss.shape, jnp.int32), jnp.ones(loss.shape, bool)
        run, brake = jnp.zeros_like(loss), jnp.ones_like(loss)
        first = review(_State(z, z, run, brake, loss, gradient, gap, steps, active))

        losses = iterates = None
        if self.history:

            def record(state: _State, _: None) -> tuple[_State, tuple[Array, Array]]:
                following = lax.cond(state.active.any(), advance, lambda same: same, state)
                return following, (state.loss, space.user_params(state.z, frame))

            end, kept = lax.scan(record, first, length=self.max_steps + 1)
            power = 2 * (frame.y + frame.w[..., None])[..., None]
            losses = times_power_of_two(jnp.moveaxis(kept[0], 0, -1), power)
            iterates = jnp.moveaxis(kept[1], 0, -2)
        else:
            end = lax.while_loop(lambda state: state.active.any(), advance, first)

        diverged = ~(end.loss <= ceiling)
        status = tolerance.status(
            spectrum, length(end.gradient) / 2, size(end.z), jnp.sqrt(end.loss)
        )
        status = jnp.maximum(status, status_where((diverged, Status.NOT_CONVERGED)))
        trace = Trace(end.steps, diverged, losses, iterates)
        if self.verify:
            verified = end.disagreement <= GRADIENT_AGREEMENT * problem.eps
            trace = trace._replace(gradient_error=end.disagreement, verified=verified)
        intercept, coef = space.params(end.z)
        residual = length(b - operator.forward(end.z))
        factor, estimate = data.solution(frame, coef, intercept, residual, status, trace)
        if intercept is not None:  # An unfinished descent need not pass through the means.
            mean = (frame.shift + data.offset)[..., None, :]  # type: ignore[operator]
            estimate = estimate._replace(level=intercept + dot(mean, coef))
        return frame.unscale(problem, factor, estimate)

    def _rate(self, operator: Operator, metric: Array) -> Array:
        """What multiplies the gradient in each coordinate."""
        if self.step is not None:
            return self.step * jnp.square(metric)
        metric /= metric.max(-1, keepdims=True)

        def multiply(_: int, v: Array) -> Array:
            v = metric * v / nonzero(length(v))[..., None]
            return metric * (operator.adjoint(operator.forward(v)) + operator.penalty * v)

        largest = length(lax.fori_loop(0, POWER_STEPS, multiply, random_vector(metric)))
        return jnp.square(metric) / nonzero(2 * STEP_MARGIN * largest)[..., None]


class _Coordinates(NamedTuple):
    """Unit columns, any column of ones first, in which the descent is carried out and judged.

    Descent on the columns as given is the same as descent on these with the gradient multiplied
    by `metric²`, the squares of the given columns' lengths.
    """

    A: Array  # [..., n, params]
    b: Array  # [..., k, n]
    penalty: Array  # [..., params]
    scale: Array  # [..., params]
    metric: Array  # [..., params]
    mean: Array | None  # [..., p]: what was taken from the columns
    level: Array | None  # [..., k]: and from the targets

    @classmethod
    def of(cls, problem: Problem, frame: Frame, data: Standardised, scaled: bool) -> "_Coordinates":
        mean, level, power = None, None, frame.x
        if problem.intercept and scaled:
            mean, level = frame.shift + data.offset, data.level  # type: ignore[operator]
        elif problem.intercept:
            data = Standardised.of(problem, frame._replace(shift=None, level=None))
            mean, level = jnp.zeros_like(data.scale), jnp.zeros_like(data.b[..., 0])
        A, penalty, scale = data.A, data.penalty, data.scale
        if problem.intercept:
            unit = nonzero(length(data.root_weights))[..., None]
            A = _prepend((data.root_weights / unit)[..., None], A)
            penalty, scale = _prepend(0 * unit, penalty), _prepend(unit, scale)
            power = _prepend(0 * power[..., :1], power)
        metric = times_power_of_two(scale, power + frame.w[..., None])
        return cls(
            A, data.b, penalty, scale, jnp.ones_like(scale) if scaled else metric, mean, level
        )

    def params(self, z: Array) -> tuple[Array | None, Array]:
        """The intercept and coefficients at `z`, in the frame's units."""
        theta = z / self.scale[..., None, :]
        if self.mean is None or self.level is None:
            return None, theta
        coef = theta[..., 1:]
        return self.level + theta[..., 0] - dot(self.mean[..., None, :], coef), coef

    def user_params(self, z: Array, frame: Frame) -> Array:
        intercept, coef = self.params(z)
        coef = frame.unscale_coef(coef)
        if intercept is None:
            return coef
        return _prepend(times_power_of_two(intercept, frame.y)[..., None], coef)

    def from_params(self, theta: Array, frame: Frame) -> Array:
        p = frame.x.shape[-1]
        coef = times_power_of_two(theta[..., -p:], frame.x[..., None, :] - frame.y[..., None])
        if self.mean is not None and self.level is not None:
            intercept = times_power_of_two(theta[..., 0], -frame.y)
            height = intercept - self.level + dot(self.mean[..., None, :], coef)
            coef = _prepend(height[..., None], coef)
        return coef * self.scale[..., None, :]


def _prepend(first: Array, rest: Array) -> Array:
    leading = jnp.broadcast_shapes(first.shape[:-1], rest.shape[:-1])
    parts = [jnp.broadcast_to(part, (*leading, part.shape[-1])) for part in (first, rest)]
    return jnp.concatenate(parts, -1)
