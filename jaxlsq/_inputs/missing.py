"""The ways in which a Python object can stand for no value."""

import sys
from typing import Any


def is_missing(item: Any) -> bool:
    """Whether `item` is None, NaN, NaT or pandas' NA."""
    pandas = sys.modules.get("pandas")
    if item is None or (pandas is not None and item is pandas.NA):
        return True
    return bool(item != item)
