"""A fit's report, as text and as HTML."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._status import Status
from . import inference
from .hypothesis import listing

if TYPE_CHECKING:
    from .fit import Fit

WIDTH = 88
STARS = {0.001: "***", 0.01: "**", 0.05: "*", 0.1: "."}
QUANTILES = {"Min": 0, "25%": 0.25, "Median": 0.5, "75%": 0.75, "Max": 1}
# Residuals this small beside the target's own spread are rounding, in eps.
EXACT_FIT = 64
FAULTS = {
    Status.ILL_CONDITIONED: "This method cannot be trusted on these data; use method='auto'.",
    Status.NOT_CONVERGED: "The method did not converge; raise max_steps, or use method='auto'.",
    Status.TOO_FEW_ROWS: "There is no fit: fewer rows count than min_obs.",
    Status.INVALID_DATA: (
        "There is no fit: the data hold infinity, a negative weight or ridge, or NaN that was not "
        "dropped."
    ),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A report that shows as text in a terminal, and as HTML in a notebook."""

    title: str
    table: list[list[str]]  # a row of headings, then one for each parameter
    lines: list[str]
    notes: list[str]

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        left = [j == 0 or not heading for j, heading in enumerate(self.table[0])]
        rows = [
            "  ".join(
                cell.ljust(width) if flush else cell.rjust(width)
                for cell, width, flush in zip(row, widths, left, strict=True)
            ).rstrip()
            for row in self.table
        ]
        notes = [textwrap.fill(note, WIDTH) for note in self.notes]
        return "\n\n".join(
            "\n".join(part) for part in ([self.title], rows, self.lines, notes) if part
        )

    def _repr_html_(self) -> str:
        def text(value: str) -> str:
            # Notebooks typeset what lies between dollar signs, unless they are set apart.
            return html.escape(value).replace("$", "<span>$</span>")

        def row(cells: list[str], tag: str) -> str:
            rest = "".join(f'<{tag} style="text-align:right">{text(c)}</{tag}>' for c in cells[1:])
            return f'<tr><th style="text-align:left">{text(cells[0])}</th>{rest}</tr>'

        body = "".join(row(cells, "td") for cells in self.table[1:])
        paragraphs = ["<br>".join(map(text, self.lines)), *map(text, self.notes)]
        return (
            f"<div><p><strong>{text(self.title)}</strong></p>"
            f"<table><thead>{row(self.table[0], 'th')}</thead><tbody>{body}</tbody></table>"
            + "".join(f"<p>{paragraph}</p>" for paragraph in paragraphs if paragraph)
            + "</div>"
        )


def summarise(fit: "Fit", level: float) -> Summary:
    if isinstance(fit.status, jax.core.Tracer):
        raise TypeError("a summary needs values; return the fit from the transformation first")
    fit = jax.tree.map(np.asarray, fit)
    if fit.status.size == 1:
        return _of_one(fit.take((0,) * fit.status.ndim), level)
    return _of_batch(fit, level)


def _heading(fit: "Fit") -> str:
    method = "Least squares" if fit._log_weights is None else "Weighted least squares"
    method = fit._METHOD or ("Ridge regression" if _is_penalised(fit) else method)
    targets = listing(fit.target_names, 3)
    if fit._labels.formula is not None:
        return f"{method}: {targets} ~ {fit._labels.formula.right_side}"
    return f"{method}: {targets} on {_count(len(fit.feature_names), 'feature')}"


def _of_one(fit: "Fit", level: float) -> Summary:
    columns = {"": list(fit.param_names), "Estimate": _column(fit.params)}
    solved, lines = fit.status < Status.TOO_FEW_ROWS, []
    if fit._cov is not None and not np.isnan(fit.stderr).all():
        columns["Std. error"] = _column(fit.stderr)
    table = [[name, *cells] for name, cells in columns.items()]
    if fit._cov is not None and not np.isnan(log_p := fit.log_pvalues).all():
        tails = f"{50 - 50 * level:g}%", f"{50 + 50 * level:g}%"
        table += [[t, *_column(v)] for t, v in zip(tails, fit.conf_int(level).T, strict=True)]
        table += [
            ["t value", *(f"{t:.2f}" if abs(t) < 1e5 else _number(t, 3) for t in fit.tvalues)],
            ["Pr(>|t|)", *map(_pvalue, log_p)],
            ["", *(next((s for p, s in STARS.items() if v < math.log(p)), "") for v in log_p)],
        ]
        lines.append("Significance: " + ", ".join(f"{s} under {p}" for p, s in STARS.items()))
    if fit.df_resid > 0:
        df = _count(fit.df_resid, "degree")
        lines.append(f"Residual standard error: {_number(fit.sigma)} on {df} of freedom")
    if np.isfinite(fit.r2):
        adjusted = f", adjusted: {fit.adjusted_r2:.4f}" if fit.df_resid > 0 else ""
        lines.append(
            f"R-squared{'' if fit.has_intercept else ' (uncentred)'}: {fit.r2:.4f}{adjusted}"
        )
    if fit._cov is not None and (test := fit.test()).statistic >= 0:
        lines.append(
            f"F statistic: {_number(test.statistic)} on {test.df_num:.0f} and {test.df_denom:.0f} "
            f"degrees of freedom, p-value: {_pvalue(test.log_pvalue)}"
        )
    if fit._cov is not None and np.isfinite(fit.aic):
        lines.append(
            f"Log-likelihood: {fit.log_likelihood:.2f}, AIC: {fit.aic:.2f}, BIC: {fit.bic:.2f}"
        )
    notes = [*_on_rows(fit), *_on_covariance(fit), *_on_one(fit)] if solved else []
    if (status := Status(int(fit.status))) in FAULTS:
        notes.insert(0, FAULTS[status])
    title = f"{_heading(fit)}, {_count(fit.nobs, 'row')}"
    return Summary(title, [list(row) for row in zip(*table, strict=True)], lines, notes)


def _of_batch(fit: "Fit", level: float) -> Summary:
    names, solved = fit.param_names, fit.status < Status.TOO_FEW_ROWS
    table = [["", *QUANTILES]]
    table += [
        [n, *_spread(v)] for n, v in zip(names, inference.parameters(fit)[solved].T, strict=True)
    ]
    if fit._cov is not None and not np.isnan(log_p := inference.log_pvalues(fit)[solved]).all():
        table[0] += ["Median std. error", f"p < {1 - level:.3g}"]
        for row, error, p in zip(table[1:], inference.stderr(fit)[solved].T, log_p.T, strict=True):
            tested = p[~np.isnan(p)]
            share = f"{np.mean(tested < math.log1p(-level)):.1%}" if tested.size else "NaN"
            row += [_spread(error)[2], share]
    blank = [""] * (len(table[0]) - len(QUANTILES) - 1)
    table.append([""] * len(table[0]))
    table.append(["R-squared", *_spread(fit.r2[solved]), *blank])
    table.append(["Rows", *(_spread(fit.nobs[solved], whole=True)), *blank])
    counts = np.bincount(fit.status.ravel(), minlength=len(Status))
    statuses = ", ".join(f"{counts[status]} {status.name}" for status in Status if counts[status])
    notes = [*_on_rows(fit), *_on_covariance(fit)]
    if deficient := counts[Status.RANK_DEFICIENT]:
        notes.append(f"In {_count(deficient, 'fit')}, the data do not determine {_loose(fit)}.")
    title = f"{_heading(fit)}, {_count(fit.status.size, 'fit')}"
    return Summary(title, table, [f"Status: {statuses or 'none'}"], notes)


def _on_rows(fit: "Fit") -> Iterator[str]:
    if fit._rows is None or not (dropped := fit._rows - fit.nobs).any():
        return
    reason = "a missing value" + (
        "" if fit._log_weights is None and fit._cov else " or zero weight"
    )
    if fit.status.ndim == 0:
        verb = "was" if dropped == 1 else "were"
        yield f"{dropped} of {fit._rows} rows {verb} dropped for {reason}."
    else:
        yield (
            f"Rows were dropped for {reason} in {_count(np.count_nonzero(dropped), 'fit')}, up to "
            f"{dropped.max()} in each."
        )


def _on_covariance(fit: "Fit") -> Iterator[str]:
    if fit._cov is None:
        yield "There are no standard errors, because the fit was made with cov=None."
    elif fit._factor.root is None:
        yield "There are no standard errors, because this method keeps no factor."
    elif fit._cov != "classical":
        df = None if fit._spread is None or fit.status.ndim else fit._spread.df
        extra = (
            f", with {_count(df, 'degree')} of freedom" if df is not None and df < np.inf else ""
        )
        yield f"Standard errors and tests are {fit._cov}{extra}."
    if _is_penalised(fit):
        yield "The penalty biases the estimates, so there are no tests or intervals."


def _on_one(fit: "Fit") -> Iterator[str]:
    if fit.status == Status.RANK_DEFICIENT:
        cause = "There are too few rows" if fit.nobs <= fit.rank else "Columns are collinear"
        yield (
            f"{cause} (rank {fit.rank} of {len(fit.param_names)}): the data do not determine "
            f"{_loose(fit)}. Those estimates are the smallest that fit, with no standard errors."
        )
    if fit.df_resid == 0:
        yield "No residual degrees of freedom are left, so there are no standard errors."
    elif np.isnan(fit.r2):
        yield "The target is constant."
    elif fit._unexplained <= (EXACT_FIT * np.finfo(fit.rss.dtype).eps) ** 2:
        yield "The fit is exact up to rounding, so standard errors and tests mean little."


def _is_penalised(fit: "Fit") -> bool:
    return fit._ridge is not None and bool((fit._ridge > 0).any())


def _loose(fit: "Fit") -> str:
    """The parameters that some rank-deficient problem does not identify."""
    if fit._factor.identified is None:
        return "every parameter"
    loose = ~np.asarray(fit._factor.identified) & (fit.status == Status.RANK_DEFICIENT)[..., None]
    names = np.array(fit.param_names)[loose.reshape(-1, loose.shape[-1]).any(0)]
    return listing(names.tolist())


def _count(number: Any, noun: str) -> str:
    return f"{number:.{0 if number % 1 == 0 else 2}f} {noun}{'' if number == 1 else 's'}"


def _number(value: float, digits: int = 4) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value and not 1e-4 <= abs(value) < 1e7:
        return f"{value:.{digits - 1}e}"
    return f"{value:.{_decimals(value, digits)}f}"


def _decimals(value: float, digits: int) -> int:
    return max(digits - 1 - math.floor(math.log10(abs(value))), 0) if value else 0


def _column(values: np.ndarray, digits: int = 4) -> list[str]:
    """Numbers with their decimal points in line, unless their sizes are too far apart for that."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if not sizes.size or sizes.min() < 1e-4 or sizes.max() > min(1e7, 1e5 * sizes.min()):
        return [_number(value, digits) for value in values]
    decimals = _decimals(sizes.min(), digits)
    return [f"{value:.{decimals}f}" if np.isfinite(value) else _number(value) for value in values]


def _spread(values: np.ndarray, whole: bool = False) -> list[str]:
    if not (values := values[np.isfinite(values)]).size:
        return ["NaN"] * len(QUANTILES)
    quantiles = np.quantile(values, list(QUANTILES.values()))
    return [f"{q:.0f}" if whole else _number(q) for q in quantiles]


def _pvalue(log_p: float) -> str:
    """From the logarithm, so that a p-value too small for a float still shows its size."""
    if not math.isfinite(log_p):
        return "NaN" if math.isnan(log_p) else "0"
    if log_p >= math.log(1e-4):
        return f"{math.exp(log_p):.4f}"
    power, fraction = divmod(float(log_p) / math.log(10), 1)
    mantissa, carry = f"{10**fraction:.1e}".split("e")
    return f"{mantissa}e{int(power) + int(carry):03d}"
