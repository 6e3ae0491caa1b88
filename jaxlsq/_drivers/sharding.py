"""Keep each device at its own rows when the arrays of a call are sharded.

Left to itself, XLA would send the rows that a repair gathers to every device.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .._host.arguments import Data, Layout
from .._solvers.problem import Problem, Solved
from .._solvers.solve import Method
from .._solvers.triangles import merge, solve_summary, summarise
from .options import by_triangle

Compute = Callable[[Problem, Method, bool, bool], Any]
# The axes of a mesh that one axis of an array is split over.
Split = tuple[str, ...]


def across_devices(compute: Compute, data: Data, layout: Layout) -> Compute:
    """`compute`, made to follow the sharding of `data`, if it has any that can be seen."""
    roles = {
        "X": ("rows", None) if data.X.ndim > 1 else ("rows",),
        "y": ("rows", "targets") if layout.several_targets else ("rows",),
        "weights": ("rows",),
        "ridge": (None,),
    }
    mesh, splits = None, dict[Any, Split]()
    for name, core in roles.items():
        sharding = _sharding(array := getattr(data, name))
        if sharding is None:
            continue
        axes = (*range(len(layout.batch)), *core)
        for role, split in zip(axes[len(axes) - array.ndim :], sharding.spec, strict=False):
            split = (split,) if isinstance(split, str) else tuple(split or ())
            split = tuple(axis for axis in split if sharding.mesh.shape[axis] > 1)
            taken = {axis for other in splits.values() for axis in other}
            if split and role not in splits and not taken & set(split):
                mesh, splits[role] = sharding.mesh, split
    if mesh is None:
        return compute
    batch = tuple(splits.get(axis, ()) for axis in range(len(layout.batch)))
    placement = _Placement(mesh, batch, splits.get("rows", ()), splits.get("targets", ()))
    return (_ByRows if placement.rows else _ByProblems)(compute, placement)


def _sharding(array: Any) -> NamedSharding | None:
    """A tracer shows only explicit axes."""
    if not isinstance(array, jax.Array):
        return None
    sharding = jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding
    return sharding if isinstance(sharding, NamedSharding) else None


@dataclasses.dataclass(frozen=True)
class _Placement:
    mesh: Any
    batch: tuple[Split, ...]
    rows: Split
    targets: Split

    def spec(self, shape: tuple[int, ...], *core: Split) -> PartitionSpec:
        """For an array that ends in the axes `core`. Any that `vmap` put first stay whole."""
        splits = ((),) * (len(shape) - len(core) - len(self.batch)) + self.batch + core
        return PartitionSpec(
            *(s if s and size > 1 else None for size, s in zip(shape, splits, strict=True))
        )

    def specs(self, problem: Problem) -> Problem:
        cores = {
            "X": (self.rows, ()),
            "Y": (self.rows, self.targets),
            "weights": (self.rows,),
            "ridge": ((),),
            "clusters": (self.rows, ()),
        }
        arrays = {name: a for name in cores if (a := getattr(problem, name)) is not None}
        return problem.replace(**{k: self.spec(a.shape, *cores[k]) for k, a in arrays.items()})

    @property
    def explicit(self) -> bool:
        return AxisType.Explicit in self.mesh.axis_types

    def place(self, problem: Problem) -> Problem:
        """Explicit axes must be asked to move an array that is laid out in another way."""
        if not self.explicit:
            return problem
        shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs(problem))
        return jax.reshard(problem, shardings)


@dataclasses.dataclass(frozen=True)
class _ByProblems:
    """Each device solves its own problems and targets, and none talks to another."""

    compute: Compute
    placement: _Placement

    def __call__(self, problem: Problem, method: Method, several: bool, traced: bool) -> Any:
        def local(part: Problem) -> Any:
            return self.compute(part, method, several, traced)

        placement, specs = self.placement, self.placement.specs(problem)

        def shard(a: Any, spec: PartitionSpec) -> tuple[int, ...]:
            return NamedSharding(placement.mesh, spec).shard_shape(a.shape)

        def results(shape: Callable[[Any, PartitionSpec], tuple[int, ...]]) -> Any:
            shapes = jax.tree.map(
                lambda a, s: jax.ShapeDtypeStruct(shape(a, s), a.dtype), problem, specs
            )
            return jax.eval_shape(local, shapes)

        def out_spec(whole: Any, part: Any) -> PartitionSpec:
            """A result is split along the axes that are shorter on one device."""
            splits = (*placement.batch, *[placement.targets] * whole.ndim)
            sizes = zip(whole.shape, part.shape, splits, strict=False)
            return PartitionSpec(*(split if a != b else None for a, b, split in sizes))

        out_specs = jax.tree.map(out_spec, results(lambda a, _: a.shape), results(shard))
        return jax.shard_map(
            local, mesh=placement.mesh, in_specs=(specs,), out_specs=out_specs, check_vma=False
        )(placement.place(problem))


@dataclasses.dataclass(frozen=True)
class _ByRows:
    """Devices exchange summaries of their rows.

    Derivatives and robust covariances are plain sums over rows, which XLA partitions well.
    """

    compute: Compute
    placement: _Placement

    def __call__(self, problem: Problem, method: Method, several: bool, traced: bool) -> Any:
        always_svd = bool(by_triangle(method, "for an X that is sharded by rows"))
        placement = dataclasses.replace(self.placement, targets=())

        def whole(problem: Problem) -> Any:
            mesh = jax.sharding.get_abstract_mesh() if placement.explicit else placement.mesh
            solver = _FromSummaries(dataclasses.replace(placement, mesh=mesh), always_svd)
            return self.compute(problem, solver, several, traced)

        if not placement.explicit:
            return whole(problem)
        everywhere = NamedSharding(placement.mesh, PartitionSpec())
        return jax.sharding.auto_axes(whole, out_sharding=everywhere)(problem)


@dataclasses.dataclass(frozen=True)
class _FromSummaries:
    """The `Method` in which every device merges the summaries of all, and solves."""

    placement: _Placement
    always_svd: bool

    def solve(self, problem: Problem) -> Solved:
        placement, axis = self.placement, len(problem.batch)

        def local(rows: Problem) -> Solved:
            own = jax.tree.map(
                lambda a: jnp.broadcast_to(a, rows.batch + a.shape[axis:]), summarise(rows)
            )
            ridge = None if rows.ridge is None else rows.ridge[..., None, :]
            total = merge(lax.all_gather(own, placement.rows))
            factor, estimate = solve_summary(total, rows.replace(ridge=ridge), self.always_svd)
            # Each target had a summary of its own, but all share the factor.
            factor = jax.tree.map(lambda a: lax.index_in_dim(a, 0, axis, False), factor)
            return factor, jax.tree.map(lambda a: a.squeeze(axis + 1), estimate)

        return jax.shard_map(
            local,
            mesh=placement.mesh,
            in_specs=(placement.specs(problem),),
            out_specs=placement.spec(problem.batch),
            check_vma=False,
        )(problem)
