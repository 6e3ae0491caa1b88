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
        sqrt_w, total = (np.ones(n), n) if w is None else (np.sqrt(w), w.sum() or 1.0)
        count = min(math.ceil(X.values.size / sizes.SPARSE_PART) or 1, sizes.MAX_THREADS, n)
        spans = list(itertools.pairwise(np.linspace(0, n, count + 1).astype(int).tolist()))
        S = X.weighted(w)
        plain = cls([(slice(*span), S.rows(*span)) for span in spans], sqrt_w)
        means = np.asarray(plain.adjoint(sqrt_w)) / total if intercept else None

        def squares(span: tuple[int, int]) -> Any:
            part, own = X.rows(*span), None if w is None else w[slice(*span)]
            if means is None:
                return part.with_values(part.values**2).column_sums(own)
            stored = part.with_values((part.values - part.by_column(means)) ** 2).column_sums(own)
            weight = span[1] - span[0] if own is None else own.sum()
            return stored + means**2 * np.maximum(weight - part.pattern().column_sums(own), 0)

        return dataclasses.replace(plain, means=means, squares=add(in_threads(squares, spans)))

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
