"""Bring a problem to units in which nothing overflows, and its solution back.

All scales are powers of two, so the scaled problem is exactly the user's.
"""

from typing import NamedTuple

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, finite, namespace, only
from .._kernels.doubled import data_times_power_of_two, exponent, times_power_of_two, visible
from .._kernels.products import by_columns
from .._kernels.reductions import add_blocks, column_maxima
from .._status import Status
from .error import PROMISE
from .rows import Origin, Rows
from .solved import Centre, Solved, status_where
from .spec import Spec


class Extremes(NamedTuple):
    """How far each column goes below and above zero in the rows that count; inf if it is bad."""

    below: Origin
    above: Origin
    heaviest: Array  # [...]: the largest weight
    nobs: Array
    log_weights: Array | None

    @classmethod
    def of(cls, rows: Rows, *, signed: bool, likelihood: bool) -> Extremes:
        """Unless they are `signed`, the larger of the two sides stands for both."""
        xp, w = namespace(rows.X), rows.row_weights()

        def sides(columns: Array) -> list[Array]:
            columns = visible(by_columns(columns.astype(rows.dtype, copy=False)))
            marked = only(~xp.isnan(columns), columns, np.inf)
            counts = True if w is None else w[..., None] != 0
            if signed:
                return column_maxima([only(counts, side, -np.inf) for side in (-marked, marked)])
            return column_maxima([only(counts, abs(marked), -np.inf)]) * 2

        below, above = map(Origin, sides(rows.X), sides(rows.Y), strict=True)
        if w is None:
            heaviest = xp.ones(rows.X.shape[:-2], rows.dtype)
        else:
            heaviest = only(~xp.isnan(w), w, np.inf).max(-1)
        return cls(below, above, heaviest, *rows.tally(w, likelihood=likelihood))

    def merged(self) -> Extremes:
        """Those of all the rows, from those of blocks along the first axis."""
        largest = trees.map(lambda a: a.max(0), self[:3])
        return Extremes(*largest, *trees.map(add_blocks, self[3:]))


class Scaling(NamedTuple):
    """The exponents that X, Y and √weights are divided by, and what the search for them found."""

    x: Array  # [..., p]
    y: Array  # [..., k]
    w: Array  # [...]
    origin: Origin | None  # near the scaled means, and equal to a constant column
    nobs: Array  # [...]
    log_weights: Array | None  # [...]
    status: Array  # [..., k]: the verdict on the data

    @classmethod
    def of(
        cls,
        size: Origin,
        w: Array,
        invalid: Array,
        nobs: Array,
        log_weights: Array | None,
        spec: Spec,
    ) -> Scaling:
        """For columns whose entries are up to `size`, and `invalid` data `[..., k]`."""
        xp, x_size = namespace(w), size.x
        if spec.ridge is not None:
            penalty_row = times_power_of_two(finite(xp.sqrt(spec.ridge)), -w[..., None])
            x_size = xp.maximum(x_size, penalty_row)
        if spec.ridge is not None or spec.sides is not None:
            invalid = invalid | spec.is_invalid()[..., None]
        status = status_where(
            (spec.too_few(nobs)[..., None], Status.TOO_FEW_ROWS), (invalid, Status.INVALID_DATA)
        )
        x_size, y_size = finite(x_size), finite(size.y)
        if spec.sides is not None:  # They may force the fitted values far beyond y.
            y_size = xp.maximum(y_size, spec.sides.forced_size(x_size))
        x, y = exponent(x_size), exponent(y_size)
        return cls(x, y, w, None, nobs, log_weights, status)

    @classmethod
    def unit(cls, solved: Solved) -> Scaling:
        """One that changes nothing, for the data behind a NumPy answer that is in range."""
        *batch, k, p = solved.coef.shape
        kind = f"int{8 * solved.coef.dtype.itemsize}"  # as that of an `exponent`
        x, y, w = (np.zeros((*batch, *core), kind) for core in ((p,), (k,), ()))
        return cls(x, y, w, None, solved.factor.nobs[..., 0], None, solved.status)

    @classmethod
    def of_extremes(cls, found: Extremes, spec: Spec) -> Scaling:
        xp = namespace(found.heaviest)
        sides = zip(found.below, found.above, strict=True)
        size = Origin(*(xp.maximum(xp.maximum(below, above), 0) for below, above in sides))
        invalid = (xp.isinf(size.x).any(-1) | xp.isinf(found.heaviest))[..., None]
        w = exponent(finite(found.heaviest)) >> 1
        return cls.of(size, w, invalid | xp.isinf(size.y), found.nobs, found.log_weights, spec)

    def about(self, scaled_means: Origin, found: Extremes) -> Scaling:
        """With an origin at the means, kept within each column's range against their rounding."""
        xp = namespace(self.x)

        def within(mean: Array, below: Array, above: Array, power: Array) -> Array:
            low, high = (times_power_of_two(finite(bound), -power) for bound in (-below, above))
            return xp.minimum(xp.maximum(mean, low), high)

        origin = map(within, scaled_means, found.below, found.above, (self.x, self.y), strict=True)
        return self._replace(origin=Origin(*origin))

    def without_x(self) -> Scaling:
        """For the same rows with one column of zeros in place of X."""
        origin = self.origin and self.origin._replace(x=0 * self.origin.x[..., :1])
        return self._replace(x=self.x[..., :1], origin=origin)

    def scale(self, rows: Rows) -> Rows:
        """The scaled rows: finite everywhere, with dropped rows at weight zero."""
        X, Y, w = rows.counted()
        X = data_times_power_of_two(finite(by_columns(X)), -self.x[..., None, :])
        Y = data_times_power_of_two(finite(by_columns(Y)), -self.y[..., None, :])
        if w is not None:
            w = times_power_of_two(finite(w), -2 * self.w[..., None])
        return Rows(X, Y, w, rows.dtype)

    def centred(self, rows: Rows) -> tuple[Array, Array, Array | None]:
        """The scaled X and Y, less any origin, and the scaled weights."""
        scaled = self.scale(rows)
        if self.origin is None:
            return scaled.X, scaled.Y, scaled.weights
        return scaled.counted(self.origin)

    def penalty(self, spec: Spec) -> Array | None:
        """The scaled ridge `[..., p]`."""
        if spec.ridge is None:
            return None
        # It can overflow only beside invalid data, whose size gave no units.
        power = -2 * (self.x + self.w[..., None])
        return finite(times_power_of_two(abs(finite(spec.ridge)), power))

    def unscale_coef(self, coef: Array) -> Array:
        return times_power_of_two(coef, self.y[..., None] - self.x[..., None, :])

    def checked_for(self, solved: Solved, dtype: np.dtype) -> Solved:
        """Flag an unscaled solution whose coefficients lie beyond the range of a narrower dtype."""
        power = self.x[..., None, :] - self.y[..., None]
        stored = solved.coef.astype(dtype).astype(solved.coef.dtype)
        exact, stored = (times_power_of_two(coef, power) for coef in (solved.coef, stored))
        is_lost = (abs(stored - exact) > np.finfo(dtype).eps * (1 + abs(exact))).any(-1)
        return solved.with_status(status_where((is_lost, Status.ILL_CONDITIONED)))

    def unscale(self, solved: Solved) -> Solved:
        """The solution in the user's units, with the verdict on the data."""

        def up(value: Array | None, power: Array) -> Array | None:
            return None if value is None else times_power_of_two(value, power)

        x, w, factor = self.x[..., None, :], self.w[..., None], solved.factor
        centre = factor.centre and Centre(
            *map(times_power_of_two, factor.centre, (x, x, w), strict=True)
        )
        root = up(factor.root, -(x + w[..., None])[..., None])
        coef, residual = (
            self.unscale_coef(solved.coef),
            times_power_of_two(solved.residual, self.y + w),
        )
        back = times_power_of_two(coef, x - self.y[..., None])
        in_range = (abs(back - solved.coef) <= np.finfo(coef.dtype).eps).all(-1)
        intercept = up(solved.intercept, self.y)
        if intercept is not None:
            lost = abs(times_power_of_two(intercept, -self.y) - solved.intercept)
            in_range = in_range & (lost <= PROMISE * np.finfo(coef.dtype).eps)
        solved = solved._replace(
            factor=factor._replace(root=root, centre=centre),
            coef=coef,
            intercept=intercept,
            y_mean=up(solved.y_mean, self.y),
            residual=residual,
            rss=residual * residual,
        )
        verdict = status_where((~in_range, Status.ILL_CONDITIONED))
        return solved.with_status(namespace(coef).maximum(verdict, self.status))
