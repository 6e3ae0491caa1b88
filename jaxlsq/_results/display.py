"""The pieces of a result's `repr`."""

from collections.abc import Iterable

import numpy as np

from .._kernels.arrays import Array, is_jax_array, is_tracer
from .._status import Status


def is_concrete(value: object) -> bool:
    """Whether `value` is an array with numbers in it. A pytree's leaves can be anything."""
    is_array = isinstance(value, np.ndarray | np.generic) or is_jax_array(value)
    return is_array and not is_tracer(value)


def show(field: str, values: Array) -> str:
    with np.printoptions(precision=6, threshold=24, edgeitems=2):
        text = np.array2string(np.asarray(values), separator=", ", prefix=f"    {field}=")
    return f"{field}={text}"


def show_status(status: Array) -> str:
    """The name of one status, or the count of each in a batch."""
    if np.ndim(status) == 0:
        return f"status={Status(int(np.asarray(status))).name}"
    counts = np.bincount(np.asarray(status).ravel(), minlength=len(Status))
    kinds = ", ".join(f"{kind.name}: {counts[kind]}" for kind in Status if counts[kind])
    return f"status={{{kinds}}}"


def as_call(result: object, lines: Iterable[str]) -> str:
    """The name of the result's class, with one argument on each line."""
    return f"{type(result).__name__}(\n" + "".join(f"    {line},\n" for line in lines) + ")"
