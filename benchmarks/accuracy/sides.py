"""Seeded problems with side conditions, judged against the best of all their active sets."""

import functools
import warnings
from typing import NamedTuple

import numpy as np

import jaxlsq
from jaxlsq import Status

from .active_sets import optimum
from .problems import conditioned
from .promise import Verdict

# Small integers leave nothing but rounding, and this is far above it.
INTEGER_TOLERANCE = 1e-11
# How far a constraint may be from holding, in eps of its terms.
CONSTRAINT_ERROR = 256


class Case(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    intercept: bool
    options: dict


def ill_conditioned(seed, dtype):
    """Full rank, with a condition number up to eps^−¾, and columns on scales eight orders apart."""
    rng = np.random.default_rng(seed)
    p, options = rng.integers(2, 5), {}
    n, cond = rng.integers(p + 2, 30), float(np.finfo(dtype).eps) ** -rng.uniform(0, 0.75)
    scales = 10 ** (rng.uniform(-4, 4, p) * rng.integers(2))
    X, coef = conditioned(rng, n, p, cond) * scales, rng.normal(size=p) / scales
    if rng.random() < 0.5:  # With no noise, these lie just on their bounds.
        coef = abs(coef) * (rng.random(p) < 0.7)
    y = X @ coef + rng.choice([0, 1e-12, 1e-6, 1e-2, 1]) * rng.normal(size=n)
    lower, upper = -rng.random(p) / scales * rng.integers(2), rng.random(p) / scales
    if rng.random() < 0.7:
        options["bounds"] = lower, upper + rng.choice([0, np.inf])
    if rng.random() < 0.4:
        options["lasso"] = 10 ** rng.uniform(-14, 0) * scales
    if rng.random() < 0.4 or not options:
        A = rng.normal(size=(rng.integers(1, p), p)) * scales ** rng.integers(2)
        options["constraints"] = A, A @ (0.9 * np.clip(coef, lower, upper) + 0.01 / scales)
    if rng.random() < 0.1:
        options["ridge"] = 10 ** rng.uniform(-20, 0) * scales**2

    def rounded(a):
        return tuple(map(rounded, a)) if isinstance(a, tuple) else a.astype(dtype)

    return Case(*rounded((X, y)), rng.random() < 0.5, {k: rounded(a) for k, a in options.items()})


def mismatched(seed):
    """Well-conditioned columns on scales twenty orders apart, which the conditions ignore."""
    rng = np.random.default_rng(seed)
    p = rng.integers(2, 5)
    X = rng.normal(size=(20, p))
    y, X = X @ rng.normal(size=p) + rng.normal(size=20), X * 10 ** rng.uniform(-10, 10, p)
    options = {"bounds": (-rng.random(p) * rng.integers(2), rng.choice([0.6, 1, np.inf], p))}
    if rng.random() < 0.8:
        m = rng.integers(1, p)
        A = np.ones((1, p)) if rng.random() < 0.5 else rng.normal(size=(m, p))
        options["constraints"] = A, np.ones(1) if np.all(A == 1) else A @ rng.uniform(0, 0.6, p)
    if rng.random() < 0.3:
        options["lasso"] = 10 ** rng.uniform(-3, 3)
    return Case(X, y, rng.random() < 0.5, options)


def tied(seed):
    """Small integers: wide or collinear, full of ties, with constraints that repeat or clash."""
    rng = np.random.default_rng(seed)
    p, n, options = rng.integers(1, 5), rng.integers(1, 7), {}
    X, y = rng.integers(-1, 3, (n, p)) * 1.0, rng.integers(-3, 4, n) * 1.0
    if rng.random() < 0.3:
        y = X @ rng.integers(0, 2, p)
    if rng.random() < 0.3:
        X[:, -1] = X[:, 0]
    lower = rng.choice([-np.inf, -1, 0, 0, 0, 1], p)
    upper = np.nan_to_num(lower, neginf=0) + rng.choice([0, 1, 1, 2, np.inf, np.inf], p)
    if rng.random() < 0.7:
        options["bounds"] = lower, upper
    if rng.random() < 0.5:
        options["lasso"] = rng.choice([0.0, 1, 2, 2, 4], rng.choice([1, p]))
    if rng.random() < 0.5 or not options:
        A = rng.integers(-1, 2, (rng.integers(1, 4), p)) * 1.0
        clash = (rng.random() < 0.2) * rng.integers(-1, 2, len(A))
        options["constraints"] = A, A @ np.clip(rng.integers(0, 2, p), lower, upper) + clash
    if rng.random() < 0.15:
        options["ridge"] = rng.choice([0.0, 1], p)
    return Case(X, y, rng.random() < 0.5, options)


KINDS = {
    "float64": functools.partial(ill_conditioned, dtype=np.float64),
    "float32": functools.partial(ill_conditioned, dtype=np.float32),
    "units": mismatched,
    "ties": tied,
}


def judge(kind, seed, methods=("auto", "qr")):
    """A `Verdict` for each method."""
    X, y, intercept, options = case = KINDS[kind](seed)
    best = optimum(X, y, intercept=intercept, **options)
    with warnings.catch_warnings(action="ignore", category=jaxlsq.FitWarning):
        fits = [jaxlsq.fit(X, y, intercept=intercept, method=m, **options) for m in methods]
    return [verdict(case, best, f, by_objective=kind == "ties") for f in fits]


def verdict(case, best, f, *, by_objective):
    status, eps = Status(int(f.status)), float(np.finfo(case.X.dtype).eps)
    if best is None:
        return Verdict(
            status, fault=None if status == Status.INFEASIBLE else "infeasibility missed"
        )
    if status > (Status.RANK_DEFICIENT if by_objective else Status.OK):
        return Verdict(status, fault="needless flag")

    X, y, coef = (np.asarray(a, float) for a in (case.X, case.y, f.coef))
    ridge, lasso = (case.options.get(name, 0.0) + 0 * coef for name in ("ridge", "lasso"))
    lower, upper = case.options.get("bounds", (-np.inf, np.inf))
    A, b = case.options.get("constraints", (0 * coef, 0))
    terms = abs(A) @ abs(coef) + abs(b) + by_objective
    errors = {
        "bounds": (np.any((coef < lower) | (coef > upper)), 0),
        "constraints": (np.max(abs(A @ coef - b) / (terms + (terms == 0))), CONSTRAINT_ERROR * eps),
    }
    if by_objective:
        rss = np.square(y - X @ coef - f.intercept).sum()
        objective = rss + ridge @ coef**2 + lasso @ abs(coef)
        errors["objective"] = abs(objective - best.objective) + abs(f.rss - rss), INTEGER_TOLERANCE
        if status == Status.OK:  # Then there is no other optimum.
            errors["coefficients"] = abs(coef - best.coef).max(), INTEGER_TOLERANCE
    else:
        columns = np.vstack([X - X.mean(0) * case.intercept, np.diag(np.sqrt(ridge))])
        lengths, norm = np.linalg.norm(columns, axis=0), np.linalg.norm
        cond, residual = np.linalg.cond(columns / lengths), norm(y - X @ best.coef - best.intercept)
        allowed = (1000 + 10 * cond) * norm(lengths * best.coef) + 10 * cond**2 * residual
        # Rounding A and b moves the answer too, by the least change that makes up for it.
        free = (best.coef > lower) & (best.coef < upper) & ((best.coef != 0) | (lasso == 0))
        inverse = np.linalg.pinv(np.atleast_2d(A)[:, free] / lengths[free], rtol=1e-30)
        allowed += 10 * norm(abs(inverse) @ np.atleast_1d(terms))
        errors["coefficients"] = norm(lengths * (coef - best.coef)), eps * allowed

    with np.errstate(all="ignore"):
        shares = {name: np.divide(e, limit) if e else 0.0 for name, (e, limit) in errors.items()}
    broken = [name for name, share in shares.items() if not share <= 1]
    return Verdict(status, max(shares.values()), f"wrong {broken[0]}" if broken else None, True)
