"""The result of `fit_robust`: weights, scale, standard errors and derivatives at the solution."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._kernels.factorisations import svd
from .._kernels.products import dot, matmul, matvec, nonzero, vecmat
from .._kernels.selection import middle_values
from .._solvers.batching import targets_apart
from .._solvers.derivative import attach, variation
from .._solvers.problem import DEFAULT_RCOND_IN_EPS, Estimate, Factor, Problem
from .._solvers.reweighting import MEDIAN_SIZE, Line, Loss, State, least_size
from .._solvers.scaling import finite
from .._solvers.solve import Result, conclude
from .._status import Status
from .covariance import Spread
from .fit import Fit
from .portable import length, root_of
from .solution import Values

# Iteration stops at rounding level, so an exact fit leaves residuals within a few times that.
EXACT_WITHIN = 4
# Each step of the model adds one order of derivative.
DERIVATIVE_ORDER = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RobustFit(Fit):
    """A batch of M-estimates. `rss` and `r2` count each row by its final weight.

    Attributes:
        scale: `[...]` or `[..., k]`: the median size of the residuals over that of a standard
            normal error; 0 if more than half the rows are fitted exactly. `sigma` is the same.
        weights: `[..., n]` or `[..., n, k]`: what the loss gave each row, from 0 to 1, apart from
            any weight that it came with. A dropped row has 0.
        steps: The number of reweighted solves.
    """

    scale: Values
    weights: Values
    steps: Values

    _TARGETS_LAST: ClassVar[tuple[str, ...]] = ("coef", "weights")
    _METHOD: ClassVar[str | None] = "Robust regression"

    def _shown(self) -> tuple[str, ...]:
        return ("intercept", "coef", "scale", "nobs", "steps")


class _Rows(NamedTuple):
    """One target's rows, finite everywhere, and what stays fixed as they vary."""

    X: Array  # [..., n, p]
    y: Array  # [..., n]
    root: Array  # [..., n]: √weight, and 0 where a row does not count
    middle: Array  # [..., 2]: the rows whose residuals make the median
    inliers: Array  # [..., n]: the rows that are fitted exactly
    exact: Array  # [...]: whether they are the majority

    @classmethod
    def of(cls, problem: Problem, state: State, line: Line, failed: Array) -> "_Rows":
        w = problem.row_weights()
        X, y = finite(problem.X), finite(problem.Y[..., 0])
        root = jnp.ones_like(y) if w is None else finite(root_of(finite(w)))
        root = jnp.where(failed[..., None], 0, root)
        counts, nobs = root > 0, jnp.where(failed, 0, state.factor.nobs)
        r = lax.stop_gradient(jnp.abs(line.residuals(X, y)))
        sizes = jnp.where(counts & ~jnp.isnan(r), lax.stop_gradient(root) * r, jnp.inf)
        values = middle_values(sizes, nobs, state.scale * MEDIAN_SIZE)
        middle = [jnp.abs(sizes - finite(value)[..., None]).argmin(-1) for value in values]
        inliers = counts & (r <= EXACT_WITHIN * line.rounding(X, least_size(y, counts)))
        exact = (2 * inliers.sum(-1, dtype=nobs.dtype) > nobs) | (nobs == 0)
        return cls(X, y, root, jnp.stack(middle, -1), inliers, exact)

    def judge(self, line: Line, loss: Loss) -> tuple[Array, Array, Array]:
        """The weighted residuals, their scale (1 for an exact fit) and the loss's weights."""
        r = self.root * line.residuals(self.X, self.y)
        scale = jnp.abs(jnp.take_along_axis(r, self.middle, -1)).mean(-1) / MEDIAN_SIZE
        scale = jnp.where(self.exact, 1, nonzero(scale))
        weights = jnp.where(self.root > 0, loss.weight(r / scale[..., None]), 0)
        return r, scale, jnp.where(self.exact[..., None], self.inliers.astype(r.dtype), weights)


def conclude_robust(
    problem: Problem, state: State, loss: Loss, differentiable: bool
) -> tuple[Result, Spread, Array, Array]:
    """The result, its covariance, the scale `[..., k]` and the weights `[..., k, n]`."""
    failed = state.status >= Status.TOO_FEW_ROWS.value
    line = jax.tree.map(finite, state.line)
    rows = _Rows.of(targets_apart(problem), state, line, failed)
    if differentiable:
        model = _model(rows, line, state.factor, loss)
        line = Line(attach(line.coef, model.coef), attach(line.height, model.height), line.shift)
    r, scale, weights = rows.judge(line, loss)

    nobs = state.factor.nobs.astype(r.dtype)
    rank = state.factor.rank.astype(r.dtype) + problem.intercept
    spread = _huber_spread(r / scale[..., None], rows.root > 0, loss, nobs, rank)
    scale = jnp.where(rows.exact, 0, scale)
    root, y = rows.root * root_of(weights), rows.y - line.height[..., None] * problem.intercept
    if problem.intercept:
        y -= (dot(root * root, y) / nonzero(dot(root, root)))[..., None]
    residual, total = length(root_of(weights) * r), length(root * y)

    # The factor is that of plain least squares, and takes its derivatives from there.
    height = line.height if problem.intercept else None
    estimate = Estimate(line.coef, height, height, residual, total, state.status)
    result = conclude(
        state.factor, lax.stop_gradient(estimate), problem if differentiable else None
    )

    def blank(a: Array) -> Array:
        return jnp.where(jnp.expand_dims(failed, range(failed.ndim, a.ndim)), jnp.nan, a)

    result = result._replace(
        coef=blank(line.coef),
        rss=blank(residual * residual),
        unexplained=blank(jnp.where(total > 0, jnp.square(residual / nonzero(total)), jnp.nan)),
        residual=blank(
            scale * jnp.sqrt(jnp.maximum(nobs - rank, 0))
        ),  # So that sigma is the scale.
    )
    if result.factor.offset is not None:
        result = result._replace(
            intercept=blank(line.height - dot(line.shift, line.coef)),
            level=blank(line.height + dot(finite(result.factor.offset), line.coef)),
        )
    return result, Spread(blank(scale * spread), None, None), blank(scale), blank(weights)


def _huber_spread(u: Array, counts: Array, loss: Loss, nobs: Array, rank: Array) -> Array:
    """The factor, in scales, on the standard errors of least squares (Huber 1981, section 7.6)."""
    psi, slope = jax.jvp(lambda u: u * loss.weight(u), (u,), (counts.astype(u.dtype),))
    n = jnp.maximum(nobs, 1)
    mean = slope.sum(-1) / n
    variance = jnp.square(jnp.where(counts, slope - mean[..., None], 0)).sum(-1) / nonzero(n - 1)
    correction = 1 + rank / n * variance / jnp.square(nonzero(mean))
    return correction * length(psi) / jnp.sqrt(jnp.maximum(n - rank, 1)) / jnp.abs(nonzero(mean))


def _model(rows: _Rows, line: Line, factor: Factor, loss: Loss) -> Line:
    """The solution as a function of the data, from the equations `Xᵀ W r = 0` that define it.

    W depends on the solution, directly and through the scale, so these are not the normal equations
    of any weighted problem. Newton steps that start at the solution, and keep its Jacobian, leave
    the value alone and differentiate it implicitly. They work in whitened coordinates.
    """
    assert factor.root is not None
    root = finite(factor.root)
    offset = jnp.zeros_like(line.shift) if factor.offset is None else finite(factor.offset)
    lift = jnp.zeros_like(line.height) if factor.unit is None else finite(1 / factor.unit)

    def moved(z: Array) -> Line:
        change = matvec(root, z[..., 1:])
        height = line.height + lift * z[..., 0] - dot(offset, change)
        return Line(line.coef + change, height, line.shift)

    def equations(z: Array, rows: _Rows) -> Array:
        r, _, weights = rows.judge(moved(z), loss)
        pull = rows.root * weights * r
        total = pull.sum(-1, keepdims=True)
        slopes = vecmat(pull, rows.X - line.shift[..., None, :]) - offset * total
        return jnp.concatenate([lift[..., None] * total, vecmat(slopes, root)], -1)

    z = jnp.zeros((*line.height.shape, 1 + root.shape[-1]), root.dtype)
    fixed = lax.stop_gradient(rows)
    shared = jnp.zeros((*(1,) * line.height.ndim, z.shape[-1]), z.dtype)
    jacobian = jax.jacfwd(lambda step: equations(z + step, fixed))(shared)
    U, s, Vt = svd(finite(jacobian.reshape(*z.shape, z.shape[-1])))
    kept = s > DEFAULT_RCOND_IN_EPS * jnp.finfo(s.dtype).eps * s[..., :1]
    inverse = matmul(Vt.mT * jnp.where(kept, 1 / nonzero(s), 0)[..., None, :], U.mT)
    for _ in range(DERIVATIVE_ORDER):
        z -= matvec(inverse, variation(equations(z, rows)))
    return moved(z)
