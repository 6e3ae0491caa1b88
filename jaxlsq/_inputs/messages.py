"""What errors and warnings have in common."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

# The path of every private module starts with this.
PRIVATE_PREFIX = str(Path(__file__).parent.parent / "_")


def listing(names: Sequence[str], most: int = 12) -> str:
    """The first `most` names, and a count of the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn at the line outside the package that led here."""
    depth, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PRIVATE_PREFIX):
        depth, frame = depth + 1, frame.f_back
    warnings.warn(message, category, stacklevel=depth)
