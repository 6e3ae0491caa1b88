"""Inference for windows whose weights decay.

A decay d says how much a row matters, and not how noisy it is: its error still has the variance
σ²/w. So with G = Σ d·w·xxᵀ and G₂ = Σ d²·w·xxᵀ, the parameters have the covariance σ² G⁻¹G₂G⁻¹.

Such rows are worth `(Σd)²/Σd²` rows of equal weight (Kish), each of the weight `Σd²/Σd`. With that
many, the usual formulas give the degrees of freedom and σ.
"""

import dataclasses

import numpy as np

from .._kernels import blocks, trees
from .._kernels.arrays import Array, constant, finite, join, namespace, nonzero, pad, variation
from .._kernels.products import cross, matmul
from .._methods.ladder import FIRST_RUNG, THIRD_RUNG, HasMoments
from .._methods.schedule import Schedule
from .._runners.host import Host
from .._runners.runner import Runner
from .._sources.clock import Clock
from .._sources.runs import Runs
from .._sources.summary import Summarised
from .._stages.rows import Rows
from .._stages.solved import Effective, Solved, Spread
from .._stages.spec import Keep, Spec
from . import inference, sandwich
from .labelled import Labelled
from .sandwich import Sandwich
from .whitening import identity, less_means, whiten

# A sandwich first reads only the rows whose decay is over √eps divided by this.
HORIZON_MARGIN = 1024


def relative_to(since: Array, spec: Spec) -> Spec:
    """The options for weights that have not been multiplied by their common decay `since`."""

    def raised(penalty: Array) -> Array:
        # Beyond this factor the penalty leaves nothing of the coefficients in any case.
        xp, info = namespace(since, penalty), np.finfo(since.dtype)
        least = xp.maximum(info.tiny**0.5, constant(finite(penalty)) * (2 / info.max))
        return penalty / xp.maximum(since, xp.minimum(least, 1))

    sides = spec.sides and spec.sides._replace(lasso=trees.map(raised, spec.sides.lasso))
    return spec.replace(ridge=trees.map(raised, spec.ridge), sides=sides)


def effective_rows(schedule: Schedule, table: Rows, spec: Spec, clock: Clock) -> Effective:
    """What the rows that count are worth in each window."""
    xp, dtype, counts = namespace(table.X), table.dtype, table.counts()
    nothing = xp.zeros((len(counts), 1), dtype)
    marks = Rows(nothing, nothing, counts.astype(dtype), dtype)

    def total(clock: Clock) -> Array:
        run = schedule.runner(marks, _for_sums(spec), clock)
        return run.map(lambda tile: tile.call(_weight), work=FIRST_RUNG)

    decays, squares = total(clock), nonzero(total(clock.power(2)))
    return Effective(decays * decays / squares, squares / nonzero(decays))


def _for_sums(spec: Spec) -> Spec:
    return Spec(spec.min_obs, spec.cutoff, intercept=True, keep=Keep.FIT)


def _weight(source: HasMoments) -> Array:
    weight = source.moments()[0].weight
    assert weight is not None
    return weight[..., None]


def classical_spread(
    schedule: Schedule, table: Rows, spec: Spec, clock: Clock, solved: Solved
) -> Spread:
    """G₂ in whitened coordinates: from its sums, or from QR where the fit itself needed that."""
    run = schedule.runner(table, _for_sums(spec), clock.power(2))
    design = solved._replace(ridge=None, trace=None)
    rough = run.map(lambda tile, own: tile.call(_of_moments, own), design, work=FIRST_RUNG)

    def by_qr(tile: Runner, own: Solved) -> Array:
        return tile.call(_of_triangle, own)

    flags, change = (solved.rung == 3).any(-1), variation(finite(rough))
    meat = run.where(flags, by_qr, constant(rough), constant(design), work=THIRD_RUNG)
    return Spread(inference.sigma(solved), meat + change, None)


def _of_moments(source: HasMoments, solved: Solved) -> Array:
    sums, origin = source.moments()
    assert origin is not None and sums.x is not None and sums.weight is not None
    x, xx = join(sums.x), blocks.recut_upper(sums.xx, 1)[0, 0]
    first = join([sums.weight[..., None], x])[..., None, :]
    gram = join([first, join([x[..., None], xx], core=2)], -2, core=2)[..., None, :, :]
    B = _whitening(solved, origin.x)
    return matmul(B.mT, matmul(finite(gram), B))


def _of_triangle(source: Summarised, solved: Solved) -> Array:
    T, anchor = finite(source.triangles.T), finite(source.triangles.anchor)
    p = solved.coef.shape[-1]
    A = matmul(T[..., None, :, : p + 1], _whitening(solved, anchor[..., :p]))
    return cross(A, A)


def _whitening(solved: Solved, anchor: Array) -> Array:
    """`[..., 1, 1 + p, q]`: what takes a row `[1, x − anchor]` to whitened coordinates."""
    axes, p = solved.coef.ndim + 1, anchor.shape[-1]
    rows = [less_means(solved, anchor[..., None, None, :]), identity(anchor, p, axes)]
    lead = pad(identity(anchor, 1, axes - 1), -1, after=p)
    return whiten(solved, join(rows, -2, core=2), lead)


def sandwich_spread(runs: Runs, solved: Solved, kind: Sandwich) -> Spread:
    """A sandwich for each window, in a time that does not grow with its length.

    Rows past a horizon are left out, unless the rest then fall short of the fit's residual or
    leverage. That happens after a huge outlier, or if only old rows determine some parameter.
    """
    assert runs.clock is not None and runs.order is None
    kind = dataclasses.replace(kind, decays=True) if isinstance(kind, Labelled) else kind
    tolerance = runs.spec.eps**0.5
    first = np.empty_like(runs.start)
    first[runs.stop - 1] = runs.start
    first = runs.clock.horizon(first, np.log2(HORIZON_MARGIN / tolerance))[runs.stop - 1]

    def of_recent(tile: Runner, own: Solved) -> tuple[Spread, Array]:
        return sandwich.spread_of(tile, own, kind), sandwich.share_unseen(tile, own)

    def of_all(tile: Runner, own: Solved) -> Spread:
        return sandwich.spread_of(tile, own, kind)

    spread, unseen = Host(runs._replace(start=first)).map(of_recent, solved, work=sandwich.WORK)
    flags = (first > runs.start) & ((unseen > tolerance) & ~solved.failed).any(-1)
    return Host(runs).where(flags, of_all, trees.map(np.array, spread), solved, work=sandwich.WORK)
