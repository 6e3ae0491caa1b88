"""The hardware, the versions, and the least time in which this machine could solve a batch."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import timeit
from pathlib import Path

import jax
import numpy as np

from benchmarks import libraries, meters
from benchmarks.problems import Shape

PACKAGES = ["jaxlsq", "jax", "jaxlib", "numpy", "scipy", "lineax", "torch", "scikit-learn"]


def describe() -> dict[str, str]:
    about = {"CPU": f"{_processor()}, {os.process_cpu_count()} cores"}
    if libraries.on_gpu():
        about["GPU"] = jax.devices()[0].device_kind
    about["Python"] = platform.python_version()
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            about[package] = importlib.metadata.version(package)
    return about


def _processor() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.processor() or platform.machine()


def read_seconds(shape: Shape, dtype: str) -> float:
    """The time to read X and y once."""
    return shape.bytes(dtype) * (1 + 1 / shape.p) / bandwidth()


def floor(shape: Shape, dtype: str) -> float:
    """The longer of reading the data, and the arithmetic of a symmetric Gram and its Cholesky."""
    batch, n, p = shape
    flops = batch * (n * p * (p + 3) + p**3 / 3)
    return max(read_seconds(shape, dtype), flops / peak_flops(dtype))


@functools.cache
def bandwidth() -> float:
    """Bytes read per second, from a vector far larger than any cache."""
    x = np.ones(2**28 if libraries.on_gpu() else 2**26, np.float32)
    return x.nbytes / min(_best_time(lambda x: x @ x, x), _best_time(lambda x: x.max(), x))


@functools.cache
def peak_flops(dtype: str) -> float:
    size = 8192 if libraries.on_gpu() else 1536
    square = np.ones((size, size), dtype)
    with jax.enable_x64(dtype == "float64"):
        return 2 * size**3 / _best_time(lambda a: a @ a, square)


def _best_time(function, argument) -> float:
    """By XLA or, on the CPU, by NumPy's BLAS if that is faster."""
    best = []
    for library in [libraries.Jit] if libraries.on_gpu() else [libraries.Jit, libraries.NumPy]:
        call = library(function, [argument])
        meters.wait_until_idle()
        best.append(min(timeit.repeat(call, number=1, repeat=4)))
    return min(best)
