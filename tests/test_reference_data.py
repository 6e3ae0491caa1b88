"""Published answers: NIST, the Harwell-Boeing problems, and R's regressions on a panel."""

import numpy as np
import pandas as pd
import pytest
import scipy.io

from benchmarks.accuracy import nist
from jaxlsq import FitWarning, Status, fit, lstsq
from tests.planted import ITERATIVE

# The norms of the residual and of the solution, from LAPACK.
HARWELL_BOEING = {
    "well1033": (0.75215787, 10278.822282),
    "illc1033": (0.75215787, 10302.315199),
    "well1850": (1.27813935, 16184.102514),
    "illc1850": (1.27813935, 16200.643684),
}


def by_lstsq(data, method):
    solution = lstsq(data.design, data.y, method=method)
    return solution.coef, solution.status


def by_fit(data, method):
    f = fit(data.features, data.y, intercept=data.intercept, method=method)
    return f.params, f.status


@pytest.mark.parametrize(
    ("solve", "method", "slack"),
    [
        (by_lstsq, "auto", 2),
        (by_fit, "auto", 2),
        (by_lstsq, "precise", 0.3),
    ],
)
def test_nist_digits_are_near_the_limit(reference, solve, method, slack):
    digits, short = [], {}
    for name in nist.NAMES:
        data = nist.load(reference, name)
        params, status = solve(data, method)
        assert status == Status.OK, name
        digits.append(data.digits(params))
        if digits[-1] < data.limit - slack:
            short[name] = (digits[-1], data.limit)
    assert not short
    assert np.mean(digits) >= 13


@pytest.mark.parametrize("name", nist.NAMES)
def test_nist_goodness_of_fit(reference, name):
    data = nist.load(reference, name)
    f = fit(data.features, data.y, intercept=data.intercept)
    share = 10 ** (2 - data.limit)
    np.testing.assert_allclose(1 - f.r2, 1 - data.r2, rtol=share, atol=1e-15)
    np.testing.assert_allclose(f.rss, data.rss, rtol=share, atol=1e-15 * data.y @ data.y)


@pytest.mark.parametrize("method", ITERATIVE)
def test_iterations_solve_longley(reference, method):
    data = nist.load(reference, "Longley")
    params, status = by_fit(data, method)
    assert status == Status.OK
    lengths, certified = data.features.std(0), data.params[1:]
    error = np.linalg.norm(lengths * (params[1:] - certified))
    assert error <= np.sqrt(np.finfo(float).eps) * np.linalg.norm(lengths * certified)


@pytest.mark.parametrize("method", ITERATIVE)
def test_iterations_admit_that_filip_is_beyond_them(reference, method):
    """Its condition number is 4e9, so rounding alone exceeds their tolerance of √eps."""
    with pytest.warns(FitWarning):
        _, status = by_fit(nist.load(reference, "Filip"), method)
    assert status in (Status.NOT_CONVERGED, Status.ILL_CONDITIONED)


@pytest.mark.parametrize("method", ["auto", "qr", "cg"])
@pytest.mark.parametrize("name", HARWELL_BOEING)
def test_harwell_boeing(reference, name, method):
    X = scipy.io.mmread(reference / "hb" / f"{name}.mtx.gz", spmatrix=False).toarray()
    y = scipy.io.mmread(reference / "hb" / f"{name}_rhs1.mtx.gz", spmatrix=False)[:, 0]
    solution = lstsq(X, y, method=method)
    assert solution.status == Status.OK
    norms = np.linalg.norm(y - X @ solution.coef), np.linalg.norm(solution.coef)
    np.testing.assert_allclose(norms, HARWELL_BOEING[name], rtol=2e-8)


@pytest.mark.parametrize("name", HARWELL_BOEING)
def test_harwell_boeing_as_sparse_matrices(reference, name):
    X = scipy.io.mmread(reference / "hb" / f"{name}.mtx.gz", spmatrix=False)
    y = scipy.io.mmread(reference / "hb" / f"{name}_rhs1.mtx.gz", spmatrix=False)[:, 0]
    solution = lstsq(X, y)
    assert solution.status == Status.OK
    expected = np.linalg.lstsq(X.toarray(), y)[0]
    assert np.linalg.norm(solution.coef - expected) < 1e-11 * np.linalg.norm(expected)


def test_48_state_regressions_in_one_batch_give_the_residuals_of_plm(reference):
    panel = pd.read_csv(reference / "real" / "Produc.csv")
    published = pd.read_csv(reference / "real" / "Produc_pvcm_residuals.csv").residual
    X = np.column_stack([np.log(panel[["pcap", "pc", "emp"]]), panel.unemp]).reshape(48, 17, 4)
    y = np.log(panel.gsp.to_numpy()).reshape(48, 17)
    f = fit(X, y)
    assert (f.status == Status.OK).all()
    np.testing.assert_allclose(f.residuals(X, y).ravel(), published, rtol=1e-6, atol=1e-8)
