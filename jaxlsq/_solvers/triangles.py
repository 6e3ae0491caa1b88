"""The mergeable summary of a set of rows, which is as accurate as their QR factorisation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._kernels.doubled import exponent, times_power_of_two
from .._kernels.factorisations import identity_like, solve_upper, triangle
from .._kernels.products import matvec, nonzero, norm
from .._status import Status
from .auto import judge
from .batching import batched
from .cholesky import solve_moments, sum_moments
from .problem import Problem, Solved, status_where
from .qr import merge_triangles, scaled_triangle, solve_triangle
from .scaling import Frame, finite, survey
from .tiling import map_blocks


class Triangle(NamedTuple):
    """`TᵀT` is the Gram matrix of `√w [1, [X y] − anchor]`, for one target y.

    So `T[0, 0]²` is the total weight, the rest of row 0 holds the means relative to the anchor, and
    the other rows factor the centred columns. No rounded mean is ever stored.
    """

    T: Array  # [..., p + 2, p + 2], upper
    anchor: Array  # [..., p + 1]: near the means, and equal to a constant column
    nobs: Array  # [...]
    invalid: Array  # [...]


def merge(parts: Triangle) -> Triangle:
    """The summary of all the rows behind `parts`, along their first axis.

    A part may have fewer rows in `T`: one row of data is `T = [[√w, 0, …]]`, anchored at itself.
    """
    T, anchors = parts.T, parts.anchor
    unit = T[..., 0, :1]
    heaviest = jnp.abs(unit).argmax(0, keepdims=True)
    base = jnp.take_along_axis(anchors, heaviest, 0)[0]
    share = jnp.square(unit / nonzero(jnp.abs(unit).max(0)))
    means = jnp.where(share > 0, (anchors - base) + T[..., 0, 1:] / nonzero(unit), 0)
    anchor = base + (share * means).sum(0) / nonzero(share.sum(0))

    moved = T[..., 1:] + T[..., :1] * (anchors - anchor)[..., None, :]
    T = merge_triangles(jnp.concatenate([T[..., :1], moved], -1))
    nobs = parts.nobs.sum(0, dtype=parts.nobs.dtype)
    return Triangle(_with_rows(T, T.shape[-1]), anchor, nobs, parts.invalid.any(0))


def _with_rows(T: Array, count: int) -> Array:
    return jnp.pad(T, [(0, 0)] * (T.ndim - 2) + [(0, max(count - T.shape[-2], 0)), (0, 0)])


class _Features(NamedTuple):
    R: Array  # [..., p + 1, p + 1]: the columns of T for the ones and X
    shift: Array  # [..., p]
    nobs: Array  # [...]


class _Targets(NamedTuple):
    top: Array  # [..., k, p + 1]: the last column of T, beside R
    residual: Array  # [..., k]: its last entry
    level: Array  # [..., k]
    invalid: Array  # [..., k]


def summarise(problem: Problem) -> Triangle:
    """The summary `[..., k]` of each target's rows. The ridge and the intercept play no part."""
    rows = problem.replace(ridge=None, intercept=True, min_obs=0, rcond=None, statistics=True)
    solver: Any = batched(_factor)  # type: ignore[arg-type]
    features, targets = solver(rows)
    batch, side = targets.residual.shape, targets.top.shape[-1]
    R, shift, nobs = (jnp.broadcast_to(a, batch + a.shape[len(batch) :]) for a in features)
    top, residual, level, invalid = targets
    last = jnp.concatenate([top, residual[..., None]], -1)
    T = jnp.concatenate([_with_rows(R, side + 1), last[..., None]], -1)
    return Triangle(T, jnp.concatenate([shift, level[..., None]], -1), nobs, invalid)


def _factor(problem: Problem) -> tuple[_Features, _Targets]:
    def by_qr() -> tuple[_Features, _Targets]:
        return map_blocks(_by_qr, problem)

    if not 0 < problem.X.shape[-1] < problem.X.shape[-2]:
        return by_qr()
    quick, trusted = _by_cholesky(problem)
    batch = problem.batch
    quick = jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[len(batch) :]), quick)
    return lax.cond(trusted.all(), lambda: quick, by_qr)


def _by_cholesky(problem: Problem) -> tuple[tuple[_Features, _Targets], Array]:
    """The triangle from Gram sums, and whether the first rung of `"auto"` would accept it.

    Then its error is small in every direction of the Gram matrix, and stays so in any sum.
    """
    moments, shift, level, nobs = sum_moments(problem)
    solved = solve_moments(moments, shift, level, nobs, None, problem.cutoff)
    (factor, _), (estimate, _) = judge(problem, *solved)
    assert shift is not None and level is not None and moments.y is not None
    assert factor.root is not None and factor.unit is not None and factor.offset is not None
    unit, centred = factor.unit[..., None], solve_upper(factor.root, identity_like(factor.root))
    means = jnp.concatenate([unit, unit * factor.offset], -1)
    below = jnp.concatenate([jnp.zeros_like(centred[..., :1]), centred], -1)
    R = jnp.concatenate([means[..., None, :], below], -2)
    fitted = matvec(centred[..., None, :, :], estimate.coef)
    top = jnp.concatenate([(moments.y / unit)[..., None], fitted], -1)
    trusted = estimate.status == Status.OK.value
    return (_Features(R, shift, nobs), _Targets(top, estimate.residual, level, ~trusted)), trusted


def _by_qr(problem: Problem) -> tuple[_Features, _Targets]:
    frame, side = survey(problem), problem.X.shape[-1] + 1
    assert frame.shift is not None and frame.level is not None
    T = _with_rows(scaled_triangle(problem, frame), side + 1)
    w = frame.w[..., None]
    x = jnp.pad(frame.x, [(0, 0)] * (frame.x.ndim - 1) + [(1, 0)])
    features = _Features(
        R=times_power_of_two(T[..., :side, :side], (x + w)[..., None, :]),
        shift=times_power_of_two(frame.shift, frame.x),
        nobs=frame.nobs,
    )
    return features, _Targets(
        top=times_power_of_two(T[..., :side, side:].mT, (frame.y + w)[..., None]),
        residual=times_power_of_two(norm(T[..., side:, side:], -2), frame.y + w),
        level=times_power_of_two(frame.level, frame.y),
        invalid=frame.invalid,
    )


def solve_summary(summary: Triangle, problem: Problem, always_svd: bool = False) -> Solved:
    """Solve for the one target of each summary. `problem` gives the ridge and options, no rows."""
    T, anchor, invalid = finite(summary.T), finite(summary.anchor), summary.invalid
    w = exponent(jnp.abs(T[..., 0, 0]))
    T = times_power_of_two(T, -w[..., None, None])
    size = jnp.maximum(jnp.abs(T[..., 1:]).max(-2), jnp.abs(anchor))
    x_size = size[..., :-1]
    if problem.ridge is not None:
        penalty_row = jnp.sqrt(problem.ridge)
        invalid |= ~jnp.isfinite(penalty_row).all(-1)
        x_size = jnp.maximum(x_size, times_power_of_two(finite(penalty_row), -w[..., None]))
    x, y = exponent(finite(x_size)), exponent(finite(size[..., -1:]))
    power = jnp.concatenate([x, y], -1)
    ones, columns = T[..., :1], times_power_of_two(T[..., 1:], -power[..., None, :])
    anchor = times_power_of_two(anchor, -power)

    frame = Frame(x, y, w, None, None, summary.nobs, invalid[..., None])
    if problem.intercept:
        T = jnp.concatenate([ones, columns], -1)
        frame = frame._replace(shift=anchor[..., :-1], level=anchor[..., -1:])
    else:
        T = triangle(columns + ones * anchor[..., None, :])
    solved = solve_triangle(T, frame, frame.penalty(problem), problem.cutoff, always_svd)
    factor, estimate = frame.unscale(problem, *solved)
    overflowed = ~jnp.isfinite(summary.T).all((-2, -1))[..., None]
    status = jnp.maximum(estimate.status, status_where((overflowed, Status.ILL_CONDITIONED)))
    return factor, estimate._replace(status=status)
