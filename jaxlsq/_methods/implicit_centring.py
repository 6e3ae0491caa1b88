"""Weighted, centred sparse columns, for conjugate gradients. Their means are never subtracted.

With S the weighted sparse matrix, m its means and d the divisors, they are `(S − √w mᵀ) / d`.
"""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from .._kernels import sizes
from .._kernels.arrays import Array
from .._kernels.blocks import add
from .._kernels.compressed import Compressed
from .._kernels.products import dot
from .._runners.threads import in_threads


@dataclasses.dataclass(frozen=True)
class SparseColumns:
    """Products are in float64, which leaves room for what the means cancel."""

    parts: list[tuple[slice, Compressed]]  # runs of the rows of S, one for each thread
    sqrt_w: Any  # [n]
    means: Any = None  # [p]; None without an intercept
    squares: Any = None  # [p]: of the columns, before they are divided
    divisors: Any = 1.0

    @classmethod
    def of(cls, X: Compressed, w: Any, *, intercept: bool) -> SparseColumns:
        n, X = X.shape[-2], X.astype(np.dtype(float))
        w = None if w is None else np.ravel(w).astype(float)
        S, sqrt_w = X.weighted(w), np.ones(n) if w is None else np.sqrt(w)
        count = min(math.ceil(S.values.size / sizes.SPARSE_PART) or 1, sizes.MAX_THREADS)
        edges = np.linspace(0, n, min(count, n) + 1).astype(int).tolist()
        plain = cls([(slice(*span), S.rows(*span)) for span in itertools.pairwise(edges)], sqrt_w)
        means, deviations, absent = None, X.values, 0.0
        if intercept:
            total = n if w is None else w.sum() or 1.0
            means = np.asarray(plain.adjoint(sqrt_w)) / total
            deviations = X.values - X.by_column(means)
            absent = means**2 * np.maximum(total - X.pattern().column_sums(w), 0)
        squares = X.with_values(deviations**2).column_sums(w) + absent
        return dataclasses.replace(plain, means=means, squares=squares)

    def __truediv__(self, divisors: Array) -> SparseColumns:
        return dataclasses.replace(self, divisors=self.divisors * np.ravel(divisors))

    def forward(self, z: Array) -> Array:
        v = np.asarray(z / self.divisors, float)
        image = np.empty((*z.shape[:-1], len(self.sqrt_w)), z.dtype)
        at_means = None if self.means is None else dot(v, self.means)[..., None]

        def fill(part: tuple[slice, Compressed]) -> None:
            own = part[1].matvec(v)
            image[..., part[0]] = own if at_means is None else own - at_means * self.sqrt_w[part[0]]

        in_threads(fill, self.parts)
        return image

    def adjoint(self, r: Any) -> Array:
        u = np.asarray(r, float).reshape(-1, r.shape[-1])

        def of_part(part: tuple[slice, Compressed]) -> Any:
            return part[1].vecmat(u[:, part[0]], sizes.GRADIENT_ROWS)

        sums = add(in_threads(of_part, self.parts))
        if self.means is not None:
            sums = sums - (u * self.sqrt_w).sum(-1, keepdims=True) * self.means
        return (sums / self.divisors).astype(r.dtype).reshape(*r.shape[:-1], -1)
