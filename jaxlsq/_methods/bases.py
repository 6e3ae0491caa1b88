"""Sum the rows of groups and windows again, in a basis in which their derivatives do not cancel.

The derivative of rss in a row's weight is the square of its residual. From the sums of products of
z = [x y], that is a difference of terms as large as y². Nearly collinear columns lose κ² likewise.

So write `z − origin = q U`, where U is a constant unit upper triangle that leaves the columns of q
nearly orthogonal, and differentiate the sums of q. Any U gives the same function of the rows, and
only the rounding differs. No target is taken from another, so only the first p rows of U are kept.
A group takes its U from its own sums. The windows of a block share their sums, and so choose among
the U of a few of them, or none.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from .._kernels import trees
from .._kernels.arrays import Array, constant, finite, join, nonzero, only
from .._kernels.factorisations import solve_upper
from .._kernels.loops import fold, if_any, scan, varying_like
from .._kernels.products import dot, matmul, vecmat
from .._stages.packed import Packed
from .._stages.rows import Rows
from .._stages.solved import Solved
from .._stages.spec import Spec

# What is left of a column's square is only rounding if it is under this many eps of the whole.
LEAST_PIVOT = 128
# A basis costs a pass over the rows, so it must save at least this factor of rounding.
LEAST_GAIN = 1000
# So many bases serve the windows on both sides of an outlier, or of a change in the slopes.
OFFERS = 2


class Sharing(NamedTuple):
    """Blocks of problems that are summed together, and so in one basis.

    Blocks that have rows in common take turns: block b is summed in turn `b % turns`.
    """

    block: Array  # [problems]
    served: Array  # [turns, rows]: the block for which each turn takes each row

    @classmethod
    def of_groups(cls, codes: Array, count: int) -> Sharing:
        return cls(jnp.arange(count, dtype=jnp.int32), jnp.minimum(codes, count - 1)[None])

    @classmethod
    def of_windows(cls, heads: Array, position: Array) -> Sharing:
        """For blocks that begin at the rows `heads`, and windows that end at each `position`.

        A window lies in its own block and the one before, so there are two turns.
        """
        block = jnp.zeros(len(position), jnp.int32).at[heads].set(1).cumsum(dtype=jnp.int32) - 1
        served = jnp.stack([block + block % 2, block + (block + 1) % 2])
        return cls(block[position], jnp.minimum(served, len(heads) - 1))


class Table(NamedTuple):
    """Rows, and how they make the sums of the problems that share them."""

    rows: Rows
    add_up: Callable[[Rows], Packed]  # a `jax.tree_util.Partial`, so that its arrays can be seen
    sharing: Sharing


class Basis(NamedTuple):
    """`z − origin = q U`, for each problem."""

    origin: Array  # [problems, p + k]
    U: Array  # [problems, p, p + k]

    @classmethod
    def unchanged(cls, sums: Packed) -> Basis:
        """`q = z`, for all the problems at once."""
        p, columns, dtype = sums.packing.p, len(sums.anchor), sums.anchor.dtype
        return cls(jnp.zeros((1, columns), dtype), jnp.eye(p, columns, dtype=dtype)[None])


class _Centred(NamedTuple):
    """The moments of z about its mean, for each problem. No intercept means no mean."""

    mean: Array  # [problems, p + k]
    gram: Array  # [problems, p, p + k]: the products of x with z
    squares: Array  # [problems, p + k]
    weight: Array  # [problems, 1]

    @classmethod
    def of(cls, sums: Packed, spec: Spec) -> _Centred:
        anchor, weight, p = sums.anchor.T, finite(sums.weight)[:, None], sums.packing.p
        totals, gram = finite(join([sums.x, sums.y])), finite(join([sums.xx, sums.xy.mT]))
        squares = abs(finite(sums.squares(centred=spec.intercept)))
        if not spec.intercept:
            return cls(anchor, gram, squares, weight)
        offset = totals / nonzero(weight)
        gram = finite(gram - totals[:, :p, None] * offset[:, None])
        return cls(anchor + offset, gram, squares, weight)


class _Choice(NamedTuple):
    """For each problem: how far its basis falls short, which that is, and the pass for it."""

    shortfall: Array
    owner: Array
    turn: Array


def cancels(sums: Packed, solved: Solved, spec: Spec) -> Array:
    """`[problems, k]`: whether derivatives from the sums of z may lose over `LEAST_GAIN` eps.

    They lose κ², or the ratio of the terms of rss to rss itself.
    """
    sums, solved = constant((sums, solved))
    squares, p = sums.squares(centred=spec.intercept), sums.packing.p
    terms = dot(squares[:, None, :p], jnp.square(solved.coef)) + squares[:, p:]
    is_sound = (terms <= LEAST_GAIN * solved.rss) & (terms < np.inf) | ~_has_residual(sums, spec)
    assert solved.factor.cond is not None
    return ~(is_sound & (solved.factor.cond <= math.sqrt(LEAST_GAIN)) | solved.failed)


def _has_residual(sums: Packed, spec: Spec) -> Array:
    return (sums.nobs > sums.packing.p + spec.intercept)[:, None]


def rebased_sums(table: Table, sums: Packed, doubtful: Array, spec: Spec) -> tuple[Packed, Basis]:
    """The sums of q as a function of the rows, and each problem's basis. `sums` are those of z."""
    sums = constant(sums)
    bases, (_, owner, turn), owners = _chosen_bases(sums, doubtful, table.sharing, spec)
    blank = varying_like(trees.map(jnp.zeros_like, sums), table.rows)

    def visit(total: Packed, item: tuple[Array, Array]) -> Packed:
        number, by_row = item

        @jax.checkpoint
        def add_up() -> Packed:
            return table.add_up(_in_bases(table.rows, bases, by_row))

        found = if_any(turn == number, add_up, lambda: blank)
        return trees.map(lambda new, old: only((turn == number)[None], new, old), found, total)

    found = fold(visit, blank, (jnp.arange(len(owners), dtype=jnp.int32), owners))
    return found.finite(), trees.map(lambda a: a[owner], bases)


def _chosen_bases(
    sums: Packed, doubtful: Array, sharing: Sharing, spec: Spec
) -> tuple[Basis, _Choice, Array]:
    """Some bases, each problem's choice, and `[passes, rows]` the basis that each row is taken in.

    Only the `doubtful` targets ask for one. Pass 0 takes the rows as they are, by the last basis.
    """
    (block, served), centred = sharing, _Centred.of(sums, spec)
    own, index = Basis(centred.mean, _eliminated(centred)), jnp.arange(len(block), dtype=jnp.int32)
    # A problem with no rows to spare has no residual to lose, and its basis suits no other.
    doubtful = doubtful & _has_residual(sums, spec)
    enough = finite(_gain(own, centred) - math.log(LEAST_GAIN))

    def shortfall(gain: Array | float) -> Array:
        return only(doubtful, jnp.maximum(enough - gain, 0), 0).sum(-1)

    def offer(state: _Choice, number: Array) -> tuple[_Choice, Array]:
        """Offer each block the basis of the last of its problems that still needs one."""
        last = jnp.zeros_like(index).at[block].max(only(state.shortfall > 0, index, 0))
        left = shortfall(_gain(trees.map(lambda a: a[last[block]], own), centred))
        takes, due = left < state.shortfall, 1 + number * len(served) + block % len(served)
        offered = _Choice(left, last[block], due)
        return trees.map(lambda new, old: only(takes, new, old), offered, state), last[served]

    start = _Choice(shortfall(0), jnp.full_like(index, len(index)), jnp.zeros_like(index))
    choice, owners = scan(offer, start, jnp.arange(OFFERS, dtype=jnp.int32))
    owners = jnp.concatenate([jnp.full_like(served[:1], len(index)), *owners])
    none = Basis.unchanged(sums)
    return trees.map(lambda a, b: jnp.concatenate([a, b]), own, none), choice, owners


def _unit(like: Array) -> Array:
    """The U that changes nothing."""
    return jnp.broadcast_to(jnp.eye(*like.shape[1:], dtype=like.dtype), like.shape)


def _eliminated(centred: _Centred) -> Array:
    """The U of `gram = Uᵀ D U`. A column that those before it explain is taken from no other."""
    gram, p = centred.gram, centred.gram.shape[1]
    index = np.arange(gram.shape[-1], dtype=np.int32)
    floor = LEAST_PIVOT * np.finfo(gram.dtype).eps * centred.squares

    def step(state: tuple[Array, Array], k: Array) -> tuple[Array, Array]:
        left, U = state
        row, pivot = left[:, k], left[:, k, k, None]
        counts = (index > k)[None] & (pivot > floor[:, k, None])
        share = only(counts, finite(row / nonzero(pivot)), 0)
        return left - row[:, :p, None] * share[:, None], U.at[:, k].add(share)  # type: ignore[attr-defined]

    return fold(step, (gram, _unit(gram)), index[:p])[1]


def _gain(basis: Basis, centred: _Centred) -> Array:
    """`[problems, k]`: the logarithm of the factor by which `basis` shrinks Π x² · y².

    U leaves the determinant as it is, so by Hadamard's inequality the least product belongs to
    orthogonal columns. Each square counts as no less than the rounding of its terms.
    """
    (mean, gram, squares, weight), p = centred, centred.gram.shape[1]
    info, is_target = np.finfo(gram.dtype), (jnp.arange(gram.shape[-1]) >= p)[None]
    # A column of q is x times that of `inverse`, plus any y of its own.
    inverse = solve_upper(basis.U[..., :p], only(is_target[None], -basis.U, _unit(gram)))
    lengths = jnp.sqrt(squares + weight * jnp.square(mean - basis.origin))
    terms = vecmat(lengths[:, :p], abs(inverse)) + only(is_target, lengths, 0)
    image = matmul(gram[..., :p], inverse) + only(is_target[None], 2 * gram, 0)
    rebased = abs(dot(inverse, image, -2) + only(is_target, squares, 0))
    rebased = rebased + info.eps * jnp.square(terms)
    gains = jnp.log(squares + info.tiny) - jnp.log(rebased + info.tiny)
    return gains[:, :p].sum(-1, keepdims=True) + gains[:, p:]


def _in_bases(rows: Rows, bases: Basis, owner: Array) -> Rows:
    """The q of each row, by substitution, which unlike a product with U⁻¹ is backward stable."""
    z, p = jnp.concatenate([rows.X, rows.Y], -1) - bases.origin[owner], rows.X.shape[-1]
    index = jnp.arange(z.shape[-1], dtype=jnp.int32)

    @jax.checkpoint  # Otherwise reverse mode would keep a copy of U for each row.
    def step(z: Array, k: Array) -> Array:
        return z - only((index > k)[None], bases.U[owner, k], 0) * z[:, k, None]

    # The steps are linear, so reverse mode keeps none of them.
    q = only(jnp.isfinite(z), fold(step, finite(z), index[:p]), constant(z))
    return rows.replace(X=q[:, :p], Y=q[:, p:])
