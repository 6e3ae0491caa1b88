"""The versioned state of a result, which files, pickles and copies all go through.

A state is a *manifest*, which is plain JSON, and the named *leaves* that it refers to. In a file
the leaves are arrays of numbers. In a pickle they are also any objects that JSON cannot describe.
"""

import copyreg
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
lazy import jax

from .._inputs.messages import warn_caller
from .._inputs.stored_formula import Absent
from .._kernels.arrays import is_jax_array, is_tracer
from .scalars import SCALARS, scalar_name

# The names of registered types and of their fields are part of the format. To change one, raise
# this number and convert the earlier states; a new field needs only a default. Format 0 is that of
# pickles with no version.
FORMAT = 1
CONTAINERS = {kind.__name__: kind for kind in (tuple, set, frozenset)}


class Record(NamedTuple):
    """How to take one type apart into named fields, and to build it from them as keywords."""

    name: str
    fields: Callable[[Any], Mapping[str, Any]]
    build: Callable[..., Any]


_RECORDS: dict[type, Record] = {}
_TYPES: dict[str, type] = {}


def register(kind: type, record: Record) -> None:
    """Let instances of `kind` be saved, and send their pickles and copies through their state."""
    _RECORDS[kind], _TYPES[record.name] = record, kind
    copyreg.pickle(kind, reduce)


def storable[C: type](kind: C) -> C:
    """`register` a dataclass or a named tuple by its fields, less any leading underscores."""
    names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    attributes = {name.lstrip("_"): name for name in names}

    def fields(value: Any) -> dict[str, Any]:
        return {name: getattr(value, attribute) for name, attribute in attributes.items()}

    def build(**given: Any) -> Any:
        return kind(**{attributes[name]: value for name, value in given.items()})

    register(kind, Record(kind.__name__, fields, build))
    return kind


def registered(name: str) -> type:
    return _TYPES[name]


def builder(name: str) -> Callable[..., Any]:
    """What builds the registered type of this name from its fields."""
    return _RECORDS[_TYPES[name]].build


class FromContext(NamedTuple):
    """An entry of a formula's context. If a file cannot hold it, `load` can supply it."""

    name: str
    value: Any


class UnstorableError(TypeError):
    """A value has no form that a file can hold."""


class NewerFormatError(ValueError):
    """A state was written by a later version."""


class _JaxLeaf:
    """A JAX array that a copy keeps where it is, and that a pickle holds as NumPy's."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __deepcopy__(self, memo: Any) -> _JaxLeaf:
        return _JaxLeaf(self.array.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self.array),)


class _Encoder:
    def __init__(self, for_file: bool) -> None:
        self.for_file, self.leaves = for_file, dict[str, Any]()

    def encode(self, value: Any, path: str) -> Any:
        """The manifest's entry for `value`, whose leaves get names that start with `path`."""
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return self._each(value, path)
        if kind in CONTAINERS.values():
            return {"type": kind.__name__, "items": self._each(value, path)}
        if kind is dict:
            keys, values = self._each(value, f"{path}.keys"), self._each(value.values(), path)
            return {"type": "dict", "keys": keys, "values": values}
        if (record := _RECORDS.get(kind)) is not None:
            fields = record.fields(value).items()
            encoded = {name: self.encode(field, f"{path}.{name}") for name, field in fields}
            return {"type": record.name, "fields": encoded}
        if (name := scalar_name(value)) is not None:
            return {"type": name, "parts": self._each(SCALARS[name].split(value), path)}
        if kind is FromContext:
            return self._from_context(value, path)
        if is_jax_array(value):
            return self._jax_array(value, path)
        if not self.for_file:
            return self._leaf("array" if kind is np.ndarray else "object", value, path)
        if kind in (np.ndarray, np.memmap):
            return self._numpy_array(value, path)
        raise UnstorableError(
            f"cannot save {path}, of type {kind.__module__}.{kind.__qualname__}: a file holds only "
            "jaxlsq's results, arrays, numbers, text and times. Give labels one of those types, or "
            "use pickle."
        )

    def _each(self, values: Any, path: str) -> list[Any]:
        return [self.encode(value, f"{path}.{i}") for i, value in enumerate(values)]

    def _leaf(self, kind: str, value: Any, path: str) -> dict[str, Any]:
        self.leaves[path] = value
        return {"type": kind, "name": path}

    def _jax_array(self, array: jax.Array, path: str) -> dict[str, Any]:
        if not self.for_file:
            return self._leaf("jax.Array", _JaxLeaf(array), path)
        if is_tracer(array):
            raise TypeError("save needs values; return the result from the transformation first")
        return self._numpy_array(np.asarray(array), path) | {"type": "jax.Array"}

    def _numpy_array(self, array: np.ndarray, path: str) -> dict[str, Any]:
        if array.dtype.kind in "OT":
            items = self._each(array.flat, path)
            return {"type": "objects", "shape": list(array.shape), "items": items}
        if array.dtype.kind not in "biufcSUMm":
            raise UnstorableError(f"cannot save {path}, of dtype {array.dtype}; convert it first")
        return self._leaf("array", array, path)

    def _from_context(self, entry: FromContext, path: str) -> Any:
        if not isinstance(entry.value, Absent):
            attempt = _Encoder(self.for_file)
            try:
                encoded = attempt.encode(entry.value, path)
            except UnstorableError:
                pass
            else:
                self.leaves |= attempt.leaves
                return encoded
        return {"type": "absent", "name": entry.name}


def encode(value: Any, *, for_file: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest and the leaves of `value`."""
    encoder = _Encoder(for_file)
    return {"format": FORMAT, "value": encoder.encode(value, "result")}, encoder.leaves


class _Decoder(NamedTuple):
    leaves: Mapping[str, Any]
    context: Mapping[str, Any]
    with_jax: bool  # whether arrays that were JAX's become so again

    def decode(self, entry: Any) -> Any:
        if isinstance(entry, list):
            return [self.decode(item) for item in entry]
        if not isinstance(entry, dict):
            return entry
        kind = entry["type"]
        if kind in ("array", "object"):
            return self.leaves[entry["name"]]
        if kind == "jax.Array":
            return self._jax_array(self.leaves[entry["name"]])
        if kind == "objects":
            items = self.decode(entry["items"])
            return np.fromiter(items, object, len(items)).reshape(entry["shape"])
        if kind == "absent":
            return self.context.get(entry["name"], Absent(entry["name"]))
        if kind == "dict":
            return dict(zip(self.decode(entry["keys"]), self.decode(entry["values"]), strict=True))
        if kind in CONTAINERS:
            return CONTAINERS[kind](self.decode(entry["items"]))
        if kind in SCALARS:
            return SCALARS[kind].build(*self.decode(entry["parts"]))
        return builder(kind)(**{name: self.decode(v) for name, v in entry["fields"].items()})

    def _jax_array(self, leaf: Any) -> Any:
        if isinstance(leaf, _JaxLeaf):
            return leaf.array
        return to_jax(leaf) if self.with_jax else np.array(leaf)[()]


def decode(
    manifest: Mapping[str, Any], leaves: Mapping[str, Any], context: Mapping[str, Any]
) -> Any:
    """The value of a state whose format has been checked."""
    narrowed = any(would_narrow(leaves[name]) for name in _jax_leaves([manifest["value"]]))
    value = _Decoder(leaves, context, with_jax=not narrowed).decode(manifest["value"])
    if narrowed:
        warn_of_numpy()
    return value


def _jax_leaves(entry: Any) -> list[str]:
    if isinstance(entry, dict) and entry.get("type") == "jax.Array":
        return [entry["name"]]
    parts = entry.values() if isinstance(entry, dict) else entry
    return [name for part in parts if isinstance(part, dict | list) for name in _jax_leaves(part)]


def would_narrow(array: Any) -> bool:
    """Whether JAX, as it is set now, would round this NumPy array."""
    inexact = isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "fc"
    return inexact and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype


def to_jax(array: Any) -> jax.Array:
    """A concrete JAX array, even while the caller is tracing."""
    with jax.core.eval_context():
        return jax.device_put(array)


def warn_of_numpy() -> None:
    warn_caller(
        "the stored result holds float64 JAX arrays, which JAX would now round to float32, so they "
        "come back as NumPy arrays. To get JAX arrays, set jax_enable_x64 before loading.",
        RuntimeWarning,
    )


def check_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise NewerFormatError(
            f"{what} has format {version}, and this jaxlsq reads formats up to {FORMAT}; upgrade it"
        )


def _restore(manifest: dict[str, Any], leaves: dict[str, Any]) -> Any:
    """What every pickle calls, as `jaxlsq._restore`."""
    check_format(manifest["format"], "the pickle")
    return decode(manifest, leaves, {})


_restore.__module__ = "jaxlsq"


def reduce(value: Any) -> tuple[Any, ...]:
    """`__reduce__`, for any value that `encode` takes apart."""
    return _restore, encode(value, for_file=False)
