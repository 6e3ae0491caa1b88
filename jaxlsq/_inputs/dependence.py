"""How an expression's value in one row depends on the other rows.

Nothing is known of a user's function, so it is tried on some of the rows, or in another order.
`evaluate(rows)` gives the expression on those rows alone, and `whole` is its value on them all.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .gaps import agree, as_matrix

type Evaluate = Callable[[np.ndarray], Any]


class Dependence(NamedTuple):
    looks_ahead: bool  # a row changes if later ones are left out, as with a lead or a rank
    relearns: bool  # a row gets another value in another frame, and not just a gap as with a lag


def _attempt(evaluate: Evaluate, rows: np.ndarray) -> np.ndarray | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            return as_matrix(evaluate(rows))
        except Exception:  # A function may refuse so few rows, which says nothing either way.
            return None


def follows_order(whole: np.ndarray, evaluate: Evaluate) -> bool:
    """Whether a row's value depends on which rows come before or after it."""
    rows = np.arange(len(whole))
    for order in (np.roll(rows, 1), np.random.default_rng(0).permutation(rows)):
        if (found := _attempt(evaluate, order)) is not None and not agree(
            whole, found, order
        ).all():
            return True
    return False


def dependence(whole: np.ndarray, evaluate: Evaluate, gaps: np.ndarray) -> Dependence:
    """`gaps` are those of the columns that are read, where filling could take a later value."""
    n, looks_ahead, relearns = len(whole), False, False
    rows = np.arange(n)

    def compare(part: np.ndarray, judged: slice = slice(None)) -> tuple[bool, bool]:
        """Whether some row differs, and whether one does that has a value both times."""
        if (found := _attempt(evaluate, part)) is None or found.shape != whole[part].shape:
            return False, False
        differs = ~agree(whole, found, part)
        both = ~np.isnan(found).any(-1) & ~np.isnan(whole[part]).any(-1)
        return bool(differs[judged].any()), bool((differs & both)[judged].any())

    for stop in {1, 2, n // 2, n - 1, int(gaps.argmax()) + 1} if n else ():
        if 0 < stop < n:
            differs, changes = compare(rows[:stop])
            looks_ahead, relearns = looks_ahead or differs, relearns or changes
    if n > 1 and not relearns:
        # A short lag has its full history again by the last row, and a running sum has not.
        relearns = compare(rows[n // 2 :], slice(-1, None))[1]
    if n > 1 and not (looks_ahead and relearns) and not follows_order(whole, evaluate):
        furthest = np.nan_to_num(np.abs(whole)).max(-1, initial=0).argmax()
        if relearns or compare(rows[[furthest]])[1]:
            looks_ahead = relearns = True
    return Dependence(looks_ahead, relearns)


def fingerprint(values: np.ndarray) -> tuple[int, float, float]:
    """The number of rows, a sum that changes with any value or its place, and that sum's scale."""
    finite = np.where(np.isfinite(values), values, 0).sum(-1)
    return len(values), float(finite @ np.cos(np.arange(len(values)))), float(np.abs(finite).sum())


def starts_with(values: np.ndarray, known: tuple[int, float, float]) -> bool:
    """Whether the first of `values` are those of the `known` fingerprint, to rounding."""
    rows, total, scale = known
    return len(values) >= rows and abs(fingerprint(values[:rows])[1] - total) <= 1e-12 * scale
