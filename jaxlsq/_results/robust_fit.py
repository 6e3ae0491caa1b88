"""The result of `fit_robust`."""

import dataclasses
from typing import ClassVar

from .._kernels import trees
from .._kernels.arrays import Array, NumpyOrJax
from .evaluation import stored, stored_by_target
from .fit import Fit


@trees.register
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RobustFit(Fit):
    """A batch of M-estimates. `rss` and `r2` count each row by its final weight.

    Attributes:
        steps: The number of reweighted solves, shaped like `status`.
    """

    row_weights: Array  # [..., n], after any axis of targets
    steps: NumpyOrJax

    _SHOWN: ClassVar[tuple[str, ...]] = ("intercept", "coef", "scale", "nobs", "steps")

    @property
    def scale(self) -> NumpyOrJax:
        """The median size of the residuals over that of a standard normal error.

        It is 0 if more than half the rows are fitted exactly. `sigma` is the same.
        """
        return stored(self.solved.scale)

    @property
    def weights(self) -> NumpyOrJax:
        """`[..., n]` or `[..., n, k]`: what the loss gave each row, from 0 to 1.

        That is apart from any weight that the row came with. A dropped row has 0.
        """
        return stored_by_target(self.row_weights, self.about.several_targets)
