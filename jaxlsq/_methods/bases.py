"""Sum the rows of groups and windows again, in a basis in which their derivatives do not cancel.

The derivative of rss in a row's weight is the square of its residual. From the sums of products of
z = [x y], that is a difference of terms as large as y². Nearly collinear columns lose κ² likewise.

So write `z − origin = q U`, where U is a constant unit upper triangle that leaves the columns of q
nearly orthogonal, and differentiate the sums of q. Any U gives the same function of the rows, and
only the rounding differs. A group takes its U from its own sums. The windows of a block share
their sums, and so take the U of the last of them, if that suits them better than none.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, choose, constant, finite, nonzero, only
from .._kernels.factorisations import solve_upper
from .._kernels.lazy import jax, jnp, lax
from .._kernels.loops import fold, varying_like
from .._kernels.products import diagonal, dot, identity_like, matmul, vecmat
from .._stages.packed import Packed
from .._stages.rows import Rows
from .._stages.spec import Spec
from .batching import any_in_batch

# What is left of a column's square is only rounding if it is under this many eps of the whole.
LEAST_PIVOT = 128
# A basis costs a pass over the rows, so it must save at least this factor of rounding.
LEAST_GAIN = 1000


class Sharing(NamedTuple):
    """Which problems may be summed together in one pass, and in whose basis."""

    owners: Array  # [passes, rows]: the problem in whose basis each pass takes each row
    turn: Array  # [problems]: the pass that takes all of a problem's rows in one basis
    reference: Array  # [problems]: the owner of that basis

    @classmethod
    def of_groups(cls, codes: Array, count: int) -> "Sharing":
        own = jnp.arange(count, dtype=jnp.int32)
        return cls(jnp.minimum(codes, count - 1)[None], jnp.zeros_like(own), own)

    @classmethod
    def of_windows(cls, heads: Array, position: Array) -> "Sharing":
        """For blocks that begin at the rows `heads`, and windows that end at each `position`.

        A window lies in its own block and the one before, so even and odd blocks take turns.
        """
        n = len(position)
        block = jnp.zeros(n, jnp.int32).at[heads].set(1).cumsum(dtype=jnp.int32) - 1
        problem = jnp.zeros_like(position).at[position].set(jnp.arange(n, dtype=position.dtype))
        last = problem[jnp.append(heads[1:], n) - 1]
        served = block[None] + (block[None] + np.arange(2, dtype=np.int32)[:, None]) % 2
        owners = last[jnp.minimum(served, len(heads) - 1)]
        return cls(owners, block[position] % 2, last[block[position]])


class Table(NamedTuple):
    """Rows with one target, and how they make the sums of the problems that share them."""

    rows: Rows
    add_up: Callable[[Rows], Packed]  # a `jax.tree_util.Partial`, so that its arrays can be seen
    sharing: Sharing


class Basis(NamedTuple):
    """`z − origin = q U`, for each problem."""

    origin: Array  # [problems, p + 1]
    U: Array  # [problems, p + 1, p + 1]


def rebased_sums(table: Table, sums: Packed, spec: Spec) -> tuple[Packed, Basis]:
    """The sums of q as a function of the rows, and each problem's basis. `sums` are those of z."""
    owners, turn, reference = table.sharing
    mean, gram, weight = _centred(constant(sums), spec)
    own = Basis(mean, _eliminated(gram))
    offered = trees.map(lambda a: a[reference], own)
    helps = _gain(offered, mean, gram, weight) > math.log(LEAST_GAIN)
    none = Basis(jnp.zeros_like(mean), identity_like(gram))

    # One more pass takes the rows as they are, for the problems that no basis helps.
    bases = trees.map(lambda a, b: jnp.concatenate([a, b[:1]]), own, none)
    turn = jnp.where(helps, turn, len(owners))
    owners = jnp.concatenate([owners, jnp.full_like(owners[:1], len(mean))])
    blank = varying_like(trees.map(jnp.zeros_like, sums), table.rows)

    def visit(total: Packed, item: tuple[Array, Array]) -> Packed:
        number, owner = item

        @jax.checkpoint
        def add_up() -> Packed:
            return varying_like(table.add_up(_in_bases(table.rows, bases, owner)), blank)

        found = lax.cond(any_in_batch(turn == number), add_up, lambda: blank)
        return trees.map(lambda new, old: only((turn == number)[None], new, old), found, total)

    found = fold(visit, blank, (jnp.arange(len(owners), dtype=jnp.int32), owners))
    return found, trees.map(lambda a, b: choose(helps, a, b), offered, none)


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
    index = np.arange(z.shape[-1], dtype=np.int32)

    @jax.checkpoint  # Otherwise reverse mode would keep a copy of U for each row.
    def step(z: Array, k: Array) -> Array:
        return z - only((index > k)[None], bases.U[owner, k], 0) * finite(z[:, k, None])

    q = fold(step, z, index[:-1])
    return rows.replace(X=q[:, :-1], Y=q[:, -1:])
