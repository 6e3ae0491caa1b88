"""Sandwich covariances: the one part of inference that has to read the rows.

All work is in whitened coordinates, where the design's columns are orthonormal under the weights.
There the bread of the sandwich is the identity, and nothing overflows or cancels.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sized
from typing import Any, NamedTuple

import numpy as np
lazy import jax

from .._kernels import trees
from .._kernels.arrays import (
    Array,
    constant,
    finite,
    is_jax,
    join,
    namespace,
    nonzero,
    only,
    pad,
    safe_sqrt,
)
from .._kernels.loops import if_any
from .._kernels.platforms import tuning
from .._kernels.products import dot, matmul, matvec
from .._kernels.reductions import moving_sums, sum_by_code
from .._methods.design import without_fills
from .._runners.passes import add_up
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._stages.rows import Origin, Rows
from .._stages.solved import Centre, Solved, Spread
from .deletion import Deletion
from .inference import df_resid, df_used, sample_size, unit_parameters
from .whitening import finite_root

WORK = Work(1, copies=True)
# Under this, one less a leverage has lost too many digits to the subtraction.
LEAST_ROOM = 1 / 64
# A variance is taken for rounding only under this share of the classical one.
FLOOR_SHARE = 1e-4
# By the bytes of the dtype, the error allowed for in fitted values, in eps.
FLOOR_ERROR = {8: 2**13, 4: 2**7}


class Whitened(NamedTuple):
    """What each row brings to a sandwich. Rows that do not count have weight 0.

    Rows run along the last axis, since both NumPy and XLA are slow where that is short.
    """

    z: Array  # [..., q, n]: the whitened design, not weighted
    r: Array  # [..., n]: the residual over √rss, not weighted
    w: Array  # [..., n]
    nobs: Array  # [...], in the dtype of the data
    df: Array  # [...]: the residual degrees of freedom; 1 where there are none
    directions: Array  # [..., P, q]: each parameter in whitened coordinates, at unit length

    def scores(self) -> Array:
        """`[..., n, q]`."""
        return self.times(self.w * self.r).mT

    def times(self, u: Array) -> Array:
        """z, with each row of the data scaled by its entry of u."""
        return u[..., None, :] * self.z

    def lengths(self) -> Array:
        """`[..., n]`: the squared length of each whitened row."""
        return dot(self.z, self.z, -2)

    def squares(self, A: Array) -> Array:
        """`[..., 1, q² + P]`: `AᵀA` for whitened scores A, then each parameter's sum of squares.

        Those follow from `AᵀA` too, but cancel there if one is far smaller than the rest.
        """
        gram, along = _gram(A.mT), matmul(self.directions, A.mT)
        flat = gram.reshape(*gram.shape[:-2], gram.shape[-1] ** 2)
        return join([flat, dot(along, along)])[..., None, :]


def _gram(A: Array) -> Array:
    """`A Aᵀ`, by blocks, so that its rounding does not grow with the length of the rows."""
    n, most = A.shape[-1], tuning(A).product_rows
    if n <= most:
        return matmul(A, A.mT)
    blocks = math.ceil(n / most)
    A = pad(A, -1, after=-n % blocks).reshape(*A.shape[:-1], blocks, math.ceil(n / blocks))
    return _gram(A.swapaxes(-3, -2)).sum(-3)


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
            u = u * xp.sqrt(rows.nobs / rows.df)[..., None]
        elif self.variant > 1:
            free = 1 - rows.w * rows.lengths()
            is_high = free < LEAST_ROOM
            u = self._inflated(u, only(~is_high, free, 1))
        return rows.squares(rows.times(u).mT), is_high.sum(-1, dtype=np.int32)

    def careful_meat(self, rows: Whitened, deletion: Deletion) -> Array:
        """HC2 or HC3 at any leverage, from all the rows at once."""
        sqrt_w = safe_sqrt(rows.w)
        Q = rows.times(sqrt_w).mT
        e, free = deletion.room(Q, sqrt_w * rows.r)
        # A row of leverage 1 is fitted exactly and shows no variance: it gets the pooled one.
        u = only(free > 0, self._inflated(e, nonzero(free)), rows.df[..., None] ** -0.5)
        return rows.squares(u[..., None] * Q)

    def _inflated(self, residuals: Array, free: Array) -> Array:
        return residuals / (free if self.variant == 3 else namespace(free).sqrt(free))


@dataclasses.dataclass(frozen=True)
class HAC:
    """Newey and West's covariance, for errors that are correlated with those of nearby rows.

    Rows must be in time order. A dropped row keeps its place, so gaps do not close up.

    Args:
        lags: Rows j apart enter with Bartlett's weight `1 − j / (lags + 1)`.
        correction: Whether to multiply by `nobs / df_resid`.
    """

    lags: int
    correction: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not (isinstance(self.lags, numbers.Integral) and self.lags >= 0):
            raise ValueError(f"lags must be a non-negative integer, got {self.lags!r}")

    def __str__(self) -> str:
        return f"Newey-West (lags={self.lags})"

    def meat(self, rows: Whitened) -> Array:
        # Rows j apart share `width − j` moving windows, which makes Bartlett's weights.
        scores, span = rows.scores(), int(self.lags) + 1
        width = max(min(span, scores.shape[-2]), 1)
        meat = rows.squares(moving_sums(scores, width)) / float(span)
        if span > width:
            meat = meat + (1 - width / span) * rows.squares(scores.sum(-2, keepdims=True))
        return meat * (rows.nobs / rows.df)[..., None, None] if self.correction else meat


class Cluster:
    """The covariance for errors that are correlated within groups of rows, in one way or two.

    Tests have `G − 1` degrees of freedom, where G counts the groups; of two ways, the fewer.

    Args:
        groups: One or two arrays of labels `[..., n]`, of any type; in `ols`, names of columns.
        correction: Whether to multiply by `G / (G − 1) · (nobs − 1) / df_resid`.
    """

    def __init__(self, *groups: Sized, correction: bool = True) -> None:
        if len(groups) not in (1, 2):
            raise ValueError(f"Cluster takes one or two arrays of labels, got {len(groups)}")
        self.groups, self.correction = groups, bool(correction)


@dataclasses.dataclass(frozen=True)
class Clustered:
    """A `Cluster` whose labels have become the codes in `Rows.clusters`.

    Two ways have a third column of codes, for their intersection.
    """

    ways: int
    correction: bool
    decays: bool = False  # if so, clusters count by their weight, as rows do

    def __str__(self) -> str:
        return "clustered" if self.ways == 1 else "two-way clustered"

    def meat(self, rows: Whitened, codes: Array, bounds: tuple[int, ...]) -> tuple[Array, Array]:
        """The meat, and the degrees of freedom of tests."""
        scores, meats, counts = rows.scores(), [], []
        sizes = rows.w if self.decays else (rows.w != 0).astype(scores.dtype)
        columns = join([scores, sizes[..., None]])
        for way, bound in enumerate(bounds):
            sums = sum_by_code(columns, codes[..., way], bound)
            shares = sums[..., -1] if self.decays else (sums[..., -1] > 0).astype(scores.dtype)
            G, meat = shares.sum(-1), rows.squares(sums[..., :-1])
            G = G * G / nonzero(dot(shares, shares)) if self.decays else G
            factor = G / nonzero(G - 1) * (rows.nobs - 1) / rows.df
            meats.append(meat * factor[..., None, None] if self.correction else meat)
            counts.append(G)
        if self.ways == 1:
            return meats[0], counts[0] - 1
        return meats[0] + meats[1] - meats[2], namespace(scores).minimum(*counts[:2]) - 1


Sandwich = HC | HAC | Clustered
# What `cov=` has become once it is checked: a sandwich, "classical" or None. It hashes.
type Kind = Sandwich | str | None


class _Fitted(NamedTuple):
    """What whitening needs of a solution. All of it is finite, so a failure sends no NaN back."""

    coef: Array
    root: Array
    centre: Centre | None
    y_mean: Array | None
    residual: Array
    nobs: Array
    df: Array
    directions: Array

    @classmethod
    def of(cls, solved: Solved) -> _Fitted:
        df, factor = df_resid(solved), solved.factor
        df = df if solved.absorbed is None else df + solved.absorbed.nested.astype(df.dtype)
        numbers = solved.coef, factor.root, factor.centre, solved.y_mean, solved.residual
        coef, root, centre, y_mean, residual = trees.map(finite, numbers)
        nobs, df = sample_size(solved).astype(df.dtype), only(df > 0, df, 1)
        return cls(coef, root, centre, y_mean, residual, nobs, df, unit_parameters(solved))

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
    """`solved`, with the covariance of each target if that needs the rows of `run`."""
    if not isinstance(kind, Sandwich) or solved.factor.root is None:
        return solved
    return solved._replace(spread=spread_of(run, solved, kind))


def spread_of(run: Runner, solved: Solved, kind: Sandwich) -> Spread:
    squares, df = _for_targets(run, solved, _meat, kind=kind)
    q = finite_root(solved).shape[-1] + solved.has_intercept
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
    squares, leverage = _for_targets(run, solved, _totals)
    is_noisy = solved.unexplained > np.finfo(squares.dtype).eps
    return namespace(squares).maximum(only(is_noisy, 1 - squares, 0), df_used(solved) - leverage)


def _for_targets[T](run: Runner, solved: Solved, stage: Callable[..., T], **static: Any) -> T:
    """`stage(source, solved)`, with each target as a problem of its own."""

    def step(tile: Runner, own: Solved) -> T:
        return tile.call(stage, own, **static)

    apart = run.over(run.source.targets_apart())
    has_work = solved.status.size and run.source.rows_in_all
    return apart.map(step, solved, work=WORK) if has_work else step(apart, solved)


def _totals(source: Dense, solved: Solved) -> tuple[Array, Array]:
    fitted = _Fitted.of(solved)
    rows = _whitened(source.rows, fitted, None if fitted.centre is None else 0 * fitted.residual)
    return dot(rows.w * rows.r, rows.r), dot(rows.w, rows.lengths())


def _meat(source: Dense, solved: Solved, *, kind: Sandwich) -> tuple[Array, Array | None]:
    rows, fitted = source.rows, _Fitted.of(solved)
    # XLA partitions and differentiates whole arrays better than a loop over their rows.
    block = source.rows_in_all if is_jax(rows.X) else None
    rest = None if fitted.centre is None else source.merged(_rest, add_up, fitted, block=block)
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
    assert rows.clusters is not None
    return kind.meat(_whitened(rows, fitted, rest), rows.clusters, rows.cluster_bounds)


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
    return Whitened(z, r, w, fitted.nobs, fitted.df, fitted.directions)
