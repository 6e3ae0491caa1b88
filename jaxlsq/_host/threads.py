"""Call JAX from the host: at once, in float64, and from several threads."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax

T = TypeVar("T")
R = TypeVar("R")

# A piece is mostly one core's work, and past this many the copying saturates the memory.
MAX_THREADS = 8


@contextlib.contextmanager
def host_call() -> Iterator[None]:
    """Compute now and in float64, even inside a caller's `jit` and with `jax_enable_x64` off."""
    with jax.enable_x64(True), jax.core.eval_context(), jax.debug_nans(False):
        yield


def thread_count(pieces: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(pieces, cores or 1, MAX_THREADS)


def map_pieces(function: Callable[[T], R], pieces: Sequence[T]) -> list[R]:
    """`function` of each piece, in several threads, each of which computes as `host_call` does."""
    device = jax.default_device.value

    def run(piece: T) -> R:
        with host_call(), jax.default_device(device):
            return function(piece)

    if (threads := thread_count(len(pieces))) <= 1:
        return list(map(run, pieces))
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return list(pool.map(run, pieces))


def deal(pieces: Sequence[T]) -> list[Sequence[T]]:
    """`pieces` in one hand for each thread."""
    threads = thread_count(len(pieces))
    return [pieces[first::threads] for first in range(threads)]
