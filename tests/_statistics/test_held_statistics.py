"""Statistics under side conditions are those of the regression that is left."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.regression.linear_model import OLS

import jaxlsq

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 5))
Y = 1 + X @ [0.7, 0.3, -1, 2, 1] + RNG.normal(size=40)
# x2 is held at 0 and x4 is fixed at 1, and x1 = 1 − x0.
SIDES = {"bounds": (0, None), "constraints": "x0 + x1 = 1, x4 = 1"}
LEFT = OLS(Y - X[:, 1] - X[:, 4], np.column_stack([np.ones(40), X[:, 0] - X[:, 1], X[:, 3]]))
TO_PARAMS = np.array([[1, 0, 0], [0, 1, 0], [0, -1, 0], [np.nan] * 3, [0, 0, 1], [0, 0, 0]])
GROUPS = np.arange(40) % 8


@pytest.mark.parametrize("method", ["auto", "qr"])
@pytest.mark.parametrize(
    ("cov", "theirs"),
    [
        ("classical", {}),
        ("HC3", {"cov_type": "HC3"}),
        (jaxlsq.Cluster(GROUPS), {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}),
    ],
)
def test_inference(cov, theirs, method):
    f, left = jaxlsq.fit(X, Y, cov=cov, method=method, **SIDES), LEFT.fit(use_t=True, **theirs)
    covariance = TO_PARAMS @ left.cov_params() @ TO_PARAMS.T
    assert_allclose(f.covariance, covariance, 1e-10)
    assert_allclose(f.stderr, np.sqrt(covariance.diagonal()), 1e-10)
    assert_allclose(f.pvalues[[0, 1, 4]], left.pvalues, 1e-9)
    assert np.isnan(f.pvalues[[3, 5]]).all()
    assert_allclose([f.df_resid, f.sigma**2, f.aic], [left.df_resid, left.scale, left.aic], 1e-12)

    # A restriction that the side conditions make already adds nothing.
    test = f.test([[0, 1, 0, 0, 0, 0], [0, 1, 1, 0, 0, 0], [0, 0, 0, 1, 0, 0]], [0.5, 1, 0])
    assert_allclose([test.statistic, test.df_num], [left.f_test("x1 = 0.5").fvalue, 1], 1e-10)
    assert np.isnan([f.fvalue, f.test("x2").statistic, f.test([0, 1, 1, 0, 0, 0]).statistic]).all()


def test_predictions_and_diagnostics():
    f, left = jaxlsq.fit(X, Y, **SIDES), LEFT.fit()
    limits = left.get_prediction().conf_int(obs=True) + (X[:, 1] + X[:, 4])[:, None]
    assert_allclose(f.predict_interval(X), limits, 1e-10)
    found, influence = jaxlsq.diagnose(f, X, Y), left.get_influence()
    assert_allclose(found.leverage, influence.hat_matrix_diag, 1e-10)
    assert_allclose(found.studentised, influence.resid_studentized_external, 1e-10)


def test_diagnostics_need_the_factor():
    with pytest.raises(ValueError, match="cov=None"):
        jaxlsq.diagnose(jaxlsq.fit(X, Y, cov=None, **SIDES), X, Y)


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
def test_what_is_estimable_beside_a_level_with_no_rows():
    dummies = np.eye(4)[np.arange(40) % 3]
    f, present = jaxlsq.fit(dummies, Y, constraints=([1, 2, 3, 4], 0)), OLS(Y, dummies[:, :3]).fit()
    limits = f.predict_interval(np.eye(4))
    assert_allclose(limits[:3], present.get_prediction(np.eye(3)).conf_int(obs=True), 1e-10)
    assert np.isnan(limits[3]).all()
    assert_allclose(f.test([0, 1, -1, 0, 0]).statistic, present.f_test("x1 = x2").fvalue, 1e-10)


def test_the_overall_test_counts_the_directions_that_are_left():
    level = np.arange(40) % 4
    f = jaxlsq.fit(np.eye(4)[level], Y, constraints=(np.ones(4), 0))
    anova = OLS(Y, np.eye(4)[level]).fit()
    assert_allclose([f.fvalue, f.f_pvalue, f.df_model], [anova.fvalue, anova.f_pvalue, 3], 1e-10)


def test_the_lasso_has_no_tests():
    f = jaxlsq.fit(X, Y, lasso=[[0], [60]])
    assert np.isfinite(f.pvalues[0]).all() and np.isnan(f.pvalues[1]).all()
    assert 0 < f.active[1].sum() < 5
    assert_array_equal(f.df_model, (~f.active).sum(-1))
    assert_array_equal(np.isnan(f.stderr[:, 1:]), f.active)


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        (SIDES, ["Least squares", "Held at a bound: x2.", "obey 2 constraints"]),
        ({"lasso": 60}, ["Lasso", "Held at 0 by the lasso", "no tests or intervals"]),
        ({"lasso": [[60], [70]], "ridge": 1}, ["Elastic net", "in 2 fits"]),
        ({"bounds": (1, 0)}, ["INFEASIBLE", "contradict"]),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
def test_the_summary_says_which_applies(options, phrases):
    text = " ".join(repr(jaxlsq.fit(X, Y, **options).summary()).split())
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_a_stored_fit_keeps_its_active_set(tmp_path):
    f = jaxlsq.fit(X, Y, lasso=[[0], [60]], **SIDES)
    jaxlsq.save(tmp_path / "fit.npz", f)
    for stored in jaxlsq.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(f)):
        for name in "active", "stderr", "pvalues":
            assert_array_equal(getattr(stored[1], name), getattr(f, name)[1])
