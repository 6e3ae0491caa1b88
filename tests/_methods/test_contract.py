"""Every method, in both precisions, against planted answers and LAPACK, however it is called."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from absl.testing import parameterized

import jaxlsq
from jaxlsq import FitWarning, Status
from tests.planted import BATCH, DTYPES, ITERATIVE, METHODS, N, P, assert_close, lapack, planted

every_method = pytest.mark.parametrize("method", METHODS)
both_dtypes = pytest.mark.parametrize("dtype", DTYPES)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.product(method=METHODS, dtype=DTYPES)
    def test_planted_answer(self, method, dtype):
        X, y, coef = planted(dtype=dtype)
        with jax.enable_x64(dtype == "float64"):
            solve = self.variant(lambda X, y: jaxlsq.lstsq(X, y, method=method))
            solution = solve(jnp.asarray(X), jnp.asarray(y))
            rank, cond, status = map(np.asarray, (solution.rank, solution.cond, solution.status))
        assert solution.coef.dtype == dtype
        assert_close(solution.coef, coef, method)
        np.testing.assert_array_equal(status, np.full(BATCH, Status.OK))
        if method in ITERATIVE:
            assert (rank == -1).all()
            assert np.isnan(cond).all()
        else:
            assert (rank == P).all()
            ratio = cond / np.linalg.cond(X / np.linalg.norm(X, axis=1, keepdims=True))
            assert (ratio > P**-0.5).all()
            assert (ratio < P**0.5).all()


@every_method
def test_infinity_is_refused_without_a_hang(method):
    X, y, coef = planted()
    X[0], y[0] = 0, 0
    X[0, :4, :3], y[0, :4] = [[np.inf, 2, 1], [1, 3, 1], [2, 1, 4], [1, 1, 1]], [1, 2, 3, 4]
    with pytest.warns(FitWarning):
        solution = jaxlsq.lstsq(X, y, method=method)
    assert solution.status.tolist() == [Status.INVALID_DATA] + (BATCH - 1) * [Status.OK]
    assert np.isnan(solution.coef[0]).all()
    assert_close(solution.coef[1:], coef[1:], method)


def penalised(dtype):
    X, y, _ = planted(dtype=dtype)
    rng = np.random.default_rng(1)
    weights, ridge = rng.uniform(0.5, 2, (BATCH, N)), rng.uniform(0, 3, (BATCH, P))
    return X + 1, y + 5, weights.astype(dtype), ridge.astype(dtype)


@every_method
@both_dtypes
def test_weighted_ridge_fit_matches_lapack(method, dtype):
    X, y, weights, ridge = data = penalised(dtype)
    f = jaxlsq.fit(X, y, weights=weights, ridge=ridge, method=method)
    expected = np.array(list(map(lapack, *data, strict=True)))
    assert isinstance(f.params, np.ndarray)
    assert f.params.dtype == dtype
    assert_close(f.params, expected, method)
    assert (f.status == Status.OK).all()
    assert (f.nobs == N).all()
    assert (f.rank == (-1 if method in ITERATIVE else P + 1)).all()

    residuals = y - expected[:, :1] - np.einsum("bnp,bp->bn", X, expected[:, 1:])
    rss = (weights * residuals**2).sum(1)
    tss = (weights * (y - np.average(y, 1, weights, keepdims=True)) ** 2).sum(1)
    assert_close(f.rss, rss, method)
    assert_close(f.r2, 1 - rss / tss, method)
    assert_close(f.predict(X), y - residuals, method)
    assert_close(y - f.residuals(X, y), y - residuals, method)


@every_method
@both_dtypes
def test_bad_problems_leave_their_neighbours_alone(method, dtype):
    X, y, weights, ridge = data = penalised(dtype)
    expected = np.array(list(map(lapack, *data, strict=True)))
    X[0, 3, 1], y[1, 0], weights[2, 5], weights[3, 0], ridge[4, 2] = np.inf, -np.inf, -1, np.inf, -1
    weights[5] = 0
    X[6, :, 0], ridge[6] = X[6, :, 1], 0
    with pytest.warns(FitWarning) as caught:
        f = jaxlsq.fit(X, y, weights=weights, ridge=ridge, method=method)
    assert len(caught) == 1
    assert f.status[:6].tolist() == 5 * [Status.INVALID_DATA] + [Status.TOO_FEW_ROWS]
    assert np.isnan(f.params[:6]).all()
    if method == "cholesky":
        assert f.status[6] == Status.ILL_CONDITIONED
    else:
        assert f.status[6] == Status.RANK_DEFICIENT
        params = lapack(X[6], y[6], weights[6])
        assert_close(f.predict(X)[6], params[0] + X[6] @ params[1:], method)
    assert (f.status[7:] == Status.OK).all()
    assert_close(f.params[7:], expected[7:], method)


# One rule serves all methods, in one form for those with a factor and one for those without.
@pytest.mark.parametrize("method", ["auto", "cholesky", "pinv", "gd", "cg"])
def test_gradient_through_scan_and_vmap(method):
    """With u = (XᵀX)⁻¹·1, Σcoef has gradient X·u in y and r·uᵀ − X·u·coefᵀ in X."""
    X, y, coef = planted((2, 3, N, 2), "float32")

    def total(X, y):
        solve = jax.vmap(lambda X, y: jaxlsq.lstsq(X, y, method=method).coef)
        coefs = jax.lax.scan(lambda _, data: (None, solve(*data)), None, (X, y))[1]
        return coefs.sum(), coefs

    (dX, dy), coefs = jax.jit(jax.grad(total, (0, 1), has_aux=True))(X, y)
    u = np.linalg.solve(X.mT @ X, np.ones((2, 1)))
    r = y[..., None] - X @ coef[..., None]
    assert_close(coefs, coef, method)
    assert_close(dy, (X @ u)[..., 0], method)
    assert_close(dX.reshape(6, -1), (r @ u.mT - X @ u @ coef[..., None, :]).reshape(6, -1), method)


@pytest.mark.parametrize(("weight", "ridge"), [(1e308, 0), (1e-200, 1e200)])
def test_infinity_beside_extreme_weights_fails_only_its_own_problem(weight, ridge):
    X, y, _ = planted((2, N, P))
    weights = np.array([[1], [weight]]) * np.ones(N)
    X[1, 3, 0] = weights[1, 0] = np.inf
    with pytest.warns(FitWarning):
        f = jaxlsq.fit(X, y, weights=weights, ridge=np.array([[0], [ridge]]))
    assert f.status.tolist() == [Status.OK, Status.INVALID_DATA]
    assert_close(f.params[0], lapack(X[0], y[0]))


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
@pytest.mark.parametrize("call", [lambda f: f, jax.jit], ids=["numpy", "jit"])
def test_only_the_block_of_a_flagged_target_goes_through_qr(call):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(2, N, 2)).astype("f4"), rng.normal(size=(2, N, 47)).astype("f4")
    Y[1, :, 20], Y[1, 0, 46] = 0, np.inf
    solution = call(jaxlsq.lstsq)(X, Y)
    assert np.flatnonzero(solution.status).tolist() == [2 * 47 - 1]
    np.testing.assert_array_equal(solution.rung == 3, [[False] * 47, np.arange(47) >= 16])
    expected = np.linalg.pinv(X.astype(float)) @ Y[..., :46]
    np.testing.assert_allclose(solution.coef[..., :46], expected, atol=1e-5)


SIZES = (0, 1, 2, 3, 5, 10, 50)


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
@pytest.mark.parametrize("method", ["auto", "qr", "pinv", "precise"])
@pytest.mark.parametrize("intercept", [False, True])
@both_dtypes
def test_every_small_size_gives_the_least_norm(method, intercept, dtype):
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    for n, p in itertools.product(SIZES, SIZES if intercept else SIZES[1:]):
        X, y = rng.normal(size=(n, p)).astype(dtype), rng.normal(size=n).astype(dtype)
        f = jaxlsq.fit(X, y, method=method) if intercept else jaxlsq.lstsq(X, y, method=method)
        assert f.coef.shape == (p,)
        if n == 0:
            # Any coefficients fit no rows, but no rows have a mean.
            assert f.status == (Status.TOO_FEW_ROWS if intercept else Status.RANK_DEFICIENT)
            np.testing.assert_array_equal(f.coef, np.nan if intercept else 0)
            continue
        A, b, rank = X.astype(float), y.astype(float), min(n - intercept, p)
        means = intercept * A.mean(0), intercept * b.mean()
        coef, _, _, s = np.linalg.lstsq(A - means[0], b - means[1], 1e-10)
        assert f.rank == rank + intercept, (n, p)
        assert f.status == (Status.OK if rank == p else Status.RANK_DEFICIENT), (n, p)
        kappa = s[0] / s[rank - 1] if rank else 1
        allowed = eps * (1000 + 10 * kappa) * np.linalg.norm(coef)
        assert np.linalg.norm(f.coef - coef) <= allowed, (n, p)
        if intercept:
            assert abs(f.intercept + means[0] @ f.coef - means[1]) <= allowed + 10 * eps, (n, p)


@pytest.mark.parametrize("count", SIZES)
def test_every_small_batch_and_number_of_targets(count):
    X, y, coef = planted((count, N, P))
    assert_close(jaxlsq.lstsq(X, y).coef, coef)
    assert_close(jaxlsq.fit(X, y).coef, coef)
    if count:
        assert_close(jaxlsq.fit(X[0], X[0] @ coef.T).coef.T, coef)


def in_chunks(X, y, **options):
    return jaxlsq.fit_stream([(X[:5], y[:5]), (X[5:], y[5:])], **options)


WITH_RCOND = {
    "fit": jaxlsq.fit,
    "ols": lambda X, y, **k: jaxlsq.ols("y ~ a + b", {"a": X[:, 0], "b": X[:, 1], "y": y}, **k),
    "groups": lambda X, y, **k: jaxlsq.fit_groups(X, y, ["all"] * N, **k)["all"],
    "window": lambda X, y, **k: jaxlsq.fit_rolling(X, y, N, **k)[-1],
    "expanding": lambda X, y, **k: jaxlsq.fit_rolling(X, y, min_obs=N, **k)[-1],
    "stream": in_chunks,
    "ridge_cv": lambda X, y, **k: jaxlsq.ridge_cv(X, y, [0.0], **k).fit,
    "robust": jaxlsq.fit_robust,
}


@pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
@pytest.mark.parametrize("gap", [1e-6, 0.1])
@pytest.mark.parametrize("name", WITH_RCOND)
def test_rcond_moves_the_rank_wherever_it_is_taken(name, gap):
    """The singular values of u ± gap·v are as 1 to gap. Residuals of one size are no outliers."""
    u, v, noise = scipy.linalg.hadamard(N)[1:4].astype(float)
    X, y = np.c_[u + gap * v, u - gap * v], 5 + 4 * u + 2 * gap * v + gap * noise / 10
    for rcond, rank, params in [(gap / 2, 3, [5, 3, 1]), (2 * gap, 2, [5, 2, 2])]:
        f = WITH_RCOND[name](X, y, rcond=rcond)
        assert (f.rank, f.status) == (rank, Status.OK if rank == 3 else Status.RANK_DEFICIENT)
        np.testing.assert_allclose(f.params, params, rtol=1e-8)


def test_a_float32_stream_keeps_its_dtype_and_its_digits():
    X, y, _ = planted((2000, P), "float32")
    X, y = X + 1000, y + 50
    f = jaxlsq.fit_stream(zip(np.split(X, 100), np.split(y, 100), strict=True))
    assert f.params.dtype == f.stderr.dtype == "float32"
    expected = lapack(X, y)
    assert_close(f.params, expected)
    assert_close(f.coef, expected[1:])
