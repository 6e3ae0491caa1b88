"""Check the options that several public functions share."""

import numbers
from typing import Any, Literal

import numpy as np

from .._methods.cg import ConjugateGradient
from .._methods.gd import GradientDescent
from .._methods.solve import METHODS, Method
from .._statistics.sandwich import HAC, Cluster
from .side_conditions import SideOptions

type MethodOption = str | GradientDescent | ConjugateGradient
type CovOption = str | HAC | Cluster | None
type MissingOption = Literal["drop", "flag"] | None

# The methods that need only a summary of the rows.
SUMMARY_METHODS = METHODS["auto"], METHODS["qr"], METHODS["pinv"]
# Those that can end on the third rung, as side conditions need.
EXACT_METHODS = *SUMMARY_METHODS, METHODS["precise"]


def check_method(method: Any, sides: SideOptions | None = None) -> Method:
    is_named = isinstance(method, str) and method in METHODS
    if not (is_named or isinstance(method, GradientDescent | ConjugateGradient)):
        raise ValueError(
            f"method must be one of {', '.join(map(repr, METHODS))}, a GradientDescent or a "
            f"ConjugateGradient; got {method!r}"
        )
    solver = METHODS[method] if is_named else method
    if sides is not None and solver not in EXACT_METHODS and sides.are_given:
        raise ValueError(
            f"method={_name(solver)!r} cannot honour bounds, constraints or lasso; use 'auto', "
            "'qr', 'pinv' or 'precise'"
        )
    return solver


def check_summary(where: str, method: Method, cov: object = None) -> None:
    """Refuse a method or covariance that would have to read the rows again."""
    reason = f"is not available {where}, which keeps only a summary of the rows"
    if not (cov is None or (isinstance(cov, str) and cov in ("classical", "known"))):
        name = "Cluster" if isinstance(cov, Cluster) else str(cov)
        raise ValueError(f"cov={name!r} {reason}; use 'classical', 'known' or None")
    if method not in SUMMARY_METHODS:
        raise ValueError(f"method={_name(method)!r} {reason}; use 'auto', 'qr' or 'pinv'")


def _name(method: Method) -> str:
    kinds = {GradientDescent: "gd", ConjugateGradient: "cg"}
    return kinds.get(type(method)) or next(k for k, known in METHODS.items() if known == method)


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
    return min(int(min_obs), 2**31 - 1)


def check_ridge(ridge: Any) -> Any:
    """`ridge`, or None for a plain zero. A bad entry of an array fails its own problem only."""
    if not isinstance(ridge, numbers.Real):
        return ridge
    if not 0 <= float(ridge) < np.inf:
        raise ValueError(f"ridge must be finite and not negative, got {ridge!r}")
    return float(ridge) or None


def check_missing(missing: Any) -> MissingOption:
    if missing not in (None, "drop", "flag"):
        raise ValueError(f"missing must be 'drop', 'flag' or None, got {missing!r}")
    return missing
