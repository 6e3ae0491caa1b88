"""The result of `ridge_cv`."""

import dataclasses
from typing import Any

import jax

from .._solvers.problem import static
from .fit import Fit
from .indexing import by_label, by_position, select
from .solution import Values, describe_status, is_concrete, show
from .table import long_table


@jax.tree_util.register_dataclass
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
    """

    fit: Fit
    penalty: Values
    penalties: Values
    loo: Values
    gcv: Values
    df: Values
    intercepts: Values
    coefs: Values
    criterion: str = static()

    @property
    def status(self) -> Values:
        """That of `fit`."""
        return self.fit.status

    def __getitem__(self, index: Any) -> "RidgePath":
        """Pick problems or targets, as from a `Fit`."""
        fit, shape = self.fit, self.status.shape
        labels = fit._labels.replace(targets=fit.target_names)
        index = by_label(index, labels, len(shape), fit._several_targets)
        items = by_position(index, shape)
        arrays = {name: a for name, a in vars(self).items() if name not in ("fit", "criterion")}
        arrays = {name: select(a, items, shape) for name, a in arrays.items()}
        return RidgePath(fit.take(index), **arrays, criterion=self.criterion)

    def to_frame(self, *, backend: str | None = None) -> Any:
        """A tidy table, with one row for each problem, target and penalty."""
        columns = {"penalty": self.penalties, "df": self.df, "loo": self.loo, "gcv": self.gcv}
        steps = "step", range(self.penalties.shape[-1])
        return long_table(columns, self.fit._labels, self.fit._several_targets, backend, steps)

    def __repr__(self) -> str:
        if not is_concrete(self.penalty):
            return f"RidgePath(penalty={self.penalty!r})"
        lines = [
            show("penalty", self.penalty),
            f"criterion={self.criterion!r} over {self.penalties.shape[-1]} penalties",
            f"status={describe_status(self.status)}",
        ]
        return "RidgePath(\n" + "".join(f"    {line},\n" for line in lines) + ")"
