"""Share the tiles of a job on the host among the cores."""

import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._kernels import sizes

_worker = threading.local()


def in_threads[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    *,
    columns: int = 0,
    within: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> list[R]:
    """`function` of each item, with every thread working `within` a context of its own.

    It stays in one thread if that is a worker already, or if NumPy will meet so many `columns` that
    BLAS runs threads itself.
    """
    if len(items) <= 1 or columns > sizes.THREADED_COLUMNS or getattr(_worker, "is_busy", False):
        with within():
            return list(map(function, items))
    results: list[Any] = [None] * len(items)
    waiting = list(range(len(items)))[::-1]

    def work() -> None:
        _worker.is_busy = True
        try:
            with within(), np.errstate(all="ignore"):
                while (i := _next(waiting)) is not None:
                    results[i] = function(items[i])
        finally:  # After an error or an interrupt, the other threads stop at their next item.
            _worker.is_busy = False
            waiting.clear()

    others = min(len(items), os.process_cpu_count() or 1, sizes.MAX_THREADS) - 1
    with concurrent.futures.ThreadPoolExecutor(max(others, 1)) as pool:
        helpers = [pool.submit(work) for _ in range(others)]
        work()
    for helper in helpers:
        helper.result()
    return results


def _next(waiting: list[int]) -> int | None:
    try:
        return waiting.pop()
    except IndexError:
        return None
