"""A formula's fixed effects and instruments, as the options of a panel fit."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .formula import Columns, Expansion
from .formula_parts import Parts
from .numbering import number
from .parsing import terms_of
from .side_conditions import SideOptions
from .width import Limit


def check_options(parts: Parts, options: Collection[str], *, is_split: bool) -> None:
    """Refuse what does not go with a panel. `is_split` if there are groups or windows."""
    if parts.is_panel and (is_split or "absorb" in options):
        raise ValueError("a formula with '|' or '[d ~ z]' takes no by, window, halflife or absorb")
    if is_split and (refused := {"absorb", "controls", "counts"}.intersection(options)):
        raise ValueError(f"by, window and halflife take no {' or '.join(sorted(refused))}")
    refused = {"ridge", *SideOptions._fields}.intersection(options)
    if parts.first_stage is not None and refused:
        raise ValueError(f"a formula with instruments takes no {' or '.join(sorted(refused))}")


class PanelTerms(NamedTuple):
    parts: Parts
    endogenous: Collection[str]  # terms, like the instruments
    instruments: Collection[str]
    columns: set[str]  # that those and the factors use, and that a dot so leaves out

    @classmethod
    def of(cls, parts: Parts, limit: Limit) -> PanelTerms | None:
        if not parts.is_panel:
            return None
        (endogenous, in_endogenous), (instruments, in_instruments) = (
            terms_of(side, limit) if side else (set(), set())
            for side in (parts.endogenous, parts.instruments)
        )
        used = set().union(*parts.factors.values(), in_endogenous, in_instruments)
        return cls(parts, endogenous, instruments, used)

    def read(
        self,
        expand: Callable[[str], Expansion],
        columns: Columns,
        expansion: Expansion,
        X: np.ndarray,
        wanted: np.ndarray,
    ) -> tuple[Expansion, np.ndarray, dict[str, Any]]:
        """The `expansion` and its X, learnt from the `wanted` rows, put right; and the options.

        A level gets a column only if it has a row that counts, in both stages.
        """
        parts, has_levels = self.parts, bool(expansion.state().levels)
        absorb = {
            name: {own: columns.source.native(own) for own in each}
            for name, each in parts.factors.items()
        }
        options: dict[str, Any] = {"absorb": absorb or None}
        counted = complete = wanted & ~np.isnan(X).any(-1)
        for factor in absorb.values() if has_levels else ():
            for name, labels in factor.items():
                counted = counted & (number(name, labels).codes >= 0)
        if parts.first_stage is not None:
            Z = (first := expand(parts.first_stage)).learn(columns, counted)
            options["instruments"] = Z[:, list(_positions(first.terms, self.instruments))]
            counted = counted & ~np.isnan(Z).any(-1)
        if has_levels and (complete & ~counted).any():
            X = (expansion := expand(parts.regression)).learn(columns, counted)
        if parts.first_stage is not None:
            options["endogenous"] = _positions(expansion.terms, self.endogenous)
        return expansion, X, options


def _positions(terms: Mapping[str, Sequence[str]], chosen: Collection[str]) -> tuple[int, ...]:
    """Where the features of the `chosen` terms lie among those of all."""
    owners = [term for term, features in terms.items() for _ in features]
    return tuple(j for j, term in enumerate(owners) if term in chosen)
