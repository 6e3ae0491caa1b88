"""Standard errors and estimates at the edge of what the data can tell."""

import jax
import numpy as np
import pytest

import jaxlsq

close = np.testing.assert_allclose


def far_row(x0, dtype="f8"):
    x, e = np.random.default_rng(0).normal(size=(2, 100))
    y, x[0] = x + e, x0
    return x.astype(dtype), y.astype(dtype)


def by_refitting(x, y, ridge=0.0):
    """Each row's error when it is left out, one less its leverage, and its pull on the slope."""
    A, y = np.c_[np.ones(len(x)), x].astype(float), y.astype(float)
    errors, room, pull = [], [], []
    for i, row in enumerate(A):
        others = np.r_[np.delete(A, i, 0), [[0, ridge**0.5]]]
        inverse = np.linalg.pinv(others)
        errors.append(y[i] - row @ inverse @ np.r_[np.delete(y, i), 0])
        room.append(1 / (1 + np.sum((row @ inverse) ** 2)))
        pull.append(room[-1] * (row @ inverse) @ inverse[1])
    return map(np.array, (errors, room, pull))


@pytest.mark.parametrize("variant", [2, 3])
@pytest.mark.parametrize(
    ("x0", "dtype", "ridge", "rtol"),
    [(99999, "f8", 0, 1e-9), (99999, "f8", 50, 1e-9), (1000, "f4", 0, 1e-3)],
)
def test_a_row_of_high_leverage_has_the_variance_that_refitting_gives(
    x0, dtype, ridge, rtol, variant
):
    x, y = far_row(x0, dtype)
    errors, room, pull = by_refitting(x, y, ridge)
    expected = np.linalg.norm(pull * errors * (room**0.5 if variant == 2 else 1))
    options = {"ridge": ridge, "cov": f"HC{variant}"}
    close(jaxlsq.fit(x, y, **options).stderr[1], expected, rtol=rtol)
    batch = jaxlsq.fit(np.stack([x[::-1] % 3, x])[..., None], np.stack([y, y]), **options)
    close(batch.stderr[1, 1], expected, rtol=rtol)
    if dtype == "f4" and variant == 3:
        close(jax.jit(lambda x: jaxlsq.fit(x, y, cov="HC3").stderr)(x)[1], expected, rtol=rtol)


def test_diagnostics_of_a_row_of_high_leverage():
    x, y = far_row(99999)
    (errors, room, _), f = by_refitting(x, y), jaxlsq.fit(x, y)
    expected = errors**2 * (1 - room) / (2 * f.sigma**2)
    close(jaxlsq.diagnose(f, x, y).cooks_distance[0], expected[0], rtol=1e-9)


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_variance_that_is_only_rounding_gives_no_test(dtype, offset):
    g, y = np.array([0, 0, 0, 1, 1, 1]), np.array([0.1, 4.2, 7.7, 1.3, 3.9, 9.8]) + offset
    f = jaxlsq.fit(g.astype(dtype), y.astype(dtype), cov=jaxlsq.Cluster(g))
    assert np.isnan([*f.pvalues, *f.stderr, f.fvalue, *f.covariance.ravel()]).all()
    assert "no variance beyond rounding" in " ".join(str(f.summary()).split())


def test_only_the_parameter_that_rests_on_one_cluster_loses_its_test():
    g, y = np.arange(12) // 3, np.random.default_rng(0).normal(size=12)
    f = jaxlsq.fit(g > 0, y, cov=jaxlsq.Cluster(g, correction=False))
    sums = (y[3:] - y[3:].mean()).reshape(3, 3).sum(1)
    close(f.stderr, [np.nan, np.linalg.norm(sums) / 9])
    assert np.isnan(f.predict_interval([0.0], kind="confidence")).all()


def test_an_absurd_number_of_lags_costs_no_more_than_all_the_rows():
    x, y = np.random.default_rng(0).normal(size=(2, 300))
    A = np.c_[np.ones(300), x]
    scores = np.linalg.pinv(A).T * (y - A @ np.linalg.lstsq(A, y)[0])[:, None]
    gaps = abs(np.arange(300) - np.arange(300)[:, None])
    expected = np.sqrt(np.diag(scores.T @ (-gaps / (10**9 + 1)) @ scores))  # The scores sum to 0.
    found = jaxlsq.fit(x, y, cov=jaxlsq.HAC(10**9)).stderr
    close(found, expected, rtol=1e-6)


def test_an_absurd_number_of_groups_is_refused(monkeypatch):
    monkeypatch.setattr("jaxlsq._api.memory.available_memory", lambda device: 2**34)
    with pytest.raises(MemoryError, match="groups"):
        jaxlsq.fit_groups([0.0, 1], [1.0, 2], [0, 1], num_groups=10**9)


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
def test_reports_show_no_estimate_that_the_data_do_not_identify():
    frame = {"id": list("aabbcc"), "educ": [9, 9, 12, 12, 16, 16], "t": [0, 1] * 3}
    f = jaxlsq.ols("y ~ t + educ + C(id)", frame | {"y": [1, 2, 4, 6, 7, 10]})
    table = f.to_frame(backend="pandas").set_index("term")["estimate"]
    close(table["t"], 2)
    assert table.drop("t").isna().all()
    assert np.isfinite(f.params).all()
    shown = {row[0]: row[1] for row in f.summary().table[1:]}
    assert shown == dict.fromkeys(f.param_names, "NaN") | {"t": "2.000"}


@pytest.mark.parametrize(
    ("call", "named", "unnamed"),
    [
        (lambda X, y: jaxlsq.fit(X, y), ["ridge", "intercept=False"], []),
        (lambda X, y: jaxlsq.lstsq(X, y), [], ["ridge", "intercept"]),
        (lambda X, y: jaxlsq.lstsq(X, np.inf * y), [], ["ridge", "missing", "weight"]),
        (lambda X, y: jaxlsq.fit_robust(X, y), ["intercept=False"], ["method"]),
        (lambda X, y: jaxlsq.ols("y ~ a", {"a": X[:, 0], "y": y}), ["ridge"], ["intercept="]),
        (lambda X, y: jaxlsq.sklearn.LinearRegression().fit(X, y), [], ["ridge", "intercept="]),
    ],
)
def test_a_warning_advises_only_options_that_its_function_has(call, named, unnamed):
    with pytest.warns(jaxlsq.FitWarning) as caught:
        call(np.ones((5, 2)), np.arange(1.0, 6))
    assert [word for word in named + unnamed if word in str(caught[0].message)] == named


def test_a_negative_two_way_variance_is_not_taken_for_rounding():
    first, second = np.arange(4) // 2, np.arange(4) % 2
    cov = jaxlsq.Cluster(first, second, correction=False)
    f = jaxlsq.fit(None, [1.0, -1, -1, 1], cov=cov)
    close(f.covariance, [[-4 / 16]])
    assert np.isnan(f.stderr).all()
    assert "rounding" not in str(f.summary())


def test_a_joint_test_sees_a_variance_that_is_only_rounding():
    g, y = np.arange(40) // 10, np.random.default_rng(0).normal(size=40)
    f = jaxlsq.fit(1.0 * np.c_[g == 1, g >= 2], y, cov=jaxlsq.Cluster(g))
    assert np.isnan([f.stderr[1], f.test("x0").pvalue]).all()
    close(f.test("x1").statistic, f.tvalues[2] ** 2, equal_nan=False)


def test_a_small_variance_keeps_its_digits_beside_a_large_one():
    x = np.arange(2000) % 2
    y = (np.random.default_rng(0).normal(size=2000) * np.where(x, 1000, 1)).astype("f4")
    f, expected = jaxlsq.fit(x.astype("f4"), y, cov="HC0"), y[::2].std(dtype=float) / 1000**0.5
    close([f.stderr[0], f.covariance[0, 0] ** 0.5], expected, rtol=1e-3)
