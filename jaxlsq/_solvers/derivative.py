"""The one derivative rule, exact to every order, for every method.

Write G = XᵀWX + Λ and g = XᵀW(y − Xβ₀) − Λβ₀ for centred X and y, as functions of the data, with
the computed solution β₀ held fixed. Then near the data that were solved, `β₀ + G⁻¹g` is not an
approximation of the solution but the solution itself. So JAX can differentiate that expression as
often as it likes, and `custom_linear_solve` needs the inverse only at the data: the stored factor.

Below full rank the stored pseudo-inverse S gives some minimiser β. The one of least norm is
`β + d` with `G d = 0` and `β + d = G v` for some v: a second linear system, solved by S as well.

No `custom_jvp` is used, because `scan` may inline one and silently lose its rule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._kernels.factorisations import inverse_cholesky
from .._kernels.products import dot, einsum, matvec, nonzero, vecmat
from .batching import any_in_batch, batched
from .krylov import Iterate, Operator, conjugate_gradients, default_steps, length
from .problem import Drop, Factor, Problem
from .qr import QR
from .scaling import common_shift, finite
from .wide import row_system

# Above this condition number, κ²·eps is more than the thousand eps promised of the values.
CORRECTED_COND = 32


def attach(value: Array, model: Array) -> Array:
    """`value`, with the derivatives of `model`. Unless they are taken, XLA never computes `model`.

    This solves `u − s·change = value, s = 1`, where `change` is zero but varies as `model` does. At
    the data that system is the identity, and only its derivative looks at the matrix.
    """
    change = variation(model)

    def multiply(pair: Array) -> Array:
        return jnp.stack([pair[0] - pair[1] * change, pair[1]])

    def identity(_: Any, pair: Array) -> Array:
        return pair

    known = jnp.stack([lax.stop_gradient(value), jnp.ones_like(value)])
    return lax.custom_linear_solve(multiply, known, identity, identity)[0]


def variation(a: Array) -> Array:
    """Zero, with the derivatives of `a`."""
    return a - lax.stop_gradient(a)


class Design(NamedTuple):
    """Centred, weighted data as differentiable functions, with targets on the last batch axis.

    Failed problems and bad rows are zero here, so they send no gradient anywhere.
    """

    X: Array  # [..., n, p], shifted but not centred
    y: Array  # [..., n], likewise
    w: Array | None  # [..., n]
    ridge: Array | None  # [..., p]
    shift: Array | None  # [..., p]
    level: Array | None  # [...]

    @classmethod
    def of(
        cls, problem: Problem, factor: Factor, level: Array | None, failed: Array, clean: bool
    ) -> "Design":
        """The design of `problem`, where `clean` promises that no problem has `failed`."""
        X, y = problem.X[..., None, :, :], problem.Y.mT
        w, ridge = (
            None if a is None else a[..., None, :] for a in (problem.weights, problem.ridge)
        )
        if w is not None or problem.drop is not Drop.NOTHING:
            usable = jnp.isfinite(X).all(-1)
            if problem.drop is Drop.ANY:
                usable &= jnp.isfinite(y)
            w = usable.astype(X.dtype) if w is None else jnp.where(usable & (w >= 0), finite(w), 0)
        shift = factor.shift
        if shift is not None and level is not None:
            shift = common_shift(jnp.where(failed[..., None], 0, shift), X.shape[:-2])
            level = jnp.where(failed, 0, level)
            X, y = X - shift[..., None, :], y - level[..., None]
        if w is not None or not clean:
            X, y = finite(X), finite(y)
        return cls(X, y, w, None if ridge is None else finite(ridge), shift, level)

    def without_rows(self, bad: Array) -> "Design":
        return self if self.w is None else self._replace(w=jnp.where(bad, 0, self.w))

    def weigh(self, u: Array) -> Array:
        return u if self.w is None else self.w * u

    def has_rows(self) -> bool:
        """Whether `gram` is more accurate than a product with the rounded Gram matrix."""
        return True

    def total_weight(self) -> Array:
        assert self.w is not None
        return self.w.sum(-1)

    def mean(self, u: Array) -> Array:
        total = u.shape[-1] if self.w is None else nonzero(self.w.sum(-1))
        return self.weigh(u).sum(-1) / total

    def centre(self, u: Array) -> Array:
        return u if self.shift is None else u - self.mean(u)[..., None]

    # Unlike `matvec` and `vecmat`, these store no broadcast as large as X in reverse mode.
    def forward(self, v: Array) -> Array:
        return einsum("...np,...p->...n", self.X, v)

    def adjoint(self, u: Array) -> Array:
        return einsum("...n,...np->...p", self.weigh(u), self.X)

    def residual(self, coef: Array) -> Array:
        return self.centre(self.y - self.forward(coef))

    def penalise(self, v: Array) -> Array | float:
        return 0.0 if self.ridge is None else self.ridge * v

    def gram(self, v: Array) -> Array:
        """`G v`."""
        return self.adjoint(self.centre(self.forward(v))) + self.penalise(v)

    def column_means(self) -> Array:
        w = jnp.ones_like(self.X[..., 0]) if self.w is None else self.w
        return vecmat(w, self.X) / nonzero(w.sum(-1, keepdims=True))

    def whitened_gram(self, root: Array) -> Array:
        """`rootᵀ G root`."""
        images = einsum("...np,...pm->...mn", self.X, root)
        columns = self._replace(w=None if self.w is None else self.w[..., None, :])
        images = columns.centre(images)
        gram = einsum("...in,...jn->...ij", columns.weigh(images), images)
        if self.ridge is None:
            return gram
        return gram + einsum("...pi,...pj->...ij", root * self.ridge[..., None], root)


def coef_model(
    describe: Callable[[bool], Design], factor: Factor, coef: Array, failed: Array
) -> Array:
    """The coefficients as a function of the data, equal to `coef` at the data that were solved.

    Each branch calls `describe(clean)` for itself, so that the cleaned copy of X is never stored.
    """

    def inverse(design: Design, keep: Array) -> Callable[[Array], Array]:
        apply = _iterative_inverse(lax.stop_gradient(design)) if root is None else by_root
        return lambda v: jnp.where(keep[..., None], apply(jnp.where(keep[..., None], v, 0)), 0)

    def by_root(v: Array) -> Array:
        assert root is not None
        return matvec(finite(root), vecmat(v, finite(root)))

    def newton_step(design: Design, start: Array) -> Array:
        g = design.adjoint(design.residual(start)) - design.penalise(start)
        g = attach(jnp.zeros_like(start), jnp.where(failed[..., None], 0, g))
        solve = inverse(design, ~failed)
        return start + lax.custom_linear_solve(
            design.gram, g, lambda _, v: solve(v), symmetric=True
        )

    def plain() -> Array:
        return newton_step(describe(True), coef)

    def careful() -> Array:
        design, deficient = describe(False), (factor.rank < coef.shape[-1]) & ~failed
        model = newton_step(design, coef)
        # A second step leaves the function as it is, but cuts a tangent's rounding from κ² to κ.
        if design.has_rows():
            model = newton_step(design, model)
        return model + _to_least_norm(
            design, inverse(design, deficient), model, deficient[..., None]
        )

    root = factor.root
    if root is None or factor.cond is None:
        return newton_step(describe(False), coef)
    delicate = ~(factor.cond <= CORRECTED_COND) | failed
    # Without checkpoints, reverse mode fills arrays as large as X for the idle branch too.
    return lax.cond(any_in_batch(delicate), jax.checkpoint(careful), jax.checkpoint(plain))


def wide_ridge_model(problem: Problem, design: Design, coef: Array, failed: Array) -> Array:
    """`coef_model` for a wide ridge problem, which has no p × p factor.

    The n × n form is itself a model, if it reproduces `coef`. If it does not for some problem,
    or a weight of zero has no square root to differentiate, the factor is made after all.
    """
    assert design.ridge is not None
    A, b, ones = design.X, design.centre(design.y), None
    root = jnp.ones_like(A[..., 0])
    if design.w is not None:
        root = jnp.where(design.w > 0, jnp.sqrt(nonzero(design.w)), 0)
    if design.shift is not None:
        A = A - design.column_means()[..., None, :]
        ones = root / jnp.sqrt(nonzero(dot(root, root)))[..., None]
    A, ridge = A * root[..., None], jnp.where(design.ridge > 0, design.ridge, 1)
    W = finite(inverse_cholesky(row_system(*lax.stop_gradient((A, ridge, ones)))))

    def multiply(alpha: Array) -> Array:
        return matvec(A, vecmat(alpha, A) / ridge) + alpha

    def solve(_: Any, v: Array) -> Array:
        def project(u: Array) -> Array:
            return u if fixed is None else u - fixed * dot(fixed, u)[..., None]

        inside = project(v)  # Along `ones` the matrix is the identity; W holds a raised eigenvalue.
        return jnp.where(failed[..., None], 0, project(matvec(W, vecmat(inside, W))) + (v - inside))

    fixed = lax.stop_gradient(ones)
    b = jnp.where(failed[..., None], 0, b * root)
    model = vecmat(lax.custom_linear_solve(multiply, b, solve, symmetric=True), A) / ridge
    agrees = length(model - coef) <= problem.eps**0.5 * length(coef)
    agrees &= (design.ridge > 0).all(-1)
    if problem.weights is not None:
        agrees &= (problem.weights != 0).all(-1, keepdims=True)

    @jax.checkpoint  # Otherwise reverse mode would set aside a p × p residual on either branch.
    def by_columns(design: Design) -> Array:
        factor, _ = batched(QR().solve)(lax.stop_gradient(problem))
        return coef_model(lambda _: design, factor, coef, failed)

    return lax.cond(any_in_batch(~(agrees | failed)), by_columns, lambda _: model, design)


def _to_least_norm(
    design: Design, inverse: Callable[[Array], Array], coef: Array, deficient: Array
) -> Array:
    """The d in `d − G v = −coef, G d = 0`, which is zero at the data that were solved."""
    fixed = lax.stop_gradient(design)

    # The unknowns are stacked: `custom_linear_solve` fails if only some leaves have tangents.
    def multiply(pair: Array) -> Array:
        d, v = pair
        return jnp.stack([d - design.gram(v), -design.gram(d)])

    def solve(_: Any, pair: Array) -> Array:
        f, h = jnp.where(deficient, pair[0], 0), pair[1]
        d = f - inverse(fixed.gram(f) + h)
        return jnp.stack([d, inverse(d - f)])

    excess = variation(design.gram(inverse(lax.stop_gradient(coef))) - coef)
    known = jnp.stack([excess, jnp.zeros_like(excess)])
    return lax.custom_linear_solve(multiply, known, solve, symmetric=True)[0]


def _iterative_inverse(design: Design) -> Callable[[Array], Array]:
    """`G⁻¹` by conjugate gradients, for the methods that have no factor."""
    X = design.X if design.shift is None else design.X - design.column_means()[..., None, :]
    A = X if design.w is None else X * jnp.sqrt(design.w)[..., None]
    ridge = jnp.zeros_like(A[..., 0, :]) if design.ridge is None else jnp.abs(design.ridge)
    scale = nonzero(jnp.sqrt(jnp.square(A).sum(-2) + ridge))
    A = A / scale[..., None, :]
    operator = Operator(lambda z: matvec(A, z), lambda r: vecmat(r, A), ridge / scale**2)
    eps, (n, p) = jnp.finfo(A.dtype).eps, A.shape[-2:]

    def inverse(v: Array) -> Array:
        h = v / scale

        def done(state: Iterate) -> Array:
            return state.gradient <= 4 * eps * p**0.5 * (length(h) + length(state.z))

        none = jnp.zeros((*h.shape[:-1], n), h.dtype)
        return conjugate_gradients(operator, none, h, done, default_steps(p)).z / scale

    return inverse


def sum_of_squares(design: Design, u: Array) -> Array:
    return dot(design.weigh(u), u)
