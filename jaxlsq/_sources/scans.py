"""The sums of every window of a table, in a constant time each and without a subtraction.

Rows are cut into blocks such that a window is a prefix of its own block and a suffix of the one
before. At each step one row enters the prefix and one is about to leave the suffix, so a window's
sums are those of the rows that have entered since its block began, plus those of the rows that will
leave before its block ends: one scan forwards and one backwards. `plan` has a picture.

A scan runs in many short lanes side by side. A first pass finds what each lane is handed by its
neighbours, so that scans are independent, and no running sum is long.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
lazy import jax

from .._kernels import trees
from .._kernels.arrays import Array, barrier, constant, finite, is_jax, namespace, nonzero, only
from .._kernels.loops import fold, scan
from .._runners.passes import map_stacked
from .._stages.packed import Packed, Packing, Terms, columns, gather
from .._stages.rows import Rows
from .._stages.spec import Spec
from .clock import Clock
from .plan import Steps


class Decay(NamedTuple):
    """What weights are multiplied by, for each step."""

    step: Array  # since the step before
    lane: Array  # since the last step of the lane before
    leaving: Array | None  # from the time of the row that leaves to that of the block's first row
    block: Array | None  # from then until this step

    @classmethod
    def of(cls, clock: Clock | None, steps: Steps) -> Decay | None:
        if clock is None or steps.times is None:
            return None
        now, previous, block = steps.times
        own = clock.decay(previous, now), clock.decay(previous[..., :1], now)
        if steps.leave is None:
            return cls(*own, None, None)
        return cls(*own, clock.decay(steps.leave, block), clock.decay(block, now))


class Handover(NamedTuple):
    """The sums `[scans, count, lanes]` that enter each lane from either end."""

    prefix: Packed
    suffix: Array | None


class Lanes(NamedTuple):
    """`Steps` with the rows in place of their numbers, as `[..., lane, lanes]`."""

    enter: Rows
    leave: Rows | None
    head: Array
    anchor: Rows | None  # None without an intercept
    decay: Decay | None
    handed: Handover | None  # None if the scan holds whole blocks, in which nothing decays

    @classmethod
    def of(
        cls, table: Rows, spec: Spec, clock: Clock | None, steps: Steps, handed: Handover | None
    ) -> Lanes:
        given = *steps[:4], Decay.of(clock, steps)
        enter, leave, head, anchor, decay = trees.map(lambda a: a.mT.copy(), given)
        leaving = None if leave is None else gather(table, leave)
        anchors = gather(table.replace(weights=None), anchor) if spec.intercept else None
        return cls(gather(table, enter), leaving, head, anchors, decay, handed)


def hand_over(
    table: Rows, spec: Spec, clock: Clock | None, steps: Steps, rounds: int, group: int = 1
) -> Handover:
    """The first pass, on a `group` of scans at a time. No block may span over `2**rounds` lanes."""
    xp, scans = namespace(table.X), len(steps.enter)
    steps = trees.map(lambda a: a.reshape(scans // group, -1, a.shape[-1]), steps)
    moving = spec.intercept and steps.leave is None

    def by_lane(a: Array) -> Array:
        return xp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1)

    def by_scan(a: Array) -> Array:
        return xp.moveaxis(a.reshape(len(a), scans, -1), 1, 0)

    whole = ~steps.head.any(-1).ravel()
    totals = map_stacked(functools.partial(_prefix_total, table, spec, clock, moving), steps)
    ends = (
        None if clock is None or steps.times is None else (clock, steps.times.now[..., -1].ravel())
    )
    prefix = _accumulate(trees.map(by_lane, totals), whole, rounds, ends=ends, moving=moving)
    if steps.leave is None:
        return Handover(trees.map(by_scan, prefix), None)
    totals = map_stacked(functools.partial(_suffix_total, table, spec, clock), steps)
    backwards = trees.map(lambda a: by_lane(a)[:, ::-1], totals)
    suffix = _accumulate(backwards, whole[::-1], rounds).totals[:, ::-1]
    return Handover(trees.map(by_scan, prefix), by_scan(suffix))


def _anchors(table: Rows, spec: Spec, index: Array) -> Array:
    z = finite(constant(columns(gather(table, index))))
    return z if spec.intercept else namespace(z).zeros_like(z)


def _before_head(head: Array) -> Array:
    """Whether each step `[lanes, lane]` comes before the first head of its lane."""
    position = np.arange(head.shape[-1], dtype=np.int32)[None]
    return position < namespace(head).where(head, position, head.shape[-1]).min(-1, keepdims=True)


def _from_last_head(head: Array) -> Array:
    """Whether no head follows each step `[lanes, lane]` in its lane."""
    position = np.arange(head.shape[-1], dtype=np.int32)[None]
    return position >= namespace(head).where(head, position, 0).max(-1, keepdims=True)


def _terms(rows: Rows, spec: Spec, decay: Array | None = None) -> Terms:
    terms = Terms.of(rows, likelihood=spec.likelihood)
    return terms if decay is None else terms._replace(w=terms.w * decay)


def _prefix_total(
    table: Rows, spec: Spec, clock: Clock | None, moving: bool, steps: Steps
) -> Packed:
    """The sums of the rows that enter each lane from its last head on."""
    later = None
    if clock is not None and steps.times is not None:
        later = clock.decay(steps.times.now, steps.times.now[:, -1:])
    terms = _terms(gather(table, only(_from_last_head(steps.head), steps.enter, -1)), spec, later)
    return terms.sum(
        _mean(constant(terms)) if moving else _anchors(table, spec, steps.anchor[:, -1])
    )


def _suffix_total(table: Rows, spec: Spec, clock: Clock | None, steps: Steps) -> Packed:
    """The sums of the rows that leave each lane before its first head."""
    assert steps.leave is not None
    rows = gather(table, only(_before_head(steps.head), steps.leave, -1))
    decay = Decay.of(clock, steps)
    terms = _terms(rows, spec, decay and decay.leaving)
    return terms.sum(_anchors(table, spec, steps.anchor[:, 0]))


def _mean(terms: Terms) -> Array:
    """Each lane's weighted mean, exact for a constant column."""
    heaviest = namespace(terms.z).take_along_axis(terms.z, terms.w.argmax(-1)[None, :, None], -1)
    share = terms.w / nonzero(terms.w.sum(-1, keepdims=True))
    return heaviest[..., 0] + (share[None] * (terms.z - heaviest)).sum(-1)


def _accumulate(
    sums: Packed,
    whole: Array,
    rounds: int,
    *,
    ends: tuple[Clock, Array] | None = None,
    moving: bool = False,
) -> Packed:
    """For each lane, the sums of those before it, back to the first that is not `whole`.

    Sums that decay stand at the time of the row at which their lane `ends`. Where anchors are not
    `moving`, lanes of one block share theirs.
    """
    State = tuple[Packed, Array]
    xp, fade = namespace(sums.totals), sums.packing.fade
    lane = xp.arange(len(whole), dtype=np.int32)

    def double(state: State, distance: Array) -> State:
        own, whole = state
        decay = None if ends is None else ends[0].decay(_rolled(ends[1], distance), ends[1])
        reached = whole & (lane >= distance)
        far = xp.where(reached[None], fade(_rolled(own.totals, distance), decay), 0)
        if moving:
            own = Packed(far, _rolled(own.anchor, distance), own.packing).plus(own)
        else:
            own = own.with_totals(far + own.totals)
        return own, reached & _rolled(whole, distance)

    distances = 1 << np.arange(rounds, dtype=np.int32)
    sums, _ = fold(double, (sums, whole), distances, is_light=True)
    # The first step of all is a head, so what rolls round to the first lane is never used.
    totals = xp.where((lane > 0)[None], _rolled(sums.totals, 1), 0)
    return Packed(totals, _rolled(sums.anchor, 1), sums.packing)


def _rolled(a: Array, distance: Any) -> Array:
    """Along the last axis. NumPy's own `roll` takes ten times as long on a small array."""
    if is_jax(a):
        return namespace(a).roll(a, distance, -1)
    return np.concatenate([a[..., -distance:], a[..., :-distance]], -1)


def window_sums(lanes: Lanes, spec: Spec, rounds: int) -> Packed:
    """The sums `[count, lane, lanes]` of the window at each step of one scan."""
    xp, head, decay, handed = namespace(lanes.head), lanes.head, lanes.decay, lanes.handed
    early, late = _before_head(head.T).T, _from_last_head(head.T).T
    packing, dtype = Packing.of(lanes.enter), lanes.enter.dtype
    multiply, fade = packing.multiply, packing.fade
    if is_jax(head):  # Otherwise reverse mode would keep both factors of every product.
        multiply = jax.checkpoint(multiply, prevent_cse=False)
    if lanes.anchor is None:
        anchor = xp.zeros((packing.p + packing.k, *head.shape), dtype)
    else:
        anchor = finite(constant(columns(lanes.anchor)))
    nothing = xp.zeros((packing.count, head.shape[-1]), dtype)
    prefix, suffix = handed or Handover(Packed(nothing, anchor[:, 0], packing), nothing)
    if spec.intercept and lanes.leave is None:
        # A window that never ends would leave its first row far behind, so it follows its mean.
        follows = early & (prefix.weight > 0)[None]
        anchor = xp.where(follows[None], prefix.anchor[:, None], anchor)
        prefix = prefix.about(anchor[:, 0])

    def backwards(total: Array, step: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        factors, head, decay = step
        total = total + multiply(factors)
        return xp.where(head[None], 0, total), fade(total, decay)

    def forwards(total: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        factors, head, decay, older = step
        total = xp.where(head[None], 0, fade(total, decay)) + multiply(factors)
        return total, total if older is None else total + older

    def factors(rows: Rows, decay: Array | None = None) -> Array:
        return _terms(rows, spec, decay).factors(anchor, axis=1)

    # Each scan starts from nothing: small terms added to a large total would all round alike.
    older = None
    if lanes.leave is not None:
        leaving = factors(lanes.leave, decay and decay.leaving), head, decay and decay.block
        left, older = scan(backwards, nothing, leaving, reverse=True, is_light=True)
    entering = factors(lanes.enter), head, decay and decay.step, older
    entered, windows = scan(forwards, nothing, entering, is_light=True)
    before, after = prefix.totals, suffix
    if handed is None:  # What the lanes hand on is what their scans ended with.
        whole = early[-1]
        before = _accumulate(prefix.with_totals(entered), whole, rounds).totals
        after = _accumulate(prefix.with_totals(left[:, ::-1]), whole[::-1], rounds).totals
        after = after[:, ::-1]
    # Otherwise XLA would work these out again for each step.
    before, after, early, late = trees.map(barrier, (before, after, early, late))
    windows = windows.swapaxes(0, 1)
    windows = windows + xp.where(early[None], fade(before[:, None], decay and decay.lane), 0)
    if after is not None:
        windows = windows + xp.where(late[None], fade(after[:, None], decay and decay.block), 0)
    return Packed(windows, anchor, packing)


def flattened(sums: Packed) -> Packed:
    """From the `window_sums` of several scans, stacked, to `[count, steps]`."""
    return trees.map(lambda a: a.swapaxes(0, 1).reshape(a.shape[1], -1), sums)


def places(steps: Array, shape: tuple[int, ...]) -> Array:
    """Where `flattened` puts these of the steps `[scans, lanes, lane]`: lanes innermost."""
    _, lanes, lane = shape
    within = steps % (lanes * lane)
    return steps - within + within % lane * lanes + within // lane
