"""The result of a test."""

import dataclasses
import numbers
from typing import Any, cast

import numpy as np

from .._inputs.combinations import Combinations, CombinationsInput, Terms, read_combinations
from .._inputs.conversion import ArrayInput, as_array
from .._kernels import trees
from .._kernels.arrays import Array, NumpyOrJax, is_jax, namespace, nonzero
from .._kernels.trees import static
from .._runners.compiling import portable
from .._stages.solved import Solved
from .._statistics import wald
from .._statistics.distributions import benjamini_hochberg, log_f_tail, probability
from .about import About, param_names
from .display import as_call, is_concrete, show
from .table import long_table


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


def f_test(
    solved: Solved, about: About, hypothesis: CombinationsInput | None, value: ArrayInput
) -> FTest:
    """`Fit.test`."""
    names = param_names(solved, about)
    if hypothesis is None and isinstance(value, int | float) and value == 0:
        return FTest(*_overall_f(solved), len(names), about)
    if hypothesis is None:
        hypothesis = np.eye(len(names))[int(solved.has_intercept) :]
    read = read_combinations("hypothesis", hypothesis, names, formula_terms(about))
    values, count = as_array("value", value), len(read.matrix)
    if values.shape not in ((), (count,)):
        raise ValueError(f"value must be a scalar or have shape {(count,)}, got {values.shape}")
    has_value = is_jax(values) or values.any()
    if read.has_equation and has_value:
        raise ValueError("an equation has its own right side, so give no value beside it")
    if read.values.any() and not has_value:
        _check_consistent(read)
    statistic, df_num, df_denom = (
        cast(NumpyOrJax, a) for a in _contrast_f(solved, read.matrix, read.values, values)
    )
    return FTest(statistic, df_num, df_denom, count, about)


_overall_f = portable(wald.overall_f)


@portable
def _contrast_f(solved: Solved, contrasts: Array, own: Array, given: Array) -> wald.FStatistic:
    """The values are those in the text of the hypothesis, plus those that were `given` apart."""
    dtype = solved.coef.dtype
    values = own.astype(dtype) + namespace(given).broadcast_to(given.astype(dtype), own.shape)
    return wald.contrast_f(solved, contrasts.astype(dtype), values)


def _check_consistent(read: Combinations) -> None:
    # Scaling keeps the units of the parameters, and of the values, out of the ranks.
    both = np.column_stack([read.matrix, read.values])
    for axis in (0, 1):
        both = both / nonzero(np.abs(both).max(axis, keepdims=True))
    if np.linalg.matrix_rank(both) > np.linalg.matrix_rank(both[:, :-1]):
        raise ValueError("the equations in hypothesis contradict one another")


def formula_terms(about: About) -> Terms:
    return {} if about.labels.formula is None else about.labels.formula.terms


def check_covariance(about: About) -> None:
    if about.cov is None:
        raise ValueError("this fit was made with cov=None; fit again with cov='classical'")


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
