"""The examples in the README, the docs and the docstrings run."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [path for path in sorted(ROOT.glob("dask_distinf/**/*.py")) if ">>> " in path.read_text("utf-8")]

pytestmark = pytest.mark.filterwarnings("ignore::dask_distinf.MissingValuesWarning")


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    from dask_distinf.jobs.demo import write_flights

    directory = tmp_path_factory.mktemp("docs")
    write_flights(directory / "demo-output" / "flights")
    return directory


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_examples_of_a_page_run(page, demo_directory, monkeypatch):
    monkeypatch.chdir(demo_directory)
    exec(compile("\n".join(EXAMPLE.findall(page.read_text("utf-8"))), page.name, "exec"), {})


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_the_examples_of_a_module_give_what_they_show(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
    outcome = doctest.testmod(module, optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert (outcome.failed, outcome.attempted > 0) == (0, True)


def test_every_link_between_pages_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
