"""The one place where the library compiles, and the bound on how many programs it keeps."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
lazy import jax

from .._kernels import sizes, trees
from .._kernels.arrays import is_jax, is_tracer
from .partitioning import on_their_mesh, partitioned


class _Programs:
    """Functions compiled for each shape that they meet. When there are too many, all are let go."""

    def __init__(self) -> None:
        self.traced = 0
        self.has_run = self.is_forked = self.is_stuck = False

    def after_fork(self) -> None:
        """A forked process has none of the threads that JAX may have started in its parent."""
        self.is_forked = "jax" in sys.modules
        self.is_stuck = self.has_run

    @functools.cached_property
    def stage(self) -> Any:
        def stage[T](function: Callable[..., T], static: Any, /, *arguments: Any) -> T:
            self.traced += 1
            return function(*arguments, **dict(static))

        return jax.jit(stage, static_argnums=(0, 1))

    def __call__[T](self, function: Callable[..., T], /, *arguments: Any, **static: Any) -> T:
        if self.is_stuck:
            raise RuntimeError(
                "this process was forked after JAX had started, so compiled code would hang; "
                "start workers with multiprocessing.get_context('spawn')"
            )
        self.has_run = True
        if self.traced >= sizes.MAX_PROGRAMS:
            self.traced = 0
            self.stage.clear_cache()
        return self.stage(function, tuple(static.items()), *arguments)


# `compiled(function, *arguments, **static)` calls a hashable function under `jax.jit`.
compiled = _Programs()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=compiled.after_fork)


@contextlib.contextmanager
def at_once(device: Any) -> Iterator[None]:
    """Compute now and in float64, whatever the caller is tracing and however JAX is set."""
    with (
        jax.enable_x64(True),
        jax.core.eval_context(),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.default_device(device),
    ):
        yield


def has_tracers(tree: Any) -> bool:
    return any(is_tracer(a) for a in trees.leaves(tree))


def in_host_memory(tree: Any) -> bool:
    """Whether NumPy can read all the JAX arrays of `tree` where they lie: on one CPU device."""
    arrays = list(filter(is_jax, trees.leaves(tree)))
    if has_tracers(arrays):
        return False
    devices = set(itertools.chain.from_iterable(a.devices() for a in arrays))
    explicit = any(isinstance(a.sharding, jax.NamedSharding) for a in arrays)
    return len(devices) == 1 and devices.pop().platform == "cpu" and not explicit


def through_numpy[T](function: Callable[..., T], *arguments: Any) -> T:
    """`function` of arrays that are `in_host_memory`, seen as NumPy's, with JAX arrays returned."""
    arrays = list(filter(is_jax, trees.leaves(arguments)))
    (device,) = arrays[0].devices()
    with jax.default_device(device), jax.core.eval_context():
        result = function(*trees.map(lambda a: np.asarray(a) if is_jax(a) else a, arguments))
        committed = any(a.committed for a in arrays)
        return jax.device_put(result, device if committed else None)


def compiled_anywhere[T](function: Callable[..., T], /, *arguments: Any, **static: Any) -> T:
    """`compiled`, for arrays that may be sharded in any way."""
    with on_their_mesh(arguments):
        return compiled(_partitioned, *arguments, function=function, **static)


def _partitioned[T](*arguments: Any, function: Callable[..., T], **static: Any) -> T:
    return partitioned(function, *arguments, **static)


def portable[F: Callable[..., Any]](function: F) -> F:
    """Run `function` quietly on NumPy arrays and on small JAX ones, and compiled on any others.

    Its keyword arguments are static.
    """

    def quietly(*arguments: Any, **static: Any) -> Any:
        with np.errstate(all="ignore"):
            result = function(*arguments, **static)
        return trees.map(lambda a: a[()] if isinstance(a, np.ndarray) else a, result)

    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        arrays = list(filter(is_jax, trees.leaves(arguments)))
        if not arrays:
            return quietly(*arguments, **static)
        size = sum(a.size * a.dtype.itemsize for a in arrays)
        if in_host_memory(arrays) and size * sizes.JAX_WEIGHT <= sizes.MODEST_BYTES:
            return through_numpy(functools.partial(quietly, **static), *arguments)
        return compiled_anywhere(function, *arguments, **static)

    return call  # type: ignore[return-value]
