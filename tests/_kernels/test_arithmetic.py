"""Each kernel against exact arithmetic or LAPACK, on NumPy and compiled."""

import fractions
import functools

import jax
import numpy as np
import pytest
import scipy.linalg

from jaxlsq._kernels import doubled, factorisations, jacobi, reductions

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.optimised]
both = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["numpy", "jit"])
exact = np.vectorize(lambda value: fractions.Fraction(float(value)), otypes=[object])


@both
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_doubled_inner_product_has_twice_the_digits(run, dtype):
    u, v = np.random.default_rng(0).normal(size=(2, 5, 37)).astype(dtype)
    found = run(lambda u, v: doubled.Doubled.of(u).times(v).sum(-1))(u, v)
    error = exact(found.hi) + exact(found.lo) - (exact(u) * exact(v)).sum(-1)
    assert (
        abs(error.astype(float)) < 8 * float(np.finfo(dtype).eps) ** 2 * abs(u * v).sum(-1)
    ).all()


@both
def test_powers_of_two_reach_from_one_end_of_the_range_to_the_other(run):
    values, powers = np.array([[3e-300, 5e300, 7.0]] * 2), np.array([[2000, -2000, 0]])
    scaled = run(doubled.times_power_of_two)(values, powers)
    np.testing.assert_array_equal(scaled, np.ldexp(values, powers))
    assert run(doubled.exponent)(np.array([0, 1, 1.99, 2, 0.3])).tolist() == [0, 0, 0, 1, -2]


@both
@pytest.mark.parametrize("p", [1, 5, 50])
def test_a_matrix_that_is_not_definite_spoils_only_its_own_factor(run, p):
    A = np.random.default_rng(p).normal(size=(70, 2 * p + 3, p))
    G = A.mT @ A
    G[[3, 69]] *= -1
    with np.errstate(invalid="ignore"):
        W = np.asarray(run(factorisations.inverse_cholesky)(G))
    assert np.flatnonzero(~np.isfinite(W).all((1, 2))).tolist() == [3, 69]
    expected = np.linalg.inv(scipy.linalg.cholesky(G[4]))
    np.testing.assert_allclose(W[4], expected, atol=1e-12)


@pytest.mark.parametrize(("m", "p", "dtype"), [(4, 4, "float32"), (2, 3, "float64")])
def test_the_svd_across_a_batch_agrees_with_lapack_at_any_rank(m, p, dtype):
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    U, _, Vt = np.linalg.svd(rng.normal(size=(600, m, p)), full_matrices=False)
    A = U * rng.choice([1, 1, 1e-3, 100 * eps, 0], (600, 1, m)) @ Vt
    A = (A * (rng.random((600, 1, p)) > 0.1)).astype(dtype)
    U, s, Vt = (np.array(a, float) for a in jax.jit(jacobi.unit_svd)(A))
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=16 * eps)
    close(s, np.linalg.svd(A.astype(float), compute_uv=False))
    close(U * s[:, None] @ Vt, A)
    close(U.mT @ U - np.eye(m), 0)
    Vt *= (s > eps)[..., None]
    close(Vt @ Vt.mT, np.eye(m) * (s > eps)[..., None])


@both
def test_a_singular_triangle_spoils_only_its_own_solution(run):
    R, B = np.triu(np.ones((2, 3, 3))), np.ones((2, 3, 1))
    R[0, 1, 1] = 0
    found = np.asarray(run(factorisations.solve_upper)(R, B))
    assert not np.isfinite(found[0]).all()
    assert found[1, :, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("width", [1, 2, 3, 6, 7, 10])
def test_moving_sums_equal_a_convolution(width):
    column = np.arange(1.0, 11) ** 2
    found = reductions.moving_sums(column[:, None], width)
    np.testing.assert_array_equal(found[:, 0], np.convolve(column, np.ones(width)))


def test_rounding_does_not_pile_up_over_many_blocks():
    """Added one after another, these would be wrong by a thousand eps."""
    parts = np.full((100_001, 2), np.float32(0.1))
    total = 100_001 * float(parts[0, 0])
    np.testing.assert_allclose(reductions.add_blocks(parts), total, rtol=4 * 2.0**-23)


@both
def test_the_sum_of_logarithms_neither_overflows_nor_underflows(run):
    powers = np.r_[np.full(100, 120), np.full(50, -100)]
    found = run(reductions.sum_of_logs)(np.ldexp(np.float32(1.5), powers))
    np.testing.assert_allclose(found, 150 * np.log(1.5) + powers.sum() * np.log(2), rtol=1e-6)
