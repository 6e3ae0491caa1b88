"""The ridge path against refitting without each row, in many digits."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest

import jaxlsq
from jaxlsq import Status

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
