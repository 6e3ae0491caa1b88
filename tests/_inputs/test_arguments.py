"""Shapes, broadcasting, kinds of array, and the errors for what does not fit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import FitWarning, Status, fit, lstsq
from tests.planted import N, assert_close, lapack, planted

X, y, COEF = planted((N, 2))


@pytest.mark.parametrize(
    ("X_shape", "y_shape", "coef_shape", "problems"),
    [
        ((5, 3), (5,), (3,), ()),
        ((5, 3), (5, 5), (3, 5), (5,)),
        ((5, 5, 3), (5,), (5, 3), (5,)),
        ((5, 5, 3), (5, 5), (5, 3), (5,)),
        ((1, 5, 3), (7, 5), (7, 3), (7,)),
        ((2, 1, 5, 3), (1, 7, 5, 4), (2, 7, 3, 4), (2, 7, 4)),
    ],
)
def test_the_count_of_axes_decides_the_shapes(X_shape, y_shape, coef_shape, problems):
    def check(X, y):
        s, f = lstsq(X, y), fit(X, y)
        assert s.coef.shape == f.coef.shape == coef_shape
        fields = s.rank, s.cond, s.status, f.intercept, f.rank, f.status, f.nobs, f.rss, f.r2
        assert {field.shape for field in fields} == {problems}

    jax.eval_shape(check, np.float32(np.ones(X_shape)), np.float32(np.ones(y_shape)))


def test_all_four_inputs_broadcast():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2, 1, 1, N, 2)), rng.normal(size=(1, 3, 1, N, 2))
    weights, ridge = rng.uniform(1, 2, (4, N)), rng.uniform(1, 2, (3, 1, 1))
    f = fit(X, y, weights=weights, ridge=ridge)
    assert f.params.shape == (2, 3, 4, 3, 2)
    for i, j, m, k in np.ndindex(f.status.shape):
        expected = lapack(X[i, 0, 0], y[0, j, 0, :, k], weights[m], ridge[j, 0])
        assert_close(f.params[i, j, m, :, k], expected)
    assert f.predict(X).shape == f.residuals(X, y).shape == (2, 3, 4, N, 2)


def test_vmap_with_a_shared_design_and_nested_penalties():
    Y, ridges = np.float32(np.outer([1, 2, 3], y) + 1), np.float32([0, 5])
    one = jax.vmap(
        lambda y, ridge: fit(jnp.float32(X), y, ridge=ridge, method="cholesky"), (0, None)
    )
    f = jax.jit(jax.vmap(one, (None, 0)))(Y, ridges)
    assert isinstance(f.params, jax.Array)
    assert_close(f.params, [[lapack(X, y, ridge=ridge) for y in Y] for ridge in ridges])


def test_a_shared_design_is_not_copied():
    X, y = jnp.zeros((1, 512, 32)), jnp.zeros((256, 512))
    memory = jax.jit(lstsq).lower(X, y).compile().memory_analysis()
    assert memory.temp_size_in_bytes < len(y) * X.nbytes / 2


def test_no_feature_fits_the_mean():
    f = fit(None, y)
    assert f.coef.shape == (0,)
    np.testing.assert_allclose([f.intercept, f.r2], [y.mean(), 0], atol=1e-14)


def test_without_an_intercept_params_is_coef():
    f = fit(X, y, intercept=False)
    assert f.intercept == 0
    np.testing.assert_array_equal(f.params, f.coef)
    assert_close(f.coef, COEF)


def test_r2_of_a_constant_target_is_undefined():
    assert np.isnan(fit(X, np.full(N, 0.1)).r2)


def test_nan_is_missing_in_numpy_and_a_fault_elsewhere():
    holed = X.copy()
    holed[0, 1] = np.nan
    f = fit(holed, y)
    assert f.nobs == N - 1
    assert_close(f.params, lapack(X[1:], y[1:]))
    assert fit(jnp.float32(holed), jnp.float32(y)).status == Status.INVALID_DATA
    with pytest.warns(FitWarning):
        assert fit(holed, y, missing="flag").status == Status.INVALID_DATA
    with pytest.warns(FitWarning):
        assert lstsq(holed, y).status == Status.INVALID_DATA
    with pytest.warns(FitWarning):
        assert fit(holed, y, min_obs=N).status == Status.TOO_FEW_ROWS


def test_rcond_moves_the_rank():
    close = X @ [[1, 1], [0, 1e-6]]
    assert lstsq(close, y).rank == 2
    with pytest.warns(FitWarning):
        assert lstsq(close, y, rcond=1e-4).rank == 1


def test_results_are_immutable_pytrees_without_the_data():
    for result in (lstsq(X, y), fit(X, y)):
        assert max(leaf.size for leaf in jax.tree.leaves(result)) < N
        assert type(jax.tree.map(np.copy, result)) is type(result)
        assert "OK" in repr(result)
        with pytest.raises((dataclasses.FrozenInstanceError, AttributeError)):
            result.coef = None


def test_numpy_data_keep_double_precision_inside_a_callers_jit():
    seen = []
    jax.jit(lambda: seen.append(lstsq(X, y).coef))()
    assert seen[0].dtype == np.float64
    assert_close(seen[0], COEF)


@pytest.mark.parametrize("driver", [lstsq, fit])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"y": y[1:]}, r"\by\b"),
        ({"y": y[:, None, None]}, r"\by\b"),
        ({"y": 1.0}, r"\by\b"),
        ({"X": 1.0}, r"\bX\b"),
        ({"X": np.ones((3, N, 2)), "y": np.ones((4, N))}, "broadcast"),
        ({"X": np.full((N, 2), "a")}, r"\bX\b"),
        ({"method": "svd"}, "method.*cholesky"),
        ({"rcond": -1.0}, "rcond"),
    ],
)
def test_a_bad_argument_is_named(driver, change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        driver(**{"X": X, "y": y, **change})


@pytest.mark.parametrize(
    "change",
    [
        {"weights": np.ones(N + 1)},
        {"ridge": np.ones(3)},
        {"missing": "skip"},
        {"min_obs": -1},
        {"intercept": "no"},
    ],
)
def test_a_bad_option_of_fit_is_named(change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        fit(X, y, **change)


def test_fit_refuses_complex_data():
    with pytest.raises((TypeError, ValueError), match="complex"):
        fit(X * 1j, y)


def test_predict_refuses_the_wrong_number_of_features():
    with pytest.raises(ValueError, match="X"):
        fit(X, y).predict(np.ones((N, 3)))


def test_options_are_keyword_only():
    with pytest.raises(TypeError):
        lstsq(X, y, "qr")
