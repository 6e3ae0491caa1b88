"""The estimators against scikit-learn's own, and inside its tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import config_context, linear_model
from sklearn.metrics import make_scorer, max_error, mean_absolute_error
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxlsq.sklearn
from jaxlsq.sklearn._duality import duality_gap

NAMES = jaxlsq.sklearn.__all__
RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(30, 3)), RNG.integers(0, 4, 30)
Y = X @ RNG.normal(size=(3, 2)) + RNG.normal(size=(30, 2)) * [0.1, 3]
# scikit-learn's coordinate descent then runs until it has every digit.
EXACT = {"tol": 1e-15}


@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize(
    ("name", "arguments", "y"),
    [
        ("LinearRegression", {}, Y[:, 0]),
        ("LinearRegression", {"fit_intercept": False}, Y[:, :1]),
        ("Ridge", {"alpha": 3}, Y[:, 0]),
        ("Ridge", {"alpha": 3}, Y[:, :1]),
        ("Ridge", {"alpha": np.array([0.5, 20])}, Y),
        ("RidgeCV", {}, Y),
        ("RidgeCV", {"cv": 3, "scoring": "neg_mean_absolute_error"}, Y[:, 1]),
        ("RidgeCV", {"alpha_per_target": True}, Y),
        ("RidgeCV", {"store_cv_results": True}, Y[:, 0]),
        ("RidgeCV", {"store_cv_results": True}, Y[:, :1]),
        ("RidgeCV", {"store_cv_results": True, "alpha_per_target": True}, Y),
        ("LinearRegression", {"positive": True}, Y),
        ("Lasso", {"alpha": 0.3, **EXACT}, Y[:, 0]),
        ("Lasso", {"alpha": 0.3, **EXACT}, Y[:, :1]),
        ("Lasso", {"alpha": 0.1, "positive": True, **EXACT}, Y),
        ("ElasticNet", {"alpha": 0.3, "fit_intercept": False, **EXACT}, Y),
        ("ElasticNet", {"l1_ratio": 0.2, "positive": True, **EXACT}, Y[:, 1]),
    ],
)
def test_attributes_equal_those_of_scikit_learn(name, arguments, y, container):
    ours = getattr(jaxlsq.sklearn, name)(**arguments).fit(container(X), y, WEIGHTS)
    theirs = getattr(linear_model, name)(**arguments).fit(X, y, WEIGHTS)
    ours = pickle.loads(pickle.dumps(ours))
    np.testing.assert_equal(ours.get_params(), theirs.get_params())
    assert_same_attributes(ours, theirs)
    found = ours.predict(container(X))
    np.testing.assert_allclose(found, theirs.predict(X), rtol=1e-9, strict=True)


def assert_same_attributes(ours, theirs):
    for attribute, value in vars(theirs).items():
        if attribute.endswith("_") and attribute not in ("solver_", "n_iter_"):
            assert np.shape(getattr(ours, attribute)) == np.shape(value), attribute
            # A gap is zero but for rounding.
            atol = 1e-13 if attribute == "dual_gap_" else 0
            np.testing.assert_allclose(getattr(ours, attribute), value, rtol=1e-9, atol=atol)


@pytest.mark.parametrize("container", [np.asarray, sparse.coo_matrix])
@pytest.mark.parametrize(
    ("arguments", "y"),
    [
        ({"scoring": "r2"}, Y),
        ({"scoring": "neg_median_absolute_error", "fit_intercept": False}, Y[:, :1]),
        ({"scoring": "neg_mean_absolute_error", "alpha_per_target": True}, Y),
        ({"scoring": lambda model, X, y, sample_weight: 0.0}, Y[:, 0]),
    ],
)
def test_a_scorer_judges_the_leave_one_out_predictions(arguments, y, container):
    arguments = arguments | {"store_cv_results": True}
    ours = jaxlsq.sklearn.RidgeCV(**arguments).fit(container(X), y, WEIGHTS + 0.5)
    assert_same_attributes(ours, linear_model.RidgeCV(**arguments).fit(X, y, WEIGHTS + 0.5))


@pytest.mark.parametrize("container", [np.asarray, sparse.coo_matrix])
def test_a_row_of_weight_zero_is_predicted_by_the_whole_fit(container):
    model = jaxlsq.sklearn.RidgeCV([2.0], scoring="r2", store_cv_results=True)
    found = model.fit(container(X), Y, WEIGHTS).cv_results_[WEIGHTS == 0, :, 0]
    expected = linear_model.Ridge(2.0).fit(X, Y, WEIGHTS).predict(X[WEIGHTS == 0])
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_a_positive_ridge_is_the_positive_fit_to_augmented_rows():
    alphas = [0.5, 20]
    found = jaxlsq.sklearn.Ridge(alphas, positive=True, fit_intercept=False).fit(X, Y).coef_
    for coef, y, alpha in zip(found, Y.T, alphas, strict=True):
        peer = linear_model.LinearRegression(positive=True, fit_intercept=False)
        peer.fit(np.r_[X, alpha**0.5 * np.eye(3)], np.r_[y, np.zeros(3)])
        np.testing.assert_allclose(coef, peer.coef_, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LinearRegression", {"tol": 0.5, "n_jobs": -1, "copy_X": False}),
        ("Ridge", {"solver": "sag", "tol": 1, "max_iter": 1, "random_state": 0}),
        ("RidgeCV", {"gcv_mode": "svd"}),
        ("Lasso", {"max_iter": 1, "selection": "random", "warm_start": True}),
        ("ElasticNet", {"tol": 1, "precompute": X.T @ X}),
    ],
)
def test_the_settings_of_solvers_change_nothing(name, arguments):
    found = getattr(jaxlsq.sklearn, name)(**arguments).fit(X, Y).coef_
    np.testing.assert_array_equal(found, getattr(jaxlsq.sklearn, name)().fit(X, Y).coef_)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(("l1", "l2"), [(0.3, 0.0), (0.2, 0.1), (0.0, 0.3)])
def test_the_duality_gap_bounds_the_excess_of_the_objective(l1, l2, positive):
    y, w = Y[:, :1], WEIGHTS / WEIGHTS.sum()
    peer = linear_model.ElasticNet(
        l1 + l2, l1_ratio=l1 / (l1 + l2), fit_intercept=False, positive=positive, tol=1e-13
    )
    best = peer.fit(X, y, w).coef_[:, None]
    coef = np.c_[best, best + 0.01, abs(best) + 1, np.zeros(3)]
    r = y - X @ coef
    objective = w @ r**2 / 2 + l1 * abs(coef).sum(0) + l2 * (coef**2).sum(0) / 2
    gap = duality_gap(X, r, w, coef, l1, l2, positive=positive)
    assert gap[0] < 1e-12 and (gap >= objective - objective[0] - 1e-12).all()


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", NAMES)
def test_float32_is_kept(name, container):
    model = getattr(jaxlsq.sklearn, name)().fit(container(X.astype(np.float32)), Y, WEIGHTS)
    assert model.coef_.dtype == model.intercept_.dtype == np.float32


def test_a_second_fit_keeps_nothing_of_the_first():
    linear = jaxlsq.sklearn.LinearRegression().fit(X, Y).set_params(positive=True).fit(X, Y)
    assert not hasattr(linear, "rank_") and not hasattr(linear, "singular_")
    ridge = jaxlsq.sklearn.RidgeCV(store_cv_results=True).fit(X, Y)
    assert not hasattr(ridge.set_params(store_cv_results=False).fit(X, Y), "cv_results_")


@pytest.mark.parametrize("name", NAMES)
def test_a_pickle_names_no_private_module(name):
    model = getattr(jaxlsq.sklearn, name)().fit(X, Y)
    assert type(model).__module__ == "jaxlsq.sklearn"
    assert b"jaxlsq._" not in pickle.dumps(model) and b"sklearn._" not in pickle.dumps(model)


def test_grid_search_over_a_pipeline_on_a_frame():
    frame = pd.DataFrame(X, columns=list("abc"))
    ours, theirs = (
        GridSearchCV(
            make_pipeline(StandardScaler().set_output(transform="pandas"), module.Ridge()),
            {"ridge__alpha": [0.1, 10, 1000]},
            error_score="raise",
        ).fit(frame, Y[:, 1])
        for module in (jaxlsq.sklearn, linear_model)
    )
    np.testing.assert_allclose(*(s.cv_results_["mean_test_score"] for s in (ours, theirs)))
    assert list(ours.best_estimator_[-1].feature_names_in_) == list(frame)


@pytest.fixture
def routing():
    with config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize(
    ("name", "arguments"),
    [*((name, {}) for name in NAMES), ("RidgeCV", {"cv": 3}), ("RidgeCV", {"cv": GroupKFold(2)})],
)
def test_weights_and_groups_are_routed_as_by_scikit_learn(name, arguments, routing):
    params = {"sample_weight": WEIGHTS + 0.5}
    if isinstance(arguments.get("cv"), GroupKFold):
        params["groups"] = np.arange(30) % 5

    def validate(module):
        exact = EXACT if name in ("Lasso", "ElasticNet") else {}
        model = getattr(module, name)(**arguments, **exact).set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        found = cross_validate(
            model, X, Y[:, 1], cv=2, params=params, error_score="raise", return_estimator=True
        )
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), model)
        fitted = pipeline.fit(X, Y[:, 1], **params)[-1]
        return [*found["test_score"], *fitted.coef_, getattr(fitted, "best_score_", 0)]

    expected = validate(linear_model)
    np.testing.assert_allclose(validate(jaxlsq.sklearn), expected, rtol=1e-9, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "metric", "weighted"),
    [("neg_mean_absolute_error", mean_absolute_error, True), ("neg_max_error", max_error, False)],
)
@pytest.mark.parametrize("cv", [None, 3])
def test_a_scorer_gets_the_weights_if_it_takes_them(name, metric, weighted, cv, routing):
    data = X, Y[:, 1], WEIGHTS + 0.5
    scorer = make_scorer(metric, greater_is_better=False).set_score_request(sample_weight=weighted)
    expected = linear_model.RidgeCV(cv=cv, scoring=scorer).fit(*data).best_score_
    for scoring in (name, scorer):
        found = jaxlsq.sklearn.RidgeCV(cv=cv, scoring=scoring).fit(*data).best_score_
        assert found == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("enabled", "error"), [(False, ValueError), (True, TypeError)])
def test_metadata_that_nothing_takes_are_refused(enabled, error):
    with config_context(enable_metadata_routing=enabled), pytest.raises(error, match="groups"):
        jaxlsq.sklearn.RidgeCV().fit(X, Y, groups=WEIGHTS)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LinearRegression", {"positive": "yes"}),
        ("LinearRegression", {"fit_intercept": 1}),
        ("LinearRegression", {"n_jobs": 1.5}),
        ("Ridge", {"solver": "newton"}),
        ("Ridge", {"tol": -1}),
        ("Ridge", {"max_iter": 0}),
        ("Ridge", {"random_state": "seed"}),
        ("Ridge", {"alpha": -1}),
        ("Ridge", {"alpha": [1, 2, 3]}),
        ("RidgeCV", {"store_cv_results": True, "cv": 3}),
        ("RidgeCV", {"alpha_per_target": True, "cv": 3}),
        ("RidgeCV", {"cv": "loo"}),
        ("RidgeCV", {"scoring": "best"}),
        ("RidgeCV", {"gcv_mode": "qr"}),
        ("RidgeCV", {"alphas": [1, -1]}),
        ("Lasso", {"alpha": np.nan}),
        ("Lasso", {"alpha": [1, 2]}),
        ("Lasso", {"precompute": "auto"}),
        ("ElasticNet", {"l1_ratio": 1.1}),
        ("ElasticNet", {"selection": "greedy"}),
    ],
)
def test_what_scikit_learn_finds_invalid_is_refused_by_name(name, arguments):
    with pytest.raises(ValueError):
        getattr(linear_model, name)(**arguments).fit(X, Y)
    with pytest.raises(ValueError, match=next(iter(arguments))):
        getattr(jaxlsq.sklearn, name)(**arguments).fit(X, Y)


def test_no_penalties_are_refused():
    with pytest.raises(ValueError, match="alphas"):
        jaxlsq.sklearn.RidgeCV([]).fit(X, Y)


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
@pytest.mark.parametrize("name", NAMES)
def test_check_estimator(name):
    check_estimator(getattr(jaxlsq.sklearn, name)(), on_skip=None)


def test_many_rows_of_sparse_dummies_get_the_least_norm():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, [400, 7], (30_000, 2))
    X = OneHotEncoder().fit_transform(labels)
    y = X @ rng.normal(size=407) + rng.normal(size=30_000)
    expected = linear_model.LinearRegression(tol=1e-14).fit(X, y)
    found = jaxlsq.sklearn.LinearRegression().fit(X, y)
    assert not hasattr(found, "rank_")
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-9)
