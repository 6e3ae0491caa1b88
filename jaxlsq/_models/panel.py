"""The job of a regression that has more than its rows: effects, controls, instruments or counts.

Each is an ordinary regression on other rows, with its degrees of freedom and residuals put right.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, finite, is_jax, namespace, nonzero, only
from .._kernels.products import dot
from .._methods.solve import Method, for_no_problems, solve
from .._methods.targets import without_targets
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._stages.rows import Drop
from .._stages.solved import Absorbed, Solved, status_where
from .._stages.spec import Keep
from .._statistics import inference, prediction
from .._statistics.labelled import Jackknifed
from .._statistics.sandwich import HC, Kind, spread_of, with_sandwich
from .._statistics.wald import FStatistic
from .._statistics.whitening import less_means, whiten
from .._status import Status
from .deletions import Explicit
from .instruments import second_stage
from .partialling import Nuisance, length, mean
from .remainder import Remainder, Removed, Terms, usable


class Panel(NamedTuple):
    solved: Solved
    removed: Removed
    first: FStatistic | None  # [..., d]


@dataclasses.dataclass(frozen=True)
class PanelJob:
    solver: Method
    cov: Kind
    endogenous: tuple[int, ...] = ()  # positions among the columns of X
    # If the covariance leaves rows out: the factors that need no dummies for that.
    implicit: tuple[int, ...] | None = None

    def __call__(self, run: Runner, nuisance: Nuisance) -> Panel:
        source: Dense = run.source
        axes = len(source.batch)
        if math.prod(source.batch) * source.targets == 0:
            one = trees.map(
                lambda a: namespace(a).zeros((1,) * axes + a.shape[axes:], a.dtype), nuisance
            )
            one = one.replace(target_weights=trees.map(lambda a: a[..., :1], one.target_weights))
            return for_no_problems(lambda blank: self(run.over(blank), one), source)
        if source.rows.has_targets_apart or nuisance.target_weights is not None:
            apart, weights = source.targets_apart(), nuisance.target_weights
            if weights is not None:
                rows, spec = (
                    apart.rows.replace(weights=weights.mT),
                    apart.spec.replace(weighted=True),
                )
                apart = apart.replace(rows=rows, spec=spec)
            own = trees.with_axis(nuisance.replace(target_weights=None), axes)
            return without_targets(self(run.over(apart), own), axes + 1)

        step = functools.partial(self._of_tile, _shared(run, nuisance))
        work = Work(0, tiles=sizes.ABSORBED_TILES)
        return run.over(source.replace(in_place=False)).map(step, nuisance, work=work)

    def _of_tile(self, shared: Terms | None, run: Runner, nuisance: Nuisance) -> Panel:
        left = Remainder.of(run, nuisance, shared, self.cov)
        explicit = None
        if self.implicit is not None:
            explicit = Explicit.of(run, nuisance, left.basis, left.weights, self.implicit)
        tile, first = _Tile(run, self, nuisance, left, explicit), None
        reduced, status, basis = tile.reduced(), left.status, None
        second = reduced
        if left.instruments is not None:
            # Only the variance of y can be known.
            cov = "classical" if self.cov == "known" else self.cov
            stages = tile.solve, functools.partial(tile.with_covariance, cov)
            second, first, own, basis = second_stage(
                reduced, left.instruments, self.endogenous, *stages
            )
            status = namespace(own).maximum(status, own)
        if basis is not None and isinstance(self.cov, Jackknifed):
            solved = tile.with_covariance(self.cov, reduced, tile.solve(second), basis())
        else:
            solved = tile.with_covariance(self.cov, second, tile.solve(second))
        solved = tile.with_shares(solved).with_status(status)
        if first is not None:  # Two stages maximise no likelihood.
            unknown = namespace(solved.coef).full(
                solved.factor.nobs.shape, np.nan, solved.coef.dtype
            )
            solved = solved._replace(factor=solved.factor._replace(log_weights=unknown))
            first = trees.map(lambda a: only(~solved.failed[..., None], a), first)
        return Panel(solved, left.removed(solved), first)


def _shared(run: Runner, nuisance: Nuisance) -> Terms | None:
    """Those of all the tiles on the host, if they all have the same terms and weights."""
    rows, axes = run.source.rows, len(run.source.batch)
    if is_jax(rows.X) or rows.drop is not Drop.NOTHING or axes != 1:
        return None
    if any(len(a) > 1 for a in trees.leaves((rows.weights, nuisance))):
        return None
    return Terms.of(run, nuisance, nuisance.row_weights(rows))


class _Tile(NamedTuple):
    """Regressions on what is `left` of the problems of `run`."""

    run: Runner
    job: PanelJob
    nuisance: Nuisance
    left: Remainder
    explicit: Explicit | None

    def reduced(self) -> Dense:
        (rows, spec), left = (self.run.source.rows, self.run.source.spec), self.left
        rows = rows.replace(X=left.X, Y=left.Y, weights=left.weights, drop=Drop.NOTHING)
        spec = spec.replace(intercept=spec.intercept and not self.nuisance.absorbs)
        return Dense(rows, spec.with_cutoff(left.cutoff))

    def solve(self, source: Dense) -> Solved:
        xp, left, spec = namespace(source.rows.X), self.left, source.spec
        if self.nuisance.counts is None:
            solved = solve(self.run.over(source), self.job.solver)
        else:
            solved = self._solve_counted(source, self.nuisance.counts)
        blank = xp.zeros_like(left.rank, source.rows.dtype)
        return solved._replace(
            ridge=None if spec.ridge is None else spec.ridge[..., None, :],
            absorbed=Absorbed(left.rank, left.nested, blank, blank, left.has_constant),
        )

    def _solve_counted(self, source: Dense, counts: Array) -> Solved:
        """The weights hold the `counts` already, so only the tallies are left to put right."""
        xp, spec, w = namespace(source.rows.X), source.spec, usable(source.rows.weights)
        assert w is not None
        plain = spec.replace(min_obs=xp.minimum(spec.min_obs, 1), weighted=False)
        solved = solve(self.run.over(source.replace(spec=plain)), self.job.solver)
        if spec.keep is Keep.COEF:
            return solved
        counts = only(w != 0, counts[..., None, :], 0)
        nobs, logs = counts.astype(int).sum(-1), None
        if spec.likelihood:
            logs = dot(counts, xp.log(nonzero(w / nonzero(counts))))
        solved = solved._replace(factor=solved.factor._replace(nobs=nobs, log_weights=logs))
        return solved.with_status(
            status_where((nobs < spec.min_obs[..., None], Status.TOO_FEW_ROWS))
        )

    def with_covariance(
        self, cov: Kind, source: Dense, solved: Solved, instruments: Array | None = None
    ) -> Solved:
        """White's sums each row's own score, so there counts and absorbed leverage change r."""
        counts, run = self.nuisance.counts, self.run
        explicit, is_white = self.explicit, isinstance(cov, HC)
        if solved.factor.root is None or (
            explicit is None and not (is_white and counts is not None)
        ):
            return with_sandwich(run.over(source), solved, cov)
        if explicit is not None and isinstance(cov, Jackknifed):
            return solved._replace(spread=explicit.spread(run, source, solved, cov, instruments))
        assert isinstance(cov, HC)
        rows, X = source.rows, source.rows.X[..., None, :, :]
        r = finite(prediction.residuals(solved, X, rows.Y.mT))
        each = 1 if counts is None else only(counts > 0, counts, 1)[..., None, :]
        own = r
        if cov.variant > 1:
            w = 1 if rows.weights is None else finite(rows.weights)[..., None, :] / each
            own, cov = self._inflated(solved, X, r, w, cov.variant), HC(0)
        rows = rows.replace(Y=rows.Y + (own / each**0.5 - r).mT)
        spread = spread_of(run.over(source.replace(rows=rows)), solved, cov, is_balanced=False)
        return solved._replace(spread=spread)

    def _inflated(self, solved: Solved, X: Array, r: Array, w: Array | int, variant: int) -> Array:
        """The residuals of HC2 or HC3, for rows of these weights."""
        z = whiten(solved, less_means(solved, X))
        free = 1 - w * (dot(z, z) + (0 if self.explicit is None else self.explicit.leverage()))
        has_room = free > np.finfo(r.dtype).eps ** 0.5
        # A row that is fitted exactly gets the pooled variance, as it does among explicit columns.
        pooled = finite(inference.sigma(solved))[..., None] / only(w > 0, w, 1) ** 0.5
        return only(has_room, r / only(has_room, free, 1) ** (variant / 2 - 0.5), pooled)

    def with_shares(self, solved: Solved) -> Solved:
        """With the share that is unexplained of y, and of what the absorbed terms leave of it."""
        (rows, spec), left = (self.run.source.rows, self.run.source.spec), self.left
        if solved.absorbed is None or not (self.nuisance.absorbs or self.job.endogenous):
            return solved._replace(absorbed=None)
        w, given = usable(left.weights), finite(rows.Y.mT.astype(rows.dtype, copy=False))

        def share(y: Array, is_centred: bool) -> Array:
            for _ in range(2 * is_centred):  # The second time removes the rounding of the mean.
                y = y - mean(y, w)
            total = length(y, w)
            defined = (total > 0) & ~solved.failed
            return only(defined, (only(defined, solved.residual, 0) / nonzero(total)) ** 2)

        overall = share(given, self.nuisance.has_constant(spec))
        within = share(left.Y.mT, solved.has_intercept)
        return solved._replace(
            absorbed=solved.absorbed._replace(unexplained=overall, within=within)
        )
