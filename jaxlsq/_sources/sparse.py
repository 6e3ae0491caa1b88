"""Problems that share one sparse X, on the host.

The passes that take about as long as reading X go by its stored entries. Any other, such as QR or
a sandwich, is that of dense rows, which are made a tile at a time.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, finite, lift, nonzero, only
from .._kernels.compressed import Compressed
from .._kernels.doubled import Doubled
from .._kernels.gram import Moments
from .._runners.passes import add_up, merge_rows, merge_tiles
from .._runners.runner import Piece, Work
from .._stages import newton
from .._stages.error import Summing
from .._stages.refinement import ExactGradient
from .._stages.rows import Drop, Origin, Rows
from .._stages.scaling import Extremes, Scaling
from .._stages.solved import Solved
from .dense import Dense


@trees.register
@dataclasses.dataclass(frozen=True)
class Sparse(Dense):
    """Its X is `Compressed`. A tile is one problem, so the passes never see a batch."""

    @property
    def X(self) -> Compressed:
        return cast(Compressed, self.rows.X)

    @property
    def is_wide(self) -> bool:
        """The n × n form would need all the rows at once."""
        return False

    @property
    def has_dear_triangle(self) -> bool:
        return True

    @property
    def summing(self) -> Summing:
        serial = sizes.SPARSE_SERIAL if self._sums_entries else sizes.PRODUCT_ROWS
        return super().summing._replace(serial=max(serial, self.without_x.summing.serial))

    @property
    def _sums_entries(self) -> bool:
        return self.X.values.size <= sizes.SPARSE_SHARE * self.X.size

    @functools.cached_property
    def _weights(self) -> Any:
        return self.rows.row_weights()

    @functools.cached_property
    def _counted(self) -> Compressed:
        return self.X.measured(None, self._weights)

    @functools.cached_property
    def without_x(self) -> Dense:
        """The same problem with one column of zeros for X, from which come the sums of the rest."""
        blank = np.broadcast_to(self.X.dtype.type(0), (*self.X.shape[:-1], 1))
        rows = Rows(blank, self.rows.Y, self._weights, self.rows.dtype, Drop.NOTHING)
        return Dense(rows, self.spec.replace(ridge=None, sides=None))

    def _shaped(self, each: Any, core: int = 1) -> Any:
        return lift(each, self.X.leading + core)

    def dense_rows(self, start: int, stop: int) -> Rows:
        X, index = self.X, (*[slice(None)] * self.X.leading, slice(start, stop))
        return trees.map(lambda a: X.rows(start, stop).dense() if a is X else a[index], self.rows)

    # Passes

    def merged[T](
        self,
        function: Callable[..., T],
        merge: Callable[[T], T],
        *constants: Any,
        block: int | None = None,
    ) -> T:
        rows, block = self.rows, block or sizes.CPU.product_rows
        # QR needs more rows than columns to gain anything by a tile.
        least = min(block, sizes.SPARSE_ASPECT * (self.features + self.targets + 1))
        height = max(sizes.CPU.tile_bytes // rows.row_bytes, least)

        def visit(span: tuple[int, int]) -> T:
            return merge_rows(function, merge, self.dense_rows(*span), *constants, block=block)

        edges = np.linspace(0, self.rows_in_all, math.ceil(self.rows_in_all / height) + 1)
        spans = list(itertools.pairwise(edges.astype(int)))
        return merge_tiles(visit, merge, spans, 2, self.features)

    def moments(self) -> tuple[Moments, Origin | None]:
        if not self._sums_entries:
            return super().moments()
        (sums, origin), w = self.without_x.moments(), self._weights
        origin = origin and origin._replace(x=self._shift())
        X = self._counted.measured(origin and origin.x, w).weighted(w)
        Y = self.rows.measured(self.rows.Y, origin and origin.y, w).mT
        sqrt_w = np.ones(X.shape[:-1], X.dtype) if w is None else np.sqrt(w)
        vectors = np.concatenate([Y * sqrt_w[..., None, :], sqrt_w[..., None, :]], -2)

        def visit(span: tuple[int, int]) -> tuple[Array, Array]:
            part = X.rows(*span)
            return part.gram(), part.vecmat(vectors[..., slice(*span)], sizes.SPARSE_SERIAL)

        products = np.cumsum(np.diff(X.csr.indptr).astype(float) ** 2)
        spans = _spans(products, max(sizes.SPARSE_PRODUCTS, 2 * self.features**2))
        xx, found = merge_tiles(visit, add_up, spans, 2, 0)
        return sums._replace(
            xx={(0, 0): self._shaped(xx, 2)},
            xy=[found[..., :-1, :]],
            x=origin and [found[..., -1, :]],
            invalid=self._invalid(),
        ), origin

    def _invalid(self) -> Any:
        """`[..., k]`. Left to the third rung, finding that would cost a QR."""
        w = self._weights
        Y: Any = self.rows.measured(self.rows.Y, None, w)
        is_sound = np.isfinite(self._counted.values).all() and (w is None or np.isfinite(w).all())
        return ~(is_sound & np.isfinite(Y).all(-2))

    def _rough_means(self) -> Origin:
        return self.without_x._rough_means()._replace(x=self._shift())

    def _shift(self) -> Array:
        """The means of the `heavy_columns`, and zeros for the rest."""
        w, X = self._weights, self._counted
        is_heavy = X.heavy_columns(w)
        means = self._means(X, w) if is_heavy.any() else X.dtype.type(0)
        return self._shaped(np.where(is_heavy, means, 0))

    def _means(self, X: Compressed, w: Any) -> Any:
        total = self.rows_in_all if w is None else nonzero(w.sum(dtype=float))
        return (X.column_sums(w) / total).astype(X.dtype)

    def gradient(self, solved: Solved) -> newton.Gradient:
        (coef, origin, base), w = newton.Line.of(solved), self._weights
        X = self._counted.measured(origin and np.asarray(origin.x), w)
        Y = self.rows.measured(self.rows.Y, origin and origin.y, w)
        r = np.ascontiguousarray(Y.mT - X.matvec(np.asarray(coef)))  # So that sums go in pairs.
        r = r if base is None else r + base[..., None]
        weighted = r if w is None else r * w[..., None, :]
        balance, squares = weighted.sum(-1), (weighted * r).sum(-1)
        return newton.Gradient(X.vecmat(weighted, sizes.GRADIENT_ROWS), balance, squares)

    def extremes(self) -> Extremes:
        found, X = self.without_x.extremes(), self._counted
        has_zero = X.column_counts < found.nobs.item()

        def side(values: np.ndarray) -> Array:
            largest = np.where(has_zero, 0, -np.inf).astype(X.dtype)
            np.maximum.at(largest, X.csr.indices, values)
            return self._shaped(only(~np.isnan(largest), largest, np.inf))

        if self.spec.intercept:
            below, above = side(-X.values), side(X.values)
        else:
            below = above = side(abs(X.values))
        return found._replace(
            below=found.below._replace(x=below), above=found.above._replace(x=above)
        )

    def scaled(self, scaling: Scaling) -> tuple[Compressed, Any]:
        """X and the weights, as `Scaling.scale` gives them."""
        X, w = self._counted, self._weights
        values = X.by_column(np.ldexp(X.dtype.type(1), -scaling.x.astype(np.int32)))
        values *= finite(X.values)
        return X.with_values(values), None if w is None else np.ldexp(
            finite(w), -2 * scaling.w.item()
        )

    def scaled_means(self, scaling: Scaling) -> Origin:
        found = self.without_x.scaled_means(scaling.without_x())
        return found._replace(x=self._shaped(self._means(*self.scaled(scaling))))

    def exact_gradient(self, scaling: Scaling, coef: Doubled, intercept: Doubled) -> ExactGradient:
        (X, w), rows = self.scaled(scaling), scaling.without_x().scale(self.without_x.rows)
        X, is_single, found = X.astype(np.dtype(float)), rows.dtype == np.float32, []
        w = None if w is None else np.ravel(w).astype(float)
        if is_single:
            coef, intercept = Doubled.of(coef.widened()), Doubled.of(intercept.widened())
        for j in range(self.targets):
            at = (*[0] * X.leading, j)
            fitted = X.exact_matvec(coef.at(*at)).plus(intercept.at(*at))
            y = np.ravel(rows.Y[..., j]).astype(float)
            weighted, squares = ExactGradient.residuals(fitted, y, w)
            found.append(ExactGradient(X.exact_vecmat(weighted), weighted.sum(-1), squares))
        stacked = trees.map(lambda *each: np.stack(each)[(None,) * X.leading], *found)
        if is_single:
            return ExactGradient(*(Doubled.of_float64(part.rounded()) for part in stacked))
        return stacked

    # Tiles

    def saving(self) -> float:
        return 0

    def is_one_tile(self, work: Work) -> bool:
        return math.prod(self.batch) == 1

    def pieces(self, chosen: np.ndarray | None, work: Work, large: bool) -> Iterator[Piece]:
        for i in range(math.prod(self.batch)) if chosen is None else chosen.tolist():
            own = slice(i, i + 1)
            yield Piece(own, slice(None), own, False, functools.partial(self._load, own, False))


def _spans(totals: np.ndarray, most: float) -> list[tuple[int, int]]:
    """Runs of rows that each cost up to about `most`, from the running `totals` of that cost."""
    shares = np.linspace(0, totals[-1], math.ceil(totals[-1] / most) + 1)[1:-1]
    return list(itertools.pairwise(np.unique([0, *totals.searchsorted(shares), len(totals)])))
