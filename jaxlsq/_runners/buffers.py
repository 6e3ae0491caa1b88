"""NumPy arrays that JAX can use where they lie.

JAX copies any buffer that is not aligned, which large NumPy arrays are not, and fresh memory costs
more than a fit. So tiles pass through aligned buffers that each thread keeps for the whole call.
"""

import math
import threading
from collections.abc import Sequence

import numpy as np

from .._kernels import sizes
from .threads import in_threads


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size <= sizes.ALIGNED_BYTES:
        return np.empty(shape, dtype)
    raw = np.empty(size + sizes.ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % sizes.ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def is_aligned(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.ctypes.data % sizes.ALIGNMENT == 0


def by_rows(columns: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The `columns` side by side, with each row in one place, as gathering rows needs."""
    table = np.empty((len(columns[0]), len(columns)), dtype)

    def interleave(start: int) -> None:
        rows = slice(start, start + step)
        for j, column in enumerate(columns):
            table[rows, j] = column[rows]

    step = max(sizes.INTERLEAVED_BYTES // (len(columns) * dtype.itemsize), sizes.INTERLEAVED_ROWS)
    in_threads(interleave, range(0, len(table), step))
    return table


def contiguous(table: np.ndarray) -> np.ndarray:
    """`np.ascontiguousarray`, which is slow for a table that is stored by columns."""
    is_by_columns = table.ndim == 2 and table.flags.f_contiguous and not table.flags.c_contiguous
    return by_rows(list(table.T), table.dtype) if is_by_columns else np.ascontiguousarray(table)


def without_repeats(array: np.ndarray, axes: int) -> np.ndarray:
    """A view with length 1 on those of the first so many `axes` along which it is broadcast."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides[:axes])]


def contiguous_and_writable(array: np.ndarray) -> np.ndarray:
    """`array`, or an aligned copy if it is read-only or not contiguous."""
    if array.flags.writeable and array.flags.c_contiguous:
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def writable[T](array: T) -> T:
    """`array`, copied if it is a NumPy view that is broadcast or that shows a JAX buffer."""
    return array.copy() if isinstance(array, np.ndarray) and not array.flags.writeable else array


class Buffers(threading.local):
    """One buffer of each name for each thread. A tile is done with it before the next is loaded."""

    def __init__(self) -> None:
        self.held: dict[str, np.ndarray] = {}

    def get(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        buffer = self.held.get(name)
        if buffer is None or buffer.shape != shape or buffer.dtype != dtype:
            buffer = self.held[name] = aligned_empty(shape, dtype)
        return buffer

    def fill(self, name: str, tile: np.ndarray, rows: int, dtype: np.dtype) -> np.ndarray:
        """`tile` `[problems, n, ...]`, aligned, in `dtype`, and with zeros to make `rows` rows."""
        n = tile.shape[1]
        if n == rows and tile.dtype == dtype and is_aligned(tile):
            return tile
        buffer = self.get(name, (len(tile), rows, *tile.shape[2:]), dtype)
        buffer[:, :n], buffer[:, n:] = tile, 0
        return buffer
