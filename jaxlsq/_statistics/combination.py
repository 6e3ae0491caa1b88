"""Estimates and standard errors of linear combinations of the parameters, each taken alone.

For a row l, the estimate is `l·params − value`, and its variance is `scale² wᵀ meat w`, with w the
whitened row. The covariance matrix is never formed: `lᵀVl` would cancel for correlated parameters.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, constant, finite, is_jax, lift, namespace, only, variation
from .._kernels.products import dot, norm
from .._stages.solved import Solved
from .._stages.spec import DEFAULT_RCOND_IN_EPS
from . import inference
from .undefined import product
from .wald import Restrictions, restrictions, size_on_face
from .whitening import identified, inestimable


class Estimates(NamedTuple):
    """NaN where they are undefined."""

    estimate: Array  # [..., r]
    stderr: Array  # [..., r]
    tvalue: Array  # [..., r]
    df: Array  # [...]


def estimates(solved: Solved, contrasts: Array, values: Array) -> Estimates:
    """Those of `contrasts` `[r, P]` `@ params − values` `[r]`."""
    rows = restrictions(solved, contrasts, values)
    L = lift(contrasts, rows.whitened.ndim)
    is_lone = (L != 0).sum(-1) == 1
    is_known = _is_estimable(solved, L, rows) & ~solved.failed[..., None]

    # The stored intercept has digits that `mean(y) − mean(X)·coef` would lose.
    direct = dot(L, finite(inference.parameters(solved))[..., None, :]) - lift(values, L.ndim - 1)
    estimate = only(is_lone, direct, rows.gap)

    W, varies = rows.whitened, namespace(L).ones_like(is_lone)
    has_error = is_known
    if solved.face is not None:
        # What the side conditions fix is left with only rounding. As for a parameter, its standard
        # error is 0 if constraints fix it, and NaN if it rests on a coefficient that is held.
        length = constant(norm(W))
        cutoff = DEFAULT_RCOND_IN_EPS * np.finfo(W.dtype).eps
        varies = length > cutoff * size_on_face(solved, contrasts, length[..., None])[..., 0]
        W = only(varies[..., None], W, 0)
        has_error = is_known & (varies | ~_involves(L, ~inference.has_error(solved)))

    scale, meat = inference.scale_and_meat(solved)
    unscaled = inference.unscaled_error(W, meat, inference.variance_floor(solved))
    error = product(has_error, scale[..., None], unscaled)
    if solved.spread is not None and solved.spread.variances is not None:
        error = only(is_lone, _own_error(solved, L) + variation(finite(error)), error)

    is_tested = inference.unbiased(solved)[..., None] & varies
    tvalue = inference.t_ratio(is_tested, estimate, error)
    return Estimates(only(is_known, estimate), error, tvalue, inference.df_tests(solved))


def _involves(L: Array, parameters: Array) -> Array:
    """`[..., r]`: whether each row has weight on any of the `parameters` `[..., P]`."""
    return ((L != 0) & parameters[..., None, :]).any(-1)


def _is_estimable(solved: Solved, L: Array, rows: Restrictions) -> Array:
    """`[..., r]`. Parameters that are not identified must cancel, and that takes two or more."""
    loose = ((L != 0) & ~identified(solved)[..., None, :]).sum(-1)
    may_cancel = (loose > 1) & ~solved.failed[..., None]
    if solved.factor.root is None or not (is_jax(may_cancel) or may_cancel.any()):
        return loose == 0
    outside, _ = inestimable(solved, rows.slopes, rows.centred)
    return (loose == 0) | may_cancel & (outside == 0).all(-1)


def _own_error(solved: Solved, L: Array) -> Array:
    """The standard error of a row that has one parameter, with no derivative.

    A sandwich sums each parameter's variance directly, which keeps digits that its meat loses.
    """
    errors = constant(inference.stderr(solved))[..., None, :]
    return only(L != 0, abs(constant(L)) * errors, 0).sum(-1)
