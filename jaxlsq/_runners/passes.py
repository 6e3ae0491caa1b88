"""Run a pass over the rows in blocks, and merge what the blocks give.

Short blocks keep the rounding error of a sum from growing with the number of rows. The blocks of
one tile of rows go through the pass together, as one more batch axis.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from .._kernels import trees
from .._kernels.arrays import Array, is_jax, namespace, only
from .._kernels.doubled import Doubled
from .._kernels.platforms import tuning
from .._kernels.reductions import add_blocks
from .._stages.rows import Rows
from .threads import in_threads


def add_up[T](parts: T) -> T:
    """The merge of a pass whose results add."""
    return trees.map(add_blocks, parts)


def merge_rows[T](
    function: Callable[..., T], merge: Callable[[T], T], rows: Rows, *constants: Any, block: int
) -> T:
    """`function(rows, *constants)` on blocks of at most `block` rows, merged along a first axis.

    `constants` have the batch's leading axes.
    """
    if rows.X.shape[-2] <= block:
        return function(rows, *constants)
    if rows.X.shape[-2] > np.iinfo(np.int32).max:
        function = functools.partial(_with_long_counts, function)
    visit, firsts = _tiles(function, merge, rows, constants, block)
    p, k = rows.X.shape[-1], rows.Y.shape[-1]
    each = math.prod(rows.batch) * (p + 1) * (p + k) * rows.dtype.itemsize
    most = max(tuning(rows.X).stacked_bytes // each, 2)
    if len(firsts) == 1:
        return visit(firsts[0])
    if not is_jax(rows.X):
        return merge_tiles(visit, merge, list(firsts), most, p)
    if len(firsts) <= most or merge is not add_up:
        return merge(lax.map(visit, firsts))
    return _running_sum(jax.jit(visit), firsts)


def merge_tiles[T](
    visit: Callable[[Any], T], merge: Callable[[T], T], tiles: list[Any], most: int, columns: int
) -> T:
    """On the host, the merged results of `tiles`, with at `most` so many stacked at once."""
    # Not a closure: one that calls itself would hold the rows until a garbage collection.
    if len(tiles) == 1:
        return visit(tiles[0])
    if len(tiles) <= most:
        return merge(_stack(in_threads(visit, tiles, columns=columns)))
    halves = tiles[: (len(tiles) + 1) // 2], tiles[(len(tiles) + 1) // 2 :]
    return merge(_stack([merge_tiles(visit, merge, half, most, columns) for half in halves]))


def _with_long_counts[T](function: Callable[..., T], *arguments: Any) -> T:
    return trees.map(lambda a: a.astype(int) if a.dtype == np.int32 else a, function(*arguments))


def _running_sum[T](visit: Callable[[Any], T], firsts: np.ndarray) -> T:
    """The sum of results too large to keep, in doubled precision."""

    def add(sums: list[Doubled], first: Array) -> tuple[list[Doubled], None]:
        return list(
            map(Doubled.plus, sums, map(Doubled.of, trees.leaves(visit(first))), strict=True)
        ), None

    shapes = jax.eval_shape(visit, firsts[0])
    zeros = [Doubled.of(jnp.zeros(a.shape, a.dtype)) for a in trees.leaves(shapes)]
    return trees.with_leaves(shapes, map(Doubled.rounded, lax.scan(add, zeros, firsts)[0]))


def _tiles[T](
    function: Callable[..., T], merge: Callable[[T], T], rows: Rows, constants: Any, block: int
) -> tuple[Callable[[Any], T], np.ndarray]:
    """What gives the merged result of the tile that begins at a row, and where the tiles begin."""
    xp, n, axis = namespace(rows.X), rows.X.shape[-2], rows.X.ndim - 2
    tiles = math.ceil(math.prod(rows.batch) * n * rows.row_bytes / tuning(rows.X).tile_bytes)
    tiles = min(tiles, math.ceil(n / block))
    blocks = math.ceil(n / tiles / block)
    if tiles == 1:  # A few more blocks may leave no rows over.
        blocks = next((count for count in range(blocks, 2 * blocks) if n % count == 0), blocks)
    height = math.ceil(n / tiles / blocks)
    size, before = blocks * height, (slice(None),) * axis
    rows, n = rows.padded(size), max(n, size)
    constants = trees.map(lambda c: c[(*before, None)], constants)

    def in_blocks(a: Array) -> Array:
        return a.reshape(*a.shape[:axis], blocks, height, *a.shape[axis + 1 :])

    def visit(first: Any) -> T:
        start = xp.minimum(first, n - size)

        def cut(a: Array) -> Array:
            if xp is np:
                return in_blocks(a[(*before, slice(start, start + size))])
            return in_blocks(lax.dynamic_slice_in_dim(a, start, size, axis))

        tile = trees.map(cut, rows)
        w = tile.weights
        # The last tile goes back over rows that have been counted.
        if first > start if xp is np else n % size:
            fresh = in_blocks((start + xp.arange(size) >= first)[(None,) * axis])
            w = fresh.astype(rows.dtype) if w is None else only(fresh, w, 0)
        results = function(tile.replace(weights=w), *constants)
        return merge(trees.map(lambda a: xp.moveaxis(a, axis, 0), results))

    return visit, np.arange(
        0, n, size, dtype=int if xp is np else jax.dtypes.canonicalize_dtype(int)
    )


def _stack[T](parts: list[T]) -> T:
    return trees.map(lambda *arrays: np.stack(np.broadcast_arrays(*arrays)), *parts)


def map_stacked[T](function: Callable[[Any], T], items: Any) -> T:
    """`lax.map`: `function` of each entry along the first axis of `items`, with stacked results."""
    leaves = trees.leaves(items)
    if is_jax(*leaves) and len(leaves[0]) > 1:
        return lax.map(jax.checkpoint(function), items)
    entries = [
        trees.with_leaves(items, [leaf[i] for leaf in leaves]) for i in range(len(leaves[0]))
    ]
    if len(entries) == 1:
        return trees.map(lambda a: a[None], function(entries[0]))
    return _stack(in_threads(function, entries))
