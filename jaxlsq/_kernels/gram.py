"""Weighted second moments of `[X Y]`, in one pass over the rows."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .blocks import Upper, Vector, cut, cut_upper, is_unrolled, join
from .products import FUSED_COLUMNS, SUMS_PER_PASS, einsum, fused_vecmat, matmul, sums

# Under this many rows in all, a library's product is as fast, and compiles much sooner.
FUSED_ROWS = 4096
# The pairwise products of a shared X are tabulated if they hold at most this many numbers a row.
MAX_TABLE_WIDTH = 4096
# From this many columns on, the arithmetic that symmetry saves outweighs the copy that it needs.
SYMMETRIC_COLUMNS = 192


class Moments(NamedTuple):
    """Weighted sums over rows. The last three are None unless they were asked for.

    `xx`, `xy` and `x` are either whole arrays or cut into blocks.
    """

    xx: Array | Upper  # [..., p, p]
    xy: Array | Vector  # [..., k, p]
    yy: Array  # [..., k]
    x: Array | Vector | None  # [..., p]
    y: Array | None  # [..., k]
    weight: Array | None  # [...]


def is_fused(X: Array, Y: Array) -> bool:
    """Whether `moments` reads its operands through fused loops, so that none is ever stored."""
    rows = math.prod(jnp.broadcast_shapes(X.shape[:-1], Y.shape[:-1]))
    return X.shape[-1] <= FUSED_COLUMNS and Y.shape[-1] == 1 and rows >= FUSED_ROWS


def is_one_pass(X: Array, Y: Array, first: bool) -> bool:
    """Whether a single loop makes all the sums, so that XLA need not even copy out a slice of X."""
    return is_fused(X, Y) and math.comb(X.shape[-1] + first + 2, 2) <= SUMS_PER_PASS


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
    X = lax.optimization_barrier(X)  # One copy serves every product.
    xx, yy = _column_gram(X), jnp.square(Y).sum(-2)
    if not first:
        return Moments(xx, _cross(X, Y), yy, None, None, None)
    if Y.shape[-1] == 1 and Y.shape[:-2] == root.shape[:-1]:  # Two vectors cost no more than one.
        xy, x = jnp.split(matmul(jnp.stack([Y[..., 0], root], -2), X), 2, -2)
        x = x.squeeze(-2)
    else:
        xy, x = _cross(X, Y), fused_vecmat(root, X)
    return Moments(xx, xy, yy, x, fused_vecmat(root, Y), (root * root).sum(-1))


def _cross(X: Array, Y: Array) -> Array:
    """`YᵀX`, by a product that transposes whichever has fewer columns."""
    if Y.shape[-1] <= X.shape[-1]:
        return fused_vecmat(Y.mT, X[..., None, :, :])
    return lax.optimization_barrier(matmul(X.mT, Y)).mT


def _column_gram(X: Array) -> Array:
    """`XᵀX`. Given enough columns, one quarter of it is copied from another and not computed."""
    if X.shape[-1] < SYMMETRIC_COLUMNS:
        return einsum("...ni,...nj->...ij", X, X)
    left, right = jnp.split(X, [X.shape[-1] // 32 * 16], -1)
    a, b, c = (
        einsum("...ni,...nj->...ij", *pair)
        for pair in ((left, left), (left, right), (right, right))
    )
    return jnp.block([[a, b], [b.mT, c]])


def _fused_moments(X: Array, y: Array, w: Array | None, first: bool) -> Moments:
    p = X.shape[-1]
    columns = [*(X[..., j] for j in range(p)), y, *([jnp.ones_like(y)] if first else [])]
    weighted = columns if w is None else [w * column for column in columns]
    pairs = [(i, j) for i in range(len(columns)) for j in range(i + 1)]
    total = dict(zip(pairs, sums([weighted[i] * columns[j] for i, j in pairs]), strict=True))

    def row(i: int) -> Vector:
        return [total[i, j][..., None] for j in range(p)]

    xx = {(j, i): total[i, j][..., None, None] for i, j in pairs if i < p}
    second = xx, [block[..., None] for block in row(p)], total[p, p][..., None]
    if not first:
        return Moments(*second, None, None, None)
    return Moments(*second, row(p + 1), total[p + 1, p][..., None], total[p + 1, p + 1])


def in_blocks(moments: Moments) -> tuple[Upper, Vector, Vector | None]:
    """`xx`, `xy` and `x`, cut as suits the size of the batch."""
    xx, xy, x = moments.xx, moments.xy, moments.x
    if isinstance(xx, dict):
        assert isinstance(xy, list) and (x is None or isinstance(x, list))
        side = range(len(xy))
        if is_unrolled(len(xy), xy[0].shape[:-2]):
            return xx, xy, x
        flat = join([xx[min(i, j), max(i, j)] for i in side for j in side])
        xx = flat.reshape(*flat.shape[:-2], len(xy), len(xy))
        xy, x = join(xy), None if x is None else join(x)
    assert not isinstance(xy, list) and not isinstance(x, list)
    count = xx.shape[-1] if is_unrolled(xx.shape[-1], xx.shape[:-2]) else 1
    return cut_upper(xx, count), cut(xy, count), None if x is None else cut(x, count)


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
