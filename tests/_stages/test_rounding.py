"""Rounding that adds up, and numbers at the ends of their range."""

import jax
import numpy as np
import pytest

import jaxlsq
from jaxlsq import Status
from jaxlsq._runners.passes import add_up, merge_rows
from jaxlsq._stages.rows import Rows

N = 256
S, T = np.repeat([-1.0, 1], N // 2), np.tile([-1.0, 1], N // 2)


def designed(dtype):
    """Two-level designs, whose equal terms all round the same way."""
    c, d = np.meshgrid(np.linspace(1.01, 1.99, 99), [0.14, 0.2, 0.5, 0.8])
    c, d = c.reshape(-1, 1), d.reshape(-1, 1)
    X = np.stack([c * S, c * (S + d * T)], -1).astype(dtype)
    return X, (X.sum(-1) + 0.1 * S * T).astype(dtype)


def exact(X, y):
    """From the four distinct rows, whose sums are too short to drift."""
    rows = [0, 1, N - 2, N - 1]
    A, b = X[:, rows].astype(float), y[:, rows].astype(float)
    inverse, lengths = np.linalg.pinv(A), np.linalg.norm(A, axis=1)
    coef = (inverse @ b[..., None])[..., 0]
    residual = np.linalg.norm(b - (A @ coef[..., None])[..., 0], axis=1)
    kappa, z = np.linalg.cond(A / lengths[:, None]), np.linalg.norm(coef * lengths, axis=1)
    allowed = (1000 + 10 * kappa) * z + 10 * kappa**2 * residual
    return (
        coef,
        lengths,
        allowed,
        residual[:, None] * np.linalg.norm(inverse, axis=2) / (N - 2) ** 0.5,
    )


def as_groups(X, y):
    labels = np.arange(len(X)).repeat(N)
    return jaxlsq.fit_groups(X.reshape(-1, 2), y.ravel(), labels, intercept=False)


def as_windows(X, y):
    f = jaxlsq.fit_rolling(X.reshape(-1, 2), y.ravel(), N, intercept=False)
    return f.take(slice(N - 1, None, N))


ROUTES = {
    "lstsq": jaxlsq.lstsq,
    "fit": lambda X, y: jaxlsq.fit(X, y, intercept=False),
    "jit": jax.jit(lambda X, y: jaxlsq.fit(X, y, intercept=False)),
    "groups": as_groups,
    "windows": as_windows,
    "stream": lambda X, y: jaxlsq.fit_stream([(X, y)], intercept=False),
}


@pytest.mark.parametrize(
    ("route", "dtype"),
    [(name, dtype) for name in ROUTES for dtype in ("f4", "f8") if (name, dtype) != ("jit", "f8")],
)
def test_designed_experiments_keep_the_promise(route, dtype):
    X, y = designed(dtype)
    coef, lengths, allowed, stderr = exact(X, y)
    f, eps = ROUTES[route](X, y), np.finfo(dtype).eps
    assert (np.asarray(f.status) == Status.OK).all()
    assert (np.linalg.norm((np.asarray(f.coef) - coef) * lengths, axis=1) <= eps * allowed).all()
    if route != "lstsq":
        np.testing.assert_allclose(f.stderr, stderr, rtol=eps**0.5)


LINE, Y = np.array([[1.0, 1], [1, 2], [1, 3], [1, 4]]), np.array([2.0, 4, 5, 9])


@pytest.mark.parametrize("call", [lambda f: f, jax.jit], ids=["numpy", "jit"])
@pytest.mark.parametrize(
    ("dtype", "x_unit", "y_unit"), [("f4", 1e-30, 1e-40), ("f8", 1e-308, 1e-308)]
)
def test_subnormal_data_are_not_read_as_zero(call, dtype, x_unit, y_unit):
    X, y = (LINE * x_unit).astype(dtype), (Y * y_unit).astype(dtype)
    with jax.enable_x64(dtype == "f8"):
        solution = call(jaxlsq.lstsq)(X, y)
    assert solution.status == Status.OK
    # A float32 near 1e-40 has five digits.
    expected = np.array([-0.5, 2.2]) * (y_unit / x_unit)
    np.testing.assert_allclose(solution.coef, expected, rtol=1e-3 if dtype == "f4" else 1e-9)


def test_subnormal_windows_are_flagged_under_jit():
    X, y = (LINE * 1e-30).astype("f4"), (Y * 1e-40).astype("f4")
    status = jax.jit(lambda X, y: jaxlsq.fit_rolling(X, y, intercept=False, cov=None).status)(X, y)
    assert status[-1] == Status.ILL_CONDITIONED


def test_counts_go_past_the_range_of_int32():
    n = 2**31 + 2**24
    column = np.broadcast_to(1.0, (n, 1))
    rows = Rows(column, column, None, column.dtype)
    assert merge_rows(lambda r: r.tally(None, likelihood=False)[0], add_up, rows, block=2**24) == n
