"""Eight simulated devices give one device's numbers. Run by `make test-sharded`."""

import dataclasses
import functools
import re
import shutil

import jax
import numpy as np
import pytest

import based_jax
from based_jax import mixers
from based_jax.config.schema import Config, DataConfig, TrainConfig
from based_jax.data.batches import Batch
from based_jax.description.rehearsal import lower_step
from based_jax.model.weights import Blueprint, weights_of
from based_jax.system.mesh import BatchLayout, MeshConfig, make_mesh
from based_jax.training.step import Trainer
from pallas_kernels.errors import UserError
from tests.cli.commands import SMALL, based, metrics, write_text
from tests.kernels.backends import assert_close, exhaustive, random_segments
from tests.model.small import CONFIG, small_model

pytestmark = pytest.mark.sharded

MODEL = dataclasses.replace(
    CONFIG,
    width=32,
    layers=("conv", "taylor", "window"),
    mixers={
        "taylor": mixers.TaylorConfig(heads=8, feature_dim=4, decay=True),
        # Longer than one device's stretch of eight tokens.
        "window": mixers.WindowConfig(heads=8, window=12),
    },
)
RECURRENT = dataclasses.replace(
    MODEL,
    layers=("delta", "decay", "gla", "linear"),
    mixers={
        "delta": mixers.GatedDeltaNetConfig(heads=2, key_dim=8),
        "decay": mixers.ScalarDecayConfig(heads=2, key_dim=4, taps=10),
        "gla": mixers.GLAConfig(heads=2),
        "linear": mixers.LinearConfig(heads=2),
    },
)
LENGTH = 64


def make_trainer(axes, model=MODEL, length=LENGTH, **train):
    mesh = MeshConfig(**{"data": 1, **axes})
    train = TrainConfig(**{"batch_size": 8, **train})
    config = Config(model=model, data=DataConfig(length=length), train=train, mesh=mesh)
    return Trainer(config, make_mesh(mesh, jax.devices()[: np.prod([1, *axes.values()])]))


def loss_and_gradient(axes, documents, **train):
    trainer = make_trainer(axes, **train)
    tokens = np.random.default_rng(0).integers(0, 40, (2, 8, LENGTH), np.int32)
    ids = random_segments(0, 8, LENGTH) if documents else None
    if documents:
        ids[1] = np.repeat([1, 2, 0, 2, 1, 1, 2, 1], 8)  # Whole stretches: empty, joined, parted.
        tokens[1][ids == 0] = -100
    batch = BatchLayout(trainer.mesh, 8).place(Batch(*tokens, ids))
    # Small enough that float32 rounding, in another order, stays well under the tolerance.
    weights = {n: w if w.ndim == 1 else w / 2 for n, w in weights_of(small_model(MODEL)).items()}
    with jax.set_mesh(trainer.mesh):
        weights = jax.device_put(jax.device_get(weights), trainer.shardings.weights)
        return jax.device_get(jax.jit(trainer.loss_and_gradient)(weights, batch))


@functools.cache
def on_one_device(documents):
    return loss_and_gradient({}, documents)


@pytest.mark.parametrize(
    "axes, documents, train",
    [
        ({"data": 8}, False, {}),
        ({"fsdp": 8}, False, {}),
        ({"tensor": 8}, False, {}),
        ({"sequence": 8}, False, {}),
        ({"sequence": 8}, True, {}),
        ({"data": 2, "fsdp": 2, "tensor": 2}, True, {}),
        ({"data": 2, "sequence": 4}, True, {"remat": "matmuls"}),
        ({"fsdp": 2, "tensor": 2, "sequence": 2}, True, {"microbatches": 2, "remat": "full"}),
    ],
    ids=str,
)
def test_losses_and_gradients_match_one_device(axes, documents, train):
    assert_close(loss_and_gradient(axes, documents, **train), on_one_device(documents), 1e-5)


def test_weights_are_drawn_into_their_shards_and_are_the_same():
    whole = make_trainer({}).initial_state().weights
    state = make_trainer({"fsdp": 4, "tensor": 2}).initial_state()
    for tree in (state.weights, state.optimizer["mean"]):
        assert tree["blocks.0.mlp.gate.kernel"].addressable_shards[0].data.shape == (8, 32)
    jax.tree.map(np.testing.assert_array_equal, state.weights, whole)


@pytest.mark.parametrize("model", [MODEL, exhaustive(RECURRENT)], ids=["based", "gated"])
def test_a_million_tokens_take_an_eighth_of_the_memory_and_stay_put(model):
    def compiled(axes):
        return lower_step(make_trainer(axes, model, length=1 << 20, batch_size=1)).compile()

    one, eight = compiled({}), compiled({"sequence": 8})
    share = eight.memory_analysis().temp_size_in_bytes / one.memory_analysis().temp_size_in_bytes
    print(f"share of one device's memory: {share:.3f}")
    assert share < 0.15
    moved = re.findall(r"= (.*) (?:all-\S+|collective-\S+|reduce-scatter)\(", eight.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(moved))
    assert shapes and max(np.prod(list(map(int, s.split(",")))) for s in shapes) < 1 << 14


def test_full_attention_refuses_a_split_sequence_by_name():
    with pytest.raises(UserError, match="mixer 'attention' needs the whole sequence"):
        make_trainer({"sequence": 2}, model=CONFIG)


def test_generation_runs_sharded():
    blueprint, model = Blueprint(CONFIG), small_model()
    shardings = blueprint.shardings(make_mesh(MeshConfig(data=2, fsdp=2, tensor=2)))
    sharded = blueprint.build(jax.device_put(weights_of(model), shardings))
    generate = functools.partial(
        based_jax.generate, prompts=[[1], [2, 3], [4] * 9, [5]], max_new_tokens=8
    )
    assert generate(sharded) == generate(model)


def test_a_run_resumes_and_is_evaluated_on_other_meshes(tmp_path):
    text, first, second = write_text(tmp_path), tmp_path / "first", tmp_path / "second"
    command = [
        "train",
        *SMALL,
        "train.steps=10",
        "train.checkpoint_every=5",
        "--data",
        text,
        "--eval_data",
        text,
    ]
    based(*command, "--workdir", first, "--set=mesh.fsdp=4")
    shutil.copytree(first, second, ignore=shutil.ignore_patterns("10"))
    based(*command, "--workdir", second, "--set", "mesh.sequence=2", "mesh.tensor=2")
    want = metrics(first)[-1]
    assert metrics(second)[-1]["loss"] == pytest.approx(want["loss"], rel=1e-5)
    result = based("eval", "--checkpoint", first, "--set", "mesh.tensor=2", "mesh.sequence=4")
    assert result["loss"] == pytest.approx(want["eval_loss"], rel=1e-5)
