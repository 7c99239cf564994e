import dataclasses

import jax
import numpy as np
import optax
import pytest

from based_jax.config.schema import Config, OptimizerConfig, TrainConfig
from based_jax.data.batches import Batch
from based_jax.model.weights import weights_of
from based_jax.system.mesh import MeshConfig, make_mesh
from based_jax.training.schedule import Schedule
from based_jax.training.step import Trainer, TrainState
from tests.kernels.backends import assert_close
from tests.model.small import CONFIG, small_model

MODEL = dataclasses.replace(CONFIG, layers=("conv", "taylor"))
TOKENS = np.random.default_rng(0).integers(0, 40, (4, 13))
BATCH = Batch(TOKENS[:, :-1], np.where(TOKENS[:, 1:] < 9, -100, TOKENS[:, 1:]))


def make_trainer(**train):
    config = Config(model=MODEL, train=TrainConfig(batch_size=4, **train))
    return Trainer(config, make_mesh(MeshConfig(), jax.devices()[:1]))


def fresh_weights():
    return jax.tree.map(jax.numpy.copy, weights_of(small_model(MODEL)))


def test_updates_are_optax_adamw_and_a_non_finite_step_is_skipped():
    trainer, want = make_trainer(), fresh_weights()
    decayed = {name: name != "embedding" and not name.endswith("bias") for name in want}
    adamw = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(0.01, 0.9, 0.95, weight_decay=0.1, mask=decayed)
    )

    @jax.jit
    def plain_step(weights, moments):
        updates, moments = adamw.update(
            trainer.loss_and_gradient(weights, BATCH)[1], moments, weights
        )
        return optax.apply_updates(weights, updates), moments

    state, moments = trainer.initial_state(fresh_weights()), adamw.init(want)
    for _ in range(3):
        state, results = trainer.step(state, BATCH._replace(tokens=BATCH.tokens + 40), 0.01)
        assert np.isnan(results["loss"]) and results["failures"] == 1
        state, results = trainer.step(state, BATCH, 0.01)
        assert results["gradient_norm"] > 1 and results["failures"] == 0
        want, moments = plain_step(want, moments)
    assert_close(state.weights, want, 1e-5)


@pytest.mark.parametrize("options", [{"microbatches": 2, "remat": "full"}, {"remat": "matmuls"}])
def test_accumulation_and_rematerialisation_change_nothing(options):
    got, want = (
        jax.jit(make_trainer(**o).loss_and_gradient)(fresh_weights(), BATCH) for o in (options, {})
    )
    assert_close(got, want, 1e-5)


def test_the_papers_schedule():
    schedule = Schedule.of(OptimizerConfig(), 20_000)
    want = optax.warmup_cosine_decay_schedule(1e-6, 8e-4, 200, 20_000, 8e-5)
    for step in (0, 1, 199, 200, 201, 7000, 19_999):
        assert schedule.rate(step) == pytest.approx(float(want(step)), rel=1e-4)


@pytest.mark.parametrize("step", [50, 200, 9000, 20_000])
def test_a_later_end_makes_no_jump(step):
    before = Schedule.of(OptimizerConfig(), 20_000)
    after = before.ending_as(Schedule.of(OptimizerConfig(), 60_000), step)
    assert after.rate(step) == pytest.approx(before.rate(step))
    assert after.rate(60_000) == pytest.approx(8e-5)


def test_no_two_microbatches_share_a_key():
    def objective(model, batch):
        return 0.0, {"draws": jax.random.uniform(batch.key)}

    trainer, weights = make_trainer(microbatches=2), fresh_weights()

    @jax.jit
    def measure(batch, step):
        return trainer.measure(TrainState(weights, None, step, 0, 0, objective), batch).figures

    # Only one microbatch has labels at a time, so the figure is that one's own draw.
    halves = [np.where(np.arange(4)[:, None] == row, TOKENS[:, 1:], -100) for row in (0, 3)]
    batches = [BATCH._replace(labels=labels) for labels in halves]
    assert len({float(measure(b, step)["draws"]) for b in batches for step in (0, 1)}) == 4
