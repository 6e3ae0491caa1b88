"""Keep each device at its own rows when the arrays of a call are sharded.

Left to itself, XLA would send the rows that a repair gathers to every device.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

lazy import jax
lazy from jax import lax

from .._kernels import trees
from .._kernels.arrays import is_jax_array, is_tracer
from .._kernels.trees import static
from .dense import Dense

# The axes of a mesh that one axis of an array is split over.
type Split = tuple[str, ...]


@trees.register
@dataclasses.dataclass(frozen=True)
class Shard(Dense):
    """One device's rows, inside `shard_map`. Every pass ends by merging those of all devices."""

    axes: Split = static(())  # noqa: RUF009

    @property
    def rows_in_all(self) -> int:
        return self.rows.X.shape[-2] * math.prod(map(lax.axis_size, self.axes))

    @property
    def is_wide(self) -> bool:
        """The n × n form would need all the rows in one place."""
        return False

    def with_other_devices[T](self, merge: Callable[[T], T], own: T) -> T:
        return merge(lax.all_gather(own, self.axes))


def _sharding(array: Any) -> jax.sharding.NamedSharding | None:
    """A tracer shows only explicit axes."""
    if not is_jax_array(array):
        return None
    sharding = jax.typeof(array).sharding if is_tracer(array) else array.sharding
    return sharding if isinstance(sharding, jax.sharding.NamedSharding) else None


@dataclasses.dataclass(frozen=True)
class Placement:
    """How the axes of a batch of problems are split over a mesh."""

    mesh: Any
    batch: tuple[Split, ...]
    rows: Split
    targets: Split

    @classmethod
    def of(
        cls, arrays: Iterable[tuple[Any, tuple[str | None, ...]]], axes: int
    ) -> Placement | None:
        """From arrays, each with the roles of its last axes; None if no sharding can be seen."""
        mesh, splits = None, dict[Any, Split]()
        for array, core in arrays:
            if (sharding := _sharding(array)) is None:
                continue
            roles = (*range(axes), *core)
            for role, split in zip(roles[len(roles) - array.ndim :], sharding.spec, strict=False):
                split = (split,) if isinstance(split, str) else tuple(split or ())
                split = tuple(axis for axis in split if sharding.mesh.shape[axis] > 1)
                taken = {axis for other in splits.values() for axis in other}
                if split and role not in splits and not taken & set(split):
                    mesh, splits[role] = sharding.mesh, split
        if mesh is None:
            return None
        batch, rows = tuple(splits.get(axis, ()) for axis in range(axes)), splits.get("rows", ())
        return cls(mesh, batch, rows, () if rows else splits.get("targets", ()))

    @property
    def is_explicit(self) -> bool:
        return jax.sharding.AxisType.Explicit in self.mesh.axis_types

    def _spec(self, shape: tuple[int, ...], *core: Split) -> jax.sharding.PartitionSpec:
        """For an array that ends in the axes `core`. Any that `vmap` put first stay whole."""
        splits = ((),) * (len(shape) - len(core) - len(self.batch)) + self.batch + core
        return jax.sharding.PartitionSpec(
            *(s if s and size > 1 else None for size, s in zip(shape, splits, strict=True))
        )

    def _specs(self, source: Dense) -> Dense:
        axes, rows = len(source.batch), source.rows

        def spec(a: Any, *core: Split) -> jax.sharding.PartitionSpec:
            return self._spec(a.shape, *core, *[()] * (a.ndim - axes - len(core)))

        by_row = jax.tree.map(lambda a: spec(a, self.rows), rows)
        by_row = by_row.replace(Y=spec(rows.Y, self.rows, self.targets))
        return source.replace(rows=by_row, spec=jax.tree.map(spec, source.spec))

    def by_problems[T](self, function: Callable[[Dense], T], source: Dense) -> T:
        """Each device solves its own problems and targets, and none talks to another."""
        specs = self._specs(source)
        shardings = jax.tree.map(lambda spec: jax.sharding.NamedSharding(self.mesh, spec), specs)
        if self.is_explicit:  # Such axes must be asked to move an array that lies in another way.
            source = jax.reshard(source, shardings)

        def results(shape: Callable[[Any, jax.sharding.NamedSharding], tuple[int, ...]]) -> Any:
            def like(a: Any, sharding: jax.sharding.NamedSharding) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct(shape(a, sharding), a.dtype)

            return jax.eval_shape(function, jax.tree.map(like, source, shardings))

        def out_spec(whole: Any, part: Any) -> jax.sharding.PartitionSpec:
            """A result is split along the axes that are shorter on one device."""
            lengths = zip(whole.shape, part.shape, (*self.batch, self.targets), strict=False)
            return jax.sharding.PartitionSpec(
                *(split if a != b else None for a, b, split in lengths)
            )

        whole, part = results(lambda a, _: a.shape), results(lambda a, s: s.shard_shape(a.shape))
        out_specs = jax.tree.map(out_spec, whole, part)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=(specs,), out_specs=out_specs, check_vma=False
        )(source)

    def by_rows[T](self, function: Callable[[Shard], T], source: Dense) -> T:
        """Every device solves every problem, from the merged passes of all."""
        return jax.shard_map(
            lambda own: function(Shard(own.rows, own.spec, axes=self.rows)),
            mesh=jax.sharding.get_abstract_mesh() if self.is_explicit else self.mesh,
            in_specs=(self._specs(source),),
            out_specs=self._spec(source.batch),
            check_vma=False,
        )(source)

    def automatic[T](self, function: Callable[[Dense], T], source: Dense) -> T:
        """Let XLA partition `function`. It does that well for derivatives and sandwiches."""
        if not self.is_explicit:
            return function(source)
        axes = self.mesh.explicit_axes
        everywhere = jax.sharding.NamedSharding(self.mesh, jax.sharding.PartitionSpec())
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=everywhere)(source)
