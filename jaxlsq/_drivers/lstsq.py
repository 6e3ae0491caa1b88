"""Plain least squares."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax

from .._host.arguments import read
from .._solvers.problem import Problem
from .._solvers.solve import Method, solve
from .._statistics.solution import Solution, for_user, solution_fields
from .dispatch import dispatch
from .options import MethodOption, check_method, check_rcond


def lstsq(X: Any, y: Any, *, method: MethodOption = "auto", rcond: float | None = None) -> Solution:
    """Minimise `‖y − X·coef‖²` for each problem of a batch. For an intercept or weights, use `fit`.

    Args:
        X: `[..., n, p]`, real or complex.
        y: `[..., n]`, or `[..., n, k]` for several targets. Leading axes broadcast with those of X.
        method: `"auto"`, `"cholesky"`, `"qr"`, `"pinv"`, `"gd"`, `"cg"`, `"precise"`, or a
            `GradientDescent` or `ConjugateGradient`.
        rcond: With columns at unit length, singular values under this fraction of the largest count
            as zero. By default 32 eps.

    Returns:
        JAX arrays if X or y is one, and NumPy arrays otherwise. A problem that cannot be solved has
        a `status` that says why; one of deficient rank gets the solution of least norm.

    Example:
        >>> lstsq([[1, 1], [1, 2], [1, 3], [1, 4]], [2, 4, 5, 9]).coef
        array([-0.5,  2.2])
    """
    if X is None:
        raise ValueError("X must have shape [..., n, p], got None; fit takes None as no feature")
    data, layout = read(X, y)
    if data.X.ndim < 2:
        raise ValueError(
            f"X must have shape [..., n, p], got {data.X.shape}; for one column, pass X[:, None]"
        )
    solver, rcond = check_method(method), check_rcond(rcond)
    return dispatch(_compute, data, layout, solver, reads_rows=False, rcond=rcond)


def _compute(problem: Problem, method: Method, several: bool, differentiable: bool) -> Solution:
    if problem.X.dtype.kind == "c":
        return _compute_complex(problem, method, several, differentiable)
    result = for_user(solve(problem, method, differentiable), several)
    return Solution(**solution_fields(result, several, intercept=False))


def _compute_complex(problem: Problem, method: Method, several: bool, diff: bool) -> Solution:
    """Solve the real problem of twice the size, which has each singular value twice."""
    X, Y = problem.X, problem.Y
    X = jnp.concatenate(
        [jnp.concatenate(row, -1) for row in ([X.real, -X.imag], [X.imag, X.real])], -2
    )
    Y = jnp.concatenate([Y.real, Y.imag], -2)
    solution = _compute(problem.replace(X=X, Y=Y), method, several, diff)
    real, imaginary = jnp.split(solution.coef, 2, -1 - several)
    return dataclasses.replace(solution, coef=lax.complex(real, imaginary), rank=solution.rank // 2)
