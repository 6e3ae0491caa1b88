"""Huber's fit where a tenth of the rows are outliers: one with its summary, and a batch."""

import numpy as np

from benchmarks.scripts import regression, with_ones

ONE, BATCH = (2000, 5), (500, 200, 5)


def data(shape):
    X, y = regression(*shape)
    rng = np.random.default_rng(1)
    return X, y + 10 * (rng.random(y.shape) < 0.1) * rng.standard_normal(y.shape)


def ours_one():
    import jaxlsq

    f = jaxlsq.fit_robust(*data(ONE))
    print(f.summary())
    return f.params


def peer_one():
    from statsmodels.robust.robust_linear_model import RLM

    X, y = data(ONE)
    f = RLM(y, with_ones(X)).fit()
    print(f.summary())
    return f.params


def ours_batch():
    import jaxlsq

    return jaxlsq.fit_robust(*data(BATCH)).params


def peer_batch():
    from statsmodels.robust.robust_linear_model import RLM

    X, y = data(BATCH)
    return np.array([RLM(b, A).fit().params for A, b in zip(with_ones(X), y, strict=True)])
