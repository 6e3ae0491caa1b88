"""Tree QR of `[X Y]`, and the solution from its triangle."""

import dataclasses
import math
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from .._kernels.factorisations import triangle
from .._kernels.products import diagonal_matrix, dot, matmul, nonzero, norm
from .._status import Status
from .problem import Estimate, Factor, Problem, Solved, status_where
from .rank import condition, invert
from .scaling import Frame, survey
from .tiling import map_blocks, map_rows

# Rows in a leaf of the tree: few enough for rounding not to pile up, and to stay in the cache.
LEAF_ROWS = 1024
# A leaf has at least this many rows for each column, so that merging leaves costs little.
LEAF_ASPECT = 8


@dataclasses.dataclass(frozen=True)
class QR:
    """Householder QR, with the SVD of the small triangle where the rank is in doubt.

    Backward stable, and several times slower than `"auto"` on well-conditioned data.
    """

    always_svd: ClassVar[bool] = False

    def solve(self, problem: Problem) -> Solved:
        def solve_tile(tile: Problem) -> Solved:
            frame = survey(tile)
            return frame.unscale(tile, *solve_scaled(tile, frame, self.always_svd))

        return map_blocks(solve_tile, problem)


@dataclasses.dataclass(frozen=True)
class Pseudoinverse(QR):
    """The SVD of every problem's triangle: the textbook minimum-norm solution."""

    always_svd: ClassVar[bool] = True


def solve_scaled(problem: Problem, frame: Frame, always_svd: bool = False) -> Solved:
    """Solve by QR, leaving the solution in the units of `frame`."""
    T = scaled_triangle(problem, frame)
    return solve_triangle(T, frame, frame.penalty(problem), problem.cutoff, always_svd)


def scaled_triangle(problem: Problem, frame: Frame) -> Array:
    """The triangle that `solve_triangle` takes."""
    columns = problem.intercept + problem.X.shape[-1] + problem.Y.shape[-1]
    leaves = map_rows(_leaf, problem, frame, block=max(LEAF_ROWS, LEAF_ASPECT * columns))
    return merge_triangles(leaves)


def _leaf(rows: Problem, frame: Frame) -> Array:
    X, Y, w = frame.scale(rows).rows(frame.shift, frame.level)
    parts = [jnp.ones_like(X[..., :1]), X, Y] if rows.intercept else [X, Y]
    if w is not None:
        parts = [part * jnp.sqrt(w)[..., None] for part in parts]
    return triangle(_join(parts, -1))


def _join(parts: list[Array], axis: int) -> Array:
    batch = jnp.broadcast_shapes(*(part.shape[:-2] for part in parts))
    return jnp.concatenate([jnp.broadcast_to(a, batch + a.shape[-2:]) for a in parts], axis)


def merge_triangles(triangles: Array) -> Array:
    """The triangle of all the rows behind `triangles` `[count, ..., m, columns]`."""
    while len(triangles) > 1:
        count, *batch, m, columns = triangles.shape
        groups = math.ceil(count / max(LEAF_ASPECT, LEAF_ROWS // m))
        fan = math.ceil(count / groups)
        padded = jnp.pad(triangles, [(0, groups * fan - count)] + [(0, 0)] * (triangles.ndim - 1))
        stacked = jnp.moveaxis(padded.reshape(groups, fan, *batch, m, columns), 1, -3)
        triangles = triangle(stacked.reshape(groups, *batch, fan * m, columns))
    return triangles[0]


def solve_triangle(
    T: Array, frame: Frame, ridge: Array | None, cutoff: float, always_svd: bool = False
) -> Solved:
    """Solve from the triangle of `√w [1, X − shift, Y − level]`, or of `√w [X, Y]` with no shift.

    `T`, `ridge` and the solution are all in the units of `frame`.
    """
    p = frame.x.shape[-1]
    m = p if ridge is not None else min(p, T.shape[-2])
    shift, offset, unit, level, mean = frame.shift, None, None, None, None
    if shift is not None and frame.level is not None:
        # Reflecting the column of ones has centred the others, and left their means in row 0.
        means = T[..., 0, 1:] / nonzero(T[..., 0, :1])
        unit, offset, level = jnp.abs(T[..., 0, 0]), means[..., :p], frame.level + means[..., p:]
        mean = unit[..., None] * (shift + offset)
        T = jnp.pad(T[..., 1:, 1:], [(0, 0)] * (T.ndim - 2) + [(0, 1), (0, 0)])
    R = T
    if ridge is not None:
        penalty = diagonal_matrix(jnp.sqrt(ridge))
        penalty = jnp.pad(penalty, [(0, 0)] * (penalty.ndim - 1) + [(0, T.shape[-1] - p)])
        R = triangle(_join([penalty, T], -2))
    R, B = R[..., :m, :p], R[..., :m, p:]
    root, coef, rank, identified = invert(R, B, mean, frame.x, cutoff, always_svd)

    inflation = jnp.square(root * norm(R, -2)[..., None]).sum(-1)
    cond = jnp.where(rank < p, jnp.inf, condition(inflation.sum(-1), inflation.max(-1), p))
    eps = jnp.finfo(T.dtype).eps
    intercept = None
    if shift is None or offset is None or level is None:
        identified = identified[..., 1:]
    else:
        intercept = level - dot((shift + offset)[..., None, :], coef)
    factor = Factor(root, rank, cond, frame.nobs, identified, shift, offset, unit)
    status = status_where(
        (rank < p, Status.RANK_DEFICIENT),
        # Only a cutoff under the default can keep a singular value that is rounding noise.
        (~(inflation.max(-1) * eps**2 < 1), Status.ILL_CONDITIONED),
    )
    residual = norm(T[..., p:] - matmul(T[..., :p], coef.mT), -2)
    status = jnp.broadcast_to(status[..., None], residual.shape)
    return factor, Estimate(coef, intercept, level, residual, norm(T[..., p:], -2), status)
