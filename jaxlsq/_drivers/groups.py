"""One regression for each group of rows."""

import functools
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._host.arguments import Layout, read
from .._host.arrays import as_array, narrow, on_device
from .._host.keys import encode, key_columns, sort_rows
from .._host.labels import Keys, Labels
from .._host.pieces import Collector
from .._host.warning import warn_unless_ok
from .._solvers.groups import group_sums, sorted_runs
from .._solvers.problem import Problem
from .._solvers.runs import repair_runs
from .._solvers.solve import Method
from .._statistics.aligned import GroupFit
from .._statistics.fit import Fit
from . import options, runs
from .cov import CovOption, check_cov
from .fit import ComputeFit

ON_DEVICE = "in fit_groups on JAX arrays"


def fit_groups(
    X: Any,
    y: Any,
    groups: Any,
    *,
    num_groups: int | None = None,
    intercept: bool = True,
    weights: Any = None,
    ridge: Any = 0.0,
    cov: CovOption = "classical",
    missing: Literal["drop", "flag"] | None = None,
    min_obs: int = 1,
    method: options.MethodOption = "auto",
    rcond: float | None = None,
) -> GroupFit:
    """`fit` the rows of each group. Rows may come in any order, and groups in any sizes.

    Args:
        X: `[n, p]` or a frame, as in `fit`.
        y: `[n]`, or `[n, k]` for several targets.
        groups: A label of any type for each row, or a frame, dict or tuple of such columns. A row
            whose label is missing belongs to no group.
        num_groups: Says that the labels are integers, and the keys `0 … num_groups − 1`. Traced
            labels need it; any of them outside that range leaves its row out.
        ridge: As in `fit`; `[groups, 1]` or `[groups, p]` gives each group its own.
        cov: As in `fit`, within each group. JAX arrays have only `"classical"` and None.
        method: As in `fit`. JAX arrays have only `"auto"`, `"qr"` and `"pinv"`.
        intercept, weights, missing, min_obs, rcond: As in `fit`.

    Returns:
        A `Fit` with one problem for each of its sorted `keys`.

    Example:
        >>> f = fit_groups([0, 0, 1, 1, 2], [1, 5, 3, 4, 5], ["a", "b", "a", "b", "a"])
        >>> f["b"].params
        array([ 5., -1.])
    """
    ridge = options.check_ridge(ridge)
    ridge = None if ridge is None else as_array("ridge", ridge)
    columns = key_columns(groups, X=X, y=y)
    device = on_device(ridge, *columns.values())
    data, layout = read(X, y, weights, jnp.zeros(()) if device else None)
    data = data._replace(ridge=None)
    options.check_real("fit_groups", layout)
    if layout.batch:
        raise ValueError(
            f"fit_groups takes one table, with X [n, p] and y [n] or [n, k]; got leading axes "
            f"{layout.batch}. Stack the tables, and add a column to groups that tells them apart."
        )
    n = len(data.y)
    keys, codes = _read_groups(columns, num_groups, n, missing)
    kind, data = check_cov(cov, data, layout, X=X, y=y)
    table = layout.problem(
        data,
        intercept=options.check_flag("intercept", intercept),
        drop=options.check_missing(missing, data, layout),
        min_obs=options.check_min_obs(min_obs),
        rcond=options.check_rcond(rcond),
        statistics=True,
    )
    (p, k), count = (table.X.shape[-1], table.Y.shape[-1]), len(keys)
    runs.check_size("groups", count * k, p, kind, layout)
    if ridge is not None:
        table = table.replace(ridge=_read_ridge(ridge, count, p, layout))
    compute, solver = ComputeFit(kind, weights is not None), options.check_method(method)
    if n == 0 or count == 0:  # The solvers need a row and a group, even if neither counts.
        table, codes = _with_spare_row(table), np.append(np.full(n, -1, np.int32), np.int32(-1))

    if layout.device:
        runs.refuse_sandwich(kind, ON_DEVICE)
        always_svd = options.by_triangle(solver, ON_DEVICE)
        result = _on_device(compute, layout, max(count, 1), always_svd, table, codes)
    else:
        result = _on_host(compute, layout, max(count, 1), solver, table, codes)
    result = result if count else result.take(slice(0))
    if not layout.device:
        warn_unless_ok(result.status, table.intercept, result.trace)
    return GroupFit.from_fit(result.labelled(Labels.of(X, y).replace(keys=keys)))


def _read_groups(
    columns: dict[str, Any], num_groups: Any, n: int, missing: Any
) -> tuple[Keys, Any]:
    if num_groups is None:
        keys, codes = encode(columns, n)
        if missing == "flag" and (codes < 0).any():
            raise ValueError(
                f"groups has no label at row {codes.argmin()}; pass missing='drop' to leave out "
                "such rows"
            )
        return keys, codes
    if not (isinstance(num_groups, numbers.Integral) and int(num_groups) >= 0):
        raise ValueError(f"num_groups must be a non-negative Python integer, got {num_groups!r}")
    (name, column), *others = columns.items()
    codes = as_array("groups", column)  # type: ignore[assignment]
    if others or codes.dtype.kind not in "iu" or codes.shape != (n,):
        raise ValueError(
            f"with num_groups, groups must be one column of {n} integers; got {len(columns)} of "
            f"dtype {codes.dtype} and shape {codes.shape}"
        )
    if not on_device(codes) and (outside := (codes < 0) | (codes >= num_groups)).any():
        row = outside.argmax()
        raise ValueError(f"groups is {codes[row]} at row {row}, outside 0 … num_groups − 1")
    return Keys({name: np.arange(int(num_groups))}), codes if on_device(codes) else codes.astype(
        "i4"
    )


def _read_ridge(ridge: Any, groups: int, p: int, layout: Layout) -> Any:
    shape = (1,) * (2 - ridge.ndim) + ridge.shape
    if ridge.ndim > 2 or shape[0] not in (1, groups) or shape[1] not in (1, p):
        raise ValueError(
            f"ridge must be a scalar or have shape [{p}], [{groups}, 1] or [{groups}, {p}], got "
            f"{ridge.shape}"
        )
    if ridge.dtype.kind == "c":
        raise TypeError(f"ridge must be real, got dtype {ridge.dtype}")
    ridge = narrow("ridge", ridge, layout.dtype, None) if layout.device else ridge
    return ridge.reshape(shape) if len(ridge.reshape(shape)) else np.zeros((1, 1), layout.dtype)


def _with_spare_row(table: Problem) -> Problem:
    def extend(a: Any) -> Any:
        return (jnp if on_device(a) else np).pad(a, [(0, 1)] + [(0, 0)] * (a.ndim - 1))

    return jax.tree.map(extend, table.replace(ridge=None)).replace(ridge=table.ridge)


def _on_host(
    compute: ComputeFit,
    layout: Layout,
    count: int,
    method: Method,
    table: Problem,
    codes: np.ndarray,
) -> Fit:
    order, start, stop = sort_rows(codes, count)
    out: Collector[Fit] = Collector(count)
    each = runs.Runs(start, stop, np.arange(count), order, table.ridge)  # type: ignore[arg-type]
    runs.fit_runs(compute, table, layout, method, each, out)
    sizes = (stop - start).astype(np.int32)
    return out.whole.labelled(Labels(), sizes[:, None] if layout.several_targets else sizes)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _on_device(
    compute: ComputeFit,
    layout: Layout,
    count: int,
    always_svd: bool | None,
    table: Problem,
    codes: Array,
) -> Fit:
    table = jax.tree.map(lambda a: a.astype(layout.dtype), table)
    inside = (codes >= 0) & (codes <= min(count - 1, jnp.iinfo(codes.dtype).max))
    codes = jnp.where(inside, codes.astype(jnp.int32), count)

    def fit_target(y: Array) -> Fit:
        problem = runs.with_features(table.replace(Y=y[:, None]))
        sums = group_sums(problem, codes, count)
        in_order = functools.partial(sorted_runs, codes, count)
        solved = repair_runs(problem, sums.solve(problem), in_order, None, always_svd)
        return runs.present(compute, table, solved, sums.log_weights, sums.design(problem))

    if not layout.several_targets:
        return fit_target(table.Y[:, 0])
    fits = jax.tree.map(lambda a: a.swapaxes(0, 1), lax.map(fit_target, table.Y.T))
    return runs.with_targets(fits, True)
