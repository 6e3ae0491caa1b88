"""Fitted values, residuals and intervals at rows `X` `[..., m, p]`.

The leading axes of the rows broadcast against those of `status`, and results are `[..., m]`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, finite, is_jax, lift, namespace, only
from .._kernels.compressed import Compressed
from .._kernels.products import dot, matvec, norm
from .._methods.deferred import differentiable
from .._stages.solved import Centre, Solved
from . import inference
from .undefined import not_negative, product
from .whitening import inestimable, less_means, may_be_deficient, whiten


def baseline(solved: Solved) -> Array:
    """`[..., 1]`: the fitted value at the means of X, or 0 without an intercept."""
    return (inference.intercept(solved) if solved.y_mean is None else solved.y_mean)[..., None]


def _above_baseline(solved: Solved, X: Array) -> Array:
    """The fitted values less the `baseline`: from centred columns, so that no digits cancel."""
    axes = max(X.ndim, solved.coef.ndim + 1)
    X, coef = lift(X, axes), lift(solved.coef, axes - 1)
    if isinstance(X, Compressed):
        return _of_sparse(X, np.asarray(coef), solved.factor.centre)
    if (centre := solved.factor.centre) is None:
        return matvec(X, coef)
    shifted = matvec(X - lift(centre.shift[..., None, :], axes), coef)
    return shifted - dot(lift(centre.offset, axes - 1), coef)[..., None]


def _of_sparse(X: Compressed, coef: np.ndarray, centre: Centre | None) -> Array:
    """A shift fills a column, so only those that would cancel the most are shifted."""
    if centre is None:  # A row with no entry must not hide that a fit has failed.
        return X.matvec(coef) + (0 * coef).sum(-1, keepdims=True)
    shifts, offsets = (lift(a, coef.ndim) for a in np.broadcast_arrays(centre.shift, centre.offset))
    found = np.empty((*coef.shape[:-1], X.shape[-2]), X.dtype)
    for at in np.ndindex(shifts.shape[:-1]):
        sharing = tuple(
            slice(None) if n == 1 else i for i, n in zip(at, shifts.shape, strict=False)
        )
        own, shift = coef[sharing], shifts[at]
        terms = abs(finite(own * shift)).reshape(-1, len(shift)).max(0, initial=0)
        part = np.where(X.foremost(np.asarray(terms)), shift, 0)
        found[sharing] = (
            X.measured(part, None).matvec(own) - (own @ (shift - part + offsets[at]))[..., None]
        )
    return found


def fitted(solved: Solved, X: Array) -> Array:
    return _where_defined(_fitted, solved, X)


def residuals(solved: Solved, X: Array, y: Array) -> Array:
    return _where_defined(_residuals, solved, X, y)


def _where_defined(function: Callable[..., Array], *data: Any) -> Array:
    """`function(*data)`, with derivatives only from its entries that are finite.

    The others come from failed problems and from gaps. Their zero times NaN would otherwise spoil
    the gradient of all that they share with the rest.
    """
    values = function(*data)
    if not is_jax(values):
        return values

    def cleaned(a: Array) -> Array:
        return finite(a) if a.dtype.kind == "f" else a

    def model(given: tuple[Array, Any]) -> Array:
        return only(given[0], function(*trees.map(cleaned, given[1])), 0)

    return differentiable(values, model, (namespace(values).isfinite(values), data))


def _fitted(solved: Solved, X: Array) -> Array:
    above = _above_baseline(solved, X)
    return lift(baseline(solved), above.ndim) + above


def _residuals(solved: Solved, X: Array, y: Array) -> Array:
    above = _above_baseline(solved, X)
    axes = max(y.ndim, above.ndim)
    return (lift(y, axes) - lift(baseline(solved), axes)) - lift(above, axes)


def limits(solved: Solved, X: Array, weights: Array, level: float) -> Array:
    """`[..., m, 2]`, for new observations of the given `weights`, which are infinite for a mean."""
    middle = fitted(solved, X)
    xp, axes = namespace(middle), middle.ndim
    X, weights = lift(finite(X), axes + 1), lift(weights.astype(middle.dtype), axes)
    usable = xp.isfinite(middle) & (weights > 0)
    centred = less_means(solved, X)
    if may_be_deficient(solved):
        usable = usable & (norm(inestimable(solved, X, centred)[0]) == 0)
    scale, meat = inference.scale_and_meat(solved)
    unscaled = inference.unscaled_error(
        whiten(solved, centred), meat, inference.variance_floor(solved)
    )
    error = product(usable, lift(scale[..., None], usable.ndim), unscaled)
    sigma = lift(finite(inference.sigma(solved))[..., None], usable.ndim)
    noise = sigma / only(weights > 0, weights, 1) ** 0.5
    both = xp.stack([finite(error), xp.broadcast_to(noise, error.shape)], -1)
    return inference.interval(solved, middle, only(not_negative(error), norm(both)), level)
