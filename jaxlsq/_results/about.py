"""What a result knows besides its numbers."""

import dataclasses
from typing import Any

from .._inputs.labels import NO_LABELS, Keys, Labels
from .._kernels.arrays import Array
from .._stages.solved import Solved


@dataclasses.dataclass(frozen=True)
class About:
    """The static part of a result's pytree, so it hashes."""

    several_targets: bool  # whether the last axis of `status` is one of targets
    cov: str | None = None  # the covariance's name in a summary; None if there is none
    labels: Labels = NO_LABELS
    by: tuple[str, ...] = ()  # the key columns that name a group
    # The names of absorbed factors, and their levels, which are None if they were traced.
    factors: tuple[str, ...] = ()
    levels: tuple[Keys | None, ...] = ()
    controls: tuple[str, ...] | None = None  # their names, if they had any
    endogenous: tuple[int, ...] = ()  # positions among the features
    instruments: int = 0

    def replace(self, **changes: Any) -> About:
        return dataclasses.replace(self, **changes)


def swap_targets(values: Array, several_targets: bool) -> Array:
    """Between `[..., k, r]`, as results hold their arrays, and `[..., r, k]`, as users see them."""
    return values.mT if several_targets else values


def feature_names(solved: Solved, about: About) -> tuple[str, ...]:
    return about.labels.features or tuple(f"x{j}" for j in range(solved.coef.shape[-1]))


def param_names(solved: Solved, about: About) -> tuple[str, ...]:
    return ("Intercept",) * solved.has_intercept + feature_names(solved, about)


def target_names(solved: Solved, about: About) -> tuple[str, ...]:
    if about.labels.targets or not about.several_targets:
        return about.labels.targets or ("y",)
    return tuple(f"y{j}" for j in range(solved.status.shape[-1]))
