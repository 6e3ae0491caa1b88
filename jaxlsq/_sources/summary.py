"""Problems known only by the triangles of their rows, which cannot be read again."""

import dataclasses
import math
from typing import ClassVar

from .._kernels.arrays import Array
from .._runners.runner import Work
from .._stages import triangles
from .._stages.scaling import Scaling
from .._stages.spec import Spec


@dataclasses.dataclass(frozen=True)
class Summarised:
    """A source that is small, and so always one tile."""

    triangles: triangles.Triangle
    spec: Spec

    has_moments: ClassVar[bool] = False
    rereads: ClassVar[bool] = False
    is_wide: ClassVar[bool] = False

    @property
    def batch(self) -> tuple[int, ...]:
        return self.triangles.nobs.shape

    def triangle(self) -> tuple[Array, Scaling]:
        return triangles.scaled(self.triangles, self.spec)

    def tile_size(self, work: Work) -> int:
        return math.prod(self.batch)

    def saving(self) -> float:
        return 0

    def is_one_tile(self, work: Work) -> bool:
        return True
