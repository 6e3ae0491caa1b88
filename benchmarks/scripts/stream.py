"""One fit of 20 chunks of 200000 × 16, of which only one is in memory at a time."""

import numpy as np

from benchmarks.scripts import regression


def chunks():
    return (regression(200_000, 16, seed=seed) for seed in range(20))


def ours():
    import jaxlsq

    return jaxlsq.fit_stream(chunks()).params


def peer():
    R = np.empty((0, 18))
    for X, y in chunks():
        R = np.linalg.qr(np.block([[R], [np.ones((len(y), 1)), X, y[:, None]]]), mode="r")
    return np.linalg.solve(R[:-1, :-1], R[:-1, -1])
