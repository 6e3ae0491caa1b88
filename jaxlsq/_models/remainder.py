"""What effects and controls leave of a tile's rows, and what they come to once it is fitted."""

import functools
import operator
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, finite, is_jax, join, namespace, only
from .._kernels.products import matmul
from .._runners.runner import Runner
from .._sources.dense import Dense
from .._stages.solved import Solved, status_where
from .._statistics.labelled import Clustered
from .._statistics.sandwich import Kind
from .._status import Status
from . import counting, partialling
from .effects import Levels, Solver
from .partialling import Basis, Columns, Nuisance


class Removed(NamedTuple):
    """The fitted terms that are not parameters. The arrays lead with the axes of `status`."""

    effects: tuple[Array, ...]  # [..., levels] for each factor; NaN for a level with no row
    sets: tuple[tuple[Array, Array], ...]  # as in `counting.Count`
    controls: Array | None  # [..., 1 + q]: a constant, and their coefficients


def _order(nuisance: Nuisance) -> list[int]:
    return sorted(range(len(nuisance.codes)), key=lambda j: -nuisance.sizes[j])


def solver_for(nuisance: Nuisance, w: Array | None, dtype: np.dtype) -> Solver:
    codes = [namespace(own).maximum(own, 0)[..., None, :] for own in nuisance.codes]
    if not is_jax(*codes):  # NumPy would convert them at each use.
        codes = [own.astype(np.intp) for own in codes]
    order = _order(nuisance)
    codes, counts = [codes[j] for j in order], [nuisance.sizes[j] for j in order]
    return Solver(Levels.of(tuple(codes), tuple(counts), usable(w), dtype))


def usable(w: Array | None) -> Array | None:
    """`[..., 1, n]`, with zeros for the weights that fail their problem."""
    return None if w is None else finite(w)[..., None, :]


class Terms(NamedTuple):
    """The effects and controls, made ready to be taken from any column."""

    solver: Solver | None
    basis: Basis | None

    @classmethod
    def of(cls, run: Runner, nuisance: Nuisance, w: Array | None) -> Terms:
        """For the `Nuisance.row_weights` w."""
        solver = solver_for(nuisance, w, run.source.rows.dtype) if nuisance.codes else None
        if nuisance.controls is None:
            return cls(solver, None)
        has_constant = nuisance.has_constant(run.source.spec)
        return cls(solver, Basis.of(run, nuisance.controls, w, intercept=has_constant))


class Remainder(NamedTuple):
    """What the effects and controls leave of a tile. Its design has an axis for the targets."""

    X: Array
    Y: Array
    instruments: Array | None
    weights: Array | None
    cutoff: Array  # [...]
    status: Array  # [..., k]
    rank: Array  # [..., 1], like the two below
    nested: Array
    has_constant: Array
    blocks: list[Columns]  # X, then any instruments, then Y
    basis: Basis | None
    controls: Columns | None  # what the effects leave of that
    present: list[Array]  # [..., 1, levels] for each factor
    sets: tuple[tuple[Array, Array], ...]
    places: list[slice]  # of each factor among the effects

    @classmethod
    def of(cls, run: Runner, nuisance: Nuisance, shared: Terms | None, cov: Kind) -> Remainder:
        rows, spec = run.source.rows, run.source.spec
        xp, weights = namespace(rows.X), nuisance.row_weights(rows)
        w, one = usable(weights), xp.ones((*[1] * len(run.source.batch), 1), np.int32)
        given = [a for a in (rows.X, nuisance.instruments, rows.Y) if a is not None]
        blocks = [Columns.of(a, w, rows.dtype) for a in given]
        solver, basis = shared or Terms.of(run, nuisance, weights)
        controls = None if basis is None else basis.columns(w)
        count, present, places = counting.Count(0 * one, 0 * one, ()), list[Array](), list[slice]()

        if solver is not None:
            count, present, places = _counted(solver.levels, nuisance, run.source, cov)
            blocks = partialling.less_effects(blocks + ([controls] if controls else []), solver)
            controls = controls and blocks.pop()
        rank = count.rank
        if controls is not None:
            blocks, more = partialling.less_controls(run, blocks, controls, w)
            rank = rank + more[..., None]
        absorbs = nuisance.absorbs
        cleaned = [b.without_rounding(w) if absorbs else (b.values.mT, spec.cutoff) for b in blocks]
        (X, *instruments, _), cutoffs = zip(*cleaned, strict=True)

        design = blocks[:-1] + ([controls] if controls else [])
        is_sure = _for_all([own.has_converged for own in design], blocks[-1].has_converged)
        is_valid = _for_all([own.is_valid for own in blocks[:-1]], blocks[-1].is_valid)
        return cls(
            X=X,
            Y=blocks[-1].values.mT,
            instruments=instruments[0] if instruments else None,
            weights=weights,
            cutoff=functools.reduce(xp.maximum, cutoffs[:-1]),
            status=status_where((~is_sure, Status.NOT_CONVERGED), (~is_valid, Status.INVALID_DATA)),
            rank=rank,
            nested=count.nested,
            has_constant=one * nuisance.has_constant(spec) > 0,
            blocks=blocks,
            basis=basis,
            controls=controls,
            present=present,
            sets=count.sets,
            places=places,
        )

    def removed(self, solved: Solved) -> Removed:
        """The effects and controls of `y − X·coef`, from those of each column."""
        X, Y, coef, is_sound = self.blocks[0], self.blocks[-1], finite(solved.coef), ~solved.failed
        effects, own, controls = (
            _less(Y.effects, coef, X.effects),
            _less(Y.coef, coef, X.coef),
            None,
        )
        if self.basis is not None and self.controls is not None and own is not None:
            controls = only(is_sound[..., None], matmul(own, self.basis.to_controls.mT))
            effects = _less(effects, own, self.controls.effects)
        if effects is None:
            return Removed((), (), controls)
        each = [effects[..., place] for place in self.places]
        if controls is not None:  # The effects hold the constant.
            each[0] = each[0] + finite(controls[..., :1])
            controls = join([0 * controls[..., :1], controls[..., 1:]])
        pairs = zip(counting.with_references(each, self.sets), self.present, strict=True)
        each = [only(present & is_sound[..., None], own) for own, present in pairs]
        return Removed(tuple(each), self.sets, controls)


def _less(total: Array | None, coef: Array, each: Array | None) -> Array | None:
    return None if total is None or each is None else total - matmul(coef, each)


def _for_all(design: list[Array], targets: Array) -> Array:
    """`[..., k]`: whether something holds of a target, and of all the columns of its design."""
    return functools.reduce(operator.and_, (own.all(-1, keepdims=True) for own in design), targets)


def _counted(
    levels: Levels, nuisance: Nuisance, source: Dense, cov: Kind
) -> tuple[counting.Count, list[Array], list[slice]]:
    """For the factors in the user's order: the count, the levels with rows, and their places."""
    position, edges = np.argsort(_order(nuisance)), np.cumsum([0, *levels.counts]).tolist()
    places = [slice(edges[i], edges[i + 1]) for i in position]
    factors = [(levels.codes[i], levels.counts[i]) for i in position]
    present, clusters = [levels.weight[..., place] > 0 for place in places], source.rows.clusters
    ways = range(cov.ways) if isinstance(cov, Clustered) else ()
    by_way = [clusters[..., None, :, way] for way in ways if clusters is not None]
    counts = None if levels.w is None else levels.w != 0
    return counting.count(factors, present, counts, by_way), present, places
