"""A robust fit at its solution: the weights, scale, standard errors and derivatives."""

import functools
import math
from typing import NamedTuple

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from .._kernels import trees
from .._kernels.arrays import (
    Array,
    choose,
    constant,
    finite,
    is_jax,
    namespace,
    nonzero,
    only,
    safe_sqrt,
    variation,
)
from .._kernels.factorisations import svd
from .._kernels.products import dot, matmul, matvec, norm, vecmat
from .._kernels.selection import middle_values
from .._methods.deferred import differentiable
from .._methods.derivative import with_factor_derivatives
from .._methods.solve import for_no_problems, without_blank_feature
from .._methods.targets import without_targets
from .._runners.runner import Runner
from .._sources.dense import Dense
from .._stages.solved import Factor, Solved, Spread
from .._stages.spec import DEFAULT_RCOND_IN_EPS
from .._status import Status
from .reweighting import MEDIAN_SIZE, WORK, Loss, Plane, Reweighting, State, farthest, least_size

# Iteration stops at rounding level, so an exact fit leaves residuals within a few times that.
EXACT_WITHIN = 4
# Each step of the model adds one order of derivative.
DERIVATIVE_ORDER = 3


class MEstimate(NamedTuple):
    solved: Solved
    weights: Array  # [..., k, n]: what the loss gave each row
    steps: Array  # [..., k]


def m_estimate(run: Runner, method: Reweighting) -> MEstimate:
    """Fit each target of dense problems alone."""
    given: Dense = run.source
    if math.prod(given.batch) * given.targets == 0:
        return for_no_problems(lambda one: m_estimate(run.over(one), method), given)
    source = given.with_features()
    apart = run.over(source.with_rows(source.features).targets_apart())
    state = method.solve(apart)

    def conclude(tile: Runner, state: State) -> tuple[Solved, Array]:
        return tile.call(_conclude, state, loss=method.loss)

    # Reverse mode through a loop over tiles would cost the whole of X for each.
    is_traced = is_jax(source.rows.X)
    solved, weights = conclude(apart, state) if is_traced else apart.map(conclude, state, work=WORK)
    solved = solved if given.features else without_blank_feature(solved)
    return MEstimate(solved, weights[..., : given.rows_in_all], state.steps - 1)


def _conclude(source: Dense, state: State, *, loss: Loss) -> tuple[Solved, Array]:
    xp, factor, intercept = namespace(state.scale), state.factor, source.spec.intercept
    failed = state.status >= Status.TOO_FEW_ROWS.value
    plane = trees.map(finite, state.plane)
    sample = _Sample.of(source, state, plane, failed)
    if is_jax(state.scale):
        factor = _least_squares_factor(source, state, plane)
        plane = differentiable(
            plane, functools.partial(_model, loss), (sample, plane, state.factor)
        )
    r, scale, weights, excess = sample.judge(plane, loss)

    nobs = factor.nobs.astype(r.dtype)
    rank = factor.rank.astype(r.dtype) + int(intercept)
    inflation = _huber_spread(r / scale[..., None], sample.sqrt_w > 0, loss, nobs, rank)
    scale = only(~sample.exact, scale, 0)
    # A row that lies `excess` times as far as `judge` put it has that much less weight.
    root_excess = xp.sqrt(excess)
    sqrt_w, y = sample.sqrt_w * safe_sqrt(weights) / root_excess, sample.y
    if intercept:
        y = y - plane.height[..., None]
        y = y - (dot(sqrt_w * sqrt_w, y) / nonzero(dot(sqrt_w, sqrt_w)))[..., None]
    residual, total = norm(safe_sqrt(weights) * r * root_excess), norm(sqrt_w * y)

    def blank(a: Array) -> Array:
        return choose(~failed, a, np.nan)

    at_zero = at_means = None
    if factor.centre is not None:
        at_zero = blank(plane.height - dot(plane.shift, plane.coef))
        at_means = blank(plane.height + dot(finite(factor.centre.offset), plane.coef))
    solved = Solved(
        # There is no Gaussian likelihood.
        factor=factor._replace(log_weights=xp.full_like(scale, np.nan)),
        coef=blank(plane.coef),
        status=state.status,
        rung=state.rung,
        intercept=at_zero,
        y_mean=at_means,
        residual=blank(residual),
        rss=blank(residual * residual),
        unexplained=blank(only(total > 0, (residual / nonzero(total)) ** 2)),
        spread=Spread(blank(scale * inflation), None, None),
        scale=blank(scale),
    )
    return solved, blank(weights / excess)


def _least_squares_factor(source: Dense, state: State, plane: Plane) -> Factor:
    """The factor is that of plain least squares, and takes its derivatives from there."""
    height, status = plane.height[..., None], state.status[..., None]
    coef = plane.coef[..., None, :]
    solved = Solved.of(state.factor, coef, height, height, height, height, status=status, rung=0)
    return without_targets(with_factor_derivatives(solved, source).factor, state.status.ndim)


class _Sample(NamedTuple):
    """One target's rows, finite everywhere, and what stays fixed as they vary."""

    X: Array  # [..., n, p]
    y: Array  # [..., n]
    sqrt_w: Array  # [..., n]: 0 where a row does not count
    middle: Array  # [..., 2]: the rows whose residuals make the median
    inliers: Array  # [..., n]: the rows that are fitted exactly
    exact: Array  # [...]: whether they are the majority

    @classmethod
    def of(cls, source: Dense, state: State, plane: Plane, failed: Array) -> _Sample:
        rows, xp, w = source.rows, namespace(failed), source.rows.row_weights()
        X, Y = (finite(rows.measured(a, None, w)) for a in (rows.X, rows.Y))
        y = Y[..., 0]
        sqrt_w = xp.where(
            failed[..., None], 0, xp.ones_like(y) if w is None else safe_sqrt(finite(w))
        )
        counts, nobs = sqrt_w > 0, xp.where(failed, 0, state.factor.nobs)
        r = constant(abs(plane.residuals(X, y)))
        errors = only(counts & ~xp.isnan(r), constant(sqrt_w) * r, np.inf)
        values = middle_values(errors, nobs, state.scale * MEDIAN_SIZE)
        middle = [abs(errors - finite(value)[..., None]).argmin(-1) for value in values]
        inliers = counts & (r <= EXACT_WITHIN * plane.rounding(X, least_size(y, counts)))
        exact = (2 * inliers.sum(-1, dtype=nobs.dtype) > nobs) | (nobs == 0)
        return cls(X, y, sqrt_w, xp.stack(middle, -1), inliers, exact)

    def judge(self, plane: Plane, loss: Loss) -> tuple[Array, Array, Array, Array]:
        """The weighted residuals, their scale (1 for an exact fit) and the loss's weights.

        A residual beyond the `farthest` is brought in to that. The last result is the factor.
        """
        xp, r = namespace(self.y), plane.residuals(self.X, self.y)
        scale = abs(xp.take_along_axis(self.sqrt_w * r, self.middle, -1)).mean(-1) / MEDIAN_SIZE
        scale = xp.where(self.exact, 1, nonzero(scale))
        reach = constant(farthest(loss, r) * scale[..., None] / self.sqrt_w)
        is_far = (abs(r) > reach) & ~self.inliers
        excess = xp.minimum(only(is_far, abs(r), 1) / only(is_far, reach, 1), np.finfo(r.dtype).max)
        r = self.sqrt_w * only(~is_far, r, xp.copysign(reach, constant(r)))
        weights = only(self.sqrt_w > 0, loss.weight(r / scale[..., None]), 0)
        weights = xp.where(self.exact[..., None], self.inliers.astype(r.dtype), weights)
        return r, scale, weights, excess


def _huber_spread(u: Array, counts: Array, loss: Loss, nobs: Array, rank: Array) -> Array:
    """The factor, in scales, on the standard errors of least squares (Huber 1981, section 7.6)."""
    xp, slope = namespace(u), only(counts, loss.slope(u), 0)
    n = xp.maximum(nobs, 1)
    mean = slope.sum(-1) / n
    variance = xp.square(only(counts, slope - mean[..., None], 0)).sum(-1) / nonzero(n - 1)
    correction = 1 + rank / n * variance / xp.square(nonzero(mean))
    return (
        correction
        * norm(u * loss.weight(u))
        / xp.sqrt(xp.maximum(n - rank, 1))
        / abs(nonzero(mean))
    )


def _model(loss: Loss, data: tuple[_Sample, Plane, Factor]) -> Plane:
    """The solution as a function of the data, from the equations `Xᵀ W r = 0` that define it.

    W depends on the solution, directly and through the scale, so these are not the normal equations
    of any weighted problem. Newton steps that start at the solution, and keep its Jacobian, leave
    the value alone and differentiate it implicitly. They work in whitened coordinates.
    """
    sample, plane, factor = data
    assert factor.root is not None
    root, offset, rise = (
        finite(factor.root),
        jnp.zeros_like(plane.shift),
        jnp.zeros_like(plane.height),
    )
    if factor.centre is not None:
        offset, rise = finite(factor.centre.offset), finite(1 / factor.centre.sqrt_weight)

    def moved(z: Array) -> Plane:
        change = matvec(root, z[..., 1:])
        height = plane.height + rise * z[..., 0] - dot(offset, change)
        return Plane(plane.coef + change, height, plane.shift)

    def equations(z: Array, sample: _Sample) -> Array:
        r, _, weights, _ = sample.judge(moved(z), loss)
        pull = sample.sqrt_w * weights * r
        total = pull.sum(-1, keepdims=True)
        slopes = vecmat(pull, sample.X - plane.shift[..., None, :]) - offset * total
        return jnp.concatenate([rise[..., None] * total, vecmat(slopes, root)], -1)

    z = jnp.zeros((*plane.height.shape, 1 + root.shape[-1]), root.dtype)
    shared = jnp.zeros((*(1,) * plane.height.ndim, z.shape[-1]), z.dtype)
    jacobian = jax.jacfwd(lambda step: equations(z + step, constant(sample)))(shared)
    U, s, Vt = svd(jacobian.reshape(*z.shape, z.shape[-1]))
    kept = s > DEFAULT_RCOND_IN_EPS * np.finfo(s.dtype).eps * s[..., :1]
    inverse = matmul(Vt.mT * jnp.where(kept, 1 / nonzero(s), 0)[..., None, :], U.mT)
    for _ in range(DERIVATIVE_ORDER):
        z = z - matvec(inverse, variation(equations(z, sample)))
    return moved(z)
