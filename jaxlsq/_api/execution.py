"""Hand a checked call to the runner that suits its arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax

from .._inputs.call import Call
from .._inputs.options import check_summary
from .._kernels.arrays import Array, is_jax, is_tracer
from .._kernels.loops import varying_like
from .._methods.ladder import Ladder
from .._methods.solve import AcrossRows
from .._methods.targets import without_targets
from .._runners.compiling import compiled, has_tracers, in_host_memory, through_numpy
from .._runners.host import Host
from .._runners.partitioning import on_their_mesh, partitioned
from .._runners.picking import spread
from .._runners.symbolic import with_symbols_mapped
from .._runners.traced import Traced
from .._sources.shards import Placement
from .._status import Status

# `job(run, *extras)` gives arrays that lead with the result's batch, and then an axis of targets.
# It is hashable. If it has a `method`, that is replaced where the rows are sharded, and for a
# first try on a device.
type Job[T] = Callable[..., T]


def is_traced(call: Call, *extras: Any) -> bool:
    """Whether some array is a tracer, or lies where the host cannot read it."""
    return call.layout.device and not in_host_memory((call, extras))


def execute[T](job: Job[T], call: Call, *extras: Any, follows_sharding: bool = True) -> T:
    """The results of `job`, with an axis of targets only if y had one."""
    if not call.layout.device:
        return _on_host(job, call, *extras)
    if not is_traced(call, *extras):
        return through_numpy(functools.partial(_on_host, job), call, *extras)
    placement = call.placement() if follows_sharding else None
    method = getattr(job, "method", None)
    if placement is not None and placement.rows and method is not None:
        check_summary("for an X that is sharded by rows", method)
    if has_tracers((call, extras)) or not isinstance(method, Ladder) or method.goal is None:
        with on_their_mesh((call, extras)):
            return compiled(_traced, call, *extras, job=job, placement=placement)
    # Repairs are most of the program, so an eager call waits to hear whether it needs them.
    first: Any = dataclasses.replace(job, method=dataclasses.replace(method, last=1))  # type: ignore[type-var]
    with jax.core.eval_context():
        results, is_done = compiled(_tried, call, *extras, job=first, placement=placement)
        if jax.device_get(is_done):
            return results
        return compiled(_traced, call, *extras, job=job, placement=placement)


def _on_host[T](job: Job[T], call: Call, *extras: Any) -> T:
    with np.errstate(all="ignore"):
        return _as_asked(job(Host(call.source()), *extras), call)


def _tried[T](
    call: Call, *extras: Any, job: Job[T], placement: Placement | None
) -> tuple[T, Array]:
    """The results, and whether no problem needs a later rung than the job's last."""
    results = _traced(call, *extras, job=job, placement=placement)
    return results, ~(_status(results) == Status.ILL_CONDITIONED.value).any()


def _traced[T](call: Call, *extras: Any, job: Job[T], placement: Placement | None) -> T:
    # Inside `shard_map`, the gradient of an input that devices share is summed over them where it
    # starts to vary. That must be here, and not in a branch that only some of them take.
    call, extras = varying_like((call, extras))

    def run(source: Any) -> T:
        return job(Traced(source), *extras)

    def run_whole(call: Call, *extras: Any) -> T:
        return _as_asked(
            with_symbols_mapped(lambda source: job(Traced(source), *extras), call.source()), call
        )

    if placement is None:
        return partitioned(run_whole, call, *extras)
    if placement.rows and hasattr(job, "method"):
        job = dataclasses.replace(job, method=AcrossRows(job.method, placement))  # type: ignore[type-var]
    across = placement.automatic if placement.rows else placement.by_problems
    return _as_asked(across(run, call.source()), call)


def _as_asked(results: Any, call: Call) -> Any:
    if _is_mapped(status := _status(results)):
        results = spread(results, status.shape)
    if call.layout.several_targets:
        return results
    return without_targets(results, _status(results).ndim - 1)


def _is_mapped(status: Array) -> bool:
    """Whether `shard_map` will join it to those of other devices.

    An axis of length 1 that problems share would then get one entry for each device.
    """
    return is_tracer(status) and bool(jax.typeof(status).manual_axis_type.varying)


def _status(results: Any) -> Array:
    return getattr(results, "solved", results).status


def rows_given(count: int | np.ndarray, status: Array) -> Array:
    """How many rows all the problems were given, or each, as an array that goes with `status`."""
    most = count if isinstance(count, int) else count.max(initial=0)
    dtype = np.int32 if most < 2**31 else np.int64
    counts: Array = np.array(count, dtype, ndmin=status.ndim)
    counts = np.broadcast_to(counts, status.shape) if _is_mapped(status) else counts
    return jax.device_put(counts) if is_jax(status) else counts
