"""What leaving out each cluster does to a fit, without fitting again.

Let cluster g have the whitened Gram matrix H_g and the score s_g, and let T be the sum of all H_g
and any penalty. Without that cluster the whitened parameters fall by the solution δ_g of

    (T − H_g) δ_g = s_g.

T is the identity but for the factor's error, which must not be mistaken for what other clusters
know. If `T − H_g` is singular, adding the projector on its null space picks one solution. All
solutions agree on a parameter that is orthogonal to that space, and the others are *lost*.

Under two-stage least squares the first stage is fitted again too. With A for the regressors, Z for
the instruments, and P for the projection on Z, all without that cluster, `AᵀPA δ_g = −AᵀP r`.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, choose, constant, namespace, only, pad
from .._kernels.factorisations import inverse_cholesky
from .._kernels.loops import if_any
from .._kernels.products import cross, diagonal, diagonal_matrix, dot, matmul, vecmat
from .._stages.solved import Solved
from .deletion import Deletion
from .scores import Overall, Whitened
from .whitening import constant_svd, identity

# A cluster whose leverages sum to less than this leaves the others half of every direction.
SAFE_LEVERAGE = 0.5


class Refits(NamedTuple):
    """What the jackknife needs of a fit beside its sums by cluster."""

    penalty: Array | None  # [..., p, q]: as whitened rows
    failed: Array  # [...]

    @classmethod
    def of(cls, solved: Solved) -> Refits:
        penalty = Deletion.of(solved).penalty
        return cls(None if penalty is None else penalty[0], solved.failed)

    def squares(
        self, scores: Array, triangles: Array, overall: Overall, unreported: int, instruments: int
    ) -> tuple[Array, Array]:
        """`Overall.squares` of each δ_g, and which of those entries are lost.

        `scores` are `[..., G, q]`, and `triangles` `[..., G, q(q + 1)/2]` the sums of `products`.
        The last `unreported` parameters are orthogonal to the rest, so losing them does no harm.
        If there are `instruments`, so many more columns follow those.
        """
        xp, q = namespace(scores), scores.shape[-1]
        own = triangles[..., _places(q)]
        others = self._total(own)[..., None, :, :] - own
        others = choose(~self.failed, others, identity(others, q, others.ndim))
        is_risky, is_unsure = constant(diagonal(own)).sum(-1) > SAFE_LEVERAGE, xp.zeros((), bool)
        if instruments:
            others, scores, is_unsure = _projected(others, scores, unreported, instruments)
            null = _null_projector(others)  # Even a small cluster may hold all of a first stage.
        else:
            null = if_any(is_risky, lambda: _null_projector(others), lambda: xp.zeros_like(others))
        root = inverse_cholesky(others + null)
        shifts = dot(root, dot(root, scores[..., None], -2)[..., None, :])
        shifts, null = pad(shifts, -1, after=instruments), pad(null, -2, after=instruments)

        outside = constant(matmul(overall.directions[..., None, :, :], null))
        is_lost = (dot(outside, outside) > np.finfo(scores.dtype).eps).any(-2) | is_unsure
        # A meat cannot say which combinations are lost, so it goes with the first parameter.
        reported = is_lost[..., : is_lost.shape[-1] - unreported - instruments]
        whole = xp.broadcast_to(reported.any(-1, keepdims=True), (*is_lost.shape[:-1], q * q))
        return overall.squares(shifts), xp.concatenate([whole, is_lost], -1)[..., None, :]

    def _total(self, own: Array) -> Array:
        """T, with ones on the diagonal for the columns of the root that are zero."""
        total = own.sum(-3)
        total = total if self.penalty is None else total + cross(self.penalty, self.penalty)
        return total + diagonal_matrix((diagonal(total) == 0).astype(total.dtype))


def _projected(
    others: Array, scores: Array, shared: int, instruments: int
) -> tuple[Array, Array, Array]:
    """`AᵀPA` and `−AᵀP r`. The `shared` columns, before the last, are among both A and Z.

    Also `[..., 1]`: whether Z loses a direction that A does not. The other clusters may still hold
    some of that instrument, which would count in full but is hidden by rounding.
    """
    stop = others.shape[-1] - instruments
    A, Z = slice(stop), slice(stop - shared, None)
    null, null_of_A = _null_projector(others[..., Z, Z]), _null_projector(others[..., A, A])
    root = inverse_cholesky(others[..., Z, Z] + null)
    images = cross(root, others[..., Z, A])
    residual = vecmat((scores - scores.sum(-2, keepdims=True))[..., Z], root)
    is_unsure = diagonal(null).sum(-1) > diagonal(null_of_A).sum(-1) + 0.5
    return cross(images, images), vecmat(residual, images), is_unsure.any(-1, keepdims=True)


def products(rows: Whitened) -> Array:
    """`[..., q(q + 1)/2, n]`: the upper triangle of each row's part in the Gram matrix."""
    i, j = np.triu_indices(rows.z.shape[-2])
    return rows.times(rows.w)[..., i, :] * rows.z[..., j, :]


def _places(q: int) -> np.ndarray:
    """`[q, q]`: where each entry of a symmetric matrix lies among the `products`."""
    places, (i, j) = np.zeros((q, q), np.int32), np.triu_indices(q)
    places[i, j] = places[j, i] = np.arange(len(i))
    return places


def _null_projector(A: Array) -> Array:
    """On the directions in which A is under √eps, where solving would lose half of the digits."""
    U, s, _ = constant_svd(A)
    U = only(s[..., None, :] < np.finfo(A.dtype).eps ** 0.5, U, 0)
    return matmul(U, U.mT)
