"""Ridge regression at many penalties, and its leave-one-out error, from one factorisation.

Let `U S Vᵀ` be the SVD of the weighted, centred X, and `c = Uᵀy`. A penalty λ takes the share
`d = λ / (s² + λ)` of each direction out of the fit, so the residuals and one less the leverages are

    r = r₀ + U (d c)        f = f₀ + U² d

and `r / f` is exactly the error at a row when the fit is made without it. Both are sums that start
from the unpenalised r₀ and f₀, so nothing cancels as λ → 0.

U comes from the normal equations where they leave enough digits, and otherwise from QR.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._kernels.doubled import exponent, times_power_of_two
from .._kernels.factorisations import qr, svd
from .._kernels.jacobi import orthogonalise_rows
from .._kernels.products import dot, einsum, matmul, nonzero, norm
from .batching import batched
from .cholesky import PRODUCT_ROWS, solve_normal_equations
from .problem import Problem
from .rank import column_scale, significant
from .scaling import finite, survey
from .tiling import TILE_BYTES, map_blocks, map_tiles, problem_bytes, repair, sum_rows

# The default grid runs from where the weakest direction loses a millionth of its fit to where the
# strongest keeps a thousandth.
GRID_SIZE, GRID_START, GRID_END = 50, 1e-6, 1e3
# A shortcut may cost this share of the dtype's digits, which leaves nine, or four in float32.
DIGITS_LOST = 0.4


class Path(NamedTuple):
    """Each target's fits at L penalties. Errors are roots of mean squares, to stay in range."""

    coef: Array  # [..., k, L, p]
    intercept: Array  # [..., k, L]
    loo: Array  # [..., k, L]
    gcv: Array  # [..., k, L]


class Grid(NamedTuple):
    """What the targets of one design have in common."""

    penalties: Array  # [..., L]
    df: Array  # [..., L]: the trace of the hat matrix


class _Spectrum(NamedTuple):
    """The unpenalised fit by singular directions. A null one has s = ∞, and zeros elsewhere."""

    s: Array  # [..., m]
    basis: Array  # [..., p, m]: V / s
    c: Array  # [..., k, m]
    mean: Array | None  # [..., p]
    level: Array | None  # [..., k]
    nobs: Array  # [...]


def ridge_path(problem: Problem) -> tuple[Grid, Path]:
    """The path at the penalties `problem.ridge` `[..., L]`, or on a default grid if that is None.

    It has no derivative. A problem with invalid data gets numbers that mean nothing.
    """
    if math.prod(problem.batch) * problem.Y.shape[-1] == 0:
        return _empty_path(problem)
    if (missing := 2 - problem.X.shape[-2]) > 0:  # Centring must leave a row to factor.
        w = jnp.ones_like(problem.X[..., 0]) if problem.weights is None else problem.weights
        problem = problem.replace(
            X=_pad(problem.X, missing, -2),
            Y=_pad(problem.Y, missing, -2),
            weights=_pad(w, missing, -1),
        )
    return batched(_ladder)(lax.stop_gradient(problem))  # type: ignore[arg-type,return-value]


def _pad(array: Array, count: int, axis: int) -> Array:
    return jnp.pad(array, [(0, count * (a == axis)) for a in range(-array.ndim, 0)])


def _grid_size(problem: Problem) -> int:
    return GRID_SIZE if problem.ridge is None else problem.ridge.shape[-1]


def _empty_path(problem: Problem) -> tuple[Grid, Path]:
    shape = (*problem.batch, problem.Y.shape[-1], _grid_size(problem))
    none = jnp.zeros(shape, problem.X.dtype)
    coef = jnp.zeros((*shape, problem.X.shape[-1]), none.dtype)
    return Grid(none, none), Path(coef, none, none, none)


def _ladder(problem: Problem) -> tuple[Grid, Path]:
    n, p = problem.X.shape[-2:]
    if n <= p + problem.intercept:
        return map_blocks(_by_qr, problem)
    size = TILE_BYTES // problem_bytes(problem, problem.Y.shape[-1] + _grid_size(problem))
    solved, doubtful = map_tiles(lambda _, tile: _by_cholesky(tile), size, problem)
    flagged = jnp.broadcast_to(doubtful[..., None], solved[1].loo.shape[:-1])
    return repair(lambda tile, *_: _by_qr(tile), problem, solved, flagged)


def _by_cholesky(problem: Problem) -> tuple[tuple[Grid, Path], Array]:
    """The path in two passes over the rows, and whether that may have cost too many digits."""
    data = problem.replace(ridge=None)
    (factor, conditioning), (estimate, sizes) = solve_normal_equations(data)
    assert factor.root is not None
    V, reciprocal, Wt = svd(finite(factor.root))
    s, basis = 1 / reciprocal, matmul(factor.root, Wt.mT)
    c = matmul(estimate.coef, V) * s[..., None, :]
    mean = None if factor.shift is None or factor.offset is None else factor.shift + factor.offset
    spectrum = _Spectrum(s, basis, c, mean, estimate.level, factor.nobs)
    penalties, ratio = _penalties(problem, s, exponent(jnp.ones((), s.dtype)))
    shrink = _shrinkage(ratio)

    limit = problem.eps**-DIGITS_LOST
    least_free = conditioning.worst * (sizes.terms / estimate.residual).max(-1) / limit

    def visit(rows: Problem, *constants: Array) -> tuple[Array, Array, Array]:
        shift, offset, unit, level, basis, c, shrink, least_free = constants
        X, Y, w = rows.rows(shift, level)
        w = jnp.ones_like(X[..., 0]) if w is None else w
        root = jnp.sqrt(w)[..., None]
        U = matmul(root * (X - offset[..., None, :] if rows.intercept else X), basis)
        free = 1 - dot(U, U) - (w / jnp.square(unit)[..., None] if rows.intercept else 0)
        r = root * Y - matmul(U, c.mT)
        cancelled = (~(free >= least_free[..., None])).sum(-1, dtype=jnp.int32)
        return _press(U, r, free, w, c, shrink), jnp.square(r).sum(-2), cancelled

    centre = factor.shift, factor.offset, factor.unit, estimate.level
    press, rss, cancelled = sum_rows(
        visit, data, *centre, basis, c, shrink, least_free, block=PRODUCT_ROWS
    )
    doubtful = (cancelled > 0) | ~(s[..., -1] <= limit * s[..., 0])
    df, path = _assemble(spectrum, ratio, press, rss)
    return (Grid(penalties, df), path), doubtful


def _by_qr(problem: Problem) -> tuple[Grid, Path]:
    """The path of any problem: backward stable for each column, whatever its length."""
    data, skip = problem.replace(ridge=None), int(problem.intercept)
    frame = survey(data)
    X, Y, w = frame.scale(data).rows(frame.shift, frame.level)
    w = jnp.ones_like(X[..., 0]) if w is None else w
    root = jnp.sqrt(w)[..., None]
    Y = jnp.broadcast_to(root * Y, (*data.batch, *Y.shape[-2:]))
    root = jnp.broadcast_to(root, (*data.batch, *root.shape[-2:]))
    Q, R = qr(jnp.concatenate([root, root * X], -1) if skip else root * X)
    mean, level, lost = None, None, None
    if frame.shift is not None and frame.level is not None:
        unit = nonzero(R[..., 0, :1])
        mean = frame.shift + R[..., 0, 1:] / unit
        level, lost = frame.level + dot(Q[..., :1], Y, -2) / unit, unit * mean
    R = R[..., skip:, skip:]
    length = norm(R, -2)
    W, strength, _ = svd(R / column_scale(length, lost)[..., None, :])
    kept = significant(strength, problem.cutoff)

    # The penalty is in the user's units, so from here on all columns share one power of two.
    power = jnp.where(length > 0, frame.x, frame.x.min(-1, keepdims=True)).max(-1, keepdims=True)
    relative = frame.x - power
    B = times_power_of_two(jnp.where(kept[..., None], matmul(W.mT, R), 0), relative[..., None, :])
    turn, s, Vt = _graded_svd(B, times_power_of_two(length, relative))
    kept &= s > 0
    turn = jnp.where(kept[..., None, :], turn, 0)
    U, s = matmul(Q[..., skip:], matmul(W, turn)), jnp.where(kept, s, jnp.inf)
    c = matmul(Y.mT, U)

    reach = norm(matmul(Q[..., skip:], W * (kept / nonzero(strength))[..., None, :]))
    spanned = (kept.sum(-1, dtype=jnp.int32) + skip >= frame.nobs)[..., None]
    noise = jnp.minimum(problem.cutoff * jnp.maximum(reach, 1), problem.eps**0.5)
    r, free = _unexplained(jnp.concatenate([Q[..., :skip], U], -1), Y)
    pinned = spanned | (free <= noise * noise)  # Without this row, the rank would fall.
    r, free = jnp.where(pinned[..., None], 0, r), jnp.where(pinned, 0, free)

    def visit(rows: Problem, c: Array, shrink: Array) -> Array:
        assert rows.weights is not None
        return _press(rows.X[..., 1:], rows.Y, rows.X[..., 0], rows.weights, c, shrink)

    penalties, ratio = _penalties(problem, s, power + frame.w[..., None])
    rows = Problem(jnp.concatenate([free[..., None], U], -1), r, w)
    press = sum_rows(visit, rows, c, _shrinkage(ratio), block=PRODUCT_ROWS)
    mean = None if mean is None else times_power_of_two(mean, relative)
    spectrum = _Spectrum(s, Vt.mT / s[..., None, :], c, mean, level, frame.nobs)
    df, path = _assemble(spectrum, ratio, press, jnp.square(r).sum(-2))
    error = (frame.y + frame.w[..., None])[..., None]
    powers = Path((frame.y - power)[..., None, None], frame.y[..., None], error, error)
    return Grid(penalties, df), jax.tree.map(times_power_of_two, path, powers)


def _graded_svd(B: Array, length: Array) -> tuple[Array, Array, Array]:
    """The SVD, by rotations where the columns' `length`s are too far apart for LAPACK."""
    limit = jnp.finfo(B.dtype).eps ** -DIGITS_LOST
    graded = (length > 0) & (length * limit < length.max(-1, keepdims=True))

    def by_rotations() -> tuple[Array, Array, Array]:
        U, rows = orthogonalise_rows(B)
        s = norm(rows)
        return U, s, rows / nonzero(s)[..., None]

    return lax.cond(graded.any(), by_rotations, lambda: svd(B))


def _unexplained(Q: Array, Y: Array) -> tuple[Array, Array]:
    """What the projector `P = Q Qᵀ` leaves of Y, and one less its diagonal h.

    Both cancel at a row of high leverage. There they follow from the other rows instead, because
    `P r = 0` and `P² = P`.
    """
    (n, m), h = Q.shape[-2:], dot(Q, Q)
    r = Y - matmul(Q, matmul(Q.mT, Y))
    # Leverages sum to at most m, so that any row beyond these keeps 1 / (m + 2) of itself.
    high, index = lax.top_k(h, min(n, m + 1))
    own = index[..., None] == jnp.expand_dims(jnp.arange(n, dtype=index.dtype), range(index.ndim))
    others = jnp.where(own, 0, matmul(jnp.take_along_axis(Q, index[..., None], -2), Q.mT))
    both = jnp.concatenate([dot(others, others)[..., None], -matmul(others, r)], -1)
    both = matmul(own.mT.astype(Q.dtype), both / nonzero(high)[..., None])
    use = own.any(-2) & (h > 0.5)
    return jnp.where(use[..., None], both[..., 1:], r), jnp.where(use, both[..., 0], 1 - h)


def _penalties(problem: Problem, s: Array, power: Array) -> tuple[Array, Array]:
    """The penalties `[..., L]`, and `s / √penalty` `[..., L, m]` for s in units of `2**power`."""
    info, penalties = jnp.finfo(s.dtype), problem.ridge
    weakest, strongest = s.min(-1, keepdims=True), finite(s).max(-1, keepdims=True)
    weakest = jnp.where(weakest < jnp.inf, weakest, 1)
    if penalties is None:
        start = 2 * jnp.log2(weakest) + math.log2(GRID_START)
        end = 2 * jnp.log2(nonzero(strongest)) + math.log2(GRID_END)
        steps = jnp.expand_dims(jnp.linspace(0, 1, GRID_SIZE, dtype=s.dtype), range(s.ndim - 1))
        logs = start + (end - start) * steps + 2 * power.astype(s.dtype)
        penalties = jnp.exp2(jnp.clip(logs, info.minexp + 1, info.maxexp - 2))
    # Under this floor the path has reached its limit, which at a row of leverage 1 is 0 / 0.
    root = jnp.clip(times_power_of_two(jnp.sqrt(penalties), -power), info.eps * weakest, info.max)
    return penalties, s[..., None, :] / root[..., None]


def _shrinkage(ratio: Array) -> Array:
    return 1 / (1 + ratio * ratio)


def _press(U: Array, r: Array, free: Array, w: Array, c: Array, shrink: Array) -> Array:
    """`[..., k, L]`: the sum of the squared leave-one-out errors of the rows that count."""
    free = jnp.where(w[..., None] != 0, free[..., None] + matmul(U * U, shrink.mT), jnp.inf)

    def of_target(target: tuple[Array, Array]) -> Array:
        r, c = target
        errors = (r[..., None] + matmul(U, (shrink * c[..., None, :]).mT)) / free
        return jnp.square(errors).sum(-2)

    return jnp.moveaxis(lax.map(of_target, (jnp.moveaxis(r, -1, 0), jnp.moveaxis(c, -2, 0))), 0, -2)


def _assemble(spectrum: _Spectrum, ratio: Array, press: Array, rss: Array) -> tuple[Array, Path]:
    """The degrees of freedom and the path, given the unpenalised `rss` `[..., k]`."""
    s, basis, c, mean, level, nobs = spectrum
    shrink, c, nobs = _shrinkage(ratio), c[..., None, :], nobs.astype(s.dtype)[..., None]
    rank = (s < jnp.inf).sum(-1, keepdims=True).astype(s.dtype) + (mean is not None)
    left = (nobs - rank + shrink.sum(-1))[..., None, :]
    coef = einsum("...klm,...pm->...klp", _shrinkage(1 / ratio)[..., None, :, :] * c, basis)
    intercept = jnp.zeros_like(press)
    if mean is not None and level is not None:
        intercept = level[..., None] - dot(coef, mean[..., None, None, :])
    residual = jnp.hypot(jnp.sqrt(rss)[..., None], norm(shrink[..., None, :, :] * c))
    root = jnp.sqrt(nobs)[..., None]
    path = Path(coef, intercept, jnp.sqrt(press) / root, root * residual / left)
    return rank - shrink.sum(-1), path
