"""The route never matters to derivatives either: of any field, and beside problems that fail.

Reverse mode on each compiled route is compared with differences of the float64 NumPy route, which
`test_routes` holds to a reference in multiple precision.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlsq

pytestmark = pytest.mark.filterwarnings("ignore::jaxlsq.FitWarning")

N, P = 16, 3
FILL = np.finfo(float).max
OPTIONS = {"missing": "drop", "min_obs": 3}
ESTIMATES = ("params", "rss", "r2", "stderr", "aic")
STATISTICS = ("adjusted_r2", "sigma", "df_resid", "covariance", "tvalues", "pvalues", "fvalue")
DIAGNOSTICS = ("fitted", "residuals", "leverage", "studentised", "cooks_distance", "vif")


def problems():
    """By name: the inputs of each problem, and the size of a change that is modest for its X."""
    rng, named = np.random.default_rng(0), {}

    def add(name, cond=1.0, ridge=0.0):
        rotation = np.linalg.qr(rng.normal(size=(P, P))).Q
        X = rng.normal(size=(N, P)) * np.geomspace(1, 1 / cond, P) @ rotation
        y, weights = 1 + X @ rng.normal(size=P) + rng.normal(size=N), rng.uniform(0.5, 2, N)
        named[name] = {"X": X, "y": y, "weights": weights, "ridge": np.full(P, ridge)}, 1 / cond
        return X, y, weights

    add("well conditioned")
    add("with ridge", ridge=2.0)
    add("ill conditioned", cond=1e6)
    X, y, weights = add("a repeated column")
    X[:, 2] = X[:, 0]
    X, y, weights = add("gaps")
    X[0, 1] = y[5] = weights[7] = y[-1] = np.nan
    X, y, weights = add("zero weights")
    weights[:3], X[1], X[2], y[2] = 0, np.inf, FILL, FILL
    X, y, weights = add("infinity in X")
    X[-2, 0] = np.inf
    X, y, weights = add("infinity in y")
    y[3] = -np.inf
    X, y, weights = add("no rows to spare")
    y[P + 1 :] = np.nan
    X, y, weights = add("too few rows")
    y[2:] = np.nan
    inputs, sizes = zip(*named.values(), strict=True)
    return list(named), jax.tree.map(lambda *a: np.stack(a), *inputs), np.array(sizes)


NAMES, INPUTS, SIZES = problems()
COUNT = len(NAMES)
# All the problems predict these rows, so one that leaks NaN spoils the gradient for all.
INPUTS["new"] = np.append(np.random.default_rng(1).normal(size=(2, P)), np.full((1, P), np.nan), 0)
INPUTS["new"][:, 2] = INPUTS["new"][:, 0]


def directions():
    """A change in each input, which keeps each problem's rank and the rows that count."""
    rng = np.random.default_rng(2)
    moves = {name: rng.normal(size=a.shape) for name, a in INPUTS.items()}
    moves["X"] *= SIZES[:, None, None]
    for repeated in moves["X"][NAMES.index("a repeated column")], moves["new"]:
        repeated[:, 2] = repeated[:, 0]
    for name in "weights", "ridge":
        moves[name] *= np.nan_to_num(INPUTS[name])
    return moves


# The routes. Each gives its fields, with the problems on the first axis.


def read(f, new):
    """Between them, these use every array that a route gives a fit."""
    return {name: getattr(f, name) for name in ESTIMATES} | {"predict": f.predict(new)}


def batch(X, y, weights, ridge, new):
    """The statistics are the same code on every route, so only this one reads them all."""
    f = jaxlsq.fit(X, y, weights=weights, ridge=ridge, cov="HC1", method="qr", **OPTIONS)
    found = jaxlsq.diagnose(f, X, y, weights=weights)
    fields = read(f, new) | {name: getattr(f, name) for name in STATISTICS}
    fields |= {f"diagnosed {name}": getattr(found, name) for name in DIAGNOSTICS}
    fields |= {"serial correlation": found.serial_correlation.statistic}
    return fields | {"interval": f.predict_interval(new), "residuals": f.residuals(X, y)}


def groups(X, y, weights, ridge, new):
    order = np.random.default_rng(0).permutation(COUNT * N)
    X, y, weights = (a.reshape(COUNT * N, *a.shape[2:])[order] for a in (X, y, weights))
    f = jaxlsq.fit_groups(X, y, order // N, weights=weights, ridge=ridge, **OPTIONS)
    residuals = f.residuals(X, y, groups=order // N)[order.argsort()]
    return read(f, new) | {"own residuals": residuals.reshape(COUNT, N)}


def windows(X, y, weights, ridge, new):
    """Windows that hold the end of one block and the start of the next, and all the predictions."""
    f = jaxlsq.fit_rolling(X, y, N - 4, weights=weights, ridge=ridge, **OPTIONS)
    # Until a window has rows to spare, any change in X changes its rank or leaves it exact.
    return read(f[:, -2], new) | {"ahead": f.residuals(X, y, lag=1)[:, 9:]}


def robust(X, y, weights, ridge, new):
    f = jaxlsq.fit_robust(X, y, weights=weights, tol=1e-13, **OPTIONS)
    fields = {name: getattr(f, name) for name in ("params", "stderr", "scale", "weights", "r2")}
    return fields | {"predict": f.predict(new), "own residuals": f.residuals(X, y)}


def weighted_sums(fields, shares):
    """`[fields, problems]`: a random combination of the entries that are defined."""
    xp = jnp if isinstance(fields["stderr"], jax.Array) else np
    terms = (
        xp.where(share != 0, fields[name], 0) * share for name, share in sorted(shares.items())
    )
    return xp.stack([term.reshape(COUNT, -1).sum(1) for term in terms])


def differences(function, at, move, step):
    """The derivative of `function` along `move`, to the fourth order."""
    near, far = (function(at + k * step * move) - function(at - k * step * move) for k in (1, 2))
    return (8 * near - far) / (12 * step)


def gradients(route, shares):
    """By input, `[fields, *shape]`. One program serves all the fields, with zeros for the rest."""
    gradient = jax.jit(jax.grad(lambda given, shares: weighted_sums(route(**given), shares).sum()))
    each = [
        gradient(INPUTS, {name: share * (name == field) for name, share in shares.items()})
        for field in shares
    ]
    return jax.tree.map(lambda *a: np.stack(a), *each)


def random_shares(route, left_out=()):
    """Weights for the entries of each field, scaled so that each problem counts alike."""
    rng, shares = np.random.default_rng(3), {}
    for name, values in sorted(route(**INPUTS).items()):
        defined = abs(values) < np.sqrt(FILL)
        defined[[NAMES.index(problem) for problem in left_out]] = False
        size = np.where(defined, abs(values), 0).reshape(COUNT, -1).max(1, initial=1)
        shares[name] = (rng.uniform(1, 2, values.shape).T * defined.T / size).T
    return shares


def wrong_gradients(route, shares, found, step=1e-4):
    """A line for each field, input and problem whose gradient is not what differences give."""
    for name, move in directions().items():

        def function(value, name=name):
            return weighted_sums(route(**INPUTS | {name: value}), shares)

        expected, actual = differences(function, INPUTS[name], move, step), found[name] * move
        if name == "new":
            expected, actual = expected.sum(1, keepdims=True), actual[:, None]
        actual = actual.reshape(*expected.shape, -1).sum(-1)
        # Differences keep κ·eps / step of a field, which is of size 1.
        allowed = 1e-7 + 10 * np.finfo(float).eps / step / (SIZES.min() if name == "new" else SIZES)
        for i, j in np.argwhere(~(abs(actual - expected) <= allowed * (1 + abs(expected)))):
            problem = "all" if name == "new" else NAMES[j]
            values = f"{actual[i, j]}, not {expected[i, j]}"
            yield f"{problem}: d {list(shares)[i]} / d {name} is {values}"
        if found[name][:, ~np.isfinite(INPUTS[name])].any():
            yield f"a gap in {name} has a gradient"
        failed = [NAMES.index("infinity in X"), NAMES.index("too few rows")]
        if name != "new" and found[name][:, failed[route is windows :]].any():
            yield f"a failed problem has a gradient in {name}"


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("route", [batch, groups, windows, robust])
def test_every_route_gives_the_gradient_of_every_field(route):
    # Below full rank a robust fit promises only the derivatives of its fitted values, and with no
    # rows to spare it sits at a corner of its median.
    left_out = ["a repeated column", "no rows to spare"] if route is robust else []
    shares = random_shares(route, left_out)
    found = gradients(route, shares)
    wrong = list(wrong_gradients(route, shares, found))
    assert not wrong, "\n".join(wrong)


def textbook_stderr(X, y, weights):
    A = jnp.column_stack([jnp.ones(len(y)), X]) * jnp.sqrt(weights)[:, None]
    (Q, R), b = jnp.linalg.qr(A), y * jnp.sqrt(weights)
    sigma = jnp.linalg.norm(b - Q @ (Q.T @ b)) / np.sqrt(len(y) - A.shape[1])
    return sigma * jnp.linalg.norm(jnp.linalg.inv(R)[1])


def test_sums_that_cancel_in_float32_keep_their_derivatives():
    """With noise of 1e-3, rss is a millionth of the sums, and a dense fit keeps 1e-4 of each."""
    (u, e), row = np.random.default_rng(0).normal(size=(2, 200)), np.arange(200)
    quiet = 1 + 2 * u + 1e-3 * e
    targets = {
        "noisy": e,
        "quiet": quiet,
        "quiet until a change": np.where(row < 60, quiet, 1e-3 * e - u),
    }

    def stderr(x, y, weights, index):
        return jaxlsq.fit_rolling(x, y, weights=weights).stderr[index, 1]

    ours, theirs = (jax.jit(jax.grad(f, (0, 1, 2))) for f in (stderr, textbook_stderr))
    for (name, y), last in itertools.product(targets.items(), (39, 199)):
        data, own = np.array([u, y, np.ones(200)], np.float32), row <= last
        found = np.array(ours(*data, last))
        with jax.enable_x64():
            expected = np.array(theirs(*data[:, own].astype(float)))
        errors = abs(found[:, own] - expected).max(1) / abs(expected).max(1)
        assert (errors < 1e-3).all() and not found[:, ~own].any(), (name, last, errors)


@pytest.mark.usefixtures("x64")
def test_hessian_of_a_standard_error_from_sums_beside_a_failed_group():
    x, y, weights = (INPUTS[name][0, :10].copy() for name in ("X", "y", "weights"))
    x, own = x[:, 0], np.arange(10) < 7
    y = np.where(own, 2 * x + 1e-5 * y, np.inf)

    def stderr(weights):
        return jaxlsq.fit_groups(x, y, own, weights=weights, method="qr").stderr[1, 1]

    expected = np.zeros((10, 10))
    expected[:7, :7] = jax.jit(jax.hessian(textbook_stderr, 2))(x[own], y[own], weights[own])
    found = jax.jit(jax.hessian(stderr))(weights)
    np.testing.assert_allclose(found, expected, atol=1e-8 * abs(expected).max(), equal_nan=False)


@pytest.mark.usefixtures("x64")
def test_a_penalty_or_a_weight_of_zero_has_its_one_sided_derivative():
    x, y = np.arange(1.0, 7), np.array([2.0, 4, 5, 9, 8, 20])
    clusters = jaxlsq.Cluster([0, 0, 1, 1, 2, 2], correction=False)

    # Every method has the same derivatives, and this one compiles soonest.
    fit = functools.partial(jaxlsq.fit, x, y, method="cholesky")

    def by_ridge(ridge):
        return fit(ridge=ridge).stderr[1]

    def by_weight(last, cov):
        weights = last * (x == 6) + (x < 6)
        return fit(weights=weights, cov=cov).stderr[1]

    def at_zero(function):
        return jax.jit(lambda: jax.jvp(function, (0.0,), (1.0,))[1])()

    np.testing.assert_allclose(at_zero(by_ridge), -0.0518, atol=5e-5)
    np.testing.assert_allclose(at_zero(lambda w: by_weight(w, "HC0")), 0.3665, atol=5e-5)
    expected = (by_weight(1e-7, clusters) - by_weight(0.0, clusters)) / 1e-7
    np.testing.assert_allclose(at_zero(lambda w: by_weight(w, clusters)), expected, rtol=1e-5)
