"""The SVD by rotating pairs of rows until all are orthogonal, where LAPACK's will not do.

LAPACK finds every singular value to eps of the largest, so a long column drowns the short ones.
Rotating rows treats each column alone, and keeps the digits of all (Demmel and Veselić). It also
runs across a batch of tiny matrices, for which a call to LAPACK costs far more than its arithmetic.
"""

import itertools
from collections.abc import Callable

import numpy as np

from . import sizes
from .arrays import (
    Array,
    barrier,
    finite,
    is_jax,
    join,
    namespace,
    nominal_size,
    nonzero,
    only,
    pad,
)
from .factorisations import qr, svd
from .loops import fold, while_loop
from .platforms import tuning
from .products import dot, identity_like, norm

# After QR with the long columns first, under ten sweeps are usual.
MAX_SWEEPS = 30


def orthogonalise_rows(B: Array) -> tuple[Array, Array]:
    """An orthogonal U, and `Uᵀ B` with orthogonal rows, for `B` `[..., m, p]` with m ≤ p.

    The rows' lengths are the singular values, in no order. Trailing zero rows stay where they are.
    """
    xp, (m, p) = namespace(B), B.shape[-2:]
    order = xp.argsort(-norm(B, -2))[..., None, :]
    Q, R = qr(xp.take_along_axis(B, order, -1))
    rows = xp.concatenate([xp.take_along_axis(R, xp.argsort(order), -1), Q.mT], -1)
    rows = pad(rows, -2, after=m % 2)
    half = rows.shape[-2] // 2
    # A round-robin tournament: row 0 keeps its seat while the others move round the table.
    ring = np.r_[1:half, 2 * half - 1 : half - 1 : -1]
    seats = np.arange(2 * half)
    seats[ring] = np.roll(ring, 1)

    def play_round(state: tuple[Array, Array], _: Array) -> tuple[Array, Array]:
        u, v = xp.split(state[0], 2, -2)
        a, b = (nonzero(norm(row[..., :p]))[..., None] for row in (u, v))
        cosine = dot(u[..., :p] / a, v[..., :p] / b)[..., None]
        rotated = xp.concatenate(_rotated(u, v, cosine, (b / a - a / b) / 2), -2)
        return rotated[..., seats, :], xp.maximum(state[1], xp.abs(cosine).max())

    def sweep(rows: Array) -> tuple[Array, Array]:
        return fold(play_round, (rows, xp.zeros((), B.dtype)), xp.arange(2 * half - 1))

    rows = _settled(sweep, rows)
    return rows[..., :m, p:].mT, rows[..., :m, :p]


def unit_svd(A: Array) -> tuple[Array, Array, Array]:
    """`svd`, for columns no longer than about 1. Rows of Vᵀ for values under eps are arbitrary."""
    (*batch, m, p), eps = A.shape, float(np.finfo(A.dtype).eps)
    is_tiny = (
        m <= p <= tuning(A).jacobi_columns and nominal_size(A.shape[:-2]) >= sizes.UNROLLED_BATCH
    )
    if not (is_jax(A) and is_tiny):
        return svd(A)
    xp = namespace(A)

    def inner(u: Array, v: Array) -> Array:
        return dot(u[:p], v[:p], -2)[None]

    def sweep(stacked: Array) -> tuple[Array, Array]:
        rows, worst = list(stacked), xp.zeros((), A.dtype)
        for i, j in itertools.combinations(range(m), 2):
            u, v = rows[i], rows[j]
            a, b, product = inner(u, u), inner(v, v), inner(u, v)
            rows[i], rows[j] = map(barrier, _rotated(u, v, product, (b - a) / 2))
            # A row that is only rounding may have no direction left to turn to.
            worst = xp.maximum(worst, only(xp.minimum(a, b) > eps**3, product / a * product / b, 0))
        return xp.stack(rows), xp.sqrt(worst.max())

    rows = join([finite(A), identity_like(A)]).reshape(-1, m, p + m)
    rows = _settled(sweep, xp.moveaxis(rows, 0, -1))
    s = xp.sqrt(dot(rows[:, :p], rows[:, :p], -2))
    rows = xp.concatenate([rows[:, :p] / nonzero(s)[:, None], rows[:, p:], s[:, None]], 1)
    ordered = list(rows)
    for i, j in itertools.combinations(range(m), 2):
        u, v = ordered[i], ordered[j]
        ordered[i], ordered[j] = (only(u[-1:] >= v[-1:], *pair) for pair in [(u, v), (v, u)])
    rows = xp.moveaxis(barrier(xp.stack(ordered)), -1, 0).reshape(*batch, m, p + m + 1)
    return rows[..., p:-1].mT, rows[..., -1], rows[..., :p]


def _rotated(u: Array, v: Array, product: Array, gap: Array) -> list[Array]:
    """Rows made orthogonal, from their product and half of `‖v‖² − ‖u‖²`, in any common unit."""
    xp = namespace(u)
    tangent = barrier(product / nonzero(gap + xp.copysign(xp.hypot(gap, product), gap)))
    c = barrier(1 / xp.sqrt(1 + tangent * tangent))
    return [c * (u - tangent * v), c * (v + tangent * u)]


def _settled(sweep: Callable[[Array], tuple[Array, Array]], rows: Array) -> Array:
    """The rows after enough sweeps, each of which also gives the largest cosine that it met."""
    # Convergence is quadratic, so a sweep that meets no cosine over this leaves only rounding.
    small = np.finfo(rows.dtype).eps ** 0.6
    return while_loop(
        lambda state: (state[0] < MAX_SWEEPS) & (state[2] > small),
        lambda state: (state[0] + 1, *sweep(state[1])),
        (0, rows, namespace(rows).ones((), rows.dtype)),
    )[1]
