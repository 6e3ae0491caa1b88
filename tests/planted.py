"""Healthy problems with known answers. Tests share one shape, and so share compiled code."""

import numpy as np

METHODS = ("auto", "cholesky", "qr", "pinv", "gd", "cg", "precise")
ITERATIVE = ("gd", "cg")
DTYPES = ("float32", "float64")
BATCH, N, P = SHAPE = (32, 16, 6)


def planted(shape=SHAPE, dtype="float64", seed=0):
    """X, y and the coefficients: y is X·coef plus a residual orthogonal to X and to a constant."""
    rng = np.random.default_rng(seed)
    X, noise = rng.normal(size=shape), rng.normal(size=(*shape[:-1], 1))
    coef = rng.normal(size=(*shape[:-2], shape[-1]))
    Q = np.linalg.qr(np.concatenate([X, np.ones_like(noise)], axis=-1))[0]
    y = X @ coef[..., None] + noise - Q @ (Q.mT @ noise)
    return X.astype(dtype), y[..., 0].astype(dtype), coef


def lapack(X, y, weights=1.0, ridge=0.0):
    """One problem's intercept and coefficients, by LAPACK on the rows of the whole objective."""
    n, p = X.shape
    root = np.sqrt(weights * np.ones(n))
    penalty = np.diag(np.sqrt(np.append(0, ridge * np.ones(p))))
    A = np.vstack([root[:, None] * np.column_stack([np.ones(n), X]), penalty])
    return np.linalg.lstsq(A, np.append(root * y, np.zeros(p + 1)))[0]


def assert_close(actual, expected, method="auto"):
    """Agreement in norm, within what `method` should reach on a well-conditioned problem."""
    eps = np.finfo(actual.dtype).eps
    share = np.sqrt(eps) if method in ITERATIVE else 1000 * eps
    assert actual.shape == np.shape(expected)
    error = np.linalg.norm(np.asarray(actual) - expected, axis=-1)
    np.testing.assert_array_less(error, share * np.linalg.norm(expected, axis=-1))
