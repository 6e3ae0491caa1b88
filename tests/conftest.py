"""Fixtures for the whole suite. `jax_enable_x64` stays off, as users find it, unless asked for."""

import gc
import os
import pathlib

import hypothesis
import jax
import pytest

from jaxlsq._kernels import sizes

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # Each worker has one core, on which the threads of BLAS would only wait for one another.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(50_000)  # Tracing makes many objects that live on.
    if "JAXLSQ_TEST_GPU_SIZES" in os.environ:  # The GPU's tiles and kernels, on any device.
        sizes.BY_PLATFORM["cpu"] = sizes.GPU
    config.addinivalue_line("markers", "optimised: about rounding, so compiled as users compile")


@pytest.fixture(scope="session")
def reference():
    """The folder of public reference data, with `nist`, `hb` and `real` inside it."""
    folder = os.environ.get("JAXLSQ_REFERENCE_DATA")
    if not folder:
        pytest.skip("JAXLSQ_REFERENCE_DATA is not set")
    return pathlib.Path(folder)


@pytest.fixture
def x64():
    """Float64 JAX arrays, for one test."""
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def optimisation(request):
    """Skip LLVM's optimiser, which is over half of compiling, unless a test is marked `optimised`.

    XLA's own rewrites still run. Set JAXLSQ_TEST_OPTIMISED=1 to compile as users do throughout.
    """
    wanted = "JAXLSQ_TEST_OPTIMISED" in os.environ or request.node.get_closest_marker("optimised")
    if wanted and jax.config.read("jax_disable_most_optimizations"):
        jax.clear_caches()  # What is held in memory may have been compiled the quick way.
    jax.config.update("jax_disable_most_optimizations", not wanted)
