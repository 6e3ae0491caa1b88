"""The options of a batch of problems."""

import dataclasses
import enum
from typing import Any

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, broadcast, namespace
from .._kernels.trees import static
from .sides import Sides

# Rounding noise in a tree QR of unit columns stays under 5 eps for any number of rows.
DEFAULT_RCOND_IN_EPS = 32


class Keep(enum.IntEnum):
    """How much of a solution is wanted. Each includes the ones before."""

    COEF = enum.auto()  # with the rank, condition number and status
    FIT = enum.auto()  # the row count, the residual and the means
    COVARIANCE = enum.auto()  # the factor and the likelihood


@trees.register
@dataclasses.dataclass(frozen=True)
class Spec:
    """Minimise `Σ wᵢ(yᵢ − intercept − xᵢ·coef)² + Σ ridgeⱼ·coefⱼ²` for each column y of Y.

    The arrays have the leading axes of the rows, each of the batch's length or 1. They are data,
    so a new value compiles nothing.
    """

    min_obs: Array  # [...]
    cutoff: Array  # [...]: singular values at or under this fraction of the largest count as zero
    ridge: Array | None = None  # [..., p] or [..., 1]
    penalties: Array | None = None  # [..., L]: the candidates for the ridge, on a path
    sides: Sides | None = None  # bounds, constraints and the lasso
    intercept: bool = static(False)
    keep: Keep = static(Keep.COEF)  # noqa: RUF009
    weighted: bool = static(False)  # by the user, and not just to mark rows that pad a tile

    def replace(self, **changes: Any) -> Spec:
        return Spec(**self.__dict__ | changes)

    def with_cutoff(self, least: Array) -> Spec:
        """With a cutoff of at `least` so much `[...]`."""
        xp = namespace(self.cutoff, least)
        cutoff, min_obs = xp.broadcast_arrays(xp.maximum(self.cutoff, least), self.min_obs)
        return self.replace(cutoff=cutoff, min_obs=min_obs)

    @property
    def batch(self) -> tuple[int, ...]:
        shapes = [a.shape[:-1] for a in (self.ridge, self.penalties) if a is not None]
        sides = () if self.sides is None else (self.sides.batch,)
        return broadcast(self.min_obs.shape, *shapes, *sides)

    @property
    def has_edges(self) -> bool:
        return self.sides is not None and self.sides.has_edges

    @property
    def likelihood(self) -> bool:
        """Whether the logarithms of the weights are needed."""
        return self.weighted and self.keep is Keep.COVARIANCE

    @property
    def eps(self) -> float:
        return float(np.finfo(self.cutoff.dtype).eps)

    def too_few(self, nobs: Array) -> Array:
        return nobs < self.min_obs

    def is_invalid(self) -> Array:
        """`[...]`: whether a penalty is negative or not finite, or a side condition is unusable."""
        valid: Array = np.ones(self.min_obs.shape, bool)
        valid = valid if self.sides is None else self.sides.is_valid()
        if self.ridge is None:
            return ~valid
        return ~(valid & ((self.ridge >= 0) & (self.ridge < np.inf)).all(-1))
