"""The estimators against scikit-learn's own, and inside its tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context, linear_model
from sklearn.metrics import make_scorer, max_error, mean_absolute_error
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxlsq.sklearn

NAMES = jaxlsq.sklearn.__all__
RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(30, 3)), RNG.integers(0, 4, 30)
Y = X @ RNG.normal(size=(3, 2)) + RNG.normal(size=(30, 2)) * [0.1, 3]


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
    ],
)
def test_attributes_equal_those_of_scikit_learn(name, arguments, y):
    ours, theirs = (
        getattr(module, name)(**arguments).fit(X, y, WEIGHTS)
        for module in (jaxlsq.sklearn, linear_model)
    )
    ours = pickle.loads(pickle.dumps(ours))
    if "tol" in linear_model.LinearRegression().get_params():  # Those of 1.6 differ.
        np.testing.assert_equal(ours.get_params(), theirs.get_params())
    for attribute, value in vars(theirs).items():
        if attribute.endswith("_") and attribute not in ("solver_", "n_iter_"):
            assert np.shape(getattr(ours, attribute)) == np.shape(value), attribute
            np.testing.assert_allclose(getattr(ours, attribute), value, rtol=1e-9)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-9, strict=True)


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
        model = getattr(module, name)(**arguments).set_fit_request(sample_weight=True)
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
def test_a_scorer_gets_the_weights_if_it_takes_them(name, metric, weighted, routing):
    scorer = make_scorer(metric, greater_is_better=False).set_score_request(sample_weight=weighted)
    expected = linear_model.RidgeCV(cv=3, scoring=scorer).fit(X, Y[:, 1], WEIGHTS).best_score_
    for scoring in (name, scorer):
        found = jaxlsq.sklearn.RidgeCV(cv=3, scoring=scoring).fit(X, Y[:, 1], WEIGHTS).best_score_
        assert found == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("enabled", "error"), [(False, ValueError), (True, TypeError)])
def test_metadata_that_nothing_takes_are_refused(enabled, error):
    with config_context(enable_metadata_routing=enabled), pytest.raises(error, match="groups"):
        jaxlsq.sklearn.RidgeCV().fit(X, Y, groups=WEIGHTS)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("LinearRegression", "positive", True),
        ("LinearRegression", "n_jobs", -1),
        ("Ridge", "solver", "sag"),
        ("Ridge", "alpha", -1),
        ("Ridge", "alpha", [1, 2, 3]),
        ("RidgeCV", "store_cv_results", True),
        ("RidgeCV", "scoring", "r2"),
        ("RidgeCV", "alphas", []),
    ],
)
def test_unsupported_arguments_are_refused_by_name(name, argument, value):
    with pytest.raises(ValueError, match=argument):
        getattr(jaxlsq.sklearn, name)(**{argument: value}).fit(X, Y)


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
@pytest.mark.parametrize("name", NAMES)
def test_check_estimator(name):
    check_estimator(getattr(jaxlsq.sklearn, name)(), on_skip=None)
