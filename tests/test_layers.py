"""The package's folders form layers, and the tests have the same folders."""

import ast
import collections
import pathlib

import jaxlsq

PACKAGE = pathlib.Path(jaxlsq.__file__).parent
LAYERS = [
    "sklearn",
    "_api",
    "_results",
    "_inputs",
    "_models",
    "_statistics",
    "_methods",
    "_sources",
    "_runners",
    "_stages",
    "_kernels",
    "_status",
]


def test_imports_point_down():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {node.module}"
        for path in PACKAGE.glob("*/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom)
        and node.level == 2
        and LAYERS.index(node.module.split(".")[0]) <= LAYERS.index(path.parent.name)
    ]
    assert not upward


def test_no_file_name_occurs_twice():
    names = collections.Counter(path.name for path in PACKAGE.rglob("*.py"))
    assert [name for name, count in names.items() if count > 1] == ["__init__.py"]


def test_every_layer_has_its_tests():
    folders = {path.parent.name for path in pathlib.Path(__file__).parent.glob("*/test_*.py")}
    assert folders == {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
