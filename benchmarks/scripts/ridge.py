"""The best of 50 ridge penalties by leave-one-out error, on 20000 × 200."""

import numpy as np

from benchmarks.scripts import regression

SHAPE = (20_000, 200)
PENALTIES = np.geomspace(1e-3, 1e4, 50)


def ours():
    import jaxlsq

    X, y = regression(*SHAPE)
    path = jaxlsq.ridge_cv(X, y, PENALTIES)
    return np.append(path.fit.coef, path.penalty)


def peer():
    from sklearn.linear_model import RidgeCV

    X, y = regression(*SHAPE)
    model = RidgeCV(PENALTIES).fit(X, y)
    return np.append(model.coef_, model.alpha_)
