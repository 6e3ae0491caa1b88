"""What the estimators take: the values of each parameter, and the data of `fit`."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data
lazy from sklearn.metrics import get_scorer_names

FLOATS = [np.float64, np.float32]
# scikit-learn turns any other format into the first of these, and can then look for NaN in it.
SPARSE_FORMATS = ["csr", "csc", "coo"]


class ParameterError(ValueError, TypeError):
    """Code written for scikit-learn may catch an invalid parameter as either."""


class Rule(NamedTuple):
    """The values that a parameter may have."""

    wanted: str
    holds: Callable[[Any], bool]

    def __or__(self, other: Rule) -> Rule:
        return Rule(f"{self.wanted} or {other.wanted}", lambda v: self.holds(v) or other.holds(v))


def one_of(*names: str) -> Rule:
    return Rule(f"one of {names}", lambda v: isinstance(v, str) and v in names)


def _between(wanted: str, kind: type, least: float, most: float) -> Rule:
    def holds(value: Any) -> bool:
        number: Any = value
        return isinstance(value, kind) and least <= number <= most

    return Rule(wanted, holds)


def _are_penalties(value: Any) -> bool:
    values = np.atleast_1d(value)
    is_numeric = values.dtype.kind in "iuf" and values.ndim == 1 and values.size > 0
    return is_numeric and bool(((values >= 0) & (values < np.inf)).all())


NONE = Rule("None", lambda v: v is None)
FLAG = Rule("True or False", lambda v: isinstance(v, bool | np.bool_))
SIZE = _between("a finite number that is not negative", Real, 0, np.finfo(float).max)
PENALTIES = Rule("one or more finite numbers that are not negative", _are_penalties)
SEED = _between("an integer from 0 to 2**32 - 1", Integral, 0, 2**32 - 1)
GENERATOR = Rule("a RandomState", lambda v: isinstance(v, np.random.RandomState))
SCORER_NAME = Rule("a scorer's name", lambda v: isinstance(v, str) and v in get_scorer_names())
SPLITS = Rule(
    "a splitter or its splits",
    lambda v: not isinstance(v, str) and (hasattr(v, "split") or isinstance(v, Iterable)),
)

# Parameters that change nothing here are checked too, so that a slip shows as in scikit-learn.
RULES = {
    "alpha": SIZE,
    "alpha_per_target": FLAG,
    "alphas": PENALTIES,
    "copy_X": FLAG,
    "cv": NONE | _between("at least 2 folds", Integral, 2, np.inf) | SPLITS,
    "fit_intercept": FLAG,
    "gcv_mode": NONE | one_of("auto", "svd", "eigen"),
    "l1_ratio": _between("a number from 0 to 1", Real, 0, 1),
    "max_iter": NONE | _between("a positive integer", Integral, 1, np.inf),
    "n_jobs": NONE | _between("an integer", Integral, -np.inf, np.inf),
    "positive": FLAG,
    "precompute": FLAG | Rule("a matrix", lambda v: np.ndim(v) == 2),
    "random_state": NONE | SEED | GENERATOR,
    "scoring": NONE | SCORER_NAME | Rule("a callable", callable),
    "selection": one_of("cyclic", "random"),
    "solver": one_of("auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"),
    "store_cv_results": FLAG,
    "tol": SIZE,
    "warm_start": FLAG,
}


def check_parameters(estimator: BaseEstimator, rules: dict[str, Rule]) -> None:
    """Refuse, by name, the first parameter that breaks its rule."""
    for name, value in vars(estimator).items():
        if name in rules and not rules[name].holds(value):
            raise ParameterError(
                f"{name} of {type(estimator).__name__} must be {rules[name].wanted}, got {value!r}"
            )


def check_data(estimator: BaseEstimator, X: Any, y: Any) -> tuple[Any, np.ndarray]:
    """X and y in one floating dtype. The estimator learns the count and names of the features."""
    X, y = validate_data(
        estimator,
        X,
        y,
        skip_check_array=_is_clean(X, y),
        accept_sparse=SPARSE_FORMATS,
        dtype=FLOATS,
        y_numeric=True,
        multi_output=True,
    )
    if not isinstance(y, np.ndarray):
        raise TypeError("y must be dense; call its toarray()")
    return X, y.astype(X.dtype, copy=False)


def check_weights(sample_weight: Any, y: np.ndarray) -> np.ndarray | None:
    """One weight for each row of `y`, in its dtype."""
    if sample_weight is None:
        return None
    weights = np.full(len(y), sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(weights, ensure_2d=False, dtype=y.dtype, input_name="sample_weight")
    if weights.shape != (len(y),):
        raise ValueError(f"sample_weight must have shape {(len(y),)}, got {weights.shape}")
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must not be negative, nor all zero")
    return weights


def _is_clean(X: Any, y: Any) -> bool:
    """Whether scikit-learn's checks, which cost more than a small fit, would change nothing."""
    if not all(type(a) is np.ndarray and a.dtype in FLOATS and a.size for a in (X, y)):
        return False
    if not (X.ndim == 2 and y.ndim in (1, 2) and len(X) == len(y)):
        return False
    with np.errstate(all="ignore"):
        return bool(np.isfinite(X.sum() + y.sum()))
