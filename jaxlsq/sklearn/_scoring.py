"""How `RidgeCV` scores its penalties from the leave-one-out errors of a path."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
lazy from sklearn.metrics import get_scorer

from .._results.ridge_path import RidgePath


class _Given(RegressorMixin, BaseEstimator):
    """A scorer calls a model for its predictions. This one hands back what it is given."""

    def predict(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


def left_out_errors(path: RidgePath, X: Any, y: np.ndarray, w: np.ndarray | None) -> np.ndarray:
    """`[L, *y.shape]`: y less its prediction by the fit without that row."""
    assert path.loo_residuals is not None
    errors = np.moveaxis(np.asarray(path.loo_residuals), (-2, -1), (0, 1))
    if w is None or w.all():
        return errors
    # A row of weight zero is left out of every fit already.
    errors, unused = errors.copy(), w == 0
    rows = X[unused] if isinstance(X, np.ndarray) else X.tocsr()[unused]
    for at, of_penalty in enumerate(errors):
        predicted = rows @ path.coefs[..., at, :].T + path.intercepts[..., at]
        of_penalty[unused] = y[unused] - predicted
    return errors


def scores(
    scorer: Callable[..., float],
    predictions: np.ndarray,
    y: np.ndarray,
    params: dict[str, Any],
    *,
    per_target: bool,
) -> np.ndarray:
    """`[L]` from `predictions` `[L, *y.shape]`, or `[k, L]` if each target is scored alone."""
    pairs = (
        zip(np.moveaxis(predictions, -1, 0), y.T, strict=True) if per_target else [(predictions, y)]
    )
    found = [[scorer(_Given(), one, truth, **params) for one in each] for each, truth in pairs]
    return np.array(found if per_target else found[0], float)


def named_scorer(name: str) -> tuple[Any, bool]:
    """The scorer of this name, and whether its metric takes `sample_weight`."""
    scorer = get_scorer(name)
    return scorer, "sample_weight" in scorer.get_metadata_routing().score.requests
