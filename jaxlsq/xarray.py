"""Regressions on xarray's arrays, in memory or in Dask. They need the `xarray` extra."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ._api import regression
from ._inputs.calendars import TimeUnit
from ._inputs.cubes import TERM, Cube, filled
from ._kernels.arrays import lift
from ._results.fit import Fit
from ._results.warning import is_silenced, warn_unless_ok
from ._runners.host import stays_on_numpy
from ._status import Status

try:
    import xarray as xr
except ImportError as error:
    raise ImportError("jaxlsq.xarray needs xarray: pip install 'jaxlsq[xarray]'") from error

__all__ = ["fit"]

type Column = str | xr.DataArray
type Regressors = Column | xr.Dataset | Sequence[Column] | Mapping[str, Column] | None

# The variables of a result, which are fields of a `Fit`, with their long names.
LONG_NAMES = {
    "params": "estimate",
    "stderr": "standard error",
    "pvalues": "two-sided p-value",
    "r2": "coefficient of determination",
    "nobs": "number of rows that counted",
    "status": "status of the fit",
}
NEED_COVARIANCE = "stderr", "pvalues"
FOR_EACH_TERM = "params", *NEED_COVARIANCE


def fit(
    X: Regressors,
    y: xr.DataArray,
    *,
    dim: Hashable | Iterable[Hashable],
    feature_dim: Hashable | None = None,
    time_unit: TimeUnit = "second",
    **options: Any,
) -> xr.Dataset:
    """`jaxlsq.fit` along `dim`, at each point of the other dimensions, which are matched by name.

    Args:
        X: The name of a coordinate of y, a DataArray, or a list, dict or Dataset of those. None is
            no feature.
        y: The target. A NaN drops its row, for that point alone.
        dim: The dimension of the rows, or several to pool.
        feature_dim: The dimension of X that holds its features. If X is one DataArray, it is by
            default the one that y lacks.
        time_unit: What dates and durations are counted in, and so what a slope is per. Dates count
            from 1970, and a year is the mean one of their calendar.
        options: Those of `jaxlsq.fit`. Give an array as a DataArray or the name of a coordinate.

    Returns:
        `params`, `stderr` and `pvalues` along a new dimension `term`, and `r2`, `nobs` and
        `status`. They are lazy if any argument is in Dask, and then give no `FitWarning`.

    Example:
        >>> y = xr.DataArray([[2, 4, 5, 9], [1, 2, 3, 4]], {"site": ["a", "b"], "t": [1, 2, 3, 4]})
        >>> fit("t", y, dim="t").params.sel(term="t").values
        array([2.2, 1. ])
    """
    cube = Cube(X, y, options, dim=dim, feature_dim=feature_dim, time_unit=time_unit)
    fields = [*LONG_NAMES]
    if options.get("cov", "classical") is None:
        fields = [field for field in fields if field not in NEED_COVARIANCE]
    taken = {*cube.coords, *(own for operand in cube.operands for own in operand.dims)}
    if clashes := (taken - {*cube.rows}) & {TERM, *fields}:
        raise ValueError(f"the result needs the name {clashes.pop()!r}; rename it in the data")

    row_axes = [cube.rows if cube.rows[0] in operand.dims else () for operand in cube.operands]
    job = _BlockFit(cube.arguments, tuple(map(len, row_axes)), tuple(fields))
    sample = job.of_sample(cube.operands)
    terms = ["Intercept"] * sample.has_intercept + [*cube.features]
    variables = xr.apply_ufunc(
        job,
        *_in_common_chunks(cube.operands, cube.rows),
        input_core_dims=row_axes,
        output_core_dims=[[TERM] if field in FOR_EACH_TERM else [] for field in fields],
        exclude_dims={*cube.rows},
        keep_attrs=False,
        dask="parallelized",
        output_dtypes=[getattr(sample, field).dtype for field in fields],
        dask_gufunc_kwargs={"output_sizes": {TERM: len(terms)}},
    )
    result = xr.Dataset(dict(zip(fields, variables, strict=True)), cube.coords)
    result = result.assign_coords({TERM: np.array(terms, str)})
    _describe(result, time_unit if cube.has_times else None)
    if result.status.chunks is None:
        status, nobs = result.status.values, result.nobs.values
        # A point with no data at all is masked, as land is in a cube of the sea: no mistake.
        is_masked = (status == Status.TOO_FEW_ROWS) & (nobs == 0)
        warn_unless_ok(status if is_masked.all() else status[~is_masked], sample.has_intercept)
    return result


@dataclasses.dataclass(frozen=True)
class _BlockFit:
    """The fields of the fits in one block, from each operand's array with its rows last."""

    arguments: dict[str, Any]
    row_axes: tuple[int, ...]  # how many each operand has
    fields: tuple[str, ...]

    def __call__(self, *blocks: np.ndarray) -> tuple[np.ndarray, ...]:
        found = self._fit(blocks)
        return tuple(np.asarray(getattr(found, field)) for field in self.fields)

    def of_sample(self, operands: Sequence[xr.Variable]) -> Fit:
        """A fit of one made-up row. It shows the dtypes, and raises now if an option is wrong."""
        # Labels of any kind may be integers.
        dtypes = [own.dtype if own.dtype.kind in "biufc" else int for own in operands]
        shapes = [(1,) * own.ndim for own in operands]
        return self._fit(list(map(np.ones, shapes, dtypes, strict=True)))

    def _fit(self, blocks: Sequence[np.ndarray]) -> Fit:
        arrays, batches = [], []
        for block, count in zip(map(np.asarray, blocks), self.row_axes, strict=True):
            own, rows = block.shape[: block.ndim - count], block.shape[block.ndim - count :]
            arrays.append(block.reshape(*own, math.prod(rows)) if rows else block)
            batches.append(own)
        options, batch = filled(self.arguments, arrays), np.broadcast_shapes(*batches)
        X, y = options.pop("X"), options.pop("y")
        n = y.shape[-1]
        # With one axis fewer than X, y is a batch of single targets.
        X = lift(np.zeros((n, 0), bool) if X is None else X, len(batch) + 2)
        # A cube is usually fitted once, and each worker would have to compile for itself.
        with stays_on_numpy.set(True), is_silenced.set(True):
            return regression.fit(X, np.broadcast_to(y, (*batch, n)), **options)


def _in_common_chunks(operands: list[xr.Variable], rows: Sequence[Hashable]) -> list[xr.Variable]:
    """If any is lazy, all cut as the largest of those is, with all of a problem's rows together."""
    lazy = [operand for operand in operands if operand.chunks is not None]
    if not lazy:
        return operands
    chunks: dict[Hashable, Any] = dict.fromkeys(rows, -1)
    for operand in sorted(lazy, key=lambda own: -own.size):
        own = operand.chunksizes
        # Joining the rows would multiply the size of a chunk, so Dask cuts the rest anew.
        has_cut_rows = any(len(own.get(dim, ())) > 1 for dim in rows)
        wanted = {dim: chunks.get(dim, "auto" if has_cut_rows else own[dim]) for dim in own}
        chunks |= operand.chunk(wanted).chunksizes
    return [own.chunk({dim: chunks.get(dim, -1) for dim in own.dims}) for own in operands]


def _describe(result: xr.Dataset, time_unit: TimeUnit | None) -> None:
    """Set the attributes of the CF conventions, in types that netCDF can hold."""
    for name, variable in result.data_vars.items():
        variable.attrs["long_name"] = LONG_NAMES[str(name)]
    result.status.attrs["flag_values"] = np.array([*Status], result.status.dtype)
    result.status.attrs["flag_meanings"] = " ".join(status.name for status in Status)
    if time_unit is not None:
        result.attrs |= {"time_unit": time_unit, "time_origin": "1970-01-01"}
