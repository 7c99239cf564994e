"""`model.base_width`, budgets of compute, longer tests and ladders."""

import dataclasses
import json

import jax
import numpy as np
import optax
import pytest
from etils import epath

import based_jax
from based_jax import UserError, sweeps
from based_jax.data.batches import Batch
from based_jax.model.equivalence import differences
from based_jax.model.widths import widened
from based_jax.sweeps import budgets
from based_jax.sweeps.scaling_law import Law
from based_jax.sweeps.student import critical
from based_jax.system.mesh import make_mesh
from based_jax.training.step import Trainer
from tests.cli.commands import based, mistake, write_text
from tests.kernels.backends import exhaustive

BATCH = Batch(*np.random.default_rng(0).integers(256, size=(2, 8, 8), dtype=np.int32))
SMALL = ["model.layers=[small_conv]", "data.length=8", "optimizer.weight_decay=0"]


def trainer_of(*settings, optimizer=None):
    config = based_jax.load_config("tiny", [*SMALL, *settings])
    return Trainer(config, make_mesh(config.mesh), optimizer)


def before_and_after(trainer):
    state = trainer.initial_state()
    before = jax.device_get(state.weights)
    return before, jax.device_get(trainer.step(state, BATCH, 0.01)[0].weights)


def test_at_the_base_width_nothing_changes():
    np.testing.assert_equal(
        *map(before_and_after, (trainer_of(), trainer_of("model.base_width=64")))
    )


@pytest.mark.parametrize(
    "settings, optimizer, pace",
    [((), None, 1 / 4), exhaustive(("optimizer.kind=muon",), None, 1 / 2), ((), optax.adam, 1 / 4)],
)
def test_only_matrices_with_wide_inputs_start_smaller_and_move_slower(settings, optimizer, pace):
    start, end = before_and_after(trainer_of("model.base_width=16", *settings, optimizer=optimizer))
    plain, plain_end = before_and_after(trainer_of(*settings, optimizer=optimizer))
    for name in start:
        is_wide = name.endswith("kernel") and ".conv." not in name
        np.testing.assert_allclose(start[name], plain[name] / (2 if is_wide else 1), rtol=1e-6)
        ratio = np.linalg.norm(end[name] - start[name]) / np.linalg.norm(
            plain_end[name] - plain[name]
        )
        assert ratio == pytest.approx(pace if is_wide else 1, rel=0.1), name


def test_a_wider_model_is_an_ordinary_one_with_other_scales():
    def model(*settings):
        return based_jax.load_config("tiny", ["model.layers=[window]", *settings]).model

    spelt_out = model("model.logit_scale=0.25", f"model.mixers.window.score_scale={16**0.5 / 64}")
    assert not list(differences(model("model.base_width=16"), spelt_out))
    assert len(list(differences(model("model.base_width=16"), model()))) == 2


@pytest.mark.slow
def test_activations_keep_their_size_only_with_a_base_width():
    def size(width, *settings):
        trainer = trainer_of(
            "model.layers=[attention]",
            f"model.width={width}",
            "model.mixers.attention.heads=2",
            *settings,
        )
        state = trainer.initial_state()
        for _ in range(3):
            state, _ = trainer.step(state, BATCH, 0.01)
        with jax.set_mesh(trainer.mesh):
            return float(trainer.observe(state, BATCH, 0.01)["blocks.0.activation"])

    base = size(32)
    assert 2 / 3 < size(256, "model.base_width=32") / base < 1.5 and size(256) / base > 5


def test_widening_keeps_the_heads_widths_where_it_can():
    model = based_jax.load_config("compare", ["model.mlp_width=40"]).model
    wide, odd = widened(model, 96), widened(model, 40)
    assert (wide.mixers["window"].heads, wide.mlp_width, wide.base_width) == (6, 120, 32)
    assert wide.layer("window").mixer.score_scale is None
    assert odd.mixers["taylor"].heads == 2 and odd.layer(
        "window"
    ).mixer.score_scale == pytest.approx(0.2)


def test_matching_parameters_keeps_heads_on_the_kernels_sizes():
    config = based_jax.load_config(
        "tiny", ["model.mixers.taylor.heads=2", "model.mixers.window.heads=2"]
    )
    (point,) = budgets.sized([sweeps.Point({}, config)], "parameters", [650_000], ())
    assert point.config.model.width == 128
    assert point.budgets["parameters"]["measured"] == pytest.approx(650_000, rel=0.01)


@pytest.mark.parametrize("freedom, t", [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042)])
def test_students_t_is_that_of_the_tables(freedom, t):
    assert critical(freedom) == pytest.approx(t, abs=2e-3)


def test_the_law_is_recovered_and_its_interval_covers_as_it_says():
    flops, rng = np.geomspace(1e9, 1e12, 7), np.random.default_rng(0)

    def truth(flops):
        return 1.5 + 0.4 * (flops / 1e12) ** -0.2

    assert Law.fit(flops, truth(flops))[:3] == pytest.approx((1.5, 0.4, 0.2), rel=0.01)
    covered = []
    for noise in 0.01 * rng.standard_normal((40, 8)):
        _, low, high = Law.fit(flops, truth(flops) + noise[:7]).predict(4e12)
        covered.append(low < truth(4e12) + noise[7] < high < low + 0.25)
    assert sum(covered) >= 35


@pytest.mark.exhaustive
def test_a_ladder_predicts_a_model_that_the_fit_never_saw(tmp_path):
    text = write_text(tmp_path)
    flags = [
        "--config=tiny",
        "--set",
        "model.layers=[none]",
        "data.length=8",
        "train.eval_tokens=256",
    ]
    flags += [f"--data={text}", f"--eval_data={text}", f"--workdir={tmp_path / 'ladder'}"]
    assert "needs 4 widths" in mistake("ladder", *flags, "--widths=4,8,12")
    flags += ["--widths=4,8,12,16", "--tokens_per_parameter=0.5"]
    (unseen,) = based("ladder", *flags)["predictions"]
    result = based("ladder", *flags, "--verify")
    (checked,) = result["predictions"]
    assert checked.items() > unseen.items() and checked["low"] < checked["loss"] < checked["high"]
    assert checked["flops"] / result["rungs"][-1]["flops"] == pytest.approx(4, rel=0.25)
    assert json.loads((tmp_path / "ladder" / "ladder.json").read_text())["rungs"] == result["rungs"]


TASK = [
    "model.layers=[small_conv]",
    "model.width=8",
    "examples.test_count=16",
    "train.stop_accuracy=null",
]


@pytest.mark.slow
def test_a_sweep_spends_a_budget_with_a_users_optimizer_and_tests_longer_inputs(tmp_path):
    def swept(**more):
        own = {"optimizer": optax.sgd, "rates": [0.0, 0.5], "tokens": 3.5 * 64 * 16} | more
        return based_jax.sweep("mqar", tmp_path, overrides=TASK, **own)["points"]

    assert swept()[0]["learning_rate"] == 0.5
    before = sweeps.read_rows(epath.Path(tmp_path / "rows.jsonl"))
    assert [row["steps"] for row in before] == [3, 3]
    (point,) = swept(longer=4)
    _, best = sweeps.read_rows(epath.Path(tmp_path / "rows.jsonl"))
    assert best["seconds"] == before[1]["seconds"] and best["longer"]["4"]["length"] == 64
    assert point["accuracy_at_4x"] == best["longer"]["4"]["accuracy"]
    for other in optax.adam, None:
        with pytest.raises(UserError, match="the optimizer changed"):
            swept(optimizer=other)


def test_a_budget_of_flops_gives_a_larger_model_fewer_steps():
    config = based_jax.load_config("mqar")
    wide = dataclasses.replace(config, model=dataclasses.replace(config.model, width=64))
    small, large = budgets.limited(
        [sweeps.Point({}, config), sweeps.Point({}, wide)], "flops", ["first"]
    )
    assert small.config.train.steps == config.train.steps > 2 * large.config.train.steps > 0


@pytest.mark.parametrize(
    "options, words",
    [
        ({"longer": 1}, "whole factors"),
        ({"longer": 2, "overrides": ["model.learned_positions=16"]}, "cannot read 32 tokens"),
        ({"tokens": 5}, "is not from 1 to"),
        ({"tokens": 1e5, "flops": 1e9}, "only one of"),
        ({"optimizer": optax.adam(0.1), "rates": [0.1, 0.2]}, "its rate inside"),
    ],
)
def test_a_mistake_is_refused_before_any_training(options, words, tmp_path):
    with pytest.raises(UserError, match=words):
        based_jax.sweep("mqar", tmp_path / "sweep", **options)
    assert not (tmp_path / "sweep").exists()


def test_heads_that_can_neither_multiply_nor_widen_are_refused():
    fixed = ["model.layers=[attention]", "model.mixers.attention={heads: 2, head_dim: 32}"]
    with pytest.raises(ValueError, match="a multiple of 64"):
        widened(based_jax.load_config("tiny", fixed).model, 80)
