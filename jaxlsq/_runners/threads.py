"""Share the tiles of a job on the host among the cores."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from .._kernels import sizes

T = TypeVar("T")
R = TypeVar("R")

_worker = threading.local()


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item. Within a worker, further items stay in its own thread."""
    if len(items) <= 1 or getattr(_worker, "is_busy", False):
        return list(map(function, items))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(len(items), cores or 1, sizes.MAX_THREADS)
    with concurrent.futures.ThreadPoolExecutor(threads, initializer=_start_worker) as pool:
        return list(pool.map(function, items))


def _start_worker() -> None:
    _worker.is_busy = True
    np.seterr(all="ignore")
