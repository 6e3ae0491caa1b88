"""The first rung: one pass for the moments, and Cholesky on the normal equations."""

import math
from typing import NamedTuple

import numpy as np

from .._kernels import blocks, gram
from .._kernels.arrays import Array, join, namespace, nonzero, only
from .._kernels.gram import Moments
from .._kernels.products import diagonal, diagonal_matrix
from .error import Bounds, in_range, largest_inverse_eigenvalue
from .rank import condition, surely_full_rank
from .rows import Origin, Rows
from .solved import Centre, Factor, Solved
from .spec import DEFAULT_RCOND_IN_EPS, Spec


def moments(rows: Rows, origin: Origin | None, *, likelihood: bool) -> Moments:
    """The moments of the rows, about the `origin` if there is an intercept."""
    X, Y, w = rows.counted(origin)
    nobs, log_weights = rows.tally(w, likelihood=likelihood)
    return gram.moments(X, Y, w, origin is not None)._replace(nobs=nobs, log_weights=log_weights)


def shared_moments(rows: Rows, origin: Origin | None, *, likelihood: bool) -> Moments:
    """`moments` for an X that many weightings share, and an origin that they share too."""
    if (w := rows.row_weights()) is None:
        return moments(rows, origin, likelihood=likelihood)
    x, y = origin or (None, None)
    X, Y = rows.measured(rows.X, x, None), rows.measured(rows.Y, y, w)
    # A row whose squares are not finite must spoil only the problems in which it counts.
    tame = namespace(X).isfinite(X * X).all(-1)
    spoilt = only(tame | (w == 0), w)
    sums = gram.tabulated_moments(only(tame[..., None], X, 0), Y, spoilt, origin is not None)
    nobs, log_weights = rows.tally(w, likelihood=likelihood)
    return sums._replace(nobs=nobs, log_weights=log_weights)


def common_shift(shift: Array, batch: tuple[int, ...]) -> Array:
    """One shift for all the problems that share an X with leading axes `batch`."""
    xp, axes = namespace(shift), tuple(axis for axis, size in enumerate(batch) if size == 1)
    usable = xp.isfinite(shift) & (shift != 0)
    count = usable.sum(axes, keepdims=True).astype(shift.dtype)
    return xp.where(usable, shift, 0).sum(axes, keepdims=True) / nonzero(count)


class Answer(NamedTuple):
    """A solution of the normal equations."""

    root: blocks.Root  # of their inverse
    coef: blocks.Vector  # [..., k, p]
    gain: Array  # [..., k]: how far it lowers the sum of squares and the ridge from those at 0
    # Under side conditions: the coefficients `[..., p]` that those fix, and how many constraints
    # `[...]` are independent.
    is_exact: Array | None = None
    constraints: Array | None = None


class System(NamedTuple):
    """The normal equations `G coef = xy`, with the ridge, and centred if there is an intercept."""

    G: blocks.Upper
    xy: blocks.Vector
    yy: Array
    ridge: blocks.Vector | None
    summed: blocks.Vector  # the diagonal of G before centring
    centred: blocks.Vector  # and after
    centre: Centre | None
    offset: blocks.Vector | None  # that of `centre`
    y_mean: Array | None
    sums: Moments
    spec: Spec

    @classmethod
    def of(cls, sums: Moments, origin: Origin | None, spec: Spec, *, side: int) -> System:
        """In so many blocks a `side`."""
        xp, p = namespace(sums.yy), _columns(sums)
        G, xy = dict(blocks.recut_upper(sums.xx, side)), blocks.recut(sums.xy, side)
        ridge = None
        if spec.ridge is not None:
            each = xp.broadcast_to(only(spec.ridge >= 0, spec.ridge), (*spec.ridge.shape[:-1], p))
            ridge = blocks.cut(each, side)
            G |= {(j, j): G[j, j] + diagonal_matrix(block) for j, block in enumerate(ridge)}
        summed = [diagonal(G[j, j]) for j in range(side)]
        if origin is None:
            return cls(G, xy, sums.yy, ridge, summed, summed, None, None, None, sums, spec)
        G, xy, yy, offset, y_mean = _centred(sums, G, xy, origin)
        centred = [diagonal(G[j, j]) for j in range(side)]
        centre = Centre(origin.x, join(offset), xp.sqrt(sums.weight))
        return cls(G, xy, yy, ridge, summed, centred, centre, offset, y_mean, sums, spec)

    def measured(self, answer: Answer) -> tuple[Solved, Bounds]:
        """The record of an answer, and what `error.judge` needs to know of it."""
        _, _, yy, ridge, summed, centred, centre, offset, y_mean, sums, spec = self
        (root, coef, *_), xp, p = answer, namespace(yy), _columns(sums)
        variance = root.variance()

        def squared_length(squares: blocks.Vector) -> Array:
            return blocks.inner(blocks.times(coef, _for_targets(squares)), coef)

        rss = yy - answer.gain
        if ridge is not None:
            rss = rss - squared_length(ridge)
        trace = rank_trace = summed_trace = blocks.inner(variance, centred)
        peak_vif = blocks.largest(blocks.times(variance, centred))
        intercept = intercept_spread = intercept_terms = shift_loss = None
        if centre is not None:
            assert sums.weight is not None and y_mean is not None and offset is not None
            mean = [a + b for a, b in zip(blocks.cut(centre.shift, root.side), offset, strict=True)]
            # The rank rule measures columns by `rank.column_scale`, which centring can raise.
            uncentred = blocks.inner(blocks.times(variance, mean), mean) * sums.weight
            rank_trace = trace + uncentred / DEFAULT_RCOND_IN_EPS**2
            summed_trace = blocks.inner(variance, summed)
            losses = [a / b for a, b in zip(summed, centred, strict=True)]
            shift_loss = blocks.largest(losses)[..., None]
            mean = _for_targets(mean)
            leverage = root.whiten(mean)
            squares = blocks.inner(leverage, leverage) + 1 / sums.weight[..., None]
            intercept_spread = xp.sqrt(squares)
            intercept = y_mean - blocks.inner(mean, coef)
            intercept_terms = abs(y_mean) + blocks.inner(map(abs, mean), map(abs, coef))

        sound = in_range(blocks.smallest(summed), blocks.largest(summed))
        sound = sound & surely_full_rank(rank_trace, p, spec.cutoff)
        signals = [c / v * c for c, v in zip(coef, _for_targets(variance), strict=True)]
        if answer.is_exact is not None and answer.constraints is not None:
            signals = [only(~answer.is_exact[..., None, :], signals[0], np.inf)]
            # Each direction that is lost takes its `μ + 1/μ − 2` from the sum that bounds λ.
            lost = 2 * answer.constraints.astype(trace.dtype)
            trace, summed_trace = trace + lost, summed_trace + lost
            peak_vif = xp.maximum(peak_vif, 1)
        total = xp.sqrt(yy)
        gain = (largest_inverse_eigenvalue(trace, p) + (peak_vif - 1) + math.sqrt(p) / 4)[..., None]
        bounds = Bounds(
            inflation=xp.where(sound, xp.maximum(summed_trace - p, 0) + 2, np.inf)[..., None],
            gain=gain if shift_loss is None else gain * xp.sqrt(3 * shift_loss - 2),
            peak_vif=peak_vif[..., None],
            shift_loss=shift_loss,
            magnitude=xp.sqrt(squared_length(summed)) + xp.sqrt(only(in_range(sums.yy), sums.yy)),
            scaled_coef=xp.sqrt(squared_length(centred)),
            least_signal=xp.sqrt(blocks.smallest(signals)),
            intercept_spread=intercept_spread,
            intercept_terms=intercept_terms,
            total=total,
        )
        assert sums.nobs is not None
        factor = Factor(
            root=root.joined(),
            rank=xp.full(trace.shape, p, np.int32),
            cond=condition(trace, peak_vif, p),
            nobs=sums.nobs,
            identified=xp.ones((*trace.shape, p + spec.intercept), bool),
            centre=centre,
            log_weights=sums.log_weights,
        )
        residual = xp.sqrt(xp.maximum(rss, 0))
        return Solved.of(factor, join(coef), intercept, y_mean, residual, total, rung=1), bounds


def solve_moments(sums: Moments, origin: Origin | None, spec: Spec) -> tuple[Solved, Bounds]:
    """Solve the normal equations, and measure what `error.judge` needs to know of the answer."""
    side = blocks.count_for(_columns(sums), sums.xx[0, 0].shape[:-2])
    system = System.of(sums, origin, spec, side=side)
    # Cholesky is invariant to the scaling of columns, so only the error estimate needs it.
    root = blocks.Root.of(system.G)
    whitened = root.whiten(system.xy)
    return system.measured(Answer(root, root.apply(whitened), blocks.inner(whitened, whitened)))


def _columns(sums: Moments) -> int:
    return len(sums.xy) * sums.xy[0].shape[-1]


def _centred(
    sums: Moments, G: blocks.Upper, xy: blocks.Vector, origin: Origin
) -> tuple[blocks.Upper, blocks.Vector, Array, blocks.Vector, Array]:
    """G, xy and yy about the means; then the means of X from the origin, and the mean of y."""
    assert sums.x is not None and sums.y is not None and sums.weight is not None
    x, share = blocks.recut(sums.x, len(xy)), 1 / sums.weight[..., None]
    offset, rise = [block * share for block in x], sums.y * share
    G = {(i, j): blocks.minus_outer(block, x[i], offset[j]) for (i, j), block in G.items()}
    xy = [b - sums.y[..., None] * o[..., None, :] for b, o in zip(xy, offset, strict=True)]
    return G, xy, namespace(rise).maximum(sums.yy - sums.y * rise, 0), offset, origin.y + rise


def _for_targets(v: blocks.Vector) -> blocks.Vector:
    return [block[..., None, :] for block in v]
