"""Sum the rows of groups and windows again, in a basis in which their derivatives do not cancel.

The derivative of rss in a row's weight is the square of its residual. From the sums of products of
z = [x y], that is a difference of terms as large as y². Nearly collinear columns lose κ² likewise.

So write `z − origin = q U`, where U is a constant unit upper triangle that leaves the columns of q
nearly orthogonal, and differentiate the sums of q. Any U gives the same function of the rows, and
only the rounding differs. A group takes its U from its own sums. The windows of a block share
their sums, and so choose among the U of a few of them, or none.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, constant, finite, nonzero, only
from .._kernels.factorisations import solve_upper
from .._kernels.lazy import jax, jnp
from .._kernels.loops import fold, if_any, scan, varying_like
from .._kernels.products import diagonal, dot, identity_like, matmul, vecmat
from .._stages.packed import TALLIES, Packed
from .._stages.rows import Rows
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
    def of_groups(cls, codes: Array, count: int) -> "Sharing":
        return cls(jnp.arange(count, dtype=jnp.int32), jnp.minimum(codes, count - 1)[None])

    @classmethod
    def of_windows(cls, heads: Array, position: Array) -> "Sharing":
        """For blocks that begin at the rows `heads`, and windows that end at each `position`.

        A window lies in its own block and the one before, so there are two turns.
        """
        block = jnp.zeros(len(position), jnp.int32).at[heads].set(1).cumsum(dtype=jnp.int32) - 1
        served = jnp.stack([block + block % 2, block + (block + 1) % 2])
        return cls(block[position], jnp.minimum(served, len(heads) - 1))


class Table(NamedTuple):
    """Rows with one target, and how they make the sums of the problems that share them."""

    rows: Rows
    add_up: Callable[[Rows], Packed]  # a `jax.tree_util.Partial`, so that its arrays can be seen
    sharing: Sharing


class Basis(NamedTuple):
    """`z − origin = q U`, for each problem."""

    origin: Array  # [problems, p + 1]
    U: Array  # [problems, p + 1, p + 1]


class _Choice(NamedTuple):
    """For each problem: what its basis gains, which that is, and the pass that sums in it."""

    gain: Array
    owner: Array
    turn: Array


def rebased_sums(table: Table, sums: Packed, spec: Spec) -> tuple[Packed, Basis]:
    """The sums of q as a function of the rows, and each problem's basis. `sums` are those of z."""
    bases, (_, owner, turn), owners = _chosen_bases(constant(sums), table.sharing, spec)
    blank = varying_like(trees.map(jnp.zeros_like, sums), table.rows)

    def visit(total: Packed, item: tuple[Array, Array]) -> Packed:
        number, by_row = item

        @jax.checkpoint
        def add_up() -> Packed:
            return table.add_up(_in_bases(table.rows, bases, by_row))

        found = if_any(turn == number, add_up, lambda: blank)
        return trees.map(lambda new, old: only((turn == number)[None], new, old), found, total)

    found = fold(visit, blank, (jnp.arange(len(owners), dtype=jnp.int32), owners))
    return found, trees.map(lambda a: a[owner], bases)


def _chosen_bases(sums: Packed, sharing: Sharing, spec: Spec) -> tuple[Basis, _Choice, Array]:
    """Some bases, each problem's choice, and `[passes, rows]` the basis that each row is taken in.

    Pass 0 takes the rows as they are, by the last basis.
    """
    (block, served), (mean, gram, weight) = sharing, _centred(sums, spec)
    own, index = Basis(mean, _eliminated(gram)), jnp.arange(len(mean), dtype=jnp.int32)
    # A problem with no rows to spare has no residual to lose, and its basis suits no other.
    has_residual = sums.totals[-TALLIES] >= gram.shape[-1] + spec.intercept
    enough = only(has_residual, _gain(own, mean, gram, weight) - math.log(LEAST_GAIN), 0)

    def offer(state: _Choice, number: Array) -> tuple[_Choice, Array]:
        """Offer each block the basis of the last of its problems that still needs one."""
        is_needy = state.gain < enough
        last = jnp.zeros_like(index).at[block].max(only(is_needy, index, 0))
        gain = _gain(trees.map(lambda a: a[last[block]], own), mean, gram, weight)
        takes, due = is_needy & (gain > state.gain), 1 + number * len(served) + block % len(served)
        offered = _Choice(gain, last[block], due)
        return trees.map(lambda new, old: only(takes, new, old), offered, state), last[served]

    start = _Choice(jnp.zeros_like(enough), jnp.full_like(index, len(index)), jnp.zeros_like(index))
    choice, owners = scan(offer, start, jnp.arange(OFFERS, dtype=jnp.int32))
    owners = jnp.concatenate([jnp.full_like(served[:1], len(index)), *owners])
    none = Basis(jnp.zeros_like(mean[:1]), identity_like(gram[:1]))
    return trees.map(lambda a, b: jnp.concatenate([a, b]), own, none), choice, owners


def _centred(sums: Packed, spec: Spec) -> tuple[Array, Array, Array]:
    """The mean of z, its Gram matrix about that, and the weight. No intercept means no mean."""
    G, anchor = finite(sums.gram()), sums.anchor.T
    weight, totals, gram = G[:, 0, :1], G[:, 0, 1:], G[:, 1:, 1:]
    if not spec.intercept:
        return anchor, gram, weight
    offset = totals / nonzero(weight)
    return anchor + offset, finite(gram - totals[..., None] * offset[:, None]), weight


def _eliminated(gram: Array) -> Array:
    """The U of `gram = Uᵀ D U`. A column that those before it explain is taken from no other."""
    index = np.arange(gram.shape[-1], dtype=np.int32)
    floor = LEAST_PIVOT * np.finfo(gram.dtype).eps * abs(diagonal(gram))

    def step(state: tuple[Array, Array], k: Array) -> tuple[Array, Array]:
        left, U = state
        row, pivot = left[:, k], left[:, k, k, None]
        counts = (index > k)[None] & (pivot > floor[:, k, None])
        share = only(counts, finite(row / nonzero(pivot)), 0)
        return left - row[..., None] * share[:, None], U.at[:, k].add(share)  # type: ignore[attr-defined]

    return fold(step, (gram, identity_like(gram)), index[:-1])[1]


def _gain(basis: Basis, mean: Array, gram: Array, weight: Array) -> Array:
    """The logarithm of the factor by which `basis` shrinks the product of the columns' squares.

    U leaves the determinant as it is, so by Hadamard's inequality the least product belongs to
    orthogonal columns. Each square counts as no less than the rounding of its terms.
    """
    info, squares = np.finfo(gram.dtype), abs(diagonal(gram))
    inverse = solve_upper(basis.U, identity_like(gram))
    terms = vecmat(jnp.sqrt(squares + weight * jnp.square(mean - basis.origin)), abs(inverse))
    rebased = abs(dot(inverse, matmul(gram, inverse), -2)) + info.eps * jnp.square(terms)
    return (jnp.log(squares + info.tiny) - jnp.log(rebased + info.tiny)).sum(-1)


def _in_bases(rows: Rows, bases: Basis, owner: Array) -> Rows:
    """The q of each row, by substitution, which unlike a product with U⁻¹ is backward stable."""
    z = jnp.concatenate([rows.X, rows.Y], -1) - bases.origin[owner]
    index = jnp.arange(z.shape[-1], dtype=jnp.int32)

    @jax.checkpoint  # Otherwise reverse mode would keep a copy of U for each row.
    def step(z: Array, k: Array) -> Array:
        return z - only((index > k)[None], bases.U[owner, k], 0) * finite(z[:, k, None])

    q = fold(step, z, index[:-1])
    return rows.replace(X=q[:, :-1], Y=q[:, -1:])
