"""Windows and groups factor X once for all its targets, and each target keeps its own answer."""

import jax
import numpy as np
import pytest

import jaxlsq
from jaxlsq import Status
from jaxlsq._kernels import sizes

pytestmark = pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")

N, WINDOW, SPOILT = 60, 12, 30


def table():
    """Of three targets, one is noisy, one exact, and one holds an infinity."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N, 2))
    X[40:, 1] = X[40:, 0] + 1e-6 * X[40:, 1]  # These rows need QR.
    Y = 1 + X @ rng.normal(size=(2, 3)) + rng.normal(size=(N, 3)) * [1, 0, 1]
    Y[SPOILT, 2] = np.inf
    return X, Y


def assert_fits(f, X, Y, weights):
    """`f` has one fit for each row of `weights`, which holds a weight for each row of X."""
    for params, status, w in zip(np.asarray(f.params), np.asarray(f.status), weights, strict=True):
        A = np.sqrt(w)[:, None] * np.column_stack([np.ones(N), X])
        expected = np.linalg.lstsq(A, np.sqrt(w)[:, None] * np.nan_to_num(Y, posinf=0))[0]
        expected[:, 2] *= np.nan if w[SPOILT] else 1
        np.testing.assert_allclose(params, expected, rtol=1e-7)
        assert status.tolist() == [0, 0, Status.INVALID_DATA if w[SPOILT] else 0]
    assert f.solved.factor.root.shape[:2] == (len(weights), 1)


@pytest.mark.parametrize("halflife", [None, 5])
@pytest.mark.parametrize("repairs", ["rows", "tree"])
def test_windows(halflife, repairs, monkeypatch):
    if repairs == "tree":
        monkeypatch.setattr(sizes, "SHORT_WINDOW", 0)
        monkeypatch.setattr(sizes, "GATHERED_ROWS", 0)
    (X, Y), age = table(), np.arange(WINDOW - 1, N)[:, None] - np.arange(N)
    f = jaxlsq.fit_rolling(X, Y, WINDOW, halflife=halflife)[WINDOW - 1 :]
    assert_fits(f, X, Y, (age >= 0) * (age < WINDOW) * 0.5 ** (age / (halflife or np.inf)))


def test_traced_groups(x64):
    (X, Y), labels = table(), np.arange(N) // 20
    f = jax.jit(jaxlsq.fit_groups, static_argnames="num_groups")(X, Y, labels, num_groups=3)
    assert_fits(f, X, Y, 1.0 * (labels == np.arange(3)[:, None]))


def test_the_gradient_of_expanding_ridge_over_several_tiles_of_series(x64, monkeypatch):
    monkeypatch.setattr(sizes, "SCANS_OF_TABLES", 1 / 200)
    rng = np.random.default_rng(0)
    X, Y, dX, dY = (rng.normal(size=(3, 10, columns)) for columns in (2, 3, 2, 3))

    def ours(X, Y):
        options = {"ridge": 1.0, "intercept": False, "min_obs": 1, "cov": None, "method": "qr"}
        return (jaxlsq.fit_rolling(X, Y, **options).coef ** 2).sum()

    def by_hand(X, Y):
        gram, moment = ((X[..., None] * A[..., None, :]).cumsum(1) for A in (X, Y))
        return (np.linalg.solve(gram + np.eye(2), moment) ** 2).sum()

    value, (by_X, by_Y) = jax.jit(jax.value_and_grad(ours, (0, 1)))(X, Y)
    stepped = by_hand(X + 1e-30j * dX, Y + 1e-30j * dY)
    slope = np.vdot(by_X, dX) + np.vdot(by_Y, dY)
    np.testing.assert_allclose([value, slope], [stepped.real, stepped.imag / 1e-30], rtol=1e-11)
