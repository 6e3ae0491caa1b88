"""A given gradient against reverse mode in each entry, and against slopes along directions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .differences import (
    MAX_ENTRYWISE,
    Direction,
    central_difference,
    entry_directions,
    random_directions,
)
from .loss import Loss
from .neighbourhood import Neighbourhood

# A gradient under this many tolerances would hide a factor that is wrong by a tenth.
STATIONARY = 10


class Comparison(NamedTuple):
    """What was found. The first axis of `references` and `errors` is reverse, forward, central."""

    references: np.ndarray  # [3, problems, entries]; under random directions the last two are NaN
    errors: np.ndarray  # likewise, in tolerances; an entry has the worst of the directions it is in
    slopes: np.ndarray  # [3, problems, entries, 2]: the given and the reference behind each error
    kink: np.ndarray  # [problems, entries]
    stationary: np.ndarray  # [problems]
    directions: int  # how many were random


@np.errstate(all="ignore")
def compare(loss: Loss, given: np.ndarray, leaf_sizes: Sequence[int]) -> Comparison:
    """Judge `given`, `[problems, entries]`. The same arguments always give the same verdict."""
    rng = np.random.default_rng(0)
    around = Neighbourhood.of(loss, rng)
    reverse, tolerance = around.gradient, around.tolerance
    is_entrywise = given.shape[1] <= MAX_ENTRYWISE
    if is_entrywise:
        directions = entry_directions(loss.x)
    else:
        directions = random_directions(reverse, leaf_sizes, rng)

    errors, slopes = np.zeros((3, *given.shape)), np.full((3, *given.shape, 2), np.nan)
    nearest = np.clip(given, around.low, around.high)
    errors[0] = _in_tolerances(given, nearest, tolerance, if_nan=np.inf)
    slopes[0] = np.stack([given, reverse], -1)

    # What reverse mode has excused must not add up along a direction and be charged again.
    excess = given - np.clip(given, around.low - tolerance, around.high + tolerance)
    claimed, jump = reverse + excess, around.jump
    forwards = loss.forward(direction.added_to(np.zeros_like(given)) for direction in directions)
    for direction, forward in zip(directions, forwards, strict=True):
        central, bound = central_difference(loss, around, direction)
        allowed = _allowance(direction, tolerance, jump)
        for which, slope, margin in ((1, forward, allowed), (2, central, allowed + bound)):
            error = _in_tolerances(direction.slope(claimed), slope, margin, if_nan=0)[:, None]
            pair = np.stack([direction.slope(given), slope], -1)[:, None]
            entries = which, slice(None), direction.part
            is_worst = error >= errors[entries]
            errors[entries] = np.where(is_worst, error, errors[entries])
            slopes[entries] = np.where(is_worst[..., None], pair, slopes[entries])

    references = slopes[..., 1].copy()
    if not is_entrywise:
        references[1:] = np.nan
    vanishes = (np.abs(reverse) <= STATIONARY * tolerance) | around.kink
    count = 0 if is_entrywise else len(directions)
    return Comparison(references, errors, slopes, around.kink, vanishes.all(-1), count)


def _allowance(direction: Direction, tolerance: np.ndarray, jump: np.ndarray) -> np.ndarray:
    """The tolerance of a slope. Rounding errors add in squares, and the jumps of a kink in full."""
    weights, part = np.abs(direction.weights), direction.part
    rounding = np.hypot.reduce(weights * tolerance[:, part], axis=-1)
    return rounding + (weights * jump[:, part]).sum(-1)


def _in_tolerances(
    a: np.ndarray, b: np.ndarray, tolerance: np.ndarray, if_nan: float
) -> np.ndarray:
    gap = np.abs(a - b)
    return np.nan_to_num(np.where(gap == 0, 0, gap / tolerance), nan=if_nan, posinf=np.inf)
