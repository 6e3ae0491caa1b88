"""Each window's fit is the fit of its rows alone."""

import contextlib
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import jaxlsq
from jaxlsq import FitWarning, Status, fit_rolling
from jaxlsq._kernels import sizes
from tests.planted import assert_close

close = np.testing.assert_allclose
pytestmark = pytest.mark.filterwarnings("error::jaxlsq.FitWarning")

N = 300
ROW = np.arange(N)
AGE = ROW[:, None] - ROW  # of each row, as each entry sees it
TIME = np.random.default_rng(0).geometric(0.3, N).cumsum() // 2 + 500 * (ROW > 200)
ELAPSED = TIME[:, None] - TIME
DATES = np.datetime64("2021-03-01") + TIME.astype("m8[D]")
FIRM = np.random.default_rng(1).integers(3, size=N)
SAME = FIRM[:, None] == FIRM
OWN_AGE = np.array([(FIRM[:i] == FIRM[i]).sum() for i in ROW])
OWN_AGE = OWN_AGE[:, None] - OWN_AGE


def series(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=N) + 50
    y = 3 - x / 2 + rng.normal(size=N)
    y[[0, 40, 41, 80, *range(150, 160)]] = np.nan
    return x, y, rng.uniform(0.5, 2, N)


def separately(x, y, W, least, precision=None):
    """The line through the rows that each row of the weights W picks, from centred sums.

    If each row's `precision` is given, the rest of W is decay.
    """
    W = np.where(np.isnan(y) | (AGE < 0), 0, W)
    y, nobs = np.nan_to_num(y), (W > 0).sum(1)
    with np.errstate(all="ignore"):
        x_mean, y_mean = W @ x / W.sum(1), W @ y / W.sum(1)
        u, v = x - x_mean[:, None], y - y_mean[:, None]
        slope = (W * u * v).sum(1) / (W * u * u).sum(1)
        rss = (W * (v - slope[:, None] * u) ** 2).sum(1)
        stderr = np.sqrt(rss / (nobs - 2) / (W * u * u).sum(1))
        if precision is not None:
            D = W / precision
            rows = D.sum(1) ** 2 / (D * D).sum(1)
            variance = rss / D.sum(1) * rows / (rows - 2)
            stderr = np.sqrt(variance * (D * W * u * u).sum(1)) / (W * u * u).sum(1)
    results = np.c_[y_mean - slope * x_mean, slope, stderr]
    return np.where((nobs >= least)[:, None], results, np.nan), nobs


WINDOWS = {
    "rows": ({"window": 40}, AGE < 40),
    "short": ({"window": 7}, AGE < 7),
    "expanding": ({}, 1),
    "halflife": ({"halflife": 6.5}, 0.5 ** (AGE / 6.5)),
    "both": ({"window": 70, "halflife": 9}, (AGE < 70) * 0.5 ** (AGE / 9)),
    "span": ({"window": 50, "time": TIME}, ELAPSED < 50),
    "dates": ({"window": "1200h", "time": DATES}, ELAPSED < 50),
    "rows beside dates": ({"window": 40, "time": DATES}, AGE < 40),
    "ageing": ({"halflife": "40d", "time": DATES}, 0.5 ** (ELAPSED / 40)),
    "groups": ({"window": 20, "groups": FIRM}, SAME & (OWN_AGE < 20)),
    "groups in time": ({"window": 90, "groups": FIRM, "time": TIME}, SAME & (ELAPSED < 90)),
}


def warning_for(kind):
    """The longest gap in y, and the hole in time, leave these windows too few rows."""
    is_short = kind in ("short", "span", "dates", "groups in time")
    return pytest.warns(FitWarning, match="TOO_FEW") if is_short else contextlib.nullcontext()


@pytest.mark.parametrize("kind", WINDOWS)
def test_windows_equal_separate_fits(kind):
    (x, y, w), (options, W) = series(), WINDOWS[kind]
    with warning_for(kind):
        f = fit_rolling(x, y, weights=w, min_obs=4, **options)
    expected, nobs = separately(x, y, W * w, 4, w)
    close(np.c_[f.params, f.stderr[:, 1]], expected, rtol=1e-9)
    np.testing.assert_array_equal(f.nobs, nobs)
    np.testing.assert_array_equal(f.status, np.where(nobs < 4, Status.TOO_FEW_ROWS, Status.OK))


@pytest.mark.parametrize("kind", ["span", "both"])
def test_the_tree_gives_the_same_windows(kind, monkeypatch):
    monkeypatch.setattr(sizes, "SHORT_WINDOW", 0)
    monkeypatch.setattr(sizes, "GATHERED_ROWS", 0)
    (x, y, w), (options, W) = series(), WINDOWS[kind]
    with warning_for(kind):
        f = fit_rolling(x, y, weights=w, min_obs=4, method="qr", **options)
    close(np.c_[f.params, f.stderr[:, 1]], separately(x, y, W * w, 4, w)[0], rtol=1e-9)


@pytest.mark.parametrize("window", [50, 100])
def test_windows_cross_tiles(window, monkeypatch):
    # Tiles of 256 steps keep blocks of 64 whole.
    monkeypatch.setattr(sizes, "CPU", sizes.CPU._replace(scan_bytes=0))
    x, y, w = series()
    f = fit_rolling(x, y, window, weights=w, min_obs=4)
    close(f.params, separately(x, y, (window > AGE) * w, 4)[0][:, :2], rtol=1e-9)


def test_no_entry_depends_on_a_later_row():
    x, y, w = series()
    before = fit_rolling(x, y, 40, weights=w, min_obs=4)
    x[163:], y[163:] = x[163:] * 1e6, y[163:] + 1e3
    after = fit_rolling(x, y, 40, weights=w, min_obs=4)
    np.testing.assert_array_equal(before.params[:163], after.params[:163])
    close(after.params[:163], separately(x, y, (AGE < 40) * w, 4)[0][:163, :2], rtol=1e-9)
    assert np.isfinite(after.params[4:]).all()


@pytest.mark.parametrize("kind", ["rows", "expanding", "span", "groups"])
def test_float32_windows_keep_their_dtype_and_their_digits(kind):
    (x, y, w), (options, W) = np.float32(series()), WINDOWS[kind]
    with warning_for(kind):
        f = fit_rolling(x, y, weights=w, min_obs=4, **options)
    assert f.params.dtype == f.stderr.dtype == "float32"
    expected, nobs = separately(x.astype(float), y.astype(float), W * w.astype(float), 4)
    fitted, share = nobs >= 4, 1000 * np.finfo("float32").eps
    close(f.coef[fitted, 0], expected[fitted, 1], rtol=share, equal_nan=False)
    close(f.stderr[fitted, 1], expected[fitted, 2], rtol=share, equal_nan=False)
    assert_close(f.params[fitted], expected[fitted, :2])


def test_bad_rows_spoil_only_the_windows_that_hold_them():
    x, y, w = series()
    expected = separately(x, y, (AGE < 40) * w, 40)[0][:, :2]
    x[120], x[240] = np.inf, 1e200
    with pytest.warns(FitWarning, match="40 INVALID_DATA"):
        f = fit_rolling(x, y, 40, weights=w)
    clean = ~((AGE < 40) & (AGE >= 0))[:, [120, 240]].any(1)
    close(f.params[clean], expected[clean], rtol=1e-9)
    assert (f.status[120:160] == Status.INVALID_DATA).all()


def test_an_outlier_does_not_haunt_later_windows():
    x = np.tile([8.0, 1, 2, 4, 3, 5, 7, 6], (8, 1))
    y, eye = 1 + 2 * x, np.eye(8, dtype=bool)
    x[eye], y[eye] = 1e9, 0
    f = fit_rolling(x[..., None], y, 3)
    age = np.arange(8) - np.arange(8)[:, None]
    without = ((age < 0) | (age > 2)) & (np.arange(8) >= 2)
    close(f.params[without], np.tile([1, 2], (without.sum(), 1)), rtol=1e-9)


@pytest.mark.parametrize("noise", [0, 1])
def test_trending_series_keep_their_digits(noise):
    rng = np.random.default_rng(0)
    t = 1.7e9 + 60.0 * ROW
    y = 1 + 2 * t + noise * rng.normal(size=N) * 500
    f = fit_rolling(t, y, 40, weights=np.ones(N))
    for end in (39, 79, 100, 299):
        u, v = (np.array([*map(Fraction, a[end - 39 : end + 1])]) for a in (t, y))
        slope = ((u - u.mean()) * v).sum() / ((u - u.mean()) ** 2).sum()
        close(f.coef[end], float(slope), rtol=1e-13)
        close(f.intercept[end], float(v.mean() - slope * u.mean()), rtol=1e-9)


def test_formula_by_group_predicts_out_of_sample_and_keeps_dates():
    x, y, w = series()
    frame = pd.DataFrame({"x": x, "y": y, "w": w, "firm": FIRM}, pd.Index(DATES, name="date"))
    f = jaxlsq.ols("y ~ x", frame, by="firm", window=20, weights="w", min_obs=4)
    params = pd.DataFrame(separately(x, y, (SAME & (OWN_AGE < 20)) * w, 4)[0])
    earlier = params.groupby(FIRM).shift(1).to_numpy()
    close(f.predict(frame, lag=1), earlier[:, 0] + earlier[:, 1] * x, rtol=1e-9)
    close(f.residuals(frame), y - params[0] - params[1] * x, atol=1e-9)
    slopes = f.to_frame().query("term == 'x'")
    assert (slopes["date"] == DATES).all() and (slopes["firm"] == FIRM).all()
    close(f[-1].predict(frame[:2]), params[0][N - 1] + params[1][N - 1] * x[:2], rtol=1e-9)


def test_robust_errors_are_those_of_each_window():
    x, y, _ = series()
    f = fit_rolling(x[200:], y[200:], 30, cov="HC1")
    alone = sm.OLS(y[240:270], sm.add_constant(x[240:270])).fit(cov_type="HC1")
    close(f[69].stderr, alone.bse, rtol=1e-9)
    assert (f.status[:29] == Status.TOO_FEW_ROWS).all()


def test_traced_windows_have_the_values_and_gradients_of_separate_fits(x64):
    x, y, w = series()
    y[200:260] = 1 + 2 * x[200:260]  # Exact fits are repaired from the tree.
    W = WINDOWS["groups"][1]

    def loss(x):
        f = fit_rolling(x, y, 20, groups=FIRM, weights=w, min_obs=4, missing="drop", cov=None)
        return jnp.nansum(f.coef), f.params

    sooner = {"xla_backend_optimization_level": 0}
    gradient, params = jax.jit(jax.grad(loss, has_aux=True), compiler_options=sooner)(x)
    close(params, separately(x, y, W * w, 4)[0][:, :2], rtol=1e-9)
    # A complex step differentiates the closed form without cancellation.
    direction = np.random.default_rng(2).normal(size=N)
    stepped = separately(x + 1e-30j * direction, y, W * w, 4)[0][:, 1]
    close(np.asarray(gradient) @ direction, np.nansum(stepped).imag / 1e-30, rtol=1e-9)


def test_fama_french_betas_and_fama_macbeth(reference):
    def read(name, **options):
        return pd.read_csv(reference / "real" / name, index_col=0, **options)

    returns = read("49_Industry_Portfolios.CSV", skiprows=11, nrows=1074, na_values=-99.99)
    factors = read("F-F_Research_Data_Factors.CSV", skiprows=3, nrows=1080).loc[returns.index]
    excess = returns.sub(factors.pop("RF"), axis=0)
    with pytest.warns(FitWarning, match="TOO_FEW_ROWS"):  # One industry has gaps.
        betas = fit_rolling(factors, excess, 60)
    months = jaxlsq.fit(betas.coef[59:-1].mT, excess.to_numpy()[60:])
    premia = jaxlsq.fit(None, months.params, cov=jaxlsq.HAC(6))

    A = np.lib.stride_tricks.sliding_window_view(sm.add_constant(factors.to_numpy()), 60, 0).mT
    Y = np.lib.stride_tricks.sliding_window_view(excess.to_numpy(), 60, 0).mT
    expected = np.linalg.pinv(A) @ Y
    assert np.isnan(expected).any()
    close(betas.params[59:], expected, rtol=1e-9, atol=1e-12)
    slopes = [
        sm.OLS(y, sm.add_constant(b[1:].T), missing="drop").fit().params[1]
        for b, y in zip(expected, excess.to_numpy()[60:], strict=False)
    ]
    market = sm.OLS(slopes, np.ones(len(slopes))).fit(cov_type="HAC", cov_kwds={"maxlags": 6})
    close([premia.params[0, 1], premia.stderr[0, 1]], [*market.params, *market.bse], rtol=1e-9)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"window": 0}, ValueError, "window must be positive"),
        ({"window": 2.5}, TypeError, "whole number of rows"),
        ({"window": "3d"}, ValueError, "time= must give dates"),
        ({"window": "1M", "time": DATES[:4]}, ValueError, "fixed length"),
        ({"halflife": -1}, ValueError, "halflife must be positive"),
        ({"time": [0, 2, 1, 3]}, ValueError, "does at row 2"),
        ({"time": [0, 1, np.nan, 3]}, ValueError, "missing or infinite at row 2"),
        ({"min_obs": 4}, ValueError, "more than the 3 rows"),
        ({"X": jnp.arange, "cov": jaxlsq.HAC(1)}, ValueError, "Newey-West"),
        ({"X": jnp.arange, "method": "precise"}, ValueError, "method='precise'"),
        ({"X": np.broadcast_to(1.0, (10**6, 4, 2000))}, MemoryError, "cov=None"),
    ],
)
def test_refusals(changes, error, message):
    arguments = {"X": np.arange(4), "y": np.ones(4), "window": 3} | changes
    with pytest.raises(error, match=message):
        fit_rolling(**{k: v(4.0) if callable(v) else v for k, v in arguments.items()})
