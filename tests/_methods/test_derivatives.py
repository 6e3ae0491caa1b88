"""Derivatives against closed forms, and against autodiff of the textbook formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxlsq import Status, fit, lstsq

pytestmark = pytest.mark.usefixtures("x64")


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def orders(f, *args, outer=jax.jacfwd):
    """f's value, reverse-mode Jacobian and second derivative in all arguments, compiled as one."""
    flat, rebuild = ravel_pytree(args)

    def value(flat):
        return (f(*rebuild(flat)),) * 2

    def first(flat):
        jacobian, result = jax.jacrev(value, has_aux=True)(flat)
        return jacobian, (result, jacobian)

    second, lower = jax.jit(outer(first, has_aux=True))(flat)
    return *lower, second


def assert_equal(actual, expected, atol=1e-10):
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-9, atol=atol, equal_nan=False)


def textbook(X, y, weights, ridge):
    A = jnp.column_stack([jnp.ones(len(X)), X])
    gram = A.T * weights @ A + jnp.diag(jnp.append(0.0, ridge))
    return jnp.linalg.solve(gram, A.T @ (weights * y))


def in_scan(f):
    return lambda X: jax.lax.scan(lambda total, X: (total + f(X), None), 0.0, X[None])[0]


@pytest.mark.parametrize(
    ("dtype", "wrap"), [("float32", jax.jit), ("float64", in_scan)], ids=["single", "scan"]
)
def test_equal_singular_values(dtype, wrap):
    X, y = jnp.array([[1, -1], [1, 1], [1, -1], [1, 1]], dtype), jnp.array([1, 2, 3, 5], dtype)
    gradient = jax.grad(wrap(lambda X: lstsq(X, y).coef.sum()))(X)
    assert gradient.dtype == dtype
    exact = np.array([[-1, -1], [-7, -3], [1, 1], [-4, 0]]) / 4
    np.testing.assert_allclose(gradient, exact, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("wrap", [lambda f: f, in_scan], ids=["plain", "scan"])
def test_one_row_of_two_columns(wrap):
    total = wrap(lambda X: lstsq(X, jnp.array([25.0])).coef.sum())
    exact = 7, [-17 / 25, -31 / 25], [[-0.2336, 0.5152], [0.5152, 0.2336]]
    assert_equal(orders(total, jnp.array([[3.0, 4.0]])), exact)


def test_a_zero_weight_keeps_its_one_sided_derivative():
    def slope(weights):
        return fit(jnp.arange(4.0), jnp.array([1.0, 3, 2, 9]), weights=weights).coef[0]

    at, direction = jnp.array([1.0, 1, 1, 0]), jnp.array([0.0, 0, 0, 1])
    assert_equal(jax.jit(lambda w: jax.jvp(slope, (w,), (direction,)))(at), (0.5, 6))


def test_every_input_of_a_weighted_ridge_fit_to_second_order():
    X, y, weights, ridge = normal((3, 5), 3, 3, 5)
    data = X + 3, y, np.exp(weights), np.exp(ridge)

    def ours(X, y, weights, ridge):
        f = fit(X, y, weights=weights, ridge=ridge, method="qr")
        return jnp.append(f.params, jnp.array([f.rss, f.r2]))

    def theirs(X, y, weights, ridge):
        params = textbook(X, y, weights, ridge)
        rss = weights @ (y - params[0] - X @ params[1:]) ** 2
        tss = weights @ (y - weights @ y / weights.sum()) ** 2
        return jnp.append(params, jnp.array([rss, 1 - rss / tss]))

    assert_equal(orders(ours, *data), orders(theirs, *data))


def test_constant_deficient_rank_by_reverse_mode_twice():
    A, B, y, units = normal((6, 2), (2, 3), 6, 3)
    B = B * np.exp(units)

    def theirs(A, B, y):
        return B.T @ jnp.linalg.solve(B @ B.T, jnp.linalg.solve(A.T @ A, A.T @ y))

    ours = orders(lambda A, B, y: lstsq(A @ B, y, method="qr").coef, A, B, y, outer=jax.jacrev)
    assert_equal(ours, orders(theirs, A, B, y))


def test_forward_mode_on_a_problem_that_needs_repair():
    """The solution is linear in y, so its derivative can be as accurate as it is: to κ·eps."""
    X = np.vander(np.linspace(1, 2, 16), 8)
    coef, direction = normal(8, 8)
    push = jax.jit(lambda X, y, dy: jax.jvp(lambda y: lstsq(X, y).coef, (y,), (dy,)))
    allowed = 100 * np.finfo(float).eps * np.linalg.cond(X)
    assert_equal(push(X, X @ coef, X @ direction), (coef, direction), atol=allowed)


def test_complex_gradient():
    real, imaginary = normal((5, 3), (5, 3))
    data = real + 1j * imaginary

    def gradient(solve):
        return jax.jit(jax.grad(lambda d: jnp.abs(solve(d[:, :2], d[:, 2])).sum()))(data)

    theirs = gradient(lambda X, y: jnp.linalg.solve(X.conj().T @ X, X.conj().T @ y))
    assert_equal(gradient(lambda X, y: lstsq(X, y).coef), theirs)


def test_dropped_rows_and_failed_problems_add_zero_gradient_to_shared_inputs():
    X, y, weights, ridge = normal((7, 2), (5, 7), 7, 2)
    weights, ridge = np.exp(weights), np.exp(ridge)
    X[6, 0] = y[1, 2] = y[3] = np.nan
    y[2, 0] = np.inf
    kept = ~np.isnan(y) & ~np.isnan(X).any(1)

    def ours(X, y, weights, ridge):
        f = fit(X, y, weights=weights, ridge=ridge, missing="drop")
        return jnp.nansum(f.params), f.status

    def theirs(X, y, weights, ridge):
        return sum(
            textbook(X[kept[i]], y[i, kept[i]], weights[kept[i]], ridge).sum() for i in (0, 1, 4)
        )

    data, everything = (X[None], y, weights, ridge), (0, 1, 2, 3)
    (dX, *rest), status = jax.jit(jax.grad(ours, everything, has_aux=True))(*data)
    assert status.tolist() == [0, 0, Status.INVALID_DATA, Status.TOO_FEW_ROWS, 0]
    assert_equal((dX[0], *rest), jax.jit(jax.grad(theirs, everything))(X, *data[1:]))


def test_no_model_is_traced_unless_a_derivative_is_taken():
    X, y = normal((9, 2), 9)

    def slope(y):
        return fit(X, y).coef[0]

    assert "custom_linear_solve" not in str(jax.make_jaxpr(slope)(y))
    assert "custom_linear_solve" in str(jax.make_jaxpr(jax.grad(slope))(y))


def test_a_fit_that_an_inner_gradient_holds_fixed_in_a_scan_keeps_its_own_derivative():
    X, y = normal((9, 2), 9)

    def scaled(a, y):
        def step(total, y):
            return total * a + a * lstsq(X, y).coef[0], None

        return jax.lax.scan(step, 0.0, y[None])[0]

    mixed = jax.jit(jax.grad(lambda y: jax.grad(scaled)(2.0, y)))(y)
    assert_equal([mixed], [np.linalg.pinv(X)[0]])


def test_the_statistics_of_wide_ridge_have_derivatives_even_at_a_penalty_of_zero():
    X, y, ridge = normal((5, 33), 5, 33)
    ridge = np.exp(ridge)

    def ours(X, y, ridge):
        f = fit(X, y, ridge=ridge)
        return f.stderr[1:].sum() + f.df_resid

    def theirs(X, y, ridge):
        A, b = X - X.mean(0), y - y.mean()
        influence = jnp.linalg.solve(A.T @ A + jnp.diag(ridge), A.T)
        df = len(y) - 1 - jnp.trace(A @ influence)
        sigma = jnp.linalg.norm(b - A @ influence @ b) / jnp.sqrt(df)
        return sigma * jnp.linalg.norm(influence, axis=1).sum() + df

    found, expected = (jax.jit(jax.grad(f, (0, 1, 2))) for f in (ours, theirs))
    for penalties in (ridge, ridge * (np.arange(33) != 3)):
        assert_equal(found(X, y, penalties), expected(X, y, penalties))
