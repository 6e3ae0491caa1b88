"""Batches whose length is a symbol, as under `jax.export`.

Kernels and tiles are chosen by size, and a symbol has none. So such an axis is hidden by `vmap`,
and where the solvers would take it back into their batch, they are given tiles of a fixed size.
"""

import math
from collections.abc import Callable
from typing import Any

lazy import jax
lazy import jax.numpy as jnp

from .._kernels import sizes, trees
from .._kernels.arrays import Array, is_symbolic
from .._kernels.platforms import device_tuning
from .._kernels.settling import update
from .picking import unflatten
from .runner import TracedSource, Work
from .traced import blank_like


def with_symbols_mapped[T](function: Callable[[Any], T], source: TracedSource) -> T:
    """`function(source)`, which sees a length of 1 on each axis that has a symbol."""
    axis = next((i for i, length in enumerate(source.batch) if is_symbolic(length)), None)
    if axis is None:
        return function(source)
    leaves = trees.leaves(source)
    axes = [axis if is_symbolic(a.shape[axis]) else None for a in leaves]

    def one(*own: Array) -> T:
        own = tuple(
            a if at is None else jnp.expand_dims(a, at) for a, at in zip(own, axes, strict=True)
        )
        results = with_symbols_mapped(function, trees.with_leaves(source, own))
        return trees.map(lambda a: a.squeeze(axis), results)

    return jax.vmap(one, tuple(axes), axis)(*leaves)


def in_fixed_tiles[T](function: Callable[[Any], T], source: TracedSource) -> T:
    """`function(source)`, a tile at a time if the number of problems is a symbol."""
    batch, count = source.batch, math.prod(source.batch)
    if not is_symbolic(count):
        return function(source)
    room = sizes.SYMBOLIC_TILES * device_tuning().small_tile_bytes
    size = max(room // max(source.problem_bytes(Work(1)), 1), 1)

    @jax.jit  # So that it is traced once, for its shapes and for the loop.
    def visit(index: Array) -> T:
        return function(source.part(index))

    blank = blank_like(jax.eval_shape(visit, jnp.zeros(size, jnp.int32)), count)
    return unflatten(update(visit, blank, jnp.ones(count, bool), size), batch)
