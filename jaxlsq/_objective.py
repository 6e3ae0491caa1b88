"""The residual sum of squares, and its gradient derived by hand."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._host.arguments import read
from ._host.arrays import AnyArray, as_array, narrow, on_device, working_dtype
from ._host.staging import host_call
from ._kernels.products import einsum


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


def _rss(X: Array, misfit: Array) -> Array:
    return (misfit.conj() * misfit).real.sum(-2)


def _rss_gradient(X: Array, misfit: Array) -> Array:
    return 2 * einsum("...np,...nk->...pk", X.conj(), misfit)


def _evaluate(reduce: Callable[[Array, Array], Array], coef: Any, X: Any, y: Any) -> AnyArray:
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
    with host_call():
        arrays = (array.astype(dtype, copy=False) for array in (coef, X, y))
        return np.array(_compiled(reduce, several, dtype, *arrays))[()]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(
    reduce: Callable[[Array, Array], Array], several: bool, dtype: np.dtype, *arrays: Array
) -> Array:
    coef, X, y = (array.astype(dtype) for array in arrays)
    if not several:
        coef, y = coef[..., None], y[..., None]
    fitted = einsum("...np,...pk->...nk", X, coef)
    result = reduce(X, jnp.subtract(*jnp.broadcast_arrays(fitted, y)))
    return result if several else result[..., 0]
