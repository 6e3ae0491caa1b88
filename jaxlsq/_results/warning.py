"""What to do about each status, and the one warning that NumPy results give."""

import numpy as np

from .._inputs.messages import warn_caller
from .._kernels.arrays import Array
from .._stages.solved import Trace
from .._status import Status


class FitWarning(RuntimeWarning):
    """Some problems have a status other than OK."""


def advice(intercept: bool, trace: Trace | None, *, has_method: bool) -> dict[Status, str]:
    """For warnings and summaries: what each status means and how to cure it, the gravest first.

    `has_method` says whether the function that was called takes `method=`.
    """
    unconverged = "raise max_steps or tol" + ", or use method='auto'" * has_method
    if trace is not None and trace.diverged.any():
        unconverged = "the loss grew because the step is too large; reduce step"
    untrusted = "the result cannot be trusted; use"
    if has_method:
        untrusted = "this method cannot be trusted here; use method='auto' with"
    ones = " (if X has a column of ones, pass intercept=False)" * intercept
    return {
        Status.INVALID_DATA: (
            "the results are NaN; look for infinity, a negative weight or ridge, or NaN that was "
            "not dropped (fit drops it with missing='drop')"
        ),
        Status.TOO_FEW_ROWS: "the results are NaN; fewer rows count than min_obs",
        Status.NOT_CONVERGED: unconverged,
        Status.ILL_CONDITIONED: (
            f"{untrusted} the default rcond, on data whose coefficients fit the dtype's range"
        ),
        Status.RANK_DEFICIENT: (
            "the fitted values are right, but other coefficients give them too; remove collinear "
            f"columns, add rows, or set ridge{ones}"
        ),
    }


def warn_unless_ok(
    status: Array, intercept: bool, trace: Trace | None = None, *, has_method: bool = True
) -> None:
    """Count the problems that are not OK, and say what to do about each kind."""
    if not np.count_nonzero(status):
        return
    counts = np.bincount(np.ravel(status), minlength=len(Status))
    kinds = [
        f"{counts[kind]} {kind.name}: {text}."
        for kind, text in advice(intercept, trace, has_method=has_method).items()
        if counts[kind]
    ]
    message = f"{counts[1:].sum()} of {status.size} problems are not OK. {' '.join(kinds)}"
    warn_caller(message, FitWarning)
