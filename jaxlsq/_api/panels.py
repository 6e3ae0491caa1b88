"""Regressions with fixed effects, controls or instruments."""

from typing import Any

import numpy as np

from .._inputs.call import Call, read_call
from .._inputs.conversion import ArrayInput
from .._inputs.frames import check_indexes, column_names
from .._inputs.labels import Labels
from .._inputs.nuisance import (
    AbsorbOption,
    factor_columns,
    read_columns,
    read_nuisance,
    split_weights,
)
from .._inputs.options import CovOption, MethodOption, MissingOption, check_method
from .._inputs.side_conditions import SideOptions
from .._kernels import trees
from .._kernels.arrays import is_jax, join
from .._models import counting
from .._models.panel import PanelJob
from .._models.partialling import Nuisance
from .._results.fit import Fit
from .._results.panel_fit import PanelFit
from .._runners.compiling import has_tracers
from .._statistics.labelled import Jackknifed
from .._statistics.sandwich import HAC, HC
from .execution import execute, rows_given
from .finishing import finish

# The dummies that HC2 and HC3 may make, and those of the jackknife, which keeps a matrix of them
# for each cluster.
MAX_DUMMIES = 500, 100


def fit_iv(
    X: ArrayInput | None,
    y: ArrayInput,
    endogenous: ArrayInput,
    instruments: ArrayInput,
    *,
    intercept: bool = True,
    absorb: AbsorbOption = None,
    controls: ArrayInput | None = None,
    weights: ArrayInput | None = None,
    counts: ArrayInput | None = None,
    cov: CovOption = "classical",
    missing: MissingOption = None,
    min_obs: int = 1,
    method: MethodOption = "auto",
    rcond: float | None = None,
) -> PanelFit:
    """Two-stage least squares.

    Args:
        X: The exogenous columns `[..., n, p]`, as in `fit`.
        y: `[..., n]`, or `[..., n, k]` for several targets.
        endogenous: `[..., n, d]`: the columns that are correlated with the errors. 1-D is one.
        instruments: `[..., n, m]`: columns that move those, and bear on y in no other way.
        intercept, absorb, controls, weights, counts, cov, missing, min_obs, method, rcond: As in
            `fit`.

    Returns:
        A fit whose `params` are any intercept, then those of X, then those of `endogenous`. If the
        instruments do not identify them all, its status is `RANK_DEFICIENT`.

    Example:
        >>> fit_iv(None, [1, 3, 6, 10], [0, 2, 2, 4], [0, 0, 1, 1]).params
        array([-1.,  3.])
    """
    if endogenous is None or instruments is None:
        raise TypeError("fit_iv needs both endogenous columns and instruments; otherwise use fit")
    parts = read_columns("X", X, None, y=y), read_columns("endogenous", endogenous, None, X=X, y=y)
    columns = [part for part in parts if part is not None]
    if len({part.shape[-2] for part in columns}) > 1:
        shapes = " and ".join(str(part.shape) for part in columns)
        raise ValueError(f"X and endogenous must have the same number of rows, got {shapes}")
    p, d = sum(part.shape[-1] for part in columns[:-1]), columns[-1].shape[-1]
    names = [*(column_names(X) or (f"x{j}" for j in range(p)))]
    names += column_names(endogenous) or (f"d{j}" for j in range(d))
    labels = Labels.of(endogenous if X is None else X, y).replace(features=tuple(names))
    found = fit_panel(
        join(columns, core=2),
        y,
        labels,
        {"X": X, "y": y, "endogenous": endogenous},
        endogenous=tuple(range(p, p + d)),
        instruments=instruments,
        intercept=intercept,
        absorb=absorb,
        controls=controls,
        weights=weights,
        counts=counts,
        cov=cov,
        missing=missing,
        min_obs=min_obs,
        method=method,
        rcond=rcond,
    )
    assert isinstance(found, PanelFit)
    return found


def fit_panel(
    X: ArrayInput | None,
    y: ArrayInput,
    labels: Labels,
    given: dict[str, Any],
    *,
    absorb: AbsorbOption = None,
    weights: ArrayInput | None = None,
    counts: ArrayInput | None = None,
    controls: ArrayInput | None = None,
    endogenous: tuple[int, ...] = (),
    instruments: ArrayInput | None = None,
    sides: SideOptions | None = None,
    missing: MissingOption = None,
    method: MethodOption = "auto",
    min_obs: int = 1,
    rcond: float | None = None,
    **options: Any,
) -> Fit:
    """`given` are the arguments whose pandas indexes the labels and further columns must share."""
    factors = {} if absorb is None else factor_columns(absorb, **given)
    beside_jax = is_jax(controls, instruments, weights, counts, *trees.leaves(factors))
    check_indexes(**given, counts=counts)
    weights, target_weights = split_weights(weights, X, y)
    options |= {"weights": weights, "missing": missing, "min_obs": min_obs, "rcond": rcond}
    call = read_call("fit", X, y, sides=sides, beside_jax=beside_jax, **options)
    if instruments is not None and not endogenous:
        raise ValueError("endogenous must have at least one column")
    if counts is not None and isinstance(call.cov, HAC):
        raise ValueError("with counts, HAC needs time=, since repeated rows have no order")
    call, nuisance, levels = read_nuisance(
        call,
        factors,
        read_columns("controls", controls, call.n, **given),
        read_columns("instruments", instruments, call.n, **given),
        counts=counts,
        target_weights=target_weights,
        drops=missing == "drop" or (missing is None and not call.layout.device),
    )
    job = PanelJob(check_method(method, sides), call.cov, endogenous, _implicit(call, nuisance))
    solved, removed, first = execute(job, call, nuisance, follows_sharding=False)
    about = finish(solved, call, labels)
    given_rows = None if counts is not None else rows_given(call.n, solved.status)
    if solved.absorbed is None:
        return Fit(solved, about, given_rows)
    about = about.replace(
        factors=levels.names,
        levels=levels.levels,
        endogenous=endogenous,
        instruments=0 if nuisance.instruments is None else nuisance.instruments.shape[-1],
        controls=column_names(controls),
    )
    return PanelFit(solved, about, given_rows, removed, first)


def _implicit(call: Call, nuisance: Nuisance) -> tuple[int, ...] | None:
    """`PanelJob.implicit`."""
    cov, clusters, counts = call.cov, call.data.clusters, nuisance.sizes
    is_jackknife = isinstance(cov, Jackknifed)
    uses_leverage = isinstance(cov, HC) and cov.variant > 1
    if not (is_jackknife or (uses_leverage and nuisance.absorbs)):
        return None

    def is_nested(j: int) -> bool:
        if has_tracers((clusters, nuisance.codes[j])):
            return False
        codes, labels = trees.map(np.asarray, (nuisance.codes[j], clusters))
        ways = np.moveaxis(np.array(labels, ndmin=codes.ndim + 1, copy=None), -1, 0)
        return all(
            counting.is_nested((codes.clip(0), counts[j]), way, codes >= 0).all() for way in ways
        )

    factors = range(len(counts))
    implicit = tuple(
        filter(is_nested, factors) if is_jackknife else sorted(factors, key=counts.__getitem__)[-1:]
    )
    if (dummies := sum(counts) - sum(counts[j] for j in implicit)) > MAX_DUMMIES[is_jackknife]:
        which = "that the clusters do not nest" if is_jackknife else "beside the largest"
        raise ValueError(
            f"cov={str(cov)!r} needs a dummy for each level of the factors {which}, and takes "
            f"up to {MAX_DUMMIES[is_jackknife]}; got {dummies} (traced labels count one for each "
            "row). Use 'HC1', or Cluster without the jackknife."
        )
    return implicit
