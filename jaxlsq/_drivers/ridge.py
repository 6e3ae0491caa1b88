"""Choose the ridge penalty by cross-validation."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._host.arguments import Data, Layout, read
from .._host.arrays import as_array
from .._host.labels import Labels
from .._kernels.products import norm
from .._solvers.batching import targets_apart
from .._solvers.path import ridge_path
from .._solvers.problem import Drop, Problem
from .._solvers.solve import Method
from .._statistics.covariance import Kind
from .._statistics.fit import Fit
from .._statistics.path import RidgePath
from .._status import Status
from . import options
from .cov import CovOption, check_cov
from .dispatch import dispatch
from .fit import ComputeFit


def ridge_cv(
    X: Any,
    y: Any,
    penalties: Any = None,
    *,
    criterion: Literal["loo", "gcv"] = "loo",
    per_target: bool = True,
    intercept: bool = True,
    weights: Any = None,
    cov: CovOption = "classical",
    missing: Literal["drop", "flag"] | None = None,
    min_obs: int = 1,
    method: options.MethodOption = "auto",
    rcond: float | None = None,
) -> RidgePath:
    """Fit at each of the `penalties`, and keep the one that best predicts rows left out.

    The penalty is `fit`'s `ridge`, so it depends on the units of the columns. Options not listed
    here are those of `fit`; `cov` and `method` apply to the chosen fit.

    Args:
        X: `[..., n, p]`, or a frame.
        y: `[..., n]`, or `[..., n, k]` for several targets.
        penalties: `[L]` or `[..., L]`, in any order; 0 is allowed. By default, 50 that span each
            problem's squared singular values.
        criterion: `"loo"` for the exact leave-one-out error, or `"gcv"` for generalised
            cross-validation.
        per_target: Whether each target chooses its own penalty, or all share the one with the
            least sum of errors.

    Example:
        >>> path = ridge_cv([1, 2, 3, 4, 5], [1, 3, 2, 5, 3], [0.1, 1, 10, 100])
        >>> print(path.penalty, path.fit.params)
        10.0 [1.9 0.3]
    """
    if criterion not in ("loo", "gcv"):
        raise ValueError(f"criterion must be 'loo' or 'gcv', got {criterion!r}")
    data, layout = _read(X, y, weights, penalties)
    options.check_real("ridge_cv", layout)
    kind, data = check_cov(cov, data, layout, X=X, y=y)
    drop = options.check_missing(missing, data, layout)
    shared = not options.check_flag("per_target", per_target)
    own_rows = drop is Drop.ANY and layout.several_targets and data.y.shape[-1] > 1
    if shared and own_rows and penalties is None:
        raise ValueError(
            "per_target=False needs explicit penalties where targets may drop different rows, "
            "because each would get its own default grid"
        )
    path = dispatch(
        _Compute(criterion, shared, kind, weighted=weights is not None),
        data,
        layout,
        options.check_method(method),
        intercept=options.check_flag("intercept", intercept),
        drop=drop,
        min_obs=options.check_min_obs(min_obs),
        rcond=options.check_rcond(rcond),
        statistics=True,
    )
    rows = None if layout.device else data.y.shape[-1 - layout.several_targets]
    return dataclasses.replace(path, fit=path.fit.labelled(Labels.of(X, y), rows))


def _read(X: Any, y: Any, weights: Any, penalties: Any) -> tuple[Data, Layout]:
    """`read`, with the penalties travelling as `ridge`."""
    if penalties is not None:
        penalties = as_array("penalties", penalties)
        if penalties.dtype.kind == "c" or penalties.shape[-1:] in ((), (0,)):
            raise ValueError(
                f"penalties must be real with shape [L] or [..., L], got {penalties.dtype} of "
                f"shape {penalties.shape}; for a single penalty, use fit(ridge=)"
            )
        valid = isinstance(penalties, jax.Array) or ((penalties >= 0) & (penalties < np.inf)).all()
        if not valid:
            raise ValueError("penalties must be finite and not negative")
    data, layout = read(X, y, weights, None if penalties is None else 0 * penalties[..., :1])
    if data.X.ndim > 1 and data.X.shape[-1] == 0:
        raise ValueError("ridge_cv needs at least one feature to penalise")
    if isinstance(penalties, np.ndarray):  # Beyond the dtype's range, the fit no longer changes.
        penalties = np.minimum(penalties.astype(float), np.finfo(layout.dtype).max / 4)
        penalties = penalties.astype(layout.dtype)
    return data._replace(ridge=penalties), layout


@dataclasses.dataclass(frozen=True)
class _Compute:
    criterion: str
    shared: bool
    cov: Kind
    weighted: bool

    def __call__(self, problem: Problem, method: Method, several: bool, traced: bool) -> RidgePath:
        grid, path = ridge_path(problem.replace(clusters=None))
        errors = getattr(path, self.criterion)
        if self.shared:
            errors = norm(jnp.where(jnp.isnan(errors), 0, errors), -2)[..., None, :]
        penalties = grid.penalties[..., :1, :] if self.shared else grid.penalties
        penalty = _best(*jnp.broadcast_arrays(penalties, errors))

        compute = ComputeFit(self.cov, self.weighted)
        if self.shared or not several:
            fit = compute(problem.replace(ridge=penalty), method, several, traced)
        else:
            apart = targets_apart(problem).replace(ridge=penalty[..., None])
            fit = _as_targets(compute(apart, method, False, traced))

        def for_user(values: Array) -> Array:
            status = fit.status if several else fit.status[..., None]
            failed = status >= Status.TOO_FEW_ROWS.value
            failed = jnp.expand_dims(failed, range(failed.ndim, values.ndim))
            values = jnp.where(failed, jnp.nan, values)
            return values if several else values.squeeze(status.ndim - 1)

        errors = jnp.square(path.loo), jnp.square(path.gcv)
        arrays = penalty, grid.penalties, *errors, grid.df, path.intercept, path.coef
        return RidgePath(fit, *map(for_user, arrays), criterion=self.criterion)  # type: ignore[misc,arg-type]


def _best(penalties: Array, errors: Array) -> Array:
    """The largest of the penalties that have the least error; NaN if any penalty is invalid."""
    errors = jnp.where(jnp.isnan(errors), jnp.inf, errors)
    best = jnp.where(errors <= errors.min(-1, keepdims=True), penalties, 0).max(-1)
    return jnp.where(((penalties >= 0) & (penalties < jnp.inf)).all(-1), best, jnp.nan)


def _as_targets(fit: Fit) -> Fit:
    """A fit whose last batch axis is read as one of targets."""
    return dataclasses.replace(fit, coef=fit.coef.mT, _several_targets=True)
