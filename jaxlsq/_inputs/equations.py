"""Linear equations among named coefficients, such as `"a + 2*b = 1"`. No text is ever run."""

import re
from collections.abc import Sequence
lazy import ast

import numpy as np

from .messages import listing

_NUMBER = re.compile(r"[\d.]+(e[+-]?\d+)?", re.IGNORECASE)
_SLOT = "_jaxlsq_"


def read_equations(
    argument: str, texts: Sequence[str], names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """A `[m, p]` and b `[m]`. A text may hold several, as in `"a = b = 0, c = 1"`."""
    rows = []
    for text in texts:
        try:
            rows += _rows(_parsed(text, names), names)
        except (SyntaxError, RecursionError, _Unreadable) as error:
            reason = error if isinstance(error, _Unreadable) else "it is not an equation"
            raise ValueError(f"{argument} cannot be read at {text!r}: {reason}") from None
    forms = np.array(rows).reshape(len(rows), len(names) + 1)
    return forms[:, :-1], 0 - forms[:, -1]


def position(name: str, names: Sequence[str]) -> int:
    """Where the one coefficient of this name lies."""
    if (count := names.count(name)) != 1:
        raise _Unreadable(_no_such(name, names) if count == 0 else _several(name))
    return names.index(name)


class _Unreadable(ValueError):
    pass


def _no_such(name: str, names: Sequence[str]) -> str:
    return f"no coefficient is named {name!r}; they are {listing(names)}"


def _several(name: str) -> str:
    return f"several coefficients are named {name!r}; rename the column"


def _parsed(text: str, names: Sequence[str]) -> ast.expr:
    """Names need not be Python's, so each is first replaced by one that holds its position."""
    plain = [name for name in names if name and not _NUMBER.fullmatch(name)]
    # The longest come first, so that `a:b` is not read as `a`.
    choices = ["`[^`]*`", *map(re.escape, sorted(plain, key=len, reverse=True))]
    pattern = rf"(?<![\w.])(?:{'|'.join(choices)})(?![\w.:\[(])"

    def slot(match: re.Match[str]) -> str:
        name = match[0] if match[0] in names else match[0][1:-1]
        return f"{_SLOT}{position(name, names)}"

    source = re.sub(r"(?<![<>=!])==?", "==", re.sub(pattern, slot, text))
    if "#" in source:  # Python would take all that follows for a comment.
        raise SyntaxError
    return ast.parse(" ".join(source.split()), mode="eval").body


def _rows(node: ast.expr, names: Sequence[str]) -> list[np.ndarray]:
    """Each equation as a form `[p + 1]` that is zero, with its constant last."""
    if isinstance(node, ast.Tuple):
        return [row for part in node.elts for row in _rows(part, names)]
    if not isinstance(node, ast.Compare):
        raise _Unreadable("it has no '='")
    if not all(isinstance(sign, ast.Eq) for sign in node.ops):
        raise _Unreadable("only equations are allowed; for limits on coefficients, use bounds")
    forms = [_form(side, names) for side in (node.left, *node.comparators)]
    return list(map(np.subtract, forms[:-1], forms[1:], strict=True))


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
            written = re.sub(rf"{_SLOT}(\d+)", lambda m: names[int(m[1])], ast.unparse(node))
            raise _Unreadable(_no_such(written, names))
    return total


def _product(left: np.ndarray, right: np.ndarray, divides: bool) -> np.ndarray:
    if right[:-1].any() and (divides or left[:-1].any()):
        raise _Unreadable("it is not linear in the coefficients")
    if divides and right[-1] == 0:
        raise _Unreadable("it divides by zero")
    if divides:
        return left / right[-1]
    return left[-1] * right if right[:-1].any() else left * right[-1]
