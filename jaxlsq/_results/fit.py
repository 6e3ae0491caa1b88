"""The result of `fit`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Self, cast, overload

import numpy as np

from .._inputs.combinations import CombinationsInput, members
from .._inputs.conversion import ArrayInput, RowsInput
from .._inputs.messages import listing
from .._kernels import trees
from .._kernels.arrays import Array, NumpyOrJax, is_tracer
from .._runners.compiling import portable
from .._stages.solved import Solved
from .._statistics import inference
from .._status import Status
from . import indexing, new_rows
from .about import feature_names, param_names, target_names
from .contrast import Contrast, make_contrast
from .evaluation import evaluate, stored
from .hypothesis import FTest, adjust_pvalues, check_covariance, check_level, f_test, formula_terms
from .report import Report, make_report
from .solution import Solution
from .table import long_table


@trees.register
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(Solution):
    """A batch of fitted regressions. An immutable pytree that holds no copy of the data.

    Statistics are computed each time they are read, and are NaN where they are undefined. Those
    with one value for each problem and target have the shape of `status`: `[...]` or `[..., k]`.
    """

    rows_given: Array | None  # whether they counted or not; of length 1 along axes that share it

    _SHOWN: ClassVar[tuple[str, ...]] = ("intercept", "coef", "r2", "nobs", "rank")

    # Names and indexing

    @property
    def has_intercept(self) -> bool:
        return self.solved.has_intercept

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns of X: a frame's names, or else x0, x1 and so on."""
        return feature_names(self.solved, self.about)

    @property
    def param_names(self) -> tuple[str, ...]:
        """The names that go with `params`."""
        return param_names(self.solved, self.about)

    @property
    def target_names(self) -> tuple[str, ...]:
        """The columns of y: a frame's names, or else y, or y0, y1 and so on."""
        return target_names(self.solved, self.about)

    @property
    def keys(self) -> np.ndarray | None:
        """The group or time of each entry along the last batch axis; None if they have none."""
        keys = self.about.labels.keys
        return None if keys is None else keys.values

    @overload
    def __getitem__(self, index: str | list[str]) -> Any: ...
    @overload
    def __getitem__(self, index: indexing.Index) -> Self: ...

    def __getitem__(self, index: indexing.Index) -> Any:
        """Pick problems or targets along the axes of `status`, by position, key or name.

        The name of a parameter or term, or a list of those, gives its `contrast`, unless a key or a
        target has that name too.
        """
        labels, several = self.about.labels, self.about.several_targets
        if several and indexing.is_text(index) and labels.keys is None:
            labels = labels.replace(targets=self.target_names)
        try:
            return self.take(indexing.by_label(index, labels, self.status.ndim, several))
        except LookupError as error:
            if not indexing.is_text(index):
                raise
            names, terms = self.param_names, formula_terms(self.about)
            wanted = [index] if isinstance(index, str) else index
            if unknown := [name for name in wanted if members(name, names, terms) is None]:
                reason = error.args[0] if self.status.ndim else f"nothing is named {unknown[0]!r}"
                raise KeyError(f"{reason}; the parameters are {listing(names)}") from None
        return self.contrast(index)

    def take(self, index: indexing.Positions) -> Self:
        """`self[index]` by position alone. Each axis takes an integer, slice, list or mask."""
        shape = self.solved.status.shape
        items = indexing.by_position(index, shape)
        arrays = {name: field for name, field in vars(self).items() if name != "about"}
        about = indexing.select_about(self.about, items)
        return type(self)(about=about, **indexing.select(arrays, items, shape))

    def __len__(self) -> int:
        if not (shape := self.solved.status.shape):
            raise TypeError("a single fit has no len(); only a batch does")
        return shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return map(self.take, range(len(self)))

    # Estimates

    @property
    def intercept(self) -> NumpyOrJax:
        """0 if there is none."""
        if self.solved.intercept is not None:
            return stored(self.solved.intercept)
        return evaluate(inference.intercept, self.solved)

    @property
    def params(self) -> NumpyOrJax:
        """The intercept, if there is one, then `coef`."""
        return evaluate(inference.parameters, self.solved, self.about.several_targets)

    @property
    def stderr(self) -> NumpyOrJax:
        """The standard errors of `params`."""
        return evaluate(inference.stderr, self._with_covariance(), self.about.several_targets)

    @property
    def tvalues(self) -> NumpyOrJax:
        """`params / stderr`."""
        return evaluate(inference.tvalues, self._with_covariance(), self.about.several_targets)

    @property
    def pvalues(self) -> NumpyOrJax:
        """Two-sided p-values of `tvalues`, from Student's t."""
        return evaluate(inference.pvalues, self._with_covariance(), self.about.several_targets)

    @property
    def log_pvalues(self) -> NumpyOrJax:
        """The natural logarithms of `pvalues`, which stay finite where those underflow."""
        return evaluate(inference.log_pvalues, self._with_covariance(), self.about.several_targets)

    @property
    def adjusted_pvalues(self) -> NumpyOrJax:
        """`pvalues`, adjusted for false discoveries across problems and targets, by parameter."""
        axes = list(range(self.solved.coef.ndim))
        del axes[-1 - self.about.several_targets]
        return adjust_pvalues(self.pvalues, tuple(axes))

    @property
    def covariance(self) -> NumpyOrJax:
        """The covariance matrix of `params`: `[..., P, P]`, or `[..., k, P, P]`."""
        return evaluate(inference.covariance, self._with_covariance())

    def conf_int(self, level: float = 0.95) -> NumpyOrJax:
        """Confidence intervals, shaped like `params` with a last axis of lower and upper limits."""
        solved, several = self._with_covariance(), self.about.several_targets
        return cast(NumpyOrJax, _conf_int(solved, level=check_level(level), several=several))

    # The model as a whole

    @property
    def nobs(self) -> NumpyOrJax:
        """The number of rows that counted."""
        return evaluate(inference.nobs, self.solved)

    @property
    def rss(self) -> NumpyOrJax:
        """The weighted residual sum of squares, without the penalty."""
        return stored(self.solved.rss)

    @property
    def df_resid(self) -> NumpyOrJax:
        """`nobs − rank`; under ridge, `nobs` less the trace of the hat matrix."""
        return evaluate(inference.df_resid, self.solved)

    @property
    def df_model(self) -> NumpyOrJax:
        """`rank` without the intercept; under ridge, the effective number of coefficients."""
        return evaluate(inference.df_model, self.solved)

    @property
    def sigma(self) -> NumpyOrJax:
        """The residual standard deviation, `√(rss / df_resid)`: that of a row of weight 1.

        Under `cov="known"` it is 1.
        """
        return evaluate(inference.sigma, self.solved)

    @property
    def r2(self) -> NumpyOrJax:
        """R², uncentred if there is no intercept; NaN for a constant target."""
        return evaluate(inference.r2, self.solved)

    @property
    def adjusted_r2(self) -> NumpyOrJax:
        """R², with both sums of squares divided by their degrees of freedom."""
        return evaluate(inference.adjusted_r2, self.solved)

    @property
    def fvalue(self) -> NumpyOrJax:
        """F for the hypothesis that every coefficient but the intercept is zero."""
        return self.test().statistic

    @property
    def f_pvalue(self) -> NumpyOrJax:
        """The p-value of `fvalue`."""
        return self.test().pvalue

    @property
    def log_likelihood(self) -> NumpyOrJax:
        """The Gaussian log-likelihood, with the variance at its most likely value."""
        return evaluate(inference.log_likelihood, self._with_covariance())

    @property
    def aic(self) -> NumpyOrJax:
        """`2·rank − 2·log_likelihood`."""
        return evaluate(inference.aic, self._with_covariance())

    @property
    def bic(self) -> NumpyOrJax:
        """`log(nobs)·rank − 2·log_likelihood`."""
        return evaluate(inference.bic, self._with_covariance())

    def test(self, hypothesis: CombinationsInput | None = None, value: ArrayInput = 0.0) -> FTest:
        """Wald's F test that some parameters, or combinations of them, all equal `value`.

        Args:
            hypothesis: Equations such as `"a = b = 0, c = 1"`, or anything else that `contrast`
                takes. By default, all the parameters but the intercept.
            value: A scalar, or one for each restriction. Equations take none.

        Example:
            >>> import jaxlsq
            >>> f = jaxlsq.fit([1, 2, 3, 4], [2, 4, 5, 9])
            >>> print(f"{f.test('x0', value=1).statistic:.3f}")
            8.000
        """
        return f_test(self._with_covariance(), self.about, hypothesis, value)

    def contrast(self, combination: CombinationsInput) -> Contrast:
        """Linear combinations of `params`, each with its standard error, t test and interval.

        Args:
            combination: Text such as `"a - b"`, a parameter's name, a formula's term, or a list of
                those; weights by name, such as `{"a": 1, "b": -1}`; or `[P]` or `[r, P]` that
                multiplies `params`. An equation stands for its left side less its right.

        Example:
            >>> import jaxlsq
            >>> c = jaxlsq.fit([1, 2, 3, 4], [2, 4, 5, 9]).contrast("Intercept + 2*x0")
            >>> print(f"{c.estimate:.3f} ± {c.stderr:.3f}")
            3.900 ± 0.520
        """
        return make_contrast(self.solved, self.about, combination)

    # New rows

    def predict(self, X: RowsInput) -> NumpyOrJax:
        """Fitted values `[..., m]` or `[..., m, k]` at the rows of `X` `[..., m, p]`.

        Leading axes broadcast against the batch. A 1-D `X` is one feature. A frame's columns are
        matched by name if the fit has names. So are those of a dict, of a list of records and of
        one row of a frame. A single number is one row of a single feature.
        """
        rows = new_rows.read_design(self.solved, self.about, X, takes_sparse=True)
        values = new_rows.predict(self.solved, rows, several=self.about.several_targets)
        return new_rows.where_determined(values, self.solved, self.about, X, rows)

    def predict_interval(
        self,
        X: RowsInput,
        level: float = 0.95,
        *,
        kind: new_rows.IntervalKind = "prediction",
        weights: ArrayInput = 1.0,
    ) -> NumpyOrJax:
        """Intervals with the shape of `predict(X)`, and a last axis of lower and upper limits.

        Args:
            X: As in `predict`.
            level: The share of cases that the interval should cover.
            kind: `"prediction"` covers a new observation, and `"confidence"` its mean.
            weights: The precision of the new observations: a scalar or `[..., m]`.
        """
        rows = new_rows.read_design(self.solved, self.about, X)
        precision = new_rows.read_precision(kind, weights, rows.shape[-2])
        solved, several = self._with_covariance(), self.about.several_targets
        return cast(
            NumpyOrJax,
            new_rows.limits(solved, rows, precision, level=check_level(level), several=several),
        )

    def residuals(self, X: RowsInput, y: ArrayInput | None = None) -> NumpyOrJax:
        """`y − predict(X)`, unweighted; NaN where a row is missing.

        After `ols`, pass just the frame.
        """
        rows, targets = new_rows.read_data(self.solved, self.about, X, y, takes_sparse=True)
        values = new_rows.residuals(self.solved, rows, targets, several=self.about.several_targets)
        return new_rows.where_determined(values, self.solved, self.about, X, rows)

    # Reports

    def summary(self, level: float = 0.95) -> Report:
        """A report for a terminal or a notebook: of one fit, or of the spread across a batch."""
        level = check_level(level)
        if is_tracer(self.solved.status):
            raise TypeError("a summary needs values; return the fit from the transformation first")
        fit = trees.map(np.asarray, self)
        if fit.status.size == 1:
            fit = fit.take((0,) * fit.status.ndim)
        return make_report(fit.solved, fit.about, fit.rows_given, level)

    def to_frame(self, level: float = 0.95, *, backend: str | None = None) -> Any:
        """A tidy table, with one row for each problem, target and parameter.

        An estimate that the data do not identify is NaN.

        Args:
            level: That of the confidence limits `lower` and `upper`.
            backend: `"pandas"`, `"polars"` or `"pyarrow"`. By default that of the frames that were
                fitted, or else the first of these that is installed.
        """
        level = check_level(level)
        solved = trees.map(np.asarray, self.solved)
        columns = {"estimate": evaluate(inference.estimates, solved)}
        if self.about.cov is not None:
            limits = _conf_int(solved, level=level, several=False)
            columns |= {
                "stderr": evaluate(inference.stderr, solved),
                "tvalue": evaluate(inference.tvalues, solved),
                "pvalue": evaluate(inference.pvalues, solved),
                "lower": limits[..., 0],
                "upper": limits[..., 1],
            }
        if solved.status.ndim:
            names = np.array([status.name for status in Status], object)
            columns |= {"nobs": solved.factor.nobs[..., None], "status": names[solved.status, None]}
        return long_table(columns, self.about, backend, ("term", self.param_names))

    def _with_covariance(self) -> Solved:
        """`self.solved`, for a statistic that needs the covariance."""
        check_covariance(self.about)
        return self.solved


@portable
def _conf_int(solved: Solved, *, level: float, several: bool) -> Array:
    limits = inference.conf_int(solved, level)
    return limits.swapaxes(-3, -2) if several else limits
