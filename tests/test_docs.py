"""The manual agrees with the code: its examples, its links, its signatures and its options."""

import doctest
import importlib
import inspect
import operator
import pathlib
import re

import jax
import pytest

import jaxlsq

ROOT = pathlib.Path(__file__).parent.parent
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def with_examples(*patterns):
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return [p.relative_to(ROOT).as_posix() for p in paths if ">>>" in p.read_text("utf-8")]


def run(tests):
    runner, report = doctest.DocTestRunner(optionflags=FLAGS, verbose=False), []
    before = jax.config.jax_enable_x64
    try:
        for test in tests:
            runner.run(test, out=report.append)
    finally:
        jax.config.update("jax_enable_x64", before)
    assert runner.tries
    assert not runner.failures, "".join(report)


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", with_examples("README.md", "docs/*.md"))
def test_page(page):
    # A closing fence would be read as part of the expected output.
    text = re.sub(r"^ *```.*$", "", (ROOT / page).read_text("utf-8"), flags=re.MULTILINE)
    run([doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, page, page, 0)])


@pytest.mark.parametrize("source", with_examples("jaxlsq/**/*.py"))
def test_docstrings(source):
    name = source.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    run(doctest.DocTestFinder().find(importlib.import_module(name)))


def test_links_lead_to_files_and_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, anchor)


def entries():
    """The name and any `(parameters)` that open each item of a list in the reference."""
    return re.findall(r"^ *- `([\w.]+)(\([^`]*\))?`", REFERENCE, re.MULTILINE)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


def test_the_reference_has_every_public_name_once():
    listed = [name for name, _ in entries()] + re.findall(r"^### `(\w+)`", REFERENCE, re.MULTILINE)
    expected = [name for name in jaxlsq.__all__ if not inspect.ismodule(getattr(jaxlsq, name))]
    expected += [f"plot.{name}" for name in jaxlsq.plot.__all__]
    kinds = "Fit", "RidgePath", "Contrast", "FTest", "Diagnostics", "Table", "RowSummary"
    for kind in kinds:
        methods = inspect.getmembers(getattr(jaxlsq, kind), inspect.isroutine)
        expected += [f"{kind}.{name}" for name, _ in methods if not name.startswith("_")]
    assert sorted(listed) == sorted(expected)


def test_the_reference_has_the_true_signatures():
    for name, text in entries():
        actual = operator.attrgetter(name)(jaxlsq)
        if text or not inspect.isclass(actual):  # Results are not for users to construct.
            written = eval(f"(lambda {text[1:-1]}: None)")
            assert parameters(written) == parameters(actual), name


def options_table():
    """For each function in the table of options, whether it is said to take each."""
    table = re.search(r"^\| Option \| `lstsq`.*?\n\n", REFERENCE, re.MULTILINE | re.DOTALL)[0]
    header, _, *rows = (line.split("|")[1:-1] for line in table.strip().splitlines())
    return {
        function.strip(" `"): {
            option: "✓" in row[column] for row in rows for option in re.findall(r"\w+", row[0])
        }
        for column, function in enumerate(header[1:], 1)
    }


def test_the_table_of_options_agrees_with_the_signatures():
    table = options_table()
    assert {name for name in jaxlsq.__all__ if name.startswith("fit")} <= table.keys()
    assert table["fit"].keys() == jaxlsq.fit.__kwdefaults__.keys()
    # `ols` hands its `**options` on to `fit`, but for the intercept.
    assert table.pop("ols") == table["fit"] | {"intercept": False}
    for name, claims in table.items():
        taken = getattr(jaxlsq, name).__kwdefaults__
        assert claims == {option: option in taken for option in claims}, name
