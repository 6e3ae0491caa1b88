"""Iterate on a batch of problems that need different numbers of steps."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from . import sizes, trees
from .arrays import Array, choose, is_jax, namespace
from .loops import varying_like, while_loop


class Unsettled(Protocol):
    @property
    def going(self) -> Array:
        """`[...]`: which problems need another step."""


def settle[S: Unsettled, G](step: Callable[[G, S], S], given: G, state: S, *, columns: int) -> S:
    """Repeat `step(given, state)` for each problem until it is no longer `going`.

    All arrays lead with the axes of `going`, each of its length or 1. The problems have so many
    `columns`. NumPy goes on with the unsettled ones alone, and JAX masks the others.
    """
    batch, xp = state.going.shape, namespace(*trees.leaves((given, state)))
    state = trees.map(lambda a: xp.broadcast_to(a, batch + a.shape[len(batch) :]), state)
    if not is_jax(state.going):
        return _settle_on_host(step, given, state, columns)

    def masked(old: S) -> S:
        return trees.map(lambda new, kept: choose(old.going, new, kept), step(given, old), old)

    return while_loop(lambda state: state.going.any(), masked, varying_like(state, given))


def _settle_on_host[S: Unsettled, G](
    step: Callable[[G, S], S], given: G, state: S, columns: int
) -> S:
    """The batch becomes one axis, and for many small problems the last in memory."""
    batch, count = state.going.shape, state.going.size
    is_across = columns <= sizes.CPU.across_columns and count >= sizes.ACROSS_BATCH

    def flat(a: np.ndarray) -> np.ndarray:
        core = a.shape[len(batch) :]
        if math.prod(a.shape[: len(batch)]) == 1:
            return a.reshape(1, *core)
        a = np.broadcast_to(a, batch + core).reshape(count, *core)
        return np.asfortranarray(a) if is_across else a

    def pick(tree: Any, index: np.ndarray) -> Any:
        def some(a: np.ndarray) -> np.ndarray:
            if len(a) == 1:
                return a
            return a.T.take(index, -1, mode="clip").T if is_across else a[index]

        return trees.map(some, tree)

    def joined(*parts: np.ndarray) -> np.ndarray:
        whole = [
            a if len(a) == len(index) else a.repeat(len(index), 0)
            for a, index in zip(parts, places, strict=True)
        ]
        return np.concatenate([a.T for a in whole], -1).T if is_across else np.concatenate(whole)

    given, state = trees.map(flat, (given, state))
    index, settled, places = np.arange(count), [], []
    while left := np.count_nonzero(state.going):
        if left < len(index):
            done, going = np.flatnonzero(~state.going), np.flatnonzero(state.going)
            settled.append(pick(state, done))
            places.append(index[done])
            (given, state), index = pick((given, state), going), index[going]
        state = step(given, state)
    places.append(index)
    position = np.empty(count, np.intp)
    position[np.concatenate(places)] = np.arange(count)
    state = trees.map(joined, *settled, state)
    state = pick(state, position) if settled else state
    return trees.map(lambda a: a.reshape(batch + a.shape[1:]), state)
