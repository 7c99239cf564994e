"""The manual's examples run, its reference is current, and its links lead somewhere."""

import pathlib
import re
import shlex
import shutil

import pytest

from based_jax.cli.main import main
from docs.tools import reference
from tests.cli.commands import based, write_text
from tests.pretrained.test_golden import GOLDEN
from tests.pretrained.test_llama_and_export import llama, tensors  # noqa: F401

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def run_examples(text, folder):
    names = {}
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    for block in blocks:
        if file := re.match(r"# (\w+\.py)\n", block):
            (folder / file[1]).write_text(block)
        else:
            exec(compile(block, "the manual", "exec"), names)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("../README.md", marks=pytest.mark.slow),
        pytest.param("models.md", marks=pytest.mark.slow),
        pytest.param("sweeps.md", marks=pytest.mark.slow),
        "hierarchy.md",
        pytest.param("python.md", marks=pytest.mark.slow),
        pytest.param("reuse.md", marks=pytest.mark.slow),
        "kernels.md",
        pytest.param("own-block.md", marks=pytest.mark.slow),
        pytest.param("own-mixer.md", marks=pytest.mark.sharded),
        pytest.param("reuse.md", marks=pytest.mark.sharded, id="on eight devices"),
    ],
)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    run_examples((ROOT / "docs" / name).read_text(), tmp_path)


def commands(text):
    """The arguments of each `based` command in a page's shell blocks."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"\bbased (.*)", blocks)]


TINY_RECIPE = "window=8 length=32 fit_tokens=64 distill_tokens=64 report.length=64 report.tokens=64"
SMALLER = {
    "train": "--set train.steps=2 data.length=32 train.eval_tokens=64",
    "linearize": f"--full_layers=1 --set {TINY_RECIPE} report.documents=0 report.state_length=64",
}


@pytest.mark.parametrize(
    "name, section",
    [
        pytest.param("training.md", "Train on your text", marks=pytest.mark.slow),
        pytest.param("pretrained.md", "Fine-tune on your text", marks=pytest.mark.slow),
        pytest.param("pretrained.md", "Fine-tune on conversations", marks=pytest.mark.slow),
        pytest.param("linearizing.md", "Linearise a model", marks=pytest.mark.slow),
        pytest.param("scaling.md", "Try it on your laptop", marks=pytest.mark.sharded),
    ],
)
def test_a_guides_commands_run(name, section, llama, tmp_path, monkeypatch):  # noqa: F811
    """With a tiny model in place of the hub's, and a few steps."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(write_text(tmp_path).rename("train.txt"), "valid.txt")
    text = (ROOT / "docs" / name).read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(GOLDEN / "released" / "llama3"))
    text = text.replace("HuggingFaceTB/SmolLM2-135M", str(llama))
    for record in re.findall(r"```json\n(.*?)```", text, re.DOTALL):
        (tmp_path / "chat.jsonl").write_text(record)
        shutil.copy("chat.jsonl", "chat-valid.jsonl")
    assert commands(text)
    for args in commands(text):
        assert based(*args, *SMALLER.get(args[0], "").split()).get("finished", True)
    if "```python" in text:
        run_examples(text, tmp_path)


def test_every_command_in_the_manual_has_real_flags():
    found = [args for page in PAGES for args in commands(page.read_text())]
    assert len(found) > 50
    assert not [args for args in found if main([*args, "--only_check_args"])]


def test_the_reference_is_current():
    stored = {page.name: page.read_text() for page in reference.FOLDER.glob("*.md")}
    assert stored == reference.pages(), "run `make reference`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
