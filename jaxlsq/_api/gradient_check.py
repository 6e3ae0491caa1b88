"""Check a hand-derived gradient against reverse mode, forward mode and central differences."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy from jax.flatten_util import ravel_pytree

from .._inputs.conversion import ArrayInput
from .._kernels.arrays import is_jax_array
from .._methods.comparison import compare
from .._methods.loss import Loss
from .._results.verdict import GradientCheck


def check_gradient(
    loss: Callable[..., ArrayInput], gradient: Callable[..., object], at: object, *args: object
) -> GradientCheck:
    """Compare `gradient(at, *args)` with three independent derivatives of `loss(at, *args)`.

    `loss` must be traceable by JAX; `gradient` is called once and may be plain NumPy. `at` is a
    real or integer array, or a dict or other pytree, whose entries are then numbered as by
    `jax.flatten_util.ravel_pytree`. For a batch of points, let `loss` return one value for each
    along the leading axes of `at`, as `rss` and `jax.vmap(loss)` do; other axes are summed.

    Each entry's tolerance follows its own size and its measured rounding. At a kink, any slope
    between the two sides is right. Central differences catch what autodiff shares with the given
    gradient, such as a stray `stop_gradient`. They and forward mode move one entry at a time, or
    beyond 256 entries follow seeded random directions. The check waits for the device, so it cannot
    be traced.

    >>> check_gradient(lambda w: (w**3).sum(), lambda w: 3 * w**2, [1, 2]).ok
    True
    """
    leaves = jax.tree.leaves((at, args))
    on_host = not any(is_jax_array(leaf) for leaf in leaves)
    with (
        jax.enable_x64() if on_host else contextlib.nullcontext(),
        jax.default_matmul_precision("highest"),
        jax.transfer_guard("allow"),
    ):
        point, rebuild, flatten = _as_point(at)
        given = flatten(gradient(rebuild(point), *args)).copy()
        if given.shape != point.shape:
            raise ValueError(
                f"`gradient` returned shape {given.shape}; expected {point.shape}, that of `at`"
            )
        if np.iscomplexobj(given):
            raise TypeError(f"`gradient` returned {given.dtype}; expected real numbers")

        def f(x: jax.Array) -> jax.Array:
            return jnp.asarray(loss(rebuild(x), *args))

        dtypes = [getattr(value, "dtype", None) for value in (given, *leaves)]
        # Long steps may leave the domain of the loss, which is no fault of the caller's.
        with jax.debug_nans(False), jax.debug_infs(False):
            probed = Loss(f, np.asarray(point), [d for d in dtypes if isinstance(d, np.dtype)])
            sizes = [np.size(leaf) for leaf in jax.tree.leaves(rebuild(point))]
            found = compare(probed, given.astype(float).reshape(probed.x.shape), sizes)
    return GradientCheck.of(given, probed.batch, found)


def _as_point(at: Any) -> tuple[jax.Array, Callable[[jax.Array], Any], Callable[[Any], np.ndarray]]:
    """`at` as one float array; the map back; and the map from a gradient to that layout."""

    def floating(x: Any) -> jax.Array:
        x = jnp.asarray(x)
        if jnp.iscomplexobj(x):
            raise TypeError(f"`at` is {x.dtype}; expected real numbers")
        return x.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else float)

    leaves = jax.tree.leaves(at)
    if not sum(np.size(leaf) for leaf in leaves):
        raise ValueError("`at` is empty; expected at least one entry to check")
    numbers = type(at) in (list, tuple) and all(np.isscalar(leaf) for leaf in leaves)
    if numbers or leaves[0] is at:
        return floating(np.asarray(at)), lambda x: x, np.asarray
    point, rebuild = ravel_pytree(jax.tree.map(floating, at))
    return point, rebuild, lambda tree: np.asarray(ravel_pytree(tree)[0])
