"""A sparse matrix in compressed rows, and the products that fits need of it.

SciPy does the arithmetic. It is never imported here, since whoever has such a matrix has done that.
"""

import dataclasses
import functools
import math
from typing import Any, NoReturn

import numpy as np

from . import sizes
from .doubled import Doubled, exponent


@dataclasses.dataclass(frozen=True, eq=False)
class Compressed:
    """It stands in for an X `[..., n, p]` whose leading axes all have length 1."""

    csr: Any  # a `scipy.sparse.csr_array` with no entry stored twice
    leading: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (*[1] * self.leading, *self.csr.shape)

    @property
    def ndim(self) -> int:
        return self.leading + 2

    @property
    def size(self) -> int:
        return math.prod(self.csr.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.csr.dtype

    @property
    def values(self) -> np.ndarray:
        """The entries that are stored."""
        return self.csr.data

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("this needs a dense X; if it is small enough, pass X.toarray()")

    def __getitem__(self, index: Any) -> Compressed:
        """Only the leading axes can be indexed."""
        return self.reshape(*np.broadcast_to(0, self.shape)[index].shape)

    def reshape(self, *shape: int) -> Compressed:
        assert shape[-2:] == self.csr.shape and math.prod(shape[:-2]) == 1
        return Compressed(self.csr, len(shape) - 2)

    def astype(self, dtype: np.dtype, *, copy: bool = False) -> Compressed:
        return self.with_values(self.values.astype(dtype, copy=copy))

    def with_values(self, values: np.ndarray) -> Compressed:
        csr = self.csr
        return Compressed(
            _view(type(csr), csr.shape, values, csr.indices, csr.indptr), self.leading
        )

    def rows(self, start: int, stop: int) -> Compressed:
        csr, edges = self.csr, self.csr.indptr[start : stop + 1]
        own, shape = slice(edges[0], edges[-1]), (stop - start, csr.shape[1])
        part = _view(type(csr), shape, csr.data[own], csr.indices[own], edges - edges[0])
        return Compressed(part, self.leading)

    def dense(self) -> np.ndarray:
        return self.csr.toarray().reshape(self.shape)

    def by_row(self, each: np.ndarray) -> np.ndarray:
        """For each stored entry, the number that `each` `[..., n]` has for its row."""
        return np.ravel(each).repeat(np.diff(self.csr.indptr))

    def by_column(self, each: np.ndarray) -> np.ndarray:
        return np.ravel(each)[self.csr.indices]

    def column_sums(self, w: Any = None) -> np.ndarray:
        """`[p]`: in float64 and row by row, with any weights `[..., n]`."""
        each = np.ones(self.csr.shape[0]) if w is None else np.ravel(w).astype(float)
        return self._transposed @ each

    def pattern(self) -> Compressed:
        """With 1 for each stored entry."""
        return self.with_values(np.ones(len(self.values)))

    @functools.cached_property
    def column_counts(self) -> np.ndarray:
        return self.pattern().column_sums()

    def rows_with(self, marked: np.ndarray) -> np.ndarray:
        """`[..., n]`: the rows that hold one of the `marked` stored entries."""
        found = np.zeros(self.csr.shape[0], bool)
        found[self.csr.indptr.searchsorted(np.flatnonzero(marked), "right") - 1] = True
        return found.reshape(self.shape[:-1])

    def heavy_columns(self, w: Any) -> np.ndarray:
        """`[p]`: those that are stored in over half of the rows, by their weights if there are any.

        The mean of any other is no larger than its spread, and so not worth subtracting.
        """
        stored = self.column_counts if w is None else self.pattern().column_sums(w)
        total = self.csr.shape[0] if w is None else w.sum(dtype=float)
        return self.foremost(np.where(2 * stored > total, stored, 0))

    def foremost(self, scores: np.ndarray) -> np.ndarray:
        """`[p]`: the columns of the highest positive `scores`, as many as it can afford to fill."""
        most = max(2 * len(self.values) // self.csr.shape[0], sizes.FILLED_COLUMNS)
        chosen = np.zeros(len(scores), bool)
        chosen[np.argsort(-scores, kind="stable")[:most]] = True
        return chosen & (scores > 0)

    def weighted(self, w: Any) -> Compressed:
        """With each row times the root of its weight."""
        return self if w is None else self.with_values(self.values * self.by_row(np.sqrt(w)))

    def measured(self, origin: Any, w: Any) -> Compressed:
        """Less an `origin` that is mostly zeros, and with no entry in a row whose `w` is 0."""
        csr, counts = self.csr, np.ones(self.csr.shape[0], bool) if w is None else np.ravel(w != 0)
        if not counts.all():
            kept = self.by_row(counts)
            edges = np.append(0, np.cumsum(np.diff(csr.indptr) * counts)).astype(csr.indptr.dtype)
            csr = type(csr)((csr.data[kept], csr.indices[kept], edges), csr.shape)
        if origin is not None and origin.any():
            ones = type(csr)(counts[:, None].astype(origin.dtype))
            csr = csr - ones @ type(csr)(origin.reshape(1, -1))
        return self if csr is self.csr else Compressed(csr, self.leading)

    def matvec(self, v: np.ndarray) -> np.ndarray:
        """`[..., n]`: `X v`, for v `[..., p]`."""
        images = self.csr @ v.reshape(math.prod(v.shape[:-1]), v.shape[-1]).T
        return images.T.reshape(*v.shape[:-1], self.csr.shape[0])

    def vecmat(self, u: np.ndarray, serial: int) -> np.ndarray:
        """`[..., p]`: `Xᵀ u` for u `[..., n]`, by sums of at most `serial` terms."""
        vectors = u.reshape(-1, u.shape[-1])
        if self.column_counts.max() <= serial:  # Then the columns need not be gathered.
            sums = (self._transposed @ vectors.T).T
        else:
            sums = _short_product(self._columns, vectors.T, serial).T
        return sums.reshape(*u.shape[:-1], self.csr.shape[1])

    def gram(self) -> np.ndarray:
        """`XᵀX`, dense."""
        return _short_product(self._columns, self.csr, sizes.SPARSE_SERIAL).toarray()

    @functools.cached_property
    def _transposed(self) -> Any:
        csr, by_columns = self.csr, type(type(self.csr)((1, 1)).T)
        return _view(by_columns, csr.shape[::-1], csr.data, csr.indices, csr.indptr)

    @functools.cached_property
    def _columns(self) -> Any:
        return self._transposed.tocsr()

    def exact_matvec(self, v: Doubled) -> Doubled:
        """`matvec` for one vector, in doubled precision."""
        rows = self.by_row(np.arange(n := self.csr.shape[0]))
        return _exact_sums(v.at(self.csr.indices).times(self.values), rows, n)

    def exact_vecmat(self, u: Doubled) -> Doubled:
        terms = Doubled(*map(self.by_row, u)).times(self.values)  # type: ignore[arg-type]
        return _exact_sums(terms, self.csr.indices, self.csr.shape[1])


def _view(kind: Any, shape: tuple[int, ...], *arrays: np.ndarray) -> Any:
    """A matrix on these arrays. SciPy's constructor would copy any that is part of a larger one."""
    matrix = kind(shape, dtype=arrays[0].dtype)
    matrix.data, matrix.indices, matrix.indptr = arrays
    return matrix


def _short_product(A: Any, B: Any, serial: int) -> Any:
    """`A B`. Each long row of A is cut into several, whose products are added in the same way."""
    parts = -(-np.diff(A.indptr) // serial)
    if parts.max(initial=0) <= 1:
        return A @ B
    kind, firsts = A.indptr.dtype, np.append(0, np.cumsum(parts))
    every = np.arange(firsts[-1])
    starts = (A.indptr[:-1] - serial * firsts[:-1]).repeat(parts) + serial * every
    edges = np.append(starts, A.indptr[-1]).astype(kind)
    cut = type(A)((A.data, A.indices, edges), (len(every), A.shape[1]))
    ones = np.ones(len(every), A.dtype)
    adding = type(A)((ones, every.astype(kind), firsts.astype(kind)), (A.shape[0], len(every)))
    return _short_product(adding, cut @ B, serial)


def _exact_sums(terms: Doubled, codes: np.ndarray, size: int) -> Doubled:
    """The sum of the terms that have each code, by the extraction of Rump, Ogita and Oishi.

    Rounded to a grid that is coarse beside their sum, terms add up exactly, in any order.
    """

    def sums(values: Any) -> Any:
        return np.bincount(codes, values, size).astype(float)  # With no terms it gives integers.

    total, rest = Doubled.of(sums(terms.lo)), terms.hi
    for _ in range(2):
        large = np.ldexp(4.0, np.asarray(exponent(sums(abs(rest)))))[codes]
        coarse = (rest + large) - large
        total, rest = total.plus(Doubled.of(sums(coarse))), rest - coarse
    return total.plus(Doubled.of(sums(rest))).normalised()
