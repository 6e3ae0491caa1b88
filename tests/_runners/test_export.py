"""`jax.export`, with the length of the batch left open."""

import jax
import numpy as np
import pytest

import jaxlsq
from jaxlsq import Status
from jaxlsq._kernels import sizes

ROWS = 12


def exported(function, *shapes):
    scope = jax.export.SymbolicScope()
    shapes = (jax.export.symbolic_shape(shape, scope=scope) for shape in shapes)
    return jax.export.export(jax.jit(function))(*(jax.ShapeDtypeStruct(s, float) for s in shapes))


def test_one_exported_fit_serves_and_repairs_any_number_of_problems(x64, monkeypatch):
    monkeypatch.setattr(sizes, "SYMBOLIC_TILES", 1)

    def fit(X, y):
        f = jaxlsq.fit(X, y)
        return f.params, f.stderr, f.status, f.rung

    call, rng = exported(fit, f"b, {ROWS}, 2", f"b, {ROWS}").call, np.random.default_rng(0)
    X, y = rng.normal(size=(300, ROWS, 2)), rng.normal(size=(300, ROWS))
    X[::7, :, 1] = X[::7, :, 0] + 1e-2 * X[::7, :, 1]
    X[-1, :, 1], y[1, 0] = 0, np.nan
    A = np.concatenate([np.ones((300, ROWS, 1)), X], -1)
    inverse = np.linalg.pinv(A)
    expected = (inverse @ y[..., None])[..., 0]
    rss = ((y - (A @ expected[..., None])[..., 0]) ** 2).sum(-1, keepdims=True)
    errors = np.sqrt((inverse**2).sum(-1) * rss / (ROWS - 3))

    for count in (1, 300):
        params, stderr, status, rung = map(np.asarray, call(X[:count], y[:count]))
        np.testing.assert_allclose(params, expected[:count], rtol=1e-9, atol=1e-13)
        np.testing.assert_allclose(stderr[:299], errors[: min(count, 299)], rtol=1e-8)
    assert np.flatnonzero(status).tolist() == [1, 299]
    assert (status[1], status[-1]) == (Status.INVALID_DATA, Status.RANK_DEFICIENT)
    assert set(rung.tolist()) == {1, 2, 3}


def test_several_axes_may_be_symbolic_and_one_of_them_shared(x64):
    def lstsq(X, y):
        return jaxlsq.lstsq(X, y, method="cholesky").coef

    call, rng = exported(lstsq, f"a, 1, {ROWS}, 2", f"a, b, {ROWS}").call, np.random.default_rng(0)
    X, coef = rng.normal(size=(3, 1, ROWS, 2)), rng.normal(size=(3, 5, 2))
    np.testing.assert_allclose(call(X, (X @ coef[..., None])[..., 0]), coef, rtol=1e-11)


def test_the_gradient_of_a_prediction_is_exported(x64):
    def fitted(X, y):
        return jaxlsq.fit(X, y, method="cholesky", cov=None).predict(X)[:, 0].sum()

    call = exported(jax.grad(fitted, 1), f"b, {ROWS}, 1", f"b, {ROWS}").call
    X, y = np.random.default_rng(0).normal(size=(2, 3, ROWS))
    A = np.stack([np.ones_like(X), X], -1)
    np.testing.assert_allclose(call(X[..., None], y), (A @ np.linalg.pinv(A))[:, 0], atol=1e-13)


def test_symbolic_rows_are_refused(x64):
    with pytest.raises(ValueError, match="only leading axes may be symbolic"):
        exported(jaxlsq.lstsq, "n, 2", "n")


def test_symbolic_series_of_windows_are_refused(x64):
    with pytest.raises(ValueError, match=r"apply jax\.vmap"):
        exported(lambda X, y: jaxlsq.fit_rolling(X, y, 4).coef, "b, 12, 2", "b, 12")
