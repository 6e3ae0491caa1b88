"""A sparse X, against statsmodels, SciPy and exact arithmetic on the same numbers."""

import tracemalloc
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.regression.linear_model import WLS

import jaxlsq
from jaxlsq import Status, fit, lstsq
from jaxlsq._kernels import sizes
from jaxlsq._kernels.compressed import Compressed
from jaxlsq._kernels.doubled import Doubled

pytestmark = pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")

N, P, RNG = 900, 40, np.random.default_rng(0)
DENSE = RNG.normal(size=(N, P)) * (RNG.random((N, P)) < 0.03)
DENSE[:, 0] = 100 + RNG.normal(size=N)
X, W, GROUP = sp.csr_array(DENSE), RNG.uniform(0.5, 2, N), np.arange(N) % 60
Y = DENSE @ RNG.normal(size=P) + RNG.normal(size=N)
WITH_ONES = np.column_stack([np.ones(N), DENSE])


@pytest.fixture(params=["whole", "in tiles"])
def tiles(request, monkeypatch):
    if request.param == "in tiles":
        monkeypatch.setattr(sizes, "CPU", sizes.CPU._replace(tile_bytes=2**15))
        for name, value in {"SPARSE_PRODUCTS": 1, "SPARSE_SERIAL": 4, "SPARSE_PART": 500}.items():
            monkeypatch.setattr(sizes, name, value)


@pytest.fixture
def iterating(monkeypatch):
    monkeypatch.setattr(sizes, "FACTORED_COLUMNS", P - 1)


def dummies(rows, *levels):
    rng = np.random.default_rng(1)
    return sp.hstack([sp.eye_array(n, format="csr")[rng.integers(0, n, rows)] for n in levels])


@pytest.mark.parametrize("method", ["auto", "qr", "precise"])
@pytest.mark.parametrize(
    ("cov", "theirs"),
    [
        ("classical", {}),
        ("HC1", {"cov_type": "HC1"}),
        (jaxlsq.Cluster(GROUP), {"cov_type": "cluster", "cov_kwds": {"groups": GROUP}}),
    ],
)
def test_agreement_with_statsmodels(tiles, method, cov, theirs):
    f, full = fit(X, Y, weights=W, cov=cov, method=method), WLS(Y, WITH_ONES, W).fit(**theirs)
    assert_allclose([f.params, f.stderr], [full.params, full.bse], 1e-9)
    assert_allclose([f.r2, f.aic, f.nobs], [full.rsquared, full.aic, N], 1e-10)
    assert_allclose(f.predict(X[:7]), full.fittedvalues[:7], 1e-11)
    assert_allclose(f.residuals(X, Y), full.resid, atol=1e-10)


@pytest.mark.parametrize("share", [0, 1])
def test_a_column_far_from_zero_keeps_the_first_rungs(tiles, share, monkeypatch):
    monkeypatch.setattr(sizes, "SPARSE_SHARE", share)
    far = DENSE.copy()
    far[:, 0] = 2.0**40 + (steps := np.arange(N) % 17)
    expected = np.linalg.lstsq(np.column_stack([np.ones(N), steps, DENSE[:, 1:]]), Y)[0]
    f = fit(sp.csr_array(far), Y)
    assert f.rung < 3
    assert_allclose(f.coef, expected[1:], 1e-10)
    assert_allclose(np.sum(f.residuals(sp.csr_array(far), Y) ** 2), f.rss, 1e-12)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("family", ["array", "matrix"])
def test_every_format(kind, family):
    given = getattr(sp, f"{kind}_{family}")(DENSE)
    assert_allclose(lstsq(given, Y).coef, np.linalg.lstsq(DENSE, Y)[0], 1e-10)


def test_entries_that_are_stored_twice_add_up_and_are_left_as_they_were():
    values = np.array([100, 100, 50], np.int8)
    given = sp.csr_array((values, [0, 0, 0], [0, 2, 3]), (2, 1))
    assert_allclose(lstsq(given, [400, 100]).coef, [2])
    given = sp.csr_array((values.astype(float), [0, 0, 0], [0, 2, 3]), (2, 1))
    assert_allclose(lstsq(given, [400, 100]).coef, [2])
    assert_array_equal(given.data, values)


@pytest.mark.parametrize("method", ["auto", "cg"])
def test_gaps_and_a_batch_of_penalties(tiles, method):
    holed, targets, weights = DENSE.copy(), np.column_stack([Y, Y**2]), W.copy()
    holed[3, 5], holed[4, 6], weights[4], targets[8, 1] = np.nan, np.inf, 0, np.nan
    ridge = np.array([[0.5], [30]])
    f = fit(sp.csr_array(holed), targets, weights=weights, ridge=ridge, method=method)
    assert_array_equal(f.nobs, [[N - 2, N - 3]] * 2)
    for i, j in np.ndindex(2, 2):
        rows = np.isfinite(holed.sum(1) + targets[:, j])
        A = np.sqrt(W)[:, None] * np.column_stack([WITH_ONES, targets[:, j]])
        A = np.vstack([A[rows], np.sqrt(ridge[i]) * np.eye(P, P + 2, 1)])
        assert_allclose(f[i, j].params, np.linalg.lstsq(A[:, :-1], A[:, -1])[0], 1e-8)


@pytest.mark.parametrize("method", ["auto", "qr", "cg"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_numbers_fail_the_fit_and_all_its_predictions(method, bad):
    spoilt = X.copy()
    spoilt.data[7] = bad
    f = fit(spoilt, Y, intercept=False, missing="flag", method=method)
    assert f.status == Status.INVALID_DATA
    assert np.isnan(f.predict(sp.csr_array((1, P)))).all()


def test_side_conditions():
    assert_allclose(lstsq(X, Y, bounds=(0, None)).coef, scipy.optimize.nnls(DENSE, Y)[0], 1e-9)


@pytest.mark.parametrize("method", ["auto", "cg"])
def test_collinear_dummies_get_the_solution_of_least_norm(tiles, method):
    given = dummies(N, 30, 7, 3)
    dense = given.toarray()
    f = fit(given, Y, method=method)
    assert f.status == Status.RANK_DEFICIENT
    expected = np.linalg.lstsq(dense - dense.mean(0), Y - Y.mean(), rcond=1e-10)[0]
    assert_allclose(f.coef, expected, atol=1e-9)
    assert "rank -1" not in repr(f.summary())


@pytest.mark.parametrize(
    ("dtype", "gap", "least"), [(np.float64, 2.0**-9, 2.0**-23), (np.float32, 2.0**-3, 2.0**-9)]
)
def test_an_exact_fit_is_refined_without_qr(dtype, gap, least):
    rng = np.random.default_rng(2)
    dense = rng.integers(1, 9, (N, P)) * (rng.random((N, P)) < 0.04) * 1.0
    dense[:, 1] = dense[:, 0] * (1 + gap * rng.integers(-1, 2, N))
    coef = np.append(rng.integers(1, 9, P - 1), least)
    solution = lstsq(sp.csr_array(dense.astype(dtype)), (dense @ coef).astype(dtype))
    assert solution.rung == 2 and solution.coef.dtype == dtype
    assert_allclose(solution.coef, coef, 16 * np.finfo(dtype).eps)


def test_doubled_products_keep_twice_the_digits():
    u = Doubled.of(Y - DENSE @ np.linalg.lstsq(DENSE, Y)[0])  # So that every sum cancels.
    found = Compressed(X).exact_vecmat(u)
    for j in range(3):
        exact = sum(Fraction(a) * Fraction(b) for a, b in zip(DENSE[:, j], u.hi, strict=True))
        error = Fraction(found.hi[j]) + Fraction(found.lo[j]) - exact
        assert abs(error) <= 2.0**-100 * abs(DENSE[:, j]) @ abs(u.hi)


def test_a_long_column_is_summed_in_short_runs():
    column = Compressed(sp.csr_array(np.full((2**18, 1), 0.1, np.float32)))
    assert_allclose(column.gram(), 2**18 * float(np.float32(0.1)) ** 2, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 3e-4)])
def test_many_columns_are_solved_by_iteration(tiles, iterating, dtype, tolerance):
    given, y = X.astype(dtype), Y.astype(dtype)
    f = fit(given, y)
    expected = np.linalg.lstsq(np.column_stack([np.ones(N), given.toarray()]), y)[0][1:]
    assert (f.status, f.rung, f.coef.dtype) == (Status.OK, 0, dtype)
    assert np.linalg.norm(f.coef - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("method", ["cholesky", "cg"])
def test_a_column_whose_few_rows_hold_all_the_weight(method):
    is_on = np.arange(100) < 40
    for y in np.random.default_rng(2).normal(size=(10, 100)):
        f = fit(
            sp.csr_array(1.0 * is_on[:, None]), y, weights=np.where(is_on, 1, 1e-6), method=method
        )
        assert f.status == Status.OK
        assert_allclose(f.coef, y[is_on].mean() - y[~is_on].mean(), 1e-8)


def test_long_sorted_dummies_are_seen_to_be_collinear():
    group = 1 * (np.arange(100_000) >= 30_000)
    y = group + np.random.default_rng(0).normal(size=len(group))
    f = fit(sp.csr_array(np.eye(2)[group]), y, method="cg")
    assert f.status == Status.RANK_DEFICIENT
    assert_allclose(f.coef * 2, np.array([-1, 1]) * (y[30_000:].mean() - y[:30_000].mean()), 1e-10)


def test_predictions_keep_their_digits_in_a_batch_of_distant_columns():
    steps, far = np.arange(8.0), np.array([2.0**50, -(2.0**45)])
    f = fit((far[:, None] + steps)[..., None], 0.1 * steps)
    rows = sp.csr_array([[far[0] + 3], [far[1] + 5], [0], [0], [0]])
    assert_allclose(f.predict(rows).diagonal(), [0.3, 0.5], 1e-13)


def test_an_iteration_that_is_cut_short_says_so():
    assert lstsq(X, Y, method=jaxlsq.ConjugateGradient(max_steps=1)).status == Status.NOT_CONVERGED


@pytest.mark.parametrize(
    ("columns", "options"), [(100, {"cov": "HC1"}), (100, {"method": "qr"}), (20_000, {})]
)
def test_the_whole_is_never_dense(columns, options):
    given = sp.random_array((100_000, columns), density=3 / columns, rng=0, format="csr")
    y = np.random.default_rng(0).normal(size=given.shape[0])
    tracemalloc.start()
    try:
        f = fit(given, y, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert f.status == Status.OK and peak < given.shape[0] * 100 * 8 / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(X, Y, cov="HC3"), "HC3.* takes no sparse X"),
        (lambda: fit(X, Y, cov=jaxlsq.HAC(2)), "takes no sparse X"),
        (lambda: fit(X, Y, method="gd"), "takes no sparse X"),
        (lambda: fit(X, Y, method="qr"), "up to 39 columns, and this has 40"),
        (lambda: fit(X, Y, lasso=1), "up to 39 columns"),
        (lambda: fit(X, Y, absorb=GROUP), "must be dense here"),
        (lambda: fit(X, X[:, [0]]), "y must be dense here"),
        (lambda: fit(X, jnp.asarray(Y)), "must be NumPy's"),
        (lambda: fit(X, np.zeros((N, 0))), "at least one problem and one target"),
        (lambda: lstsq(X * 1j, Y), "must be real"),
        (lambda: jaxlsq.fit_groups(X, Y, GROUP), "must be dense here"),
    ],
)
def test_what_a_sparse_x_cannot_do_is_refused(iterating, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
