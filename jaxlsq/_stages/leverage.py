"""One less the leverage of each row, and its residual, where both are lost to cancellation.

With the projector `H = Q Qᵀ`, `H² = H` and `H r = 0`. So for a row of leverage h,

    h (1 − h) = Σ Hᵢⱼ²        h rᵢ = −Σ Hᵢⱼ rⱼ

with sums over the other rows j, in which nothing cancels however near h is to 1.
"""

from .._kernels.arrays import Array, constant, lift, namespace, nonzero
from .._kernels.products import dot, matmul
from .._kernels.selection import top


def from_other_rows(Q: Array, r: Array) -> tuple[Array, Array]:
    """The residuals `r` `[..., n, k]` made accurate, and 1 − h `[..., n]`."""
    xp, (n, m), h = namespace(Q, r), Q.shape[-2:], dot(Q, Q)
    # Leverages sum to at most m, so that any row beyond these keeps 1 / (m + 2) of itself.
    _, index = top(constant(h), min(n, m + 1))
    own = index[..., None] == lift(xp.arange(n, dtype=index.dtype), index.ndim + 1)
    high = xp.take_along_axis(Q, index[..., None], -2)
    others = xp.where(own, 0, matmul(high, Q.mT))
    size, back = nonzero(dot(high, high))[..., None], own.mT.astype(Q.dtype)
    free = matmul(back, dot(others, others)[..., None] / size)[..., 0]
    use = own.any(-2) & (h > 0.5)
    mended = matmul(back, -matmul(others, r) / size)
    return xp.where(use[..., None], mended, r), xp.where(use, free, 1 - h)
