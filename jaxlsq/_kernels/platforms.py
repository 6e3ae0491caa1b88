"""Which device compiled code is meant for, and so which sizes suit it.

A tracer does not show its device, so the choice goes by JAX's default one, which is part of the key
of every cache of traces. Code that then runs elsewhere is slower, and if it was traced for a CPU
or a GPU it needs float64 to refine float32.
"""

import contextlib
from typing import Any

lazy import jax

from . import sizes
from .arrays import is_jax

# The platforms that compute in float64.
HAS_FLOAT64 = ("cpu", "gpu")


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    is_device = chosen is not None and not isinstance(chosen, str)
    return chosen if is_device else jax.local_devices(backend=chosen)[0]


def device_for_numpy() -> Any:
    """Where compiled code takes NumPy data, which keep their precision however JAX is set."""
    device = default_device()
    return device if device.platform in HAS_FLOAT64 else jax.local_devices(backend="cpu")[0]


def has_float64(*values: object) -> bool:
    """Whether code that computes on these values can do so in float64."""
    return not is_jax(*values) or default_device().platform in HAS_FLOAT64


def float64_enabled(*values: object) -> contextlib.AbstractContextManager[Any]:
    """Let code on these values trace in float64. It must not be mapped or differentiated later."""
    return jax.enable_x64(True) if is_jax(*values) else contextlib.nullcontext()


def tuning_of(device: Any) -> sizes.Tuning:
    return sizes.BY_PLATFORM.get(device.platform, sizes.GPU)


def device_tuning() -> sizes.Tuning:
    """The sizes for code that is being traced."""
    return tuning_of(default_device())


def tuning(*values: object) -> sizes.Tuning:
    """The sizes for code that computes on these values."""
    return device_tuning() if is_jax(*values) else sizes.CPU
