"""Ridge regression at many penalties, and its leave-one-out error, from one factorisation.

The singular directions that `spectrum` works on come from the normal equations, in their p × p or
n × n form, where those leave enough digits, and otherwise from QR.
"""

import math
from collections.abc import Callable

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, choose, is_jax, join, namespace, nonzero, only
from .._kernels.doubled import exponent
from .._kernels.factorisations import qr, svd
from .._kernels.platforms import tuning
from .._kernels.products import dot, matmul, norm
from .._methods.batching import batched
from .._methods.solve import for_no_problems
from .._methods.targets import each_design_once, repair
from .._runners.passes import add_up, merge_rows
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._sources.sparse import Sparse
from .._stages.leverage import from_other_rows
from .._stages.normal import solve_moments
from .._stages.rows import Origin, Rows
from .._stages.solved import Centre
from .._stages.wide import Centred
from .sparse_path import by_sparse_rows, by_triangle, of_each_row
from .spectrum import (
    DIGITS_LOST,
    GRID_SIZE,
    Directions,
    Path,
    Spectrum,
    Unpenalised,
    assemble,
    path_by_products,
    penalties_and_ratios,
    project,
    residuals_of,
    shrinkage,
    sum_of_errors,
    with_coef,
)


def ridge_path(run: Runner, *, residuals: bool) -> Path:
    """The path at `spec.penalties`, or on a default grid if that is None.

    It has no derivative. A problem with invalid data gets numbers that mean nothing.
    """
    source: Dense = run.source.without_clusters()
    if math.prod(source.batch) * source.targets == 0:
        return for_no_problems(lambda one: ridge_path(run.over(one), residuals=residuals), source)
    size = GRID_SIZE if source.spec.penalties is None else source.spec.penalties.shape[-1]
    # A tile may be padded with rows, so the stages are told how many residuals to give.
    n = source.rows_in_all if residuals else None
    quick = Work(4, columns=size)
    careful = Work(4, sizes.THIRD_RUNG_SHARE, copies=True)
    is_sparse = isinstance(source, Sparse)

    def climb(designs: Dense) -> Path:
        own = run.over(designs)
        is_wide = designs.rows_in_all <= designs.features + designs.spec.intercept
        by_rows, by_qr = (by_sparse_rows, by_triangle) if is_sparse else (_by_rows, _by_qr)
        stage = by_rows if is_wide else _by_cholesky
        path, flags = own.map(lambda tile: tile.call(stage, n=n), work=quick)
        return repair(own, flags, lambda tile: tile.call(_widened, by_qr=by_qr, n=n), path, careful)

    source = source if is_sparse else source.with_rows(2)  # Centring must leave a row to factor.
    return batched(lambda source: each_design_once(climb, source), source)


def best_penalty(path: Path, criterion: str, *, is_shared: bool) -> Array:
    """`[..., k]`: the largest of the penalties that have the least error; NaN if any is invalid.

    If it `is_shared`, the errors are those of all the targets together, and k is 1.
    """
    xp, penalties, errors = namespace(path.loo), path.penalties, getattr(path, criterion)
    if is_shared:
        errors = norm(only(~xp.isnan(errors), errors, 0), -2)[..., None, :]
        penalties = penalties[..., :1, :]
    errors = only(~xp.isnan(errors), errors, np.inf)
    best = xp.where(errors <= errors.min(-1, keepdims=True), penalties, 0).max(-1)
    return only(((penalties >= 0) & (penalties < np.inf)).all(-1), best)


def for_display(path: Path, penalty: Array, failed: Array) -> tuple[Array | None, ...]:
    """The arrays of a `RidgePath`: one of each for every target, and NaN for those that failed."""
    errors = path.loo * path.loo, path.gcv * path.gcv
    arrays = penalty, path.penalties, *errors, path.df, path.intercept, path.coef, path.residuals
    return trees.map(lambda a: choose(~failed, a, np.nan), arrays)


def _widened(source: Dense, *, by_qr: Callable[..., Path], n: int | None) -> Path:
    """`by_qr`, in float64 on NumPy. A row of leverage 1 loses eps·s²/λ, too much in float32."""
    rows, double = source.rows, np.dtype(float)
    if is_jax(rows.X) or rows.dtype == double:
        return by_qr(source, n=n)
    spec = trees.map(lambda a: a.astype(double) if a.dtype == rows.dtype else a, source.spec)
    wide = rows.replace(X=rows.X.astype(double), dtype=double)
    path = by_qr(source.replace(rows=wide, spec=spec), n=n)
    return trees.map(lambda a: a.astype(rows.dtype), path)


def _by_cholesky(source: Dense, *, n: int | None) -> tuple[Path, Array]:
    """The path in two passes over the rows, and whether that may have cost too many digits."""
    xp, spec = namespace(source.rows.X), source.spec
    solved, bounds = solve_moments(*source.moments(), spec)
    factor = trees.map(lambda a: a.squeeze(len(source.batch)), solved.factor)
    V, reciprocal, Wt = svd(factor.root)
    s, basis = 1 / reciprocal, matmul(factor.root, Wt.mT)
    c = matmul(solved.coef, V) * s[..., None, :]
    penalties, ratio = penalties_and_ratios(spec, s, exponent(xp.ones((), s.dtype)))

    limit = spec.eps**-DIGITS_LOST
    least_free = (bounds.inflation * bounds.magnitude / solved.residual).max(-1) / limit
    line, shrink = (factor.centre, solved.y_mean, basis, c), shrinkage(ratio)
    press, rss, cancelled = source.merged(_errors, add_up, *line, shrink, least_free)
    doubtful = (cancelled > 0) | ~(s[..., -1] <= limit * s[..., 0])
    means = None
    if factor.centre is not None:
        assert solved.y_mean is not None
        means = Origin(factor.centre.shift + factor.centre.offset, solved.y_mean)
    path = assemble(Spectrum(s, basis, c, means, factor.nobs), penalties, ratio, press, rss)
    if n is not None:
        residuals = of_each_row(source, lambda rows: residuals_of(project(rows, *line), c, shrink))
        path = path._replace(residuals=residuals[..., :n])
    return path, xp.broadcast_to(doubtful[..., None], rss.shape)


def _errors(
    rows: Rows,
    centre: Centre | None,
    y_mean: Array,
    basis: Array,
    c: Array,
    shrink: Array,
    least_free: Array,
) -> tuple[Array, Array, Array]:
    """The `sum_of_errors`, the unpenalised rss, and how many rows have too high a leverage."""
    plain = project(rows, centre, y_mean, basis, c)
    cancelled = (~(plain.free >= least_free[..., None])).sum(-1, dtype=np.int32)
    return sum_of_errors(plain, c, shrink), dot(plain.r, plain.r, -2), cancelled


def _by_rows(source: Dense, *, n: int | None) -> tuple[Path, Array]:
    """The path of columns that span the rows, and whether to doubt it."""
    rows = Centred.of(source.rows, intercept=source.spec.intercept)
    A, centre, (nobs, _) = rows.A, rows.centre, source.rows.tally(rows.w, likelihood=False)
    path, doubtful = path_by_products(matmul(A, A.mT), rows, nobs, source.spec, n)
    coef = matmul(path.coef, A[..., None, :, :])
    return with_coef(path, coef, None if centre is None else centre.shift + centre.offset), doubtful


def _by_qr(source: Dense, *, n: int | None) -> Path:
    """The path of any problem: backward stable for each column, whatever its length."""
    spec, skip, scaling = source.spec, int(source.spec.intercept), source.survey()
    X, Y, w = scaling.centred(source.rows)
    xp, batch = namespace(X), source.rows.batch
    w = xp.broadcast_to(xp.ones_like(X[..., 0]) if w is None else w, (*batch, X.shape[-2]))
    sqrt_w = xp.sqrt(w)[..., None]
    Y = sqrt_w * Y
    Q, R = qr(join([sqrt_w, sqrt_w * X]) if skip else sqrt_w * X)
    means, lost = None, None
    if (origin := scaling.origin) is not None:
        first = nonzero(R[..., 0, :1])
        means = Origin(origin.x + R[..., 0, 1:] / first, origin.y + dot(Q[..., :1], Y, -2) / first)
        lost = first * means.x
    found = Directions.of(R[..., skip:, skip:], lost, scaling, spec)
    U = matmul(Q[..., skip:], matmul(found.W, found.turn))
    c = matmul(Y.mT, U)

    gain = norm(matmul(Q[..., skip:], found.W * found.inverse[..., None, :]))
    noise = xp.minimum(spec.cutoff[..., None] * xp.maximum(gain, 1), spec.eps**0.5)
    basis = join([Q[..., :skip], U])
    r, free = from_other_rows(basis, Y - matmul(basis, matmul(basis.mT, Y)))
    is_pinned = found.spans_rows(scaling.nobs, spec) | (free <= noise * noise)
    plain = Unpenalised(U, r, free, w).pinned(is_pinned)

    def visit(rows: Rows, c: Array, shrink: Array) -> Array:
        return sum_of_errors(
            Unpenalised(rows.X[..., 1:], rows.Y, rows.X[..., 0], rows.weights), c, shrink
        )

    penalties, ratio = found.penalties(scaling, spec)
    rows = Rows(join([plain.free[..., None], U]), plain.r, w, source.rows.dtype)
    shrink, rss = shrinkage(ratio), dot(plain.r, plain.r, -2)
    press = merge_rows(visit, add_up, rows, c, shrink, block=tuning(c).product_rows)
    path = assemble(found.spectrum(c, means, scaling), penalties, ratio, press, rss)
    residuals = None if n is None else residuals_of(plain, c, shrink)[..., :n]
    return found.unscale(path, residuals, scaling)
