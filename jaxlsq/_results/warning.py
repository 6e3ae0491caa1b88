"""What to do about each status, and the one warning that NumPy results give."""

import contextvars
import inspect
import sys
from collections.abc import Collection
from pathlib import Path

import numpy as np

from .._inputs.messages import warn_caller
from .._kernels.arrays import Array
from .._stages.solved import Trace
from .._status import Status

PACKAGE = Path(__file__).parent.parent
# The options of `fit` that a function takes as `**options`.
PASSED_ON = "ridge", "lasso", "bounds", "missing", "min_obs", "method", "rcond"

# Set by a caller that reports the statuses itself. Filters of warnings are shared by all threads.
is_silenced = contextvars.ContextVar("is_silenced", default=False)


class FitWarning(RuntimeWarning):
    """Some problems have a status other than OK."""


def advice(intercept: bool, trace: Trace | None, options: Collection[str]) -> dict[Status, str]:
    """For warnings and summaries: what each status means and how to cure it, the gravest first.

    It names no option that is not among `options`.
    """

    def given(option: str, text: str) -> str:
        return text if option in options else ""

    unconverged = "raise max_steps or tol" + given("method", ", or use method='auto'")
    if trace is None and not {"bounds", "absorb"}.isdisjoint(options):
        unconverged = (
            "the fixed effects are too weakly connected or too unevenly weighted, or rounding kept "
            "the search under side conditions from ending; use float64 NumPy arrays"
        )
    if trace is not None and trace.diverged.any():
        unconverged = "the loss grew because the step is too large; reduce step"
    ones = given("intercept", " (if X has a column of ones, pass intercept=False)") * intercept
    return {
        Status.INFEASIBLE: (
            "the results are NaN; the bounds or constraints contradict one another"
        ),
        Status.INVALID_DATA: (
            "the results are NaN; look for infinity"
            + given("weights", ", a negative weight")
            + given("ridge", ", a negative ridge")
            + given("lasso", " or lasso,")
            + " or NaN"
            + given("missing", " that was not dropped (missing='drop' drops it)")
        ),
        Status.TOO_FEW_ROWS: (
            "the results are NaN; too few rows are left once gaps are dropped"
            + given("min_obs", "; to accept fewer, lower min_obs")
        ),
        Status.NOT_CONVERGED: unconverged,
        Status.ILL_CONDITIONED: (
            "the result cannot be trusted; "
            + given("method", "use method='auto', ")
            + given("rcond", "keep the default rcond, ")
            + "scale the data so that they and the coefficients fit the dtype's range"
        ),
        Status.RANK_DEFICIENT: (
            "the fitted values are right, but other coefficients give them too; remove collinear "
            f"columns or add rows{given('ridge', ', or set ridge')}{ones}"
        ),
    }


def warn_unless_ok(status: Array, intercept: bool, trace: Trace | None = None) -> None:
    """Count the problems that are not OK, and say what to do about each kind."""
    if is_silenced.get() or not np.count_nonzero(status):
        return
    counts = np.bincount(np.ravel(status), minlength=len(Status))
    kinds = [
        f"{counts[kind]} {kind.name}: {text}."
        for kind, text in advice(intercept, trace, _options_of_entry()).items()
        if counts[kind]
    ]
    message = f"{counts[1:].sum()} of {status.size} problems are not OK. {' '.join(kinds)}"
    warn_caller(message, FitWarning)


def _options_of_entry() -> Collection[str]:
    """The parameters of the function that the user called, which may have called other fits."""
    frame = sys._getframe()
    while frame.f_back is not None and Path(frame.f_back.f_code.co_filename).is_relative_to(
        PACKAGE
    ):
        frame = frame.f_back
    parameters = inspect.getargs(frame.f_code)
    return [*parameters.args, *(PASSED_ON if parameters.varkw == "options" else ())]
