"""The verdict that comes with every solution."""

import enum


class Status(enum.IntEnum):
    """What became of one problem.

    Where several apply, the largest is reported, but `INFEASIBLE` yields to the two before it.
    """

    OK = 0
    """The coefficients are within the method's promised error."""
    RANK_DEFICIENT = 1
    """The data do not determine every coefficient; the fitted values are still right."""
    ILL_CONDITIONED = 2
    """This method cannot be trusted on this problem."""
    NOT_CONVERGED = 3
    """An iteration stopped short of its tolerance, or diverged."""
    TOO_FEW_ROWS = 4
    """Fewer than `min_obs` rows count. The results are NaN."""
    INVALID_DATA = 5
    """Infinity, a NaN that was not dropped, or a negative weight or penalty. Results are NaN."""
    INFEASIBLE = 6
    """No coefficients satisfy both the bounds and the constraints. The results are NaN."""
