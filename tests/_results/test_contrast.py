"""Contrasts and tests stated as text, against statsmodels and the regressions that they imply."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_array_equal

import jaxlsq

pytestmark = pytest.mark.filterwarnings("error", "ignore::jaxlsq.FitWarning")

N = 40
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 3)) @ [[1, 1, 0], [0, 1, 1], [0, 0, 1]] + 2
y = 1 + X @ [0.7, 0.3, -1] + RNG.normal(size=N)
W, GROUPS, A = RNG.uniform(0.5, 2, N), np.arange(N) % 8, sm.add_constant(X)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=y, g=np.resize(list("pqr"), N))
TEXTS = ["x0 - x1", "Intercept + (x0 + x2)/2", "-3*x2", "Intercept"]
L = np.array([[0, 1, -1, 0], [1, 0.5, 0, 0.5], [0, 0, 0, -3], [1, 0, 0, 0]])
COVARIANCES = [
    ("classical", {}),
    ("HC3", {"cov_type": "HC3"}),
    (jaxlsq.Cluster(GROUPS), {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}),
    (jaxlsq.HAC(2), {"cov_type": "HAC", "cov_kwds": {"maxlags": 2}}),
]


def close(actual, expected, rtol=1e-9):
    np.testing.assert_allclose(actual, expected, rtol, equal_nan=False)


def ours(c):
    return np.stack(
        [c.estimate, c.stderr, c.tvalue, c.pvalue, *np.moveaxis(c.conf_int(0.9), -1, 0)]
    )


def theirs(t):
    return np.stack([*map(np.ravel, [t.effect, t.sd, t.tvalue, t.pvalue]), *t.conf_int(0.1).T])


@pytest.mark.parametrize("weights", [None, W], ids=["plain", "weighted"])
@pytest.mark.parametrize(("cov", "options"), COVARIANCES)
def test_agrees_with_statsmodels(cov, options, weights):
    f = jaxlsq.fit(X, y, weights=weights, cov=cov)
    root = np.ones(N) if weights is None else weights**0.5
    model = sm.OLS(root * y, root[:, None] * A).fit(use_t=True, **options)
    for given in (TEXTS, ", ".join(TEXTS), L):
        close(ours(f.contrast(given)), theirs(model.t_test(L)))
    test, expected = f.test("x0 = x1 = 0.5, x2 = -1"), model.f_test((np.eye(4)[1:], [0.5, 0.5, -1]))
    close([test.statistic, test.pvalue, test.df_num], [expected.fvalue, expected.pvalue, 3])


def test_an_equation_is_its_left_side_less_its_right():
    f, model = jaxlsq.fit(X, y, intercept=False), sm.OLS(y, X).fit()
    c, expected = f.contrast("x0 = x1 + 1"), model.t_test("x1 - x2 = 1")
    close([c.estimate + 1, c.pvalue], [expected.effect[0], expected.pvalue])
    for test in f.test("x0 = x1 + 1"), f.test("x0 - x1", 1), f.test("x0 - x1 - 3", -2):
        close(test.pvalue, expected.pvalue)
    assert f.contrast("x0 = x1 = 0, 2*x2").names == ("x0 = x1", "x1 = 0", "2*x2")


def test_batches_and_targets_are_laid_out_like_params():
    Xs, Y = RNG.normal(size=(5, N, 3)), RNG.normal(size=(5, N, 2))
    Y[1, :7, 1], Y[3, :, 0] = np.nan, np.nan
    f = jaxlsq.fit(Xs, Y)
    c, one = f.contrast(TEXTS), f.contrast(TEXTS[0])
    assert (c.conf_int().shape, c.df.shape, one.pvalue.shape) == ((5, 4, 2, 2), (5, 2), (5, 2))
    assert f.contrast(TEXTS[:1]).estimate.shape == (5, 1, 2)
    expected = sm.OLS(Y[1, 7:, 1], sm.add_constant(Xs[1, 7:])).fit().t_test(L)
    close(ours(c)[:, 1, :, 1], theirs(expected))
    assert np.isnan(ours(c)[:, 3, :, 0]).all()
    np.testing.assert_allclose(one.adjusted_pvalue, jaxlsq.adjust_pvalues(c.pvalue[:, 0]))
    np.testing.assert_allclose(c.adjusted_pvalue[:, 0], one.adjusted_pvalue)
    rows = c.to_frame(0.9).query("problem == 1 and target == 1")
    assert list(rows.contrast) == TEXTS
    close(rows.iloc[:, 3:].T, theirs(expected))
    assert one.to_frame().shape == (10, 9)


def test_ridge_has_errors_and_no_tests():
    f = jaxlsq.fit(X, y, ridge=5.0)
    c, hat = f.contrast(L), L @ np.linalg.solve(A.T @ A + np.diag([0, 5, 5, 5]), A.T)
    close([c.estimate, c.stderr], [hat @ y, f.sigma * np.linalg.norm(hat, axis=1)])
    assert np.isnan(ours(c)[2:]).all()


@pytest.mark.parametrize(("cov", "options"), COVARIANCES[:3])
def test_side_conditions(cov, options):
    f = jaxlsq.fit(X, y, bounds=({"x2": 0}, None), constraints="x0 + 3*x1 = 0.9", cov=cov)
    assert_array_equal(f.active, [False, False, True])
    left = sm.OLS(y - 0.9 * X[:, 0], sm.add_constant(X[:, 1] - 3 * X[:, 0]))
    left = left.fit(use_t=True, **options)
    c = f.contrast(["x1 - x0 + 0.9", "x1 + x2", "Intercept + x1"])
    close(ours(c), theirs(left.t_test([[0, 4], [0, 1], [1, 1]])))
    fixed = f.contrast(["x0 + 3*x1", "x2"])
    np.testing.assert_allclose([fixed.estimate, fixed.stderr], [[0.9, 0], [0, np.nan]])
    assert np.isnan(fixed.pvalue).all()


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_only_what_is_estimable_has_a_value(cov):
    dummies = np.eye(3)[np.arange(N) % 3]
    f = jaxlsq.fit(np.c_[dummies, X[:, 0]], y, cov=cov)
    model = sm.OLS(y, np.c_[dummies, X[:, 0]])
    model = model.fit(use_t=True, cov_type="nonrobust" if cov == "classical" else cov)
    expected = model.t_test([[1, -1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    close(ours(f.contrast(["x0 - x1", "Intercept + x2", "x3"])), theirs(expected))
    assert np.isnan(ours(f.contrast(["x0", "x0 + x1", "Intercept", "x3 - x2"]))).all()


def test_a_collinear_column_of_another_scale_is_not_estimable():
    f = jaxlsq.fit(np.c_[X[:, 0], 1e10 * X[:, 0]], y)
    assert np.isnan(f.contrast(["x0", "x1"]).estimate).all()
    close(f.contrast("x0 + 1e10*x1").stderr, sm.OLS(y, A[:, :2]).fit().bse[1])


def test_no_digits_cancel_far_from_the_origin():
    t = np.arange(float(N))
    c = jaxlsq.fit(t + 2e9, y).contrast("Intercept + 2000000010*x0")
    close(ours(c)[:, None], theirs(sm.OLS(y, sm.add_constant(t)).fit().t_test([1, 10])), 1e-12)


def test_one_parameter_has_the_digits_of_its_own_standard_error():
    x = np.arange(2000) % 2
    noisy = (RNG.normal(size=2000) * np.where(x, 1000, 1)).astype("f4")
    c = jaxlsq.fit(x.astype("f4"), noisy, cov="HC0").contrast("Intercept")
    assert c.stderr.dtype == np.float32
    close(c.stderr, noisy[::2].std(dtype=float) / 1000**0.5, 1e-3)


def test_parameters_by_name():
    formula = "y ~ a + b + I(c**2) + g"
    f, model = jaxlsq.ols(formula, FRAME), smf.ols(formula, FRAME).fit()
    close([f["a"].estimate, f["a"].stderr], [model.params["a"], model.bse["a"]])
    close(f["g"].pvalue, model.pvalues[list(f["g"].names)])
    close(f[["b", "a"]].tvalue, model.tvalues[["b", "a"]])
    close(f.contrast("I(c**2) - g[T.q]").stderr, model.t_test("I(c ** 2) - g[T.q]").sd.item())
    weights = {"b": -1, "a": 1}
    every = pd.Series(weights).reindex(f.param_names[::-1], fill_value=0)
    for given in weights, [weights], pd.Series(weights), pd.DataFrame([weights]), [every]:
        close(f.contrast(given).pvalue, model.t_test("a - b").pvalue)
    with pytest.raises(ValueError, match="const"):
        f.contrast(every.rename({"Intercept": "const"}))
    with pytest.raises(ValueError, match="contradict"):
        f.test("a, a - 1")
    with pytest.raises(KeyError, match=r"nothing is named 'd'.*Intercept, a"):
        f["d"]


def test_targets_and_keys_come_before_parameters():
    f = jaxlsq.fit(FRAME[["a", "b"]], FRAME[["y", "a"]])
    assert isinstance(f["a"], jaxlsq.Fit)
    close(f["b"].estimate[0], f["y"].coef[1])
    groups = jaxlsq.fit_groups(FRAME[["a", "b"]], y, FRAME.g.replace("p", "a"))
    assert isinstance(groups["a"], jaxlsq.Fit)
    assert list(groups["b"].to_frame().g) == ["a", "q", "r"]


def test_without_a_covariance_there_is_only_the_estimate():
    c = jaxlsq.fit(X, y, cov=None).contrast(TEXTS)
    close(c.to_frame().estimate, L @ sm.OLS(y, A).fit().params)
    assert "stderr" not in repr(c)
    with pytest.raises(ValueError, match="cov=None"):
        c.conf_int()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("a - d", "no coefficient is named 'd'"),
        ("g = 0", "can stand alone: g"),
        ("a * b", "not linear"),
        ("a - a", "does not cancel"),
        ("a -", "not a linear expression"),
        ("", "not a linear expression"),
        ("1e999*a", "too large"),
        ("a > b", "only equations"),
        ("print('run')", "no coefficient is named"),
        ({"d": 1}, "no coefficient is named 'd'"),
        ([], r"shape \[r, 5\]"),
        ([0, 1, np.nan, 0, 0], "real and finite"),
    ],
)
def test_mistakes_are_named(given, message):
    f = jaxlsq.ols("y ~ a + b + g", FRAME)
    for method in f.contrast, f.test:
        with pytest.raises(ValueError, match=message):
            method(given)


def test_equations_must_agree_with_one_another_and_take_no_value():
    f = jaxlsq.fit(X, y)
    assert f.test("x0 = 0.1, x1 = 0.2, x0 + x1 = 0.3").df_num == 2
    with pytest.raises(ValueError, match="contradict"):
        f.test("x0 = x1 = 0, x0 = 1")
    with pytest.raises(ValueError, match="no value"):
        f.test("x0 = x1", 1)


def test_files_and_pickles():
    c = jaxlsq.fit(X, np.c_[y, W]).contrast(TEXTS)
    jaxlsq.save(file := io.BytesIO(), c)
    for stored in jaxlsq.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(c)):
        assert_array_equal(ours(stored), ours(c))
        assert repr(stored) == repr(c)


def test_under_jit_and_grad():
    f = jaxlsq.fit(X, np.c_[y, np.full(N, np.nan)])

    def error(f, row):
        c = f.contrast(row)
        return jnp.nansum(c.stderr), c

    gradient, c = jax.jit(jax.grad(error, 1, has_aux=True))(f, L[0])
    model = sm.OLS(y, A).fit()
    expected = model.t_test(L[0])
    close(ours(c)[:, :1], theirs(expected), 1e-4)
    close(gradient, model.cov_params() @ L[0] / expected.sd.item(), 1e-4)
