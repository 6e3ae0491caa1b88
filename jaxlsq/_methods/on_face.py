"""A problem with side conditions, as differentiable functions of its data and of those conditions.

Near an optimum the face stays the same. Held coefficients then follow their edges, basic ones
follow the constraints, and the loose ones z solve an ordinary least-squares problem in `β(z)`.
"""

import dataclasses

lazy import jax.numpy as jnp

from .._kernels import trees
from .._kernels.arrays import Array, constant, finite, nonzero, only
from .._kernels.products import norm
from .._stages.elimination import Elimination, eliminate
from .._stages.sides import Sides
from .._stages.solved import Solved
from .design import Design


@trees.register
@dataclasses.dataclass(frozen=True)
class Chart:
    """`β(z)`, with the targets on the last batch axis. z is zero but for the loose coefficients."""

    solved: Elimination
    is_loose: Array  # [..., p]
    held: Array  # [..., p]: the edges that hold coefficients, and zeros for the rest
    slope: Array  # [..., p]: what the lasso takes from g

    @classmethod
    def of(cls, solved: Solved, sides: Sides) -> Chart:
        assert solved.face is not None and solved.factor.root is not None
        signs, coef = solved.face.signs, constant(solved.coef)
        sides = sides.usable().for_targets()
        # The longer a row of the root, the shorter its column.
        lengths = 1 / nonzero(norm(finite(constant(solved.factor.root))))
        eliminated, held = eliminate(sides, signs != 0, lengths), jnp.zeros_like(signs, coef.dtype)
        if sides.has_edges:
            lower, upper = sides.bounds
            held = only(coef == lower, lower, only(coef == upper, upper, 0))
            held = only(signs == 0, finite(held), 0)
        return cls(eliminated, (signs != 0) & ~eliminated.basic, held, sides.slope(signs))

    def coef(self, z: Array) -> Array:
        return self.solved.complete(only(self.is_loose, z, self.held))

    def loose(self, values: Array) -> Array:
        return only(self.is_loose, values, 0)

    def loose_rows(self, root: Array) -> Array:
        return only(self.is_loose[..., None], root, 0)

    def root(self, root: Array) -> Array:
        """A root of the face, as a matrix whose columns go on satisfying the constraints."""
        return self.solved.extend_columns(self.loose_rows(root))


@trees.register
@dataclasses.dataclass(frozen=True)
class OnFace:
    """What the derivative rule asks of a `Design`, in terms of z."""

    design: Design
    chart: Chart

    def gradient(self, z: Array) -> Array:
        chart = self.chart
        return chart.loose(chart.solved.reduce(self.design.gradient(chart.coef(z)) - chart.slope))

    def gram(self, v: Array) -> Array:
        chart = self.chart
        return chart.loose(
            chart.solved.reduce(self.design.gram(chart.solved.extend(chart.loose(v))))
        )
