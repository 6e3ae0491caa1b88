"""The arguments of a public call, read once, and the problems that they describe."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, lift, namespace
from .._kernels.compressed import Compressed
from .._kernels.trees import static
from .._methods.solve import Method
from .._runners.buffers import without_repeats
from .._runners.compiling import has_tracers
from .._runners.threads import in_threads
from .._sources.dense import Dense
from .._sources.shards import Placement
from .._sources.sparse import Sparse
from .._stages.rows import Drop, Rows, may_hold_nan, rows_with_nan
from .._stages.sides import CORE_AXES, Sides
from .._stages.spec import DEFAULT_RCOND_IN_EPS, Keep, Spec
from .._statistics.sandwich import HAC, Cluster, Kind
from . import options
from .arguments import Data, Layout, read
from .clusters import check_cov, cluster_codes
from .conversion import ArrayInput
from .keys import encode
from .side_conditions import SideOptions, aligned_sides
from .sparse_input import method_for_sparse


@trees.register
@dataclasses.dataclass(frozen=True)
class Call:
    """A checked call. Its arrays are as the user gave them, so making it computes nothing."""

    data: Data
    min_obs: int
    cutoff: float
    layout: Layout = static()  # noqa: RUF009
    intercept: bool = static(False)
    keep: Keep = static(Keep.COEF)  # noqa: RUF009
    drop: Drop = static(Drop.NOTHING)  # noqa: RUF009
    cov: Kind = static(None)  # noqa: RUF009
    cluster_bounds: tuple[int, ...] = static(())

    @property
    def n(self) -> int:
        return self.data.y.shape[-1 - self.layout.several_targets]

    @property
    def p(self) -> int:
        return 1 if self.data.X.ndim == 1 else self.data.X.shape[-1]

    @property
    def k(self) -> int:
        return self.data.y.shape[-1] if self.layout.several_targets else 1

    def source(self) -> Dense:
        """The problems. NumPy rows are views, in the dtype that they came in."""
        (X, y, weights, ridge, penalties, clusters, sides), layout = self.data, self.layout
        xp, axes, dtype = namespace(X), len(layout.batch), layout.dtype
        real = np.finfo(dtype).dtype

        def aligned(array: Any, core: int) -> Any:
            return None if array is None else lift(array, axes + core)

        X, Y = X[:, None] if X.ndim == 1 else X, y if layout.several_targets else y[..., None]
        if xp is not np:
            X, Y, weights = trees.map(lambda a: a.astype(dtype), (X, Y, weights))
        arrays = aligned(X, 2), aligned(Y, 2), aligned(weights, 1)
        rows = Rows(*arrays, dtype, self.drop, aligned(clusters, 2), self.cluster_bounds)
        spec = Spec(
            min_obs=xp.array(self.min_obs, np.int32, ndmin=axes),
            cutoff=xp.array(self.cutoff, real, ndmin=axes),
            ridge=None if ridge is None else aligned(ridge.astype(real), 1),
            penalties=None if penalties is None else aligned(penalties.astype(real), 1),
            sides=aligned_sides(sides, self.p, real, aligned),
            intercept=self.intercept,
            keep=self.keep,
            weighted=weights is not None,
        )
        if isinstance(X, Compressed):
            return Sparse(rows, spec)
        return Dense(rows, spec, in_place=layout.device and xp is np)

    def method(self, given: options.MethodOption, sides: SideOptions) -> Method:
        """The method that the user named, checked against these problems."""
        method = options.check_method(given, sides)
        if isinstance(self.data.X, Compressed):
            return method_for_sparse(method, self.p, self.cov, has_sides=sides.are_given)
        return method

    def placement(self) -> Placement | None:
        """How the arrays are sharded, if that can be seen."""
        X, y, weights, ridge, penalties, _, sides = self.data
        roles = [
            (X, ("rows", None) if X.ndim > 1 else ("rows",)),
            (y, ("rows", "targets") if self.layout.several_targets else ("rows",)),
            (weights, ("rows",)),
            (ridge, (None,)),
            (penalties, (None,)),
            *zip(sides or Sides(), [(None,) * core for core in CORE_AXES], strict=True),
        ]
        return Placement.of(roles, len(self.layout.batch))


def cutoff_for(rcond: Any, dtype: np.dtype) -> float:
    checked = options.check_rcond(rcond)
    return DEFAULT_RCOND_IN_EPS * float(np.finfo(dtype).eps) if checked is None else checked


def read_call(
    function: str,
    X: ArrayInput | None,
    y: ArrayInput,
    *,
    intercept: bool,
    weights: ArrayInput | None,
    missing: options.MissingOption,
    min_obs: int,
    rcond: float | None,
    cov: options.CovOption = "classical",
    ridge: ArrayInput | None = None,
    penalties: Array | None = None,
    sides: SideOptions | None = None,
    beside_jax: bool = False,
    takes_sparse: bool = False,
    groups: Mapping[str, Any] | None = None,
) -> Call:
    """Check the arguments that every regression shares. `groups` are any `key_columns`."""
    ridge = options.check_ridge(ridge)
    data, layout = read(
        X,
        y,
        weights,
        ridge,
        penalties,
        sides=sides,
        beside_jax=beside_jax,
        takes_sparse=takes_sparse,
    )
    if layout.dtype.kind == "c":
        raise TypeError(f"{function} takes real data only; use lstsq for complex X or y")
    kind, bounds = check_cov(cov), tuple[int, ...]()
    drop = _drop(options.check_missing(missing), data, layout)
    if isinstance(cov, Cluster | HAC) and cov.labels:
        n = data.y.shape[-1 - layout.several_targets]
        dropped = functools.partial(_dropped_rows, data, layout, drop, groups)
        codes, bounds = cluster_codes(cov, n, layout, dropped, X=X, y=y)
        data = data._replace(clusters=codes)
    return Call(
        data,
        options.check_min_obs(min_obs),
        cutoff_for(rcond, layout.dtype),
        layout,
        options.check_flag("intercept", intercept),
        Keep.FIT if kind is None else Keep.COVARIANCE,
        drop,
        kind,
        bounds,
    )


def _dropped_rows(
    data: Data, layout: Layout, drop: Drop, groups: Mapping[str, Any] | None
) -> np.ndarray:
    """`[..., n]`: the rows that count for no target. Traced arrays show none."""
    X = data.X[:, None] if data.X.ndim == 1 else data.X
    Y = data.y if layout.several_targets else data.y[..., None]
    dropped = np.zeros(X.shape[-2], bool)
    if groups and not has_tracers(list(groups.values())):
        dropped = encode(groups, len(dropped))[1] < 0
    if data.weights is not None and not has_tracers(data.weights):
        weights = np.asarray(data.weights)
        dropped = dropped | (weights == 0) | (np.isnan(weights) & (drop is not Drop.NOTHING))
    if drop is not Drop.NOTHING and not has_tracers(X):
        dropped = dropped | np.asarray(rows_with_nan(X))
    if drop is not Drop.NOTHING and not has_tracers(Y):
        dropped = dropped | np.isnan(np.asarray(Y)).all(-1)
    return dropped


def _drop(missing: options.MissingOption, data: Data, layout: Layout) -> Drop:
    """Allowing for gaps slows every pass, and those in y give each target a design of its own.

    So they are allowed for only if need be.
    """
    if missing == "flag" or (missing is None and layout.device):
        return Drop.NOTHING
    if _may_have_gaps(data.y):
        return Drop.ANY
    if not (layout.device or _may_have_gaps(data.X) or _may_have_gaps(data.weights)):
        return Drop.NOTHING
    # Where it costs little, one program serves for gaps of either kind.
    count = math.prod(layout.batch) * (data.y.shape[-1] if layout.several_targets else 1)
    return Drop.ANY if math.prod(data.X.shape[:-2]) == count else Drop.DESIGN


def _may_have_gaps(array: Any) -> bool:
    if array is None:
        return False
    if not isinstance(array, np.ndarray) or array.nbytes <= sizes.SEARCHED_BYTES:
        return may_hold_nan(array)
    array = without_repeats(array, array.ndim)
    axis = int(np.argmax(np.abs(array.strides) * (np.array(array.shape) > 1)))
    count = min(math.ceil(array.nbytes / sizes.SEARCHED_BYTES), array.shape[axis])
    first, *others = np.array_split(array, count, axis)
    return may_hold_nan(first) or any(in_threads(may_hold_nan, others))
