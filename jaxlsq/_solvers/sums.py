"""Gram sums about an anchor: the shortcut to a summary, for problems that share a table of rows.

Each sum is a whole array over the problems, on the first axis, so that all loops over problems
vectorise. The sums are linear in the weights and anchors have no derivative, so JAX differentiates
them exactly.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._kernels import blocks
from .._kernels.gram import Moments
from .._kernels.products import einsum, matvec, nonzero
from .._status import Status
from .auto import judge
from .cholesky import solve_moments
from .derivative import Design
from .problem import Problem, Solved, status_where
from .scaling import finite

# After the products come three sums that take no weight: rows, bad rows, and Σ log w.
TALLIES = 3


def _take(a: Array, index: Array) -> Array:
    return a.at[jnp.maximum(index, 0)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def columns_at(table: Problem, index: Array) -> Array:
    """`[p + 1, ...]`: x and y as they stand in some rows of a table."""
    return jnp.concatenate([jnp.moveaxis(_take(a, index), -1, 0) for a in (table.X, table.Y)])


class Rows(NamedTuple):
    """Rows picked from a table. All are finite: those that are dropped, bad or absent weigh 0."""

    z: Array  # [p + 1, ...]: x, then y
    w: Array  # [...]
    tallies: Array  # [TALLIES, ...]

    @classmethod
    def at(cls, table: Problem, index: Array) -> "Rows":
        """The rows of a problem with one target and no batch. A negative index is an absent row."""
        z, weights = columns_at(table, index), table.weights
        weights = None if weights is None else _take(weights, index)
        X, Y = jnp.moveaxis(z[:-1], 0, -1), z[-1, ..., None]
        given = table.replace(X=X, Y=Y, weights=weights).row_weights()
        given = jnp.where(index >= 0, jnp.ones_like(z[0]) if given is None else given, 0)
        sound = jnp.isfinite(z).all(0) & (given >= 0) & (given < jnp.inf) & (index >= 0)
        w, counted = jnp.where(sound, given, 0), given != 0
        log = jnp.zeros_like(w) if weights is None else jnp.log(nonzero(w))
        return cls(jnp.where(sound[None], z, 0), w, jnp.stack([counted, counted & ~sound, log]))

    def terms(self, anchor: Array) -> Array:
        """`[count, ...]`: what each row adds to the sums about `anchor`."""
        return multiply(self.factors(anchor))

    def factors(self, anchor: Array) -> Array:
        """The few arrays whose products in pairs are the `terms`."""
        columns = jnp.concatenate([jnp.ones_like(self.w[None]), self.z - anchor])
        return jnp.concatenate([columns, self.w[None] * columns, self.tallies])

    def sum(self, anchor: Array) -> "Sums":
        """The sums along the last axis of rows `[problems, rows]`."""
        columns = jnp.concatenate([jnp.ones_like(self.w[None]), self.z - anchor[..., None]])
        G = einsum("ibn,jbn->bij", self.w[None] * columns, columns)
        i, j, _ = _pairs(len(columns))
        return Sums(jnp.concatenate([G[:, i, j].T, self.tallies.sum(-1)]), anchor)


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
    side = (len(factors) - TALLIES) // 2
    i, j, _ = _pairs(side)
    left = np.append(side + i, 2 * side + np.arange(TALLIES))
    return factors[left] * factors[np.pad(j, (0, TALLIES))]


def fade(totals: Array, decay: Array | None) -> Array:
    """The sums after every weight has been multiplied by `decay`."""
    if decay is None:
        return totals
    weighted = np.arange(len(totals)) < len(totals) - TALLIES
    return totals * jnp.where(np.expand_dims(weighted, tuple(range(1, totals.ndim))), decay, 1)


class Sums(NamedTuple):
    """The packed products of `√w [1, [x y] − anchor]` summed over rows, then the tallies."""

    totals: Array  # [count, ...]
    anchor: Array  # [p + 1, ...]; zero if there is no intercept

    @property
    def weight(self) -> Array:
        return self.totals[0]

    @property
    def log_weights(self) -> Array:
        return self.totals[-1]

    def about(self, anchor: Array) -> "Sums":
        """The same rows about another anchor. Moving away from the mean cancels nothing."""
        i, j = (np.pad(index, (0, TALLIES)) for index in _pairs(len(anchor) + 1)[:2])
        M, step = self.totals, jnp.concatenate([jnp.zeros_like(anchor[:1]), self.anchor - anchor])
        return Sums(M + step[i] * (M[j] + M[0] * step[j]) + M[i] * step[j], anchor)

    def plus(self, other: "Sums") -> "Sums":
        """The rows of both, about their joint mean."""
        share = other.weight / nonzero(self.weight + other.weight)
        gap = other.anchor - self.anchor
        mean = jnp.where(share < 0.5, self.anchor + share * gap, other.anchor - (1 - share) * gap)
        mean = lax.stop_gradient(mean)
        return Sums(self.about(mean).totals + other.about(mean).totals, mean)

    def solve(self, problem: Problem) -> Solved:
        """The first rung of `"auto"`, with ILL_CONDITIONED wherever it cannot be trusted.

        `problem` gives the ridge and the options, and no rows.
        """
        M, anchor = lax.stop_gradient(self)
        p, position = len(anchor) - 1, _pairs(len(anchor) + 1)[2]
        features, y = range(1, p + 1), p + 1
        if blocks.is_unrolled(p, M.shape[1:]):
            moments = Moments(
                xx={
                    (i - 1, j - 1): M[position[i, j], ..., None, None]
                    for j in features
                    for i in range(1, j + 1)
                },
                xy=[M[position[j, y], ..., None, None] for j in features],
                yy=M[position[y, y], ..., None],
                x=[M[j, ..., None] for j in features],
                y=M[y, ..., None],
                weight=M[0],
            )
        else:
            G = _unpack(M, p)
            rows = G[..., 1:y, 1:y], G[..., y:, 1:y], G[..., y:, y], G[..., 0, 1:y], G[..., 0, y:]
            moments = Moments(*rows, M[0])
        anchor, nobs = jnp.moveaxis(anchor, 0, -1), M[-TALLIES].astype(jnp.int32)
        shift, level = (anchor[..., :p], anchor[..., p:]) if problem.intercept else (None, None)
        ridge = lax.stop_gradient(problem.ridge)
        solved = solve_moments(moments, shift, level, nobs, ridge, problem.cutoff)
        (factor, _), (estimate, _) = judge(problem, *solved)
        invalid = M[1 - TALLIES] > 0
        if ridge is not None:
            invalid |= ~jnp.isfinite(jnp.sqrt(ridge)).all(-1)
        status = status_where(
            (estimate.status != Status.OK.value, Status.ILL_CONDITIONED),
            (nobs[..., None] < problem.min_obs, Status.TOO_FEW_ROWS),
            (invalid[..., None], Status.INVALID_DATA),
        )
        return factor, estimate._replace(status=status)

    def design(self, problem: Problem) -> Design:
        """These sums in the form that the derivative rule takes."""
        p = len(self.anchor) - 1
        G = finite(_unpack(self.totals, p))[..., None, :, :]
        basis = jnp.expand_dims(jnp.eye(p + 2, dtype=G.dtype), range(G.ndim - 2))
        ridge = None if problem.ridge is None else finite(problem.ridge)[..., None, :]
        anchor = jnp.moveaxis(self.anchor, 0, -1)[..., None, :]
        shift, level = (anchor[..., :p], anchor[..., p]) if problem.intercept else (None, None)
        return _GramDesign(basis[..., 1:-1], basis[..., -1], G, ridge, shift, level)


def _unpack(totals: Array, p: int) -> Array:
    return jnp.moveaxis(totals, 0, -1)[..., _pairs(p + 2)[2]]


class _GramDesign(Design):
    """A design known only by the Gram matrix of `[1, x, y]`, which takes the place of `w`.

    A vector over the rows is held as its combination of those columns.
    """

    __slots__ = ()

    def has_rows(self) -> bool:
        return False

    def total_weight(self) -> Array:
        assert self.w is not None
        return self.w[..., 0, 0]

    def weigh(self, u: Array) -> Array:
        assert self.w is not None
        return matvec(self.w, u)

    def mean(self, u: Array) -> Array:
        return self.weigh(u)[..., 0] / nonzero(self.total_weight())

    def centre(self, u: Array) -> Array:
        if self.shift is None:
            return u
        ones = np.expand_dims(np.arange(u.shape[-1]) == 0, tuple(range(u.ndim - 1)))
        return u - jnp.where(ones, self.mean(u)[..., None], 0)

    def column_means(self) -> Array:
        assert self.w is not None
        return self.w[..., 0, 1:-1] / nonzero(self.total_weight())[..., None]

    def whitened_gram(self, root: Array) -> Array:
        assert self.w is not None
        G = self.w[..., 1:-1, 1:-1]
        if self.shift is not None:
            G -= self.w[..., 1:-1, :1] * self.column_means()[..., None, :]
        image = einsum("...ij,...jm->...im", G, root)
        if self.ridge is not None:
            image += self.ridge[..., None] * root
        return einsum("...im,...in->...mn", root, image)
