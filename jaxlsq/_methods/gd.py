"""Gradient descent, driven by `jax.grad` of the objective."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from .._kernels.arrays import Array, join, nonzero
from .._kernels.doubled import times_power_of_two
from .._kernels.loops import varying_like
from .._kernels.products import dot
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._stages.scaling import Scaling
from .._stages.solved import Solved, Trace, status_where
from .._stages.spec import Keep
from .._status import Status
from .krylov import (
    Operator,
    Standardised,
    Tolerance,
    check_options,
    default_steps,
    probe,
    random_vector,
    unguarded_length,
)
from .targets import map_blocks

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
        step: A fixed step: `params -= step * gradient`. The gradient is that of the sum of squares,
            not of their mean, so divide a learning rate meant for the mean by the number of rows.
            By default, the largest safe step.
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
    start: float | Sequence[float] | np.ndarray | None = None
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

    @property
    def work(self) -> Work:
        """It is always compiled, since `jax.grad` drives it."""
        return Work(np.inf, copies=True)

    def solve(self, run: Runner, keep: Keep) -> Solved:
        count = run.source.spec.intercept + run.source.features
        if self.start is not None and np.size(self.start) not in (1, count):
            raise ValueError(
                f"start must have one entry for each of the {count} parameters, any intercept "
                f"first; got {np.size(self.start)}"
            )

        def step(tile: Runner) -> Solved:
            return tile.call(_descend, method=self).trimmed(keep)

        return map_blocks(run, step, self.work)

    def _descend(self, source: Dense) -> Solved:
        spec, scaling = source.spec, source.survey()
        data = Standardised.of(source, scaling)
        space = _Coordinates.of(source, scaling, data, self.scale)
        operator, b = Operator.of(space.A, space.penalty), space.b
        zero = jnp.zeros_like(space.scale[..., None, :])
        spectrum = probe(operator, zero, default_steps(zero.shape[-1]))
        tolerance = Tolerance.of(self.tol, source.features, spec.eps)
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
            terms = 2 * (jnp.abs(z).sum(-1) + unguarded_length(b))
            return loss, gradient, jnp.abs(analytic - gradient).max(-1) / nonzero(terms)

        def size(z: Array) -> Array:
            return unguarded_length(z[..., spec.intercept :])

        def review(state: _State) -> _State:
            floor = tolerance.noise * (unguarded_length(state.z) + jnp.sqrt(state.loss)) / 2
            goal = tolerance.aim * size(state.z) / spectrum.inverse + floor
            going = (unguarded_length(state.gradient) / 2 > goal) & (
                state.loss <= DIVERGENCE * ceiling
            )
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
                jnp.broadcast_to(jnp.asarray(self.start, z.dtype), z.shape), scaling
            )
        loss, gradient, gap = evaluate(z)
        ceiling = loss + spec.eps * dot(b, b)
        steps, active = jnp.zeros(loss.shape, jnp.int32), jnp.ones(loss.shape, bool)
        run, brake = jnp.zeros_like(loss), jnp.ones_like(loss)
        first = varying_like(review(_State(z, z, run, brake, loss, gradient, gap, steps, active)))

        losses = iterates = None
        if self.history:

            def record(state: _State, _: None) -> tuple[_State, tuple[Array, Array]]:
                following = lax.cond(state.active.any(), advance, lambda same: same, state)
                return following, (state.loss, space.user_params(state.z, scaling))

            end, kept = lax.scan(record, first, length=self.max_steps + 1)
            power = 2 * (scaling.y + scaling.w[..., None])[..., None]
            losses = times_power_of_two(jnp.moveaxis(kept[0], 0, -1), power)
            iterates = jnp.moveaxis(kept[1], 0, -2)
        else:
            end = lax.while_loop(lambda state: state.active.any(), advance, first)

        diverged = ~(end.loss <= ceiling)
        status = tolerance.status(
            spectrum, unguarded_length(end.gradient) / 2, size(end.z), jnp.sqrt(end.loss)
        )
        status = jnp.maximum(status, status_where((diverged, Status.NOT_CONVERGED)))
        trace = Trace(end.steps, diverged, losses, iterates)
        if self.verify:
            verified = end.disagreement <= GRADIENT_AGREEMENT * spec.eps
            trace = trace._replace(gradient_error=end.disagreement, verified=verified)
        intercept, coef = space.params(end.z)
        residual = unguarded_length(b - operator.forward(end.z))
        return data.solution(scaling, coef, intercept, residual, status, trace)

    def _rate(self, operator: Operator, metric: Array) -> Array:
        """What multiplies the gradient in each coordinate."""
        if self.step is not None:
            return self.step * jnp.square(metric)
        metric /= metric.max(-1, keepdims=True)

        def multiply(_: int, v: Array) -> Array:
            v = metric * v / nonzero(unguarded_length(v))[..., None]
            return metric * (operator.adjoint(operator.forward(v)) + operator.penalty * v)

        start = varying_like(random_vector(metric), metric)
        largest = unguarded_length(lax.fori_loop(0, POWER_STEPS, multiply, start))
        return jnp.square(metric) / nonzero(2 * STEP_MARGIN * largest)[..., None]


def _descend(source: Dense, *, method: GradientDescent) -> Solved:
    return method._descend(source)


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
    y_mean: Array | None  # [..., k]: and from the targets

    @classmethod
    def of(cls, source: Dense, scaling: Scaling, data: Standardised, scaled: bool) -> _Coordinates:
        spec, mean, y_mean, power = source.spec, None, None, scaling.x
        if data.centre is not None and scaled:
            mean, y_mean = data.centre.shift + data.centre.offset, data.y_mean
        elif spec.intercept:
            data = Standardised.of(source, scaling._replace(origin=None))
            mean, y_mean = jnp.zeros_like(data.scale), jnp.zeros_like(data.b[..., 0])
        A, penalty, scale = data.A, data.penalty, data.scale
        if spec.intercept:
            unit = nonzero(unguarded_length(data.sqrt_w))[..., None]
            A = _prepend((data.sqrt_w / unit)[..., None], A)
            penalty, scale = _prepend(0 * unit, penalty), _prepend(unit, scale)
            power = _prepend(0 * power[..., :1], power)
        metric = times_power_of_two(scale, power + scaling.w[..., None])
        return cls(
            A, data.b, penalty, scale, jnp.ones_like(scale) if scaled else metric, mean, y_mean
        )

    def params(self, z: Array) -> tuple[Array | None, Array]:
        """The intercept and coefficients at `z`, still scaled."""
        theta = z / self.scale[..., None, :]
        if self.mean is None or self.y_mean is None:
            return None, theta
        coef = theta[..., 1:]
        return self.y_mean + theta[..., 0] - dot(self.mean[..., None, :], coef), coef

    def user_params(self, z: Array, scaling: Scaling) -> Array:
        intercept, coef = self.params(z)
        coef = scaling.unscale_coef(coef)
        if intercept is None:
            return coef
        return _prepend(times_power_of_two(intercept, scaling.y)[..., None], coef)

    def from_params(self, theta: Array, scaling: Scaling) -> Array:
        p = scaling.x.shape[-1]
        coef = times_power_of_two(theta[..., -p:], scaling.x[..., None, :] - scaling.y[..., None])
        if self.mean is not None and self.y_mean is not None:
            intercept = times_power_of_two(theta[..., 0], -scaling.y)
            height = intercept - self.y_mean + dot(self.mean[..., None, :], coef)
            coef = _prepend(height[..., None], coef)
        return coef * self.scale[..., None, :]


def _prepend(first: Array, rest: Array) -> Array:
    return join([first, rest])
