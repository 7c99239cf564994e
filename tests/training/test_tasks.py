"""Synthetic tasks through the one trainer."""

import jax
import numpy as np
import optax
import pytest

import based_jax
from based_jax.data.batches import Batch
from based_jax.data.task_data import TaskData
from based_jax.system.mesh import make_mesh
from based_jax.training.schedule import Schedule
from based_jax.training.step import Trainer
from tests.cli.commands import based, metrics, mistake
from tests.kernels.backends import assert_close

EASY = ["--config=mqar", "--set", "task={kind: mqar, vocab_size: 12, length: 8, pairs: 2}"]
EASY += ["examples.test_count=64", "train.eval_every=25"]
# At this rate twelve seeds all passed 95% within 300 steps. The preset's can stall for 700.
EASY += ["optimizer.learning_rate=0.01", "train.steps=2000"]


def test_the_papers_epoch():
    config = based_jax.load_config("mqar_paper")
    data, rows = TaskData(config), range(256)
    assert len(data.shapes) == 707 and config.train.steps == 32 * 707
    assert data.shapes[390:392] == [(64, 4), (128, 8)]
    last = data.batch(390, rows)
    assert (last.labels >= 0).sum() == 4 * (100_000 % 256)
    np.testing.assert_array_equal(data.batch(707 + 390, rows).tokens, last.tokens)
    schedule = Schedule.of(config.optimizer, config.train.steps)
    for step in (0, 706, 707, 20_000):
        want = 0.00316 * (1 + np.cos(np.pi * (step // 707) / 32)) / 2
        assert schedule.rate(step) == pytest.approx(want)


def test_steps_and_splits_draw_apart():
    data = TaskData(based_jax.load_config("mqar", ["examples.test_count=64"]))
    draws = [data.batch(step, range(64)).tokens for step in (0, 1)]
    draws += [data.held_out(split, 0).tokens for split in ("validation", "test")]
    assert len({row.tobytes() for draw in draws for row in draw}) == 256
    np.testing.assert_array_equal(data.batch(1, [5, 9]).tokens, draws[1][[5, 9]])


def test_logits_at_the_labels_alone_give_the_same_update():
    config = based_jax.load_config("mqar", ["model.vocab_size=37", "model.layers.1=attention"])
    trainer = Trainer(config, make_mesh(config.mesh))
    weights, batch = trainer.initial_state().weights, TaskData(config).batch(0, range(64))
    dense = Batch(batch.tokens, np.full_like(batch.tokens, -100))
    np.put_along_axis(dense.labels, batch.positions, batch.labels, axis=1)
    gradient = jax.jit(trainer.loss_and_gradient)
    (loss, got), (want_loss, want) = gradient(weights, batch), gradient(weights, dense)
    assert loss == pytest.approx(want_loss)
    assert optax.tree.norm(optax.tree.sub(got, want)) < 1e-5 * optax.tree.norm(want)
    texts = [gradient.lower(weights, b).as_text() for b in (batch, dense)]
    assert [f"<{64 * 16}x37xf32" in text for text in texts] == [False, True]


def test_decay_can_reach_every_weight():
    config = based_jax.load_config("mqar", ["model.layers=small_conv"])
    trainer, batch = Trainer(config, make_mesh(config.mesh)), TaskData(config).batch(0, range(64))
    before = jax.device_get(trainer.initial_state().weights)
    unscored = batch._replace(labels=np.full_like(batch.labels, -100))
    state, _ = trainer.step(trainer.initial_state(), unscored, 1.0)
    assert_close(state.weights, optax.tree.scale(0.9, before), 1e-6)


@pytest.mark.slow
def test_a_task_is_learned_stopped_and_repeated_exactly(tmp_path):
    command = ["train", *EASY, "train.stop_accuracy=0.95"]
    first, second = (based(*command, f"--workdir={tmp_path / name}") for name in "ab")
    assert first["finished"] and first["step"] < 2000 and first["eval_accuracy"] > 0.95
    losses = [[row["loss"] for row in metrics(tmp_path / name)] for name in "ab"]
    assert losses[0] == losses[1] and first["eval_loss"] == second["eval_loss"]
    assert based(*command, f"--workdir={tmp_path / 'a'}") == first
    scores = based("eval", f"--checkpoint={tmp_path / 'a'}")
    assert scores["accuracy"] > 0.85 and scores["loss"] != first["eval_loss"]
    flags = f"--checkpoint={tmp_path / 'a'}", "--prompt=1 7 2 9 2", "--max_new_tokens=1"
    logits, _ = based_jax.load(tmp_path / "a")(np.array([[1, 7, 2, 9, 2]]))
    assert based("generate", *flags)["samples"][0]["ids"] == [logits[0, -1].argmax()]


@pytest.mark.parametrize(
    "change, said",
    [
        ("task.pair=3", "did you mean task.pairs"),
        ("task.kind=other", "task.kind: unknown task 'other'; use one of"),
        ("task.pairs=5", "length must be at least 20"),
        ("task.vocab_size=64", "model.vocab_size of at least 64"),
        ("examples.test=[{lenght: 8}]", "did you mean task.length"),
        ("examples.train=[{count: 0}]", "whole number from 1"),
        ("model.layers.2=window", "items are 0 to 1"),
        ("data.train=text.txt", "draws its own examples"),
    ],
)
def test_mistakes(change, said, tmp_path):
    assert said in mistake("train", "--config=mqar", "--set", change, f"--workdir={tmp_path}/run")
    assert not (tmp_path / "run").exists()
