"""Run a function on arrays whose sharding is part of their type, as on a mesh from `jax.make_mesh`.

On such explicit axes JAX refuses to sort, gather or factor unless it is told how to split each
result. So the axes are made automatic for the length of the call, and XLA partitions it.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

lazy import jax

from .._kernels import trees
from .._kernels.arrays import is_jax, is_tracer


def on_their_mesh(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Set the mesh of the tracers in `tree`, unless the caller has set one.

    Otherwise the constants in a loop would have none, and `vmap` could not split them.
    """
    meshes = (jax.typeof(a).sharding.mesh for a in trees.leaves(tree) if is_tracer(a))
    mesh = next((each for each in meshes if each.explicit_axes), None)
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)


def partitioned[T](function: Callable[..., T], /, *arguments: Any, **static: Any) -> T:
    """`function(*arguments, **static)` inside a trace, however the arguments are sharded."""
    bound = functools.partial(function, **static)
    types = [jax.typeof(a) for a in trees.leaves(arguments) if is_jax(a)]
    split = [each for each in types if any(each.sharding.spec)]
    mesh = split[0].sharding.mesh if split else jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return bound(*arguments)

    def automatic(specs: Any) -> T:
        shardings = jax.tree.map(lambda spec: jax.sharding.NamedSharding(mesh, spec), specs)
        wrapped = jax.sharding.auto_axes(bound, axes=mesh.explicit_axes, out_sharding=shardings)
        return wrapped(*arguments)

    whole = jax.sharding.PartitionSpec()
    if not split:  # They may yet be split along an axis that `vmap` hides.
        return automatic(whole)
    try:  # Where JAX has a rule for every step, the results are split as its users expect.
        specs = jax.tree.map(lambda a: a.sharding.spec, jax.eval_shape(bound, *arguments))
    except Exception:  # Its refusals share no public class. Any other error is raised again here.
        shapes = jax.eval_shape(lambda: automatic(whole))
        specs = jax.tree.map(lambda a: _split_like(a.shape, split), shapes)
    return automatic(specs)


def _split_like(shape: tuple[int, ...], types: list[Any]) -> Any:
    """Split the axes of `shape` that have the place and the length of a split axis of an input."""
    for each in types:
        axes = zip(shape, each.shape, each.sharding.spec, strict=False)
        if any(spec := [split if ours == theirs else None for ours, theirs, split in axes]):
            return jax.sharding.PartitionSpec(*spec)
    return jax.sharding.PartitionSpec()
