"""Whole scripts, as a user of jaxlsq and a user of a peer would each write them.

A module holds one task. Its `ours()` and `peer()` import what they need, make the same data, and
return answers that must agree, with one problem for each entry of the first axis. To run one:

    python -m benchmarks.scripts clustered ours

Every side pays for what this package imports, so it imports nothing but NumPy.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Timed(NamedTuple):
    """What a side returns when only one call counts, and not its whole process."""

    answer: np.ndarray
    seconds: float


def timed(function: Callable, *arguments) -> Timed:
    """Time a function of JAX arrays, until its result is ready."""
    start = time.perf_counter()
    result = function(*arguments).block_until_ready()
    seconds = time.perf_counter() - start
    return Timed(np.asarray(result), seconds)


def regression(*shape: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """X of this shape and its y, made cheaply so that the data hide little of the solver's time."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal(shape)
    return X, 1 + X @ np.linspace(-1, 2, shape[-1]) + rng.standard_normal(shape[:-1])


def with_ones(X: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones_like(X[..., :1]), X], axis=-1)
