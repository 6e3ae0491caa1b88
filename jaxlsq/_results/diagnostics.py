"""The result of `diagnose`."""

import dataclasses
from typing import Any

import numpy as np

from .._kernels import trees
from .._kernels.arrays import NumpyOrJax
from .._kernels.trees import static
from .._statistics.influence import ByRow
from .about import About, swap_targets
from .display import as_call, is_concrete, show
from .hypothesis import FTest
from .table import long_table

TESTS = ("curvature", "heteroscedasticity", "serial_correlation")


@trees.register
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Diagnostics:
    """The result of `diagnose`. An immutable pytree.

    Attributes:
        fitted: `[..., n]` or `[..., n, k]`, like the five fields below. NaN where undefined.
        residuals: `y − fitted`, unweighted.
        leverage: The diagonal of the hat matrix.
        standardised: Each weighted residual over its estimated standard deviation.
        studentised: The same, with the variance estimated from the other rows.
        cooks_distance: How far the fit would move without the row.
        vif: Variance inflation factors, shaped like `coef`; infinite for a collinear column.
        durbin_watson: `[...]` or `[..., k]`: near 2 unless neighbouring errors are correlated.
        curvature: Ramsey's RESET, which adds the squares and cubes of the fitted values.
        heteroscedasticity: Koenker's Breusch-Pagan test of the squared residuals on X.
        serial_correlation: Breusch and Godfrey's test, which adds lagged residuals.
    """

    fitted: NumpyOrJax
    residuals: NumpyOrJax
    leverage: NumpyOrJax
    standardised: NumpyOrJax
    studentised: NumpyOrJax
    cooks_distance: NumpyOrJax
    vif: NumpyOrJax
    durbin_watson: NumpyOrJax
    curvature: FTest
    heteroscedasticity: FTest
    serial_correlation: FTest
    about: About = static()  # noqa: RUF009

    def to_frame(self, backend: str | None = None) -> Any:
        """One row for each problem, target and row of data. `backend` is as in `Fit.to_frame`."""
        several = self.about.several_targets
        columns = {
            name: swap_targets(np.asarray(getattr(self, name)), several) for name in ByRow._fields
        }
        rows = "row", range(columns["fitted"].shape[-1])
        return long_table(columns, self.about, backend, rows)

    def __repr__(self) -> str:
        if not is_concrete(self.fitted):
            return f"Diagnostics(fitted={self.fitted!r})"
        axis = -1 - self.about.several_targets
        shown = {
            f"largest |{name}|" if name == "studentised" else f"largest {name}": np.fmax.reduce(
                np.abs(np.asarray(getattr(self, name))), axis, initial=np.nan
            )
            for name in ("leverage", "studentised", "cooks_distance", "vif")
        }
        shown["durbin_watson"] = self.durbin_watson
        shown |= {f"{name}.pvalue": getattr(self, name).pvalue for name in TESTS}
        return as_call(self, (show(*item) for item in shown.items()))
