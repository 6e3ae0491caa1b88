"""The second rung: one Newton step from the true residuals, with the first rung's factor."""

from collections.abc import Callable
from typing import NamedTuple

from .._kernels.arrays import Array, namespace
from .._kernels.products import dot, fused_vecmat, matvec, vecmat
from .._kernels.reductions import sums
from .rows import Origin, Rows
from .solved import Solved


class Line(NamedTuple):
    """The fitted values `origin.y + (X − origin.x)·coef − base`, or `X·coef` with no origin."""

    coef: Array  # [..., k, p]
    origin: Origin | None
    base: Array | None  # [..., k]

    @classmethod
    def of(cls, solved: Solved) -> Line:
        if (centre := solved.factor.centre) is None or solved.y_mean is None:
            return cls(solved.coef, None, None)
        origin = Origin(centre.shift[..., 0, :], solved.y_mean)
        return cls(solved.coef, origin, dot(centre.offset, solved.coef))


class Gradient(NamedTuple):
    """Sums over the residuals r of each target. Those of two sets of rows add up."""

    x: Array  # [..., k, p]: (X − shift)ᵀ W r
    balance: Array  # [..., k]: Σ w r
    squares: Array  # [..., k]: Σ w r²


def gradient(rows: Rows, line: Line) -> Gradient:
    X, Y, w = rows.counted(line.origin)
    X = X[..., None, :, :]
    r = Y.mT - matvec(X, line.coef)
    if line.base is not None:
        r = r + line.base[..., None]
    weighted = r if w is None else r * w[..., None, :]
    return Gradient(fused_vecmat(weighted, X), *sums([weighted, weighted * r]))


class Step(NamedTuple):
    solved: Solved  # with the new coefficients
    change: Array  # [..., k, p]
    gain: Array  # [..., k]: how far it lowers the sum of squares and the ridge


def along_root(solved: Solved, g: Array) -> Step:
    """The step that makes the gradient g zero, in the directions of the factor."""
    root = solved.factor.root
    assert root is not None
    whitened = vecmat(g, root)
    change = matvec(root, whitened)
    return Step(solved._replace(coef=solved.coef + change), change, dot(whitened, whitened))


def take_step(
    solved: Solved,
    found: Gradient,
    ridge: Array | None,
    total: Array,
    move: Callable[[Solved, Array], Step],
) -> Solved:
    """The step that `move` finds from the gradient. `total` is the centred length of y."""
    xp, centre = namespace(found.x), solved.factor.centre
    g = found.x if ridge is None else found.x - ridge[..., None, :] * solved.coef
    if centre is not None:
        g = g - centre.offset * found.balance[..., None]
    stepped, change, gain = move(solved, g)
    if centre is not None and solved.y_mean is not None:
        rise = found.balance / centre.sqrt_weight
        gain, y_mean = gain + rise * rise, solved.y_mean + rise / centre.sqrt_weight
        intercept = y_mean - dot(centre.shift + centre.offset, stepped.coef)
        stepped = stepped._replace(y_mean=y_mean, intercept=intercept)
    rss = rss_after_step(found.squares, gain, solved.coef, change, ridge)
    return stepped.with_residual(xp.sqrt(rss), total)


def rss_after_step(
    rss: Array, gain: Array, coef: Array, change: Array, ridge: Array | None
) -> Array:
    """The residual sum of squares after a Newton step, which lowers the objective by `gain`."""
    rss = rss - gain
    if ridge is not None:
        rss = rss - dot(ridge[..., None, :] * change, 2 * coef + change)
    return namespace(rss).maximum(rss, 0)
