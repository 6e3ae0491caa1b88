"""Weighted second moments of `[X Y]`, in one pass over the rows."""

import math
from typing import NamedTuple

import numpy as np
lazy import jax.numpy as jnp

from . import sizes
from .arrays import Array, barrier, is_jax, join, namespace
from .blocks import Upper, Vector
from .platforms import device_tuning, tuning
from .products import cross, dot, einsum, fused_vecmat, matmul, vecmat
from .reductions import sums


class Moments(NamedTuple):
    """Weighted sums over rows. Those of two sets of rows add up, field by field.

    `x`, `y` and `weight` are None unless there is an intercept. The kernels here leave the tallies
    to their caller.
    """

    xx: Upper  # blocks of [..., p, p]
    xy: Vector  # blocks of [..., k, p]
    yy: Array  # [..., k]
    x: Vector | None = None  # blocks of [..., p]
    y: Array | None = None  # [..., k]
    weight: Array | None = None  # [...]
    nobs: Array | None = None  # [...]: the rows that count
    log_weights: Array | None = None  # [...]: Σ log w, if it was asked for
    invalid: Array | None = None  # [..., k]: bad rows left out; None if they spoil the sums


def is_fused(X: Array, Y: Array) -> bool:
    """Whether compiled code reads these through fused loops, and so stores no operand."""
    if X.shape[-1] > sizes.FUSED_COLUMNS or Y.shape[-1] > 1:
        return False
    return math.prod(np.broadcast_shapes(X.shape[:-1], Y.shape[:-1])) >= sizes.MIN_FUSED_ROWS


def is_one_pass(X: Array, Y: Array, intercept: bool) -> bool:
    """Whether a single loop makes all the sums, so that XLA need not even copy out a slice of X."""
    count = math.comb(X.shape[-1] + intercept + 2, 2)
    return is_fused(X, Y) and count <= device_tuning().sums_per_pass


def is_tabulated(X: Array, batch: tuple[int, ...]) -> bool:
    """Whether so many problems of `batch` share each X that `tabulated_moments` pays."""
    p = X.shape[-1]
    sharing = math.prod(batch) // math.prod(X.shape[:-2])
    return sharing > 2 * p and p * p <= sizes.MAX_TABLE_WIDTH


def block_rows(X: Array, Y: Array) -> int:
    """The most rows that `moments` should be given at once."""
    if is_jax(X):
        is_serial = is_fused(X, Y)
    elif X.shape[-1] == Y.shape[-1] == 1 and X.shape[-2] > sizes.PRODUCT_ROWS:
        return sizes.SINGLE_COLUMN_ROWS
    else:
        is_narrow = X.shape[-1] + Y.shape[-1] <= sizes.SHORT_BLOCK_COLUMNS
        is_serial = is_narrow and X.shape[-2] > sizes.SHORT_ROWS
    if is_serial:
        return tuning(X).serial_rows
    wanted = sizes.PRODUCT_ASPECT * (X.shape[-1] + Y.shape[-1])
    return min(max(wanted, sizes.PRODUCT_ROWS), tuning(X).product_rows)


def moments(X: Array, Y: Array, w: Array | None, intercept: bool) -> Moments:
    """The moments of `X` `[..., n, p]` and `Y` `[..., n, k]`."""
    if is_jax(X) and is_fused(X, Y):
        return _fused_moments(X, Y[..., 0], w, intercept)
    xp = namespace(X)
    if w is not None:
        sqrt_w = xp.sqrt(w)
        if is_jax(X) or not _is_mask(w, X):
            X, Y = X * sqrt_w[..., None], Y * sqrt_w[..., None]
    elif intercept:
        sqrt_w = xp.ones(X.shape[:-1], X.dtype)
    X = barrier(X)  # One copy serves every product.
    xx, yy = {(0, 0): column_gram(X)}, _column_squares(Y)
    if not intercept:
        return Moments(xx, [_targets_by_columns(X, Y)], yy)
    if is_jax(X) and Y.shape[-1] == 1 and Y.shape[:-2] == sqrt_w.shape[:-1]:
        both = matmul(jnp.stack([Y[..., 0], sqrt_w], -2), X)  # Two vectors cost no more than one.
        xy, x = both[..., :1, :], both[..., 1, :]
    else:
        xy, x = _targets_by_columns(X, Y), fused_vecmat(sqrt_w, X)
    return Moments(
        xx, [xy], yy, [x], fused_vecmat(sqrt_w, Y), _column_squares(sqrt_w[..., None])[..., 0]
    )


def _is_mask(w: Array, X: Array) -> bool:
    """Whether the weights only mark rows, which are zero already where they do not count."""
    return w.size <= math.prod(X.shape[:-1]) and bool(((w == 1) | (w == 0)).all())


def _column_squares(Y: Array) -> Array:
    if is_jax(Y):
        return jnp.square(Y).sum(-2)
    return dot(Y.mT, Y.mT) if Y.shape[-1] == 1 else dot(Y, Y, -2)


def _targets_by_columns(X: Array, Y: Array) -> Array:
    """`YᵀX`, by a product that transposes whichever has fewer columns."""
    if not is_jax(X):
        return matmul(Y.mT, X)
    if Y.shape[-1] <= X.shape[-1]:
        return fused_vecmat(Y.mT, X[..., None, :, :])
    return barrier(matmul(X.mT, Y)).mT


def column_gram(X: Array) -> Array:
    """`XᵀX`. NumPy knows that it is symmetric. For XLA, a wide one has a quarter copied."""
    if not is_jax(X) or X.shape[-1] < device_tuning().symmetric_columns:
        return cross(X, X)
    left, right = jnp.split(X, [X.shape[-1] // 32 * 16], -1)
    corner = cross(left, right)
    return jnp.block([[cross(left, left), corner], [corner.mT, cross(right, right)]])


def _fused_moments(X: Array, y: Array, w: Array | None, intercept: bool) -> Moments:
    p = X.shape[-1]
    columns = [*(X[..., j] for j in range(p)), y, *([jnp.ones_like(y)] if intercept else [])]
    weighted = columns if w is None else [w * column for column in columns]
    pairs = [(i, j) for i in range(len(columns)) for j in range(i + 1)]
    total = dict(zip(pairs, sums([weighted[i] * columns[j] for i, j in pairs]), strict=True))

    xx = {(j, i): total[i, j][..., None, None] for i, j in pairs if i < p}
    xy, yy = [total[p, j][..., None, None] for j in range(p)], total[p, p][..., None]
    if not intercept:
        return Moments(xx, xy, yy)
    x = [total[p + 1, j][..., None] for j in range(p)]
    return Moments(xx, xy, yy, x, total[p + 1, p][..., None], total[p + 1, p + 1])


def tabulated_moments(X: Array, Y: Array, w: Array, intercept: bool) -> Moments:
    """`moments` for one X under many weightings, as matrix products that never copy X."""
    xp, p = namespace(X), X.shape[-1]
    i, j = (index.astype(np.int32) for index in np.tril_indices(p))
    position = np.empty((p, p), np.int32)
    position[i, j] = position[j, i] = np.arange(len(i))
    totals = vecmat(w, join([X[..., i] * X[..., j], X, xp.ones_like(X[..., :1])]))
    xx = {(0, 0): totals[..., position]}
    weighted = Y.mT * w[..., None, :]
    xy = einsum("...kn,...np->...kp", weighted, X) if is_jax(X) else matmul(weighted, X)
    yy, y = sums([weighted * Y.mT, weighted])
    if not intercept:
        return Moments(xx, [xy], yy)
    return Moments(xx, [xy], yy, [totals[..., -1 - p : -1]], y, totals[..., -1])
