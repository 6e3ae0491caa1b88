"""Work on the problems of a batch that still need it, at a cost that follows their number."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from . import sizes, trees
from .arrays import Array, choose, is_jax, namespace
from .loops import if_any, varying_like, while_loop
from .platforms import device_tuning
from .products import is_stored_across, stored_across, suits_across


class Unsettled(Protocol):
    @property
    def going(self) -> Array:
        """`[...]`: which problems need another step."""


def settle[S: Unsettled, G](step: Callable[[G, S], S], given: G, state: S, *, columns: int) -> S:
    """Repeat `step(given, state)` for each problem until it is no longer `going`.

    All arrays lead with the axes of `going`, each of its length or 1. The step sees them with one
    such axis. The problems have so many `columns`.
    """
    batch, xp = state.going.shape, namespace(*trees.leaves((given, state)))
    count = math.prod(batch)
    is_across = xp is np and suits_across(count, columns)

    def whole(a: Array) -> Array:
        core = a.shape[len(batch) :]
        a = a if a.shape[: len(batch)] == batch else xp.broadcast_to(a, batch + core)
        return np.asfortranarray(a.reshape(count, *core)) if is_across else a.reshape(count, *core)

    def flat(a: Array) -> Array:
        is_shared = math.prod(a.shape[: len(batch)]) == 1
        return a.reshape(1, *a.shape[len(batch) :]) if is_shared else whole(a)

    given, state = trees.map(flat, given), trees.map(whole, state)
    if xp is np:
        state = _settle_on_host(step, given, state, is_across)
    else:
        state = _settle_in_trace(step, given, varying_like(state, given))
    return trees.map(lambda a: a.reshape(batch + a.shape[1:]), state)


def _settle_on_host[S: Unsettled, G](
    step: Callable[[G, S], S], given: G, state: S, is_across: bool
) -> S:
    """Problems leave the batch as they settle, and are put back in order at the end."""
    count = len(state.going)
    index, settled, places = np.arange(count), [], []
    while left := np.count_nonzero(state.going):
        if left < len(index):
            done, going = np.flatnonzero(~state.going), np.flatnonzero(state.going)
            settled.append(_pick(state, done, is_across))
            places.append(index[done])
            (given, state), index = _pick((given, state), going, is_across), index[going]
        state = step(given, state)
    places.append(index)

    def joined(*parts: np.ndarray) -> np.ndarray:
        pairs = zip(parts, map(len, places), strict=True)
        each = [a if len(a) == size else a.repeat(size, 0) for a, size in pairs]
        if len(each) == 1:
            return each[0]
        return np.concatenate([a.T for a in each], -1).T if is_across else np.concatenate(each)

    state = trees.map(joined, *settled, state)
    if not settled:
        return state
    position = np.empty(count, np.intp)
    position[np.concatenate(places)] = np.arange(count)
    return _pick(state, position, is_across)


def _settle_in_trace[S: Unsettled, G](step: Callable[[G, S], S], given: G, state: S) -> S:
    count = len(state.going)
    share = max(sizes.SETTLING_SHARE, device_tuning().least_share)
    size = max(math.ceil(count * share), sizes.LEAST_SETTLED)

    def masked(old: S) -> S:
        return trees.map(lambda new, kept: choose(old.going, new, kept), step(given, old), old)

    def gathered(old: S) -> S:
        return update(lambda index: step(*_pick((given, old), index, False)), old, old.going, size)

    return while_loop(lambda state: state.going.any(), gathered if size < count else masked, state)


def _pick[T](tree: T, index: Array, is_across: bool) -> T:
    """Some problems. What they all share has a length of 1, and keeps it."""

    def some(a: Array) -> Array:
        if len(a) == 1:
            return a
        if is_jax(a, index):
            return (
                jnp.asarray(a).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            )
        return a.T.take(index, -1, mode="clip").T if is_across else a[index]

    return trees.map(some, tree)


def update[T](function: Callable[[Array], T], state: T, flags: Array, size: int) -> T:
    """Replace the flagged entries of `state` by `function(index)`, `size` of them at a time."""
    total = flags.sum(dtype=jnp.int32)

    def step(carry: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
        done, queue, state = carry
        # The first trip makes the queue, so that with no flags there is one decision to wait for.
        queue = if_any(done == 0, lambda: _flagged_first(flags), lambda: queue)
        # A short last tile repeats an entry, and writes the same result again.
        index = queue[jnp.minimum(done + jnp.arange(size, dtype=jnp.int32), total - 1)]

        def put(whole: jax.Array, part: Array) -> Array:
            part = jnp.broadcast_to(part, (size, *part.shape[1:]))
            return whole.at[index].set(part, mode="promise_in_bounds", wrap_negative_indices=False)

        return done + size, queue, trees.map(put, state, function(index))

    start = jnp.int32(0), jnp.zeros(flags.shape, jnp.int32), state
    start = varying_like(start, flags)
    return while_loop(lambda carry: carry[0] < total, step, start)[2]


def _flagged_first(flags: Array) -> Array:
    """The positions of `flags` that are set, in order, and then zeros."""
    place = jnp.where(flags, flags.cumsum(dtype=jnp.int32) - 1, flags.size)
    positions = jnp.arange(flags.size, dtype=jnp.int32)
    return jnp.zeros_like(positions).at[place].set(positions, mode="drop")


def for_each_mask[G, T](function: Callable[[G, Array], T], given: G, masks: Array) -> T:
    """`function(given, masks)` for masks `[problems, p]`.

    If the problems share all that is `given`, and outnumber the possible masks, it is tabulated.
    """
    count, p = masks.shape
    if 2**p >= count or any(len(a) > 1 for a in trees.leaves(given)):
        return function(given, masks)
    bits = 1 << np.arange(p, dtype=np.int32)[None]
    every = stored_across(namespace(masks).asarray(np.arange(2**p)[:, None] & bits > 0))
    code = (masks * bits).sum(-1, dtype=np.int32)
    return _pick(function(given, every), code, is_stored_across(masks))
