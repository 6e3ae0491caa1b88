"""`rss` and `rss_gradient`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import rss, rss_gradient

X, y = [[1, 1], [1, 2], [1, 3], [1, 4]], [2, 4, 5, 9]


def test_the_textbook_line():
    np.testing.assert_allclose(rss([[-0.5, 2.2], [0, 2]], X, y), [1.8, 2], rtol=1e-14)
    np.testing.assert_allclose(rss_gradient([-0.5, 2.2], X, y), 0, atol=1e-13)
    np.testing.assert_array_equal(rss_gradient([0, 0], X, y), [-40, -122])


@pytest.mark.parametrize(
    ("shapes", "product"),
    [
        (((3,), (2, 5, 3), (2, 5)), "p,bnp->bn"),
        (((2, 3), (1, 5, 3), (5,)), "bp,anp->bn"),
        (((3, 4), (2, 5, 3), (1, 5, 4)), "pk,bnp->bnk"),
    ],
)
def test_batches_and_targets_broadcast(shapes, product):
    rng = np.random.default_rng(0)
    coef, X, y = data = [rng.normal(size=shape) for shape in shapes]
    residual = np.einsum(product, coef, X) - y
    np.testing.assert_allclose(rss(*data), (residual**2).sum(1), rtol=1e-13, strict=True)
    gradient = 2 * np.einsum("bnp,bn...->bp...", X, residual)
    np.testing.assert_allclose(rss_gradient(*data), gradient, rtol=1e-13, strict=True)


def test_numpy_data_keep_double_precision():
    value = rss([1.0], [[1.7e9]], [1.7e9 + 3])
    assert not isinstance(value, jax.Array)
    assert value == 9


def test_the_gradient_is_that_of_autodiff():
    at = jnp.array([1.0, -2.0])
    gradient = jax.jit(rss_gradient)(at, jnp.array(X), jnp.array(y))
    assert gradient.dtype == "float32"
    np.testing.assert_array_equal(gradient, jax.grad(rss)(at, X, y))


def test_complex_data_are_conjugated():
    data = [0j], [[1], [1j]], [2 + 1j, -1 + 2j]
    assert rss(*data) == 10
    assert not np.iscomplexobj(rss(*data))
    np.testing.assert_array_equal(rss_gradient(*data), [-8 - 4j])


@pytest.mark.parametrize(("coef", "y"), [([1], y), (1, y), ([1, 2], np.ones((4, 2)))])
def test_coefficients_of_the_wrong_shape_are_named(coef, y):
    with pytest.raises(ValueError, match="coef"):
        rss(coef, X, y)


def test_narrowing_that_would_ruin_a_column_is_refused():
    with pytest.raises(ValueError, match="column"):
        rss(jnp.ones(1), 1.7e9 + np.arange(4.0)[:, None], y)
