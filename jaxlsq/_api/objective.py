"""The residual sum of squares, and its gradient derived by hand."""

import operator
from collections.abc import Callable
from typing import cast

import numpy as np

from .._inputs.arguments import read
from .._inputs.conversion import ArrayInput, as_array, narrow, working_dtype
from .._kernels.arrays import Array, NumpyOrJax, is_jax, namespace
from .._kernels.products import matmul
from .._runners.compiling import portable

# A function of X `[..., n, p]` and of `X·coef − y` `[..., n, k]`, with the targets last.
type OfMisfit = Callable[[Array, Array], Array]


def rss(coef: ArrayInput, X: ArrayInput, y: ArrayInput) -> NumpyOrJax:
    """`‖y − X·coef‖²`, as `[...]`, or `[..., k]` for several targets.

    `X` and `y` are as in `lstsq`. `coef` is `[..., p]`, or `[..., p, k]` for several targets, and
    its leading axes broadcast with theirs.

    >>> rss([[0, 1], [0, 2]], [[1, 1], [1, 2], [1, 3], [1, 4]], [2, 4, 5, 9])
    array([34.,  2.])
    """
    return _evaluate(_rss, coef, X, y)


def rss_gradient(coef: ArrayInput, X: ArrayInput, y: ArrayInput) -> NumpyOrJax:
    """`2Xᵀ(X·coef − y)`, the gradient of `rss` in `coef`, without autodiff.

    For complex data it is `2Xᴴ(X·coef − y)`: the uphill direction, the conjugate of `jax.grad`'s.

    >>> rss_gradient([0, 2], [[1, 1], [1, 2], [1, 3], [1, 4]], [2, 4, 5, 9])
    array([ 0., -2.])
    """
    return _evaluate(_rss_gradient, coef, X, y)


def _rss(X: Array, misfit: Array) -> Array:
    return (misfit.conj() * misfit).real.sum(-2)


def _rss_gradient(X: Array, misfit: Array) -> Array:
    return 2 * matmul(X.mT, misfit.conj()).conj()


def _evaluate(
    measure: OfMisfit, at: ArrayInput, rows: ArrayInput, targets: ArrayInput
) -> NumpyOrJax:
    coef, (data, layout) = as_array("coef", at), read(rows, targets)
    X, y, several = data.X, data.y, layout.several_targets
    p = 1 if X.ndim == 1 else X.shape[-1]
    core = (p, y.shape[-1]) if several else (p,)
    if coef.shape[-len(core) :] != core:
        expected = ", ".join(map(str, core))
        raise ValueError(f"coef must have shape [..., {expected}], got {coef.shape}")
    try:
        np.broadcast_shapes(coef.shape[: -len(core)], layout.batch)
    except ValueError:
        raise ValueError(
            f"the leading axes of coef {coef.shape} do not broadcast with the batch {layout.batch}"
        ) from None

    any_jax = is_jax(coef, X, y)
    dtype = working_dtype((coef, X, y), any_jax)
    if any_jax:
        X, y = narrow("X", X, dtype, -min(X.ndim, 2)), narrow("y", y, dtype, -1 - several)
        coef = narrow("coef", coef, dtype, None)
    return cast(NumpyOrJax, _of_misfit(coef, X, y, measure=measure, several=several, dtype=dtype))


@portable
def _of_misfit(
    coef: Array, X: Array, y: Array, *, measure: OfMisfit, several: bool, dtype: np.dtype
) -> Array:
    coef, X, y = (array.astype(dtype, copy=False) for array in (coef, X, y))
    X = X[:, None] if X.ndim == 1 else X
    if not several:
        coef, y = coef[..., None], y[..., None]
    result = measure(X, operator.sub(*namespace(X).broadcast_arrays(matmul(X, coef), y)))
    return result if several else result[..., 0]
