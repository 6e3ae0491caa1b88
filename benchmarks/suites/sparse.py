"""Sparse X against SciPy's lsmr, which is run until it is about as accurate as it can be."""

import os
import warnings
from pathlib import Path

import numpy as np

import jaxlsq
from benchmarks.harness import Bench, Contestant, Role
from benchmarks.scripts import compressed

OURS, PEER = "jaxlsq", "SciPy lsmr"
HARWELL_BOEING = "well1033", "illc1033", "well1850", "illc1850"


def run(bench: Bench) -> None:
    if "float64" not in bench.settings.dtypes or not bench.has(PEER, "scipy"):
        return
    cases = {"1000000x50000": _large(50_000)}
    if folder := os.environ.get("JAXLSQ_REFERENCE_DATA"):
        cases |= {name: _harwell_boeing(Path(folder) / "hb", name) for name in HARWELL_BOEING}
    else:
        bench.skipped["Harwell-Boeing"] = "JAXLSQ_REFERENCE_DATA is not set"
    for name, contestants in cases.items():
        race = bench.race(f"sparse {name}", "float64", contestants, tolerance=1e-10)
        bench.figure(f"Speed-up ({race.name})", race.speedup(OURS), at_least=1)
    if not bench.settings.quick:
        bench.race("sparse 1000000x2000", "float64", _large(2000), tolerance=1e-10)
        bench.race("sparse collinear dummies 100000x1000", "float64", _dummies())


def _both(X, y, expected, tolerance=compressed.LSMR_TOLERANCE):
    yield Contestant(OURS, Role.OURS, compressed.our_fit, (X, y), expected)
    yield Contestant(PEER, Role.SAFE, compressed.their_fit, (X, y, tolerance), expected)


def _large(columns):
    X, y = compressed.data(columns=columns)
    yield from _both(X, y, compressed.their_fit(X, y, 0))


def _harwell_boeing(folder, name):
    import scipy.io

    X = scipy.io.mmread(folder / f"{name}.mtx.gz", spmatrix=False).tocsr()
    y = scipy.io.mmread(folder / f"{name}_rhs1.mtx.gz", spmatrix=False)[:, 0]
    yield from _both(X, y, np.linalg.lstsq(X.toarray(), y)[0][None], 1e-14)


def _dummies(rows=100_000, levels=(700, 200, 90, 10)):
    import scipy.sparse

    rng = np.random.default_rng(0)
    parts = [scipy.sparse.eye_array(n, format="csr")[rng.integers(0, n, rows)] for n in levels]
    X = scipy.sparse.hstack(parts, "csr")
    y = X @ rng.standard_normal(X.shape[1]) + rng.standard_normal(rows)
    expected = compressed.their_fit(X, y, 0)
    yield from _both(X, y, expected)
    yield Contestant(f"{OURS} cg", Role.OURS, _by_cg, (X, y), expected)


def _by_cg(X, y):
    with warnings.catch_warnings(action="ignore", category=jaxlsq.FitWarning):
        return jaxlsq.lstsq(X, y, method="cg").coef[None]
