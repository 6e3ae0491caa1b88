"""A problem as differentiable functions of its data: from its rows, or from its Gram matrix."""

import dataclasses
from typing import Self

import numpy as np
lazy import jax.numpy as jnp

from .._kernels import trees
from .._kernels.arrays import Array, constant, finite, join, lift, nonzero, only, pad
from .._kernels.products import dot, einsum, matvec, vecmat
from .._kernels.trees import static
from .._sources.dense import Dense
from .._stages.normal import common_shift
from .._stages.packed import Packed
from .._stages.rows import Drop, Rows
from .._stages.solved import Solved
from .._stages.spec import Spec
from .bases import Basis


def without_fills(rows: Rows) -> Rows:
    """With NaN for each number that is too large to square, and that a weight of 0 leaves out.

    Its row then has no derivative, where otherwise zero times infinity would spoil them all.
    """
    if rows.weights is None:
        return rows
    is_used = (rows.weights != 0)[..., None]

    def cleaned(a: Array) -> Array:
        shared = tuple(axis for axis, size in enumerate(a.shape) if size == 1)
        return only(is_used.any(shared, keepdims=True) | jnp.isfinite(constant(a) ** 2), a)

    return rows.replace(X=cleaned(rows.X), Y=cleaned(rows.Y))


@trees.register
@dataclasses.dataclass(frozen=True)
class Design:
    """Centred, weighted data, with the targets on the last batch axis.

    Failed problems and bad rows are zero here, so they send no gradient anywhere.
    """

    X: Array  # [..., n, p], shifted but not centred
    y: Array  # [..., n], likewise
    w: Array | None  # [..., n]
    ridge: Array | None  # [..., p]
    shift: Array | None  # [..., p]

    @classmethod
    def of(cls, source: Dense, solved: Solved, failed: Array, *, is_clean: bool) -> Design:
        """As all the targets share it. `is_clean` promises that no problem has `failed`."""
        rows, ridge = source.rows, source.spec.ridge
        X, y, w = rows.X[..., None, :, :], rows.Y.mT, None
        if rows.weights is not None or rows.drop is not Drop.NOTHING:
            # A sound row of weight 0 stays in, for the one-sided derivative in that weight.
            apart = source.targets_apart().rows
            sound = apart.is_sound(with_targets=rows.drop is Drop.ANY)
            w = sound.astype(X.dtype) if apart.weights is None else only(sound, apart.weights, 0)
        shift = None
        if (centre := solved.factor.centre) is not None:
            assert solved.y_mean is not None
            shift = common_shift(centre.shift, X.shape[:-2])
            X, y = X - shift[..., None, :], y - only(~failed, solved.y_mean, 0)[..., None]
        if w is not None or not is_clean:
            X, y = finite(X), finite(y)
        return cls(X, y, w, None if ridge is None else finite(ridge)[..., None, :], shift)

    def for_targets(self, Y: Array) -> Self:
        """Without the rows in which a target is not finite, which can only have had weight 0."""
        return (
            self
            if self.w is None
            else dataclasses.replace(self, w=only(jnp.isfinite(Y.mT), self.w, 0))
        )

    def weigh(self, u: Array) -> Array:
        return u if self.w is None else self.w * u

    def total_weight(self) -> Array:
        return jnp.full((), self.X.shape[-2], self.X.dtype) if self.w is None else self.w.sum(-1)

    def log_weights(self) -> Array:
        assert self.w is not None
        return jnp.log(nonzero(self.w)).sum(-1)

    def mean(self, u: Array) -> Array:
        return self.weigh(u).sum(-1) / nonzero(self.total_weight())

    def centre(self, u: Array) -> Array:
        return u if self.shift is None else u - self.mean(u)[..., None]

    # Unlike `matvec` and `vecmat`, these store no broadcast as large as X in reverse mode.
    def forward(self, v: Array) -> Array:
        return einsum("...np,...p->...n", self.X, v)

    def adjoint(self, u: Array) -> Array:
        return einsum("...n,...np->...p", self.weigh(u), self.X)

    def residual(self, coef: Array) -> Array:
        return self.centre(self.y - self.forward(coef))

    def sum_of_squares(self, u: Array) -> Array:
        return dot(self.weigh(u), u)

    def penalise(self, v: Array) -> Array | float:
        return 0.0 if self.ridge is None else self.ridge * v

    def gradient(self, coef: Array) -> Array:
        """g, which is zero at the solution."""
        return self.adjoint(self.residual(coef)) - self.penalise(coef)

    def gram(self, v: Array) -> Array:
        """`G v`."""
        return self.adjoint(self.centre(self.forward(v))) + self.penalise(v)

    def column_means(self) -> Array:
        w = jnp.ones_like(self.X[..., 0]) if self.w is None else self.w
        return vecmat(w, self.X) / nonzero(w.sum(-1, keepdims=True))

    def centred_columns(self) -> Array:
        return self.X if self.shift is None else self.X - self.column_means()[..., None, :]

    def for_several(self) -> Self:
        """With one more batch axis in what `weigh` and `centre` use, for a stack of vectors."""
        return dataclasses.replace(self, w=None if self.w is None else self.w[..., None, :])

    def whitened_gram(self, root: Array) -> Array:
        """`rootᵀ G root`."""
        images = einsum("...np,...pm->...mn", self.X, root)
        columns = self.for_several()
        images = columns.centre(images)
        gram = einsum("...in,...jn->...ij", columns.weigh(images), images)
        if self.ridge is None:
            return gram
        return gram + einsum("...pi,...pj->...ij", root * self.ridge[..., None], root)


@trees.register
@dataclasses.dataclass(frozen=True)
class GramDesign(Design):
    """A design known only by the Gram matrix of `[1, q]`, a basis for the columns `[1, x, y]`.

    A vector over the rows is held as its combination of that basis, and so are X and y. Its last
    entry goes with the q of its own target.
    """

    weight: Array  # [..., 1]
    qx: Array  # [..., 1, p]: Σ w q over the columns that stand for x
    qy: Array  # [..., k]: the same for y
    xx: Array  # [..., 1, p, p]: and the sums of their products
    xy: Array  # [..., k, p]
    yy: Array  # [..., k]
    logs: Array  # [..., 1]: Σ log w
    is_rebased: bool = static()

    @classmethod
    def of_sums(cls, sums: Packed, given: Basis | None, spec: Spec) -> GramDesign:
        p, basis = sums.packing.p, given or Basis.unchanged(sums)
        U, C = basis.U[..., :p], basis.U[..., p:].mT
        X = pad(U, -2, before=1, after=1)[:, None]
        y = join([pad(C, -1, before=1), jnp.ones_like(C[..., :1])])
        ridge = None if spec.ridge is None else finite(spec.ridge)[..., None, :]
        shift = None
        if spec.intercept:
            shift = (basis.origin[:, :p] + vecmat(constant(sums.anchor[:p].T), U))[:, None]
        shared = sums.weight, sums.x, sums.xx, sums.log_weights
        weight, qx, xx, logs = (a[:, None] for a in shared)
        moments = weight, qx, sums.y, xx, sums.xy, sums.yy, logs
        return cls(X, y, None, ridge, shift, *moments, is_rebased=given is not None)

    def of_features(self) -> Self:
        """For combinations of `[1, x]` alone."""
        none = jnp.zeros_like(self.weight)
        return dataclasses.replace(self, qy=none, xy=jnp.zeros_like(self.qx), yy=none)

    def total_weight(self) -> Array:
        return self.weight

    def log_weights(self) -> Array:
        return self.logs

    def _total(self, one: Array | float, x: Array, y: Array | float) -> Array:
        """Σ w u, for the u with these parts."""
        return self.weight * one + dot(self.qx, x) + self.qy * y

    def _with_features(self, one: Array, x: Array, y: Array) -> Array:
        """Its products with the q that stand for x."""
        return self.qx * one[..., None] + matvec(self.xx, x) + self.xy * y[..., None]

    def weigh(self, u: Array) -> Array:
        one, x, y = u[..., 0], u[..., 1:-1], u[..., -1]
        first, last = self._total(one, x, y), self.qy * one + dot(self.xy, x) + self.yy * y
        return join([first[..., None], self._with_features(one, x, y), last[..., None]])

    def gradient(self, coef: Array) -> Array:
        if self.is_rebased:
            return super().gradient(coef)
        # X and y only pick their own columns, so the residual is `[one, −coef, 1]`.
        y = jnp.ones_like(self.qy)
        mean = self._total(0, -coef, y) / nonzero(self.weight)
        one = jnp.zeros_like(y) if self.shift is None else -mean
        return self._with_features(one, -coef, y) - self.penalise(coef)

    def mean(self, u: Array) -> Array:
        return self._total(u[..., 0], u[..., 1:-1], u[..., -1]) / nonzero(self.weight)

    def centre(self, u: Array) -> Array:
        if self.shift is None:
            return u
        is_first: np.ndarray = np.arange(u.shape[-1]) == 0
        return u - jnp.where(lift(is_first, u.ndim), self.mean(u)[..., None], 0)

    def column_means(self) -> Array:
        return vecmat(self.qx, self.X[..., 1:-1, :]) / nonzero(self.weight)[..., None]

    def for_several(self) -> Self:
        axis, names = self.weight.ndim, ("weight", "qx", "qy", "xx", "xy", "yy")
        lifted = {name: jnp.expand_dims(getattr(self, name), axis) for name in names}
        return dataclasses.replace(self, **lifted)
