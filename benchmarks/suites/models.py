"""Ridge selection, robust fits and the scikit-learn estimators, all from NumPy arrays."""

import functools

import numpy as np

import jaxlsq
from benchmarks import contestants, problems
from benchmarks.harness import Bench, Contestant, Role
from benchmarks.problems import Problem, Shape

RIDGE_CV, ROBUST, ESTIMATOR = "jaxlsq ridge_cv", "jaxlsq fit_robust", "jaxlsq LinearRegression"
PENALTIES = np.geomspace(1e-3, 1e4, 50)
# Two penalties on a flat stretch of the path can tie to rounding; their fits differ by under this.
RIDGE_TOLERANCE = 1e-5
# statsmodels stops on the change in its loss, which leaves about this much in the coefficients.
ROBUST_TOLERANCE = 1e-5


def run(bench: Bench) -> None:
    def report(name, shape, entrants, target, **options):
        race = bench.race(f"{name.split()[-1]} {shape}", "float64", entrants, **options)
        bench.figure(f"Speed-up ({race.name})", race.speedup(name), at_least=target)

    if "float64" not in bench.settings.dtypes:
        return
    ridge = {Shape(2000, 100, 8): 30, Shape(1, 20_000, 200): 5}
    plain = {Shape(1, 100, 4): 1, Shape(1, 200_000, 128): 3}
    count = 1 if bench.settings.quick else None
    for shape, target in list(ridge.items())[:count]:
        report(RIDGE_CV, shape, _ridge_cv(bench, shape), target, tolerance=RIDGE_TOLERANCE)
    shape = Shape(5000, 200, 5)
    report(ROBUST, shape, _robust(bench, shape), 20, tolerance=ROBUST_TOLERANCE)
    for shape, target in list(plain.items())[:count]:
        report(ESTIMATOR, shape, _estimators(bench, shape), target)


def _with_ones(X):
    return np.concatenate([np.ones_like(X[..., :1]), X], -1)


def _ridge_cv(bench, shape):
    X, y, _ = problems.plain(bench.rng(), shape, "float64")
    U, s, Vt = np.linalg.svd(X - X.mean(1, keepdims=True), full_matrices=False)
    centred = (y - y.mean(1, keepdims=True))[..., None]
    kept, c = s[..., None] ** 2 / (s[..., None] ** 2 + PENALTIES), U.mT @ centred
    errors = (centred - U @ (kept * c)) / (1 - 1 / shape.n - U**2 @ kept)
    best = np.square(errors).sum(1).argmin(-1)
    coef = (Vt.mT @ (kept * c / s[..., None]))[np.arange(shape.batch), :, best]

    ours = functools.partial(jaxlsq.ridge_cv, penalties=PENALTIES)
    yield Contestant(RIDGE_CV, Role.OURS, ours, (X, y), coef, answer=lambda path: path.fit.coef)
    problem = Problem(X, y, coef)
    yield contestants.looped("scikit-learn RidgeCV", _sklearn_ridge_cv, problem, needs="sklearn")


def _sklearn_ridge_cv(X, y):
    from sklearn.linear_model import RidgeCV

    return RidgeCV(PENALTIES).fit(X, y).coef_


def _robust(bench, shape):
    rng = bench.rng()
    X, y, _ = problems.plain(rng, shape, "float64")
    y += 10 * (rng.random(y.shape) < 0.1) * rng.standard_normal(y.shape)
    params = _huber(_with_ones(X), y)
    yield Contestant(
        ROBUST, Role.OURS, jaxlsq.fit_robust, (X, y), params, answer=lambda f: f.params
    )
    problem = Problem(_with_ones(X), y, params)
    yield contestants.looped("statsmodels RLM", _statsmodels_rlm, problem, needs="statsmodels")


def _huber(X, y, steps=30):
    params = problems.by_gram(X, y)
    for _ in range(steps):
        sizes = np.abs(y - (X @ params[..., None])[..., 0])
        threshold = 1.345 * np.median(sizes, -1, keepdims=True) / 0.6744897501960817
        root = np.sqrt(threshold / np.maximum(sizes, threshold))
        params = problems.by_gram(X * root[..., None], y * root)
    return params


def _statsmodels_rlm(X, y):
    from statsmodels.robust.robust_linear_model import RLM

    return RLM(y, X).fit().params


def _estimators(bench, shape):
    (X,), (y,), _ = problems.plain(bench.rng(), shape, "float64")
    coef = problems.by_gram(_with_ones(X), y)[None, 1:]
    entrant = functools.partial(Contestant, arguments=(X, y), expected=coef, needs="sklearn")
    yield entrant(ESTIMATOR, Role.OURS, _our_estimator)
    yield entrant("scikit-learn LinearRegression", Role.SAFE, _sklearn_estimator)


def _our_estimator(X, y):
    from jaxlsq.sklearn import LinearRegression

    return LinearRegression().fit(X, y).coef_[None]


def _sklearn_estimator(X, y):
    from sklearn.linear_model import LinearRegression

    return LinearRegression().fit(X, y).coef_[None]
