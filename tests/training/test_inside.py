"""What layers record in training: losses, variables, diagnostics and the first that fails."""

import jax
import numpy as np
import pytest
from flax import nnx

import based_jax
from based_jax.data.batches import Batch
from based_jax.model.weights import weights_of
from based_jax.system.mesh import make_mesh
from based_jax.training import diagnostics
from based_jax.training.step import Trainer
from tests.blocks import parts
from tests.cli.commands import based, metrics, mistake, write_text
from tests.kernels.backends import exhaustive

HOME = parts.__name__
SMALL = ["model.layers=small_conv,small_conv", "model.width=8", "data.length=8"]
RECORDING = f"model.mlp={HOME}:Recording"
TOKENS = np.random.default_rng(0).integers(256, size=(2, 8, 8), dtype=np.int32)
BATCH = Batch(*TOKENS)


def trainer_of(*settings, **own):
    config = based_jax.load_config("tiny", [*SMALL, *settings])
    return Trainer(config, make_mesh(config.mesh), **own)


def stepped(trainer):
    with jax.set_mesh(trainer.mesh):
        return jax.device_get(trainer.step(trainer.initial_state(), BATCH, 0.1))


def observed(trainer, state=None):
    with jax.set_mesh(trainer.mesh):
        figures = trainer.observe(state or trainer.initial_state(), BATCH, 0.1)
    return {name: float(x) for name, x in figures.items()}


@pytest.mark.parametrize(
    "settings, calls",
    [
        exhaustive((), 1),
        (("train.remat=full", "train.microbatches=2"), 2),
        pytest.param(("mesh={fsdp: 4, tensor: 2}",), 1, marks=pytest.mark.sharded),
    ],
)
def test_a_sown_loss_is_trained_and_a_variable_is_kept(settings, calls):
    state, figures = stepped(trainer_of(RECORDING, "model.mlp.weight=0.5", *settings))
    assert figures["auxiliary_loss"] == pytest.approx(1)
    assert figures["loss"] == pytest.approx(np.log(264), abs=0.1)
    assert state.weights["blocks.1.mlp.pulled"] == pytest.approx(0.9)  # Adam's first step.
    assert state.weights["blocks.1.mlp.calls"] == calls


def test_an_objective_finds_what_was_sown():
    def objective(model, batch):
        loss = batch.cross_entropy(model)
        (place,) = nnx.state(model, nnx.Intermediate)["blocks"][1]["mlp"]["place"].get_value()
        return loss, {"place": place[1]}

    trainer = trainer_of(
        RECORDING, "train.remat=full", "train.update_variables=false", objective=objective
    )
    state, figures = stepped(trainer)
    assert figures["place"] == -3 and state.weights["blocks.1.mlp.calls"] == 0


def test_a_step_that_is_not_finite_keeps_no_variable():
    state, figures = stepped(trainer_of(RECORDING, "model.mlp.weight=.inf"))
    assert figures["failures"] == 1 and state.weights["blocks.0.mlp.calls"] == 0


def test_flaxs_dropout_draws_anew_in_training_and_is_off_afterwards():
    trainer = trainer_of(f"model.mlp={HOME}:WithFlaxLayers")
    state, _ = stepped(trainer)
    assert state.weights["blocks.0.mlp.dropout.rngs.count"] == 1
    assert trainer.adapted.build(state.weights).blocks[0].mlp.dropout.deterministic


def test_the_sizes_are_those_of_the_real_step():
    trainer = trainer_of(RECORDING)
    state = trainer.initial_state()
    before, seen = jax.device_get(state.weights), observed(trainer, state)
    after = stepped(trainer)[0].weights
    gradient = jax.jit(trainer.loss_and_gradient)(before, BATCH)[1]

    def size(arrays):
        return np.sqrt(np.mean(np.concatenate([np.ravel(x) for x in arrays]) ** 2))

    names = [name for name in trainer.trained if name.startswith("blocks.1.")]
    model = trainer.adapted.build(before)
    h = before["embedding"][TOKENS[0]]
    first, history, _ = jax.jit(lambda b: b(h, b.init_state(8)))(model.blocks[0])
    want = {
        "blocks.1.update": size(after[name] - before[name] for name in names),
        "blocks.1.gradient": size(gradient[name] for name in names),
        "embedding.activation": size([h]),
        "blocks.0.activation": size([first]),
        "blocks.0.state": size([history.mixers["mixer"].history]),
        "blocks.1.mlp.place": -1,
        "blocks.1.mlp.place.rms": 5**0.5,
        "blocks.1.mlp.pull": 1,
    }
    assert {name: seen[name] for name in want} == pytest.approx(want, rel=1e-4)


@pytest.mark.slow
def test_diagnostics_change_no_weight_and_are_drawn(tmp_path):
    settings, text = [*SMALL, RECORDING, "train.steps=4", "model.dropout=0.1"], write_text(tmp_path)
    plain, watched = (
        based_jax.train(
            based_jax.load_config("tiny", [*settings, *more]), tmp_path / name, data=text
        )
        for name, more in [("plain", []), ("watched", ["train.diagnostics_every=2"])]
    )
    np.testing.assert_equal(*(jax.device_get(weights_of(run.model)) for run in (plain, watched)))
    assert plain.metrics.keys() == watched.metrics.keys()
    rows = metrics(tmp_path / "watched")
    assert [row["step"] for row in rows if "blocks.1.gradient" in row] == [1, 2, 4]
    output = f"--output={tmp_path / 'plot.png'}"
    lines = based("plot", tmp_path / "watched", output)["lines"]
    drawn = {(line["line"], line["y"]) for line in lines if line["points"] == 3}
    assert {("blocks.1", y) for y in ("activation", "update", "state", "mlp.pull")} < drawn
    both = tmp_path / "watched", tmp_path / "plain"
    assert "give one run" in mistake("plot", *both, "--y=gradient", output)


@pytest.mark.parametrize(
    "where, words",
    [
        ("output", "first output that is not finite is that of layer 1 (bad)"),
        ("gradient", "the first gradient that is not is in layer 1 (bad)"),
        exhaustive("loss", "The loss that layer 1 (bad) sows"),
    ],
)
def test_the_first_layer_that_is_not_finite_is_named(where, words):
    bad = f"model.per_layer.bad.mlp={{kind: {HOME}:Spoiling, where: {where}}}"
    trainer = trainer_of("model.layers=none,bad,none", "model.mixers.bad.kind=none", bad)
    assert words in diagnostics.first_fault(observed(trainer), trainer.config.model)


@pytest.mark.slow
def test_a_run_that_fails_says_where(tmp_path):
    settings = [*SMALL, f"model.mlp={HOME}:Spoiling", "train.require_causal=false"]
    where = f"--workdir={tmp_path / 'run'}", f"--data={write_text(tmp_path)}"
    assert "layer 0 (small_conv)" in mistake("train", *where, "--config=tiny", "--set", *settings)


def test_the_compiled_step_names_its_layers_and_does_not_depend_on_diagnostics():
    def lowered(*settings):
        trainer = trainer_of("model.depth=4", *settings)
        with jax.set_mesh(trainer.mesh):
            return trainer.step.lower(trainer.abstract_state(), BATCH, 0.1)

    assert lowered().as_text() == lowered("train.diagnostics_every=1").as_text()
    assert all(f"blocks.{index}" in lowered().as_text(debug_info=True) for index in (0, 3))
