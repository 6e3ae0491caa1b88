"""Central differences along a direction, with a bound on their error that holds across kinks.

Let s(t) be the mean of the slopes at x + t·d and x − t·d. The central difference at step h is the
mean of s over (0, h), smooth or not, so with the loss known to within `noise`,

    |difference(h) − s(0+)| ≤ max over t ≤ h of |s(t) − s(0+)| + noise / h.

Autodiff gives s at each of a ladder of steps. It may be wrong, and it sees only those steps, so the
change from one difference to the next is a second measure of the first term.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .loss import Loss
from .neighbourhood import Neighbourhood, random_weights

# Up to this many entries each have their own direction. Each direction costs up to 48 gradients.
MAX_ENTRYWISE = 256
# Beyond that, directions move one part of the point, so that a large leaf cannot hide a small one.
# Parts end at up to so many ends of leaves, and at so many even cuts.
LEAF_CUTS, EVEN_CUTS = 16, 8
# Neighbouring steps differ by this factor, or by more if there would be over `MAX_STEPS` of them.
STEP_RATIO, MAX_STEPS = 3.0, 24
# An entry of zero says nothing of its own scale, so its steps reach down to any plausible one.
SHORTEST_FROM_ZERO = 1e-16
# Margins on the two terms of the bound, since both are estimated from a few samples.
TRUNCATION_MARGIN, LOSS_NOISE_MARGIN = 2, 4


class Direction(NamedTuple):
    """A direction in which only a run of entries moves."""

    part: slice
    weights: np.ndarray  # [problems, entries of the part], of size at most 1

    def slope(self, gradient: np.ndarray) -> np.ndarray:
        return (gradient[:, self.part] * self.weights).sum(-1)

    def added_to(self, x: np.ndarray, step: np.ndarray | float = 1.0) -> np.ndarray:
        moved = x.copy()
        moved[:, self.part] += step * self.weights
        return moved


def entry_directions(x: np.ndarray) -> list[Direction]:
    return [Direction(slice(j, j + 1), np.ones((len(x), 1))) for j in range(x.shape[1])]


def random_directions(
    gradient: np.ndarray, leaf_sizes: Sequence[int], rng: np.random.Generator
) -> list[Direction]:
    """Two for each part. One goes uphill in every entry, where a wrong factor shows most."""
    problems, entries = gradient.shape
    ends = np.minimum(np.cumsum(leaf_sizes), entries)
    ends = ends[:: math.ceil(len(ends) / LEAF_CUTS)]
    cuts = np.union1d(ends, np.linspace(0, entries, EVEN_CUTS + 1).astype(int)).tolist()
    directions = []
    for start, stop in itertools.pairwise(cuts):
        part, shape = slice(start, stop), (problems, stop - start)
        uphill = np.copysign(random_weights(shape, rng), gradient[:, part])
        directions += [Direction(part, uphill), Direction(part, random_weights(shape, rng))]
    return directions


def central_difference(
    loss: Loss, around: Neighbourhood, direction: Direction
) -> tuple[np.ndarray, np.ndarray]:
    """The slope of each problem along `direction`, or NaN, and a bound on its error."""
    steps = _steps(np.abs(loss.x[:, direction.part]), loss.eps)
    signed = np.concatenate([steps, -steps])[..., None]
    points = (direction.added_to(loss.x, step) for step in signed)
    found = [(terms.sum(-1), direction.slope(g)) for terms, g in loss.evaluate(points)]
    (up, down), slopes = np.swapaxes(found, 0, 1).reshape(2, 2, *steps.shape)

    # Rounding moves the points off the line, and the gradient says what that does to the loss.
    on_line = loss.x[:, direction.part] + signed * direction.weights
    drift = (loss.rounded(on_line) - on_line) * np.nan_to_num(around.gradient[:, direction.part])
    drift_up, drift_down = drift.sum(-1).reshape(2, *steps.shape)
    differences = ((up - down) - (drift_up - drift_down)) / (2 * steps)

    s = slopes.mean(0)
    variation = np.maximum.accumulate(np.abs(s - s[0]))[1:]
    # Noise that showed at a shorter step is present at the longer ones too.
    change = np.abs(np.diff(differences, axis=0))
    seen = np.fmax.accumulate(change * steps[:-1])
    noise = np.maximum(seen, around.loss_noise) / steps[1:]
    bounds = TRUNCATION_MARGIN * np.maximum(variation, change) + LOSS_NOISE_MARGIN * noise

    # A step that left a sloped loss unchanged was lost in rounding.
    expected = np.nan_to_num(direction.slope(around.gradient))
    bounds[(up == down)[1:] & (s[1:] != 0)] = np.nan
    # Of two steps that contradict each other, one has too small a bound. Autodiff breaks the tie.
    doubt = bounds + np.abs(differences[1:] - expected)
    best = np.where(np.isfinite(doubt), doubt, np.inf).argmin(0), np.arange(len(loss.x))
    return np.where(np.isfinite(doubt[best]), differences[1:][best], np.nan), bounds[best]


def _steps(sizes: np.ndarray, eps: float) -> np.ndarray:
    """`[steps, problems]`, rising from just above the rounding of the entries to their own size."""
    sizes = np.where(np.isfinite(sizes), sizes, 1)
    typical = np.median(sizes, axis=-1)
    longest = np.maximum(sizes.max(-1), 1) / 4
    shortest = np.where(eps * typical > 0, 4 * eps * typical, SHORTEST_FROM_ZERO)
    count = np.abs(np.log(longest) - np.log(shortest)).max() / math.log(STEP_RATIO)
    return np.geomspace(shortest, longest, min(math.ceil(count) + 2, MAX_STEPS))
