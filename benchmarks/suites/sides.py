"""Bounds, equality constraints and the lasso, from NumPy arrays."""

import functools

import numpy as np

import jaxlsq
from benchmarks import contestants, libraries
from benchmarks.harness import Bench, Contestant, Role
from benchmarks.problems import Problem
from benchmarks.scripts import lasso, regression, unmixing

OURS = "jaxlsq"
ONE, CONSTRAINTS = (2000, 200), 10
# The correlation of neighbouring columns in the harder of the single problems.
CORRELATION = 0.9
# Small and wide problems, which have no target. scikit-learn leaves about this error in a wide one.
OFF_TARGET = (
    ("non-negative", (1, 50, 6)),
    ("non-negative", (500, 50, 80)),
    ("lasso", (1, 100, 5000)),
)
WIDE_TOLERANCE = 1e-6


def run(bench: Bench) -> None:
    def report(case, entrants, target):
        race = bench.race(case, "float64", entrants)
        bench.figure(f"Speed-up ({race.name})", race.speedup(OURS), at_least=target)

    if "float64" not in bench.settings.dtypes:
        return
    report("non-negative 100000x50x6", _unmixing(), 20)
    report("lasso 5000x100x10", _lassos(), 20)
    for kind, (ours, name, peer, needs) in SINGLE.items():
        for columns, correlation in ("independent", 0), ("correlated", CORRELATION):
            entrants = _single(ours, name, peer, needs, correlation)
            report(f"{kind} 1x2000x200, {columns}", entrants, 1)
    for kind, shape in OFF_TARGET:
        case = f"{kind} {'x'.join(map(str, shape))}"
        bench.race(case, "float64", _looped(shape, *SINGLE[kind]), tolerance=WIDE_TOLERANCE)


def _nnls(X, y):
    from scipy.optimize import nnls

    return nnls(X, y)[0]


def _bvls(X, y):
    from scipy.optimize import lsq_linear

    return lsq_linear(X, y, (0, 1), method="bvls").x


def _equations():
    return np.random.default_rng(1).normal(size=(CONSTRAINTS, ONE[1])), np.ones(CONSTRAINTS)


def _gglse(X, y, A, b):
    from scipy.linalg import lapack

    work = int(lapack.dgglse_lwork(*X.shape, len(A))[0])
    return lapack.dgglse(X, A, y, b, lwork=work)[3]


def _non_negative(X, y):
    return jaxlsq.lstsq(X, y, bounds=(0, None)).coef


def _boxed(X, y):
    return jaxlsq.lstsq(X, y, bounds=(0, 1)).coef


def _constrained(X, y, A, b):
    return jaxlsq.lstsq(X, y, constraints=(A, b)).coef


_A, _B = _equations()
SINGLE = {
    "non-negative": (_non_negative, "SciPy nnls", _nnls, "scipy"),
    "bounded": (_boxed, "SciPy lsq_linear", _bvls, "scipy"),
    "constrained": (
        functools.partial(_constrained, A=_A, b=_B),
        "LAPACK gglse",
        functools.partial(_gglse, A=_A, b=_B),
        "scipy",
    ),
    "lasso": (lasso.our_lasso, "scikit-learn Lasso", lasso.their_lasso, "sklearn"),
}


def _by_qr(X, y, **options):
    """The answers to check against, where a loop of the peer would take too long."""
    return jaxlsq.fit(X, y, method="qr", cov=None, **options).coef


def _unmixing():
    spectra, pixels = unmixing.data()
    coef = _by_qr(spectra[None], pixels, intercept=False, bounds=(0, None))
    yield Contestant(OURS, Role.OURS, _non_negative, (spectra[None], pixels), coef)
    traced = (spectra[None], pixels), coef, libraries.Jit
    yield Contestant(f"{OURS} under jit", Role.OURS, _non_negative, *traced)
    problem = Problem(np.broadcast_to(spectra, (len(pixels), *spectra.shape)), pixels, coef)
    yield contestants.looped("SciPy nnls", _nnls, problem, needs="scipy")


def _lassos():
    X, y = regression(*lasso.SHAPE)
    coef = _by_qr(X, y, lasso=2 * X.shape[1] * lasso.ALPHA)
    yield Contestant(OURS, Role.OURS, lasso.our_lasso, (X, y), coef)
    problem = Problem(X, y, coef)
    yield contestants.looped("scikit-learn Lasso", lasso.their_lasso, problem, needs="sklearn")


def _single(ours, name, peer, needs, correlation):
    rng, (n, p) = np.random.default_rng(0), ONE
    gaps = abs(np.subtract.outer(np.arange(p), np.arange(p)))
    X = rng.standard_normal(ONE) @ np.linalg.cholesky(float(correlation) ** gaps).T
    y = X @ rng.standard_normal(p) + rng.standard_normal(n)
    # The two sides are checked against each other.
    entrant = functools.partial(Contestant, arguments=(X, y), expected=ours(X, y)[None])
    yield entrant(OURS, Role.OURS, ours, answer=np.atleast_2d)
    yield entrant(name, Role.SAFE, peer, answer=np.atleast_2d, needs=needs)


def _looped(shape, ours, name, peer, needs):
    rng = np.random.default_rng(0)
    X = abs(rng.standard_normal(shape))
    y = X[..., :5].sum(-1) + rng.standard_normal(shape[:-1])
    problem = Problem(X, y, ours(X, y))
    yield Contestant(OURS, Role.OURS, ours, (X, y), problem.coef)
    yield contestants.looped(name, peer, problem, needs=needs)
