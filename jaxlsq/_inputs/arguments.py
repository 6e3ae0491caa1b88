"""The shape rules for X, y, weights and ridge."""

from typing import Any, NamedTuple, cast

import numpy as np

from .._kernels.arrays import Array, broadcast, is_jax, is_symbolic
from .._kernels.compressed import Compressed
from .._stages.sides import Sides
from .conversion import ArrayInput, as_array, narrow, working_dtype
from .frames import check_indexes, check_integers, column_names
from .named_axes import check_axes
from .side_conditions import SideOptions, copied_for_jax, side_batches
from .sparse_input import compress, is_sparse


class Data(NamedTuple):
    """The arrays of one call, in the shapes that the user gave."""

    X: Array
    y: Array
    weights: Array | None = None
    ridge: Array | None = None
    penalties: Array | None = None  # [..., L]
    clusters: Array | None = None  # integer codes [..., n, ways]
    sides: Sides | None = None


class Layout(NamedTuple):
    """How to read a call's arrays."""

    batch: tuple[int, ...]
    several_targets: bool
    dtype: np.dtype
    device: bool  # whether the results are JAX arrays


def read(
    X: ArrayInput | None,
    y: ArrayInput,
    weights: ArrayInput | None = None,
    ridge: ArrayInput | None = None,
    penalties: Array | None = None,
    *,
    sides: SideOptions | None = None,
    beside_jax: bool = False,
    takes_sparse: bool = False,
) -> tuple[Data, Layout]:
    """Check a call's arrays. A 1-D `X` is one feature, and None is no feature.

    `beside_jax` says that some other argument of the call is a JAX array.
    """
    check_indexes(X=X, y=y, weights=weights)
    as_given = X, y, weights
    y = as_array("y", y)
    if y.ndim == 0:
        raise ValueError("y must have shape [..., n] or [..., n, k], got a scalar")
    if X is None:
        leading = (1,) * max(y.ndim - 2, 0)
        X = np.zeros((*leading, y.shape[max(y.ndim - 2, 0)], 0), bool)
    X = compress(X) if takes_sparse and is_sparse(X) else as_array("X", X)
    if X.ndim == 0:
        raise ValueError("X must have shape [..., n, p], got a scalar")
    weights = None if weights is None else as_array("weights", weights)
    ridge = None if ridge is None else as_array("ridge", ridge)
    data = Data(X, y, weights, ridge, penalties)
    if sides is not None and sides.are_given:
        p = X.shape[-1] if X.ndim > 1 else 1
        data = data._replace(sides=sides.read(p, column_names(as_given[0])))
    check_axes(*as_given, several_targets=y.ndim == max(X.ndim, 2))
    batch, several_targets = _check_shapes(data)

    device = beside_jax or is_jax(*data[:-1], *data.sides or ())
    dtype = working_dtype((a for a in (X, y, weights) if a is not None), device)
    row_axes = {"X": -2 if X.ndim > 1 else -1, "y": -1 - several_targets}
    if isinstance(X, Compressed):
        if device or dtype.kind == "c":
            raise TypeError("beside a sparse X, every other array must be NumPy's, and real")
        if 0 in batch or 0 in y.shape:
            raise ValueError("a sparse X needs at least one problem and one target")
        check_integers("X", X.values)
        data, row_axes = data._replace(X=cast(Array, X.astype(dtype))), {"y": row_axes["y"]}
    if device:
        given = {
            k: a for k in ("X", "y", "weights", "ridge") if (a := getattr(data, k)) is not None
        }
        narrowed: dict[str, Any] = {
            k: narrow(k, a, dtype, row_axes.get(k)) for k, a in given.items()
        }
        data = data._replace(**narrowed, sides=copied_for_jax(data.sides, np.finfo(dtype).dtype))
    else:
        for name, axis in row_axes.items():
            check_integers(name, getattr(data, name), axis)
    return data, Layout(batch, several_targets, dtype, device)


def _check_shapes(data: Data) -> tuple[tuple[int, ...], bool]:
    X, y, weights, ridge, penalties, _, sides = data
    *leading, n, p = (X.shape[0], 1) if X.ndim == 1 else X.shape
    axes = len(leading) + 2
    if y.ndim not in (1, axes - 1, axes):
        raise ValueError(
            f"y of shape {y.shape} does not go with X of shape {X.shape}: y must be [..., n], with "
            "one axis fewer than X or 1-D, or [..., n, k], with as many axes as X. To share an "
            "argument across a batch, give it leading axes of length 1, as in X[None]."
        )
    several_targets = y.ndim == axes
    y_core = 1 + several_targets
    if any(map(is_symbolic, (n, p, *y.shape[-y_core:]))):
        raise ValueError(
            f"only leading axes may be symbolic, and not the rows, columns or targets; got X of "
            f"shape {X.shape} and y of shape {y.shape}. Export for the most rows that you need, "
            "and pad with rows of weight 0."
        )
    if y.shape[-y_core] != n:
        reading = "[..., n, k], as it has as many axes as X" if several_targets else "[..., n]"
        hint = " For a batch of y on one X, pass X[None]." if y.shape[-1] == n else ""
        hint = hint and (" For several targets, pass y.T." if is_sparse(X) else hint)
        raise ValueError(
            f"X of shape {X.shape} has {n} rows but y of shape {y.shape} has {y.shape[-y_core]}: "
            f"y is read as {reading}.{hint}"
        )
    batches = {"X": tuple(leading), "y": y.shape[:-y_core]}
    if weights is not None:
        if weights.shape[-1:] != (n,):
            raise ValueError(f"weights must have shape [..., {n}], got {weights.shape}")
        batches["weights"] = weights.shape[:-1]
    if ridge is not None:
        batches["ridge"] = ridge_batch(ridge, p)
    if penalties is not None:
        batches["penalties"] = penalties.shape[:-1]
    if sides is not None:
        batches |= side_batches(sides)
    return common_batch(batches), several_targets


def ridge_batch(ridge: Array, p: int) -> tuple[int, ...]:
    """The leading axes of a ridge for p features."""
    if ridge.dtype.kind == "c":
        raise TypeError(f"ridge must be real, got dtype {ridge.dtype}")
    if ridge.shape[-1:] not in ((), (1,), (p,)):
        raise ValueError(
            f"ridge must be a scalar or have shape [..., 1] or [..., {p}], got {ridge.shape}. "
            "For one penalty per problem, pass ridge[..., None]."
        )
    return ridge.shape[:-1]


def common_batch(batches: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """What the leading axes of the named arguments broadcast to."""
    if not any(batches.values()):
        return ()
    try:
        return broadcast(*batches.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in batches.items())
        raise ValueError(f"the leading axes do not broadcast: {listed}") from None
