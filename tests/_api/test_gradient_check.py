"""`check_gradient` passes right gradients, rejects wrong ones, and admits when it cannot tell."""

import io
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq
from benchmarks import meters
from jaxlsq import check_gradient, rss, rss_gradient
from tests.losses import LOSSES, draw_loss

rng = np.random.default_rng(0)
X, y, POINTS = rng.normal(size=(40, 3)), rng.normal(size=40), rng.normal(size=(6, 3))
both_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])

# Set JAXLSQ_GRADIENT_SEEDS to try every loss, in both dtypes, on that many seeds.
SEEDS = int(os.environ.get("JAXLSQ_GRADIENT_SEEDS", 0))
WIDE = [(name, dtype, SEEDS) for name in LOSSES for dtype in ("float32", "float64")]
QUICK = [
    ("tanh layer", "float32", 6),
    ("relu layer", "float32", 6),
    ("relu network with dead rows", "float64", 1),
    ("large relu network", "float32", 1),
    ("logistic at zero", "float32", 2),
    ("attention", "float32", 2),
]


def half_gradient(*args):
    return rss_gradient(*args) / 2


def claiming(gradient):
    return lambda *_: gradient


@pytest.mark.parametrize(("name", "dtype", "seeds"), WIDE if SEEDS else QUICK)
def test_real_losses_pass_and_errors_of_one_percent_fail(name, dtype, seeds):
    differentiate = jax.jit(jax.grad(draw_loss(name, 0, dtype)[0]))
    for seed in range(seeds):
        loss, at, data = draw_loss(name, seed, dtype)
        with jax.enable_x64():
            leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(differentiate(at, *data))]
        right = np.concatenate(leaves)
        shape = at.shape if isinstance(at, np.ndarray) else right.shape
        check = check_gradient(loss, claiming(right.reshape(shape)), at, *data)
        assert check.ok, (seed, check)

        rng = np.random.default_rng(seed)
        size = np.abs(right) / np.abs(right).max() * ~check.kink.ravel()
        leaf = np.repeat(np.arange(len(leaves)), [len(leaf) for leaf in leaves])
        slips = {
            "whole": True,
            "leaf": leaf == rng.choice(np.unique(leaf[size > 1e-3])),
            "entry": np.arange(len(right)) == rng.choice(np.flatnonzero(size > 0.1 * size.max())),
        }
        for kind, wrong in slips.items():
            given = np.where(wrong, 1.01 * right, right).reshape(shape)
            found = check_gradient(loss, claiming(given), at, *data)
            assert "FAILED" in repr(found), (seed, kind, found)
            assert given[found.worst] != check.given[found.worst]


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


@both_dtypes
def test_random_directions_catch_a_small_leaf_that_autodiff_gets_wrong(dtype):
    at = {"W": np.linspace(-2, 2, 5000, dtype=dtype), "b": np.array([3, 4], dtype)}

    def loss(at, share):
        b = at["b"] + share * (at["b"] - jax.lax.stop_gradient(at["b"]))
        return jnp.sin(at["W"]).mean() + b @ b

    def gradient(at, share):
        return {"W": np.cos(at["W"]) / 5000, "b": 2 * (1 + share) * at["b"]}

    check = check_gradient(loss, gradient, at, np.zeros((), dtype))
    assert check.ok and 0 < check.directions < 50
    assert np.isnan([check.forward, check.central]).all()
    check = check_gradient(loss, gradient, at, np.array(0.01, dtype))
    assert (check.worst, check.against) == ((5000,), "central differences")
    assert np.divide(*check.slopes) == pytest.approx(1.01, rel=1e-3)
    assert "FAILED" in repr(check) and "random directions" in repr(check)


@both_dtypes
@pytest.mark.parametrize(
    ("kinked", "at", "sides"),
    [(jnp.abs, 0, (-1, 1)), (jax.nn.relu, 0, (0, 1)), (lambda v: jnp.maximum(v, 3), 3, (0, 1))],
    ids=["abs", "relu", "maximum"],
)
def test_a_kink_is_reported_and_allows_only_the_slopes_between_its_sides(kinked, at, sides, dtype):
    def loss(w):
        return w[0] ** 2 + kinked(w[1])

    left, right = sides
    for slope in (left - 0.01, left, (left + right) / 2, right, right + 0.01):
        check = check_gradient(loss, claiming([4, slope]), np.array([2, at], dtype))
        assert check.ok == (left <= slope <= right), check
        assert check.kink.tolist() == [False, True]
        assert "kink in 1 of 2 entries, first in [1]" in repr(check)


def test_a_point_that_is_all_kink_is_inconclusive():
    check = check_gradient(jnp.linalg.norm, np.zeros_like, np.zeros(3))
    assert not check.ok and check.kink.all()
    assert "inconclusive. 1 of 1 points are on a kink" in repr(check)


def test_kinks_that_cancel_do_not_excuse_autodiff():
    """relu(w) − relu(−w) is w, yet autodiff gives it slope 0 at 0."""
    check = check_gradient(lambda w: jax.nn.relu(w) - jax.nn.relu(-w), np.zeros_like, 0.0)
    assert "FAILED" in repr(check) and not check.kink
    assert check.central == pytest.approx(1)


def test_a_loss_in_which_large_terms_cancel():
    def loss(w, constant):
        return (constant + w @ w) - constant + w.sum() / 10

    at = np.float32([1e-3, *POINTS.flat])
    check = check_gradient(loss, lambda w, _: 2 * w + 0.1, at, np.float32([1e4]))
    assert check.ok, check


def test_a_loss_that_rounds_to_single_precision_inside():
    def loss(w):
        return jnp.sin(w.astype("float32")).astype(w.dtype).sum()

    assert check_gradient(loss, np.cos, POINTS[0]).ok
    assert not check_gradient(loss, lambda w: 1.01 * np.cos(w), POINTS[0])


def test_a_second_check_compiles_nothing_even_with_new_data_in_a_new_lambda():
    def check(X, at):
        return check_gradient(
            lambda w: rss(w, X, y), lambda w: 2 * X.T @ (X @ np.asarray(w) - y), at
        )

    assert check(X, POINTS[0])
    with meters.compilation() as compilation:
        assert check(X, POINTS[0]) and check(2 * X, POINTS[1])
    assert compilation.count == 0


def _through_callback(c):
    @jax.custom_jvp
    def scale(w):
        return jax.pure_callback(lambda w: c * w, w, w, vmap_method="sequential")

    scale.defjvp(lambda w, t: (scale(w[0]), t[0] * scale(jnp.ones_like(w[0]))))
    return scale


@pytest.mark.parametrize(
    "scaling",
    [
        lambda c: lambda w: float(c[0]) * w,
        lambda c: lambda w: c * w,
        lambda c: jax.jit(lambda w: c * w),
        _through_callback,
    ],
    ids=["number", "array", "array inside jit", "callback"],
)
def test_a_loss_is_never_stale_when_what_it_reads_has_changed(scaling):
    def loss(w):
        return scale(w).sum()

    for c in np.float32([[2, 2, 2], [3, 3, 3]]):
        scale = scaling(c)
        assert check_gradient(loss, claiming(c), jnp.ones(3)).ok


def test_arguments_reach_the_loss_as_they_were_given():
    def loss(w, how, count, X):
        return getattr(jnp, how)(w[:count] ** 2) * np.linalg.norm(X)

    def gradient(w, how, count, X):
        return 2 * np.asarray(w) * (np.arange(3) < count) * np.linalg.norm(X)

    assert check_gradient(loss, gradient, POINTS[0], "sum", 2, X).ok


def test_steps_that_leave_the_domain_do_not_trip_strict_modes():
    with jax.debug_nans(), jax.debug_infs(), jax.transfer_guard("disallow"):
        assert check_gradient(jnp.log, np.reciprocal, [1e-3, 2]).ok


def test_a_check_is_stored_with_its_kinks():
    check = check_gradient(lambda w: jnp.abs(w).sum(), np.sign, np.arange(300.0))
    jaxlsq.save(file := io.BytesIO(), check)
    for copy in (pickle.loads(pickle.dumps(check)), jaxlsq.load(io.BytesIO(file.getvalue()))):
        assert copy.ok and np.flatnonzero(copy.kink).tolist() == [0]
        assert repr(copy) == repr(check)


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
        (jnp.sum, np.fft.fft, [1.0], TypeError, "`gradient` returned complex"),
        (jnp.sum, np.ones_like, [], ValueError, "`at` is empty"),
        (jnp.argmax, np.ones_like, [1.0], TypeError, "`loss` returned int"),
    ],
)
def test_bad_arguments_are_named(loss, gradient, at, error, words):
    with pytest.raises(error, match=words):
        check_gradient(loss, gradient, at)
