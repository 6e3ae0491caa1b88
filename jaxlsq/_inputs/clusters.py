"""Check the `cov=` option, and turn the labels of clusters and times into codes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from .._kernels.arrays import Array, is_jax, is_tracer, power_of_two
from .._kernels.reductions import ranks
from .._runners.compiling import compiled_anywhere
from .._statistics.sandwich import HAC, HC, Cluster, Kind
from .arguments import Layout
from .frames import backend_of, check_indexes, frame_names
from .numbering import in_stated_order, number_pairs

NAMED: dict[str, Kind] = {"classical": "classical", "known": "known"}
NAMED |= {f"HC{i}": HC(i) for i in range(4)}
TWO_WAYS = " For two ways, pass Cluster(first, second)."


def check_cov(cov: Any) -> Kind:
    """The hashable form of `cov`."""
    if cov is None:
        return cov
    if isinstance(cov, str) and cov in NAMED:
        return NAMED[cov]
    if isinstance(cov, Cluster | HAC):
        return cov.kind()
    raise ValueError(
        f"cov must be one of {', '.join(map(repr, NAMED))}, Cluster(groups), HAC(lags) or None; "
        f"got {cov!r}"
    )


def cluster_codes(
    cov: Cluster | HAC, n: int, layout: Layout, dropped: Callable[[], np.ndarray], **given: Any
) -> tuple[Array, tuple[int, ...]]:
    """The codes `[..., n, ways]`, and for each way a bound that exceeds them.

    `dropped()` marks the rows `[..., n]` that count for nothing, and so need no label.
    `given` are the arguments as the user passed them, whose pandas indexes the labels must share.
    """
    is_timed = isinstance(cov, HAC)
    roles = ("groups", "time")[-len(cov.labels) :] if is_timed else ("groups",) * len(cov.labels)
    named: list[tuple[str, Any]] = []
    for role, labels in zip(roles, cov.labels, strict=True):
        check_indexes(**given, **{role: labels})
        named.append((f"the {role} of {'HAC' if is_timed else 'Cluster'}", labels))
        _check_shape(*named[-1], n, layout.batch, "" if is_timed else TWO_WAYS)
    if layout.device and is_jax(*cov.labels):
        for name, labels in named:
            if is_jax(labels) and labels.dtype.kind not in "biu":
                raise TypeError(f"{name} must be integers when they are JAX arrays")
        given_codes = (g if is_jax(g) else _host_codes(name, g, dropped) for name, g in named)
        codes = compiled_anywhere(device_codes, *given_codes)
        return codes, (max(n, 1),) * codes.shape[-1]
    ways = [_within_problems(_host_codes(*each, dropped), is_timed) for each in named]
    if len(ways) == 2:
        ways = list(np.broadcast_arrays(*ways))
        ways.append(_within_problems(number_pairs(*ways)[2], is_timed))
    # Powers of two let other numbers of groups reuse compiled code.
    stacked = ways[0][..., None] if len(ways) == 1 else np.stack(ways, -1)
    return stacked, tuple(power_of_two(int(way.max(initial=0)) + 1) for way in ways)


def _check_shape(name: str, labels: Any, n: int, batch: tuple[int, ...], advice: str) -> None:
    if isinstance(labels, str):
        raise TypeError(f"{labels!r}, as {name}, names a column, which only ols can look up")
    is_series = backend_of(labels) and frame_names(name, labels) is None
    shape = (len(labels),) if is_series else np.shape(labels)
    pairs = zip(shape[-2::-1], batch[::-1], strict=False)
    if shape[-1:] != (n,) or len(shape) > len(batch) + 1 or any(a not in (1, b) for a, b in pairs):
        raise ValueError(
            f"{name} must have shape {(n,)} or broadcast to {(*batch, n)}, got {shape}.{advice}"
        )


def _host_codes(name: str, labels: Any, dropped: Callable[[], np.ndarray]) -> np.ndarray:
    if is_tracer(labels):
        raise TypeError(f"the labels in {name} are traced, so X or y must be a JAX array too")
    codes = in_stated_order(name, labels)
    if codes.min(initial=0) < 0:
        if count := ((codes < 0) & ~dropped()).reshape(-1, codes.shape[-1]).any(0).sum():
            raise ValueError(
                f"{count} of the labels in {name} are missing, on rows that count; "
                "drop those rows or give them a label"
            )
        codes = np.maximum(codes, 0)  # A dropped row adds nothing to any sum.
    return codes


def _within_problems(codes: np.ndarray, needs_ranks: bool) -> np.ndarray:
    """Codes under n, or with none skipped. For that they are numbered again in each problem."""
    n = codes.shape[-1]
    return ranks(codes, -1) if codes.size > n and (needs_ranks or codes.max() >= n) else codes


def device_codes(*ways: jax.Array) -> jax.Array:
    @functools.partial(jnp.vectorize, signature="(n,w)->(n)")
    def rank(labels: jax.Array) -> jax.Array:
        order = jnp.lexsort(labels.T[::-1])
        ordered = labels[order]
        fresh = (ordered != jnp.roll(ordered, 1, 0)).any(-1).at[:1].set(False)
        return jnp.zeros(len(order), jnp.int32).at[order].set(fresh.cumsum(dtype=jnp.int32))

    codes = jnp.stack(jnp.broadcast_arrays(*(rank(way[..., None]) for way in ways)), -1)
    return codes if len(ways) == 1 else jnp.concatenate([codes, rank(codes)[..., None]], -1)
