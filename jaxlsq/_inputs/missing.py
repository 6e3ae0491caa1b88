"""The ways in which a Python object can stand for no value."""

import sys
from typing import Any, TypeIs

import numpy as np


def is_missing(item: Any) -> bool:
    """Whether `item` is None, NaN, NaT or pandas' NA."""
    pandas = sys.modules.get("pandas")
    if item is None or (pandas is not None and item is pandas.NA):
        return True
    return bool(item != item)


def is_masked(value: object) -> TypeIs[np.ma.MaskedArray]:
    """It never imports `np.ma`, which takes longer than many small fits."""
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)
