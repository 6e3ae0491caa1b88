"""Run a compiled solver on NumPy arrays, and bring its results back.

JAX copies any buffer that is not aligned to 64 bytes, which large NumPy arrays are not, and fresh
memory costs more than the fit. So large data pass a slice at a time through one reused aligned
buffer for each thread.
"""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._kernels.doubled import Doubled
from .._solvers.problem import Problem, static
from .threads import deal, host_call, map_pieces

T = TypeVar("T")

ALIGNMENT = 64
# A slice is about one of the solvers' tiles, so that they need not copy it again.
SLICE_BYTES = 4 * 2**20
# Data of up to this many slices are copied whole.
WHOLE_SLICES = 2
# Under this size, compiling matters more than computing.
SMALL_BYTES = 256 * 2**10
# Row counts are rounded up, so that new ones reuse compiled code: small work to a power of two of
# at least MIN_ROWS, and other work by at most one part in ROW_STEPS.
MIN_ROWS, ROW_STEPS = 16, 16
ROW_ARRAYS = ("X", "Y", "weights", "clusters")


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
    """`function(problem)`, compiled, for a problem of NumPy arrays and with NumPy results.

    The function must be hashable, and every result must have the batch's leading axes. Rows of
    zeros are added, and given zero weight if the function will `count_rows`.
    """
    batch, (n, p), small = problem.batch, problem.X.shape[-2:], is_small(problem)
    rows = n if n < p > MIN_ROWS else padded_rows(n, small)  # Wide problems are solved by rows.
    arrays = {name: getattr(problem, name) for name in (*ROW_ARRAYS, "ridge")}
    if count_rows and problem.weights is None and (small or rows > n):
        arrays["weights"] = np.ones((*(1,) * len(batch), n), dtype)
    arrays = {name: a for name, a in arrays.items() if a is not None}

    def room(name: str, source: np.ndarray) -> np.ndarray:
        shape = list(source.shape)
        if name != "ridge":
            shape[len(batch)] = rows
        return aligned(shape, source.dtype if name == "clusters" else dtype)

    def is_ready(name: str, source: np.ndarray) -> bool:
        fits = name in ROW_ARRAYS and source.shape[len(batch)] == rows and source.dtype == dtype
        return fits and source.flags.c_contiguous and source.ctypes.data % ALIGNMENT == 0

    sliced = {name: a for name, a in arrays.items() if batch and len(a) > 1}
    length = batch[0] if batch else 1
    size = SLICE_BYTES * length // max(sum(a.size for a in sliced.values()) * dtype.itemsize, 1)
    if length <= WHOLE_SLICES * (size := max(size, 2)):
        copies = {k: fill(room(k, a), a) for k, a in arrays.items() if small or not is_ready(k, a)}
        problem = problem.replace(**arrays | copies)
        with host_call():
            if small:
                return _packed(function, problem).unpack()
            return jax.tree.map(lambda a: np.array(a)[()], _compiled(function, problem))

    shared = {k: fill(room(k, a), a) for k, a in arrays.items() if k not in sliced}
    whole: Any = None
    lock = threading.Lock()

    def blank(part: Array) -> np.ndarray:
        """A result of length 1 is shared by the batch."""
        return np.empty((1 if len(part) == 1 else length, *part.shape[1:]), part.dtype)

    def solve(starts: Sequence[int]) -> None:
        nonlocal whole
        buffers = {name: room(name, a[:size]) for name, a in sliced.items()}
        for start in starts:
            # The last slice goes back over the one before, but stores only what is new.
            first = min(start, length - size)
            for name, buffer in buffers.items():
                fill(buffer, sliced[name][first : first + size])
            parts = _compiled(function, problem.replace(**shared, **buffers))
            with lock:
                whole = jax.tree.map(blank, parts) if whole is None else whole
            for into, part in zip(jax.tree.leaves(whole), jax.tree.leaves(parts), strict=True):
                if len(into) > 1:
                    into[start : start + size] = np.asarray(part)[start - first :]
                elif start == 0:
                    into[:] = part

    map_pieces(solve, deal(range(0, length, size)))
    return whole


def sum_slices(
    function: Callable[..., T], problem: Problem, dtype: np.dtype, height: int, *constants: Any
) -> T:
    """The sum of `function(rows, *constants)` over slices of `height` rows of one NumPy problem.

    The last slice is filled up with rows of weight zero.
    """
    n, axis = problem.X.shape[-2], problem.X.ndim - 2
    arrays = {name: a for name in ROW_ARRAYS if (a := getattr(problem, name)) is not None}
    constants = jax.device_put(constants)

    def rows(a: np.ndarray, start: int) -> np.ndarray:
        return a[(slice(None),) * axis + (slice(start, start + height),)]

    def add_up(starts: Sequence[int]) -> Any:
        buffers = {k: aligned(rows(a, 0).shape, dtype) for k, a in arrays.items()}
        total = None
        for start in starts:
            for name, buffer in buffers.items():
                fill(buffer, rows(arrays[name], start))
            if start + height > n:
                given = buffers.get("weights", np.ones((*(1,) * axis, height), dtype))
                given[..., n - start :] = 0
                buffers["weights"] = given
            part = problem.replace(ridge=None, **buffers)
            total = _zeros(function, part, *constants) if total is None else total
            # Waiting frees the buffers for the next slice.
            total = jax.block_until_ready(_add(function, total, part, *constants))
        return total

    return _total(map_pieces(add_up, deal(range(0, n, height))))


def _is_doubled(node: Any) -> bool:
    return isinstance(node, Doubled)


@functools.partial(jax.jit, static_argnums=0)
def _zeros(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.tree.map(lambda a: Doubled.of(jnp.zeros_like(a)), function(*arguments))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _add(function: Callable[..., Any], total: Any, *arguments: Any) -> Any:
    part = jax.tree.map(Doubled.of, function(*arguments))
    return jax.tree.map(Doubled.plus, total, part, is_leaf=_is_doubled)


@jax.jit
def _total(parts: list[Any]) -> Any:
    def add(*terms: Doubled) -> Array:
        return functools.reduce(Doubled.plus, terms).rounded()

    return jax.tree.map(add, *parts, is_leaf=_is_doubled)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Packed:
    """A pytree in one array for each dtype, since fetching a small array costs more than a fit."""

    arrays: list[Array]
    structure: Any = static()  # noqa: RUF009
    places: tuple[tuple[int, int, int, tuple[int, ...]], ...] = static()  # array, span, shape

    def unpack(self) -> Any:
        arrays = list(map(np.array, self.arrays))
        return self.structure.unflatten(
            arrays[i][start:stop].reshape(shape) if shape else arrays[i][start]
            for i, start, stop, shape in self.places
        )


@functools.partial(jax.jit, static_argnums=0)
def _packed(function: Callable[[Problem], Any], problem: Problem) -> _Packed:
    leaves, structure = jax.tree.flatten(function(problem))
    groups: dict[np.dtype, list[Array]] = {}
    places = []
    for leaf in leaves:
        group = groups.setdefault(leaf.dtype, [])
        start = sum(map(len, group))
        places.append((list(groups).index(leaf.dtype), start, start + leaf.size, leaf.shape))
        group.append(leaf.ravel())
    return _Packed(list(map(jnp.concatenate, groups.values())), structure, tuple(places))


def fill(buffer: np.ndarray, source: np.ndarray) -> np.ndarray:
    """`buffer`, with `source` copied into its first corner."""
    buffer[tuple(map(slice, source.shape))] = source
    return buffer


def aligned(shape: Sequence[int], dtype: np.dtype, make: Callable = np.zeros) -> np.ndarray:
    """An array from `make` that JAX can use where it lies."""
    size = math.prod(shape) * dtype.itemsize
    if size <= SMALL_BYTES:
        return make(shape, dtype)
    raw = make(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
