"""Check the `cov=` option, and turn cluster labels into codes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from .._kernels.arrays import Array, is_jax, is_tracer, power_of_two
from .._runners.compiling import compiled_anywhere
from .._statistics.sandwich import HAC, HC, Cluster, Clustered, Kind
from .arguments import Layout
from .frames import backend_of, check_indexes, frame_names
from .numbering import number, number_pairs

NAMED: dict[str, Kind] = {"classical": "classical"} | {f"HC{i}": HC(i) for i in range(4)}


def check_cov(cov: Any) -> Kind:
    """The hashable form of `cov`."""
    if cov is None or isinstance(cov, HAC):
        return cov
    if isinstance(cov, str) and cov in NAMED:
        return NAMED[cov]
    if isinstance(cov, Cluster):
        return Clustered(len(cov.groups), cov.correction)
    raise ValueError(
        f"cov must be one of {', '.join(map(repr, NAMED))}, Cluster(groups), HAC(lags) or None; "
        f"got {cov!r}"
    )


def cluster_codes(
    cov: Cluster, n: int, layout: Layout, dropped: Callable[[], np.ndarray], **given: Any
) -> tuple[Array, tuple[int, ...]]:
    """The codes `[..., n, ways]`, and for each way a bound that exceeds them.

    `dropped()` marks the rows `[..., n]` that count for nothing, and so need no label.
    `given` are the arguments as the user passed them, whose pandas indexes the labels must share.
    """
    groups: tuple[Any, ...] = cov.groups
    for labels in groups:
        check_indexes(**given, groups=labels)
        _check_shape(labels, n, layout.batch)
    if layout.device and is_jax(*groups):
        if any(is_jax(labels) and labels.dtype.kind not in "biu" for labels in groups):
            raise TypeError("the groups of Cluster must be integers when they are JAX arrays")
        given_codes = (g if is_jax(g) else _host_codes(g, dropped) for g in groups)
        codes = compiled_anywhere(_device_codes, *given_codes)
        return codes, (max(n, 1),) * codes.shape[-1]
    ways = list(np.broadcast_arrays(*(_host_codes(labels, dropped) for labels in groups)))
    if len(ways) == 2:
        ways.append(_within_problems(number_pairs(*ways)[2]))
    # Powers of two let other numbers of groups reuse compiled code.
    return np.stack(ways, -1), tuple(power_of_two(int(way.max(initial=0)) + 1) for way in ways)


def _check_shape(labels: Any, n: int, batch: tuple[int, ...]) -> None:
    if isinstance(labels, str):
        raise TypeError(f"Cluster({labels!r}) names a column, which only ols can look up")
    is_series = backend_of(labels) and frame_names("the groups of Cluster", labels) is None
    shape = (len(labels),) if is_series else np.shape(labels)
    pairs = zip(shape[-2::-1], batch[::-1], strict=False)
    if shape[-1:] != (n,) or len(shape) > len(batch) + 1 or any(a not in (1, b) for a, b in pairs):
        raise ValueError(
            f"the groups of Cluster must have shape {(n,)} or broadcast to {(*batch, n)}, got "
            f"{shape}. For two ways, pass Cluster(first, second)."
        )


def _host_codes(labels: Any, dropped: Callable[[], np.ndarray]) -> np.ndarray:
    if is_tracer(labels):
        raise TypeError("the groups of Cluster are traced, so X or y must be a JAX array too")
    codes = number("the groups of Cluster", labels).codes
    if (codes < 0).any():
        if count := ((codes < 0) & ~dropped()).reshape(-1, codes.shape[-1]).any(0).sum():
            raise ValueError(
                f"{count} of the labels in the groups of Cluster are missing, on rows that count; "
                "drop those rows or give them a label"
            )
        codes = np.maximum(codes, 0)  # A dropped row adds nothing to any cluster.
    return _within_problems(codes)


def _within_problems(codes: np.ndarray) -> np.ndarray:
    """Codes under n. Labels that differ between problems are numbered again within each."""
    if codes.max(initial=-1) < codes.shape[-1]:
        return codes
    return np.apply_along_axis(lambda row: number("the clusters", row).codes, -1, codes)


def _device_codes(*ways: jax.Array) -> jax.Array:
    @functools.partial(jnp.vectorize, signature="(n,w)->(n)")
    def rank(labels: jax.Array) -> jax.Array:
        order = jnp.lexsort(labels.T)
        ordered = labels[order]
        fresh = (ordered != jnp.roll(ordered, 1, 0)).any(-1).at[:1].set(False)
        return jnp.zeros(len(order), jnp.int32).at[order].set(fresh.cumsum(dtype=jnp.int32))

    codes = jnp.stack(jnp.broadcast_arrays(*(rank(way[..., None]) for way in ways)), -1)
    return codes if len(ways) == 1 else jnp.concatenate([codes, rank(codes)[..., None]], -1)
