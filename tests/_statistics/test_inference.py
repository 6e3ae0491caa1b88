"""Standard errors, tests and intervals against statsmodels and the definitions."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from jaxlsq import HAC, Cluster, FitWarning, fit, fit_rolling, ridge_cv

# NaN must not pass for a number, even if both sides have it.
assert_allclose = functools.partial(np.testing.assert_allclose, equal_nan=False)
assert_equal = functools.partial(assert_allclose, rtol=0, strict=True)

N = 30
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 3)) + np.array([0, 5, -2])
y = X @ [1, 0, -0.5] + RNG.normal(size=N) * (1 + abs(X[:, 0]))
W = RNG.uniform(0.5, 2, N)
FIRM, YEAR = np.arange(N) // 3, np.arange(N) % 7
CONTRASTS = np.array([[0, 1, -1, 0], [1, 0, 5, 2.0]])

COVS = {
    "classical": ("classical", {}),
    **{f"HC{i}": (f"HC{i}", {"cov_type": f"HC{i}"}) for i in range(4)},
    "HAC": (HAC(3), {"cov_type": "HAC", "cov_kwds": {"maxlags": 3}}),
    "cluster": (Cluster(FIRM), {"cov_type": "cluster", "cov_kwds": {"groups": FIRM}}),
    "two ways": (
        Cluster(FIRM.astype(str), YEAR),
        {"cov_type": "cluster", "cov_kwds": {"groups": np.column_stack([FIRM, YEAR])}},
    ),
}
SAME = {
    "stderr": "bse",
    "tvalues": "tvalues",
    "pvalues": "pvalues",
    "df_resid": "df_resid",
    "df_model": "df_model",
    "adjusted_r2": "rsquared_adj",
    "log_likelihood": "llf",
    "aic": "aic",
    "bic": "bic",
}


def statsmodels(X, y, w=1.0, intercept=True, **options):
    return sm.WLS(y, sm.add_constant(X) if intercept else X, w).fit(use_t=True, **options)


def intervals(model, X, weights):
    """statsmodels' own would take `df_resid` even where its tests take the clusters' count."""
    new = model.get_prediction(sm.add_constant(X))
    t = stats.t.isf(0.025, getattr(model, "df_resid_inference", model.df_resid))
    half = t * np.sqrt(new.var_pred_mean + model.scale / weights)
    return new.predicted_mean[:, None] + half[:, None] * [-1, 1]


def assert_same(f, expected, rtol=1e-9):
    for ours, theirs in SAME.items():
        assert_allclose(getattr(f, ours), getattr(expected, theirs), rtol, err_msg=ours)
    assert_allclose(f.conf_int(0.9), expected.conf_int(0.1), rtol)
    assert_allclose(f.covariance, expected.cov_params(), rtol)
    assert_allclose(f.sigma, expected.scale**0.5, rtol)


@pytest.mark.parametrize("name", COVS)
def test_every_covariance_agrees_with_statsmodels(name):
    cov, options = COVS[name]
    f, expected = fit(X, y, weights=W, cov=cov), statsmodels(X, y, W, **options)
    assert_same(f, expected)
    ours, theirs = f.test(CONTRASTS, [1, 0.5]), expected.f_test((CONTRASTS, [1, 0.5]))
    assert_allclose([ours.statistic, ours.pvalue], [theirs.fvalue, theirs.pvalue], 1e-9)
    assert_allclose([f.fvalue, f.f_pvalue], [expected.fvalue, expected.f_pvalue], 1e-9)

    mean = f.predict_interval(X + 1, kind="confidence")
    assert_allclose(mean, intervals(expected, X + 1, np.inf), 1e-9)
    assert_allclose(f.predict_interval(X + 1, weights=W), intervals(expected, X + 1, W), 1e-9)


def test_without_an_intercept_r2_and_f_are_about_zero():
    f, expected = fit(X, y, intercept=False), statsmodels(X, y, intercept=False)
    assert_same(f, expected)
    assert_allclose([f.fvalue, f.f_pvalue], [expected.fvalue, expected.f_pvalue], 1e-9)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_a_mean_with_newey_west_errors(array, x64):
    f = fit(None, array(y), cov=HAC(40, correction=True))
    r, lag = y - y.mean(), abs(np.subtract.outer(range(N), range(N)))
    assert_allclose(f.stderr, np.sqrt(r @ (1 - lag / 41) @ r / (N * (N - 1))), 1e-12)
    assert np.isnan(f.fvalue)


def test_a_gap_keeps_its_place_in_time():
    holed = np.where(np.arange(N) % 4 == 1, np.nan, y)
    f, A = fit(X, holed, weights=W, cov=HAC(3)), sm.add_constant(X)
    w, lag = W * ~np.isnan(holed), abs(np.subtract.outer(range(N), range(N)))
    influence = np.linalg.solve(A.T * w @ A, A.T * w * (y - A @ f.params))
    assert_allclose(f.covariance, influence @ np.maximum(1 - lag / 4, 0) @ influence.T, 1e-10)


@pytest.mark.parametrize("route", ["fit", "ridge_cv", "fit_rolling"])
def test_problems_that_share_a_design_keep_their_own_clusters(route):
    rng = np.random.default_rng(2)
    Y, groups = rng.normal(size=(2, 40, N)), rng.integers(8, size=(2, 40, N))
    Y[0, -1] *= 1e200  # Its block of targets, and no other, is repaired.
    given, cov = (X[None, None], Y), Cluster(groups)
    if route == "fit_rolling":
        f = fit_rolling(*given, N, cov=cov)[:, :, -1]
    else:
        f = fit(*given, cov=cov) if route == "fit" else ridge_cv(*given, [1e-12], cov=cov).fit
    for at in (0, 1), (1, 39):
        expected = statsmodels(X, Y[at], W**0, cov_type="cluster", cov_kwds={"groups": groups[at]})
        assert_allclose(f.stderr[at], expected.bse, 1e-9)


def test_each_problem_and_target_has_its_own_rows_and_clusters():
    rng = np.random.default_rng(1)
    Xs, Y = rng.normal(size=(2, N, 3)), rng.normal(size=(2, N, 2))
    groups = np.stack([FIRM, YEAR + 100])
    Y[0, :3, 1], Xs[1, 4, 0] = np.nan, np.nan
    w = np.where(np.arange(N) == 9, 0, W)
    f = fit(Xs, Y, weights=w, cov=Cluster(groups))
    assert f.stderr.shape == f.adjusted_pvalues.shape == f.conf_int().shape[:-1] == (2, 4, 2)
    joint, limits = f.test(["x0", "x2"]).pvalue, f.predict_interval(X, kind="confidence")
    for i, k in np.ndindex(2, 2):
        rows = np.isfinite(Xs[i].sum(1) + Y[i, :, k]) & (w > 0)
        options = {"cov_type": "cluster", "cov_kwds": {"groups": groups[i, rows]}}
        expected = statsmodels(Xs[i, rows], Y[i, rows, k], w[rows], **options)
        assert_same(f[i, k], expected)
        assert_allclose(f.pvalues[i, :, k], expected.pvalues, 1e-9)
        assert_allclose(joint[i, k], expected.f_test(np.eye(4)[[1, 3]]).pvalue, 1e-9)
        assert_allclose(limits[i, :, k], intervals(expected, X, np.inf))
    assert_equal(f[:, 1].stderr, f.stderr[..., 1])
    assert_equal(f[[1, 0]][0].params, f.params[1])
    assert_equal(f[..., ::-1].covariance, f.covariance[:, ::-1])
    assert [part.coef.shape for part in f] == [(3, 2)] * 2
    assert_equal(pickle.loads(pickle.dumps(f)).stderr, f.stderr)
    for index in (2, (0, 0, 0), 0.5):
        with pytest.raises(IndexError):
            f[index]


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_offsets_and_units_change_nothing(cov):
    grid = np.round(X * 64)
    plain = fit(grid, y, weights=W, cov=cov)
    assert_same(plain, statsmodels(grid, y, W, **COVS[cov][1]))
    moved = fit(grid + np.array([1.7e9, 0, 0]), y, weights=W, cov=cov)
    assert_allclose(moved.stderr[1:], plain.stderr[1:], 1e-12)
    assert_allclose(moved.fvalue, plain.fvalue, 1e-11)
    later = grid[:2] + np.array([1.7e9, 0, 0])
    assert_allclose(moved.predict_interval(later), plain.predict_interval(grid[:2]), 1e-11)
    if cov == "classical":
        scaled = fit(grid * [1e200, 1, 1e-200], y, weights=W)
        assert_allclose(scaled.tvalues, plain.tvalues, 1e-12)
        assert_allclose(scaled.test(["x0", "x2"]).pvalue, plain.test(["x0", "x2"]).pvalue, 1e-11)


def test_what_collinear_columns_leave_identified_keeps_its_statistics():
    twice = np.column_stack([X[:, :2], 3 * X[:, 1]])
    with pytest.warns(FitWarning):
        f = fit(twice, y, weights=W)
    expected = statsmodels(X[:, :2], y, W)
    assert_allclose(f.pvalues, [*expected.pvalues[:2], np.nan, np.nan], 1e-9, equal_nan=True)
    assert_allclose([f.fvalue, f.aic], [expected.fvalue, expected.aic], 1e-9)
    assert np.isnan(f.test("x1").pvalue)
    for hypothesis in ([0, 0, 1, 3], ["x1", "x2"]):
        test = f.test(hypothesis)
        assert test.df_num == 1
        assert_allclose(test.pvalue, expected.pvalues[2], 1e-9)
    assert_allclose(f.test(["x0", "x1", "x2"]).statistic, expected.fvalue, 1e-9)
    limits = f.predict_interval(np.array([[1, 2, 6], [1, 2, 5]]), kind="confidence")
    assert_allclose(
        limits,
        [expected.get_prediction([1, 1, 2]).conf_int()[0], [np.nan] * 2],
        1e-9,
        equal_nan=True,
    )
    assert "do not determine x1, x2" in " ".join(str(f.summary()).split())


def test_repeated_restrictions_count_once():
    f = fit(X, y, weights=W)
    test = f.test([[0, 1, 0, 0], [0, 2, 0, 0]])
    assert test.df_num == 1
    assert_allclose(test.pvalue, f.pvalues[1])


def test_too_few_clusters_give_no_joint_test():
    f = fit(X, y, weights=W * (FIRM < 3), cov=Cluster(FIRM))
    assert np.isfinite(f.test(["x0", "x1"]).pvalue)
    assert np.isnan(f.fvalue)


def test_a_row_of_leverage_one_does_not_spoil_hc3():
    dummy = np.column_stack([X[:, :2], np.arange(N) == 0])
    f = fit(dummy, y, weights=W, cov="HC3")
    assert_allclose(f.stderr[:3], statsmodels(X[1:, :2], y[1:], W[1:]).HC3_se, 1e-9)
    assert f.stderr[3] > f.sigma / W[0] ** 0.5


def test_under_ridge_errors_measure_sampling_and_tests_are_nan():
    f = fit(X, y, weights=W, ridge=np.array([[5.0], [0.0]]))
    A = sm.add_constant(X)
    influence = np.linalg.solve(A.T * W @ A + np.diag([0, 5, 5, 5]), A.T * W)
    df = N - np.trace(A @ influence)
    assert_allclose(f.df_resid, [df, N - 4])
    assert_allclose(f.covariance[0], f.rss[0] / df * (influence / W) @ influence.T, 1e-9)
    undefined = f.tvalues, f.pvalues, f.conf_int(), f.f_pvalue, f.predict_interval(X)
    assert all(np.isnan(values[0]).all() for values in undefined)
    assert_same(f[1], statsmodels(X, y, W))


def test_zero_weight_is_not_a_row_and_two_points_leave_no_error():
    x, target = np.arange(4.0), np.array([[1, 3, 2, 9], [1, 3, 2, np.nan], [1, 4, 0, 0]])
    f = fit(x[None, :, None], target, weights=[[1, 1, 1, 0], [1, 1, 1, 0], [1, 1, 0, 0]])
    assert_allclose(f.params, [[1.5, 0.5], [1.5, 0.5], [1, 3]])
    assert f.nobs.tolist() == [3, 3, 2]
    assert_allclose(f.stderr[:, 1], [0.75**0.5, 0.75**0.5, np.nan], equal_nan=True)
    assert np.isnan([*f.pvalues[2], f.fvalue[2], f.adjusted_r2[2], f.aic[2]]).all()


def test_a_method_without_a_factor_has_no_errors():
    f = fit(X, y, method="cg", cov="HC1")
    assert np.isnan([*f.stderr, *f.pvalues, f.fvalue, f.test("x0").pvalue]).all()
    assert np.isnan(f.predict_interval(X)).all()
    assert "no standard errors" in str(f.summary())


def test_cov_none_keeps_coefficients_only():
    f = fit(X, y, cov=None)
    assert_allclose(f.predict(X), statsmodels(X, y).fittedvalues)
    assert list(f.to_frame().columns) == ["term", "estimate"]
    with pytest.raises(ValueError, match="cov=None"):
        _ = f.stderr


def test_statistics_under_jit_vmap_and_grad(x64):
    Y = np.stack([y, y[::-1], np.full(N, np.inf)])

    def statistics(X, y):
        f = fit(X, y, cov=Cluster(jnp.asarray(FIRM * 10)), method="cholesky")
        return jnp.stack([f.stderr[0], f.pvalues[2], f.conf_int()[1, 0], f.test(CONTRASTS).pvalue])

    def expected(X):
        fits = [statsmodels(X, target, **COVS["cluster"][1]) for target in Y[:2]]
        rows = [
            [m.bse[0], m.pvalues[2], m.conf_int()[1, 0], m.f_test(CONTRASTS).pvalue] for m in fits
        ]
        return np.array(rows)

    def total(X):
        values = jax.vmap(statistics, (None, 0))(X, Y)
        return jnp.nansum(values), values

    gradient, values = jax.jit(jax.grad(total, has_aux=True))(X)
    assert_allclose(values, [*expected(X), [np.nan] * 4], 1e-9, equal_nan=True)
    step = 1e-6 * np.random.default_rng(2).normal(size=X.shape)
    change = (expected(X + step) - expected(X - step)).sum() / 2
    assert_allclose((gradient * step).sum(), change, 1e-6)


def test_healthy_float32_data_raise_no_nan_alarm():
    with jax.debug_nans(True):
        f = fit(jnp.float32(X), jnp.float32(y), method="cholesky")
        found = f.pvalues, f.f_pvalue, f.bic, f.predict_interval(jnp.float32(X))
    expected = statsmodels(X, y)
    limits = expected.get_prediction().conf_int(obs=True)
    for ours, theirs in zip(
        found, (expected.pvalues, expected.f_pvalue, expected.bic, limits), strict=True
    ):
        assert ours.dtype == jnp.float32
        assert_allclose(ours, theirs, 1e-3)


def test_a_long_float32_sandwich_keeps_its_digits():
    x, target = np.random.default_rng(3).standard_normal((2, 2**20 - 5), np.float32)
    f = fit(x, x + target, cov="HC0", method="cholesky")
    assert_allclose(f.stderr, statsmodels(np.float64(x), np.float64(x + target)).HC0_se, 1e-5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fit(X, y, cov="HC4"), "cov must be"),
        (lambda: fit(X, y, cov=Cluster(FIRM[1:])), "shape"),
        (lambda: fit(X, y, cov=Cluster(np.column_stack([FIRM, YEAR]))), "two ways"),
        (lambda: fit(X, y, cov=Cluster([None, *FIRM[1:]])), "missing"),
        (lambda: fit(X, y, cov=Cluster("firm")), "ols"),
        (lambda: HAC(-1), "lags"),
        (lambda: fit(X, y, weights=W).conf_int(95), "level"),
        (lambda: fit(X, y, weights=W).test("x9"), "x9.*x0, x1, x2"),
        (lambda: fit(X, y, weights=W).test([1, 0, 0]), r"\[r, 4\]"),
        (lambda: fit(X, y, weights=W).test("x0", [1, 2]), "value"),
        (lambda: fit(X, y, weights=W).predict_interval(X, kind="mean"), "kind"),
    ],
)
def test_a_bad_request_is_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("p", [4, 10])
def test_only_the_repeated_columns_lose_their_standard_errors(dtype, p):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2000, 24, p)).astype(dtype), rng.normal(size=(2000, 24)).astype(dtype)
    X[..., 3] = X[..., 1]
    assert (np.isnan(fit(X, y).stderr) == np.isin(np.arange(-1, p), [1, 3])).all()
