"""Refuse at once a result that could never be held."""

import math
import os
import pathlib

lazy import jax

from .._inputs.call import Call
from .._kernels import sizes
from .._statistics.sandwich import Sandwich

CGROUP_LIMIT = pathlib.Path("/sys/fs/cgroup/memory.max")
# Numbers that a fit keeps for each problem, beside its vectors and matrices.
SCALAR_FIELDS = 10


def check_size(what: str, count: int, call: Call, targets: int = 1) -> None:
    """Raise if the fits of `count` groups or windows would not fit in memory.

    Each has so many `targets`, which share its factor.
    """
    p, matrices = call.p, 0 if call.cov is None else 1 + targets * isinstance(call.cov, Sandwich)
    numbers = targets * (SCALAR_FIELDS + p) + 2 * p + matrices * p * p
    size = count * numbers * call.layout.dtype.itemsize
    if size > sizes.UNCHECKED_BYTES and size > (limit := available_memory(call.layout.device)):
        cure = f", or pass cov=None, which keeps no {p} × {p} matrix for each" if matrices else ""
        raise MemoryError(
            f"the fits of {count} {what} would take {size / 1e9:.3g} GB, but there are only "
            f"{limit / 1e9:.3g} GB of memory; fit part of the data at a time{cure}"
        )


def available_memory(device: bool) -> float:
    """In bytes: that of the default `device` if it has its own, or else that of the host."""
    if device and (limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")):
        return limit
    if not hasattr(os, "sysconf"):
        return math.inf
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(CGROUP_LIMIT.read_text()))
    except OSError, ValueError:
        return physical
