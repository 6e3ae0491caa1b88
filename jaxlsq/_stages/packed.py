"""Moments packed into one array, for problems that share a table of rows.

Each sum is a whole array over the problems, on the first axis, so that scans and scatters move all
the sums at once. The sums are linear in the weights and anchors have no derivative, so JAX
differentiates them exactly.
"""

import functools
from typing import NamedTuple, cast

import numpy as np

from .._kernels import blocks
from .._kernels.arrays import Array, constant, is_jax, namespace, nonzero, only
from .._kernels.gram import Moments
from .._kernels.lazy import JaxArray
from .._kernels.products import matmul
from .rows import Origin, Rows
from .spec import Spec

# After the products come three sums that take no weight: rows, bad rows, and Σ log w.
TALLIES = 3


def take(a: Array, index: Array) -> Array:
    """Rows of `a`. A negative index gives the first."""
    if not is_jax(a):
        return a.take(index, 0, mode="clip")
    index = namespace(a).maximum(index, 0)
    return cast(JaxArray, a).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def gather(table: Rows, index: Array) -> Rows:
    """The rows of a table with one target and no batch. A negative index gives a weight of 0."""
    X, Y = (take(a, index).astype(table.dtype, copy=False) for a in (table.X, table.Y))
    present = index >= 0
    weights = present if table.weights is None else only(present, take(table.weights, index), 0)
    return Rows(X, Y, weights.astype(table.dtype, copy=False), table.dtype, table.drop)


def columns(rows: Rows) -> Array:
    """`[p + 1, ...]`: x and then y, as they stand."""
    xp = namespace(rows.X)
    if xp is np:  # `concatenate` would keep the columns interleaved in memory.
        return np.array([*np.moveaxis(np.asarray(rows.X), -1, 0), rows.Y[..., 0]])
    return xp.concatenate([xp.moveaxis(a, -1, 0) for a in (rows.X, rows.Y)])


class Terms(NamedTuple):
    """What rows bring to the sums. All are finite: those that are dropped or bad weigh 0."""

    z: Array  # [p + 1, ...]: x, then y
    w: Array  # [...]
    tallies: Array  # [TALLIES, ...]

    @classmethod
    def of(cls, rows: Rows, *, likelihood: bool) -> "Terms":
        given, sound = rows.row_weights(), rows.is_sound(with_targets=True)
        assert given is not None
        xp, w, counts = namespace(given), only(sound, given, 0), given != 0
        logs = xp.log(nonzero(w)) if likelihood else xp.zeros_like(w)
        tallies = xp.stack([counts.astype(w.dtype), (counts & ~sound).astype(w.dtype), logs])
        return cls(only(sound[None], columns(rows), 0), w, tallies)

    def _about(self, anchor: Array) -> Array:
        xp = namespace(self.w)
        return xp.concatenate([xp.ones_like(self.w[None]), self.z - anchor])

    def factors(self, anchor: Array) -> Array:
        """The few arrays from which `multiply` makes what each row adds to the sums."""
        about = self._about(anchor)
        return namespace(about).concatenate([about, self.w[None] * about, self.tallies])

    def sum(self, anchor: Array) -> "Packed":
        """The sums along the last axis of rows `[problems, rows]`."""
        about = self._about(anchor[..., None]).swapaxes(0, 1)
        G, (i, j, _) = matmul(self.w[:, None] * about, about.mT), _pairs(about.shape[1])
        return Packed(namespace(G).concatenate([G[:, i, j].T, self.tallies.sum(-1)]), anchor)


@functools.cache
def _pairs(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row and column of each packed product of `[1, x, y]`, and the inverse of that map."""
    i, j = (index.astype(np.int32) for index in np.triu_indices(side))
    position = np.empty((side, side), np.int32)
    position[i, j] = position[j, i] = np.arange(len(i))
    return i, j, position


def count(p: int) -> int:
    """How many sums a problem with p features has."""
    return len(_pairs(p + 2)[0]) + TALLIES


def multiply(factors: Array) -> Array:
    """`[count, ...]`: what each row adds to the sums, from its `Terms.factors`."""
    left, right = _factor_pairs((len(factors) - TALLIES) // 2)
    return factors[left] * factors[right]


@functools.cache
def _factor_pairs(side: int) -> tuple[np.ndarray, np.ndarray]:
    """The two `Terms.factors` behind each sum. A tally is paired with the first, which is 1."""
    i, j, _ = _pairs(side)
    tallies = 2 * side + np.arange(TALLIES, dtype=np.int32)
    return np.append(side + i, tallies), np.pad(j, (0, TALLIES))


def fade(totals: Array, decay: Array | None) -> Array:
    """The sums after every weight has been multiplied by `decay`."""
    if decay is None:
        return totals
    weighted = np.arange(len(totals)) < len(totals) - TALLIES
    weighted = weighted.reshape(-1, *[1] * (totals.ndim - 1))
    return totals * namespace(totals).where(weighted, decay[None], 1)


class Packed(NamedTuple):
    """The packed products of `√w [1, [x y] − anchor]` summed over rows, then the tallies."""

    totals: Array  # [count, ...]
    anchor: Array  # [p + 1, ...]; zero if there is no intercept

    @property
    def weight(self) -> Array:
        return self.totals[0]

    @property
    def log_weights(self) -> Array:
        return self.totals[-1]

    def about(self, anchor: Array) -> "Packed":
        """The same rows about another anchor. Moving away from the mean cancels nothing."""
        xp, M = namespace(anchor), self.totals
        i, j = (np.pad(index, (0, TALLIES)) for index in _pairs(len(anchor) + 1)[:2])
        step = xp.concatenate([xp.zeros_like(anchor[:1]), self.anchor - anchor])
        return Packed(M + step[i] * (M[j] + M[:1] * step[j]) + M[i] * step[j], anchor)

    def plus(self, other: "Packed") -> "Packed":
        """The rows of both, about their joint mean."""
        share = (other.weight / nonzero(self.weight + other.weight))[None]
        gap = other.anchor - self.anchor
        mean = only(share < 0.5, self.anchor + share * gap, other.anchor - (1 - share) * gap)
        mean = constant(mean)
        return Packed(self.about(mean).totals + other.about(mean).totals, mean)

    def gram(self) -> Array:
        """`[..., p + 2, p + 2]`: the Gram matrix of `[1, x, y]`."""
        return namespace(self.totals).moveaxis(self.totals, 0, -1)[
            ..., _pairs(len(self.anchor) + 1)[2]
        ]

    def moments(self, spec: Spec) -> tuple[Moments, Origin | None]:
        """The sums of the problems' one target, and the point that they are taken about."""
        M, y = self.totals, len(self.anchor)
        position, features = _pairs(y + 1)[2], range(1, y)
        if blocks.count_for(y - 1, M.shape[1:]) > 1:
            pairs = ((i, j) for j in features for i in range(1, j + 1))
            xx = {(i - 1, j - 1): M[position[i, j], ..., None, None] for i, j in pairs}
            xy = [M[position[j, y], ..., None, None] for j in features]
            x = [M[j, ..., None] for j in features]
        else:
            G = self.gram()
            xx, xy, x = {(0, 0): G[..., 1:y, 1:y]}, [G[..., y:, 1:y]], [G[..., 0, 1:y]]
        sums = Moments(
            xx,
            xy,
            M[position[y, y], ..., None],
            nobs=M[-TALLIES].astype(np.int32),
            log_weights=self.log_weights if spec.likelihood else None,
            invalid=M[1 - TALLIES] > 0,
        )
        if not spec.intercept:
            return sums, None
        anchor = namespace(M).moveaxis(self.anchor, 0, -1)
        origin = Origin(anchor[..., :-1], anchor[..., -1:])
        return sums._replace(x=x, y=M[y, ..., None], weight=M[0]), origin
