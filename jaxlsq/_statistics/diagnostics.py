"""How well a fit's assumptions hold, row by row and as tests."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._host.arrays import namespace
from .._solvers.problem import DEFAULT_RCOND_IN_EPS
from . import inference
from .fit import Fit
from .hypothesis import FTest
from .portable import (
    constant,
    dot,
    finite,
    length,
    lift,
    matmul,
    nonzero,
    only,
    portable,
    root_of,
    straighten,
    svd,
)
from .solution import Values, is_concrete, show
from .table import long_table

BY_ROW = ("fitted", "residuals", "leverage", "standardised", "studentised", "cooks_distance")
TESTS = ("curvature", "heteroscedasticity", "serial_correlation")
# Residuals under this many eps of the target's size are rounding, and say nothing of the model.
ROUNDING = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Diagnostics:
    """The result of `diagnose`. An immutable pytree.

    Attributes:
        fitted: `[..., n]` or `[..., n, k]`, like the five fields below. NaN where undefined.
        residuals: `y − fitted`, unweighted.
        leverage: The diagonal of the hat matrix.
        standardised: Each weighted residual over its estimated standard deviation.
        studentised: The same, with the variance estimated from the other rows.
        cooks_distance: How far the fit would move without the row.
        vif: Variance inflation factors, shaped like `coef`; infinite for a collinear column.
        durbin_watson: `[...]` or `[..., k]`: near 2 unless neighbouring errors are correlated.
        curvature: Ramsey's RESET, which adds the squares and cubes of the fitted values.
        heteroscedasticity: Koenker's Breusch-Pagan test of the squared residuals on X.
        serial_correlation: Breusch and Godfrey's test, which adds lagged residuals.
    """

    fitted: Values
    residuals: Values
    leverage: Values
    standardised: Values
    studentised: Values
    cooks_distance: Values
    vif: Values
    durbin_watson: Values
    curvature: FTest
    heteroscedasticity: FTest
    serial_correlation: FTest

    def to_frame(self, backend: str | None = None) -> Any:
        """One row for each problem, target and row of data. `backend` is as in `Fit.to_frame`."""
        labels, several = self.curvature._labels, self.curvature._several_targets
        columns = {
            name: getattr(self, name).mT if several else getattr(self, name) for name in BY_ROW
        }
        rows = "row", range(columns["fitted"].shape[-1])
        return long_table(columns, labels, several, backend, rows)

    def __repr__(self) -> str:
        if not is_concrete(self.fitted):
            return f"Diagnostics(fitted={self.fitted!r})"
        axis = -1 - self.curvature._several_targets
        shown = {
            f"largest |{name}|" if name == "studentised" else f"largest {name}": np.fmax.reduce(
                np.abs(np.asarray(getattr(self, name))), axis, initial=np.nan
            )
            for name in ("leverage", "studentised", "cooks_distance", "vif")
        }
        shown["durbin_watson"] = self.durbin_watson
        shown |= {f"{name}.pvalue": getattr(self, name).pvalue for name in TESTS}
        return "Diagnostics(\n" + "".join(f"    {show(*item)},\n" for item in shown.items()) + ")"


@portable
def diagnostics(
    fit: Fit, X: Values, y: Values, w: Values, *, lags: int
) -> tuple[Diagnostics, Values, Values]:
    """For `X` `[..., n, p]`, `y` and `w` `[..., n]`, with any targets on the last batch axis.

    Also returns the number of rows that count and their √rss, to check against the fit's.
    """
    xp, eps = namespace(y), np.finfo(y.dtype).eps
    whole = xp.isfinite(X).all(-1)
    centred = inference.centre(fit, only(whole[..., None], X, 0))
    level = finite(fit.intercept if fit._level is None else fit._level)[..., None]
    variation = dot(centred, finite(inference.coefficients(fit))[..., None, :])
    known = whole & xp.isfinite(fit._residual)[..., None]
    residuals = (finite(y) - level) - variation
    observed = known & xp.isfinite(y)
    counts = observed & (w > 0)
    if xp is np and counts.all():  # Targets then go on sharing their design.
        counts = lift(np.full(y.shape[-1], True), y.ndim)
    root_w = root_of(only(counts, w, 0))
    weighted = root_w * only(counts, residuals, 0)
    size = length(weighted)
    e = weighted / nonzero(size)[..., None]

    z = inference.whiten(fit, centred)
    Q = root_w[..., None] * only(counts[..., None], z, 0)
    df, rank = inference.df_resid(fit), fit.rank.astype(y.dtype)
    leverage = xp.minimum(dot(Q, Q), 1)
    noisy = size > ROUNDING * eps * length(root_w * finite(y))
    ordinary = inference.unbiased(fit) & (df > 0) & noisy
    df = only(ordinary, df, 1)

    def test(explained: Values, rest: Values, added: Values, df: Values, most: int) -> FTest:
        defined = ordinary & (added > 0) & (df > 0) & (explained + rest > 0)
        statistic = only(rest > 0, explained / nonzero(rest) * df / nonzero(added), np.inf)
        fields = only(defined, statistic), only(ordinary, added), only(defined, df)
        statistic, df_num, df_denom = (xp.broadcast_to(a, size.shape) for a in fields)
        return FTest(
            statistic,
            df_num,
            df_denom,
            most,
            fit._several_targets,
            fit._labels,
        )

    def added_columns(A: Values) -> FTest:
        A = A / constant(nonzero(length(A.mT)))[..., None, :]
        for _ in range(2):  # The second time removes what the factor's error left.
            A = A - matmul(Q, matmul(Q.mT, A))
        explained, rest, added = _project(A, e)
        return test(explained, rest, added, df - added, A.shape[-1])

    u = only(counts, variation, 0)
    u = u / constant(nonzero(abs(u).max(-1, keepdims=True, initial=0)))
    padded, n = xp.pad(e, [(0, 0)] * (e.ndim - 1) + [(lags, 0)]), e.shape[-1]
    lagged = xp.stack([padded[..., j : j + n] for j in range(lags)], -1)

    nobs = counts.sum(-1).astype(y.dtype)
    share = counts.astype(y.dtype) / nonzero(nobs)[..., None]
    slopes = only(counts[..., None], z[..., int(fit.has_intercept) :], 0)
    slopes = slopes / constant(nonzero(length(slopes.mT)))[..., None, :]
    slopes = only(counts[..., None], slopes - matmul(share[..., None, :], slopes), 0)
    squares = only(counts, e * e - dot(share, e * e)[..., None], 0)
    explained, rest, added = _project(slopes, squares)

    pairs = counts[..., 1:] & counts[..., :-1]
    steps, paired = only(pairs, e[..., 1:] - e[..., :-1], 0), pairs.sum(-1).astype(y.dtype)
    durbin_watson = dot(steps, steps) * (nobs - 1) / nonzero(paired)

    free = ordinary[..., None] & counts & (1 - leverage > eps**0.5)
    room, df_row = only(free, 1 - leverage, 1), df[..., None]
    standardised = e * xp.sqrt(df_row / room)
    left = xp.maximum(1 - e * e / room, 0)  # the share of rss that the other rows hold
    studentised = e * root_of((df_row - 1) / room) / nonzero(root_of(left))
    studentised = only(left > 0, studentised, xp.copysign(np.inf, constant(e)).astype(e.dtype))
    cooks = standardised**2 * leverage / room / nonzero(rank)[..., None]

    root, identified = inference.root(fit), inference.identified(fit)[..., int(fit.has_intercept) :]
    vif = (length(root) * length((root_w[..., None] * only(counts[..., None], centred, 0)).mT)) ** 2
    vif = only(
        (inference.unbiased(fit) & (fit.rank >= 0))[..., None], only(identified, vif, np.inf)
    )

    def by_row(defined: Values, values: Values) -> Values:
        values = xp.broadcast_to(only(defined, values), (*size.shape, values.shape[-1]))
        return values.mT if fit._several_targets else values

    result = Diagnostics(
        fitted=by_row(known, level + variation),
        residuals=by_row(observed, residuals),
        leverage=by_row(observed & (w >= 0) & (inference.df_resid(fit) >= 0)[..., None], leverage),
        standardised=by_row(free, standardised),
        studentised=by_row(free & (df_row > 1), studentised),
        cooks_distance=by_row(free, cooks),
        vif=by_row(True, vif),
        durbin_watson=only(noisy & (paired > 0), durbin_watson),
        curvature=added_columns(root_w[..., None] * xp.stack([u**2, u**3], -1)),
        heteroscedasticity=test(explained, rest, added, nobs - 1 - added, slopes.shape[-1]),
        serial_correlation=added_columns(only(counts[..., None], lagged, 0)),
    )
    return result, nobs, size


def _project(A: Values, e: Values) -> tuple[Values, Values, Values]:
    """The squared lengths of `e` within and outside the span of `A`, and that span's dimension.

    The columns of `A` had unit length before anything was taken out of them.
    """
    xp, eps = namespace(A), np.finfo(A.dtype).eps
    U, s, _ = svd(matmul(A.mT, A))
    kept = s > DEFAULT_RCOND_IN_EPS * eps * xp.maximum(s[..., :1], eps**0.5)
    A = matmul(A, only(kept[..., None, :], U / xp.sqrt(nonzero(s))[..., None, :], 0))
    A = matmul(A, straighten(matmul(A.mT, A)))
    within = matmul(A, matmul(A.mT, e[..., None]))[..., 0]
    return dot(within, within), dot(e - within, e - within), kept.sum(-1).astype(A.dtype)
