"""Read the arguments of `jaxlsq.xarray.fit`, whose dimensions and coordinates go by name."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
lazy import xarray as xr

from .._statistics.sandwich import HAC, Cluster
from .calendars import TimeUnit, check_time_unit, in_units
from .frames import index_of
from .messages import listing
from .side_conditions import SideOptions

# The result's dimension of parameters.
TERM = "term"


@dataclasses.dataclass(frozen=True)
class Operand:
    """Stands for an array in the arguments of `fit`, by its position among a `Cube`'s."""

    position: int


@dataclasses.dataclass(frozen=True)
class Columns:
    """Stands for operands and scalars side by side along a last axis."""

    parts: tuple[Any, ...]


def filled(argument: Any, arrays: Sequence[np.ndarray]) -> Any:
    """An argument of `fit`, with one of `arrays` in place of each operand."""
    match argument:
        case Operand(position):
            return arrays[position]
        case Columns((only,)):
            return np.expand_dims(filled(only, arrays), -1)
        case Columns(parts):
            return np.stack(np.broadcast_arrays(*filled(parts, arrays)), -1)
        case Cluster() | HAC():
            return argument.with_labels(lambda labels: filled(labels, arrays))
        case dict():
            return {key: filled(part, arrays) for key, part in argument.items()}
        case list():
            return [filled(part, arrays) for part in argument]
        case tuple():
            return tuple(filled(part, arrays) for part in argument)
    return argument


class Cube:
    """The arguments of one call, checked against one another.

    Attributes:
        rows: The dimensions that each fit runs along.
        operands: Every array that was given. Each has all of `rows`, or none of them.
        arguments: Those of `fit`, with an `Operand` or `Columns` in place of each array.
        features: The names of the columns of X.
        coords: The coordinates of the problems.
        has_times: Whether some dates or durations were read as numbers.
    """

    def __init__(
        self,
        X: Any,
        y: xr.DataArray,
        options: Mapping[str, Any],
        *,
        dim: Hashable | Iterable[Hashable],
        feature_dim: Hashable | None,
        time_unit: TimeUnit,
    ) -> None:
        if not isinstance(y, xr.DataArray):
            raise TypeError(
                f"y must be a DataArray, got {type(y).__name__}. To fit each variable of a "
                "Dataset, pass y.to_dataarray(); for arrays without names, call jaxlsq.fit."
            )
        check_time_unit(time_unit)
        self._y, self._feature_dim, self._time_unit = y, feature_dim, time_unit
        self._given: list[tuple[str, xr.DataArray]] = []
        self._term_dims: set[Hashable] = {TERM}
        self.rows = _row_dims(dim, y)
        self.operands: list[xr.Variable] = []
        self.has_times = False

        target, columns = self._numbers("y", y), self._columns("X", X)
        self.features = tuple(columns)
        # Before the other options, whose dimensions must not bear on which one holds the columns.
        controls = _side_by_side(self._columns("controls", options.get("controls")))
        self.arguments = {"X": _side_by_side(columns), "y": target, "controls": controls}
        for name, value in options.items():
            if name != "controls":
                self.arguments[name] = self._option(name, value)
        if feature_dim is not None and feature_dim not in self._term_dims:
            raise ValueError(f"feature_dim={feature_dim!r} is not a dimension of X or controls")
        self.coords = self._batch_coords()

    def _option(self, name: str, value: Any) -> Any:
        if value is None:
            return None
        match name:
            case "weights" | "counts":
                return self._numbers(name, self._along_rows(name, value))
            case "absorb":
                return self._factors(value)
            case "cov" if isinstance(value, Cluster | HAC):
                if len(self.rows) > 1 and not value.labels:
                    raise ValueError("along several dimensions rows have no order; give HAC time=")
                return value.with_labels(lambda labels: self._labels("cov", labels))
            case "ridge" | "lasso":
                return self._for_each_feature(name, value, 0.0)
            case "bounds" if isinstance(value, tuple | list) and len(value) == 2:
                lower = self._for_each_feature(name, value[0], -np.inf)
                upper = self._for_each_feature(name, value[1], np.inf)
                # A list stays one, so that `fit` refuses what could be a pair for each feature.
                return [lower, upper] if isinstance(value, list) else (lower, upper)
            case "constraints":
                return self._constraints(value)
        if isinstance(value, xr.DataArray):
            raise TypeError(f"{name} cannot be a DataArray")
        return value

    # Arrays with rows

    def _along_rows(self, name: str, value: Any) -> xr.DataArray:
        """From the name of a coordinate, a DataArray, a series, or one value for each row."""
        if isinstance(value, str):
            return self._coordinate(name, value)
        if isinstance(value, xr.DataArray):
            return value
        if np.ndim(value) != 1 or len(self.rows) > 1:
            raise TypeError(
                f"{name} must be a DataArray or the name of a coordinate of y, so that it can be "
                f"matched by name; got {type(value).__name__} of shape {np.shape(value)}"
            )
        index = index_of(value)
        coords = None if index is None else [(self.rows[0], index.rename(self.rows[0]))]
        return xr.DataArray(np.asanyarray(value), coords, self.rows, getattr(value, "name", None))

    def _coordinate(self, argument: str, name: str) -> xr.DataArray:
        try:
            return self._y[name].rename(name)
        except KeyError, AttributeError:
            known = listing([repr(own) for own in self._y.coords]) or "none"
            raise ValueError(
                f"{name!r}, in {argument}, is not a coordinate of y, which has {known}"
            ) from None

    def _columns(self, name: str, value: Any) -> dict[str, Operand]:
        """The columns of X or of the controls, by their names."""
        if value is None:
            return {}
        is_alone = False
        if isinstance(value, Mapping) or hasattr(type(value), "columns"):
            named = [(key, self._along_rows(name, value[key])) for key in value]
        else:
            is_alone = not isinstance(value, list | tuple)
            arrays = [self._along_rows(name, part) for part in ([value] if is_alone else value)]
            named = [(f"x{j}" if a.name is None else a.name, a) for j, a in enumerate(arrays)]

        columns: list[tuple[str, xr.DataArray]] = []
        for key, array in named:
            self._check_has_rows(name, array)
            if (dim := self._dim_of_columns(name, array, infer=is_alone)) is None:
                columns.append((str(key), array))
                continue
            self._term_dims.add(dim)
            parts = _split(array, dim)
            columns += [(label if is_alone else f"{key}[{label}]", part) for label, part in parts]
        names = [key for key, _ in columns]
        if name == "X" and len({*names, "Intercept"}) <= len(names):
            raise ValueError(
                f"the features need distinct names other than Intercept, got {listing(names)}; "
                "name them with a dict"
            )
        keys = names if name == "X" else map(str, range(len(names)))
        return {key: self._numbers(name, a) for key, (_, a) in zip(keys, columns, strict=True)}

    def _dim_of_columns(self, name: str, array: xr.DataArray, *, infer: bool) -> Hashable | None:
        if self._feature_dim in array.dims:
            if self._feature_dim in self._y.dims:
                raise ValueError(f"feature_dim={self._feature_dim!r} is a dimension of y too")
            return self._feature_dim
        own = [dim for dim in array.dims if all(dim not in a.dims for a in self.operands)]
        if not (infer and own):
            return None
        if len(own) > 1:
            raise ValueError(
                f"{name} has the dimensions {own} that y lacks. Name the one of its columns as "
                f"feature_dim=, or pass [{name}] for one column and a fit at each of their points."
            )
        return own[0]

    def _factors(self, value: Any) -> Any:
        """`absorb`, in which a tuple in place of one factor is an interaction."""
        if isinstance(value, Mapping):
            return {str(key): self._factor(part) for key, part in value.items()}
        if isinstance(value, tuple | list):
            return tuple(map(self._factor, value))
        return self._factor(value)

    def _factor(self, value: Any) -> Operand | tuple[Operand, ...]:
        if not isinstance(value, tuple):
            return self._labels("absorb", value)
        parts = tuple(self._labels("absorb", part) for part in value)
        if any(self.operands[part.position].ndim > len(self.rows) for part in parts):
            raise ValueError("the labels of an interaction in absorb can vary only along dim")
        return parts

    def _labels(self, name: str, value: Any) -> Operand:
        return self._with_rows(name, self._along_rows(name, value), lambda labels: labels)

    def _numbers(self, name: str, array: xr.DataArray) -> Operand:
        def as_numbers(variable: xr.Variable) -> xr.Variable:
            if variable.dtype.kind in "biufc":
                return variable
            if variable.dtype.kind not in "MmO":
                raise TypeError(f"{name} must hold numbers or dates, got dtype {variable.dtype}")
            self.has_times = True
            return xr.apply_ufunc(
                in_units,
                variable,
                kwargs={"name": name, "unit": self._time_unit},
                dask="parallelized",
                output_dtypes=[float],
            )

        return self._with_rows(name, array, as_numbers)

    def _with_rows(
        self, name: str, array: xr.DataArray, convert: Callable[[xr.Variable], xr.Variable]
    ) -> Operand:
        self._check_has_rows(name, array)
        variable = convert(self._matched(name, array))
        lacking = {dim: self._y.sizes[dim] for dim in self.rows if dim not in variable.dims}
        return self._add(variable.set_dims({**lacking, **variable.sizes}) if lacking else variable)

    def _check_has_rows(self, name: str, array: xr.DataArray) -> None:
        if set(array.dims).isdisjoint(self.rows):
            raise ValueError(
                f"{name} must vary along {' or '.join(map(repr, self.rows))}, but has the "
                f"dimensions {array.dims}"
            )

    # Arrays with a value for each problem

    def _for_each_feature(self, name: str, value: Any, blank: float) -> Any:
        """A penalty or a bound. A feature that is not named gets `blank`."""
        if isinstance(value, str):
            value = self._coordinate(name, value)
        if isinstance(value, xr.DataArray):
            if not (dims := [dim for dim in value.dims if dim in self._term_dims]):
                return Columns((self._for_each_problem(name, value),))
            by_name = _split(value, dims[0])
        elif isinstance(value, Mapping) or index_of(value) is not None:
            by_name = [(str(key), part) for key, part in value.items()]
        elif isinstance(value, list | tuple) and _holds_names(value):
            if len(value) != len(self.features):
                raise ValueError(f"{name} must have an entry for each of {listing(self.features)}")
            by_name = list(zip(self.features, value, strict=True))
        elif np.ndim(value) > 1:
            raise _unnamed(name, value)
        else:
            return value

        parts: dict[str, Any] = dict.fromkeys(self.features, blank)
        for feature, part in by_name:
            if feature not in parts:
                raise ValueError(
                    f"{feature!r}, in {name}, is not among the features {listing(self.features)}"
                )
            parts[feature] = blank if part is None else self._for_each_problem(name, part)
        return _side_by_side(parts)

    def _for_each_problem(self, name: str, value: Any) -> Any:
        if isinstance(value, str):
            value = self._coordinate(name, value)
        if not isinstance(value, xr.DataArray):
            if np.ndim(value):
                raise _unnamed(name, value)
            return value
        if fixed := [dim for dim in value.dims if dim in self.rows or dim in self._term_dims]:
            raise ValueError(f"{name} cannot vary along {fixed[0]!r}")
        return self._add(self._matched(name, value))

    def _constraints(self, value: Any) -> Any:
        """`(A, b)`. Problems may differ in b alone, where there is one constraint."""
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        varies = is_pair and isinstance(value[1], xr.DataArray)
        shared = (value[0], 0.0) if varies else value
        if not _holds_names(shared):
            read = SideOptions(constraints=shared).by_position(self.features)["constraints"]
            if read is None:
                return None
            A, b = read
            if A.ndim == 2 and b.ndim == 1 and not varies:
                return A, b
            if A.ndim == 2 and len(A) == 1 and varies:
                return A, Columns((self._for_each_problem("constraints", value[1]),))
        raise TypeError(
            "constraints must be text, or (A, b) with one plain A for all problems; b may be a "
            "DataArray only if there is one constraint"
        )

    # Names and coordinates

    def _add(self, variable: xr.Variable) -> Operand:
        self.operands.append(variable)
        return Operand(len(self.operands) - 1)

    def _matched(self, name: str, array: xr.DataArray) -> xr.Variable:
        """The data of `array`, once its coordinates are known to be those of all before it."""
        for earlier, other in self._given:
            _check_match(name, array, earlier, other)
        # One with nothing new needs no comparing with, which keeps many columns cheap.
        if not any(_covers(other, array) for _, other in self._given):
            self._given.append((name, array))
        variable = array.variable.to_base_variable()
        if isinstance(variable.dtype, np.dtype):
            return variable
        # Dask cannot hold pandas' own dtypes, such as periods and dates with a zone.
        return xr.Variable(variable.dims, np.asarray(variable.data), fastpath=True)

    def _batch_coords(self) -> xr.Coordinates:
        """Those of y, and those that the other arrays have along any further dimensions."""
        found = xr.Dataset()
        dims = {dim for operand in self.operands for dim in operand.dims}
        for _, array in self._given:
            own = array.coords.to_dataset().drop_dims(self.rows, errors="ignore")
            # A scalar says where one array was taken from, so only those of y describe the fits.
            scalars = {name for name in own.coords if not own[name].ndim}
            unwanted = {*found.coords} | (scalars & dims if array is self._y else scalars)
            found = found.assign_coords(own.drop_vars(unwanted, errors="ignore").coords)
        return found.coords


def _row_dims(dim: Hashable | Iterable[Hashable], y: xr.DataArray) -> tuple[Hashable, ...]:
    dims = tuple(dim) if isinstance(dim, Iterable) and not isinstance(dim, str) else (dim,)
    if not dims or len(set(dims)) < len(dims) or not set(dims) <= set(y.dims):
        raise ValueError(f"dim must be one or more of the dimensions {y.dims} of y, got {dim!r}")
    if empty := [own for own in dims if not y.sizes[own]]:
        raise ValueError(f"y has no rows: its dimension {empty[0]!r} is empty")
    return dims


def _split(array: xr.DataArray, dim: Hashable) -> list[tuple[str, xr.DataArray]]:
    """The slices along `dim`, each with its label as text."""
    labels = array.indexes.get(dim, [f"{dim}{j}" for j in range(array.sizes[dim])])
    return [(str(label), array.isel({dim: j}, drop=True)) for j, label in enumerate(labels)]


def _side_by_side(columns: Mapping[str, Any]) -> Columns | None:
    return Columns(tuple(columns.values())) if columns else None


def _holds_names(value: Any) -> bool:
    """Whether a DataArray is anywhere in `value`."""
    if isinstance(value, dict | tuple | list):
        return any(map(_holds_names, value.values() if isinstance(value, dict) else value))
    return isinstance(value, xr.DataArray)


def _unnamed(name: str, value: Any) -> TypeError:
    return TypeError(
        f"to vary among problems, {name} must be a DataArray, so that it can be matched by name; "
        f"got {type(value).__name__} of shape {np.shape(value)}"
    )


def _labelling(array: xr.DataArray) -> dict[Hashable, xr.Variable]:
    """The coordinates that say which entry is which, and can be read without computing."""
    coords = array.coords.variables
    return {name: own for name, own in coords.items() if own.ndim and own.chunks is None}


def _covers(first: xr.DataArray, second: xr.DataArray) -> bool:
    return {*first.dims} >= {*second.dims} and {*_labelling(first)} >= {*_labelling(second)}


def _check_match(name: str, array: xr.DataArray, earlier: str, other: xr.DataArray) -> None:
    """Refuse to pair entries that are labelled differently, or to leave any out."""
    mine, theirs = _labelling(array), _labelling(other)
    differing = [dim for dim, size in array.sizes.items() if other.sizes.get(dim, size) != size]
    differing += [
        key for key in mine if key in theirs and not mine[key].broadcast_equals(theirs[key])
    ]
    if differing:
        raise ValueError(
            f"{earlier} and {name} differ in the length or coordinates of {differing[0]!r}. Keep "
            "what they share with xarray.align(..., join='inner'), or, if their entries do "
            "correspond, give them the same coordinates with assign_coords."
        )
