"""`train`, `save` and `evaluate`, by their public names."""

import dataclasses
import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import based_jax
from based_jax.data.tokenizers import numerals
from based_jax.data.training_data import open_data
from based_jax.system.mesh import make_mesh
from based_jax.training import own_code
from based_jax.training.step import Trainer
from tests.cli.commands import based, metrics, mistake
from tests.kernels.backends import assert_close
from tests.training.small_runs import (
    SMALL,
    arrays,
    assert_same_bits,
    changed,
    small,
    stop_at,
    stored_names,
    write_data,
)

FLAGS = ["--config=tiny", "--data=text.txt", "--eval_data=text.txt", "--set", *SMALL]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)


def new_model(config):
    return jax.jit(lambda: based_jax.LanguageModel(config.model, rngs=nnx.Rngs(5)))()


def test_python_and_the_commands_agree(tmp_path, capsys):
    config = based_jax.load_config("tiny", SMALL)
    outcome = based_jax.train(config, "python", data=tmp_path / "text.txt", eval_data=["text.txt"])
    printed = based("train", *FLAGS, "--workdir=command")
    assert printed.keys() == outcome.metrics.keys()
    assert printed["eval_loss"] == outcome.metrics["eval_loss"]
    assert_same_bits(outcome.model, based_jax.load("command"))

    assert based_jax.evaluate(outcome.model) == based("eval", "--checkpoint=command")
    based_jax.save(outcome.model, "saved")
    want = based("eval", "--checkpoint=saved", "--data=text.txt", "--max_tokens=40")
    tokenizer, loaded = based_jax.load_tokenizer("saved"), based_jax.load("saved")
    assert based_jax.evaluate(loaded, tokenizer, data="text.txt", max_tokens=40) == want
    assert based_jax.evaluate("saved", data="text.txt", max_tokens=40) == want
    assert (
        based_jax.evaluate(nnx.clone(loaded), "bytes", "text.txt", max_tokens=40, length=16) == want
    )
    assert want["by_position"][-1]["to"] == 15 and "WARNING" not in capsys.readouterr().err


def test_a_model_with_no_tokenizer_is_saved_with_a_warning(capsys):
    based_jax.save(model := new_model(small()), "saved")
    assert "read as bytes" in capsys.readouterr().err
    assert_same_bits(model, based_jax.load("saved"))
    assert based_jax.load_tokenizer("saved").encode("a") == [97]


def z_loss(model, batch, weight=0.1):
    logits = model.logits(batch.features(model))
    z = batch.mean(jax.nn.logsumexp(logits, axis=-1) ** 2)
    return batch.cross_entropy(model) + weight * z, {"z": z}


def test_an_optimizer_and_an_objective_are_applied_as_they_are(tmp_path):
    """Against a loop written by hand. The microbatches hold different numbers of labels."""
    changes = "data.prompt_field=prompt", "data.train=sums.jsonl", "data.eval=[]"
    config = small(*changes, "train.steps=3", "train.microbatches=2")
    model, sgd = new_model(config), optax.sgd(0.5, momentum=0.9)
    before = arrays(model)
    outcome = based_jax.train(config, "run", model=model, optimizer=sgd, objective=z_loss)
    np.testing.assert_equal(arrays(model), before)

    @functools.partial(jax.grad, has_aux=True)
    def gradient(model, tokens, labels, ids):
        logits, scored = model(tokens, segment_ids=ids)[0], labels >= 0
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels * scored)
        z = jnp.mean(jax.nn.logsumexp(logits, axis=-1) ** 2, where=scored)
        return jnp.mean(losses, where=scored) + 0.1 * z, z

    moments, data, gradient = sgd.init(model), open_data(config), jax.jit(gradient)
    for step, row in enumerate(metrics(tmp_path / "run")):
        slope, z = gradient(model, *data.batch(step, range(4))[:3])
        updates, moments = sgd.update(slope, moments)
        model = optax.apply_updates(model, updates)
        assert row["z"] == pytest.approx(float(z), rel=1e-5) and "learning_rate" not in row
    assert step == 2
    assert_close(arrays(outcome.model), arrays(model), 1e-4)


ODD_STATES = {
    "bfloat16, booleans and infinity": optax.chain(
        optax.apply_if_finite(optax.adam(0.01, mu_dtype="bfloat16"), 3),
        optax.contrib.reduce_on_plateau(accumulation_size=100),
    ),
    "a random key": optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(0)), optax.sgd(0.1)),
    "none": optax.sgd(0.1),
    "a line search": optax.lbfgs(memory_size=2),
}


@pytest.mark.parametrize(
    "name", [*list(ODD_STATES)[:-1], pytest.param("a line search", marks=pytest.mark.slow)]
)
def test_any_optimizers_state_is_stored_whole(name):
    config = small("model.layers=[conv]", "train.steps=4", "data.eval=[]")
    train = functools.partial(based_jax.train, config, optimizer=ODD_STATES[name])
    assert not train("cut", callbacks=[stop_at(3)]).metrics["finished"]
    assert based("verify", "cut")["sound_parts"] == 3
    assert_same_bits(train("cut").model, train("whole").model)


def test_a_run_notices_another_optimizer_or_objective(capsys):
    config = small("model.layers=[conv]", "train.steps=1", "data.eval=[]")

    def train(optimizer, weight=0.1):
        objective = functools.partial(z_loss, weight=weight)
        based_jax.train(config, "run", optimizer=optimizer, objective=objective)
        return capsys.readouterr().err

    train(optax.adam(0.01))
    assert "WARNING" not in train(optax.adam(0.01))
    assert "the optimizer is not the one" in train(optax.adam(0.02))
    assert "the objective is not the one" in train(optax.adam(0.02), weight=0.2)
    for other in optax.sgd(0.1), optax.lion(0.1), optax.adam(0.02, mu_dtype="bfloat16"):
        with pytest.raises(ValueError, match="not of this optimiser's form"):
            train(other)
    assert "begun from Python" in mistake("train", "--config=run/config.yaml", "--workdir=run")


def test_what_a_process_ran_before_does_not_change_a_digest():
    config = small("model.layers=[conv]", "train.microbatches=2")
    trainer = Trainer(config, make_mesh(config.mesh), optax.lion(0.1), z_loss)
    data = open_data(config)

    def digests():
        return own_code.digests(trainer, data, trainer.live_objective())

    jax.clear_caches()
    first = digests()
    jax.clear_caches()
    with jax.set_mesh(trainer.mesh):
        trainer.step.trace(trainer.abstract_state(), data.batch(0, range(4)), 0.1)
    assert digests() == first
    with jax.set_mesh(trainer.mesh):
        assert digests() == first


def scaled(teacher, name, count, model, batch):
    gap = batch.features(model)[..., :count] - batch.features(teacher)[..., :count]
    return batch.cross_entropy(model) + batch.mean((gap**2).sum(-1)), {name: gap.var()}


def test_an_objective_may_bind_a_model_and_plain_values(capsys):
    config = small("model.layers=[conv]", "train.steps=1", "data.eval=[]")

    def train(teacher):
        objective = jax.tree_util.Partial(scaled, teacher, "gap", 3)
        assert based_jax.train(config, "run", objective=objective).metrics["gap"] > 0
        return capsys.readouterr().err

    train(teacher := new_model(config))
    assert "WARNING" not in train(teacher)
    assert "the objective is not the one" in train(jax.tree.map(lambda x: 2 * x, teacher))


def test_a_models_tokenizer_is_never_silently_another(tmp_path, capsys):
    (tmp_path / "tokenizer.json").write_text(numerals(9).to_json())
    (tmp_path / "text.txt").write_text("1 2 3 4 5 " * 40)
    plain = small("model.layers=[conv]", "train.steps=1")
    config = small("model.layers=[conv]", "train.steps=1", "data.tokenizer=tokenizer.json")
    keep = [lambda step, model, row: based_jax.save(model, "best")]
    outcome = based_jax.train(config, "run", callbacks=keep)
    loaded = based_jax.load("best")
    scores = based_jax.evaluate(loaded, data="text.txt", max_tokens=64)
    assert scores["loss"] == pytest.approx(outcome.metrics["eval_loss"], rel=1e-5)
    assert "WARNING" not in capsys.readouterr().err
    based_jax.train(plain, "bytes", model=loaded)
    assert "had another tokenizer than this run's (bytes)" in capsys.readouterr().err

    shutil.rmtree("run")
    based_jax.save(outcome.model, "later")
    assert based_jax.load_tokenizer("later").encode("3") == [3]
    shutil.copy("bytes/tokenizer.json", "best")
    with pytest.raises(ValueError, match="no longer holds this model's tokenizer"):
        based_jax.save(loaded, "wrong")


def test_callbacks_see_each_logged_step_and_a_failure_loses_none(tmp_path):
    seen = {}

    def watch(step, model, row):
        seen[step] = model, row
        return {"size": jnp.linalg.norm(model.embedding[...])}

    def fail(step, model, row):
        return 1 / (step - 3)

    config = small("train.log_every=3", "train.checkpoint_every=100")
    with pytest.raises(ZeroDivisionError):
        based_jax.train(config, "run", callbacks=[watch, fail])
    assert_same_bits(seen[3][0], based_jax.load("run"))
    outcome = based_jax.train(config, "run", callbacks=[watch, stop_at(6)])
    assert list(seen) == [1, 3, 6] and "eval_loss" in seen[6][1] and outcome.metrics["finished"]
    sizes = [np.linalg.norm(model.embedding[...]) for model, _ in seen.values()]
    assert [row["size"] for row in metrics(tmp_path / "run")] == pytest.approx(sizes)


@dataclasses.dataclass(frozen=True)
class KeeperConfig:
    pass


class Keeper(based_jax.Mixer, config=KeeperConfig):
    """Holds one of each thing that is not a parameter."""

    def make_layers(self, config, parts):
        self.out = nnx.Linear(parts.width, parts.width, rngs=parts.rngs)
        self.scale = nnx.BatchStat(jax.random.normal(parts.rngs(), (parts.width,), "bfloat16"))
        self.order = nnx.Variable(jnp.arange(parts.width)[::-1] + 2**24 + 1)
        self.floor = nnx.Variable(jnp.array(-jnp.inf))
        self.mask = np.arange(parts.width) % 2 == 0
        self.key = nnx.Variable(parts.rngs())

    def init_state(self, batch_size, max_length=None):
        return jnp.zeros(batch_size)

    def __call__(self, x, state=None, *, segment_ids=None):
        x = jnp.maximum(x[..., self.order[...] - 2**24 - 1] * self.scale[...], self.floor[...])
        return self.out(x * self.mask + jax.random.normal(self.key[...], x.shape[-1:])), state


def test_only_parameters_are_trained_and_the_rest_is_kept(tmp_path):
    config = small("optimizer.decay_all=true")
    model = dataclasses.replace(config.model, layers=("mine",), mixers={"mine": KeeperConfig()})
    first = new_model(config := dataclasses.replace(config, model=model))
    based_jax.train(config, "run", model=first, callbacks=[stop_at(3)])
    trained = based_jax.train(config, "run").model
    kept = {f"blocks.0.mixer.{name}" for name in ("scale", "order", "floor", "mask", "key")}
    assert changed(first, trained) == stored_names(tmp_path / "run", "mean")
    assert changed(first, trained) == arrays(first).keys() - kept
    based_jax.save(trained, "saved")
    for loaded in map(based_jax.load, ("run", "saved")):
        assert_same_bits(loaded, trained)
        assert [x.dtype for x in jax.tree.leaves(loaded)] == [
            x.dtype for x in jax.tree.leaves(first)
        ]


def test_a_run_notices_that_its_mixer_was_edited(monkeypatch, capsys):
    mine = f"model.mixers.mine.kind={Keeper.kind}", "model.layers=[mine]"
    config = small(*mine, "train.steps=1", "data.eval=[]")
    for _ in range(2):
        based_jax.train(config, "run")
    assert "WARNING" not in capsys.readouterr().err
    monkeypatch.setattr(Keeper, "__call__", lambda self, x, state=None, **_: (self.out(x), state))
    based_jax.train(config, "run")
    assert "the mixer is not the one" in capsys.readouterr().err


def test_a_bare_array_in_a_mixer_is_named(monkeypatch):
    monkeypatch.setattr(
        Keeper, "make_layers", lambda self, *_: setattr(self, "table", jnp.ones(3) * 2)
    )
    model = based_jax.ModelConfig(264, 16, ("mine",), mixers={"mine": KeeperConfig()})
    with pytest.raises(ValueError, match="Keeper.table is a bare array; wrap it"):
        based_jax.train(dataclasses.replace(small(), model=model), "run")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"optimizer": optax.adam}, "must be an Optax transformation"),
        ({"objective": "z"}, "must be a function"),
        ({"objective": lambda model, batch: batch.features(model)}, "must return one number"),
        ({"objective": lambda model, batch: (0.0, {"loss": 1.0})}, "may not call a figure 'loss'"),
        ({"callbacks": [lambda *_: {"sample": "a"}]}, "'sample' to log, which is not a single"),
        ({"callbacks": print}, "list of functions"),
        ({"model": "runs/old"}, "must be a LanguageModel"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        based_jax.train(small(), "run", **options)


def test_a_model_changed_by_assignment_is_refused(tmp_path):
    model = new_model(small())
    model.blocks[0].mixer = Keeper(16, KeeperConfig(), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"at blocks\.0\.mixer; .*replace_mixers"):
        based_jax.save(model, "saved")
    assert not (tmp_path / "saved").exists()
