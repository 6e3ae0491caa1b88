"""The SVD of a matrix whose columns differ in length by many orders of magnitude.

LAPACK finds every singular value to eps of the largest, so a long column drowns the short ones.
Rotating rows treats each column alone, and keeps the digits of all (Demmel and Veselić).
"""

import numpy as np

from .arrays import Array, namespace, nonzero, pad
from .factorisations import qr
from .loops import fold, while_loop
from .products import dot, norm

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
        gap = (b / a - a / b) / 2
        tangent = cosine / nonzero(gap + xp.copysign(xp.hypot(gap, cosine), gap))
        c = 1 / xp.sqrt(1 + tangent * tangent)
        rotated = xp.concatenate([c * (u - tangent * v), c * (v + tangent * u)], -2)
        return rotated[..., seats, :], xp.maximum(state[1], xp.abs(cosine).max())

    def sweep(state: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        start = state[1], xp.zeros((), B.dtype)
        rows, worst = fold(play_round, start, xp.arange(2 * half - 1))
        return state[0] + 1, rows, worst

    # Convergence is quadratic, so a sweep that meets no cosine over this leaves only rounding.
    settled = xp.finfo(B.dtype).eps ** 0.6
    _, rows, _ = while_loop(
        lambda state: (state[0] < MAX_SWEEPS) & (state[2] > settled),
        sweep,
        (0, rows, xp.ones((), B.dtype)),
    )
    return rows[..., :m, p:].mT, rows[..., :m, :p]
