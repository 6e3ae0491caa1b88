"""The route never matters: the same rows and options give the same fields, however they come.

Every route takes the same problems, easy and hard, and each field is compared with a reference
worked out in multiple precision. The reference is itself compared with statsmodels.
"""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.stats
from statsmodels.regression.linear_model import WLS

import jaxlsq
from benchmarks.accuracy import exact
from jaxlsq import Status
from tests.placement import DEVICES, compile_tiles, on_several_devices

N, P = 24, 4
WIDE = (10, 40)
MIN_OBS = 3
EPS = np.finfo(float).eps
FIELDS = (
    *("status", "rank", "nobs", "cond", "params", "stderr", "pvalues"),
    *("rss", "r2", "sigma", "df_resid", "aic"),
)


class Problems(NamedTuple):
    """A batch. `arrays` holds the weights `[batch, n]` and the ridge `[batch, p]`, if any."""

    names: list[str]
    X: np.ndarray
    y: np.ndarray
    arrays: dict[str, np.ndarray]
    intercept: bool

    @property
    def options(self):
        return {"intercept": self.intercept, "missing": "drop", "min_obs": MIN_OBS}


def new_rows(p):
    return np.random.default_rng(1).normal(size=(3, p))


def tall_problems():
    """X, y and the weights of each problem, by name."""
    rng, problems = np.random.default_rng(0), {}

    def add(name, cond=1.0):
        rotation = np.linalg.qr(rng.normal(size=(P, P))).Q
        X = rng.normal(size=(N, P)) * np.geomspace(1, 1 / cond, P) @ rotation
        y = 1 + X @ rng.normal(size=P) + rng.normal(size=N)
        problems[name] = X, y, rng.uniform(0.5, 2, N)
        return problems[name]

    add("well conditioned")
    add("needs a Newton step", cond=1e3)
    add("needs QR", cond=1e9)
    X, y, weights = add("a column far from 0")
    X[:, 1] += 1e6
    X, y, weights = add("a repeated column")
    X[:, 3] = X[:, 1]
    X, y, weights = add("a constant column")
    X[:, 2] = 0.7
    X, y, weights = add("gaps in X and y")
    X[0, 1] = X[9, 3] = y[9] = y[10] = y[-1] = np.nan
    X, y, weights = add("gaps, and needs QR", cond=1e9)
    X[0, 1] = y[5] = np.nan
    X, y, weights = add("zero weights")
    weights[:7], X[1], y[2] = 0, 100, np.nan
    X, y, weights = add("infinity in X")
    X[-2, 0] = np.inf
    X, y, weights = add("infinity in y")
    y[3] = -np.inf
    X, y, weights = add("no rows to spare")
    y[P + 1 :] = np.nan
    X, y, weights = add("fewer rows than columns")
    y[MIN_OBS:] = np.nan
    X, y, weights = add("too few rows")
    y[MIN_OBS - 1 :] = np.nan
    return problems


def wide_problems():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3, *WIDE)), rng.normal(size=(3, WIDE[0]))
    y[1, 4], X[2, 0, 0] = np.nan, np.inf
    ridge = np.full((3, WIDE[1]), 5.0)
    return Problems(["wide", "wide with a gap", "wide with infinity"], X, y, {"ridge": ridge}, True)


@functools.cache
def problems_of(model):
    """`model` is "wide", or the options among "intercept", "weights" and "ridge" that are given."""
    if model == "wide":
        return wide_problems()
    named = tall_problems()
    names, (X, y, weights) = list(named), map(np.stack, zip(*named.values(), strict=True))
    arrays = {"weights": weights} if "weights" in model else {}
    if "ridge" in model:
        # Penalties are data, so one program takes each problem both with and without them.
        names += [f"{name}, with ridge" for name in named]
        X, y, arrays = jax.tree.map(lambda a: np.concatenate([a, a]), (X, y, arrays))
        arrays["ridge"] = np.repeat([np.zeros(P), np.linspace(0.5, 2, P)], len(named), axis=0)
    return Problems(names, X, y, arrays, "intercept" in model)


# The reference.


def reference(X, y, intercept, weights=None, ridge=None):
    """Each field of one problem as `(value, allowed error)`, with NaN for what is undefined."""
    n, p = X.shape
    weights = np.ones(n) if weights is None else weights
    ridge = np.zeros(p) if ridge is None else ridge
    counts = (weights > 0) & ~np.isnan(y) & ~np.isnan(X).any(1)
    X, y, weights, nobs = X[counts], y[counts], weights[counts], counts.sum()
    invalid = np.isinf(X).any() or np.isinf(y).any()
    if invalid or nobs < MIN_OBS:
        status = Status.INVALID_DATA if invalid else Status.TOO_FEW_ROWS
        failed = dict.fromkeys([*FIELDS, "predictions"], (np.nan, 0))
        return failed | {"status": (status, 0), "rank": (0, 0), "nobs": (nobs, 0)}

    def design(X):
        return np.column_stack([np.ones(len(X)), X]) if intercept else X

    params, variances, rank, used, rss, tss = in_high_precision(
        design(X), y, weights, ridge, intercept
    )
    full, df = rank == len(params), nobs - used
    sigma = np.sqrt(rss / df) if df > 0 else np.nan
    stderr = sigma * np.sqrt(variances)
    aic = np.nan
    if df > 0:
        aic = nobs * np.log(2 * np.pi * np.e * rss / nobs) - np.log(weights).sum() + 2 * used
    # A penalised estimate is biased, so it has no tests.
    pvalues = np.nan if ridge.any() else 2 * scipy.stats.t.sf(abs(params / stderr), df)

    answer = exact.solve(X, y, intercept=intercept, weights=weights, ridge=ridge)
    slack = promised_error(answer, intercept)
    # The manual's figures for statistics: 1e-9, what QR loses, and what Cholesky's factor may.
    cond = answer.cond
    share = 1e-9 + 10 * cond * EPS + min(cond**2 * EPS, np.sqrt(EPS))
    new = design(new_rows(p))
    return {
        "status": (Status.OK if full else Status.RANK_DEFICIENT, 0),
        "rank": (rank, 0),
        "nobs": (nobs, 0),
        "cond": (cond if full else np.inf, 0),
        "params": (params, slack),
        "predictions": (new @ params, abs(new) @ slack),
        "stderr": (stderr, share * stderr + slack * (stderr < slack)),
        # The logarithm of a tail changes at most df + 1 times as fast as that of t.
        "pvalues": (pvalues, (df + 1) * share * pvalues),
        "rss": (rss, share * rss + answer.allowance(EPS) ** 2 * (df == 0)),
        "r2": (1 - rss / tss, share),
        "sigma": (sigma, share * sigma),
        "df_resid": (df, share * nobs * ridge.any()),
        "aic": (aic, share * nobs),
    }


def in_high_precision(A, y, weights, ridge, intercept):
    """The parameters, their variances over σ², the rank, the hat matrix's trace, rss and tss.

    A further penalty δ, far too small to show in a float, picks the coefficients of least norm. It
    leaves about 1/δ on the diagonal of the inverse for each parameter that is not identified.
    """
    with mp.workdps(200):
        delta, precise = mp.mpf(10) ** -70, np.vectorize(mp.mpf, otypes=[object])
        A, y, weights = precise(A), precise(y), precise(weights)
        lead = [0] * intercept
        gram = A.T * weights @ A
        penalised = gram + np.diag([*lead, *precise(ridge)])
        nudged = penalised + np.diag(lead + [delta] * len(ridge))
        inverse = np.array(mp.inverse(mp.matrix(nudged.tolist())).tolist())
        influence = inverse @ A.T * weights
        params = influence @ y
        variances = (influence**2 / weights).sum(1).astype(float)
        variances[inverse.diagonal() > mp.sqrt(1 / delta)] = np.nan
        mean = weights @ y / weights.sum() if intercept else 0
        return (
            params.astype(float),
            variances,
            round(float((inverse * penalised).sum())),
            float((inverse * gram).sum()),
            float(weights @ (y - A @ params) ** 2),
            float(weights @ (y - mean) ** 2),
        )


def promised_error(answer, intercept):
    """What "right or flagged" allows each parameter, in its own units."""
    allowed = answer.allowance(EPS)
    slopes = allowed / np.where(answer.lengths > 0, answer.lengths, 1)
    if not intercept:
        return slopes
    terms = abs(answer.intercept) + abs(answer.means) @ abs(answer.coef)
    level = 1000 * EPS * terms + allowed / np.sqrt(answer.weight)
    return np.append(level + abs(answer.means) @ slopes, slopes)


@functools.cache
def references(model):
    _, X, y, arrays, intercept = problems_of(model)
    return [reference(X[i], y[i], intercept, **pick(arrays, i)) for i in range(len(X))]


def differences(actual, expected):
    """A line for each field of one problem that is not as the reference has it."""
    p = len(actual["params"])
    for field, (value, allowed) in expected.items():
        found = actual[field]
        with np.errstate(invalid="ignore"):
            close = abs(found - value) <= allowed
            if field == "cond":
                close = value / np.sqrt(p) <= found <= value * np.sqrt(p)
        if not np.all(close | np.isnan(found) & np.isnan(value)):
            yield f"{field} is {found}, not {value}"


# The routes. Each returns every field, with the problems on the first axis.


def pick(arrays, index):
    return {name: array[index] for name, array in arrays.items()}


def read(f):
    predictions = f.predict(new_rows(f.coef.shape[-1]))
    return {field: getattr(f, field) for field in FIELDS} | {"predictions": predictions}


def alone(problems):
    _, X, y, arrays, _ = problems
    fits = [jaxlsq.fit(X[i], y[i], **pick(arrays, i), **problems.options) for i in range(len(X))]
    return jax.tree.map(lambda *fields: np.stack(fields), *map(read, fits))


def batch(problems, transform=lambda function: function):
    def fit(X, y, arrays):
        return read(jaxlsq.fit(X, y, **arrays, **problems.options))

    return transform(fit)(problems.X, problems.y, problems.arrays)


def tiles(problems):
    """The last copy of the problems, in a batch long enough for the kernels that work across it."""
    count = len(problems.X)
    index = np.tile(np.arange(count), 1000 // count)
    X, y, arrays = problems.X[index], problems.y[index], pick(problems.arrays, index)
    return pick(batch(problems._replace(X=X, y=y, arrays=arrays)), slice(-count, None))


def eagerly(function):
    return lambda *arguments: function(*jax.tree.map(jnp.asarray, arguments))


def targets(problems):
    """Each y is the second target, after one with other gaps."""
    other = np.cos(np.arange(problems.y.size)).reshape(problems.y.shape)
    other[:, 1::5] = np.nan
    Y = np.stack([other, problems.y], axis=-1)
    return read(jaxlsq.fit(problems.X, Y, **problems.arrays, **problems.options)[:, 1])


def with_rows(function, problems):
    """X, y and the other arrays, with `function` applied to those that have rows."""
    arrays = {k: a if k == "ridge" else function(a) for k, a in problems.arrays.items()}
    return function(problems.X), function(problems.y), arrays


def groups(problems, transform=lambda function: function):
    count, n = problems.y.shape
    order = np.random.default_rng(0).permutation(count * n)

    def fit(labels, X, y, arrays):
        return read(jaxlsq.fit_groups(X, y, labels, num_groups=count, **arrays, **problems.options))

    return transform(fit)(order // n, *with_rows(lambda a: np.concatenate(a)[order], problems))


def windows(problems, transform=lambda function: function):
    """Each problem is the last window of a series that starts with some rows of its neighbour."""
    n = problems.y.shape[1]

    def fit(X, y, arrays):
        return read(jaxlsq.fit_rolling(X, y, n, **arrays, **problems.options)[:, -1])

    def series(a):
        return np.concatenate([np.roll(a, 1, axis=0)[:, -7:], a], axis=1)

    return transform(fit)(*with_rows(series, problems))


def stream(problems):
    X, y, arrays = with_rows(lambda a: np.split(a, [1, 7], axis=1), problems)
    chunks = zip(X, y, *([arrays.pop("weights")] if "weights" in arrays else []), strict=True)
    return read(jaxlsq.fit_stream(chunks, **arrays, **problems.options))


def shards(problems):
    mesh = jax.make_mesh((DEVICES,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    by_rows = jax.NamedSharding(mesh, jax.P(None, "rows"))
    with jax.enable_x64():
        X, y, arrays = with_rows(lambda a: jax.device_put(a, by_rows), problems)
        f = jaxlsq.fit(X, y, **arrays, **problems.options)
        return jax.device_get(jax.jit(read)(f))


ON_NUMPY = {route.__name__: route for route in (alone, batch, targets, groups, windows, stream)}
ON_JAX = {
    "eager": functools.partial(batch, transform=eagerly),
    "jit": functools.partial(batch, transform=jax.jit),
    "vmap": functools.partial(batch, transform=lambda function: jax.jit(jax.vmap(function))),
    "groups-jit": functools.partial(groups, transform=jax.jit),
    "windows-jit": functools.partial(windows, transform=jax.jit),
}
ROUTES = (
    ON_NUMPY | ON_JAX | {"tiles": tiles, "shards": functools.partial(on_several_devices, shards)}
)
EVERYTHING = "intercept+weights+ridge"
MODELS = ["bare", "intercept", "intercept+weights", "ridge", EVERYTHING, "wide"]
# Each of these is a compilation, so they share the models out.
COMPILED = [
    ("tiles", "intercept"),
    ("eager", "bare"),
    ("jit", EVERYTHING),
    ("vmap", "intercept"),
    ("groups-jit", EVERYTHING),
    ("windows-jit", EVERYTHING),
    ("shards", EVERYTHING),
    ("tiles", "wide"),
    ("jit", "wide"),
]
CASES = [(route, model) for route in ON_NUMPY for model in MODELS] + COMPILED


@pytest.mark.parametrize(("route", "model"), CASES)
def test_every_route_gives_every_field(route, model, monkeypatch):
    problems = problems_of(model)
    if route == "tiles":
        compile_tiles(monkeypatch)
    with (
        jax.enable_x64(route in ON_JAX),
        warnings.catch_warnings(action="ignore", category=jaxlsq.FitWarning),
    ):
        fields = jax.device_get(ROUTES[route](problems))
    wrong = [
        f"{name}: {difference}"
        for i, (name, expected) in enumerate(zip(problems.names, references(model), strict=True))
        for difference in differences(pick(fields, i), expected)
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_reference_agrees_with_statsmodels(intercept):
    X, y, weights = tall_problems()["well conditioned"]
    f = WLS(y, np.column_stack([np.ones(N), X]) if intercept else X, weights).fit()
    ours = reference(X, y, intercept, weights)
    theirs = {"params": f.params, "stderr": f.bse, "pvalues": f.pvalues, "rss": f.ssr}
    theirs |= {"r2": f.rsquared, "sigma": np.sqrt(f.scale), "df_resid": f.df_resid, "aic": f.aic}
    for field, value in theirs.items():
        np.testing.assert_allclose(ours[field][0], value, rtol=1e-11, err_msg=field)


def test_a_wrong_or_undefined_field_is_noticed():
    expected = references("intercept")[0]
    right = {field: np.asarray(value, float) for field, (value, _) in expected.items()}
    assert not list(differences(right, expected))
    for field, value in right.items():
        slip = 3 * value if field == "cond" else 1e-6
        for wrong in (value + slip, value * np.nan):
            assert len(list(differences(right | {field: wrong}, expected))) == 1, field
