"""Visit a batch in pieces that fit the cache: by rows, by problems, or only where flagged."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._kernels.doubled import Doubled
from .problem import Problem

T = TypeVar("T")

# A piece fits the last-level cache, yet is worth waking the thread pool for.
TILE_BYTES = 4 * 2**20
# Under this size a piece costs little more than the loop that visits it.
SMALL_TILE_BYTES = 32 * 2**10
# Partial sums of more than this size are added as they come, in doubled precision, and not kept.
STACKED_BYTES = 8 * 2**20
# A repair takes about this share of the batch at once, which bounds the work spent on padding.
REPAIR_SHARE = 1 / 128
# Targets that share a design are repaired in blocks of at least this many.
TARGET_BLOCK = 16


def problem_bytes(problem: Problem, targets: int | None = None) -> int:
    """The size of one problem's data."""
    n, p = problem.X.shape[-2:]
    return n * (p + (targets or problem.Y.shape[-1])) * problem.X.dtype.itemsize


def map_rows(function: Callable[..., T], problem: Problem, *constants: Any, block: int) -> T:
    """`function(rows, *constants)` on blocks of at most `block` rows, stacked on a new first axis.

    Short blocks keep the rounding error of a sum from growing with the number of rows. `constants`
    have the batch's leading axes.
    """
    visit, firsts = _row_tiles(function, problem, constants, block)
    if len(firsts) == 1:
        return visit(firsts[0])
    results = lax.map(visit, firsts)
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:]), results)


def sum_rows(function: Callable[..., T], problem: Problem, *constants: Any, block: int) -> T:
    """The sum of `map_rows`."""
    visit, firsts = _row_tiles(function, problem, constants, block)

    def add_blocks(part: Array) -> Array:
        # The barrier keeps XLA from merging the blocks of a matrix product into one long sum.
        return part[0] if len(part) == 1 else lax.optimization_barrier(part).sum(0, part.dtype)

    def total(parts: T) -> T:
        return jax.tree.map(add_blocks, parts)

    if len(firsts) == 1:
        return total(visit(firsts[0]))
    shapes, structure = jax.tree.flatten(jax.eval_shape(visit, firsts[0]))
    if len(firsts) * sum(a.size * a.dtype.itemsize for a in shapes) <= STACKED_BYTES:
        return total(total(lax.map(visit, firsts)))

    def add(sums: list[Doubled], first: Any) -> tuple[list[Doubled], None]:
        terms = map(Doubled.of, jax.tree.leaves(total(visit(first))))
        return list(map(Doubled.plus, sums, terms)), None

    zeros = [Doubled.of(jnp.zeros(a.shape[1:], a.dtype)) for a in shapes]
    return jax.tree.unflatten(structure, map(Doubled.rounded, lax.scan(add, zeros, firsts)[0]))


def _row_tiles(
    function: Callable[..., T], problem: Problem, constants: Any, block: int
) -> tuple[Callable[[Any], T], np.ndarray]:
    """What `map_rows` gives for the tile that begins at a row, and where the tiles begin."""
    n, axis = problem.X.shape[-2], problem.X.ndim - 2
    if n <= block:
        results = function(problem, *constants)
        return lambda _: jax.tree.map(lambda result: result[None], results), np.zeros(1, np.int32)

    steps = math.ceil(math.prod(problem.batch) * problem_bytes(problem) / TILE_BYTES)
    steps = min(steps, math.ceil(n / block))
    if steps == 1 and n % math.ceil(n / block):
        steps = 2
    blocks = math.ceil(n / steps / block)
    height = math.ceil(n / steps / blocks)
    size = blocks * height
    constants = jax.tree.map(lambda c: jnp.expand_dims(c, axis), constants)

    @jax.jit
    def visit(first: Array) -> T:
        start = jnp.minimum(first, n - size)

        def split(rows: Array) -> Array:
            return rows.reshape(*rows.shape[:axis], blocks, height, *rows.shape[axis + 1 :])

        X, Y, w = jax.tree.map(
            lambda rows: split(lax.dynamic_slice_in_dim(rows, start, size, axis)),
            (problem.X, problem.Y, problem.weights),
        )
        if n % size:  # The last step goes back over rows already counted.
            fresh = split(jnp.expand_dims(start + jnp.arange(size) >= first, range(axis)))
            w = fresh.astype(X.dtype) if w is None else jnp.where(fresh, w, 0)
        results = function(problem.replace(X=X, Y=Y, weights=w, ridge=None), *constants)
        return jax.tree.map(lambda result: jnp.moveaxis(result, axis, 0), results)

    return visit, np.arange(0, n, size, dtype=jax.dtypes.canonicalize_dtype(int))


def _flatten(leaf: Array, batch: tuple[int, ...]) -> Array:
    return leaf.reshape(math.prod(leaf.shape[: len(batch)]), *leaf.shape[len(batch) :])


def _position(leaf: Array, batch: tuple[int, ...], index: Array) -> Array:
    """Where the problems numbered `index` lie in the flattened `leaf`, which may be shared."""
    own = leaf.shape[: len(batch)]
    if own == batch:
        return index
    return jnp.ravel_multi_index(jnp.unravel_index(index, batch), own, mode="clip")


def _take(leaf: Array, batch: tuple[int, ...], index: Array) -> Array:
    flat = _flatten(leaf, batch)
    if len(flat) == 1:
        return flat
    return flat.at[_position(leaf, batch, index)].get(mode="promise_in_bounds")


def _spread(tree: T, batch: tuple[int, ...]) -> T:
    return jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[len(batch) :]), tree)


def map_problems(function: Callable[..., T], problem: Problem, *constants: Any) -> T:
    """`function(problem, *constants)`, a tile of problems at a time."""
    size = TILE_BYTES // problem_bytes(problem)
    return map_tiles(lambda _, *tile: function(*tile), size, problem, *constants)


def map_tiles(function: Callable[..., T], size: int, problem: Problem, *constants: Any) -> T:
    """`function(start, tile, *constants)` on tiles of at most `size` problems.

    `start` is the number of the tile's first problem in the flattened batch.
    """
    batch = problem.batch
    count = math.prod(batch)
    if count <= max(size, 1):
        return _spread(function(0, problem, *constants), batch)
    size = math.ceil(count / math.ceil(count / max(size, 1)))

    @jax.jit
    def visit(start: Array) -> T:
        def cut(leaf: Array) -> Array:
            if leaf.shape[: len(batch)] == batch:
                return lax.dynamic_slice_in_dim(_flatten(leaf, batch), start, size)
            return _take(leaf, batch, start + jnp.arange(size))

        return _spread(function(start, *jax.tree.map(cut, (problem, *constants))), (size,))

    def store(results: T, start: Array) -> tuple[T, None]:
        def put(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, start, 0)

        return jax.tree.map(put, results, visit(start)), None

    starts = jnp.minimum(jnp.arange(math.ceil(count / size)) * size, count - size)
    blank = jax.tree.map(
        lambda a: jnp.zeros((count, *a.shape[1:]), a.dtype), jax.eval_shape(visit, starts[0])
    )
    results, _ = lax.scan(store, blank, starts)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)


def _target_block(problem: Problem) -> int:
    # With as many targets as columns, factoring again for each block costs a constant factor.
    return min(problem.Y.shape[-1], max(TARGET_BLOCK, problem.X.shape[-1]))


def repair(
    function: Callable[..., T],
    problem: Problem,
    state: T,
    flagged: Array,
    given: tuple[Any, Any] = (None, None),
    share: float = REPAIR_SHARE,
    start: Array | int = 0,
) -> T:
    """Replace the flagged part of `state` by `function(problem, state, given)` of that part alone.

    `state` and `given` are pairs of pytrees: one for each design, with the batch's leading axes,
    and one for each target, with a further axis of length k, like `flagged`. They may cover only
    the problems from number `start` on. Flagged problems are gathered in tiles of fixed size inside
    a `while_loop`, so that the cost follows their number.
    """
    batch, k = flagged.shape[:-1], flagged.shape[-1]
    count, width = math.prod(batch), _target_block(problem)
    blocks = math.ceil(k / width)
    units = count * blocks
    padded = jnp.pad(flagged.reshape(count, k), ((0, 0), (0, blocks * width - k)))
    each = problem_bytes(problem, width)
    size = max(math.ceil(units * share), SMALL_TILE_BYTES // each)
    size = max(1, min(size, TILE_BYTES // each, units))
    state, given = jax.tree.map(lambda a: _flatten(a, batch), _spread((state, given), batch))

    pending = padded.reshape(units, width).any(-1)
    total, queue = pending.sum(dtype=jnp.int32), jnp.arange(units, dtype=jnp.int32)
    if size < units:
        queue = lax.cond(total > 0, _flagged_first, lambda _: queue, pending)

    def step(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        left, (designs, targets) = carry
        unit = queue
        if size < units:  # A short last tile repeats a problem, and writes the same result again.
            unit = queue[total - jnp.maximum(left - jnp.arange(size, dtype=jnp.int32), 1)]
        index = unit // blocks
        cell: Any = index
        # A small batch is redone as it stands.
        whole = blocks == 1 and size == math.prod(problem.batch)
        part = jax.tree.map(
            lambda a: (
                _flatten(a, batch)
                if whole and a.shape[: len(batch)] == batch
                else _take(a, problem.batch, start + index)
            ),
            problem,
        )
        if blocks > 1:
            first = jnp.minimum(unit % blocks * width, k - width)
            columns = first[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
            cell = index[:, None], columns
            rows = _position(problem.Y, problem.batch, start + index)[:, None]
            part = part.replace(Y=_flatten(problem.Y, problem.batch)[rows, :, columns].mT)

        def gather(pair: Any) -> Any:
            if whole:
                return pair
            return (
                jax.tree.map(lambda a: a if count == 1 else a[index], pair[0]),
                jax.tree.map(lambda a: a[cell], pair[1]),
            )

        new: Any = _spread(function(part, gather((designs, targets)), gather(given)), (size,))
        if not whole:
            new = (
                jax.tree.map(lambda a, values: a.at[index].set(values), designs, new[0]),
                jax.tree.map(lambda a, values: a.at[cell].set(values), targets, new[1]),
            )
        # Unless XLA sees that a loop runs once at most, it moves the work out and always does it.
        return left - size if size < units else jnp.zeros_like(left), new

    _, state = lax.while_loop(lambda carry: carry[0] > 0, step, (total, state))
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), state)


def _flagged_first(flags: Array) -> Array:
    """The positions of `flags` that are set, in order, and then zeros."""
    place = jnp.where(flags, flags.cumsum(dtype=jnp.int32) - 1, len(flags))
    positions = jnp.arange(len(flags), dtype=jnp.int32)
    return jnp.zeros_like(positions).at[place].set(positions, mode="drop")


def map_blocks(function: Callable[[Problem], T], problem: Problem) -> T:
    """`function(problem)`, a tile of problems and a block of targets at a time."""
    batch, k, width = problem.batch, problem.Y.shape[-1], _target_block(problem)
    if k == width:
        return map_problems(function, problem)
    designs, targets = jax.eval_shape(  # type: ignore[misc]
        lambda whole: _spread(function(whole.replace(Y=whole.Y[..., :width])), batch), problem
    )
    blank: Any = (
        jax.tree.map(jnp.zeros_like, designs),
        jax.tree.map(
            lambda a: jnp.zeros((*batch, k, *a.shape[len(batch) + 1 :]), a.dtype), targets
        ),
    )
    everything = jnp.ones((*batch, k), bool)
    return repair(lambda part, *_: function(part), problem, blank, everything, share=1)  # type: ignore[arg-type,return-value]
