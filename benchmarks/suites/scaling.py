"""Time and memory at ten times the problems, and at ten times the rows, in any layout."""

import math

import numpy as np

import jaxlsq
from benchmarks import contestants, libraries, problems
from benchmarks.contestants import AUTO
from benchmarks.harness import Bench, Contestant, Role
from benchmarks.problems import TINY, Problem, Shape

LARGE = "jaxlsq auto, tenfold"
# "About tenfold": the smaller case gains a little from the cache.
GROWTH = 12
# Of X, or of y if that is larger.
EXTRA_MEMORY = 0.25

# The shapes of X and y, whose None is a length that grows. Axes lie in memory in the given order,
# which only NumPy allows; by default, in their own.
LAYOUTS = {
    "two batch axes": ((None, 100, 64, 8), (None, 100, 64)),
    "swapped axes": ((None, 100, 64, 8), (None, 100, 64), (1, 0, 2, 3)),
    "batch last in memory": ((None, 100, 64, 8), (None, 100, 64), (3, 2, 1, 0)),
    "shared y": ((None, 100, 64, 8), (1, 100, 64)),
    "X shared along the last axis": ((None, 100, 1, 64, 8), (None, 100, 8, 64)),
    "X shared along the first axis": ((1, None, 100, 64, 8), (8, None, 100, 64)),
    "shared X and two targets": ((1, None, 100, 64, 8), (4, None, 100, 64, 2)),
    "one X for a batch of y": ((1, 1, 256, 8), (None, 200, 256)),
    "many targets": ((256, 8), (256, None)),
    "two tall problems": ((2, None, 8), (2, None)),
}
# The views of NumPy that have no such order, as functions of a plain X.
VIEWS = {
    "broadcast X": lambda X: np.broadcast_to(X[:, :1], X.shape),
    "strided X": lambda X: X.repeat(2, 1)[:, ::2],
}
# The numbers in the larger of X and y, before they grow tenfold.
ENTRIES = 4_000_000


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
    for layout in ["shared X and two targets"] if bench.settings.quick else [*LAYOUTS, *VIEWS]:
        is_view = layout in VIEWS or len(LAYOUTS[layout]) > 2
        for library in [libraries.NumPy] if is_view else [libraries.NumPy, libraries.Jax]:
            entrants = _laid_out(bench.rng(), layout, dtype, library)
            race = bench.race(f"layout: {layout}, {library.__name__}", dtype, entrants)
            growth = race.seconds(LARGE) / race.seconds(AUTO)
            bench.figure(f"Growth of time ({race.name})", growth, at_most=GROWTH)
            share = race.extra_bytes(LARGE) / (10 * ENTRIES * np.dtype(dtype).itemsize)
            bench.figure(f"Extra memory over the data ({race.name})", share, at_most=EXTRA_MEMORY)


def _laid_out(rng, layout, dtype, library):
    of_X, of_y, *order = LAYOUTS.get(layout, LAYOUTS["two batch axes"])
    unit = max(math.prod(filter(None, shape)) for shape in (of_X, of_y))
    for name, length in (AUTO, ENTRIES // unit), (LARGE, 10 * (ENTRIES // unit)):
        X, y = (rng.standard_normal([n or length for n in s], dtype) for s in (of_X, of_y))
        if order:
            X = np.ascontiguousarray(X.transpose(*order)).transpose(np.argsort(*order))
        X = VIEWS[layout](X) if layout in VIEWS else X
        A, Y = X.astype(np.float64, copy=False), y if y.ndim == X.ndim else y[..., None]
        coef = np.linalg.solve(A.mT @ A, A.mT @ Y)
        coef = coef if y.ndim == X.ndim else coef[..., 0]
        yield Contestant(name, Role.OURS, jaxlsq.lstsq, (X, y), coef, library, contestants.coef_of)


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
