"""One regression for each group of rows."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import numpy as np
lazy import jax

from .._inputs.arguments import Layout
from .._inputs.call import Call, read_call
from .._inputs.conversion import ArrayInput, LabelInput, as_array, narrow
from .._inputs.keys import encode, key_columns, sort_rows
from .._inputs.labels import Keys, Labels
from .._inputs.options import (
    CovOption,
    MethodOption,
    MissingOption,
    check_method,
    check_ridge,
    check_summary,
)
from .._inputs.side_conditions import (
    BoundsOption,
    ConstraintsOption,
    ForEach,
    SideOptions,
    aligned_sides,
    copied_for_jax,
    side_batches,
)
from .._kernels import trees
from .._kernels.arrays import Array, is_jax, lift
from .._methods.solve import Method
from .._methods.tables import solve_scattered
from .._results.aligned import GroupFit
from .._runners.buffers import contiguous
from .._runners.picking import spread
from .._runners.runner import Runner
from .._sources.runs import Runs
from .._stages.sides import Sides
from .._stages.solved import Solved
from .._statistics.inference import with_known_variance
from .._statistics.labelled import Timed
from .._statistics.sandwich import Kind
from .execution import execute, rows_given
from .finishing import finish
from .memory import check_size
from .regression import Regression


def fit_groups(
    X: ArrayInput | None,
    y: ArrayInput,
    groups: LabelInput,
    *,
    num_groups: int | None = None,
    intercept: bool = True,
    weights: ArrayInput | None = None,
    ridge: ArrayInput = 0.0,
    lasso: ForEach = 0.0,
    bounds: BoundsOption = None,
    constraints: ConstraintsOption = None,
    cov: CovOption = "classical",
    missing: MissingOption = None,
    min_obs: int = 1,
    method: MethodOption = "auto",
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
        lasso, bounds, constraints: As in `fit`, and likewise with a leading axis of the groups.
        cov: As in `fit`, within each group. JAX arrays have only `"classical"`, `"known"` and
            None.
        method: As in `fit`. JAX arrays have only `"auto"`, `"qr"` and `"pinv"`.
        intercept, weights, missing, min_obs, rcond: As in `fit`.

    Returns:
        A `Fit` with one problem for each of its sorted `keys`.

    Example:
        >>> f = fit_groups([0, 0, 1, 1, 2], [1, 5, 3, 4, 5], ["a", "b", "a", "b", "a"])
        >>> f["b"].params
        array([ 5., -1.])
    """
    columns, penalty = key_columns(groups, X=X, y=y), check_ridge(ridge)
    penalty = None if penalty is None else as_array("ridge", penalty)
    options = SideOptions(bounds, constraints, lasso)
    beside_jax = is_jax(penalty, *columns.values(), *trees.leaves(options))
    call = read_call(
        "fit_groups",
        X,
        y,
        cov=cov,
        beside_jax=beside_jax,
        groups=columns,
        intercept=intercept,
        weights=weights,
        missing=missing,
        min_obs=min_obs,
        rcond=rcond,
    )
    if call.layout.batch:
        raise ValueError(
            f"fit_groups takes one table, with X [n, p] and y [n] or [n, k]; got leading axes "
            f"{call.layout.batch}. Stack the tables, and add a column to groups that tells them "
            "apart."
        )
    if isinstance(num_groups, numbers.Integral):  # Before its keys are made.
        check_size("groups", int(num_groups) * call.k, call)
    keys, codes = _read_groups(columns, num_groups, call.n, missing)
    check_size("groups", len(keys) * call.k, call)
    penalty = None if penalty is None else _read_ridge(penalty, len(keys), call.p, call.layout)
    labels, solver = Labels.of(X, y), check_method(method, options)
    sides = _read_sides(options, len(keys), call, labels)
    if call.layout.device:
        check_summary("in fit_groups on JAX arrays", solver, call.cov)

    codes = (
        jax.device_put(codes) if beside_jax and not is_jax(codes, penalty, *sides or ()) else codes
    )
    solved, row_counts = execute(
        _Groups(solver, call.cov, len(keys)), call, codes, penalty, sides, follows_sharding=False
    )
    given = None if row_counts is None else rows_given(row_counts, solved.status)
    return GroupFit(solved, finish(solved, call, labels.replace(keys=keys)), given)


class _Fitted(NamedTuple):
    solved: Solved
    row_counts: np.ndarray | None  # [groups, 1]: the rows of each; None for JAX arrays


@dataclasses.dataclass(frozen=True)
class _Groups:
    method: Method
    cov: Kind
    count: int

    def __call__(
        self, run: Runner, codes: Array, ridge: Array | None, sides: Sides | None
    ) -> _Fitted:
        # The solvers need a row and a group, even if neither counts.
        table, count = run.source.with_rows(1), max(self.count, 1)
        spec = trees.map(lambda a: a[None], table.spec)
        spec = spec.replace(ridge=None if ridge is None else ridge.astype(table.rows.dtype))
        aligned = aligned_sides(
            sides, table.features, table.rows.dtype, lambda a, core: lift(a, 1 + core)
        )
        spec, row_counts = spec.replace(sides=aligned), None
        if not len(codes):
            codes = np.full(1, -1, np.int32)
        if is_jax(table.rows.X):
            solved = solve_scattered(table.rows, spec, codes, count, self.method)
            solved = with_known_variance(solved) if self.cov == "known" else solved
        else:
            if table.in_place:  # Only JAX labels may lie outside the keys.
                codes = np.where((codes >= 0) & (codes < count), codes.astype(int), -1)
            order, start, stop = sort_rows(np.asarray(codes), count)
            runs = Runs(trees.map(contiguous, table.rows), spec, start, stop, order)
            runs = runs._replace(needs_ranks=isinstance(self.cov, Timed))
            solved = run.over(runs).map(Regression(self.method, self.cov), work=self.method.work)
            if table.in_place:  # JAX arrays get the shapes that a trace would give them.
                solved = spread(solved._replace(ridge=None), (count,))
                solved = solved._replace(ridge=None if ridge is None else spec.ridge[:, None])
            else:
                row_counts = (stop - start)[:, None]
        fitted = _Fitted(solved, row_counts)
        return fitted if self.count else trees.map(lambda a: a[:0], fitted)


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
    if not is_jax(codes) and (outside := (codes < 0) | (codes >= num_groups)).any():
        row = outside.argmax()
        raise ValueError(f"groups is {codes[row]} at row {row}, outside 0 … num_groups − 1")
    keys = Keys({name: np.arange(int(num_groups))})
    return keys, codes if is_jax(codes) else codes.astype(np.int32)


def _read_sides(options: SideOptions, groups: int, call: Call, labels: Labels) -> Sides | None:
    sides = options.read(call.p, labels.features)
    for name, batch in side_batches(sides).items():
        if batch not in ((), (1,), (groups,)):
            raise ValueError(
                f"{name} may have one leading axis, for the {groups} groups; got the axes {batch}"
            )
    sides = trees.map(lambda a: a if a.size else np.zeros((1, *a.shape[1:])), sides)
    return copied_for_jax(sides, call.layout.dtype) if call.layout.device else sides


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
