"""The data of a batch of problems, and the one rule for which rows count."""

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, broadcast, is_jax, namespace, only, pad
from .._kernels.compressed import Compressed
from .._kernels.products import dot, fused_vecmat, minus_row, vecmat
from .._kernels.reductions import sum_of_logs
from .._kernels.trees import static


class Drop(enum.Enum):
    """Which NaNs drop their row instead of failing the problem."""

    NOTHING = enum.auto()
    DESIGN = enum.auto()  # those in X and the weights, so that all targets keep the same rows
    ANY = enum.auto()  # those in Y too


class Origin(NamedTuple):
    """A point near the means. Measuring rows from it keeps the digits of columns far from zero."""

    x: Array  # [..., p]
    y: Array  # [..., k]


@trees.register
@dataclasses.dataclass(frozen=True)
class Rows:
    """Arrays with equally many leading axes, each of the batch's length or 1.

    A row is *dropped* if its weight is 0, or if it holds a NaN that `drop` covers. Any other row
    *counts*. A row is *sound* if it is finite and its weight is not negative. A row that counts and
    is not sound makes its problem invalid.

    NumPy arrays may have any real dtype, so that they are converted a tile at a time. The methods
    give `dtype`.
    """

    X: Array  # [..., n, p]
    Y: Array  # [..., n, k]
    weights: Array | None  # [..., n]
    dtype: np.dtype = static()  # noqa: RUF009
    drop: Drop = static(Drop.NOTHING)  # noqa: RUF009
    clusters: Array | None = None  # [..., n, ways]: integer codes, for the sandwich alone
    cluster_bounds: tuple[int, ...] = static(())  # exceed the codes of each way

    def replace(self, **changes: Any) -> Rows:
        return Rows(**self.__dict__ | changes)

    @property
    def design_batch(self) -> tuple[int, ...]:
        """The leading axes along which the weighted X varies."""
        shapes = [self.X.shape[:-2]]
        if self.weights is not None:
            shapes.append(self.weights.shape[:-1])
        if self.drop is Drop.ANY:
            shapes.append(self.Y.shape[:-2])
        return broadcast(*shapes)

    @property
    def batch(self) -> tuple[int, ...]:
        return broadcast(self.design_batch, self.Y.shape[:-2])

    @property
    def has_targets_apart(self) -> bool:
        """Whether each of several targets has its own rows, and so its own design."""
        return self.drop is Drop.ANY and self.Y.shape[-1] > 1

    @property
    def row_bytes(self) -> int:
        return (self.X.shape[-1] + self.Y.shape[-1]) * self.dtype.itemsize

    def padded(self, least: int) -> Rows:
        """With enough rows of weight zero to make at `least` so many."""
        rows, axis, n = self, self.X.ndim - 2, self.X.shape[-2]
        if least <= n:
            return self
        if self.weights is None:
            rows = self.replace(weights=namespace(self.X).ones((*[1] * axis, n), self.dtype))
        return trees.map(lambda a: pad(a, axis, after=least - n), rows)

    def row_weights(self) -> Array | None:
        """`[..., n]`: 0 where a row is dropped, NaN for a negative weight; None if all are 1."""
        w = None if self.weights is None else self.weights.astype(self.dtype, copy=False)
        gaps = None
        if self.drop is not Drop.NOTHING:
            given = [self.X, self.Y] if self.drop is Drop.ANY else [self.X]
            for columns in given if w is None else [*given, w[..., None]]:
                if may_hold_nan(columns):
                    found = rows_with_nan(columns)
                    gaps = found if gaps is None else gaps | found
        if w is None:
            return None if gaps is None else (~gaps).astype(self.dtype)
        w = only(w >= 0, w)
        return w if gaps is None else only(~gaps, w, 0)

    def counts(self) -> Array:
        """`[..., n]`: whether each row counts."""
        w = self.row_weights()
        return namespace(self.X).ones(self.X.shape[:-1], bool) if w is None else w != 0

    def counted(self, origin: Origin | None = None) -> tuple[Array, Array, Array | None]:
        """X and Y, less any `origin`, and the `row_weights`. All are zero in a dropped row."""
        w, (x, y) = self.row_weights(), origin or (None, None)
        return self.measured(self.X, x, w), self.measured(self.Y, y, w), w

    def measured(self, columns: Array, origin: Array | None, w: Array | None) -> Array:
        """X or Y less any `origin`, with zeros in the rows where `w` is zero."""
        if origin is None:
            columns = columns.astype(self.dtype, copy=False)
        else:
            columns = minus_row(columns, origin)
        return columns if w is None else only((w != 0)[..., None], columns, 0)

    def is_sound(self, *, with_targets: bool) -> Array:
        """`[..., n]`: whether each row is sound, in X and its weight, or in all of Y as well."""
        xp = namespace(self.X)
        sound = xp.ones(self.X.shape[:-1], bool)
        for columns in [self.X, self.Y] if with_targets else [self.X]:
            if is_jax(columns) or not np.isfinite(np.asarray(columns)).all():
                sound = sound & xp.isfinite(columns).all(-1)
        if self.weights is None:
            return sound
        return sound & (self.weights >= 0) & (self.weights < np.inf)

    def tally(self, w: Array | None, *, likelihood: bool) -> tuple[Array, Array | None]:
        """From the `row_weights`: how many rows count, and for the `likelihood` their Σ log w."""
        xp = namespace(self.X)
        if w is None:
            return xp.full(self.X.shape[:-2], self.X.shape[-2], np.int32), None
        logs = sum_of_logs(only((w > 0) & (w < np.inf), w, 1)) if likelihood else None
        return (w != 0).sum(-1, dtype=np.int32), logs


def first_moments(X: Array, Y: Array, w: Array | None) -> tuple[Origin, Array]:
    """The weighted sums of the columns, and that of the weights `[..., 1]`."""
    ones = namespace(X).ones(X.shape[:-1], X.dtype)
    w, product = (
        ones if w is None else w,
        vecmat if X.shape[-2] <= sizes.UNROLLED_TERMS else fused_vecmat,
    )
    return Origin(product(w, X), product(w, Y)), dot(w, ones)[..., None]


def means(totals: Origin, weight: Array) -> Origin:
    """From the `first_moments`; zero where no row counts."""
    # The divisor depends on the data, or XLA would multiply by its reciprocal. It would then fuse
    # that into `X − mean` unrounded, and measure the rows from a point that is stored nowhere.
    return Origin(*(total / only(total != 0, weight, 1) for total in totals))


def rows_with_nan(columns: Array | Compressed) -> Array:
    if isinstance(columns, Compressed):
        return columns.rows_with(np.isnan(columns.values))
    return namespace(columns).isnan(columns).any(-1)


def may_hold_nan(columns: Array | Compressed) -> bool:
    """NumPy looks first, which costs far less than finding the rows."""
    if isinstance(columns, Compressed):
        columns = columns.values
    if is_jax(columns):
        return True
    if columns.dtype.kind in "biu" or columns.size == 0:
        return False
    least = columns.min()
    return bool(least != least)
