"""Check the options that several public functions share."""

import numbers
from typing import Any

import numpy as np

from .._host.arguments import Data, Layout, targets_have_gaps
from .._solvers.cg import ConjugateGradient
from .._solvers.gd import GradientDescent
from .._solvers.problem import Drop
from .._solvers.solve import METHODS, Method

MethodOption = str | GradientDescent | ConjugateGradient

# The methods that need only a summary of the rows; see `by_triangle`.
SUMMARY_METHODS = {METHODS["auto"]: None, METHODS["qr"]: False, METHODS["pinv"]: True}


def check_method(method: Any) -> Method:
    if isinstance(method, GradientDescent | ConjugateGradient):
        return method
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]
    raise ValueError(
        f"method must be one of {', '.join(map(repr, METHODS))}, a GradientDescent or a "
        f"ConjugateGradient; got {method!r}"
    )


def by_triangle(method: Method, where: str) -> bool | None:
    """How a summary serves `method`: None for "auto", and otherwise whether it takes the SVD."""
    if method in SUMMARY_METHODS:
        return SUMMARY_METHODS[method]
    name = next((name for name, known in METHODS.items() if type(known) is type(method)), None)
    raise ValueError(
        f"method={name!r} is not available {where}, which keeps only a summary of the rows; use "
        "'auto', 'qr' or 'pinv'"
    )


def check_rcond(rcond: Any) -> float | None:
    if rcond is None:
        return None
    if not (isinstance(rcond, numbers.Real) and 0 <= float(rcond) < 1):
        raise ValueError(f"rcond must be None or a Python number in [0, 1), got {rcond!r}")
    return float(rcond)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_min_obs(min_obs: Any) -> int:
    if not (isinstance(min_obs, numbers.Integral) and int(min_obs) >= 0):
        raise ValueError(f"min_obs must be a non-negative integer, got {min_obs!r}")
    return int(min_obs)


def check_ridge(ridge: Any) -> Any:
    """`ridge`, or None for a plain zero. A bad entry of an array fails its own problem only."""
    if not isinstance(ridge, numbers.Real):
        return ridge
    if not 0 <= float(ridge) < np.inf:
        raise ValueError(f"ridge must be finite and not negative, got {ridge!r}")
    return float(ridge) or None


def check_missing(missing: Any, data: Data, layout: Layout) -> Drop:
    if missing not in (None, "drop", "flag"):
        raise ValueError(f"missing must be 'drop', 'flag' or None, got {missing!r}")
    if missing == "flag" or (missing is None and layout.device):
        return Drop.NOTHING
    return Drop.ANY if targets_have_gaps(data, layout) else Drop.DESIGN


def check_real(function: str, layout: Layout) -> None:
    if layout.dtype.kind == "c":
        raise TypeError(f"{function} takes real data only; use lstsq for complex X or y")
