"""Read `bounds`, `constraints` and `lasso`."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, finite, is_jax, lift, namespace
from .._stages.sides import CORE_AXES, Sides
from .conversion import ArrayInput, as_array
from .equations import position, read_equations
from .frames import check_indexes, column_names, index_of

# A scalar, an array `[..., p]`, or values for some coefficients by name.
type ForEach = ArrayInput | Mapping[str, ArrayInput]
type BoundsOption = tuple[ForEach | None, ForEach | None] | None
type ConstraintsOption = tuple[ArrayInput, ArrayInput] | str | Sequence[str] | None

# A constraint whose entries lie beyond this power of two, either way, is rescaled.
ORDINARY_POWER = 32


class SideOptions(NamedTuple):
    """The three options, as the user gave them."""

    bounds: BoundsOption = None
    constraints: ConstraintsOption = None
    lasso: ForEach = 0.0

    @property
    def are_given(self) -> bool:
        return self.bounds is not None or self.constraints is not None or self._has_lasso

    @property
    def _has_lasso(self) -> bool:
        return not (self.lasso is None or (isinstance(self.lasso, int | float) and self.lasso == 0))

    def read(self, p: int, features: Sequence[str] | None) -> Sides | None:
        """Checked arrays, in the shapes that they came in; None if they ask for nothing."""
        if not self.are_given:
            return None
        names = features or [f"x{j}" for j in range(p)]
        lower, upper = _pair("bounds", self.bounds, "(lower, upper)", p)
        if isinstance(self.lasso, numbers.Real) and not 0 <= float(self.lasso) < np.inf:
            raise ValueError(f"lasso must be finite and not negative, got {self.lasso!r}")
        lasso = self.lasso if self._has_lasso else None
        sides = Sides(
            _for_each("the lower bound", lower, names, -np.inf),
            _for_each("the upper bound", upper, names, np.inf),
            _for_each("lasso", lasso, names, 0.0),
            *_constraints(self.constraints, names),
        )
        return sides if trees.leaves(sides) and p else None

    def by_position(self, features: Sequence[str]) -> dict[str, Any]:
        """As keywords for a function that will not know the names of the `features`."""
        lower, upper, lasso, A, b = self.read(len(features), features) or Sides()
        bounds = None if lower is None and upper is None else (lower, upper)
        return {"bounds": bounds, "constraints": None if A is None else (A, b), "lasso": lasso}


def _pair(name: str, given: Any, form: str, p: int) -> tuple[Any, Any]:
    if given is None:
        return None, None
    if not (isinstance(given, tuple | list) and len(given) == 2):
        found = type(given).__name__ + (
            f" of {len(given)}" if isinstance(given, tuple | list) else ""
        )
        raise TypeError(f"{name} must be a pair {form}, got a {found}")
    if p == 2 and isinstance(given, list) and all(isinstance(part, tuple) for part in given):
        raise TypeError(
            f"{name} must be a pair {form}, and a list of two tuples could be one for each "
            "coefficient; pass a tuple of two lists"
        )
    return given[0], given[1]


def _real(name: str, value: Any) -> Array:
    array = as_array(name, value)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, got dtype {array.dtype}")
    return array


def _labelled(value: Any, names: Sequence[str]) -> Any:
    """A pandas series whose index holds names, as a dict."""
    if (index := index_of(value)) is None or np.ndim(value) != 1:
        return value
    is_named = all(isinstance(label, str) for label in index) or set(map(str, index)) <= set(names)
    return dict(zip(index, value, strict=True)) if is_named else value


def _for_each(name: str, value: Any, names: Sequence[str], blank: float) -> Array | None:
    """`[..., p]`, `[..., 1]` or a scalar. What is None, or is not named, is `blank`."""
    if (value := _labelled(value, names)) is None:
        return None
    if isinstance(value, Mapping):
        parts = [_real(name, blank)] * len(names)
        for key, part in value.items():
            parts[_named(name, key, names)] = _real(name, blank if part is None else part)
        xp = namespace(*parts)
        return xp.stack(xp.broadcast_arrays(*parts), -1)
    array = _real(name, _filled(value, blank))
    if array.shape[-1:] not in ((), (1,), (len(names),)):
        raise ValueError(
            f"{name} must be a scalar or have shape [..., 1] or [..., {len(names)}], got "
            f"{array.shape}. For one value per problem, add a last axis of length 1."
        )
    return _in_order(name, value, array, names)


def _filled(value: Any, blank: float) -> Any:
    if isinstance(value, tuple | list):
        return [_filled(part, blank) for part in value]
    return blank if value is None else value


def _named(argument: str, name: Any, names: Sequence[str]) -> int:
    try:
        return position(str(name), names)
    except ValueError as error:
        raise ValueError(f"in {argument}, {error}") from None


def _in_order(name: str, given: Any, array: Array, names: Sequence[str]) -> Array:
    """The columns of a frame go by name, if any is named as a coefficient is."""
    columns = column_names(given) if array.ndim > 1 else None
    if columns is None or len(columns) != len(names) or set(columns).isdisjoint(names):
        return array
    return array[..., np.argsort([_named(name, own, names) for own in columns])]


def _constraints(given: Any, names: Sequence[str]) -> tuple[Array | None, Array | None]:
    """A `[..., m, p]`, and b `[..., m]` or `[..., 1]`."""
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts, tuple | list) and all(isinstance(text, str) for text in texts):
        given = read_equations("constraints", texts, names)
    A, b = _pair("constraints", given, "(A, b), or equations as text", 0)
    if given is None:
        return None, None
    if index_of(A) is not None and np.ndim(A) == 2 and np.ndim(b) == 1:
        check_indexes(A=A, b=b)
    rows = [_labelled(row, names) for row in (A if isinstance(A, tuple | list) else [A])]
    if rows and all(isinstance(row, Mapping) for row in rows):
        by_name = [_for_each("constraints", row, names, 0.0) for row in rows]
        A = namespace(*by_name).stack(by_name, -2)
    matrix, b, p = _real("A of constraints", A), _real("b of constraints", b), len(names)
    if matrix.shape[-1:] != (p,):
        raise ValueError(
            f"A of constraints must have shape [{p}] or [..., m, {p}], with a column for each "
            f"coefficient and none for the intercept; got {matrix.shape}"
        )
    matrix, b = (
        lift(_in_order("constraints", A, matrix, names), max(matrix.ndim, 2)),
        lift(b, max(b.ndim, 1)),
    )
    if b.shape[-1] not in (1, m := matrix.shape[-2]):
        raise ValueError(
            f"b of constraints must be a scalar or have shape [..., {m}], got {b.shape}. For one "
            "value per problem, add a last axis of length 1."
        )
    if m and not is_jax(matrix, b):  # Rows of ordinary size keep their digits in any dtype.
        power = np.frexp(abs(finite(matrix.astype(float))).max(-1, initial=0))[1]
        if abs(power).max(initial=0) > ORDINARY_POWER:
            matrix, b = np.ldexp(matrix, -power[..., None]), np.ldexp(b, -power)
    return (matrix, b) if m else (None, None)


def side_batches(sides: Sides | None) -> dict[str, tuple[int, ...]]:
    """The leading axes of each array, by its name in messages."""
    names = "the lower bound", "the upper bound", "lasso", "A of constraints", "b of constraints"
    parts = zip(names, sides or Sides(), CORE_AXES, strict=True)
    return {name: a.shape[:-core] for name, a, core in parts if a is not None}


def aligned_sides(
    sides: Sides | None, p: int, dtype: np.dtype, align: Callable[[Array, int], Array]
) -> Sides | None:
    """As `Spec` holds them. `align(array, core)` gives an array the axes of the batch."""
    if sides is None:
        return None
    xp = namespace(*sides)

    def full(given: Array | float | None, shape: tuple[int, ...]) -> Array | None:
        if given is None:
            return None
        with np.errstate(over="ignore"):  # A bound beyond the dtype's range is no bound.
            array = xp.asarray(given, dtype)
        return align(xp.broadcast_to(array, array.shape[: -len(shape)] + shape), len(shape))

    lower, upper, lasso, A, b = sides
    if any(a is not None for a in (lower, upper, lasso)):
        lower, upper = -np.inf if lower is None else lower, np.inf if upper is None else upper  # type: ignore[assignment]
    m = 0 if A is None else A.shape[-2]
    return Sides(*map(full, (lower, upper, lasso, A, b), [(p,)] * 3 + [(m, p), (m,)], strict=True))


def copied_for_jax(sides: Sides | None, dtype: np.dtype) -> Sides | None:
    """With copies of NumPy's arrays, since JAX may read one after the call has returned."""
    with np.errstate(over="ignore"):
        return trees.map(lambda a: a if is_jax(a) else a.astype(dtype), sides)
