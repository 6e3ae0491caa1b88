"""The paths that only large inputs take, against LAPACK and statsmodels."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

from jaxlsq import FitWarning, Status, fit, lstsq

ROWS = 600_001  # Over four slices, and not a whole number of them.


def tall(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((ROWS, 3))
    return rng, X, 2 + X @ [1.0, -2.0, 3.0] + rng.standard_normal(ROWS)


@pytest.mark.parametrize(("overlap", "rung"), [(0, 1), (100, 2)])
def test_a_tall_fit_agrees_with_statsmodels(overlap, rung):
    rng, X, y = tall()
    X[:, 1] += overlap * X[:, 0]
    X, weights = np.asfortranarray(X + 10), rng.uniform(0.5, 2, ROWS)
    X[::7, 2], y[-1], weights[rng.random(ROWS) < 0.1] = np.nan, np.nan, 0
    result = fit(X, y, weights=weights)

    kept = ~np.isnan(X[:, 2] + y) & (weights > 0)
    expected = sm.WLS(y[kept], sm.add_constant(X[kept]), weights[kept]).fit(method="qr")
    assert (result.nobs, result.rung) == (kept.sum(), rung)
    np.testing.assert_allclose(result.params, expected.params, rtol=1e-10)
    np.testing.assert_allclose(result.stderr, expected.bse, rtol=1e-9)
    np.testing.assert_allclose(result.aic, expected.aic, rtol=1e-12)


def test_a_tall_problem_with_several_targets_and_a_ridge():
    rng, X, y = tall()
    X, Y = (10 * X).astype(np.int16), np.c_[y, rng.standard_normal(ROWS)]
    A = X.astype(float)
    expected = np.linalg.solve(A.T @ A + 1e6 * np.eye(3), A.T @ Y)
    result = fit(X[None], Y[None], intercept=False, ridge=1e6)
    np.testing.assert_allclose(result.coef[0], expected, rtol=1e-10)


def test_a_tall_problem_that_needs_the_last_rung_gets_it():
    _, X, _ = tall()
    X[:, 2] = X[:, 0]
    with pytest.warns(FitWarning, match="RANK_DEFICIENT"):
        solution = lstsq(X, X @ [1, 2, 3])
    assert solution.rung == 3
    np.testing.assert_allclose(solution.coef, [2, 2, 2], rtol=1e-12)
    X[-1, 0] = np.inf
    with pytest.warns(FitWarning, match="INVALID_DATA"):
        assert lstsq(X, X[:, 1]).status == Status.INVALID_DATA


def test_a_batch_in_slices_repairs_the_right_problems():
    """Twelve columns are factored across the batch, and the last slice overlaps the one before."""
    rng = np.random.default_rng(1)
    X, coef = rng.standard_normal((4001, 40, 12)), rng.standard_normal((4001, 12))
    singular = np.r_[0:300, 2000, 4000]
    X[singular, :, 1], coef[singular, 1] = X[singular, :, 0], coef[singular, 0]
    with pytest.warns(FitWarning, match=f"{len(singular)} of 4001"):
        solution = lstsq(X, (X @ coef[..., None])[..., 0])
    np.testing.assert_array_equal(np.flatnonzero(solution.status), singular)
    np.testing.assert_allclose(solution.coef, coef, rtol=0, atol=1e-11)


@pytest.mark.parametrize("method", ["auto", "cholesky"])
def test_units_across_a_batch_need_no_repair(x64, method):
    rng = np.random.default_rng(2)
    X, y = rng.standard_normal((70, 60, 11)) * np.geomspace(1e-8, 1e8, 11), rng.random((70, 60))
    X[3, :, 4] = X[3, :, 2]
    result = fit(jnp.asarray(X), y, intercept=False, method=method)
    assert np.flatnonzero(result.status).tolist() == [3]
    assert np.flatnonzero(result.rung > 1).tolist() == ([3] if method == "auto" else [])
    lengths = np.linalg.norm(X[-1], axis=0)
    expected = sm.OLS(y[-1], X[-1] / lengths).fit()
    np.testing.assert_allclose(result.params[-1] * lengths, expected.params, rtol=1e-10)
    np.testing.assert_allclose(result.stderr[-1] * lengths, expected.bse, rtol=1e-10)


def test_many_columns_are_summed_by_halves_and_as_they_come(x64):
    rng = np.random.default_rng(3)
    X, coef = rng.standard_normal((8200, 500)), rng.standard_normal(500)
    solution = lstsq(jnp.asarray(X), X @ coef, method="cholesky")
    assert solution.status == Status.OK
    np.testing.assert_allclose(solution.coef, coef, rtol=0, atol=1e-12)
