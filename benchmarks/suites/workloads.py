"""Whole jobs: a full `fit`, gradients, many targets, a bootstrap, and wide ridge."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

import jaxlsq
from benchmarks import contestants, problems
from benchmarks.contestants import AUTO, LINEAX, lineax_qr
from benchmarks.harness import Bench, Contestant, Role
from benchmarks.libraries import Jax, Jit
from benchmarks.problems import MEDIUM, TINY, Problem, Shape

FIT = "jaxlsq fit"
PINV = "jnp.linalg.pinv(X) @ Y"
LOOP = "NumPy loop"
WEIGHTED = "vmap of weighted normal equations"

TARGETS = Shape(100_000, 300, 10)
BOOTSTRAP = Shape(10_000, 1600, 11)
WIDE = Shape(16, 25, 512)
WIDE_RIDGE = 1.0


def run(bench: Bench) -> None:
    dtype = bench.dtype()
    for shape in bench.shapes([TINY, MEDIUM], quick=[TINY]):
        race = bench.race(f"full fit {shape}", dtype, _full_fit(bench, shape, dtype))
        cost = race.seconds(FIT) / race.seconds(AUTO)
        bench.figure(f"Time over lstsq ({race.name})", cost, at_most=2)

        race = bench.race(f"gradient {shape}", dtype, _gradient(bench, shape, dtype))
        bench.figure(f"Against lineax ({race.name})", race.speedup(AUTO, LINEAX), at_least=3)
    if not bench.settings.shapes:
        _fixed_shapes(bench, dtype)


def _fixed_shapes(bench, dtype):
    race = bench.race(f"many targets {TARGETS}", dtype, _many_targets(bench, dtype))
    cost = race.seconds(AUTO) / race.seconds(PINV)
    bench.figure(f"Time over pinv(X) @ Y ({race.name})", cost, at_most=1.3)

    race = bench.race(f"targets with gaps {TARGETS}", dtype, _targets_with_gaps(bench, dtype))
    bench.figure(f"Against a NumPy loop ({race.name})", race.speedup(FIT, LOOP), at_least=30)

    race = bench.race(f"bootstrap {BOOTSTRAP}", dtype, _bootstrap(bench, dtype))
    bench.figure(f"Against vmap ({race.name})", race.speedup(FIT, WEIGHTED), at_least=5)
    copies = race.extra_bytes(FIT) / BOOTSTRAP.bytes(dtype)
    bench.figure(f"Copies of X per problem ({race.name})", copies, at_most=0.25, unit="")

    dtype = bench.dtype("float32")
    race = bench.race(f"wide ridge gradient {WIDE}", dtype, _wide_ridge(bench, dtype))
    bench.figure(f"Against lineax ({race.name})", race.speedup(FIT, LINEAX), at_least=10)


def _full_fit(bench, shape, dtype):
    """An intercept, weights, columns offset by up to 100, and a NaN in 5% of the rows."""
    rng = bench.rng()
    plain = problems.plain(rng, shape, dtype)
    yield contestants.ours(plain)

    offsets = rng.uniform(-100, 100, shape.p).astype(dtype)
    X, y = plain.X + offsets, plain.y + 10
    weights = rng.uniform(0.5, 2, y.shape).astype(dtype)
    gaps = rng.random(y.shape) < 0.05
    design = np.concatenate([np.ones((*y.shape, 1)), X - offsets.astype(np.float64)], axis=-1)
    root = np.sqrt(weights, dtype=np.float64) * ~gaps
    coef = problems.by_gram(root[..., None] * design, root * y)[:, 1:]
    X[*np.nonzero(gaps), rng.integers(shape.p, size=gaps.sum())] = np.nan

    def fit(X, y, weights):
        return jaxlsq.fit(X, y, weights=weights, missing="drop")

    yield Contestant(FIT, Role.OURS, fit, (X, y, weights), coef, Jax, contestants.coef_of)


def _differentiated(X, y, ridge=0.0):
    """A maker of contestants for the value of ½‖coef‖² and its gradient in X and y."""
    X64 = X.astype(np.float64)
    gram = X64.mT @ X64 + ridge * np.eye(X.shape[-1])
    coef = np.linalg.solve(gram, X64.mT @ y[..., None])
    v = np.linalg.solve(gram, coef)
    by_X = (y[..., None] - X64 @ coef) @ v.mT - (X64 @ v) @ coef.mT

    def contestant(name, role, solve, needs=None):
        function = jax.value_and_grad(lambda X, y: jnp.sum(solve(X, y) ** 2) / 2, argnums=(0, 1))
        return Contestant(name, role, function, (X, y), by_X, Jit, lambda out: out[1][0], needs)

    return contestant


def _gradient(bench, shape, dtype):
    X, y, _ = problems.plain(bench.rng(), shape, dtype)
    contestant = _differentiated(X, y)
    yield contestant(AUTO, Role.OURS, lambda X, y: jaxlsq.lstsq(X, y).coef)
    yield contestant(LINEAX, Role.SAFE, lineax_qr, needs="lineax")


def _wide_ridge(bench, dtype):
    rng = bench.rng()
    batch, n, p = WIDE
    X = rng.standard_normal(WIDE, dtype)
    contestant = _differentiated(X, problems.targets(rng, X), WIDE_RIDGE)

    def fit(X, y):
        return jaxlsq.fit(X, y, intercept=False, ridge=WIDE_RIDGE).coef

    def penalty(size):
        return jnp.broadcast_to(WIDE_RIDGE**0.5 * jnp.eye(size, dtype=dtype), (batch, size, size))

    def by_rows(X, y):
        return lineax_qr(jnp.concatenate([X, penalty(p)], axis=1), jnp.pad(y, [(0, 0), (0, p)]))

    def by_columns(X, y):
        return lineax_qr(jnp.concatenate([X, penalty(n)], axis=2), y)[:, :p]

    yield contestant(FIT, Role.OURS, fit)
    # The target is against the usual recipe, penalty rows under X. The other is shown because a
    # user who knows that ridge is also a least-norm problem can do much better with lineax.
    yield contestant(LINEAX, Role.SAFE, by_rows, needs="lineax")
    yield contestant(f"{LINEAX}, least-norm form", Role.SAFE, by_columns, needs="lineax")


def _one_design(rng, shape, dtype):
    """One X, and its targets as rows."""
    X = rng.standard_normal(shape[1:], dtype)
    return X, problems.targets(rng, np.broadcast_to(X, shape))


def _by_weighted_gram(X, y, weights):
    """The reference for one X under many weightings, from the products of its columns."""
    X, p = X.astype(np.float64), X.shape[1]
    products = (X[:, :, None] * X[:, None, :]).reshape(len(X), p * p)
    gram = (weights @ products).reshape(-1, p, p)
    return np.linalg.solve(gram, ((weights * y) @ X)[..., None])[..., 0]


def _coef_by_target(result):
    return result.coef.T


def _many_targets(bench, dtype):
    X, rows = _one_design(bench.rng(), TARGETS, dtype)
    data = X, np.ascontiguousarray(rows.T)
    coef = rows @ np.linalg.pinv(X.astype(np.float64)).T

    def by_pinv(X, Y):
        return jnp.linalg.pinv(X) @ Y

    yield Contestant(AUTO, Role.OURS, jaxlsq.lstsq, data, coef, Jax, _coef_by_target)
    yield Contestant(PINV, Role.SAFE, by_pinv, data, coef, Jit, operator.attrgetter("T"))


def _targets_with_gaps(bench, dtype):
    """A tenth of Y is NaN, so every target has its own rows."""
    rng = bench.rng()
    X, rows = _one_design(rng, TARGETS, dtype)
    present = rng.random(rows.shape) >= 0.1
    coef = _by_weighted_gram(X, rows, present)
    rows[~present] = np.nan

    def solve_one(X, y):
        kept = ~np.isnan(y)
        return np.linalg.lstsq(X[kept], y[kept])[0]

    fit = functools.partial(jaxlsq.fit, intercept=False, missing="drop")
    data = X, np.ascontiguousarray(rows.T)
    yield Contestant(FIT, Role.OURS, fit, data, coef, Jax, _coef_by_target)
    yield contestants.looped(LOOP, solve_one, Problem(np.broadcast_to(X, TARGETS), rows, coef))


def _bootstrap(bench, dtype):
    rng = bench.rng()
    X, (y,) = _one_design(rng, BOOTSTRAP._replace(batch=1), dtype)
    weights = rng.poisson(1, BOOTSTRAP[:2]).astype(dtype)
    data, coef = (X, y, weights), _by_weighted_gram(X, y, weights)

    def fit(X, y, weights):
        return jaxlsq.fit(X, y, weights=weights, intercept=False)

    @functools.partial(jax.vmap, in_axes=(None, None, 0))
    def normal_equations(X, y, weights):
        return jnp.linalg.solve((X.T * weights) @ X, (weights * y) @ X)

    yield Contestant(FIT, Role.OURS, fit, data, coef, Jax, contestants.coef_of)
    yield Contestant(WEIGHTED, Role.UNGUARDED, normal_equations, data, coef, Jit)
