"""What an index into a batch of results means."""

import numbers
from typing import Any

import jax
import numpy as np

from .._host.arrays import as_array
from .._host.labels import Labels
from .hypothesis import listing


def by_label(index: Any, labels: Labels, axes: int, several_targets: bool) -> Any:
    """`index` with keys and the names of targets replaced by positions."""
    keys, key_axis = labels.keys, axes - several_targets - 1
    is_key = keys is not None and _is_label(index, keys.integers_are_labels)
    if keys is not None and is_key and (found := keys.find(index)) is not None:
        return (*[slice(None)] * key_axis, found)
    if several_targets and _is_text(index) and (keys is None or labels.targets):
        return (..., _targets(index, labels))
    if is_key and not isinstance(index, tuple):
        index = (*[slice(None)] * key_axis, index)

    def position(axis: int, item: Any) -> Any:
        if keys is not None and axis == key_axis and _is_label(item, keys.integers_are_labels):
            if (found := keys.find(item)) is None:
                raise KeyError(f"no problem has the key {item!r}; for a position, use take")
            return found
        if _is_text(item):
            if not several_targets or axis != axes - 1:
                raise KeyError(f"{item!r} is no key, and this axis does not hold targets")
            return _targets(item, labels)
        return item

    return tuple(position(axis, item) for axis, item in enumerate(_complete(index, axes)))


def _is_label(item: Any, integers: bool) -> bool:
    if isinstance(item, tuple):
        return all(_is_label(part, True) for part in item)
    if isinstance(item, numbers.Integral):
        return integers
    return not (item is ... or isinstance(item, slice | jax.core.Tracer) or np.ndim(item))


def _is_text(item: Any) -> bool:
    if isinstance(item, list) and item:
        return all(isinstance(part, str) for part in item)
    return isinstance(item, str)


def _targets(names: str | list[str], labels: Labels) -> int | list[Any]:
    if not isinstance(names, str):
        return [_targets(name, labels) for name in names]
    if names not in (labels.targets or ()):
        known = f"the targets are {listing(labels.targets)}" if labels.targets else "y had no names"
        raise KeyError(f"nothing is named {names!r}: {known}")
    assert labels.targets is not None
    return labels.targets.index(names)


def _complete(index: Any, axes: int) -> list[Any]:
    """One item for each axis."""
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [i for i, item in enumerate(items) if item is ...]
    if len(items) - len(gaps) > axes or len(gaps) > 1:
        raise IndexError(
            f"too many indices: this fit has {axes} axes of problems and targets. For one "
            "coefficient, index params."
        )
    at = gaps[0] if gaps else len(items)
    return [*items[:at], *[slice(None)] * (axes - len(items) + len(gaps)), *items[at + 1 :]]


def by_position(index: Any, shape: tuple[int, ...]) -> list[Any]:
    """For each axis an integer, a slice or a 1-D array of integers, checked unless it is traced."""

    def check(item: Any, size: int) -> Any:
        if isinstance(item, slice):
            return item
        traced = isinstance(item, jax.core.Tracer)
        item = item if traced else np.asarray(as_array("index", item))
        if item.dtype == bool and item.shape == (size,) and not traced:
            return np.flatnonzero(item)
        if item.ndim > 1 or (item.size and item.dtype.kind not in "iu"):
            raise IndexError(
                f"an index must be an integer, a slice, a list of integers or a mask of length "
                f"{size}; got {item.dtype} of shape {item.shape}"
            )
        if not traced and ((item < -size) | (item >= size)).any():
            raise IndexError(f"index {item} is out of range for an axis of length {size}")
        return item if traced else item.astype(int) if item.ndim else int(item)

    return [check(*pair) for pair in zip(_complete(index, len(shape)), shape, strict=True)]


def select(array: Any, items: list[Any], shape: tuple[int, ...]) -> Any:
    """Index the leading axes of `array`, which are those of `shape` or of length 1 where shared."""
    for axis, item in reversed(list(enumerate(items))):
        if array.shape[axis] != shape[axis]:
            item = slice(None) if isinstance(item, slice) or np.ndim(item) else 0
        if isinstance(item, jax.core.Tracer):
            array = jax.numpy.asarray(array)
        if not (isinstance(item, slice) and item == slice(None)):
            array = array[(*[slice(None)] * axis, item)]
    return array
