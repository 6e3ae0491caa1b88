"""Worker and firm effects on a million rows, with errors clustered by worker."""

import numpy as np

WORKERS, FIRMS, YEARS = 100_000, 2000, 10
# In the weakly connected panel so many workers move each year, and only so far.
MOVING, REACH = 0.03, 3
# pyfixest stops its iteration early, which leaves under this much in its answer.
TOLERANCE = 1e-6
FORMULA = "y ~ a + b + c | worker + firm"


def data(*, weak=False, scale=1):
    import pandas as pd

    rng, shape = np.random.default_rng(0), (WORKERS * scale, YEARS)
    firm = rng.integers(0, FIRMS, shape)
    if weak:
        moves = rng.integers(-REACH, REACH + 1, shape) * (rng.random(shape) < MOVING)
        firm = np.clip(firm[:, :1] + moves.cumsum(1), 0, FIRMS - 1)
    worker, firm = np.arange(shape[0]).repeat(YEARS), firm.ravel()
    effects = rng.standard_normal(shape[0])[worker] + rng.standard_normal(FIRMS)[firm]
    X = rng.standard_normal((3, len(firm))) + effects / 2
    y = np.array([1, -1, 0.5]) @ X + effects + rng.standard_normal(len(firm))
    return pd.DataFrame(dict(zip("abc", X, strict=True), y=y, worker=worker, firm=firm))


def our_fit(frame):
    import jaxlsq

    f = jaxlsq.ols(FORMULA, frame, cov=jaxlsq.Cluster("worker"))
    return np.stack([f.params, f.stderr])


def their_fit(frame):
    import pyfixest

    f = pyfixest.feols(FORMULA, frame, vcov={"CRV1": "worker"})
    return np.stack([f.coef(), f.se()])


def ours():
    return our_fit(data())


def peer():
    return their_fit(data())
