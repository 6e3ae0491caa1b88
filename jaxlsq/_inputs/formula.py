"""Expand a formula on a frame. formulaic parses and encodes; gaps and sizes are handled here.

Left to itself formulaic drops one target's gaps from all, and codes a missing or new category as
the reference level. So each factor is evaluated first, and formulaic is shown only sound values.
"""
# mypy: disable-error-code="import-untyped"

import ast
import dataclasses
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .frames import backend_of, factorise, series_to_numbers, wrap
from .labels import FormulaState
from .messages import listing, warn_caller

try:
    import formulaic
    import narwhals.stable.v2 as nw
    import pandas as pd
    from formulaic.errors import DataMismatchWarning, FormulaicError
    from formulaic.materializers import FactorValues
    from formulaic.parser.types import Factor, Term
    from formulaic.transforms import TRANSFORMS
    from formulaic.utils.layered_mapping import LayeredMapping
    from formulaic.utils.stateful_transforms import stateful_eval
except ImportError as error:
    raise ImportError("ols needs formulaic: pip install 'jaxlsq[formula]'") from error

# By default terms may expand to this many columns, and on long frames to this many numbers (2 GiB).
MAX_COLUMNS, MAX_NUMBERS = 2000, 2**28
# However long the frame, this many columns are a model and not a mistake.
SURELY_INTENDED = 64


class Columns(Mapping[str, Any]):
    """A frame's columns as pandas series, converted when they are asked for."""

    def __init__(self, frame: Any) -> None:
        self.frame = wrap("frame", pd.DataFrame(frame) if isinstance(frame, dict) else frame)
        if not isinstance(self.frame, nw.DataFrame):
            raise TypeError(
                "frame must be a pandas, Polars or Arrow frame, or a dict of columns; got "
                f"{type(frame).__name__}"
            )
        self.rows, self.names = len(self.frame), {str(name): name for name in self.frame.columns}
        self.converted: dict[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Any:
        if name not in self.converted:
            self.converted[name] = _to_pandas(f"column {name!r}", self.series(name))
        return self.converted[name]

    def series(self, name: str) -> Any:
        """The column as Narwhals has it."""
        if name not in self.names:
            raise ValueError(f"the frame has no column {name!r}; it has {listing(list(self))}")
        return self.frame.get_column(self.names[name])


def _to_pandas(name: str, series: Any) -> Any:
    dtype, native = series.dtype, series.to_native()
    if backend_of(native) == "pandas" and (dtype == nw.Datetime or native.dtype == "category"):
        return native.reset_index(drop=True)
    if dtype.is_temporal():
        values = pd.Series(
            (series.cast(nw.Datetime("ms")) if dtype == nw.Date else series).to_numpy()
        )
        zone = getattr(dtype, "time_zone", None)
        return values.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else values
    try:
        values = series_to_numbers(name, series)
    except TypeError:
        levels, codes = factorise(name, native)
        labels = pd.Categorical.from_codes(codes, levels)
        return pd.Series(labels.set_categories(dtype.categories) if dtype == nw.Enum else labels)
    # Powers and products of integers would wrap around; only identifiers need more than 53 bits.
    if values.dtype.kind in "iu" and np.abs(values).max(initial=0) < 2**53:
        values = values.astype(float)
    return pd.Series(values, copy=False)


class _Reader(Mapping[str, Any]):
    """Some rows of `columns`, with a record of which columns were read."""

    def __init__(self, columns: Columns, rows: np.ndarray | None = None) -> None:
        self.columns, self.rows, self.read = columns, rows, set[str]()

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Any:
        if name not in self.columns:
            raise KeyError(name)
        self.read.add(name)
        column = self.columns[name]
        return column if self.rows is None else column[self.rows].reset_index(drop=True)


@dataclasses.dataclass
class _Value:
    """A factor on each row of a frame."""

    values: Any  # a pandas Categorical, a 1-D array, or whatever several columns formulaic made
    present: np.ndarray
    metadata: Any = None  # formulaic's, for the contrasts of C(...)

    @property
    def is_category(self) -> bool:
        return isinstance(self.values, pd.Categorical)

    @property
    def is_column(self) -> bool:
        return type(self.values) is np.ndarray and self.values.ndim == 1

    @property
    def width(self) -> int:
        if self.is_category:
            return len(self.values.categories)
        return (
            len(self.values) if isinstance(self.values, dict) else math.prod(self.values.shape[1:])
        )


class Expansion:
    """A formula, and what it learnt from the frame that was fitted: levels, knots and means."""

    def __init__(self, state: FormulaState) -> None:
        """Each attribute is explained in `FormulaState`. Nothing is evaluated here."""
        self.right_side, self._weights, self._context = (
            state.right_side,
            state.weights,
            state.context,
        )
        self.targets = {text: Factor(text, eval_method=how) for text, how in state.targets}
        self._terms = [
            Term(Factor(text, eval_method=how) for text, how in term) for term in state.terms
        ]
        self.intercept = any(term.degree == 0 for term in self._terms)
        self.terms, self._transforms = state.features, dict(state.transforms)
        self._levels = {name: pd.Index(levels) for name, levels in state.levels.items()}
        self._seen = {name: pd.Index(levels) for name, levels in state.seen.items()}
        self._read = dict(state.read)
        self._spec: Any = None  # formulaic's plan of the columns, which the rest determines

    def state(self) -> FormulaState:
        """Of the context, it keeps only the entries that the formula takes from there."""
        targets = [as_text(factor) for factor in self.targets.values()]
        terms = [[as_text(factor) for factor in term.factors] for term in self._terms]
        used = {
            name
            for text, how in itertools.chain(targets, *terms)
            for name in _names_in(text, how)
            if name not in self._read.get(text, ())
        }
        context = {
            name: value
            for name, value in self._context.items()
            if name in used and not (name in TRANSFORMS and value is TRANSFORMS[name])
        }
        return FormulaState(
            right_side=self.right_side,
            targets=targets,
            terms=terms,
            weights=self._weights,
            context=context,
            features=self.terms,
            transforms=self._transforms,
            levels={name: levels.to_numpy() for name, levels in self._levels.items()},
            seen={name: levels.to_numpy() for name, levels in self._seen.items()},
            read=self._read,
        )

    @classmethod
    def parse(
        cls,
        formula: str,
        columns: Columns,
        targets: Sequence[str] | None,
        reserved: Sequence[str],
        weights: str | None,
        context: Mapping[str, Any] | None,
    ) -> "Expansion":
        """Parse `formula`. Its `.` is every column but the targets and the `reserved` ones."""
        free = [name for name in columns if name not in (*reserved, *(targets or ()))]
        left, right = _parse(formula, free)
        if bool(left) == bool(targets):
            raise ValueError(
                "name the targets on the left of the formula, as in 'y ~ x', or else in targets=, "
                f"as in ols('~ x', frame, targets=['y']); got {formula!r} and targets={targets!r}"
            )
        left = left or [Factor(name, eval_method="lookup") for name in targets or ()]
        state = FormulaState(
            right_side=" ".join(formula.rpartition("~")[2].split()),
            targets=[as_text(factor) for factor in left],
            terms=[[as_text(factor) for factor in term.factors] for term in right],
            weights=weights,
            context=dict(context or {}),
            features={},
            transforms={},
            levels={},
            seen={},
            read={},
        )
        return cls(state)

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(name for names in self.terms.values() for name in names)

    def learn(self, columns: Columns, wanted: np.ndarray, max_columns: int | None) -> np.ndarray:
        """The design `[n, p]`. A level gets a column only if it has a whole, `wanted` row."""
        factors = self._factors(columns)
        counts = np.logical_and.reduce([wanted, *(value.present for value in factors.values())])
        for name, value in factors.items():
            if value.is_category:
                if not counts.any():
                    raise ValueError(f"no row is complete, so {name} has no levels")
                self._seen[name] = value.values.categories
                self._levels[name] = self._seen[name][np.unique(value.values.codes[counts])]
        self._restrict(factors)
        self._check_size(factors, columns.rows, max_columns)
        return self._encode(factors, columns.rows)

    def design(self, frame: Any) -> np.ndarray:
        """The design of new rows; NaN where a value is missing or a level is new."""
        columns = frame if isinstance(frame, Columns) else Columns(frame)
        factors = self._factors(columns)
        self._restrict(factors)
        return self._encode(factors, columns.rows)

    def response(self, frame: Any, targets: Sequence[str]) -> np.ndarray:
        """`[n, k]`, each target with its own gaps."""
        columns = frame if isinstance(frame, Columns) else Columns(frame)
        parts = []
        for name in targets:
            if not (value := self._evaluate(self.targets[name], columns)).is_column:
                raise TypeError(
                    f"the target {name} must be one column of numbers, not text or a category"
                )
            parts.append(
                value.values
                if value.present.all()
                else np.where(value.present, value.values, np.nan)
            )
        return np.stack(parts).T

    def weights(self, frame: Any) -> np.ndarray | None:
        if self._weights is None:
            return None
        columns = frame if isinstance(frame, Columns) else Columns(frame)
        return series_to_numbers(f"column {self._weights!r}", columns.series(self._weights))

    def variables(self, terms: Iterable[str]) -> tuple[str, ...]:
        """The frame's columns that these terms read."""
        named = {_name(term): term for term in self._terms}
        read = (self._read.get(f.expr, ()) for term in terms for f in named[term].factors)
        return tuple(dict.fromkeys(name for names in read for name in names))

    def sweep(self, frame: Any, name: str, values: np.ndarray) -> Any:
        """A frame that repeats one whole row, but for `values` in one column."""
        columns = Columns(frame)
        row = np.full(len(values), np.isfinite(self.design(columns)).all(-1).argmax())
        fixed = {other: columns[other].array.take(row) for other in self.variables(self.terms)}
        return pd.DataFrame(fixed | {name: values})

    def _factors(self, columns: Columns) -> dict[str, _Value]:
        factors = {f.expr: f for term in self._terms for f in term.factors if not _is_literal(f)}
        return {name: self._evaluate(factor, columns) for name, factor in factors.items()}

    def _evaluate(self, factor: Any, columns: Columns) -> _Value:
        name = factor.expr
        if factor.eval_method is Factor.EvalMethod.LOOKUP:
            known = name in columns or name not in self._context
            self._read[name] = [name] * known
            return _classify(name, columns[name] if known else self._context[name], columns.rows)

        def run(reader: _Reader, state: dict[str, Any]) -> Any:
            layers = {"data": reader, "context": self._context, "transforms": TRANSFORMS}
            scope = LayeredMapping(*(LayeredMapping(v, name=k) for k, v in layers.items()))
            try:
                return stateful_eval(name, scope, {name: factor.metadata}, state, None)
            except Exception as error:
                raise ValueError(
                    f"cannot evaluate {name}: {type(error).__name__}: {error}"
                ) from error

        reader, state = _Reader(columns), self._transforms.get(name, {})
        values, present = run(reader, state), np.full(columns.rows, True)
        for read in reader.read:  # A comparison would turn a gap into False.
            present &= columns[read].notna().to_numpy()
        if (
            name not in self._transforms and state and not present.all()
        ):  # A gap would spoil a mean.
            run(_Reader(columns, present), state := {})
            values = run(reader, state)
        self._transforms[name], self._read[name] = state, sorted(reader.read)
        value = _classify(name, values, columns.rows)
        return dataclasses.replace(value, present=value.present & present)

    def _restrict(self, factors: dict[str, _Value]) -> None:
        """Give categories the levels of the fit. Rows of any other level become gaps."""
        for name, value in factors.items():
            if name not in self._levels:
                if value.is_category:
                    raise TypeError(
                        f"{name} held numbers in the fit, but here holds text or categories"
                    )
                continue
            labels = value.values if value.is_category else _categories(value.values)
            used = labels.categories[np.unique(labels.codes[value.present])]
            known = {level: code for code, level in enumerate(self._levels[name])}
            if new := [
                repr(level)
                for level in used
                if level not in known and level not in self._seen[name]
            ]:
                message = (
                    f"{name} has levels that the fit never saw, whose rows are NaN: {listing(new)}"
                )
                warn_caller(message, RuntimeWarning)
            codes = np.array([*(known.get(level, -1) for level in labels.categories), -1])[
                labels.codes
            ]
            value.values = pd.Categorical.from_codes(np.maximum(codes, 0), self._levels[name])
            value.present = value.present & (codes >= 0)

    def _check_size(self, factors: dict[str, _Value], rows: int, limit: int | None) -> None:
        if limit is None:
            limit = min(MAX_COLUMNS, max(SURELY_INTENDED, MAX_NUMBERS // max(rows, 1)))
        widths = {
            _name(term): math.prod(
                factors[f.expr].width for f in term.factors if not _is_literal(f)
            )
            for term in self._terms
        }
        if (total := sum(width for width in widths.values() if width > 1)) > limit:
            widest = max(widths, key=widths.__getitem__)
            raise ValueError(
                f"the term {widest} would expand to {widths[widest]} columns, and all such terms "
                f"to {total}, on {rows} rows; the limit is {limit}. If it holds identifiers, or "
                "numbers stored as text, leave it out or convert it. Otherwise raise max_columns."
            )

    def _encode(self, factors: dict[str, _Value], rows: int) -> np.ndarray:
        terms = [term for term in self._terms if term.degree]
        if all(len(term.factors) == 1 for term in terms) and all(
            v.is_column for v in factors.values()
        ):
            self._name_features({name: (name,) for name in factors})
            X = np.array([value.values for value in factors.values()]).reshape(len(factors), rows).T
        else:
            X = self._by_formulaic(factors, rows)
        if gaps := [~value.present for value in factors.values() if not value.present.all()]:
            X = np.where(np.logical_or.reduce(gaps)[:, None], np.nan, X)
        return X

    def _by_formulaic(self, factors: dict[str, _Value], rows: int) -> np.ndarray:
        def wrapped(value: _Value) -> Any:
            values = pd.Series(value.values) if value.is_category else value.values
            return values if value.metadata is None else FactorValues(values, value.metadata)

        def looked_up(term: Any) -> Any:
            return Term(
                f if _is_literal(f) else Factor(f.expr, eval_method="lookup") for f in term.factors
            )

        spec = self._spec or formulaic.ModelSpec.from_spec(
            formulaic.SimpleFormula(list(map(looked_up, self._terms))),
            na_action="ignore",
            output="numpy",
        )
        with warnings.catch_warnings(action="error", category=DataMismatchWarning):
            try:
                context = {name: wrapped(value) for name, value in factors.items()}
                matrix = spec.get_model_matrix(pd.DataFrame(index=range(rows)), context=context)
            except DataMismatchWarning as error:
                cause = str(error).partition(" They are being")[0]
                raise ValueError(f"a category has values outside its levels=. {cause}") from None
        self._spec = spec = matrix.model_spec
        parts = (part for part in spec.structure if part.term.degree)
        self._name_features({_name(part.term): tuple(part.columns) for part in parts})
        return np.asarray(matrix, float)[:, int(self.intercept) :]

    def _name_features(self, terms: dict[str, tuple[str, ...]]) -> None:
        """A loaded formula plans its columns anew, and they must be those of the coefficients."""
        if self.terms and list(terms.items()) != list(self.terms.items()):
            found = [name for names in terms.values() for name in names]
            raise ValueError(
                f"the formula now gives the columns {listing(found)}, but the fit has "
                f"{listing(self.features)}; use the context and the formulaic that it was made with"
            )
        self.terms = terms


def _parse(formula: Any, free: list[str]) -> tuple[list[Any], list[Any]]:
    """The factors on the left, and the terms on the right."""
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'y ~ a + b', got {type(formula).__name__}")
    try:
        parsed = formulaic.Formula(formula, _context={"__formulaic_variables_available__": free})
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"cannot parse the formula: {error}") from None
    left, right = getattr(parsed, "lhs", []), getattr(parsed, "rhs", parsed)
    if not all(isinstance(side, formulaic.SimpleFormula | list) for side in (left, right)):
        raise ValueError(f"a formula in several parts is not supported, got {formula!r}")
    if any(len(term.factors) != 1 or not term.degree for term in left):
        raise ValueError(f"each target must be one column or expression, got {formula!r}")
    return [term.factors[0] for term in left], list(right)


def as_text(factor: Any) -> tuple[str, str]:
    """A factor as `FormulaState` holds it."""
    return factor.expr, factor.eval_method.value


def _names_in(text: str, how: str) -> set[str]:
    """The variables and functions that a factor names. Backticks quote those that Python cannot."""
    if how != "python":
        return {text}
    tree = ast.parse(re.sub(r"`[^`]*`", "_", text).strip(), mode="eval")
    plain = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return plain | set(re.findall(r"`([^`]*)`", text))


def _name(term: Any) -> str:
    return ":".join(factor.expr for factor in term.factors)


def _is_literal(factor: Any) -> bool:
    return factor.eval_method is Factor.EvalMethod.LITERAL


def _classify(name: str, result: Any, rows: int) -> _Value:
    metadata = getattr(result, "__formulaic_metadata__", None)
    values = result if metadata is None else result.__wrapped__
    if isinstance(values, dict):
        return _Value(values, np.full(rows, True), metadata)
    if np.shape(values)[:1] != (rows,):
        raise ValueError(
            f"{name} must have a value for each of the {rows} rows, got {np.shape(values)}"
        )
    if np.ndim(values) > 1:
        return _Value(values, np.full(rows, True), metadata)
    series = pd.Series(values, copy=False)
    marked = metadata is not None and metadata.kind is Factor.Kind.CATEGORICAL
    if marked or series.dtype.kind == "O":
        labels = _categories(series)
        return _Value(labels, labels.codes >= 0, metadata)
    plain = isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf"
    numbers = series.to_numpy() if plain else series_to_numbers(name, wrap(name, series))
    numbers = numbers.astype(float, copy=False)
    return _Value(numbers, ~np.isnan(numbers))


def _categories(values: Any) -> Any:
    """Whole numbers are levels of their own kind, whether or not a gap has made them floats."""
    labels = pd.Categorical(values)
    levels = labels.categories
    if levels.dtype.kind == "f" and (np.abs(levels) < 2**53).all() and (levels % 1 == 0).all():
        return labels.rename_categories(levels.astype(int))
    return labels
