import inspect
import re
from pathlib import Path

import conformalize_mlflow
import conformalize_polars
import pytest

import conformalize
from conformalize import martingales, plots, scores
from conformalize.estimators.methods import METHODS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def iter_example_cases():
    for page in PAGES:
        local_blocks = [block for block in extract_examples(page) if "pyspark" not in block]
        if local_blocks:
            yield pytest.param(local_blocks, id=page.name)
        if spark_blocks := [block for block in extract_examples(page) if block not in local_blocks]:
            yield pytest.param(local_blocks + spark_blocks, id=f"{page.name} with Spark", marks=pytest.mark.spark)


@pytest.mark.parametrize("blocks", list(iter_example_cases()))
def test_docs_examples_run_without_error(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in blocks:
        exec(block, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_relative_links_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_page_table_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_docs_method_table_matches_source():
    table = (ROOT / "docs/methods.md").read_text(encoding="utf-8").partition("## The table")[2]
    rows = [
        [cell.strip(" `") or None for cell in line.split("|")[1:4]] for line in table.splitlines() if line[:3] == "| `"
    ]
    expected = [
        [method.name, *(score and score.name for score in (method.regression_score, method.classification_score))]
        for method in METHODS.values()
    ]
    assert sorted(rows) == sorted(expected)


@pytest.mark.parametrize("module", [conformalize, scores, martingales, plots, conformalize_polars, conformalize_mlflow])
def test_public_names_docstrings_have_examples(module):
    public = [getattr(module, name) for name in module.__all__]
    assert [item for item in public if not inspect.ismodule(item) and ">>>" not in (item.__doc__ or "")] == []
