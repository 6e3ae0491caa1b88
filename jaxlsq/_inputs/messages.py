"""What errors and warnings have in common."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

# The path of every module that a warning looks past starts with one of these.
INNER_PREFIXES = tuple(
    str(Path(__file__).parent.parent / start) for start in ("_", "sklearn", "xarray.py")
)
# The share of a column's range that rounding may blur. Present-day times pass from 4 ms upwards.
TOLERATED_BLUR = 1e-4


def listing(names: Sequence[str], most: int = 12) -> str:
    """The first `most` names, and a count of the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn at the line outside the package that led here."""
    depth, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(INNER_PREFIXES):
        depth, frame = depth + 1, frame.f_back
    warnings.warn(message, category, stacklevel=depth)


def warn_if_blurred(name: str, ticks: np.ndarray, axis: int = 0) -> None:
    """Warn if float64 cannot tell apart integers that lie close together and far from zero."""
    if not ticks.size:
        return
    low, high = ticks.min(axis), ticks.max(axis)
    size, spread = np.abs(high.astype(float)), np.subtract(high, low).astype(np.uint64)
    if np.any((spread > 0) & (size * np.finfo(float).eps > TOLERATED_BLUR * spread)):
        warn_caller(
            f"the values of {name} lie so close together, for their size, that float64 loses their "
            "differences. Subtract the first one beforehand, or use center() in a formula.",
            RuntimeWarning,
        )
