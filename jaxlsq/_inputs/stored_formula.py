"""The formula that a fit keeps. It runs nothing, and needs no formulaic, until it meets a frame."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .frames import backend_of
from .labels import Formula, FormulaState
from .messages import listing
lazy from .formula import Expansion


@dataclasses.dataclass(frozen=True)
class Absent:
    """Stands for an entry of a formula's context that a file could not hold."""

    name: str


def are_same(first: Any, second: Any) -> bool:
    """Whether two nests of containers, arrays and single values hold the same."""
    if first is second:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_same, first, second, strict=True))
    if backend_of(first) and hasattr(first, "equals"):
        return type(first) is type(second) and bool(first.equals(second))
    try:
        if np.shape(first) != np.shape(second):
            return False
        return bool(np.all((first == second) | ((first != first) & (second != second))))
    except TypeError, ValueError:
        return False


class StoredFormula:
    """A `Formula` that is built from its state when it is first applied.

    It is part of a pytree's structure, so two with the same state are equal.
    """

    def __init__(self, state: FormulaState) -> None:
        self._state = state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredFormula) and are_same(self._state, other._state)

    def __hash__(self) -> int:
        return hash(self._state.right_side)

    def state(self) -> FormulaState:
        return self._state

    @property
    def right_side(self) -> str:
        return self._state.right_side

    @property
    def terms(self) -> Mapping[str, tuple[str, ...]]:
        return self._state.features

    @functools.cached_property
    def _expansion(self) -> Formula:
        context = self._state.context
        if absent := [name for name, value in context.items() if isinstance(value, Absent)]:
            entries = ", ".join(f"{name!r}: ..." for name in absent)
            raise ValueError(
                f"the formula uses {listing(absent)} from its context, which a file cannot hold; "
                f"load the fit with context={{{entries}}}"
            )
        return Expansion(self._state)

    def variables(self, terms: Iterable[str]) -> tuple[str, ...]:
        return self._expansion.variables(terms)

    def sweep(self, frame: Any, name: str, values: np.ndarray) -> Any:
        return self._expansion.sweep(frame, name, values)

    def design(self, frame: Any, groups: Mapping[str, Any] | None = None) -> np.ndarray:
        return self._expansion.design(frame, groups)

    def response(
        self, frame: Any, targets: Sequence[str], groups: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        return self._expansion.response(frame, targets, groups)

    def weights(self, frame: Any) -> np.ndarray | None:
        return self._expansion.weights(frame)
