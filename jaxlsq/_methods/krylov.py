"""What the iterative methods share: unit columns, conjugate gradients and a test of convergence.

A small gradient proves nothing by itself: the error is up to the gradient over the least
eigenvalue. So both methods first solve for a known random vector. Once conjugate gradients have
recovered it they have met every eigenvalue, and their steps add up to a bound on the inverse.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._kernels import sizes
from .._kernels.arrays import Array, namespace, nonzero, only
from .._kernels.loops import while_loop
from .._kernels.products import dot, matvec, vecmat
from .._sources.dense import Dense
from .._sources.sparse import Sparse
from .._stages.rank import column_scale
from .._stages.rows import Rows, first_moments, means
from .._stages.scaling import Scaling
from .._stages.solved import Centre, Factor, Solved, Trace, status_where
from .._stages.spec import DEFAULT_RCOND_IN_EPS
from .._status import Status
from .implicit_centring import SparseColumns

# The gradient's rounding, in eps of the residual's length, is about this plus √p.
GRADIENT_NOISE = 4


class Operator(NamedTuple):
    """The matrix `AᵀA + diag(penalty)`, known by its products with vectors `[..., k, p]`."""

    forward: Callable[[Array], Array]
    adjoint: Callable[[Array], Array]
    penalty: Array

    @classmethod
    def of(cls, A: Array | SparseColumns, penalty: Array) -> Operator:
        if isinstance(A, SparseColumns):
            return cls(A.forward, A.adjoint, penalty[..., None, :])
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


def unguarded_length(v: Array) -> Array:
    """`norm`, for vectors that are scaled already and so cannot overflow."""
    return namespace(v).sqrt(dot(v, v))


def conjugate_gradients(
    operator: Operator, b: Array, h: Array, done: Callable[[Iterate], Array], max_steps: int
) -> Iterate:
    """Solve `(AᵀA + diag(penalty)) z = Aᵀb + h` by CGLS, each problem until it is `done`."""
    xp = namespace(b)

    def step(state: Iterate) -> Iterate:
        d, active = state.direction, state.active
        image = operator.forward(d)
        curvature = nonzero(dot(image, image) + dot(operator.penalty * d, d))
        alpha = xp.where(active, xp.square(state.gradient) / curvature, 0)[..., None]
        z, residual = state.z + alpha * d, state.residual - alpha * image
        descent = operator.adjoint(residual) + h - operator.penalty * z
        gradient = unguarded_length(descent)
        beta = xp.where(active, xp.square(gradient / nonzero(state.gradient)), 0)[..., None]
        inverse_trace = state.inverse_trace + xp.where(active, dot(d, d) / curvature, 0)
        steps = state.steps + active.astype(np.int32)
        return review(
            Iterate(z, residual, descent + beta * d, gradient, inverse_trace, steps, active)
        )

    def review(state: Iterate) -> Iterate:
        going = (state.gradient > 0) & (state.steps < max_steps) & ~done(state)
        return state._replace(active=state.active & going)

    descent = operator.adjoint(b) + h
    shape = descent.shape[:-1]
    start = Iterate(
        z=xp.zeros_like(descent),
        residual=xp.broadcast_to(b, (*shape, b.shape[-1])),
        direction=descent,
        gradient=unguarded_length(descent),
        inverse_trace=xp.zeros(shape, b.dtype),
        steps=xp.zeros(shape, np.int32),
        active=xp.ones(shape, bool),
    )
    return while_loop(lambda state: state.active.any(), step, review(start))


def default_steps(p: int) -> int:
    """Rounding makes conjugate gradients take many times the p steps of exact arithmetic."""
    return min(200 + 40 * p, sizes.MOST_STEPS)


def random_vector(like: Array) -> Array:
    """One fixed vector with entries of size 1 to 2, in the shape of `like`."""
    xp = namespace(like)
    uniform = np.random.default_rng(0).uniform(-1, 1, like.shape[-1])
    return xp.broadcast_to(xp.asarray(uniform + np.sign(uniform), like.dtype), like.shape)


class Spectrum(NamedTuple):
    """What solving for a known vector showed, `[..., 1]` for each design."""

    inverse: Array  # bounds the reciprocal of the least eigenvalue that is not zero
    singular: Array
    complete: Array  # whether the search finished


def probe(operator: Operator, like: Array, max_steps: int, skip: Array | bool = False) -> Spectrum:
    """Find how far a gradient of `operator` can understate the error, except where `skip`."""
    target, eps = random_vector(like), float(np.finfo(like.dtype).eps)
    size = unguarded_length(target)

    def done(state: Iterate) -> Array:
        error = target - state.z
        misfit = dot(state.residual, state.residual) + dot(operator.penalty * error, error)
        # An error that the operator cannot see lies in its null space.
        unseen = misfit <= (DEFAULT_RCOND_IN_EPS * eps * size) ** 2
        return (unguarded_length(error) <= eps**0.5 * size) | unseen | skip

    end = conjugate_gradients(
        operator, operator.forward(target), operator.penalty * target, done, max_steps
    )
    singular = unguarded_length(target - end.z) > 4 * eps**0.5 * size
    return Spectrum(namespace(like).maximum(end.inverse_trace, 1), singular, done(end))


class Tolerance(NamedTuple):
    """The relative error to work towards, and the one that still counts as converged."""

    aim: float
    accept: float
    noise: float  # of the gradient, relative to the residual

    @classmethod
    def of(cls, tol: float | None, p: int, eps: float) -> Tolerance:
        noise = (GRADIENT_NOISE + p**0.5) * eps
        return cls(eps**0.75, eps**0.5, noise) if tol is None else cls(tol, tol, noise)

    def is_out_of_reach(self, spectrum: Spectrum) -> Array:
        """The residual's own rounding is magnified by κ, whatever the gradient says."""
        inverse = spectrum.inverse
        floor = np.finfo(inverse.dtype).eps * namespace(inverse).sqrt(inverse)
        return GRADIENT_NOISE * floor > max(self.accept, self.noise**0.5)

    def status(self, spectrum: Spectrum, gradient: Array, z: Array, residual: Array) -> Array:
        """The verdict on an iterate, from the lengths of three of its vectors."""
        allowed = self.accept * z / spectrum.inverse + self.noise * residual
        converged = (gradient <= allowed) & (allowed < np.inf)
        return status_where(
            (spectrum.singular, Status.RANK_DEFICIENT),
            (self.is_out_of_reach(spectrum), Status.ILL_CONDITIONED),
            (~(converged & spectrum.complete), Status.NOT_CONVERGED),
        )


class _Weighted(NamedTuple):
    """A scaled problem, weighted, and centred if there is an intercept."""

    A: Any
    b: Array
    squares: Array  # [..., p]: of the columns of A
    sqrt_w: Array
    centre: Centre | None
    y_mean: Array | None

    @classmethod
    def of(cls, rows: Rows, scaling: Scaling) -> _Weighted:
        X, Y, w = scaling.centred(rows)
        xp, centre, y_mean = namespace(X), None, None
        sqrt_w = xp.ones_like(X[..., 0]) if w is None else xp.sqrt(w)
        if (origin := scaling.origin) is not None:
            rest = means(*first_moments(X, Y, w))
            X, Y = X - rest.x[..., None, :], Y - rest.y[..., None, :]
            centre, y_mean = Centre(origin.x, rest.x, unguarded_length(sqrt_w)), origin.y + rest.y
        A, b = X * sqrt_w[..., None], Y.mT * sqrt_w[..., None, :]
        return cls(A, b, xp.square(A).sum(-2), sqrt_w, centre, y_mean)

    @classmethod
    def of_sparse(cls, source: Sparse, scaling: Scaling) -> _Weighted:
        (X, w), origin = source.scaled(scaling), scaling.origin
        found = cls.of(source.without_x.rows, scaling.without_x())
        if origin is None or found.centre is None:
            A, centre = SparseColumns.of(X, w, intercept=False), None
        else:
            shift = np.where(X.heavy_columns(w), origin.x, 0)
            A = SparseColumns.of(X.measured(shift, w), w, intercept=True)
            offset = A.means.astype(X.dtype).reshape(shift.shape)
            centre = found.centre._replace(shift=shift, offset=offset)
        squares = A.squares.astype(X.dtype).reshape(scaling.x.shape)
        return found._replace(A=A, squares=squares, centre=centre)


class Standardised(NamedTuple):
    """A scaled problem with weighted, centred columns of unit length."""

    A: Any  # [..., n, p], or `SparseColumns`
    b: Array  # [..., k, n]
    penalty: Array  # [..., p]
    scale: Array  # [..., p]: what the columns were divided by
    sqrt_w: Array  # [..., n]
    centre: Centre | None
    y_mean: Array | None  # [..., k]

    @classmethod
    def of(cls, source: Dense, scaling: Scaling) -> Standardised:
        if isinstance(source, Sparse):
            A, b, squares, sqrt_w, centre, y_mean = _Weighted.of_sparse(source, scaling)
        else:
            A, b, squares, sqrt_w, centre, y_mean = _Weighted.of(source.rows, scaling)
        xp, ridge, mean = namespace(b), scaling.penalty(source.spec), None
        if centre is not None:
            mean = centre.sqrt_weight[..., None] * (centre.shift + centre.offset)
        ridge = xp.zeros_like(squares) if ridge is None else ridge
        lengths = xp.sqrt(squares + ridge)
        scale = column_scale(lengths, mean)
        # Scaling up a column that holds only rounding would pass it off as signal.
        real = lengths > DEFAULT_RCOND_IN_EPS * source.spec.eps * scale
        A = A / only(real, xp.ones_like(scale), np.inf)[..., None, :]
        if mean is not None:
            scale = _unit_where_safe(A, ridge, xp.where(real, lengths, scale), scale)
        return cls(
            A / scale[..., None, :], b, ridge / xp.square(scale), scale, sqrt_w, centre, y_mean
        )

    def at_means(self, coef: Array) -> Array:
        """`[..., k]`: what `coef` `[..., k, p]` adds to the intercept at the means of X."""
        assert self.centre is not None
        return dot((self.centre.shift + self.centre.offset)[..., None, :], coef)

    def solution(
        self,
        scaling: Scaling,
        coef: Array,
        intercept: Array | None,
        residual: Array,
        status: Array,
        trace: Trace,
    ) -> Solved:
        """The answer in the user's units. With no `intercept`, it goes through the means."""
        y_mean = self.y_mean
        if intercept is not None:
            y_mean = intercept + self.at_means(coef)
        elif y_mean is not None:
            intercept = y_mean - self.at_means(coef)
        rank = namespace(coef).full_like(scaling.nobs, -1)
        factor = Factor(None, rank, None, scaling.nobs, None, self.centre, scaling.log_weights)
        total = unguarded_length(self.b)
        solved = Solved.of(
            factor, coef, intercept, y_mean, residual, total, status=status, rung=0, trace=trace
        )
        return scaling.unscale(solved)


def _unit_where_safe(A: Any, ridge: Array, lengths: Array, rank_scale: Array) -> Array:
    """What to divide centred columns by: their `lengths`, so that an offset changes nothing.

    But centring magnifies the rounding of the input, which can hide that columns are dependent. At
    unit length they would be hopelessly ill-conditioned. Such a design gets `rank_scale`, under
    which that direction is null, as it is for the direct methods.
    """
    xp, p = namespace(lengths), lengths.shape[-1]
    operator = Operator.of(A / lengths[..., None, :], ridge / xp.square(lengths))
    is_same = (rank_scale == lengths).all(-1)[..., None]
    spectrum = probe(operator, lengths[..., None, :], default_steps(p), skip=is_same)
    tolerance = Tolerance.of(None, p, float(np.finfo(lengths.dtype).eps))
    return xp.where(tolerance.is_out_of_reach(spectrum) | ~spectrum.complete, rank_scale, lengths)


def check_options(tol: float | None, max_steps: int | None) -> None:
    if tol is not None and not 0 <= tol < 1:
        raise ValueError(f"tol must be in [0, 1) or None, got {tol!r}")
    if max_steps is not None and not (isinstance(max_steps, int | np.integer) and max_steps >= 0):
        raise ValueError(f"max_steps must be a non-negative integer, got {max_steps!r}")
