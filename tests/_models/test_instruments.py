"""Two-stage least squares, against linearmodels."""

import numpy as np
import pandas as pd
import pytest
from linearmodels.datasets import mroz
from linearmodels.iv import IV2SLS
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.regression.linear_model import WLS

import jaxlsq
from jaxlsq import Status

pytestmark = pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")

N, RNG = 150, np.random.default_rng(0)
X, Z, ERROR = RNG.normal(size=(N, 2)), RNG.normal(size=(N, 3)), RNG.normal(size=N)
GROUP, W = RNG.integers(0, 6, N), RNG.uniform(0.5, 2, N)
D = Z @ RNG.normal(size=(3, 2)) + X + ERROR[:, None] + RNG.normal(size=(N, 2))
Y = X @ [1, -1] + D @ [2, 0.5] + GROUP + ERROR
CLUSTERS = np.arange(N) % 15


def test_mroz():
    frame = mroz.load()  # Women who do not work have no wage, so their rows are dropped.
    f = jaxlsq.ols("lwage ~ exper + expersq + [educ ~ fatheduc + motheduc]", frame)
    assert f.param_names == ("Intercept", "exper", "expersq", "educ") and f.nobs == 428
    assert_allclose([f.params[-1], f.stderr[-1]], [0.0613966, 0.0314367], atol=5e-8)
    assert_allclose(np.nansum(f.residuals(frame) ** 2), f.rss)
    # Wooldridge's Introductory Econometrics gives this F in Example 15.5.
    assert "First-stage F for educ: 55.4" in repr(f.summary())


@pytest.mark.parametrize(
    ("cov", "theirs"),
    [
        ("classical", {"cov_type": "unadjusted"}),
        ("HC1", {"cov_type": "robust"}),
        (jaxlsq.Cluster(CLUSTERS), {"cov_type": "clustered", "clusters": CLUSTERS}),
    ],
)
@pytest.mark.parametrize("absorbs", [False, True])
def test_agreement_with_linearmodels(absorbs, cov, theirs):
    others = np.eye(6)[GROUP] if absorbs else np.ones((N, 1))
    exogenous = np.column_stack([others, X])
    full = IV2SLS(Y, exogenous, D, Z, weights=W).fit(debiased=True, **theirs)
    f = jaxlsq.fit_iv(X, Y, D, Z, weights=W, cov=cov, absorb=GROUP if absorbs else None)
    size = len(f.params)
    assert_allclose([f.params, f.stderr], [full.params[-size:], full.std_errors[-size:]], 1e-9)
    assert_allclose([f.r2, f.df_resid], [full.rsquared, full.df_resid], 1e-9)
    assert np.isnan(f.aic)

    kinds = {"classical": {}, "HC1": {"cov_type": "HC1"}}
    kind = kinds.get(cov, {"cov_type": "cluster", "cov_kwds": {"groups": CLUSTERS}})
    stages = [WLS(d, np.column_stack([Z, exogenous]), W).fit(**kind) for d in D.T]
    tests = [stage.f_test(np.eye(3, len(stage.params))) for stage in stages]
    assert_allclose(f.first_stage.statistic, [test.fvalue for test in tests], 1e-9)
    assert_allclose(f.first_stage.pvalue, [test.pvalue for test in tests], 1e-7)


@pytest.mark.parametrize(
    ("options", "others"),
    [
        ({}, np.ones((N, 1))),
        ({"intercept": False}, np.ones((N, 0))),
        ({"absorb": GROUP}, np.eye(6)[GROUP]),
        ({"absorb": CLUSTERS, "controls": X**2}, np.column_stack([np.eye(15)[CLUSTERS], X**2])),
    ],
)
def test_the_jackknife_fits_both_stages_again(options, others):
    instruments = np.column_stack([Z, ERROR * (CLUSTERS < 2), Z[:, 0] + Z[:, 1]])
    targets, cov = np.column_stack([Y, Y + Z[:, 0] ** 2]), jaxlsq.Cluster(CLUSTERS, jackknife=True)

    def estimate(weights):
        regressors, every, y = (
            np.sqrt(weights)[:, None] * np.column_stack(parts)
            for parts in ([others, X, D], [others, X, instruments], [targets])
        )
        return np.linalg.lstsq(every @ np.linalg.lstsq(every, regressors)[0], y)[0]

    f = jaxlsq.fit_iv(X, targets, D, instruments, weights=W, cov=cov, **options)
    shifts = np.array([estimate(W * (g != CLUSTERS)) - estimate(W) for g in range(15)])
    shifts = shifts[:, -len(f.param_names) :]
    assert_allclose(f.stderr, np.sqrt(14 / 15 * (shifts**2).sum(0)), 1e-9)
    assert_allclose(f[0].covariance, 14 / 15 * shifts[..., 0].T @ shifts[..., 0], 1e-8)


@pytest.mark.parametrize("elsewhere", [0, 1e-6])
def test_the_jackknife_is_undefined_if_one_cluster_holds_an_instrument(elsewhere):
    cov = jaxlsq.Cluster(CLUSTERS, jackknife=True)
    held = Z[:, 0] * np.where(CLUSTERS == 0, 1, elsewhere)
    for instruments in held, np.column_stack([held, Z[:, 1]]):
        f = jaxlsq.fit_iv(X, Y, D[:, 0], instruments, cov=cov)
        assert f.status == Status.OK and np.isnan(f.stderr[-1])


def test_a_batch_of_instruments_and_targets_with_gaps():
    instruments, targets = np.stack([Z, Z + Z**2]), np.column_stack([Y, Y + X[:, 0] ** 2])
    instruments[1, 3, 0], targets[5, 1] = np.nan, np.nan
    f = jaxlsq.fit_iv(X, targets, D, instruments)
    assert f.first_stage.statistic.shape == (2, 2, 2)
    for i, j in np.ndindex(2, 2):
        rows = np.isfinite(instruments[i, :, 0] + targets[:, j])
        data = targets[:, j], np.column_stack([np.ones(N), X]), D, instruments[i]
        full = IV2SLS(*(a[rows] for a in data)).fit(cov_type="unadjusted", debiased=True)
        assert_allclose([f[i, j].params, f[i, j].stderr], [full.params, full.std_errors], 1e-9)


def test_an_under_identified_model_is_flagged():
    both = np.column_stack([np.ones(N), X, D[:, 0]])
    unrelated = Z[:, 0] - both @ np.linalg.lstsq(both, Z[:, 0])[0]
    fits = [
        jaxlsq.fit_iv(X, Y, D, Z[:, 0]),
        jaxlsq.fit_iv(X, Y, D[:, 0], X[:, 0]),
        jaxlsq.fit_iv(X, Y, D[:, 0], unrelated),
        jaxlsq.fit_iv(None, Y, D[:, 0], unrelated),
        jaxlsq.fit_iv(X, Y, D[:, 0], GROUP, absorb=GROUP),
    ]
    assert_array_equal([f.status for f in fits], Status.RANK_DEFICIENT)
    assert np.isnan([f.stderr[-1] for f in fits]).all()


def test_the_summary_and_the_table_note_a_weak_instrument():
    noise = np.random.default_rng(1).normal(size=N)
    weak, strong = (jaxlsq.fit_iv(X, Y, D[:, 0], z) for z in (noise, D[:, 0] + noise))
    assert "instruments for d0 are weak" in repr(weak.summary())
    assert "weak" not in repr(strong.summary())
    notes = jaxlsq.table({"one": strong, "two": weak}).notes
    assert notes[1:] == ["The instruments of two are weak: a first-stage F is under 10."]


def test_a_formula_with_categories_effects_and_a_dot():
    frame = pd.DataFrame({"y": Y, "a": X[:, 0], "d": D[:, 0], "z": CLUSTERS % 3, "g x": GROUP})
    f = jaxlsq.ols("y ~ . + [d ~ C(z)] | C(`g x`)", frame)
    exogenous = np.column_stack([np.eye(6)[GROUP], X[:, 0]])
    full = IV2SLS(Y, exogenous, D[:, 0], np.eye(3)[frame.z][:, 1:]).fit()
    assert f.param_names == ("a", "d")
    assert_allclose(f.params, full.params[-2:], 1e-9)
    assert_allclose(f.residuals(frame), full.resids, atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a | g | d ~ z", {}, r"one '\|'"),
        ("y ~ a * [d ~ z]", {}, "as one term"),
        ("y ~ [a ~ z] + [d ~ z]", {}, "as one term"),
        ("y ~ [d ~ z]", {"ridge": 1}, "takes no ridge"),
    ],
)
def test_mistakes_in_a_formula_are_named(formula, options, message):
    with pytest.raises(ValueError, match=message):
        jaxlsq.ols(formula, dict.fromkeys("yadzg", Y), **options)


def test_a_first_stage_that_fails_is_flagged():
    assert jaxlsq.fit_iv(X, Y, D * 1e155, Z * 1e-155).status == Status.ILL_CONDITIONED


def test_with_no_intercept_an_exogenous_category_holds_the_constant():
    frame = {"y": Y, "e": 1 * (D[:, 0] > 0), "g": GROUP, "z": Z[:, 0], "v": Z[:, 1]}
    full = IV2SLS(Y, np.eye(6)[GROUP], frame["e"], Z[:, :2]).fit()
    assert_allclose(jaxlsq.ols("y ~ 0 + [C(e) ~ z + v] + C(g)", frame).params, full.params, 1e-9)
