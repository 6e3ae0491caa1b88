"""Bring a problem into a frame where nothing overflows, and its solution back.

All scales are powers of two, so the scaled problem is exactly the user's.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._kernels.doubled import exponent, times_power_of_two
from .._kernels.products import fused_vecmat, nonzero
from .._status import Status
from .problem import Estimate, Factor, Problem, Solved, count_rows, status_where
from .tiling import map_rows, sum_rows

# Rows in one block of a pass whose rounding does not matter.
SURVEY_ROWS = 4096


class Frame(NamedTuple):
    """The exponents that X, Y and √weights are divided by, and what the search for them found."""

    x: Array  # [..., p]
    y: Array  # [..., k]
    w: Array  # [...]
    shift: Array | None  # [..., p]: near the scaled means; equal to a constant column
    level: Array | None  # [..., k]: the same for Y
    nobs: Array  # [...]
    invalid: Array  # [..., k]

    def scale(self, problem: Problem) -> Problem:
        """The scaled problem: finite everywhere, with dropped rows at weight zero."""
        X, Y, w = problem.rows()
        X = times_power_of_two(finite(X), -self.x[..., None, :])
        Y = times_power_of_two(finite(Y), -self.y[..., None, :])
        if w is not None:
            w = times_power_of_two(jnp.abs(finite(w)), -2 * self.w[..., None])
        return Problem(X, Y, w, None, problem.intercept)

    def penalty(self, problem: Problem) -> Array | None:
        """The scaled ridge `[..., p]`."""
        if problem.ridge is None:
            return None
        power = -2 * (self.x + self.w[..., None])
        return times_power_of_two(jnp.abs(finite(problem.ridge)), power)

    def unscale_coef(self, coef: Array) -> Array:
        return times_power_of_two(coef, self.y[..., None] - self.x[..., None, :])

    def unscale(self, problem: Problem, factor: Factor, estimate: Estimate) -> Solved:
        """The solution in the user's units, with the verdict on the data."""

        def up(value: Array | None, power: Array) -> Array | None:
            return None if value is None else times_power_of_two(value, power)

        coef = self.unscale_coef(estimate.coef)
        back = times_power_of_two(coef, self.x[..., None, :] - self.y[..., None])
        in_range = (jnp.abs(back - estimate.coef) <= problem.eps).all(-1)
        length = self.y + self.w[..., None]
        verdict = status_where(
            (~in_range, Status.ILL_CONDITIONED),
            (self.nobs[..., None] < problem.min_obs, Status.TOO_FEW_ROWS),
            (self.invalid, Status.INVALID_DATA),
        )
        return (
            factor._replace(
                root=up(factor.root, -(self.x + self.w[..., None])[..., None]),
                shift=up(factor.shift, self.x),
                offset=up(factor.offset, self.x),
                unit=up(factor.unit, self.w),
            ),
            estimate._replace(
                coef=coef,
                intercept=up(estimate.intercept, self.y),
                level=up(estimate.level, self.y),
                residual=times_power_of_two(estimate.residual, length),
                total=times_power_of_two(estimate.total, length),
                status=jnp.maximum(estimate.status, verdict),
            ),
        )


def finite(values: Array) -> Array:
    """`values` with zeros in place of NaN and infinity."""
    return jnp.where(jnp.isfinite(values), values, 0)


def common_shift(shift: Array, batch: tuple[int, ...]) -> Array:
    """One shift for all the problems that share an X with leading axes `batch`."""
    axes = tuple(axis for axis, size in enumerate(batch) if size == 1)
    usable = jnp.isfinite(shift) & (shift != 0)
    count = usable.sum(axes, keepdims=True).astype(shift.dtype)
    return jnp.where(usable, shift, 0).sum(axes, keepdims=True) / nonzero(count)


def _extremes(rows: Problem) -> tuple[Array, ...]:
    """How far each column reaches below and above zero in the rows that count; inf if it is bad.

    Without an intercept only the larger matters, and stands for both.
    """
    w = rows.row_weights()
    counts = True if w is None else w[..., None] != 0
    bounds = []
    for columns in (rows.X, rows.Y):
        marked = jnp.where(jnp.isnan(columns), jnp.inf, columns)
        sides = (-marked, marked) if rows.intercept else (jnp.abs(marked),) * 2
        bounds += [jnp.where(counts, side, -jnp.inf).max(-2) for side in sides]
    if w is None:
        heaviest = jnp.ones_like(rows.X[..., 0, 0])
    else:
        heaviest = jnp.where(w >= 0, w, jnp.inf).max(-1)
    return *bounds, heaviest, count_rows(w, rows.X)


def survey(problem: Problem) -> Frame:
    """Find the frame of each problem, and whether its data are valid."""
    *extremes, counts = map_rows(_extremes, problem, block=SURVEY_ROWS)
    x_below, x_above, y_below, y_above, heaviest = (part.max(0) for part in extremes)
    x_size = jnp.maximum(jnp.maximum(x_below, x_above), 0)
    y_size = jnp.maximum(jnp.maximum(y_below, y_above), 0)
    w_power = exponent(finite(heaviest)) >> 1
    invalid = jnp.isinf(x_size).any(-1) | jnp.isinf(heaviest)
    if problem.ridge is not None:
        penalty_row = jnp.sqrt(problem.ridge)
        invalid |= ~jnp.isfinite(penalty_row).all(-1)
        x_size = jnp.maximum(x_size, times_power_of_two(penalty_row, -w_power[..., None]))
    frame = Frame(
        x=exponent(finite(x_size)),
        y=exponent(finite(y_size)),
        w=w_power,
        shift=None,
        level=None,
        nobs=counts.sum(0, dtype=jnp.int32),
        invalid=invalid[..., None] | jnp.isinf(y_size),
    )
    if not problem.intercept:
        return frame

    def first_moments(rows: Problem, frame: Frame) -> tuple[Array, Array, Array]:
        X, Y, w = frame.scale(rows).rows()
        w = jnp.ones_like(X[..., 0]) if w is None else w
        return fused_vecmat(w, X), fused_vecmat(w, Y), w.sum(-1, keepdims=True)

    x_sum, y_sum, weight = sum_rows(first_moments, problem, frame, block=SURVEY_ROWS)

    def centre(total: Array, below: Array, above: Array, power: Array) -> Array:
        low, high = (times_power_of_two(finite(bound), -power) for bound in (-below, above))
        return jnp.clip(total / nonzero(weight), low, high)

    return frame._replace(
        shift=centre(x_sum, x_below, x_above, frame.x),
        level=centre(y_sum, y_below, y_above, frame.y),
    )
