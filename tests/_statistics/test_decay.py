"""Decayed weights say how much rows matter, and not how noisy they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq
from jaxlsq import FitWarning, Status, fit_rolling
from jaxlsq._sources.runs import Runs

close = np.testing.assert_allclose
pytestmark = pytest.mark.filterwarnings("error::jaxlsq.FitWarning")


def by_hand(A, y, d, w=1.0, ridge=0.0, xp=np):
    """Parameters, sigma, df and the classical, HC0 and HC1 errors of one window, by QR."""
    n, P = A.shape
    root = xp.sqrt(d * w)
    Q, R = xp.linalg.qr(xp.vstack([A * root[:, None], np.diag(np.sqrt(ridge * np.ones(P)))]))
    influence = xp.linalg.solve(R, Q[:n].T) * root
    params = influence @ y
    r, rows = y - A @ params, d.sum() ** 2 / (d**2).sum()
    df = rows - (Q[:n] ** 2).sum()
    sigma = xp.sqrt((d * w * r**2).sum() / d.sum() * rows / df)
    hc0 = xp.sqrt(influence**2 @ r**2)
    errors = {"classical": sigma * xp.sqrt((influence**2 / w).sum(1)), "HC0": hc0}
    return params, sigma, df, errors | {"HC1": hc0 * xp.sqrt(rows / df)}


def test_tests_and_intervals_keep_their_levels():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 2000, 1)), rng.normal(size=(20, 2000))
    for cov in ("classical", "HC3"):
        f = fit_rolling(
            x[: 20 if cov == "classical" else 5],
            y[: 20 if cov == "classical" else 5],
            halflife=20,
            cov=cov,
        )
        assert abs(f.sigma[:, 200:].mean() - 1) < 0.03
        assert abs((f.pvalues[:, 200:] < 0.05).mean() - 0.05) < 0.02
    low, high = np.moveaxis(f.predict_interval(x[:5], lag=1), -1, 0)
    assert abs(((low < y[:5]) & (y[:5] < high))[:, 200:].mean() - 0.95) < 0.01


@pytest.mark.parametrize("cov", ["classical", "HC0", "HC1"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 90},
        {"intercept": False},
        {"ridge": 2.0},
        {"method": "precise"},
        {"gap": 1e-6},
    ],
    ids=str,
)
def test_statistics_equal_the_sandwich_by_hand(options, cov):
    rng, options, n = np.random.default_rng(0), dict(options), 400
    X, w = rng.normal(size=(n, 2)) + 3, rng.uniform(0.5, 2, n)
    X[:, 1] = X[:, 0] + options.pop("gap", 1) * X[:, 1]
    y = X[:, 0] + rng.normal(size=n)
    y[[50, 298, 299]] = np.nan
    f = fit_rolling(X, y, halflife=4, weights=w, min_obs=5, cov=cov, **options)
    A = np.c_[np.ones(n), X] if f.has_intercept else X
    ridge = options.get("ridge", 0) * (np.arange(A.shape[1]) >= f.has_intercept)
    for end in (20, 95, 299, 399):
        age = end - np.arange(n)
        kept = (age >= 0) & (age < options.get("window", n)) & ~np.isnan(y)
        d = 0.5 ** (age[kept] / 4)
        params, sigma, df, errors = by_hand(A[kept], y[kept], d, w[kept], ridge)
        close(f.params[end], params, rtol=1e-7)
        close([f.sigma[end], f.df_resid[end]], [sigma, df], rtol=1e-7)
        close(f.stderr[end], errors[cov], rtol=1e-7)
        close(f.rss[end], (d * w[kept]) @ (y[kept] - A[kept] @ params) ** 2, rtol=1e-7)


def test_a_decayed_mean_has_its_standard_error():
    y, d = np.random.default_rng(0).normal(size=50), 0.5 ** (np.arange(50)[::-1] / 5)
    close(
        fit_rolling(None, y, halflife=5).stderr[-1], by_hand(np.ones((50, 1)), y, d)[3]["classical"]
    )


@pytest.mark.parametrize("spoil", ["outlier", "stale column"])
def test_a_sandwich_reads_old_rows_if_they_matter(spoil):
    rng, n = np.random.default_rng(0), 200
    X, y = rng.normal(size=(n, 2)), rng.normal(size=n)
    if spoil == "outlier":
        y[150] = 1e16
    else:
        X[130:, 1] = 0
    f = fit_rolling(X, y, halflife=1, intercept=False, cov="HC0")
    d = 0.5 ** np.arange(n)[::-1]
    influence = np.linalg.solve(X.T * d @ X, X.T * d)
    close(f.stderr[-1], np.sqrt(influence**2 @ (y - X @ (influence @ y)) ** 2), rtol=1e-7)


def test_a_sandwich_reads_a_bounded_number_of_rows_for_each_window(monkeypatch):
    heights, load = [], Runs._load
    monkeypatch.setattr(Runs, "_load", lambda *a: heights.append(a[2]) or load(*a))
    x, y = np.random.default_rng(0).normal(size=(2, 3000))
    assert np.isfinite(fit_rolling(x, y, halflife=3, cov="HC1").stderr[10:]).all()
    assert max(heights) < 50 * 3


@pytest.mark.parametrize("options", [{}, {"method": "qr"}, {"method": "precise"}], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_gap_leaves_the_last_fit_standing(dtype, options):
    x = np.random.default_rng(0).normal(size=1600).astype(dtype)
    y = np.where(np.arange(1600) < 150, -x, 3 * x)
    y[200:] = np.nan
    f = fit_rolling(x, y, halflife=1, **options)
    assert (f.status[199:] == Status.OK).all()
    close(f.coef[199:], 3, rtol=1e-5)


def test_after_a_long_gap_a_penalty_is_all_that_is_left():
    x = np.random.default_rng(0).normal(size=1600)
    f = fit_rolling(x, np.where(np.arange(1600) < 200, 3 * x, np.nan), halflife=1, ridge=1.0)
    close(f.coef[-1], 0, atol=1e-100)


@pytest.mark.parametrize("window", [None, 350_000])
def test_a_slow_decay_does_not_drift_in_float32(window):
    rng, n = np.random.default_rng(0), 400_000
    x = rng.normal(size=n).astype("f4")
    y = (np.linspace(-1, 3, n) * x).astype("f4")
    f = fit_rolling(x, y, window, halflife=3e5, intercept=False, cov=None)
    u, v = (a[-(window or n) :].astype(float) for a in (x, y))
    d = 0.5 ** (np.arange(len(u))[::-1] / 3e5)
    close(f.coef[-1], (d * u) @ v / ((d * u) @ u), rtol=100 * np.finfo("f4").eps)


def test_traced_errors_and_their_gradient(x64):
    rng, n = np.random.default_rng(0), 120
    x, y = rng.normal(size=(2, n))
    x[:70] = 5 + 1e-7 * x[:70]  # These windows go to QR.
    d = 0.5 ** (np.arange(40)[::-1] / 9)

    def ours(x):
        errors = fit_rolling(x, y, 40, halflife=9).stderr
        return errors[-1, 1], errors[60, 1]

    def theirs(x, end=n):
        A = jnp.column_stack([np.ones(40), x[end - 40 : end] - 5])
        return by_hand(A, y[end - 40 : end], d, xp=jnp)[3]["classical"][1]

    (last, early), gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))(x)
    close([last, early], [theirs(x), theirs(x, 61)], rtol=1e-7)
    close(gradient, jax.jit(jax.grad(theirs))(x), atol=1e-10)


def test_gaps_warn_and_the_start_of_a_series_does_not():
    x, y = np.random.default_rng(0).normal(size=(2, 100))
    y[:30] = np.nan
    groups = np.arange(100) % 2
    assert np.isnan(fit_rolling(x, y, 10, groups=groups).coef[:48]).all()
    y[61] = np.nan
    with pytest.warns(FitWarning, match="10 TOO_FEW_ROWS.*min_obs"):
        fit_rolling(x, y, 10, groups=groups)
    with pytest.warns(FitWarning, match="10 TOO_FEW_ROWS"):
        jaxlsq.fit_rolling(x, np.c_[x * x, y], 10)


def test_holes_in_time_and_empty_series_warn():
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    with pytest.warns(FitWarning, match=" 1 TOO_FEW_ROWS"):
        fit_rolling(x, y, 10, time=np.arange(40) + 100 * (np.arange(40) >= 20))
    with pytest.warns(FitWarning, match="31 TOO_FEW_ROWS"):
        fit_rolling(x, np.c_[np.nan * y, y], 10)


def test_clusters_count_by_their_decayed_weight():
    rng, n = np.random.default_rng(0), 200
    x, y, g = *rng.normal(size=(2, n)), np.arange(n) // 5
    f = fit_rolling(x, y, halflife=4, cov=jaxlsq.Cluster(g), min_obs=20)[-1]
    A, d = np.c_[np.ones(n), x], 0.5 ** (np.arange(n)[::-1] / 4)
    params, _, df, _ = by_hand(A, y, d)
    scores = np.linalg.solve(A.T * d @ A, A.T * d) * (y - A @ params)
    G = d.sum() ** 2 / np.sum(np.bincount(g, d) ** 2)
    variance = np.sum(scores.reshape(2, -1, 5).sum(-1) ** 2, 1) * G / (G - 1) * (df + 1) / df
    close(f.stderr, variance**0.5, rtol=1e-7)
    close(f.test().df_denom, G - 1, rtol=1e-7)


def test_a_column_long_since_zero_keeps_its_classical_error():
    X, y = np.random.default_rng(0).normal(size=(2, 200)).T.copy(), np.cos(np.arange(200.0))
    X[100:, 1], d = 0, 0.5 ** np.arange(200)[::-1]
    f = fit_rolling(X, y, halflife=1, intercept=False)
    influence = np.linalg.solve(X.T * d @ X, X.T * d)
    close(f.stderr[-1] / f.sigma[-1], np.linalg.norm(influence, axis=1), rtol=1e-7)
