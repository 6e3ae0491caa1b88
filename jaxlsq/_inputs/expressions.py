"""The text of a formula's factors, in which backticks quote any name that Python could not."""

import ast
import functools
import keyword
import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

# Python's quoted text, in which a backtick means nothing, or else a name in backticks.
QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""", re.DOTALL)


class Factor(NamedTuple):
    text: str
    how: str  # "lookup" for the name of a column, "python" for an expression, or "literal"


type Term = tuple[Factor, ...]


def variable_factors(term: Term) -> list[Factor]:
    return [factor for factor in term if factor.how != "literal"]


def term_name(term: Term) -> str:
    return ":".join(factor.text for factor in term)


def as_python_reads(name: str) -> str:
    """Python reads a name such as µg with the Greek letter in place of the micro sign."""
    return unicodedata.normalize("NFKC", name)


def needs_backticks(name: str) -> bool:
    return not name.isidentifier() or keyword.iskeyword(name) or as_python_reads(name) != name


def replace_quoted(text: str, replace: Callable[[str], str]) -> str:
    """`text` with `replace(name)` for each name in backticks."""
    return QUOTED.sub(lambda match: match[1] or f" {replace(match[2])} ", text)


class Expression(NamedTuple):
    """A factor that is Python. A plain name stands in its tree for each one in backticks."""

    tree: ast.expr
    quoted: dict[str, str]  # by the plain name

    def name_of(self, node: ast.Name) -> str:
        return self.quoted.get(node.id, node.id)

    def names(self, node: ast.AST | None = None) -> set[str]:
        """The variables and functions that are named in `node`, or anywhere."""
        nodes = ast.walk(self.tree if node is None else node)
        return {self.name_of(each) for each in nodes if isinstance(each, ast.Name)}

    def called(self) -> set[str]:
        calls = (node.func for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        return {self.name_of(function) for function in calls if isinstance(function, ast.Name)}

    def text_of(self, node: ast.AST) -> str:
        """`node` as the user wrote it."""
        shown = {plain: f"`{name}`" for plain, name in self.quoted.items()}
        return re.sub(r"\w+", lambda word: shown.get(word[0], word[0]), ast.unparse(node))


@functools.lru_cache(maxsize=256)
def read_expression(text: str) -> Expression:
    """What a transform has learnt is stored under its plain names, so these must never vary."""
    taken = set(re.findall(r"\w+", as_python_reads(QUOTED.sub(" ", text))))
    plain: dict[str, str] = {}

    def plain_name(name: str) -> str:
        if name not in plain:
            letters = (c if f"_{c}".isidentifier() else "_" for c in as_python_reads(name))
            new = "".join(letters)
            while needs_backticks(new) or new in taken:
                new = f"_{new}"
            taken.add(new)
            plain[name] = new
        return plain[name]

    tree = ast.parse(replace_quoted(text, plain_name).strip(), mode="eval").body
    return Expression(tree, {new: name for name, new in plain.items()})


def names_in(factor: Factor) -> set[str]:
    return read_expression(factor.text).names() if factor.how == "python" else {factor.text}
