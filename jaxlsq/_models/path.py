"""Ridge regression at many penalties, and its leave-one-out error, from one factorisation.

Let `U S Vᵀ` be the SVD of the weighted, centred X, and `c = Uᵀy`. A penalty λ takes the share
`d = λ / (s² + λ)` of each direction out of the fit, so the residuals and one less the leverages are

    r = r₀ + U (d c)        f = f₀ + U² d

and `r / f` is exactly the error at a row when the fit is made without it. Both are sums that start
from the unpenalised r₀ and f₀, so nothing cancels as λ → 0.

U comes from the normal equations, in their p × p or n × n form, where they leave enough digits, and
otherwise from QR.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, choose, finite, join, lift, namespace, nonzero, only
from .._kernels.doubled import exponent, times_power_of_two
from .._kernels.factorisations import qr, svd
from .._kernels.jacobi import orthogonalise_rows
from .._kernels.loops import cond
from .._kernels.platforms import tuning
from .._kernels.products import diagonal_matrix, dot, matmul, norm
from .._methods.batching import batched
from .._methods.solve import for_no_problems
from .._methods.targets import each_design_once, repair
from .._runners.passes import add_up, map_stacked, merge_rows
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._stages.error import in_range
from .._stages.leverage import from_other_rows
from .._stages.normal import solve_moments
from .._stages.rank import column_scale, significant
from .._stages.rows import Origin, Rows
from .._stages.solved import Centre
from .._stages.spec import Spec
from .._stages.wide import Centred

# The default grid runs from where the weakest direction loses a millionth of its fit to where the
# strongest keeps a thousandth.
GRID_SIZE, GRID_START, GRID_END = 50, 1e-6, 1e3
# A shortcut may cost this share of the dtype's digits, which leaves nine, or four in float32.
DIGITS_LOST = 0.4


class Path(NamedTuple):
    """Each target's fits at L penalties. Errors are roots of mean squares, to stay in range."""

    penalties: Array  # [..., 1, L], as the targets of a design share them
    df: Array  # [..., 1, L]: the trace of the hat matrix
    coef: Array  # [..., k, L, p]
    intercept: Array  # [..., k, L]
    loo: Array  # [..., k, L]
    gcv: Array  # [..., k, L]
    residuals: Array | None = None  # [..., k, L, n]: each row's leave-one-out error, unweighted


class _Spectrum(NamedTuple):
    """The unpenalised fit by singular directions. A null one has s = ∞, and zeros elsewhere."""

    s: Array  # [..., m]
    basis: Array  # [..., p, m]: V / s
    c: Array  # [..., k, m]
    means: Origin | None
    nobs: Array  # [...]


class _Unpenalised(NamedTuple):
    """Weighted rows in the fit with no penalty."""

    U: Array  # [..., n, m]
    r: Array  # [..., n, k]
    free: Array  # [..., n]: one less the leverage
    w: Array | None  # [..., n]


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

    def climb(designs: Dense) -> Path:
        own = run.over(designs)
        is_wide = designs.rows_in_all <= designs.features + designs.spec.intercept
        stage = _by_rows if is_wide else _by_cholesky
        path, flags = own.map(lambda tile: tile.call(stage, n=n), work=quick)
        return repair(own, flags, lambda tile: tile.call(_by_qr, n=n), path, careful)

    # Centring must leave a row to factor.
    return batched(lambda source: each_design_once(climb, source), source.with_rows(2))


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


def _by_cholesky(source: Dense, *, n: int | None) -> tuple[Path, Array]:
    """The path in two passes over the rows, and whether that may have cost too many digits."""
    xp, spec = namespace(source.rows.X), source.spec
    solved, bounds = solve_moments(*source.moments(), spec)
    factor = trees.map(lambda a: a.squeeze(len(source.batch)), solved.factor)
    V, reciprocal, Wt = svd(factor.root)
    s, basis = 1 / reciprocal, matmul(factor.root, Wt.mT)
    c = matmul(solved.coef, V) * s[..., None, :]
    penalties, ratio = _penalties(spec, s, exponent(xp.ones((), s.dtype)))

    limit = spec.eps**-DIGITS_LOST
    least_free = (bounds.inflation * bounds.magnitude / solved.residual).max(-1) / limit
    line, shrink = (factor.centre, solved.y_mean, basis, c), _shrinkage(ratio)
    press, rss, cancelled = source.merged(_errors, add_up, *line, shrink, least_free)
    doubtful = (cancelled > 0) | ~(s[..., -1] <= limit * s[..., 0])
    means = None
    if factor.centre is not None:
        assert solved.y_mean is not None
        means = Origin(factor.centre.shift + factor.centre.offset, solved.y_mean)
    path = _assemble(_Spectrum(s, basis, c, means, factor.nobs), penalties, ratio, press, rss)
    if n is not None:
        path = path._replace(residuals=_residuals(_project(source.rows, *line), c, shrink)[..., :n])
    return path, xp.broadcast_to(doubtful[..., None], rss.shape)


def _by_rows(source: Dense, *, n: int | None) -> tuple[Path, Array]:
    """The path of columns that span the rows, from `A Aᵀ = U S² Uᵀ`, and whether to doubt it."""
    spec, rows = source.spec, source.rows
    A, b, w, centre, y_mean, ones = Centred.of(rows, intercept=spec.intercept)
    xp, size, (nobs, _) = namespace(A), A.shape[-2], rows.tally(w, likelihood=False)
    K = matmul(A, A.mT)
    # The intercept's direction and those of dropped rows are raised above the rest, to come first.
    height = 2 * abs(K).sum(-1).max(-1, keepdims=True)
    if ones is not None:
        K = K + (height * ones)[..., None] * ones[..., None, :]
    if w is not None:
        K = K + diagonal_matrix(only(w == 0, height, 0))
    U, squares, _ = svd(K)
    place = lift(xp.arange(size, dtype=np.int32), squares.ndim)
    kept = place >= (size - nobs + int(spec.intercept))[..., None]
    U = only(kept[..., None, :], U, 0)
    s = only(kept, xp.sqrt(xp.maximum(squares, spec.eps * height)), np.inf)

    penalties, ratio = _penalties(spec, s, exponent(xp.ones((), s.dtype)))
    c, nothing = matmul(b, U), xp.zeros_like(b)
    exact, shrink = _Unpenalised(U, nothing.mT, nothing[..., 0, :], w), _shrinkage(ratio)
    means = (
        None if centre is None or y_mean is None else Origin(centre.shift + centre.offset, y_mean)
    )
    spectrum = _Spectrum(s, matmul(A.mT, U / (s * s)[..., None, :]), c, means, nobs)
    path = _assemble(spectrum, penalties, ratio, _press(exact, c, shrink), nothing[..., 0])
    if n is not None:
        path = path._replace(residuals=_residuals(exact, c, shrink)[..., :n])
    # A default grid begins at the weakest direction, so it cannot hide the error in that.
    least = squares[..., -1:] + (0 if spec.penalties is None else penalties.min(-1, keepdims=True))
    is_sound = in_range(height) & (height <= spec.eps**-DIGITS_LOST * least)
    return path, ~(is_sound & in_range(dot(b, b)))


def _errors(
    rows: Rows,
    centre: Centre | None,
    y_mean: Array,
    basis: Array,
    c: Array,
    shrink: Array,
    least_free: Array,
) -> tuple[Array, Array, Array]:
    """The `_press`, the unpenalised rss, and how many rows have too high a leverage for them."""
    plain = _project(rows, centre, y_mean, basis, c)
    cancelled = (~(plain.free >= least_free[..., None])).sum(-1, dtype=np.int32)
    return _press(plain, c, shrink), dot(plain.r, plain.r, -2), cancelled


def _project(
    rows: Rows, centre: Centre | None, y_mean: Array, basis: Array, c: Array
) -> _Unpenalised:
    X, Y, w = rows.counted(centre and Origin(centre.shift, y_mean))
    U, own = matmul(X, basis), 0.0
    if centre is not None:
        U = U - matmul(centre.offset[..., None, :], basis)
        own = (1 if w is None else w) / (centre.sqrt_weight**2)[..., None]
    if w is not None:
        sqrt_w = namespace(w).sqrt(w)[..., None]
        U, Y = sqrt_w * U, sqrt_w * Y
    return _Unpenalised(U, Y - matmul(U, c.mT), 1 - dot(U, U) - own, w)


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
    R = R[..., skip:, skip:]
    length = norm(R, -2)
    W, strength, _ = svd(R / column_scale(length, lost)[..., None, :])
    kept = significant(strength, spec.cutoff)

    # The penalty is in the user's units, so from here on all columns share one power of two.
    power = xp.where(length > 0, scaling.x, scaling.x.min(-1, keepdims=True)).max(-1, keepdims=True)
    relative = scaling.x - power
    B = times_power_of_two(xp.where(kept[..., None], matmul(W.mT, R), 0), relative[..., None, :])
    turn, s, Vt = _graded_svd(B, times_power_of_two(length, relative))
    kept = kept & (s > 0)
    turn = xp.where(kept[..., None, :], turn, 0)
    U, s = matmul(Q[..., skip:], matmul(W, turn)), xp.where(kept, s, np.inf)
    c = matmul(Y.mT, U)

    gain = norm(matmul(Q[..., skip:], W * xp.where(kept, 1 / nonzero(strength), 0)[..., None, :]))
    spanned = (kept.sum(-1, dtype=np.int32) + skip >= scaling.nobs)[..., None]
    noise = xp.minimum(spec.cutoff[..., None] * xp.maximum(gain, 1), spec.eps**0.5)
    basis = join([Q[..., :skip], U])
    r, free = from_other_rows(basis, Y - matmul(basis, matmul(basis.mT, Y)))
    pinned = spanned | (free <= noise * noise)  # Without this row, the rank would fall.
    r, free = xp.where(pinned[..., None], 0, r), xp.where(pinned, 0, free)

    def visit(rows: Rows, c: Array, shrink: Array) -> Array:
        return _press(
            _Unpenalised(rows.X[..., 1:], rows.Y, rows.X[..., 0], rows.weights), c, shrink
        )

    penalties, ratio = _penalties(spec, s, power + scaling.w[..., None])
    rows = Rows(join([free[..., None], U]), r, w, source.rows.dtype)
    press = merge_rows(visit, add_up, rows, c, _shrinkage(ratio), block=tuning(c).product_rows)
    means = means and means._replace(x=times_power_of_two(means.x, relative))
    spectrum = _Spectrum(s, Vt.mT / s[..., None, :], c, means, scaling.nobs)
    path = _assemble(spectrum, penalties, ratio, press, dot(r, r, -2))
    if n is not None:
        residuals = _residuals(_Unpenalised(U, r, free, w), c, _shrinkage(ratio))[..., :n]
        path = path._replace(residuals=times_power_of_two(residuals, scaling.y[..., None, None]))
    error = (scaling.y + scaling.w[..., None])[..., None]
    return path._replace(
        coef=times_power_of_two(path.coef, (scaling.y - power)[..., None, None]),
        intercept=times_power_of_two(path.intercept, scaling.y[..., None]),
        loo=times_power_of_two(path.loo, error),
        gcv=times_power_of_two(path.gcv, error),
    )


def _graded_svd(B: Array, length: Array) -> tuple[Array, Array, Array]:
    """The SVD, by rotations where the columns' `length`s are too far apart for LAPACK."""
    limit = np.finfo(B.dtype).eps ** -DIGITS_LOST
    graded = (length > 0) & (length * limit < length.max(-1, keepdims=True))

    def by_rotations() -> tuple[Array, Array, Array]:
        U, rows = orthogonalise_rows(B)
        s = norm(rows)
        return U, s, rows / nonzero(s)[..., None]

    return cond(graded.any(), by_rotations, lambda: svd(B))


def _penalties(spec: Spec, s: Array, power: Array) -> tuple[Array, Array]:
    """The penalties `[..., L]`, and `s / √penalty` `[..., L, m]` for s in units of `2**power`."""
    xp, info, penalties = namespace(s), np.finfo(s.dtype), spec.penalties
    weakest, strongest = s.min(-1, keepdims=True), finite(s).max(-1, keepdims=True)
    weakest = xp.where(weakest < np.inf, weakest, 1)
    if penalties is None:
        start = 2 * xp.log2(weakest) + math.log2(GRID_START)
        end = 2 * xp.log2(nonzero(strongest)) + math.log2(GRID_END)
        steps = lift(np.linspace(0, 1, GRID_SIZE, dtype=s.dtype), s.ndim)
        logs = start + (end - start) * steps + 2 * power.astype(s.dtype)
        penalties = xp.exp2(xp.clip(logs, info.minexp + 1, info.maxexp - 2))
    # Under this floor the path has reached its limit, which at a row of leverage 1 is 0 / 0.
    sqrt_penalty = times_power_of_two(xp.sqrt(penalties), -power)
    sqrt_penalty = xp.clip(sqrt_penalty, info.eps * weakest, info.max)
    return penalties, s[..., None, :] / sqrt_penalty[..., None]


def _shrinkage(ratio: Array) -> Array:
    return 1 / (1 + ratio * ratio)


def _press(rows: _Unpenalised, c: Array, shrink: Array) -> Array:
    """`[..., k, L]`: the sum of the squared leave-one-out errors of the rows that count."""
    return namespace(c).moveaxis(_left_out(lambda e: dot(e, e, -2), rows, c, shrink), 0, -2)


def _residuals(rows: _Unpenalised, c: Array, shrink: Array) -> Array:
    """`[..., k, L, n]`: the leave-one-out errors without their weights; NaN in a dropped row."""
    xp, w = namespace(c), rows.w
    errors = xp.moveaxis(_left_out(lambda e: e.mT, rows, c, shrink), 0, -3)
    return errors if w is None else errors / xp.sqrt(only(w != 0, w))[..., None, None, :]


def _left_out(keep: Callable[[Array], Array], rows: _Unpenalised, c: Array, shrink: Array) -> Array:
    """`keep` of each target's weighted leave-one-out errors `[..., n, L]`, along a first axis."""
    U, r, free, w = rows
    xp, free = namespace(U), free[..., None] + matmul(U * U, shrink.mT)
    free = free if w is None else only(w[..., None] != 0, free, np.inf)

    def of_target(target: tuple[Array, Array]) -> Array:
        r, c = target
        return keep((r[..., None] + matmul(U, (shrink * c[..., None, :]).mT)) / free)

    return map_stacked(of_target, (xp.moveaxis(r, -1, 0), xp.moveaxis(c, -2, 0)))


def _assemble(
    spectrum: _Spectrum, penalties: Array, ratio: Array, press: Array, rss: Array
) -> Path:
    """The path, given the unpenalised `rss` `[..., k]`."""
    xp, (s, basis, c, means, nobs) = namespace(press), spectrum
    shrink, c, nobs = _shrinkage(ratio), c[..., None, :], nobs.astype(s.dtype)[..., None]
    rank = (s < np.inf).sum(-1, keepdims=True).astype(s.dtype) + int(means is not None)
    df, left = (rank - shrink.sum(-1))[..., None, :], (nobs - rank + shrink.sum(-1))[..., None, :]
    coef = matmul(_shrinkage(1 / ratio)[..., None, :, :] * c, basis.mT[..., None, :, :])
    intercept = xp.zeros_like(press)
    if means is not None:
        intercept = means.y[..., None] - dot(coef, means.x[..., None, None, :])
    residual = xp.hypot(xp.sqrt(rss)[..., None], norm(shrink[..., None, :, :] * c))
    sqrt_n = xp.sqrt(nobs)[..., None]
    loo, gcv = xp.sqrt(press) / sqrt_n, sqrt_n * residual / left
    return Path(penalties[..., None, :], df, coef, intercept, loo, gcv)
