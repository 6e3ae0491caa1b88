"""Targets that share a design: solve it once for all of them, but take few at a time through QR."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, namespace, pad
from .._runners.runner import Runner, Step, Work
from .._sources.dense import Dense
from .._sources.slabs import Slabs, as_targets, has_large_y, shared_axes, shared_batch_axes
from .._stages.solved import Factor, Solved


def each_design_once[T](solve: Callable[[Dense], T], source: Dense) -> T:
    """`solve(source)`, with every batch axis made either one of designs or more targets.

    The arrays that `solve` gives lead with the batch and an axis of targets, which has length 1
    where they share the array.
    """
    batch, designs, k = source.batch, source.design_batch, source.targets
    axes = len(batch)
    if source.has_targets_apart:
        return without_targets(each_design_once(solve, source.targets_apart()), axes + 1)
    if designs == batch:
        return solve(source)

    xp, shared = namespace(source.rows.Y), shared_batch_axes(source)
    targets = [batch[axis] for axis in shared] + [k]

    def unfold(a: Array) -> Array:
        if a.shape[axes] == 1:
            return a
        kept = [size for axis, size in enumerate(designs) if axis not in shared]
        a = a.reshape(*kept, *targets, *a.shape[axes + 1 :])
        return xp.moveaxis(a, range(len(kept), axes), shared)

    return trees.map(unfold, solve(as_targets(source)))


def in_slabs(run: Runner, solve: Callable[[Runner], Solved], work: Work) -> Solved:
    """`solve(run)`, a slab at a time if it has so many targets that a copy would be large."""
    if not (has_large_y(run.source) or run.source.has_paths):
        return solve(run)
    if run.source.in_place and shared_batch_axes(run.source):  # JAX would copy the reordered Y.
        run = run.over(run.source.replace(in_place=False))
    if (slabs := Slabs.of(run.source)) is None:
        return solve(run)
    xp, axis, width = namespace(run.source.rows.Y), slabs.axis, slabs.width
    is_shared = axis in shared_axes(run.source)

    def step(part: Runner, repeated: Array) -> tuple[Factor | None, Solved]:
        solved, factor = part.read(in_slabs(part, solve, work)), None
        if is_shared:
            dropped: Any = None
            solved, factor = solved._replace(factor=dropped), solved.factor
        # What the slab before has solved is left out, so that the results join up.
        index = xp.arange(width, dtype=np.int32) + repeated[0]
        own = trees.map(lambda a: xp.moveaxis(a, axis, 0).take(index, 0, mode="clip"), solved)
        return trees.map(lambda a: a[None], (factor, own))

    def joined(a: Array) -> Array:
        return xp.moveaxis(a.reshape(len(a) * width, *a.shape[2:])[: slabs.length], 0, axis)

    repeated = (np.arange(0, slabs.length, width) - slabs.starts).astype(np.int32)
    factor, own = run.over(slabs).map(step, repeated, work=work)
    own = trees.map(joined, own)
    return own._replace(factor=trees.map(lambda a: a[0], factor)) if is_shared else own


def without_targets[T](tree: T, axis: int) -> T:
    """Results for one target, without that `axis`."""
    index = (*[slice(None)] * axis, 0)
    return trees.map(lambda a: a[index], tree)


def map_blocks[T](run: Runner, step: Step[T], work: Work) -> T:
    """`run.map`, a block of targets at a time."""
    source = run.source
    if _fits_one_block(source):
        return run.map(step, work=work)
    results = run.over(_in_blocks(source)).map(step, work=work)
    return _joined(results, source, None)


def repair[T](run: Runner, flags: Array, step: Step[T], state: T, work: Work) -> T:
    """`run.where`, for `flags` `[..., k]`, and only for the blocks of targets that hold one."""
    if _fits_one_block(run.source):
        return run.where(flags.any(-1), step, state, work=work)
    redo = functools.partial(_redo_blocks, step, work)
    return run.where(flags.any(-1), redo, state, flags, state, work=work)


def _redo_blocks[T](step: Step[T], work: Work, run: Runner, flags: Array, state: T) -> T:
    source = run.source
    flags, state = trees.map(lambda a: _split(a, source), (flags, state))
    flags = flags.any(-1)
    state = run.over(_in_blocks(source)).where(flags, step, state, work=work)
    return _joined(state, source, flags.argmax(-1))


def _fits_one_block(source: object) -> bool:
    if not isinstance(source, Dense):  # A triangle has few rows, however many its targets.
        return True
    return source.targets <= sizes.TARGET_BLOCK or source.targets <= source.features


def _shape(source: Dense) -> tuple[int, int]:
    """Blocks, and targets in each. With as many as columns, factoring again costs a constant."""
    blocks = math.ceil(source.targets / max(sizes.TARGET_BLOCK, source.features))
    return blocks, math.ceil(source.targets / blocks)


def _in_blocks(source: Dense) -> Dense:
    (blocks, width), Y = _shape(source), source.rows.Y
    Y = pad(Y, -1, after=blocks * width - source.targets)
    return source.with_batch_axis(Y.reshape(*Y.shape[:-1], blocks, width).swapaxes(-3, -2))


def _split(a: Array, source: Dense) -> Array:
    """An array `[..., k, ...]` as `[..., blocks, width, ...]`, where a shared one has width 1."""
    (blocks, width), axis = _shape(source), len(source.batch)
    if a.shape[axis] == 1:
        return a[(*[slice(None)] * axis, None)]
    a = pad(a, axis, after=blocks * width - source.targets)
    return a.reshape(*a.shape[:axis], blocks, width, *a.shape[axis + 1 :])


def _joined[T](tree: T, source: Dense, leading: Array | None) -> T:
    """Undo `_split`. What targets share comes from the `leading` block, or else the first."""
    axis = len(source.batch)
    before = (slice(None),) * axis

    def join(a: Array) -> Array:
        if a.shape[axis + 1] > 1:
            flat = a.reshape(
                *a.shape[:axis], math.prod(a.shape[axis : axis + 2]), *a.shape[axis + 2 :]
            )
            return flat[(*before, slice(source.targets))]
        if leading is not None:
            index = leading[(..., *[None] * (a.ndim - axis))]
            a = namespace(a).take_along_axis(a, index, axis)
        return a[(*before, 0)]

    return trees.map(join, tree)
