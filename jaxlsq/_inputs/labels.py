"""The names that travel with a fit. They are part of its pytree's structure, so they hash."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .frames import backend_of, column_names
from .times import Times, as_objects, on_clock_of, read_times


class FormulaState(NamedTuple):
    """A parsed formula and what it learnt from the frame that was fitted, as plain values.

    A *factor* is the pair of an expression and how to evaluate it: "lookup", "python" or "literal".
    """

    right_side: str  # as it was written
    targets: list[tuple[str, str]]  # factors
    terms: list[list[tuple[str, str]]]  # each is a product of factors
    weights: str | None  # the column that holds them
    context: dict[str, Any]
    features: dict[str, tuple[str, ...]]  # what each term expands to
    # The rest go by a factor's expression.
    transforms: dict[str, Any]  # the means, knots and so on of stateful transforms
    levels: dict[str, np.ndarray]  # a category's levels that have a row that counted
    seen: dict[str, np.ndarray]  # those and the rest
    read: dict[str, list[str]]  # the frame's columns that the factor reads
    by: tuple[str, ...] = ()  # the columns whose groups a lag stays within
    zones: tuple[tuple[str, str], ...] = ()  # each column of dates that has a time zone, with it


class Formula(Protocol):
    """What turns a frame into the arrays of a fit."""

    def state(self) -> FormulaState: ...

    @property
    def right_side(self) -> str: ...

    @property
    def terms(self) -> Mapping[str, tuple[str, ...]]:
        """The features that each term expands to."""

    def variables(self, terms: Iterable[str]) -> tuple[str, ...]:
        """The frame's columns that these terms read."""

    def sweep(self, frame: Any, name: str, values: np.ndarray) -> Any:
        """A frame that repeats one whole row, but for `values` in one column."""

    def design(self, frame: Any, groups: Mapping[str, Any] | None = None) -> np.ndarray:
        """`[n, p]`. `groups` are the columns of `by`, if those do not come from the frame."""

    def response(
        self, frame: Any, targets: Sequence[str], groups: Mapping[str, Any] | None = None
    ) -> np.ndarray: ...

    def weights(self, frame: Any) -> np.ndarray | None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Keys:
    """Labels for the last batch axis: one or more named 1-D columns of that axis's length."""

    columns: Mapping[str, np.ndarray]
    integers_are_labels: bool = True  # whether `f[3]` is the key 3, or the fourth entry
    # The time zone of each column of dates that has one. Such a column is held in UTC.
    zones: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __hash__(self) -> int:
        return hash((*self.columns, len(self)))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Keys)
            and list(self.columns) == list(other.columns)
            and self.integers_are_labels == other.integers_are_labels
            and self.zones == other.zones
            and all(_are_equal(a, other.columns[name]) for name, a in self.columns.items())
        )

    @functools.cached_property
    def values(self) -> np.ndarray:
        """The one column, or an array of tuples."""
        first, *others = (
            as_objects(Times(column, self.zones[name])) if name in self.zones else column
            for name, column in self.columns.items()
        )
        return np.fromiter(zip(first, *others, strict=True), object) if others else first

    def take(self, index: Any) -> Keys:
        columns = {name: column[index] for name, column in self.columns.items()}
        return dataclasses.replace(self, columns=columns)

    def find(self, key: Any) -> int | None:
        """The position of the last entry with this key: a tuple if there are several columns."""
        parts = key if isinstance(key, tuple) and len(self.columns) > 1 else (key,)
        if len(parts) != len(self.columns):
            return None
        found = np.full(len(self), True)
        for (name, column), part in zip(self.columns.items(), parts, strict=True):
            if (times := read_times(column)) is not None:
                column, part = times.values, on_clock_of(column, self.zones.get(name), part)
                if part is None:
                    return None
            try:
                found &= column == part
            except TypeError, ValueError:
                return None
        return int(np.flatnonzero(found)[-1]) if found.any() else None


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    may_hold_gaps = first.dtype.kind == second.dtype.kind and first.dtype.kind in "fMm"
    return np.array_equal(first, second, equal_nan=may_hold_gaps)


@dataclasses.dataclass(frozen=True)
class Labels:
    """What the user called things. None where they gave no name."""

    features: tuple[str, ...] | None = None
    targets: tuple[str, ...] | None = None  # of length 1 for a single target
    keys: Keys | None = None
    formula: Formula | None = None
    backend: str | None = None  # the library of the frames that came in

    @classmethod
    def of(cls, X: Any, y: Any) -> Labels:
        """The names in the arguments of a call."""
        backend = backend_of(X) or backend_of(y)
        if backend is None:
            return NO_LABELS
        return cls(column_names(X), column_names(y), backend=backend)

    def replace(self, **changes: Any) -> Labels:
        return dataclasses.replace(self, **changes)


NO_LABELS = Labels()
