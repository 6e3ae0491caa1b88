"""Problems whose rows are at hand as arrays, and the passes over them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np

from .._kernels import gram, sizes, trees
from .._kernels.arrays import Array, broadcast, is_jax, namespace, power_of_two
from .._kernels.doubled import Doubled
from .._kernels.gram import Moments
from .._kernels.platforms import device_tuning, tuning
from .._kernels.trees import static
from .._runners.buffers import Buffers
from .._runners.host import compiled_tuning, cut, padded_rows
from .._runners.passes import add_up, merge_rows
from .._runners.picking import pick
from .._runners.runner import Piece, Selection, Work
from .._stages import newton, normal, qr, wide
from .._stages.error import Summing
from .._stages.refinement import ExactGradient
from .._stages.rows import Drop, Origin, Rows, first_moments, means
from .._stages.scaling import Extremes, Scaling
from .._stages.solved import Solved
from .._stages.spec import Keep, Spec


@trees.register
@dataclasses.dataclass(frozen=True)
class Dense:
    """A batch of problems. It is a source for both runners, and so is any tile of it."""

    rows: Rows
    spec: Spec
    in_place: bool = static(False)  # whether NumPy rows lie where compiled code can read them

    has_moments: ClassVar[bool] = True
    rereads: ClassVar[bool] = True

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    # Shapes

    @functools.cached_property
    def design_batch(self) -> tuple[int, ...]:
        """The leading axes along which problems differ in more than Y, as targets cannot."""
        clusters = self.rows.clusters
        labelled = () if clusters is None else (clusters.shape[:-2],)
        own = self.rows.batch if self.spec.has_edges else self.rows.design_batch
        return broadcast(own, self.spec.batch, *labelled)

    @functools.cached_property
    def batch(self) -> tuple[int, ...]:
        return broadcast(self.design_batch, self.rows.Y.shape[:-2])

    @property
    def rows_in_all(self) -> int:
        return self.rows.X.shape[-2]

    @property
    def features(self) -> int:
        return self.rows.X.shape[-1]

    @property
    def targets(self) -> int:
        return self.rows.Y.shape[-1]

    @property
    def has_targets_apart(self) -> bool:
        """Whether each of several targets needs a factor of its own: for its rows, or its face."""
        return self.rows.has_targets_apart or (self.spec.has_edges and self.targets > 1)

    @property
    def is_wide(self) -> bool:
        """Whether the first rung should take the n × n form."""
        return wide.suits(self.rows_in_all, self.features, self.spec)

    @property
    def has_dear_triangle(self) -> bool:
        """Whether the third rung costs far more than refining the second, as a descent may."""
        is_broad = self.features > sizes.DESCENDED_COLUMNS
        return self.spec.has_edges and is_broad and not is_jax(self.rows.X)

    @property
    def is_plain(self) -> bool:
        """Whether the rows are summed as they are, with no weights, gaps or shift."""
        rows = self.rows
        return rows.weights is None and rows.drop is Drop.NOTHING and not self.spec.intercept

    @property
    def summing(self) -> Summing:
        rows, n = self.rows, self.rows_in_all
        block = sizes.PRODUCT_ROWS if self._is_tabulated else gram.block_rows(rows.X, rows.Y)
        is_short = math.prod(self.batch) == 1 and n <= sizes.SHORT_ROWS
        return Summing(min(block, sizes.PRODUCT_ROWS), rereads=True, is_short=is_short)

    def targets_apart(self) -> Self:
        """With each target as a problem of its own, along a last batch axis."""
        return self.with_batch_axis(self.rows.Y.mT[..., None])

    def with_batch_axis(self, Y: Array) -> Self:
        """With one more batch axis, along which only this `Y` varies."""
        index = (*[slice(None)] * len(self.batch), None)
        shared = trees.map(lambda a: a[index], self)
        return shared.replace(rows=shared.rows.replace(Y=Y))

    def with_rows(self, least: int) -> Self:
        """With enough rows of weight zero to make at `least` so many."""
        return self if least <= self.rows_in_all else self.replace(rows=self.rows.padded(least))

    def without_clusters(self) -> Self:
        """For a solver, so that problems which differ in those can still share a factor."""
        if self.rows.clusters is None:
            return self
        return self.replace(rows=self.rows.replace(clusters=None, cluster_bounds=()))

    def with_features(self) -> Self:
        """With one penalised column of zeros if it has no feature, which changes nothing else."""
        if self.features:
            return self
        xp, dtype = namespace(self.rows.X), self.rows.dtype
        ridge = xp.ones((*self.spec.batch, 1), dtype)
        X = xp.zeros((*self.rows.X.shape[:-1], 1), dtype)
        return self.replace(rows=self.rows.replace(X=X), spec=self.spec.replace(ridge=ridge))

    def dense_rows(self, start: int, stop: int) -> Rows:
        index = (*[slice(None)] * len(self.batch), slice(start, stop))
        return trees.map(lambda a: a[index], self.rows)

    # Passes

    def with_other_devices[T](self, merge: Callable[[T], T], own: T) -> T:
        """The result of a pass over all the rows, from that over those held here."""
        return own

    def merged[T](
        self,
        function: Callable[..., T],
        merge: Callable[[T], T],
        *constants: Any,
        block: int | None = None,
    ) -> T:
        """One pass: `function(rows, *constants)` on blocks of rows, merged.

        By default a `block` has as many rows as one matrix product may add up.
        """
        block = tuning(self.rows.X).product_rows if block is None else block
        own = merge_rows(function, merge, self.rows, *constants, block=block)
        return self.with_other_devices(merge, own)

    def moments(self) -> tuple[Moments, Origin | None]:
        """The moments, and with an intercept the point that they are taken about."""
        rows, origin = self.rows, self._rough_means() if self.spec.intercept else None
        function, block = normal.moments, gram.block_rows(rows.X, rows.Y)
        if self._is_tabulated:
            function, block = normal.shared_moments, tuning(rows.X).product_rows
            origin = origin and origin._replace(x=normal.common_shift(origin.x, rows.X.shape[:-2]))
        function = functools.partial(function, likelihood=self.spec.likelihood)
        return self.merged(function, add_up, origin, block=block), origin

    @property
    def _is_tabulated(self) -> bool:
        return bool(self.batch) and gram.is_tabulated(self.rows.X, self.rows.design_batch)

    def _rough_means(self) -> Origin:
        """From a few rows. A poor choice costs a repair, never accuracy."""
        rows, n = self.rows, self.rows.X.shape[-2]
        least, most = sizes.SHIFT_SAMPLES
        stride = n // min(max((n // sizes.SAMPLE_ROWS) ** 2, least), most, n)
        # A prime stride seldom falls in step with a period in the rows, such as that of the gaps.
        stride = _prime_up_to(stride)
        picked = slice(stride // 2, None, stride)
        weights = None if rows.weights is None else rows.weights[..., picked]
        sample = Rows(
            rows.X[..., picked, :], rows.Y[..., picked, :], weights, rows.dtype, rows.drop
        )
        return means(*self.with_other_devices(add_up, first_moments(*sample.counted())))

    def gradient(self, solved: Solved) -> newton.Gradient:
        n, block = self.rows.X.shape[-2], sizes.GRADIENT_ROWS
        # A block's result should be no larger than its rows.
        block = n if n <= 2 * block else max(block, min(self.features, self.targets))
        return self.merged(newton.gradient, add_up, newton.Line.of(solved), block=block)

    def survey(self) -> Scaling:
        """Find the units of each problem, and whether its data are valid."""
        scaling = Scaling.of_extremes(found := self.extremes(), self.spec)
        return scaling.about(self.scaled_means(scaling), found) if self.spec.intercept else scaling

    def extremes(self) -> Extremes:
        spec = self.spec
        of_rows = functools.partial(Extremes.of, signed=spec.intercept, likelihood=spec.likelihood)
        return self.merged(of_rows, Extremes.merged, block=sizes.SURVEY_ROWS)

    def scaled_means(self, scaling: Scaling) -> Origin:
        totals = self.merged(
            lambda rows, s: first_moments(*s.centred(rows)),
            add_up,
            scaling,
            block=sizes.SURVEY_ROWS,
        )
        return means(*totals)

    def triangle(self) -> tuple[Array, Scaling]:
        """What `qr.solve_triangle` takes."""
        scaling, columns = self.survey(), self.spec.intercept + self.features + self.targets
        block = max(sizes.LEAF_ROWS, sizes.LEAF_ASPECT * columns)
        return self.merged(qr.leaf, qr.merge_triangles, scaling, block=block), scaling

    def exact_gradient(self, scaling: Scaling, coef: Doubled, intercept: Doubled) -> ExactGradient:
        constants = scaling, coef, intercept
        return self.merged(
            ExactGradient.of, ExactGradient.merged, *constants, block=sizes.DOUBLED_ROWS
        )

    # Tiles

    def problem_bytes(self, work: Work | None = None) -> int:
        """The size of one problem's data, with what a step keeps beside them."""
        (n, p), k = self.rows.X.shape[-2:], self.targets
        if work is None or not work.sums_only:
            numbers = n * (p + k + (work.columns if work else 0))
            return (numbers + self._workspace * self.spec.has_edges) * self.rows.dtype.itemsize
        columns = (1 if self._is_tabulated else p) + k
        if self._has_one_design:
            columns = k if math.prod(self.rows.batch) > 1 else 0
        return (n * columns + self._workspace) * self.rows.dtype.itemsize

    @property
    def _has_one_design(self) -> bool:
        """Whether problems that differ in their faces have one Gram matrix to sum all the same."""
        return self.spec.has_edges and math.prod(self.rows.design_batch) == 1

    @property
    def _workspace(self) -> int:
        n, p = self.rows_in_all, self.features
        if self.spec.has_edges:
            side = min(n, p) if self.spec.ridge is None or self.is_wide else p
            return sizes.WORKSPACE_MATRICES * (side + 1) * (p + 1)
        side = n if self.is_wide else p
        return sizes.WORKSPACE_MATRICES * (side + 1) * (side + self.targets)

    def room(self, tile_bytes: int) -> int:
        """The bytes of a tile. For a search they repay its many steps, and summing a shared X."""
        if not self.spec.has_edges:
            return tile_bytes
        shared = self.rows.X.size * self.rows.dtype.itemsize * self._has_one_design
        return max(tile_bytes * tuning(self.rows.X).searched_tiles, shared)

    def tiles_of_paths(self) -> float:
        """How many tiles a first rung fills, if the problems on each path share their rows."""
        numbers = self.rows.X.size + self.rows.Y.size + math.prod(self.batch) * self._workspace
        return numbers * self.rows.dtype.itemsize / self.room(tuning(self.rows.X).tile_bytes)

    @property
    def has_paths(self) -> bool:
        """Whether each of several tables is searched under several options, as for many lassos."""
        return self.spec.has_edges and 1 < math.prod(self.rows.batch) < math.prod(self.batch)

    def _is_one_tile_of_paths(self, work: Work) -> bool:
        return work.sums_only and self.has_paths and self.tiles_of_paths() <= 1

    def tile_size(self, work: Work) -> int:
        """Inside a trace. Touching fresh memory costs more than arithmetic, so tiles are small."""
        X, Y, count = self.rows.X, self.rows.Y, math.prod(self.batch)
        tile_bytes = self.room(device_tuning().tile_bytes)
        if self._is_one_tile_of_paths(work):
            return count
        if self.spec.has_edges:
            return tile_bytes // self.problem_bytes(work)
        # A copy of one of a few tall problems would be large, and the passes cut their rows anyway.
        is_tall = self.rows_in_all > sizes.SLABBED_TILES * tuning(X).product_rows
        if is_tall and count <= sizes.SLABBED_TILES and not work.copies:
            return count
        as_given = self.is_plain or gram.is_fused(X, Y)
        is_copied = not as_given or X.shape[-2] > gram.block_rows(X, Y)
        if not work.sums_only or self._is_tabulated or self.is_wide or is_copied:
            return tile_bytes // self.problem_bytes(work)
        fitting = tile_bytes // (self._workspace * self.rows.dtype.itemsize)
        if gram.is_one_pass(X, Y, self.spec.intercept):
            return fitting
        # Cutting tiles copies X, which is worth avoiding if the whole workspace is small.
        if count <= fitting * (sizes.UNTILED_TILES if gram.is_fused(X, Y) else 1):
            return count
        return tile_bytes // self.problem_bytes(work)

    def part(self, selection: Selection) -> Self:
        return pick(self, self.batch, selection)

    def repairs(self, flags: Array) -> Self:
        return self

    def saving(self) -> float:
        """NumPy rows that are one tall problem, or have many columns, are left to BLAS."""
        if self.spec.sides is not None:
            return 0
        count, each = math.prod(self.batch), self.problem_bytes()
        is_tall = count == 1 or 2 * each > sizes.CPU.tile_bytes
        has_many_targets = self.targets >= max(self.rows_in_all, sizes.UNROLLED_BATCH)
        if self._is_tabulated:
            each = self.rows_in_all * self.targets * self.rows.dtype.itemsize
        if self.in_place:
            is_broad = min(self.rows_in_all, self.features) > sizes.COMPILED_JAX_COLUMNS
            return 0 if is_broad else count * each * sizes.JAX_WEIGHT
        if self.features > sizes.COMPILED_COLUMNS or (is_tall and not has_many_targets):
            return 0
        return count * each

    def is_one_tile(self, work: Work) -> bool:
        count = math.prod(self.batch)
        if count == 1 or self._is_one_tile_of_paths(work):
            return True
        return count * self.problem_bytes(work) <= self.room(work.tile_bytes(sizes.CPU))

    def pieces(self, chosen: np.ndarray | None, work: Work, large: bool) -> Iterator[Piece]:
        count, most = (
            math.prod(self.batch),
            self.room(work.tile_bytes(sizes.CPU)) // self.problem_bytes(work),
        )
        most = min(most, power_of_two(count))
        some = count if chosen is None or len(chosen) == count else chosen
        tiles = compiled_tuning().tiles_per_call if large else 1
        for tile in cut(some, most, work, large=large, tiles=tiles):
            yield Piece(*tile, functools.partial(self._load, tile.picked, tile.compiles))

    def _load(self, picked: Selection, compiles: bool, buffers: Buffers) -> Self:
        tile = self.part(picked)
        if not compiles:
            return tile.replace(in_place=False)
        rows, n = tile.rows, self.rows_in_all
        # The cost of a wide problem goes by the cube of its rows.
        is_exact = self.in_place or n < self.features or self.is_wide
        height = n if is_exact else padded_rows(n, sizes.DENSE_ROW_STEPS)
        if height > n and rows.weights is None and self.spec.keep > Keep.COEF:
            rows = rows.replace(weights=np.ones((1, n), rows.dtype))
        staged = {
            name: buffers.fill(name, a, height, a.dtype if name == "clusters" else rows.dtype)
            for name in ("X", "Y", "weights", "clusters")
            if (a := getattr(rows, name)) is not None
        }
        return tile.replace(rows=rows.replace(**staged), in_place=True)


@functools.lru_cache
def _prime_up_to(n: int) -> int:
    """The largest prime that is at most n; 1 for 1."""
    return next(m for m in range(n, 0, -1) if all(m % d for d in range(2, math.isqrt(m) + 1)))
