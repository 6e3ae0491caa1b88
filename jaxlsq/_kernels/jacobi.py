"""The SVD of a matrix whose columns differ in length by many orders of magnitude.

LAPACK finds every singular value to eps of the largest, so a long column drowns the short ones.
Rotating rows treats each column alone, and keeps the digits of all (Demmel and Veselić).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .factorisations import qr
from .products import dot, nonzero, norm

# After QR with the long columns first, under ten sweeps are usual.
MAX_SWEEPS = 30


def orthogonalise_rows(B: Array) -> tuple[Array, Array]:
    """An orthogonal U, and `Uᵀ B` with orthogonal rows, for `B` `[..., m, p]` with m ≤ p.

    The rows' lengths are the singular values, in no order. Trailing zero rows stay where they are.
    """
    m, p = B.shape[-2:]
    order = jnp.argsort(-norm(B, -2))[..., None, :]
    Q, R = qr(jnp.take_along_axis(B, order, -1))
    rows = jnp.concatenate([jnp.take_along_axis(R, jnp.argsort(order), -1), Q.mT], -1)
    rows = jnp.pad(rows, [(0, 0)] * (B.ndim - 2) + [(0, m % 2), (0, 0)])
    half = rows.shape[-2] // 2
    # A round-robin tournament: row 0 keeps its seat while the others move round the table.
    ring = np.r_[1:half, 2 * half - 1 : half - 1 : -1]
    seats = np.arange(2 * half)
    seats[ring] = np.roll(ring, 1)

    def play_round(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        u, v = jnp.split(state[0], 2, -2)
        a, b = (nonzero(norm(row[..., :p]))[..., None] for row in (u, v))
        cosine = dot(u[..., :p] / a, v[..., :p] / b)[..., None]
        gap = (b / a - a / b) / 2
        tangent = cosine / nonzero(gap + jnp.copysign(jnp.hypot(gap, cosine), gap))
        c = lax.rsqrt(1 + tangent * tangent)
        rotated = jnp.concatenate([c * (u - tangent * v), c * (v + tangent * u)], -2)
        return rotated[..., seats, :], jnp.maximum(state[1], jnp.abs(cosine).max())

    def sweep(state: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        start = state[1], jnp.zeros((), B.dtype)
        rows, worst = lax.fori_loop(0, 2 * half - 1, play_round, start)
        return state[0] + 1, rows, worst

    # Convergence is quadratic, so a sweep that meets no cosine over this leaves only rounding.
    settled = jnp.finfo(B.dtype).eps ** 0.6
    _, rows, _ = lax.while_loop(
        lambda state: (state[0] < MAX_SWEEPS) & (state[2] > settled),
        sweep,
        (0, rows, jnp.ones((), B.dtype)),
    )
    return rows[..., :m, p:].mT, rows[..., :m, :p]
