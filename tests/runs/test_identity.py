"""A resumed run is the same work, and its record stays true."""

import dataclasses
import functools
import json
import pathlib
import shutil

import jax
import jax.numpy as jnp
import optax
import pytest

import based_jax
from based_jax.config.schema import TrainConfig
from based_jax.data.training_data import open_data
from based_jax.mixers import TaylorConfig
from based_jax.nn.settings import Affects
from based_jax.runs.identity import Record, Work, probes_agree, with_stored_defaults
from based_jax.runs.run_folder import RunFolder
from based_jax.system.mesh import make_mesh
from based_jax.training import own_code
from based_jax.training.step import Trainer
from tests.cli.commands import mistake
from tests.kernels.backends import exhaustive
from tests.training.small_runs import assert_same_bits, bare, stop_at, write_data
from tests.training.test_python import Keeper, new_model, z_loss


def brief(*changes):
    return bare("train.steps=2", "data.eval=[]", *changes)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_data(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        based_jax.train(brief("train.checkpoint_every=1"), "base")
    return folder / "base"


@pytest.fixture
def base(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "base")


def records(run):
    return [pathlib.Path(run, name).read_text() for name in ("run.json", "config.yaml")]


def refused(message, config, run="run", **options):
    before = records(run)
    for _ in range(2):  # A refusal must not make the next attempt pass.
        with pytest.raises(ValueError, match=message):
            based_jax.train(config, run, **options)
    assert records(run) == before


@pytest.mark.parametrize("key", ["init_from", "branch_from"])
@pytest.mark.parametrize(
    "change, message",
    [
        ("model.norm_epsilon=0.1", "there, the model has norm_epsilon=1e-05"),
        ("data={tokenizer: dna, train: [a.txt], length: 16}", "has another tokenizer"),
    ],
)
def test_first_weights_are_known_by_their_settings_and_tokenizer(key, change, message, base):
    pathlib.Path("a.txt").write_text("ACGT" * 20)
    with pytest.raises(ValueError, match=f"{message}.*train.strict_init=false"):
        based_jax.train(brief(f"train.{key}=base", "train.steps=3", change), "run")


def test_first_weights_of_the_same_shapes_with_other_heads_are_refused():
    two = brief("model.layers=[window]", "model.mixers.window.heads=2")
    based_jax.save(new_model(two), "export", tokenizer="bytes")
    with pytest.raises(ValueError, match=r"there, layer 0 \(window\) has heads=2"):
        based_jax.train(brief("model.layers=[window]", "train.init_from=export"), "run")


def test_other_settings_for_first_weights_may_be_asked_for_and_some_are_free(base):
    start = "train.init_from=base", "train.steps=1"
    based_jax.train(brief(*start, "model.dropout=0.1", "model.dtype=bfloat16"), "free")
    based_jax.train(brief(*start, "model.norm_epsilon=0.1", "train.strict_init=false"), "asked")
    assert "strict_init: false" in records("asked")[1]
    with pytest.raises(ValueError, match="lora would adapt random weights"):
        based_jax.train(brief("lora.rank=1"), "lora")


def test_other_first_weights_are_refused(base):
    based_jax.train(brief("train.init_from=base"), "run")
    refused("first weights", brief("train.init_from=base", "train.init_step=1"))
    refused("first weights", brief())
    refused("first weights", brief(), model=new_model(brief()))
    shutil.move("base", "moved")
    based_jax.train(brief("train.init_from=moved"), "run")
    shutil.rmtree("moved")
    assert based_jax.train("run/config.yaml", "run").metrics["finished"]


def test_another_model_in_memory_is_refused_and_the_runs_own_is_not():
    first = new_model(brief())
    outcome = based_jax.train(brief(), "run", model=first)
    refused("first weights", brief(), model=jax.tree.map(lambda x: x * 1.01, first))
    rounded = jax.tree.map(lambda x: jnp.nextafter(x, 2 * x), first)
    for model in None, rounded, outcome.model:
        assert_same_bits(based_jax.train(brief(), "run", model=model).model, outcome.model)


@pytest.mark.slow
def test_a_student_keeps_to_its_step_of_a_teacher_that_trains_on(base):
    config = brief("distill.teacher=base", "train.steps=3")
    based_jax.train(config, "run", callbacks=[stop_at(1)])
    whole = based_jax.train(config, "whole").model
    based_jax.train(brief("train.steps=3"), "base")
    assert_same_bits(based_jax.train(config, "run").model, whole)
    assert RunFolder("run").read_config().distill.step == 2
    shutil.rmtree("base/checkpoints/2")
    refused("has no checkpoint 2", config)


def test_data_that_was_left_out_is_not_said_to_have_changed(base):
    refused("this command does not give its data", brief("data.train=[]"), "base")


def test_a_teacher_is_known_by_its_settings(base):
    based_jax.save(based_jax.load("base"), "teacher")
    based_jax.train(config := brief("distill.teacher=teacher", "train.steps=3"), "run")
    path = pathlib.Path("teacher/config.json")
    path.write_text(path.read_text().replace("1e-05", "0.1"))
    refused("teacher's settings", config)


@pytest.mark.slow
def test_other_own_code_is_refused_whatever_else_changes():
    own = {"optimizer": optax.sgd(0.1), "objective": z_loss}
    based_jax.train(brief(), "run", **own)
    other = brief("train.microbatches=2")
    refused("its optimizer gave other values", other, **own | {"optimizer": optax.sgd(0.11)})
    refused("its objective", other, **own | {"objective": functools.partial(z_loss, weight=0.11)})
    assert "begun from Python" in mistake("train", "--config=run/config.yaml", "--workdir=run")
    assert based_jax.train(other, "run", **own).metrics["finished"]


@pytest.mark.slow
def test_an_edited_mixer_is_refused(monkeypatch):
    config = brief(f"model.mixers.mine.kind={Keeper.kind}", "model.layers=[mine]")
    for _ in range(2):
        based_jax.train(config, "run")
    call = Keeper.__call__
    monkeypatch.setattr(Keeper, "__call__", lambda self, x, *a, **k: call(self, 1.01 * x, *a, **k))
    refused("its mixer mine", config)


def dropping_at(step):
    return optax.adam(optax.piecewise_constant_schedule(1e-3, {step: 0.1}))


def scheduled(end):
    return optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-4, 2000, end))


@pytest.mark.parametrize(
    "first, second, same",
    [
        (optax.sgd(0.1), optax.chain(optax.scale(2), optax.scale(-0.05)), True),
        (optax.adam(1e-6), optax.adam(1.01e-6), False),
        (optax.adam(0.1), optax.adam(0.1, b2=0.95), False),
        (optax.adamw(0.1, weight_decay=0.1), optax.adamw(0.1, weight_decay=0.11), False),
        (optax.sgd(0.1), optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1)), False),
        (optax.adam(0.1, eps=1e-8), optax.adam(0.1, eps=1e-6), False),
        (dropping_at(4000), dropping_at(4200), False),
        exhaustive(optax.lbfgs(memory_size=2), optax.lbfgs(memory_size=1), False),
        (scheduled(50_000), scheduled(60_000), False),
    ],
)
@pytest.mark.slow
def test_an_optimizer_is_known_by_its_updates(first, second, same):
    config = brief()
    trainers = (Trainer(config, make_mesh(config.mesh), own) for own in (first, second))
    found = (own_code.contents(trainer, None, None)["optimizer"] for trainer in trainers)
    assert probes_agree(*found) == same


def near(teacher, model, batch):
    return batch.mean(((batch.features(model) - batch.features(teacher)) ** 2).sum(-1))


def test_an_objective_is_known_by_the_arrays_that_it_binds():
    config = brief()

    def probe(teacher):
        objective = jax.tree_util.Partial(near, teacher)
        trainer = Trainer(config, make_mesh(config.mesh), objective=objective)
        return own_code.contents(trainer, open_data(config), trainer.live_objective())["objective"]

    first = probe(teacher := new_model(config))
    assert probes_agree(first, probe(teacher))
    assert not probes_agree(first, probe(jax.tree.map(lambda x: 1.1 * x, teacher)))


def test_a_lower_limit_spares_the_checkpoints_that_were_kept():
    every = "train.checkpoint_every=1"
    based_jax.train(brief(every, "train.steps=3", "train.keep_checkpoints=9"), "run")
    begun = json.loads(records("run")[0])
    for steps in 5, 6:
        based_jax.train(brief(every, f"train.steps={steps}", "train.keep_checkpoints=1"), "run")
    assert RunFolder("run").steps() == [1, 2, 3, 6]
    now = json.loads(records("run")[0])
    assert now | {"history": [], "kept": []} == begun
    assert now["history"] == [
        {"step": 3, "changes": {"train.steps": 5, "train.keep_checkpoints": 1}},
        {"step": 5, "changes": {"train.steps": 6}},
    ]


def test_a_key_keeps_its_stored_value_when_its_default_changes(monkeypatch):
    record = Record(Work(config := brief()).record())
    monkeypatch.setattr(TrainConfig.__dataclass_fields__["min_steps"], "default", 7)
    later = dataclasses.replace(config, train=dataclasses.replace(config.train, min_steps=7))
    assert list(record.other_settings(Work(later), Affects.TRAINING))
    assert with_stored_defaults(later, [record]) == config
    asked = brief("train.min_steps=8")
    assert with_stored_defaults(asked, [record]) == asked


def test_a_key_that_a_record_lacks_counts_only_away_from_its_default():
    stored = Work(brief("model.layers=[taylor]")).record()
    del stored["config"]["model"]["mixers"]["taylor"]["decay"]
    for decay in False, True:
        work = Work(brief("model.layers=[taylor]", f"model.mixers.taylor.decay={decay}"))
        assert bool(list(Record(stored).other_settings(work, Affects.MODEL))) == decay


def test_another_points_setting_is_not_taken_for_an_old_default():
    unused = Record(Work(brief("model.layers=[taylor]", "model.mixers.conv.taps=7")).record())
    namesake = Record(Work(brief("model.layers=[conv]", "model.mixers.conv.kind=mamba")).record())
    plain = brief("model.layers=[conv]")
    assert with_stored_defaults(plain, [unused, namesake]) == plain


def test_the_settings_of_a_mixer_that_no_layer_has_say_nothing_of_a_default(monkeypatch):
    old = Record(Work(brief("model.layers=[taylor]")).record())
    monkeypatch.setattr(TaylorConfig.__dataclass_fields__["feature_dim"], "default", 5)
    today = "model.mixers.taylor.feature_dim=5"
    old.values["model.mixers.taylor.feature_dim"] = 16
    unused = Record(Work(brief("model.layers=[conv]", today)).record())
    for records in [old], [old, unused]:
        settled = with_stored_defaults(brief("model.layers=[taylor]", today), records)
        assert settled.model.mixers["taylor"].feature_dim == 16


def test_a_sweep_pins_each_parents_own_newest_step(base):
    shutil.rmtree(shutil.copytree("base", "young") + "/checkpoints/2")
    grid = [("young", "null"), ("base", 1), ("base", "null")]
    configs = {
        f"{run} {step}": bare(f"train.init_from={run}", f"train.init_step={step}", "train.steps=1")
        for run, step in grid
    }
    for count in 2, 1:
        based_jax.sweep(dict(list(configs.items())[: 4 - count]), "sweep")
    rows = map(json.loads, pathlib.Path("sweep/rows.jsonl").read_text().splitlines())
    assert [row["config"]["train"]["init_step"] for row in rows] == [1, 1, 2]


def test_a_run_takes_no_folder_that_holds_other_results(base):
    based_jax.save(based_jax.load("base"), "export")
    pathlib.Path("base/run.json").unlink()
    for folder in "export", "base":
        with pytest.raises(ValueError, match="is not a run, but holds"):
            based_jax.train(brief(), folder)
