"""The one entry to the solvers: it batches, differentiates and reports failure."""

import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._kernels.factorisations import identity_like, inverse_cholesky
from .._kernels.products import dot, matmul, nonzero
from .._status import Status
from .auto import Auto
from .batching import batched
from .cg import ConjugateGradient
from .cholesky import Cholesky
from .derivative import Design, attach, coef_model, sum_of_squares, variation, wide_ridge_model
from .gd import GradientDescent
from .precise import Precise
from .problem import Estimate, Factor, Problem, Solved, Trace
from .qr import QR, Pseudoinverse
from .scaling import finite


class Method(Protocol):
    """A hashable object that solves a batch of designs."""

    def solve(self, problem: Problem) -> Solved: ...


METHODS: dict[str, Method] = {
    "auto": Auto(),
    "cholesky": Cholesky(),
    "qr": QR(),
    "pinv": Pseudoinverse(),
    "gd": GradientDescent(),
    "cg": ConjugateGradient(),
    "precise": Precise(),
}


class Result(NamedTuple):
    """A solution with the targets on the last batch axis. A failed problem's numbers are NaN."""

    factor: Factor
    coef: Array  # [..., k, p]
    intercept: Array | None  # [..., k]
    level: Array | None  # [..., k]
    rss: Array  # [..., k]
    unexplained: Array  # [..., k]: rss over the total sum of squares; NaN if that is zero
    residual: Array  # [..., k]: √rss, which stays in range where rss does not
    status: Array  # [..., k]
    trace: Trace | None


def solve(problem: Problem, method: Method, differentiable: bool = True) -> Result:
    """Solve a batch. Tracing is quicker if nobody will ask for it to be `differentiable`."""
    (n, p), k = problem.X.shape[-2:], problem.Y.shape[-1]
    if math.prod(problem.batch) * k == 0:
        return _solve_none(problem, method)
    if n == 0:
        return solve(with_empty_row(problem), method, differentiable)
    if p == 0:
        return without_blank_feature(solve(with_blank_feature(problem), method, differentiable))
    factor, estimate = batched(method.solve)(lax.stop_gradient(problem))
    return conclude(factor, estimate, problem if differentiable else None)


def conclude(factor: Factor, estimate: Estimate, problem: Problem | Design | None) -> Result:
    """Put NaN in the failed problems, and give the rest their derivatives in `problem`, if any."""
    failed = estimate.status >= Status.TOO_FEW_ROWS.value
    flat = estimate.total == 0
    result = Result(
        factor=factor,
        coef=estimate.coef,
        intercept=estimate.intercept,
        level=estimate.level,
        rss=jnp.square(estimate.residual),
        unexplained=jnp.square(estimate.residual / nonzero(estimate.total)),
        residual=estimate.residual,
        status=estimate.status,
        trace=estimate.trace,
    )
    if problem is not None:
        result = _differentiable(result, problem, failed | ~jnp.isfinite(estimate.coef).all(-1))

    def blank(a: Array | None, where: Array = failed) -> Array | None:
        return (
            None
            if a is None
            else jnp.where(jnp.expand_dims(where, range(where.ndim, a.ndim)), jnp.nan, a)
        )

    names = ("coef", "intercept", "level", "rss", "residual")
    return result._replace(
        unexplained=blank(result.unexplained, failed | flat),  # type: ignore[arg-type]
        **{name: blank(getattr(result, name)) for name in names},  # type: ignore[arg-type]
    )


def _differentiable(result: Result, problem: Problem | Design, failed: Array) -> Result:
    def sound(a: Array) -> Array:
        return jnp.where(jnp.expand_dims(failed, range(failed.ndim, a.ndim)), 0, a)

    def describe(clean: bool) -> tuple[Design, Design]:
        """The data as all targets share them, and as each target sees them."""
        if isinstance(problem, Design):
            return problem, problem
        shared = Design.of(problem, factor, result.level, failed, clean)
        return shared, shared.without_rows(~jnp.isfinite(problem.Y.mT))  # NaN under a zero weight

    factor = result.factor
    shared, design = describe(False)
    if isinstance(problem, Problem) and factor.root is None and factor.cond is not None:
        coef = wide_ridge_model(problem, design, sound(result.coef), failed)
    else:
        coef = coef_model(lambda clean: describe(clean)[1], factor, sound(result.coef), failed)
    if isinstance(problem, Problem) and not problem.statistics:
        return result._replace(coef=attach(result.coef, sound(coef)))
    rss = sum_of_squares(design, sound(design.residual(coef)))
    total = sum_of_squares(design, sound(design.centre(design.y)))
    models = {
        "coef": coef,
        "rss": rss,
        "unexplained": rss / nonzero(total),
        "residual": jnp.sqrt(nonzero(rss)),
    }
    # Each is attached alone, so that a derivative of one does not compute the others.
    factor_models = {}
    if design.shift is not None:
        height = design.mean(design.y - design.forward(coef))
        models |= {"level": design.mean(design.y), "intercept": height - dot(design.shift, coef)}
        factor_models["offset"] = shared.column_means()
        if shared.w is not None:
            factor_models["unit"] = jnp.sqrt(nonzero(shared.total_weight()))
    if factor.root is not None:
        root = finite(factor.root)
        change = variation(shared.whitened_gram(root))
        factor_models["root"] = matmul(root, inverse_cholesky(identity_like(change) + change))

    def attached(owner: Result | Factor, name: str, model: Array) -> Array:
        value = getattr(owner, name)
        shape = jnp.broadcast_shapes(value.shape, model.shape)
        return attach(jnp.broadcast_to(value, shape), jnp.broadcast_to(model, shape))

    factor = factor._replace(**{k: attached(factor, k, m) for k, m in factor_models.items()})
    fields: dict[str, Any] = {k: attached(result, k, sound(m)) for k, m in models.items()}
    return result._replace(factor=factor, **fields)


def _solve_none(problem: Problem, method: Method) -> Result:
    """The empty result of an empty batch."""
    shape = (*problem.batch, problem.Y.shape[-1])
    axes = len(problem.batch)
    one = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((1,) * axes + a.shape[axes:], a.dtype), problem
    )
    one = one.replace(Y=jax.ShapeDtypeStruct((*one.Y.shape[:-1], 1), one.Y.dtype))
    result = jax.eval_shape(lambda single: solve(single, method, False), one)
    return jax.tree.map(lambda a: jnp.zeros(shape + a.shape[axes + 1 :], a.dtype), result)


def with_empty_row(problem: Problem) -> Problem:
    X, Y = (jnp.zeros((*a.shape[:-2], 1, a.shape[-1]), a.dtype) for a in (problem.X, problem.Y))
    weights = problem.weights if problem.weights is not None else X[..., 0] if X.size else Y[..., 0]
    return problem.replace(X=X, Y=Y, weights=jnp.zeros((*weights.shape[:-1], 1), X.dtype))


def with_blank_feature(problem: Problem) -> Problem:
    """A problem that has no feature, with one penalised column of zeros, which changes nothing."""
    X = jnp.zeros((*problem.X.shape[:-1], 1), problem.X.dtype)
    leading = problem.X.shape[:-2] if problem.ridge is None else problem.ridge.shape[:-1]
    return problem.replace(X=X, ridge=jnp.ones((*leading, 1), X.dtype))


def without_blank_feature(result: Result) -> Result:
    """`result` with the column that `with_blank_feature` added taken out again."""

    def trim(a: Array | None) -> Array | None:
        return None if a is None else a[..., :-1]

    factor, trace = result.factor, result.trace
    factor = factor._replace(
        root=None if factor.root is None else factor.root[..., :0, :0],
        rank=jnp.minimum(factor.rank, 0),
        identified=trim(factor.identified),
        shift=trim(factor.shift),
        offset=trim(factor.offset),
    )
    if trace is not None:
        trace = trace._replace(iterates=trim(trace.iterates))
    return result._replace(factor=factor, coef=result.coef[..., :0], trace=trace)
