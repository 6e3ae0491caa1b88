"""Turn what users pass into arrays of one floating dtype."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .._kernels.arrays import Array
from .._kernels.lazy import JaxArray, jax
from .frames import to_numbers


class FrameOrSeries(Protocol):
    """A frame or a series of pandas, Polars or Arrow."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...


# Numbers. In a list, None is a missing value.
ArrayInput: TypeAlias = (
    ArrayLike | JaxArray | FrameOrSeries | Sequence[float | Sequence[float | None] | None]
)
# A label of any type for each row.
LabelColumn: TypeAlias = ArrayInput | Sequence[Hashable]
# One column of labels, or several.
LabelInput: TypeAlias = LabelColumn | Sequence[LabelColumn] | Mapping[str, LabelColumn]
# What a formula reads its columns from.
FrameInput: TypeAlias = FrameOrSeries | Mapping[str, LabelColumn]
# The rows of a design, as a fit's methods take them. None is no feature.
RowsInput: TypeAlias = ArrayInput | FrameInput | None


def as_array(name: str, value: object) -> Array:
    """`value` as a numeric array, not copied if it is one. Masked entries and None become NaN."""
    if isinstance(value, JaxArray):
        return value
    if (numbers := to_numbers(name, value)) is not None:
        return numbers
    if isinstance(value, np.ma.MaskedArray):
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
    if array.dtype == object and array.ndim and not any(isinstance(v, str) for v in array.flat):
        try:
            return array.astype(float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold numbers: {error}") from None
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
    """Cast a host array that is going to join JAX arrays, unless that would ruin it.

    Columns run along `row_axis`. Without one, only the range of the values matters.
    """
    if isinstance(array, JaxArray):
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, copy=False)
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
