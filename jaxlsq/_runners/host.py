"""The runner for concrete data: Python's loops and `if`, with NumPy arrays between stages.

Modest work is evaluated on NumPy. For large work a stage is compiled when it is first reached: at a
tile shape that does not depend on the length of the batch, or for the whole of a JAX array, which
then need not be cut or copied. The choice goes by shapes alone.
"""

import contextvars
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import is_jax, power_of_two
from .._kernels.platforms import device_for_numpy, tuning_of
from .buffers import Buffers, aligned_empty, contiguous_and_writable
from .compiling import at_once, compiled
from .picking import flatten, pick, spread, unflatten
from .runner import HostSource, Piece, Runner, Step, Work
from .threads import in_threads
from .traced import Traced

# Set by a caller for whom compiling would not pay back, however large the work.
stays_on_numpy = contextvars.ContextVar("stays_on_numpy", default=False)


class Host(NamedTuple):
    """A `Runner` for a source of NumPy arrays."""

    source: Any
    compiles: bool = False
    is_tile: bool = False  # whether the choice to compile was made for the job that it is part of
    # Set if the source is more than a tile, so that a compiled stage has to loop over it.
    loops: Work | None = None
    tiles: int = 1  # that its job takes at once; steps that only sum do not cut them up again

    def over(self, source: HostSource) -> Host:
        return self._replace(source=source, loops=None)

    def call[T](self, stage: Callable[..., T], *given: Any, **static: Any) -> T:
        if not self.compiles:
            return stage(self.source, *given, **static)
        if self.loops is None:
            return compiled(stage, self.source, *given, **static)
        return compiled(_looped, self.source, *given, stage=stage, work=self.loops, **static)

    def read[T](self, tree: T) -> T:
        return trees.map(np.asarray, tree) if self.compiles else tree

    def map[T](self, step: Step[T], *given: Any, work: Work) -> T:
        large = self._is_large(work)
        if self._takes_whole(work, large):
            return self._whole(step, given, work, large)
        pieces = self.source.pieces(None, work, large)
        return self._visit(step, pieces, Collector(self.source.batch), given, work)

    def where[T](self, flags: Any, step: Step[T], state: T, *given: Any, work: Work) -> T:
        if not np.count_nonzero(flags):
            return state
        batch, large, given = self.source.batch, self._is_large(work), self.read(given)
        chosen = np.flatnonzero(np.broadcast_to(flags, batch))
        is_all = len(chosen) == math.prod(batch)
        if is_all and self._takes_whole(work, large):
            return self._whole(step, given, work, large)
        out = Collector(batch, None if is_all else self.read(state))
        return self._visit(step, self.source.pieces(chosen, work, large), out, given, work)

    def _takes_whole(self, work: Work, large: bool) -> bool:
        if large:
            return self.source.in_place
        return self.source.is_one_tile(work._replace(tiles=self.tiles) if work.sums_only else work)

    def _whole[T](self, step: Step[T], given: Any, work: Work, large: bool) -> T:
        if not large:
            results = step(Host(self.source, is_tile=self.is_tile, tiles=work.tiles), *given)
        else:
            with at_once(device_for_numpy()):
                run = Host(self.source, compiles=True, is_tile=True, loops=work)
                results = run.read(step(run, *given))
        return spread(results, self.source.batch) if self.source.batch else results

    def _is_large(self, work: Work) -> bool:
        if work.cost == math.inf:
            return True
        if compiled.is_forked or stays_on_numpy.get():
            return False
        saving = self.source.saving()
        if self.is_tile:
            return self.compiles and saving > 0
        return saving * work.cost > sizes.MODEST_BYTES

    def _visit[T](self, step: Step[T], pieces: Any, out: Collector, given: Any, work: Work) -> T:
        buffers, pieces = Buffers(), list(pieces)

        def solve(piece: Piece) -> T:
            loops = work if piece.loops else None
            run = Host(
                piece.load(buffers), piece.compiles, is_tile=True, loops=loops, tiles=work.tiles
            )
            return step(run, *pick(given, out.batch, piece.picked))

        def visit(piece: Piece) -> None:
            out.put(piece, solve(piece))

        if pieces[0].is_whole(out.batch):
            return spread(solve(pieces[0]), out.batch)
        if not any(piece.compiles for piece in pieces):
            in_threads(visit, pieces, columns=self.source.features)
        else:
            in_threads(visit, pieces, within=functools.partial(at_once, device_for_numpy()))
        return out.whole()


def compiled_tuning() -> sizes.Tuning:
    """The sizes for the device on which the host's compiled stages run."""
    return tuning_of(device_for_numpy())


def _looped[T](source: Any, *given: Any, stage: Callable[..., T], work: Work, **static: Any) -> T:
    return Traced(source).map(lambda run, *own: run.call(stage, *own, **static), *given, work=work)


def runner_for(source: Any) -> Runner:
    """The runner that suits the arrays of `source`."""
    return Traced(source) if is_jax(*trees.leaves(source)) else Host(source)


class Collector:
    """The results of a batch, filled by tiles in any order and from any thread."""

    def __init__(self, batch: tuple[int, ...], start: Any = None) -> None:
        self.batch, self.lock = batch, threading.Lock()
        self.like = spread(start, batch)
        leaves = trees.leaves(self.like)
        self.leaves = [flatten(contiguous_and_writable(leaf), batch) for leaf in leaves]

    def put(self, piece: Piece, results: Any) -> None:
        parts = list(map(np.asarray, trees.leaves(results)))
        with self.lock:
            if not self.leaves:
                count, self.like = math.prod(self.batch), results
                self.leaves = [aligned_empty((count, *a.shape[1:]), a.dtype) for a in parts]
        for whole, part in zip(self.leaves, parts, strict=True):
            if len(part) == 1 or isinstance(piece.kept, slice):
                whole[piece.into] = part if len(part) == 1 else part[piece.kept]
            elif isinstance(piece.into, slice):
                part.take(piece.kept, 0, out=whole[piece.into], mode="clip")
            else:
                whole[piece.into] = part.take(piece.kept, 0, mode="clip")

    def whole(self) -> Any:
        return unflatten(trees.with_leaves(self.like, self.leaves), self.batch)


class Cut(NamedTuple):
    """The fields of a `Piece` that say which problems it holds."""

    into: slice | np.ndarray
    kept: slice | np.ndarray
    picked: slice | np.ndarray
    compiles: bool


def cut(
    chosen: np.ndarray | int, most: int, work: Work, *, large: bool, tiles: int = 1
) -> Iterator[Cut]:
    """Tiles of the `chosen` problems, or of the first so many.

    NumPy's hold at `most` so many. A compiled call takes a power of two of them, up to `tiles`
    times as many, and is filled up by repeating some.
    """
    count = chosen if isinstance(chosen, int) else len(chosen)
    least = 1 << (max(most, 1).bit_length() - 1)
    if work.cost == math.inf:
        least = min(least, power_of_two(count))
    size, compiles = least * tiles, large and 2 * count >= least
    while size > least and -count % size > sizes.TILE_WASTE * count:
        size //= 2
    if not compiles:
        size = math.ceil(count / math.ceil(count / max(most, 1)))
    for start in range(0, count, size):
        stop = min(start + size, count)
        into: Any = slice(start, stop) if isinstance(chosen, int) else chosen[start:stop]
        if not compiles or stop - start == size:
            yield Cut(into, slice(None), into, compiles)
        elif isinstance(chosen, int) and start:  # Going back over the tile before copies nothing.
            yield Cut(into, slice(start - stop, None), slice(stop - size, stop), True)
        else:
            own = np.arange(stop) if isinstance(chosen, int) else into
            yield Cut(into, slice(stop - start), np.resize(own, size), True)


def padded_rows(n: int, steps: int) -> int:
    """The row count that `n` rows are compiled for, with so many `steps` in each doubling."""
    step = max(power_of_two(n) // (2 * steps), 1)
    return max(step * math.ceil(n / step), sizes.MIN_ROWS)
