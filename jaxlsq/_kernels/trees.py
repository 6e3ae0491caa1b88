"""Walk nested records of arrays as `jax.tree` does, without having to import JAX."""

import builtins
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import wrapt

_SEQUENCES = (tuple, list)
# For each registered dataclass, the names of its fields that hold arrays, and of its static ones.
_FIELDS: dict[type, tuple[list[str], list[str]]] = {}


def static(default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that is part of the tree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})


def register[T](cls: type[T]) -> type[T]:
    """Make a dataclass a tree: here at once, and for JAX as soon as anyone imports that."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    _FIELDS[cls] = [field.name for field in fields if field.name not in fixed], fixed
    wrapt.register_post_import_hook(lambda jax: jax.tree_util.register_dataclass(cls), "jax")
    return cls


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`function` of each leaf, and of those in the same place in `others`. None is not a leaf."""
    if tree is None:
        return None
    kind = type(tree)
    if isinstance(tree, _SEQUENCES):
        if others:
            parts = [map(function, *each) for each in zip(tree, *others, strict=True)]
        else:
            parts = [
                function(a) if type(a) is np.ndarray else a if a is None else map(function, a)
                for a in tree
            ]
        return parts if kind is list else tuple.__new__(kind, parts)
    if kind is dict:
        return {key: map(function, tree[key], *(o[key] for o in others)) for key in tree}
    if kind not in _FIELDS:
        return function(tree, *others)
    varying, fixed = _FIELDS[kind]
    own = [getattr(tree, name) for name in varying]
    mapped = map(function, own, *[[getattr(o, name) for name in varying] for o in others])
    return kind(**dict(zip(varying, mapped, strict=True)), **{k: getattr(tree, k) for k in fixed})


def leaves(tree: Any) -> list[Any]:
    """In the order in which `map` visits them."""
    if isinstance(tree, _SEQUENCES):
        parts: Iterable[Any] = tree
    elif type(tree) is dict:
        parts = tree.values()
    elif type(tree) in _FIELDS:
        parts = builtins.map(tree.__getattribute__, _FIELDS[type(tree)][0])
    else:
        return [] if tree is None else [tree]
    found = []
    for part in parts:
        if type(part) is np.ndarray:
            found.append(part)
        elif part is not None:
            found += leaves(part)
    return found


def with_leaves[T](like: T, new: Iterable[Any]) -> T:
    """The tree that has the structure of `like`, and these leaves."""
    remaining = iter(new)
    return map(lambda _: next(remaining), like)


def with_axis[T](tree: T, axis: int) -> T:
    """`tree`, with a new axis of length 1 at this place in each array."""
    index = (*[slice(None)] * axis, None)
    return map(lambda a: a[index], tree)
