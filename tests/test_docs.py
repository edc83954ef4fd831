"""Every `python` block in the docs runs, page by page, and every link leads somewhere."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
import torch

import pe_kernels as pe
from tests.support.builds import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
BLOCKS = {
    page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES
}
OPTIONAL = ("transformers", "matplotlib", "onnxruntime", "onnxscript")


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCKS[page]], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for package in OPTIONAL:
        if package in page.read_text():
            pytest.importorskip(package)
    names = {"__name__": "__main__"}
    for block in BLOCKS[page]:
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_to_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        name(page) for page in PAGES if page.parent.name == "docs" and name(page) not in readme
    ] == []


def documented():
    """The public names and their methods. Pytest looks for each in the module that it names."""
    for name in pe.__all__:
        value = getattr(pe, name)
        members = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else []
        ours = [x for _, x in members if (getattr(x, "__module__", "") or "").startswith("pe_")]
        yield from (x for x in (value, *ours) if callable(x) and ">>>" in (x.__doc__ or ""))


@pytest.mark.parametrize("owner", list(documented()), ids=lambda owner: owner.__qualname__)
def test_examples_in_docstrings(owner):
    names = vars(pe) | {"nn": torch.nn, "Path": Path}
    example = doctest.DocTestParser().get_doctest(owner.__doc__, names, owner.__name__, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
