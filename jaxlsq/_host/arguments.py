"""The shape rules for X, y, weights and ridge."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from .._solvers.problem import Problem
from .arrays import AnyArray, as_array, narrow, on_device, working_dtype
from .frames import check_indexes


class Data(NamedTuple):
    """The arrays of one call, in the shapes that the user gave."""

    X: AnyArray
    y: AnyArray
    weights: AnyArray | None = None
    ridge: AnyArray | None = None
    clusters: AnyArray | None = None  # integer codes [..., n, ways]


class Layout(NamedTuple):
    """How to read a call's arrays."""

    batch: tuple[int, ...]
    several_targets: bool
    dtype: np.dtype
    device: bool  # whether the results are JAX arrays

    def problem(self, data: Data, **options: Any) -> Problem:
        """`data` with the axes that the solvers expect: views, of NumPy arrays or of tracers."""
        X = data.X[:, None] if data.X.ndim == 1 else data.X
        Y = data.y if self.several_targets else data.y[..., None]

        def align(array: Any, core: int) -> Any:
            if array is None:
                return None
            return array.reshape((1,) * (len(self.batch) + core - array.ndim) + array.shape)

        arrays = align(X, 2), align(Y, 2), align(data.weights, 1), align(data.ridge, 1)
        return Problem(*arrays, clusters=align(data.clusters, 2), **options)


def read(X: Any, y: Any, weights: Any = None, ridge: Any = None) -> tuple[Data, Layout]:
    """Check a call's arrays. A 1-D `X` is one feature, and None is no feature."""
    check_indexes(X=X, y=y, weights=weights)
    y = as_array("y", y)
    if y.ndim == 0:
        raise ValueError("y must have shape [..., n] or [..., n, k], got a scalar")
    if X is None:
        leading = (1,) * max(y.ndim - 2, 0)
        X = np.zeros((*leading, y.shape[max(y.ndim - 2, 0)], 0), bool)
    X = as_array("X", X)
    if X.ndim == 0:
        raise ValueError("X must have shape [..., n, p], got a scalar")
    weights = None if weights is None else as_array("weights", weights)
    ridge = None if ridge is None else as_array("ridge", ridge)
    data = Data(X, y, weights, ridge)
    batch, several_targets = _check_shapes(data)

    device = on_device(*data)
    dtype = working_dtype((a for a in (X, y, weights) if a is not None), device)
    if ridge is not None and ridge.dtype.kind == "c":
        raise TypeError(f"ridge must be real, got dtype {ridge.dtype}")
    if device:
        row_axes = (-2 if X.ndim > 1 else -1, -2 if several_targets else -1, None, None, None)
        named = zip(Data._fields, data, row_axes, strict=True)
        data = Data._make(a if a is None else narrow(k, a, dtype, axis) for k, a, axis in named)
    return data, Layout(batch, several_targets, dtype, device)


def _check_shapes(data: Data) -> tuple[tuple[int, ...], bool]:
    X, y, weights, ridge, _ = data
    *leading, n, p = (len(X), 1) if X.ndim == 1 else X.shape
    axes = len(leading) + 2
    if y.ndim not in (1, axes - 1, axes):
        raise ValueError(
            f"y of shape {y.shape} does not go with X of shape {X.shape}: y must be [..., n], with "
            "one axis fewer than X or 1-D, or [..., n, k], with as many axes as X. To share an "
            "argument across a batch, give it leading axes of length 1, as in X[None]."
        )
    several_targets = y.ndim == axes
    y_core = 1 + several_targets
    if y.shape[-y_core] != n:
        reading = "[..., n, k], as it has as many axes as X" if several_targets else "[..., n]"
        hint = " For a batch of y on one X, pass X[None]." if y.shape[-1] == n else ""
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
        if ridge.shape[-1:] not in ((), (1,), (p,)):
            raise ValueError(
                f"ridge must be a scalar or have shape [..., 1] or [..., {p}], got {ridge.shape}. "
                "For one penalty per problem, pass ridge[..., None]."
            )
        batches["ridge"] = ridge.shape[:-1]
    if not any(batches.values()):
        return (), several_targets
    try:
        return np.broadcast_shapes(*batches.values()), several_targets
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in batches.items())
        raise ValueError(f"the leading axes do not broadcast: {listed}") from None


def targets_have_gaps(data: Data, layout: Layout) -> bool:
    """Whether to look for NaN in y: if it may hold one, or if no targets share a design."""
    problem = layout.problem(data) if not layout.device else None
    if problem is None:
        return isinstance(data.y, jax.Array) or bool(np.isnan(data.y).any())
    if math.prod(problem.design_batch) == math.prod(layout.batch) * problem.Y.shape[-1]:
        return True
    return (
        data.y.dtype.kind not in "biu"
        and data.y.size > 0
        and bool(np.isnan(np.min(np.asarray(data.y))))
    )
