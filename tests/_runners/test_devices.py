"""The path that arrays on an accelerator take, with a CPU standing in for it."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq
from benchmarks import meters
from jaxlsq import Status
from jaxlsq._kernels import platforms, sizes
from jaxlsq._runners import traced


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr("jaxlsq._api.execution.in_host_memory", lambda tree: False)
    monkeypatch.setitem(sizes.BY_PLATFORM, "cpu", sizes.GPU._replace(small_tile_bytes=0))


def test_an_eager_call_compiles_its_repairs_only_when_it_needs_them(accelerator, monkeypatch):
    sizes_of_trips, update = [], traced.update
    monkeypatch.setattr(traced, "update", lambda *a: sizes_of_trips.append(a[-1]) or update(*a))
    X = np.random.default_rng(0).normal(size=(212, 19, 2)).astype("f4")
    for singular, programs in [(0, 1), (5, 1), (212, 0)]:
        X[:singular, :, 1] = X[:singular, :, 0]
        data = jnp.asarray(X.copy()), jnp.asarray(2 * X.sum(-1))
        with meters.compilation() as compilation:
            solution = jaxlsq.lstsq(*data)
        assert compilation.count == programs
        assert bool(sizes_of_trips) == (singular > 0)
        np.testing.assert_allclose(solution.coef, 2, rtol=1e-4)
        deficient = np.asarray(solution.status) == Status.RANK_DEFICIENT
        np.testing.assert_array_equal(deficient, np.arange(212) < singular)
    assert min(sizes_of_trips) >= 212 / 4


@pytest.mark.parametrize(("platform", "is_used"), [("gpu", True), ("tpu", False), ("METAL", False)])
def test_numpy_data_go_to_the_cpu_if_the_device_has_no_float64(platform, is_used, monkeypatch):
    device = types.SimpleNamespace(platform=platform)
    monkeypatch.setattr(platforms, "default_device", lambda: device)
    assert platforms.device_for_numpy() is (device if is_used else jax.devices("cpu")[0])
    assert platforms.device_tuning() is sizes.GPU
