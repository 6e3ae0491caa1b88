"""The steps of a ridge path that would hold all the rows at once, for a sparse X."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, finite, lift
from .._kernels.products import dot, matmul
from .._kernels.reductions import add_blocks
from .._sources.dense import Dense
from .._sources.sparse import Sparse
from .._stages.qr import Reduced
from .._stages.rows import Origin, Rows
from .._stages.solved import Centre
from .._stages.wide import Centred
from .spectrum import (
    Directions,
    Path,
    Unpenalised,
    assemble,
    path_by_products,
    project,
    residuals_of,
    shrinkage,
    sum_of_errors,
    with_coef,
)


def of_each_row(source: Dense, function: Callable[[Rows], Array]) -> Array:
    """`function` of the rows, which gives them its last axis. Sparse ones go a tile at a time."""
    if not isinstance(source, Sparse):
        return function(source.rows)
    return np.concatenate([function(source.dense_rows(*span)) for span in _spans(source)], -1)


def _spans(source: Sparse) -> list[tuple[int, int]]:
    n, height = source.rows_in_all, max(sizes.CPU.tile_bytes // source.rows.row_bytes, 1)
    return [(start, min(start + height, n)) for start in range(0, n, height)]


def by_sparse_rows(source: Sparse, *, n: int | None) -> tuple[Path, Array]:
    """The path of columns that span the rows, and whether to doubt it.

    It works in float64, as with very many columns no QR can make up for lost digits.
    """
    dtype, double = source.rows.dtype, np.dtype(float)
    spec = trees.map(lambda a: a.astype(double) if a.dtype == dtype else a, source.spec)
    blank = source.without_x.rows.replace(dtype=double)
    rows = Centred.of(blank, intercept=spec.intercept)
    nobs, _ = blank.tally(rows.w, likelihood=False)
    w = np.ones(source.rows_in_all) if rows.w is None else np.ravel(rows.w)
    X, sqrt_w, mean = source.X.astype(double).measured(None, w), np.sqrt(w), None
    if spec.intercept:
        mean = (w / (w.sum() or 1)) @ X.csr
        shift = np.where(X.heavy_columns(w), mean, 0)
        X = X.measured(shift, w)
    K = (X.csr @ X.csr.T).toarray() * sqrt_w * sqrt_w[:, None]

    def centred(vectors: Any) -> Any:
        """To centre the columns of A is to take the intercept's direction out of each of these."""
        if rows.ones is None:
            return vectors
        ones = np.ravel(rows.ones)
        return vectors - (vectors @ ones)[..., None] * ones

    K = lift(centred(centred(K).T), X.ndim)
    path, doubtful = path_by_products(K, rows, nobs, spec, n)
    if source.features > sizes.FACTORED_COLUMNS:
        # Invalid data are left to the status, and a constant y has nothing to lose.
        matters = np.isfinite(np.asarray(K)).all() & (np.asarray(finite(dot(rows.b, rows.b))) > 0)
        if (doubtful & matters).any():
            raise ValueError(
                "the rows of this sparse X are too nearly dependent for its least penalty; give "
                "larger penalties, or scale the columns alike"
            )
        doubtful = np.zeros_like(doubtful)
    coef = X.vecmat(centred(path.coef) * sqrt_w, sizes.SPARSE_SERIAL)
    path = with_coef(path, coef, None if mean is None else lift(mean, X.ndim - 1))
    return trees.map(lambda a: a.astype(dtype, copy=False), path), doubtful


def by_triangle(source: Sparse, *, n: int | None) -> Path:
    """The path of any problem, from the R of its QR. The rows of U are made again at each pass."""
    spec, p, (T, scaling) = source.spec, source.features, source.triangle()
    T, centre, y_mean, lost = Reduced.of(T, scaling)
    found = Directions.of(T[..., :p, :p], lost, scaling, spec)
    basis = matmul(found.back, found.turn)
    c = matmul(T[..., :p, p:].mT, matmul(found.W, found.turn))

    def tiles() -> Iterator[_Tile]:
        for start, stop in _spans(source):
            rows = scaling.scale(source.dense_rows(start, stop))
            yield _Tile.of(start, project(rows, centre, y_mean, basis, c), centre)

    noise = min(spec.cutoff.item() * max(found.inverse.max().item(), 1), spec.eps**0.5)
    spans_rows, high = found.spans_rows(scaling.nobs, spec), _HighRows.of(tiles)
    penalties, ratio = found.penalties(scaling, spec)
    shrink, sums, errors = shrinkage(ratio), [], []
    for tile in tiles():
        plain = high.mended(tile)
        plain = plain.pinned(spans_rows | (plain.free <= noise * noise))
        sums.append(
            np.concatenate(
                [sum_of_errors(plain, c, shrink), dot(plain.r, plain.r, -2)[..., None]], -1
            )
        )
        errors += [] if n is None else [residuals_of(plain, c, shrink)]
    total = add_blocks(np.stack(sums))
    means = centre and Origin(centre.shift + centre.offset, cast(Array, y_mean))
    path = assemble(
        found.spectrum(c, means, scaling), penalties, ratio, total[..., :-1], total[..., -1]
    )
    return found.unscale(path, np.concatenate(errors, -1) if errors else None, scaling)


class _Tile(NamedTuple):
    plain: Unpenalised
    places: np.ndarray  # [rows]: among all the rows
    basis: np.ndarray  # [rows, m]: U, after any intercept's column

    @classmethod
    def of(cls, start: int, plain: Unpenalised, centre: Centre | None) -> _Tile:
        U = np.reshape(plain.U, plain.U.shape[-2:])
        if centre is not None:
            sqrt_w = np.ones(len(U)) if plain.w is None else np.sqrt(np.ravel(plain.w))
            U = np.column_stack([sqrt_w / (centre.sqrt_weight.item() or 1), U])
        return cls(plain, start + np.arange(len(U)), U)


class _HighRows(NamedTuple):
    """The rows of leverage h over ½, where subtraction would lose 1 − h and the residuals.

    As in `from_other_rows`, those come from the rest of their row of the hat matrix H:
    `h (1 − h) = Σ Hᵢⱼ²` and `h rᵢ = −Σ Hᵢⱼ rⱼ`, over j ≠ i.
    """

    places: np.ndarray
    free: np.ndarray
    r: np.ndarray  # [rows, k]

    @classmethod
    def of(cls, tiles: Callable[[], Iterator[_Tile]]) -> _HighRows:
        picked = [
            (t.places[own], t.basis[own]) for t in tiles() for own in [np.ravel(t.plain.free < 0.5)]
        ]
        places, rows = map(np.concatenate, zip(*picked, strict=True))
        squares, products = np.zeros(len(rows)), np.zeros((len(rows), 1))
        for tile in tiles() if len(rows) else ():
            H = np.where(places[:, None] == tile.places, 0, rows @ tile.basis.T)
            r = np.reshape(tile.plain.r, tile.plain.r.shape[-2:])
            squares, products = squares + np.vecdot(H, H), products + H @ r
        h = np.vecdot(rows, rows)
        return cls(places, squares / h, -products / h[:, None])

    def mended(self, tile: _Tile) -> Unpenalised:
        is_own = np.isin(self.places, tile.places)
        at, r, free = (
            self.places[is_own] - tile.places[0],
            np.array(tile.plain.r),
            np.array(tile.plain.free),
        )
        r[..., at, :], free[..., at] = self.r[is_own], self.free[is_own]
        return tile.plain._replace(r=r, free=free)
