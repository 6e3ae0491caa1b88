"""What the ladder asks of a runner, and what a runner asks of a source of problems."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._kernels.arrays import Array
from .._kernels.sizes import Tuning
from .buffers import Buffers

# `step(run, *given)` solves the tile that `run` holds. It gives arrays that lead with its batch.
type Step[T] = Callable[..., T]


class Work(NamedTuple):
    """What a step is like, from which a runner sizes its tiles and decides whether to compile."""

    cost: float  # how many first rungs' worth of time compiling saves; infinite if it needs JAX
    share: float = 1.0  # of the batch that a traced `where` takes at once
    columns: int = 0  # numbers that it keeps for each row, beside X and Y
    sums_only: bool = False  # whether it can read the rows where they lie
    copies: bool = False  # whether it keeps several copies of the rows
    tiles: int = 1  # that it takes at once, if it has many steps of its own to repay

    def tile_bytes(self, tuning: Tuning) -> int:
        return self.tiles * (tuning.repair_bytes if self.copies else tuning.tile_bytes)


class Span(NamedTuple):
    """Consecutive problems of a flattened batch, from a traced start."""

    start: Array
    size: int


# Some problems of a flattened batch.
type Selection = Span | slice | Array


class Piece(NamedTuple):
    """A tile for the host. Its results go back as `whole[into] = results[kept]`."""

    into: slice | np.ndarray
    kept: slice | np.ndarray
    picked: slice | np.ndarray  # the problems in the tile, with any that only pad it
    compiles: bool
    load: Callable[[Buffers], Any]  # gives the tile, as a source with one batch axis
    loops: bool = False  # whether compiled code should take the tile a part at a time

    def is_whole(self, batch: tuple[int, ...]) -> bool:
        """Whether its results are NumPy's, and those of the whole `batch` as they stand."""
        if self.compiles or not (isinstance(self.into, slice) and isinstance(self.kept, slice)):
            return False
        return len(batch) == 1 and (self.into, self.kept) == (slice(0, *batch), slice(None))


class Source(Protocol):
    """A batch of problems. Which passes it offers is between it and the steps."""

    @property
    def batch(self) -> tuple[int, ...]: ...


class HostSource(Source, Protocol):
    @property
    def features(self) -> int: ...

    def saving(self) -> float:
        """The bytes that compiling would speed up; 0 if it would not help."""

    @property
    def in_place(self) -> bool:
        """Whether compiled code can take it as it stands."""

    def is_one_tile(self, work: Work) -> bool:
        """Whether NumPy can take it as it stands."""

    def pieces(self, chosen: np.ndarray | None, work: Work, large: bool) -> Iterable[Piece]:
        """Tiles for the `chosen` problems, or for all. Only those of a `large` job may compile."""


class TracedSource(Source, Protocol):
    def problem_bytes(self, work: Work) -> int: ...

    def tile_size(self, work: Work) -> int: ...

    def part(self, selection: Selection) -> Any:
        """Some problems, as a source with one batch axis."""

    def repairs(self, flags: Array) -> TracedSource:
        """The source from which the flagged problems are taken again."""


class Runner(Protocol):
    """A source, and a way to run stages on it."""

    @property
    def source(self) -> Any: ...

    @property
    def compiles(self) -> bool:
        """Whether each call of a stage is a compiled program of its own."""

    def over(self, source: Any) -> Runner:
        """A runner of the same kind for another source."""

    def call[T](self, stage: Callable[..., T], *given: Any, **static: Any) -> T:
        """`stage(source, *given, **static)`. The result is for other stages, or for `read`.

        The keywords are hashable. `given` and the result lead with the source's batch.
        """

    def read[T](self, tree: T) -> T:
        """The results of stages, in a form that code between stages can compute with."""

    def map[T](self, step: Step[T], *given: Any, work: Work) -> T:
        """`step` for every problem, a tile at a time. `given` are cut as the problems are."""

    def where[T](self, flags: Array, step: Step[T], state: T, *given: Any, work: Work) -> T:
        """`state`, with `step` for the flagged problems, at a cost that follows their number.

        The arrays of `state` may be overwritten, so none of them may be shared.
        """
