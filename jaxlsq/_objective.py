"""The residual sum of squares, and its gradient derived by hand."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ._host.arguments import read
from ._host.arrays import AnyArray, as_array, namespace, narrow, on_device, working_dtype
from ._kernels.products import matmul

Product = Callable[[Any, Any], Any]


def rss(coef: Any, X: Any, y: Any) -> AnyArray:
    """`‖y − X·coef‖²`, as `[...]`, or `[..., k]` for several targets.

    `X` and `y` are as in `lstsq`. `coef` is `[..., p]`, or `[..., p, k]` for several targets, and
    its leading axes broadcast with theirs.

    >>> rss([[0, 1], [0, 2]], [[1, 1], [1, 2], [1, 3], [1, 4]], [2, 4, 5, 9])
    array([34.,  2.])
    """
    return _evaluate(_rss, coef, X, y)


def rss_gradient(coef: Any, X: Any, y: Any) -> AnyArray:
    """`2Xᵀ(X·coef − y)`, the gradient of `rss` in `coef`, without autodiff.

    For complex data it is `2Xᴴ(X·coef − y)`: the uphill direction, the conjugate of `jax.grad`'s.

    >>> rss_gradient([0, 2], [[1, 1], [1, 2], [1, 3], [1, 4]], [2, 4, 5, 9])
    array([ 0., -2.])
    """
    return _evaluate(_rss_gradient, coef, X, y)


def _rss(product: Product, X: Any, misfit: Any) -> Any:
    return (misfit.conj() * misfit).real.sum(-2)


def _rss_gradient(product: Product, X: Any, misfit: Any) -> Any:
    return 2 * product(X.mT, misfit.conj()).conj()


def _evaluate(reduce: Callable[..., Any], coef: Any, X: Any, y: Any) -> AnyArray:
    coef, (data, layout) = as_array("coef", coef), read(X, y)
    X, y, several = data.X[:, None] if data.X.ndim == 1 else data.X, data.y, layout.several_targets
    core = (X.shape[-1], y.shape[-1]) if several else X.shape[-1:]
    if coef.shape[-len(core) :] != core:
        expected = ", ".join(map(str, core))
        raise ValueError(f"coef must have shape [..., {expected}], got {coef.shape}")
    try:
        np.broadcast_shapes(coef.shape[: -len(core)], layout.batch)
    except ValueError:
        raise ValueError(
            f"the leading axes of coef {coef.shape} do not broadcast with the batch {layout.batch}"
        ) from None

    device = on_device(coef, X, y)
    dtype = working_dtype((coef, X, y), device)
    if device:
        X, y = narrow("X", X, dtype, -2), narrow("y", y, dtype, -1 - several)
        return _compiled(reduce, several, dtype, narrow("coef", coef, dtype, None), X, y)
    with np.errstate(all="ignore"):  # Handing X to JAX would cost ten times the product.
        return _of_misfit(np.matmul, reduce, several, dtype, coef, X, y)[()]


def _of_misfit(
    product: Product, reduce: Callable[..., Any], several: bool, dtype: np.dtype, *arrays: Any
) -> Any:
    coef, X, y = (array.astype(dtype, copy=False) for array in arrays)
    if not several:
        coef, y = coef[..., None], y[..., None]
    misfit = operator.sub(*namespace(X).broadcast_arrays(product(X, coef), y))
    result = reduce(product, X, misfit)
    return result if several else result[..., 0]


_compiled = jax.jit(functools.partial(_of_misfit, matmul), static_argnums=(0, 1, 2))
