"""How many columns a formula may expand to, checked before they are built."""

import dataclasses

# By default terms may expand to this many columns, and on long frames to this many numbers (2 GiB).
MAX_COLUMNS, MAX_NUMBERS = 2000, 2**28
# However long the frame, this many columns are a model and not a mistake.
SURELY_INTENDED = 64


@dataclasses.dataclass(frozen=True)
class Limit:
    """Counts the columns of categories, splines and interactions. A frame's own are free."""

    columns: int
    rows: int

    @classmethod
    def of(cls, max_columns: int | None, rows: int) -> Limit:
        default = min(MAX_COLUMNS, max(SURELY_INTENDED, MAX_NUMBERS // max(rows, 1)))
        return cls(default if max_columns is None else int(max_columns), rows)

    def check(self, widths: dict[str, int], cure: str = "Use fewer, or") -> None:
        """`widths` go by the name of a term."""
        if (total := sum(widths.values())) <= self.columns:
            return
        widest = max(widths, key=widths.__getitem__)
        others = f", and all such terms to {total}," if len(widths) > 1 else ""
        raise ValueError(
            f"the term {widest} would expand to {widths[widest]} columns{others} on {self.rows} "
            f"rows; the limit is {self.columns}. {cure} raise max_columns."
        )
