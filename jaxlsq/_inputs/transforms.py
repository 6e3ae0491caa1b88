"""The functions that a formula may call, and how those that learn from the rows do so."""
# mypy: disable-error-code="import-untyped"

import inspect
import operator
import warnings
from collections.abc import Sized
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from . import operations
from .columns import holds_labels, times_of, to_floats
from .conversion import as_array
from .frames import are_large
from .gaps import PIVOT, mask, missing_rows
from .stored_formula import are_same
from .times import is_time, seconds

# formulaic's own exp10 raises x to the power of 10.
FUNCTIONS = TRANSFORMS | {"exp10": lambda x: np.power(10.0, x)}
# These learn where the values lie, so they give the same columns from any origin.
LOCATING = [
    FUNCTIONS[name] for name in ("center", "scale", "standardize", "poly", "bs", "cr", "cc")
]
# Unless they are told a place, by any other option than these.
PLACELESS = frozenset({"df", "degree", "ddof", "include_intercept", "extrapolation", "constraints"})
EPOCH = np.datetime64(0, "s")


def learns(function: Any) -> bool:
    return getattr(function, "__is_stateful_transform__", False) is True


def is_among(function: Any, functions: Any) -> bool:
    return any(function is known for known in functions)


def _options(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The options of a built-in transform by name, whether or not they were given by position."""
    names = list(inspect.signature(function).parameters)[1:]
    return dict(zip(names, arguments, strict=False)) | keywords


def width(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> int:
    """About how many columns a built-in transform would make. `arguments` follow the data."""
    if not is_among(function, [*LOCATING, FUNCTIONS["C"], FUNCTIONS["hashed"]]):
        return 0
    options = _options(function, arguments, keywords)
    df, degree, knots, levels = (options.get(key) for key in ("df", "degree", "knots", "levels"))
    counts = (len(o) if isinstance(o, Sized) else o for o in (degree, knots, levels))
    total = sum(int(count) for count in counts if isinstance(count, int | float | np.number))
    return max(total, int(df)) if isinstance(df, int | float | np.number) else total


class Transform:
    """One call of a function that learns, such as `center(x)` or `bs(x, df=4)`."""

    def __init__(
        self, function: Any, data: Any, arguments: list[Any], keywords: dict[str, Any]
    ) -> None:
        self.function, self.data = function, data
        self.arguments, self.keywords = arguments, keywords
        self.is_locating = isinstance(data, pd.Series) and is_among(function, LOCATING)
        if self.is_locating:
            if holds_labels(data):
                raise TypeError("it takes numbers or times, not text or categories")
            self.arguments = [_in_seconds(argument) for argument in arguments]
            self.keywords = {name: _in_seconds(value) for name, value in keywords.items()}

    def learn(self) -> dict[str, Any]:
        """The state, from the rows in which the data have no gap."""
        state = self._origin()
        self._call(self._present(state), state)
        return state

    def depends_on_rows(self, state: dict[str, Any]) -> bool:
        """Whether other rows would have given another state. Given knots and bounds do not."""
        other = self._origin()
        with warnings.catch_warnings(action="ignore"):
            try:
                data = self._present(other)
                pivot = data.min() + PIVOT * (data.max() - data.min())
                self._call((data + pivot) / 2, other)
            except Exception:  # A user's transform need not take numbers.
                return bool(state)
        return not are_same(state, other)

    def apply(self, state: dict[str, Any], index: Any) -> Any:
        result = self._call(self._measured(state), state)
        return mask(result, missing_rows(self.data), index) if self.is_locating else result

    def _call(self, data: Any, state: dict[str, Any]) -> Any:
        return self.function(data, *self.arguments, **self.keywords, _state=state)

    def _present(self, state: dict[str, Any]) -> Any:
        data = self._measured(state)
        if not isinstance(data, pd.Series | pd.DataFrame | np.ndarray) or not data.ndim:
            return data
        if (gaps := missing_rows(data)).all():
            raise ValueError("no row has a value to learn from")
        return data[~gaps] if gaps.any() else data

    def _origin(self) -> dict[str, Any]:
        """Times and large integers are measured from one of their own, so that no digit is lost."""
        if not self.is_locating or self.data.dtype.kind in "bf" or not self.data.notna().any():
            return {}
        values = self.data.dropna()
        is_free = PLACELESS.issuperset(_options(self.function, self.arguments, self.keywords))
        if (times := times_of(values)) is not None:
            zero = EPOCH if times.values.dtype.kind == "M" else EPOCH - EPOCH
            return {"origin": times.values[0] if is_free else zero}
        return {"origin": int(values.iloc[0])} if is_free and are_large(values.to_numpy()) else {}

    def _measured(self, state: dict[str, Any]) -> Any:
        if not self.is_locating:
            return self.data
        data, origin, times = self.data, state.get("origin"), times_of(self.data)
        if times is not None and not is_time(origin):
            raise TypeError("it did not learn from times in seconds; pass numbers, or fit again")
        if times is not None:
            return pd.Series(seconds("a time", times.values - origin), data.index)
        if origin is not None:
            data = operations.apply(operator.sub, data, _in_seconds(origin))
        return pd.Series(to_floats("an integer", data), data.index)


def _in_seconds(option: Any) -> Any:
    """An option such as a knot or a list of knots, which may be given as times."""
    is_list = type(option) in (list, tuple) and len(option) > 0
    if operations.kind_of(option[0] if is_list else option) != "time":
        return option
    return as_array("a time", option)[()]
