"""The derivatives of a least-squares solution, exact to every order, whatever method found it.

Write G = XᵀWX + Λ and g = XᵀW(y − Xβ) − Λβ for centred X and y. The solution makes g zero for all
data, so `dβ = G⁻¹ dg`, where dg is the change in g with β held fixed. JAX can differentiate that
again as often as it likes, and `custom_linear_solve` needs the inverse only at the data that were
solved: the stored factor.

Below full rank the stored pseudo-inverse S gives some minimiser β. The one of least norm is
`β + d` with `G d = 0` and `β + d = G v` for some v: a second linear system, solved by S as well.
"""

import functools
from collections.abc import Callable
from typing import Any

lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from .._kernels import trees
from .._kernels.arrays import (
    Array,
    choose,
    constant,
    finite,
    nonzero,
    only,
    safe_sqrt,
    variation,
)
from .._kernels.factorisations import inverse_cholesky, svd
from .._kernels.loops import any_in_batch, if_any, varying_like
from .._kernels.products import dot, identity_like, matmul, matvec, vecmat
from .._runners.traced import Traced
from .._sources.dense import Dense
from .._stages.packed import Packed
from .._stages.rank import significant
from .._stages.solved import Factor, Solved
from .._stages.spec import Keep, Spec
from .._stages.wide import Centred, row_system
from .._status import Status
from .bases import Table, cancels, rebased_sums
from .batching import batched
from .deferred import differentiable, implicit, vanishing
from .design import Design, GramDesign, without_fills
from .krylov import Iterate, Operator, conjugate_gradients, default_steps, unguarded_length
from .ladder import Ladder
from .on_face import Chart, OnFace
from .targets import each_design_once

# Above this condition number, κ²·eps is more than the thousand eps promised of the values.
CORRECTED_COND = 32

# The fields of a `Solved`, its factor and its centre that have derivatives, by name.
type Fields = dict[str, Array]
# What gives g and `G v`.
type Equations = Design | OnFace
# Those, the root of G⁻¹ if there is one, and which problems have not failed.
type System = tuple[Equations, Array | None, Array]


def with_derivatives(solved: Solved, source: Dense) -> Solved:
    """`solved`, as a function of the rows and the ridge."""
    found = _fields(solved, source.spec.keep)
    return _with_fields(solved, differentiable(found, _from_rows, (solved, source)))


def with_derivatives_of_sums(solved: Solved, sums: Packed, table: Table, spec: Spec) -> Solved:
    """`solved`, as a function of the ridge and of the `table` that gave it these `sums`."""
    found = _fields(solved, spec.keep)
    return _with_fields(solved, differentiable(found, _from_sums, (solved, sums, table, spec)))


def with_factor_derivatives(solved: Solved, source: Dense) -> Solved:
    """`solved`, with only its factor as a function of the rows."""

    def model(data: tuple[Solved, Dense]) -> Fields:
        solved, source = data
        source = source.replace(rows=without_fills(source.rows))
        shared = Design.of(source, solved, _failed(solved), is_clean=False)
        return _factor_models(solved.factor, shared, source.spec, None)

    found = _factor_fields(solved.factor, source.spec.keep)
    return _with_fields(solved, differentiable(found, model, (solved, source)))


def _factor_fields(factor: Factor, keep: Keep) -> Fields:
    found = {"log_weights": factor.log_weights}
    if keep is Keep.COVARIANCE:
        found["root"] = factor.root
    if factor.centre is not None:
        found |= {"offset": factor.centre.offset, "sqrt_weight": factor.centre.sqrt_weight}
    return {name: a for name, a in found.items() if a is not None}


def _fields(solved: Solved, keep: Keep) -> Fields:
    if keep is Keep.COEF:
        return {"coef": solved.coef}
    names = "coef", "intercept", "y_mean", "residual", "rss", "unexplained"
    found = {name: a for name in names if (a := getattr(solved, name)) is not None}
    return found | _factor_fields(solved.factor, keep)


def _with_fields(solved: Solved, fields: Fields) -> Solved:
    def updated(record: Any) -> Any:
        return record._replace(**{name: fields[name] for name in record._fields if name in fields})

    centre = solved.factor.centre and updated(solved.factor.centre)
    return updated(solved)._replace(factor=updated(solved.factor)._replace(centre=centre))


def _failed(solved: Solved) -> Array:
    return solved.failed | ~jnp.isfinite(solved.coef).all(-1)


def _from_rows(data: tuple[Solved, Dense]) -> Fields:
    (solved, source), failed = data, _failed(data[0])
    source = source.replace(rows=without_fills(source.rows))
    start = choose(failed, 0, solved.coef)

    def describe(is_clean: bool) -> Design:
        return Design.of(source, solved, failed, is_clean=is_clean).for_targets(source.rows.Y)

    shared = Design.of(source, solved, failed, is_clean=False)
    design, root = shared.for_targets(source.rows.Y), solved.factor.root
    has_square_root = root is not None and root.shape[-1] == source.features
    chart = _chart(solved, source.spec)
    if chart is not None:
        coef = _on_face(describe, chart, solved, solved.factor, source.spec)
    elif source.spec.ridge is not None and solved.factor.cond is not None and not has_square_root:
        coef = wide_ridge_model(source, design, start, failed)
    else:
        coef = coef_model(describe, solved.factor, start, failed)
    return _models(solved, source.spec, shared, design, coef, chart)


def _from_sums(data: tuple[Solved, Packed, Table, Spec]) -> Fields:
    (solved, sums, table, spec), failed = data, _failed(data[0])
    table = table._replace(rows=without_fills(table.rows))
    doubtful, start = cancels(sums, solved, spec), choose(failed, 0, solved.coef)

    def models(design: GramDesign, factor: Factor) -> Fields:
        design = varying_like(design)
        if (chart := _chart(solved, spec)) is None:
            coef = coef_model(lambda _: design, factor, start, failed)
        else:
            coef = _on_face(lambda _: design, chart, solved, factor, spec)
        found = _models(solved, spec, design.of_features(), design, coef, chart)
        return varying_like(found, design)

    @jax.checkpoint
    def rebased() -> Fields:
        design = GramDesign.of_sums(*rebased_sums(table, sums, doubtful, spec), spec)
        return models(design, solved.factor)

    @jax.checkpoint
    def as_summed() -> Fields:
        moving = differentiable(sums.finite(), lambda table: table.add_up(table.rows), table)
        return models(GramDesign.of_sums(moving, None, spec), solved.factor._replace(cond=None))

    return if_any(doubtful, rebased, as_summed)


def _chart(solved: Solved, spec: Spec) -> Chart | None:
    return None if spec.sides is None else Chart.of(solved, spec.sides)


def _on_face(
    describe: Callable[[bool], Design], chart: Chart, solved: Solved, factor: Factor, spec: Spec
) -> Array:
    """`coef_model` under side conditions."""
    assert factor.root is not None and spec.sides is not None
    failed = _failed(solved)
    # Under constraints the least norm of z is not that of β, so any optimum nearby has to serve.
    is_least = (solved.status == Status.RANK_DEFICIENT.value) & (spec.sides.A is None)
    rank = solved.coef.shape[-1] - is_least.astype(factor.rank.dtype)
    factor = factor._replace(root=chart.loose_rows(factor.root), rank=rank)
    start = chart.loose(choose(failed, 0, solved.coef))
    z = coef_model(lambda is_clean: OnFace(describe(is_clean), chart), factor, start, failed)
    return choose(failed, 0, chart.coef(z))


def _models(
    solved: Solved, spec: Spec, shared: Design, design: Design, coef: Array, chart: Chart | None
) -> Fields:
    """All the fields, from the model of `coef`. Those of a failed problem are constant."""
    sound = functools.partial(choose, _failed(solved), 0)
    if spec.keep is Keep.COEF:
        return {"coef": sound(coef)}
    rss = design.sum_of_squares(sound(design.residual(coef)))
    total = design.sum_of_squares(sound(design.centre(design.y)))
    # From sums, rss is a difference that may have lost all its digits, and its value would scale
    # the derivatives of its root. So the model gives only the variation.
    size = jnp.maximum(
        finite(constant(solved.residual)), spec.eps * safe_sqrt(constant(abs(total)))
    )
    growth = variation(rss) / nonzero(size) / nonzero(size)
    rss = finite(constant(solved.rss)) + variation(rss)
    models = {
        "coef": coef,
        "rss": rss,
        "unexplained": only(~jnp.isnan(solved.unexplained), rss / nonzero(total), 0),
        "residual": size * jnp.sqrt(1 + growth),
    }
    if design.shift is not None:
        height = design.mean(design.y - design.forward(coef))
        models |= {"y_mean": design.mean(design.y), "intercept": height - dot(design.shift, coef)}
    return trees.map(sound, models) | _factor_models(solved.factor, shared, spec, chart)


def _factor_models(factor: Factor, shared: Design, spec: Spec, chart: Chart | None) -> Fields:
    models = {}
    if factor.log_weights is not None:
        models["log_weights"] = shared.log_weights()
    if factor.centre is not None:
        models["offset"] = shared.column_means()
        models["sqrt_weight"] = jnp.sqrt(nonzero(shared.total_weight()))
    if factor.root is not None and spec.keep is Keep.COVARIANCE:
        root = finite(factor.root) if chart is None else chart.root(finite(factor.root))
        if spec.ridge is not None and root.shape[-1] < root.shape[-2]:
            root = _following_rows(root, shared, spec)
        change = variation(shared.whitened_gram(root))
        models["root"] = matmul(root, inverse_cholesky(identity_like(change) + change))
    return models


def _following_rows(root: Array, design: Design, spec: Spec) -> Array:
    """The root of wide ridge, as a matrix whose span goes on holding that of `Λ⁻¹Xᵀ`."""
    assert design.ridge is not None
    X, is_free = design.centred_columns(), (design.ridge == 0)[..., None]
    X = (X if design.w is None else only(design.w[..., None] != 0, X, 0)).mT
    scale = jnp.sqrt(only(design.ridge > 0, design.ridge, 1))[..., None]

    def pseudo_inverse(A: Array) -> tuple[Array, Array, Array]:
        """`U S⁺`, which singular values count, and `Vᵀ`, all as constants."""
        U, s, Vt = svd(lax.stop_gradient(A))
        kept = significant(s / nonzero(s[..., :1]), spec.cutoff[..., None])
        return U * only(kept, 1 / nonzero(s), 0)[..., None, :], kept, Vt

    # The span is that of the v with `Λv = Xᵀα`. Unpenalised columns confine α instead of v.
    free, columns = only(is_free, X, 0), only(~is_free, X, 0) / scale
    B, kept, _ = pseudo_inverse(free)
    Q = matmul(free.mT, B)
    gram = matmul(Q.mT, Q)
    B = matmul(B, inverse_cholesky(gram + only(~kept[..., None], identity_like(gram), 0)))
    Q = matmul(free.mT, B)
    along = matmul(columns, Q)
    columns = columns - matmul(along, Q.mT)
    C, _, Vt = pseudo_inverse(columns)
    alpha = matmul(Vt.mT, matmul(C.mT, lax.stop_gradient(scale) * root))
    pull = matmul(B.mT, only(is_free, design.ridge[..., None], 0) * root)
    return root + variation((matmul(columns, alpha) + matmul(along, pull)) / scale)


def coef_model(
    describe: Callable[[bool], Equations], factor: Factor, coef: Array, failed: Array
) -> Array:
    """The coefficients as a function of the data, equal to `coef` at the data that were solved.

    Each branch calls `describe(is_clean)` itself, so that the cleaned copy of X is never stored.
    """

    def moving(design: Equations, steps: int) -> Array:
        return implicit(coef, functools.partial(_newton, steps), (design, root, ~failed))

    def plain() -> Array:
        return moving(describe(True), 1)

    def careful() -> Array:
        design, deficient = describe(False), (factor.rank < coef.shape[-1]) & ~failed
        # A second step leaves the function as it is, but cuts a tangent's rounding from κ² to κ.
        model, inverse = moving(design, 2), _inverse(design, root, deficient)
        return model + _to_least_norm(design, inverse, model, deficient[..., None])

    root = factor.root
    if root is None or factor.cond is None:
        return moving(describe(False), 1)
    delicate = ~(factor.cond <= CORRECTED_COND) | failed
    # Without checkpoints, reverse mode fills arrays as large as X for the idle branch too.
    return lax.cond(any_in_batch(delicate), jax.checkpoint(careful), jax.checkpoint(plain))


def _newton(steps: int, moved: System, given: System, coef: Array) -> Array:
    """Steps from `coef` towards the solution for the `moved` data, by the `given` Gram matrix."""
    design, root, is_sound = given
    solve = _inverse(design, root, is_sound)
    for _ in range(steps):
        g = only(is_sound[..., None], moved[0].gradient(coef), 0)
        step = lax.custom_linear_solve(design.gram, g, lambda _, v: solve(v), symmetric=True)
        coef = coef + vanishing(step)
    return coef


def _inverse(design: Equations, root: Array | None, keep: Array) -> Callable[[Array], Array]:
    """`G⁻¹`, or the pseudo-inverse, for the problems to `keep`; zero for the others."""

    def by_root(v: Array) -> Array:
        assert root is not None
        return matvec(finite(root), vecmat(v, finite(root)))

    apply: Callable[[Array], Array] = by_root
    if root is None:
        assert isinstance(design, Design)
        apply = _iterative_inverse(constant(design))
    return lambda v: only(keep[..., None], apply(only(keep[..., None], v, 0)), 0)


def wide_ridge_model(source: Dense, design: Design, coef: Array, failed: Array) -> Array:
    """`coef_model` for a wide ridge problem, which has no p × p factor.

    The n × n form is itself a model, if it reproduces `coef`. If it does not for some problem,
    or a weight of zero has no square root to differentiate, the factor is made after all.
    """
    assert design.ridge is not None
    A, b = design.centred_columns(), design.centre(design.y)
    sqrt_w = jnp.ones_like(A[..., 0])
    if design.w is not None:
        sqrt_w = jnp.where(design.w > 0, jnp.sqrt(nonzero(design.w)), 0)
    A, ridge = A * sqrt_w[..., None], jnp.where(design.ridge > 0, design.ridge, 1)
    W, ones = _row_factor(constant(source))

    def multiply(alpha: Array) -> Array:
        return matvec(A, vecmat(alpha, A) / ridge) + alpha

    def solve(_: Any, v: Array) -> Array:
        def project(u: Array) -> Array:
            return u if ones is None else u - ones * dot(ones, u)[..., None]

        inside = project(v)  # Along `ones` the matrix is the identity; W holds a raised eigenvalue.
        return jnp.where(failed[..., None], 0, project(matvec(W, vecmat(inside, W))) + (v - inside))

    b = jnp.where(failed[..., None], 0, b * sqrt_w)
    model = vecmat(lax.custom_linear_solve(multiply, b, solve, symmetric=True), A) / ridge
    agrees = unguarded_length(model - coef) <= source.spec.eps**0.5 * unguarded_length(coef)
    agrees = agrees & (design.ridge > 0).all(-1)
    if source.rows.weights is not None:
        agrees = agrees & (source.rows.weights != 0).all(-1, keepdims=True)

    @jax.checkpoint  # Otherwise reverse mode would set aside a p × p residual on either branch.
    def by_columns(design: Design) -> Array:
        factor = batched(functools.partial(each_design_once, _by_qr), source).factor
        return coef_model(lambda _: design, factor, coef, failed)

    return lax.cond(any_in_batch(~(agrees | failed)), by_columns, lambda _: model, design)


def _row_factor(source: Dense) -> tuple[Array, Array | None]:
    """The inverse factor of the n × n form and its `ones`, with an axis of targets.

    The steps are those of the first rung, so that XLA can take them once for both.
    """
    is_apart = source.rows.has_targets_apart
    own = source.targets_apart() if is_apart else source
    A, *_, ones = Centred.of(own.rows, intercept=own.spec.intercept)
    found = inverse_cholesky(row_system(A, own.spec.ridge, ones)), ones
    axis = len(source.batch)
    return trees.map(lambda a: finite(a if is_apart else jnp.expand_dims(a, axis)), found)


def _by_qr(source: Dense) -> Solved:
    return Ladder(None).solve(Traced(source), Keep.COVARIANCE)


def _to_least_norm(
    design: Equations, inverse: Callable[[Array], Array], coef: Array, deficient: Array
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
    X = design.centred_columns()
    A = X if design.w is None else X * jnp.sqrt(design.w)[..., None]
    ridge = jnp.zeros_like(A[..., 0, :]) if design.ridge is None else jnp.abs(design.ridge)
    scale = nonzero(jnp.sqrt(jnp.square(A).sum(-2) + ridge))
    A = A / scale[..., None, :]
    operator = Operator(lambda z: matvec(A, z), lambda r: vecmat(r, A), ridge / scale**2)
    eps, (n, p) = jnp.finfo(A.dtype).eps, A.shape[-2:]

    def inverse(v: Array) -> Array:
        h = v / scale

        def done(state: Iterate) -> Array:
            return state.gradient <= 4 * eps * p**0.5 * (
                unguarded_length(h) + unguarded_length(state.z)
            )

        none = jnp.zeros((*h.shape[:-1], n), h.dtype)
        return conjugate_gradients(operator, none, h, done, default_steps(p)).z / scale

    return inverse
