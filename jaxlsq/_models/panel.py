"""The job of a regression with fixed effects, controls or instruments."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, finite, is_jax, join, namespace, nonzero, only
from .._kernels.products import dot, matmul
from .._methods.solve import Method, for_no_problems, solve
from .._methods.targets import without_targets
from .._runners.runner import Runner, Work
from .._sources.dense import Dense
from .._stages.rows import Drop
from .._stages.solved import Absorbed, Solved, status_where
from .._stages.spec import Keep
from .._statistics import inference, prediction
from .._statistics.sandwich import HC, Clustered, Kind, with_sandwich
from .._statistics.wald import FStatistic
from .._statistics.whitening import whiten
from .._status import Status
from . import counting, partialling
from .effects import Levels, Solver
from .instruments import second_stage
from .partialling import Basis, Columns, Nuisance, length, mean


class Removed(NamedTuple):
    """The fitted terms that are not parameters. The arrays lead with the axes of `status`."""

    effects: tuple[Array, ...]  # [..., levels] for each factor; NaN for a level with no row
    sets: tuple[tuple[Array, Array], ...]  # as in `counting.Count`
    controls: Array | None  # [..., 1 + q]: a constant, and their coefficients


class Panel(NamedTuple):
    solved: Solved
    removed: Removed
    first: FStatistic | None  # [..., d]
    all_nested: Array  # [...]: whether the clusters nest every absorbed term


@dataclasses.dataclass(frozen=True)
class PanelJob:
    solver: Method
    cov: Kind
    endogenous: tuple[int, ...] = ()  # positions among the columns of X

    def __call__(self, run: Runner, nuisance: Nuisance) -> Panel:
        source: Dense = run.source
        axes = len(source.batch)
        if math.prod(source.batch) * source.targets == 0:
            one = trees.map(
                lambda a: namespace(a).zeros((1,) * axes + a.shape[axes:], a.dtype), nuisance
            )
            return for_no_problems(lambda blank: self(run.over(blank), one), source)
        if source.rows.has_targets_apart:
            apart = self(run.over(source.targets_apart()), trees.with_axis(nuisance, axes))
            return without_targets(apart, axes + 1)

        basis = None
        if nuisance.controls is not None:
            spec = source.spec.replace(intercept=source.spec.intercept or bool(nuisance.codes))
            basis = Basis.of(run, nuisance.controls, source.rows.weights, spec)
        step = functools.partial(self._of_tile, _shared_solver(source, nuisance))
        work = Work(0, tiles=sizes.ABSORBED_TILES)
        return run.over(source.replace(in_place=False)).map(step, nuisance, basis, work=work)

    def _of_tile(
        self, solver: Solver | None, run: Runner, nuisance: Nuisance, basis: Basis | None
    ) -> Panel:
        source: Dense = run.source
        left = _Left.of(run, nuisance, basis, solver, self.cov)
        absorbs = bool(nuisance.codes) or basis is not None
        rows = source.rows.replace(X=left.X, Y=left.Y, weights=left.weights, drop=Drop.NOTHING)
        xp, spec = namespace(left.Y), source.spec
        spec = spec.replace(intercept=spec.intercept and not absorbs).with_cutoff(left.cutoff)
        reduced, first = Dense(rows, spec), None

        def solved_of(problem: Dense) -> Solved:
            solved = solve(run.over(problem), self.solver)
            ridge = None if problem.spec.ridge is None else problem.spec.ridge[..., None, :]
            blank = xp.zeros_like(left.rank, problem.rows.dtype)
            absorbed = Absorbed(left.rank, left.nested, blank, blank, left.has_constant)
            return solved._replace(ridge=ridge, absorbed=absorbed)

        covariance = functools.partial(_with_covariance, run, self.cov, left.leverage)
        if left.instruments is not None:
            reduced, first = second_stage(
                reduced, left.instruments, self.endogenous, solved_of, covariance
            )
        solved = covariance(reduced, solved_of(reduced))
        solved = _with_shares(solved, source, left).with_status(left.status)
        if first is not None:  # Two stages maximise no likelihood.
            unknown = xp.full(solved.factor.nobs.shape, np.nan, rows.dtype)
            solved = solved._replace(factor=solved.factor._replace(log_weights=unknown))
            first = trees.map(lambda a: only(~solved.failed[..., None], a), first)
        return Panel(solved, left.removed(solved, basis), first, left.all_nested)


def _order(nuisance: Nuisance) -> list[int]:
    return sorted(range(len(nuisance.codes)), key=lambda j: -nuisance.counts[j])


def _solver(nuisance: Nuisance, w: Array | None, dtype: np.dtype) -> Solver:
    codes = [namespace(own).maximum(own, 0)[..., None, :] for own in nuisance.codes]
    if not is_jax(*codes):  # NumPy would convert them at each use.
        codes = [own.astype(np.intp) for own in codes]
    order = _order(nuisance)
    codes, counts = [codes[j] for j in order], [nuisance.counts[j] for j in order]
    return Solver(Levels.of(tuple(codes), tuple(counts), _usable(w), dtype))


def _shared_solver(source: Dense, nuisance: Nuisance) -> Solver | None:
    """One for all the tiles on the host, if they all have the same levels and weights."""
    rows, axes = source.rows, len(source.batch)
    if not nuisance.codes or is_jax(rows.X) or rows.drop is not Drop.NOTHING:
        return None
    shapes = [a.shape[:axes] for a in trees.leaves((rows.weights, nuisance))]
    if math.prod(source.batch) == 1 or axes != 1 or any(math.prod(shape) > 1 for shape in shapes):
        return None
    return _solver(nuisance, nuisance.row_weights(rows), rows.dtype)


def _usable(w: Array | None) -> Array | None:
    """`[..., 1, n]`, with zeros for the weights that fail their problem."""
    return None if w is None else finite(w)[..., None, :]


class _Left(NamedTuple):
    """What the effects and controls leave of a tile. Its design has an axis for the targets."""

    X: Array
    Y: Array
    instruments: Array | None
    weights: Array | None
    cutoff: Array  # [...]
    status: Array  # [..., k]
    rank: Array  # [..., 1], like the three below
    nested: Array
    all_nested: Array
    has_constant: Array
    leverage: Array | None  # [..., 1, n]: over the weight; None unless the covariance needs it
    blocks: list[Columns]  # X, then any instruments, then Y
    controls: Columns | None  # what the effects leave of their basis
    present: list[Array]  # [..., 1, levels] for each factor
    sets: tuple[tuple[Array, Array], ...]
    places: list[slice]  # of each factor among the effects

    @classmethod
    def of(
        cls, run: Runner, nuisance: Nuisance, basis: Basis | None, solver: Solver | None, cov: Kind
    ) -> _Left:
        rows, spec = run.source.rows, run.source.spec
        xp, weights = namespace(rows.X), nuisance.row_weights(rows)
        w, one = _usable(weights), xp.ones((*[1] * len(run.source.batch), 1), np.int32)
        given = [a for a in (rows.X, nuisance.instruments, rows.Y) if a is not None]
        blocks = [Columns.of(a, w, rows.dtype) for a in given]
        controls = None if basis is None else Columns.of(basis.Q, w, rows.dtype)
        count, present, places = counting.Count(0 * one, 0 * one, one > 0, ()), [], []

        if nuisance.codes:
            solver = solver or _solver(nuisance, weights, rows.dtype)
            count, present, places = _counted(solver.levels, nuisance, run.source, cov)
            blocks = partialling.less_effects(
                [*blocks, *[controls] * (controls is not None)], solver
            )
            controls = None if controls is None else blocks.pop()
        is_sure = [b.has_converged.all(-1, keepdims=True) for b in (*blocks[:-1], controls) if b]
        is_sure = functools.reduce(xp.logical_and, is_sure, blocks[-1].has_converged)

        Q, controlled, rank = None, None, count.rank
        needs_leverage = isinstance(cov, HC) and cov.variant > 1
        if controls is not None:
            Q, cutoff = (
                controls.without_rounding(w) if nuisance.codes else (controls.values.mT, None)
            )
            keep = Keep.COVARIANCE if needs_leverage else Keep.COEF
            controlled = partialling.less_controls(run, blocks, Q, cutoff, w, keep)
            blocks, rank = controlled.blocks, rank + controlled.rank[..., None]
        absorbs = bool(nuisance.codes) or controls is not None
        cleaned = [b.without_rounding(w) if absorbs else (b.values.mT, spec.cutoff) for b in blocks]
        (X, *instruments, _), cutoffs = zip(*cleaned, strict=True)

        is_valid = [b.is_valid.all(-1, keepdims=True) for b in blocks[:-1]]
        is_valid = functools.reduce(xp.logical_and, is_valid, blocks[-1].is_valid)
        return cls(
            X=X,
            Y=blocks[-1].values.mT,
            instruments=instruments[0] if instruments else None,
            weights=weights,
            cutoff=functools.reduce(xp.maximum, cutoffs[:-1]),
            status=status_where((~is_sure, Status.NOT_CONVERGED), (~is_valid, Status.INVALID_DATA)),
            rank=rank,
            nested=count.nested,
            all_nested=count.all_nested & (controls is None),
            has_constant=one * (spec.intercept or bool(nuisance.codes)) > 0,
            leverage=partialling.leverage(solver, controlled, Q)
            if needs_leverage and absorbs
            else None,
            blocks=blocks,
            controls=controls,
            present=present,
            sets=count.sets,
            places=places,
        )

    def removed(self, solved: Solved, basis: Basis | None) -> Removed:
        """The effects and controls of `y − X·coef`, from those of each column."""
        X, Y, coef, is_sound = self.blocks[0], self.blocks[-1], finite(solved.coef), ~solved.failed
        effects = None if Y.effects is None else Y.effects - matmul(coef, X.effects)
        controls = None
        if basis is not None and self.controls is not None:
            own = Y.coef - matmul(coef, X.coef)
            controls = only(is_sound[..., None], matmul(own, basis.to_controls.mT))
            effects = None if effects is None else effects - matmul(own, self.controls.effects)
        if effects is None:
            return Removed((), (), controls)
        each = [effects[..., place] for place in self.places]
        if controls is not None:  # The effects hold the constant.
            each[0] = each[0] + finite(controls[..., :1])
            controls = join([0 * controls[..., :1], controls[..., 1:]])
        pairs = zip(counting.with_references(each, self.sets), self.present, strict=True)
        each = [only(present & is_sound[..., None], own) for own, present in pairs]
        return Removed(tuple(each), self.sets, controls)


def _counted(
    levels: Levels, nuisance: Nuisance, source: Dense, cov: Kind
) -> tuple[counting.Count, list[Array], list[slice]]:
    """With the factors in the user's order: their count, their levels that have rows, their places."""
    position, edges = np.argsort(_order(nuisance)), np.cumsum([0, *levels.counts]).tolist()
    places = [slice(edges[i], edges[i + 1]) for i in position]
    factors = [(levels.codes[i], levels.counts[i]) for i in position]
    present, clusters = [levels.weight[..., place] > 0 for place in places], source.rows.clusters
    ways = range(cov.ways) if isinstance(cov, Clustered) else ()
    by_way = [clusters[..., None, :, way] for way in ways if clusters is not None]
    counts = None if levels.w is None else levels.w != 0
    return counting.count(factors, present, counts, by_way), present, places


def _with_covariance(
    run: Runner, cov: Kind, leverage: Array | None, source: Dense, solved: Solved
) -> Solved:
    """Under HC2 and HC3, that is HC0 of residuals that allow for the absorbed `leverage` too."""
    if leverage is None or solved.factor.root is None:
        return with_sandwich(run.over(source), solved, cov)
    assert isinstance(cov, HC)
    rows, X = source.rows, source.rows.X[..., None, :, :]
    w, z = _usable(rows.weights), whiten(solved, X)
    r = finite(prediction.residuals(solved, X, rows.Y.mT))
    free = 1 - (leverage + dot(z, z)) * (1 if w is None else w)
    has_room = free > np.finfo(rows.dtype).eps ** 0.5
    inflated = r / only(has_room, free, 1) ** (0.5 if cov.variant == 2 else 1)
    # A row that is fitted exactly gets the pooled variance, as it does among explicit dummies.
    pooled = finite(inference.sigma(solved))[..., None] / (1 if w is None else nonzero(w) ** 0.5)
    Y = rows.Y + (only(has_room, inflated, pooled) - r).mT
    return with_sandwich(run.over(source.replace(rows=rows.replace(Y=Y))), solved, HC(0))


def _with_shares(solved: Solved, source: Dense, left: _Left) -> Solved:
    """With the share that is unexplained of y, and of what the absorbed terms leave of it."""
    assert solved.absorbed is not None
    w, given = _usable(left.weights), finite(source.rows.Y.mT.astype(source.rows.dtype, copy=False))

    def share(y: Array, is_centred: bool) -> Array:
        for _ in range(2 * is_centred):  # The second time removes the rounding of the mean.
            y = y - mean(y, w)
        total = length(y, w)
        defined = (total > 0) & ~solved.failed
        return only(defined, (only(defined, solved.residual, 0) / nonzero(total)) ** 2)

    overall = share(given, source.spec.intercept or bool(left.present))
    within = share(left.Y.mT, solved.has_intercept)
    return solved._replace(absorbed=solved.absorbed._replace(unexplained=overall, within=within))
