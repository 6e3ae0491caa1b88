"""Side conditions give the same answer, with the same derivatives, on every route."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlsq
from benchmarks.accuracy.active_sets import optimum
from jaxlsq import Status
from jaxlsq._kernels import sizes
from jaxlsq._stages import normal
from tests.placement import on_several_devices

pytestmark = pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")

N, P = 16, 4
RNG = np.random.default_rng(0)
# Easy, in need of the second rung, and in need of the third.
TABLES = RNG.normal(size=(3, N, P)) * np.geomspace(1, [1, 1e-2, 1e-6], P).T[:, None]
TABLES = TABLES @ np.linalg.qr(RNG.normal(size=(P, P))).Q
TARGETS = TABLES @ RNG.normal(size=(P, 2)) + 0.1 * RNG.normal(size=(3, N, 2))
SIDES = {"bounds": (-0.4, 1), "constraints": ([[1, 1, 0, 1]], [0.5]), "lasso": 0.05}


@functools.cache
def best(table, target, lasso=SIDES["lasso"]):
    X, y = TABLES[table], TARGETS[table, :, target]
    found = optimum(X, y, intercept=True, **SIDES | {"lasso": lasso})
    return np.array([found.intercept, *found.coef])


def as_groups(X, Y):
    order = RNG.permutation(3 * N)
    table = (a.reshape(3 * N, -1)[order] for a in (X, Y))
    return jaxlsq.fit_groups(*table, order // N, **SIDES).params


def as_windows(X, Y):
    f = jaxlsq.fit_rolling(X.reshape(-1, P), Y.reshape(-1, 2), N, **SIDES)
    return f.params[N - 1 :: N]


def with_gaps(X, Y):
    X, Y = (np.concatenate([a, a[:, :2]], 1) for a in (X, Y))
    X[:, -1, 0] = Y[:, -2] = np.nan
    return jaxlsq.fit(X, Y, **SIDES).params


def sharded_by_rows(X, Y):
    with jax.enable_x64():
        mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
        rows = jax.NamedSharding(mesh, jax.P(None, "rows"))
        return np.asarray(jaxlsq.fit(*jax.device_put((X, Y), rows), **SIDES).params)


ROUTES = {
    "batch": lambda X, Y: jaxlsq.fit(X, Y, **SIDES).params,
    "large batch": lambda X, Y: jaxlsq.fit(X[None].repeat(40, 0), Y[None], **SIDES).params[-1],
    "shared X": lambda X, Y: np.stack(
        [jaxlsq.fit(A, np.tile(B, 50), **SIDES).params[:, -2:] for A, B in zip(X, Y, strict=True)]
    ),
    "gaps": with_gaps,
    "groups": as_groups,
    "windows": as_windows,
    "stream": lambda X, Y: (
        jaxlsq.fit_stream([(X[:, :5], Y[:, :5]), (X[:, 5:], Y[:, 5:])], **SIDES).params
    ),
    "JAX arrays": lambda X, Y: jaxlsq.fit(jnp.asarray(X), Y, **SIDES).params,
    "shards": functools.partial(on_several_devices, sharded_by_rows),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_finds_the_optimum(route, x64):
    expected = np.array([[best(i, j) for j in range(2)] for i in range(3)]).mT
    assert_allclose(ROUTES[route](TABLES, TARGETS), expected, 1e-8)


@pytest.mark.parametrize("tile_bytes", [2**22, 200])
def test_a_path_sums_each_table_once(tile_bytes, monkeypatch):
    lassos, summed, moments = (0.05, 1, 30), [], normal.moments

    def counting(rows, *others, **options):
        summed.append(rows.X.size)
        return moments(rows, *others, **options)

    monkeypatch.setattr(normal, "moments", counting)
    monkeypatch.setattr(sizes, "CPU", sizes.CPU._replace(tile_bytes=tile_bytes))
    f = jaxlsq.fit(TABLES, TARGETS[..., 0], **SIDES | {"lasso": np.reshape(lassos, (3, 1, 1))})
    assert_allclose(f.params, [[best(i, 0, lasso) for i in range(3)] for lasso in lassos], 1e-8)
    assert sum(summed) == TABLES.size


def test_decay_weakens_the_data_against_the_lasso():
    X, y = TABLES[0], np.append(TARGETS[0, :-3, 0], [np.nan] * 3)
    f = jaxlsq.fit_rolling(X, y, halflife=4, lasso=2)
    root = 0.5 ** (np.arange(N - 1, 2, -1) / 8)[:, None]
    # The weighted regression, with the intercept as one more column that has no penalty.
    rows = root * np.column_stack([np.ones(N), X, y])[:-3]
    assert_allclose(
        f.params[-1], optimum(rows[:, :-1], rows[:, -1], lasso=[0, 2, 2, 2, 2]).coef, 1e-10
    )


# Derivatives

POINT = {
    "X": RNG.normal(size=(N, 5)),
    "weights": RNG.uniform(0.5, 2, N),
    "lower": np.array([-1, -0.3, -1, -1, -1]),
    "upper": np.array([1.2, 2, 2, 2, 2]),
    "A": np.array([[1.0, 1, 0, 1, 1]]),
    "b": np.array([2.5]),
    "lasso": np.array([1.0, 1, 40, 1, 1]),
    "ridge": np.array(0.3),
}
POINT["y"] = POINT["X"] @ [2, -2, 0, 0.7, 1] + 0.3 * RNG.normal(size=N)
DIRECTION = {name: RNG.normal(size=a.shape) for name, a in POINT.items()}


def options_at(point):
    sides = {"bounds": (point["lower"], point["upper"]), "constraints": (point["A"], point["b"])}
    return sides | {name: point[name] for name in ("weights", "lasso", "ridge")}


def score(params, rss, stderr):
    return (params**3).sum() + rss.sum() + stderr.sum()


def by_hand(point):
    """With the first three coefficients at the upper bound, the lower bound and zero."""
    X, y, w, (a,) = point["X"], point["y"], point["weights"], point["A"]
    held = jnp.array([point["upper"][0], point["lower"][1], 0, 0, 0])
    base = held.at[3].set((point["b"][0] - a @ held) / a[3])
    along = jnp.array([0, 0, 0, -a[4] / a[3], 1])
    x_mean, y_mean = w @ X / w.sum(), w @ y / w.sum()
    u, r = (X - x_mean) @ along, y - y_mean - (X - x_mean) @ base
    curvature = w @ u**2 + point["ridge"] * along @ along
    slope = w @ (u * r) - point["ridge"] * base @ along - point["lasso"] @ along / 2
    coef = base + along * slope / curvature
    rss = w @ (r - u * slope / curvature) ** 2
    variance = rss / (N - 1 - w @ u**2 / curvature) * (w @ u**2) / curvature**2
    return score(jnp.append(y_mean - x_mean @ coef, coef), rss, jnp.sqrt(variance))


def along_direction(function):
    return lambda t: function(jax.tree.map(lambda a, d: a + t * d, POINT, DIRECTION))


def slope_of(function):
    return lambda t: jax.jvp(function, (t,), (1.0,))[1]


def test_derivatives_to_second_order_beside_an_infeasible_problem(x64):
    def total(point):
        def one(shift):
            moved = point | {"b": point["b"] + shift}
            return jaxlsq.fit(point["X"], point["y"], **options_at(moved))

        f = jax.vmap(one)(jnp.array([0.0, 100.0]))
        return score(f.params[0], f.rss[0], f.stderr[0, -1]), (f.status, f.active)

    def orders(t):
        return jax.jvp(jax.value_and_grad(along_direction(total), has_aux=True), (t,), (1.0,))

    ((value, (status, active)), slope), (_, curvature) = jax.jit(orders)(0.0)
    assert_array_equal(status, [Status.OK, Status.INFEASIBLE])
    assert_array_equal(active[0], [True, True, True, False, False])
    exact = along_direction(by_hand)
    expected = jax.jit(lambda t: (exact(t), slope_of(exact)(t), slope_of(slope_of(exact))(t)))(0.0)
    assert_allclose([value, slope, curvature], expected, 1e-11)


def test_the_gradient_of_a_group(x64):
    def total(point):
        f = jaxlsq.fit_groups(point["X"], point["y"], np.zeros(N, int), **options_at(point))
        return score(f.params[0], f.rss[0], f.stderr[0, -1])

    found, expected = (jax.jit(jax.grad(function))(POINT) for function in (total, by_hand))
    for name in POINT:
        assert_allclose(found[name], expected[name], 1e-10, 1e-12, err_msg=name)
