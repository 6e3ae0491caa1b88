"""A table of several fits, as text, HTML and LaTeX."""

import dataclasses
import math
import numbers
import re
from collections.abc import Iterator, Sequence

import numpy as np

from .._statistics import inference
from .._status import Status
from .evaluation import evaluate
from .fit import Fit
from .lineup import Entry, Fits, choose_parameters, line_up
from .panel_fit import WEAK_F, PanelFit
from .report import STARS, Report, _has_lasso, _is_penalised, _number

TITLE = "Estimates, with standard errors in parentheses"
# More columns than this are data, which `to_frame` serves better.
MAX_COLUMNS = 50
# The summary's dot would read as a decimal point here, where it touches the number.
MARKS = {p: mark for p, mark in STARS.items() if "*" in mark}
LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # After the `\\` that ends a row, LaTeX would take `[` or `*` for an argument.
    | {character: "{" + character + "}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
    }
)


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """Fits side by side. It shows as text in a terminal, and as HTML in a notebook.

    Each row holds its label, then a cell for each fit.
    """

    headings: list[list[str]]  # the fits' names, then their targets
    estimates: list[list[str]]  # for each parameter: its estimates, then their standard errors
    statistics: list[list[str]]
    notes: list[str]

    def __repr__(self) -> str:
        def padded(cell: str) -> str:
            """With room for the stars, so that the last digits line up."""
            return cell + " " * (3 - len(cell) + len(cell.rstrip("*)")))

        def plain(rows: list[list[str]]) -> list[list[str]]:
            return [[label, *(cell + " " * 3 for cell in cells)] for label, *cells in rows]

        estimates = [[label, *map(padded, cells)] for label, *cells in self.estimates]
        blank = [""] * len(self.headings[0])
        rows = [*plain(self.headings), *estimates, blank, *plain(self.statistics)]
        return repr(Report(TITLE, rows, [], self.notes))

    def to_html(self) -> str:
        """What a notebook shows."""
        rows = [*self.headings, *self.estimates, *self.statistics]
        return Report(TITLE, rows, [], self.notes)._repr_html_()

    _repr_html_ = to_html

    def to_latex(self) -> str:
        """A `tabular` environment, which needs no package."""

        def rows(cells: list[list[str]]) -> list[str]:
            return [" & ".join(row) + r" \\" for row in cells]

        width = len(self.headings[0])
        headings = [list(map(_latex_text, row)) for row in self.headings]
        estimates = [[_latex_text(row[0]), *map(_latex_number, row[1:])] for row in self.estimates]
        statistics = [list(map(_latex_text, row)) for row in self.statistics]
        notes = [
            [rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {_latex_text(note)}}}"]
            for note in [f"{TITLE}.", *self.notes]
        ]
        lines = [rf"\begin{{tabular}}{{l{'c' * (width - 1)}}}"]
        for part in (headings, estimates, statistics, notes):
            lines += [r"\hline", *rows(part)]
        return "\n".join([*lines, r"\end{tabular}"])


def table(fits: Fits, keep: str | Sequence[str] | None = None, *, digits: int = 4) -> Table:
    """Fits side by side: estimates with their standard errors and stars, rows and R².

    Args:
        fits: A list of fits, or a dict whose keys head the columns. A batch gives a column for each
            problem and target.
        keep: The parameters or terms to show, in this order. By default, all.
        digits: The significant digits of estimates and standard errors.

    Example:
        >>> import jaxlsq
        >>> x, y = [1, 2, 3, 4], [2, 4, 5, 9]
        >>> table({"line": jaxlsq.fit(x, y), "HC1": jaxlsq.fit(x, y, cov="HC1")}, "x0").estimates
        [['x0', '2.200*', '2.200*'], ['', '(0.4243)', '(0.3589)']]
    """
    if not (isinstance(digits, numbers.Integral) and digits > 0):
        raise ValueError(f"digits must be a positive integer, got {digits!r}")
    entries = line_up(fits, MAX_COLUMNS)
    names = choose_parameters(entries, keep)
    headings = [
        ["", *(entry.name for entry in entries)],
        ["Target", *(entry.fit.target_names[0] for entry in entries)],
    ]
    labels = [label for name in names for label in (name, "")]
    columns = [list(_cells(entry, names, digits)) for entry in entries]
    estimates = [list(row) for row in zip(labels, *columns, strict=True)]
    found = [_statistics(entry.fit) for entry in entries]
    statistics = [[label, *(each[label] for each in found)] for label in found[0]]
    statistics = [row for row in statistics if any(row[1:])]
    return Table(headings, estimates, statistics, list(_notes(entries)))


def _cells(entry: Entry, names: Sequence[str], digits: int) -> Iterator[str]:
    """Two for each name: the estimate with its stars, and the standard error if there is one."""
    fit = entry.fit
    errors = log_pvalues = np.full(len(names), np.nan)
    if fit.about.cov is not None:
        errors, log_pvalues = entry.pick(fit.stderr, names), entry.pick(fit.log_pvalues, names)
    for name, estimate, error, log_p in zip(
        names, entry.estimates(names), errors, log_pvalues, strict=True
    ):
        stars = next((mark for p, mark in MARKS.items() if log_p < math.log(p)), "")
        yield _number(estimate, digits) + stars if name in fit.param_names else ""
        yield "" if math.isnan(error) else f"({_number(error, digits)})"


def _statistics(fit: Fit) -> dict[str, str]:
    """A fit's cells under the estimates. Those that do not apply to it are empty."""

    def share(value: float) -> str:
        return "NaN" if math.isnan(value) else f"{value:z.4f}"

    absorbed, r2 = fit.solved.absorbed, share(float(fit.r2))
    is_centred = fit.has_intercept if absorbed is None else bool(absorbed.has_constant)
    absorbs = absorbed is not None and absorbed.rank > 0
    within = share(float(evaluate(inference.within_r2, fit.solved))) if absorbs else ""
    return {
        "Rows": f"{fit.nobs:.0f}",
        "R-squared": r2 if is_centred else "",
        "R-squared (uncentred)": "" if is_centred else r2,
        "Within R-squared": within,
        "Covariance": fit.about.cov or "none",
    }


def _notes(entries: Sequence[Entry]) -> Iterator[str]:
    yield "Significance: " + ", ".join(f"{mark} under {p}" for p, mark in MARKS.items())
    for name, fit in entries:
        if (status := Status(int(fit.status))) != Status.OK:
            yield f"The status of {name} is {status.name}."
        if isinstance(fit, PanelFit) and fit.first and (fit.first.statistic < WEAK_F).any():
            yield f"The instruments of {name} are weak: a first-stage F is under {WEAK_F}."
        if _is_penalised(fit.solved) or _has_lasso(fit.solved):
            yield f"A penalty biases the estimates of {name}, so they have no stars."


def _latex_text(text: str) -> str:
    # A blank line would end the paragraph, and two hyphens would become a dash.
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(LATEX))


def _latex_number(cell: str) -> str:
    """A cell that `_cells` wrote, as mathematics."""
    if not any(map(str.isdigit, cell)):
        return cell
    number = cell.rstrip("*")
    stars = cell.removeprefix(number)
    number = re.sub(r"e([+-]\d+)", lambda power: rf"\times 10^{{{int(power[1])}}}", number)
    return f"${number}{{}}^{{{stars}}}$" if stars else f"${number}$"
