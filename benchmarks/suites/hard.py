"""What the repairs cost: correlated columns, and a few singular or invalid problems in a batch."""

import numpy as np

from benchmarks import contestants, problems
from benchmarks.contestants import AUTO
from benchmarks.harness import Bench
from benchmarks.problems import MEDIUM, SMALL, TINY, Problem

SINGULAR = "jaxlsq auto, 1% singular"
INVALID = "jaxlsq auto, 1% NaN"


def run(bench: Bench) -> None:
    dtype = bench.dtype()
    for shape in bench.shapes([TINY, SMALL, MEDIUM], quick=[TINY]):
        for exponent, target in [(3, 2.5), (8, 0.7)] if dtype == "float64" else []:
            cond = 10.0**exponent
            # With noisy targets, a stable solver's error reaches a large multiple of eps·cond.
            tolerance = 1e5 * cond * np.finfo(dtype).eps
            entrants = _correlated(bench, shape, cond)
            race = bench.race(f"cond 1e{exponent} {shape}", dtype, entrants, tolerance=tolerance)
            bench.figure(f"auto ({race.name})", race.speedup(AUTO), at_least=target)
        race = bench.race(f"spoiled {shape}", dtype, _spoiled(bench, shape, dtype))
        for name in [SINGULAR, INVALID]:
            cost = race.seconds(name) / race.seconds(AUTO)
            bench.figure(f"Time of {name} over clean ({shape}, {dtype})", cost, at_most=2)


def _correlated(bench, shape, cond):
    problem = problems.correlated(bench.rng(), shape, cond)
    yield contestants.ours(problem)
    # No peer's time depends on the conditioning, and on plain data the QR peers are the fastest.
    yield from contestants.qr_peers(problem)


def _spoiled(bench, shape, dtype):
    rng = bench.rng()
    clean = problems.plain(rng, shape, dtype)
    bad = rng.choice(shape.batch, max(1, shape.batch // 100), replace=False)
    yield contestants.ours(clean)

    X, coef = clean.X.copy(), clean.coef.copy()
    X[bad, :, -1] = X[bad, :, 0] if shape.p > 1 else 0
    inverse = np.linalg.pinv(X[bad].astype(np.float64), rcond=1e-10)
    coef[bad] = (inverse @ clean.y[bad, :, None])[..., 0]
    yield contestants.ours(Problem(X, clean.y, coef), name=SINGULAR)

    X, coef = clean.X.copy(), clean.coef.copy()
    X[bad, shape.n // 2, 0] = coef[bad] = np.nan
    yield contestants.ours(Problem(X, clean.y, coef), name=INVALID)
