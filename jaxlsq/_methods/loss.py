"""A user's loss as the gradient check sees it: values and derivatives at many points, in NumPy."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from .._runners.programs import Program

# One call evaluates this many points, to spread its overhead, unless they exceed so many entries.
BLOCK_POINTS, BLOCK_ENTRIES = 16, 2**18


class Loss:
    """`f` near `point`, which is seen as `[problems, entries]` with one loss for each problem.

    Attributes:
        batch: The leading axes of `point` along which each loss depends on its own problem alone.
        x: `point`, as `[problems, entries]` in float64. So is every point that the methods take.
        eps: That of the coarsest type among `dtypes`, the point, the loss and its conversions.
    """

    def __init__(
        self, f: Callable[[jax.Array], jax.Array], point: np.ndarray, dtypes: Sequence[np.dtype]
    ) -> None:
        value = jax.eval_shape(f, point)
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"`loss` returned {value.dtype}; expected real floating point")
        self._point, self._value = point, value
        self._block = min(max(BLOCK_ENTRIES // max(point.size, value.size), 1), BLOCK_POINTS)
        points = np.zeros((self._block, *point.shape), point.dtype)
        cotangents = np.zeros((self._block, *value.shape), value.dtype)

        def pull_back(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            values, pullback = jax.vjp(f, pair[0])
            return values, pullback(pair[1])[0]

        def push_forward(x: jax.Array, tangents: jax.Array) -> jax.Array:
            return jax.vmap(lambda tangent: jax.jvp(f, (x,), (tangent,))[1])(tangents)

        self._reverse = Program(lambda *pairs: lax.map(pull_back, pairs), points, cotangents)
        self._forward: Program | None
        try:
            self._forward = Program(push_forward, point, points)
        except TypeError, NotImplementedError:  # A custom_vjp has no forward mode.
            self._forward = None

        self.batch = self._batch_shape()
        self.x = point.astype(float).reshape(math.prod(self.batch), -1)
        used = [*dtypes, point.dtype, value.dtype, *self._reverse.narrowings()]
        self.eps = max(float(jnp.finfo(d).eps) for d in used if jnp.issubdtype(d, jnp.floating))

    def rounded(self, points: np.ndarray) -> np.ndarray:
        """`points` as the loss receives them."""
        return points.astype(self._point.dtype).astype(float)

    def evaluate(
        self, points: Iterable[np.ndarray], factors: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each point, the terms of the losses `[problems, terms]` and the reverse gradient.

        Given `factors`, each gradient is that of the loss times its factor, divided by the factor
        again. That changes nothing but its rounding.
        """
        scales = itertools.repeat(1.0) if factors is None else iter(factors)
        for count, block in self._blocks(points):
            scale = np.ones(self._block, self._value.dtype)
            scale[:count] = list(itertools.islice(scales, count))
            cotangents = np.multiply.outer(scale, np.ones(self._value.shape, scale.dtype))
            values, gradients = map(self._by_problem, self._reverse(block, cotangents))
            gradients /= scale.astype(float)[:, None, None]
            yield from zip(values[:count], gradients[:count], strict=True)

    def forward(self, tangents: Iterable[np.ndarray]) -> np.ndarray:
        """`[tangents, problems]`: the slopes at `x` by forward mode, or NaN if there is none."""
        if self._forward is None:
            return np.array([np.full(len(self.x), np.nan) for _ in tangents])
        slopes = [
            self._by_problem(self._forward(self._point, block)[0]).sum(-1)[:count]
            for count, block in self._blocks(tangents)
        ]
        return np.concatenate(slopes)

    def _blocks(self, points: Iterable[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
        """Stacks of one shape, the last filled up with copies, each with its count of points."""
        remaining = iter(points)
        while some := list(itertools.islice(remaining, self._block)):
            filled = np.array(some + some[-1:] * (self._block - len(some)), self._point.dtype)
            yield len(some), filled.reshape(self._block, *self._point.shape)

    def _by_problem(self, block: np.ndarray) -> np.ndarray:
        return block.astype(float).reshape(self._block, len(self.x), -1)

    def _batch_shape(self) -> tuple[int, ...]:
        """Shapes cannot tell: k losses of a k × k array may belong to its rows or its columns."""
        shape, value = self._point.shape, self._value
        points = np.broadcast_to(self._point, (self._block, *shape))
        for axis, (losses, problems) in enumerate(zip(value.shape, shape, strict=False)):
            if losses != problems:
                return shape[:axis]
            for parity in (0, 1):
                silent = (slice(None),) * (axis + 1) + (slice(parity, None, 2),)
                cotangents = np.ones((self._block, *value.shape), value.dtype)
                cotangents[silent] = 0
                if (np.abs(self._reverse(points, cotangents)[1][silent]) > 0).any():
                    return shape[:axis]
        return shape[: value.ndim]
