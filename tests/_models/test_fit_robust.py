"""Robust fits against R, statsmodels and the equations that define them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm

import jaxlsq
from jaxlsq import Status

STACKLOSS = sm.datasets.stackloss.load()
NORMS = {"huber": sm.robust.norms.HuberT(), "bisquare": sm.robust.norms.TukeyBiweight()}
TRUE = np.array([1.0, 2.0, -3.0, 0.5])
# Enough problems to be compiled once, with repairs, and visited in several tiles.
N, RANDOM = 21, 400


def cases():
    rng = np.random.default_rng(0)
    X, noise, ones = rng.normal(size=(N, 3)), rng.standard_t(3, N), np.ones(N)
    line, row = TRUE[0] + X @ TRUE[1:], np.arange(N)
    y = line + noise
    named = {
        "stackloss": (STACKLOSS.exog.to_numpy(), STACKLOSS.endog.to_numpy(), ones),
        "plain": (X, y, ones),
        "weights": (X, y, np.where(row == 0, 0, rng.uniform(0.2, 5, N))),
        "missing": (X, np.where(row < 3, np.nan, y), ones),
        "outlier": (X, np.where(row == 5, 1e4, y), ones),
        "huge outlier": (X, np.where(row == 5, 1e30, y), ones),
        "tiny y": (X, 1e-200 * y, ones),
        "timestamps": (np.c_[X[:, :2], 1.7e9 + row], y, ones),
        "counter": (np.c_[X[:, :2], row], y, ones),
        "collinear": (np.c_[X[:, :2], X[:, 1]], y, ones),
        "exact": (X, line, ones),
        "exact but for two": (X, line + 50 * (row < 2), ones),
        "zero but for two": (X, 50.0 * (row < 2), ones),
        "zero": (X, 0 * y, ones),
        "infinite": (X, np.where(row == 5, np.inf, y), ones),
        "no rows": (X, y, 0 * ones),
    }
    random = ((rng.normal(size=(N, 3)), rng.standard_t(2, N), ones) for _ in range(RANDOM))
    return named | dict(enumerate(random))


CASES = cases()


@functools.cache
def batch(loss):
    X, y, w = map(np.stack, zip(*CASES.values(), strict=True))
    with pytest.warns(jaxlsq.FitWarning, match="1 INVALID_DATA"):
        return jaxlsq.fit_robust(X, y, weights=w, loss=loss)


def fitted(loss, name):
    return batch(loss)[list(CASES).index(name)]


def test_stackloss_matches_r():
    """The figures are those of MASS::rlm, which stops at about four digits."""
    huber, bisquare = fitted("huber", "stackloss"), fitted("bisquare", "stackloss")
    np.testing.assert_allclose(huber.params, [-41.0265, 0.8294, 0.9261, -0.1278], rtol=1e-3)
    np.testing.assert_allclose(huber.stderr, [9.8073, 0.1112, 0.3034, 0.1289], rtol=1e-3)
    np.testing.assert_allclose([huber.scale, huber.sigma], 2.441, rtol=1e-3)
    np.testing.assert_allclose(bisquare.params, [-42.2853, 0.9275, 0.6507, -0.1123], rtol=1e-3)
    assert "Robust regression" in str(huber.summary())


@pytest.mark.parametrize("loss", NORMS)
@pytest.mark.parametrize("name", ["plain", "weights", "missing", "outlier"])
def test_matches_statsmodels(loss, name):
    X, y, w = CASES[name]
    rows, root, fit = (w > 0) & ~np.isnan(y), np.sqrt(w), fitted(loss, name)
    design = sm.add_constant(X) * root[:, None]
    peer = sm.RLM((root * y)[rows], design[rows], NORMS[loss]).fit(500, 1e-12, conv="coefs")
    np.testing.assert_allclose(fit.params, peer.params, atol=1e-6)
    np.testing.assert_allclose(fit.scale, peer.scale, rtol=1e-6)
    np.testing.assert_allclose(fit.weights[rows], peer.weights, atol=1e-6)
    np.testing.assert_allclose(fit.predict(X), sm.add_constant(X) @ peer.params, atol=1e-5)
    # In Huber's correction 1 + p/n·var(ψ′)/mean(ψ′)², R's variance has n − 1 for statsmodels' n.
    slopes = NORMS[loss].psi_deriv(peer.sresid)
    ours, theirs = (
        1 + len(TRUE) / len(slopes) * slopes.var(ddof=d) / slopes.mean() ** 2 for d in (1, 0)
    )
    np.testing.assert_allclose(fit.stderr, peer.bse * ours / theirs, rtol=1e-6)
    assert fit.nobs == rows.sum() and not fit.weights[~rows].any()


@pytest.mark.parametrize("loss", NORMS)
def test_small_samples_converge_to_a_root_of_the_equations(loss):
    fit = batch(loss)[-RANDOM:]
    X, y, _ = map(np.stack, zip(*map(CASES.get, range(RANDOM)), strict=True))
    r = fit.residuals(X, y)
    scale = np.median(abs(r), -1, keepdims=True) / scipy.stats.norm.ppf(0.75)
    psi = NORMS[loss].psi(r / scale)
    root = abs(np.c_[psi.sum(-1), (psi[:, None] @ X)[:, 0]]).max(-1) < 1e-5
    np.testing.assert_array_equal(fit.status, np.where(root, Status.OK, Status.NOT_CONVERGED))
    # As the scale changes, bisquare can jump between minima and have no stable solution.
    assert root.all() if loss == "huber" else root.mean() > 0.99


@pytest.mark.parametrize("loss", NORMS)
def test_sizes_and_offsets_do_not_matter(loss):
    fit = functools.partial(fitted, loss)
    np.testing.assert_allclose(fit("huge outlier").params, fit("outlier").params, atol=1e-6)
    np.testing.assert_allclose(fit("huge outlier").stderr, fit("outlier").stderr, rtol=1e-6)
    np.testing.assert_allclose(1e200 * fit("tiny y").params, fit("plain").params, atol=1e-6)
    np.testing.assert_allclose(fit("timestamps").coef, fit("counter").coef, atol=1e-6)


def with_fill_values(dtype):
    """A batch: each design with ten targets set to each size. The first size is a plain outlier."""
    u, v, e = np.random.default_rng(0).normal(size=(3, 100))
    row, sizes = np.arange(100), [1e3, 1e10, 1e20, 9.97e36, np.finfo(dtype).max]
    designs = [np.c_[u, v], np.c_[u, u], np.c_[u, (row > 8) & (row < 16)]]
    y = np.array([np.where(row < 10, size, 3 + u + e) for size in sizes], dtype)
    return np.array(designs, dtype)[:, None], y[None]


def assert_fill_values_act_as_outliers(X, y, loss, params, scale, tolerance):
    for i, design in enumerate(X[:, 0].astype(float)):
        model = sm.RLM(y[0, 0].astype(float), sm.add_constant(design), NORMS[loss])
        peer = model.fit(500, 1e-12, conv="coefs")
        np.testing.assert_allclose(params[i] - peer.params, 0, atol=tolerance)
        np.testing.assert_allclose(scale[i], peer.scale, rtol=tolerance)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("loss", NORMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float64", 1e-6)])
def test_fill_values_count_as_any_other_outliers(loss, dtype, tolerance):
    X, y = with_fill_values(dtype)
    with pytest.warns(jaxlsq.FitWarning, match="5 RANK_DEFICIENT"):
        fit = jaxlsq.fit_robust(X, y, loss=loss, max_steps=50)
    assert (fit.status.T == [Status.OK, Status.RANK_DEFICIENT, Status.OK]).all()
    assert_fill_values_act_as_outliers(X, y, loss, fit.params, fit.scale, tolerance)
    np.testing.assert_allclose(fit.stderr[::2] / fit.stderr[::2, :1], 1, rtol=tolerance)
    sizes = abs(fit.residuals(X, y)[:, :3]) / fit.scale[:, :3, None]
    np.testing.assert_allclose(
        fit.weights[:, :3],
        NORMS[loss].weights(sizes.astype(float)),
        rtol=1e-3,
        atol=1e-5 * (loss != "huber"),
    )


def test_fill_values_under_jit_have_the_gradient_of_any_other_outliers():
    X, y = with_fill_values("float32")

    def total(y):
        fit = jaxlsq.fit_robust(X[:1], y)
        return fit.params.sum() + fit.stderr.sum(), (fit.params, fit.scale)

    gradient, fields = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(y))
    assert_fill_values_act_as_outliers(X[:1], y, "huber", *fields, 1e-3)

    def in_float64(y):
        fit = jaxlsq.fit_robust(X[0, 0].astype(float), y, tol=1e-13)
        return fit.params.sum(0) + fit.stderr.sum(0)

    expected = (
        np.subtract(*(in_float64(y[0, 0, :, None] + h * np.eye(100)) for h in (1e-6, -1e-6))) / 2e-6
    )
    np.testing.assert_allclose(gradient[0] - expected, 0, atol=1e-3 * abs(expected).max())


@pytest.mark.parametrize("loss", NORMS)
@pytest.mark.parametrize("name", ["exact", "exact but for two", "zero but for two", "zero"])
def test_a_zero_scale_gives_no_nan(loss, name):
    fit = fitted(loss, name)
    np.testing.assert_allclose(fit.params, TRUE * name.startswith("exact"), atol=1e-12)
    np.testing.assert_array_equal(fit.weights, np.arange(N) >= 2 * name.endswith("two"))
    assert fit.status == Status.OK and fit.scale == 0 and not fit.stderr.any()


@pytest.mark.parametrize("loss", NORMS)
def test_each_problem_has_its_own_status(loss):
    collinear, infinite = fitted(loss, "collinear"), fitted(loss, "infinite")
    assert collinear.status == Status.RANK_DEFICIENT and collinear.rank == 3
    np.testing.assert_allclose(collinear.coef[1], collinear.coef[2])
    np.testing.assert_array_equal(np.isnan(collinear.stderr), [False, False, True, True])
    assert infinite.status == Status.INVALID_DATA and np.isnan(infinite.params).all()
    assert fitted(loss, "no rows").status == Status.TOO_FEW_ROWS


def test_location_of_several_targets_and_the_step_limit():
    y = np.array([[1, 2, 3, 4, 5], [1, 2, 3, 5, 900]], np.float32).T
    with pytest.warns(jaxlsq.FitWarning, match="1 NOT_CONVERGED"):
        fit = jaxlsq.fit_robust(None, y, max_steps=2)
    assert fit.weights.shape == y.shape and fit.params.dtype == np.float32
    np.testing.assert_array_equal(fit.status, [Status.OK, Status.NOT_CONVERGED])
    np.testing.assert_array_equal(fit.steps, [1, 2])
    np.testing.assert_allclose(fit[0].params, [3], rtol=1e-6)


@pytest.mark.usefixtures("x64")
def test_two_derivatives_under_vmap_match_differences():
    X, y, w = CASES["weights"]
    rng, h = np.random.default_rng(1), 1e-4
    dX, dy, dw = (rng.normal(size=a.shape) for a in (X, y, w))

    def outputs(t):
        fit = jaxlsq.fit_robust(
            X + t * dX, y + t * dy, weights=w * (1 + t * dw), loss="bisquare", tol=1e-14
        )
        return fit.params @ TRUE + fit.scale

    def with_derivatives(t):
        return jax.jvp(jax.value_and_grad(outputs), (t,), (1.0,))

    (value, slope), (_, curve) = jax.jit(jax.vmap(with_derivatives))(jnp.array([-h, 0, h]))
    np.testing.assert_allclose(slope[1], (value[2] - value[0]) / (2 * h), rtol=1e-5)
    np.testing.assert_allclose(curve[1], (slope[2] - slope[0]) / (2 * h), rtol=1e-5)


def test_an_empty_batch_gives_empty_results():
    fit = jax.eval_shape(jaxlsq.fit_robust, np.zeros((0, 9, 2)), np.zeros((0, 9)))
    assert fit.coef.shape == (0, 2) and fit.weights.shape == (0, 9)


@pytest.mark.parametrize(
    "option", [{"loss": "l1"}, {"tuning": 0}, {"tol": -1.0}, {"max_steps": 0}, {"max_steps": 1.5}]
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        jaxlsq.fit_robust(*CASES["plain"][:2], **option)
