"""A fit's report, as text and as HTML."""

import dataclasses
import math
import textwrap
from collections.abc import Iterator
from typing import Any
lazy import html

import numpy as np

from .._inputs.messages import listing
from .._kernels.arrays import Array
from .._stages.solved import Solved
from .._statistics import inference
from .._status import Status
from .about import About, feature_names, param_names, target_names
from .hypothesis import f_test
from .warning import advice

WIDTH = 88
STARS = {0.001: "***", 0.01: "**", 0.05: "*", 0.1: "."}
QUANTILES = {"Min": 0, "25%": 0.25, "Median": 0.5, "75%": 0.75, "Max": 1}
# Residuals this small beside the target's own spread are rounding, in eps.
EXACT_FIT = 64


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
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


def make_report(solved: Solved, about: About, rows_given: Array | None, level: float) -> Report:
    """The report of one fit, or of the spread across a batch. The arrays are NumPy's."""
    with np.errstate(all="ignore"):
        notes = [*_on_rows(solved, about, rows_given), *_on_covariance(solved, about)]
        notes += _on_sides(solved, about)
        if solved.status.ndim:
            return _of_batch(solved, about, notes, level)
        return _of_one(solved, about, notes, level)


def _heading(solved: Solved, about: About) -> str:
    if _is_robust(solved):
        method = "Robust regression"
    elif _has_lasso(solved):
        method = "Elastic net" if _is_penalised(solved) else "Lasso"
    elif _is_penalised(solved):
        method = "Ridge regression"
    else:
        method = "Least squares" if solved.factor.log_weights is None else "Weighted least squares"
    targets = listing(target_names(solved, about), 3)
    if about.labels.formula is not None:
        return f"{method}: {targets} ~ {about.labels.formula.right_side}"
    return f"{method}: {targets} on {_count(solved.coef.shape[-1], 'feature')}"


def _of_one(solved: Solved, about: About, notes: list[str], level: float) -> Report:
    columns = [["", *param_names(solved, about)]]
    columns.append(["Estimate", *_column(inference.estimates(solved))])
    lines = list(_on_model(solved, about))
    if about.cov is not None and _any_number(errors := inference.stderr(solved)):
        columns.append(["Std. error", *_column(errors)])
    if about.cov is not None and _any_number(log_p := inference.log_pvalues(solved)):
        tails = f"{50 - 50 * level:g}%", f"{50 + 50 * level:g}%"
        limits, tvalues = inference.conf_int(solved, level), inference.tvalues(solved)
        columns += [[tail, *_column(side)] for tail, side in zip(tails, limits.T, strict=True)]
        letter = "z" if _is_known(solved) else "t"
        columns += [
            [f"{letter} value", *(f"{t:.2f}" if abs(t) < 1e5 else _number(t, 3) for t in tvalues)],
            [f"Pr(>|{letter}|)", *map(_pvalue, log_p)],
            ["", *(next((s for p, s in STARS.items() if v < math.log(p)), "") for v in log_p)],
        ]
        lines.insert(0, "Significance: " + ", ".join(f"{s} under {p}" for p, s in STARS.items()))

    notes = [] if solved.failed else [*notes, *_on_one(solved, about)]
    if (status := Status(int(np.asarray(solved.status)))) > Status.RANK_DEFICIENT:
        options = ["weights", "missing", "min_obs"]
        options += [] if _is_robust(solved) else ["ridge", "method", "rcond"]
        options += [] if solved.face is None else ["lasso", "bounds"]
        options += [] if solved.absorbed is None else ["absorb"]
        cures = advice(solved.has_intercept, solved.trace, options)
        notes.insert(0, f"The status is {status.name}: {cures[status]}.")
    title = f"{_heading(solved, about)}, {_count(solved.factor.nobs, 'row')}"
    return Report(title, [list(row) for row in zip(*columns, strict=True)], lines, notes)


def _of_batch(solved: Solved, about: About, notes: list[str], level: float) -> Report:
    kept, table = ~solved.failed, [["", *QUANTILES]]
    estimates = zip(param_names(solved, about), inference.estimates(solved)[kept].T, strict=True)
    table += [[name, *_quantiles(values)] for name, values in estimates]
    if about.cov is not None and _any_number(log_p := inference.log_pvalues(solved)[kept]):
        table[0] += ["Median std. error", f"p < {1 - level:.3g}"]
        for row, error, p in zip(table[1:], inference.stderr(solved)[kept].T, log_p.T, strict=True):
            tested = p[p == p]
            share = f"{np.mean(tested < math.log1p(-level)):.1%}" if tested.size else "NaN"
            row += [_quantiles(error)[2], share]
    blank = [""] * (len(table[0]) - len(QUANTILES) - 1)
    table.append([""] * len(table[0]))
    table.append(["R-squared", *_quantiles(inference.r2(solved)[kept]), *blank])
    table.append(["Rows", *_quantiles(inference.nobs(solved)[kept], whole=True), *blank])
    counts = np.bincount(solved.status.ravel(), minlength=len(Status))
    statuses = ", ".join(f"{counts[status]} {status.name}" for status in Status if counts[status])
    if deficient := counts[Status.RANK_DEFICIENT]:
        loose = _undetermined(solved, about)
        notes = [*notes, f"In {_count(deficient, 'fit')}, the data do not determine {loose}."]
    title = f"{_heading(solved, about)}, {_count(solved.status.size, 'fit')}"
    return Report(title, table, [f"Status: {statuses or 'none'}"], notes)


def _on_model(solved: Solved, about: About) -> Iterator[str]:
    """The lines under the table of one fit."""
    df, r2 = inference.df_resid(solved), inference.r2(solved)
    is_known = _is_known(solved)
    if df > 0 and is_known and solved.effective is None:  # Under decay rss is no χ².
        yield f"Residual chi-squared: {_number(solved.rss)} on {_count(df, 'degree')} of freedom"
    elif df > 0 and not is_known:
        sigma = _number(inference.sigma(solved))
        yield f"Residual standard error: {sigma} on {_count(df, 'degree')} of freedom"
    if np.isfinite(np.asarray(r2)):
        is_centred = (
            solved.has_intercept if solved.absorbed is None else solved.absorbed.has_constant
        )
        adjusted = f", adjusted: {inference.adjusted_r2(solved):.4f}" if df > 0 else ""
        yield f"R-squared{'' if is_centred else ' (uncentred)'}: {r2:.4f}{adjusted}"
    if about.cov is None:
        return
    if (test := f_test(solved, about, None, 0)).statistic >= 0 and is_known:
        yield (
            f"Wald chi-squared: {_number(test.statistic * test.df_num)} on "
            f"{_count(test.df_num, 'degree')} of freedom, p-value: {_pvalue(test.log_pvalue)}"
        )
    elif test.statistic >= 0:
        yield (
            f"F statistic: {_number(test.statistic)} on {test.df_num:.0f} and {test.df_denom:.0f} "
            f"degrees of freedom, p-value: {_pvalue(test.log_pvalue)}"
        )
    if np.isfinite(np.asarray(aic := inference.aic(solved))):
        likelihood, bic = inference.log_likelihood(solved), inference.bic(solved)
        yield f"Log-likelihood: {likelihood:.2f}, AIC: {aic:.2f}, BIC: {bic:.2f}"


def _on_rows(solved: Solved, about: About, rows_given: Array | None) -> Iterator[str]:
    if rows_given is None or not (dropped := rows_given - inference.nobs(solved)).any():
        return
    surely_unweighted = solved.factor.log_weights is None and about.cov is not None
    reason = "a missing value" + ("" if surely_unweighted else " or zero weight")
    if solved.status.ndim == 0:
        verb = "was" if dropped == 1 else "were"
        yield f"{dropped} of {rows_given} rows {verb} dropped for {reason}."
    else:
        yield (
            f"Rows were dropped for {reason} in {_count(np.count_nonzero(dropped), 'fit')}, up to "
            f"{dropped.max()} in each."
        )


def _on_covariance(solved: Solved, about: About) -> Iterator[str]:
    if about.cov is None:
        yield "There are no standard errors, because the fit was made with cov=None."
    elif solved.factor.root is None:
        yield "There are no standard errors, because this method keeps no factor."
    elif _is_known(solved):
        yield "Variances are taken as exactly 1/weight, so tests are normal and chi-squared."
    elif about.cov != "classical":
        df = None if solved.spread is None or solved.status.ndim else solved.spread.df
        extra = (
            f", with {_count(df, 'degree')} of freedom" if df is not None and df < np.inf else ""
        )
        yield f"Standard errors and tests are {about.cov}{extra}."
    if about.cov is not None and (unseen := inference.has_no_variance(solved)).any():
        names = np.array(param_names(solved, about))[unseen.reshape(-1, unseen.shape[-1]).any(0)]
        yield (
            f"There is no standard error for {listing(names.tolist())}: this covariance gives "
            "no variance beyond rounding. That happens when the fit forces the residuals to cancel "
            "in each cluster or row that bears on a parameter, as with a level for each cluster."
        )
    if (lost := inference.lost_without_a_cluster(solved)) is not None and lost.any():
        names = np.array(param_names(solved, about))[lost.reshape(-1, lost.shape[-1]).any(0)]
        yield (
            f"There is no standard error for {listing(names.tolist())}, and no joint test: "
            "without one of the clusters, the data do not determine every parameter."
        )
    if solved.effective is not None:
        yield "Weights decay, so degrees of freedom count the effective number of rows."
    if _is_penalised(solved) or _has_lasso(solved):
        yield "The penalty biases the estimates, so there are no tests or intervals."


def _on_sides(solved: Solved, about: About) -> Iterator[str]:
    if solved.face is None:
        return
    held = inference.active(solved)
    if held.any():
        names = np.array(feature_names(solved, about))[held.reshape(-1, held.shape[-1]).any(0)]
        edge = "at 0 by the lasso, or at a bound" if _has_lasso(solved) else "at a bound"
        where = f" in {_count(held.any(-1).sum(), 'fit')}" if solved.status.ndim else ""
        yield (
            f"Held {edge}{where}: {listing(names.tolist())}. A held coefficient has no standard "
            "error, and those of the others take it as known."
        )
    # At full rank, each direction that the free coefficients lack is a constraint.
    lacking = (~held).sum(-1) - solved.factor.rank
    if most := np.max(lacking, initial=0, where=solved.status == Status.OK):
        yield (
            f"The free coefficients obey {'up to ' * bool(solved.status.ndim)}"
            f"{_count(most, 'constraint')}, which the standard errors and degrees of freedom "
            "allow for."
        )


def _on_one(solved: Solved, about: About) -> Iterator[str]:
    if solved.status == Status.RANK_DEFICIENT and solved.trace is not None:
        yield "Columns are collinear: the data do not determine every parameter."
    elif solved.status == Status.RANK_DEFICIENT:
        rank = inference.rank(solved)
        size = len(param_names(solved, about)) - inference.active(solved).sum()
        size += 0 if solved.absorbed is None else solved.absorbed.rank
        cause = "There are too few rows" if solved.factor.nobs <= rank else "Columns are collinear"
        choice = "the smallest values that fit" if solved.face is None else "one of the optima"
        yield (
            f"{cause} (rank {rank} of {size}): the data do not determine "
            f"{_undetermined(solved, about)}. For those, params holds {choice}."
        )
    is_testable = (
        about.cov is not None and solved.face is not None and inference.df_tests(solved) > 0
    )
    if is_testable and math.isnan(f_test(solved, about, None, 0).statistic):
        yield "There is no F test: the side conditions rule out its hypothesis, or leave none."
    if _is_known(solved):
        return
    if inference.df_resid(solved) == 0:
        yield "No residual degrees of freedom are left, so there are no standard errors."
    elif np.isnan(np.asarray(solved.unexplained)):
        yield "The target is constant."
    elif solved.unexplained <= (EXACT_FIT * np.finfo(solved.coef.dtype).eps) ** 2:
        yield "The fit is exact up to rounding, so standard errors and tests mean little."


def _is_known(solved: Solved) -> bool:
    return bool(np.any(inference.has_known_variance(solved)))


def _is_robust(solved: Solved) -> bool:
    return solved.scale is not None


def _is_penalised(solved: Solved) -> bool:
    return solved.ridge is not None and bool((solved.ridge > 0).any())


def _has_lasso(solved: Solved) -> bool:
    return solved.face is not None and bool(solved.face.has_lasso.any())


def _undetermined(solved: Solved, about: About) -> str:
    """The parameters that some rank-deficient problem does not identify."""
    if solved.factor.identified is None:
        return "every parameter"
    loose = ~solved.factor.identified & (solved.status == Status.RANK_DEFICIENT)[..., None]
    names = np.array(param_names(solved, about))[loose.reshape(-1, loose.shape[-1]).any(0)]
    return listing(names.tolist())


def _any_number(values: Array) -> bool:
    return bool((values == values).any())


def _count(number: Any, noun: str) -> str:
    return f"{number:.{0 if number % 1 == 0 else 2}f} {noun}{'' if number == 1 else 's'}"


def _number(value: Any, digits: int = 4) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value and not 1e-4 <= abs(value) < 1e7:
        return f"{value:.{digits - 1}e}"
    return f"{value:.{_decimals(value, digits)}f}"


def _decimals(value: float, digits: int) -> int:
    return max(digits - 1 - math.floor(math.log10(abs(value))), 0) if value else 0


def _column(values: Array, digits: int = 4) -> list[str]:
    """Numbers with their decimal points in line, unless their sizes are too far apart for that."""
    values = np.asarray(values)
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if not sizes.size or sizes.min() < 1e-4 or sizes.max() > min(1e7, 1e5 * sizes.min()):
        return [_number(value, digits) for value in values]
    decimals = _decimals(sizes.min(), digits)
    return [f"{value:.{decimals}f}" if np.isfinite(value) else _number(value) for value in values]


def _quantiles(values: Array, whole: bool = False) -> list[str]:
    values = np.asarray(values)
    if not (values := values[np.isfinite(values)]).size:
        return ["NaN"] * len(QUANTILES)
    quantiles = np.quantile(values, list(QUANTILES.values()))
    return [f"{q:.0f}" if whole else _number(q) for q in quantiles]


def _pvalue(log_p: Any) -> str:
    """From the logarithm, so that a p-value too small for a float still shows its size."""
    if not math.isfinite(log_p):
        return "NaN" if math.isnan(log_p) else "0"
    if log_p >= math.log(1e-4):
        return f"{math.exp(log_p):.4f}"
    power, fraction = divmod(float(log_p) / math.log(10), 1)
    mantissa, carry = f"{10**fraction:.1e}".split("e")
    return f"{mantissa}e{int(power) + int(carry):03d}"
