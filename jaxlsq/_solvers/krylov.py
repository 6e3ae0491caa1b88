"""What the iterative methods share: unit columns, conjugate gradients and a test of convergence.

A small gradient proves nothing by itself: the error is up to the gradient over the least
eigenvalue. So both methods first solve for a known random vector. Once conjugate gradients have
recovered it they have met every eigenvalue, and their steps add up to a bound on the inverse.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._kernels.products import dot, matvec, nonzero, vecmat
from .._status import Status
from .problem import DEFAULT_RCOND_IN_EPS, Estimate, Factor, Problem, Solved, Trace, status_where
from .rank import column_scale
from .scaling import Frame

# The gradient's rounding, in eps of the residual's length, is about this plus √p.
GRADIENT_NOISE = 4


class Operator(NamedTuple):
    """The matrix `AᵀA + diag(penalty)`, known by its products with vectors `[..., k, p]`."""

    forward: Callable[[Array], Array]
    adjoint: Callable[[Array], Array]
    penalty: Array

    @classmethod
    def of(cls, A: Array, penalty: Array) -> "Operator":
        A = A[..., None, :, :]
        return cls(lambda z: matvec(A, z), lambda r: vecmat(r, A), penalty[..., None, :])


class Iterate(NamedTuple):
    """The state of conjugate gradients."""

    z: Array
    residual: Array
    direction: Array
    gradient: Array  # its length
    inverse_trace: Array  # of the operator, over the directions met so far
    steps: Array
    active: Array


def length(v: Array) -> Array:
    return jnp.sqrt(dot(v, v))


def conjugate_gradients(
    operator: Operator, b: Array, h: Array, done: Callable[[Iterate], Array], max_steps: int
) -> Iterate:
    """Solve `(AᵀA + diag(penalty)) z = Aᵀb + h` by CGLS, each problem until it is `done`."""

    def step(state: Iterate) -> Iterate:
        d, active = state.direction, state.active
        image = operator.forward(d)
        curvature = nonzero(dot(image, image) + dot(operator.penalty * d, d))
        alpha = jnp.where(active, jnp.square(state.gradient) / curvature, 0)[..., None]
        z, residual = state.z + alpha * d, state.residual - alpha * image
        descent = operator.adjoint(residual) + h - operator.penalty * z
        gradient = length(descent)
        beta = jnp.where(active, jnp.square(gradient / nonzero(state.gradient)), 0)[..., None]
        inverse_trace = state.inverse_trace + jnp.where(active, dot(d, d) / curvature, 0)
        steps = state.steps + active.astype(jnp.int32)
        return review(
            Iterate(z, residual, descent + beta * d, gradient, inverse_trace, steps, active)
        )

    def review(state: Iterate) -> Iterate:
        going = (state.gradient > 0) & (state.steps < max_steps) & ~done(state)
        return state._replace(active=state.active & going)

    descent = operator.adjoint(b) + h
    shape = descent.shape[:-1]
    start = Iterate(
        z=jnp.zeros_like(descent),
        residual=jnp.broadcast_to(b, (*shape, b.shape[-1])),
        direction=descent,
        gradient=length(descent),
        inverse_trace=jnp.zeros(shape, b.dtype),
        steps=jnp.zeros(shape, jnp.int32),
        active=jnp.ones(shape, bool),
    )
    return lax.while_loop(lambda state: state.active.any(), step, review(start))


def default_steps(p: int) -> int:
    """Rounding makes conjugate gradients take many times the p steps of exact arithmetic."""
    return 200 + 40 * p


def random_vector(like: Array) -> Array:
    """One fixed vector with entries of size 1 to 2, in the shape of `like`."""
    uniform = np.random.default_rng(0).uniform(-1, 1, like.shape[-1])
    return jnp.broadcast_to(jnp.asarray(uniform + np.sign(uniform), like.dtype), like.shape)


class Spectrum(NamedTuple):
    """What solving for a known vector showed, `[..., 1]` for each design."""

    inverse: Array  # bounds the reciprocal of the least eigenvalue that is not zero
    singular: Array
    complete: Array  # whether the search finished


def probe(operator: Operator, like: Array, max_steps: int) -> Spectrum:
    """Find how far a gradient of `operator` can understate the error."""
    target, eps = random_vector(like), float(jnp.finfo(like.dtype).eps)
    size = length(target)

    def done(state: Iterate) -> Array:
        error = target - state.z
        misfit = dot(state.residual, state.residual) + dot(operator.penalty * error, error)
        # An error that the operator cannot see lies in its null space.
        unseen = misfit <= jnp.square(DEFAULT_RCOND_IN_EPS * eps * size)
        return (length(error) <= eps**0.5 * size) | unseen

    end = conjugate_gradients(
        operator, operator.forward(target), operator.penalty * target, done, max_steps
    )
    singular = length(target - end.z) > 4 * eps**0.5 * size
    return Spectrum(jnp.maximum(end.inverse_trace, 1), singular, done(end))


class Tolerance(NamedTuple):
    """The relative error to work towards, and the one that still counts as converged."""

    aim: float
    accept: float
    noise: float  # of the gradient, relative to the residual

    @classmethod
    def of(cls, tol: float | None, problem: Problem) -> "Tolerance":
        eps = problem.eps
        noise = (GRADIENT_NOISE + problem.X.shape[-1] ** 0.5) * eps
        return cls(eps**0.75, eps**0.5, noise) if tol is None else cls(tol, tol, noise)

    def status(self, spectrum: Spectrum, gradient: Array, z: Array, residual: Array) -> Array:
        """The verdict on an iterate, from the lengths of three of its vectors."""
        converged = gradient <= self.accept * z / spectrum.inverse + self.noise * residual
        # The residual's own rounding is magnified by κ, whatever the gradient says.
        floor = jnp.finfo(z.dtype).eps * jnp.sqrt(spectrum.inverse)
        return status_where(
            (spectrum.singular, Status.RANK_DEFICIENT),
            (GRADIENT_NOISE * floor > max(self.accept, self.noise**0.5), Status.ILL_CONDITIONED),
            (~(converged & spectrum.complete), Status.NOT_CONVERGED),
        )


class Standardised(NamedTuple):
    """A problem with weighted, centred columns of unit length, in the units of a frame."""

    A: Array  # [..., n, p]
    b: Array  # [..., k, n]
    penalty: Array  # [..., p]
    scale: Array  # [..., p]: what the columns were divided by
    root_weights: Array  # [..., n]
    offset: Array | None
    level: Array | None

    @classmethod
    def of(cls, problem: Problem, frame: Frame) -> "Standardised":
        X, Y, w = frame.scale(problem).rows(frame.shift, frame.level)
        w = jnp.ones_like(X[..., 0]) if w is None else w
        offset, level, mean = None, None, None
        if frame.shift is not None and frame.level is not None:
            total = w.sum(-1, keepdims=True)
            offset, rise = (vecmat(w, columns) / nonzero(total) for columns in (X, Y))
            X, Y = X - offset[..., None, :], Y - rise[..., None, :]
            level, mean = frame.level + rise, jnp.sqrt(total) * frame.shift
        root = jnp.sqrt(w)
        A, b = X * root[..., None], Y.mT * root[..., None, :]
        ridge = frame.penalty(problem)
        ridge = jnp.zeros_like(A[..., 0, :]) if ridge is None else ridge
        lengths = jnp.sqrt(jnp.square(A).sum(-2) + ridge)
        scale = column_scale(lengths, mean)
        # Scaling up a column that holds only rounding would pass it off as signal.
        real = lengths > DEFAULT_RCOND_IN_EPS * problem.eps * scale
        A = jnp.where(real[..., None, :], A / scale[..., None, :], 0)
        return cls(A, b, ridge / jnp.square(scale), scale, root, offset, level)

    def intercept(self, frame: Frame, coef: Array) -> Array | None:
        """The intercept that goes with `coef` `[..., k, p]`."""
        if frame.shift is None or self.offset is None or self.level is None:
            return None
        return self.level - dot((frame.shift + self.offset)[..., None, :], coef)

    def solution(
        self,
        frame: Frame,
        coef: Array,
        intercept: Array | None,
        residual: Array,
        status: Array,
        trace: Trace,
    ) -> Solved:
        unit = None if frame.shift is None else length(self.root_weights)
        rank = jnp.full_like(frame.nobs, -1)
        factor = Factor(None, rank, None, frame.nobs, None, frame.shift, self.offset, unit)
        return factor, Estimate(
            coef, intercept, self.level, residual, length(self.b), status, trace
        )


def check_options(tol: float | None, max_steps: int | None) -> None:
    if tol is not None and not 0 <= tol < 1:
        raise ValueError(f"tol must be in [0, 1) or None, got {tol!r}")
    if max_steps is not None and not (isinstance(max_steps, int | np.integer) and max_steps >= 0):
        raise ValueError(f"max_steps must be a non-negative integer, got {max_steps!r}")
