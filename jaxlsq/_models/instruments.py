"""Two-stage least squares, as one more ordinary regression.

The first stage splits the endogenous columns into `D = D̂ + V`, where V is orthogonal to X and the
instruments. The estimate β is that of y on `[X D̂]`, but the errors are `u = y − [X D] β`.
Regressing `y − V β_D` on `[X D̂]` gives the same β, and has u for its residual. So every covariance
of that regression is the right one as it stands, but for the jackknife, which fits both again.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, constant, finite, join, namespace, only
from .._kernels.products import matmul
from .._methods.targets import without_targets
from .._sources.dense import Dense
from .._stages.solved import Solved
from .._stages.spec import Keep
from .._statistics import prediction, wald
from .._statistics.whitening import less_means, whiten
from .._status import Status
from .partialling import CONTROLS_NOISE, INPUT_NOISE, Columns, length, mean


class SecondStage(NamedTuple):
    source: Dense
    first: wald.FStatistic  # [..., 1, d]: that the instruments explain nothing of each column
    status: Array  # [..., 1]: any fault of the first stage but its rank, which does no harm
    basis: Callable[[], Array]  # gives `[..., n, m]`: X and the instruments, made orthonormal


def second_stage(
    source: Dense,
    instruments: Array,
    endogenous: tuple[int, ...],
    solve: Callable[[Dense], Solved],
    with_covariance: Callable[[Dense, Solved], Solved],
) -> SecondStage:
    """For finite rows, in which the columns of X at the positions `endogenous` are so."""
    (rows, spec), xp = (source.rows, source.spec), namespace(source.rows.X)
    inner = np.array(endogenous)
    outer, m = np.delete(np.arange(source.features), inner), instruments.shape[-1]
    X, D = rows.X[..., outer], rows.X[..., inner]
    W = join([X, instruments], core=2)
    reduced = Dense(rows.replace(X=W, Y=D), spec.replace(keep=Keep.COVARIANCE))
    first = with_covariance(reduced, solve(reduced))
    V = finite(prediction.residuals(first, W[..., None, :, :], D.mT))

    count = len(outer) + spec.intercept
    tested = xp.eye(m, count + m, count, rows.dtype)
    test = wald.contrast_f(first, tested, xp.zeros(m, rows.dtype))

    fitted, cutoff = _without_rounding(D.mT, V, rows.weights, spec.intercept)
    X = join([X, fitted], core=2)[..., np.argsort(np.concatenate([outer, inner]))]
    second = Dense(rows.replace(X=X), spec.with_cutoff(cutoff))
    coef = finite(solve(second.replace(spec=second.spec.replace(keep=Keep.COEF))).coef)
    Y = rows.Y - matmul(coef[..., inner], V).mT
    first_stage = wald.FStatistic(
        *(xp.broadcast_to(a, test.statistic.shape)[..., None, :] for a in test)
    )
    status = only(first.status > Status.RANK_DEFICIENT.value, first.status, 0).max(
        -1, keepdims=True
    )

    def basis() -> Array:
        design = first._replace(factor=without_targets(first.factor, len(source.batch)))
        return finite(whiten(design, less_means(design, W)))

    return SecondStage(second.replace(rows=second.rows.replace(Y=Y)), first_stage, status, basis)


def _without_rounding(D: Array, V: Array, w: Array | None, intercept: bool) -> tuple[Array, Array]:
    """D̂ `[..., n, d]`, constant where the first stage explains only rounding; and its cutoff."""
    w = None if w is None else w[..., None, :]
    offset = constant(mean(D, w)) if intercept else 0 * D[..., :1]
    sizes = [length(constant(a), constant(w)) for a in (D - offset, D)]
    noise = (
        CONTROLS_NOISE[D.dtype.itemsize] * sizes[0] + INPUT_NOISE * np.finfo(D.dtype).eps * sizes[1]
    )
    fitted, cutoff = Columns((D - offset) - V, noise >= 0, noise, noise >= 0).without_rounding(w)
    return fitted + offset.mT, cutoff
