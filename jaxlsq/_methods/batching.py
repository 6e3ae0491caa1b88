"""Make `vmap` add an axis to the batch. Left to itself, it would repair every problem."""

from collections.abc import Callable

lazy import jax

from .._kernels.arrays import constant, is_jax
from .._runners.symbolic import in_fixed_tiles
from .._sources.dense import Dense


def batched[T](solve: Callable[[Dense], T], source: Dense) -> T:
    """`solve(source)`, with no derivatives. Its results lead with the batch's axes."""
    if not is_jax(source.rows.X):
        return solve(source)
    call = jax.custom_batching.custom_vmap(lambda source: in_fixed_tiles(solve, source))

    @call.def_vmap
    def add_axis(size: int, mapped: list[Dense], source: Dense) -> tuple[T, T]:
        solved = call(jax.tree.map(lambda a, m: a if m else a[None], source, mapped[0]))
        varies = jax.tree.map(lambda a: a.shape[0] == size, solved)
        return jax.tree.map(lambda a, v: a if v else a[0], solved, varies), varies

    return call(constant(source))
