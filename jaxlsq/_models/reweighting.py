"""M-estimates by iteratively reweighted least squares, with the scale taken from the median.

Each step solves for a correction from the current residuals, so that the solver's own rounding does
not limit convergence.
"""

import dataclasses
import functools
from typing import ClassVar, NamedTuple
lazy import statistics

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, choose, finite, is_jax, namespace, nonzero, only
from .._kernels.loops import if_any, varying_like, while_loop
from .._kernels.products import by_columns, dot, matvec, minus_row
from .._kernels.selection import middle_values
from .._methods.batching import batched
from .._methods.ladder import Ladder
from .._methods.targets import without_targets
from .._runners.host import runner_for
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._stages.error import Goal
from .._stages.rows import Rows
from .._stages.solved import Centre, Factor
from .._stages.spec import Keep
from .._status import Status

# The median size of a standard normal error.
MEDIAN_SIZE = statistics.NormalDist().inv_cdf(0.75)
# Reweighting falls short of Newton's step by about this factor. Anything under 2 still descends.
RELAXATION = 1.2
# The median has corners, across which the scale can swing for ever. A swing back of over this share
# halves the scale's steps, and each steady step lengthens them again by the second factor.
SWING, RECOVERY = 0.5, 1.5
# A loss with several minima takes over once Huber's steps are under this many scales.
HANDOVER = 0.05
# The search starts again from zero if least squares misses most rows by this many times their y.
WILD_START = 1000
# A tile iterates until this share of it is left unfinished. Those are then gathered afresh, so that
# a slow problem does not keep its neighbours iterating.
STRAGGLERS = 1 / 8
WORK = Work(4, sizes.REWEIGHTING_SHARE)
# A step needs only half the digits, since the next one mends the rest.
WITH_QR, WITHOUT_QR = Ladder(Goal.DESCENT), Ladder(Goal.DESCENT, last=1)


@dataclasses.dataclass(frozen=True)
class Huber:
    """Squares up to `tuning` scales from the fit, and absolute values beyond."""

    tuning: float = 1.345  # 95% efficient for normal errors
    convex: ClassVar[bool] = True

    def weight(self, u: Array) -> Array:
        return self.tuning / only(abs(u) > self.tuning, abs(u), self.tuning)

    def slope(self, u: Array) -> Array:
        """The derivative of `u·weight(u)`."""
        return (abs(u) <= self.tuning).astype(u.dtype)


@dataclasses.dataclass(frozen=True)
class Bisquare:
    """Tukey's loss, which ignores the rows more than `tuning` scales from the fit."""

    tuning: float = 4.685  # 95% efficient for normal errors
    convex: ClassVar[bool] = False

    def weight(self, u: Array) -> Array:
        return (1 - self._square(u)) ** 2

    def slope(self, u: Array) -> Array:
        """The derivative of `u·weight(u)`."""
        return (1 - self._square(u)) * (1 - 5 * self._square(u))

    def _square(self, u: Array) -> Array:
        return only(abs(u) < self.tuning, u / self.tuning, 1) ** 2


Loss = Huber | Bisquare


def farthest(loss: Loss, like: Array) -> float:
    """The most scales from the fit that a row is taken to lie.

    Beyond its threshold neither loss pulls any harder, so this changes no solution. It keeps
    weights from underflow, and keeps a solve's rounding, eps·√w·|r|, under √eps scales.
    """
    return max(loss.tuning, Huber.tuning) / float(np.finfo(like.dtype).eps)


class Plane(NamedTuple):
    """The fitted values `height + (X − shift)·coef`."""

    coef: Array  # [..., p]
    height: Array  # [...]
    shift: Array  # [..., p]

    def residuals(self, X: Array, y: Array) -> Array:
        return (y - self.height[..., None]) - matvec(minus_row(X, self.shift), self.coef)

    def rounding(self, X: Array, least: Array) -> Array:
        """`[..., n]`: how far from zero rounding alone may put each residual; never zero."""
        info, coef = np.finfo(X.dtype), abs(self.coef)
        common = dot(abs(self.shift), coef) + abs(self.height) + least
        return namespace(X).maximum(
            info.eps * (matvec(abs(X), coef) + common[..., None]), info.tiny
        )


def least_size(y: Array, counts: Array) -> Array:
    """The least y that is not zero. It sets a unit where most are zero, and the fit vanishes."""
    return finite(only(counts & (abs(y) > 0), abs(y), np.inf).min(-1))


class State(NamedTuple):
    """How far each problem has come."""

    plane: Plane
    factor: Factor  # of the first step, but with the last one's verdict on rank
    rung: Array  # [...]: of the last step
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

    def solve(self, run: Runner) -> State:
        """Fit problems that have one target each, a feature, and as many rows as features."""

        def iterate(source: Dense) -> State:
            own, start = run.over(source), self._start(source)
            if is_jax(source.rows.X):
                return self._iterate(own, varying_like(start, source), WITH_QR)
            # A compiled step holds its repairs, so they are left out until a problem needs them.
            state = self._iterate(own, start, WITHOUT_QR)
            if not (again := state.status == Status.ILL_CONDITIONED.value).any():
                return state
            start = trees.map(np.array, _choose(again, self._start(source), state))
            return self._iterate(own, start, WITH_QR)

        return batched(iterate, run.source)

    def _iterate(self, run: Runner, state: State, ladder: Ladder) -> State:
        def advance(tile: Runner, state: State) -> State:
            return tile.call(_advance, state, method=self, ladder=ladder)

        def visit_active(state: State) -> State:
            return run.where(state.active, advance, state, state, work=WORK)

        return while_loop(lambda state: state.active.any(), visit_active, state)

    def _start(self, source: Dense) -> State:
        xp, p, spec = namespace(source.rows.X), source.features, source.spec

        def full(
            *shape: int, value: float = 0, dtype: type | np.dtype = source.rows.dtype
        ) -> Array:
            return xp.full(source.batch + shape, value, dtype)

        factor = Factor(
            root=full(p, p),
            rank=full(dtype=np.int32),
            cond=full(),
            nobs=full(dtype=np.int32),
            identified=full(spec.intercept + p, dtype=bool),
            centre=Centre(full(p), full(p), full()) if spec.intercept else None,
            log_weights=None,
        )
        return State(
            plane=Plane(full(p), full(), full(p)),
            factor=factor,
            rung=full(dtype=np.int8),
            scale=full(),
            drift=full(),
            damping=full(value=1),
            steps=full(dtype=np.int32),
            own_loss=full(value=self.loss.convex, dtype=bool),
            active=full(value=True, dtype=bool),
            status=full(dtype=np.int32),
        )


def _advance(source: Dense, state: State, *, method: Reweighting, ladder: Ladder) -> State:
    """Iterate on one tile until only its stragglers are left."""
    rows, xp = source.rows, namespace(source.rows.X)
    X, y = (a.astype(rows.dtype, copy=False) for a in (rows.X, rows.Y[..., 0]))
    w = xp.ones_like(y) if (given := rows.row_weights()) is None else given
    clean = source.replace(rows=Rows(by_columns(X), y[..., None], w, rows.dtype), in_place=False)
    step = functools.partial(_step, method, ladder, clean, least_size(y, w > 0))
    few = STRAGGLERS * state.active.sum().astype(np.float32)

    def going(carry: tuple[State, Array]) -> Array:
        return carry[0].active.sum().astype(np.float32) > few

    return while_loop(going, lambda carry: step(*carry), (state, state.plane.residuals(X, y)))[0]


def _step(
    method: Reweighting, ladder: Ladder, source: Dense, least: Array, state: State, r: Array
) -> tuple[State, Array]:
    """One weighted solve, from the residuals `r`. The first is plain least squares."""
    rows, spec, first = source.rows, source.spec, state.steps == 0
    xp, X, prior = namespace(r), rows.X, rows.weights
    assert prior is not None
    counts, sqrt_w = prior > 0, xp.sqrt(prior)
    errors = abs(r * sqrt_w)
    errors = only(counts & (errors < np.inf), errors, np.inf)
    found, rescaled = _rescaled(state, errors)
    scale = rescaled.scale

    rounding = only(counts, sqrt_w * state.plane.rounding(X, least), 0)
    unit = xp.maximum(scale[..., None], rounding)
    reach = only(~first[..., None], farthest(method.loss, r) * unit / sqrt_w, np.inf)
    pulled = xp.clip(r, -reach, reach)
    u = abs(pulled * sqrt_w) / unit
    weight = method.loss.weight(u)
    if not method.loss.convex:
        weight = xp.where(state.own_loss[..., None], weight, Huber().weight(u))
    w = only(counts & ~first[..., None], prior * weight, prior)
    options = spec.replace(min_obs=0 * spec.min_obs, weighted=False)
    correction = Dense(rows.replace(Y=pulled[..., None], weights=w), options)
    solved = ladder.solve(runner_for(correction), Keep.COVARIANCE)
    solved = without_targets(solved, first.ndim)

    factor, shift, rise = solved.factor, state.plane.shift, 0.0
    if (centre := factor.centre) is not None:
        shift = choose(first, centre.shift, shift)
        rise = solved.y_mean + dot((shift - centre.shift) - centre.offset, solved.coef)
    stride = xp.where(first, 1, xp.full_like(scale, RELAXATION))
    plane = Plane(
        state.plane.coef + stride[..., None] * solved.coef,
        state.plane.height + stride * rise,
        shift,
    )
    before, r = r, plane.residuals(X, rows.Y[..., 0])
    plane, r = if_any(first, lambda: _tamed(plane, r, rows, least, first), lambda: (plane, r))
    moved = only(counts, weight * (sqrt_w * abs(r - before) - rounding), 0).max(-1)
    noise = rounding.sum(-1) / state.factor.nobs.astype(r.dtype)
    moved = xp.maximum(moved, abs(found - scale)) - noise

    tol = spec.eps**0.5 if method.tol is None else method.tol
    too_few = first & spec.too_few(factor.nobs)
    status = xp.maximum(solved.status, xp.where(too_few, Status.TOO_FEW_ROWS.value, solved.status))
    done = (~first & state.own_loss & (moved <= tol * scale)) | (first & (factor.nobs == 0))
    done = done | (status >= Status.ILL_CONDITIONED.value)
    spent = ~done & (state.steps >= method.max_steps)

    kept = _choose(first, factor, state.factor)
    new = rescaled._replace(
        plane=plane,
        factor=kept._replace(rank=factor.rank, cond=factor.cond, identified=factor.identified),
        rung=solved.rung,
        steps=state.steps + 1,
        own_loss=state.own_loss | (~first & (moved <= HANDOVER * scale)),
        active=~done & ~spent,
        status=xp.where(spent, Status.NOT_CONVERGED.value, status),
    )
    return _choose(state.active, new, state), r


def _tamed(plane: Plane, r: Array, rows: Rows, least: Array, first: Array) -> tuple[Plane, Array]:
    """The plane and its residuals, or zero and y where that is a far better start.

    Steps shed only a share of a start that fill values have thrown far off, and the rounding of
    such a start would stay for ever in any direction that the data do not determine.
    """
    assert rows.weights is not None
    xp, y, counts = namespace(r), rows.Y[..., 0], rows.weights > 0
    is_near = abs(r) / WILD_START <= xp.maximum(abs(y), least[..., None])
    is_wild = first & ((counts & ~is_near).sum(-1) > (counts & is_near).sum(-1))
    coef, height = (choose(~is_wild, a, 0) for a in (plane.coef, plane.height))
    return plane._replace(coef=coef, height=height), choose(~is_wild, r, y)


def _rescaled(state: State, errors: Array) -> tuple[Array, State]:
    """The scale of the weighted `errors`, and the state after a damped step towards it."""
    xp = namespace(errors)
    nobs = xp.where(state.active, state.factor.nobs, 0)
    low, high = middle_values(errors, nobs, state.scale * MEDIAN_SIZE)
    found = (low / 2 + high / 2) / MEDIAN_SIZE
    drift = xp.where(state.steps > 1, found - state.scale, 0)
    trend = drift / nonzero(state.drift)
    damping = xp.where(trend > 0, xp.minimum(RECOVERY * state.damping, 1), state.damping)
    damping = xp.where(trend < -SWING, state.damping / 2, damping)
    scale = xp.where(state.steps > 0, finite(found - (1 - damping) * drift), 0)
    return found, state._replace(scale=scale, drift=drift, damping=damping)


def _choose[T](mask: Array, new: T, old: T) -> T:
    return trees.map(functools.partial(choose, mask), new, old)
