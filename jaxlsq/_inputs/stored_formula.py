"""The formula of a loaded fit. It runs nothing, and needs no formulaic, until it meets a frame."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .labels import Formula, FormulaState
from .messages import listing


@dataclasses.dataclass(frozen=True)
class Absent:
    """Stands for an entry of a formula's context that a file could not hold."""

    name: str


class StoredFormula:
    """A `Formula` that is built from its state when it is first applied."""

    def __init__(self, state: FormulaState) -> None:
        self._state = state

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
        from .formula import Expansion

        return Expansion(self._state)

    def variables(self, terms: Iterable[str]) -> tuple[str, ...]:
        return self._expansion.variables(terms)

    def sweep(self, frame: Any, name: str, values: np.ndarray) -> Any:
        return self._expansion.sweep(frame, name, values)

    def design(self, frame: Any) -> np.ndarray:
        return self._expansion.design(frame)

    def response(self, frame: Any, targets: Sequence[str]) -> np.ndarray:
        return self._expansion.response(frame, targets)

    def weights(self, frame: Any) -> np.ndarray | None:
        return self._expansion.weights(frame)
