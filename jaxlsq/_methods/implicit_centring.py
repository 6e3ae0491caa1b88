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
    """Products are in float64, since a column's sum is long and is added in order."""

    parts: list[tuple[slice, Compressed]]  # runs of the rows of S, one for each thread
    sqrt_w: Any  # [n]
    means: Any  # [p]; None without an intercept
    squares: Any  # [p]: of the columns, before they are divided
    divisors: Any = 1.0

    @classmethod
    def of(cls, X: Compressed, w: Any, *, intercept: bool) -> SparseColumns:
        n, X = X.shape[-2], X.astype(np.dtype(float))
        w = None if w is None else np.ravel(w).astype(float)
        sqrt_w = np.ones(n) if w is None else np.sqrt(w)
        means, deviations, absent = None, X.values, 0.0
        if intercept:
            total = n if w is None else w.sum() or 1.0
            means = X.column_sums(w) / total
            deviations = X.values - X.by_column(means)
            absent = means**2 * np.maximum(total - X.pattern().column_sums(w), 0)
        squares = X.with_values(deviations**2).column_sums(w) + absent
        S = X if w is None else X.with_values(X.values * X.by_row(sqrt_w))
        count = min(math.ceil(S.values.size / sizes.SPARSE_PART) or 1, sizes.MAX_THREADS)
        edges = np.linspace(0, n, count + 1).astype(int).tolist()
        parts = [(slice(*span), S.rows(*span)) for span in itertools.pairwise(edges)]
        return cls(parts, sqrt_w, means, squares)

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

    def adjoint(self, r: Array) -> Array:
        u = np.asarray(r, float).reshape(-1, r.shape[-1])
        sums = add(in_threads(lambda part: u[:, part[0]] @ part[1].csr, self.parts))
        if self.means is not None:
            sums = sums - dot(u, self.sqrt_w)[:, None] * self.means
        return (sums / self.divisors).astype(r.dtype).reshape(*r.shape[:-1], -1)
