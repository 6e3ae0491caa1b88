"""The ways to state linear combinations of the parameters: text, weights by name, or a matrix."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._kernels.arrays import Array, is_jax_array, namespace
from .conversion import ArrayInput, as_array
from .equations import Form, position, read_forms
from .frames import column_names, index_of
from .messages import listing

# The parameters of each of a formula's terms.
type Terms = Mapping[str, Sequence[str]]
type WeightsByName = Mapping[str, ArrayInput]
type CombinationsInput = str | Sequence[str] | WeightsByName | Sequence[WeightsByName] | ArrayInput


class Combinations(NamedTuple):
    """`matrix @ params − values`."""

    matrix: Array  # [r, P]
    values: np.ndarray  # [r]
    is_single: bool  # whether it came as one combination, and not as a list or matrix of them
    labels: tuple[str, ...] | None = None  # None unless it came as text
    has_equation: bool = False


def read_combinations(
    argument: str, given: Any, names: Sequence[str], terms: Terms
) -> Combinations:
    """`given` as combinations of the parameters that have these `names`."""
    if isinstance(given, str):
        return _from_text(argument, [given], names, terms, is_list=False)
    if (texts := _texts(given)) is not None:
        return _from_text(argument, texts, names, terms, is_list=True)
    matrix = as_array(argument, _in_order(argument, given, names))
    if matrix.ndim not in (1, 2) or matrix.shape[-1] != len(names) or not matrix.size:
        raise ValueError(
            f"{argument} must be text, a list of texts, or weights of shape [r, {len(names)}] "
            f"with a column for each of {listing(names)}; got shape {matrix.shape}"
        )
    is_finite = is_jax_array(matrix) or np.isfinite(np.asarray(matrix)).all()
    if matrix.dtype.kind == "c" or not is_finite:
        raise ValueError(f"the weights in {argument} must be real and finite")
    rows = matrix.reshape(-1, len(names))
    return Combinations(rows, np.zeros(len(rows)), is_single=matrix.ndim == 1)


def members(name: str, names: Sequence[str], terms: Terms) -> Sequence[str] | None:
    """The parameter of this name, or those of this term; None if there is neither."""
    if name in names:
        return [name]
    spaceless = {"".join(term.split()): made for term, made in terms.items()}
    return spaceless.get("".join(name.split()))


def positions(name: str, names: Sequence[str], terms: Terms) -> list[int]:
    """Where a parameter, or those of a formula's term, lie among `names`."""
    if (found := members(name, names, terms)) is None:
        known = f"; the terms are {listing(list(terms))}" if terms else ""
        raise ValueError(f"no parameter is named {name!r}: they are {listing(names)}{known}")
    if any(names.count(member) > 1 for member in found):
        raise ValueError(f"several parameters are named {name!r}; rename the column")
    return [names.index(member) for member in found]


def _texts(given: Any) -> list[str] | None:
    """The items of a list, array or series that holds only text."""
    if not isinstance(given, list | tuple) and (is_jax_array(given) or np.ndim(given) != 1):
        return None
    items = list(given)
    return list(map(str, items)) if items and all(isinstance(i, str) for i in items) else None


def _from_text(
    argument: str, texts: Sequence[str], names: Sequence[str], terms: Terms, *, is_list: bool
) -> Combinations:
    forms = [form for text in texts for form in _forms(argument, text, names, terms)]
    rows = np.array([form.row for form in forms]).reshape(len(forms), len(names) + 1)
    return Combinations(
        rows[:, :-1],
        0 - rows[:, -1],
        is_single=not is_list and len(forms) == 1,
        labels=tuple(form.text for form in forms),
        has_equation=any(form.is_equation for form in forms),
    )


def _forms(argument: str, text: str, names: Sequence[str], terms: Terms) -> list[Form]:
    if members(text, names, terms) is not None:
        return [
            Form(names[j], np.eye(1, len(names) + 1, j)[0], is_equation=False)
            for j in positions(text, names, terms)
        ]
    try:
        return read_forms(argument, text, names)
    except ValueError as error:
        if whole := [term for term in terms if term not in names]:
            raise ValueError(f"{error}. These terms can stand alone: {listing(whole)}") from None
        raise


def _in_order(argument: str, given: Any, names: Sequence[str]) -> Any:
    """`given`, with any weights that go by name put in the order of `names`."""
    if isinstance(given, list | tuple) and any(map(_has_labels, given)):
        rows = [as_array(argument, _in_order(argument, row, names)) for row in given]
        return namespace(*rows).stack(rows)
    if isinstance(given, Mapping):
        return _by_name(argument, given, names)
    labels = column_names(given) if getattr(given, "ndim", 2) == 2 else index_of(given)
    if labels is None or _go_by_position(list(labels), names):
        return given
    if len(set(labels)) < len(labels):
        raise ValueError(f"{argument} gives a label twice; to go by position, pass an array")
    return _by_name(argument, dict(zip(labels, as_array(argument, given).T, strict=True)), names)


def _has_labels(weights: Any) -> bool:
    return isinstance(weights, Mapping) or index_of(weights) is not None


def _go_by_position(labels: Sequence[Any], names: Sequence[str]) -> bool:
    """Whether every label of a frame or series that names a parameter is at its position."""
    if len(labels) != len(names):
        return set(labels).isdisjoint(names)
    return all(own == name or own not in names for own, name in zip(labels, names, strict=True))


def _by_name(argument: str, weights: Mapping[Any, Any], names: Sequence[str]) -> Array:
    """A parameter that is not named has weight 0."""
    if not weights:
        raise ValueError(f"{argument} names no parameter; they are {listing(names)}")
    columns = [as_array(argument, 0.0)] * len(names)
    for name, weight in weights.items():
        try:
            at = position(str(name), names)
        except ValueError as error:
            raise ValueError(f"in {argument}, {error}") from None
        columns[at] = as_array(f"the weight of {name} in {argument}", weight)
    xp = namespace(*columns)
    return xp.stack(xp.broadcast_arrays(*columns), -1)
