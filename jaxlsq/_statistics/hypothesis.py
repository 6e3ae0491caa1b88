"""The result of a test, and the ways to state a hypothesis."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._host.arrays import as_array
from .._host.labels import Labels
from .._solvers.problem import static
from .distributions import adjust_pvalues, log_f_tail
from .inference import probability
from .solution import Values, is_concrete, show
from .table import long_table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FTest:
    """An F test of each problem and target. An immutable pytree.

    Attributes:
        statistic: `[...]` or `[..., k]`, like the fields below; NaN where there can be no test.
        df_num: The number of independent restrictions that the data could test.
        df_denom: The denominator's degrees of freedom.
    """

    statistic: Values
    df_num: Values
    df_denom: Values
    _most: int = static()  # bounds df_num
    _several_targets: bool = static()
    _labels: Labels = static()  # noqa: RUF009

    @property
    def log_pvalue(self) -> Values:
        """The natural logarithm of `pvalue`, which stays finite where that underflows."""
        return log_f_tail(self.statistic, self.df_num, self.df_denom, most=max(self._most, 1))

    @property
    def pvalue(self) -> Values:
        return probability(self.log_pvalue)

    @property
    def adjusted_pvalue(self) -> Values:
        """`pvalue`, adjusted for false discoveries across all problems and targets."""
        return adjust_pvalues(self.pvalue)

    def to_frame(self, backend: str | None = None) -> Any:
        """One row for each problem and target. `backend` is as in `Fit.to_frame`."""
        names = ("statistic", "df_num", "df_denom", "pvalue", "log_pvalue", "adjusted_pvalue")
        columns = {name: getattr(self, name) for name in names}
        return long_table(columns, self._labels, self._several_targets, backend)

    def __repr__(self) -> str:
        if not is_concrete(self.statistic):
            return f"FTest(statistic={self.statistic!r})"
        names = ("statistic", "df_num", "df_denom", "pvalue")
        return "FTest(\n" + "".join(f"    {show(n, getattr(self, n))},\n" for n in names) + ")"


def contrast_matrix(
    hypothesis: Any, names: Sequence[str], terms: Mapping[str, Sequence[str]]
) -> Values:
    """`[r, params]`, from a term, a name, a list of those, or the matrix itself."""
    if isinstance(hypothesis, str):
        hypothesis = [hypothesis]
    if not isinstance(hypothesis, jax.Array) and np.ndim(hypothesis) == 1:
        items = list(hypothesis)
        if items and all(isinstance(item, str) for item in items):
            columns = [j for item in items for j in positions(item, names, terms)]
            return np.eye(len(names))[columns]
    matrix = as_array("hypothesis", hypothesis)
    if matrix.ndim not in (1, 2) or matrix.shape[-1] != len(names) or not matrix.size:
        raise ValueError(
            f"hypothesis must be a term, a list of names, or contrasts of shape [r, {len(names)}] "
            f"with a column for each of {listing(names)}; got shape {matrix.shape}"
        )
    if isinstance(matrix, np.ndarray) and not (np.isreal(matrix) & np.isfinite(matrix)).all():
        raise ValueError("the contrasts in hypothesis must be real and finite")
    return matrix.reshape(-1, len(names))


def positions(name: str, names: Sequence[str], terms: Mapping[str, Sequence[str]]) -> list[int]:
    """Where a parameter, or those of a formula's term, lie among `names`."""
    spaceless = {"".join(term.split()): members for term, members in terms.items()}
    members = [name] if name in names else spaceless.get("".join(name.split()))
    if members is None:
        known = f"; the terms are {listing(list(terms))}" if terms else ""
        raise ValueError(f"no parameter is named {name!r}: they are {listing(names)}{known}")
    if any(names.count(member) > 1 for member in members):
        raise ValueError(f"several parameters are named {name!r}; rename the column")
    return [names.index(member) for member in members]


def listing(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
