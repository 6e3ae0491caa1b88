"""The one warning that NumPy results give for problems that are not OK."""

import sys
import warnings
from pathlib import Path

import numpy as np

from .._solvers.problem import Trace
from .._status import Status

PACKAGE = str(Path(__file__).parent.parent / "_")

ADVICE = {
    Status.INVALID_DATA: (
        "the results are NaN; look for infinity, a negative weight or ridge, or NaN that was not "
        "dropped (fit drops it with missing='drop')"
    ),
    Status.TOO_FEW_ROWS: "the results are NaN; fewer rows count than min_obs",
    Status.NOT_CONVERGED: "raise max_steps or tol, or use method='auto'",
    Status.ILL_CONDITIONED: (
        "this method cannot be trusted here; use method='auto' with the default rcond, on data "
        "whose coefficients fit the dtype's range"
    ),
    Status.RANK_DEFICIENT: (
        "the fitted values are right, but other coefficients give them too; remove collinear "
        "columns, add rows, or set ridge"
    ),
}


class FitWarning(RuntimeWarning):
    """Some problems have a status other than OK."""


def warn_unless_ok(status: np.ndarray, intercept: bool, trace: Trace | None = None) -> None:
    """Count the problems that are not OK, and say what to do about each kind."""
    if not np.count_nonzero(status):
        return
    advice = dict(ADVICE)
    if intercept:
        advice[Status.RANK_DEFICIENT] += " (if X has a column of ones, pass intercept=False)"
    if trace is not None and trace.diverged.any():
        advice[Status.NOT_CONVERGED] = "the loss grew because the step is too large; reduce step"
    counts = np.bincount(np.ravel(status), minlength=len(Status))
    kinds = [
        f"{counts[kind]} {kind.name}: {text}." for kind, text in advice.items() if counts[kind]
    ]
    message = f"{counts[1:].sum()} of {status.size} problems are not OK. {' '.join(kinds)}"
    warn_caller(message, FitWarning)


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn at the line outside the package that led here."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
