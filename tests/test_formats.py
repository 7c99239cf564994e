"""What a release stored still opens. `formats/README.md` says how the files were made."""

import importlib
import json
import pathlib
import shutil

import jax
import numpy as np
import pytest
from etils import epath

import based_jax
from based_jax.cli.main import main
from based_jax.config.loading import to_fields
from based_jax.data.sources import open_source
from based_jax.nn import Affects
from based_jax.runs import kernel_choices, migrations
from based_jax.runs.identity import Record, Work, with_stored_defaults
from based_jax.runs.rows import RowFolder, read_rows
from based_jax.runs.run_folder import RunFolder
from based_jax.runs.workdir import Workdir
from based_jax.sweeps import runner
from based_jax.sweeps.ledger import Ledger
from pallas_kernels import choose_taylor
from pallas_kernels.core import chips, settings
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
    logits, _ = jax.jit(lambda model: model(PROMPT))(based_jax.load(name))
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


def test_a_runs_kernels_are_followed_and_damage_to_them_is_named(stored, monkeypatch):
    record = pathlib.Path(shutil.copy("kernels.json", "run"))
    choices = kernel_choices.read(RunFolder("run"))
    monkeypatch.setattr(chips, "chip_of", lambda _: chips.Chip("tpu", "TPU v5 lite", True))
    q, v = (jax.ShapeDtypeStruct((8, 2048, 16, width), "bfloat16") for width in (16, 64))
    with settings.following(choices):
        assert choose_taylor(q, v, gradients=True).reason.startswith("the run began with it")

    record.write_text(record.read_text()[:50])
    with pytest.raises(UserError, match="delete it to choose the kernels again"):
        kernel_choices.read(RunFolder("run"))
    assert main(["verify", "run"]) == 1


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
    after = read_rows(epath.Path("sweep/rows.jsonl"))
    assert all(pathlib.Path("sweep/rows", f"{row.pop('run')}.json").exists() for row in after)
    assert after == before and len(before) == 2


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


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """In a copy of what the second release began."""
    monkeypatch.chdir(folder := shutil.copytree(STORED.with_name("830f39b"), tmp_path / "second"))
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module("calls")


def unbroken(name):
    return pytest.approx(json.loads(pathlib.Path("losses.json").read_text())[name], rel=1e-5)


@pytest.mark.parametrize("name", ["lora", "own_code"])
@pytest.mark.slow
def test_a_run_that_would_now_be_refused_goes_on_as_it_began(name, calls):
    """One has other settings than its first weights, and the other's mixer sees ahead."""
    assert based_jax.evaluate(name)["finished"] is False
    for _ in "from version 1", "from version 2":
        assert getattr(calls, name)(name).metrics["finished"]
    assert [row["loss"] for row in metrics(pathlib.Path(name))] == unbroken(name)
    assert based("verify", name)["ok"]
    with pytest.raises(UserError, match="if you mean it"):
        getattr(calls, name)("new")


def test_a_cut_sweep_of_a_users_mixer_goes_on(calls, capfd):
    assert calls.sweep("sweep")["finished"]
    assert "Resuming from step 3" in capfd.readouterr().err
    rows = read_rows(epath.Path("sweep/rows.jsonl"))
    assert [row["validation"]["loss"] for row in rows] == unbroken("sweep")
    assert len(list(pathlib.Path("sweep/runs").iterdir())) == 1


def test_an_evaluations_results_stand_and_are_never_read_as_data(calls):
    assert json.loads(pathlib.Path("evaluation/results.json").read_text())["loss"] == unbroken(
        "evaluation"
    )
    assert based_jax.evaluate("export", data="bases.txt", length=8)["loss"] == unbroken(
        "evaluation"
    )
    assert Workdir("evaluation").written() == {"results.json", "results.txt"}
    assert "already holds results" in mistake(
        "eval", "--checkpoint=export", "--data=bases.txt", "--output=evaluation"
    )


@pytest.fixture
def begun(tmp_path, monkeypatch):
    """In a copy of what 0.3.0 began, which stands beside that of `v1`."""
    monkeypatch.chdir(folder := shutil.copytree(STORED.with_name("0.3.0"), tmp_path / "third"))
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module("begun")


def expected(name, **tolerance):
    value = json.loads(pathlib.Path("expected.json").read_text())[name]
    return pytest.approx(value, **tolerance or {"rel": 1e-5})


@pytest.mark.slow
def test_an_export_of_the_third_releases_mixers_gives_its_logits(begun):
    ids = np.array([based_jax.load_tokenizer("export").encode("GATTACAGATTACA")])
    logits, _ = jax.jit(lambda model: model(ids))(based_jax.load("export"))
    assert logits[0, -1].tolist() == expected("export", abs=1e-5)
    assert based("verify", "export")["ok"]


@pytest.mark.slow
def test_a_cut_run_goes_on_with_its_variables_and_its_average(begun, capfd):
    assert begun.run("run").metrics["finished"]
    assert "Resuming from step 3" in capfd.readouterr().err
    assert [row["loss"] for row in metrics(pathlib.Path("run"))] == expected("run")
    assert based_jax.evaluate("run")["loss"] == expected("averaged")


@pytest.mark.slow
def test_a_cut_sweep_of_the_third_release_goes_on(begun, capfd):
    assert begun.sweep("sweep")["finished"]
    assert "Resuming from step 3" in capfd.readouterr().err
    rows = read_rows(epath.Path("sweep/rows.jsonl"))
    assert [row["validation"]["loss"] for row in rows] == expected("sweep")


@pytest.mark.slow
def test_a_cut_linearisation_of_the_third_release_goes_on(begun, capfd):
    based("linearize", "--flagfile=linearize.flags", "--workdir=linearization")
    assert "Resuming from step 1" in capfd.readouterr().err
    logits, _ = jax.jit(lambda model: model(PROMPT))(based_jax.load("linearization"))
    assert logits[0, -1, 96:112].tolist() == expected("linearization", abs=1e-4)


@pytest.mark.slow
def test_a_context_and_an_evaluation_of_the_third_release_stand(begun):
    model, text = based_jax.load("../v1/teacher"), b"the quick brown fox jumps o"
    got = based_jax.Context.load("context.state", model).feed(" o").generate_ids(max_new_tokens=4)
    assert [got] == based_jax.generate(model, [list(text)], max_new_tokens=4)
    assert based_jax.evaluate(model, data="bases.txt", length=8)["loss"] == expected("evaluation")
    assert Workdir("evaluation").written() == {"results.json", "results.txt"}


@pytest.mark.parametrize(
    "call, file, key",
    [
        ("ladder", "ladder/ladder.json", "rungs"),
        ("compare", "comparison/small-conv.json", "tasks"),
    ],
)
@pytest.mark.slow
def test_a_ladder_and_a_comparison_repeat_no_run(call, file, key, begun, monkeypatch):
    path = pathlib.Path(file)
    before = json.loads(path.read_text())[key]
    monkeypatch.setattr(runner.Sweep, "_train", lambda *_: pytest.fail("a run was repeated"))
    assert getattr(begun, call)(path.parent)["finished"]
    assert before and json.loads(path.read_text())[key] == before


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


def test_a_stored_taylor_layer_keeps_its_decays_and_others_keep_their_identity():
    def config(*settings):
        return based_jax.load_config("tiny", ["model.mixers.taylor.heads=2", *settings])

    def stored(config):
        fields = to_fields(config)
        del fields["model"]["mixers"]["taylor"]["decay_step"]
        return fields

    wanted = [config("model.mixers.taylor.decay=true"), config()]
    rows = [
        {"format_version": 1, "config": stored(c), "validation": {}, "test": {}} for c in wanted
    ]
    records = [Record(migrations.row(row)) for row in rows]
    settled = [with_stored_defaults(one, records) for one in wanted]
    assert [one.model.mixers["taylor"].decay_step for one in settled] == [1, None]
    for record, one in zip(records, settled, strict=True):
        assert not list(record.other_settings(Work(one), Affects.TRAINING))
    export = migrations.export({"format_version": 1, "model": stored(wanted[0])["model"]})
    assert export["model"]["mixers"]["taylor"]["decay_step"] == 1


def test_a_new_point_in_an_old_sweep_never_drops_what_its_mixer_writes(begun):
    plain = based_jax.load_config("base.yaml")
    old = shutil.copytree(STORED.with_name("830f39b") / "sweep", "old")
    ledger = Ledger(epath.Path(old), [plain])
    assert not ledger.settled(plain).train.update_variables
    with pytest.raises(UserError, match="default train.update_variables"):
        ledger.settled(based_jax.load_config("base.yaml", [*begun.OWN, "model.width=8"]))


def test_a_new_point_in_an_old_sweep_never_takes_a_default_that_was_wrong(tmp_path):
    def config(*settings):
        taylor = "model.mixers.taylor.heads=2", "model.mixers.taylor.decay=true"
        return based_jax.load_config("tiny", [*taylor, *settings])

    fields = to_fields(config("train.seed=0", "data.seed=0"))
    del fields["model"]["mixers"]["taylor"]["decay_step"]
    row = read_rows(epath.Path("sweep/rows.jsonl"))[0] | {"format_version": 1, "config": fields}
    RowFolder(epath.Path(tmp_path, "rows")).write("old", row)
    ledger = Ledger(epath.Path(tmp_path), [config()])
    assert ledger.settled(config()).model.mixers["taylor"].decay_step == 1
    with pytest.raises(UserError, match=r"default model.mixers.taylor.decay_step=1.0, which"):
        ledger.settled(config("model.width=32"))
    assert ledger.settled(config("model.width=32", "model.mixers.taylor.decay_step=1"))
