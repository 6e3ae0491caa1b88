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
from jaxlsq._methods.ladder import FIRST_RUNG
from jaxlsq._runners import traced
from jaxlsq._sources.dense import Dense
from jaxlsq._stages.rows import Rows
from jaxlsq._stages.spec import Spec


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


def test_large_numpy_data_go_to_a_gpu_in_large_slices_of_bounded_size(accelerator):
    X, y = (np.broadcast_to(1.0, (10**7, 64, p)) for p in (7, 1))
    source = Dense(Rows(X, y, None, X.dtype), Spec(np.ones(1), np.zeros(1)))
    pieces = list(source.pieces(None, FIRST_RUNG, large=True))
    assert all(piece.compiles for piece in pieces)
    megabytes = [(p.picked.stop - p.picked.start) * source.problem_bytes() / 2**20 for p in pieces]
    assert 16 <= min(megabytes) <= max(megabytes) <= 64
