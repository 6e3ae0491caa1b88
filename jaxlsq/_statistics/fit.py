"""The result of `fit`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._host.arguments import read
from .._host.arrays import as_array, namespace, narrow, on_device
from .._kernels.products import einsum
from .._solvers.problem import Factor, static
from .._solvers.solve import Result
from .solution import Solution, Values, for_user, solution_fields


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(Solution):
    """A batch of fitted regressions. An immutable pytree that holds no copy of the data.

    Attributes:
        coef: `[..., p]`, or `[..., p, k]` for several targets.
        intercept: `[...]` or `[..., k]`, like the fields below; 0 if there is none.
        rank: The rank, counting the intercept; −1 if the method has no factor.
        status: A `Status` code.
        nobs: The number of rows that counted.
        rss: The weighted residual sum of squares, without the penalty.
        r2: R², uncentred if there is no intercept; NaN for a constant target.
    """

    intercept: Values
    nobs: Values
    rss: Values
    _unexplained: Values  # 1 − R²
    _residual: Values  # √rss
    _level: Values | None  # the weighted mean of y; None without an intercept
    _factor: Factor  # with axes of length 1 where problems share it
    _several_targets: bool = static()

    @classmethod
    def of(cls, result: Result, several_targets: bool) -> "Fit":
        result = for_user(result, several_targets)
        xp, has_intercept = namespace(result.coef), result.intercept is not None
        return cls(
            **solution_fields(result, several_targets, has_intercept),
            intercept=result.intercept if has_intercept else xp.zeros_like(result.rss),
            nobs=xp.broadcast_to(result.factor.nobs, result.status.shape),
            rss=result.rss,
            _unexplained=result.unexplained,
            _residual=result.residual,
            _level=result.level,
            _factor=result.factor._replace(rank=None, cond=None, nobs=None),  # type: ignore[arg-type]
            _several_targets=several_targets,
        )

    @property
    def r2(self) -> Values:
        """R², uncentred if there is no intercept; NaN for a constant target."""
        return 1 - self._unexplained

    @property
    def params(self) -> Values:
        """The intercept, if there is one, then `coef`."""
        if self._level is None:
            return self.coef
        xp, axis = namespace(self.coef), -1 - self._several_targets
        return xp.concatenate([xp.expand_dims(self.intercept, axis), self.coef], axis)

    def predict(self, X: Any) -> Values:
        """Fitted values `[..., m]` or `[..., m, k]` at the rows of `X` `[..., m, p]`.

        Leading axes broadcast against the batch. A 1-D `X` is one feature.
        """
        variation = self._variation(X)
        return _lift(self._level_by_row(), variation.ndim) + variation

    def residuals(self, X: Any, y: Any) -> Values:
        """`y − predict(X)`, unweighted; NaN where a row is missing."""
        data, layout = read(X, y)
        if layout.several_targets != self._several_targets:
            expected = "[..., n, k]" if self._several_targets else "[..., n]"
            raise ValueError(f"y must be {expected}, as it was in the fit; got {data.y.shape}")
        variation = self._variation(data.X)
        y = self._like_results("y", data.y, -1 - self._several_targets)
        axes = max(y.ndim, variation.ndim)
        return (_lift(y, axes) - _lift(self._level_by_row(), axes)) - _lift(variation, axes)

    def _shown(self) -> tuple[str, ...]:
        return ("intercept", "coef", "r2", "nobs", "rank")

    def _like_results(self, name: str, array: Any, row_axis: int) -> Values:
        dtype = self.coef.dtype
        if array.dtype.kind == "c":
            raise TypeError(f"{name} must be real, got dtype {array.dtype}")
        if on_device(self.coef, array):
            dtype = jax.dtypes.canonicalize_dtype(dtype)
            return jax.numpy.asarray(narrow(name, array, dtype, row_axis), dtype)
        return array.astype(np.result_type(array.dtype, dtype), copy=False)

    def _level_by_row(self) -> Values:
        level = self.intercept if self._level is None else self._level
        return namespace(level).expand_dims(level, -1 - self._several_targets)

    def _variation(self, X: Any) -> Values:
        """The fitted values less the mean of y: from centred columns, so that no digits cancel."""
        p = self.coef.shape[-1 - self._several_targets]
        X = np.zeros((1, 0), bool) if X is None else as_array("X", X)
        given, X = X.shape, X[:, None] if X.ndim == 1 else X
        if X.shape[-1:] != (p,):
            raise ValueError(
                f"X must have shape [..., m, {p}], got {given}. For a single row, pass X[None]."
            )
        X = self._like_results("X", X, -2)
        coef, shift, offset = self.coef, self._factor.shift, self._factor.offset
        if self._several_targets:
            X, coef = X[..., None, :, :], coef.mT
        axes = max(X.ndim, coef.ndim + 1)
        X, coef = _lift(X, axes), _lift(coef, axes - 1)
        contract = einsum if on_device(X) else np.einsum
        if shift is None or offset is None:
            fitted = contract("...mp,...p->...m", X, coef)
        else:
            fitted = contract("...mp,...p->...m", X - _lift(shift[..., None, :], axes), coef)
            fitted -= (_lift(offset, axes - 1) * coef).sum(-1, keepdims=True)
        return fitted.mT if self._several_targets else fitted


def _lift(array: Values, axes: int) -> Values:
    return array[(None,) * (axes - array.ndim)]
