"""Moments packed into one array, for problems that share a table of rows.

Each sum is a whole array over the problems, on the first axis, so that scans and scatters move all
the sums at once. The sums are linear in the weights and anchors have no derivative, so JAX
differentiates them exactly.
"""

import dataclasses
import functools
from typing import NamedTuple, cast

import numpy as np
lazy import jax

from .._kernels import blocks, sizes, trees
from .._kernels.arrays import Array, constant, finite, is_jax, namespace, nonzero, only
from .._kernels.gram import Moments
from .._kernels.products import matmul
from .._kernels.trees import static
from .rows import Origin, Rows
from .spec import Spec


def take(a: Array, index: Array) -> Array:
    """Rows of `a`. A negative index gives the first."""
    if not is_jax(a):
        return a.take(index, 0, mode="clip")
    index = namespace(index).maximum(index, 0)
    return cast(jax.Array, a).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def gather(table: Rows, index: Array) -> Rows:
    """The rows of a table with no batch. A negative index gives a weight of 0."""
    X, Y = (take(a, index).astype(table.dtype, copy=False) for a in (table.X, table.Y))
    present = index >= 0
    weights = present if table.weights is None else only(present, take(table.weights, index), 0)
    return Rows(X, Y, weights.astype(table.dtype, copy=False), table.dtype, table.drop)


def columns(rows: Rows) -> Array:
    """`[p + k, ...]`: x and then y, as they stand."""
    xp = namespace(rows.X)
    parts = [xp.moveaxis(a, -1, 0) for a in (rows.X, rows.Y)]
    if xp is np:  # `concatenate` would keep the columns interleaved in memory.
        return np.array([*parts[0], *parts[1]])
    return xp.concatenate(parts)


class Packing:
    """The order of the sums of a problem with p features and k targets.

    First come the products: of 1 with `[1, x, y]`, the triangle of x with itself, each x with each
    y, and each y with itself. Then come the tallies, which take no weight: rows, Σ log w, and each
    target's bad rows.
    """

    def __init__(self, p: int, k: int) -> None:
        self.p, self.k, side = p, k, 1 + p + k
        x, y, (row, column) = np.arange(1, 1 + p), np.arange(1 + p, side), np.triu_indices(p)
        # The two columns of each product.
        self.i = np.concatenate([np.zeros(side), x[row], x.repeat(k), y]).astype(np.int32)
        self.j = np.concatenate([np.arange(side), x[column], np.tile(y, p), y]).astype(np.int32)
        self.products = len(self.i)
        self.count = self.products + 2 + k
        self.xx = slice(side, side + len(row))
        self.xy = slice(self.xx.stop, self.products - k)
        # `[p, p]`: where the product of two features lies within `xx`.
        self.position = np.empty((p, p), np.int32)
        self.position[row, column] = self.position[column, row] = np.arange(len(row))
        # The two `Terms.factors` behind each sum. A tally is paired with the first, which is 1.
        tallies = 2 * side + np.arange(2 + k, dtype=np.int32)
        self.left, self.right = np.append(side + self.i, tallies), np.pad(self.j, (0, 2 + k))

    @staticmethod
    def of(rows: Rows) -> Packing:
        return packing(rows.X.shape[-1], rows.Y.shape[-1])

    def multiply(self, factors: Array) -> Array:
        """`[count, ...]`: what each row adds to the sums, from its `Terms.factors`."""
        return factors[self.left] * factors[self.right]

    def multiply_apart(self, factors: Array) -> Array:
        """`multiply`, for many rows at once. Reverse mode would turn its gathers into scatters."""
        if self.count > sizes.UNROLLED_SUMS:
            return self.multiply(factors)
        xp, pairs = namespace(factors), zip(self.left, self.right, strict=True)
        each = xp.unstack(factors)
        return xp.stack([each[left] * each[right] for left, right in pairs])

    def fade(self, totals: Array, decay: Array | None) -> Array:
        """The sums after every weight has been multiplied by `decay`."""
        if decay is None:
            return totals
        weighted = (np.arange(self.count) < self.products).reshape(-1, *[1] * (totals.ndim - 1))
        return totals * namespace(totals).where(weighted, decay[None], 1)


# There is one object for each shape, so that compiled code recognises it.
packing = functools.cache(Packing)


class Terms(NamedTuple):
    """What rows bring to the sums. All are finite.

    A row weighs 0 if it is dropped, or if its x or weight is bad. A bad y is only replaced by 0,
    and its tally then fails that one target.
    """

    z: Array  # [p + k, ...]: x, then y
    w: Array  # [...]
    tallies: Array  # [2 + k, ...]

    @classmethod
    def of(cls, rows: Rows, *, likelihood: bool) -> Terms:
        given, z, p = rows.row_weights(), columns(rows), rows.X.shape[-1]
        assert given is not None
        xp, counts = namespace(given), given != 0
        has_y = xp.isfinite(z[p:])
        # A sound row of weight 0 stays in, for the one-sided derivative in that weight.
        sound = rows.is_sound(with_targets=False) & (counts | has_y.all(0))
        w, usable = only(sound, given, 0), sound[None] & has_y
        logs = xp.log(nonzero(w)) if likelihood else xp.zeros_like(w)
        tallies = [a.astype(w.dtype) for a in (counts[None], logs[None], counts[None] & ~usable)]
        return cls(only(sound[None] & xp.isfinite(z), z, 0), w, xp.concatenate(tallies))

    def _about(self, anchor: Array) -> Array:
        xp = namespace(self.w)
        return xp.concatenate([xp.ones_like(self.w[None]), self.z - anchor])

    def factors(self, anchor: Array, axis: int = 0) -> Array:
        """The few arrays, along `axis`, from which `Packing.multiply` makes what each row adds."""
        about = self._about(anchor)
        parts = about, self.w[None] * about, self.tallies
        return namespace(about).concatenate([a.swapaxes(0, axis) for a in parts], axis)

    def sum(self, anchor: Array) -> Packed:
        """The sums along the last axis of rows `[problems, rows]`."""
        k = len(self.tallies) - 2
        order, about = packing(len(self.z) - k, k), self._about(anchor[..., None])
        weighted = self.w[None] * about
        G = matmul(weighted[:-k].swapaxes(0, 1), about.swapaxes(0, 1).mT)
        squares = (weighted[-k:] * about[-k:]).sum(-1)
        totals = [G[:, order.i[:-k], order.j[:-k]].T, squares, self.tallies.sum(-1)]
        return Packed(namespace(G).concatenate(totals), anchor, order)


@trees.register
@dataclasses.dataclass(frozen=True)
class Packed:
    """The products of `√w [1, [x y] − anchor]` summed over rows, and the tallies."""

    totals: Array  # [count, ...]
    anchor: Array  # [p + k, ...]; zero if there is no intercept
    packing: Packing = static()  # noqa: RUF009

    def with_totals(self, totals: Array) -> Packed:
        return Packed(totals, self.anchor, self.packing)

    def finite(self) -> Packed:
        """With zeros in place of sums that overflowed."""
        return self.with_totals(finite(self.totals))

    @property
    def weight(self) -> Array:
        return self.totals[0]

    @property
    def nobs(self) -> Array:
        return self.totals[self.packing.products]

    @property
    def log_weights(self) -> Array:
        return self.totals[self.packing.products + 1]

    def about(self, anchor: Array) -> Packed:
        """The same rows about another anchor. Moving away from the mean cancels nothing."""
        xp, M, order = namespace(anchor), self.totals, self.packing
        i, j = (np.pad(index, (0, order.count - order.products)) for index in (order.i, order.j))
        step = xp.concatenate([xp.zeros_like(anchor[:1]), self.anchor - anchor])
        return Packed(M + step[i] * (M[j] + M[:1] * step[j]) + M[i] * step[j], anchor, order)

    def plus(self, other: Packed) -> Packed:
        """The rows of both, about their joint mean."""
        share = (other.weight / nonzero(self.weight + other.weight))[None]
        gap = other.anchor - self.anchor
        mean = only(share < 0.5, self.anchor + share * gap, other.anchor - (1 - share) * gap)
        mean = constant(mean)
        return Packed(self.about(mean).totals + other.about(mean).totals, mean, self.packing)

    def _some(self, first: int, count: int) -> Array:
        return _sums_last(self.totals[first : first + count])

    @property
    def x(self) -> Array:
        """`[..., p]`: Σ w x."""
        return self._some(1, self.packing.p)

    @property
    def y(self) -> Array:
        """`[..., k]`: Σ w y."""
        return self._some(1 + self.packing.p, self.packing.k)

    @property
    def xx(self) -> Array:
        """`[..., p, p]`."""
        whole = take(self.totals[self.packing.xx], self.packing.position)
        return namespace(whole).moveaxis(whole, (0, 1), (-2, -1))

    @property
    def xy(self) -> Array:
        """`[..., k, p]`."""
        flat = _sums_last(self.totals[self.packing.xy])
        return flat.reshape(*flat.shape[:-1], self.packing.p, self.packing.k).mT

    @property
    def yy(self) -> Array:
        """`[..., k]`."""
        return self._some(self.packing.xy.stop, self.packing.k)

    def squares(self, *, centred: bool) -> Array:
        """`[..., p + k]`: the sum of squares of each column, about its anchor or its mean."""
        M, order = self.totals, self.packing
        squares, totals = M[np.flatnonzero(order.i == order.j)[1:]], M[1 : 1 + len(self.anchor)]
        return _sums_last(squares - totals * (totals / nonzero(M[:1])) if centred else squares)

    def moments(self, spec: Spec) -> tuple[Moments, Origin | None]:
        """The sums, and the point that they are taken about."""
        M, order, p, k = self.totals, self.packing, self.packing.p, self.packing.k
        if blocks.count_for(p, M.shape[1:]) > 1:
            pairs, upper = ((i, j) for j in range(p) for i in range(j + 1)), M[order.xx]
            xx = {pair: upper[order.position[pair], ..., None, None] for pair in pairs}
            xy = [self._some(order.xy.start + j * k, k)[..., None] for j in range(p)]
            x = [M[1 + j, ..., None] for j in range(p)]
        else:
            xx, xy, x = {(0, 0): self.xx}, [self.xy], [self.x]
        sums = Moments(
            xx,
            xy,
            self.yy,
            nobs=self.nobs.astype(np.int32),
            log_weights=self.log_weights if spec.likelihood else None,
            invalid=self._some(order.count - k, k) > 0,
        )
        if not spec.intercept:
            return sums, None
        anchor = _sums_last(self.anchor)
        origin = Origin(anchor[..., :p], anchor[..., p:])
        return sums._replace(x=x, y=self.y, weight=M[0]), origin


def _sums_last(a: Array) -> Array:
    return a.T if a.ndim == 2 else namespace(a).moveaxis(a, 0, -1)
