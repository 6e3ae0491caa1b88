"""The one record of an answer."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .._kernels.arrays import Array, choose, namespace, only
from .._status import Status
from .sides import Sides
from .spec import Keep


class Centre(NamedTuple):
    """How an intercept centres the columns: as `(X − shift) − offset`.

    That takes two steps, because one rounded mean would lose the digits of a column that lies far
    from zero.
    """

    shift: Array  # [..., p]
    offset: Array  # [..., p]
    sqrt_weight: Array  # [...]: the square root of the total weight


class Factor(NamedTuple):
    """What is known of a design, whatever its targets.

    `root rootᵀ` is the pseudo-inverse of the centred, penalised Gram matrix. For wide ridge it has
    n columns, and is that inverse only on the span of the rows.
    """

    root: Array | None  # [..., p, m]; None if the method has none, or it was not kept
    rank: Array  # [...]: without the intercept; −1 if the method has no factor
    cond: Array | None  # [...]
    nobs: Array  # [...]
    identified: Array | None  # [..., P]: which parameters the data determine
    centre: Centre | None  # None without an intercept
    log_weights: Array | None  # [...]: Σ log w over the rows that count; None without weights

    def for_targets(self) -> Factor:
        """With one more batch axis, of length 1, since a design's targets share its factor."""
        index = (*[slice(None)] * self.rank.ndim, None)
        centre = self.centre and Centre(*(a[index] for a in self.centre))
        root, cond, identified = (
            None if a is None else a[index] for a in (self.root, self.cond, self.identified)
        )
        nobs: Any = None if self.nobs is None else self.nobs[index]  # `trimmed` may drop it
        log_weights = None if self.log_weights is None else self.log_weights[index]
        return Factor(root, self.rank[index], cond, nobs, identified, centre, log_weights)


class Trace(NamedTuple):
    """How an iterative method went, for each problem. Fields not asked for are None."""

    steps: Array
    """The number of steps taken."""
    diverged: Array
    """Whether the loss grew, which means that the step was too large."""
    losses: Array | None = None
    """`[..., max_steps + 1]`: the objective at each iterate; the last repeats to the end."""
    iterates: Array | None = None
    """`[..., max_steps + 1, params]`: the parameters, any intercept first."""
    gradient_error: Array | None = None
    """The worst gap between the analytic and the automatic gradient, relative to their terms."""
    verified: Array | None = None
    """Whether that gap stayed at rounding level at every iterate."""


class Spread(NamedTuple):
    """A covariance `scale² meat` of the whitened parameters: any intercept, then root's columns."""

    scale: Array  # [...]: in the units of √w·y
    meat: Array | None  # [..., q, q]; None is the identity
    df: Array | None  # [...]: of the t and F tests; None is the residual degrees of freedom
    floor: Array | None = None  # [...]: what rounding alone may put in a meat made from residuals
    variances: Array | None = None  # [..., P]: the meat along each parameter, summed directly


class Effective(NamedTuple):
    """What rows whose weights have decayed are worth, in rows of equal weight."""

    rows: Array  # [...]: so many
    weight: Array  # [...]: each of this weight


class Face(NamedTuple):
    """Where an answer lies among its side conditions. Its factor is that of the free directions."""

    signs: Array  # [..., p]: 0 for a coefficient held on an edge, or else the lasso's sign for it
    has_lasso: Array  # [...]
    # What the data leave open is the null space. It is orthogonal to the root and to A's rows.
    nullity: Array  # [...]
    A: Array | None  # [..., m, p]; None without constraints, or if the root was not kept

    @classmethod
    def of(cls, signs: Array, sides: Sides, nullity: Array | None = None) -> Face:
        if nullity is None:
            nullity = namespace(signs).zeros((1,) * (signs.ndim - 1), np.int32)
        return cls(signs, sides.has_lasso(), nullity, sides.A)


class Absorbed(NamedTuple):
    """Terms that were fitted and are not among the parameters: effects, controls, a constant."""

    rank: Array  # [...]: how many of them are independent
    nested: Array  # [...]: of those, the ones that a clustered covariance does not count
    unexplained: Array  # [...]: 1 − R² of y
    within: Array  # [...]: and of what these terms leave of y
    has_constant: Array  # [...]


class Solved(NamedTuple):
    """The answers to a batch of problems. A failed problem's numbers are NaN.

    Every array leads with the axes of `status`, and has length 1 along those that share it. While
    problems are being solved, the last of those axes is that of the targets. A result for a y
    with no axis of targets has none either.
    """

    factor: Factor
    coef: Array  # [..., p]
    status: Array
    rung: Array  # of the ladder that gave the answer; 0 for an iterative method
    intercept: Array | None  # None, like y_mean, without an intercept
    y_mean: Array | None  # the fitted value at the means of X
    residual: Array  # the weighted length of the residual, which stays in range where rss does not
    rss: Array  # its square
    unexplained: Array  # rss over the total sum of squares, 1 − R²; NaN if that is zero
    trace: Trace | None = None
    face: Face | None = None  # None without side conditions
    # The rest are added once the problems are solved.
    ridge: Array | None = None  # [..., p] or [..., 1]
    spread: Spread | None = None  # None for the classical covariance
    scale: Array | None = None  # a robust estimate of σ, in place of the one from rss
    effective: Effective | None = None  # None unless weights decay
    absorbed: Absorbed | None = None

    @classmethod
    def of(
        cls,
        factor: Factor,
        coef: Array,
        intercept: Array | None,
        y_mean: Array | None,
        residual: Array,
        total: Array,
        *,
        status: Array | None = None,
        rung: int,
        trace: Trace | None = None,
    ) -> Solved:
        """From a factor that has no axis of targets yet. `total` is the centred length of y."""
        xp, shape = namespace(residual), residual.shape
        if status is None:
            status = xp.zeros(shape, np.int32)
        elif status.shape != shape:
            status = xp.broadcast_to(status, shape)
        rungs, misfit = xp.full(shape, rung, np.int8), _misfit(residual, total)
        return cls(factor.for_targets(), coef, status, rungs, intercept, y_mean, *misfit, trace)

    def with_residual(self, residual: Array, total: Array) -> Solved:
        residual, rss, unexplained = _misfit(residual, total)
        return self._replace(residual=residual, rss=rss, unexplained=unexplained)

    def with_status(self, status: Array) -> Solved:
        """With `status` wherever that is the graver, and NaN in the problems that have failed."""
        xp = namespace(status)
        if xp is np and not np.count_nonzero(status):
            return self
        solved = self._replace(status=xp.maximum(self.status, status))
        names = "coef", "intercept", "y_mean", "residual", "rss", "unexplained"
        arrays = {name: a for name in names if (a := getattr(self, name)) is not None}
        kept = ~solved.failed
        blanked: dict[str, Any] = {name: choose(kept, a, np.nan) for name, a in arrays.items()}
        return solved._replace(**blanked)

    def trimmed(self, keep: Keep) -> Solved:
        """With None in place of all that `keep` does not ask for, whatever its annotation."""
        factor = self.factor
        if keep is Keep.COVARIANCE:
            return self
        face = self.face and self.face._replace(A=None)
        if keep is Keep.FIT:
            return self._replace(factor=factor._replace(root=None), face=face)
        dropped: Any = None
        factor = factor._replace(root=None, nobs=dropped, identified=None)
        return self._replace(
            factor=factor, face=face, residual=dropped, rss=dropped, unexplained=dropped
        )

    @property
    def has_intercept(self) -> bool:
        return self.intercept is not None

    @property
    def failed(self) -> Array:
        return self.status >= Status.TOO_FEW_ROWS.value


def _misfit(residual: Array, total: Array) -> tuple[Array, Array, Array]:
    share = residual / only(total != 0, total)
    return residual, residual * residual, share * share


def status_where(*cases: tuple[Array | bool, Status]) -> Array:
    """The gravest status whose condition holds, or OK."""
    xp = namespace(*(holds for holds, _ in cases))
    codes = (xp.where(holds, np.int32(status), np.int32(Status.OK)) for holds, status in cases)
    return functools.reduce(xp.maximum, codes)
