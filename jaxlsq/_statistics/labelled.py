"""Sandwiches whose rows have labels, of clusters or of times, as the codes in `Rows.clusters`.

Each says what is summed for every code, and makes its meat from those sums alone. The sums are
`[..., bound, c]` for each column of codes in `summed`: first the code's size, then its q scores.
"""

import dataclasses
from collections.abc import Sequence

from .._kernels.arrays import Array, namespace, nonzero, only
from .._kernels.levels import level_minima
from .._kernels.loops import fold
from .._kernels.products import dot
from .._stages.rows import Rows
from .._stages.solved import Solved
from . import jackknife
from .scores import Overall, Whitened


@dataclasses.dataclass(frozen=True, kw_only=True)
class Labelled:
    """One column of labels has one of codes. Two have a third, for their pairs in sorted order."""

    ways: int
    correction: bool
    decays: bool = False  # if so, labels count by their weight, as rows do

    @property
    def summed(self) -> tuple[int, ...]:
        return (0,) if self.ways == 1 else (0, 1, 2)

    def width(self, q: int) -> int:
        """How many `columns` there are."""
        return 1 + q

    def columns(self, rows: Whitened) -> list[Array]:
        """Blocks `[..., c, n]` of what is summed."""
        sizes = rows.w if self.decays else (rows.w != 0).astype(rows.w.dtype)
        return [sizes[..., None, :], rows.scores().mT]

    def meat(
        self, sums: Sequence[Array], overall: Overall, rows: Rows, solved: Solved
    ) -> tuple[Array, Array | None]:
        """The meat, and the degrees of freedom of tests if those are not the residual ones."""
        raise NotImplementedError

    def _count(self, sums: Array) -> Array:
        """How many labels have a row that counts, or under decay how many they are worth."""
        sizes = sums[..., 0]
        if not self.decays:
            return (sizes > 0).sum(-1).astype(sums.dtype)
        return sizes.sum(-1) ** 2 / nonzero(dot(sizes, sizes))


class Clustered(Labelled):
    """A `Cluster`. The meat of two ways is that of each, less that of their pairs."""

    def __str__(self) -> str:
        return "clustered" if self.ways == 1 else "two-way clustered"

    def meat(
        self, sums: Sequence[Array], overall: Overall, rows: Rows, solved: Solved
    ) -> tuple[Array, Array]:
        return self._combined(sums, [overall.squares(way[..., 1:]) for way in sums], overall)

    def _factor(self, G: Array, overall: Overall) -> Array:
        return G / nonzero(G - 1) * (overall.nobs - 1) / overall.df

    def _combined(
        self, sums: Sequence[Array], meats: Sequence[Array], overall: Overall
    ) -> tuple[Array, Array]:
        counts = list(map(self._count, sums))
        if self.correction:
            factors = (self._factor(G, overall)[..., None, None] for G in counts)
            meats = [meat * factor for meat, factor in zip(meats, factors, strict=True)]
        if self.ways == 1:
            return meats[0], counts[0] - 1
        return meats[0] + meats[1] - meats[2], namespace(*counts).minimum(*counts[:2]) - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Jackknifed(Clustered):
    """A `Cluster` with `jackknife=True`. What the refits leave undetermined is NaN in its meat."""

    unreported: int = 0  # how many of the last parameters stand for absorbed terms
    instruments: int = 0  # and how many after those are only instruments

    def __str__(self) -> str:
        return f"{super().__str__()} by the jackknife"

    def width(self, q: int) -> int:
        return super().width(q) + q * (q + 1) // 2

    def columns(self, rows: Whitened) -> list[Array]:
        return [*super().columns(rows), jackknife.products(rows)]

    def meat(
        self, sums: Sequence[Array], overall: Overall, rows: Rows, solved: Solved
    ) -> tuple[Array, Array]:
        refits, end = jackknife.Refits.of(solved), 1 + overall.directions.shape[-1]
        found = [
            refits.squares(
                way[..., 1:end], way[..., end:], overall, self.unreported, self.instruments
            )
            for way in sums
        ]
        meat, df = self._combined(sums, [squares for squares, _ in found], overall)
        for _, is_lost in found:
            meat = only(~is_lost, meat)
        return meat, df

    def _factor(self, G: Array, overall: Overall) -> Array:
        return (G - 1) / nonzero(G)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timed(Labelled):
    """A `HAC` with `time`, whose codes come after those of any groups.

    Differences of codes are lags, so each problem's must be the ranks of its own labels.
    """

    lags: int

    def __str__(self) -> str:
        name = "Driscoll-Kraay" if self.ways == 1 else "panel Newey-West"
        return f"{name} (lags={self.lags})"

    @property
    def summed(self) -> tuple[int, ...]:
        return (0,) if self.ways == 1 else (2,)

    def meat(
        self, sums: Sequence[Array], overall: Overall, rows: Rows, solved: Solved
    ) -> tuple[Array, Array | None]:
        scores, df = sums[0][..., 1:], None
        if self.ways == 1:
            meat = overall.bartlett_squares(scores, self.lags)
            df = namespace(scores).minimum(self._count(sums[0]) - 1, overall.df)
        else:
            # With U for `earlier`, the meat is SᵀS + SᵀU + UᵀS.
            earlier = self._earlier(scores.mT, rows).mT
            meat = overall.squares(scores + earlier) - overall.squares(earlier)
        return overall.corrected(meat) if self.correction else meat, df

    def _earlier(self, scores: Array, rows: Rows) -> Array:
        """`[..., q, pairs]`: the earlier scores of each pair's group, at Bartlett's weights.

        Pairs are sorted and distinct, so those within `lags` in time are within so many places.
        A grid of all groups by all times could be far larger than the data.
        """
        assert rows.clusters is not None
        xp, (_, times, pairs) = namespace(scores), rows.cluster_bounds
        group, time = (
            level_minima(rows.clusters[..., way], rows.clusters[..., 2], pairs)[..., None, :]
            for way in (0, 1)
        )

        def add(total: Array, places: Array) -> Array:
            lag = time - xp.roll(time, places, -1)
            weight = xp.maximum(1 - lag.astype(scores.dtype) / float(self.lags + 1), 0)
            is_related = (group == xp.roll(group, places, -1)) & (lag > 0)
            return total + only(is_related, weight, 0) * xp.roll(scores, places, -1)

        return fold(add, xp.zeros_like(scores), xp.arange(1, min(self.lags + 1, times, pairs)))
