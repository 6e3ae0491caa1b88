"""Side conditions on the coefficients, and what they ask of an optimum.

With g = XᵀW(y − Xβ) − Λβ, the objective falls by `2·gⱼ − lassoⱼ·sign(βⱼ)` for each unit that βⱼ
rises. The bounds, and zero under the lasso, are a coefficient's *edges*. Between two of them lies a
*segment*, on which the penalty is linear.

A *face* holds some coefficients where they are, and leaves each of the others free on one segment.
It is given by *signs*: 0 for a held coefficient, and otherwise the sign that the lasso sees. On a
face the problem is linear least squares again. The minimum of a face is the optimum if it lies
within the segments, and no held coefficient gains by moving.
"""

from typing import NamedTuple

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, broadcast, choose, finite, namespace, only
from .._kernels.doubled import times_power_of_two

# How many axes each field of `Sides` has after those of the batch.
CORE_AXES = 1, 1, 1, 2, 1


class Sides(NamedTuple):
    """`lower ≤ coef ≤ upper`, `A·coef = b`, and the penalty `Σ lassoⱼ·|coefⱼ|`."""

    lower: Array | None = None  # [..., p]; None, like `upper`, only if there is no lasso either
    upper: Array | None = None
    lasso: Array | None = None  # [..., p]
    A: Array | None = None  # [..., m, p]
    b: Array | None = None  # [..., m]

    @property
    def batch(self) -> tuple[int, ...]:
        pairs = zip(self, CORE_AXES, strict=True)
        return broadcast(*(a.shape[:-core] for a, core in pairs if a is not None))

    @property
    def has_edges(self) -> bool:
        """Whether the face has to be searched for. If so, no two targets share a factor."""
        return self.lower is not None

    @property
    def bounds(self) -> tuple[Array, Array]:
        assert self.lower is not None and self.upper is not None
        return self.lower, self.upper

    def for_targets(self) -> Sides:
        """With one more batch axis, of length 1."""
        return trees.with_axis(self, len(self.batch))

    def is_valid(self) -> Array:
        """`[...]`: whether no bound is NaN, the rest is finite, and the lasso is not negative."""
        xp = namespace(*self)
        valid = xp.ones((1,) * len(self.batch), bool)
        if self.has_edges:
            valid = valid & ~xp.isnan(xp.maximum(*self.bounds)).any(-1)
        if self.lasso is not None:
            valid = valid & ((self.lasso >= 0) & (self.lasso < np.inf)).all(-1)
        if self.A is not None:
            valid = valid & (xp.isfinite(self.A).all(-1) & xp.isfinite(self.b)).all(-1)
        return valid

    def has_room(self) -> Array:
        """`[...]`: whether some number lies within each pair of bounds."""
        if not self.has_edges:
            return np.ones((1,) * len(self.batch), bool)
        lower, upper = self.bounds
        return ((lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all(-1)

    def has_lasso(self) -> Array:
        """`[...]`."""
        if self.lasso is None:
            return namespace(*self).zeros((1,) * len(self.batch), bool)
        return (self.lasso > 0).any(-1)

    def is_usable(self) -> Array:
        return self.is_valid() & self.has_room()

    def usable(self) -> Sides:
        """With conditions that ask for nothing in place of any that fail their problem outright."""
        pairs, keep = zip(self, (-np.inf, np.inf, 0, 0, 0), strict=True), self.is_usable()
        return Sides(*(None if a is None else choose(keep, a, blank) for a, blank in pairs))

    def forced_size(self, x_size: Array) -> Array:
        """`[..., 1]`: about the least that they let a term of `X·coef` be, for X of this size."""
        xp, sides = namespace(x_size), self.usable()
        size = (abs(sides.clip(0 * x_size)) * x_size).max(-1, keepdims=True)
        if sides.A is None or sides.b is None:
            return finite(size)
        reach = abs(sides.b) / finite(abs(sides.A) / x_size[..., None, :]).max(-1)
        return xp.maximum(finite(size), finite(reach).max(-1, keepdims=True))

    def scaled(self, x: Array, y: Array, w: Array) -> Sides:
        """For X, y and √w divided by these powers of two: `[..., p]`, `[..., 1]` and `[..., 1]`."""
        powers = x - y, x - y, -(x + y + 2 * w), -x[..., None, :], -y
        pairs = zip(self, powers, strict=True)
        sides = Sides(*(None if a is None else times_power_of_two(a, e) for a, e in pairs))
        if sides.lasso is None:
            return sides
        # A lasso that would overflow outweighs any data all the same.
        most = np.finfo(sides.lasso.dtype).max ** 0.5
        return sides._replace(lasso=namespace(x).minimum(sides.lasso, most))

    # The conditions

    def clip(self, coef: Array) -> Array:
        return namespace(coef, *self).clip(coef, *self.bounds) if self.has_edges else coef

    def segment(self, signs: Array) -> tuple[Array, Array]:
        """The least and the greatest value of each free coefficient."""
        (lower, upper), xp = self.bounds, namespace(signs)
        if self.lasso is None:
            return lower, upper
        has_kink = self.lasso > 0
        return (
            only(has_kink & (signs > 0), xp.maximum(lower, 0), lower),
            only(has_kink & (signs < 0), xp.minimum(upper, 0), upper),
        )

    def slope(self, signs: Array) -> Array:
        """Half the lasso's slope."""
        return 0 * signs if self.lasso is None else self.lasso / 2 * signs

    def less_slope(self, gradient: Array, signs: Array) -> Array:
        """What the free coefficients make zero, if `gradient` is g."""
        return gradient if self.lasso is None else gradient - self.slope(signs)

    def signs_at(self, coef: Array) -> Array:
        """The signs that free `coef` on a segment which it lies in."""
        if self.lasso is None:
            return namespace(coef).ones_like(coef, np.int8)
        return signs_where((coef > 0) | ((coef == 0) & (self.bounds[1] > 0)))

    def face_of(self, coef: Array) -> Array:
        """The signs that hold the coefficients which lie on an edge."""
        if not self.has_edges:
            return self.signs_at(coef)
        lower, upper = self.bounds
        is_inside = (coef > lower) & (coef < upper)
        if self.lasso is not None:
            is_inside = is_inside & ((coef != 0) | (self.lasso == 0))
        return self.signs_at(coef) * is_inside

    def pull(self, coef: Array, gradient: Array, noise: Array) -> Array:
        """The signs that free each held coefficient which gains more than `noise` by moving."""
        (lower, upper), above, below = self.bounds, signs_where(coef >= 0), signs_where(coef > 0)
        rises = (self.less_slope(gradient, above) > noise) & (coef < upper)
        falls = (self.less_slope(gradient, below) < -noise) & (coef > lower)
        return above * rises + below * (falls & ~rises)


def signs_where(is_positive: Array) -> Array:
    return 2 * is_positive.astype(np.int8) - 1
