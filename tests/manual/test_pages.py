import re
from pathlib import Path

import pytest

from tests.manual import pages
from tests.manual.pages import ROOT

WITH_EXAMPLES = [page for page in pages.ALL if page not in pages.WITH_RAY and any(pages.examples(page))]
ARCHITECTURE = Path("docs/architecture.md")


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=str)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pages.run(page, tmp_path)


@pytest.mark.parametrize(
    "block",
    [
        "```python\ntg.optimise\n```",
        "- In a list:\n  ```python\n  undefined\n  ```",
        "```sh\ntensorgraft inspect missing.tge\n```",
        "```sh\npython benchmarks/speed.py --no-such-option\n```",
        "```sh\npip install '.[no-such-extra]'\n```",
        "```\ntensorgraft build\n```",
        "<!-- quoted from Makefile -->\n```python\nnot there\n```",
    ],
)
def test_a_wrong_example_fails(block, tmp_path):
    (tmp_path / "page.md").write_text(f"{block}\n")
    with pytest.raises((AssertionError, AttributeError, NameError)):
        pages.run(tmp_path / "page.md", tmp_path)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", pages.prose(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", pages.ALL, ids=str)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", pages.prose(page)):
        target = ROOT / page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in pages.ALL[1:] if f"]({page.as_posix()}) |" not in pages.text("README.md")] == []


def test_the_architecture_lists_the_packages_in_the_order_that_is_enforced():
    (contract,) = pages.PROJECT["tool"]["importlinter"]["contracts"]
    layers = [name for layer in contract["layers"] for name in re.split(r" [|:] ", layer)]
    table = pages.prose(ARCHITECTURE).partition("## Packages")[2].partition("\n## ")[0]
    packages = [name for name in layers if (ROOT / "src" / "tensorgraft" / name).is_dir()]
    assert list(dict.fromkeys(re.findall(r"(?m)^\| `(\w+)[`/]", table))) == packages


def test_the_architecture_names_only_files_and_code_that_exist():
    files = [path for top in ("src", "tests", "benchmarks", "docs") for path in (ROOT / top).rglob("*.*")]
    paths = "\n".join(path.as_posix() for path in files)
    code = "\n".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    words = set(re.findall(r"\w+", code + paths + pages.text("Makefile")))
    quoted = re.findall(r"`(\w[\w./]*)`", pages.prose(ARCHITECTURE))
    missing = [
        name
        for name in quoted
        if not (ROOT / name).exists()
        and (f"/{name}" not in paths if re.search(r"/|\.py$", name) else not words >= set(name.split(".")))
    ]
    assert missing == []
