"""What HC2, HC3 and the jackknife need of the absorbed terms, since they leave rows out.

A row's leverage on one factor is its share of its level's weight. A factor that the clusters nest
loses whole levels with each cluster, which changes nothing for the others. Only such factors stay
*implicit*. The rest become dummies, and with the controls they make orthonormal columns.
"""

import dataclasses
from typing import NamedTuple

from .._kernels.arrays import Array, join, lift, namespace, nonzero, pad
from .._kernels.levels import at_rows
from .._kernels.products import dot, identity_like, matmul
from .._runners.runner import Runner
from .._sources.dense import Dense
from .._stages.solved import Solved, Spread
from .._statistics.labelled import Jackknifed
from .._statistics.sandwich import spread_of
from .._statistics.whitening import finite_root
from .partialling import CONTROLS_NOISE, Basis, Columns, Nuisance, factor_of, less_effects
from .remainder import solver_for, usable


class Explicit(NamedTuple):
    columns: Array | None  # [..., n, m]: orthogonal to the implicit factors
    shares: Array | float  # [..., 1, n]: the leverage on the largest of those, over the weight

    @classmethod
    def of(
        cls,
        run: Runner,
        nuisance: Nuisance,
        basis: Basis | None,
        weights: Array | None,
        implicit: tuple[int, ...],
    ) -> Explicit:
        """`implicit` are positions among the factors."""
        dtype, xp, w = run.source.rows.dtype, namespace(run.source.rows.X), usable(weights)
        parts = [] if basis is None else [basis.Q]
        for j, (codes, size) in enumerate(zip(nuisance.codes, nuisance.sizes, strict=True)):
            if j not in implicit:
                parts.append(
                    (codes[..., None] == lift(xp.arange(size), codes.ndim + 1)).astype(dtype)
                )
        N = join(parts, core=2) if parts else None
        shares: Array | float = 0.0
        cutoff = xp.full((1,) * len(run.source.batch), CONTROLS_NOISE[dtype.itemsize], dtype)
        if implicit:
            kept = nuisance.replace(
                codes=tuple(nuisance.codes[j] for j in implicit),
                sizes=tuple(nuisance.sizes[j] for j in implicit),
            )
            solver = solver_for(kept, weights, dtype)
            shares = at_rows(1 / nonzero(solver.levels.weight), solver.levels.codes[0])
        if N is None:
            return cls(None, shares)
        if implicit:
            N, cutoff = less_effects([Columns.of(N, w, dtype)], solver)[0].without_rounding(w)
        solved = factor_of(run, N, None if w is None else w[..., 0, :], cutoff, intercept=False)
        return cls(matmul(N, finite_root(solved)), shares)

    def leverage(self) -> Array | float:
        """`[..., 1, n]`: over the weight, if at most one factor is implicit."""
        if self.columns is None:
            return self.shares
        return self.shares + dot(self.columns, self.columns)[..., None, :]

    def spread(
        self,
        run: Runner,
        source: Dense,
        solved: Solved,
        kind: Jackknifed,
        instruments: Array | None,
    ) -> Spread:
        """That of `solved`, from the fit that has these columns too, with coefficients of 0."""
        parts = self.columns, instruments
        if not (more := [part for part in parts if part is not None]):
            return spread_of(run.over(source), solved, kind)
        unreported, last = (0 if part is None else part.shape[-1] for part in parts)
        kind = dataclasses.replace(kind, unreported=unreported, instruments=last)
        rows = source.rows.replace(X=join([source.rows.X, *more], core=2))
        wider = _widened(solved, unreported + last)
        found = spread_of(run.over(source.replace(rows=rows)), wider, kind)
        assert found.meat is not None and found.variances is not None
        own = slice(found.meat.shape[-1] - unreported - last)
        variances = found.variances[..., : solved.coef.shape[-1] + solved.has_intercept]
        return found._replace(meat=found.meat[..., own, own], variances=variances)


def _widened(solved: Solved, m: int) -> Solved:
    """With m more columns, which are orthonormal already."""
    factor, ridge, centre = solved.factor, solved.ridge, solved.factor.centre
    assert factor.root is not None
    (p, q), xp = factor.root.shape[-2:], namespace(solved.coef)

    def longer(a: Array) -> Array:
        return pad(xp.broadcast_to(a, (*a.shape[:-1], p)), -1, after=m)

    unit = identity_like(xp.zeros((*[1] * solved.status.ndim, m, m), solved.coef.dtype))
    root = join([pad(factor.root, -1, after=m), pad(unit, -1, before=q)], -2, core=2)
    centre = centre and centre._replace(shift=longer(centre.shift), offset=longer(centre.offset))
    return solved._replace(
        coef=longer(solved.coef),
        factor=factor._replace(root=root, identified=None, centre=centre),
        ridge=None if ridge is None else longer(ridge),
        face=solved.face and solved.face._replace(signs=longer(solved.face.signs)),
    )
