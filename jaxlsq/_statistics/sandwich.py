"""Sandwich covariances: the one part of inference that has to read the rows.

All work is in whitened coordinates, where the design's columns are orthonormal under the weights.
There the bread of the sandwich is the identity, and nothing overflows or cancels.
"""

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Callable, Sized
from typing import Any, NamedTuple

import numpy as np
lazy import jax

from .._kernels import sizes, trees
from .._kernels.arrays import (
    Array,
    constant,
    finite,
    is_jax,
    namespace,
    nonzero,
    only,
    pad,
    safe_sqrt,
)
from .._kernels.loops import if_any
from .._kernels.products import dot, matmul, matvec
from .._kernels.reductions import SumsByCode
from .._methods.design import without_fills
from .._runners.passes import add_up
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._stages.rows import Origin, Rows
from .._stages.solved import Centre, Solved, Spread
from .deletion import Deletion
from .inference import df_resid, df_used, sample_size, unit_parameters, with_known_variance
from .labelled import Clustered, Jackknifed, Labelled, Timed
from .scores import Overall, Whitened
from .whitening import finite_root

WORK = Work(1, copies=True)
# Under this, one less a leverage has lost too many digits to the subtraction.
LEAST_ROOM = 1 / 64
# A variance is taken for rounding only under this share of the classical one.
FLOOR_SHARE = 1e-4
# By the bytes of the dtype, the error allowed for in fitted values, in eps.
FLOOR_ERROR = {8: 2**13, 4: 2**7}
# A thread takes at least so many rows for each code, to repay the sums that it has to hold.
ROWS_PER_CODE = 8


@dataclasses.dataclass(frozen=True)
class HC:
    """White's covariance for non-constant variance, in MacKinnon and White's variants 0 to 3."""

    variant: int

    def __str__(self) -> str:
        return f"HC{self.variant}"

    def meat(self, rows: Whitened) -> tuple[Array, Array]:
        """The meat, and how many rows have too high a leverage for it. Both add up over rows."""
        xp, u = namespace(rows.r), rows.w * rows.r
        is_high = xp.zeros_like(u[..., :1], bool)
        if self.variant == 1:
            u = u * xp.sqrt(rows.overall.nobs / rows.overall.df)[..., None]
        elif self.variant > 1:
            free = 1 - rows.w * rows.lengths()
            is_high = free < LEAST_ROOM
            u = self._inflated(u, only(~is_high, free, 1))
        return rows.overall.squares(rows.times(u).mT), is_high.sum(-1, dtype=np.int32)

    def careful_meat(self, rows: Whitened, deletion: Deletion) -> Array:
        """HC2 or HC3 at any leverage, from all the rows at once."""
        sqrt_w = safe_sqrt(rows.w)
        Q = rows.times(sqrt_w).mT
        e, free = deletion.room(Q, sqrt_w * rows.r)
        # A row of leverage 1 is fitted exactly and shows no variance: it gets the pooled one.
        u = only(free > 0, self._inflated(e, nonzero(free)), rows.overall.df[..., None] ** -0.5)
        return rows.overall.squares(u[..., None] * Q)

    def _inflated(self, residuals: Array, free: Array) -> Array:
        return residuals / (free if self.variant == 3 else namespace(free).sqrt(free))


@dataclasses.dataclass(frozen=True)
class HAC:
    """Newey and West's covariance, for errors that are correlated with those of nearby rows.

    Without `time`, rows must be in time order. A dropped row keeps its place, or that of its time,
    so gaps do not close up.

    Args:
        lags: Rows j apart enter with Bartlett's weight `1 − j / (lags + 1)`.
        time: Labels `[..., n]` that sort in time order; in `ols`, the name of a column. Rows may
            then come in any order, and j is the distance among the sorted distinct times. Rows
            of one time are summed, which gives Driscoll and Kraay's covariance for a panel.
        groups: With `time`, labels likewise. Errors are then correlated only within a group.
        correction: Whether to multiply by `nobs / df_resid`.
    """

    lags: int
    _: dataclasses.KW_ONLY
    time: Sized | None = None
    groups: Sized | None = None
    correction: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.lags, numbers.Integral) and self.lags >= 0):
            raise ValueError(f"lags must be a non-negative integer, got {self.lags!r}")
        if self.groups is not None and self.time is None:
            raise ValueError("HAC with groups needs time too, to tell how far apart rows are")

    def __str__(self) -> str:
        return f"Newey-West (lags={self.lags})" if self.time is None else str(self.kind())

    @property
    def labels(self) -> tuple[Sized, ...]:
        """Any groups, then any time."""
        return tuple(given for given in (self.groups, self.time) if given is not None)

    def with_labels(self, convert: Callable[[Any], Any]) -> HAC:
        time, groups = (None if a is None else convert(a) for a in (self.time, self.groups))
        return dataclasses.replace(self, time=time, groups=groups)

    def kind(self) -> Sandwich:
        """Without the labels, so that it hashes."""
        if self.time is None:
            return self
        return Timed(ways=len(self.labels), correction=bool(self.correction), lags=int(self.lags))

    def meat(self, rows: Whitened) -> Array:
        meat = rows.overall.bartlett_squares(rows.scores(), int(self.lags))
        return rows.overall.corrected(meat) if self.correction else meat


class Cluster:
    """The covariance for errors that are correlated within groups of rows, in one way or two.

    Tests have `G − 1` degrees of freedom, where G counts the groups; of two ways, the fewer.

    Args:
        groups: One or two arrays of labels `[..., n]`, of any type; in `ols`, names of columns.
        correction: Whether to multiply by `G / (G − 1) · (nobs − 1) / df_resid`, or for the
            jackknife by `(G − 1) / G`.
        jackknife: Whether to sum the squares of how far the estimate moves when each group is left
            out (CRV3). A parameter that cannot be estimated without some group has the error NaN.
    """

    jackknife = False  # for pickles of format 0, which bypass `__init__`

    def __init__(self, *groups: Sized, correction: bool = True, jackknife: bool = False) -> None:
        if len(groups) not in (1, 2):
            raise ValueError(f"Cluster takes one or two arrays of labels, got {len(groups)}")
        self.groups, self.correction, self.jackknife = groups, bool(correction), bool(jackknife)

    @property
    def labels(self) -> tuple[Sized, ...]:
        return self.groups

    def with_labels(self, convert: Callable[[Any], Any]) -> Cluster:
        groups = map(convert, self.groups)
        return Cluster(*groups, correction=self.correction, jackknife=self.jackknife)

    def kind(self) -> Sandwich:
        """Without the labels, so that it hashes."""
        kind = Jackknifed if self.jackknife else Clustered
        return kind(ways=len(self.groups), correction=self.correction)


Sandwich = HC | HAC | Labelled
# What `cov=` has become once it is checked: a sandwich, "classical", "known" or None. It hashes.
type Kind = Sandwich | str | None


class _Fitted(NamedTuple):
    """What whitening needs of a solution. All of it is finite, so a failure sends no NaN back."""

    coef: Array
    root: Array
    centre: Centre | None
    y_mean: Array | None
    residual: Array
    overall: Overall

    @classmethod
    def of(cls, solved: Solved) -> _Fitted:
        df, factor = df_resid(solved), solved.factor
        df = df if solved.absorbed is None else df + solved.absorbed.nested.astype(df.dtype)
        numbers = solved.coef, factor.root, factor.centre, solved.y_mean, solved.residual
        coef, root, centre, y_mean, residual = trees.map(finite, numbers)
        nobs, df = sample_size(solved).astype(df.dtype), only(df > 0, df, 1)
        return cls(coef, root, centre, y_mean, residual, Overall(nobs, df, unit_parameters(solved)))

    def counted(self, rows: Rows) -> tuple[Array, Array, Array]:
        """X less the shift, y less its mean, and the weights."""
        origin = None
        if self.centre is not None:
            assert self.y_mean is not None
            origin = Origin(self.centre.shift, self.y_mean[..., None])
        X, Y, w = rows.counted(origin)
        if is_jax(X) and rows.weights is not None:
            # A row of weight 0 stays in, for the one-sided derivative in that weight.
            stays = (rows.weights == 0) & without_fills(rows).is_sound(with_targets=True)
            x, y = origin or (None, None)
            X, Y = (
                only(stays[..., None], rows.measured(given, mean, None), counted)
                for given, mean, counted in ((rows.X, x, X), (rows.Y, y, Y))
            )
        w = namespace(X).ones(X.shape[:-1], X.dtype) if w is None else finite(w)
        return finite(X), finite(Y[..., 0]), w


def with_sandwich(run: Runner, solved: Solved, kind: Kind) -> Solved:
    """`solved`, with the covariance of each target unless that is the classical one."""
    if kind == "known":
        return with_known_variance(solved)
    if not isinstance(kind, Sandwich) or solved.factor.root is None:
        return solved
    return solved._replace(spread=spread_of(run, solved, kind))


def spread_of(run: Runner, solved: Solved, kind: Sandwich, *, is_balanced: bool = True) -> Spread:
    """`is_balanced` if the residuals are the fit's own, which sum to 0 beside an intercept."""
    q = finite_root(solved).shape[-1] + solved.has_intercept
    work = WORK._replace(columns=kind.width(q)) if isinstance(kind, Jackknifed) else WORK
    squares, df = _for_targets(run, solved, _meat, work, kind=kind, is_balanced=is_balanced)
    meat, variances = squares[..., 0, : q * q], squares[..., 0, q * q :]
    meat = meat.reshape(*meat.shape[:-1], q, q)
    return Spread(solved.residual, meat, df, _floor(solved), variances)


def _floor(solved: Solved) -> Array:
    """The residuals err as the coefficients do, and that much variance is only rounding.

    In an exact fit that would be every variance, so it must also be far below the classical one.
    """
    unexplained, df = constant((solved.unexplained, df_resid(solved)))
    noise = (FLOOR_ERROR[df.dtype.itemsize] * np.finfo(df.dtype).eps) ** 2
    noise = noise / only(unexplained > 0, unexplained, np.inf)
    return namespace(df).minimum(noise, FLOOR_SHARE / only(df > 1, df, 1))


def share_unseen(run: Runner, solved: Solved) -> Array:
    """How much of the fit's rss, or of its leverage, the rows of `run` fail to account for."""
    squares, leverage = _for_targets(run, solved, _totals, WORK)
    is_noisy = solved.unexplained > np.finfo(squares.dtype).eps
    return namespace(squares).maximum(only(is_noisy, 1 - squares, 0), df_used(solved) - leverage)


def _for_targets[T](
    run: Runner, solved: Solved, stage: Callable[..., T], work: Work, **static: Any
) -> T:
    """`stage(source, solved)`, with each target as a problem of its own."""

    def step(tile: Runner, own: Solved) -> T:
        return tile.call(stage, own, **static)

    apart = run.over(run.source.targets_apart())
    has_work = solved.status.size and run.source.rows_in_all
    return apart.map(step, solved, work=work) if has_work else step(apart, solved)


def _totals(source: Dense, solved: Solved) -> tuple[Array, Array]:
    fitted = _Fitted.of(solved)
    rows = _whitened(source.rows, fitted, None if fitted.centre is None else 0 * fitted.residual)
    return dot(rows.w * rows.r, rows.r), dot(rows.w, rows.lengths())


def _meat(
    source: Dense, solved: Solved, *, kind: Sandwich, is_balanced: bool
) -> tuple[Array, Array | None]:
    rows, fitted = source.rows, _Fitted.of(solved)
    # XLA partitions and differentiates whole arrays better than a loop over their rows.
    block = source.rows_in_all if is_jax(rows.X) else None
    rest = None if fitted.centre is None else source.merged(_rest, add_up, fitted, block=block)
    rest = rest if rest is None or is_balanced else 0 * rest
    if isinstance(kind, HC):
        meat, high = source.merged(
            lambda *a: kind.meat(_whitened(*a)), add_up, fitted, rest, block=block
        )
        if kind.variant < 2:
            return meat, None

        def careful() -> Array:
            return kind.careful_meat(_whitened(rows, fitted, rest), Deletion.of(solved))

        lean = jax.checkpoint(careful) if is_jax(meat) else careful
        return if_any(high > 0, lean, lambda: meat), None
    if isinstance(kind, HAC):
        return kind.meat(_whitened(rows, fitted, rest)), None
    height = _cached_rows(source, fitted, kind) if block is None else max(block, 1)
    codes = max(rows.cluster_bounds[way] for way in kind.summed)
    share = max(math.ceil(source.rows_in_all / sizes.MAX_THREADS), ROWS_PER_CODE * codes, height)
    by_code = functools.partial(_sums_by_code, kind=kind, height=height)
    sums = source.merged(by_code, add_up, fitted, rest, block=share)
    return kind.meat([way.mT for way in sums], fitted.overall, rows, solved)


def _cached_rows(source: Dense, fitted: _Fitted, kind: Labelled) -> int:
    """How many rows NumPy can whiten and sum before they leave the cache."""
    numbers = max(math.prod(source.batch), 1) * kind.width(fitted.overall.directions.shape[-1])
    room = sizes.CPU.tile_bytes // 2  # The rows are held twice: whitened, and as what is summed.
    return max(room // (numbers * source.rows.dtype.itemsize), sizes.PRODUCT_ROWS)


def _sums_by_code(
    rows: Rows, fitted: _Fitted, rest: Array | None, *, kind: Labelled, height: int
) -> list[Array]:
    """`[..., c, bound]` for each way. Only `height` rows are whitened at once."""
    sums = {way: SumsByCode(rows.cluster_bounds[way]) for way in kind.summed}
    before = (slice(None),) * (rows.X.ndim - 2)
    for start in range(0, max(rows.X.shape[-2], 1), height):
        part = trees.map(operator.itemgetter((*before, slice(start, start + height))), rows)
        columns = kind.columns(_whitened(part, fitted, rest))
        for way, own in sums.items():
            own.add(columns, part.clusters[..., way])
    return [own.totals(rows.dtype) for own in sums.values()]


def _rest(rows: Rows, fitted: _Fitted) -> Array:
    """The part of y's mean that rounding `y_mean` left out."""
    assert fitted.centre is not None and fitted.y_mean is not None
    w, sqrt_weight = rows.row_weights(), nonzero(fitted.centre.sqrt_weight)
    y = finite(rows.measured(rows.Y, fitted.y_mean[..., None], w)[..., 0])
    share = (1 if w is None else finite(w)) / sqrt_weight[..., None]
    return constant((share * y).sum(-1) / sqrt_weight)


def _whitened(rows: Rows, fitted: _Fitted, rest: Array | None) -> Whitened:
    (X, y, w), centre = fitted.counted(rows), fitted.centre
    if centre is not None and rest is not None:
        X, y = X - centre.offset[..., None, :], y - rest[..., None]
    r = (y - matvec(X, fitted.coef) if X.shape[-1] else y) / nonzero(fitted.residual)[..., None]
    z = matmul((fitted.root if centre is None else pad(fitted.root, -1, before=1)).mT, X.mT)
    if centre is not None:
        first = pad(1 / nonzero(centre.sqrt_weight)[..., None], -1, after=fitted.root.shape[-1])
        z = z + first[..., None]
    if is_jax(z) and rows.weights is not None:
        # A weight of 0 cannot cancel a square that has overflowed.
        is_tame = (w != 0) | namespace(z).isfinite(dot(z, z, -2) * (1 + r * r))
        z, r = only(is_tame[..., None, :], z, 0), only(is_tame, r, 0)
    return Whitened(z, r, w, fitted.overall)
