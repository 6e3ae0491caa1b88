"""Plain least squares."""

import dataclasses

from .._inputs.arguments import read
from .._inputs.call import Call, cutoff_for
from .._inputs.conversion import ArrayInput
from .._inputs.labels import NO_LABELS
from .._inputs.options import MethodOption
from .._inputs.side_conditions import BoundsOption, ConstraintsOption, SideOptions
from .._methods.solve import Method, solve
from .._results.solution import Solution
from .._runners.runner import Runner
from .._stages.solved import Solved
from .execution import execute
from .finishing import finish


def lstsq(
    X: ArrayInput,
    y: ArrayInput,
    *,
    bounds: BoundsOption = None,
    constraints: ConstraintsOption = None,
    method: MethodOption = "auto",
    rcond: float | None = None,
) -> Solution:
    """Minimise `‖y − X·coef‖²` for each problem of a batch. For an intercept or weights, use `fit`.

    Args:
        X: `[..., n, p]`, real or complex; or a real SciPy sparse matrix.
        y: `[..., n]`, or `[..., n, k]` for several targets. Leading axes broadcast with those of X.
        bounds, constraints: As in `fit`, for real data.
        method: `"auto"`, `"cholesky"`, `"qr"`, `"pinv"`, `"gd"`, `"cg"`, `"precise"`, or a
            `GradientDescent` or `ConjugateGradient`.
        rcond: With columns at unit length, singular values under this fraction of the largest count
            as zero. By default 32 eps.

    Returns:
        JAX arrays if X or y is one, and NumPy arrays otherwise. A problem that cannot be solved has
        a `status` that says why; one of deficient rank gets the solution of least norm.

    Example:
        >>> lstsq([[1, 1], [1, 2], [1, 3], [1, 4]], [2, 4, 5, 9]).coef
        array([-0.5,  2.2])
    """
    if X is None:
        raise ValueError("X must have shape [..., n, p], got None; fit takes None as no feature")
    sides = SideOptions(bounds, constraints)
    data, layout = read(X, y, sides=sides, takes_sparse=True)
    if data.sides is not None and layout.dtype.kind == "c":
        raise TypeError("bounds and constraints need real data, but X or y is complex")
    if data.X.ndim < 2:
        raise ValueError(
            f"X must have shape [..., n, p], got {data.X.shape}; for one column, pass X[:, None]"
        )
    call = Call(data, 0, cutoff_for(rcond, layout.dtype), layout)
    solved = execute(_LeastSquares(call.method(method, sides)), call)
    return Solution(solved, finish(solved, call, NO_LABELS))


@dataclasses.dataclass(frozen=True)
class _LeastSquares:
    method: Method

    def __call__(self, run: Runner) -> Solved:
        return solve(run, self.method)
