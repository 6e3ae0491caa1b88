"""Refinement of a solution, from residuals in doubled precision."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, choose, namespace, nonzero
from .._kernels.doubled import Doubled
from .._kernels.loops import while_loop
from .._kernels.platforms import float64_enabled, has_float64
from .._kernels.products import dot, matvec, vecmat
from .._status import Status
from .newton import Line, gradient, rss_after_step
from .rows import Rows
from .scaling import Scaling
from .sides import Sides
from .solved import Solved
from .spec import Spec

# Even at the rank cutoff each step gains about a digit.
MAX_STEPS = 16
# A step multiplies the error in the fitted values by at most this many times κ·eps.
CONTRACTION = 8
# The relative error, in eps, at which "auto" stops. That saves most problems a step.
SLACK = 16


class ExactGradient(NamedTuple):
    """Sums over the residuals `r = y − intercept − X·coef` of the scaled rows."""

    x: Doubled  # [..., k, p]: Xᵀ W r
    balance: Doubled  # [..., k]: Σ w r
    squares: Doubled  # [..., k]: Σ w r²

    @classmethod
    def of(cls, rows: Rows, scaling: Scaling, coef: Doubled, intercept: Doubled) -> ExactGradient:
        scaled = scaling.scale(rows)
        if rows.dtype == np.float32 and has_float64(scaled.X):
            with float64_enabled(scaled.X):
                return cls._in_float64(scaled, coef, intercept)
        X, w = scaled.X[..., None, :, :], scaled.weights
        fitted = coef.at(..., None, slice(None)).times(X).sum(-1).plus(intercept.at(..., None))
        weighted, squares = cls.residuals(
            fitted, scaled.Y.mT, None if w is None else w[..., None, :]
        )
        return cls(weighted.at(..., None).times(X).sum(-2), weighted.sum(-1), squares)

    @staticmethod
    def residuals(fitted: Doubled, y: Array, w: Array | None) -> tuple[Doubled, Doubled]:
        """`w r` for each row, and `Σ w r²`."""
        r = Doubled(-fitted.hi, -fitted.lo).plus(Doubled.of(y)).normalised()
        weighted = r if w is None else r.times(w)
        return weighted, Doubled.of(weighted.hi * r.hi).sum(-1)

    @classmethod
    def _in_float64(cls, rows: Rows, coef: Doubled, intercept: Doubled) -> ExactGradient:
        """Float64 has over twice the digits of float32, so its plain arithmetic serves."""
        wide = rows.replace(dtype=np.dtype(np.float64))
        found = gradient(wide, Line(coef.widened(), None, -intercept.widened()))
        return cls(*map(Doubled.of_float64, found))

    def merged(self) -> ExactGradient:
        """That of all the rows, from those of blocks along the first axis."""
        return ExactGradient(*(part.sum(0) for part in self))


class Start(NamedTuple):
    """An answer to refine."""

    solved: Solved
    total: Array  # [..., k]: the centred length of y
    wanted: Array  # [..., k]
    contraction: Array  # the most that a step with its factor leaves of the error in the fit

    @classmethod
    def of_qr(cls, solved: Solved, total: Array, scaling: Scaling) -> Start:
        """That factor is exact for a matrix within eps of X, so it leaves κ·eps, not κ²·eps."""
        xp, factor = namespace(solved.coef), solved.factor
        assert factor.root is not None and factor.cond is not None
        root, trace = factor.root, dot(factor.root, factor.root).sum(-1)
        # Scaled columns hold entries under 2, which bounds their lengths, and so κ.
        kappa = 2 * xp.sqrt(factor.nobs.astype(root.dtype) + 1) * xp.sqrt(trace)
        kappa = xp.minimum(kappa, factor.cond * root.shape[-2] ** 0.5)
        contraction = xp.minimum(CONTRACTION * float(np.finfo(root.dtype).eps) * kappa, 1)
        return cls(solved, total, scaling.status < Status.TOO_FEW_ROWS.value, contraction)


class _State(NamedTuple):
    steps: Array
    coef: Doubled  # [..., k, p]
    intercept: Doubled  # [..., k]
    rss: Array  # [..., k]
    last: Array  # [..., k]: how far the last step moved the fitted values
    active: Array  # [..., k]


def refine(
    gradient_at: Callable[[Doubled, Doubled], ExactGradient],
    given: Start,
    scaling: Scaling,
    spec: Spec,
    slack: float,
    sides: Sides | None,
) -> Solved:
    """Iterate `coef += G⁺ Xᵀ W r` until each parameter is within `slack` eps.

    G⁺ comes from the answer's factor, and all else is in doubled precision. Holding `coef` doubled
    keeps its rounding from feeding the error in the fitted values. Under the scaled `sides` it
    stays on its face, or else as it was.
    """
    solved, total, wanted, contraction = given
    xp, factor, eps = namespace(solved.coef), solved.factor, spec.eps
    root, centre, ridge = factor.root, factor.centre, scaling.penalty(spec)
    assert root is not None
    spread = xp.sqrt(dot(root, root))  # how far each coefficient can move for a unit of fit
    if centre is not None:
        mean, sqrt_weight = centre.shift + centre.offset, nonzero(centre.sqrt_weight)
        leverage = vecmat(mean, root)
        intercept_spread = xp.sqrt(dot(leverage, leverage)) + 1 / sqrt_weight

    slope = None
    if sides is not None and solved.face is not None and sides.lasso is not None:
        slope = -sides.for_targets().slope(solved.face.signs)

    def step(state: _State) -> _State:
        g, balance, squares = gradient_at(state.coef, state.intercept)
        if ridge is not None:
            g = g.plus(state.coef.times(-ridge[..., None, :]))
        if slope is not None:
            g = g.plus(Doubled.of(slope))
        rise: Array | float = 0.0
        if centre is not None:
            for part in (centre.shift, centre.offset):
                g = g.plus(balance.at(..., None).times(-part))
            rise = balance.rounded() / sqrt_weight
        whitened = vecmat(g.rounded(), root)
        gain = dot(whitened, whitened) + rise * rise
        moved = xp.sqrt(gain)
        take = state.active & (moved < state.last)

        change = xp.where(take[..., None], matvec(root, whitened), 0)
        coef, intercept = state.coef.plus(Doubled.of(change)).normalised(), state.intercept
        left = contraction * moved
        settled = (left[..., None] * spread <= slack * eps * abs(coef.hi)).all(-1)
        if centre is not None:
            intercept = intercept.plus(Doubled.of(xp.where(take, rise / sqrt_weight, 0)))
            intercept = intercept.plus(Doubled.of(change).times(-mean).sum(-1)).normalised()
            settled = settled & (left * intercept_spread <= slack * eps * abs(intercept.hi))
        # A coefficient that is exactly zero has no relative error to meet.
        settled = settled | (left <= eps**2 * total)
        gain = gain if slope is None else gain - 2 * dot(slope, change)
        rss = rss_after_step(squares.rounded(), gain, state.coef.hi, change, ridge)
        rss = xp.where(take, rss, state.rss)
        return _State(state.steps + 1, coef, intercept, rss, moved, take & ~settled)

    rss = solved.rss
    start = _State(
        steps=xp.zeros((), np.int32),
        coef=Doubled.of(solved.coef),
        intercept=Doubled.of(xp.zeros_like(rss) if solved.intercept is None else solved.intercept),
        rss=rss,
        last=xp.full_like(rss, np.inf),
        active=xp.broadcast_to(wanted, rss.shape),
    )
    end = while_loop(lambda state: (state.steps < MAX_STEPS) & state.active.any(), step, start)
    if sides is not None and solved.face is not None and sides.has_edges:
        (low, high), coef = sides.for_targets().segment(solved.face.signs), end.coef.hi
        stays = (((coef > low) & (coef < high)) | (coef == solved.coef)).all(-1)
        end = _State(
            end.steps, *trees.map(lambda new, old: choose(stays, new, old), end[1:], start[1:])
        )
    refined = solved._replace(coef=end.coef.hi, intercept=end.intercept.hi if centre else None)
    return refined.with_residual(xp.sqrt(end.rss), total)
