"""The result of `ridge_cv`."""

import dataclasses
from typing import Any

from .._kernels import trees
from .._kernels.arrays import NumpyOrJax
from .._kernels.trees import static
from .display import as_call, is_concrete, show, show_status
from .fit import Fit
from .indexing import Index, by_label, by_position, select
from .table import long_table


@trees.register
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RidgePath:
    """Ridge fits at L penalties, and the best of them. An immutable pytree.

    Every array leads with the axes of `status`: the batch's, then any of targets. Only `fit` has
    derivatives, and they hold the chosen penalty fixed.

    Attributes:
        fit: The `Fit` at `penalty`.
        penalty: `[...]`: the one with the least error, by the `criterion`.
        penalties: `[..., L]`, like the four below.
        loo: The mean of `wᵢ·eᵢ²`, where eᵢ is the error at row i of the fit made without that row.
        gcv: Generalised cross-validation, `nobs·rss / (nobs − df)²`.
        df: The trace of the hat matrix, in which an intercept counts as 1.
        intercepts: The intercept at each penalty; 0 if there is none.
        coefs: `[..., L, p]`.
        criterion: `"loo"` or `"gcv"`.
        loo_residuals: `[..., L, n]`: each eᵢ, as y less its prediction, and NaN in a dropped row.
            None unless it was asked for.
    """

    fit: Fit
    penalty: NumpyOrJax
    penalties: NumpyOrJax
    loo: NumpyOrJax
    gcv: NumpyOrJax
    df: NumpyOrJax
    intercepts: NumpyOrJax
    coefs: NumpyOrJax
    criterion: str = static()
    loo_residuals: NumpyOrJax | None = None

    @property
    def status(self) -> NumpyOrJax:
        """That of `fit`."""
        return self.fit.status

    def __getitem__(self, index: Index) -> RidgePath:
        """Pick problems or targets, as from a `Fit`."""
        fit, shape = self.fit, self.status.shape
        labels = fit.about.labels.replace(targets=fit.target_names)
        positions = by_label(index, labels, len(shape), fit.about.several_targets)
        arrays = {name: a for name, a in vars(self).items() if name not in ("fit", "criterion")}
        arrays = select(arrays, by_position(positions, shape), shape)
        return RidgePath(fit.take(positions), **arrays, criterion=self.criterion)

    def to_frame(self, *, backend: str | None = None) -> Any:
        """A tidy table, with one row for each problem, target and penalty."""
        columns = {"penalty": self.penalties, "df": self.df, "loo": self.loo, "gcv": self.gcv}
        steps = "step", range(self.penalties.shape[-1])
        return long_table(columns, self.fit.about, backend, steps)

    def __repr__(self) -> str:
        if not is_concrete(self.penalty):
            return f"RidgePath(penalty={self.penalty!r})"
        lines = [
            show("penalty", self.penalty),
            f"criterion={self.criterion!r} over {self.penalties.shape[-1]} penalties",
            show_status(self.status),
        ]
        return as_call(self, lines)
