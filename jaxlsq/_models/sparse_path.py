"""The steps of a ridge path that would hold all the rows at once, for a sparse X."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, finite, lift
from .._kernels.products import dot, matmul
from .._runners.passes import add_up
from .._sources.dense import Dense
from .._sources.sparse import Sparse
from .._stages.qr import Reduced
from .._stages.rows import Origin, Rows
from .._stages.scaling import Scaling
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
    n, height = source.rows_in_all, max(sizes.CPU.tile_bytes // source.rows.row_bytes, 1)
    tiles = (source.dense_rows(i, min(i + height, n)) for i in range(0, n, height))
    return np.concatenate(list(map(function, tiles)), -1)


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
    """The path of any problem, from the R of its QR.

    Without Q, a leverage has an error of eps times the condition number, and one that is so near
    to 1 is taken for 1.
    """
    spec, p, (T, scaling) = source.spec, source.features, source.triangle()
    T, centre, y_mean, lost = Reduced.of(T, scaling)
    found = Directions.of(T[..., :p, :p], lost, scaling, spec)
    basis, c = (
        matmul(found.back, found.turn),
        matmul(T[..., :p, p:].mT, matmul(found.W, found.turn)),
    )
    noise = spec.cutoff[..., None] * np.maximum(found.inverse.max(-1, keepdims=True), 1)
    noise = np.where(found.spans_rows(scaling.nobs, spec), np.inf, np.minimum(noise, spec.eps**0.5))
    penalties, ratio = found.penalties(scaling, spec)
    line = scaling, noise, centre, y_mean, basis, c
    shrink = shrinkage(ratio)
    press, rss = source.merged(_errors, add_up, shrink, c, line)
    means = centre and Origin(centre.shift + centre.offset, cast(Array, y_mean))
    path = assemble(found.spectrum(c, means, scaling), penalties, ratio, press, rss)
    residuals = None
    if n is not None:
        residuals = of_each_row(source, lambda rows: residuals_of(_scaled(rows, *line), c, shrink))
    return found.unscale(path, residuals, scaling)


def _scaled(rows: Rows, scaling: Scaling, noise: Array, *fit: Any) -> Unpenalised:
    """`project` the scaled rows on `fit`. A leverage within `noise` of 1 is 1."""
    plain = project(scaling.scale(rows), *fit)
    return plain.pinned(plain.free <= noise)


def _errors(rows: Rows, shrink: Array, c: Array, line: tuple[Any, ...]) -> tuple[Array, Array]:
    """The `sum_of_errors` and the unpenalised rss. `line` is what `_scaled` takes."""
    plain = _scaled(rows, *line)
    return sum_of_errors(plain, c, shrink), dot(plain.r, plain.r, -2)
