"""Take fixed effects and controls out of the columns of a regression.

By the theorem of Frisch, Waugh and Lovell, what is left of y, regressed on what is left of X, has
the coefficients and the residuals of the whole regression.

Removing them leaves rounding in proportion to what a column was. A column that is no more than that
becomes zero, and for the others the rank cutoff is raised to match.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._kernels import sizes, trees
from .._kernels.arrays import Array, constant, finite, is_jax, join, namespace, nonzero, only
from .._kernels.products import dot, matmul, norm
from .._kernels.trees import static
from .._methods.solve import METHODS, solve
from .._runners.runner import Runner
from .._runners.threads import in_threads
from .._sources.dense import Dense
from .._stages.rows import Rows, may_hold_nan
from .._stages.spec import Keep, Spec
from .._statistics.whitening import less_means, whiten
from .effects import Solver

# By the bytes of the dtype: what may be left of a column that is explained, in tolerances of the
# effects, and as a share of what the controls were given.
EFFECTS_NOISE, CONTROLS_NOISE = {8: 256, 4: 8}, {8: 2.0**-41, 4: 2.0**-15}
# The rounding of a column as it was given, in eps.
INPUT_NOISE = 4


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

    def given_weights(self, rows: Rows) -> Array | None:
        """Those of `rows`, times any counts."""
        if self.counts is None or rows.weights is None:
            return rows.weights if self.counts is None else self.counts
        return only(self.counts > 0, rows.weights * self.counts, self.counts)

    def row_weights(self, rows: Rows) -> Array | None:
        """`Rows.row_weights`, less the rows with a gap here. NaN marks a row that is invalid."""
        xp, w = namespace(rows.X), rows.replace(weights=self.given_weights(rows)).row_weights()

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


class Basis(NamedTuple):
    """The controls and any constant, made orthonormal once for all the problems that share them."""

    Q: Array  # [..., n, r]; a column is zero for each that repeats others
    to_controls: Array  # [..., 1 + q, r]: from the coefficients of Q to a constant's and theirs

    @classmethod
    def of(cls, run: Runner, controls: Array, w: Array | None, spec: Spec) -> Basis:
        xp, axes, dtype = namespace(controls), controls.ndim - 2, controls.dtype
        counts = xp.isfinite(controls).all(-1)
        if w is not None:  # A row that counts nowhere may hold anything.
            shared = tuple(axis for axis in range(axes) if controls.shape[axis] == 1)
            counts = counts & (w != 0).any(shared, keepdims=True)
        controls = only(counts[..., None], controls, 0)
        rows = Rows(
            constant(controls), xp.ones_like(controls[..., :1]), counts.astype(dtype), dtype
        )
        plain = _plain(spec, axes).replace(intercept=spec.intercept, keep=Keep.COVARIANCE)
        solved = trees.map(
            lambda a: a.squeeze(axes), solve(run.over(Dense(rows, plain)), METHODS["qr"])
        )
        solved = constant(solved)
        Q = whiten(solved, less_means(solved, controls))
        # The same map, of the constant alone and of each control alone.
        q = controls.shape[-1]
        unit = xp.eye(1 + q, dtype=dtype)[(None,) * axes]
        lead = unit[..., 0] * spec.intercept
        return cls(Q, whiten(solved, less_means(solved, unit[..., 1:], lead), lead))


def _plain(spec: Spec, axes: int) -> Spec:
    """The options of an auxiliary regression."""
    xp, shape = namespace(spec.cutoff), (1,) * axes
    return Spec(xp.zeros(shape, np.int32), spec.cutoff.reshape(-1)[0].reshape(shape))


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
        noise = EFFECTS_NOISE[v.dtype.itemsize] * levels.tolerance * size
        return columns._replace(
            values=v - levels.fitted(effects),
            noise=columns.noise + noise,
            has_converged=has_converged,
            effects=join([first + offset, *others]),
        )

    return _by_column(remove, blocks)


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
    run: Runner, blocks: Sequence[Columns], Q: Array, cutoff: Array | None, w: Array | None
) -> tuple[list[Columns], Array]:
    """Regress each block on the finite columns Q `[..., n, r]`, and give their rank `[...]` too."""
    xp, dtype, axes = namespace(Q), Q.dtype, Q.ndim - 2
    share = CONTROLS_NOISE[dtype.itemsize]
    # A penalty on a column of zeros changes nothing, and spares every problem the third rung.
    is_blank = (Q == 0).all(-2)
    cutoff = xp.zeros((1,) * axes, dtype) if cutoff is None else cutoff
    spec = Spec(xp.zeros(cutoff.shape, np.int32), xp.maximum(cutoff, share), is_blank.astype(dtype))
    found = []
    for block in blocks:
        rows = Rows(Q, block.values.mT, None if w is None else w[..., 0, :], dtype)
        solved = solve(run.over(Dense(rows, spec)), METHODS["auto"])
        coef = finite(solved.coef)
        # The columns of Q are about orthonormal, so the coefficients measure what is taken away.
        noise = block.noise + share * norm(constant(coef)) * _column_length(Q, w)
        values = block.values - matmul(coef, Q.mT)
        found.append(block._replace(values=values, noise=noise, coef=coef))
    return found, solved.factor.rank[..., 0] - is_blank.sum(-1, dtype=np.int32)


def _column_length(Q: Array, w: Array | None) -> Array | float:
    """`[..., 1]`: about that of a weighted column of Q."""
    return 1.0 if w is None else namespace(w).sqrt(constant(w).mean(-1))
