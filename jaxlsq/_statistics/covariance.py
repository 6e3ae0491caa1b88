"""Sandwich covariances: the one part of inference that has to read the rows.

All work is in whitened coordinates, where the design's columns are orthonormal under the weights.
There the bread of the sandwich is the identity, and nothing overflows or cancels.
"""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._kernels.doubled import exponent, times_power_of_two
from .._kernels.products import dot, einsum, matvec, nonzero
from .._solvers.batching import targets_apart
from .._solvers.derivative import attach
from .._solvers.problem import Factor, Problem
from .._solvers.scaling import finite
from .._solvers.solve import Result
from .._solvers.tiling import map_problems

# A product of this many numbers between 1 and 2 stays within float32's range.
PRODUCT_BLOCK = 64
# Rows in one matrix product, so that its rounding does not grow with their number.
GRAM_BLOCK = 2048


class Spread(NamedTuple):
    """A covariance `scale² meat` of the whitened parameters: any intercept, then root's columns."""

    scale: Array  # [...]: in the units of √w·y
    meat: Array | None  # [..., q, q]; None is the identity
    df: Array | None  # [...]: of the t and F tests, infinite for normal ones; None is df_resid


class Rows(NamedTuple):
    """What each row brings to a sandwich. Rows that do not count have weight 0."""

    z: Array  # [..., n, q]: the whitened design, not weighted
    r: Array  # [..., n]: the residual over √rss, not weighted
    w: Array  # [..., n]
    nobs: Array  # [...], in the dtype of the data
    df: Array  # [...]: the residual degrees of freedom; 1 where there are none
    clusters: Array | None  # [..., n, ways]

    def scores(self) -> Array:
        return (self.w * self.r)[..., None] * self.z


def _gram(A: Array) -> Array:
    *batch, n, q = A.shape
    if n <= GRAM_BLOCK:
        return einsum("...ni,...nj->...ij", A, A)
    blocks = math.ceil(n / GRAM_BLOCK)
    A = jnp.pad(A, [(0, 0)] * len(batch) + [(0, -n % blocks), (0, 0)])
    return _gram(A.reshape(*batch, blocks, math.ceil(n / blocks), q)).sum(-3)


@dataclasses.dataclass(frozen=True)
class HC:
    """White's covariance for non-constant variance, in MacKinnon and White's variants 0 to 3."""

    variant: int

    def __str__(self) -> str:
        return f"HC{self.variant}"

    def row_scale(self, rows: Rows) -> Array:
        """`[..., n]`: the meat is the Gram matrix of the rows of z times this."""
        u = rows.w * rows.r
        if self.variant < 2:
            return u * jnp.sqrt(rows.nobs / rows.df)[..., None] if self.variant else u
        free = 1 - rows.w * dot(rows.z, rows.z)
        # A row of leverage 1 is fitted exactly and shows no variance: it gets the pooled one.
        pinned = free < jnp.finfo(free.dtype).eps ** 0.5
        free = jnp.where(pinned, 1, free)
        pooled = jnp.sqrt(jnp.where(pinned, rows.w, 1) / rows.df[..., None])
        return jnp.where(pinned, pooled, u / (free if self.variant == 3 else jnp.sqrt(free)))

    def meat(self, rows: Rows) -> tuple[Array, Array | None]:
        return _gram(self.row_scale(rows)[..., None] * rows.z), None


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

    def meat(self, rows: Rows) -> tuple[Array, Array | None]:
        # Rows j apart share `width − j` moving windows, which makes Bartlett's weights.
        scores, span = rows.scores(), int(self.lags) + 1
        width, flat = min(span, scores.shape[-2]), (1,) * (scores.ndim - 2)
        padding = [(0, 0)] * len(flat) + [(width - 1, width - 1), (0, 0)]
        sums = lax.reduce_window(scores, 0.0, lax.add, (*flat, width, 1), (*flat, 1, 1), padding)
        meat = _gram(sums) / float(span)
        if span > width:
            meat += (1 - width / span) * _gram(scores.sum(-2, keepdims=True))
        return meat * (rows.nobs / rows.df)[..., None, None] if self.correction else meat, None


class Cluster:
    """The covariance for errors that are correlated within groups of rows, in one way or two.

    Tests have `G − 1` degrees of freedom, where G counts the groups; of two ways, the fewer.

    Args:
        groups: One or two arrays of labels `[..., n]`, of any type; in `ols`, names of columns.
        correction: Whether to multiply by `G / (G − 1) · (nobs − 1) / df_resid`.
    """

    def __init__(self, *groups: Any, correction: bool = True) -> None:
        if len(groups) not in (1, 2):
            raise ValueError(f"Cluster takes one or two arrays of labels, got {len(groups)}")
        self.groups, self.correction = groups, bool(correction)


@dataclasses.dataclass(frozen=True)
class Clustered:
    """A `Cluster` whose labels have become the codes in `Problem.clusters`.

    Two ways have a third column of codes, for their intersection.
    """

    bounds: tuple[int, ...]  # exceed the codes of each column
    correction: bool

    def __str__(self) -> str:
        return "clustered" if len(self.bounds) == 1 else "two-way clustered"

    def meat(self, rows: Rows) -> tuple[Array, Array | None]:
        assert rows.clusters is not None
        scores, meats, counts = rows.scores(), [], []
        counted = jnp.broadcast_to((rows.w != 0)[..., None], (*scores.shape[:-1], 1))
        columns = jnp.concatenate([scores, counted.astype(scores.dtype)], -1)
        for way, bound in enumerate(self.bounds):
            sums = _sum_by_code(columns, rows.clusters[..., way], bound)
            G = (sums[..., -1] > 0).sum(-1).astype(scores.dtype)
            factor = G / nonzero(G - 1) * (rows.nobs - 1) / rows.df
            meats.append(
                _gram(sums[..., :-1]) * (factor[..., None, None] if self.correction else 1)
            )
            counts.append(G)
        if len(meats) == 1:
            return meats[0], counts[0] - 1
        return meats[0] + meats[1] - meats[2], jnp.minimum(counts[0], counts[1]) - 1


def _sum_by_code(columns: Array, codes: Array, bound: int) -> Array:
    if codes.ndim == 1:
        sums = jnp.zeros((*columns.shape[:-2], bound, columns.shape[-1]), columns.dtype)
        return sums.at[..., codes, :].add(columns)
    if len(codes) == 1:
        return jax.vmap(lambda a: _sum_by_code(a, codes[0], bound))(columns)
    return jax.vmap(lambda a, c: _sum_by_code(a, c, bound))(columns, codes)


Sandwich = HC | HAC | Clustered
# What `cov=` has become once it is checked: a sandwich, "classical" or None. It hashes.
Kind = Sandwich | str | None


def sandwich(kind: Kind, problem: Problem, result: Result) -> Spread | None:
    """The covariance of each target of a solved problem; None unless it needs the rows."""
    if not isinstance(kind, Sandwich) or result.factor.root is None:
        return None
    apart = targets_apart(problem)
    solved = result.factor, result.coef, result.level, result.residual

    def visit(tile: Problem, *solved: Any) -> tuple[Array, Array | None]:
        return kind.meat(whitened_rows(tile, *solved))

    meat, df = map_problems(visit, apart, *solved) if result.status.size else visit(apart, *solved)
    return Spread(result.residual, meat, df)


def sum_log_weights(problem: Problem) -> Array:
    """`[..., k]`: Σ log w over the rows that count, which the likelihood needs."""
    w = targets_apart(problem).row_weights()
    assert w is not None
    w = jnp.where((w > 0) & (w < jnp.inf), w, 1)
    # A logarithm for each row would cost as much as the fit, so mantissas are multiplied first.
    count = max(-(-w.shape[-1] // PRODUCT_BLOCK), 1)
    size = -(-w.shape[-1] // count)
    padding = [(0, 0)] * (w.ndim - 1) + [(0, count * size - w.shape[-1])]
    blocks = jnp.pad(lax.stop_gradient(w), padding, constant_values=1)
    blocks = blocks.reshape(*w.shape[:-1], count, size)
    power = exponent(blocks)
    product, power = lax.reduce(
        (times_power_of_two(blocks, -power), power),
        (jnp.ones((), w.dtype), jnp.zeros((), power.dtype)),
        lambda a, b: (a[0] * b[0], a[1] + b[1]),
        (w.ndim,),
    )
    total = (jnp.log(product) + math.log(2) * power.astype(w.dtype)).sum(-1)
    return attach(total, jnp.log(w).sum(-1))


def whitened_rows(
    problem: Problem, factor: Factor, coef: Array, level: Array | None, residual: Array
) -> Rows:
    """The rows of a problem with one target, whose solution has no target axis."""
    assert factor.root is not None
    X, Y, w = problem.rows(factor.shift, None if level is None else finite(level)[..., None])
    # A failed problem must send no NaN to the gradient of an input that it shares.
    X, y = finite(X), finite(Y[..., 0])
    w = jnp.ones(X.shape[:-1], X.dtype) if w is None else finite(w)
    if factor.offset is not None:
        X -= finite(factor.offset)[..., None, :]
    r = y - matvec(X, finite(coef)) if X.shape[-1] else y
    z = einsum("...np,...pm->...nm", X, finite(factor.root))
    rank = factor.rank
    if factor.unit is not None:
        unit = nonzero(finite(factor.unit))[..., None]
        r -= (w / unit * r).sum(-1, keepdims=True) / unit  # what rounding `level` left behind
        ones = jnp.broadcast_to(1 / unit[..., None], (*z.shape[:-1], 1))
        z, rank = jnp.concatenate([ones, z], -1), rank + 1
    used = rank.astype(X.dtype)
    if problem.ridge is not None:
        used -= (finite(problem.ridge) * jnp.square(finite(factor.root)).sum(-1)).sum(-1)
    nobs = factor.nobs.astype(X.dtype)
    r /= nonzero(finite(residual))[..., None]
    return Rows(z, r, w, nobs, jnp.where(nobs > used, nobs - used, 1), problem.clusters)
