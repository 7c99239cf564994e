"""Blocks, MLPs and norms: how a config names them, what they compute, and how they are checked."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import based_jax
from based_jax import UserError, mixers
from based_jax.blocks import CanonConfig
from based_jax.config.loading import from_fields, to_fields
from based_jax.model.config import LayerConfig, ModelConfig
from based_jax.model.equivalence import differences
from based_jax.model.weights import Blueprint, weights_of
from based_jax.nn import Affects
from based_jax.runs.identity import Record, Work
from based_jax.testing import ContractError, check_model
from based_jax.testing.contracts import CONTRACTS
from tests.blocks import parts
from tests.cli.commands import SMALL, mistake, write_text
from tests.kernels.backends import assert_close, exhaustive
from tests.model.small import CONFIG, small_model

HOME = parts.__name__
TOKENS = np.random.default_rng(0).integers(40, size=(2, 12))
ONE_LAYER = dataclasses.replace(CONFIG, layers=("small_conv",), mixers={})


def model_of(*overrides):
    return based_jax.load_config("tiny", overrides).model


def only(*contracts):
    return [name for name in CONTRACTS if name not in contracts]


def test_every_spelling_of_a_part_gives_one_config():
    want = dataclasses.replace(model_of(), mlp=parts.RecordingConfig(weight=2))
    assert want == model_of(f"model.mlp={HOME}:Recording", "model.mlp.weight=2")
    assert want == model_of(f"model.mlp={{kind: {HOME}:Recording, weight: 2}}")
    assert want == from_fields(ModelConfig, to_fields(want))
    assert model_of(f"model.norm={HOME}:Tanh") == dataclasses.replace(model_of(), norm=parts.Tanh)
    assert model_of("model.mlp.gate_scale=1").mlp == "swiglu"


@pytest.mark.parametrize(
    "override, words",
    [
        ("model.block=cannon", "model.block: unknown block 'cannon'; use one of canon, "),
        (f"model.block={HOME}:Tanh", r"must define `class Tanh\(Block\)`"),
        (f"model.norm={{kind: {HOME}:Tanh, size: 2}}", "model.norm.size; it has none"),
        ("model.per_layer.talor.mlp=none", "'talor', which is no layer's name"),
        ("model.per_layer.taylor.mpl=none", "did you mean model.per_layer.taylor.mlp"),
        ("model.mlp=null", "unknown MLP"),
    ],
)
def test_a_mistake_in_naming_one_is_explained(override, words):
    with pytest.raises(UserError, match=words):
        model_of(override)


def test_a_strangers_config_imports_no_part():
    for fields in {"block": "absent:Mine"}, {"per_layer": {"conv": {"norm": "absent:Mine"}}}:
        with pytest.raises(UserError, match="if you trust it"):
            from_fields(ModelConfig, to_fields(CONFIG) | fields, may_import=False)


SIDE_BY_SIDE = "model.layers=[parallel]", "model.mixers.parallel.mixers={conv: {}, taylor: {}}"


@pytest.mark.parametrize(
    "start, change",
    [
        ((), "model.block=post_norm"),
        (("model.block=canon",), "model.block.taps=2"),
        ((), "model.per_layer.taylor.mlp=relu2"),
        ((), "model.per_layer.taylor.mlp_width=8"),
        ((), "model.mlp.gate_scale=2"),
        (SIDE_BY_SIDE, "model.mixers.parallel.mixers={conv: {}}"),
        (SIDE_BY_SIDE, "model.mixers.parallel.mixers.conv.taps=2"),
        (SIDE_BY_SIDE, "model.mixers.parallel.output_scales.conv=2"),
    ],
)
def test_a_change_to_a_part_is_noticed_both_ways(start, change):
    pair = [based_jax.load_config("tiny", [*start, *more]) for more in ([], [change])]
    for one, other in pair, pair[::-1]:
        record = Record(Work(one).record())
        assert not list(record.other_settings(Work(one), Affects.TRAINING))
        assert list(record.other_settings(Work(other), Affects.TRAINING))
        assert list(differences(one.model, other.model))


def test_replacing_a_mixer_keeps_the_rest_of_its_layer():
    config = dataclasses.replace(CONFIG, per_layer={"attention": LayerConfig(block="post_norm")})
    new = {3: mixers.WindowConfig(heads=2, window=99)}
    hybrid = based_jax.replace_mixers(small_model(config), new, rngs=nnx.Rngs(0))
    assert [block.kind for block in hybrid.blocks] == ["pre_norm"] * 3 + ["post_norm"]


def test_canon_layers_against_float64():
    model = small_model(dataclasses.replace(ONE_LAYER, block=CanonConfig(taps=3)))
    w = {n.removeprefix("blocks.0."): np.float64(x) for n, x in weights_of(model).items()}

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.gain"]

    def conv(x, name):
        taps = w[f"{name}.kernel"][::-1]
        return sum(t * np.pad(x, ((lag, 0), (0, 0)))[: len(x)] for lag, t in enumerate(taps))

    def canon(x, place):
        return x + conv(x, f"convs.{place}")

    h = w["embedding"][TOKENS[0]]
    x = canon(norm(h, "mixer_norm"), "mixer")
    gate = x @ w["mixer.gate.kernel"] + w["mixer.gate.bias"]
    h = h + (conv(x, "mixer.conv") + w["mixer.conv.bias"]) * gate + x
    x = canon(norm(h, "mlp_norm"), "mlp")
    value, gate = (canon(x @ w[f"mlp.{name}.kernel"], name) for name in ("value", "gate"))
    h = h + (value * gate / (1 + np.exp(-gate))) @ w["mlp.out.kernel"]
    logits = jax.jit(lambda model: model(TOKENS)[0])(model)
    assert_close(logits[0], norm(h, "final_norm") @ w["embedding"].T, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("block", ["canon", exhaustive("post_norm")])
def test_our_blocks_keep_the_contracts(block):
    config = dataclasses.replace(ONE_LAYER, layers=("small_conv", "none"), block=block)
    assert check_model(dataclasses.replace(config, dtype="bfloat16"), skip=["gradients"]).mixes


@pytest.mark.slow
def test_a_leak_through_what_layers_share_is_named():
    config = dataclasses.replace(ONE_LAYER, depth=4, block=parts.Leaky)
    with pytest.raises(ContractError) as caught:
        check_model(config, length=40, skip=only("outputs", "pieces", "documents"))
    (contract, case), *others = caught.value.faults.items()
    assert contract == "documents" and not others
    assert "is 2 (small_conv, in Leaky), which is given shared['total'] from layer 0" in case


@pytest.mark.slow
def test_a_loss_that_counts_padding_is_caught():
    config = dataclasses.replace(ONE_LAYER, mlp=parts.RecordingConfig(counts_padding=True))
    with pytest.raises(ContractError, match="padding changes the loss that it sows"):
        check_model(config, length=40, skip=only("padding"))


@pytest.mark.slow
def test_statistics_over_time_fail_the_check_as_they_fail_training():
    config = dataclasses.replace(ONE_LAYER, final_norm=parts.WithBatchNorm)
    with pytest.raises(ContractError, match="in its training mode"):
        check_model(config, length=40, skip=only("causality"))


def test_a_block_that_sees_ahead_does_not_train(tmp_path):
    where = f"--workdir={tmp_path / 'run'}", f"--data={write_text(tmp_path)}"
    own = f"model.block={HOME}:SeesAhead", "model.layers=[none]"
    assert "The model is not causal" in mistake("train", *where, *SMALL, *own)


def test_a_block_that_would_drop_its_mixers_state_is_refused():
    with pytest.raises(UserError, match="does not run its `mixer` through `call.mix`"):
        config = dataclasses.replace(ONE_LAYER, block=parts.CallsItsMixer)
        based_jax.LanguageModel(config, rngs=nnx.Rngs(0))(TOKENS)


def test_an_eager_call_sows_as_in_flax_and_the_model_can_still_be_saved(tmp_path):
    config = dataclasses.replace(ONE_LAYER, mlp=parts.Recording)
    model = based_jax.LanguageModel(config, rngs=nnx.Rngs(0))
    jax.jit(lambda tokens: model(tokens)[0])(TOKENS)  # It only closes over the model.
    for _ in range(2):
        model.hidden(TOKENS, remat="full", jit_blocks=True)
    mlp = model.blocks[0].mlp
    assert mlp.calls[...] == 2 and mlp.pull.get_value() == (1, 1)
    based_jax.save(model, tmp_path, tokenizer="bytes")
    assert based_jax.load(tmp_path).blocks[0].mlp.calls[...] == 2


def test_flax_sees_our_logical_axes():
    def make():
        return mixers.TaylorAttention(16, mixers.TaylorConfig(heads=2), rngs=nnx.Rngs(0))

    class Outer(linen.Module):
        @linen.compact
        def __call__(self, x):
            return nnx.bridge.to_linen(mixers.TaylorAttention, 16, mixers.TaylorConfig(heads=2))(x)

    state = nnx.state(nnx.eval_shape(make))
    assert nnx.get_partition_spec(state)["out"]["kernel"].get_value() == jax.P("heads", "embed")
    with nnx.logical_axis_rules([("heads", "x"), ("embed", None)]):
        assert nnx.get_partition_spec(state)["query"]["kernel"].get_value() == jax.P(None, "x")
    x = jnp.ones((1, 2, 16))
    variables = jax.eval_shape(Outer().init, jax.random.key(0), x)
    (specs,) = linen.get_partition_spec(variables)["params"].values()
    assert specs["query"]["kernel"] == jax.P("embed", "heads")
    assert jax.eval_shape(Outer().apply, variables, x)[0].shape == x.shape


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_logical_axes_need_not_be_in_the_mesh(kind):
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (kind,))):
        model = based_jax.LanguageModel(ONE_LAYER, rngs=nnx.Rngs(0))
        assert weights_of(model).keys() == Blueprint(ONE_LAYER).shapes.keys()
