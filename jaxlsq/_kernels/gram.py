"""Weighted second moments of `[X Y]`, in one pass over the rows."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .products import FUSED_COLUMNS, einsum, fused_vecmat, matmul, sums

# The pairwise products of a shared X are tabulated if they hold at most this many numbers a row.
MAX_TABLE_WIDTH = 4096


class Moments(NamedTuple):
    """Weighted sums over rows. The last three are None unless they were asked for."""

    xx: Array  # [..., p, p]
    xy: Array  # [..., k, p]
    yy: Array  # [..., k]
    x: Array | None  # [..., p]
    y: Array | None  # [..., k]
    weight: Array | None  # [...]


def is_fused(X: Array, Y: Array) -> bool:
    """Whether `moments` reads its operands through fused loops, so that none is ever stored."""
    return X.shape[-1] <= FUSED_COLUMNS and Y.shape[-1] == 1


def is_tabulated(X: Array, batch: tuple[int, ...]) -> bool:
    """Whether so many problems of `batch` share each X that `tabulated_moments` pays."""
    p = X.shape[-1]
    sharing = math.prod(batch) // math.prod(X.shape[:-2])
    return sharing > 2 * p and p * p <= MAX_TABLE_WIDTH


def moments(X: Array, Y: Array, w: Array | None, first: bool) -> Moments:
    """The moments of `X` `[..., n, p]` and `Y` `[..., n, k]`; the first ones too if `first`."""
    if is_fused(X, Y):
        return _fused_moments(X, Y[..., 0], w, first)
    root = jnp.ones_like(X[..., 0]) if w is None else jnp.sqrt(w)
    if w is not None:
        X, Y = X * root[..., None], Y * root[..., None]
    xx = einsum("...ni,...nj->...ij", X, X)
    xy = fused_vecmat(Y.mT, X[..., None, :, :])
    yy = jnp.square(Y).sum(-2)
    if not first:
        return Moments(xx, xy, yy, None, None, None)
    return Moments(xx, xy, yy, fused_vecmat(root, X), fused_vecmat(root, Y), (root * root).sum(-1))


def _fused_moments(X: Array, y: Array, w: Array | None, first: bool) -> Moments:
    p = X.shape[-1]
    columns = [*(X[..., j] for j in range(p)), y, *([jnp.ones_like(y)] if first else [])]
    weighted = columns if w is None else [w * column for column in columns]
    pairs = [(i, j) for i in range(len(columns)) for j in range(i + 1)]
    total = dict(zip(pairs, sums([weighted[i] * columns[j] for i, j in pairs]), strict=True))

    def row(i: int) -> Array:
        return jnp.stack([total[max(i, j), min(i, j)] for j in range(p)], -1)

    second = jnp.stack([row(i) for i in range(p)], -2), row(p)[..., None, :], total[p, p][..., None]
    if not first:
        return Moments(*second, None, None, None)
    return Moments(*second, row(p + 1), total[p + 1, p][..., None], total[p + 1, p + 1])


def tabulated_moments(X: Array, Y: Array, w: Array, first: bool) -> Moments:
    """`moments` for one X under many weightings, as matrix products that never copy X."""
    p = X.shape[-1]
    i, j = jnp.tril_indices(p)
    position = jnp.zeros((p, p), int).at[i, j].set(jnp.arange(len(i), dtype=int))
    table = jnp.concatenate([X[..., i] * X[..., j], X, jnp.ones_like(X[..., :1])], -1)
    totals = einsum("...n,...nc->...c", w, table)
    xx = totals[..., jnp.maximum(position, position.T)]
    if Y.shape[:-2] == X.shape[:-2]:  # Y is shared too, so its products join the table.
        table = jnp.concatenate([X[..., None, :] * Y[..., None], jnp.stack([Y * Y, Y], -1)], -1)
        cross = einsum("...n,...nkc->...kc", w, table)
        xy, yy, y = cross[..., :p], cross[..., p], cross[..., p + 1]
    else:
        weighted = Y.mT * w[..., None, :]
        xy = einsum("...kn,...np->...kp", weighted, X)
        yy, y = sums([weighted * Y.mT, weighted])
    if not first:
        return Moments(xx, xy, yy, None, None, None)
    return Moments(xx, xy, yy, totals[..., -1 - p : -1], y, totals[..., -1])


def row_gram(X: Array) -> Array:
    """`X Xᵀ`, the small Gram matrix of a wide X."""
    return matmul(X, X.mT)
