"""From the text of a formula to its terms.

formulaic parses. It is shown only plain names, since it confuses a column named 1 with the
intercept, and its operators are checked, since it lets `x**2` mean x and builds any power.
"""
# mypy: disable-error-code="import-untyped"

import collections
import copy
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver, types

from .expressions import (
    Factor,
    Term,
    needs_backticks,
    read_expression,
    replace_quoted,
    term_name,
    variable_factors,
)
from .formula_parts import two_sides
from .messages import listing, warn_caller
from .width import Limit

# A product of two sums holds each of its terms about twice at most, until they are merged.
REPEATS = 2


class Parsed(NamedTuple):
    targets: list[Factor]
    terms: list[Term]
    right_side: str  # as it was written


class _Aliases:
    """Plain names for those that formulaic or Python could misread."""

    def __init__(self, formula: str) -> None:
        self.prefix = "_column"
        while self.prefix in formula:
            self.prefix += "_"
        self.numbers: dict[str, int] = {}
        self.names: list[str] = []

    def hide(self, name: str) -> str:
        if not needs_backticks(name) and not name.startswith(self.prefix) and name != "in":
            return name
        if name not in self.numbers:
            self.numbers[name] = len(self.names)
            self.names.append(name)
        return f"{self.prefix}{self.numbers[name]}_"

    def reveal(self, text: str, quote: str = "`") -> str:
        def original(match: re.Match[str]) -> str:
            return quote + self.names[int(match[1])] + quote

        return re.sub(rf"{self.prefix}(\d+)_", original, text)

    def factor(self, factor: Any) -> Factor:
        how = factor.eval_method.value
        return Factor(self.reveal(factor.expr, "`" if how == "python" else ""), how)

    def show(self, terms: Collection[Any]) -> str:
        shown = [self.reveal(":".join(f.expr for f in term.factors)) for term in terms]
        return shown[0] if len(shown) == 1 else f"({listing(shown, 3).replace(', ', ' + ')})"


class _Operators(DefaultOperatorResolver):
    """formulaic's operators, less the uses in which a term would vanish or be absurdly large."""

    def __init__(
        self, aliases: _Aliases, free: Sequence[str], left_out: Collection[str], limit: Limit
    ) -> None:
        super().__init__()
        self.aliases, self.free, self.left_out, self.limit = aliases, free, left_out, limit

    @property
    def operators(self) -> list[Any]:
        own: dict[str, Callable[..., Any]] = {
            "**": self._power,
            "^": self._power,
            "*": self._product,
            ":": self._product,
            "-": self._difference,
            ".": self._rest,
        }
        return [
            _with_rule(op, own[op.symbol]) if op.symbol in own else op for op in super().operators
        ]

    def _rest(self, _: Any) -> Any:
        names = (self.aliases.hide(name) for name in self.free)
        return types.OrderedSet(types.Term([types.Factor(n, eval_method="lookup")]) for n in names)

    def _difference(self, default: Any, *sides: Any) -> Any:
        present = sides[0] if len(sides) == 2 else ()
        for term in sides[-1]:
            name = term_name(tuple(map(self.aliases.factor, term.factors)))
            if term.degree and term not in present and name not in self.left_out:
                warn_caller(
                    f"'- {name}' has no effect, because the formula has no such term to remove. "
                    f"To subtract, write I(... - {self.aliases.show([term])}).",
                    RuntimeWarning,
                )
        return default(*sides)

    def _product(self, default: Any, left: Any, right: Any) -> Any:
        if len(left) == 1 and list(left) == list(right) and next(iter(left)).degree:
            raise self._vanishes(left, "2")
        if (count := len(left) * len(right)) > REPEATS * self.limit.columns:
            self.limit.check({f"{self.aliases.show(left)}:{self.aliases.show(right)}": count})
        return default(left, right)

    def _power(self, _: Any, base: Any, exponent: Any) -> Any:
        text = self.aliases.show(exponent)
        if not text.isdecimal() or (len(base) == 1 and text != "1"):
            raise self._vanishes(base, text)
        order = min(int(text), len(base))
        # Beyond this order the count is past any limit, and takes long to work out.
        count = sum(math.comb(len(base), k) for k in range(2, min(order, 32) + 1))
        self.limit.check({f"{self.aliases.show(base)}**{text}": count})
        terms = base
        for _ in range(order - 1):
            terms = types.OrderedSet(earlier * term for earlier in terms for term in base)
        return terms

    def _vanishes(self, base: Any, exponent: str) -> ValueError:
        shown = self.aliases.show(base)
        return ValueError(
            f"in a formula, powers and products make interactions of different terms, so they "
            f"cannot raise {shown} to a power; write I({shown}**{exponent})"
        )


def _with_rule(operator: Any, rule: Callable[..., Any]) -> Any:
    """`operator`, with `rule(its own rule, *operands)` in place of its own rule."""
    changed = copy.copy(operator)
    changed.to_terms = lambda *operands, context=None: rule(operator.to_terms, *operands)
    return changed


def parse(
    formula: str,
    names: Sequence[str],
    targets: Sequence[str] | None,
    reserved: Collection[str],
    limit: Limit,
) -> Parsed:
    """The formula's `.` is all the `names` but those in its targets and the `reserved` ones."""
    aliases = _Aliases(formula)
    plain = replace_quoted(formula, aliases.hide).strip()

    def sides(text: str, free: Sequence[str], left_out: Collection[str]) -> tuple[Any, Any]:
        parser = DefaultFormulaParser(_Operators(aliases, free, left_out, limit))
        try:
            parsed = formulaic.Formula(text, _parser=parser)
        except (FormulaicError, SyntaxError) as error:
            reason = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # Colours are noise in a log.
            raise ValueError(f"cannot parse the formula: {aliases.reveal(reason)}") from None
        found = getattr(parsed, "lhs", []), getattr(parsed, "rhs", parsed)
        if not all(isinstance(side, formulaic.SimpleFormula | list) for side in found):
            raise ValueError(f"a formula in several parts is not supported, got {formula!r}")
        return found

    # The left side comes first, because it decides what the dot stands for.
    left_text, right_text = two_sides(plain)
    left = sides(f"{left_text} ~ 1", (), ())[0] if left_text.strip() else []
    if any(len(term.factors) != 1 or not term.degree for term in left):
        raise ValueError(f"each target must be one column or expression, got {formula!r}")
    if bool(left) == bool(targets):
        raise ValueError(
            "name the targets on the left of the formula, as in 'y ~ x', or else in targets=, "
            f"as in ols('~ x', frame, targets=['y']); got {formula!r} and targets={targets!r}"
        )
    factors = [aliases.factor(term.factors[0]) for term in left]
    factors = factors or [Factor(name, "lookup") for name in dict.fromkeys(targets or ())]
    left_out = set(reserved).union(*map(_variables, factors))
    right = sides(f"~ {right_text}", [name for name in names if name not in left_out], left_out)[1]
    terms = [tuple(map(aliases.factor, term.factors)) for term in right]
    return Parsed(*_told_apart(factors, terms), " ".join(two_sides(formula)[1].split()))


def terms_of(text: str, limit: Limit) -> tuple[set[str], set[str]]:
    """The names of the terms in part of a right side, and those in them that could be columns."""
    terms = [
        term for term in parse(f"~ {text}", (), [""], (), limit).terms if variable_factors(term)
    ]
    factors = (factor for term in terms for factor in variable_factors(term))
    return set(map(term_name, terms)), set[str]().union(*map(_variables, factors))


def _variables(factor: Factor) -> set[str]:
    """The names in a factor that could be columns."""
    if factor.how != "python":
        return {factor.text}
    expression = read_expression(factor.text)
    by_text = re.findall(r"\bQ\('([^']*)'\)", factor.text)
    return expression.names() - expression.called() | set(by_text)


def _told_apart(targets: list[Factor], terms: list[Term]) -> tuple[list[Factor], list[Term]]:
    """Keep the backticks of a column whose name is also that of something else in the fit."""
    factors = {*targets, *(factor for term in terms for factor in variable_factors(term))}
    uses = collections.Counter(factor.text for factor in factors)
    uses.update(term_name(term) for term in terms if len(term) > 1)
    uses["Intercept"] += any(not variable_factors(term) for term in terms)

    def shown(factor: Factor) -> Factor:
        is_shared = factor.how == "lookup" and uses[factor.text] > 1
        return Factor(f"`{factor.text}`", "python") if is_shared else factor

    return list(map(shown, targets)), [tuple(map(shown, term)) for term in terms]
