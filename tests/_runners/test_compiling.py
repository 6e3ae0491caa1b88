"""What is compiled, by count."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxlsq
from benchmarks import meters
from jaxlsq._kernels import sizes
from jaxlsq._runners.compiling import compiled
from tests.placement import compile_tiles

EXPLORE = """
import sys, numpy as np, pandas as pd, jaxlsq
rng = np.random.default_rng(0)
frame = pd.DataFrame(rng.normal(size=(400, 3)), columns=list("aby")).assign(g=np.arange(400) % 9)
X, y = frame[["a", "b"]], frame["y"]
for cov in ("classical", "HC3", jaxlsq.HAC(2), jaxlsq.Cluster("g")):
    f = jaxlsq.ols("y ~ a + b + I(2 * a)", frame, cov=cov)
    f.summary(), f.to_frame(), f.predict_interval(frame), jaxlsq.diagnose(f, frame)
jaxlsq.fit_groups(X, y, frame["g"]).summary(), jaxlsq.fit_rolling(X, y, 30).predict(X, lag=1)
jaxlsq.ridge_cv(X, y), jaxlsq.fit_robust(X, y), jaxlsq.fit_stream([(X, y)])
jaxlsq.sklearn.RidgeCV().fit(X, y).predict(X)
assert "jax" not in sys.modules

import jax
np.testing.assert_allclose(jax.jit(lambda f: f.params)(f), f.params, rtol=1e-6)
"""


def test_modest_numpy_work_never_loads_jax_and_its_results_are_pytrees_afterwards():
    subprocess.run([sys.executable, "-W", "ignore", "-c", EXPLORE], check=True, timeout=120)


def test_exploring_a_frame_compiles_nothing():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(4000, 4)), columns=list("abcy"))
    frame["g"] = np.arange(4000) % 50
    with meters.compilation() as compilation:
        for formula in ("y ~ a", "y ~ a * b", "y ~ a + C(g)"):
            for cov in ("classical", "HC1", jaxlsq.Cluster("g")):
                f = jaxlsq.ols(formula, frame, cov=cov, min_obs=len(formula))
                assert "Pr(>|t|)" in str(f.summary())
        jaxlsq.ols("y ~ a + c", frame, by="g").to_frame()
    assert not compilation.spans


@pytest.mark.parametrize("forced", [False, True], ids=["as it is", "all taken for large"])
def test_forty_ragged_tables_compile_at_most_twenty_programs(forced, monkeypatch):
    rng = np.random.default_rng(0)
    if forced:
        compile_tiles(monkeypatch)
    with meters.compilation() as compilation:
        for _ in range(40):
            lengths = rng.integers(5, rng.integers(8, 60), rng.integers(20, 20_000))
            groups = np.arange(len(lengths)).repeat(lengths)
            x = rng.normal(size=len(groups))
            f = jaxlsq.fit_groups(x, groups * x + groups * rng.normal(size=len(x)) + x**2, groups)
            np.testing.assert_array_equal(f.nobs, lengths)
    assert (compilation.count > 0) == forced
    assert compilation.count <= 20


def test_a_dozen_large_batches_compile_at_most_four_programs():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(70_000, 40, 2)), rng.normal(size=(70_000, 40))
    with meters.compilation() as compilation:
        for min_obs, count in enumerate(range(36_000, 70_000, 2900)):
            f = jaxlsq.fit(X[:count], y[:count], min_obs=min_obs)
    assert 0 < compilation.count <= 4
    A = np.column_stack([np.ones(40), X[count - 1]])
    np.testing.assert_allclose(f.params[-1], np.linalg.lstsq(A, y[count - 1])[0], rtol=1e-10)


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_a_repair_compiles_only_when_many_problems_need_it(array, monkeypatch):
    compile_tiles(monkeypatch)
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4096, 37, 2)).astype("f4"), rng.normal(size=(4096, 37)).astype("f4")
    for singular, programs in [(0, 1), (3, 0), (4096, 1)]:
        X[:singular, :, 1] = 0
        data = array(X.copy()), array(y)
        with meters.compilation() as compilation:
            solution = jaxlsq.lstsq(*data)
        assert compilation.count == programs
        assert np.count_nonzero(np.asarray(solution.rung) == 3) == singular


def test_programs_are_let_go_once_there_are_too_many(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_PROGRAMS", 4)

    def programs_for(lengths):
        with meters.compilation() as compilation:
            for n in lengths:
                assert np.asarray(compiled(jnp.sum, np.ones(n, "f4"))) == n
        return compilation.count

    assert programs_for(range(1, 10)) == 9
    assert programs_for([1]) == 1
    assert programs_for([1, 1]) <= 1


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
def test_the_same_call_gives_the_same_bits_however_threads_and_buffers_fall(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50_001, 40, 2)), rng.normal(size=(50_001, 40))
    X[::700, :, 1] = X[::700, :, 0] + 1e-3 * X[::700, :, 1]
    X[::9000, :, 1] = 1
    first = jaxlsq.fit(X, y)
    monkeypatch.setattr(sizes, "MAX_THREADS", 1)
    moved = np.empty(X.size + 1)[1:].reshape(X.shape)
    moved[:] = X
    assert set(first.rung) == {1, 2, 3}
    for a, b in zip(*map(jax.tree.leaves, (first, jaxlsq.fit(moved, y))), strict=True):
        np.testing.assert_array_equal(a, b)
