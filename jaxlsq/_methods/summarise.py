"""Reduce rows to their triangles, by the first rung where it can be trusted, and else by QR."""

from .._kernels.arrays import Array
from .._runners.runner import Runner
from .._sources.dense import Dense
from .._stages import triangles
from .._stages.error import Goal, Need
from .._stages.triangles import Triangle
from .ladder import FIRST_RUNG, THIRD_RUNG, judged
from .targets import each_design_once, map_blocks, repair


def summarise(run: Runner, *, by_qr: bool) -> Triangle:
    """The summary `[..., k]` of each target's rows. The source has an intercept and no ridge."""

    def climb(source: Dense) -> Triangle:
        own = run.over(source)
        if by_qr or source.rows_in_all <= source.features + 1:
            return map_blocks(own, _by_qr, THIRD_RUNG)
        found, flags = own.map(_by_moments, work=FIRST_RUNG)
        return repair(own, flags, _by_qr, found, THIRD_RUNG)

    return each_design_once(climb, run.source)


def _by_moments(run: Runner) -> tuple[Triangle, Array]:
    return run.call(_of_moments)


def _of_moments(source: Dense) -> tuple[Triangle, Array]:
    sums, origin = source.moments()
    assert origin is not None
    solved, _, needs = judged(source, sums, origin, goal=Goal.PROMISE)
    return triangles.of_moments(sums, origin, solved), needs != Need.NOTHING


def _by_qr(run: Runner) -> Triangle:
    return run.call(_of_triangle)


def _of_triangle(source: Dense) -> Triangle:
    return triangles.of_scaled(*source.triangle())
