"""Linear forms in named coefficients, such as `"a - b"` or `"a + 2*b = 1"`. No text is ever run."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
lazy import ast

import numpy as np

from .messages import listing

_NUMBER = re.compile(r"[\d.]+(e[+-]?\d+)?", re.IGNORECASE)
_SLOT = "_jaxlsq_"


class Form(NamedTuple):
    """An expression, or the left side of an equation less its right."""

    text: str
    row: np.ndarray  # [p + 1]: the weight of each coefficient, then the constant
    is_equation: bool


def read_equations(
    argument: str, texts: Sequence[str], names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """A `[m, p]` and b `[m]`. A text may hold several, as in `"a = b = 0, c = 1"`."""
    rows = []
    for text in texts:
        forms = _read(argument, text, names, "an equation")
        if not all(form.is_equation for form in forms):
            raise _refusal(argument, text, "it has no '='")
        rows += [form.row for form in forms]
    matrix = np.array(rows).reshape(len(rows), len(names) + 1)
    return matrix[:, :-1], 0 - matrix[:, -1]


def read_forms(argument: str, text: str, names: Sequence[str]) -> list[Form]:
    """The expressions and equations in `text`. Each must involve a coefficient."""
    forms = _read(argument, text, names, "a linear expression or equation")
    if not forms or not all(form.row[:-1].any() for form in forms):
        has_numbers = any(map(_NUMBER.fullmatch, names))
        hint = "; put a name that is a number between backticks" if has_numbers else ""
        raise _refusal(argument, text, f"it needs a coefficient that does not cancel{hint}")
    if not all(np.isfinite(form.row).all() for form in forms):
        raise _refusal(argument, text, "a number in it is too large")
    return forms


def position(name: str, names: Sequence[str]) -> int:
    """Where the one coefficient of this name lies."""
    if (count := names.count(name)) != 1:
        raise _Unreadable(_no_such(name, names) if count == 0 else _several(name))
    return names.index(name)


class _Unreadable(ValueError):
    pass


def _refusal(argument: str, text: str, reason: object) -> ValueError:
    return ValueError(f"{argument} cannot be read at {text!r}: {reason}")


def _no_such(name: str, names: Sequence[str]) -> str:
    return f"no coefficient is named {name!r}; they are {listing(names)}"


def _several(name: str) -> str:
    return f"several coefficients are named {name!r}; rename the column"


def _read(argument: str, text: str, names: Sequence[str], expected: str) -> list[Form]:
    try:
        source = _with_slots(text, names)
        with np.errstate(all="ignore"):
            return list(_forms(ast.parse(source, mode="eval").body, source, names))
    except _Unreadable as error:
        raise _refusal(argument, text, error) from None
    except OverflowError:
        raise _refusal(argument, text, "a number in it is too large") from None
    except SyntaxError, RecursionError, MemoryError:  # The last two are from deep nesting.
        raise _refusal(argument, text, f"it is not {expected}") from None


def _with_slots(text: str, names: Sequence[str]) -> str:
    """Names need not be Python's, so each is first replaced by one that holds its position."""
    plain = [name for name in names if name and not _NUMBER.fullmatch(name)]
    # The longest come first, so that `a:b` is not read as `a`.
    choices = ["`[^`]*`", *map(re.escape, sorted(plain, key=len, reverse=True))]
    pattern = rf"(?<![\w.])(?:{'|'.join(choices)})(?![\w.:\[(])"

    def slot(match: re.Match[str]) -> str:
        name = match[0] if match[0] in names else match[0][1:-1]
        return f"{_SLOT}{position(name, names)}"

    source = re.sub(r"(?<![<>=!])==?", "==", re.sub(pattern, slot, text))
    # Python would take all that follows a "#" for a comment.
    if "#" in source or _SLOT in text:
        raise SyntaxError
    return " ".join(source.split())


def _with_names(source: str, names: Sequence[str]) -> str:
    return re.sub(rf"{_SLOT}(\d+)", lambda match: names[int(match[1])], source)


def _forms(node: ast.expr, source: str, names: Sequence[str]) -> Iterator[Form]:
    def written(*sides: ast.expr) -> str:
        parts = (ast.get_source_segment(source, side) or "" for side in sides)
        return _with_names(" = ".join(parts), names)

    if isinstance(node, ast.Tuple):
        for part in node.elts:
            yield from _forms(part, source, names)
    elif not isinstance(node, ast.Compare):
        yield Form(written(node), _form(node, names), is_equation=False)
    elif all(isinstance(sign, ast.Eq) for sign in node.ops):
        for left, right in itertools.pairwise([node.left, *node.comparators]):
            row = _form(left, names) - _form(right, names)
            yield Form(written(left, right), row, is_equation=True)
    else:
        raise _Unreadable("only equations are allowed; for limits on coefficients, use bounds")


def _form(node: ast.expr, names: Sequence[str]) -> np.ndarray:
    total = np.zeros(len(names) + 1)
    # A sum leans to the left, and may have more terms than Python would recurse through.
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        total += _form(node.right, names) * (1 if isinstance(node.op, ast.Add) else -1)
        node = node.left
    match node:
        case ast.Name(name) if name.removeprefix(_SLOT).isdigit():
            total[int(name.removeprefix(_SLOT))] += 1
        case ast.Constant(int() | float() as value):
            total[-1] += value
        case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, operand):
            total += _form(operand, names) * (1 if isinstance(sign, ast.UAdd) else -1)
        case ast.BinOp(left, ast.Mult() | ast.Div() as operation, right):
            total += _product(
                _form(left, names), _form(right, names), isinstance(operation, ast.Div)
            )
        case _:
            total[_respaced(_with_names(ast.unparse(node), names), names)] += 1
    return total


def _respaced(written: str, names: Sequence[str]) -> int:
    """The position of a name such as `I(x ** 2)`, whose spaces a formula chose and not its user."""
    alike = [name for name in names if name.replace(" ", "") == written.replace(" ", "")]
    return position(alike[0] if len(alike) == 1 and "(" in written else written, names)


def _product(left: np.ndarray, right: np.ndarray, divides: bool) -> np.ndarray:
    if right[:-1].any() and (divides or left[:-1].any()):
        raise _Unreadable("it is not linear in the coefficients")
    if divides and right[-1] == 0:
        raise _Unreadable("it divides by zero")
    if divides:
        return left / right[-1]
    return left[-1] * right if right[:-1].any() else left * right[-1]
