"""Vectors and triangles cut into blocks of columns, so that one algorithm serves every size.

A large batch of few columns is cut into single columns. Each number is then its own array over
the batch, and the arithmetic becomes a few long, vectorised loops. Anything else is one block,
and goes to the platform's library.
"""

import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from . import sizes
from .arrays import Array, barrier, join, namespace
from .factorisations import inverse_cholesky, is_across
from .products import dot, matvec, vecmat

type Vector = list[Array]  # blocks [..., width]
type Upper = dict[tuple[int, int], Array]  # blocks [..., width, width] at (i, j) for i ≤ j


def count_for(p: int, batch: tuple[int, ...]) -> int:
    """How many blocks suit a batch of problems with p columns: p or 1."""
    is_unrolled = p <= sizes.FUSED_COLUMNS and math.prod(batch) >= sizes.UNROLLED_BATCH
    return p if is_unrolled else 1


def cut(v: Array, count: int) -> Vector:
    """`v` `[..., p]` as `count` blocks, where that is 1 or p."""
    return [v] if count == 1 else [v[..., j : j + 1] for j in range(count)]


def recut(v: Vector, count: int) -> Vector:
    return v if len(v) == count else cut(join(v), count)


def recut_upper(A: Upper, count: int) -> Upper:
    """The symmetric matrix whose upper triangle is `A`, in `count` blocks a side."""
    side = max(A)[0] + 1
    if side == count:
        return A
    if side == 1:
        whole = A[0, 0]
        return {
            (i, j): whole[..., i : i + 1, j : j + 1] for j in range(count) for i in range(j + 1)
        }
    return {(0, 0): _square([A[min(i, j), max(i, j)] for i in range(side) for j in range(side)])}


def _square(entries: Vector) -> Array:
    flat, side = join(entries), math.isqrt(len(entries))
    return flat.reshape(*flat.shape[:-2], side, side)


def add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def times(u: Iterable[Array], v: Iterable[Array]) -> Vector:
    return list(map(operator.mul, u, v, strict=True))


def inner(u: Iterable[Array], v: Iterable[Array]) -> Array:
    return add(map(dot, u, v, strict=True))


def largest(v: Vector) -> Array:
    if len(v) == 1:
        return v[0].max(-1)
    return functools.reduce(namespace(*v).maximum, v)[..., 0]


def smallest(v: Vector) -> Array:
    if len(v) == 1:
        return v[0].min(-1)
    return functools.reduce(namespace(*v).minimum, v)[..., 0]


def minus_outer(A: Array, u: Array, v: Array) -> Array:
    """`A − u vᵀ`, for one block."""
    u, v = u[..., None], v[..., None, :]
    if A.shape[-1] == 1 or not is_across(A):
        return A - u * v
    A, u, v = map(_batch_last, (A, u, v))
    return namespace(A).moveaxis(A - u * v, (0, 1), (-2, -1))


def _batch_last(A: Array) -> Array:
    return namespace(A).moveaxis(A, (-2, -1), (0, 1))


def _suits_across(W: Array, v: Array) -> bool:
    """Several targets make a matrix product, which repays laying W out for it."""
    return is_across(W) and v.shape[-2] == 1


def _sum_across(W: Array, factors: Array, axis: int) -> Array:
    """`(W * factors).sum(axis)` along one of the last two axes, by loops across the batch."""
    pair = _batch_last(W.mT), _batch_last(factors.mT)  # as W is stored
    lines = ((slice(None), i) if axis == -2 else i for i in range(W.shape[-1]))
    return namespace(W).moveaxis(barrier(add(pair[0][at] * pair[1][at] for at in lines)), 0, -1)


class Root(NamedTuple):
    """The upper triangle W with `W Wᵀ = G⁻¹`. Vectors have an axis of targets before their last."""

    blocks: Upper
    side: int

    @classmethod
    def of(cls, G: Upper) -> Root:
        """Factor `G = RᵀR` and invert R. The result is not finite unless G is positive definite."""
        side, xp = max(G)[0] + 1, namespace(G[0, 0])
        if side == 1:
            return cls({(0, 0): inverse_cholesky(G[0, 0])}, side)
        # Each entry ends in a division, which XLA will not recompute in every loop that uses it.
        R: Upper = {}
        W: Upper = {}
        for i in range(side):
            for j in range(i, side):
                rest = G[i, j] - add(R[k, i] * R[k, j] for k in range(i)) if i else G[i, j]
                R[i, j] = xp.sqrt(rest) if j == i else rest / R[i, i]
            W[i, i] = 1 / R[i, i]
            for k in range(i):
                W[k, i] = -add(W[k, m] * R[m, i] for m in range(k, i)) / R[i, i]
        return cls(W, side)

    def whiten(self, v: Vector) -> Vector:
        """`Wᵀ v`."""
        if self.side == 1 and _suits_across(self.blocks[0, 0], v[0]):
            return [_sum_across(self.blocks[0, 0], v[0].mT, -2)[..., None, :]]
        if self.side == 1:
            return [vecmat(v[0], self.blocks[0, 0][..., None, :, :])]
        return [add(v[i] * self.blocks[i, j] for i in range(j + 1)) for j in range(self.side)]

    def apply(self, v: Vector) -> Vector:
        """`W v`."""
        if self.side == 1 and _suits_across(self.blocks[0, 0], v[0]):
            return [_sum_across(self.blocks[0, 0], v[0], -1)[..., None, :]]
        if self.side == 1:
            return [matvec(self.blocks[0, 0][..., None, :, :], v[0])]
        columns = range(self.side)
        return [add(self.blocks[i, j] * v[j] for j in columns[i:]) for i in columns]

    def variance(self) -> Vector:
        """The diagonal of `G⁻¹`, with no axis of targets."""
        if self.side == 1 and is_across(W := self.blocks[0, 0]):
            return [_sum_across(W, W, -1)]
        if self.side == 1:
            return [dot(self.blocks[0, 0], self.blocks[0, 0])]
        rows = ([self.blocks[i, j] for j in range(i, self.side)] for i in range(self.side))
        return [add(times(row, row))[..., 0] for row in rows]

    def joined(self) -> Array:
        """W as one array `[..., p, p]`."""
        first, side = self.blocks[0, 0], range(self.side)
        if self.side == 1:
            return first
        zero = namespace(first).zeros_like(first)
        return _square([self.blocks.get((i, j), zero) for i in side for j in side])
