"""A problem as differentiable functions of its data: from its rows, or from its Gram matrix."""

import dataclasses
from typing import Self

import numpy as np

from .._kernels import trees
from .._kernels.arrays import Array, finite, lift, nonzero, only
from .._kernels.lazy import jnp
from .._kernels.products import dot, einsum, matvec, vecmat
from .._sources.dense import Dense
from .._stages.normal import common_shift
from .._stages.packed import Packed
from .._stages.rows import Drop
from .._stages.solved import Solved
from .._stages.spec import Spec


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

    # Whether `gram` is more accurate than a product with the rounded Gram matrix.
    has_rows = True

    @classmethod
    def of(cls, source: Dense, solved: Solved, failed: Array, *, is_clean: bool) -> "Design":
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

    def gram(self, v: Array) -> Array:
        """`G v`."""
        return self.adjoint(self.centre(self.forward(v))) + self.penalise(v)

    def column_means(self) -> Array:
        w = jnp.ones_like(self.X[..., 0]) if self.w is None else self.w
        return vecmat(w, self.X) / nonzero(w.sum(-1, keepdims=True))

    def centred_columns(self) -> Array:
        return self.X if self.shift is None else self.X - self.column_means()[..., None, :]

    def whitened_gram(self, root: Array) -> Array:
        """`rootᵀ G root`."""
        images = einsum("...np,...pm->...mn", self.X, root)
        columns = dataclasses.replace(self, w=None if self.w is None else self.w[..., None, :])
        images = columns.centre(images)
        gram = einsum("...in,...jn->...ij", columns.weigh(images), images)
        if self.ridge is None:
            return gram
        return gram + einsum("...pi,...pj->...ij", root * self.ridge[..., None], root)


@trees.register
@dataclasses.dataclass(frozen=True)
class GramDesign(Design):
    """A design known only by the Gram matrix of `[1, x, y]`.

    A vector over the rows is held as its combination of those columns, so X and y are unit vectors.
    """

    G: Array  # [..., p + 2, p + 2]
    logs: Array  # [...]: Σ log w

    has_rows = False

    @classmethod
    def of_sums(cls, sums: Packed, spec: Spec) -> "GramDesign":
        G = finite(sums.gram())[..., None, :, :]
        basis = lift(jnp.eye(G.shape[-1], dtype=G.dtype), G.ndim)
        ridge = None if spec.ridge is None else finite(spec.ridge)[..., None, :]
        shift = jnp.moveaxis(sums.anchor[:-1], 0, -1)[..., None, :] if spec.intercept else None
        return cls(
            basis[..., 1:-1], basis[..., -1], None, ridge, shift, G, sums.log_weights[..., None]
        )

    def total_weight(self) -> Array:
        return self.G[..., 0, 0]

    def log_weights(self) -> Array:
        return self.logs

    def weigh(self, u: Array) -> Array:
        return matvec(self.G, u)

    def mean(self, u: Array) -> Array:
        return self.weigh(u)[..., 0] / nonzero(self.total_weight())

    def centre(self, u: Array) -> Array:
        if self.shift is None:
            return u
        is_first: np.ndarray = np.arange(u.shape[-1]) == 0
        return u - jnp.where(lift(is_first, u.ndim), self.mean(u)[..., None], 0)

    def column_means(self) -> Array:
        return self.G[..., 0, 1:-1] / nonzero(self.total_weight())[..., None]

    def whitened_gram(self, root: Array) -> Array:
        G = self.G[..., 1:-1, 1:-1]
        if self.shift is not None:
            G = G - self.G[..., 1:-1, :1] * self.column_means()[..., None, :]
        image = einsum("...ij,...jm->...im", G, root)
        if self.ridge is not None:
            image = image + self.ridge[..., None] * root
        return einsum("...im,...in->...mn", root, image)
