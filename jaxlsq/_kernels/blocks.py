"""Vectors and triangles cut into blocks of columns, so that one algorithm serves every size.

A large batch of few columns is cut into single columns. Each number is then its own array over
the batch, and XLA fuses the arithmetic into a few vectorised loops. Anything else is one block,
and goes to the platform's library.
"""

import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .factorisations import inverse_cholesky
from .products import FUSED_COLUMNS, dot, matvec, vecmat

# Under this many matrices, LAPACK's cost per call is less than that of compiling single columns.
UNROLLED_BATCH = 256

Vector = list[Array]  # blocks [..., width]
Upper = dict[tuple[int, int], Array]  # blocks [..., width, width] at (i, j) for i ≤ j


def is_unrolled(p: int, batch: tuple[int, ...]) -> bool:
    """Whether a batch of problems with p columns is cut into single columns."""
    return p <= FUSED_COLUMNS and math.prod(batch) >= UNROLLED_BATCH


def cut(v: Array, count: int) -> Vector:
    """`v` `[..., p]` as `count` blocks, where that is 1 or p."""
    return [v] if count == 1 else [v[..., j : j + 1] for j in range(count)]


def cut_upper(A: Array, count: int) -> Upper:
    """The upper triangle of `A` `[..., p, p]` in `count` blocks a side."""
    if count == 1:
        return {(0, 0): A}
    return {(i, j): A[..., i : i + 1, j : j + 1] for j in range(count) for i in range(j + 1)}


def join(v: Vector) -> Array:
    return jnp.concatenate(jnp.broadcast_arrays(*v), -1)


def add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def inner(u: Iterable[Array], v: Iterable[Array]) -> Array:
    return add(map(dot, u, v))


def largest(v: Iterable[Array]) -> Array:
    return functools.reduce(jnp.maximum, (block.max(-1) for block in v))


def every(v: Iterable[Array]) -> Array:
    return functools.reduce(operator.and_, (block.all(-1) for block in v))


class Root(NamedTuple):
    """The upper triangle W with `W Wᵀ = G⁻¹`. Vectors have an axis of targets before their last."""

    blocks: Upper
    side: int

    @classmethod
    def of(cls, G: Upper) -> "Root":
        """Factor `G = RᵀR` and invert R. The result is not finite unless G is positive definite."""
        side = max(G)[0] + 1
        if side == 1:
            return cls({(0, 0): inverse_cholesky(G[0, 0])}, side)
        # Each entry ends in a division, which XLA will not recompute in every loop that uses it.
        R: Upper = {}
        W: Upper = {}
        for i in range(side):
            for j in range(i, side):
                rest = G[i, j] - add(R[k, i] * R[k, j] for k in range(i)) if i else G[i, j]
                R[i, j] = jnp.sqrt(rest) if j == i else rest / R[i, i]
            W[i, i] = 1 / R[i, i]
            for k in range(i):
                W[k, i] = -add(W[k, m] * R[m, i] for m in range(k, i)) / R[i, i]
        return cls(W, side)

    def whiten(self, v: Vector) -> Vector:
        """`Wᵀ v`."""
        return [
            add(vecmat(v[i], self.blocks[i, j][..., None, :, :]) for i in range(j + 1))
            for j in range(self.side)
        ]

    def apply(self, v: Vector) -> Vector:
        """`W v`."""
        return [
            add(matvec(self.blocks[i, j][..., None, :, :], v[j]) for j in range(i, self.side))
            for i in range(self.side)
        ]

    def variance(self) -> Vector:
        """The diagonal of `G⁻¹`, with no axis of targets."""
        rows = ([self.blocks[i, j] for j in range(i, self.side)] for i in range(self.side))
        return [inner(row, row) for row in rows]

    def joined(self) -> Array:
        """W as one array `[..., p, p]`."""
        if self.side == 1:
            return self.blocks[0, 0]
        zero, side = jnp.zeros_like(self.blocks[0, 0]), range(self.side)
        flat = join([self.blocks.get((i, j), zero) for i in side for j in side])
        return flat.reshape(*flat.shape[:-2], self.side, self.side)
