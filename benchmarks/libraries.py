"""How each array library takes its data, is waited for, and gives its answer back."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import meters


def on_gpu() -> bool:
    return jax.default_backend() != "cpu"


class NumPy:
    """A function bound to arguments that are already in its library's own array type."""

    def __init__(self, function: Callable, arguments: Sequence[Any]):
        self.function = function
        self.arguments = [self.convert(argument) for argument in arguments]

    def convert(self, argument: Any) -> Any:
        return argument

    def __call__(self) -> Any:
        """Run the function, and return only when it has finished."""
        return self.function(*self.arguments)

    def fetch(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def peak(self) -> contextlib.AbstractContextManager[meters.Peak]:
        """Record the memory that a call inside the block takes, its output included."""
        return meters.resident_peak()


class Jax(NumPy):
    """Called as it is, on JAX arrays."""

    def convert(self, argument):
        return jax.block_until_ready(jax.device_put(argument))

    def __call__(self):
        return jax.block_until_ready(super().__call__())

    def peak(self):
        if not on_gpu():
            return super().peak()
        # A device's high-water mark cannot be reset, so read XLA's plan for the call instead.
        plan = self.compile().memory_analysis()
        planned = plan.temp_size_in_bytes + plan.output_size_in_bytes
        return contextlib.nullcontext(meters.Peak(planned))

    def compile(self):
        return jax.jit(self.function).lower(*self.arguments).compile()


class Jit(Jax):
    """Compiled ahead of the first call."""

    def __init__(self, function, arguments):
        super().__init__(function, arguments)
        # TF32 products would fail the answer check on a GPU.
        with jax.default_matmul_precision("highest"):
            self.function = super().compile()

    def compile(self):
        return self.function


class TorchCpu(NumPy):
    def convert(self, argument):
        import torch

        return torch.tensor(argument)

    def fetch(self, array):
        return array.cpu().numpy()


class Torch(TorchCpu):
    """On the GPU where both JAX and torch have one."""

    def __init__(self, function, arguments):
        import torch

        self.cuda = torch.cuda if on_gpu() and torch.cuda.is_available() else None
        super().__init__(function, arguments)

    def convert(self, argument):
        return super().convert(argument).to("cuda" if self.cuda else "cpu")

    def __call__(self):
        result = super().__call__()
        if self.cuda:
            self.cuda.synchronize()
        return result

    def peak(self):
        return self._device_peak() if self.cuda else super().peak()

    @contextlib.contextmanager
    def _device_peak(self):
        peak = meters.Peak()
        self.cuda.reset_peak_memory_stats()
        before = self.cuda.memory_allocated()
        yield peak
        peak.bytes = self.cuda.max_memory_allocated() - before


class CuPy(NumPy):
    def convert(self, argument):
        import cupy

        return cupy.asarray(argument)

    def __call__(self):
        result = super().__call__()
        result.device.synchronize()
        return result

    def fetch(self, array):
        return array.get()

    def peak(self):
        return contextlib.nullcontext(meters.Peak())
