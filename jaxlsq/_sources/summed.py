"""Runs of one table whose sums were made all at once, inside a trace: groups, or windows."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

lazy import jax
lazy import jax.numpy as jnp
lazy from jax import lax

from .._kernels import sizes, trees
from .._kernels.arrays import Array
from .._kernels.gram import Moments
from .._kernels.loops import if_any
from .._kernels.platforms import device_tuning
from .._runners.picking import pick
from .._runners.runner import Selection, Span, Work
from .._stages.error import Summing
from .._stages.packed import Packed
from .._stages.rows import Origin
from .._stages.spec import Spec
from .summary import Summarised
from .tree import Tree

# The order of the table's rows, if they need one, and where each run starts and stops in it.
type Spans = tuple[Array | None, Array, Array]


@dataclasses.dataclass(frozen=True)
class Summed:
    """A source with moments. What those cannot solve comes from the tree."""

    sums: Packed
    spec: Spec  # with one axis, of the runs
    tree: Tree  # blank
    spans: Callable[[], Spans]  # called only if some run needs the tree

    has_moments: ClassVar[bool] = True
    rereads: ClassVar[bool] = False
    is_wide: ClassVar[bool] = False
    summing: ClassVar[Summing] = Summing(max(sizes.SCATTER_ROWS, sizes.CPU.lane, sizes.GPU.lane))

    @property
    def batch(self) -> tuple[int, ...]:
        return self.sums.weight.shape

    def moments(self) -> tuple[Moments, Origin | None]:
        return self.sums.moments(self.spec)

    def problem_bytes(self, work: Work) -> int:
        return sizes.WORKSPACE_MATRICES * len(self.sums.totals) * self.sums.totals.dtype.itemsize

    def tile_size(self, work: Work) -> int:
        return work.tile_bytes(device_tuning()) // self.problem_bytes(work)

    def part(self, span: Span) -> Summed:
        sums = trees.map(lambda a: lax.dynamic_slice_in_dim(a, *span, 1), self.sums)
        return dataclasses.replace(self, sums=sums, spec=pick(self.spec, self.batch, span))

    def repairs(self, flags: Array) -> FromTree:
        def grow() -> tuple[Tree, Array, Array]:
            order, start, stop = self.spans()
            tree = self.tree._replace(order=order).grown(start, jnp.where(flags, stop, start))
            return tree._replace(table=None), start, stop  # type: ignore[arg-type]

        def idle() -> tuple[Tree, Array, Array]:
            order, start, stop = trees.map(jnp.zeros_like, jax.eval_shape(self.spans))
            return self.tree._replace(table=None, order=order), start, stop  # type: ignore[arg-type]

        tree, start, stop = if_any(flags, grow, idle)
        return FromTree(tree._replace(table=self.tree.table), self.spec, start, stop)


@dataclasses.dataclass(frozen=True)
class FromTree:
    """Runs of a table, each summarised from a tree that has the nodes for it."""

    tree: Tree
    spec: Spec
    start: Array
    stop: Array

    @property
    def batch(self) -> tuple[int, ...]:
        return self.start.shape

    def problem_bytes(self, work: Work) -> int:
        return 4 * sizes.TREE_LEAF * self.tree.table.row_bytes  # two ragged ends, and their copy

    def part(self, selection: Selection) -> Summarised:
        spec, start, stop = pick((self.spec, self.start, self.stop), self.batch, selection)
        return Summarised(self.tree.summarise(start, stop), spec)
