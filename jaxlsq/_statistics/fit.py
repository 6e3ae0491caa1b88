"""The result of `fit`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import jax
import numpy as np

from .._host.arguments import read
from .._host.arrays import as_array, namespace, narrow, on_device
from .._host.frames import check_indexes, to_numbers
from .._host.labels import NO_LABELS, Labels
from .._kernels.products import einsum
from .._solvers.problem import Factor, static
from .._solvers.solve import Result
from .._status import Status
from . import indexing, inference
from .covariance import Spread
from .distributions import adjust_pvalues, check_level
from .hypothesis import FTest, contrast_matrix
from .portable import lift
from .solution import Solution, Values, for_user, solution_fields
from .summary import Summary, summarise
from .table import long_table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(Solution):
    """A batch of fitted regressions. An immutable pytree that holds no copy of the data.

    Statistics are computed each time they are read, and are NaN where they are undefined.

    Attributes:
        coef: `[..., p]`, or `[..., p, k]` for several targets.
        intercept: `[...]` or `[..., k]`, like the fields below; 0 if there is none.
        rank: The rank, counting the intercept; −1 if the method has no factor.
        status: A `Status` code.
        nobs: The number of rows that counted.
        rss: The weighted residual sum of squares, without the penalty.
    """

    intercept: Values
    nobs: Values
    rss: Values
    _unexplained: Values  # 1 − R²
    _residual: Values  # √rss
    _level: Values | None  # the weighted mean of y; None without an intercept
    # From here on, arrays have axes of length 1 where problems share them.
    _factor: Factor
    _spread: Spread | None  # None for the classical covariance
    _ridge: Values | None  # [..., p] or [..., 1]
    _log_weights: Values | None  # Σ log w over the rows that counted; None without weights
    _rows: Values | None  # how many rows were given, whether they counted or not
    _several_targets: bool = static()
    _cov: str | None = static()  # the covariance's name in a summary
    _labels: Labels = static()  # noqa: RUF009

    # Every array leads with the axes of `status`, but for these, whose last two are swapped.
    _TARGETS_LAST: ClassVar[tuple[str, ...]] = ("coef",)
    _METHOD: ClassVar[str | None] = None  # what a summary calls a subclass's method

    @classmethod
    def of(
        cls,
        result: Result,
        several_targets: bool,
        *,
        cov: object = "classical",
        spread: Spread | None = None,
        ridge: Values | None = None,
        log_weights: Values | None = None,
        **fields: Any,
    ) -> Self:
        """Build a fit. All but a subclass's `fields` have a target axis, as `result` does."""
        axis = result.status.ndim - 1
        if not several_targets:
            extras = spread, ridge, log_weights
            spread, ridge, log_weights = jax.tree.map(lambda a: a.squeeze(axis), extras)
        result = for_user(result, several_targets)
        xp, has_intercept = namespace(result.coef), result.intercept is not None
        factor = result.factor._replace(rank=None, cond=None, nobs=None)  # type: ignore[arg-type]
        return cls(
            **solution_fields(result, several_targets, has_intercept),
            intercept=result.intercept if has_intercept else xp.zeros_like(result.rss),
            nobs=xp.broadcast_to(result.factor.nobs, result.status.shape),
            rss=result.rss,
            _unexplained=result.unexplained,
            _residual=result.residual,
            _level=result.level,
            _factor=factor._replace(root=None, unit=None) if cov is None else factor,
            _spread=spread,
            _ridge=ridge,
            _log_weights=log_weights,
            _rows=None,
            _several_targets=several_targets,
            _cov=None if cov is None else str(cov),
            _labels=NO_LABELS,
            **fields,
        )

    def labelled(self, labels: Labels, rows: Values | None = None) -> Self:
        """This fit with names, and with how many `rows` were given, to all problems or to each."""
        if isinstance(rows, int):
            rows = namespace(self.status).full((1,) * self.status.ndim, rows, np.int32)
        copy = object.__new__(type(self))  # Several times faster than `dataclasses.replace`.
        copy.__dict__.update(
            self.__dict__, _labels=labels, _rows=self._rows if rows is None else rows
        )
        return copy

    # Names and indexing

    @property
    def has_intercept(self) -> bool:
        return self._level is not None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns of X: a frame's names, or else x0, x1 and so on."""
        p = self.coef.shape[-1 - self._several_targets]
        return self._labels.features or tuple(f"x{j}" for j in range(p))

    @property
    def param_names(self) -> tuple[str, ...]:
        """The names that go with `params`."""
        return ("Intercept",) * self.has_intercept + self.feature_names

    @property
    def target_names(self) -> tuple[str, ...]:
        """The columns of y: a frame's names, or else y, or y0, y1 and so on."""
        if self._labels.targets or not self._several_targets:
            return self._labels.targets or ("y",)
        return tuple(f"y{j}" for j in range(self.status.shape[-1]))

    @property
    def keys(self) -> np.ndarray | None:
        """The group or time of each entry along the last batch axis; None if they have none."""
        return None if self._labels.keys is None else self._labels.keys.values

    def __getitem__(self, index: Any) -> Self:
        """Pick problems or targets along the axes of `status`, by position, key or name."""
        labels = self._labels
        if self._several_targets and labels.targets is None and labels.keys is None:
            labels = labels.replace(targets=self.target_names) if isinstance(index, str) else labels
        return self.take(indexing.by_label(index, labels, self.status.ndim, self._several_targets))

    def take(self, index: Any) -> Self:
        """`self[index]` by position alone. Each axis takes an integer, slice, list or mask."""
        shape, several, labels = self.status.shape, self._several_targets, self._labels
        items = indexing.by_position(index, shape)
        kept = [isinstance(item, slice) or np.ndim(item) > 0 for item in items]
        traced = [isinstance(item, jax.core.Tracer) for item in items]
        if labels.keys is not None:
            at = -1 - several
            known = kept[at] and not traced[at]
            labels = labels.replace(keys=labels.keys.take(items[at]) if known else None)
        if several and labels.targets is not None:
            names = () if traced[-1] else np.atleast_1d(np.array(labels.targets, object)[items[-1]])
            labels = labels.replace(targets=tuple(names) or None)

        def swapped(fit: Self) -> Self:
            names = fit._TARGETS_LAST if fit._several_targets else ()
            return dataclasses.replace(fit, **{name: getattr(fit, name).mT for name in names})

        picked = jax.tree.map(lambda a: indexing.select(a, items, shape), swapped(self))
        several = several and kept[-1]
        return swapped(dataclasses.replace(picked, _several_targets=several, _labels=labels))

    def __len__(self) -> int:
        return len(self.status[...])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return map(self.take, range(len(self)))

    # Estimates

    @property
    def params(self) -> Values:
        """The intercept, if there is one, then `coef`."""
        if self._level is None:
            return self.coef
        xp, axis = namespace(self.coef), -1 - self._several_targets
        return xp.concatenate([xp.expand_dims(self.intercept, axis), self.coef], axis)

    @property
    def stderr(self) -> Values:
        """The standard errors of `params`."""
        return self._like_params(inference.stderr(self._with_covariance()))

    @property
    def tvalues(self) -> Values:
        """`params / stderr`."""
        return self._like_params(inference.tvalues(self._with_covariance()))

    @property
    def pvalues(self) -> Values:
        """Two-sided p-values of `tvalues`, from Student's t."""
        return inference.probability(self.log_pvalues)

    @property
    def log_pvalues(self) -> Values:
        """The natural logarithms of `pvalues`, which stay finite where those underflow."""
        return self._like_params(inference.log_pvalues(self._with_covariance()))

    @property
    def adjusted_pvalues(self) -> Values:
        """`pvalues`, adjusted for false discoveries across problems and targets, by parameter."""
        axes = list(range(self.coef.ndim))
        del axes[-1 - self._several_targets]
        return adjust_pvalues(self.pvalues, tuple(axes))

    @property
    def covariance(self) -> Values:
        """The covariance matrix of `params`: `[..., P, P]`, or `[..., k, P, P]`."""
        return inference.covariance(self._with_covariance())

    def conf_int(self, level: float = 0.95) -> Values:
        """Confidence intervals, shaped like `params` with a last axis of lower and upper limits."""
        limits = inference.conf_int(self._with_covariance(), level=check_level(level))
        return limits.swapaxes(-3, -2) if self._several_targets else limits

    # The model as a whole

    @property
    def df_resid(self) -> Values:
        """`nobs − rank`; under ridge, `nobs` less the trace of the hat matrix."""
        return inference.df_resid(self)

    @property
    def df_model(self) -> Values:
        """`rank` without the intercept; under ridge, the effective number of coefficients."""
        return inference.df_used(self) - int(self.has_intercept)

    @property
    def sigma(self) -> Values:
        """The residual standard deviation, `√(rss / df_resid)`: that of a row of weight 1."""
        return inference.sigma(self)

    @property
    def r2(self) -> Values:
        """R², uncentred if there is no intercept; NaN for a constant target."""
        return 1 - self._unexplained

    @property
    def adjusted_r2(self) -> Values:
        """R², with both sums of squares divided by their degrees of freedom."""
        return inference.adjusted_r2(self)

    @property
    def fvalue(self) -> Values:
        """F for the hypothesis that every coefficient but the intercept is zero."""
        return self.test().statistic

    @property
    def f_pvalue(self) -> Values:
        """The p-value of `fvalue`."""
        return self.test().pvalue

    @property
    def log_likelihood(self) -> Values:
        """The Gaussian log-likelihood, with the variance at its most likely value."""
        return inference.log_likelihood(self._with_covariance())

    @property
    def aic(self) -> Values:
        """`2·rank − 2·log_likelihood`."""
        return 2 * inference.df_used(self) - 2 * self.log_likelihood

    @property
    def bic(self) -> Values:
        """`log(nobs)·rank − 2·log_likelihood`."""
        xp = namespace(self.rss)
        cost = xp.log(xp.maximum(self.nobs, 1).astype(self.rss.dtype))
        return cost * inference.df_used(self) - 2 * self.log_likelihood

    def test(self, hypothesis: Any = None, value: Any = 0.0) -> FTest:
        """Wald's F test that some parameters, or combinations of them, all equal `value`.

        Args:
            hypothesis: A formula's term, a parameter's name, a list of those, or a contrast matrix
                `[r, P]` that multiplies `params`. By default, all but the intercept.
            value: A scalar, or one for each restriction.

        Example:
            >>> import jaxlsq
            >>> f = jaxlsq.fit([1, 2, 3, 4], [2, 4, 5, 9])
            >>> print(f"{f.test('x0', value=1).statistic:.3f}")
            8.000
        """
        fit, names = self._with_covariance(), self.param_names
        if hypothesis is None and isinstance(value, int | float) and value == 0:
            (statistic, count), most = inference.overall_f(fit), len(names)
        else:
            terms = {} if self._labels.formula is None else self._labels.formula.terms
            slopes = np.eye(len(names))[int(self.has_intercept) :] if hypothesis is None else None
            matrix = contrast_matrix(hypothesis if slopes is None else slopes, names, terms)
            value, most = as_array("value", value), len(matrix)
            if value.shape not in ((), (most,)):
                raise ValueError(
                    f"value must be a scalar or have shape {(most,)}, got {value.shape}"
                )
            matrix, value = (a.astype(self.rss.dtype) for a in (matrix, value))
            statistic, count = inference.wald(fit, matrix, value + np.zeros(most, value.dtype))
        df = inference.df_tests(fit)
        return FTest(statistic, count, df, most, self._several_targets, self._labels)

    # New rows

    def predict(self, X: Any) -> Values:
        """Fitted values `[..., m]` or `[..., m, k]` at the rows of `X` `[..., m, p]`.

        Leading axes broadcast against the batch. A 1-D `X` is one feature. A frame's columns are
        matched by name if the fit has names.
        """
        return self._predict(self._design(X))

    def predict_interval(
        self,
        X: Any,
        level: float = 0.95,
        *,
        kind: Literal["prediction", "confidence"] = "prediction",
        weights: Any = 1.0,
    ) -> Values:
        """Intervals with the shape of `predict(X)`, and a last axis of lower and upper limits.

        Args:
            X: As in `predict`.
            level: The share of cases that the interval should cover.
            kind: `"prediction"` covers a new observation, and `"confidence"` its mean.
            weights: The precision of the new observations: a scalar or `[..., m]`.
        """
        if kind not in ("prediction", "confidence"):
            raise ValueError(f"kind must be 'prediction' or 'confidence', got {kind!r}")
        X, several = self._design(X), self._several_targets
        fitted = self._predict(X)
        w = as_array("weights", weights if kind == "prediction" else np.inf).astype(fitted.dtype)
        if w.shape[-1:] not in ((), X.shape[-2:-1]):
            raise ValueError(f"weights must be a scalar or [..., {X.shape[-2]}], got {w.shape}")
        if several:
            X, fitted, w = X[..., None, :, :], fitted.mT, w[..., None, :] if w.ndim else w
        X, w = lift(X, fitted.ndim + 1), lift(w, fitted.ndim)
        fit = self._with_covariance()
        limits = inference.predict_interval(fit, X, fitted, w, level=check_level(level))
        return limits.swapaxes(-3, -2) if several else limits

    def residuals(self, X: Any, y: Any = None) -> Values:
        """`y − predict(X)`, unweighted; NaN where a row is missing.

        After `ols`, pass just the frame.
        """
        X, y = self._data(X, y)
        variation = self._variation(X)
        axes = max(y.ndim, variation.ndim)
        return (lift(y, axes) - lift(self._level_by_row(), axes)) - lift(variation, axes)

    # Reports

    def summary(self, level: float = 0.95) -> Summary:
        """A report for a terminal or a notebook: of one fit, or of the spread across a batch."""
        return summarise(self, check_level(level))

    def to_frame(self, level: float = 0.95, *, backend: str | None = None) -> Any:
        """A tidy table, with one row for each problem, target and parameter.

        Args:
            level: That of the confidence limits `lower` and `upper`.
            backend: `"pandas"`, `"polars"` or `"pyarrow"`. By default that of the frames that were
                fitted, or else the first of these that is installed.
        """
        columns = {"estimate": inference.parameters(self)}
        if self._cov is not None:
            limits = inference.conf_int(self, level=check_level(level))
            columns |= {
                "stderr": inference.stderr(self),
                "tvalue": inference.tvalues(self),
                "pvalue": inference.probability(inference.log_pvalues(self)),
                "lower": limits[..., 0],
                "upper": limits[..., 1],
            }
        if self.status.ndim:
            names = np.array([status.name for status in Status], object)
            columns |= {
                "nobs": self.nobs[..., None],
                "status": names[np.asarray(self.status), None],
            }
        terms = "term", self.param_names
        return long_table(columns, self._labels, self._several_targets, backend, terms)

    def _shown(self) -> tuple[str, ...]:
        return ("intercept", "coef", "r2", "nobs", "rank")

    def _with_covariance(self) -> Self:
        if self._cov is None:
            raise ValueError("this fit was made with cov=None; fit again with cov='classical'")
        return self

    def _like_params(self, values: Values) -> Values:
        return values.mT if self._several_targets else values

    def _like_results(self, name: str, array: Any, row_axis: int) -> Values:
        dtype = self.coef.dtype
        if array.dtype.kind == "c":
            raise TypeError(f"{name} must be real, got dtype {array.dtype}")
        if on_device(self.coef, array):
            dtype = jax.dtypes.canonicalize_dtype(dtype)
            return jax.numpy.asarray(narrow(name, array, dtype, row_axis), dtype)
        return array.astype(np.result_type(array.dtype, dtype), copy=False)

    def _design(self, X: Any) -> Values:
        """New rows as an array `[..., m, p]`: a frame by its formula, or by its columns' names."""
        p = self.coef.shape[-1 - self._several_targets]
        X = np.zeros((1, 0), bool) if X is None else self._features(X)
        given, X = X.shape, X[:, None] if X.ndim == 1 else X
        if X.shape[-1:] != (p,):
            raise ValueError(
                f"X must have shape [..., m, {p}], got {given}. For a single row, pass X[None]."
            )
        return self._like_results("X", X, -2)

    def _features(self, X: Any) -> Values:
        if self._labels.formula is not None and not isinstance(X, np.ndarray | jax.Array):
            return self._labels.formula.design(X)
        named = to_numbers("X", X, self._labels.features)
        return as_array("X", X) if named is None else named

    def _data(self, X: Any, y: Any) -> tuple[Values, Values]:
        """Rows and their targets, as arrays."""
        several, formula = self._several_targets, self._labels.formula
        if y is None and formula is None:
            raise TypeError("y is needed, unless the fit was made by ols")
        check_indexes(X=X, y=y)
        if y is None and formula is not None:
            y = formula.response(X, self.target_names)
            y = y if several else y[:, 0]
        elif several and (named := to_numbers("y", y, self._labels.targets)) is not None:
            y = named
        data, layout = read(None if X is None else self._features(X), y)
        if layout.several_targets != several:
            expected = "[..., n, k]" if several else "[..., n]"
            raise ValueError(f"y must be {expected}, as it was in the fit; got {data.y.shape}")
        return self._design(data.X), self._like_results("y", data.y, -1 - several)

    def _predict(self, X: Values) -> Values:
        variation = self._variation(X)
        return lift(self._level_by_row(), variation.ndim) + variation

    def _level_by_row(self) -> Values:
        level = self.intercept if self._level is None else self._level
        return namespace(level).expand_dims(level, -1 - self._several_targets)

    def _variation(self, X: Values) -> Values:
        """The fitted values less the mean of y: from centred columns, so that no digits cancel."""
        coef, shift, offset = self.coef, self._factor.shift, self._factor.offset
        if self._several_targets:
            X, coef = X[..., None, :, :], coef.mT
        axes = max(X.ndim, coef.ndim + 1)
        X, coef = lift(X, axes), lift(coef, axes - 1)
        contract = einsum if on_device(X) else np.einsum
        if shift is None or offset is None:
            fitted = contract("...mp,...p->...m", X, coef)
        else:
            fitted = contract("...mp,...p->...m", X - lift(shift[..., None, :], axes), coef)
            fitted -= (lift(offset, axes - 1) * coef).sum(-1, keepdims=True)
        return fitted.mT if self._several_targets else fitted
