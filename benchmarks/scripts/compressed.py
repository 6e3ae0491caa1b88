"""One sparse problem of a million rows, with 10 entries in each."""

import numpy as np

# lsmr then errs by about 1e-13, as jaxlsq does by default.
LSMR_TOLERANCE = 1e-13


def data(rows=1_000_000, columns=50_000, each=10):
    import scipy.sparse

    rng, count = np.random.default_rng(0), rows * each
    places = rng.integers(0, columns, count, np.int32), np.arange(0, count + 1, each, np.int32)
    X = scipy.sparse.csr_array((rng.standard_normal(count), *places), (rows, columns))
    X.sum_duplicates()
    return X, X @ rng.standard_normal(columns) + rng.standard_normal(rows)


def our_fit(X, y):
    import jaxlsq

    return jaxlsq.lstsq(X, y).coef[None]


def their_fit(X, y, tolerance=LSMR_TOLERANCE):
    from scipy.sparse.linalg import lsmr

    return lsmr(X, y, atol=tolerance, btol=tolerance, conlim=0, maxiter=100_000)[0][None]


def ours():
    return our_fit(*data())


def peer():
    return their_fit(*data())
