"""Turn what users pass into arrays of one floating dtype."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike
lazy import jax

from .._kernels.arrays import Array, is_jax_array, namespace
from .._runners.compiling import in_host_memory, portable
from .frames import objects_to_numbers, to_numbers
from .messages import warn_caller
from .missing import is_masked
from .sparse_input import is_sparse
from .times import read_times, seconds


class FrameOrSeries(Protocol):
    """A frame or a series of pandas, Polars or Arrow."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...


# Numbers. In a list, None is a missing value.
type ArrayInput = (
    ArrayLike | jax.Array | FrameOrSeries | Sequence[float | Sequence[float | None] | None]
)
# A label of any type for each row.
type LabelColumn = ArrayInput | Sequence[Hashable]
# One column of labels, or several.
type LabelInput = LabelColumn | Sequence[LabelColumn] | Mapping[str, LabelColumn]
# What a formula reads its columns from: a frame, a dict of columns or of one row, or records.
type FrameInput = FrameOrSeries | Mapping[str, object] | Sequence[Mapping[str, object]]
# The rows of a design, as a fit's methods take them. None is no feature.
type RowsInput = ArrayInput | FrameInput | None


def as_array(name: str, value: object) -> Array:
    """`value` as a numeric array, not copied if it is one.

    Masked entries and None become NaN, and dates and durations seconds.
    """
    if is_jax_array(value):
        return value
    if (numbers := to_numbers(name, value)) is not None:
        return numbers
    if is_sparse(value):
        raise TypeError(
            f"{name} must be dense here, got a sparse matrix. fit takes a sparse X, except with "
            "absorb, controls, counts or weights for each target; so do lstsq, ridge_cv, "
            "predict and residuals."
        )
    if is_masked(value):
        data = np.asarray(as_array(name, value.data))
        return np.where(np.ma.getmaskarray(value), np.nan, data)
    try:
        array = np.asarray(value)
    except TypeError as error:
        if not isinstance(error, jax.errors.TracerArrayConversionError):
            raise
        return jax.numpy.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if (times := read_times(array)) is not None:
        return np.asarray(seconds(name, times.values))
    if array.dtype == object and array.ndim and not any(isinstance(v, str) for v in array.flat):
        try:
            return array.astype(float)
        except TypeError, ValueError:  # Such as pandas' NA, or what is no number at all.
            return objects_to_numbers(name, array)
    if array.dtype.kind not in "biufc" and not jax.dtypes.issubdtype(array.dtype, np.floating):
        found = type(value).__name__ if array.ndim == 0 else f"dtype {array.dtype}"
        raise TypeError(f"{name} must be a dense array of numbers, got {found}")
    return array


def working_dtype(arrays: Iterable[Array], device: bool) -> np.dtype:
    """The dtype to solve in: single or double precision, real or complex."""
    dtypes = [array.dtype for array in arrays]
    is_complex = any(dtype.kind == "c" for dtype in dtypes)
    inexact = [dtype for dtype in dtypes if dtype.kind not in "biu"]
    double = not inexact or any(d.itemsize >= (16 if d.kind == "c" else 8) for d in inexact)
    if not device:  # Beside floats, JAX narrows integers and NumPy keeps them whole.
        double |= any(dtype.kind in "iu" for dtype in dtypes)
    dtype = np.dtype([["float32", "complex64"], ["float64", "complex128"]][double][is_complex])
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype)) if device else dtype


def narrow(name: str, array: Array, dtype: np.dtype, row_axis: int | None) -> Array:
    """Cast an array that is going to join JAX arrays, unless that would ruin it.

    Columns run along `row_axis`. Without one, only the range of the values matters. JAX may read a
    host array after the call has returned, so that is always copied.
    """
    if is_jax_array(array):
        return array if row_axis is None else _narrow_integers(name, array, dtype, row_axis)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if array.size == 0 or np.can_cast(array.dtype, dtype):
            return cast
        exact = np.where(np.isfinite(np.asarray(array)), array, np.nan)
        moved, tolerance = np.abs(cast - exact), np.finfo(dtype).eps ** 0.5
        if row_axis is None:
            ruined = moved > tolerance * np.abs(exact)
        else:
            high, low, size = (
                extreme.reduce(values, row_axis)
                for extreme, values in ((np.fmax, exact), (np.fmin, exact), (np.fmax, abs(exact)))
            )
            spread = np.where((high == low) | (dtype.kind == "c"), size, np.abs(high - low))
            ruined = np.fmax.reduce(moved, row_axis) > tolerance * spread
    if ruined.any():
        where = f"column {np.nonzero(ruined)[-1][0]} of {name}" if row_axis == -2 else name
        raise ValueError(
            f"{where} would be ruined by rounding from {array.dtype} to {dtype}, the dtype of the "
            "JAX arrays beside it. Pass every argument as a NumPy array, set jax_enable_x64, or "
            "subtract an offset and rescale it first."
        )
    return cast


def _narrow_integers(name: str, array: Array, dtype: np.dtype, row_axis: int) -> Array:
    """JAX integers as floats. Traced ones cannot raise, so a ruined column fails its problem."""
    may_round = array.dtype.kind in "iu" and 8 * array.dtype.itemsize > np.finfo(dtype).nmant
    if not (may_round and array.size):
        return array
    cast = _infinite_if_ruined(array, dtype=np.finfo(dtype).dtype, row_axis=row_axis)
    if in_host_memory(cast) and np.isinf(np.asarray(cast)).any():
        warn_caller(
            f"{name} has a column that rounding from {array.dtype} to {dtype} would ruin, so it "
            "counts as invalid data. Subtract an offset first, set jax_enable_x64, or pass every "
            "argument as a NumPy array.",
            RuntimeWarning,
        )
    return cast


@portable
def _infinite_if_ruined(integers: Array, *, dtype: np.dtype, row_axis: int) -> Array:
    xp, cast = namespace(integers), integers.astype(dtype)
    # The greatest integers round up to a float that their own dtype cannot hold.
    top = np.nextafter(dtype.type(np.iinfo(integers.dtype).max), dtype.type(0))
    back = xp.minimum(cast, top).astype(integers.dtype)
    moved = (xp.maximum(back, integers) - xp.minimum(back, integers)).astype(dtype)
    high, low = (extreme(integers, row_axis, keepdims=True) for extreme in (xp.max, xp.min))
    spread = high.astype(dtype) - low.astype(dtype)
    is_ruined = (moved > float(np.finfo(dtype).eps) ** 0.5 * spread) & (high > low)
    return xp.where(is_ruined, dtype.type(np.inf), cast)
