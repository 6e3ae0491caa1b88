"""A ridge path and its leave-one-out errors, from the singular directions of X.

Let `U S Vᵀ` be the SVD of the weighted, centred X, and `c = Uᵀy`. A penalty λ takes the share
`d = λ / (s² + λ)` of each direction out of the fit, so the residuals and one less the leverages are

    r = r₀ + U (d c)        f = f₀ + U² d

and `r / f` is exactly the error at a row when the fit is made without it. Both are sums that start
from the unpenalised r₀ and f₀, so nothing cancels as λ → 0.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, finite, lift, namespace, nonzero, only
from .._kernels.doubled import exponent, times_power_of_two
from .._kernels.factorisations import svd
from .._kernels.jacobi import orthogonalise_rows
from .._kernels.loops import cond
from .._kernels.products import diagonal_matrix, dot, matmul, norm
from .._runners.passes import map_stacked
from .._stages.error import in_range
from .._stages.rank import column_scale, significant
from .._stages.rows import Origin, Rows
from .._stages.scaling import Scaling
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


class Spectrum(NamedTuple):
    """The unpenalised fit by singular directions. A null one has s = ∞, and zeros elsewhere."""

    s: Array  # [..., m]
    basis: Array  # [..., p, m]: V / s
    c: Array  # [..., k, m]
    means: Origin | None
    nobs: Array  # [...]


class Unpenalised(NamedTuple):
    """Weighted rows in the fit with no penalty."""

    U: Array  # [..., n, m]
    r: Array  # [..., n, k]
    free: Array  # [..., n]: one less the leverage
    w: Array | None  # [..., n]

    def pinned(self, where: Array) -> Unpenalised:
        """With an exact fit, and not its rounding, at rows without which the rank would fall."""
        return self._replace(r=only(~where[..., None], self.r, 0), free=only(~where, self.free, 0))


class Directions(NamedTuple):
    """The SVD of the triangle R of scaled columns, backward stable for each whatever its length.

    `W strength Zt` is that of R with columns of unit length, which shows the rank. `W turn s Vt`
    is that of R in the user's units, less one `power` of two, since the penalty is in those.
    """

    W: Array
    inverse: Array  # [..., m]: 1 / strength, or 0 for a null direction
    back: Array  # [..., p, m]: what R turns into W, in the directions that are kept
    turn: Array
    s: Array
    Vt: Array
    power: Array  # [..., 1]

    @classmethod
    def of(cls, R: Array, lost: Array | None, scaling: Scaling, spec: Spec) -> Directions:
        """`lost` is the part of each column's length that centring took away."""
        xp, length = namespace(R), norm(R, -2)
        scale = column_scale(length, lost)
        W, strength, Zt = svd(R / scale[..., None, :])
        kept = significant(strength, spec.cutoff)
        least = scaling.x.min(-1, keepdims=True)
        power = xp.where(length > 0, scaling.x, least).max(-1, keepdims=True)
        relative = scaling.x - power
        B = xp.where(kept[..., None], matmul(W.mT, R), 0)
        B = times_power_of_two(B, relative[..., None, :])
        turn, s, Vt = _graded_svd(B, times_power_of_two(length, relative))
        kept = kept & (s > 0)
        inverse = xp.where(kept, 1 / nonzero(strength), 0)
        back = Zt.mT * inverse[..., None, :] / scale[..., None]
        turn, s = xp.where(kept[..., None, :], turn, 0), xp.where(kept, s, np.inf)
        return cls(W, inverse, back, turn, s, Vt, power)

    def spans_rows(self, nobs: Array, spec: Spec) -> Array:
        """`[..., 1]`: whether the unpenalised fit passes through every row."""
        rank = (self.s < np.inf).sum(-1, dtype=np.int32) + int(spec.intercept)
        return (rank >= nobs)[..., None]

    def penalties(self, scaling: Scaling, spec: Spec) -> tuple[Array, Array]:
        return penalties_and_ratios(spec, self.s, self.power + scaling.w[..., None])

    def spectrum(self, c: Array, means: Origin | None, scaling: Scaling) -> Spectrum:
        """From the `means` of the scaled columns."""
        means = means and means._replace(x=times_power_of_two(means.x, scaling.x - self.power))
        return Spectrum(self.s, self.Vt.mT / self.s[..., None, :], c, means, scaling.nobs)

    def unscale(self, path: Path, residuals: Array | None, scaling: Scaling) -> Path:
        """The `path` of that spectrum, and any `residuals`, in the user's units."""
        error = (scaling.y + scaling.w[..., None])[..., None]
        if residuals is not None:
            residuals = times_power_of_two(residuals, scaling.y[..., None, None])
        return path._replace(
            coef=times_power_of_two(path.coef, (scaling.y - self.power)[..., None, None]),
            intercept=times_power_of_two(path.intercept, scaling.y[..., None]),
            loo=times_power_of_two(path.loo, error),
            gcv=times_power_of_two(path.gcv, error),
            residuals=residuals,
        )


def path_by_products(
    K: Array, rows: Centred, nobs: Array, spec: Spec, n: int | None
) -> tuple[Path, Array]:
    """The path from `K = A Aᵀ = U S² Uᵀ`, and whether to doubt it. It does not read A.

    Its `coef` is the α `[..., k, L, n]` of `coef = Aᵀα`, for `with_coef` to replace.
    """
    xp, size, (_, b, w, _, y_mean, ones) = namespace(K), K.shape[-1], rows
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

    penalties, ratio = penalties_and_ratios(spec, s, exponent(xp.ones((), s.dtype)))
    c, nothing = matmul(b, U), xp.zeros_like(b)
    exact, shrink = Unpenalised(U, nothing.mT, nothing[..., 0, :], w), shrinkage(ratio)
    means = None if y_mean is None else Origin(xp.zeros_like(s), y_mean)
    spectrum = Spectrum(s, U / (s * s)[..., None, :], c, means, nobs)
    path = assemble(spectrum, penalties, ratio, sum_of_errors(exact, c, shrink), nothing[..., 0])
    if n is not None:
        path = path._replace(residuals=residuals_of(exact, c, shrink)[..., :n])
    # A default grid begins at the weakest direction, so it cannot hide the error in that.
    least = squares[..., -1:] + (0 if spec.penalties is None else penalties.min(-1, keepdims=True))
    is_sound = in_range(height) & (height <= spec.eps**-DIGITS_LOST * least)
    return path, ~(is_sound & in_range(dot(b, b)))


def with_coef(path: Path, coef: Array, mean: Array | None) -> Path:
    """A `path_by_products`, given the coefficients of columns that had this `mean`."""
    if mean is None:
        return path._replace(coef=coef)
    return path._replace(coef=coef, intercept=path.intercept - dot(coef, mean[..., None, None, :]))


def project(
    rows: Rows, centre: Centre | None, y_mean: Array | None, basis: Array, c: Array
) -> Unpenalised:
    """`rows` in the fit whose U is the weighted, centred X times `basis`."""
    origin = None if centre is None or y_mean is None else Origin(centre.shift, y_mean)
    X, Y, w = rows.counted(origin)
    U, own = matmul(X, basis), 0.0
    if centre is not None:
        U = U - matmul(centre.offset[..., None, :], basis)
        own = (1 if w is None else w) / (centre.sqrt_weight**2)[..., None]
    if w is not None:
        sqrt_w = namespace(w).sqrt(w)[..., None]
        U, Y = sqrt_w * U, sqrt_w * Y
    return Unpenalised(U, Y - matmul(U, c.mT), 1 - dot(U, U) - own, w)


def _graded_svd(B: Array, length: Array) -> tuple[Array, Array, Array]:
    """The SVD, by rotations where the columns' `length`s are too far apart for LAPACK."""
    limit = np.finfo(B.dtype).eps ** -DIGITS_LOST
    graded = (length > 0) & (length * limit < length.max(-1, keepdims=True))

    def by_rotations() -> tuple[Array, Array, Array]:
        U, rows = orthogonalise_rows(B)
        s = norm(rows)
        return U, s, rows / nonzero(s)[..., None]

    return cond(graded.any(), by_rotations, lambda: svd(B))


def penalties_and_ratios(spec: Spec, s: Array, power: Array) -> tuple[Array, Array]:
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


def shrinkage(ratio: Array) -> Array:
    return 1 / (1 + ratio * ratio)


def sum_of_errors(rows: Unpenalised, c: Array, shrink: Array) -> Array:
    """`[..., k, L]`: the sum of the squared leave-one-out errors of the rows that count."""
    return namespace(c).moveaxis(_left_out(lambda e: dot(e, e, -2), rows, c, shrink), 0, -2)


def residuals_of(rows: Unpenalised, c: Array, shrink: Array) -> Array:
    """`[..., k, L, n]`: the leave-one-out errors without their weights; NaN in a dropped row."""
    xp, w = namespace(c), rows.w
    errors = xp.moveaxis(_left_out(lambda e: e.mT, rows, c, shrink), 0, -3)
    return errors if w is None else errors / xp.sqrt(only(w != 0, w))[..., None, None, :]


def _left_out(keep: Callable[[Array], Array], rows: Unpenalised, c: Array, shrink: Array) -> Array:
    """`keep` of each target's weighted leave-one-out errors `[..., n, L]`, along a first axis."""
    U, r, free, w = rows
    xp, free = namespace(U), free[..., None] + matmul(U * U, shrink.mT)
    free = free if w is None else only(w[..., None] != 0, free, np.inf)

    def of_target(target: tuple[Array, Array]) -> Array:
        r, c = target
        return keep((r[..., None] + matmul(U, (shrink * c[..., None, :]).mT)) / free)

    return map_stacked(of_target, (xp.moveaxis(r, -1, 0), xp.moveaxis(c, -2, 0)))


def assemble(spectrum: Spectrum, penalties: Array, ratio: Array, press: Array, rss: Array) -> Path:
    """The path, given the unpenalised `rss` `[..., k]`."""
    xp, (s, basis, c, means, nobs) = namespace(press), spectrum
    shrink, c, nobs = shrinkage(ratio), c[..., None, :], nobs.astype(s.dtype)[..., None]
    rank = (s < np.inf).sum(-1, keepdims=True).astype(s.dtype) + int(means is not None)
    df, left = (rank - shrink.sum(-1))[..., None, :], (nobs - rank + shrink.sum(-1))[..., None, :]
    coef = matmul(shrinkage(1 / ratio)[..., None, :, :] * c, basis.mT[..., None, :, :])
    intercept = xp.zeros_like(press)
    if means is not None:
        intercept = means.y[..., None] - dot(coef, means.x[..., None, None, :])
    residual = xp.hypot(xp.sqrt(rss)[..., None], norm(shrink[..., None, :, :] * c))
    sqrt_n = xp.sqrt(nobs)[..., None]
    loo, gcv = xp.sqrt(press) / sqrt_n, sqrt_n * residual / left
    return Path(penalties[..., None, :], df, coef, intercept, loo, gcv)
