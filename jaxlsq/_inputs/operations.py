"""Python's operators on typed columns: integers never wrap, and a time's unit never matters."""
# mypy: disable-error-code="import-untyped"

import ast
import datetime
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from .columns import times_of, to_floats
from .conversion import as_array
from .frames import EXACT_INTEGERS
from .times import is_period, is_time

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
}
_SCALING = operator.mul, operator.truediv, operator.pow
_DIVIDING = operator.floordiv, operator.mod
_GROWING = operator.add, operator.sub, operator.mul, operator.pow
_PYTHON_KINDS = {bool: "boolean", int: "integer", float: "float"}
_DTYPE_KINDS = (
    {"b": "boolean", "f": "float"} | dict.fromkeys("iu", "integer") | dict.fromkeys("Mm", "time")
)
# Under 2**63 by more than the rounding of the floats that are compared with it.
_SAFE_INTEGERS = 2.0**63 * (1 - 2.0**-40)


def apply(function: Callable[..., Any], left: Any, right: Any) -> Any:
    """One of the binary `OPERATORS`."""
    kinds = kind_of(left), kind_of(right)
    if function is operator.xor and kinds != ("boolean", "boolean"):
        raise TypeError("^ is Python's exclusive or; for a power, write **, as in I(x**2)")
    if "time" in kinds and _works_in_seconds(function, left, right):
        return function(in_floats(left), in_floats(right))
    left, right = _whole(left), _whole(right)
    if kinds == ("time", "time"):
        left, right = _dated(left), _dated(right)
    if kind_of(left) == kind_of(right) == "integer" and (np.ndim(left) or np.ndim(right)):
        return _on_integers(function, left, right)
    return function(left, right)


def _works_in_seconds(function: Callable[..., Any], left: Any, right: Any) -> bool:
    """Whether pandas would refuse this operation on times, or round it to their unit."""
    kinds = {kind_of(left), kind_of(right)}
    if function in _SCALING:
        return True
    if _holds_periods(left) or _holds_periods(right):
        # pandas moves periods by integers, but gives their differences as offsets.
        return "float" in kinds or (function is operator.sub and kinds == {"time"})
    return bool(kinds & {"integer", "float", "boolean"})


def kind_of(value: Any) -> str:
    """Of a column or a single value: boolean, integer, float, time or other."""
    if is_time(value) or _holds_periods(value):
        return "time"
    if type(value) in _PYTHON_KINDS:
        return _PYTHON_KINDS[type(value)]
    return _DTYPE_KINDS.get(getattr(getattr(value, "dtype", None), "kind", ""), "other")


def _holds_periods(value: Any) -> bool:
    return is_period(value) or isinstance(getattr(value, "dtype", None), pd.PeriodDtype)


def in_floats(value: Any) -> Any:
    """Integers as floats and times as seconds. Anything else stays as it is."""
    kind = kind_of(value)
    if isinstance(value, pd.Series) and kind in ("integer", "time"):
        is_exact = times_of(value) is None
        floats = value.to_numpy(float, na_value=np.nan) if is_exact else to_floats("a time", value)
        return pd.Series(floats, value.index)
    if kind == "time":
        return as_array("a time", value)[()]
    return np.asarray(value, float)[()] if kind == "integer" else value


def _whole(value: Any) -> Any:
    """A single number such as 1.7e18 as the integer that it is, so that it rounds no other."""
    is_large = isinstance(value, float) and EXACT_INTEGERS <= abs(value) < _SAFE_INTEGERS
    return (
        int(value) if is_large or (isinstance(value, np.integer) and not is_time(value)) else value
    )


def _dated(value: Any) -> Any:
    """A day as its midnight, which is how a column of days is read."""
    return pd.Timestamp(value) if type(value) is datetime.date else value


def _on_integers(function: Callable[..., Any], left: Any, right: Any) -> Any:
    """The exact result if int64 can hold it, and otherwise floats."""
    if function not in (*_GROWING, *_DIVIDING):
        return function(left, right)
    with np.errstate(all="ignore"):
        rough = function(in_floats(left), in_floats(right))
    second = np.asarray(in_floats(right))
    is_fraction = function is operator.pow and (second < 0).any()
    is_undefined = function in _DIVIDING and (second == 0).any()
    if is_fraction or is_undefined or (np.abs(rough) >= _SAFE_INTEGERS).any():
        return rough
    if any((np.abs(in_floats(side)) >= _SAFE_INTEGERS).any() for side in (left, right)):
        left, right = (s.astype(object) if np.ndim(s) else s for s in (left, right))
    return function(left, right)
