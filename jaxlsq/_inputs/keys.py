"""Turn the labels of rows into sorted keys and integer codes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._kernels import sizes
from .._kernels.arrays import is_jax_array, is_tracer
from .._runners.threads import in_threads
from .frames import check_indexes, column_at, column_names, frame_names, position_of
from .labels import Keys
from .named_columns import is_single
from .numbering import number, number_pairs, renumber


def key_columns(groups: Any, **given: Any) -> dict[str, Any]:
    """One column of labels or several, by name. Their pandas indexes must be those of `given`."""
    if (own := frame_names("groups", groups)) is not None:
        columns = {name: column_at(groups, position_of(name, own)) for name in own}
    elif isinstance(groups, Mapping):
        columns = {str(name): column for name, column in groups.items()}
    else:
        parts = [groups]
        if (isinstance(groups, np.ndarray) or is_jax_array(groups)) and groups.ndim == 2:
            parts = list(groups.T)
        elif isinstance(groups, list) and groups and isinstance(groups[0], tuple):
            parts = list(zip(*groups, strict=True))
        elif isinstance(groups, list | tuple) and groups and _is_column(groups[0]):
            parts = list(groups)
        names = [(column_names(part) or ("group",))[0] for part in parts]
        if len(set(names)) < len(names):
            names = [f"{name}_{j}" for j, name in enumerate(names)]
        columns = dict(zip(names, parts, strict=True))
    if not columns or not all(map(_is_column, columns.values())):
        raise TypeError(
            "groups must hold a label for each row, or be a frame, dict or tuple of such columns; "
            f"got {groups!r:.60}. Only ols looks up columns by name."
        )
    for column in columns.values():
        check_indexes(**given, groups=column)
    return columns


def _is_column(value: Any) -> bool:
    return not is_single(value) and getattr(value, "ndim", 1) == 1


def encode(columns: Mapping[str, Any], n: int) -> tuple[Keys, np.ndarray]:
    """The sorted distinct keys, and the position of each of `n` rows' key: −1 if it is missing."""
    keys: dict[str, np.ndarray] = {}
    zones = {}
    for name, column in columns.items():
        if is_tracer(column):
            raise TypeError(
                "traced groups must be one array of integers, given to fit_groups with num_groups"
            )
        if len(column) != n:
            raise ValueError(f"groups must have a label for each of {n} rows, got {len(column)}")
        distinct, own, zone = number("groups", column)
        if zone is not None:
            zones[name] = zone
        if not keys:
            keys, codes = {name: distinct}, own
            continue
        earlier, latest, codes = number_pairs(codes, own)
        keys = {other: values[earlier] for other, values in keys.items()} | {name: distinct[latest]}
    return Keys(keys, zones=zones), codes


def columns_like(keys: Keys, groups: Any, **given: Any) -> dict[str, Any]:
    """`groups` as the columns of `keys`. A single key gives columns of one row."""
    parts = groups if isinstance(groups, tuple) and len(keys.columns) > 1 else (groups,)
    if all(map(is_single, parts)):
        groups = {str(j): [part] for j, part in enumerate(parts)}
    columns = key_columns(groups, **given)
    if len(columns) != len(keys.columns):
        raise ValueError(
            f"groups must have the columns {list(keys.columns)}, as in the fit; got {list(columns)}"
        )
    if set(columns) == set(keys.columns):
        return {name: columns[name] for name in keys.columns}
    return dict(zip(keys.columns, columns.values(), strict=True))


def locate(keys: Keys, columns: Mapping[str, Any], n: int) -> np.ndarray:
    """The position in `keys` of each of `n` rows' key: −1 if it is missing or was never seen."""
    asked, codes = encode(columns, n)
    # Both sets of keys are numbered together, those of the fit first.
    joint = np.zeros(len(keys) + len(asked), np.int32)
    for name, column in keys.columns.items():
        known, own = number("the keys", column), number("groups", asked.columns[name])
        own = own._replace(zone=asked.zones.get(name))
        found = renumber(own, known.distinct, keys.zones.get(name))[own.codes]
        joint = number_pairs(joint, np.concatenate([known.codes, found]))[2]
    position = np.full(len(joint) + 1, -1)
    position[joint[: len(keys)]] = np.arange(len(keys))
    position[-1] = -1
    return np.append(position[joint[len(keys) :]], np.intp(-1))[codes]


def sort_rows(codes: np.ndarray, groups: int) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """A stable order of the rows by code, None if they are in it, and each group's run in it."""
    order = None
    if (codes[1:] < codes[:-1]).any():
        # Sorting plain integers is several times faster than argsort.
        bits = len(codes).bit_length()
        packed = codes.astype(np.int64)
        packed <<= bits
        packed |= np.arange(len(codes))
        _sort(packed)
        edges = packed.searchsorted(np.arange(groups + 1) << bits)
        order = np.bitwise_and(packed, (1 << bits) - 1, packed)
    else:
        edges = codes.searchsorted(np.arange(groups + 1, dtype=codes.dtype))
    return order, edges[:-1], edges[1:]


def _sort(values: np.ndarray) -> None:
    """In place. NumPy sorts in one thread, so a long array is first split at its median."""
    if len(values) < sizes.MANY_LABELS:
        return values.sort()
    values.partition(half := len(values) // 2)
    in_threads(np.ndarray.sort, [values[:half], values[half:]])
