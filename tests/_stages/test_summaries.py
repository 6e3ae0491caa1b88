"""The two summaries of rows merge, and the error estimate bounds the error that it is of."""

import numpy as np
import pytest

from jaxlsq._kernels import trees
from jaxlsq._stages import normal, triangles
from jaxlsq._stages.rows import Drop, Origin, Rows
from jaxlsq._stages.spec import Spec

DOUBLE = np.dtype(float)


def test_the_rule_for_which_rows_count():
    X = np.array([[1.0], [np.nan], [3], [np.inf], [5], [6], [np.inf]])
    Y = np.array([[1.0], [2], [np.nan], [4], [5], [6], [7]])
    weights = np.array([2, 1, 1, 0, np.nan, -1, 1])
    expected = {
        Drop.NOTHING: [2, 1, 1, 0, np.nan, np.nan, 1],
        Drop.DESIGN: [2, 0, 1, 0, 0, np.nan, 1],
        Drop.ANY: [2, 0, 0, 0, 0, np.nan, 1],
    }
    for drop, w in expected.items():
        np.testing.assert_array_equal(Rows(X, Y, weights, DOUBLE, drop).row_weights(), w)
    sound = Rows(X, Y, weights, DOUBLE).is_sound(with_targets=True)
    assert np.flatnonzero(sound).tolist() == [0]


def test_moments_of_two_halves_add_up_to_those_of_the_whole():
    rng = np.random.default_rng(0)
    Z, w = rng.integers(-9, 9, (10, 3)).astype(float), rng.integers(0, 3, 10) ** 2.0
    origin = Origin(np.array([1.0, 2]), np.array([3.0]))
    halves = (Rows(Z[h, :2], Z[h, 2:], w[h], DOUBLE) for h in (slice(4), slice(4, 10)))
    total = trees.map(np.add, *(normal.moments(h, origin, likelihood=True) for h in halves))
    shifted = Z - [1, 2, 3]
    G = shifted.T * w @ shifted
    np.testing.assert_array_equal(total.xx[0, 0], G[:2, :2])
    np.testing.assert_array_equal(np.append(total.xy[0], total.yy), G[2])
    np.testing.assert_array_equal(np.append(total.x[0], total.y), w @ shifted)
    assert (total.weight, total.nobs) == (w.sum(), np.count_nonzero(w))
    assert total.log_weights == pytest.approx(np.log(w[w > 0]).sum())


def test_triangles_of_single_rows_merge_into_that_of_all():
    rng = np.random.default_rng(1)
    Z, w = 1e6 + rng.normal(size=(9, 3)), rng.uniform(1, 2, 9)
    T = np.sqrt(w)[:, None, None] * np.eye(1, 4)
    total = triangles.merge(triangles.Triangle(T, Z, np.ones(9, int), np.zeros(9, bool), np.log(w)))
    A = np.column_stack([np.ones(9), Z - total.anchor])
    np.testing.assert_allclose(total.T.T @ total.T, A.T * w @ A, atol=1e-13)
    np.testing.assert_allclose(total.anchor, w @ Z / w.sum(), rtol=1e-15)


@pytest.mark.parametrize("p", [2, 3, 5, 10, 50])
def test_the_inflation_and_the_largest_vif_bracket_the_condition_number(p):
    rng = np.random.default_rng(p)
    X = rng.normal(size=(300, 3 * p, p)) + rng.uniform(0, 30, (300, 1, 1))
    sums = normal.moments(
        Rows(X, rng.normal(size=(300, 3 * p, 1)), None, DOUBLE), None, likelihood=False
    )
    _, bounds = normal.solve_moments(sums, None, Spec(np.zeros(1, int), np.full(1, 1e-14)))
    s = np.linalg.svd(X / np.linalg.norm(X, axis=1, keepdims=True), compute_uv=False)
    assert (bounds.inflation[:, 0] >= s[:, -1] ** -2).all()
    assert (bounds.peak_vif[:, 0] <= (s[:, 0] / s[:, -1]) ** 2).all()
