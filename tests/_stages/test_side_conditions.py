"""Bounds, constraints and the lasso find the optimum, or say why not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import lapack
from scipy.optimize import lsq_linear, nnls
from sklearn.linear_model import ElasticNet

import jaxlsq
from benchmarks.accuracy import sides
from jaxlsq import Status
from jaxlsq._stages import descent, pivoting

pytestmark = pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")
each_method = pytest.mark.parametrize("method", ["auto", "qr", "pinv", "precise"])


def problems(*shape, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape) + rng.normal(size=(*shape[:-1], 1))
    return X, X @ rng.normal(size=shape[-1]) + rng.normal(size=shape[:-1])


@each_method
@pytest.mark.parametrize("shape", [(3, 30, 5), (80, 30, 5), (1, 90, 40)])
def test_bounds_agree_with_scipy(shape, method):
    X, y = problems(*shape)
    s = jaxlsq.lstsq(X, y, bounds=(0, None), method=method)
    expected = np.array([nnls(*pair)[0] for pair in zip(X, y, strict=True)])
    assert_allclose(s.coef, expected, atol=1e-12)
    assert_array_equal(s.active, expected == 0)
    assert_array_equal(s.coef[s.active], 0)
    assert_array_equal(s.rank, (expected > 0).sum(-1))

    lower, upper = np.linspace(-0.3, 0.1, shape[-1]), 0.7
    s = jaxlsq.lstsq(X, y, bounds=(lower, upper), method=method)
    found = [lsq_linear(*pair, (lower, upper), "bvls") for pair in zip(X, y, strict=True)]
    assert_allclose(s.coef, [each.x for each in found], atol=1e-12)
    assert_array_equal(s.active, [each.active_mask != 0 for each in found])
    assert_array_equal(s.active, (s.coef == lower) | (s.coef == upper))


@each_method
def test_constraints_agree_with_lapack(method):
    (X, y), rng = problems(30, 8), np.random.default_rng(1)
    A, b, Y = rng.normal(size=(3, 8)), rng.normal(size=3), np.column_stack([y, y**2])
    expected = np.column_stack([lapack.dgglse(X, A, y, b)[3] for y in Y.T])
    assert_allclose(jaxlsq.lstsq(X, Y, constraints=(A, b), method=method).coef, expected, 1e-11)

    # Rows that repeat others, at any scale, change nothing.
    mix = np.vstack([np.diag([1e-30, 1, 1e30]), rng.normal(size=(2, 3)), np.zeros(3)])
    s = jaxlsq.lstsq(X, Y, constraints=(mix @ A, mix @ b), method=method)
    assert_allclose(s.coef, expected, 1e-11)
    assert_array_equal([s.rank, s.status], [[5, 5], [0, 0]])


@pytest.mark.parametrize("method", ["auto", "qr"])
@pytest.mark.parametrize("shape", [(40, 8), (15, 60)])
@pytest.mark.parametrize(("mixing", "positive"), [(1, False), (0.5, False), (0.8, True)])
def test_penalties_agree_with_scikit_learn(shape, mixing, positive, method):
    (X, y), alpha, n = problems(*shape), 0.3, shape[0]
    weights = np.random.default_rng(1).dirichlet(np.full(n, 5)) * n
    net = ElasticNet(alpha, l1_ratio=mixing, positive=positive, tol=1e-14, max_iter=10**6)
    net.fit(X, y, weights)
    penalties = {"lasso": 2 * n * alpha * mixing, "ridge": n * alpha * (1 - mixing)}
    bounds = (0, None) if positive else None
    f = jaxlsq.fit(X, y, weights=weights, bounds=bounds, method=method, **penalties)
    assert f.status == Status.OK
    assert_allclose(f.params, [net.intercept_, *net.coef_], atol=1e-9)
    assert_array_equal([f.coef == 0, f.active], [net.coef_ == 0] * 2)
    assert_allclose(f.rss, weights @ (y - net.predict(X)) ** 2, 1e-8)


@pytest.mark.parametrize(
    ("kind", "count"), [("float64", 40), ("float32", 20), ("units", 20), ("ties", 120)]
)
def test_the_sweep_finds_the_best_of_all_active_sets(kind, count):
    verdicts = {seed: sides.judge(kind, seed) for seed in range(count)}
    assert not {seed: v.fault for seed, each in verdicts.items() for v in each if v.fault}
    assert sum(each[0].scored for each in verdicts.values()) > 0.8 * count


def test_each_rung_is_reached_and_is_right():
    rng = np.random.default_rng(0)
    mixing = np.ones((3, 1, 4)) + np.array([10, 1e-2, 1e-6])[:, None, None] * np.eye(4)
    X, coef = rng.normal(size=(30, 4)) @ mixing, np.array([1.0, 0, 2, 0])
    # The residual leans away from the held columns, and is orthogonal to the free ones.
    residual = -np.linalg.pinv(X).mT @ (coef == 0)
    residual /= np.linalg.norm(residual, axis=-1, keepdims=True) * [[1], [1], [1e6]]
    s = jaxlsq.lstsq(X, X @ coef + residual, bounds=(0, None))
    assert_array_equal(s.rung, [1, 2, 3])
    assert_allclose(s.coef, [coef] * 3, 1e-8)


def test_block_pivoting_that_gives_up_is_repaired(monkeypatch):
    X, y = problems(70, 12, 10)
    monkeypatch.setattr(pivoting, "MAX_STEPS", 1)
    s = jaxlsq.lstsq(X, y, bounds=(0, None))
    assert (s.rung == 3).any()
    assert_allclose(s.coef, [nnls(*pair)[0] for pair in zip(X, y, strict=True)], atol=1e-10)
    monkeypatch.setattr(descent, "MAX_STEPS", 0)
    assert Status.NOT_CONVERGED in jaxlsq.lstsq(X, y, bounds=(0, None)).status


@each_method
def test_a_repeated_column_shares_its_coefficient_unless_it_is_held(method):
    X, _ = problems(20, 3)
    Y = X @ np.array([[1, 2, 3.0], [1, 2, -3]]).T
    s = jaxlsq.lstsq(X[:, [0, 1, 2, 2]], Y, bounds=(0, None), method=method)
    assert_array_equal(s.status, [Status.RANK_DEFICIENT, Status.OK])
    assert_allclose(s.coef.T, [[1, 2, 1.5, 1.5], [*nnls(X, Y[:, 1])[0], 0]], atol=1e-12)


@each_method
def test_a_constraint_can_identify_collinear_columns(method):
    level, y = np.arange(12) % 3, np.arange(12.0) ** 2
    means = np.bincount(level, y) / 4
    f = jaxlsq.fit(np.eye(3)[level], y, constraints=(np.ones(3), 0), method=method)
    assert (f.status, f.rank, f.df_resid) == (Status.OK, 3, 9)
    assert_allclose(f.params, [means.mean(), *(means - means.mean())], 1e-12)


def test_coefficients_that_constraints_leave_open_get_the_least_norm():
    (X, y), (A, b) = problems(3, 7), problems(2, 7, seed=1)
    s = jaxlsq.lstsq(X, y, constraints=(A, b))
    assert s.status == Status.RANK_DEFICIENT
    assert_allclose(s.coef, np.linalg.pinv(np.vstack([X, A])) @ np.append(y, b), 1e-11)


def test_the_lasso_is_all_zeros_from_its_greatest_gradient_on():
    X, y = problems(30, 5)
    greatest = 2 * abs(X.T @ y).max()
    f = jaxlsq.fit(
        X, y, intercept=False, lasso=greatest * np.array([[1e300 / greatest], [1], [0.99]])
    )
    assert_array_equal(np.count_nonzero(f.coef, axis=-1), [0, 0, 1])
    assert_allclose(f.rss[:2], y @ y)


@each_method
def test_bad_conditions_fail_their_own_problem(method):
    X, y = problems(20, 3)
    lower, upper, total, lasso = np.zeros((8, 3)), np.ones((8, 3)), np.ones((8, 1)), np.ones((8, 1))
    lower[1, 0], total[2], lower[3, 1], upper[3, 1] = 2, 3.5, np.inf, np.inf
    upper[4, 2], total[5], lasso[6], total[7] = np.nan, np.inf, -1, 3
    options = {"bounds": (lower, upper), "constraints": (np.ones(3), total), "lasso": lasso}
    f = jaxlsq.fit(X, y, method=method, **options)
    assert_array_equal(f.status, [0, *[Status.INFEASIBLE] * 3, *[Status.INVALID_DATA] * 3, 0])
    assert np.isnan(f.params[1:7]).all() and not f.active[1:7].any()
    best = sides.optimum(X, y, intercept=True, lasso=1, bounds=(0, 1), constraints=([[1] * 3], [1]))
    assert_allclose(f.coef[[0, 7]], [best.coef, np.ones(3)], 1e-12)
    assert jaxlsq.lstsq(X, y, constraints="x0 = 1, 2*x0 = 3", method=method).status == 6


def test_bounds_that_leave_one_point_up_to_rounding_are_feasible():
    X, y = problems(30, 10)
    s = jaxlsq.lstsq(X, y, bounds=(0, 0.1), constraints=(np.ones(10), 1))
    assert_array_equal([s.coef, s.active], [np.full(10, 0.1), np.ones(10)])


@pytest.mark.parametrize("power", [-400, 400])
def test_units_do_not_matter(power):
    (X, y), unit = problems(20, 3), 2.0 ** (power * np.array([1, 0, -1]))
    best = sides.optimum(X, y, intercept=True, lasso=3, bounds=(0, 1), constraints=([[1] * 3], [1]))
    f = jaxlsq.fit(X * unit, y, lasso=3 * unit, bounds=(0, 1 / unit), constraints=(unit, 1))
    assert_allclose(f.coef * unit, best.coef, 1e-12)


@pytest.mark.parametrize("method", ["auto", "qr"])
def test_a_vertex_lies_exactly_on_its_bounds(method):
    X, y = problems(100, 50, 20)
    s = jaxlsq.lstsq(X, 1e6 * y, bounds=(0, 0.1), constraints=(np.ones(20), 1), method=method)
    assert_array_equal(np.sort(s.coef), [np.repeat([0, 0.1], 10)] * 100)
    assert s.active.all()


@pytest.mark.parametrize("method", ["auto", "qr"])
@pytest.mark.parametrize(
    ("dtype", "order", "p"), [("float64", 4, 40), ("float64", 2, 150), ("float32", 3, 30)]
)
def test_a_long_chain_of_constraints_holds(dtype, order, p, method):
    """Differences that vanish make the coefficients a polynomial in their position."""
    (X, y), A = problems(400, p), np.diff(np.eye(p), order, axis=0)
    X, y, powers = X.astype(dtype), y.astype(dtype), np.vander(np.linspace(-1, 1, p), order)
    expected = powers @ np.linalg.lstsq(X @ powers, y)[0]
    s = jaxlsq.lstsq(X, y, constraints=(A * 1e-50, 0), method=method)
    assert (s.status, s.rank) == (Status.OK, order)
    allowed = 10 * np.finfo(dtype).eps * np.linalg.cond(A) * abs(expected).max()
    assert_allclose(s.coef, expected, 0, allowed)


def test_many_designs_with_several_targets():
    (X, _), (Y, _) = problems(64, 20, 3), problems(64, 20, 2, seed=1)
    expected = [[nnls(A, y)[0] for y in B.T] for A, B in zip(X, Y, strict=True)]
    assert_allclose(jaxlsq.lstsq(X, Y, bounds=(0, None)).coef.mT, expected, atol=1e-12)


@pytest.mark.parametrize("method", ["auto", "qr"])
@pytest.mark.parametrize(
    ("dtype", "unit"), [("float32", 1e5), ("float32", 1e9), ("float64", 1e9), ("float64", 1e18)]
)
def test_a_constraint_on_columns_of_very_different_lengths(dtype, unit, method):
    """The long column takes so little of the sum that another lies within rounding of its bound."""
    options = {"bounds": (0, 1), "constraints": (np.ones((1, 3)), np.ones(1))}
    for seed in range(8):
        X, noise = problems(20, 3, seed=seed)
        X, y = (a.astype(dtype) for a in (X * [1, 1, unit], X @ [2, 0, 0.5] + noise / 4))
        f = jaxlsq.fit(X, y, intercept=False, method=method, **options)
        case, best = sides.Case(X, y, False, options), sides.optimum(X, y, **options)
        assert sides.verdict(case, best, f, by_objective=False).fault is None


def test_bounds_may_force_the_fit_far_beyond_y():
    X, y = problems(30, 3)
    options = {"bounds": ([0.1, 0, -1], np.inf), "lasso": 10}
    best = sides.optimum(X, 1e-200 * y, **options)
    f = jaxlsq.fit(X, 1e-200 * y, intercept=False, **options)
    assert_allclose([*f.coef, f.rss], [*best.coef, np.square(X @ best.coef).sum()], 1e-12)


def test_a_wide_elastic_net_meets_its_conditions_without_a_descent():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 600))
    y = 100 * X[:, :10].sum(1) + rng.normal(size=60)
    f = jaxlsq.fit(X, y, lasso=60, ridge=30, intercept=False)
    assert f.status == Status.OK and f.rung < 3
    pull = 2 * (X.T @ (y - X @ f.coef) - 30 * f.coef)
    assert_allclose(pull[~f.active], 60 * np.sign(f.coef[~f.active]), 1e-10)
    assert (abs(pull[f.active]) <= 60).all()
