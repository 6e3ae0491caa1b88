"""The ways by which one batch of problems can reach the solver.

Which kernel sums the rows, and which factors them, depends on the kind and shape of the arrays and
on the function called. Each route rearranges the same problems so as to reach one of these, without
changing their exact answers, and hands back the results in the order of the batch.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxlsq

from . import problems
from .problems import Batch

# Enough problems, and with 16 rows each enough rows, for the kernels that work across a batch.
LARGE_BATCH = 4096
# A NumPy batch is compiled in tiles from about two thirds of this size.
COMPILED_BYTES = 96 * 2**20
# A power of 4, so that the lengths of the columns grow by an exact factor.
TALL_REPEATS = 4**7
# Another, for rows that are repeated in place.
STRETCH = 4**3
# Each X is solved under this many different weightings, each repeated this often.
WEIGHTINGS, WEIGHTING_REPEATS = 4, 64
DEVICES = 4


class Outcome(NamedTuple):
    """What is judged of a result. Routes give each field the leading axes `[copies, problems]`."""

    status: np.ndarray
    rank: np.ndarray
    coef: np.ndarray
    intercept: np.ndarray

    @classmethod
    def of(cls, result):
        intercept = result.intercept if isinstance(result, jaxlsq.Fit) else 0 * result.rank
        return cls(result.status, result.rank, result.coef, intercept)

    def map(self, function):
        return Outcome(*map(function, self))


def _unchanged(batch):
    return batch


@dataclasses.dataclass(frozen=True)
class Route:
    solve: Callable[..., Outcome]
    """Takes a batch, and a function that turns a public function into the one to call."""
    jit: bool = False
    pose: Callable[[Batch], Batch] = _unchanged
    """Gives the problems that are solved and judged, where the route must adapt them."""

    def given(self, **options):
        """This route with other options for `solve`, such as `repeats`."""
        return dataclasses.replace(self, solve=functools.partial(self.solve, **options))

    def run(self, batch, method):
        """The problems as they were posed, and their `Outcome`."""

        def wrap(function, **static):
            def call(*arrays, **options):
                return Outcome.of(function(*arrays, method=method, **static, **options))

            call = jax.jit(call) if self.jit else call
            return lambda *arrays, **options: call(*arrays, **options).map(np.asarray)

        batch = self.pose(batch)
        # Users with NumPy data leave JAX at its default.
        with (
            jax.enable_x64(self.jit and batch.X.dtype == np.float64),
            warnings.catch_warnings(action="ignore", category=jaxlsq.FitWarning),
        ):
            return batch, self.solve(batch, wrap)


def _driver(batch):
    return jaxlsq.fit if batch.intercept else jaxlsq.lstsq


def _tile(array, repeats):
    return np.tile(array, (repeats, *(1,) * (array.ndim - 1)))


def _repeated(batch, wrap, repeats):
    options = {name: _tile(array, repeats) for name, array in batch.arrays.items()}
    outcome = wrap(_driver(batch))(_tile(batch.X, repeats), _tile(batch.y, repeats), **options)
    return outcome.map(lambda a: a.reshape(repeats, len(batch.X), *a.shape[1:]))


def _once(batch, wrap):
    return _repeated(batch, wrap, 1)


def _large_batch(batch, wrap):
    return _repeated(batch, wrap, math.ceil(LARGE_BATCH / len(batch.X)))


def _tiles(batch, wrap, repeats=None):
    return _repeated(batch, wrap, repeats or math.ceil(COMPILED_BYTES / batch.X.nbytes))


def _shared_design(batch, wrap):
    """One call for each X, which `problems.reweighted` has put in consecutive problems."""
    fit, outcomes = wrap(jaxlsq.fit), []
    for i in range(0, len(batch.X), WEIGHTINGS):
        weights = _tile(batch.arrays["weights"][i : i + WEIGHTINGS], WEIGHTING_REPEATS)
        outcome = fit(batch.X[i], batch.y[i], weights=weights, ridge=batch.arrays["ridge"][i])
        outcomes.append(outcome.map(lambda a: a.reshape(-1, WEIGHTINGS, *a.shape[1:])))
    return Outcome(*(np.concatenate(parts, 1) for parts in zip(*outcomes, strict=True)))


def _taller(batch):
    """The answers of the problems whose rows are repeated. The rows are left to `_tall`."""
    return dataclasses.replace(batch, answers=[a.repeated(TALL_REPEATS) for a in batch.answers])


def _tall(batch, wrap):
    solve, outcomes = wrap(_driver(batch)), []
    for i, (X, y) in enumerate(zip(batch.X, batch.y, strict=True)):
        options = {
            name: TALL_REPEATS * array[i] if name == "ridge" else _tile(array[i], TALL_REPEATS)
            for name, array in batch.arrays.items()
        }
        outcomes.append(solve(_tile(X, TALL_REPEATS), _tile(y, TALL_REPEATS), **options))
    return Outcome(*(np.stack(parts)[None] for parts in zip(*outcomes, strict=True)))


def _stretched(batch):
    """Each row many times in succession, as in a designed experiment: equal terms round alike."""
    options = batch.options and {
        name: STRETCH * array if name == "ridge" else array.repeat(STRETCH, 1)
        for name, array in batch.options.items()
    }
    answers = [answer.repeated(STRETCH) for answer in batch.answers]
    return Batch(batch.X.repeat(STRETCH, 1), batch.y.repeat(STRETCH, 1), options, answers)


def _groups(batch, wrap):
    count, n, p = batch.X.shape
    order = np.random.default_rng(0).permutation(count * n)
    options = {
        name: array if name == "ridge" else array.ravel()[order]
        for name, array in batch.arrays.items()
    }
    fit = wrap(jaxlsq.fit_groups, num_groups=count, intercept=batch.intercept)
    labels = (order // n).astype(np.int32)
    outcome = fit(batch.X.reshape(-1, p)[order], batch.y.ravel()[order], labels, **options)
    return outcome.map(lambda a: a[None])


def _windows(batch, wrap):
    n = batch.X.shape[1]
    # Windows are summed in blocks. Half a window of other rows first makes each straddle two.
    lead = n // 2

    def series(array):
        return np.concatenate([array[-1, :lead], *array])

    fit = wrap(jaxlsq.fit_rolling, window=n, min_obs=1, intercept=batch.intercept)
    options = {name: series(array) for name, array in batch.arrays.items()}
    outcome = fit(series(batch.X), series(batch.y), **options)
    return outcome.map(lambda a: a[None, lead + n - 1 :: n])


def _stream(batch, wrap):
    options, n = dict(batch.arrays), batch.X.shape[1]
    rows = [batch.X, batch.y, *([options.pop("weights")] if "weights" in options else [])]
    chunks = zip(*(np.split(array, [1, n // 2], axis=1) for array in rows), strict=True)
    outcome = wrap(jaxlsq.fit_stream, intercept=batch.intercept)(chunks, **options)
    return outcome.map(lambda a: a[None])


def _shards(batch, wrap):
    """Needs `DEVICES` CPU devices, and a number of rows that they divide."""
    mesh = jax.make_mesh((DEVICES,), ("rows",), devices=jax.devices("cpu")[:DEVICES])

    def place(array, *spec):
        return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))

    options = {
        name: place(array) if name == "ridge" else place(array, None, "rows")
        for name, array in batch.arrays.items()
    }
    X, y = place(batch.X, None, "rows"), place(batch.y, None, "rows")
    return wrap(_driver(batch))(X, y, **options).map(lambda a: a[None])


def _on_both(name, solve, **options):
    return {name: Route(solve, **options), f"{name}-jit": Route(solve, jit=True, **options)}


ROUTES = {
    "numpy": Route(_once),
    "jit": Route(_once, jit=True),
    # Up to 8 columns, fused sums and an unrolled Cholesky; up to 24, Cholesky across the batch.
    "batch-jit": Route(_large_batch, jit=True),
    "tiles": Route(_tiles),
    **_on_both(
        "weightings", _shared_design, pose=functools.partial(problems.reweighted, times=WEIGHTINGS)
    ),
    **_on_both("tall", _tall, pose=_taller),
    **_on_both("stretches", _once, pose=_stretched),
    **_on_both("groups", _groups),
    # A series has one ridge for all its windows, so the problems cannot keep their own.
    **_on_both("windows", _windows, pose=problems.without_ridge),
    "stream": Route(_stream),
    "shards-jit": Route(_shards, jit=True),
}
