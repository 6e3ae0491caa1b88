"""Expand a formula on a frame: first on that of the fit, which it learns from, then on new ones."""
# mypy: disable-error-code="import-untyped"

import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

try:
    import formulaic  # noqa: F401
except ImportError as error:
    raise ImportError("ols needs formulaic: pip install 'jaxlsq[formula]'") from error

import pandas as pd

from .columns import Columns, times_of
from .conversion import as_array
from .dependence import dependence, fingerprint, starts_with
from .encoding import Value, encode_terms
from .expressions import Factor, names_in, read_expression, term_name, variable_factors
from .gaps import as_matrix, gaps_among, has_rows
from .interpreter import Interpreter, Lesson
from .labels import FormulaState
from .messages import listing, warn_caller
from .named_columns import is_single
from .numbering import Numbered, renumber
from .parsing import parse
from .transforms import FUNCTIONS
from .width import Limit

# Among what a factor has learnt: the values that it had, if other rows would change them.
FITTED = "fitted rows"


class Expansion:
    """A formula, and what it learnt from the frame that was fitted: levels, knots and means."""

    def __init__(self, state: FormulaState, lesson: Lesson | None = None) -> None:
        """With a `lesson`, what is learnt is written into `state`. Nothing is evaluated here."""
        self._state, self._lesson = state, lesson
        self.targets = {text: Factor(text, how) for text, how in state.targets}
        self._terms = [tuple(Factor(*factor) for factor in term) for term in state.terms]
        self.intercept = any(not variable_factors(term) for term in self._terms)

    @classmethod
    def parse(
        cls,
        formula: str,
        columns: Columns,
        *,
        targets: Sequence[str] | None,
        reserved: Sequence[str],
        weights: str | None,
        context: Mapping[str, Any] | None,
        max_columns: int | None,
        is_windowed: bool,
    ) -> Expansion:
        """Parse `formula`. Its `.` is every column but the targets and the `reserved` ones."""
        limit = Limit.of(max_columns, columns.rows)
        parsed = parse(formula, list(columns), targets, reserved, limit)
        state = FormulaState(
            right_side=parsed.right_side,
            targets=[(text, how) for text, how in parsed.targets],
            terms=[[(text, how) for text, how in term] for term in parsed.terms],
            weights=weights,
            context=dict(context or {}),
            features={},
            transforms={},
            levels={},
            seen={},
            read={},
            by=columns.by,
        )
        return cls(state, Lesson(limit, is_windowed))

    def state(self) -> FormulaState:
        """Of the context, it keeps copies of the entries that the formula takes from there."""
        used: set[str] = set()
        for factor in itertools.chain(self.targets.values(), *self._terms):
            used |= names_in(factor) - set(self._state.read.get(factor.text, ()))
            used |= read_expression(factor.text).called() if factor.how == "python" else set()
        context = {
            name: value if callable(value) or is_single(value) else copy.copy(value)
            for name, value in self._state.context.items()
            if name in used and not (name in FUNCTIONS and value is FUNCTIONS[name])
        }
        return self._state._replace(context=context)

    @property
    def right_side(self) -> str:
        return self._state.right_side

    @property
    def terms(self) -> Mapping[str, tuple[str, ...]]:
        return self._state.features

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(name for names in self.terms.values() for name in names)

    def learn(self, columns: Columns, wanted: np.ndarray) -> np.ndarray:
        """The design `[n, p]`. A level gets a column only if it has a whole, `wanted` row."""
        assert self._lesson is not None
        factors = self._factors(columns)
        counts = np.logical_and.reduce([wanted, *(value.present for value in factors.values())])
        for name, value in factors.items():
            if not value.is_category:
                continue
            if columns.codes is not None:
                counts &= columns.codes >= 0
            if not counts.any():
                raise ValueError(f"no row is complete, so {name} has no levels")
            self._state.seen[name] = levels = value.values.distinct.copy()
            self._state.levels[name] = levels[np.unique(value.values.codes[counts])]
        self._restrict(factors)
        self._check_size(factors, self._lesson.limit)
        for name, value in factors.items():
            if value.is_category and value.metadata is None:
                _warn_of_numbers(name, value.values.distinct, columns)
        X, features = encode_terms(self._terms, factors, columns.rows)
        self._state.features.update(features)
        self._state = self._state._replace(zones=columns.zones())
        return X

    def design(self, frame: Any, groups: Mapping[str, Any] | None = None) -> np.ndarray:
        """The design of new rows; NaN where a value is missing or a level is new."""
        columns = self._columns(frame, groups)
        factors = self._factors(columns)
        self._restrict(factors)
        X, features = encode_terms(self._terms, factors, columns.rows)
        if list(features.items()) != list(self.terms.items()):
            found = [name for names in features.values() for name in names]
            raise ValueError(
                f"the formula now gives the columns {listing(found)}, but the fit has "
                f"{listing(self.features)}; use the context and the formulaic that it was made with"
            )
        return X

    def response(
        self, frame: Any, targets: Sequence[str], groups: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """`[n, k]`, each target with its own gaps."""
        columns, parts = self._columns(frame, groups), []
        for name in targets:
            if not (value := self._evaluate(self.targets[name], columns)).is_column:
                raise TypeError(
                    f"the target {name} must be one column of numbers, not text or a category"
                )
            parts.append(value.values)
        return np.stack(parts).T

    def weights(self, frame: Any) -> Any:
        if (name := self._state.weights) is None:
            return None
        return as_array(f"column {name!r}", self._columns(frame).source.native(name))

    def variables(self, terms: Iterable[str]) -> tuple[str, ...]:
        """The frame's columns that these terms read."""
        named = {term_name(term): variable_factors(term) for term in self._terms}
        read = (self._state.read.get(f.text, ()) for term in terms for f in named[term])
        return tuple(dict.fromkeys(name for names in read for name in names))

    def sweep(self, frame: Any, name: str, values: np.ndarray) -> Any:
        """A frame that repeats one whole row, but for `values` in one column."""
        columns = self._columns(frame)
        row = np.full(len(values), np.isfinite(self.design(columns)).all(-1).argmax())
        fixed = {other: columns[other].array.take(row) for other in self.variables(self.terms)}
        if (times := times_of(columns[name])) is not None:
            dates = times.values.dtype.kind == "M"
            convert = pd.to_datetime if dates else pd.to_timedelta
            # Rounding must not carry the ends beyond the range that a spline learnt.
            known = times.values[~np.isnat(times.values)]
            values = np.clip(convert(values, unit="s").to_numpy(), known.min(), known.max())
            if times.zone is not None:
                return fixed | {name: pd.DatetimeIndex(values, tz="UTC")}
        return fixed | {name: values}

    def _columns(self, frame: Any, groups: Mapping[str, Any] | None = None) -> Columns:
        if isinstance(frame, Columns):
            return frame
        return Columns(frame, self._state.by, groups, dict(self._state.zones))

    def _factors(self, columns: Columns) -> dict[str, Value]:
        factors = {f.text: f for term in self._terms for f in variable_factors(term)}
        return {name: self._evaluate(factor, columns) for name, factor in factors.items()}

    def _evaluate(self, factor: Factor, columns: Columns) -> Value:
        name, state = factor.text, self._state
        if factor.how == "python":
            result = self._interpret(name, columns)
        elif name in columns or name not in state.context:
            result = columns.named(name)
            if self._lesson is not None:
                state.read[name] = [name]
        else:
            result = state.context[name]
            columns.check_index(name, result)
        return Value.of(name, result, columns.index, as_labels=name in state.levels)

    def _interpret(self, text: str, columns: Columns) -> Any:
        state, lesson = self._state, self._lesson
        learnt = state.transforms.get(text, {})
        if lesson is not None:
            lesson.learner, lesson.may_cross_rows, learnt = None, False, {}
        interpreter = Interpreter(read_expression(text), columns, state.context, learnt, lesson)
        try:
            result = interpreter.run()
        except Exception as error:
            raise ValueError(f"cannot evaluate {text}: {type(error).__name__}: {error}") from error
        if lesson is not None:
            state.transforms[text], state.read[text] = learnt, sorted(interpreter.read)
            _check_dependence(text, result, interpreter, lesson)
        elif FITTED in learnt and not starts_with(as_matrix(result), learnt[FITTED]):
            raise ValueError(
                f"{text} depends on the other rows of its frame, so on these rows it does not mean "
                "what it meant in the fit. Use center, scale or a spline, which remember what they "
                "learnt, or make it a column of the frame first."
            )
        return result

    def _restrict(self, factors: dict[str, Value]) -> None:
        """Give categories the levels of the fit. Rows of any other level become gaps."""
        for name, value in factors.items():
            if name not in self._state.levels:
                if value.is_category:
                    raise TypeError(
                        f"{name} held numbers in the fit, but here holds text or categories"
                    )
                continue
            given, levels = value.values, self._state.levels[name]
            is_used = np.bincount(given.codes[value.present], minlength=len(given.distinct)) > 0
            if (is_new := is_used & (renumber(given, self._state.seen[name]) < 0)).any():
                new = listing([repr(level) for level in pd.Index(given.distinct[is_new]).tolist()])
                message = f"{name} has levels that the fit never saw, whose rows are NaN: {new}"
                warn_caller(message, RuntimeWarning)
            codes = np.append(renumber(given, levels), np.int32(-1))[given.codes]
            value.values, value.present = Numbered(levels, codes), codes >= 0

    def _check_size(self, factors: dict[str, Value], limit: Limit) -> None:
        widths = {}
        for term in self._terms:
            parts = [factors[factor.text].width for factor in variable_factors(term)]
            if len(parts) > 1 or math.prod(parts) > 1:
                widths[term_name(term)] = math.prod(parts)
        limit.check(
            widths,
            "If it holds identifiers, or numbers stored as text, leave it out or convert it. "
            "Otherwise",
        )


def _check_dependence(text: str, result: Any, interpreter: Interpreter, lesson: Lesson) -> None:
    """Keep later rows out of a window, and note a factor that other frames would change."""
    culprit, rows = lesson.learner, interpreter.n
    if lesson.may_cross_rows and has_rows(result, rows):
        values = as_matrix(result)
        gaps = gaps_among([interpreter.columns[name] for name in interpreter.read], rows)
        found = dependence(values, lambda part: interpreter.on(part).run(), gaps)
        if found.relearns:
            interpreter.learnt[FITTED] = fingerprint(values)
        if found.looks_ahead:
            culprit = culprit or text
    if lesson.is_windowed and culprit is not None:
        raise ValueError(
            f"{culprit} uses later rows, so each window would see the future. Write it with fixed "
            "numbers, as in I(x - 5), poly(x, 2, raw=True) or bs(x, knots=[...], lower_bound=..., "
            "upper_bound=...), or make it a column of the frame first."
        )


def _warn_of_numbers(name: str, levels: np.ndarray, columns: Columns) -> None:
    """Warn of text that is mostly numbers, as when one stray word spoils a column of a CSV file."""
    if name in columns and columns[name].dtype == "category":
        return
    text = [level for level in levels if isinstance(level, str)]
    numbers = pd.to_numeric(pd.Series(text, dtype=object).str.replace(",", ""), errors="coerce")
    if 2 * numbers.notna().sum() > len(levels):
        example = text[numbers.notna().argmax()]
        warn_caller(
            f"{name} holds text that looks like numbers, such as {example!r}, "
            f"and is fitted as a category of {len(levels)} levels. Convert it to numbers, or write "
            f"C({name}) if it is one.",
            RuntimeWarning,
        )
