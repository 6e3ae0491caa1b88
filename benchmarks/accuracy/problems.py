"""Seeded hard problems of one shape, stacked into a batch, with their exact solutions."""

import dataclasses
import warnings

import numpy as np

import jaxlsq

from . import exact

# The largest column scale, as a share of the dtype's exponent range. At the last, squares overflow.
SCALE_RANGES = (0, 0, 0.1, 0.3, 0.75)
# A mild problem has full rank, squares that fit, and a condition number up to 1/eps to this power.
MILD_POWER = 0.25


@dataclasses.dataclass(frozen=True)
class Batch:
    """Problems for `lstsq`, or for `fit` where there are `options`."""

    X: np.ndarray
    y: np.ndarray
    options: dict | None
    answers: list[exact.Exact]

    @classmethod
    def of(cls, X, y, options):
        """Find the exact answers. Each of the `options` has an entry for every problem."""
        answers = [
            exact.solve(
                X[i],
                y[i],
                intercept=options is not None,
                **{name: array[i] for name, array in (options or {}).items()},
            )
            for i in range(len(X))
        ]
        return cls(X, y, options, answers)

    @property
    def intercept(self):
        return self.options is not None

    @property
    def arrays(self):
        """The weights and the ridge, where there are any."""
        return self.options or {}

    def solve(self, method):
        with warnings.catch_warnings(action="ignore", category=jaxlsq.FitWarning):
            if self.options is None:
                return jaxlsq.lstsq(self.X, self.y, method=method)
            return jaxlsq.fit(self.X, self.y, method=method, **self.options)


def conditioned(rng, n, p, cond):
    """An n × p matrix of norm 1 whose singular values fall to 1/cond, evenly or at the end."""
    k = min(n, p)
    U, V = (np.linalg.qr(rng.normal(size=(size, k)))[0] for size in (n, p))
    fall = np.linspace(0, 1, k) ** rng.choice([1, 30])
    return (U * cond**-fall) @ V.T


def target(rng, X, noise):
    """A combination of X's columns, plus a residual orthogonal to them of that relative size."""
    signal = X @ rng.normal(size=X.shape[1])
    Q = np.linalg.qr(X)[0]
    residual = rng.normal(size=len(X))
    residual -= Q @ (Q.T @ residual)
    return signal + noise * (exact.norm(signal) or 1) * residual / np.sqrt(len(X))


def draw(rng, n, p, dtype, mild=False):
    """X, y, weights and ridge, with every source of difficulty chosen independently."""
    info = np.finfo(dtype)
    rank = p if mild or rng.random() < 0.6 else rng.integers(p)
    X = conditioned(rng, n, rank, float(info.eps) ** -(rng.random() * (MILD_POWER if mild else 1)))
    y = target(rng, X, rng.choice([0, np.sqrt(info.eps), 1, 100]))
    if rng.random() < 0.3:
        X = X + rng.normal(size=rank) * float(info.eps) ** -rng.uniform(0, 0.8, rank)
        y = y + rng.normal() * float(info.eps) ** -rng.uniform(0, 0.5)

    # Dependences must survive rounding: small integers, or copies scaled by powers of two.
    if rank < p and (rank == 0 or rng.random() < 0.5):
        X = 1.0 * rng.integers(-9, 10, (n, rank)) @ rng.integers(-3, 4, (rank, p))
        y = y + rng.normal(size=n)
    elif rank < p:
        copies = X[:, rng.integers(rank, size=p - rank)] * rng.choice([-2, -1, 0.5, 1], p - rank)
        X = rng.permutation(np.hstack([X, copies]), axis=1)

    reach = int(rng.choice(SCALE_RANGES[:-1] if mild else SCALE_RANGES) * info.maxexp)
    exponents = rng.integers(-reach, reach + 1, p)
    if rng.random() < 0.3:
        exponents[:] = exponents[0]
        y = np.ldexp(y, exponents[0])
    X = np.ldexp(X, exponents)

    weights = 10 ** (rng.choice([0, 1, 4]) * rng.uniform(-1, 1, n))
    weights[1:][rng.random(n - 1) < rng.choice([0, 0.2])] = 0
    ridge = np.zeros(p)
    if reach < info.maxexp / 3 and rng.random() < 0.4:
        ridge = np.ldexp(float(info.eps) ** rng.uniform(-0.1, 1.5), 2 * exponents)
        ridge[(rng.random(p) < 0.2) | (ridge < info.tiny)] = 0
    return [a.astype(dtype) for a in (X, y, weights, ridge)]


def batch(driver, count, n, p, dtype, seed=0, mild=0):
    """Problems for "lstsq", for "fit", or for "weighted": `fit` with weights and ridge.

    Nearly all end on the last rung. So that the answers of the fast kernels are judged too, `mild`
    of them can be drawn from an easier range, and are then spread among the others.
    """
    rng = np.random.default_rng([seed, n, p, np.dtype(dtype).itemsize, len(driver)])
    problems = [draw(rng, n, p, dtype, mild=i * mild % count < mild) for i in range(count)]
    X, y, weights, ridge = map(np.stack, zip(*problems, strict=True))
    options = {"lstsq": None, "fit": {}, "weighted": {"weights": weights, "ridge": ridge}}
    return Batch.of(X, y, options[driver])


def reweighted(batch, times):
    """Each "weighted" problem so many times: under its own weights, then those of the next ones."""
    own = np.arange(len(batch.X)).repeat(times)
    lender = (own + np.arange(len(own)) % times) % len(batch.X)
    options = {"weights": batch.arrays["weights"][lender], "ridge": batch.arrays["ridge"][own]}
    return Batch.of(batch.X[own], batch.y[own], options)


def without_ridge(batch):
    if "ridge" not in batch.arrays:
        return batch
    return Batch.of(batch.X, batch.y, {"weights": batch.arrays["weights"]})
