"""A mixer defined in a script or a notebook, and found again by its stored kind."""

import runpy
import sys
import types

import jax
import pytest

from based_jax import ModelConfig, load_config
from based_jax.config.loading import from_fields, to_fields, with_overrides
from based_jax.mixers import base
from based_jax.model.weights import Blueprint
from based_jax.nn import Affects, kinds
from based_jax.runs.identity import Record, Work
from pallas_kernels.errors import UserError
from tests.cli.commands import SMALL, based, mistake, write_text
from tests.mixers.users import SOURCE

CONFIG_CELL, _, CLASS_CELL = SOURCE.partition("class GatedRecurrence(")
CLASS_CELL = "class GatedRecurrence(" + CLASS_CELL
GUARDED = SOURCE + '\nif __name__ == "__main__":\n    work()\n'


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Forgets the user's mixers, as a new process would."""
    ours = {k: m for k, m in kinds._BY_KIND.items() if ":" not in k[1]}

    def forget():
        monkeypatch.setattr(kinds, "_BY_KIND", dict(ours))
        monkeypatch.setattr(kinds, "_BY_CONFIG", {m.config_class: m for m in ours.values()})
        sys.modules.pop("my_script", None)

    monkeypatch.chdir(tmp_path)
    forget()
    yield forget
    sys.modules.pop("my_script", None)


@pytest.fixture
def cell(restart, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    return lambda code: exec(code, vars(main)) or main


def settings(kind):
    return ["model.layers=mine", f"model.mixers.mine.kind={kind}"]


def mixer(kind, *more):
    return load_config("tiny", [*settings(kind), *more]).model.mixers["mine"]


def run_script(path, text, work):
    path.write_text(text)
    runpy.run_path(str(path), {"work": work}, "__main__")


@pytest.mark.slow
def test_a_scripts_run_opens_later_and_its_work_is_not_done_again(restart, tmp_path, monkeypatch):
    text, runs = write_text(tmp_path), []
    train = ["train", *SMALL, *settings("__main__:GatedRecurrence"), "train.steps=1"]
    script = tmp_path / "my_script.py"
    run_script(script, GUARDED, lambda: runs.append(based(*train, "--data", text, "--workdir=run")))
    assert "my_script.py:GatedRecurrence" in (tmp_path / "run" / "config.yaml").read_text()

    restart()
    export = "export", "--checkpoint=run", "--output=out"
    assert "add the folder that holds my_script.py to PYTHONPATH" in mistake(*export)
    monkeypatch.syspath_prepend(tmp_path)
    based(*export)
    assert "my_script.py:GatedRecurrence" in (tmp_path / "out" / "config.json").read_text()
    restart()
    based("generate", "--checkpoint=out", "--prompt=the", "--max_new_tokens=2")
    assert len(runs) == 1


@pytest.mark.parametrize(
    "work",
    [
        "open('ran', 'w')",
        "result = [open('ran', 'w')]",
        "if __name__ == '__main__': pass\nelse: open('ran', 'w')",
        "if __name__ != '__main__': open('ran', 'w')",
    ],
)
def test_unguarded_work_is_never_run(work, restart, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_script.py").write_text(SOURCE + work)
    line = len((SOURCE + work).splitlines())
    with pytest.raises(UserError, match=f"would run line {line} of .* move that under"):
        mixer("my_script.py:GatedRecurrence")
    assert not (tmp_path / "ran").exists()


def test_a_kind_reaches_no_file_off_the_path_and_the_hubs_none(restart, tmp_path, monkeypatch):
    (tmp_path / "my_script.py").write_text(GUARDED)
    for home in "./my_script.py", tmp_path / "my_script.py":
        with pytest.raises(UserError, match="PYTHONPATH"):
            mixer(f"{home}:GatedRecurrence")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="if you trust it, import my_script first"):
        base.mixer_of_kind("my_script.py:GatedRecurrence", may_import=False)
    assert "my_script" not in sys.modules
    with pytest.raises(UserError, match="must define `class Other"):
        mixer("my_script.py:Other")


def test_a_running_script_is_not_imported_again_under_any_name(restart, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    homes, found = ("__main__", "my_script", "my_script.py", "renamed.py"), set()

    def work():
        found.update(type(mixer(f"{home}:GatedRecurrence")) for home in homes)

    run_script(tmp_path / "my_script.py", SOURCE + "work()", work)
    assert len(found) == 1 and "my_script" not in sys.modules


def test_a_kind_with_no_home_opens_once_its_mixer_is_imported(restart, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="define it again, or put it in a module"):
        mixer("__main__:GatedRecurrence")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_script.py").write_text(GUARDED)
    config_class = __import__("my_script").GatedRecurrenceConfig
    assert mixer("__main__:GatedRecurrence") == config_class()


@pytest.mark.parametrize("config_again, class_again", [(1, 1), (1, 0), (0, 1)])
def test_a_notebook_may_run_its_cells_again(config_again, class_again, cell):
    kind, main = "__main__:GatedRecurrence", cell(SOURCE)
    config, first = load_config("tiny", settings(kind)), main.GatedRecurrence
    old = Blueprint(config.model).model

    cell(config_again * CONFIG_CELL.replace("taps: int = 4", "taps: int = 2\n    extra: int = 0"))
    cell(class_again * CLASS_CELL)
    assert base.mixer_for(main.GatedRecurrenceConfig()) is main.GatedRecurrence
    assert mixer(kind) == main.GatedRecurrenceConfig()
    new = Blueprint(with_overrides(config, ["model.width=32"]).model).model
    assert type(new.blocks[0].mixer) is main.GatedRecurrence

    assert type(old.blocks[0].mixer) is first
    assert jax.eval_shape(lambda model: model([[1]])[0], old).ndim == 3
    assert to_fields(old.config)["mixers"]["mine"] == {"kind": kind, "channels": 64, "taps": 4}


def test_a_hub_models_layer_name_causes_no_import(restart, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_script.py").write_text(SOURCE)
    fields = {"vocab_size": 4, "width": 4, "layers": ["my_script:GatedRecurrence"]}
    with pytest.raises(UserError, match="if you trust it"):
        from_fields(ModelConfig, fields, may_import=False)
    assert "my_script" not in sys.modules


def test_which_run_of_a_sweep_it_is_does_not_depend_on_the_scripts_name(cell, restart, tmp_path):
    def identify():
        works.append(Work(load_config("tiny", settings("__main__:GatedRecurrence"))))
        records.append(works[-1].record())

    works = []
    records = []
    cell(SOURCE)
    identify()
    restart()
    run_script(tmp_path / "my_script.py", GUARDED, identify)
    assert records[0] != records[1]
    assert not list(Record(records[0]).other_settings(works[1], Affects.SCORES))
