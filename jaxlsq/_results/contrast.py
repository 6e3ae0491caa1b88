"""The result of `Fit.contrast`."""

import dataclasses
from typing import Any, cast

import numpy as np

from .._inputs.combinations import CombinationsInput, read_combinations
from .._kernels import trees
from .._kernels.arrays import Array, NumpyOrJax, namespace
from .._kernels.trees import static
from .._runners.compiling import portable
from .._stages.solved import Solved
from .._statistics import combination, inference
from .._statistics.distributions import log_t_tail, probability
from .about import About, param_names, swap_targets
from .display import as_call, is_concrete, show
from .evaluation import stored
from .hypothesis import adjust_pvalues, check_covariance, check_level, formula_terms
from .table import long_table


@trees.register
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Contrast:
    """Linear combinations of the parameters, for each problem and target. An immutable pytree.

    One combination has the shape of `status`: `[...]` or `[..., k]`. A list or matrix of r is laid
    out like `params`: `[..., r]` or `[..., r, k]`. What is undefined is NaN.

    Attributes:
        estimate: NaN if the data do not determine it.
        df: The degrees of freedom of t, with the shape of `status`.
        names: The text of each combination; None if they were given as numbers.
    """

    estimate: NumpyOrJax
    _stderr: NumpyOrJax
    _tvalue: NumpyOrJax
    df: NumpyOrJax
    names: tuple[str, ...] | None = static()
    _is_single: bool = static()
    about: About = static()  # noqa: RUF009

    @property
    def stderr(self) -> NumpyOrJax:
        check_covariance(self.about)
        return self._stderr

    @property
    def tvalue(self) -> NumpyOrJax:
        """`estimate / stderr`."""
        check_covariance(self.about)
        return self._tvalue

    @property
    def log_pvalue(self) -> NumpyOrJax:
        """The natural logarithm of `pvalue`, which stays finite where that underflows."""
        return stored(log_t_tail(self.tvalue, self._aligned_df()))

    @property
    def pvalue(self) -> NumpyOrJax:
        """Two-sided, from Student's t, for the hypothesis that the combination is zero."""
        return stored(probability(self.log_pvalue))

    @property
    def adjusted_pvalue(self) -> NumpyOrJax:
        """`pvalue`, adjusted for false discoveries across problems and targets, by combination."""
        axes = list(range(np.ndim(self.estimate)))
        if not self._is_single:
            del axes[self._axis]
        return adjust_pvalues(self.pvalue, tuple(axes))

    def conf_int(self, level: float = 0.95) -> NumpyOrJax:
        """Confidence intervals: shaped like `estimate`, with a last axis of lower and upper."""
        level = check_level(level)
        return stored(_limits(self.estimate, self.stderr, self._aligned_df(), level=level))

    def to_frame(self, level: float = 0.95, *, backend: str | None = None) -> Any:
        """One row for each problem, target and combination. Arguments are as in `Fit.to_frame`."""
        level = check_level(level)
        host = trees.map(np.asarray, self)
        columns = {name: np.asarray(getattr(host, name)) for name in self._shown()}
        if self.about.cov is not None:
            limits = np.asarray(host.conf_int(level))
            columns |= {"lower": limits[..., 0], "upper": limits[..., 1]}
        columns = {
            name: values[..., None] if self._is_single else np.moveaxis(values, self._axis, -1)
            for name, values in columns.items()
        }
        names = self.names or range(columns["estimate"].shape[-1])
        return long_table(columns, self.about, backend, ("contrast", names))

    def __repr__(self) -> str:
        if not is_concrete(self.estimate):
            return f"Contrast(estimate={self.estimate!r})"
        lines = [show(name, getattr(self, name)) for name in self._shown()]
        if self.names is not None:
            lines.insert(0, show("names", np.array(self.names)))
        return as_call(self, lines)

    @property
    def _axis(self) -> int:
        """That of the combinations, if there is a list of them."""
        return -1 - self.about.several_targets

    def _aligned_df(self) -> Array:
        return self.df if self._is_single else namespace(self.df).expand_dims(self.df, self._axis)

    def _shown(self) -> tuple[str, ...]:
        return ("estimate",) + ("stderr", "tvalue", "pvalue") * (self.about.cov is not None)


def make_contrast(solved: Solved, about: About, given: CombinationsInput) -> Contrast:
    """`Fit.contrast`."""
    read = read_combinations("contrast", given, param_names(solved, about), formula_terms(about))
    found = _estimates(
        solved, read.matrix, read.values, is_single=read.is_single, several=about.several_targets
    )
    estimate, stderr, tvalue, df = (cast(NumpyOrJax, stored(a)) for a in found)
    return Contrast(estimate, stderr, tvalue, df, read.labels, read.is_single, about)


@portable
def _estimates(
    solved: Solved, contrasts: Array, values: Array, *, is_single: bool, several: bool
) -> list[Array]:
    dtype = solved.coef.dtype
    *each, df = combination.estimates(solved, contrasts.astype(dtype), values.astype(dtype))
    return [*(a[..., 0] if is_single else swap_targets(a, several) for a in each), df]


@portable
def _limits(estimate: Array, stderr: Array, df: Array, *, level: float) -> Array:
    return inference.limits(estimate, stderr, df, level)
