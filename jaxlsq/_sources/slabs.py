"""A dense batch with many targets, cut along one axis so that nothing copies the whole of Y.

Problems that share a design are solved as its targets. That reorders Y, and the first rung keeps
several vectors for each target. So both are done to one slab at a time.

Paths of penalties are cut this way too. A slab keeps its axes, and so sums each table only once.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
lazy from jax import lax

from .._kernels import sizes, trees
from .._kernels.arrays import Array, is_jax, namespace
from .._kernels.platforms import tuning
from .._runners.buffers import Buffers
from .._runners.runner import Piece, Span, Work
from .dense import Dense


class Slabs(NamedTuple):
    """A source whose problems are slabs. The last one goes back over some of the one before."""

    whole: Dense
    axis: int  # of the batch, or the one after those for the targets
    width: int

    @classmethod
    def of(cls, whole: Dense) -> Slabs | None:
        """None if it is as well to take the batch as it stands."""
        if whole.has_paths:
            return cls._of_paths(whole)
        X, Y, p, room = whole.rows.X, whole.rows.Y, whole.features, _room(whole)
        lengths, shared = (*whole.batch, whole.targets), shared_axes(whole)
        columns = math.prod(lengths[axis] for axis in shared)
        designs = math.prod(lengths) // columns
        has_many = Y.size > designs * room
        if not (_is_reordered(whole, shared) or (has_many and _has_workspace(whole))):
            return None

        axis = next((i for i, n in enumerate(lengths) if n > 1 and i not in shared), None)
        if axis is not None:
            width = lengths[axis] * room // (X.size + Y.size)
        elif shared:
            # Each slab factors the design again, at a cost of np² + p³, which its targets repay.
            least = min(sizes.SLAB_ASPECT * p, columns // sizes.SLABBED_TILES)
            least = max(least, (p // sizes.SLAB_ASPECT) ** 2)
            axis = shared[0]
            width = lengths[axis] * max(room // whole.rows_in_all, least) // columns
        else:
            return None
        return cls(whole, axis, max(width, 1)) if max(width, 1) < lengths[axis] else None

    @classmethod
    def _of_paths(cls, whole: Dense) -> Slabs | None:
        axis = next(i for i, n in enumerate(whole.rows.batch) if n > 1)
        width = max(int(whole.batch[axis] / whole.tiles_of_paths()), 1)
        return cls(whole, axis, width) if width < whole.batch[axis] else None

    @property
    def length(self) -> int:
        return (*self.whole.batch, self.whole.targets)[self.axis]

    @property
    def starts(self) -> np.ndarray:
        return np.minimum(np.arange(0, self.length, self.width), self.length - self.width)

    @property
    def batch(self) -> tuple[int, ...]:
        return (math.ceil(self.length / self.width),)

    @property
    def features(self) -> int:
        return self.whole.features

    def _slab(self, start: Array | int) -> Dense:
        def cut(a: Array, axis: int) -> Array:
            if a.shape[axis] == 1:
                return a
            if is_jax(a):
                return lax.dynamic_slice_in_dim(a, start, self.width, axis)
            return a[(*[slice(None)] * axis, slice(start, start + self.width))]

        whole = self.whole.replace(in_place=False)
        if self.axis < len(whole.batch):
            return trees.map(lambda a: cut(a, self.axis), whole)
        return whole.replace(rows=whole.rows.replace(Y=cut(whole.rows.Y, self.axis + 1)))

    # Inside a trace

    def tile_size(self, work: Work) -> int:
        return 1

    def part(self, selection: Span) -> Dense:
        start = selection.start * self.width
        return self._slab(namespace(start).minimum(start, self.length - self.width))

    # On the host

    def saving(self) -> float:
        return self.batch[0] * as_targets(self._slab(0)).saving()

    @property
    def in_place(self) -> bool:
        return False

    def is_one_tile(self, work: Work) -> bool:
        return False

    def pieces(self, chosen: np.ndarray | None, work: Work, large: bool) -> Iterator[Piece]:
        for number, start in enumerate(self.starts):
            own = slice(number, number + 1)
            yield Piece(own, slice(None), own, large, functools.partial(self._load, start, large))

    def _load(self, start: int, compiles: bool, buffers: Buffers) -> Dense:
        slab = self._slab(start)
        rows, shared = slab.rows, shared_batch_axes(slab)
        if not compiles or rows.X.size + rows.Y.size > sizes.SLABBED_TILES * _room(slab):
            return slab

        def staged(name: str, a: Array) -> np.ndarray:
            buffer = buffers.get(name, a.shape, rows.dtype)
            buffer[...] = a
            return buffer

        # Y is stored in the order in which `as_targets` wants it.
        places = _places(shared, rows.Y)
        Y = np.moveaxis(
            staged("Y", np.moveaxis(np.asarray(rows.Y), shared, places)), places, shared
        )
        weights = None if rows.weights is None else staged("weights", rows.weights)
        rows = rows.replace(X=staged("X", rows.X), Y=Y, weights=weights)
        return slab.replace(rows=rows, in_place=True)


def has_large_y(source: Dense) -> bool:
    """Whether a copy of Y would be large beside both a tile and X."""
    X, Y = source.rows.X, source.rows.Y
    return Y.size > max(sizes.SLABBED_TILES * _room(source), X.size / sizes.SLABBED_TILES)


def _is_reordered(source: Dense, shared: list[int]) -> bool:
    """Whether `as_targets` leads to a copy of Y. NumPy can move one axis without."""
    return bool(shared_batch_axes(source)) and (is_jax(source.rows.Y) or len(shared) > 1)


def _has_workspace(source: Dense) -> bool:
    """Whether the first rung's vectors for a target are large beside its column of Y."""
    rows, n = source.rows, source.rows_in_all
    if source.is_plain and (is_jax(rows.Y) or source.in_place):
        return n < sizes.SLABBED_TILES * sizes.TARGET_VECTORS * source.features
    # The passes take long columns a few rows at a time.
    return n <= sizes.SLABBED_TILES * sizes.PRODUCT_ROWS


def _room(source: Dense) -> int:
    """The numbers in a tile."""
    return tuning(source.rows.X).tile_bytes // source.rows.dtype.itemsize


def shared_axes(source: Dense) -> list[int]:
    """The axes of the batch, and after them that of the targets, along which a design is shared."""
    has_several = source.targets > 1 and not source.has_targets_apart
    return shared_batch_axes(source) + [len(source.batch)] * has_several


def shared_batch_axes(source: Dense) -> list[int]:
    pairs = enumerate(zip(source.design_batch, source.batch, strict=True))
    return [axis for axis, (designs, problems) in pairs if designs < problems]


def _places(shared: list[int], Y: Array) -> range:
    """Just before the axis of targets."""
    return range(Y.ndim - 1 - len(shared), Y.ndim - 1)


def as_targets(source: Dense) -> Dense:
    """With the problems that share a design as more targets of one problem."""
    shared, Y = shared_batch_axes(source), source.rows.Y
    if not shared:
        return source
    own = [1 if axis in shared else length for axis, length in enumerate(Y.shape[:-1])]
    Y = namespace(Y).moveaxis(Y, shared, _places(shared, Y))
    return source.replace(rows=source.rows.replace(Y=Y.reshape(*own, Y.size // math.prod(own))))
