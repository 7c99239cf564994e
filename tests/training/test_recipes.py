"""Muon, warmup-stable-decay, branches, frozen weights, LoRA and distillation."""

import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

import based_jax
from based_jax.config.schema import OptimizerConfig
from based_jax.data.training_data import open_data
from based_jax.model import loss
from based_jax.runs.restoring import restore_newest
from based_jax.system.mesh import make_mesh
from based_jax.training.schedule import Schedule
from based_jax.training.step import Trainer
from tests.cli.commands import based, metrics
from tests.kernels.backends import assert_close, exhaustive
from tests.training.small_runs import (
    arrays,
    assert_same_bits,
    changed,
    small,
    stop_at,
    stored_names,
    write_data,
)
from tests.training.test_python import z_loss

WSD = "optimizer.schedule=wsd", "optimizer.decay_steps=2", "optimizer.final_fraction=0"
TOKENS = np.array([list(b"the quick brown ")])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A run that is still at its peak rate at step 6."""
    folder = tmp_path_factory.mktemp("parent")
    write_data(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        based_jax.train(small(*WSD, "train.steps=100"), "run", callbacks=[stop_at(6)])
    return folder / "run"


def trainer_of(config):
    return Trainer(config, make_mesh(config.mesh))


@pytest.mark.slow
def test_muon_is_optaxs_on_the_projections_and_adamw_on_the_rest():
    trainer = trainer_of(config := small("optimizer.kind=muon", "optimizer.clip_norm=0.1"))
    state, batch = trainer.initial_state(), open_data(config).batch(0, range(4))
    want = jax.device_get(state.weights)
    muon = optax.contrib.muon(0.01, weight_decay=0.1, consistent_rms=0.2)
    decayed = lambda weights: {n: n != "embedding" and "bias" not in n for n in weights}  # noqa: E731
    adamw = optax.adamw(0.01, 0.9, 0.95, weight_decay=0.1, mask=decayed)
    labels = {name: name.endswith("kernel") and ".conv." not in name for name in want}
    plain = optax.chain(
        optax.clip_by_global_norm(0.1), optax.partition({True: muon, False: adamw}, labels)
    )

    @jax.jit
    def plain_step(weights, moments):
        slope = trainer.loss_and_gradient(weights, batch)[1]
        updates, moments = plain.update(slope, moments, weights)
        return optax.apply_updates(weights, updates), moments

    moments = plain.init(want)
    for _ in range(3):
        state, results = trainer.step(state, batch._replace(tokens=batch.tokens + 999), 0.01)
        assert results["failures"] == 1
        state, _ = trainer.step(state, batch, 0.01)
        want, moments = plain_step(want, moments)
    assert_close(state.weights, want, 1e-4)


def test_warmup_stable_decay_is_optaxs_three_lines():
    config = OptimizerConfig(schedule="wsd")
    lines = [(1e-6, 8e-4, 10), (8e-4, 8e-4, 1), (8e-4, 8e-5, 200)]
    want = optax.join_schedules([optax.linear_schedule(*line) for line in lines], [10, 800])
    schedule = Schedule.of(config, 1000)
    assert list(map(schedule.rate, range(1000))) == pytest.approx(
        want(np.arange(1000)).tolist(), rel=1e-4
    )

    longer = Schedule.of(config, 2000)
    assert schedule.ending_as(longer, 500).rate(1600) == pytest.approx(8e-4)
    late = schedule.ending_as(longer, 900)
    assert list(map(late.rate, (900, 1600, 2000))) == pytest.approx([4.4e-4, 4.4e-4, 8e-5])
    assert schedule.branched_at(900).rate(900) == pytest.approx(8e-4)


@pytest.mark.slow
def test_a_branch_is_the_run_that_would_have_decayed_there(parent, tmp_path):
    branch = based_jax.train(small(*WSD, f"train.branch_from={parent}", "train.branch_step=4"), "b")
    assert_same_bits(branch.model, based_jax.train(small(*WSD), "whole").model)
    assert [row["learning_rate"] for row in metrics(tmp_path / "b")] == [0.005, 0.0025]


@pytest.mark.slow
def test_a_branch_may_start_its_optimizer_afresh(parent, tmp_path):
    changes = f"train.branch_from={parent}", "train.steps=7", "optimizer.kind=muon"
    with pytest.raises(ValueError, match="set train.branch_optimizer=false"):
        based_jax.train(small(*changes), "branch")
    config = small(*changes, "train.branch_optimizer=false")
    based_jax.train(config, "branch")
    batch = open_data(config).batch(6, range(4))
    want = optax.softmax_cross_entropy_with_integer_labels(
        based_jax.load(parent)(batch.tokens)[0], batch.labels
    )
    assert metrics(tmp_path / "branch")[0]["loss"] == pytest.approx(float(want.mean()), rel=1e-5)


@pytest.mark.parametrize(
    "changes, message",
    [
        (["train.branch_from={}", "train.branch_step=3"], r"no checkpoint 3; it has \[2, 4, 6\]"),
        (["train.branch_from={}"], "starts at step 6, so train.steps must be above"),
        (["train.branch_from={}", "model.width=32"], "but its config implies"),
        (["train.branch_from=nowhere"], "is not a run"),
        (["train.branch_step=2"], "need branch_from"),
        (["train.freeze=embeding"], "'embeding', which matches none; some are embedding"),
        (["train.freeze='*'"], "nothing to train"),
        (["train.unfreeze=embedding"], "exceptions to train.freeze"),
        (["lora.targets=final_norm"], "lora.targets has 'final_norm'"),
        (["optimizer.decay_steps=3"], "does nothing to a cosine"),
        (["distill.teacher=nowhere"], "no checkpoint at nowhere"),
        (
            ["distill.teacher={}", "data.tokenizer=dna", "data.train=a.fa", "data.eval=[]"],
            "another tok",
        ),
    ],
)
def test_a_mistake_is_named(changes, message, parent, tmp_path):
    (tmp_path / "a.fa").write_text(">a\n" + "ACGT" * 20)
    with pytest.raises(ValueError, match=message):
        based_jax.train(small(*(change.format(parent) for change in changes)), "run")
    assert not (tmp_path / "run/run.json").exists()


def test_frozen_weights_do_not_change_and_have_no_moments(parent, tmp_path):
    patterns = "train.freeze=embedding,blocks.0,blocks.*.mlp", "train.unfreeze=['*.conv']"
    config = small(*patterns, f"train.branch_from={parent}", "train.steps=8")
    moved = changed(based_jax.load(parent), based_jax.train(config, "run").model)
    norms = {"blocks.1.mixer_norm.gain", "blocks.1.mlp_norm.gain", "final_norm.gain"}
    mixer = {f"blocks.1.mixer.{name}.kernel" for name in ("query", "key", "value", "out")}
    assert moved == norms | mixer | {"blocks.0.mixer.conv.kernel"}
    assert (
        moved
        == stored_names(tmp_path / "run", "mean")
        == stored_names(tmp_path / "run", "variance")
    )


@pytest.mark.slow
def test_lora_changes_its_targets_by_a_low_rank_and_exports_them_merged(parent, tmp_path):
    lora = "lora={rank: 2, alpha: 3, targets: [blocks.1.mixer, embedding]}"
    config = small(lora, f"train.init_from={parent}", "optimizer.learning_rate=0.05")
    outcome, before = based_jax.train(config, "run"), based_jax.load(parent)
    targets = changed(before, outcome.model)
    assert (
        len(targets) == 5
        and metrics(tmp_path / "run")[-1]["eval_loss"] < metrics(parent)[-1]["loss"]
    )
    for name in targets:
        assert np.linalg.matrix_rank(arrays(outcome.model)[name] - arrays(before)[name], 1e-5) == 2
    assert stored_names(tmp_path / "run", "mean") == {
        f"{n}.lora_{s}" for n in targets for s in "ab"
    }

    based("export", "--checkpoint=run", "--output=export")
    assert arrays(merged := based_jax.load("export")).keys() == arrays(before).keys()
    assert_same_bits(merged, outcome.model)
    trainer = trainer_of(config)
    wanted = {"weights": trainer.abstract_state().weights}
    stored = restore_newest(tmp_path / "run/checkpoints", wanted).arrays["weights"]
    np.testing.assert_equal(arrays(before), {name: stored[name] for name in arrays(before)})
    apart = trainer.adapted.build_apart(stored)(TOKENS)[0]
    assert_close(merged(TOKENS)[0], apart, 1e-5)
    assert abs(before(TOKENS)[0] - apart).max() > 0.1


def test_distillation_is_the_formula_in_float64(parent, monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", 8000)  # Five slices, the last of them padded.
    distill = f"distill={{teacher: {parent}, weight: 0.7, temperature: 2}}"
    trainer = trainer_of(config := small(distill, "model.width=8", "model.vocab_size=270"))
    state, batch = trainer.initial_state(), open_data(config).batch(0, range(4))
    batch.labels[:, :5] = -100
    models = trainer.adapted.build(state.weights), based_jax.load(parent)
    ours, theirs = (np.float64(model(batch.tokens)[0][:, 5:]) for model in models)
    target = log_softmax(theirs / 2, -1)
    divergence = (np.exp(target) * (target - log_softmax(ours / 2, -1)[..., :264])).sum(-1).mean()
    hard = -np.take_along_axis(log_softmax(ours, -1), batch.labels[:, 5:, None], -1).mean()
    state, got = trainer.step(state, batch, 0.01)
    assert [got["divergence"], got["cross_entropy"]] == pytest.approx([divergence, hard], rel=1e-4)
    assert got["loss"] == pytest.approx(0.7 * 4 * divergence + 0.3 * hard, rel=1e-4)
    for _ in range(10):
        state, later = trainer.step(state, batch, 0.01)
    assert later["loss"] < got["loss"] - 0.05


def test_a_run_refuses_another_teacher(parent):
    based_jax.save(model := based_jax.load(parent), "first")
    based_jax.save(jax.tree.map(lambda x: x * 2, model), "second", tokenizer="bytes")
    based_jax.train(small("distill.teacher=first", "train.steps=1", "data.eval=[]"), "run")
    based_jax.train(small(f"distill.teacher={parent}", "train.steps=1", "data.eval=[]"), "run")
    with pytest.raises(ValueError, match="does not give its teacher .*parent"):
        based_jax.train(small("distill.teacher=second", "data.eval=[]"), "run")


def test_a_sweep_of_branches_knows_its_parent_and_teacher_by_their_weights(parent):
    based_jax.save(model := based_jax.load(parent), "teacher")
    config = small(f"train.branch_from={parent}", "train.branch_step=4", "distill.teacher=teacher")
    first = based_jax.sweep(config, "sweep")["points"]
    assert (
        based_jax.sweep(config, "sweep", overrides="distill.teacher=./teacher")["points"] == first
    )
    assert len(os.listdir("sweep/runs")) == 1
    shutil.rmtree("teacher")
    based_jax.save(jax.tree.map(lambda x: x * 2, model), "teacher", tokenizer="bytes")
    with pytest.raises(ValueError, match="the teacher .* changed since the sweep began"):
        based_jax.sweep(config, "sweep")


RECIPES = {
    "muon and wsd": ["optimizer.kind=muon", *WSD, "model.dropout=0.1"],
    "lora on completions": [
        *("lora.rank=2", "train.init_from={}", "data.prompt_field=prompt"),
        *("data.train=sums.jsonl", "data.eval=sums.jsonl"),
    ],
    "a teacher and frozen weights": ["distill.teacher={}", "train.freeze=embedding"],
    "a branch": ["train.branch_from={}", "train.branch_step=2", *WSD],
    "from python": ["train.microbatches=2"],
}


def cook(recipe, parent, workdir, callbacks=()):
    own = {"optimizer": optax.lion(optax.linear_schedule(0.01, 0, 6)), "objective": z_loss}
    config = small(*(change.format(parent) for change in RECIPES[recipe]))
    options = own if recipe == "from python" else {}
    return based_jax.train(config, workdir, callbacks=callbacks, **options).model


def die_at_step_5(step, model, row):
    if step == 5:
        while not os.path.exists("cut/checkpoints/4"):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [*map(exhaustive, list(RECIPES)[:-1]), "from python"])
def test_a_killed_run_resumes_bit_for_bit(recipe, parent, tmp_path, capsys):
    program = (
        "import sys, tests.training.test_recipes as t; t.cook(*sys.argv[1:], [t.die_at_step_5])"
    )
    root = {"PYTHONPATH": str(pathlib.Path(__file__).parents[2])}
    command = [sys.executable, "-c", program, recipe, parent, "cut"]
    assert subprocess.run(command, env=os.environ | root).returncode == -signal.SIGKILL
    assert_same_bits(cook(recipe, parent, "cut"), cook(recipe, parent, "whole"))
    said = capsys.readouterr().err
    assert "Resuming from step 4" in said and "WARNING" not in said
    cut, whole = ([row["loss"] for row in metrics(tmp_path / name)] for name in ("cut", "whole"))
    assert cut == whole


@pytest.mark.sharded
@pytest.mark.parametrize(
    "own", [False, exhaustive(True)], ids=["every recipe at once", "from python"]
)
def test_one_mesh_trains_as_another_does(own, tmp_path):
    wide = "train.batch_size=16", "train.steps=3", "model.mixers.taylor.heads=2", "data.eval=[]"
    options = {"optimizer": optax.adafactor(0.01, min_dim_size_to_factor=16), "objective": z_loss}
    changes = ["train.microbatches=2"]
    if not own:
        based_jax.train(small(*wide, "train.steps=1"), "parent")
        changes = ["train.branch_from=parent", "train.branch_optimizer=false", "lora.rank=2"]
        changes += ["distill={teacher: parent, weight: 0.5}", "train.unfreeze=blocks.0"]
        changes += ["optimizer.kind=muon", "data.prompt_field=prompt", "data.train=sums.jsonl"]
    losses = []
    for name, mesh in ("plain", "{}"), ("split", "{fsdp: 2, tensor: 2, sequence: 2}"):
        config = small(*wide, *changes, f"mesh={mesh}")
        model = based_jax.train(config, name, **(options if own else {})).model
        losses.append([row["loss"] for row in metrics(tmp_path / name)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert model.blocks[0].mlp.out.kernel[...].addressable_shards[0].data.shape == (16, 8)
    if own:
        with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"))):
            sampling = {"temperature": 1.0, "key": jax.random.key(0)}
            assert len(based_jax.generate(model, [[1]], max_new_tokens=2, **sampling)[0]) == 2
        got, want = (
            based_jax.evaluate(m, data="text.txt", max_tokens=64) for m in (model, "plain")
        )
        assert got["loss"] == pytest.approx(want["loss"], rel=1e-4)


@pytest.mark.sharded
def test_muons_momentum_is_split_as_its_weights_are():
    state = trainer_of(
        small("optimizer.kind=muon", "mesh.fsdp=8", "train.batch_size=8")
    ).initial_state()
    matrices = [x for x in jax.tree.leaves(state.optimizer) if x.ndim == 2 and 16 in x.shape]
    assert len(matrices) > 10 and all(
        x.addressable_shards[0].data.size * 8 == x.size for x in matrices
    )


@pytest.mark.bucket
def test_weights_and_biases_gets_every_row_offline(tmp_path, monkeypatch):
    """Marked so as to run where there is no network."""
    settings = {"MODE": "offline", "ERROR_REPORTING": "false"}
    for name, value in (
        settings | {f"{n}_DIR": str(tmp_path) for n in ("CACHE", "CONFIG", "DATA")}
    ).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    config = small("train.wandb_project=recipes")
    based_jax.train(config, "run", callbacks=[stop_at(3)])
    based_jax.train(config, "run")
    records = [
        r for path in sorted(tmp_path.glob("run/wandb/*-run-*/*.wandb")) for r in records_in(path)
    ]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(runs) == 2 and len({(run.run_id, run.project) for run in runs}) == 1
    assert runs[0].project == "recipes" and "model" in [item.key for item in runs[0].config.update]
    got = {}
    for record in (record for record in records if record.HasField("history")):
        row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        got.setdefault(row["step"], {}).update({k: x for k, x in row.items() if k[0] != "_"})
    assert list(got.values()) == metrics(tmp_path / "run") and "eval_loss" in got[6]


def records_in(path):
    """Its log is LevelDB's, after seven bytes of its own. A short one fits in a block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()[7:]
    while data:
        size, kind = int.from_bytes(data[4:6], "little"), data[6]
        assert kind == 1
        yield Record.FromString(data[7 : 7 + size])
        data = data[7 + size :]


def test_weights_and_biases_is_asked_for_by_name(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ValueError, match="install the `wandb` extra"):
        based_jax.train(small("train.wandb_project=recipes"), "run")
    assert not (tmp_path / "run").exists()
