"""Take some problems from arrays that lead with a batch's axes, each of its length or 1."""

import math
from collections.abc import Callable

import numpy as np
lazy import jax.numpy as jnp
lazy from jax import lax

from .._kernels import trees
from .._kernels.arrays import Array, is_jax, namespace
from .buffers import aligned_empty
from .runner import Selection, Span


def flatten(leaf: Array, batch: tuple[int, ...]) -> Array:
    return leaf.reshape(math.prod(leaf.shape[: len(batch)]), *leaf.shape[len(batch) :])


def unflatten[T](tree: T, batch: tuple[int, ...]) -> T:
    return trees.map(lambda a: a.reshape(batch + a.shape[1:]), tree)


def spread[T](tree: T, batch: tuple[int, ...]) -> T:
    """`tree`, with every array broadcast to the whole batch."""

    def whole(a: Array) -> Array:
        if a.shape[: len(batch)] == batch:
            return a
        return namespace(a).broadcast_to(a, batch + a.shape[len(batch) :])

    return trees.map(whole, tree)


def pick[T](tree: T, batch: tuple[int, ...], selection: Selection) -> T:
    """The selected problems, on one axis. What all the problems share keeps a length of 1."""
    is_traced = isinstance(selection, Span) or is_jax(selection)
    take: Callable[..., Array] = _pick_traced if is_traced else _pick_host

    def pick_leaf(leaf: Array) -> Array:
        is_shared = math.prod(leaf.shape[: len(batch)]) == 1
        return flatten(leaf, batch) if is_shared else take(leaf, batch, selection)

    return trees.map(pick_leaf, tree)


def _pick_traced(leaf: Array, batch: tuple[int, ...], selection: Span | Array) -> Array:
    own, flat = leaf.shape[: len(batch)], jnp.asarray(flatten(leaf, batch))
    if isinstance(selection, Span):
        if own == batch:
            return lax.dynamic_slice_in_dim(flat, selection.start, selection.size)
        index: Array = selection.start + jnp.arange(selection.size, dtype=selection.start.dtype)
    else:
        index = selection
    if own != batch:
        index = _own_positions(index, batch, own)
    return flat.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _own_positions(positions: Array, batch: tuple[int, ...], own: tuple[int, ...]) -> Array:
    """Positions in a flattened batch, as those in an array that is shared along some axes."""
    found = jnp.zeros_like(positions)
    for axis, length in enumerate(own):
        if length != 1:
            place = positions // math.prod(batch[axis + 1 :]) % length
            found = found * length + place
    return found


def _pick_host(leaf: np.ndarray, batch: tuple[int, ...], selection: slice | np.ndarray) -> Array:
    own = leaf.shape[: len(batch)]
    if not isinstance(selection, slice) and len(selection) == 1:  # One problem may be large.
        selection = slice(selection[0], selection[0] + 1)
    # Otherwise flattening would copy the whole array.
    if own == batch and (max(batch) == math.prod(batch) or leaf.flags.c_contiguous):
        return flatten(leaf, batch)[selection]
    if isinstance(selection, slice):
        return _consecutive(spread(leaf, batch), batch, selection.start, selection.stop)
    places = np.unravel_index(selection, batch)
    return leaf[tuple(place if size > 1 else 0 for place, size in zip(places, own, strict=True))]


def _consecutive(leaf: np.ndarray, batch: tuple[int, ...], start: int, stop: int) -> np.ndarray:
    """Problems of a batch that cannot be flattened, copied a box of them at a time."""
    if stop == start + 1:
        return leaf[(*np.unravel_index(start, batch), None)]
    found, at = aligned_empty((stop - start, *leaf.shape[len(batch) :]), leaf.dtype), start
    steps = [math.prod(batch[axis + 1 :]) for axis in range(len(batch))]
    while at < stop:
        axis, step = next((i, n) for i, n in enumerate(steps) if at % n == 0 and at + n <= stop)
        *outer, first = map(int, np.unravel_index(at, batch)[: axis + 1])
        box = leaf[tuple(outer)][first : first + (stop - at) // step]
        end = at + len(box) * step
        found[at - start : end - start].reshape(box.shape)[...], at = box, end
    return found
