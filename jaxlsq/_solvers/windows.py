"""The sums of every window of a table, in a constant time each and without a subtraction.

Rows are cut into blocks such that a window is a prefix of its own block and a suffix of the one
before. At each step one row enters the prefix and one is about to leave the suffix, so a window's
sums are those of the rows that have entered since its block began, plus those of the rows that will
leave before its block ends: one scan forwards and one backwards.

The scans run in many short lanes side by side. A first pass finds what each lane is handed by its
neighbours, so that tiles of lanes are independent, and no running sum is long.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._kernels.products import nonzero
from .problem import Problem
from .scaling import finite
from .sums import Rows, Sums, columns_at, count, fade, multiply

# Steps in a lane: a longer lane has less to hand on, but leaves fewer side by side in the cache.
LANE = 32
# If so many of the longest block fit in a tile, padding to keep blocks whole wastes little.
BLOCKS_IN_TILE = 4


class Decay(NamedTuple):
    """What weights are multiplied by, for each step."""

    step: Array  # since the step before
    leaving: Array | None  # from the time of the row that leaves to that of the block's first row
    block: Array | None  # from then until this step


class Steps(NamedTuple):
    """Arrays `[tiles, lanes, LANE]`, or one tile of them. The row −1 is none."""

    enter: Array  # the row that enters, whose window this step gives
    leave: Array | None  # the oldest row of the suffix; None if no row ever leaves
    head: Array  # whether a block begins
    anchor: Array  # the row that the block's sums are taken about
    decay: Decay | None


class Handover(NamedTuple):
    """The sums `[tiles, count, lanes]` that enter each lane from either end."""

    prefix: Sums
    suffix: Array | None


def hand_over(table: Problem, steps: Steps, rounds: int) -> Handover:
    """The first pass. No block may span more than `2**rounds` lanes."""
    moving = table.intercept and steps.leave is None
    tiles = len(steps.enter)

    def by_lane(a: Array) -> Array:
        return jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1)

    def by_tile(a: Array) -> Array:
        return jnp.moveaxis(a.reshape(len(a), tiles, -1), 1, 0)

    whole = ~steps.head.any(-1).ravel()
    totals = lax.map(jax.checkpoint(lambda tile: _prefix_total(table, tile, moving)), steps)
    decay = None if steps.decay is None else steps.decay.step.prod(-1).ravel()
    prefix = _accumulate(jax.tree.map(by_lane, totals), whole, decay, rounds, moving)
    if steps.leave is None:
        return Handover(jax.tree.map(by_tile, prefix), None)
    totals = lax.map(jax.checkpoint(lambda tile: _suffix_total(table, tile)), steps)
    backwards = jax.tree.map(lambda a: by_lane(a)[:, ::-1], totals)
    suffix = _accumulate(backwards, whole[::-1], None, rounds, False).totals[:, ::-1]
    return Handover(jax.tree.map(by_tile, prefix), by_tile(suffix))


def _anchors(table: Problem, index: Array) -> Array:
    z = finite(lax.stop_gradient(columns_at(table, index)))
    return z if table.intercept else jnp.zeros_like(z)


def _before_head(head: Array) -> Array:
    """Whether each step `[lanes, LANE]` comes before the first head of its lane."""
    position = jnp.arange(LANE, dtype=jnp.int32)[None]
    return position < jnp.where(head, position, LANE).min(-1, keepdims=True)


def _from_last_head(head: Array) -> Array:
    """Whether no head follows each step `[lanes, LANE]` in its lane."""
    position = jnp.arange(LANE, dtype=jnp.int32)[None]
    return position >= jnp.where(head, position, 0).max(-1, keepdims=True)


def _prefix_total(table: Problem, tile: Steps, moving: bool) -> Sums:
    """The sums of the rows that enter each lane from its last head on."""
    rows = Rows.at(table, jnp.where(_from_last_head(tile.head), tile.enter, -1))
    if tile.decay is not None:
        later = jnp.pad(tile.decay.step[:, 1:], ((0, 0), (0, 1)), constant_values=1)
        rows = rows._replace(w=rows.w * lax.cumprod(later, 1, reverse=True))
    anchor = _mean(lax.stop_gradient(rows)) if moving else _anchors(table, tile.anchor[:, -1])
    return rows.sum(anchor)


def _suffix_total(table: Problem, tile: Steps) -> Sums:
    """The sums of the rows that leave each lane before its first head."""
    return _leaving(table, tile, _before_head(tile.head)).sum(_anchors(table, tile.anchor[:, 0]))


def _leaving(table: Problem, tile: Steps, kept: Array | bool = True) -> Rows:
    assert tile.leave is not None
    rows = Rows.at(table, jnp.where(kept, tile.leave, -1))
    decay = None if tile.decay is None else tile.decay.leaving
    return rows if decay is None else rows._replace(w=rows.w * decay)


def _mean(rows: Rows) -> Array:
    """Each lane's weighted mean, exact for a constant column."""
    heaviest = jnp.take_along_axis(rows.z, rows.w.argmax(-1)[None, :, None], -1)
    share = rows.w / nonzero(rows.w.sum(-1, keepdims=True))
    return heaviest[..., 0] + (share[None] * (rows.z - heaviest)).sum(-1)


def _accumulate(sums: Sums, whole: Array, decay: Array | None, rounds: int, moving: bool) -> Sums:
    """For each lane, the sums of those before it, back to the first that is not `whole`.

    Where anchors are not `moving`, lanes of one block share theirs.
    """
    State = tuple[Sums, Array, Array | None]

    def earlier(a: Array, distance: Array | int) -> Array:
        return jnp.roll(a, distance, -1)

    def double(state: State, distance: Array) -> tuple[State, None]:
        own, whole, decay = state
        far, far_whole, far_decay = jax.tree.map(lambda a: earlier(a, distance), state)
        reached = whole & (jnp.arange(len(whole), dtype=jnp.int32) >= distance)
        far = far._replace(totals=jnp.where(reached[None], fade(far.totals, decay), 0))
        own = far.plus(own) if moving else own._replace(totals=far.totals + own.totals)
        return (own, reached & far_whole, None if decay is None else decay * far_decay), None

    distances = 1 << jnp.arange(rounds, dtype=jnp.int32)
    (sums, _, _), _ = lax.scan(double, (sums, whole, decay), distances)
    # The first step of all is a head, so what rolls round to the first lane is never used.
    handed = jax.tree.map(lambda a: earlier(a, 1), sums)
    return handed._replace(totals=handed.totals.at[:, 0].set(0))


def window_sums(table: Problem, tile: Steps, handed: Handover | None) -> Sums:
    """The sums `[count, LANE, lanes]` of the window at each step of one tile.

    A tile of whole blocks, in which rows leave and nothing decays, needs no first pass: what its
    lanes hand on is what their scans end with.
    """
    early, late = _before_head(tile.head).T, _from_last_head(tile.head).T
    tile = jax.tree.map(jnp.transpose, tile)
    anchor, alone = _anchors(table, tile.anchor), handed is None
    if handed is None:
        nothing = jnp.zeros((count(len(anchor) - 1), anchor.shape[-1]), anchor.dtype)
        handed = Handover(Sums(nothing, anchor[:, 0]), nothing)
    prefix = handed.prefix
    if table.intercept and tile.leave is None:
        # A window that never ends would leave its first row far behind, so it follows its mean.
        follows = early & (prefix.weight > 0)[None]
        anchor = jnp.where(follows[None], prefix.anchor[:, None], anchor)
        prefix = prefix.about(anchor[:, 0])

    def at(step: Array, *arrays: Any) -> Any:
        return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, step, -2, False), arrays)

    def backwards(state: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], None]:
        total, windows = state
        factors, head, decay = at(step, leaving, tile.head, tile.decay and tile.decay.block)
        total += multiply(factors)
        windows = lax.dynamic_update_index_in_dim(windows, fade(total, decay), step, 1)
        return (jnp.where(head[None], 0, total), windows), None

    def forwards(state: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], None]:
        total, windows = state
        factors, head, decay = at(step, entering, tile.head, tile.decay and tile.decay.step)
        total = jnp.where(head[None], 0, fade(total, decay)) + multiply(factors)
        both = total if handed.suffix is None else total + at(step, windows)[0]
        return (total, lax.dynamic_update_index_in_dim(windows, both, step, 1)), None

    steps = jnp.arange(LANE, dtype=jnp.int32)
    windows = jnp.zeros((len(prefix.totals), *tile.head.shape), anchor.dtype)
    if handed.suffix is not None:
        leaving = _leaving(table, tile).factors(anchor)
        (left, windows), _ = lax.scan(backwards, (handed.suffix, windows), steps, reverse=True)
    entering = Rows.at(table, tile.enter).factors(anchor)
    (entered, windows), _ = lax.scan(forwards, (prefix.totals, windows), steps)
    if alone:
        whole, rounds = early[-1], (anchor.shape[-1] // BLOCKS_IN_TILE + 1).bit_length()
        before = _accumulate(Sums(entered, prefix.anchor), whole, None, rounds, False).totals
        after = _accumulate(Sums(left[:, ::-1], prefix.anchor), whole[::-1], None, rounds, False)
        windows += jnp.where(early[None], before[:, None], 0)
        windows += jnp.where(late[None], after.totals[:, None, ::-1], 0)
    return Sums(windows, anchor)
