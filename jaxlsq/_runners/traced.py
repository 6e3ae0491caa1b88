"""The runner inside a trace: `scan` over tiles, and `while_loop` over the flagged problems."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from .._kernels import trees
from .._kernels.arrays import Array, choose
from .._kernels.loops import if_any
from .._kernels.platforms import device_tuning
from .._kernels.settling import update
from .picking import flatten, pick, spread, unflatten
from .runner import Span, Step, TracedSource, Work


class Traced(NamedTuple):
    """A `Runner` for a source of JAX arrays."""

    source: Any
    # The source that this one is a tile of, and where in it. A repair reads from there, so that
    # XLA need not copy out the tile to hand it to a loop.
    within: tuple[TracedSource, Array] | None = None

    @property
    def compiles(self) -> bool:
        return False

    def over(self, source: TracedSource) -> Traced:
        return Traced(source)

    def call[T](self, stage: Callable[..., T], *given: Any, **static: Any) -> T:
        return stage(self.source, *given, **static)

    def read[T](self, tree: T) -> T:
        return tree

    def map[T](self, step: Step[T], *given: Any, work: Work) -> T:
        source, batch = self.source, self.source.batch
        count, most = math.prod(batch), max(source.tile_size(work), 1)
        if count <= most:
            return spread(step(self, *given), batch)
        size = math.ceil(count / math.ceil(count / most))

        @jax.jit  # So that it is traced once, for its shapes and for the scan.
        def visit(start: Array) -> T:
            run = Traced(source.part(Span(start, size)), (source, start))
            return spread(step(run, *pick(given, batch, Span(start, size))), (size,))

        def store(results: T, number: Array) -> tuple[T, None]:
            start = jnp.minimum(number * size, count - size)

            def put(whole: jax.Array, part: Array) -> Array:
                return lax.dynamic_update_slice_in_dim(whole, part, start, 0)

            return trees.map(put, results, visit(start)), None

        blank = blank_like(jax.eval_shape(visit, jnp.int32(0)), count)
        results, _ = lax.scan(store, blank, jnp.arange(math.ceil(count / size), dtype=jnp.int32))
        return unflatten(results, batch)

    def where[T](self, flags: Array, step: Step[T], state: T, *given: Any, work: Work) -> T:
        batch = self.source.batch
        flags, state = spread((flags, state), batch)
        source, start = self.within or (self.source.repairs(flags), jnp.int32(0))
        count, each = math.prod(batch), source.problem_bytes(work)
        tuning = device_tuning()
        size = math.ceil(count * max(work.share, tuning.least_share))
        size = max(min(max(size, tuning.small_tile_bytes // each), tuning.tile_bytes // each), 1)

        def redo(index: Array) -> T:
            return step(Traced(source.part(start + index)), *pick(given, batch, index))

        def redo_all() -> T:
            new = step(
                Traced(source.part(Span(start, count))), *pick(given, batch, Span(start * 0, count))
            )
            new = unflatten(spread(new, (count,)), batch)
            return trees.map(lambda a, b: choose(flags, a, b), new, state)

        if size >= count:
            return if_any(flags, redo_all, lambda: state)
        flat = trees.map(lambda a: flatten(a, batch), state)
        return unflatten(update(redo, flat, flags.ravel(), size), batch)


def blank_like[T](shapes: T, count: int) -> T:
    """Zeros for the results of `count` problems, from the shapes of those of one tile."""
    return trees.map(lambda a: jnp.zeros_like(a, shape=(count, *a.shape[1:])), shapes)
