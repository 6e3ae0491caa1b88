"""One small NumPy `fit`: the first call of a process, later calls, and new row counts."""

import concurrent.futures
import multiprocessing
import time

import jax
import numpy as np

import jaxlsq
from benchmarks import meters, problems
from benchmarks.harness import Bench, Contestant, Role

FIT = "jaxlsq fit"
SHAPE = problems.Shape(1, 100, 4)


def run(bench: Bench) -> None:
    dtype = bench.dtype()
    (X,), (y,), _ = problems.plain(bench.rng(), SHAPE, dtype)
    race = bench.race("later calls 100x4", dtype, _contestants(X, y))
    bench.figure(f"Speed-up of one fit ({race.name})", race.speedup(FIT), at_least=1)
    if bench.wants(case := f"first call 100x4, {dtype}"):
        seconds = _in_fresh_process(_first_call, X, y)
        bench.figure(f"One fit, after import ({case})", seconds, at_most=1, unit=" s")
    if bench.wants(case := f"row counts 3 to 202, {dtype}"):
        count = _in_fresh_process(_compilations, dtype)
        bench.figure(f"Compilations ({case})", count, at_most=10, unit="")


def _contestants(X, y):
    coef = problems.by_qr(np.c_[np.ones(len(X)), X], y)[None, 1:]
    yield Contestant(FIT, Role.OURS, jaxlsq.fit, (X, y), coef, answer=lambda f: f.coef[None])
    yield Contestant(
        "scikit-learn",
        Role.SAFE,
        _sklearn_fit,
        (X, y),
        coef,
        answer=lambda model: model.coef_[None],
        needs="sklearn",
    )


def _sklearn_fit(X, y):
    from sklearn.linear_model import LinearRegression

    return LinearRegression().fit(X, y)


def _in_fresh_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(
        max_workers=1,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=_ignore_compilation_cache,
    ) as pool:
        return pool.submit(function, *arguments).result()


def _ignore_compilation_cache():
    jax.config.update("jax_enable_compilation_cache", False)


def _first_call(X, y):
    start = time.perf_counter()
    jaxlsq.fit(X, y)
    return time.perf_counter() - start


def _compilations(dtype):
    with meters.compilation() as compilation:
        for n in range(3, 203):
            x = np.arange(n, dtype=dtype)
            np.testing.assert_allclose(jaxlsq.fit(x, 1 + 2 * x).params, [1, 2], rtol=1e-3)
    return compilation.count
