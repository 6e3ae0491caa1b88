"""Split `y ~ x + [d ~ z] | firm + year` into plain formulas and the names of its factors."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .expressions import QUOTED

_COLUMN = re.compile(r"(?:C\(\s*(?P<inner>.*?)\s*\)|(?P<plain>.*))", re.DOTALL)


class Parts(NamedTuple):
    regression: str  # with the endogenous terms, and without the brackets
    right_side: str  # as it was written
    factors: dict[str, tuple[str, ...]]  # the columns of each
    # With instruments: the same with those in place of the endogenous terms; then each part.
    first_stage: str | None = None
    endogenous: str = ""
    instruments: str = ""

    @property
    def is_panel(self) -> bool:
        return bool(self.factors) or self.first_stage is not None


def split_formula(formula: Any) -> Parts:
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'y ~ a + b', got {type(formula).__name__}")
    right_side = " ".join(two_sides(formula)[1].split())
    main, *effects = _split(formula, "|")
    if len(effects) > 1 or (effects and "~" in QUOTED.sub("", effects[0])):
        raise ValueError(
            f"a formula has one '|', before its fixed effects; write instruments as in "
            f"'y ~ x + [d ~ z] | firm', got {formula!r}"
        )
    terms = _split(effects[0], "+") if effects else []
    columns = [tuple(map(_column, _split(term, ":^"))) for term in terms]
    factors = {":".join(own): own for own in columns}

    brackets = [(a, b) for a, b in _brackets(main) if two_sides(main[a + 1 : b])[0].strip()]
    if not brackets:
        return Parts(main, right_side, factors)
    (start, stop), before = brackets[0], main[: brackets[0][0]].rstrip()
    after = main[stop + 1 :].lstrip()
    if len(brackets) > 1 or before[-1:] not in "~+" or after[:1] not in "+-":
        raise ValueError(
            "add all endogenous terms and instruments as one term, as in "
            f"'y ~ x + [d1 + d2 ~ z1 + z2]'; got {formula!r}"
        )
    endogenous, instruments = two_sides(main[start + 1 : stop])
    # They go last, so that with no intercept an exogenous category holds the constant in both.
    others = f"{before.removesuffix('+')} {after}"
    regression, first = (f"{others} + ({side})" for side in (endogenous, instruments))
    return Parts(regression, right_side, factors, first, endogenous, instruments)


def two_sides(formula: str) -> tuple[str, str]:
    """The two sides of the tilde that lies outside all quotes and brackets."""
    left, *right = _split(formula, "~")
    return (left, "~".join(right)) if right else ("", formula)


def _outside(text: str) -> Iterator[tuple[int, str]]:
    """With its position, each letter that is in no quotes or brackets, or is an outer bracket."""
    depth = 0
    for at, letter in enumerate(QUOTED.sub(lambda match: " " * len(match[0]), text)):
        depth -= letter in ")]}"
        if not depth:
            yield at, letter
        depth += letter in "([{"


def _split(text: str, signs: str) -> list[str]:
    cuts = [at for at, letter in _outside(text) if letter in signs]
    return [text[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]


def _brackets(text: str) -> Iterator[tuple[int, int]]:
    opens, closes = ([at for at, letter in _outside(text) if letter == sign] for sign in "[]")
    return zip(opens, closes, strict=False)


def _column(text: str) -> str:
    found = _COLUMN.fullmatch(text.strip())
    assert found is not None
    name = found["inner"] or found["plain"]
    if quoted := re.fullmatch("`([^`]*)`", name):
        return quoted[1]
    if not re.fullmatch(r"[\w.]+", name):
        raise ValueError(
            f"after '|' come names of columns, joined by '+', or by ':' for an interaction; got "
            f"{text.strip()!r}"
        )
    return name
