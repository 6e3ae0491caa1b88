"""What leaving out one row does to a fit, for the covariances and diagnostics that ask."""

from typing import NamedTuple

import numpy as np

from .._kernels.arrays import Array, constant, finite, join, namespace, only, pad, safe_sqrt
from .._kernels.products import cross, identity_like, norm
from .._stages.leverage import from_other_rows
from .._stages.rank import MARGIN
from .._stages.solved import Solved
from .._stages.spec import DEFAULT_RCOND_IN_EPS


class Deletion(NamedTuple):
    """What is needed of a fit beside its rows. All of it is finite."""

    # The penalty as more rows: whitened `[..., p, q]`, and their residuals over √rss.
    penalty: tuple[Array, Array] | None
    noise: Array  # [...]: the rounding of a whitened row
    # [...]: whether the residuals are orthogonal to the columns, as they are but for a lasso.
    is_balanced: Array | None

    @classmethod
    def of(cls, solved: Solved) -> Deletion:
        factor, eps = solved.factor, float(np.finfo(solved.coef.dtype).eps)
        xp, cond = namespace(solved.coef), factor.cond
        cond = xp.ones_like(solved.residual) if cond is None else only(cond > 1, cond, 1)
        noise = xp.minimum(DEFAULT_RCOND_IN_EPS * eps * constant(cond), eps**0.5)
        is_balanced = None if solved.face is None else ~solved.face.has_lasso
        if solved.ridge is None or factor.root is None:
            return cls(None, noise, is_balanced)
        root = finite(safe_sqrt(finite(solved.ridge)))
        rows = pad(root[..., None] * finite(factor.root), -1, before=int(solved.has_intercept))
        size = only(finite(solved.residual) > 0, solved.residual, 1)[..., None]
        return cls((rows, -root * finite(solved.coef) / size), noise, is_balanced)

    def room(self, Q: Array, e: Array) -> tuple[Array, Array]:
        """The accurate e, and one less the leverage, which is 0 at a row that is fitted exactly.

        `Q` `[..., n, q]` are all the weighted, whitened rows, and `e` their residuals over √rss.
        """
        n = Q.shape[-2]
        if self.penalty is not None:
            Q, e = join([Q, self.penalty[0]], -2, core=2), join([e, self.penalty[1]])
        mended, free = from_other_rows(Q, e[..., None])
        e = (
            mended[..., 0]
            if self.is_balanced is None
            else only(self.is_balanced[..., None], mended[..., 0], e)
        )
        # The factor's error shows in the Gram matrix, whose null directions have no column.
        gram = constant(cross(Q, Q))
        defect = only(gram > 0.5, gram - identity_like(gram), gram)
        noise = (self.noise + MARGIN * norm(norm(defect)))[..., None]
        return e[..., :n], only(free > noise * noise, free, 0)[..., :n]
