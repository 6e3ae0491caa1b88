"""From the values of factors to the columns of a design.

Left to itself formulaic drops one target's gaps from all, and codes a missing or new category as
the reference level. So it is shown only sound values, and only chooses and multiplies contrasts.
"""
# mypy: disable-error-code="import-untyped"

import dataclasses
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning
from formulaic.parser import types

from .columns import holds_labels, levels_of, to_floats, typed
from .expressions import Term, term_name, variable_factors
from .gaps import missing_rows, unwrapped
from .numbering import Numbered

# formulaic knows a factor by its number between two characters that no text holds.
PLACEHOLDER = re.compile("\ufdd0(\\d+)\ufdd1")


@dataclasses.dataclass
class Value:
    """A factor on each row of a frame."""

    values: Any  # the `Numbered` levels, a 1-D array, or whatever several columns a transform made
    present: np.ndarray
    metadata: Any = None  # formulaic's, for the contrasts of C(...)

    @classmethod
    def of(cls, name: str, result: Any, index: Any, *, as_labels: bool = False) -> Value:
        """`as_labels` takes even numbers for labels, as they were in the fit."""
        values, metadata = unwrapped(result)
        if not isinstance(values, dict) and np.shape(values)[:1] != (len(index),):
            rows, found = len(index), np.shape(values)
            raise ValueError(f"{name} must have a value for each of the {rows} rows, got {found}")
        if isinstance(values, dict) or np.ndim(values) > 1:
            return cls(values, ~missing_rows(values), metadata)
        column = typed(name, values, index)
        is_marked = metadata is not None and metadata.kind is types.Factor.Kind.CATEGORICAL
        if as_labels or is_marked or holds_labels(column):
            levels = levels_of(name, column)
            return cls(levels, levels.codes >= 0, metadata)
        numbers = to_floats(name, column)
        return cls(numbers, ~np.isnan(numbers))

    @property
    def is_category(self) -> bool:
        return isinstance(self.values, Numbered)

    @property
    def is_column(self) -> bool:
        return type(self.values) is np.ndarray and self.values.ndim == 1

    @property
    def width(self) -> int:
        if self.is_category:
            return len(self.values.distinct)
        if isinstance(self.values, dict):
            return len(self.values)
        return math.prod(self.values.shape[1:])

    def for_formulaic(self) -> Any:
        values = self.values
        if self.is_category:
            codes = np.maximum(values.codes, 0)
            values = pd.Series(pd.Categorical.from_codes(codes, pd.Index(values.distinct)))
        return values if self.metadata is None else formulaic.FactorValues(values, self.metadata)


def encode_terms(
    terms: Sequence[Term], factors: Mapping[str, Value], rows: int
) -> tuple[np.ndarray, dict[str, tuple[str, ...]]]:
    """The design without any intercept, NaN in a row with a gap, and each term's features."""
    is_plain = all(len(term) == 1 for term in terms) and all(v.is_column for v in factors.values())
    if is_plain:
        features: dict[str, tuple[str, ...]] = {name: (name,) for name in factors}
        X = np.array([value.values for value in factors.values()]).reshape(len(factors), rows).T
    else:
        X, features = _by_formulaic(terms, factors, rows)
    if gaps := [~value.present for value in factors.values() if not value.present.all()]:
        X = np.where(np.logical_or.reduce(gaps)[:, None], np.nan, X)
    return X, features


def _by_formulaic(
    terms: Sequence[Term], factors: Mapping[str, Value], rows: int
) -> tuple[np.ndarray, dict[str, tuple[str, ...]]]:
    # Padded numbers keep the alphabetical order of the names, by which formulaic sorts factors.
    names = sorted(factors)
    hidden = {name: f"\ufdd0{rank:06}\ufdd1" for rank, name in enumerate(names)}

    def as_formulaic(term: Term) -> Any:
        return types.Term(
            types.Factor(text, eval_method="literal")
            if how == "literal"
            else types.Factor(hidden[text], eval_method="lookup")
            for text, how in term
        )

    formula = formulaic.SimpleFormula(list(map(as_formulaic, terms)))
    spec = formulaic.ModelSpec.from_spec(formula, na_action="ignore", output="numpy")
    context = {hidden[name]: value.for_formulaic() for name, value in factors.items()}
    with warnings.catch_warnings(action="error", category=DataMismatchWarning):
        try:
            matrix = spec.get_model_matrix(pd.DataFrame(index=range(rows)), context=context)
        except DataMismatchWarning as error:
            cause = str(error).partition(" They are being")[0]
            raise ValueError(f"a category has values outside its levels=. {cause}") from None
    features = {
        term_name(term): tuple(PLACEHOLDER.sub(lambda m: names[int(m[1])], c) for c in part.columns)
        for term, part in zip(terms, matrix.model_spec.structure, strict=True)
        if variable_factors(term)
    }
    return np.asarray(matrix, float)[:, len(terms) - len(features) :], features
