"""The mergeable summary of a set of rows, which is as accurate as their QR factorisation."""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, finite, join, namespace, nonzero, pad
from .._kernels.doubled import exponent, times_power_of_two
from .._kernels.factorisations import solve_upper, triangle
from .._kernels.gram import Moments
from .._kernels.products import identity_like, matvec, norm
from .._status import Status
from .qr import merge_triangles
from .rows import Origin
from .scaling import Scaling
from .solved import Solved, status_where
from .spec import Spec


class Triangle(NamedTuple):
    """For each target y, `TᵀT` holds the Gram matrix of `√w [1, [X y] − anchor]`.

    So `T[0, 0]²` is the total weight, the rest of row 0 holds the means relative to the anchor, and
    the other rows factor the centred columns. The last holds the length of each target's residual.
    No rounded mean is ever stored.
    """

    T: Array  # [..., p + 2, 1 + p + k], upper
    anchor: Array  # [..., p + k]: near the means, and equal to a constant column
    nobs: Array  # [...]
    invalid: Array  # [..., k], or [...] for one target
    log_weights: Array  # [...]: Σ log w over the rows that count

    @property
    def targets(self) -> int:
        return self.invalid.shape[-1] if self.invalid.ndim > self.nobs.ndim else 1


def merge(parts: Triangle) -> Triangle:
    """The summary of all the rows behind `parts`, along their first axis.

    A part may have fewer rows in `T`: one row of data is `T = [[√w, 0, …]]`, anchored at itself.
    """
    xp, T, anchors = namespace(parts.T), parts.T, parts.anchor
    sqrt_weight = T[..., 0, :1]
    base = xp.take_along_axis(anchors, abs(sqrt_weight).argmax(0, keepdims=True), 0)[0]
    share = xp.square(sqrt_weight / nonzero(abs(sqrt_weight).max(0))[None])
    means = xp.where(share > 0, (anchors - base[None]) + T[..., 0, 1:] / nonzero(sqrt_weight), 0)
    anchor = base + (share * means).sum(0) / nonzero(share.sum(0))

    moved = T[..., 1:] + T[..., :1] * (anchors - anchor[None])[..., None, :]
    T = _merged(join([T[..., :1], moved]), parts.targets)
    nobs = parts.nobs.sum(0, dtype=parts.nobs.dtype)
    return Triangle(T, anchor, nobs, parts.invalid.any(0), parts.log_weights.sum(0))


def _merged(parts: Array, targets: int) -> Array:
    """`merge_triangles`, with one row for the residuals of all the targets."""
    side = parts.shape[-1] - targets
    if targets == 1:
        return _with_rows(merge_triangles(parts), side + 1)
    # A target that overflowed in QR would spoil those after it.
    peak = nonzero(abs(parts[..., side:]).max((0, -2), keepdims=True))
    T = merge_triangles(join([parts[..., :side], finite(parts[..., side:] / peak)]))
    T = _with_rows(T, side + 1)
    Y = join([T[..., :side, side:], norm(T[..., side:, side:], -2)[..., None, :]], -2, core=2)
    return join([T[..., : side + 1, :side], Y * peak[0]])


def _with_rows(T: Array, count: int) -> Array:
    return pad(T, -2, after=max(count - T.shape[-2], 0))


def _by_target(
    R: Array,
    top: Array,
    residual: Array,
    origin: Origin,
    nobs: Array,
    invalid: Array,
    logs: Array | None,
) -> Triangle:
    """From the columns R for the ones and X, and each target's column: `top`, then `residual`."""
    xp, shape = namespace(R), residual.shape
    last = join([top, residual[..., None]])[..., None]
    T = join([_with_rows(R, R.shape[-1] + 1)[..., None, :, :], last], core=2)
    anchor = join([origin.x[..., None, :], origin.y[..., None]])
    logs = xp.zeros(nobs.shape, T.dtype) if logs is None else logs
    tallies = (xp.broadcast_to(a, shape) for a in (nobs[..., None], invalid, logs[..., None]))
    return Triangle(T, anchor, *tallies)


def of_moments(sums: Moments, origin: Origin, solved: Solved) -> Triangle:
    """The summary `[..., k]` of each target, from the first rung.

    Where that keeps the promise, its error is small in every direction of the Gram matrix, and
    stays so in any sum.
    """
    root, centre = solved.factor.root, solved.factor.centre
    assert root is not None and centre is not None and sums.y is not None and sums.nobs is not None
    centred, sqrt_weight = solve_upper(root, identity_like(root)), centre.sqrt_weight[..., None]
    means = join([sqrt_weight, sqrt_weight * centre.offset])
    R = join([means, pad(centred[..., 0, :, :], -1, before=1)], -2, core=2)
    top = join([sums.y[..., None] / sqrt_weight, matvec(centred, solved.coef)])
    return _by_target(R, top, solved.residual, origin, sums.nobs, solved.failed, sums.log_weights)


def of_scaled(T: Array, scaling: Scaling) -> Triangle:
    """The summary `[..., k]` of each target, from the third rung's triangle of all of them."""
    assert scaling.origin is not None
    side, w = scaling.x.shape[-1] + 1, scaling.w[..., None]
    T, x, y = _with_rows(T, side + 1), pad(scaling.x, -1, before=1) + w, scaling.y + w
    return _by_target(
        times_power_of_two(T[..., :side, :side], x[..., None, :]),
        times_power_of_two(T[..., :side, side:].mT, y[..., None]),
        times_power_of_two(norm(T[..., side:, side:], -2), y),
        Origin(*map(times_power_of_two, scaling.origin, (scaling.x, scaling.y), strict=True)),
        scaling.nobs,
        scaling.status == Status.INVALID_DATA.value,
        scaling.log_weights,
    )


def scaled(summary: Triangle, spec: Spec) -> tuple[Array, Scaling]:
    """What `qr.solve_triangle` takes."""
    xp, T, anchor = namespace(summary.T), finite(summary.T), finite(summary.anchor)
    w = exponent(abs(T[..., 0, 0]))
    T = times_power_of_two(T, -w[..., None, None])
    size = xp.maximum(abs(T[..., 1:]).max(-2), abs(anchor))
    logs, k = summary.log_weights if spec.likelihood else None, summary.targets
    invalid = summary.invalid.reshape(*summary.nobs.shape, k)
    scaling = Scaling.of(
        Origin(size[..., :-k], size[..., -k:]), w, invalid, summary.nobs, logs, spec
    )
    # Triangles are merged in the user's units, so near either end of the range they lose digits.
    info = np.finfo(T.dtype)
    is_lost, overflows = (size > 0) & (size < info.tiny / info.eps), ~xp.isfinite(summary.T).all(-2)
    is_lost = is_lost | overflows[..., 1:] | overflows[..., :1]
    is_lost = is_lost[..., -k:] | is_lost[..., :-k].any(-1, keepdims=True)
    status = xp.maximum(scaling.status, status_where((is_lost, Status.ILL_CONDITIONED)))
    scaling, power = scaling._replace(status=status), join([scaling.x, scaling.y])

    ones, columns = T[..., :1], times_power_of_two(T[..., 1:], -power[..., None, :])
    anchor = times_power_of_two(anchor, -power)
    if not spec.intercept:
        return triangle(columns + ones * anchor[..., None, :]), scaling
    origin = Origin(anchor[..., :-k], anchor[..., -k:])
    return join([ones, columns]), scaling._replace(origin=origin)
