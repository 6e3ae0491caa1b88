"""A batch of small lassos."""

import numpy as np

from benchmarks.scripts import regression

SHAPE, ALPHA = (5000, 100, 10), 0.2
# At this tolerance scikit-learn's coefficients have the nine digits that are checked.
TOLERANCE = 1e-10


def our_lasso(X, y):
    import jaxlsq

    return jaxlsq.fit(X, y, lasso=2 * X.shape[-2] * ALPHA, cov=None).coef


def their_lasso(X, y):
    from sklearn.linear_model import Lasso

    return Lasso(ALPHA, tol=TOLERANCE, max_iter=100_000).fit(X, y).coef_


def ours():
    return our_lasso(*regression(*SHAPE))


def peer():
    return np.array([their_lasso(X, y) for X, y in zip(*regression(*SHAPE), strict=True)])
