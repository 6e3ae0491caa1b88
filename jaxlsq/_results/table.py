"""Results as tidy frames."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._inputs.frames import make_frame
from .._kernels.arrays import Array
from .about import About


def long_table(
    values: Mapping[str, Array],
    about: About,
    backend: str | None,
    last: tuple[str, Sequence[Any]] | None = None,
) -> Any:
    """A row for each entry of `values` `[..., k]`, led by columns that say which entry it is.

    `last` names and labels a further axis, after that of the targets.
    """
    labels, several_targets = about.labels, about.several_targets
    arrays = np.broadcast_arrays(*map(np.asarray, values.values()))
    shape = arrays[0].shape
    batch = len(shape) - several_targets - (last is not None)
    axes: list[Mapping[str, np.ndarray]] = [
        {"problem" if batch == 1 else f"problem_{axis}": np.arange(shape[axis])}
        for axis in range(batch)
    ]
    if labels.keys is not None:
        axes[-1] = labels.keys.columns
    if several_targets:
        targets = labels.targets
        axes.append({"target": np.array(targets, object) if targets else np.arange(shape[batch])})
    if last is not None:
        axes.append({last[0]: np.array(last[1], None if isinstance(last[1], range) else object)})

    columns: dict[str, np.ndarray] = {}
    zones: dict[str, str] = {}
    for axis, named in enumerate(axes):
        for name, column in named.items():
            zone = labels.keys.zones.get(name) if labels.keys and axis == batch - 1 else None
            while name in values or any(name in later for later in axes[axis + 1 :]):
                name += "_"
            aligned = np.expand_dims(column, tuple(range(1, len(shape) - axis)))
            columns[name] = np.broadcast_to(aligned, shape).flatten()
            if zone is not None:
                zones[name] = zone
    columns |= {name: array.flatten() for name, array in zip(values, arrays, strict=True)}
    return make_frame(columns, backend or labels.backend, zones)
