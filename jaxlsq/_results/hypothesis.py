"""The result of a test, and the ways to state a hypothesis."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from .._inputs.conversion import ArrayInput, as_array
from .._inputs.messages import listing
from .._kernels import trees
from .._kernels.arrays import Array, NumpyOrJax, is_jax, is_jax_array, namespace
from .._kernels.trees import static
from .._runners.compiling import portable
from .._stages.solved import Solved
from .._statistics import wald
from .._statistics.distributions import benjamini_hochberg, log_f_tail, probability
from .about import About, param_names
from .display import as_call, is_concrete, show
from .table import long_table

# A formula's term, a parameter's name, a list of those, or a matrix of contrasts.
type Hypothesis = str | Sequence[str] | ArrayInput


@trees.register
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FTest:
    """An F test of each problem and target. An immutable pytree.

    Attributes:
        statistic: `[...]` or `[..., k]`, like the fields below; NaN where there can be no test.
        df_num: The number of independent restrictions that the data could test.
        df_denom: The denominator's degrees of freedom.
    """

    statistic: NumpyOrJax
    df_num: NumpyOrJax
    df_denom: NumpyOrJax
    most_restrictions: int = static()  # bounds df_num
    about: About = static()  # noqa: RUF009

    @property
    def log_pvalue(self) -> NumpyOrJax:
        """The natural logarithm of `pvalue`, which stays finite where that underflows."""
        most = max(self.most_restrictions, 1)
        return cast(NumpyOrJax, log_f_tail(self.statistic, self.df_num, self.df_denom, most=most))

    @property
    def pvalue(self) -> NumpyOrJax:
        return cast(NumpyOrJax, probability(self.log_pvalue))

    @property
    def adjusted_pvalue(self) -> NumpyOrJax:
        """`pvalue`, adjusted for false discoveries across all problems and targets."""
        return adjust_pvalues(self.pvalue)

    def to_frame(self, backend: str | None = None) -> Any:
        """One row for each problem and target. `backend` is as in `Fit.to_frame`."""
        names = ("statistic", "df_num", "df_denom", "pvalue", "log_pvalue", "adjusted_pvalue")
        columns = {name: getattr(self, name) for name in names}
        return long_table(columns, self.about, backend)

    def __repr__(self) -> str:
        if not is_concrete(self.statistic):
            return f"FTest(statistic={self.statistic!r})"
        names = ("statistic", "df_num", "df_denom", "pvalue")
        return as_call(self, (show(name, getattr(self, name)) for name in names))


def f_test(solved: Solved, about: About, hypothesis: Hypothesis | None, value: ArrayInput) -> FTest:
    """`Fit.test`."""
    names = param_names(solved, about)
    if hypothesis is None and isinstance(value, int | float) and value == 0:
        return FTest(*_overall_f(solved), len(names), about)
    if hypothesis is None:
        hypothesis = np.eye(len(names))[int(solved.has_intercept) :]
    terms = {} if about.labels.formula is None else about.labels.formula.terms
    contrasts, values = _read_contrasts(hypothesis, names, terms), as_array("value", value)
    count = contrasts.size // len(names)
    if values.shape not in ((), (count,)):
        raise ValueError(f"value must be a scalar or have shape {(count,)}, got {values.shape}")
    statistic, df_num, df_denom = (
        cast(NumpyOrJax, a) for a in _contrast_f(solved, contrasts, values)
    )
    return FTest(statistic, df_num, df_denom, count, about)


_overall_f = portable(wald.overall_f)


@portable
def _contrast_f(solved: Solved, contrasts: Array, values: Array) -> wald.FStatistic:
    dtype = solved.coef.dtype
    contrasts = contrasts.reshape(-1, contrasts.shape[-1]).astype(dtype)
    values = namespace(values).broadcast_to(values.astype(dtype), len(contrasts))
    return wald.contrast_f(solved, contrasts, values)


def _read_contrasts(
    hypothesis: Any, names: Sequence[str], terms: Mapping[str, Sequence[str]]
) -> Array:
    """`[r, P]` or `[P]`, from a term, a name, a list of those, or the matrix itself."""
    if isinstance(hypothesis, str):
        hypothesis = [hypothesis]
    if not is_jax_array(hypothesis) and np.ndim(hypothesis) == 1:
        items = list(hypothesis)
        if items and all(isinstance(item, str) for item in items):
            columns = [j for item in items for j in positions(item, names, terms)]
            identity: np.ndarray = np.eye(len(names))
            return identity[columns]
    matrix = as_array("hypothesis", hypothesis)
    if matrix.ndim not in (1, 2) or matrix.shape[-1] != len(names) or not matrix.size:
        raise ValueError(
            f"hypothesis must be a term, a list of names, or contrasts of shape [r, {len(names)}] "
            f"with a column for each of {listing(names)}; got shape {matrix.shape}"
        )
    if isinstance(matrix, np.ndarray) and not (np.isreal(matrix) & np.isfinite(matrix)).all():
        raise ValueError("the contrasts in hypothesis must be real and finite")
    return matrix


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


def check_level(level: object) -> float:
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise ValueError(
            f"level must be a Python number between 0 and 1, as in 0.95; got {level!r}"
        )
    return float(level)


def adjust_pvalues(pvalues: ArrayInput, axis: int | tuple[int, ...] | None = None) -> NumpyOrJax:
    """Benjamini and Hochberg's adjusted p-values. NaN stays NaN, and does not count as a test.

    Calling those under q discoveries keeps the expected share of false ones under q.

    Args:
        pvalues: An array of any shape.
        axis: The axes along which tests form one family; by default all.

    Example:
        >>> adjust_pvalues([0.01, float("nan"), 0.04, 0.03])
        array([0.03,  nan, 0.04, 0.04])
    """
    p = as_array("pvalues", pvalues)
    if not is_jax(p) and ((p < 0) | (p > 1)).any():
        raise ValueError("pvalues must lie between 0 and 1, or be NaN")
    axes = np.lib.array_utils.normalize_axis_tuple(range(p.ndim) if axis is None else axis, p.ndim)
    return cast(NumpyOrJax, benjamini_hochberg(p, axes=axes))
