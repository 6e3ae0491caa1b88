"""What an index into a batch of results means."""

import numbers
import operator
from collections.abc import Hashable
from types import EllipsisType
from typing import Any, TypeGuard

import numpy as np

from .._inputs.conversion import ArrayInput, LabelInput, as_array
from .._inputs.labels import Labels
from .._inputs.messages import listing
from .._kernels import trees
from .._kernels.arrays import is_tracer
from .._runners.compiling import portable
from .about import About

# Along one axis: a position, a slice, a list of positions or a mask.
type Position = int | slice | EllipsisType | ArrayInput
type Positions = Position | tuple[Position, ...]
# Positions, keys and names of targets.
type Index = Positions | Hashable | LabelInput


def by_label(index: Any, labels: Labels, axes: int, several_targets: bool) -> Any:
    """`index` with keys and the names of targets replaced by positions."""
    keys, key_axis = labels.keys, axes - several_targets - 1
    is_key = keys is not None and _is_label(index, keys.integers_are_labels)
    if keys is not None and is_key and (found := keys.find(index)) is not None:
        return (*[slice(None)] * key_axis, found)
    if several_targets and is_text(index) and (keys is None or labels.targets):
        return (..., _targets(index, labels))
    if is_key and not isinstance(index, tuple):
        index = (*[slice(None)] * key_axis, index)

    def position(axis: int, item: Any) -> Any:
        if keys is not None and axis == key_axis and _is_label(item, keys.integers_are_labels):
            if (found := keys.find(item)) is None:
                raise KeyError(f"no problem has the key {item!r}; for a position, use take")
            return found
        if is_text(item):
            if not several_targets or axis != axes - 1:
                raise KeyError(f"{item!r} is no key, and this axis does not hold targets")
            return _targets(item, labels)
        return item

    return tuple(position(axis, item) for axis, item in enumerate(_complete(index, axes)))


def _is_label(item: Any, integers: bool) -> bool:
    if isinstance(item, tuple):
        return all(_is_label(part, True) for part in item)
    if isinstance(item, numbers.Integral) and not isinstance(item, np.timedelta64):
        return integers
    return not (item is ... or isinstance(item, slice) or is_tracer(item) or np.ndim(item))


def is_text(item: Any) -> TypeGuard[str | list[str]]:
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
            "coefficient, index params or give its name."
        )
    at = gaps[0] if gaps else len(items)
    return [*items[:at], *[slice(None)] * (axes - len(items) + len(gaps)), *items[at + 1 :]]


def by_position(index: Any, shape: tuple[int, ...]) -> list[Any]:
    """For each axis an integer, a slice or a 1-D array of integers, checked unless it is traced."""

    def check(item: Any, size: int) -> Any:
        if isinstance(item, slice):
            bounds = item.start, item.stop, item.step
            return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
        traced = is_tracer(item)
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


def keeps_axis(item: Any) -> bool:
    return isinstance(item, slice) or np.ndim(item) > 0


def select_about(about: About, items: list[Any]) -> About:
    """What is left of the names after `select`. A traced index loses those of its axis."""
    labels, several = about.labels, about.several_targets
    traced = [is_tracer(item) for item in items]
    if labels.keys is not None:
        at = -1 - several
        known = keeps_axis(items[at]) and not traced[at]
        labels = labels.replace(keys=labels.keys.take(items[at]) if known else None)
    if several and labels.targets is not None:
        names = () if traced[-1] else np.atleast_1d(np.array(labels.targets, object)[items[-1]])
        labels = labels.replace(targets=tuple(names) or None)
    return about.replace(several_targets=several and keeps_axis(items[-1]), labels=labels)


def select[T](tree: T, items: list[Any], shape: tuple[int, ...]) -> T:
    """Index arrays whose leading axes are those of `shape`, or of length 1 where shared."""
    slices = tuple((i.start, i.stop, i.step) if isinstance(i, slice) else None for i in items)
    positions = [None if isinstance(item, slice) else item for item in items]
    return _select(tree, positions, slices=slices, shape=shape)


@portable
def _select[T](
    tree: T, positions: list[Any], *, slices: tuple[Any, ...], shape: tuple[int, ...]
) -> T:
    """Each axis has its `positions`, or else the bounds of a slice, which are static."""

    def pick(array: Any) -> Any:
        for axis in reversed(range(len(shape))):
            item = positions[axis] if slices[axis] is None else slice(*slices[axis])
            if array.shape[axis] != shape[axis]:
                item = slice(None) if keeps_axis(item) else 0
            if not (isinstance(item, slice) and item == slice(None)):
                array = array[(*[slice(None)] * axis, item)]
        return array

    return trees.map(pick, tree)
