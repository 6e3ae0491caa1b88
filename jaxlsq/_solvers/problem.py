"""What every solver takes and what it gives back."""

import dataclasses
import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._status import Status

# Rounding noise in a tree QR of unit columns stays under 5 eps for any number of rows.
DEFAULT_RCOND_IN_EPS = 32


class Drop(enum.Enum):
    """Which NaNs drop their row instead of failing the problem."""

    NOTHING = enum.auto()
    DESIGN = enum.auto()  # those in X and the weights, so that all targets keep the same rows
    ANY = enum.auto()  # those in Y too


def static(default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that is part of the pytree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Minimise `Σ wᵢ(yᵢ − intercept − xᵢ·coef)² + Σ ridgeⱼ·coefⱼ²` for each column y of Y.

    The arrays have equally many leading axes, each of the batch's length or 1.
    """

    X: Array  # [..., n, p]
    Y: Array  # [..., n, k]
    weights: Array | None = None  # [..., n]
    ridge: Array | None = None  # [..., p] or [..., 1]
    intercept: bool = static(False)
    drop: Drop = static(Drop.NOTHING)  # noqa: RUF009
    min_obs: int = static(0)
    rcond: float | None = static(None)
    statistics: bool = static(False)  # whether the row count and the residual matter too
    clusters: Array | None = None  # [..., n, ways]: integer codes, for the statistics alone

    def replace(self, **changes: Any) -> "Problem":
        return Problem(**self.__dict__ | changes)

    @property
    def design_batch(self) -> tuple[int, ...]:
        """The leading axes along which the factor varies."""
        if self.X.ndim == 2:
            return ()
        shapes = [v.shape[:-1] for v in (self.weights, self.ridge) if v is not None]
        if self.drop is Drop.ANY:
            shapes.append(self.Y.shape[:-2])
        return jnp.broadcast_shapes(self.X.shape[:-2], *shapes)

    @property
    def batch(self) -> tuple[int, ...]:
        designs = self.design_batch
        return designs and jnp.broadcast_shapes(designs, self.Y.shape[:-2])

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.X.dtype).eps)

    @property
    def cutoff(self) -> float:
        """Singular values at or under this fraction of the largest count as zero."""
        return DEFAULT_RCOND_IN_EPS * self.eps if self.rcond is None else self.rcond

    def row_weights(self) -> Array | None:
        """The weights `[..., n]`, zero where a row is dropped; None if all are one."""
        if self.drop is Drop.NOTHING:
            return self.weights
        gaps = [jnp.isnan(self.X).any(-1)]
        if self.drop is Drop.ANY:
            gaps.append(jnp.isnan(self.Y).any(-1))
        if self.weights is None:
            return (~functools.reduce(jnp.logical_or, gaps)).astype(self.X.dtype)
        return jnp.where(
            functools.reduce(jnp.logical_or, gaps, jnp.isnan(self.weights)), 0, self.weights
        )

    def rows(
        self, shift: Array | None = None, level: Array | None = None
    ) -> tuple[Array, Array, Array | None]:
        """`X − shift`, `Y − level` and the weights, all zero in the rows that do not count."""
        X, Y, w = self.X, self.Y, self.row_weights()
        if shift is not None and level is not None:
            X, Y = X - shift[..., None, :], Y - level[..., None, :]
        if w is None:
            return X, Y, None
        counts = w[..., None] != 0
        return jnp.where(counts, X, 0), jnp.where(counts, Y, 0), w


class Factor(NamedTuple):
    """What is known of each design, whatever its targets. Fields that do not apply are None.

    With an intercept the columns are centred as `(X − shift) − offset`: two steps, because one
    rounded mean would lose the digits of a column that lies far from zero.
    """

    root: Array | None  # [..., p, m]: root rootᵀ is the pseudo-inverse of the Gram matrix
    rank: Array  # [...], without the intercept
    cond: Array | None  # [...]
    nobs: Array  # [...]
    identified: Array | None  # [..., params]: which parameters the data determine
    shift: Array | None  # [..., p]
    offset: Array | None  # [..., p]
    unit: Array | None  # [...]: the square root of the total weight


class Trace(NamedTuple):
    """How an iterative method went, for each problem. Fields not asked for are None."""

    steps: Array
    """The number of steps taken."""
    diverged: Array
    """Whether the loss grew, which means that the step was too large."""
    losses: Array | None = None
    """`[..., max_steps + 1]`: the objective at each iterate; the last repeats to the end."""
    iterates: Array | None = None
    """`[..., max_steps + 1, params]`: the parameters, any intercept first."""
    gradient_error: Array | None = None
    """The worst gap between the analytic and the automatic gradient, relative to their terms."""
    verified: Array | None = None
    """Whether that gap stayed at rounding level at every iterate."""


class Estimate(NamedTuple):
    """What is known of each target. Fields that do not apply are None."""

    coef: Array  # [..., k, p]
    intercept: Array | None  # [..., k]
    level: Array | None  # [..., k]: the weighted mean of y
    residual: Array  # [..., k]: the weighted length of the residual
    total: Array  # [..., k]: the weighted length of y, centred if there is an intercept
    status: Array  # [..., k]
    trace: Trace | None = None


Solved = tuple[Factor, Estimate]


def status_where(*cases: tuple[Array | bool, Status]) -> Array:
    """The gravest status whose condition holds, or OK."""
    codes = (jnp.where(holds, jnp.int32(status), jnp.int32(Status.OK)) for holds, status in cases)
    return functools.reduce(jnp.maximum, codes)


def count_rows(w: Array | None, X: Array) -> Array:
    """The number of rows that count."""
    if w is None:
        return jnp.full(X.shape[:-2], X.shape[-2], jnp.int32)
    return (w != 0).sum(-1, dtype=jnp.int32)
