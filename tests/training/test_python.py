"""`train`, `save` and `evaluate`, by their public names."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import based_jax
from based_jax.data.training_data import open_data
from tests.cli.commands import based, metrics
from tests.kernels.backends import assert_close
from tests.training.small_runs import (
    SMALL,
    arrays,
    assert_same_bits,
    bare,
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


@pytest.mark.slow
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


def z_loss(model, batch, weight=0.1):
    logits = model.logits(batch.features(model))
    z = batch.mean(jax.nn.logsumexp(logits, axis=-1) ** 2)
    return batch.cross_entropy(model) + weight * z, {"z": z}


def test_an_optimizer_and_an_objective_are_applied_as_they_are(tmp_path):
    """Against a loop written by hand. The microbatches hold different numbers of labels."""
    changes = "data.prompt_field=prompt", "data.train=sums.jsonl", "data.eval=[]"
    config = bare(*changes, "train.steps=3", "train.microbatches=2")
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


TIERS = {"none": [], "a line search": pytest.mark.exhaustive}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=TIERS.get(x, pytest.mark.slow)) for x in ODD_STATES]
)
def test_any_optimizers_state_is_stored_whole(name):
    config = bare("train.steps=4", "data.eval=[]")
    train = functools.partial(based_jax.train, config, optimizer=ODD_STATES[name])
    assert not train("cut", callbacks=[stop_at(3)]).metrics["finished"]
    assert based("verify", "cut")["sound_parts"] == 3
    assert_same_bits(train("cut").model, train("whole").model)


def average(progress):
    old = progress.averaged or progress.weights
    progress.averaged = optax.incremental_update(progress.weights, old, 0.25)
    progress.log(seen=progress.step)


def test_a_hooks_average_is_what_is_scored_saved_and_resumed(tmp_path):
    config, stepped = bare("train.log_every=4"), []
    plain = [lambda progress: stepped.append(jax.device_get(progress.weights))]
    based_jax.train(config, "plain", hooks=plain)
    want = functools.reduce(lambda old, new: optax.incremental_update(new, old, 0.25), stepped)

    def stop(progress):
        if progress.step == 3:
            progress.stop()

    assert based_jax.train(config, "run", hooks=[average, stop]).metrics["step"] == 3
    with pytest.raises(ValueError, match="give `train` that hook again"):
        based_jax.train(config, "run", hooks=[stop])
    outcome = based_jax.train(config, "run", hooks=[average])
    assert_close(arrays(outcome.model), want, 1e-6)
    assert_same_bits(outcome.model, based_jax.load("run"))
    scores = based_jax.evaluate("run", max_tokens=64)
    assert outcome.metrics["eval_loss"] == pytest.approx(scores["loss"], rel=1e-5)
    assert [row["seen"] for row in metrics(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


def test_a_schedule_free_optimizer_is_scored_on_its_average():
    free, seen = optax.contrib.schedule_free_sgd(0.1), []

    def by_optax(progress):
        state = progress.state
        seen.append(
            jax.device_get(optax.contrib.schedule_free_eval_params(state.optimizer, state.weights))
        )

    config = bare("train.steps=3")
    outcome = based_jax.train(config, "run", optimizer=free, hooks=[by_optax])
    np.testing.assert_equal(arrays(outcome.model), seen[-1])
    assert_same_bits(outcome.model, based_jax.load("run"))
    assert_same_bits(outcome.model, based_jax.train(config, "run", optimizer=free).model)


def test_figures_are_appended_and_the_file_is_never_written_again(tmp_path):
    files = set()

    def watch(step, model, row):
        files.add((tmp_path / "run/metrics.jsonl").stat().st_ino)
        return {"mine": step}

    based_jax.train(bare("train.eval_every=2"), "run", callbacks=[watch])
    assert files == {(tmp_path / "run/metrics.jsonl").stat().st_ino}
    assert [row["mine"] for row in metrics(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


def test_a_run_that_is_never_finite_is_not_told_to_use_a_checkpoint():
    def broken(model, batch):
        return batch.cross_entropy(model) * jnp.nan

    with pytest.raises(ValueError, match="No step has been finite") as caught:
        based_jax.train(bare(), "run", objective=broken)
    assert "checkpoint" not in str(caught.value)


def test_a_model_in_memory_gets_the_dropout_that_the_config_asks_for():
    model = new_model(bare())
    trained = based_jax.train(bare("model.dropout=0.5", "train.steps=1"), "run", model=model).model
    assert trained.config == dataclasses.replace(model.config, dropout=0.5)


def test_callbacks_see_each_logged_step_and_a_failure_loses_none(tmp_path):
    seen = {}

    def watch(step, model, row):
        seen[step] = model, row
        return {"size": jnp.linalg.norm(model.embedding[...])}

    def fail(step, model, row):
        return 1 / (step - 3)

    config = bare("train.log_every=3", "train.checkpoint_every=100")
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


@pytest.mark.slow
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


def test_a_bare_array_in_a_mixer_is_named(monkeypatch):
    monkeypatch.setattr(
        Keeper, "make_layers", lambda self, *_: setattr(self, "table", jnp.ones(3) * 2)
    )
    model = based_jax.ModelConfig(
        vocab_size=264, width=16, layers=("mine",), mixers={"mine": KeeperConfig()}
    )
    with pytest.raises(ValueError, match="Keeper.table is a bare array; wrap it"):
        based_jax.train(dataclasses.replace(small(), model=model), "run")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"optimizer": "adam"}, "must be an Optax transformation"),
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
        based_jax.train(bare(), "run", **options)


def test_a_model_changed_by_assignment_is_refused(tmp_path):
    model = new_model(small())
    model.blocks[0].mixer = Keeper(16, KeeperConfig(), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"at blocks\.0\.mixer; .*replace_mixers"):
        based_jax.save(model, "saved")
    assert not (tmp_path / "saved").exists()
