"""The third rung: tree QR of `[X Y]`, and the solution from its triangle."""

import math

import numpy as np

from .._kernels import sizes
from .._kernels.arrays import Array, join, namespace, nonzero, pad
from .._kernels.factorisations import triangle
from .._kernels.products import diagonal_matrix, dot, matmul, norm
from .._status import Status
from .rank import condition, invert
from .rows import Rows
from .scaling import Scaling
from .solved import Centre, Factor, Solved, status_where
from .spec import Spec


def leaf(rows: Rows, scaling: Scaling) -> Array:
    """The triangle of the scaled `√w [1, X − origin, Y − origin]`, or of `√w [X, Y]`."""
    X, Y, w = scaling.centred(rows)
    xp = namespace(X)
    parts = [X, Y] if scaling.origin is None else [xp.ones_like(X[..., :1]), X, Y]
    if w is not None:
        parts = [part * xp.sqrt(w)[..., None] for part in parts]
    return triangle(join(parts, core=2))


def merge_triangles(triangles: Array) -> Array:
    """The triangle of all the rows behind `triangles` `[count, ..., m, columns]`."""
    xp = namespace(triangles)
    while len(triangles) > 1:
        count, *batch, m, columns = triangles.shape
        groups = math.ceil(count / max(sizes.LEAF_ASPECT, sizes.LEAF_ROWS // m))
        fan = math.ceil(count / groups)
        padded = pad(triangles, 0, after=groups * fan - count)
        stacked = xp.moveaxis(padded.reshape(groups, fan, *batch, m, columns), 1, -3)
        triangles = triangle(stacked.reshape(groups, *batch, fan * m, columns))
    return triangles[0]


def solve_triangle(
    T: Array, scaling: Scaling, spec: Spec, *, always_svd: bool
) -> tuple[Solved, Array]:
    """From the merged `leaf`s: the solution and the centred length of y, both still scaled."""
    xp, p, ridge = namespace(T), scaling.x.shape[-1], scaling.penalty(spec)
    m = p if ridge is not None else min(p, T.shape[-2])
    centre, y_mean, mean = None, None, None
    if (origin := scaling.origin) is not None:
        # Reflecting the column of ones has centred the others, and left their means in row 0.
        means = T[..., 0, 1:] / nonzero(T[..., 0, :1])
        centre, y_mean = (
            Centre(origin.x, means[..., :p], abs(T[..., 0, 0])),
            origin.y + means[..., p:],
        )
        mean = centre.sqrt_weight[..., None] * (centre.shift + centre.offset)
        T = pad(T[..., 1:, 1:], -2, after=1)
    R = T
    if ridge is not None:
        penalty = pad(diagonal_matrix(xp.sqrt(ridge)), -1, after=T.shape[-1] - p)
        R = triangle(join([penalty, T], -2, core=2))
    R, B = R[..., :m, :p], R[..., :m, p:]
    root, coef, rank, identified = invert(R, B, mean, scaling.x, spec.cutoff, always_svd)

    vif = xp.square(root * norm(R, -2)[..., None]).sum(-1)
    cond = xp.where(rank < p, np.inf, condition(vif.sum(-1), vif.max(-1), p))
    intercept = None
    if centre is None or y_mean is None:
        identified = identified[..., 1:]
    else:
        intercept = y_mean - dot((centre.shift + centre.offset)[..., None, :], coef)
    factor = Factor(root, rank, cond, scaling.nobs, identified, centre, scaling.log_weights)
    status = status_where(
        (rank < p, Status.RANK_DEFICIENT),
        # Only a cutoff under the default can keep a singular value that is rounding noise.
        (~(vif.max(-1) * spec.eps**2 < 1), Status.ILL_CONDITIONED),
    )[..., None]
    residual, total = norm(T[..., p:] - matmul(T[..., :p], coef.mT), -2), norm(T[..., p:], -2)
    return Solved.of(factor, coef, intercept, y_mean, residual, total, status=status, rung=3), total
