"""Every `>>>` example in the README, the manual and the docstrings runs and prints what it says."""

import doctest
import importlib
import pathlib
import re

import jax
import pytest

ROOT = pathlib.Path(__file__).parent.parent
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
