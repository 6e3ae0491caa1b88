"""Regressions with fixed effects, controls or instruments."""

from typing import Any

from .._inputs.call import read_call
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
from .._kernels.arrays import is_jax, is_tracer, join
from .._models.panel import PanelJob
from .._results.fit import Fit
from .._results.panel_fit import PanelFit
from .._statistics.labelled import Jackknifed
from .._statistics.sandwich import HAC, HC, Kind
from .execution import execute, rows_given
from .finishing import finish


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
    if isinstance(call.cov, HC) and call.cov.variant > 1 and len(factors) > 1:
        raise ValueError(
            f"cov='{call.cov}' needs each row's leverage, which is known for one absorbed factor; "
            "give the other factors as dummies among the controls, or use 'HC1' or Cluster"
        )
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
    job = PanelJob(check_method(method, sides), call.cov, endogenous)
    solved, removed, first, all_nested = execute(job, call, nuisance, follows_sharding=False)
    if solved.absorbed is not None:
        _check_jackknife(call.cov, first is not None, all_nested)
    about = finish(solved, call, labels)
    given_rows = None if counts is not None else rows_given(call.n, solved.status)
    if solved.absorbed is None:
        return Fit(solved, about, given_rows)
    about = about.replace(factors=levels.names, levels=levels.levels, endogenous=endogenous)
    about = about.replace(
        instruments=0 if nuisance.instruments is None else nuisance.instruments.shape[-1]
    )
    return PanelFit(solved, about, given_rows, removed, first)


def _check_jackknife(cov: Kind, has_instruments: bool, all_nested: Any) -> None:
    """Leaving out a cluster must leave what was removed from the other rows as it is."""
    if not isinstance(cov, Jackknifed):
        return
    if has_instruments or is_tracer(all_nested) or not all_nested.all():
        raise ValueError(
            "jackknife=True takes absorbed factors only if the clusters nest them, and outside "
            "jit; it takes no controls or instruments. Give other factors as columns of X."
        )
