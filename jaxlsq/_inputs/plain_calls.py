"""Calls of functions and methods that learn nothing: NumPy's, pandas' and the user's own."""
# mypy: disable-error-code="import-untyped"

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from . import gaps, operations
from .columns import typed
from .frames import are_large
from .transforms import FUNCTIONS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These sets hold names of NumPy's and pandas' functions and methods.

# Their arguments are tables to look values up in, and not columns.
LOOKUPS = _names("map replace isin")
# They follow the order of the rows, and pandas can apply them to each group.
ORDERED = _names("shift diff pct_change ffill bfill cumsum cumprod cummax cummin")
# They test or fill the gap of each row.
FILLING = _names("isna isnull notna notnull isnan isnat isfinite fillna nan_to_num fmax fmin")
# Their results say all there is to say about gaps.
AWARE = FILLING | ORDERED | _names("interpolate combine_first")
# They treat each row alone, as every ufunc does.
ROWWISE = LOOKUPS | FILLING | _names("where mask select clip abs round between astype")
# As methods, they would let integers wrap around.
GROWING = _names("pow rpow mul rmul multiply prod cumprod sum cumsum pipe")
# They only choose among values, so that large integers can stay exact.
CHOOSING = _names("where select isin array asarray")
# These ufuncs take times as they are, and not in seconds.
TIMELY = _names("isnat absolute")
# They give times in the unit that is asked for, which a later step may count.
CASTING = _names("astype dt.as_unit")
# They work on values one at a time, which may be of another type than the column's.
MAPPING = _names("map apply replace")

# An array of integers under this may well hold positions, and even its cube fits in int64.
SMALL_INTEGERS = 2**21


class Method(NamedTuple):
    """A method of a series or an array, such as `fillna` or `str.len`, as a function of it."""

    path: str
    codes: np.ndarray | None = None  # of the groups to apply it within

    def __call__(self, series: Any, *arguments: Any, **keywords: Any) -> Any:
        owner = series if self.codes is None else series.groupby(self.codes)
        return operator.attrgetter(self.path)(owner)(*arguments, **keywords)


def library_of(function: Any) -> str:
    if isinstance(function, Method):
        return "pandas"
    if isinstance(function, np.ufunc):
        return "numpy"
    return str(getattr(function, "__module__", "")).partition(".")[0]


def known_name(function: Any) -> str:
    """The name of a function of NumPy's or pandas'. A user's own may mean anything by its name."""
    if isinstance(function, Method):
        return function.path
    return getattr(function, "__name__", "") if library_of(function) in ("numpy", "pandas") else ""


@dataclasses.dataclass(frozen=True)
class PlainCall:
    function: Any
    arguments: list[Any]
    keywords: dict[str, Any]
    as_labels: bool  # whether the result is a category, for which large integers must stay exact

    @property
    def name(self) -> str:
        return known_name(self.function)

    @property
    def is_rowwise(self) -> bool:
        is_accessor = self.name.startswith(("str.", "dt."))
        return isinstance(self.function, np.ufunc) or self.name in ROWWISE or is_accessor

    def sets_unit(self, result: Any) -> bool:
        return self.name in CASTING and result.dtype.kind in "Mm"

    def __call__(self, change: Callable[[Any], Any] = lambda value: value) -> Any:
        arguments = [change(self.prepared(value)) for value in self.arguments]
        keywords = {key: change(self.prepared(value)) for key, value in self.keywords.items()}
        return self.function(*arguments, **keywords)

    def gaps(self, result: Any, rows: int) -> np.ndarray:
        """The rows of the `result` that are missing, whatever values the function gave them."""
        name = self.name
        if name in AWARE:
            return np.zeros(rows, bool)
        if name in ("where", "mask"):  # The value that is chosen brings its own gaps.
            at = int(isinstance(self.function, Method))
            return gaps.gaps_among(self.arguments[at : at + 1], rows)
        given = [*self.arguments, *self.keywords.values()]
        found = gaps.gaps_among(given[:1] if name in LOOKUPS else given, rows)
        is_blind = isinstance(self.function, np.ufunc) or self.function is FUNCTIONS["hashed"]
        return found if is_blind or name == "astype" else gaps.hidden_gaps(result, found, self)

    def prepared(self, value: Any) -> Any:
        """An argument in a form that the function can take, and cannot make wrap around."""
        if type(value) in (list, tuple):
            return type(value)(map(self.prepared, value))
        kind, name = operations.kind_of(value), self.name
        if isinstance(self.function, np.ufunc) and kind == "time" and name not in TIMELY:
            return operations.in_floats(value)
        if type(value) is np.ndarray and kind == "integer" and value.size and not self.as_labels:
            is_small = value.min() > -SMALL_INTEGERS and value.max() < SMALL_INTEGERS
            if not (is_small or name in CHOOSING or library_of(self.function) == "pandas"):
                return operations.in_floats(value)
        if type(value) is not pd.Series:
            return value
        if name == "astype":  # The new type may have no null, so the gaps are put back afterwards.
            return value.ffill().bfill()
        if (name in MAPPING or name == "fillna") and value.dtype == "category":
            return typed("a category", value.to_numpy(object), value.index)
        if kind == "boolean" and not isinstance(value.dtype, np.dtype):
            if name in MAPPING:
                return pd.Series(value.to_numpy(object, na_value=np.nan), value.index)
            is_method = isinstance(self.function, Method) and name not in ("where", "mask")
            return value if is_method or name in AWARE else value.fillna(False).astype(bool)
        return self._integers(value) if kind == "integer" else value

    def _integers(self, column: Any) -> Any:
        """Floats, in which no power wraps around, unless the function needs integers exactly."""
        is_method = isinstance(self.function, Method)
        if is_method and self.name in GROWING:
            return operations.in_floats(column)
        if is_method and not column.hasnans:
            return column
        only_chooses = self.name in CHOOSING or library_of(self.function) == "pandas"
        if (only_chooses or self.as_labels) and are_large(column.dropna().to_numpy()):
            return column.astype(object) if column.hasnans and not is_method else column
        return operations.in_floats(column)
