"""M-estimates by iteratively reweighted least squares, with the scale taken from the median.

Each step solves for a correction from the current residuals, so that the solver's own rounding does
not limit convergence.
"""

import dataclasses
import math
import statistics
from typing import ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._kernels.products import dot, matvec, nonzero
from .._kernels.selection import middle_values
from .._status import Status
from .batching import batched, targets_apart
from .cholesky import is_refinable, solve_normal_equations
from .problem import Drop, Factor, Problem, Solved, status_where
from .qr import QR
from .scaling import finite
from .tiling import repair

T = TypeVar("T")

# The median size of a standard normal error.
MEDIAN_SIZE = statistics.NormalDist().inv_cdf(0.75)
# Reweighting falls short of Newton's step by about this factor. Anything under 2 still descends.
RELAXATION = 1.2
# The median has corners, across which the scale can swing for ever. A swing back of over this share
# halves the scale's steps, and each steady step lengthens them again by the second factor.
SWING, RECOVERY = 0.5, 1.5
# A loss with several minima takes over once Huber's steps are under this many scales.
HANDOVER = 0.05
# The batch is visited in tiles of this share, each until this share of it is left unfinished. Those
# are then gathered afresh, so that a slow problem does not keep its neighbours iterating.
TILE_SHARE = 1 / 8
STRAGGLERS = 1 / 8


@dataclasses.dataclass(frozen=True)
class Huber:
    """Squares up to `tuning` scales from the fit, and absolute values beyond."""

    tuning: float = 1.345  # 95% efficient for normal errors
    convex: ClassVar[bool] = True

    def weight(self, u: Array) -> Array:
        return self.tuning / jnp.where(jnp.abs(u) > self.tuning, jnp.abs(u), self.tuning)


@dataclasses.dataclass(frozen=True)
class Bisquare:
    """Tukey's loss, which ignores the rows more than `tuning` scales from the fit."""

    tuning: float = 4.685  # 95% efficient for normal errors
    convex: ClassVar[bool] = False

    def weight(self, u: Array) -> Array:
        u = jnp.where(jnp.abs(u) < self.tuning, u / self.tuning, 1)
        return jnp.square(1 - u * u)


Loss = Huber | Bisquare


class Line(NamedTuple):
    """The fitted values `height + (X − shift)·coef`."""

    coef: Array  # [..., p]
    height: Array  # [...]
    shift: Array  # [..., p]

    def residuals(self, X: Array, y: Array) -> Array:
        return (y - self.height[..., None]) - matvec(X - self.shift[..., None, :], self.coef)

    def rounding(self, X: Array, least: Array) -> Array:
        """`[..., n]`: how far from zero rounding alone may put each residual; never zero."""
        info, sizes = jnp.finfo(X.dtype), jnp.abs(self.coef)
        common = dot(jnp.abs(self.shift), sizes) + jnp.abs(self.height) + least
        return jnp.maximum(info.eps * (matvec(jnp.abs(X), sizes) + common[..., None]), info.tiny)


def least_size(y: Array, counts: Array) -> Array:
    """The least y that is not zero. It sets a unit where most are zero, and the fit vanishes."""
    return finite(jnp.where(counts & (jnp.abs(y) > 0), jnp.abs(y), jnp.inf).min(-1))


class State(NamedTuple):
    """How far each problem has come."""

    line: Line
    factor: Factor  # of the first step, but with the last one's verdict on rank
    scale: Array  # [...]
    drift: Array  # [...]: the last gap between the residuals' scale and the one in use
    damping: Array  # [...]: the share of that gap that a step closes
    steps: Array  # [...]
    own_loss: Array  # [...]: whether the start with Huber's loss is over
    active: Array  # [...]
    status: Array  # [...]


@dataclasses.dataclass(frozen=True)
class Reweighting:
    """Stops when a step moves the fitted values by under `tol` scales."""

    loss: Loss
    max_steps: int
    tol: float | None

    def solve(self, problem: Problem, repairs: bool) -> State:
        """Fit each target alone, given at least one row and one feature.

        Without `repairs` it compiles sooner, and leaves ILL_CONDITIONED where they were needed.
        """

        def each_target(problem: Problem) -> tuple[None, State]:
            return None, self._iterate(targets_apart(problem), repairs)

        if math.prod(problem.batch) * problem.Y.shape[-1] == 0:
            return self._start(targets_apart(problem))
        return batched(each_target)(lax.stop_gradient(problem))[1]  # type: ignore[arg-type,return-value]

    def _iterate(self, problem: Problem, repairs: bool) -> State:
        def advance(tile: Problem, state: tuple[State, None], _: object) -> tuple[State, None]:
            few = STRAGGLERS * state[0].active.sum().astype(jnp.float32)
            w = tile.row_weights()
            w = jnp.ones_like(tile.Y[..., 0]) if w is None else w
            tile = tile.replace(weights=w, drop=Drop.NOTHING, statistics=False)
            y = tile.Y[..., 0]
            least = least_size(y, w > 0)
            return lax.while_loop(
                lambda carry: carry[0].active.sum().astype(jnp.float32) > few,
                lambda carry: self._step(tile, repairs, least, *carry),
                (state[0], state[0].line.residuals(tile.X, y)),
            )[0], None

        def visit_active(state: State) -> State:
            flagged = state.active[..., None]
            return repair(advance, problem, (state, None), flagged, share=TILE_SHARE)[0]

        return lax.while_loop(lambda state: state.active.any(), visit_active, self._start(problem))

    def _start(self, problem: Problem) -> State:
        batch, dtype = problem.batch, problem.X.dtype
        one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[len(batch) :], dtype), problem)
        like = jax.eval_shape(solve_normal_equations, one)[0][0]
        factor = jax.tree.map(lambda a: jnp.zeros(batch + a.shape, a.dtype), like)
        row, zero = jnp.zeros((*batch, problem.X.shape[-1]), dtype), jnp.zeros(batch, dtype)
        count, own = jnp.zeros(batch, jnp.int32), jnp.full(batch, self.loss.convex)
        line = Line(row, zero, row)
        return State(line, factor, zero, zero, zero + 1, count, own, jnp.ones(batch, bool), count)

    def _step(
        self, problem: Problem, repairs: bool, least: Array, state: State, r: Array
    ) -> tuple[State, Array]:
        """One weighted solve, from the residuals `r`. The first is plain least squares."""
        X, prior, first = problem.X, problem.weights, state.steps == 0
        assert prior is not None
        counts, root = prior > 0, jnp.sqrt(prior)
        sizes = jnp.abs(r * root)
        sizes = jnp.where(counts & (sizes < jnp.inf), sizes, jnp.inf)
        nobs = jnp.where(state.active, state.factor.nobs, 0)
        low, high = middle_values(sizes, nobs, state.scale * MEDIAN_SIZE)
        found = (low / 2 + high / 2) / MEDIAN_SIZE
        drift = jnp.where(state.steps > 1, found - state.scale, 0)
        trend = drift / nonzero(state.drift)
        damping = state.damping * jnp.where(trend < -SWING, 0.5, jnp.where(trend > 0, RECOVERY, 1))
        damping = jnp.minimum(damping, 1)
        scale = finite(found - (1 - damping) * drift)

        rounding = jnp.where(counts, root * state.line.rounding(X, least), 0)
        u = sizes / jnp.maximum(scale[..., None], rounding)
        weight = self.loss.weight(u)
        if not self.loss.convex:
            weight = jnp.where(state.own_loss[..., None], weight, Huber().weight(u))
        w = jnp.where(counts & ~first[..., None], prior * weight, prior)
        factor, estimate = _correction(
            problem.replace(Y=r[..., None], weights=w, min_obs=0), repairs
        )

        coef, shift, rise = estimate.coef[..., 0, :], state.line.shift, jnp.zeros_like(scale)
        if estimate.level is not None and factor.shift is not None and shift is not None:
            assert factor.offset is not None
            shift = jnp.where(first[..., None], factor.shift, shift)
            rise = estimate.level[..., 0] + dot((shift - factor.shift) - factor.offset, coef)
        stride = jnp.where(first, 1, jnp.full_like(rise, RELAXATION))
        line = Line(
            state.line.coef + stride[..., None] * coef, state.line.height + stride * rise, shift
        )
        before, r = r, line.residuals(X, problem.Y[..., 0])
        moved = jnp.where(counts, weight * (root * jnp.abs(r - before) - rounding), 0).max(-1)
        noise = rounding.sum(-1) / nobs.astype(r.dtype)
        moved = jnp.maximum(moved, jnp.abs(found - scale)) - noise

        tol = problem.eps**0.5 if self.tol is None else self.tol
        done = ~first & state.own_loss & (moved <= tol * scale)
        status = estimate.status[..., 0]
        too_few = first & (factor.nobs < problem.min_obs)
        status = jnp.maximum(status, jnp.where(too_few, Status.TOO_FEW_ROWS.value, status))
        done |= (status >= Status.ILL_CONDITIONED.value) | (first & (factor.nobs == 0))
        spent = ~done & (state.steps >= self.max_steps)

        kept = _choose(first, factor, state.factor)
        new = State(
            line=line,
            factor=kept._replace(rank=factor.rank, cond=factor.cond, identified=factor.identified),
            scale=scale,
            drift=drift,
            damping=damping,
            steps=state.steps + 1,
            own_loss=state.own_loss | (~first & (moved <= HANDOVER * scale)),
            active=~done & ~spent,
            status=jnp.where(spent, Status.NOT_CONVERGED.value, status),
        )
        return _choose(state.active, new, state), r


def _correction(problem: Problem, repairs: bool) -> Solved:
    """Solve to half the digits, as the next step mends the rest: by Cholesky, or else by QR."""
    (factor, conditioning), (estimate, sizes) = solve_normal_equations(problem)
    # Residuals that are all zero look like ones whose squares underflow.
    in_range = jnp.isfinite(sizes.terms)
    in_range |= lax.cond(in_range.all(), lambda: in_range, lambda: (problem.rows()[1] == 0).all(-2))
    trusted = is_refinable(problem, conditioning) & in_range
    solved = factor, estimate._replace(status=status_where((~trusted, Status.ILL_CONDITIONED)))

    def by_qr(tile: Problem, *_: object) -> Solved:
        factor, estimate = QR().solve(tile)
        assert factor.root is not None
        p, m = factor.root.shape[-2:]
        root = jnp.pad(factor.root, [(0, 0)] * (factor.root.ndim - 1) + [(0, p - m)])
        return factor._replace(root=root), estimate

    return repair(by_qr, problem, solved, ~trusted) if repairs else solved


def _choose(mask: Array, new: T, old: T) -> T:
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(mask, range(mask.ndim, b.ndim)), a, b), new, old
    )
