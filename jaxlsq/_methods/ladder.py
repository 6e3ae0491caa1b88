"""The ladder: solve every problem the fast way, estimate its error, and repair where needed.

1. The normal equations, from one pass over the rows.
2. One Newton step from the true residuals, with the same factor. Where the third would cost far
   more, further steps in doubled precision.
3. QR, the SVD of its triangle where the rank is in doubt, and refinement in doubled precision.

Under side conditions, each rung also searches for the coefficients to hold: by block pivoting on
the first two, and by a descent on the third.

It is written once, for every source and both runners. Each named method is a way to climb it.
"""

import dataclasses
import functools
from typing import Any, Protocol, runtime_checkable

import numpy as np

from .._kernels import blocks, sizes
from .._kernels.arrays import Array, namespace, only
from .._kernels.doubled import Doubled
from .._kernels.gram import Moments
from .._kernels.products import diagonal
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._stages import error, newton, normal, pivoting, qr, refinement, side_qr, wide
from .._stages.error import Bounds, Goal, Need, Summing
from .._stages.narrowing import Narrowed
from .._stages.rows import Origin
from .._stages.scaling import Scaling
from .._stages.solved import Solved, status_where
from .._stages.spec import Keep, Spec
from .._status import Status
from .targets import map_blocks, repair

FIRST_RUNG = Work(1, sums_only=True)
SECOND_RUNG = Work(1, sizes.SECOND_RUNG_SHARE)
THIRD_RUNG = Work(4, sizes.THIRD_RUNG_SHARE, copies=True)


class HasMoments(Protocol):
    """What the first rung asks of a source."""

    @property
    def spec(self) -> Spec: ...

    @property
    def summing(self) -> Summing: ...

    def moments(self) -> tuple[Moments, Origin | None]: ...


class HasTriangle(Protocol):
    """What the third rung asks of a source."""

    @property
    def spec(self) -> Spec: ...

    def triangle(self) -> tuple[Array, Scaling]: ...


@runtime_checkable
class Refinable(Protocol):
    """A source that can read its rows again, in doubled precision."""

    def exact_gradient(
        self, scaling: Scaling, coef: Doubled, intercept: Doubled
    ) -> refinement.ExactGradient: ...


@dataclasses.dataclass(frozen=True)
class Ladder:
    """A direct method.

    Attributes:
        goal: What the normal equations are held to; None to begin at the third rung.
        last: The last rung that it climbs to. What needs a later one is `ILL_CONDITIONED`.
        always_svd: Whether it takes the SVD even where the rank is certain.
        slack: The relative error, in eps, to which it refines; None for no refinement.
    """

    goal: Goal | None
    last: int = 3
    always_svd: bool = False
    slack: float | None = None

    work = FIRST_RUNG

    def solve(self, run: Runner, keep: Keep) -> Solved:
        """Solve the problems of `run`, and keep this much of the answer."""
        source, third = run.source, functools.partial(self._third, keep)
        if not source.has_moments or (source.rereads and self._skips_to_third(source)):
            return map_blocks(run, third, THIRD_RUNG)
        solved, flags = run.map(functools.partial(self._first_two, keep), work=FIRST_RUNG)
        if self.last == 1:  # The caller climbs again, so the cause need not be found.
            return solved.with_status(status_where((flags, Status.ILL_CONDITIONED)))
        if not source.rereads:  # Its flagged problems come from a source that has more.
            again = functools.partial(self.solve, keep=keep)
            return run.where(flags.any(-1), again, solved, work=THIRD_RUNG._replace(cost=1))
        if self.last == 3:
            return repair(run, flags, third, solved, THIRD_RUNG)
        return run.where(flags.any(-1), _give_up, solved, solved, flags, work=THIRD_RUNG)

    def _skips_to_third(self, source: Dense) -> bool:
        is_singular = source.rows_in_all < source.features and source.spec.ridge is None
        if source.spec.sides is not None and (is_singular or source.is_wide):
            return True  # The n × n form has no faces.
        return self.goal is None or (
            self.goal is Goal.PROMISE and is_singular and not source.is_wide
        )

    def _first_two(self, keep: Keep, run: Runner) -> tuple[Solved, Array]:
        """Both on one tile, while its rows are in the cache. Also gives what is left to do."""
        source = run.source
        if source.is_wide and self.goal is Goal.PROMISE:
            solved, flags = run.call(_by_rows, with_root=keep is Keep.COVARIANCE)
            return solved.trimmed(keep), flags
        # Without refinement, only a residual can need the second rung.
        is_refined = self.goal is not Goal.HALF_DIGITS
        has_second = (is_refined or source.spec.keep > Keep.COEF) and source.rereads
        if self.last == 1:
            solved, needs, _ = run.call(_first_rung, goal=self.goal, keep=keep, hands_on=False)
            return solved, run.read(needs) >= (Need.RSS if has_second else Need.STEP)
        # A compiled call would spend a fifth of its time on handing out a small factor.
        is_cheap = has_second and run.compiles and source.features <= sizes.FUSED_COLUMNS
        hands_on = has_second and (keep is Keep.COVARIANCE or not is_cheap)
        solved, needs, bounds = run.call(_first_rung, goal=self.goal, keep=keep, hands_on=hands_on)
        needs = run.read(needs)
        if has_second:

            def second(part: Runner, *given: Any) -> tuple[Solved, Array]:
                return part.read(part.call(_second_rung, *given, goal=self.goal, keep=keep))

            flags, first = (
                ((needs == Need.RSS) | (needs == Need.STEP)).any(-1),
                bounds and (solved, bounds),
            )
            solved, needs = run.where(
                flags, second, (solved.trimmed(keep), needs), first, needs, work=SECOND_RUNG
            )
        return solved.trimmed(keep), needs >= Need.STEP

    def _third(self, keep: Keep, run: Runner) -> Solved:
        return run.call(_third_rung, ladder=self, keep=keep)


def _first_rung(
    source: HasMoments, *, goal: Goal | None, keep: Keep, hands_on: bool
) -> tuple[Solved, Array, Bounds | None]:
    """The answer, its `Need`, and if it `hands_on` all that the second needs."""
    keep_root = keep is Keep.COVARIANCE or not source.spec.has_edges
    solved, bounds, needs = judged(source, *source.moments(), goal=goal, keep_root=keep_root)
    return (solved, needs, bounds) if hands_on else (solved.trimmed(keep), needs, None)


def judged(
    source: HasMoments,
    sums: Moments,
    origin: Origin | None,
    *,
    goal: Goal | None,
    keep_root: bool = True,
) -> tuple[Solved, Bounds, Array]:
    """The solution, its bounds, and `[..., k]` its `Need`."""
    xp, spec = namespace(sums.yy), source.spec
    solved, bounds = _solve_moments(sums, origin, spec, keep_root=keep_root)
    if goal is None:
        needs = xp.full(solved.status.shape, Need.QR)
    else:
        needs = error.judge(solved, bounds, spec, goal, source.summing)
    assert sums.nobs is not None
    too_few = spec.too_few(sums.nobs)[..., None]
    if sums.invalid is not None:
        invalid = sums.invalid | spec.is_invalid()[..., None]
        status = status_where((too_few, Status.TOO_FEW_ROWS), (invalid, Status.INVALID_DATA))
    elif xp is np and not np.count_nonzero(too_few):
        return solved, bounds, needs
    else:  # Bad data spoil the sums. So does overflow, and the third rung tells the two apart.
        squares = blocks.add(diagonal(block).sum(-1) for (i, j), block in sums.xx.items() if i == j)
        valid = xp.isfinite(squares[..., None] + sums.yy) & ~spec.is_invalid()[..., None]
        status = status_where((too_few & valid, Status.TOO_FEW_ROWS))
    return solved.with_status(status), bounds, only(status == 0, needs, Need.NOTHING)


def _solve_moments(
    sums: Moments, origin: Origin | None, spec: Spec, *, keep_root: bool
) -> tuple[Solved, Bounds]:
    if spec.sides is None:
        return normal.solve_moments(sums, origin, spec)
    return pivoting.solve_moments(sums, origin, spec, keep_root=keep_root)


def _by_rows(source: Dense, *, with_root: bool) -> tuple[Solved, Array]:
    solved, done = wide.solve_by_rows(source.rows, source.spec, with_root=with_root)
    too_few = source.spec.too_few(solved.factor.nobs[..., 0])[..., None]
    return solved.with_status(status_where((done & too_few, Status.TOO_FEW_ROWS))), ~done


def _second_rung(
    source: Dense, first: tuple[Solved, Bounds] | None, needs: Array, *, goal: Goal, keep: Keep
) -> tuple[Solved, Array]:
    xp, spec, stepping = namespace(needs), source.spec, needs == Need.STEP
    solved, bounds = first or _solve_moments(*source.moments(), spec, keep_root=True)
    search = functools.partial(pivoting.step, bounds=bounds, spec=spec)
    move = search if spec.has_edges else newton.along_root
    stepped = newton.take_step(solved, source.gradient(solved), spec.ridge, bounds.total, move)
    if goal is Goal.HALF_DIGITS:  # A residual from the moments has lost the other half.
        solved, is_left = solved.with_residual(stepped.residual, bounds.total), needs == Need.QR
    else:
        solved = stepped._replace(rung=xp.where(stepping, np.int8(2), solved.rung))
        is_left = (needs == Need.QR) | (
            stepping & ~error.judge_step(stepped, bounds, spec, source.summing)
        )
        if spec.has_edges:  # The search may have failed.
            is_left = is_left | ((needs != Need.NOTHING) & xp.isnan(stepped.residual))
        if source.has_dear_triangle:
            solved, is_done = _refined(source, solved, bounds, is_left & stepping)
            is_left = is_left & ~is_done
    return solved.trimmed(keep), xp.where(is_left, Need.QR, Need.NOTHING)


def _refined(source: Dense, solved: Solved, bounds: Bounds, wanted: Array) -> tuple[Solved, Array]:
    """Refine the `wanted` targets on NumPy, and say which of them that has settled.

    Their factor has half its digits and is in range, so it converges. But it cannot change a face.
    """
    spec, summing = source.spec, source.summing
    if spec.sides is not None:
        wanted = wanted & error.step_keeps_promise(solved, bounds, spec, summing)
    if not wanted.any():
        return solved, wanted
    scaling, contraction = (
        Scaling.unit(solved),
        error.step_contraction(solved, bounds, spec, summing),
    )
    gradient_at = functools.partial(source.exact_gradient, scaling)
    start = refinement.Start(solved, bounds.total, wanted, contraction)
    sides = spec.sides and spec.sides.usable()
    return refinement.refine(gradient_at, start, scaling, spec, refinement.SLACK, sides), wanted


def _third_rung(source: HasTriangle, *, ladder: Ladder, keep: Keep) -> Solved:
    spec = source.spec
    is_promised = ladder.goal is Goal.PROMISE and spec.ridge is not None and spec.sides is None
    if is_promised and isinstance(source, Dense) and source.is_wide:
        scaling = source.survey()
        narrow = Narrowed.of(source.rows, scaling, spec)
        solved = _third_rung(Dense(narrow.rows, narrow.spec), ladder=ladder, keep=Keep.COVARIANCE)
        solved = scaling.unscale(narrow.widen(solved, scaling))
        return wide.with_narrow_root(solved, source.rows, spec).trimmed(keep)
    T, scaling = source.triangle()
    solve = qr.solve_triangle if spec.sides is None else side_qr.solve_triangle
    solved, total = solve(T, scaling, spec, always_svd=ladder.always_svd)
    if ladder.slack is not None and isinstance(source, Refinable):
        gradient_at = functools.partial(source.exact_gradient, scaling)
        sides = None if spec.sides is None else side_qr.scaled_sides(spec, scaling)
        start = refinement.Start.of_qr(solved, total, scaling)
        solved = refinement.refine(gradient_at, start, scaling, spec, ladder.slack, sides)
    solved = scaling.unscale(solved).trimmed(keep)
    return solved if spec.sides is None else side_qr.finished(solved, spec, T.shape[-2])


def _give_up(run: Runner, solved: Solved, flags: Array) -> Solved:
    return run.call(_with_cause, solved, flags)


def _with_cause(source: Dense, solved: Solved, flags: Array) -> Solved:
    found = source.replace(spec=source.spec.replace(intercept=False)).survey().status
    doubt = status_where((flags, Status.ILL_CONDITIONED))
    return solved.with_status(namespace(found).maximum(found, doubt))
