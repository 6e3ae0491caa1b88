"""Time and memory at ten times the problems, and at ten times the rows."""

import numpy as np

from benchmarks import contestants, problems
from benchmarks.contestants import AUTO
from benchmarks.harness import Bench
from benchmarks.problems import TINY, Problem, Shape

LARGE = "jaxlsq auto, tenfold"
# "About tenfold": the smaller case gains a little from the cache.
GROWTH = 12


def run(bench: Bench) -> None:
    dtype = bench.dtype()
    for shape in bench.shapes([TINY, Shape(1, 1_000_000, 8)], quick=[TINY]):
        axis = "batch" if shape.batch > 1 else "rows"
        race = bench.race(f"tenfold {axis} {shape}", dtype, _contestants(bench, shape, dtype))
        growth = race.seconds(LARGE) / race.seconds(AUTO)
        bench.figure(f"Growth of time ({race.name})", growth, at_most=GROWTH)
        # X is counted, because the extra memory alone can be too small to measure a ratio of.
        size = shape.bytes(dtype)
        growth = (10 * size + race.extra_bytes(LARGE)) / (size + race.extra_bytes(AUTO))
        bench.figure(f"Growth of memory, X included ({race.name})", growth, at_most=GROWTH)


def _contestants(bench, shape, dtype):
    X, y, coef = problem = problems.plain(bench.rng(), shape, dtype)
    yield contestants.ours(problem)

    def tenfold(array, axis):
        return np.concatenate([array] * 10, axis)

    if shape.batch > 1:
        large = Problem(tenfold(X, 0), tenfold(y, 0), tenfold(coef, 0))
    else:
        large = Problem(tenfold(X, 1), tenfold(y, 1), coef)
    yield contestants.ours(large, name=LARGE)
