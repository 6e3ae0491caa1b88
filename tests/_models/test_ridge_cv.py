"""The ridge path against refitting without each row, in many digits."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlsq
from jaxlsq import Status
from jaxlsq._kernels.compressed import Compressed

pytestmark = [
    pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning"),
]

N, P = 12, 4
PENALTIES = np.array([1.0, 0.0, 1e-13, 1e4])


def brute_force(X, y, w, penalty, intercept=True):
    """The leave-one-out error, GCV, df and parameters. The limit at 0 is taken at 1e-60."""
    rows = (w > 0) & ~np.isnan(y)
    X, y, w, n = X[rows], y[rows], w[rows], int(rows.sum())
    exact = np.vectorize(mpmath.mpf)
    with mpmath.workdps(150):
        A, y, w = exact(np.c_[np.ones((n, int(intercept))), X]), exact(y), exact(w)
        ridge = np.diag([0] * intercept + [mpmath.mpf(max(penalty, 1e-60))] * X.shape[1])
        gram, cross = (A.T * w) @ A + ridge, A.T @ (w * y)

        def solve(G, b):
            return np.array(list(mpmath.lu_solve(mpmath.matrix(G.tolist()), b.tolist())))

        params, loo, df = solve(gram, cross), 0, 0
        for a, target, weight in zip(A, y, w, strict=True):
            others = solve(gram - np.outer(a, a) * weight, cross - a * weight * target)
            loo += weight * (target - a @ others) ** 2 / n
            df += weight * (a @ solve(gram, a))
        gcv = n * (w @ (y - A @ params) ** 2) / (n - df) ** 2
        return float(loo), float(gcv), float(df), params.astype(float)


def cases():
    rng = np.random.default_rng(0)
    X, noise, ones = rng.integers(-64, 64, (N, P)) / 32, rng.normal(size=N), np.ones(N)
    y, first = X @ [1, -2, 0.5, 0] + noise, np.arange(N) == 0
    return {
        "plain": (X, y, ones),
        "weights": (X, y, np.where(first, 0, rng.uniform(0.1, 10, N))),
        "missing": (X, np.where(first, np.nan, y), ones),
        "timestamps": (X + np.array([1.7e9, 0, 0, 0]), y, ones),
        "units far apart": (X * [1e-6, 1e12, 1, 1e3], y, ones),
        "nearly collinear": (np.c_[X[:, :3], X[:, 0] + 1e-5 * X[:, 3]], y, ones),
        "collinear": (np.c_[X[:, :3], X[:, 0] + X[:, 1]], y, ones),
        "constant column": (np.c_[X[:, :3], 0.1 * ones], y, ones),
        "leverage 1": (np.c_[X[:, :3], first], y, ones),
        "leverage near 1": (np.c_[X[:, :3], np.where(first, 1e7, X[:, 3])], y, ones),
        "fewer rows than columns": (X, y, 1.0 * (np.arange(N) % 3 == 1)),
        "huge y": (X, 1e150 * y, ones),
    }


CASES = cases()


@functools.cache
def batch():
    X, y, w = map(np.stack, zip(*CASES.values(), CASES["plain"], strict=True))
    X[-1, 0, 0] = np.inf
    return jaxlsq.ridge_cv(X, y, PENALTIES, weights=w, method="qr")


@pytest.mark.parametrize("name", CASES)
def test_path_equals_refitting_without_each_row(name):
    X, y, w = CASES[name]
    path = batch()[list(CASES).index(name)]
    expected = [brute_force(X, y, w, penalty) for penalty in PENALTIES]
    loo, gcv, df, params = map(np.array, zip(*expected, strict=True))
    np.testing.assert_allclose(path.loo, loo, rtol=1e-8)
    np.testing.assert_allclose(path.gcv, gcv, rtol=1e-8)
    np.testing.assert_allclose(path.df, df, rtol=1e-9)
    np.testing.assert_allclose(np.c_[path.intercepts, path.coefs], params, rtol=1e-8, atol=1e-30)
    (chosen,) = np.flatnonzero(path.penalty == PENALTIES)
    assert loo[chosen] <= loo.min() * (1 + 1e-8)
    np.testing.assert_allclose(path.fit.params, params[chosen], rtol=1e-8, atol=1e-30)


def test_an_invalid_problem_is_nan():
    path = batch()[-1]
    assert path.status == Status.INVALID_DATA
    assert all(np.isnan(a).all() for a in (path.penalty, path.loo, path.coefs, path.fit.coef))


def test_wide_frames_choose_for_each_target_on_the_default_grid():
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.normal(size=(6, 7)), columns=list("abcdefg"))
    y = pd.DataFrame({"signal": X.to_numpy() @ X.iloc[0], "noise": rng.normal(size=6)})
    path = jaxlsq.ridge_cv(X, y, criterion="gcv", intercept=False, method="cholesky")
    s = np.linalg.svd(X, compute_uv=False)
    assert path.coefs.shape == (2, 50, 7) and path.fit.coef.shape == (7, 2)
    assert path.to_frame().shape == (100, 6) and path.penalty[0] != path.penalty[1]
    for name in y:
        one, data = path[name], (X.to_numpy(), y[name].to_numpy(), np.ones(6))
        assert one.penalties[0] < s[-1] ** 2 / 1000 and one.penalties[-1] > 100 * s[0] ** 2
        assert one.penalty == one.penalties[one.gcv.argmin()]
        loo, gcv, *_ = brute_force(*data, one.penalties[0], intercept=False)
        np.testing.assert_allclose([one.loo[0], one.gcv[0]], [loo, gcv], rtol=1e-9)
        *_, coef = brute_force(*data, one.penalty, intercept=False)
        np.testing.assert_allclose(one.fit.predict(X[X.columns[::-1]]), X @ coef, rtol=1e-7)


def test_float32_under_jit_vmap_and_grad():
    X, y, w = CASES["plain"]
    grids = np.array([[3.0, 30.0, 0.3], [10.0, 1e3, 1e2], [1.0, -1.0, 2.0]])

    def first_coefficient(y, penalties):
        path = jaxlsq.ridge_cv(jnp.asarray(X), y, penalties, method="cholesky")
        return path.fit.coef[0], path

    function = jax.jit(jax.vmap(jax.grad(first_coefficient, has_aux=True), (None, 0)))
    gradient, path = function(jnp.asarray(y), jnp.asarray(grids))
    assert path.loo.dtype == np.float32 and path.status[2] == Status.INVALID_DATA
    centred = X - X.mean(0)
    for i, grid in enumerate(grids[:2]):
        loo = [brute_force(X, y, w, penalty)[0] for penalty in grid]
        np.testing.assert_allclose(path.loo[i], loo, rtol=1e-4)
        gram = centred.T @ centred + grid[np.argmin(loo)] * np.eye(P)
        np.testing.assert_allclose(gradient[i], np.linalg.solve(gram, centred.T)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("X", "y", "status"),
    [((0, 9, 2), (0, 9), (0,)), ((0, 2), (0,), ()), ((1, 9, 2), (3, 9, 40), (3, 40))],
)
def test_shapes_of_empty_and_shared_data(X, y, status):
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (X, y))
    path = jax.eval_shape(functools.partial(jaxlsq.ridge_cv, method="cholesky"), *shapes)
    assert path.penalty.shape == status and path.coefs.shape == (*status, 50, 2)


def test_plot_shows_the_path_and_the_choice():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    path = batch()[0]
    figure = jaxlsq.plot.ridge_path(path)
    loo, _, chosen = figure.axes[1].lines
    np.testing.assert_array_equal(loo.get_ydata(), path.loo[np.argsort(PENALTIES)])
    assert chosen.get_xdata()[0] == path.penalty and len(figure.axes[0].lines) == P + 1
    pyplot.close(figure)
    with pytest.raises(ValueError, match="one problem"):
        jaxlsq.plot.ridge_path(batch())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"penalties": 1.0}, "single penalty"),
        ({"penalties": []}, "penalties must"),
        ({"penalties": [1, -1]}, "not negative"),
        ({"penalties": [np.nan]}, "finite"),
        ({"criterion": "aic"}, "criterion"),
        ({"X": None}, "at least one feature"),
        ({"y": np.full((N, 2), np.nan), "per_target": False}, "explicit penalties"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    X, y, _ = CASES["plain"]
    with pytest.raises(ValueError, match=message):
        jaxlsq.ridge_cv(**{"X": X, "y": y} | arguments)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", ["plain", "weights", "repeated row", "units far apart"])
def test_wide_paths_equal_refitting_without_each_row(kind, intercept):
    rng, penalties = np.random.default_rng(0), [0.01, 30.0]
    X, y, w = rng.normal(size=(6, 7)) + 3, rng.normal(size=6), np.ones(6)
    if kind == "weights":
        w = np.array([2, 0, 0.5, 1, 3, 1])
    if kind == "repeated row":
        X[1] = X[0]
    if kind == "units far apart":
        X[:, 0] *= 1e7
    path = jaxlsq.ridge_cv(X, y, penalties, weights=w, intercept=intercept)
    expected = [brute_force(X, y, w, penalty, intercept) for penalty in penalties]
    loo, gcv, df, params = map(np.array, zip(*expected, strict=True))
    np.testing.assert_allclose([path.loo, path.gcv, path.df], [loo, gcv, df], rtol=1e-8)
    np.testing.assert_allclose(path.coefs, params[:, int(intercept) :], rtol=1e-8)


def refitted_residuals(X, y, w, penalty):
    """`[..., n]`: each row's y less its prediction by the fit without it; NaN if it is dropped."""
    A = np.c_[np.ones(len(X)), X]
    ridge = penalty**0.5 * np.eye(A.shape[1])[1:]
    found = np.full(y.shape, np.nan)
    for row in np.flatnonzero(w):
        sqrt_w = np.sqrt(w * (np.arange(len(X)) != row))
        targets = np.concatenate([(y.T * sqrt_w).T, np.zeros((len(ridge), *y.shape[1:]))])
        params = np.linalg.lstsq(np.r_[A * sqrt_w[:, None], ridge], targets)[0]
        found[row] = y[row] - A[row] @ params
    return found.T


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kind", ["tall", "collinear", "wide", "repeated row"])
def test_residuals_equal_refitting_without_each_row(kind, container):
    rng, penalties = np.random.default_rng(0), [0.01, 30.0]
    X = rng.normal(size=(N, P if kind in ("tall", "collinear") else 2 * N)) + 3
    y, w = 1e3 * rng.normal(size=(N, 2)), np.arange(N) % 5 * 1e2
    if kind == "collinear":
        X[:, 0] = X[:, 1] + X[:, 2]
    if kind == "repeated row":
        X[1], penalties[0] = X[2], 1e-3
    path = jaxlsq.ridge_cv(container(X), y, penalties, weights=w, loo_residuals=True)
    expected = np.stack([refitted_residuals(X, y, w, penalty) for penalty in penalties], -2)
    np.testing.assert_allclose(path.loo_residuals, expected, rtol=1e-8, strict=True)
    np.testing.assert_allclose(path[1].loo_residuals, expected[1], rtol=1e-8, strict=True)
    assert jaxlsq.ridge_cv(container(X), y, penalties).loo_residuals is None


def test_residuals_keep_their_shape_under_transformations():
    X, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(5, 9, 2), (5, 9, 3)])
    search = functools.partial(jaxlsq.ridge_cv, method="cholesky", loo_residuals=True)
    assert jax.eval_shape(jax.vmap(search), X, y).loo_residuals.shape == (5, 3, 50, 9)


# Without Q, a leverage within rounding of 1 cannot be told from 1.
@pytest.mark.parametrize("name", [name for name in CASES if name != "leverage near 1"])
def test_a_sparse_path_equals_refitting_without_each_row(name):
    X, y, w = CASES[name]
    path = jaxlsq.ridge_cv(sparse.coo_array(X), y, PENALTIES, weights=w)
    expected = [brute_force(X, y, w, penalty) for penalty in PENALTIES]
    loo, gcv, df, params = map(np.array, zip(*expected, strict=True))
    np.testing.assert_allclose([path.loo, path.gcv, path.df], [loo, gcv, df], rtol=1e-8)
    np.testing.assert_allclose(np.c_[path.intercepts, path.coefs], params, rtol=1e-8, atol=1e-30)


def test_many_dummies_are_never_dense_all_at_once(monkeypatch):
    rng, n, levels, penalty = np.random.default_rng(0), 20_000, 32, 5.0
    codes, y = np.append(0, rng.integers(1, levels, n - 1)), rng.normal(size=n)
    X = sparse.csr_array((np.ones(n), (np.arange(n), codes)), (n, levels + 1))
    heights, dense = [], Compressed.dense
    monkeypatch.setattr(Compressed, "dense", lambda X: heights.append(X.shape[-2]) or dense(X))
    path = jaxlsq.ridge_cv(X, y, [penalty], intercept=False, loo_residuals=True)
    assert max(heights) < n
    others = (np.bincount(codes, y)[codes] - y) / (np.bincount(codes)[codes] - 1 + penalty)
    np.testing.assert_allclose(path.loo_residuals[0], y - others, rtol=0, atol=1e-12)


def test_a_sparse_x_of_very_many_columns_goes_by_its_rows():
    rng, penalties = np.random.default_rng(0), [0.1, 10.0]
    used = rng.normal(size=(6, 7)) * (rng.random((6, 7)) < 0.6)
    X, y = sparse.hstack([used, sparse.csr_array((6, 5000))], "csr"), rng.normal(size=6)
    path = jaxlsq.ridge_cv(X, y, penalties)
    loo, *_, params = zip(*(brute_force(used, y, np.ones(6), p) for p in penalties), strict=True)
    np.testing.assert_allclose(path.loo, loo, rtol=1e-8)
    np.testing.assert_allclose(np.c_[path.intercepts, path.coefs[:, :7]], params, rtol=1e-8)
    with pytest.raises(ValueError, match="larger penalties"):
        jaxlsq.ridge_cv(X[[0, 0, 1, 2, 3, 4]], y, [0.0])
    with pytest.raises(ValueError, match="at most 4096 rows or columns"):
        jaxlsq.ridge_cv(sparse.eye_array(5000), np.ones(5000))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("dtype", "outlier", "is_alone"), [("f4", 1e4, False), ("f8", 1e8, False), ("f4", 1e4, True)]
)
def test_a_row_that_dominates_a_column_has_the_error_of_a_refit(
    container, dtype, outlier, is_alone
):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 3)).astype(dtype), rng.normal(size=20).astype(dtype)
    X[:, 0] *= not is_alone
    X[3, 0] = outlier
    found = jaxlsq.ridge_cv(container(X), y, [0.1], loo_residuals=True).loo_residuals[0, 3]
    A = np.column_stack([np.ones(20), X, y])
    others = np.vstack([np.delete(A, 3, 0), 0.1**0.5 * np.eye(3, 5, 1)])
    assert found == pytest.approx(
        y[3] - A[3, :4] @ np.linalg.lstsq(others[:, :4], others[:, 4])[0], 1e-5
    )
