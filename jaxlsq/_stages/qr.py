"""The third rung: tree QR of `[X Y]`, and the solution from its triangle."""

import math
from typing import NamedTuple

import numpy as np

from .._kernels import sizes
from .._kernels.arrays import Array, join, namespace, nonzero, pad
from .._kernels.factorisations import triangle
from .._kernels.products import diagonal_matrix, dot, matmul, norm
from .._status import Status
from .rank import Inverse, condition, invert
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


class Reduced(NamedTuple):
    """The triangle of `[X Y]`, with any intercept taken out."""

    T: Array
    centre: Centre | None
    y_mean: Array | None  # [..., k]
    mean: Array | None  # [..., p]: the part of each column's length that centring took away

    @classmethod
    def of(cls, T: Array, scaling: Scaling) -> Reduced:
        """From the merged `leaf`s."""
        if (origin := scaling.origin) is None:
            return cls(T, None, None, None)
        # Reflecting the column of ones has centred the others, and left their means in row 0.
        means, p = T[..., 0, 1:] / nonzero(T[..., 0, :1]), scaling.x.shape[-1]
        centre = Centre(origin.x, means[..., :p], abs(T[..., 0, 0]))
        mean = centre.sqrt_weight[..., None] * (centre.shift + centre.offset)
        return cls(pad(T[..., 1:, 1:], -2, after=1), centre, origin.y + means[..., p:], mean)


def solve_triangle(
    T: Array, scaling: Scaling, spec: Spec, *, always_svd: bool
) -> tuple[Solved, Array]:
    """From the merged `leaf`s: the solution and the centred length of y, both still scaled."""
    xp, p, ridge = namespace(T), scaling.x.shape[-1], scaling.penalty(spec)
    m, reduced = p if ridge is not None else min(p, T.shape[-2]), Reduced.of(T, scaling)
    R = reduced.T
    if ridge is not None:
        penalty = pad(diagonal_matrix(xp.sqrt(ridge)), -1, after=R.shape[-1] - p)
        R = triangle(join([penalty, R], -2, core=2))
    R, B = R[..., :m, :p], R[..., :m, p:]
    inverse = invert(R, B, reduced.mean, scaling.x, spec.cutoff, always_svd)
    return triangle_solution(reduced, inverse, norm(R, -2), p, scaling, spec)


def triangle_solution(
    reduced: Reduced,
    inverse: Inverse,
    lengths: Array,
    full: int | Array,
    scaling: Scaling,
    spec: Spec,
) -> tuple[Solved, Array]:
    """What `solve_triangle` gives, for columns of these `lengths` whose rank could be `full`."""
    (T, centre, y_mean, _), (root, coef, rank, identified) = reduced, inverse
    xp, p = namespace(T), coef.shape[-1]
    vif = xp.square(root * lengths[..., None]).sum(-1)
    count = full if isinstance(full, int) else full.astype(T.dtype)
    cond = xp.where(rank < full, np.inf, condition(vif.sum(-1), vif.max(-1), count))
    intercept = None
    if centre is None or y_mean is None:
        identified = identified[..., 1:]
    else:
        intercept = y_mean - dot((centre.shift + centre.offset)[..., None, :], coef)
    factor = Factor(root, rank, cond, scaling.nobs, identified, centre, scaling.log_weights)
    status = status_where(
        (rank < full, Status.RANK_DEFICIENT),
        # Only a cutoff under the default can keep a singular value that is rounding noise.
        (~(vif.max(-1) * spec.eps**2 < 1), Status.ILL_CONDITIONED),
    )[..., None]
    residual, total = norm(T[..., p:] - matmul(T[..., :p], coef.mT), -2), norm(T[..., p:], -2)
    return Solved.of(factor, coef, intercept, y_mean, residual, total, status=status, rung=3), total
