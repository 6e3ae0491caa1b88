"""Exact answers under side conditions, found by trying every active set in rational arithmetic."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

_exact = np.vectorize(Fraction, otypes=[object])


class Optimum(NamedTuple):
    coef: np.ndarray
    intercept: float
    objective: float


def optimum(
    X: np.ndarray,
    y: np.ndarray,
    *,
    intercept: bool = False,
    ridge: float | np.ndarray = 0.0,
    lasso: float | np.ndarray = 0.0,
    bounds: tuple = (-np.inf, np.inf),
    constraints: tuple | None = None,
) -> Optimum | None:
    """The best of the feasible minima of all faces; None if there is none."""
    p = X.shape[1]
    X, y = _exact(X.astype(float)), _exact(y.astype(float))
    x_mean, y_mean = X.sum(0) / len(y) * intercept, y.sum() / len(y) * intercept
    X, y = X - x_mean, y - y_mean
    ridge, lasso, lower, upper = (
        np.broadcast_to(a, p).astype(float) for a in (ridge, lasso, *bounds)
    )
    G, h, penalty = X.T @ X + np.diag(_exact(ridge)), X.T @ y, _exact(lasso)
    A, b = (np.zeros((0, p)), np.zeros(0)) if constraints is None else constraints
    A, b = (_exact(np.asarray(a, float)) for a in (A, b))

    best = None
    for face in itertools.product(*map(_places, lower, upper, lasso, strict=True)):
        values, signs = (np.array(part, object) for part in zip(*face, strict=True))
        free = signs != 0
        rows = np.block([[G[free][:, free], A.T[free]], [A[:, free], np.zeros((len(A),) * 2, int)]])
        right = np.append((h - G @ values - penalty * signs / 2)[free], b - A @ values)
        if (found := _some_solution(rows, right)) is None:
            continue
        values[free] = found[: free.sum()]
        if all(lower <= values) and all(values <= upper):
            objective = y @ y - 2 * h @ values + values @ G @ values + penalty @ abs(values)
            best = min(best or (objective, values), (objective, values), key=lambda pair: pair[0])
    if best is None:
        return None
    return Optimum(best[1].astype(float), float(y_mean - x_mean @ best[1]), float(best[0]))


def _places(lower: float, upper: float, lasso: float) -> Iterator[tuple[Fraction, int]]:
    """Where a coefficient may be: held at a value, or free with a sign."""
    edges = {lower, upper, *[0.0] * bool(lasso > 0 and lower < 0 < upper)} - {-np.inf, np.inf}
    yield from ((Fraction(edge), 0) for edge in sorted(edges))
    if lower < upper and (upper > 0 or lasso == 0):
        yield Fraction(0), 1
    if lower < upper and lower < 0 < lasso:
        yield Fraction(0), -1


def _some_solution(rows: np.ndarray, right: np.ndarray) -> np.ndarray | None:
    """By Gauss and Jordan, with zeros for what is not determined."""
    M, pivots = np.column_stack([rows, right]), {}
    for j in range(len(rows)):
        i = next((i for i in range(len(rows)) if i not in pivots and M[i, j]), None)
        if i is not None:
            row, pivots[i] = M[i] / Fraction(M[i, j]), j
            M = M - np.outer(M[:, j], row)
            M[i] = row
    solution = np.zeros(len(rows), object)
    solution[list(pivots.values())] = M[list(pivots), -1]
    return None if any(M[i, -1] for i in range(len(rows)) if i not in pivots) else solution
