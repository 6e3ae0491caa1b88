"""The outcome of a gradient check."""

import dataclasses

import numpy as np

from .._methods.comparison import Comparison
from .state import storable

REFERENCES = ("reverse mode", "forward mode", "central differences")


@storable
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GradientCheck:
    """The outcome of `check_gradient`. It is true exactly when `ok` is.

    `given`, `reverse`, `forward` and `central` hold the four gradients, shaped like the point.
    `forward` is NaN for a loss without forward mode, and `central` where no step resolves a slope.
    Both are NaN if they were taken along random `directions`.
    """

    given: np.ndarray
    reverse: np.ndarray
    forward: np.ndarray
    central: np.ndarray
    error: np.ndarray
    """Each entry's largest disagreement, in units of its tolerance: above 1 is wrong."""
    stationary: np.ndarray
    """For each point, whether every entry is too near zero, or a kink, to show a wrong factor."""
    worst: tuple[int, ...]
    """The index of the entry with the largest `error`."""
    against: str
    """The reference from which that entry is furthest."""
    _kink: np.ndarray | None = None
    directions: int = 0
    """How many random directions were used; 0 if each entry was moved by itself."""
    slopes: tuple[float, float] | None = None
    """If the largest `error` is along a random direction, the given slope and the reference."""

    @classmethod
    def of(cls, given: np.ndarray, batch: tuple[int, ...], found: Comparison) -> GradientCheck:
        errors = found.errors.reshape(3, *given.shape)
        which, *worst = map(int, np.unravel_index(errors.argmax(), errors.shape))
        reverse, forward, central = found.references.reshape(errors.shape)
        ours, theirs = found.slopes.reshape(-1, 2)[errors.argmax()].tolist()
        return cls(
            given,
            reverse,
            forward,
            central,
            error=errors.max(0),
            stationary=found.stationary.reshape(batch)[()],
            worst=tuple(worst),
            against=REFERENCES[which],
            _kink=found.kink.reshape(given.shape),
            directions=found.directions,
            slopes=(ours, theirs) if found.directions and which else None,
        )

    @property
    def kink(self) -> np.ndarray:
        """For each entry, whether the gradient jumps here. Any value in between is then right."""
        return np.zeros(self.given.shape, bool) if self._kink is None else self._kink

    @property
    def ok(self) -> bool:
        """Whether every entry agrees, and at no point merely because no factor could show."""
        return bool((self.error <= 1).all() and not self.stationary.any())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok or self.error[self.worst] > 1:
            text = f"{'passed' if self.ok else 'FAILED'}. {self._describe_worst()}"
        else:
            kinked = self.kink[self.stationary].any()
            text = (
                f"inconclusive. {self.stationary.sum()} of {self.stationary.size} points are "
                f"{'on a kink or ' if kinked else ''}stationary, where a wrong factor cannot be "
                "seen; check somewhere else."
            )
        if self.kink.any():
            text += (
                f" The loss has a kink in {self.kink.sum()} of {self.kink.size} entries, first in "
                f"{np.argwhere(self.kink)[0].tolist()}: any slope between its sides is right there."
            )
        return f"GradientCheck: {text}"

    def _describe_worst(self) -> str:
        if self.slopes is None:
            references = self.reverse, self.forward, self.central
            place = f"entry {list(self.worst)}"
            given = self.given[self.worst]
            reference = references[REFERENCES.index(self.against)][self.worst]
        else:
            place = f"of {self.directions} random directions, from entry {list(self.worst)} on"
            given, reference = self.slopes
        return (
            f"Worst {place}: given {given:.9g}, {self.against} {reference:.9g} "
            f"({self.error[self.worst]:.2g} times the tolerance)."
        )
