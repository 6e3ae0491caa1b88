"""Ridge with many more columns than rows, which never forms a p × p matrix."""

import tracemalloc

import jax
import mpmath
import numpy as np
import pytest

import jaxlsq
from jaxlsq import Status

close = np.testing.assert_allclose


def exact_coef(X, y, ridge):
    """With an intercept, by the p × p normal equations in 80 digits."""
    with mpmath.workdps(80):
        A, b = mpmath.matrix(np.c_[np.ones(len(X)), X].tolist()), mpmath.matrix(y.tolist())
        params = mpmath.lu_solve(A.T * A + mpmath.diag([0, *ridge]), A.T * b)
    return np.array(params.tolist(), float)[1:, 0]


@pytest.mark.parametrize("kind", ["plain", "repeated row", "graded", "free columns", "tiny ridge"])
def test_coefficients_keep_the_promise(kind):
    rng, p = np.random.default_rng(0), 36
    X, y, ridge = rng.normal(size=(8, p)) + 5, rng.normal(size=8), np.ones(p)
    if kind in ("repeated row", "tiny ridge"):
        X[1], y[1] = X[0], y[0] + (kind == "repeated row")
    if kind == "tiny ridge":
        ridge *= 1e-10
    if kind == "graded":
        X *= 10.0 ** rng.integers(-6, 9, p)
    if kind == "free columns":
        ridge[[3, 20]] = 0
    f, coef = jaxlsq.fit(X, y, ridge=ridge), exact_coef(X, y, ridge)
    assert f.status == Status.OK
    assert f.rung == (1 if kind in ("plain", "repeated row") else 3)
    A = np.r_[X - X.mean(0), np.diag(ridge**0.5)]
    lengths = np.linalg.norm(A, axis=0)
    kappa, r = np.linalg.cond(A / lengths), np.r_[y - y.mean(), 0 * ridge] - A @ coef
    allowed = (1000 + 10 * kappa) * np.linalg.norm(coef * lengths)
    allowed += 10 * kappa**2 * np.linalg.norm(r)
    assert np.linalg.norm((f.coef - coef) * lengths) <= np.finfo(float).eps * allowed


@pytest.mark.parametrize("free", [0, 3, 40])
@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
def test_statistics_are_those_of_the_hat_matrix(free):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 10, 40)), rng.normal(size=(100, 10))
    ridge = 1.0 * (np.arange(40) >= free)
    A = X[7] - X[7].mean(0)
    influence = np.linalg.pinv(A.T @ A + np.diag(ridge), 1e-10) @ A.T
    df, rss = 9 - np.trace(A @ influence), np.sum((y[7] - y[7].mean() - A @ influence @ y[7]) ** 2)
    fits = [jaxlsq.fit(X[7], y[7], ridge=ridge), jaxlsq.fit(X, y, ridge=ridge)[7]]
    if free == 0:
        with jax.enable_x64():
            fits.append(jax.tree.map(np.asarray, jax.jit(jaxlsq.fit)(X[7], y[7], ridge=ridge)))
    for f in fits:
        close(f.coef, influence @ y[7], atol=1e-12)
        close(f.df_resid, df, atol=1e-12)
        assert (f.status, f.rank) == (
            (Status.RANK_DEFICIENT, 10) if free == 40 else (Status.OK, 41)
        )
        if free < 40:
            close(f.stderr[1:], np.sqrt(rss / df) * np.linalg.norm(influence, axis=1), rtol=1e-9)
            close(f.aic, 2 * (10 - df) + 10 * np.log(2 * np.pi * np.e * rss / 10), rtol=1e-9)


@pytest.mark.parametrize(
    "call",
    [
        lambda X, y: jaxlsq.fit(X, y, ridge=1.0),
        lambda X, y: jaxlsq.fit(X, y, ridge=1e-10),
        lambda X, y: jaxlsq.ridge_cv(X, y, [0.1, 1.0]),
    ],
)
def test_memory_is_a_few_copies_of_the_rows(call):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 4000)), rng.normal(size=30)
    X[1] = X[0]
    tracemalloc.start()
    call(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * X.nbytes


@pytest.mark.parametrize(("dtype", "spread", "rtol"), [("f8", 3, 1e-6), ("f4", 1, 1e-2)])
def test_errors_and_degrees_of_freedom_do_not_cancel(dtype, spread, rtol):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(12, 50)) * np.logspace(-spread, spread, 50)).astype(dtype)
    y = rng.normal(size=12).astype(dtype)
    y[:2] = np.nan
    f = jaxlsq.fit(X, y, ridge=1e-3)
    _, s, Vt = np.linalg.svd(X[2:] - X[2:].mean(0, float))
    s, Vt = s[:9], Vt[:9]  # Ten centred rows span nine directions.
    close(f.df_resid, np.sum(1e-3 / (s * s + 1e-3)), rtol=rtol)
    close(f.stderr[1:] / f.sigma, np.linalg.norm(Vt.T * s / (s * s + 1e-3), axis=1), rtol=rtol)


@pytest.mark.parametrize("options", [{"bounds": (-1e6, 1e6)}, {"method": "qr"}])
def test_a_small_penalty_keeps_its_standard_errors_under_bounds_and_qr(options):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 140)) * 10.0 ** rng.integers(-2, 3, 140), rng.normal(size=20)
    f = jaxlsq.fit(X, y, ridge=1e-6, intercept=False, **options)
    U, s, Vt = np.linalg.svd(X, full_matrices=False)
    shrink = 1e-6 / (s**2 + 1e-6)
    sigma = np.linalg.norm(shrink * (y @ U)) / np.sqrt(shrink.sum())
    np.testing.assert_allclose(
        f.stderr, sigma * np.linalg.norm(Vt.T * s / (s**2 + 1e-6), axis=1), 1e-4
    )
