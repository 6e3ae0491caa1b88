"""Solve a large job on NumPy arrays piece by piece, and put the results together."""

import math
import os
import pathlib
import threading
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from .._solvers.problem import Problem
from .staging import aligned, fill

T = TypeVar("T")

CGROUP_LIMIT = pathlib.Path("/sys/fs/cgroup/memory.max")


def padded(problem: Problem, rows: int, dtype: np.dtype) -> Problem:
    """A copy of the data that JAX can use where it lies, with zeros added to make `rows` rows."""
    axis = problem.X.ndim - 2

    def copy(source: Any) -> Any:
        shape = [*source.shape[:axis], rows, *source.shape[axis + 1 :]]
        return fill(aligned(shape, dtype), source)

    X, Y, weights = jax.tree.map(copy, (problem.X, problem.Y, problem.weights))
    ridge = None if problem.ridge is None else problem.ridge.astype(dtype)
    return problem.replace(X=X, Y=Y, weights=weights, ridge=ridge, clusters=None)


class Collector(Generic[T]):
    """A pytree of NumPy arrays with `count` entries, filled in any order and from any thread."""

    def __init__(self, count: int) -> None:
        self.count, self.lock = count, threading.Lock()
        self.whole: T = None  # type: ignore[assignment]

    def put(self, into: slice | np.ndarray, part: T, chosen: slice | np.ndarray) -> None:
        """`whole[into] = part[chosen]`. An array of `part` with one entry is shared by all."""
        with self.lock:
            if self.whole is None:
                self.whole = jax.tree.map(
                    lambda a: np.empty((self.count, *a.shape[1:]), a.dtype), part
                )
        for whole, leaf in zip(jax.tree.leaves(self.whole), jax.tree.leaves(part), strict=True):
            whole[into] = np.asarray(leaf)[chosen] if len(leaf) > 1 else leaf


def check_output(what: str, size: int, device: bool, cure: str) -> None:
    """Refuse an output of `size` bytes that the host, or the default device, could never hold."""
    if size > (limit := _memory(device)):
        raise MemoryError(
            f"{what} would take {size / 1e9:.3g} GB, but there are only {limit / 1e9:.3g} GB of "
            f"memory; {cure}"
        )


def _memory(device: bool) -> float:
    if device and (limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")):
        return limit
    if not hasattr(os, "sysconf"):
        return math.inf
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(CGROUP_LIMIT.read_text()))
    except (OSError, ValueError):
        return physical
