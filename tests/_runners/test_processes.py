"""Forks, interrupts and JAX's strict modes, on work that is compiled in tiles."""

import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import jaxlsq
from jaxlsq._runners.host import Collector
from tests.placement import compile_tiles

FORK = """
import multiprocessing, numpy as np, jaxlsq
from jaxlsq._kernels import sizes
sizes.MODEST_BYTES = 0
X = np.random.default_rng(0).normal(size=(64, 20, 1))
jaxlsq.lstsq(X, 3 * X[..., 0])

def work(method):
    try:
        if method is None:
            return jaxlsq.RowSummary.of(X, 3 * X[..., 0]).fit().coef
        return jaxlsq.lstsq(X, X[..., 0], method=method)
    except RuntimeError as error:
        return str(error)

with multiprocessing.get_context("fork").Pool(1) as pool:
    coef, refusal = pool.map_async(work, [None, "gd"]).get(60)
np.testing.assert_allclose(coef, 3)
assert "spawn" in refusal
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_worker_fits_on_numpy_or_names_the_cure():
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORK], check=True, timeout=120)


def test_an_interrupt_stops_every_thread_within_a_tile(monkeypatch):
    X = np.broadcast_to(np.random.default_rng(0).normal(size=(200, 70)), (4000, 200, 70))
    visits, put = [], Collector.put

    def interrupted(*arguments):
        visits.append(threading.current_thread())
        if visits[-1] is threading.main_thread():
            raise KeyboardInterrupt
        put(*arguments)

    monkeypatch.setattr(Collector, "put", interrupted)
    monkeypatch.setattr("jaxlsq._kernels.sizes.THREADED_COLUMNS", 70)
    with pytest.raises(KeyboardInterrupt):
        jaxlsq.lstsq(X, X[..., 0] ** 2)
    assert len(visits) - visits.index(threading.main_thread()) <= 9  # of over a hundred


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
def test_numpy_calls_work_in_jaxs_strict_modes(monkeypatch):
    compile_tiles(monkeypatch)
    X = np.random.default_rng(0).normal(size=(64, 20, 1))
    X[0, 0] = np.inf
    with jax.transfer_guard("disallow"), jax.debug_infs(True), jax.debug_nans(True):
        f = jaxlsq.fit(X, 3 * X[..., 0] + 1)
        np.testing.assert_allclose(f.conf_int()[1:, 1], 3)
    assert f.status[0] == jaxlsq.Status.INVALID_DATA
