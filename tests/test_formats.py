"""What a release stored still opens. `formats/README.md` says how the files were made."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from etils import epath

import based_jax
from based_jax.data.sources import open_source
from based_jax.sweeps import runner
from based_jax.sweeps.identity import run_id
from based_jax.sweeps.rows import read_rows
from pallas_kernels.errors import UserError
from tests.cli.commands import based, metrics, mistake
from tests.training.small_runs import arrays, changed, stored_names

STORED = pathlib.Path(__file__).parent / "formats" / "v1"
PROMPT = np.array([list(b"the quick brown fox")])
SWEEP = ["sweep", "--config=sweep.yaml", "--vary=model.width=8,16", "--workdir=sweep"]
LINEARIZE = ["linearize", "--flagfile=linearize.flags", "--workdir=cut_linearization"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED, tmp_path / "v1"))
    return folder


@pytest.mark.parametrize("name", ["run", "export"])
def test_a_model_gives_the_logits_that_it_gave(name):
    logits, _ = based_jax.load(name)(PROMPT)
    np.testing.assert_allclose(logits[0, -1], np.load(f"{name}_logits.npy"), atol=1e-5)
    assert based_jax.load_tokenizer(name).encode("the") == list(b"the")


@pytest.mark.slow
def test_a_saved_context_goes_on_as_one_call_would():
    model, text = based_jax.load("export"), b"the quick brown fox jumps o"
    got = based_jax.Context.load("context.state", model).feed(" o").generate_ids(max_new_tokens=4)
    assert [got] == based_jax.generate(model, [list(text)], max_new_tokens=4)


def test_a_run_goes_on_as_it_would_have(stored):
    based("train", "--config=run/config.yaml", "--workdir=run", "--set=train.steps=6")
    want = json.loads((stored / "run_losses.json").read_text())
    assert [row["loss"] for row in metrics(stored / "run")] == pytest.approx(want, rel=1e-5)


def test_a_run_with_moments_for_a_variable_that_is_no_parameter_goes_on(stored, monkeypatch):
    monkeypatch.syspath_prepend(stored)
    name, before = "blocks.0.mixer.scale", based_jax.load("buffered_run")
    assert name in stored_names(stored / "buffered_run", "mean")
    assert based("verify", "buffered_run")["ok"]
    config = based_jax.load_config("buffered_run/config.yaml", ["train.steps=4"])
    moved = changed(before, based_jax.train(config, "buffered_run").model)
    assert moved == stored_names(stored / "buffered_run", "mean") == arrays(before).keys() - {name}
    assert [row["step"] for row in metrics(stored / "buffered_run")] == [1, 2, 3, 4]


def test_a_token_store_holds_its_documents(stored):
    source = open_source(["store"], based_jax.load_tokenizer("bytes"))
    texts = [json.loads(line)["text"] for line in (stored / "text.jsonl").read_text().splitlines()]
    want = [token for text in texts for token in (*text.encode(), 256)]
    assert source.tokens(0, len(source)).tolist() == want
    assert source.starts(0, len(source)).tolist() == [token == 256 for token in [256, *want[:-1]]]


def test_a_sweep_repeats_no_run(monkeypatch):
    before = read_rows(epath.Path("sweep/rows.jsonl"))
    monkeypatch.setattr(runner.Sweep, "_train", lambda *_: pytest.fail("a run was repeated"))
    assert based(*SWEEP)["finished"]
    assert read_rows(epath.Path("sweep/rows.jsonl")) == before and len(before) == 2


@pytest.mark.parametrize("trial", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_unfinished_sweep_goes_on_from_its_checkpoint(trial, stored, capfd):
    if trial:
        shutil.copy("trial.json", "cut_sweep/runs/1266cb6a1147")
    want = json.loads((stored / "cut_sweep_row.json").read_text())
    flags = "--config=sweep.yaml", "--set=train.steps=6", "--rates=0.01,0.02"
    assert based("sweep", *flags, "--workdir=cut_sweep")["finished"]
    assert "Resuming from step 3" in capfd.readouterr().err
    assert [path.name for path in stored.glob("cut_sweep/runs/*")] == ["1266cb6a1147"]
    got = read_rows(epath.Path("cut_sweep/rows.jsonl"))[1]
    assert got["test"]["loss"] == pytest.approx(want["test"]["loss"], rel=1e-5)


@pytest.mark.slow
def test_an_unfinished_linearisation_goes_on_from_its_checkpoint(capfd):
    assert based(*LINEARIZE)["order"] == [0, 1]
    assert "Resuming from step 1" in capfd.readouterr().err
    logits, _ = based_jax.load("cut_linearization")(PROMPT)
    np.testing.assert_allclose(logits[0, -1], np.load("linearization_logits.npy"), atol=1e-4)


def test_every_mixer_task_and_preset_keeps_its_run_id(stored):
    want = json.loads((stored / "run_ids.json").read_text())
    configs = {case: based_jax.load_config(case.split()[0], case.split()[1:]) for case in want}
    assert {case: run_id(config) for case, config in configs.items()} == want


@pytest.mark.parametrize(
    "pattern, command",
    [
        ("run/run.json", ["eval", "--checkpoint=run"]),
        ("run/run.json", ["train", "--config=run/config.yaml", "--workdir=run"]),
        ("export/config.json", ["generate", "--checkpoint=export", "--prompt=a"]),
        ("store/tokens.json", ["train", "--config=run/config.yaml", "--workdir=new"]),
        ("store/tokens.json", ["prepare", "--input=text.jsonl", "--output=store"]),
        ("sweep/rows/*.json", SWEEP),
        ("cut_linearization/linearization.json", LINEARIZE),
    ],
)
def test_a_newer_format_is_refused_and_left_alone(pattern, command, stored):
    path = next(stored.glob(pattern))
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "format version 99, and this based-jax reads up to" in mistake(*command)
    assert path.read_text() == newer


def test_newer_rows_are_refused(stored):
    path = stored / "sweep" / "rows.jsonl"
    path.write_text(path.read_text().replace('"format_version":1', '"format_version":99'))
    with pytest.raises(UserError, match="line 1, has format version 99"):
        read_rows(epath.Path(path))
