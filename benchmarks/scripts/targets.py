"""The p-values of 15000 targets on one 60 × 4 design, each with gaps of its own."""

import numpy as np

from benchmarks.scripts import with_ones


def data():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 4))
    Y = X @ rng.normal(0, 0.2, (4, 15_000)) + rng.standard_normal((60, 15_000))
    Y[rng.random(Y.shape) < 0.05] = np.nan
    return X, Y


def ours():
    import jaxlsq

    X, Y = data()
    return jaxlsq.fit(X, Y).pvalues.T


def peer():
    from statsmodels.regression.linear_model import OLS

    X, Y = data()
    design, pvalues = with_ones(X), []
    for y in Y.T:
        seen = ~np.isnan(y)
        pvalues.append(OLS(y[seen], design[seen]).fit().pvalues)
    return np.array(pvalues)
