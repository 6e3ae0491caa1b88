"""The sums of every window of a table, in a constant time each and without a subtraction.

Rows are cut into blocks such that a window is a prefix of its own block and a suffix of the one
before. At each step one row enters the prefix and one is about to leave the suffix, so a window's
sums are those of the rows that have entered since its block began, plus those of the rows that will
leave before its block ends: one scan forwards and one backwards.

The scans run in many short lanes side by side. A first pass finds what each lane is handed by its
neighbours, so that tiles of lanes are independent, and no running sum is long.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._kernels.products import nonzero
from .problem import Problem
from .sums import Rows, Sums, fade, multiply

# Steps in a lane: a longer lane has less to hand on, but leaves fewer side by side in the cache.
LANE = 32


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
    """The sums `[count, lanes]` that enter each lane from either end, with tiles on a first axis."""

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
    z = lax.stop_gradient(Rows.at(table, index).z)
    return z if table.intercept else jnp.zeros_like(z)


def _only(rows: Array, kept: Array) -> Array:
    return jnp.where(kept, rows, -1)


def _first_head(head: Array) -> Array:
    """Whether each step of a lane `[LANE, lanes]` comes before the first head in it."""
    position = jnp.arange(LANE, dtype=jnp.int32)[:, None]
    return position < jnp.where(head, position, LANE).min(0, keepdims=True)


def _prefix_total(table: Problem, tile: Steps, moving: bool) -> Sums:
    """The sums of the rows that enter each lane from its last head on."""
    tile = jax.tree.map(jnp.transpose, tile)
    kept = jnp.pad(_first_head(tile.head[::-1])[::-1][1:], ((0, 1), (0, 0)), constant_values=True)
    rows = Rows.at(table, _only(tile.enter, kept))
    if tile.decay is not None:
        later = jnp.pad(tile.decay.step[1:], ((0, 1), (0, 0)), constant_values=1)
        rows = rows._replace(w=rows.w * lax.cumprod(later, 0, reverse=True))
    anchor = _mean(lax.stop_gradient(rows)) if moving else _anchors(table, tile.anchor[-1])
    return Sums(_total(rows, anchor), anchor)


def _suffix_total(table: Problem, tile: Steps) -> Sums:
    """The sums of the rows that leave each lane before its first head."""
    tile = jax.tree.map(jnp.transpose, tile)
    anchor = _anchors(table, tile.anchor[0])
    return Sums(_total(_leaving(table, tile, _first_head(tile.head)), anchor), anchor)


def _leaving(table: Problem, tile: Steps, kept: Array | bool = True) -> Rows:
    assert tile.leave is not None
    rows = Rows.at(table, jnp.where(kept, tile.leave, -1))
    return rows if tile.decay is None else rows._replace(w=rows.w * tile.decay.leaving)


def _total(rows: Rows, anchor: Array) -> Array:
    factors = jnp.moveaxis(rows.factors(anchor[:, None]), 1, 0)
    blank = jnp.zeros_like(multiply(factors[0]))
    return lax.scan(lambda total, step: (total + multiply(step), None), blank, factors)[0]


def _mean(rows: Rows) -> Array:
    """Each lane's weighted mean, exact for a constant column."""
    heaviest = jnp.take_along_axis(rows.z, rows.w.argmax(0)[None, None], 1)
    share = rows.w / nonzero(rows.w.sum(0, keepdims=True))
    return heaviest[:, 0] + (share[None] * (rows.z - heaviest)).sum(1)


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


def window_sums(table: Problem, tile: Steps, handed: Handover) -> Sums:
    """The sums `[count, LANE, lanes]` of the window at each step of one tile."""
    tile = jax.tree.map(jnp.transpose, tile)
    prefix, follows = handed.prefix, None
    if table.intercept and tile.leave is None:
        # A window that never ends would leave its first row far behind, so it follows its mean.
        follows = _first_head(tile.head) & (prefix.weight > 0)[None]
        own = _anchors(table, tile.anchor[0])
        prefix = prefix.about(jnp.where(follows[:1], prefix.anchor, own))

    def backwards(total: Array, step: Steps) -> tuple[Array, Array]:
        total += _leaving(table, step).terms(_anchors(table, step.anchor))
        faded = fade(total, None if step.decay is None else step.decay.block)
        return jnp.where(step.head[None], 0, total), faded

    def forwards(total: Array, step: tuple[Steps, Array | None, Array | None]) -> tuple[Array, Sums]:
        own, follows, suffix = step
        anchor = _anchors(table, own.anchor)
        anchor = anchor if follows is None else jnp.where(follows[None], prefix.anchor, anchor)
        total = fade(total, None if own.decay is None else own.decay.step)
        total = jnp.where(own.head[None], 0, total) + Rows.at(table, own.enter).terms(anchor)
        return total, Sums(total if suffix is None else total + suffix, anchor)

    suffix = None
    if handed.suffix is not None:
        suffix = lax.scan(backwards, handed.suffix, tile, reverse=True)[1]
    by_step = lax.scan(forwards, prefix.totals, (tile, follows, suffix))[1]
    return jax.tree.map(lambda a: a.swapaxes(0, 1), by_step)
