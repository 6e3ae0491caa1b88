"""Regression from a formula and a frame."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._inputs.conversion import ArrayInput, FrameInput, LabelColumn, as_array
from .._inputs.frames import backend_of, check_indexes, with_index_of
from .._inputs.labels import Labels
from .._inputs.options import CovOption
from .._inputs.series import Span
from .._results.fit import Fit
from .._statistics.sandwich import Cluster
from .groups import fit_groups
from .regression import fit
from .rolling import fit_rolling


def ols(
    formula: str,
    frame: FrameInput,
    *,
    by: str | Sequence[str] | None = None,
    window: Span | None = None,
    time: str | LabelColumn | None = None,
    halflife: Span | None = None,
    targets: str | Sequence[str] | None = None,
    weights: str | ArrayInput | None = None,
    cov: CovOption = "classical",
    context: Mapping[str, Any] | None = None,
    max_columns: int | None = None,
    **options: Any,
) -> Fit:
    """Fit a formula such as `"y ~ a + log(b) + C(g)"`. It needs the `formula` extra.

    A formula runs as Python, so never take one from someone you do not trust.

    Args:
        formula: In formulaic's notation. `"a + b ~ x"` has two targets, each with its own gaps, and
            `"y ~ x - 1"` has no intercept.
        frame: A pandas, Polars or Arrow frame, or a dict of columns.
        by: The name of a column, or several, for one fit for each group, as in `fit_groups`.
        window: For one fit for each row, as in `fit_rolling`, but with `"expanding"` for all rows
            so far. With `by`, each group is a series of its own.
        time, halflife: As in `fit_rolling`. `time` may name a column.
        targets: Names of columns, in place of the formula's left side.
        weights: The name of a column, or an array as in `fit`.
        cov: As in `fit`. `Cluster` may name columns.
        context: Further functions and values that the formula may use.
        max_columns: How many columns categories and splines may expand to. By default 2000, or
            fewer if that would take over 2 GiB.
        options: `ridge`, `missing`, `min_obs`, `method` and `rcond`, as in `fit`.

    Returns:
        A `Fit` whose `predict`, `residuals` and `predict_interval` take new frames.

    Example:
        >>> f = ols("y ~ g", {"y": [1, 3, 7, 9], "g": ["a", "a", "b", "b"]})
        >>> f.param_names, f.params
        (('Intercept', 'g[T.b]'), array([2., 6.]))
    """
    from .._inputs.formula import Columns, Expansion

    if "intercept" in options:
        raise TypeError("ols takes the intercept from the formula; for none, write 'y ~ x - 1'")
    if not (max_columns is None or (isinstance(max_columns, numbers.Integral) and max_columns > 0)):
        raise ValueError(f"max_columns must be a positive integer or None, got {max_columns!r}")
    columns = Columns(frame)
    groups = cov.groups if isinstance(cov, Cluster) else ()
    for name, given in [("weights", weights), *(("groups", labels) for labels in groups)]:
        check_indexes(frame=frame, **{name: given})
    by = () if by is None else (by,) if isinstance(by, str) else tuple(by)
    if not all(isinstance(name, str) for name in by) or len(by) > len(columns):
        raise TypeError("by must name one or more columns of the frame")
    if time is not None and window is None and halflife is None:
        raise ValueError("time has no effect without window or halflife")
    check_indexes(frame=frame, time=time)
    keys = {name: columns.series(name).to_native() for name in by}
    reserved = [name for name in (weights, time, *groups, *by) if isinstance(name, str)]
    named = (
        None
        if targets is None
        else [targets]
        if isinstance(targets, str)
        else list(map(str, targets))
    )
    weight_column = weights if isinstance(weights, str) else None
    expansion = Expansion.parse(formula, columns, named, reserved, weight_column, context)

    names = tuple(expansion.targets)
    Y = expansion.response(columns, names)
    wanted = ~np.isnan(Y).all(-1)
    if weights is not None:
        weights = as_array("weights", expansion.weights(columns) if weight_column else weights)
        if isinstance(weights, np.ndarray) and weights.shape == wanted.shape:
            wanted &= (weights != 0) & ~np.isnan(weights)
    X = expansion.learn(columns, wanted, max_columns)
    if isinstance(cov, Cluster):
        ways = (columns.series(g).to_native() if isinstance(g, str) else g for g in groups)
        cov = Cluster(*ways, correction=cov.correction)

    several = len(names) > 1 or not (targets is None or isinstance(targets, str))
    y = Y if several else Y[:, 0]
    options |= {"intercept": expansion.intercept, "weights": weights, "cov": cov}
    labels = Labels(expansion.features, names, formula=expansion, backend=backend_of(frame))
    if window is not None or halflife is not None:
        window = None if isinstance(window, str) and window == "expanding" else window
        time = columns.series(time).to_native() if isinstance(time, str) else time
        result: Fit = fit_rolling(
            with_index_of(frame, X),
            y,
            window,
            time=time,
            halflife=halflife,
            groups=keys or None,
            **options,
        )
    elif by:
        result = fit_groups(X, y, keys, **options)
    else:
        result = fit(X, y, **options)
    labels = labels.replace(keys=result.about.labels.keys)
    return dataclasses.replace(result, about=result.about.replace(labels=labels, by=by))
