"""The manual's Python examples run, and its links lead somewhere."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page, folder):
    names = {}
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        if file := re.match(r"# (\w+\.py)\n", block):
            (folder / file[1]).write_text(block)
        else:
            exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize(
    "name",
    [
        "models.md",
        "sweeps.md",
        "hierarchy.md",
        "python.md",
        "contexts.md",
        "checking.md",
        "reuse.md",
        "gated-kernels.md",
        pytest.param("own-mixer.md", marks=pytest.mark.sharded),
        pytest.param("reuse.md", marks=pytest.mark.sharded, id="on eight devices"),
    ],
)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    run_examples(ROOT / "docs" / name, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
