"""What would run on a GPU, read from the program that JAX lowers for CUDA on any machine."""

import re

import jax
import pytest

from jaxlsq import fit, lstsq, rss, rss_gradient
from tests.planted import METHODS

# A prime, so that no other axis is as long as the rows.
ROWS = 1009


def lowered(f, *shapes):
    data = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    return jax.jit(f).trace(*data).lower(lowering_platforms=("cuda",)).as_text()


def assert_safe(text):
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", text)
    assert not [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]
    assert not [name for name in re.findall(r"custom_call @(\w+)", text) if "callback" in name]
    assert "lapack" not in text
    assert "hybrid" not in text
    for shape in set(re.findall(r"tensor<((?:\d+x)+)", text)):
        assert sum(int(size) >= ROWS for size in shape.split("x")[:-1]) < 2, shape


@pytest.mark.parametrize(("method", "p"), [*((method, 12) for method in METHODS), ("auto", 3)])
def test_a_fit_and_its_gradient(method, p):
    def loss(X, y, weights, ridge):
        f = fit(X, y, weights=weights, ridge=ridge, method=method)
        return f.residuals(X, y).sum() + f.r2.sum()

    # The methods with a factor share one derivative rule, and those without share another.
    program = jax.grad(loss, (0, 1, 2, 3)) if method in ("auto", "cg") else loss
    assert_safe(lowered(program, (2, ROWS, p), (2, ROWS), (2, ROWS), (p,)))


def test_second_derivatives():
    gradient = jax.grad(lambda X, y: lstsq(X, y).coef.sum())
    text = lowered(lambda X, y: jax.jvp(gradient, (X, y), (X, y)), (ROWS, 12), (ROWS,))
    assert "dot_general" in text
    assert_safe(text)


def test_the_objective():
    shapes = (12,), (ROWS, 12), (ROWS,)
    assert_safe(lowered(lambda *a: (jax.grad(rss)(*a), rss_gradient(*a)), *shapes))


def test_conjugate_gradients_never_form_the_gram_matrix():
    text = lowered(lambda X, y: lstsq(X, y, method="cg"), (2 * ROWS, ROWS), (2 * ROWS,))
    assert not re.search(rf"\b(?:\d+x)*{ROWS}x(?:1x)*{ROWS}x", text)


@pytest.mark.parametrize("unsafe", [lambda X: X.T @ X, lambda X: X[:, :1] * X[:, 0]])
def test_the_check_notices_an_unsafe_program(unsafe):
    with pytest.raises(AssertionError):
        assert_safe(lowered(unsafe, (ROWS, 3)))
