"""Check a hand-derived gradient against reverse mode, forward mode and central differences."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._inputs.conversion import ArrayInput
from .._kernels.lazy import JaxArray, ShapeDtypeStruct, jax, jnp
from .._results.state import storable

# Multiple of eps·scale allowed for rounding: a sum of many terms errs by more than one of them.
ROUNDING = 32
# A gradient under this many tolerances would hide a factor that is wrong by a tenth.
STATIONARY = 10
# Enough steps that neighbours differ by a factor near 4 in float64.
STEPS = 24
# An entry of zero says nothing of its own scale, so its steps reach down to any plausible one.
SHORTEST_FROM_ZERO = 1e-16

REFERENCES = ("reverse mode", "forward mode", "central differences")


@storable
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GradientCheck:
    """The outcome of `check_gradient`. It is true exactly when `ok` is.

    `given`, `reverse`, `forward` and `central` hold the four gradients, shaped like the point.
    `forward` is NaN for a loss without forward mode, and `central` where no step resolves a slope.
    """

    given: np.ndarray
    reverse: np.ndarray
    forward: np.ndarray
    central: np.ndarray
    error: np.ndarray
    """Each entry's largest disagreement, in units of its tolerance: above 1 is wrong."""
    stationary: np.ndarray
    """For each point, whether the true gradient is too near zero to show a wrong factor."""
    worst: tuple[int, ...]
    """The index of the entry with the largest `error`."""
    against: str
    """The reference from which that entry is furthest."""

    @property
    def ok(self) -> bool:
        """Whether every entry agrees, and at no point merely because the gradient vanishes."""
        return bool((self.error <= 1).all() and not self.stationary.any())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        error = self.error[self.worst]
        if self.ok:
            verdict = "passed"
        elif error > 1:
            verdict = "FAILED"
        else:
            return (
                f"GradientCheck: inconclusive. {self.stationary.sum()} of {self.stationary.size} "
                "points are stationary, where a wrong factor cannot be seen; check somewhere else."
            )
        reference = (self.reverse, self.forward, self.central)[REFERENCES.index(self.against)]
        return (
            f"GradientCheck: {verdict}. Worst entry {list(self.worst)}: "
            f"given {self.given[self.worst]:.9g}, {self.against} {reference[self.worst]:.9g} "
            f"({error:.2g} times the tolerance)."
        )


def check_gradient(
    loss: Callable[..., ArrayInput], gradient: Callable[..., object], at: object, *args: object
) -> GradientCheck:
    """Compare `gradient(at, *args)` with three independent derivatives of `loss(at, *args)`.

    `loss` must be traceable by JAX; `gradient` is called once and may be plain NumPy. `at` is a
    real or integer array, or a dict or other pytree, whose entries are then numbered as by
    `jax.flatten_util.ravel_pytree`. For a batch of points, let `loss` return one value for each
    along the leading axes of `at`, as `rss` and `jax.vmap(loss)` do; other axes are summed.

    Tolerances follow the dtype and each entry's own scale. Central differences catch what
    autodiff shares with the given gradient, such as a stray `stop_gradient`. The cost is about 50
    evaluations for each entry of one point. The check waits for the device, so it cannot be traced.

    >>> check_gradient(lambda w: (w**3).sum(), lambda w: 3 * w**2, [1, 2]).ok
    True
    """
    leaves = jax.tree.leaves((at, args))
    on_host = not any(isinstance(leaf, JaxArray) for leaf in leaves)
    with jax.enable_x64() if on_host else contextlib.nullcontext():
        point, rebuild, flatten = _as_point(at)
        given = flatten(gradient(rebuild(point), *args)).copy()
        if given.shape != point.shape:
            raise ValueError(
                f"`gradient` returned shape {given.shape}; expected {point.shape}, that of `at`"
            )

        def f(x: JaxArray) -> JaxArray:
            return jnp.asarray(loss(rebuild(x), *args))

        with jax.default_matmul_precision("highest"):
            value = jax.eval_shape(f, point)
            if not jnp.issubdtype(value.dtype, jnp.floating):
                raise TypeError(f"`loss` returned {value.dtype}; expected real floating point")
            batch = _batch_shape(f, point, value)
            eps = _coarsest_eps([point, given, value, *leaves])
            references, tolerances = _references(f, point, batch, eps)

    # A reference that is not available is no evidence, but a NaN gradient never passes.
    with np.errstate(all="ignore"):
        gaps = np.abs(given - references)
        errors = np.where(gaps == 0, 0, gaps / tolerances)
    errors[0] = np.nan_to_num(errors[0], nan=np.inf, posinf=np.inf)
    errors = np.nan_to_num(errors, nan=0, posinf=np.inf)
    which, *worst = map(int, np.unravel_index(errors.argmax(), errors.shape))
    vanishes = np.abs(references[0]) <= STATIONARY * tolerances[0]
    reverse, forward, central = references
    return GradientCheck(
        given,
        reverse,
        forward,
        central,
        error=errors.max(0),
        stationary=vanishes.reshape(*batch, -1).all(-1),
        worst=tuple(worst),
        against=REFERENCES[which],
    )


def _as_point(at: Any) -> tuple[JaxArray, Callable[[JaxArray], Any], Callable[[Any], np.ndarray]]:
    """`at` as one float array; the map back; and the map from a gradient to that layout."""
    from jax.flatten_util import ravel_pytree

    def floating(x: Any) -> JaxArray:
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


def _coarsest_eps(values: list[Any]) -> float:
    dtypes = [x.dtype for x in values if hasattr(x, "dtype") and isinstance(x.dtype, np.dtype)]
    return max(float(jnp.finfo(d).eps) for d in dtypes if jnp.issubdtype(d, jnp.floating))


def _batch_shape(f: Callable, point: JaxArray, value: ShapeDtypeStruct) -> tuple[int, ...]:
    """The leading axes along which each loss depends on its own point alone.

    Shapes cannot tell: k losses of a k × k array may belong to its rows or to its columns.
    """
    shape = point.shape
    pullback = jax.jit(lambda x, cotangent: jax.vjp(f, x)[1](cotangent)[0])
    for axis, (losses, points) in enumerate(zip(value.shape, shape, strict=False)):
        if losses != points:
            return shape[:axis]
        for parity in (0, 1):
            silent = (slice(None),) * axis + (slice(parity, None, 2),)
            cotangent = np.ones(value.shape, value.dtype)
            cotangent[silent] = 0
            if (np.abs(np.asarray(pullback(point, cotangent))[silent]) > 0).any():
                return shape[:axis]
    return shape[: value.ndim]


def _references(
    f: Callable[[JaxArray], JaxArray], point: JaxArray, batch: tuple[int, ...], eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """The three reference gradients and their tolerances, each `[3, *point.shape]`."""
    flat = point.reshape(math.prod(batch), -1)
    x = np.asarray(flat, float)
    size = np.abs(x)
    shortest = np.where(size > 0, 8 * eps * size, SHORTEST_FROM_ZERO)
    steps = np.geomspace(np.maximum(size, 1) / 4, shortest, STEPS)
    probes = np.stack([x + steps, x - steps]).astype(point.dtype)

    def losses(x: JaxArray) -> JaxArray:
        return f(x.reshape(point.shape)).reshape(len(x), -1).sum(1)

    # The program belongs to this function object, and is freed with it.
    probe = jax.jit(functools.partial(_probe, losses))
    value, reverse, forward, curvature, sensitivity, probed = (
        np.asarray(a, float) for a in probe(flat, probes)
    )
    with np.errstate(all="ignore"):
        # Rounding acts like a relative change of the point, which moves the gradient by |H||x|,
        # and on the terms of a sum of squares, whose total size is at most √(loss·Hⱼⱼ). An entry
        # in which the loss is linear has no scale of its own, and borrows the largest.
        value = np.abs(value)[:, None]
        scale = np.nan_to_num(sensitivity + np.sqrt(value * np.abs(curvature)), posinf=0)
        scale = np.where(scale > 0, scale, np.abs(reverse).max(1, keepdims=True))
        tolerance = math.sqrt(eps) * np.abs(reverse) + ROUNDING * eps * scale

        spread = np.sqrt(value * np.nansum(size * sensitivity, 1, keepdims=True))
        noise = eps * (np.abs(probed).max(0) + spread + np.abs(x * reverse).sum(1, keepdims=True))
        widths = np.subtract(*probes.astype(float))
        central, doubt = _best_slope(np.subtract(*probed) / widths, noise / widths, reverse != 0)

    shape = (3, *point.shape)
    return (
        np.reshape([reverse, forward, central], shape),
        np.reshape([tolerance, tolerance, tolerance + doubt], shape),
    )


def _probe(losses: Callable, x: JaxArray, probes: JaxArray) -> tuple[JaxArray, ...]:
    """Visit each entry of `x[points, entries]`, in all the points at once.

    Returns the losses, the reverse and forward gradients, the Hessian's diagonal, |H||x|, and the
    losses with one entry at a time replaced by its `probes[2, steps, points, entries]`.
    """
    value = losses(x)
    reverse, hessian_row = jax.vjp(jax.grad(lambda x: losses(x).sum()), x)

    def visit(j: JaxArray) -> tuple[JaxArray, ...]:
        unit = jnp.zeros_like(x).at[:, j].set(1)
        try:
            forward = jax.jvp(losses, (x,), (unit,))[1]
            # A custom_vjp refuses forward mode only once it is evaluated or mapped.
            jax.eval_shape(jax.jacfwd(losses), x)
        except TypeError:
            forward = jnp.full_like(value, jnp.nan)
        (row,) = hessian_row(unit)
        moved = jax.lax.map(lambda v: losses(x.at[:, j].set(v)), probes[..., j].reshape(-1, len(x)))
        return forward, row[:, j], jnp.abs(row * x).sum(1), moved.reshape(probes.shape[:-1])

    columns = jax.lax.map(visit, jnp.arange(x.shape[1]))
    return value, reverse, *(jnp.moveaxis(column, 0, -1) for column in columns)


def _best_slope(
    slopes: np.ndarray, noise: np.ndarray, sloped: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From central differences at falling steps (axis 0), the surest and a bound on its error."""
    jumps = np.abs(np.diff(slopes, axis=0))
    local = np.fmax(jumps, np.concatenate([jumps[:1], jumps[:-1]])) + ROUNDING * noise[:-1]
    slopes = slopes[:-1]
    # A step that left a sloped loss unchanged was lost in rounding.
    local[(slopes == 0) & sloped] = np.nan
    # Long steps can agree with each other and still stride over a feature that short ones see.
    doubt = local.copy()
    for m in range(1, len(slopes)):
        gap = np.abs(slopes[:m] - slopes[m])
        doubt[:m] = np.where(gap > doubt[:m] + local[m], gap + local[m], doubt[:m])
    best = np.nan_to_num(doubt, nan=np.inf, posinf=np.inf).argmin(0)[None]
    slope, bound = (np.take_along_axis(a, best, 0)[0] for a in (slopes, doubt))
    return np.where(np.isfinite(bound), slope, np.nan), 2 * bound
