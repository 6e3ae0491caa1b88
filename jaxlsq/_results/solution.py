"""The result of `lstsq`, and what it has in common with `Fit`."""

import dataclasses
from typing import ClassVar

import numpy as np

from .._kernels import trees
from .._kernels.arrays import NumpyOrJax
from .._stages.solved import Solved, Trace
from .._statistics import inference
from .about import About
from .display import as_call, is_concrete, show, show_status
from .evaluation import evaluate, stored, stored_by_target


@trees.register
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Solution:
    """Least-squares coefficients, with a verdict on each problem. An immutable pytree.

    Its properties are views of the fields `solved` and `about`, which are not public.
    """

    solved: Solved
    about: About = dataclasses.field(metadata={"static": True})

    _SHOWN: ClassVar[tuple[str, ...]] = ("coef", "rank", "cond")

    @property
    def coef(self) -> NumpyOrJax:
        """`[..., p]`, or `[..., p, k]` for several targets."""
        return stored_by_target(self.solved.coef, self.about.several_targets)

    @property
    def active(self) -> NumpyOrJax:
        """Shaped like `coef`: whether each is held at a bound, or at 0 by the lasso."""
        return evaluate(inference.active, self.solved, self.about.several_targets)

    @property
    def status(self) -> NumpyOrJax:
        """A `Status` code for each problem: `[...]`, or `[..., k]` for several targets."""
        return stored(self.solved.status)

    @property
    def rank(self) -> NumpyOrJax:
        """Shaped like `status`. It counts any intercept, and is −1 if the method has no factor."""
        return evaluate(inference.rank, self.solved)

    @property
    def cond(self) -> NumpyOrJax:
        """The estimated condition number of the columns at unit length, shaped like `status`.

        It is infinite below full rank, and NaN if the method has no factor.
        """
        return evaluate(inference.cond, self.solved)

    @property
    def rung(self) -> NumpyOrJax:
        """Which rung of the ladder gave each answer, shaped like `status`.

        1 is the normal equations, 2 their correction from true residuals, and 3 QR or the SVD. An
        iterative method has 0, and a result from an old pickle that did not record it has −1.
        """
        return evaluate(inference.rung, self.solved)

    @property
    def trace(self) -> Trace | None:
        """How `"gd"` or `"cg"` went; None for the other methods."""
        return trees.map(stored, self.solved.trace)

    def __repr__(self) -> str:
        coef, status = self.solved.coef, self.solved.status
        if not (is_concrete(status) and status.dtype == np.int32):
            return f"{type(self).__name__}(coef={coef!r}, status={status!r})"
        lines = [show(field, getattr(self, field)) for field in self._SHOWN]
        return as_call(self, [*lines, show_status(status)])
