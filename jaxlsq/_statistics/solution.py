"""The result of `lstsq`, and what it has in common with `Fit`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._host.arrays import namespace
from .._solvers.problem import Trace
from .._solvers.solve import Result
from .._status import Status

# NumPy arrays or JAX arrays, whichever the call was given.
Values = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Solution:
    """Least-squares coefficients, with a verdict on each problem. An immutable pytree.

    Attributes:
        coef: `[..., p]`, or `[..., p, k]` for several targets.
        rank: `[...]` or `[..., k]`, like the fields below; −1 if the method has no factor.
        status: A `Status` code.
        trace: How `"gd"` or `"cg"` went; None for the other methods.
    """

    coef: Values
    rank: Values
    status: Values
    trace: Trace | None
    _cond: Values | None

    @property
    def cond(self) -> Values:
        """The estimated condition number of the columns at unit length.

        It is infinite below full rank, and NaN if the method has no factor.
        """
        if self._cond is not None:
            return self._cond
        xp, dtype = namespace(self.coef), self.coef.real.dtype
        dtype = dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype)
        return xp.full(self.status.shape, np.nan, dtype)[()]

    def _shown(self) -> tuple[str, ...]:
        return ("coef", "rank", "cond")

    def __repr__(self) -> str:
        name = type(self).__name__
        if not (is_concrete(self.status) and self.status.dtype == np.int32):
            return f"{name}(coef={self.coef!r}, status={self.status!r})"
        lines = [show(field, getattr(self, field)) for field in self._shown()]
        lines.append(f"status={describe_status(self.status)}")
        return f"{name}(\n" + "".join(f"    {line},\n" for line in lines) + ")"


def show(field: str, values: Values) -> str:
    with np.printoptions(precision=6, threshold=24, edgeitems=2):
        text = np.array2string(np.asarray(values), separator=", ", prefix=f"    {field}=")
    return f"{field}={text}"


def is_concrete(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    return is_array and not isinstance(value, jax.core.Tracer)


def describe_status(status: Values) -> str:
    """The name of one status, or the count of each in a batch."""
    if np.ndim(status) == 0:
        return Status(int(status)).name
    counts = np.bincount(np.ravel(status), minlength=len(Status))
    return "{" + ", ".join(f"{kind.name}: {counts[kind]}" for kind in Status if counts[kind]) + "}"


def solution_fields(result: Result, several_targets: bool, intercept: bool) -> dict[str, Any]:
    """The fields of a `Solution`, from a result that has been through `for_user`."""
    xp, factor, shape = namespace(result.coef), result.factor, result.status.shape
    rank, cond = xp.broadcast_to(factor.rank, shape), factor.cond
    if intercept:
        rank = xp.where(rank < 0, rank, rank + (factor.nobs > 0).astype(rank.dtype))
    failed = result.status >= Status.TOO_FEW_ROWS.value
    if cond is not None:
        rank, cond = xp.where(failed, 0, rank), xp.where(failed, np.nan, cond)
    coef = result.coef.mT if several_targets else result.coef
    return {
        "coef": coef,
        "rank": rank,
        "status": result.status,
        "trace": result.trace,
        "_cond": cond,
    }


def for_user(result: Result, several_targets: bool) -> Result:
    """`result` without its target axis, if the user's y had none."""
    if several_targets:
        return result
    axis = result.status.ndim - 1
    return jax.tree.map(lambda a: a.squeeze(axis), result)
