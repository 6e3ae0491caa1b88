"""Take fixed effects and controls out of the columns of a regression.

By the theorem of Frisch, Waugh and Lovell, what is left of y, regressed on what is left of X, has
the coefficients and the residuals of the whole regression.

Removing them leaves rounding in proportion to what a column was. A column that is no more than that
becomes zero, and for the others the rank cutoff is raised to match.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, constant, finite, is_jax, join, lift, namespace, nonzero, only
from .._kernels.products import by_columns, dot, matmul, minus_product, norm
from .._kernels.trees import static
from .._methods.ladder import Ladder
from .._methods.solve import METHODS, solve
from .._runners.runner import Runner
from .._runners.threads import in_threads
from .._sources.dense import Dense
from .._stages.error import Goal
from .._stages.refinement import SLACK
from .._stages.rows import Rows, may_hold_nan
from .._stages.solved import Solved
from .._stages.spec import Keep, Spec
from .._statistics.whitening import less_means, whiten
from .effects import Levels, Solver

# By the bytes of the dtype: what may be left of a column that is explained, in tolerances of the
# effects, and as a share of what the controls were given.
EFFECTS_NOISE, CONTROLS_NOISE = {8: 256, 4: 8}, {8: 2.0**-41, 4: 2.0**-15}
# The rounding of a column as it was given, in eps.
INPUT_NOISE = 4
# However much rounding the controls carry, a direction of their basis this long is kept.
MAX_CUTOFF = 2.0**-10
# A control this many times its usual distance from its median shapes the basis no further.
OUTLYING = 64
# Only what a regression on the basis leaves is used, so its small coefficients need no refinement.
PROJECTION = Ladder(Goal.FITTED, slack=SLACK)


@trees.register
@dataclasses.dataclass(frozen=True)
class Nuisance:
    """What a regression has beside its `Rows`. The arrays have the axes of its batch."""

    codes: tuple[Array, ...]  # [..., n] for each factor; −1 is no label
    controls: Array | None  # [..., n, q]
    instruments: Array | None  # [..., n, m]
    counts: Array | None  # [..., n]: how many rows each stands for; negative if that is unusable
    target_weights: Array | None  # [..., n, k]
    sizes: tuple[int, ...] = static()  # the levels of each factor
    drops: bool = static()  # whether a NaN in these drops its row

    def replace(self, **changes: object) -> Nuisance:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def absorbs(self) -> bool:
        return bool(self.codes) or self.controls is not None

    def has_constant(self, spec: Spec) -> bool:
        return spec.intercept or bool(self.codes)

    def _given_weights(self, rows: Rows) -> Array | None:
        """Those of `rows`, times any counts."""
        if self.counts is None or rows.weights is None:
            return rows.weights if self.counts is None else self.counts
        return only(self.counts > 0, rows.weights * self.counts, self.counts)

    def row_weights(self, rows: Rows) -> Array | None:
        """`Rows.row_weights`, less the rows with a gap here. NaN marks a row that is invalid."""
        xp, w = namespace(rows.X), rows.replace(weights=self._given_weights(rows)).row_weights()

        def marked(is_fine: Array, value: float) -> Array:
            own = xp.ones(is_fine.shape, rows.dtype) if w is None else w
            return only(is_fine | (own == 0), own, value)

        for codes in self.codes:
            if xp is not np or codes.min(initial=0) < 0:
                w = marked(codes >= 0, 0)
        for columns in self.controls, self.instruments:
            if columns is not None and self.drops and may_hold_nan(columns):
                w = marked(~xp.isnan(columns).any(-1), 0)
        for columns in self.controls, self.instruments:
            if columns is not None and (xp is not np or not np.isfinite(np.asarray(columns)).all()):
                w = marked(xp.isfinite(columns).all(-1), np.nan)
        return w


def factor_of(
    run: Runner, columns: Array, w: Array | None, cutoff: Array, *, intercept: bool
) -> Solved:
    """A regression on the `columns` `[..., n, c]`, by QR, for the sake of its factor alone."""
    xp, axes = namespace(columns), columns.ndim - 2
    rows = Rows(columns, xp.ones_like(columns[..., :1]), w, columns.dtype)
    spec = Spec(xp.zeros(cutoff.shape, np.int32), cutoff, intercept=intercept, keep=Keep.COVARIANCE)
    return trees.map(lambda a: a.squeeze(axes), solve(run.over(Dense(rows, spec)), METHODS["qr"]))


class Basis(NamedTuple):
    """The controls and any constant, made orthonormal once for all the problems that share them."""

    Q: Array  # [..., n, r]: finite; a column is zero for each that repeats others
    to_controls: Array  # [..., 1 + q, r]: from the coefficients of Q to a constant's and theirs
    terms: Array  # [..., n, r]: the size of those behind each entry of Q

    @classmethod
    def of(cls, run: Runner, controls: Array, w: Array | None, *, intercept: bool) -> Basis:
        """For the `Nuisance.row_weights` w."""
        xp, (*batch, _, q), dtype = namespace(controls), controls.shape, controls.dtype
        controls = by_columns(controls)
        counts, shared = (
            xp.isfinite(controls).all(-1),
            tuple(i for i, n in enumerate(batch) if n == 1),
        )
        if w is not None:  # A row that counts nowhere may hold anything.
            counts = counts & (w != 0).any(shared, keepdims=True)
        controls, shares = only(counts[..., None], controls, 0), counts.astype(dtype)
        if w is not None and any(w.shape[axis] > 1 for axis in shared):
            shares = _without_outliers(constant(controls), counts)
        cutoff = run.source.spec.cutoff.reshape(-1)[0].reshape((1,) * len(batch))
        solved = constant(factor_of(run, constant(controls), shares, cutoff, intercept=intercept))
        # The same map, of the constant alone and of each control alone.
        unit = lift(xp.eye(1 + q, dtype=dtype), controls.ndim)
        lead = unit[..., 0] * intercept
        to_controls = whiten(solved, less_means(solved, unit[..., 1:], lead), lead)
        terms = matmul(abs(constant(controls)), abs(to_controls[..., 1:, :]))
        Q = finite(whiten(solved, less_means(solved, controls)))
        return cls(by_columns(Q), to_controls, by_columns(terms))

    def columns(self, w: Array | None) -> Columns:
        """Q, with the rounding that it has from the controls, for weights `[..., 1, n]`."""
        xp, info = namespace(self.Q), np.finfo(self.Q.dtype)
        squares = xp.square(xp.minimum(self.terms, info.max**0.25))
        total = squares.sum(-2) if w is None else matmul(constant(w), squares)[..., 0, :]
        is_fine = xp.ones_like(self.Q[..., 0, :], bool)
        return Columns(self.Q.mT, is_fine, INPUT_NOISE * info.eps * xp.sqrt(total), is_fine)


def _without_outliers(controls: Array, counts: Array) -> Array:
    """Weights `[..., n]` that tame far rows, such as a fill value that only some problems drop."""
    xp = namespace(controls)

    def median(values: Array, among: Array) -> Array:
        middle = among.sum(-2, keepdims=True) // 2
        return finite(xp.take_along_axis(xp.sort(only(among, values, np.inf), -2), middle, -2))

    distance = abs(controls - median(controls, counts[..., None]))
    usual = nonzero(median(distance, counts[..., None] & (distance > 0)))
    reach = (distance / usual).max(-1, initial=0) / OUTLYING
    return counts * xp.maximum(1 / xp.square(xp.maximum(reach, 1)), np.finfo(reach.dtype).tiny)


class Columns(NamedTuple):
    """Some columns, and what has been taken from them. They lie along the axis before last."""

    values: Array  # [..., c, n]: finite
    is_valid: Array  # [..., c]
    noise: Array  # [..., c]: the weighted length of their rounding
    has_converged: Array  # [..., c]
    effects: Array | None = None  # [..., c, levels]
    coef: Array | None = None  # [..., c, r]: those of the `Basis`

    @classmethod
    def of(cls, given: Array, w: Array | None, dtype: np.dtype) -> Columns:
        """From `[..., n, c]`, with the finite weights `[..., 1, n]`."""
        xp, values = namespace(given), given.mT.astype(dtype, copy=False)
        is_valid = xp.ones(values.shape[:-1], bool)
        if xp is not np or not np.isfinite(np.asarray(size := length(values, w))).all():
            is_finite = xp.isfinite(values)
            is_valid = (is_finite if w is None else is_finite | (w == 0)).all(-1)
            values = only(is_finite, values, 0)
            size = length(constant(values), constant(w))
        return cls(values, is_valid, INPUT_NOISE * np.finfo(dtype).eps * size, is_valid | True)

    def without_rounding(self, w: Array | None) -> tuple[Array, Array]:
        """The columns `[..., n, c]`, zero if they are only rounding; and a cutoff to suit."""
        size = length(constant(self.values), constant(w))
        is_left = size > self.noise
        values = only(is_left[..., None], self.values, 0)
        return values.mT, only(is_left, self.noise / nonzero(size), 0).max(-1, initial=0)


def length(values: Array, w: Array | None) -> Array:
    """`[..., c]`: the weighted length of columns `[..., c, n]`."""
    return norm(values if w is None else values * namespace(w).sqrt(w))


def mean(values: Array, w: Array | None) -> Array:
    """`[..., c, 1]`."""
    if w is None:
        return values.mean(-1, keepdims=True)
    return (dot(values, w) / nonzero(w.sum(-1)))[..., None]


def less_effects(blocks: Sequence[Columns], solver: Solver) -> list[Columns]:
    levels = solver.levels

    def remove(columns: Columns) -> Columns:
        # Any constant is among the effects, so its rounding does no harm.
        offset = constant(mean(columns.values, levels.w))
        v = columns.values - offset
        size = length(constant(v), constant(levels.w))
        unit = nonzero(size)[..., None]  # Squares of the columns as they are might overflow.
        effects, has_converged = solver.effects(v / unit, size / unit[..., 0])
        first, *others = levels.split(effects := effects * unit)
        noise, left = (
            EFFECTS_NOISE[v.dtype.itemsize] * levels.tolerance * size,
            v - levels.fitted(effects),
        )
        if levels.w is not None and others:
            has_converged = has_converged & _is_resolved(
                constant(left), size, noise, constant(levels)
            )
        return columns._replace(
            values=left,
            noise=columns.noise + noise,
            has_converged=has_converged,
            effects=join([first + offset, *others]),
        )

    return _by_column(remove, blocks)


def _is_resolved(left: Array, size: Array, noise: Array, levels: Levels) -> Array:
    """Whether a small gradient proves the effects, though some rows far outweigh the rest.

    Rows that are r times as heavy as those that the residual lies on hide an error √r times their
    gradient. It lies among the dummies, so it is its square that harms the fit.
    """
    assert levels.w is not None
    xp, remains = namespace(left), length(left, levels.w)
    heaviest = xp.sqrt(levels.w.max(-1)) * norm(only(levels.w != 0, left, 0))
    error = levels.tolerance * (size / nonzero(remains)) * (heaviest / nonzero(remains))
    return (error <= np.finfo(left.dtype).eps ** 0.25) | (remains <= noise)


def _by_column(function: Callable[[Columns], Columns], blocks: Sequence[Columns]) -> list[Columns]:
    """`function` of each block. Long NumPy columns go one at a time, in threads."""
    if is_jax(blocks[0].values) or blocks[0].values.shape[-1] < sizes.MANY_LABELS:
        return list(map(function, blocks))
    axis = blocks[0].is_valid.ndim - 1

    def column(block: Columns, j: int) -> Columns:
        return trees.map(lambda a: a[(*[slice(None)] * axis, slice(j, j + 1))], block)

    widths = [max(block.is_valid.shape[-1], 1) for block in blocks]
    singles = [
        column(block, j) for block, width in zip(blocks, widths, strict=True) for j in range(width)
    ]
    found = iter(in_threads(function, singles))
    parts = [[next(found) for _ in range(width)] for width in widths]
    return [trees.map(lambda *arrays: np.concatenate(arrays, axis), *own) for own in parts]


def less_controls(
    run: Runner, blocks: Sequence[Columns], controls: Columns, w: Array | None
) -> tuple[list[Columns], Array]:
    """Regress each block on what is left of a `Basis`, and give the rank `[...]` of that too."""
    xp, dtype = namespace(controls.values), controls.values.dtype
    share, unit = CONTROLS_NOISE[dtype.itemsize], _column_length(w)
    if controls.effects is None:
        Q, cutoff = controls.values.mT, (controls.noise / nonzero(unit)).max(-1)
    else:
        Q, cutoff = controls.without_rounding(w)
    # A penalty on a column of zeros changes nothing, and spares every problem the third rung.
    is_blank, cutoff = (Q == 0).all(-2), xp.clip(cutoff, share, MAX_CUTOFF)
    spec = Spec(xp.zeros(cutoff.shape, np.int32), cutoff, is_blank.astype(dtype))
    found = []
    for block in blocks:
        rows = Rows(Q, block.values.mT, None if w is None else w[..., 0, :], dtype)
        solved = solve(run.over(Dense(rows, spec)), PROJECTION)
        coef = finite(solved.coef)
        # The columns of Q are about orthonormal, so the coefficients measure what is taken away.
        noise = dot(abs(constant(coef)), (controls.noise + share * unit)[..., None, :])
        values = minus_product(block.values, coef, Q.mT)
        values = values if w is None else finite(values)  # A dropped row may overflow.
        found.append(block._replace(values=values, noise=block.noise + noise, coef=coef))
    return found, solved.factor.rank[..., 0] - is_blank.sum(-1, dtype=np.int32)


def _column_length(w: Array | None) -> Any:
    """`[..., 1]`: about that of a weighted column of a `Basis`."""
    return np.float32(1) if w is None else namespace(w).sqrt(constant(w).mean(-1))
