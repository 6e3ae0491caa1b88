"""Regression from a formula and a frame."""

import dataclasses
import functools
import inspect
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._inputs.conversion import ArrayInput, FrameInput, LabelColumn, as_array
from .._inputs.formula_parts import split_formula
from .._inputs.frames import with_index
from .._inputs.labels import NO_LABELS, Labels
from .._inputs.named_columns import is_single
from .._inputs.options import CovOption
from .._inputs.series import Span
from .._inputs.side_conditions import SideOptions
from .._inputs.stored_formula import StoredFormula
from .._inputs.width import Limit
from .._kernels.arrays import is_tracer
from .._results.fit import Fit
from .._results.warning import FitWarning
from .._statistics.sandwich import HAC, Cluster
from .._status import Status
from .groups import fit_groups
from .panels import fit_panel
from .regression import fit
from .rolling import fit_rolling
lazy from .._inputs.formula import Columns, Expansion
lazy from .._inputs.panel_terms import PanelTerms, check_options

PASSED_ON = frozenset(inspect.signature(fit).parameters) - {"X", "y"}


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
            `"y ~ x - 1"` has no intercept. In `"y ~ x + [d ~ z] | firm + year"`, z is an instrument
            for d, and fixed effects follow the bar.
        frame: A pandas, Polars or Arrow frame, a dict of columns, or a list of records. The named
            levels of a pandas index serve as columns too.
        by: The name of a column, or several, for one fit for each group, as in `fit_groups`. A
            lag stays within its group.
        window: For one fit for each row, as in `fit_rolling`, but with `"expanding"` for all rows
            so far. With `by`, each group is a series of its own. A transform that learns from
            all rows, such as `center(x)`, is refused.
        time, halflife: As in `fit_rolling`. `time` may name a column.
        targets: Names of columns, in place of the formula's left side.
        weights: The name of a column, or an array as in `fit`.
        cov: As in `fit`. `Cluster` and `HAC` may name columns.
        context: Further functions and values that the formula may use.
        max_columns: How many columns categories, splines and interactions may expand to. By default
            2000, or fewer if that would take over 2 GiB.
        options: `counts`, which may name a column; and `ridge`, `lasso`, `bounds`, `constraints`,
            `missing`, `min_obs`, `method` and `rcond`, as in `fit`. Names in them
            are those of `param_names`.

    Returns:
        A `Fit` whose `predict`, `residuals` and `predict_interval` take new frames.

    Example:
        >>> f = ols("y ~ g", {"y": [1, 3, 7, 9], "g": ["a", "a", "b", "b"]})
        >>> f.param_names, f.params
        (('Intercept', 'g[T.b]'), array([2., 6.]))
    """
    if "intercept" in options:
        raise TypeError("ols takes the intercept from the formula; for none, write 'y ~ x - 1'")
    if unknown := sorted(set(options) - PASSED_ON):
        hint = "; for groups, name their columns in by" * ("groups" in unknown)
        raise TypeError(f"ols takes no option {unknown[0]!r}{hint}")
    if not (max_columns is None or (isinstance(max_columns, numbers.Integral) and max_columns > 0)):
        raise ValueError(f"max_columns must be a positive integer or None, got {max_columns!r}")
    by = () if by is None else (str(by),) if is_single(by) else tuple(by)
    columns = Columns(frame, by)
    if not all(isinstance(name, str) for name in by) or len(set(by)) < len(by):
        raise TypeError("by must name one or more columns of the frame")
    is_windowed = window is not None or halflife is not None
    parts = split_formula(formula)
    check_options(parts, options, is_split=bool(by) or is_windowed)
    if time is not None and not is_windowed:
        raise ValueError("time has no effect without window or halflife")
    ways = cov.labels if isinstance(cov, Cluster | HAC) else ()
    for name, given in [("weights", weights), ("time", time), *(("groups", way) for way in ways)]:
        columns.check_index(name, given)

    def column(given: Any) -> Any:
        return columns.source.native(given) if isinstance(given, str) else given

    keys = {name: column(name) for name in by}
    named = [targets] if isinstance(targets, str) else targets
    panel = PanelTerms.of(parts, Limit.of(max_columns, columns.rows))
    reserved = [
        name for name in (weights, options.get("counts"), time, *ways, *by) if isinstance(name, str)
    ]
    reserved += panel.columns if panel else ()
    expand = functools.partial(
        Expansion.parse,
        columns=columns,
        targets=None if named is None else list(map(str, named)),
        reserved=reserved,
        weights=weights if isinstance(weights, str) else None,
        context=context,
        max_columns=max_columns,
        is_windowed=is_windowed,
    )
    expansion = expand(parts.regression)

    names = tuple(expansion.targets)
    Y = expansion.response(columns, names)
    wanted = ~np.isnan(Y).all(-1)
    if weights is not None:
        weights = expansion.weights(columns) if isinstance(weights, str) else weights
        weights = as_array("weights", weights)
        if isinstance(weights, np.ndarray) and weights.shape == wanted.shape:
            wanted &= (weights != 0) & ~np.isnan(weights)
    if options.get("counts") is not None:
        columns.check_index("counts", options["counts"])
        options["counts"] = counts = as_array("counts", column(options["counts"]))
        if isinstance(counts, np.ndarray) and counts.shape == wanted.shape:
            wanted &= counts > 0
    X = expansion.learn(columns, wanted)
    if panel is not None:
        expansion, X, more = panel.read(expand, columns, expansion, X, wanted)
        options |= more
    if isinstance(cov, Cluster | HAC):
        cov = cov.with_labels(column)

    several = len(names) > 1 or not (targets is None or isinstance(targets, str))
    y = Y if several else Y[:, 0]
    options |= {"intercept": expansion.intercept, "weights": weights}
    sides = SideOptions(**{name: options[name] for name in SideOptions._fields if name in options})
    options |= sides.by_position(expansion.features)
    if panel is not None:
        options["sides"] = SideOptions(*map(options.pop, SideOptions._fields))

    def solve(cov: CovOption) -> Fit:
        given: dict[str, Any] = options | {"cov": cov}
        if panel is not None:
            return fit_panel(X, y, NO_LABELS, {}, **given)
        if not is_windowed:
            return fit_groups(X, y, keys, **given) if by else fit(X, y, **given)
        span = None if isinstance(window, str) and window == "expanding" else window
        given |= {"time": column(time), "halflife": halflife, "groups": keys or None}
        return fit_rolling(with_index(columns.source.index, X), y, span, **given)

    result, state = solve(cov), expansion.state()._replace(right_side=parts.right_side)
    if cov is None and state.levels and _is_deficient(result):
        # Only the factor that a covariance keeps can tell which combinations of levels had no row.
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            result = dataclasses.replace(result, solved=solve("classical").solved)
    labels = Labels(
        expansion.features,
        names,
        result.about.labels.keys,
        StoredFormula(state),
        columns.source.backend,
    )
    return dataclasses.replace(result, about=result.about.replace(labels=labels, by=by))


def _is_deficient(result: Fit) -> bool:
    is_traced = is_tracer(result.status)
    return not is_traced and Status.RANK_DEFICIENT in np.ravel(np.asarray(result.status))
