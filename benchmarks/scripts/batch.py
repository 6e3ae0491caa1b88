"""The coefficients of 200000 problems of 40 × 4."""

import numpy as np

from benchmarks.scripts import regression

SHAPE = (200_000, 40, 4)


def ours():
    import jaxlsq

    X, y = regression(*SHAPE)
    return jaxlsq.lstsq(X, y).coef


def peer():
    X, y = regression(*SHAPE)
    return np.array([np.linalg.lstsq(A, b)[0] for A, b in zip(X, y, strict=True)])
