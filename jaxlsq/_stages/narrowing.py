"""Bring wide ridge to 2n columns, so that its third rung needs no p × p matrix.

The penalised coefficients lie in the span of `Λ⁻¹Xᵀ`, and those of least norm among the rest in
the span of their own rows. With a basis V of the two, `coef = V c`, where c solves an ordinary
problem in the columns `X V` whose penalties are 1 or 0.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, choose, join, lift, namespace, nonzero, only
from .._kernels.doubled import times_power_of_two
from .._kernels.factorisations import qr, svd
from .._kernels.loops import if_any
from .._kernels.products import dot, matmul, norm
from .._status import Status
from .rows import Origin, Rows, first_moments, means
from .scaling import Scaling
from .solved import Centre, Solved, status_where
from .spec import Spec
from .wide import squared_condition


class Narrowed(NamedTuple):
    """The narrow problem, and how to get back from it. Both are in the units of a `Scaling`."""

    rows: Rows
    spec: Spec
    basis: Array  # [..., p, 2n]: V
    is_free: Array  # [..., p]: whether a column's penalty is lost in its rounding
    cond: Array  # [...]
    origin: Origin | None
    offset: Array  # [..., p]: the means of X, from the origin

    @classmethod
    def of(cls, rows: Rows, scaling: Scaling, spec: Spec) -> Narrowed:
        (X, Y, w), ridge = scaling.centred(rows), scaling.penalty(spec)
        assert ridge is not None
        xp, n = namespace(X), X.shape[-2]
        A = X if w is None else X * xp.sqrt(w)[..., None]
        length = norm(A, -2)
        is_free = xp.sqrt(ridge) <= spec.cutoff[..., None] * length
        scale = only(~is_free, 1 / xp.sqrt(nonzero(ridge)), 0)
        basis, columns = _span(X * scale[..., None, :], length * scale)
        own_basis, own_columns = _free_span(X, is_free, scaling.x, spec.cutoff)

        # A place that no free column fills is penalised, so that it does not count as collinear.
        is_spare = lift(xp.arange(n, dtype=np.int32), is_free.ndim) >= _count(is_free)[..., None]
        penalties = join([xp.ones_like(is_spare), is_spare]).astype(X.dtype)
        B = A * scale[..., None, :]
        kappa_squared = squared_condition(dot(B, B, -2) + 1, dot(B, B) + 1)
        return cls(
            Rows(join([columns, own_columns], core=2), Y, w, rows.dtype),
            spec.replace(ridge=penalties, weighted=False),
            join([scale[..., None] * basis, own_basis], core=2),
            is_free,
            xp.sqrt(kappa_squared),
            scaling.origin,
            means(*first_moments(X, Y, w)).x,
        )

    def widen(self, solved: Solved, scaling: Scaling) -> Solved:
        """From the answer to the narrow problem."""
        xp, factor, (p, width) = namespace(self.basis), solved.factor, self.basis.shape[-2:]
        assert factor.root is not None and factor.identified is not None
        lost = width - factor.rank + xp.maximum(_count(self.is_free) - width // 2, 0)[..., None]
        coef = matmul(solved.coef, self.basis.mT)
        identified = ~self.is_free[..., None, :] | (lost == 0)[..., None]
        centre = y_mean = intercept = None
        if self.origin is not None and factor.centre is not None and solved.y_mean is not None:
            shift, offset = self.origin.x[..., None, :], self.offset[..., None, :]
            centre, y_mean = (
                Centre(shift, offset, factor.centre.sqrt_weight),
                self.origin.y + solved.y_mean,
            )
            intercept = y_mean - dot(shift + offset, coef)
            identified = join([(lost == 0)[..., None], identified])
        factor = factor._replace(
            root=matmul(self.basis[..., None, :, :], factor.root),
            rank=p - lost,
            cond=xp.where(lost > 0, np.inf, self.cond[..., None]),
            identified=identified,
            centre=centre,
            log_weights=None if scaling.log_weights is None else scaling.log_weights[..., None],
        )
        solved = solved._replace(factor=factor, coef=coef, intercept=intercept, y_mean=y_mean)
        return solved.with_status(status_where((lost > 0, Status.RANK_DEFICIENT)))


def _count(is_free: Array) -> Array:
    return is_free.sum(-1, dtype=np.int32)


def _span(B: Array, length: Array) -> tuple[Array, Array]:
    """An orthonormal basis `[..., p, n]` of the rows of B, and B in it.

    With the longest columns first, Householder's reflections keep the digits of the short ones.
    """
    xp = namespace(B)
    order = xp.argsort(-length, -1)[..., None]
    Q, R = qr(
        xp.take_along_axis(xp.broadcast_to(B.mT, (*order.shape[:-1], B.shape[-2])), order, -2)
    )
    return xp.take_along_axis(Q, xp.argsort(order, -2), -2), R.mT


def _free_span(X: Array, is_free: Array, units: Array, cutoff: Array) -> tuple[Array, Array]:
    """The same for the free columns: they themselves, unless there are more than n."""
    xp, n = namespace(X), X.shape[-2]
    place = only(is_free, is_free.cumsum(-1, dtype=np.int32), 0)[..., None]
    picks = (place == lift(xp.arange(1, n + 1, dtype=np.int32), place.ndim)).astype(X.dtype)
    is_many, columns = _count(is_free) > n, matmul(X, picks)

    def by_svd() -> tuple[Array, Array]:
        # The norm that is least is that of the user's units.
        power = units - only(is_free, units, units.min(-1, keepdims=True)).max(-1, keepdims=True)
        scale = only(is_free, times_power_of_two(xp.ones(is_free.shape, X.dtype), power), 0)
        U, s, Vt = svd(X * scale[..., None, :])
        s = only(s > cutoff[..., None] * s[..., :1], s, 0)
        basis = scale[..., None] * Vt.mT
        return choose(is_many, basis, picks), choose(is_many, U * s[..., None, :], columns)

    return if_any(is_many, by_svd, lambda: (picks, columns))
