"""Plots of fits. They need the `plot` extra.

Those of residuals take one fit and its data, as `diagnose` does; pick one from a batch by indexing.
Each draws on `ax`, or on a new figure, and returns the axes. `diagnostics` and `ridge_path` need
several axes, so they make a figure and return it.
"""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.dates import ConciseDateFormatter
lazy from matplotlib.figure import Figure

from ._api.diagnose import diagnose
from ._inputs.combinations import positions
from ._inputs.conversion import ArrayInput, RowsInput, as_array
from ._inputs.frames import to_numbers, wrap
from ._inputs.messages import listing
from ._kernels import trees
from ._kernels.arrays import Array, is_jax_array
from ._results.diagnostics import Diagnostics
from ._results.evaluation import evaluate
from ._results.fit import Fit
from ._results.hypothesis import check_level, formula_terms
from ._results.lineup import Fits, choose_parameters, line_up, problem_names
from ._results.new_rows import read_data, read_design
from ._results.ridge_path import RidgePath
from ._results.solution import Solution
from ._statistics import inference
from ._status import Status

__all__ = [
    "coefficients",
    "convergence",
    "diagnostics",
    "leverage",
    "line",
    "qq",
    "residuals",
    "ridge_path",
    "scale_location",
]

POINT, TREND, GUIDE = "C0", "C3", "0.55"
# At most this many of the rows that stand out are marked with their positions.
MARKED = 3
# A studentised residual, and a Cook's distance, that make a row stand out.
OUTLYING, INFLUENTIAL = 3.0, 0.5
# More points than this would not change a trend.
TREND_POINTS = 20_000
# Beyond this many problems, their marks would merge: show their distribution instead.
MAX_INTERVALS = 12
# Curves and parameters beyond these many would hide one another.
MAX_CURVES, MAX_PARAMETERS = 50, 40
# The colour cycle tells this many curves apart.
NAMED_CURVES = 10


def residuals(
    fit: Fit,
    X: RowsInput,
    y: ArrayInput | None = None,
    *,
    against: str | int | None = None,
    weights: ArrayInput | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Residuals, with their trend, against the fitted values or a feature's name or position.

    A trend that bends means that the model lacks a term.
    """
    fit, found = _diagnose_one(fit, X, y, weights)
    name, x = ("Fitted value", found.fitted) if against is None else _feature(fit, X, against)
    return _residuals(_axes(ax), found, name, x)


def qq(
    fit: Fit,
    X: RowsInput,
    y: ArrayInput | None = None,
    *,
    weights: ArrayInput | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Standardised residuals against normal quantiles. Normal errors lie along the line."""
    return _qq(_axes(ax), _diagnose_one(fit, X, y, weights)[1])


def scale_location(
    fit: Fit,
    X: RowsInput,
    y: ArrayInput | None = None,
    *,
    weights: ArrayInput | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The size of the residuals against the fitted values. Constant variance has a level trend."""
    return _scale_location(_axes(ax), _diagnose_one(fit, X, y, weights)[1])


def leverage(
    fit: Fit,
    X: RowsInput,
    y: ArrayInput | None = None,
    *,
    weights: ArrayInput | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Standardised residuals against leverage, with contours of Cook's distance."""
    return _leverage(_axes(ax), *_diagnose_one(fit, X, y, weights))


def diagnostics(
    fit: Fit, X: RowsInput, y: ArrayInput | None = None, *, weights: ArrayInput | None = None
) -> Figure:
    """`residuals`, `qq`, `scale_location` and `leverage` in one figure."""
    fit, found = _diagnose_one(fit, X, y, weights)
    figure, axes = _pyplot().subplots(2, 2, figsize=(9, 7), layout="constrained")
    _residuals(axes[0, 0], found, "Fitted value", found.fitted)
    _qq(axes[0, 1], found)
    _scale_location(axes[1, 0], found)
    _leverage(axes[1, 1], fit, found)
    return figure


def line(
    fit: Fit,
    X: RowsInput,
    y: ArrayInput | None = None,
    *,
    against: str | int | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The fitted line along one feature, with its confidence and prediction bands.

    Other features are held at their means, and the points are moved to where they would then lie.
    After `ols`, `against` may be any column of the frame: all the terms that use it move together.
    """
    fit = _one(fit)
    design, target = map(np.asarray, read_data(fit.solved, fit.about, X, y))
    formula = fit.about.labels.formula
    names = fit.feature_names if formula is None else formula.variables(formula.terms)
    if against is None and len(names) != 1:
        raise ValueError(f"say which feature to plot with against=: one of {listing(names)}")
    name, x = _feature(fit, X, names[0] if against is None else against)
    if formula is None or name not in names:
        moving = np.array(fit.feature_names) == name
    else:
        sources = {term: formula.variables([term]) for term in formula.terms}
        if mixed := [term for term, used in sources.items() if name in used and len(used) > 1]:
            raise ValueError(f"{name} has no single line, because of the term {mixed[0]}")
        moving = np.array([name in sources[t] for t, made in formula.terms.items() for _ in made])

    whole = np.isfinite(design).all(-1) & np.isfinite(x) & np.isfinite(target)
    design, target, x = design[whole], target[whole], x[whole]
    held = np.where(moving, design, design.mean(0))
    ax = _axes(ax)
    _scatter(ax, x, target + fit.predict(held) - fit.predict(design))
    grid, rows = np.linspace(x.min(), x.max(), 200), np.tile(held[0], (200, 1))
    if formula is None or name not in names:
        rows[:, moving] = grid[:, None]
    else:
        rows[:, moving] = formula.design(formula.sweep(X, name, grid))[:, moving]
    ax.plot(grid, fit.predict(rows), color=TREND, label="Fit")
    if fit.about.cov is not None and evaluate(inference.df_tests, fit.solved) > 0:
        mean = fit.predict_interval(rows, level, kind="confidence")
        ax.fill_between(
            grid, *mean.T, color=TREND, alpha=0.2, lw=0, label=f"{100 * level:g}% confidence"
        )
        if fit.solved.factor.log_weights is None:
            new = fit.predict_interval(rows, level)
            ax.plot(
                grid, new, color=GUIDE, lw=1, ls="--", label=[f"{100 * level:g}% prediction", None]
            )
    ax.legend(frameon=False, fontsize="small")
    adjusted = "" if moving.all() else ", other features at their means"
    return _label(ax, "Fitted line", name, fit.target_names[0] + adjusted)


def coefficients(
    fit: Fits,
    names: str | Sequence[str] | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Estimates with their confidence intervals, or for a large batch their distribution.

    Args:
        fit: One fit or a batch. Entries whose keys are dates are drawn as a series in time. Or a
            list or dict of fits, whose parameters are matched by name.
        names: The parameters or terms to show. By default, all but the intercept.
        level: That of the intervals.
        ax: Where to draw.
    """
    level = check_level(level)
    if not isinstance(fit, Fit):
        return _compare(fit, names, level, ax)
    batch = trees.map(np.asarray, fit)
    known, terms = batch.param_names, formula_terms(batch.about)
    if names is None:
        chosen = list(range(int(batch.has_intercept), len(known))) or [0]
    else:
        chosen = [j for name in np.atleast_1d(names) for j in positions(str(name), known, terms)]
    shown = _parameter_labels([known[j] for j in chosen])
    estimates = np.asarray(evaluate(inference.estimates, batch.solved))
    estimates = estimates.reshape(-1, len(known))[:, chosen]
    ax, count, keys = _axes(ax), len(estimates), batch.about.labels.keys
    in_time = keys is not None and not keys.integers_are_labels and len(keys.columns) == 1
    in_time = in_time and batch.status.ndim == 1

    if count > MAX_INTERVALS and not in_time:
        for row, values in enumerate(estimates.T):
            _distribution(ax, row, values[np.isfinite(values)])
        return _label_rows(ax, f"Estimates of {count} fits: median, middle 50% and 95%", shown)
    limits = _limits(batch, level).reshape(count, -1, 2)[:, chosen]
    if keys is None or not in_time:
        _intervals(ax, problem_names(batch), estimates, limits)
        return _label_rows(ax, _intervals_title(limits, level), shown)
    for j, name in enumerate(shown):
        (drawn,) = ax.plot(keys.values, estimates[:, j], lw=1.2, label=name)
        ax.fill_between(keys.values, *limits[:, j].T, color=drawn.get_color(), alpha=0.2, lw=0)
    ax.axhline(0, color=GUIDE, lw=0.8)
    ax.legend(frameon=False, fontsize="small")
    if keys.zones or keys.values.dtype.kind == "M":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    return _label(ax, _intervals_title(limits, level), next(iter(keys.columns)), "Estimate")


def convergence(result: Solution, *, ax: Axes | None = None) -> Axes:
    """How far each step's loss lay above the least one, for `GradientDescent(history=True)`.

    If a run diverged or stopped short, its least loss is not the minimum, so the loss itself is
    drawn, for every curve. Of a large batch, an even sample from the fastest problem to the slowest
    is drawn, of those that converged and of those that did not.
    """
    if result.trace is None or result.trace.losses is None:
        raise ValueError("there is no history: solve with method=GradientDescent(history=True)")
    losses = np.asarray(result.trace.losses).reshape(-1, result.trace.losses.shape[-1])
    steps, status = np.ravel(result.trace.steps), np.ravel(result.status)
    diverged = np.ravel(result.trace.diverged)
    unfinished = status == Status.NOT_CONVERGED
    outcomes = {
        ("Converged", POINT): status < Status.NOT_CONVERGED,
        ("Not converged", TREND): unfinished & ~diverged,
        ("Diverged", "C1"): unfinished & diverged,
    }
    runs = {outcome: np.flatnonzero(mask) for outcome, mask in outcomes.items() if mask.any()}
    if not runs:
        raise ValueError("there is no history: no problem had data that could be fitted")
    ax, is_plain = _axes(ax), unfinished.any()
    for (name, colour), problems in runs.items():
        count = min(len(problems), MAX_CURVES // len(runs))
        picks = np.linspace(0, len(problems) - 1, count).round().astype(int)
        for place, i in enumerate(problems[np.argsort(steps[problems], kind="stable")[picks]]):
            loss = losses[i, : steps[i] + 1]
            ax.plot(
                loss if is_plain else _excess(loss),
                color=colour,
                lw=1.2,
                marker="o" if len(loss) == 1 else None,
                alpha=max(0.4, 1 / count),
                label=None if place else name,
            )
    ax.set_yscale("log")
    ax.legend(frameon=False, fontsize="small")
    return _label(ax, "Convergence", "Step", "Loss" if is_plain else "Loss above the least reached")


def ridge_path(path: RidgePath) -> Figure:
    """The coefficients and the errors of `ridge_cv` against the penalty, the chosen one marked."""
    if not isinstance(path, RidgePath) or path.status.ndim:
        raise ValueError("ridge_path shows one problem and target of ridge_cv, such as path[0]")
    path = trees.map(np.asarray, path)
    order = np.argsort(path.penalties)
    x, coefs = path.penalties[order], path.coefs[order]
    figure, (top, bottom) = _pyplot().subplots(2, sharex=True, figsize=(7, 6), layout="constrained")
    ranked = np.argsort(-np.abs(coefs).max(0))
    top.plot(x, coefs[:, ranked[NAMED_CURVES:][:MAX_CURVES]], color="0.8", lw=0.8)
    for j in ranked[:NAMED_CURVES]:
        top.plot(x, coefs[:, j], lw=1.2, label=_text(path.fit.feature_names[j]))
    bottom.plot(x, path.loo[order], color=POINT, label="Leave-one-out")
    bottom.plot(x, path.gcv[order], color=TREND, ls="--", lw=1.2, label="Generalised")
    top.axvline(path.penalty, color=GUIDE, ls=":")
    bottom.axvline(path.penalty, color=GUIDE, ls=":", label=f"Chosen: {path.penalty:.3g}")
    if x[0] > 0:
        bottom.set_xscale("log")
    elif x[-1] > 0:
        bottom.set_xscale("symlog", linthresh=x[x > 0][0])
    if np.fmax.reduce(path.loo) > 10 * np.fmin.reduce(path.loo) > 0:
        bottom.set_yscale("log")
    for ax in (top, bottom):
        ax.margins(x=0.02)
        ax.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    _label(top, "Ridge path", "", "Coefficient")
    _label(bottom, "Cross-validation", "Penalty", "Mean squared error")
    return figure


def _excess(loss: np.ndarray) -> np.ndarray:
    """How far each loss lies above the least, or NaN where that is only rounding."""
    excess = loss - np.fmin.reduce(loss)
    return np.where(excess > 8 * np.finfo(loss.dtype).eps * np.abs(loss), excess, np.nan)


def _residuals(ax: Axes, found: Diagnostics, name: str, x: Array) -> Axes:
    ax.axhline(0, color=GUIDE, lw=0.8)
    _scatter(ax, x, found.residuals, found, trend=True)
    return _label(ax, "Residuals", name, "Residual")


def _qq(ax: Axes, found: Diagnostics) -> Axes:
    values = np.asarray(found.standardised)
    order = np.argsort(values)[: np.isfinite(values).sum()]
    expected, quantile = np.full(len(values), np.nan), statistics.NormalDist().inv_cdf
    expected[order] = [quantile((i + 0.625) / (len(order) + 0.25)) for i in range(len(order))]
    ax.axline((0, 0), slope=1, color=GUIDE, lw=0.8)
    _scatter(ax, expected, values, found)
    return _label(ax, "Normal Q-Q", "Normal quantile", "Standardised residual")


def _scale_location(ax: Axes, found: Diagnostics) -> Axes:
    _scatter(ax, found.fitted, np.sqrt(np.abs(found.standardised)), found, trend=True)
    ax.set_ylim(bottom=0)
    return _label(ax, "Scale-location", "Fitted value", "√|standardised residual|")


def _leverage(ax: Axes, fit: Fit, found: Diagnostics) -> Axes:
    ax.axhline(0, color=GUIDE, lw=0.8)
    _scatter(ax, found.leverage, found.standardised, found)
    # A row that is fitted exactly has no standardised residual, yet it is the one to see.
    if (pinned := _pinned(found)).any():
        name = f"Leverage 1: row {listing(list(map(str, np.flatnonzero(pinned))), MARKED)}"
        ax.plot([1], [0], "D", color=TREND, label=name)
    ax.set_xlim(left=0)
    ax.margins(y=0.1)
    ax.locator_params("x", nbins=5)
    ax.set_ylim(*ax.get_ylim())
    h = np.linspace(0, min(ax.get_xlim()[1], 1), 200)[1:]
    for distance, style in ((INFLUENTIAL, ":"), (1, "--")):
        bound = np.sqrt(distance * max(fit.rank, 0) * (1 - h) / h)
        if bound.min() < np.abs(ax.get_ylim()).max():
            names = [f"Cook's distance {distance:g}", None]
            ax.plot(h, np.outer(bound, [1, -1]), style, color=GUIDE, lw=1, label=names)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small")
    return _label(ax, "Leverage", "Leverage", "Standardised residual")


def _pinned(found: Diagnostics) -> np.ndarray:
    return 1 - found.leverage <= np.finfo(found.leverage.dtype).eps ** 0.5


def _scatter(
    ax: Axes, x: Array, y: Array, found: Diagnostics | None = None, trend: bool = False
) -> None:
    x, y = np.asarray(x), np.asarray(y)
    shown = np.isfinite(x) & np.isfinite(y)
    crowding = max(shown.sum() / 200, 1)
    style = {
        "ms": max(5 * crowding**-0.2, 1.5),
        "alpha": max(0.8 * crowding**-0.25, 0.15),
        "mew": 0,
    }
    ax.plot(x[shown], y[shown], "o", color=POINT, rasterized=bool(crowding > 25), **style)
    if trend and len(np.unique(x[shown])) > 2:
        ax.plot(*_trend(x[shown], y[shown]), color=TREND, lw=1.2)
    if found is not None:
        score = np.fmax(np.abs(found.studentised) / OUTLYING, found.cooks_distance / INFLUENTIAL)
        score = np.where(shown, np.where(_pinned(found), np.inf, np.nan_to_num(score)), 0)
        marked: dict[tuple[float, float], list[int]] = {}
        for row in np.argsort(-score)[: min(MARKED, (score > 1).sum())]:
            place = next((p for p in marked if np.allclose(p, (x[row], y[row]), 0.01, 0)), None)
            marked.setdefault(place or (x[row], y[row]), []).append(row)
        for place, rows in marked.items():
            left = place[0] > np.mean(ax.get_xlim())
            ax.annotate(
                ", ".join(map(str, sorted(rows))),
                place,
                (-5 if left else 5, 0),
                textcoords="offset points",
                ha="right" if left else "left",
                va="center",
                fontsize="small",
            )


def _trend(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cleveland's lowess: local lines through two thirds of the points, outliers weighed down."""
    order = np.argsort(x)[:: max(len(x) // TREND_POINTS, 1)]
    x, y = x[order], y[order]
    grid = np.unique(np.quantile(x, np.linspace(0, 1, 60), method="nearest"))
    gap = x - grid[:, None]
    gap /= np.maximum(np.quantile(np.abs(gap), 2 / 3, axis=1, keepdims=True), np.ptp(x) / 20)
    near, trust = np.clip(1 - np.abs(gap) ** 3, 0, None) ** 3, np.ones(len(x))
    for _ in range(3):
        w = near * trust
        w /= w.sum(1, keepdims=True)
        centre = (w * gap).sum(1)
        spread = gap - centre[:, None]
        curve = w @ y - centre * ((w * spread) @ y) / ((w * spread**2).sum(1) + 1e-6)
        miss = np.abs(y - np.interp(x, grid, curve))
        trust = np.clip(1 - (miss / (6 * np.median(miss) or 1)) ** 2, 1e-3, None) ** 2
    return grid, curve


def _distribution(ax: Axes, row: int, values: np.ndarray) -> None:
    if not values.size:
        return
    sample = np.quantile(values, np.linspace(0, 1, min(len(values), 500)))
    jitter = (np.arange(len(sample)) * (5**0.5 - 1) / 2) % 1 - 0.5
    ax.plot(sample, row + 0.5 * jitter, "o", color=POINT, ms=3, mew=0, alpha=0.35)
    low, lower, median, upper, high = np.quantile(values, [0.025, 0.25, 0.5, 0.75, 0.975])
    ax.hlines([row, row], [low, lower], [high, upper], color="0.15", lw=[1, 4], zorder=3)
    ax.plot(median, row, "o", color="white", mec="0.15", ms=6, zorder=4)


def _compare(fits: Fits, names: str | Sequence[str] | None, level: float, ax: Axes | None) -> Axes:
    """`coefficients` of fits that may differ in their parameters."""
    entries = line_up(fits, MAX_INTERVALS)
    chosen = choose_parameters(entries, names)
    if names is None and any(entry.fit.has_intercept for entry in entries):
        chosen = chosen[1:] or chosen
    shown = _parameter_labels(chosen)
    estimates = np.array([entry.estimates(chosen) for entry in entries])
    limits = np.array([entry.pick(_limits(entry.fit, level), chosen) for entry in entries])
    ax = _axes(ax)
    _intervals(ax, [entry.name for entry in entries], estimates, limits)
    return _label_rows(ax, _intervals_title(limits, level), shown)


def _parameter_labels(names: Sequence[str]) -> list[str]:
    if len(names) > MAX_PARAMETERS:
        raise ValueError(f"{len(names)} parameters are too many to show; choose some with names=")
    return list(map(_text, names))


def _limits(fit: Fit, level: float) -> np.ndarray:
    """`[..., P, 2]`, led by the axes of `status`; NaN if the fit has no covariance."""
    if fit.about.cov is None:
        return np.full((*fit.status.shape, len(fit.param_names), 2), np.nan)
    limits = np.asarray(fit.conf_int(level))
    return limits.swapaxes(-3, -2) if fit.about.several_targets else limits


def _intervals(ax: Axes, fits: Sequence[str], estimates: np.ndarray, limits: np.ndarray) -> None:
    """A row for each parameter, in which each of the named `fits` has its own colour."""
    marks = []
    for i, name in enumerate(fits):
        rows = np.arange(estimates.shape[1]) + 0.5 * ((i + 0.5) / len(fits) - 0.5)
        ax.hlines(rows, *limits[i].T, color=f"C{i}")
        marks += ax.plot(estimates[i], rows, "os"[i // 10], color=f"C{i}", ms=5, label=_text(name))
    if len(fits) > 1:
        # Left to find them itself, the legend would skip names that start with an underscore.
        ax.legend(
            marks,
            list(map(_text, fits)),
            frameon=False,
            fontsize="small",
            loc="center left",
            bbox_to_anchor=(1, 0.5),
        )


def _intervals_title(limits: np.ndarray, level: float) -> str:
    return (
        f"Estimates with {100 * level:g}% intervals" if np.isfinite(limits).any() else "Estimates"
    )


def _label_rows(ax: Axes, title: str, parameters: Sequence[str]) -> Axes:
    ax.axvline(0, color=GUIDE, lw=0.8, zorder=0)
    ax.set_yticks(range(len(parameters)), parameters)
    ax.set_ylim(len(parameters) - 0.5, -0.5)
    return _label(ax, title, "Estimate", "")


def _one(fit: Fit) -> Fit:
    if not isinstance(fit, Fit):
        raise TypeError(f"this plot takes the result of fit or ols, got {type(fit).__name__}")
    if fit.status.ndim:
        raise ValueError(
            f"this plot shows one fit, not a batch of shape {fit.status.shape}: index the fit and "
            "its data, as in fit[0] or fit['name']"
        )
    return trees.map(np.asarray, fit)


def _diagnose_one(
    fit: Fit, X: RowsInput, y: ArrayInput | None, weights: ArrayInput | None
) -> tuple[Fit, Diagnostics]:
    fit = _one(fit)
    return fit, diagnose(fit, _on_numpy(X), _on_numpy(y), weights=_on_numpy(weights))


def _on_numpy(value: Any) -> Any:
    return np.asarray(value) if is_jax_array(value) else value


def _feature(fit: Fit, X: RowsInput, which: str | int) -> tuple[str, np.ndarray]:
    """The name and values of a feature, or of another column of the frame."""
    names = fit.feature_names
    name = which if isinstance(which, str) else names[which]
    if name in names:
        return name, np.asarray(read_design(fit.solved, fit.about, X))[:, names.index(name)]
    if isinstance(X, dict) and name in X:
        return name, np.asarray(as_array(name, X[name]))
    if wrap("X", X) is None:
        raise ValueError(f"no feature is named {name!r}; they are {listing(names)}")
    return name, np.ravel(np.asarray(to_numbers("X", X, [name])))


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("jaxlsq.plot needs matplotlib: pip install 'jaxlsq[plot]'") from error
    return pyplot


def _axes(ax: Axes | None) -> Axes:
    return _pyplot().subplots(figsize=(6, 4), layout="constrained")[1] if ax is None else ax


def _text(name: str) -> str:
    """`name`, safe from being typeset as mathematics."""
    return name.replace("$", r"\$")


def _label(ax: Axes, title: str, x: str, y: str) -> Axes:
    ax.set(xlabel=_text(x), ylabel=_text(y))
    ax.set_title(title, loc="left", fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    return ax
