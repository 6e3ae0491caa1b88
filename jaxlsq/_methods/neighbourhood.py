"""How well rounding lets a gradient be known, measured at points a few eps from the given one.

Along each of several random rays the gradient is taken twice, at nearby points and with different
rounding. The two lie on the same side of any kink, so their difference is noise. The rays go to
both sides, so a range of gradients far wider than the noise is a kink.
"""

from typing import NamedTuple

import numpy as np

from .loss import Loss

# Pairs of opposite rays.
PAIRS = 8
# The two distances along a ray, in eps of each entry: far enough that rounding seldom changes the
# side of a kink, and about as far apart as rounding moves a point.
NEAR, FAR = 16, 20
# What stands for eps times an entry of zero, which says nothing of its own scale.
UNIT_AT_ZERO = 1e-17
# The tolerance over the measured noise: a gradient by another formula may round much worse.
NOISE_MARGIN = 32
# A function that has saturated, as tanh does, errs by this many eps of 1 however it is jittered.
SATURATION = 8
# A range of more tolerances than this is a kink.
JUMP = 4


class Neighbourhood(NamedTuple):
    """The gradient at a point and around it. Arrays are `[problems, entries]`."""

    gradient: np.ndarray  # by reverse mode
    tolerance: np.ndarray
    kink: np.ndarray
    low: np.ndarray  # the least that is right: `gradient`, except at a kink
    high: np.ndarray  # and the greatest
    loss_noise: np.ndarray  # [problems]

    @classmethod
    def of(cls, loss: Loss, rng: np.random.Generator) -> Neighbourhood:
        x, eps = loss.x, loss.eps
        ((terms, gradient),) = loss.evaluate([x])
        size = _or_zero(np.abs(terms).sum(-1))
        nearby, noise, loss_noise = _jitter(loss, rng)

        # An error is beneath notice if it is under the rounding of the largest entry and could not
        # show in the loss. An entry that is zero all around has only the first to go by.
        magnitude = _or_zero(np.abs(gradient))
        unseen = np.minimum(size[:, None] / np.maximum(np.abs(x), 1), magnitude.max())
        unseen = np.where(noise + magnitude > 0, unseen, magnitude.max(-1, keepdims=True))
        tolerance = eps**0.5 * magnitude + NOISE_MARGIN * noise + SATURATION * eps * unseen

        low, high = np.fmin.reduce(nearby), np.fmax.reduce(nearby)
        width = _or_zero(high - low)
        kink = width > JUMP * tolerance
        # One kink gives two values. Where several meet, the rays may have missed the extremes.
        several = ((nearby > low + tolerance) & (nearby < high - tolerance)).any(0)
        low, high = (
            np.fmin(low - several * width, gradient),
            np.fmax(high + several * width, gradient),
        )
        return cls(
            gradient,
            np.where(kink, tolerance, np.maximum(tolerance, width)),
            kink,
            np.where(kink, low, gradient),
            np.where(kink, high, gradient),
            np.maximum(loss_noise, _coarse_noise(loss, terms, rng)) + eps * size,
        )

    @property
    def jump(self) -> np.ndarray:
        """How far apart two right gradients can be because of a kink."""
        return np.where(self.kink, self.high - self.low, 0)


def random_weights(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Of either sign, and never so small that an entry is left out."""
    return rng.uniform(0.5, 1, shape) * rng.choice([-1, 1], shape)


def _jitter(loss: Loss, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One gradient from each ray, the noise of the gradient, and that of the loss."""
    x = loss.x
    unit = np.where(x == 0, UNIT_AT_ZERO, loss.eps * np.abs(x))
    nearby: list[np.ndarray] = []
    changes: list[np.ndarray] = []
    loss_changes: list[np.ndarray] = []
    for _ in range(PAIRS):
        ray = unit * random_weights(x.shape, rng)
        points = (x + distance * ray for distance in (NEAR, FAR, -NEAR, -FAR))
        # A point of zeros rounds alike however it is jittered, so the loss's factor varies too.
        factors = 1 + loss.eps * rng.choice(256, 4, replace=False)
        terms, gradients = map(np.array, zip(*loss.evaluate(points, factors), strict=True))
        nearby.extend(gradients[1::2])
        changes.extend(gradients[1::2] - gradients[::2])
        loss_changes.extend((terms[1::2] - terms[::2]).sum(-1))
    return np.array(nearby), _typical(changes), _typical(loss_changes)


def _coarse_noise(loss: Loss, terms: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The noise of a loss in which large terms cancel, and which a move of a few eps leaves alone.

    Over moves of √eps, it is the part of the second difference that the gradients do not explain.
    """
    x, unexplained = loss.x, []
    for _ in range(PAIRS):
        move = loss.rounded(x + loss.eps**0.5 * x * random_weights(x.shape, rng)) - x
        (up, gradient_up), (down, gradient_down) = loss.evaluate([x + move, x - move])
        second = (up + down - 2 * terms).sum(-1)
        turn = (move * (gradient_up - gradient_down)).sum(-1)
        # A parabola explains half the turn of the gradient, and a kink at the point all of it.
        unexplained.append(np.minimum(np.abs(second - turn / 2), np.abs(second - turn)))
    return _or_zero(np.array(unexplained)).max(0)


def _typical(changes: list[np.ndarray]) -> np.ndarray:
    """The upper quartile: rounding leaves many changes at zero, and a kink makes a few huge."""
    return np.sort(_or_zero(np.abs(changes)), axis=0)[3 * len(changes) // 4 - 1]


def _or_zero(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)
