"""Standard errors and p-values for a batch of NumPy problems."""

import functools
import importlib

import numpy as np

import jaxlsq
from benchmarks.harness import Bench, Contestant, Role
from benchmarks.problems import SMALL

COEF = "jaxlsq fit, cov=None"
FIT = "jaxlsq fit, stderr and pvalues"
LOOP = "statsmodels loop"
# The loop is given this many problems, and its time is scaled up.
LOOPED = 200


def run(bench: Bench) -> None:
    for shape in bench.shapes([SMALL], quick=[SMALL]):
        for cov, target in (("classical", 50), ("HC3", 30)):
            race = bench.race(f"{cov} errors {shape}", "float64", _errors(bench, shape, cov))
            speedup = race.speedup(FIT, LOOP)
            bench.figure(f"Against statsmodels ({race.name})", speedup, at_least=target)
            cost = race.seconds(FIT) / race.seconds(COEF)
            bench.figure(f"Time over coefficients alone ({race.name})", cost, at_most=2)


def _errors(bench, shape, cov):
    """Effects are a few standard errors wide, where tail areas take the most work."""
    rng, (batch, n, p) = bench.rng(), shape
    X = rng.standard_normal(shape)
    effects = rng.normal(0, 3 / n**0.5, (batch, p, 1))
    y = (X @ effects)[..., 0] + rng.standard_normal((batch, n))

    A = np.concatenate([np.ones((batch, n, 1)), X], axis=-1)
    influence = np.linalg.solve(A.mT @ A, A.mT)
    params = influence @ y[..., None]
    r = y - (A @ params)[..., 0]
    if cov == "HC3":
        variance = (r / (1 - (A * influence.mT).sum(-1))) ** 2
    else:
        variance = (r**2).sum(-1, keepdims=True) / (n - p - 1)
    stderr = np.sqrt((influence**2 * variance[:, None]).sum(-1))

    def ours(X, y):
        f = jaxlsq.fit(X, y, cov=cov)
        return f.stderr, f.pvalues

    def loop(A, y):
        OLS = importlib.import_module("statsmodels.regression.linear_model").OLS
        kind = "nonrobust" if cov == "classical" else cov
        fits = (OLS(*pair).fit(cov_type=kind, use_t=True) for pair in zip(y, A, strict=True))
        return np.stack([(f.bse, f.pvalues) for f in fits], axis=1)

    contestant = functools.partial(Contestant, expected=stderr, answer=lambda both: both[0])
    yield contestant(FIT, Role.OURS, ours, (X, y))
    count = min(LOOPED, batch)
    part = A[:count], y[:count]
    yield contestant(LOOP, Role.SAFE, loop, part, needs="statsmodels", share=count / batch)
    if cov == "classical":
        alone = functools.partial(jaxlsq.fit, cov=None)
        yield Contestant(COEF, Role.OURS, alone, (X, y), params[:, 1:, 0], answer=lambda f: f.coef)
