"""The rows as a sandwich sees them, and the sums of squares that make its meat."""

import math
from typing import NamedTuple

from .._kernels.arrays import Array, join, pad
from .._kernels.platforms import tuning
from .._kernels.products import dot, matmul
from .._kernels.reductions import moving_sums


class Overall(NamedTuple):
    """What a meat needs of the fit as a whole."""

    nobs: Array  # [...], in the dtype of the data
    df: Array  # [...]: the residual degrees of freedom; 1 where there are none
    directions: Array  # [..., P, q]: each parameter in whitened coordinates, at unit length

    def squares(self, A: Array) -> Array:
        """`[..., 1, q² + P]`: `AᵀA` for whitened scores A, then each parameter's sum of squares.

        Those follow from `AᵀA` too, but cancel there if one is far smaller than the rest.
        """
        gram, along = _gram(A.mT), matmul(self.directions, A.mT)
        flat = gram.reshape(*gram.shape[:-2], gram.shape[-1] ** 2)
        return join([flat, dot(along, along)])[..., None, :]

    def bartlett_squares(self, A: Array, lags: int) -> Array:
        """`squares`, with the products of rows j apart at the weight `1 − j / (lags + 1)`."""
        # Rows j apart share `width − j` moving windows, which makes those weights.
        span = lags + 1
        width = max(min(span, A.shape[-2]), 1)
        meat = self.squares(moving_sums(A, width)) / float(span)
        if span > width:
            meat = meat + (1 - width / span) * self.squares(A.sum(-2, keepdims=True))
        return meat

    def corrected(self, meat: Array) -> Array:
        return meat * (self.nobs / self.df)[..., None, None]


class Whitened(NamedTuple):
    """What each row brings to a sandwich. Rows that do not count have weight 0.

    Rows run along the last axis, since both NumPy and XLA are slow where that is short.
    """

    z: Array  # [..., q, n]: the whitened design, not weighted
    r: Array  # [..., n]: the residual over √rss, not weighted
    w: Array  # [..., n]
    overall: Overall

    def scores(self) -> Array:
        """`[..., n, q]`."""
        return self.times(self.w * self.r).mT

    def times(self, u: Array) -> Array:
        """z, with each row of the data scaled by its entry of u."""
        return u[..., None, :] * self.z

    def lengths(self) -> Array:
        """`[..., n]`: the squared length of each whitened row."""
        return dot(self.z, self.z, -2)


def _gram(A: Array) -> Array:
    """`A Aᵀ`, by blocks, so that its rounding does not grow with the length of the rows."""
    n, most = A.shape[-1], tuning(A).product_rows
    if n <= most:
        return matmul(A, A.mT)
    blocks = math.ceil(n / most)
    A = pad(A, -1, after=-n % blocks).reshape(*A.shape[:-1], blocks, math.ceil(n / blocks))
    return _gram(A.swapaxes(-3, -2)).sum(-3)
