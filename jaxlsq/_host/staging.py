"""Run a compiled solver on NumPy arrays, and bring its results back.

JAX copies any buffer that is not aligned to 64 bytes, which large NumPy arrays are not, and fresh
memory costs more than the fit. So a batch passes through two reused aligned buffers, a slice at a
time, and the next slice is copied while the last is solved.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from .._solvers.problem import Problem

T = TypeVar("T")

ALIGNMENT = 64
# Two slices fit the last-level cache.
SLICE_BYTES = 8 * 2**20
# Under this size, compiling matters more than computing.
SMALL_BYTES = 256 * 2**10
# Row counts are rounded up, so that new ones reuse compiled code: small work to a power of two of
# at least MIN_ROWS, and other work by at most one part in ROW_STEPS.
MIN_ROWS, ROW_STEPS = 16, 16


@contextlib.contextmanager
def host_call() -> Iterator[None]:
    """Compute now and in float64, even inside a caller's `jit` and with `jax_enable_x64` off."""
    with jax.enable_x64(True), jax.core.eval_context(), jax.debug_nans(False):
        yield


def is_small(problem: Problem) -> bool:
    n, p = problem.X.shape[-2:]
    return 8 * math.prod(problem.batch) * n * (p + problem.Y.shape[-1]) <= SMALL_BYTES


def padded_rows(n: int, small: bool) -> int:
    """The row count that `n` rows are compiled for."""
    power = 1 << max(n - 1, 0).bit_length()
    if small:
        return max(power, MIN_ROWS)
    step = max(power // (2 * ROW_STEPS), 1)
    return step * math.ceil(n / step)


def run(function: Callable[[Problem], T], problem: Problem, dtype: np.dtype, count_rows: bool) -> T:
    """`function(problem)` for a problem of NumPy arrays, with NumPy results.

    Every result must have the batch's leading axes. Rows of zeros are added, and given zero weight
    if the function will `count_rows`.
    """
    batch, (n, p), small = problem.batch, problem.X.shape[-2:], is_small(problem)
    rows = n if n < p > MIN_ROWS else padded_rows(n, small)  # Wide problems are solved by rows.
    if count_rows and problem.weights is None and (small or rows > n):
        problem = problem.replace(weights=np.ones((*(1,) * len(batch), n), dtype))

    length = batch[0] if batch else 1
    arrays = (problem.X, problem.Y, problem.weights, problem.ridge)
    varying = sum(a.size for a in arrays if a is not None and batch and len(a) > 1)
    size = max(2, SLICE_BYTES * length // max(varying * dtype.itemsize, 1))
    with host_call():
        if length <= size:
            stage = _Stage(problem, rows, length, dtype)
            return jax.tree.map(lambda a: np.array(a)[()], function(stage.load(0)))
        return _run_slices(function, [_Stage(problem, rows, size, dtype) for _ in range(2)], length)


class _Stage:
    """Aligned buffers for `size` entries of the first batch axis, padded to `rows` rows."""

    def __init__(self, problem: Problem, rows: int, size: int, dtype: np.dtype) -> None:
        self.problem, self.size, self.axis = problem, size, problem.X.ndim - 2
        self.buffers: dict[str, np.ndarray] = {}
        self.sliced: list[str] = []
        for name in ("X", "Y", "weights", "ridge", "clusters"):
            if (source := getattr(problem, name)) is None:
                continue
            shape = list(source.shape)
            if name != "ridge":
                shape[self.axis] = rows
            if self.axis and len(source) > 1:
                shape[0] = size
                self.sliced.append(name)
            self.buffers[name] = aligned_zeros(shape, source.dtype if name == "clusters" else dtype)
            if name not in self.sliced:
                self._fill(name, source)

    def _fill(self, name: str, source: np.ndarray) -> None:
        self.buffers[name][tuple(map(slice, source.shape))] = source

    def load(self, start: int) -> Problem:
        for name in self.sliced:
            self._fill(name, getattr(self.problem, name)[start : start + self.size])
        return self.problem.replace(**self.buffers)


def aligned_zeros(shape: list[int], dtype: np.dtype) -> np.ndarray:
    """Zeros that JAX can use where they lie."""
    size = math.prod(shape) * dtype.itemsize
    if size <= SMALL_BYTES:
        return np.zeros(shape, dtype)
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _run_slices(function: Callable[[Problem], T], stages: list[_Stage], length: int) -> T:
    size = stages[0].size
    starts = [min(start, length - size) for start in range(0, length, size)]
    whole: Any = None

    def collect(start: int, part: T) -> None:
        nonlocal whole
        if whole is None:  # A result of length 1 is shared by the batch.
            whole = jax.tree.map(
                lambda a: np.empty((1 if len(a) == 1 else length, *a.shape[1:]), a.dtype), part
            )
        for into, values in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
            into[slice(None) if len(into) == 1 else slice(start, start + size)] = values

    running = starts[0], function(stages[0].load(0))
    for turn, start in enumerate(starts[1:], 1):
        following = start, function(stages[turn % 2].load(start))
        collect(*running)  # This waits, so the other stage is free for the next turn.
        running = following
    collect(*running)
    return whole
