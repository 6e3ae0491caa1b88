"""A fit as one step of a larger float32 program, against the same program written by hand."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxlsq
from benchmarks.harness import Bench, Contestant, Role
from benchmarks.libraries import Jit
from benchmarks.problems import Shape

FIT = "jaxlsq fit"
JNP = "jnp.linalg.lstsq"
BY_HAND = "the n × n form by hand"
CUMSUM = "cumsum and solve"

HEAD, CLASSES, RIDGE = Shape(16, 25, 128), 5, 1.0
SERIES, TARGETS = Shape(8, 128, 16), 16
# The first put in Longstaff and Schwartz (2001), table 1, and its value by finite differences.
SPOT, STRIKE, RATE, VOLATILITY, VALUE = 36, 40, 0.06, 0.2, 4.478
DATES, PATHS = 50, 50_000


def run(bench: Bench) -> None:
    if bench.settings.shapes:
        return
    race = bench.race(f"ridge head {HEAD}, {CLASSES} targets", "float32", _ridge_head(bench))
    bench.figure(f"Against {BY_HAND} ({race.name})", race.speedup(FIT, BY_HAND), at_least=0.67)

    race = bench.race(f"expanding ridge {SERIES}, {TARGETS} targets", "float32", _expanding(bench))
    bench.figure(f"Against {CUMSUM} ({race.name})", race.speedup(FIT, CUMSUM), at_least=0.67)

    # Sampling errs by 0.3%.
    race = bench.race("Longstaff-Schwartz", "float32", _american_put(bench), tolerance=0.02)
    bench.figure(f"Against {JNP} ({race.name})", race.speedup(FIT, JNP), at_least=1)


def _differentiated(name, role, solve, data, by_Y):
    """The value of ½‖coef‖² and its gradients. That in Y is checked."""
    both = jax.value_and_grad(lambda X, Y: jnp.sum(solve(X, Y) ** 2) / 2, (0, 1))
    return Contestant(name, role, both, data, by_Y, Jit, lambda out: out[1][1])


def _ridge_head(bench):
    rng = bench.rng()
    X = rng.standard_normal(HEAD, "float32")
    Y = rng.standard_normal((*HEAD[:2], CLASSES), "float32")
    K = X.astype(float) @ X.mT
    inverse = np.linalg.inv(K + RIDGE * np.eye(HEAD.n))
    expected = inverse @ K @ inverse @ Y

    def fit(X, Y):
        return jaxlsq.fit(X, Y, ridge=RIDGE, intercept=False).coef

    def by_hand(X, Y):
        return X.mT @ jnp.linalg.solve(X @ X.mT + RIDGE * jnp.eye(HEAD.n), Y)

    yield _differentiated(FIT, Role.OURS, fit, (X, Y), expected)
    yield _differentiated(BY_HAND, Role.UNGUARDED, by_hand, (X, Y), expected)


def _expanding(bench):
    rng = bench.rng()
    X = rng.standard_normal(SERIES, "float32")
    Y = rng.standard_normal((*SERIES[:2], TARGETS), "float32")

    def normal_equations(X, Y):
        gram, moment = ((X[..., None] * A[..., None, :]).cumsum(1) for A in (X, Y))
        return gram + RIDGE * np.eye(SERIES.p, dtype=X.dtype), moment

    gram, moment = normal_equations(X.astype(float), Y)
    pulls = np.linalg.solve(gram, np.linalg.solve(gram, moment))
    expected = (X[..., None] * pulls[:, ::-1].cumsum(1)[:, ::-1]).sum(-2)

    def fit(X, Y):
        return jaxlsq.fit_rolling(X, Y, ridge=RIDGE, intercept=False, min_obs=1, cov=None).coef

    def by_hand(X, Y):
        return jnp.linalg.solve(*normal_equations(X, Y))

    yield _differentiated(FIT, Role.OURS, fit, (X, Y), expected)
    yield _differentiated(CUMSUM, Role.UNGUARDED, by_hand, (X, Y), expected)


def _american_put(bench):
    """At each date, regress later payoffs on three raw powers of the price, where in the money."""
    moves = VOLATILITY / DATES**0.5 * bench.rng().standard_normal((DATES, PATHS))
    drift, discount = (RATE - VOLATILITY**2 / 2) / DATES, float(np.exp(-RATE / DATES))
    prices = np.float32(SPOT * np.exp(np.cumsum(drift + moves, 0)))

    def fit(X, y, weights):
        return jaxlsq.fit(X, y, weights=weights).predict(X)

    def by_jnp(X, y, weights):
        A = jnp.column_stack([jnp.ones_like(y), X])
        # The default cutoff grows with the rows, and would drop the higher powers.
        return A @ jnp.linalg.lstsq(A * weights[:, None], y * weights, rcond=1e-9)[0]

    def value_by(fitted):
        def step(later, price):
            later, now = discount * later, jnp.maximum(STRIKE - price, 0)
            powers = jnp.stack([price, price**2, price**3], -1)
            waiting = fitted(powers, later, jnp.sign(now))
            return jnp.where((now > 0) & (now > waiting), now, later), None

        def value(prices):
            last = jnp.maximum(STRIKE - prices[-1], 0)
            return discount * jax.lax.scan(step, last, prices[:-1], reverse=True)[0].mean()[None]

        return value

    yield Contestant(FIT, Role.OURS, value_by(fit), (prices,), np.array([VALUE]), Jit)
    yield Contestant(JNP, Role.SAFE, value_by(by_jnp), (prices,), np.array([VALUE]), Jit)
