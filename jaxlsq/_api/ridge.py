"""Choose the ridge penalty by cross-validation."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from .._inputs.call import read_call
from .._inputs.conversion import ArrayInput, as_array
from .._inputs.labels import Labels
from .._inputs.options import CovOption, MethodOption, MissingOption, check_flag
from .._inputs.side_conditions import SideOptions
from .._inputs.sparse_input import is_sparse
from .._kernels import sizes, trees
from .._kernels.arrays import Array, is_jax
from .._methods.solve import Method
from .._methods.targets import without_targets
from .._models.path import best_penalty, for_display, ridge_path
from .._results.fit import Fit
from .._results.ridge_path import RidgePath
from .._runners.buffers import writable
from .._runners.runner import Runner
from .._stages.rows import Drop
from .._stages.solved import Solved
from .._statistics.sandwich import Kind
from .execution import execute, rows_given
from .finishing import finish
from .regression import Regression


def ridge_cv(
    X: ArrayInput | None,
    y: ArrayInput,
    penalties: ArrayInput | None = None,
    *,
    criterion: Literal["loo", "gcv"] = "loo",
    per_target: bool = True,
    loo_residuals: bool = False,
    intercept: bool = True,
    weights: ArrayInput | None = None,
    cov: CovOption = "classical",
    missing: MissingOption = None,
    min_obs: int = 1,
    method: MethodOption = "auto",
    rcond: float | None = None,
) -> RidgePath:
    """Fit at each of the `penalties`, and keep the one that best predicts rows left out.

    The penalty is `fit`'s `ridge`, so it depends on the units of the columns. Options not listed
    here are those of `fit`; `cov` and `method` apply to the chosen fit.

    Args:
        X: `[..., n, p]`, a SciPy sparse matrix, or a frame.
        y: `[..., n]`, or `[..., n, k]` for several targets.
        penalties: `[L]` or `[..., L]`, in any order; 0 is allowed. By default, 50 that span each
            problem's squared singular values.
        criterion: `"loo"` for the exact leave-one-out error, or `"gcv"` for generalised
            cross-validation.
        per_target: Whether each target chooses its own penalty, or all share the one with the
            least sum of errors.
        loo_residuals: Whether to keep each row's leave-one-out error at each penalty.

    Example:
        >>> path = ridge_cv([1, 2, 3, 4, 5], [1, 3, 2, 5, 3], [0.1, 1, 10, 100])
        >>> print(path.penalty, path.fit.params)
        10.0 [1.9 0.3]
    """
    if criterion not in ("loo", "gcv"):
        raise ValueError(f"criterion must be 'loo' or 'gcv', got {criterion!r}")
    grid = None if penalties is None else _read_penalties(penalties)
    call = read_call(
        "ridge_cv",
        X,
        y,
        penalties=grid,
        cov=cov,
        intercept=intercept,
        weights=weights,
        missing=missing,
        min_obs=min_obs,
        rcond=rcond,
        takes_sparse=True,
    )
    if call.p == 0:
        raise ValueError("ridge_cv needs at least one feature to penalise")
    if is_sparse(X) and min(call.n, call.p) > sizes.FACTORED_COLUMNS:
        raise ValueError(
            f"leave-one-out errors need a sparse X with at most {sizes.FACTORED_COLUMNS} rows or "
            f"columns, and this is {call.n} × {call.p}; compare the penalties over a few folds"
        )
    is_shared = not check_flag("per_target", per_target)
    if is_shared and call.drop is Drop.ANY and call.k > 1 and penalties is None:
        raise ValueError(
            "per_target=False needs explicit penalties where targets may drop different rows, "
            "because each would get its own default grid"
        )
    if isinstance(grid, np.ndarray):  # Beyond the dtype's range, the fit no longer changes.
        grid = np.minimum(grid.astype(float), np.finfo(call.layout.dtype).max / 4)
        call = dataclasses.replace(
            call, data=call.data._replace(penalties=grid.astype(call.layout.dtype))
        )
    residuals = check_flag("loo_residuals", loo_residuals)
    search = _Search(call.method(method, SideOptions()), call.cov, criterion, is_shared, residuals)
    solved, path = execute(search, call)
    chosen = Fit(solved, finish(solved, call, Labels.of(X, y)), rows_given(call.n, solved.status))
    best, tried, loo, gcv, df, intercepts, coefs, each_row = trees.map(writable, path)
    return RidgePath(chosen, best, tried, loo, gcv, df, intercepts, coefs, criterion, each_row)


def _read_penalties(given: ArrayInput) -> Array:
    penalties = as_array("penalties", given)
    if penalties.dtype.kind == "c" or penalties.shape[-1:] in ((), (0,)):
        raise ValueError(
            f"penalties must be real with shape [L] or [..., L], got {penalties.dtype} of shape "
            f"{penalties.shape}; for a single penalty, use fit(ridge=)"
        )
    if not is_jax(penalties) and not ((penalties >= 0) & (penalties < np.inf)).all():
        raise ValueError("penalties must be finite and not negative")
    return penalties


class _Found(NamedTuple):
    solved: Solved
    path: tuple[Array | None, ...]  # the arrays of a `RidgePath`


@dataclasses.dataclass(frozen=True)
class _Search:
    method: Method
    cov: Kind
    criterion: str
    is_shared: bool  # whether all the targets take one penalty
    residuals: bool  # whether to keep the leave-one-out error of each row

    def __call__(self, run: Runner) -> _Found:
        source, path = run.source, ridge_path(run, residuals=self.residuals)
        penalty = best_penalty(path, self.criterion, is_shared=self.is_shared)
        is_apart = not self.is_shared and source.targets != 1
        source = source.targets_apart() if is_apart else source
        ridge = penalty[..., None] if is_apart else penalty
        source = source.replace(spec=source.spec.replace(ridge=ridge, penalties=None))
        solved = Regression(self.method, self.cov)(run.over(source))
        solved = without_targets(solved, len(source.batch)) if is_apart else solved
        return _Found(solved, for_display(path, penalty, solved.failed))
