"""Shapes, data, and the answers that NumPy gives for them in float64."""

import itertools
import math
from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    batch: int
    n: int
    p: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Shape:
        return cls(*map(int, text.split("x")))

    def bytes(self, dtype: str) -> int:
        """The size of X."""
        return math.prod(self) * np.dtype(dtype).itemsize


class Problem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    coef: np.ndarray


TINY = Shape(100_000, 32, 3)
SMALL = Shape(20_000, 128, 8)
MEDIUM = Shape(1000, 512, 32)
TABLE = [
    TINY,
    SMALL,
    Shape(4000, 256, 16),
    MEDIUM,
    Shape(100, 2000, 100),
    Shape(1, 2_000_000, 16),
    Shape(1, 200_000, 128),
    Shape(1, 20_000, 1000),
]


def drawn_shapes(rng: np.random.Generator) -> list[Shape]:
    """A batch from each range of p, with prime n and batch size, and 10 million entries in X."""
    shapes = []
    for low, high in [(1, 4), (5, 12), (13, 48), (49, 160)]:
        p = int(rng.integers(low, high + 1))
        n = _next_prime(round(p * 2 ** rng.uniform(3, 7)))
        shapes.append(Shape(_next_prime(10_000_000 // (n * p)), n, p))
    return shapes


def _next_prime(start: int) -> int:
    return next(
        n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1))
    )


def targets(rng: np.random.Generator, X: np.ndarray) -> np.ndarray:
    """Standard normal coefficients, and noise of a size between 0.1 and 1 for each problem."""
    batch, n, p = X.shape
    coef = rng.standard_normal((batch, p, 1), X.dtype)
    noise = rng.uniform(0.1, 1, (batch, 1)).astype(X.dtype)
    return (X @ coef)[..., 0] + noise * rng.standard_normal((batch, n), X.dtype)


def plain(rng: np.random.Generator, shape: Shape, dtype: str) -> Problem:
    X = rng.standard_normal(shape, dtype)
    y = targets(rng, X)
    return Problem(X, y, by_gram(X, y))


def correlated(rng: np.random.Generator, shape: Shape, cond: float) -> Problem:
    """Float64 columns mixed so that singular values fall evenly, in logarithm, by about `cond`."""
    rotation = np.linalg.qr(rng.standard_normal((shape.p, shape.p))).Q
    X = rng.standard_normal(shape) @ (np.geomspace(1, 1 / cond, shape.p)[:, None] * rotation)
    y = targets(rng, X)
    return Problem(X, y, by_qr(X, y))


def by_gram(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The normal equations in float64: a cheap reference for well-conditioned columns only."""
    X = np.asarray(X, np.float64)
    return np.linalg.solve(X.mT @ X, X.mT @ y[..., None])[..., 0]


def by_qr(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    p = X.shape[-1]
    R = np.linalg.qr(np.concatenate([X, y[..., None]], axis=-1, dtype=np.float64), mode="r")
    return np.linalg.solve(R[..., :p, :p], R[..., :p, p:])[..., 0]
