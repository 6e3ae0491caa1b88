"""`check_gradient` passes right gradients, rejects wrong ones, and admits when it cannot tell."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import check_gradient, rss, rss_gradient

rng = np.random.default_rng(0)
X, y, POINTS = rng.normal(size=(40, 3)), rng.normal(size=40), rng.normal(size=(6, 3))


def half_gradient(*args):
    return rss_gradient(*args) / 2


def test_large_single_precision_gradient_is_no_false_alarm():
    data = [np.float32(a) for a in ([5000], [[1], [2], [3]], [1000, 2000, 3100])]
    check = check_gradient(rss, rss_gradient, *data)
    assert check.ok
    assert "passed" in repr(check)
    found = [check.given, check.reverse, check.forward, check.central]
    np.testing.assert_allclose(found, 111400, rtol=1e-5)
    assert not check_gradient(rss, half_gradient, *data)


@pytest.mark.parametrize(("dtype", "slip"), [(np.float32, 1e-2), (np.float64, 1e-6)])
def test_a_slip_in_one_small_entry_is_found_beside_huge_ones(dtype, slip):
    units = np.array([1e7, 1, 1e-7])
    data = [a.astype(dtype) for a in (POINTS / units, X * units, y)]
    factor = np.ones((6, 3), dtype)
    factor[4, 2] += slip
    check = check_gradient(rss, lambda *a: factor * np.asarray(rss_gradient(*a)), *data)
    assert not check.ok
    assert check.worst == (4, 2)
    assert (check.error > 1).sum() == 1
    assert "FAILED. Worst entry [4, 2]" in repr(check)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_stationary_point_is_inconclusive(dtype):
    points = np.stack([np.linalg.lstsq(X, y)[0], POINTS[0]])
    data = [a.astype(dtype) for a in (points, X, y)]
    check = check_gradient(rss, rss_gradient, *data)
    assert not check.ok
    assert check.stationary.tolist() == [True, False]
    assert "inconclusive" in repr(check)


def test_a_nonzero_claim_at_a_stationary_point_fails():
    assert "FAILED" in repr(check_gradient(lambda w: w**2, lambda w: 2 * w + 1, 0))


@pytest.mark.parametrize("at", [[1, -2, 0], jnp.array([1, -2, 0])], ids=["list", "jax"])
def test_integer_points(at):
    check = check_gradient(lambda w: jnp.sin(w).sum(), np.cos, at)
    assert check.ok
    np.testing.assert_allclose(check.central, np.cos([1, -2, 0]), rtol=1e-3)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("loss", "gradient", "at"),
    [
        (jnp.log, np.reciprocal, [1e-12, 1e-3, 1, 1e12]),
        (lambda w: w + jnp.sin(w), lambda w: 1 + np.cos(w), [0, 1e-20, 0.3, 1000]),
        (lambda w: jnp.exp(w) - 1, np.exp, [0, 1e-20, 1e-5, 20]),
        (lambda w: 100 + jnp.abs(w), np.sign, [-3, -1e-2, 1e-2, 1e6]),
    ],
    ids=["pole", "ripple", "cancellation", "kink"],
)
def test_awkward_losses_pass(loss, gradient, at, dtype):
    check = check_gradient(loss, gradient, np.array(at, dtype))
    assert check.ok, check


@pytest.mark.parametrize("wrong", [np.negative, np.flip, np.zeros_like, lambda g: g * np.nan])
def test_wrong_gradients_fail(wrong):
    check = check_gradient(lambda w: (w**2).sum(), lambda w: wrong(2 * np.asarray(w)), POINTS[0])
    assert "FAILED" in repr(check)


def test_central_differences_catch_a_mistake_that_autodiff_shares():
    check = check_gradient(lambda w: w @ jax.lax.stop_gradient(w), lambda w: w, POINTS[0])
    assert not check.ok
    assert check.against == "central differences"


def test_a_loss_without_forward_mode():
    @jax.custom_vjp
    def loss(w):
        return jnp.sin(w).sum()

    loss.defvjp(lambda w: (loss(w), w), lambda w, g: (g * jnp.cos(w),))
    check = check_gradient(loss, np.cos, POINTS[0])
    assert check.ok
    assert np.isnan(check.forward).all()


def test_as_many_targets_as_features_is_not_a_batch():
    check = check_gradient(rss, rss_gradient, POINTS[:3], X, rng.normal(size=(40, 3)))
    assert check.ok, check
    assert check.stationary.shape == ()


def test_a_pytree_of_parameters():
    def loss(params):
        return params["b"] * (params["w"] ** 2).sum()

    def gradient(params):
        return {"b": (params["w"] ** 2).sum(), "w": 2 * params["b"] * params["w"]}

    assert check_gradient(loss, gradient, {"w": POINTS[0], "b": 2}).ok


@pytest.mark.parametrize(
    ("loss", "gradient", "at", "error", "words"),
    [
        (jnp.sum, np.sum, [1.0, 2.0], ValueError, "`gradient` returned shape"),
        (jnp.sum, np.ones_like, [1j], TypeError, "`at` is complex"),
        (jnp.sum, np.ones_like, [], ValueError, "`at` is empty"),
        (jnp.argmax, np.ones_like, [1.0], TypeError, "`loss` returned int"),
    ],
)
def test_bad_arguments_are_named(loss, gradient, at, error, words):
    with pytest.raises(error, match=words):
        check_gradient(loss, gradient, at)
