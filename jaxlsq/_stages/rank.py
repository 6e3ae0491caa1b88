"""The one rank rule, and the solution of least norm where the rank falls short."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, choose, lift, namespace, nonzero
from .._kernels.factorisations import inverse_cholesky, solve_upper
from .._kernels.jacobi import unit_svd
from .._kernels.loops import if_any, while_loop
from .._kernels.products import diagonal_matrix, identity_like, matmul, norm, vecmat
from .spec import DEFAULT_RCOND_IN_EPS

# The room that bounds on rounding leave for the rounding of what they are computed from.
MARGIN = 4
# The backward error of an SVD, in eps, by the bytes of the dtype. LAPACK's iteration stops at up to
# 50 eps in float64, which turns its singular vectors far more than rounding does.
SVD_ERROR = {8: 256, 4: 32}


class Inverse(NamedTuple):
    """The pseudo-inverse of a triangle, applied to its right-hand sides."""

    root: Array  # [..., p, m]
    coef: Array  # [..., k, p]
    rank: Array  # [...]
    identified: Array  # [..., 1 + p]: first the combination `mean·coef`, then each coefficient


def column_scale(centred: Array, mean: Array | None) -> Array:
    """What to divide the columns by before their singular values are compared with the cutoff.

    That is their length, except that centring magnifies the rounding of the input itself: a
    direction is also null if it is under eps of the uncentred lengths. `mean` is the part of the
    length that centring took away.
    """
    if mean is None:
        return nonzero(centred)
    return nonzero(namespace(mean).maximum(centred, abs(mean) / DEFAULT_RCOND_IN_EPS))


def significant(s: Array, cutoff: Array) -> Array:
    """Which of the descending singular values of the scaled columns count towards the rank."""
    return s > cutoff[..., None] * namespace(s).maximum(s[..., :1], 1)


def surely_full_rank(trace: Array, p: int, cutoff: Array) -> Array:
    """Whether a bound proves full rank, given the trace of the scaled inverse Gram matrix."""
    # σmax² ≤ p and 1/σmin² ≤ trace.
    return trace * (MARGIN * p * cutoff * cutoff) < 1


def condition(trace: Array, peak: Array, p: int | Array) -> Array:
    """Estimate κ of p unit columns, within √p, from the diagonal of their inverse Gram matrix."""
    # κ + 1/κ ≤ ‖R‖_F ‖R⁻¹‖_F − (p − 2), and κ² is at least the diagonal's largest entry.
    xp = namespace(trace)
    half = xp.maximum(xp.sqrt(p * trace) - (p - 2), 2) / 2
    upper = half + xp.sqrt(half * half - 1)
    if isinstance(p, int):
        return upper if p <= 2 else xp.sqrt(upper * xp.sqrt(peak))
    return xp.maximum(xp.where(p <= 2, upper, xp.sqrt(upper * xp.sqrt(peak))), 1)


def invert(
    R: Array, B: Array, mean: Array | None, units: Array, cutoff: Array, always_svd: bool
) -> Inverse:
    """Solve `R coef = B` for finite `R` `[..., m, p]`, upper with m ≤ p, and `B` `[..., m, k]`.

    The SVD runs only where the rank is in doubt, unless `always_svd`. The norm that a deficient
    problem minimises is that of `coef * 2**-units`.
    """
    xp, (m, p) = namespace(R), R.shape[-2:]
    length = norm(R, -2)
    scale = nonzero(length)
    R = R / scale[..., None, :]
    shrink = None if mean is None else length / column_scale(length, mean)

    def lengths() -> Array:
        """The user's column lengths relative to the longest, kept from underflow."""
        log_length = xp.log2(scale) + units.astype(R.dtype)
        relative = log_length - log_length.max(-1, keepdims=True)
        return xp.exp2(xp.maximum(relative, np.finfo(R.dtype).minexp + 2))

    def by_svd() -> Inverse:
        probe = xp.zeros_like(scale) if mean is None else mean / scale
        return _truncated(R, B, shrink, probe, lengths, cutoff)

    if always_svd or m < p:
        inverse = by_svd()
    else:
        root = solve_upper(R, identity_like(R))
        coef = solve_upper(xp.broadcast_to(R, (*B.shape[:-1], p)), B).mT
        batch = R.shape[:-2]
        direct = Inverse(root, coef, xp.full(batch, p, np.int32), xp.ones((*batch, 1 + p), bool))
        judged = root if shrink is None else root / shrink[..., None]
        sure = surely_full_rank(xp.square(judged).sum((-2, -1)), p, cutoff)

        def where_in_doubt() -> Inverse:
            return Inverse(*(choose(sure, a, b) for a, b in zip(direct, by_svd(), strict=True)))

        inverse = if_any(~sure, where_in_doubt, lambda: direct)
    return inverse._replace(
        root=inverse.root / scale[..., None], coef=inverse.coef / scale[..., None, :]
    )


def _truncated(
    R: Array,
    B: Array,
    shrink: Array | None,
    probe: Array,
    lengths: Callable[[], Array],
    cutoff: Array,
) -> Inverse:
    """Solve by the SVD. The rank is that of `R * shrink`, but unit columns keep more digits."""
    xp, eps = namespace(R), float(np.finfo(R.dtype).eps)
    U, s, Vt = unit_svd(R if shrink is None else R * shrink[..., None, :])
    kept = significant(s, cutoff)
    B, dropped = matmul(U.mT, B), xp.where(kept, 0, s)
    if shrink is not None:
        R = matmul(U.mT, xp.where(shrink[..., None, :] > cutoff[..., None, None], R, 0))
        dropped = xp.where(kept[..., None], 0, xp.abs(R)).max(-1)
        U, s, Vt = unit_svd(xp.where(kept[..., None], R, 0))
        B = matmul(U.mT, xp.where(kept[..., None], B, 0))
        kept = kept & (s > 0)
    rank = kept.sum(-1, dtype=np.int32)
    reciprocal = xp.where(kept, 1 / nonzero(s), 0)[..., None, :]
    Vt = xp.where(kept[..., None], Vt, 0)
    full = rank == R.shape[-1]

    def least_norm() -> tuple[Array, Array]:
        # How far rounding, and the truncation itself, may have turned the row space.
        rounding = SVD_ERROR[R.dtype.itemsize] * eps * s[..., :1]
        noise = xp.maximum(rounding, MARGIN * dropped.max(-1)[..., None]) * reciprocal.max(-1)
        Z, identified = _least_norm(Vt, kept, probe, lengths(), noise)
        # Least norm gives way to right fitted values, which a large root would spoil.
        modest = xp.abs(Z * reciprocal).max((-2, -1)) * DEFAULT_RCOND_IN_EPS * eps < 1
        return choose(modest & ~full, Z, Vt.mT), identified

    Z, identified = if_any(
        ~full, least_norm, lambda: (Vt.mT, xp.ones((*rank.shape, 1 + R.shape[-1]), bool))
    )
    root = Z * reciprocal
    return Inverse(root, matmul(B.mT, root.mT), rank, identified | full[..., None])


def _least_norm(
    Vt: Array, kept: Array, probe: Array, lengths: Array, noise: Array
) -> tuple[Array, Array]:
    """The right inverse Z of `Vt` that minimises `‖z / lengths‖`, and what `Vt` identifies.

    In the SVD's own basis, rounding noise in a long column outweighs the signal in a short one. In
    echelon form, with long columns as pivots, that noise stands alone and can be set to zero, and
    what remains is well conditioned in the user's units.
    """
    xp, p = namespace(Vt), Vt.shape[-1]
    eps = float(np.finfo(Vt.dtype).eps)
    # Entries of Z above this would cost the fitted values a third of their digits.
    growth = eps ** (-1 / 3)
    echelon, pivots = _echelon(Vt, kept, lengths, 1 / growth)
    T, E = echelon[..., :p], echelon[..., p:]
    noise = xp.minimum(noise * xp.abs(E).max(-1), eps**0.5)[..., None]
    sparse = xp.where(xp.abs(T) > noise, T, 0)

    ratio = lengths[..., None, :] / xp.take_along_axis(lengths, pivots, -1)[..., None]
    # Noise matters only where the ratio magnifies it; elsewhere a small entry is better kept.
    balanced = xp.where(ratio > MARGIN, sparse, T) * ratio
    W = inverse_cholesky(matmul(balanced, balanced.mT) + diagonal_matrix((~kept).astype(Vt.dtype)))
    Z = matmul((matmul(matmul(W, W.mT), balanced) * ratio).mT, E)
    Z = xp.where(kept[..., None, :], Z, 0)
    # A Newton step restores Vt Z = I without changing the span of Z.
    defect = diagonal_matrix(kept.astype(Vt.dtype)) - matmul(Vt, Z)
    Z = Z + matmul(Z, defect)
    sound = (xp.abs(defect).max((-2, -1)) < MARGIN * eps**0.5) & (xp.abs(Z).max((-2, -1)) < growth)

    alone = kept & ((sparse != 0).sum(-1) == 1)
    coefficients = ((sparse != 0) & alone[..., None]).any(-2)
    at_pivots = xp.where(kept, xp.take_along_axis(probe, pivots, -1), 0)
    slack = vecmat(xp.abs(at_pivots), xp.where(sparse != 0, noise + eps**0.5 * xp.abs(T), 0))
    combination = (xp.abs(probe - vecmat(at_pivots, sparse)) <= slack + eps**0.5).all(-1)
    return choose(sound, Z, Vt.mT), xp.concatenate([combination[..., None], coefficients], -1)


def _echelon(Vt: Array, kept: Array, lengths: Array, threshold: float) -> tuple[Array, Array]:
    """Gauss-Jordan on `[Vt | I]`, and each row's pivot: the longest column that is safe to use."""
    xp, (m, p) = namespace(Vt), Vt.shape[-2:]
    row_number = lift(xp.arange(m, dtype=np.int32), Vt.ndim - 1)

    def eliminate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        A, pivots, waiting = state
        size = xp.where(waiting[..., None], xp.abs(A[..., :p]), 0).max(-2)
        safe = size >= threshold * size.max(-1, keepdims=True)
        j = xp.where(safe, size * lengths, -1).argmax(-1, keepdims=True).astype(np.int32)
        column = xp.take_along_axis(A, j[..., None], -1)
        candidates = xp.where(waiting, xp.abs(column[..., 0]), -1)
        i = candidates.argmax(-1, keepdims=True).astype(np.int32)
        chosen = waiting & (row_number == i)
        pivot = xp.take_along_axis(column, i[..., None], -2)
        row = xp.take_along_axis(A, i[..., None], -2) / nonzero(pivot)
        reduced = xp.where(chosen[..., None], row, A - column * row)
        return choose(waiting.any(-1), reduced, A), xp.where(chosen, j, pivots), waiting & ~chosen

    start = xp.concatenate([Vt, identity_like(Vt)], -1), xp.zeros(kept.shape, np.int32), kept
    A, pivots, _ = while_loop(lambda state: state[2].any(), eliminate, start)
    return A, pivots
