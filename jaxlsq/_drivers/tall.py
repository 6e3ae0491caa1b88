"""The first two rungs of `"auto"` for one tall NumPy problem, without a copy of its rows.

Both rungs need only sums over rows, so slices pass through the cache and what is compiled does not
depend on the number of rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .._host import staging
from .._host.threads import host_call
from .._solvers.auto import Designs, Targets, judge, judge_step
from .._solvers.cholesky import (
    PRODUCT_ROWS,
    residual_sums,
    sample_means,
    shifted_moments,
    solve_moments,
)
from .._solvers.problem import Drop, Problem, Solved
from .._solvers.solve import Method
from .._statistics.covariance import sum_log_weights
from .._status import Status

# With fewer slices than this, one copy of all the rows costs no more.
MIN_SLICES = 4
# The rows that stand for the problem wherever its sums do not: so many that some of them count.
SAMPLE_ROWS = 256


class _Known(NamedTuple):
    """A method that already has the answer."""

    solved: Solved

    def solve(self, problem: Problem) -> Solved:
        return self.solved


def suits(problem: Problem, dtype: np.dtype) -> bool:
    """Whether `problem` has one real design, and many slices of rows."""
    (n, p), k = problem.X.shape[-2:], problem.Y.shape[-1]
    return (
        n >= MIN_SLICES * PRODUCT_ROWS
        and 0 < p < n
        and (k == 1 or (k > 1 and problem.drop is not Drop.ANY))
        and math.prod(problem.batch) == 1
        and dtype.kind == "f"
        and n >= MIN_SLICES * _height(problem, dtype)
    )


def _height(problem: Problem, dtype: np.dtype) -> int:
    row_bytes = (problem.X.shape[-1] + problem.Y.shape[-1]) * dtype.itemsize
    return PRODUCT_ROWS * max(round(staging.SLICE_BYTES / (PRODUCT_ROWS * row_bytes)), 1)


def run(compute: Callable[[Problem, Method], Any], problem: Problem, dtype: np.dtype) -> Any:
    """What `compute` makes of the solution, or None if that needs the third rung.

    `compute` must be hashable, and read no rows but for the weights' logarithms.
    """
    n, axis = problem.X.shape[-2], problem.X.ndim - 2
    picked = np.linspace(0, n - 1, SAMPLE_ROWS).astype(int)
    sample = problem.replace(ridge=None)
    sample = jax.tree.map(lambda a: a[(slice(None),) * axis + (picked,)], sample)
    sample = jax.tree.map(lambda a: a.astype(dtype), sample.replace(ridge=problem.ridge))

    def total(function: Callable[..., Any], *constants: Any) -> Any:
        return staging.sum_slices(function, problem, dtype, _height(problem, dtype), *constants)

    with host_call():
        centre = _centre(sample) if problem.intercept else (None, None)
        designs, targets = _first_rung(sample, *centre, *total(shifted_moments, *centre))
        factor, estimate = designs[0], targets[0]
        if (np.asarray(estimate.status) == Status.NOT_CONVERGED.value).any():
            estimate = _second_rung(
                sample, designs, targets, total(residual_sums, factor, estimate)
            )
        if (np.asarray(estimate.status) == Status.ILL_CONDITIONED.value).any():
            return None
        result = _present(compute, sample, (factor, estimate))
        if (of_sample := getattr(result, "_log_weights", None)) is not None:
            log_weights = np.array(total(sum_log_weights))
            log_weights = np.resize(log_weights, of_sample.shape)
            result = dataclasses.replace(result, _log_weights=log_weights)
        return jax.tree.map(lambda a: np.array(a)[()], result)


@jax.jit
def _centre(sample: Problem) -> tuple[Array, Array]:
    return sample_means(sample, SAMPLE_ROWS)


@jax.jit
def _first_rung(
    sample: Problem, shift: Array | None, level: Array | None, moments: Any, nobs: Array
) -> tuple[Designs, Targets]:
    return judge(sample, *solve_moments(moments, shift, level, nobs, sample.ridge, sample.cutoff))


_second_rung = jax.jit(judge_step)


@functools.partial(jax.jit, static_argnums=0)
def _present(compute: Callable[[Problem, Method], Any], sample: Problem, solved: Solved) -> Any:
    return compute(sample, _Known(solved))
