"""Compile each public fit for an H100, with no GPU, and count what a clean call would launch.

    pip install "jax-cuda13-plugin==$JAXLIB_VERSION" nvidia-cuda-nvcc
    python -m benchmarks.kernels [NAME ...]

Nothing runs, so there are no times. Exits with 1 if a count is over its limit.
"""

import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

import jaxlsq
from benchmarks import problems
from jaxlsq._kernels import sizes

# What the compiler asks about the card. The figures are those of XLA's own description of it.
H100 = """
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  device_address_bits: 64
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"
}
"""
# Instructions that only name or regroup buffers.
BOOKKEEPING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


class Cost(NamedTuple):
    kernels: int = 0
    waits: int = 0  # times that the host must read a value to know what to launch next

    def plus(self, other: Cost, times: int = 1) -> Cost:
        return Cost(self.kernels + times * other.kernels, self.waits + times * other.waits)


class Program:
    """The optimised HLO of a compiled function."""

    def __init__(self, text: str) -> None:
        found = re.findall(r"^(ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
        self.bodies = {name: body.splitlines() for _, name, body in found}
        self.entry = next(name for is_entry, name, _ in found if is_entry)

    def cost(self, name: str | None = None) -> Cost:
        """If every loop and branch that depends on the data takes its cheapest way."""
        total = Cost()
        for line in self.bodies[name or self.entry]:
            operation = re.search(r"= (?:\(.*?\)|\S+) ([a-z\-]+)\(", line)[1]
            called = dict(re.findall(r"(body|condition|to_apply)=%([\w.\-]+)", line))
            if trips := re.search(r'known_trip_count":\{"n":"(\d+)', line):
                total = total.plus(self.cost(called["body"]), int(trips[1]))
            elif operation == "while":
                total = total.plus(self.cost(called["condition"])).plus(Cost(waits=1))
            elif operation == "conditional":
                names = re.findall(r"%([\w.\-]+)", line[line.index("_computation") :])
                total = total.plus(min(map(self.cost, names))).plus(Cost(waits=1))
            elif operation == "call":
                total = total.plus(self.cost(called["to_apply"]))
            elif operation not in BOOKKEEPING and not operation.endswith("-done"):
                total = total.plus(Cost(kernels=1))
        return total


class Case(NamedTuple):
    function: Callable
    arguments: tuple[jax.ShapeDtypeStruct, ...]
    limit: Cost


def _rows(*shape, dtype="float64"):
    return jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[:-1], dtype)


def _loss(X, y):
    return (jaxlsq.lstsq(X, y).coef ** 2).sum()


def _weighted(X, y, weights):
    return jaxlsq.fit(X, y, weights=weights, missing="drop", cov="HC1").stderr


BATCH, TABLE = _rows(*problems.SMALL), _rows(10**6, 4, dtype="float32")
LABELS = jax.ShapeDtypeStruct((10**6,), "int32")
CASES = {
    **{f"lstsq {s}": Case(jaxlsq.lstsq, _rows(*s), Cost(60, 2)) for s in problems.TABLE},
    "lstsq 2003x1009x5": Case(jaxlsq.lstsq, _rows(2003, 1009, 5), Cost(60, 2)),
    "gradient": Case(jax.grad(_loss, (0, 1)), BATCH, Cost(200, 4)),
    "fit": Case(_weighted, (*BATCH, BATCH[1]), Cost(200, 2)),
    "fit_groups": Case(
        lambda *a: jaxlsq.fit_groups(*a, num_groups=10_000), (*TABLE, LABELS), Cost(200, 2)
    ),
    "fit_rolling": Case(lambda X, y: jaxlsq.fit_rolling(X, y, 250), TABLE, Cost(200, 2)),
    "ridge_cv": Case(jaxlsq.ridge_cv, BATCH, Cost(200, 4)),
    # Its iteration depends on the data, so only what surrounds that is counted.
    "fit_robust": Case(jaxlsq.fit_robust, BATCH, Cost(200, 4)),
}


def main() -> int:
    import nvidia

    toolkit = Path(next(iter(nvidia.__path__)), "cu13")
    # The kernels are only counted, so their code need not be optimised.
    quick = "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={toolkit} {quick}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    sizes.BY_PLATFORM["cpu"] = sizes.GPU  # The default device here is still the CPU.
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    on_card = jax.sharding.make_single_device_sharding(topology.devices[0])

    def count(name: str) -> Cost:
        function, arguments, _ = CASES[name]
        placed = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=on_card) for a in arguments]
        return Program(jax.jit(function).lower(*placed).compile().as_text()).cost()

    names = [name for name in CASES if any(part in name for part in sys.argv[1:] or [""])]
    failures = 0
    with ThreadPoolExecutor(2) as pool:
        for name, cost in zip(names, pool.map(count, names), strict=True):
            limit = CASES[name].limit
            is_over = cost.kernels > limit.kernels or cost.waits > limit.waits
            failures += is_over
            print(
                f"{name:24} {cost.kernels:4} kernels (at most {limit.kernels}), "
                f"{cost.waits} waits (at most {limit.waits})" + " OVER" * is_over,
                flush=True,
            )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
