import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import based_jax
from based_jax.blocks import Call
from based_jax.blocks.base import Block
from based_jax.config.presets import preset_model, preset_paths
from based_jax.model.weights import Blueprint, weights_of
from based_jax.nn.layers import dropout
from based_jax.nn.rotary import rotate
from pallas_kernels.errors import UserError
from tests.kernels.backends import assert_close, exhaustive
from tests.model.small import CONFIG, small_model

TOKENS = np.random.default_rng(0).integers(0, 40, (2, 11))
PARAMETERS = {
    "based_360m": 362_620_928,
    "based_1b": 1_349_453_056,
    "transformer_360m": 359_810_048,
    "transformer_1b": 1_327_080_720,
    "mamba_360m": 358_190_080,
    "mamba_1b": 1_319_311_360,
}


@pytest.mark.parametrize("name", preset_paths())
@pytest.mark.slow
def test_every_preset_builds(name):
    config = based_jax.load_config(name).model
    assert config == preset_model(name)
    assert hash(config) == hash(preset_model(name))
    parameters = Blueprint(config).parameters
    assert parameters == PARAMETERS[name] if name in PARAMETERS else parameters > 0


@pytest.mark.parametrize(
    "name, taylor, window",
    [("based_360m", [1, 6, 11, 16, 21], 64), ("based_1b", [1, 6, 11, 16, 21, 27, 33], 16)],
)
def test_the_papers_layouts(name, taylor, window):
    config = preset_model(name)
    layers = np.array(config.layer_names)
    assert np.flatnonzero(layers == "taylor").tolist() == taylor
    assert (np.flatnonzero(layers == "window") - 1).tolist() == taylor
    assert config.mixers["window"].window == window


def test_a_pattern_repeats_to_the_depth():
    config = dataclasses.replace(CONFIG, layers=("conv", "taylor"), depth=3)
    assert config.layer_names == ("conv", "taylor", "conv")


def test_the_hierarchy_papers_layout():
    assert based_jax.hierarchy_layers([2, 0, 1], full="A", recurrent="r") == tuple("ArrAAr")


def test_an_odd_rotary_width_turns_one_more_coordinate():
    x = np.random.default_rng(0).standard_normal((1, 5, 1, 70))
    angle = np.arange(5)[:, None, None] * 10_000 ** (-2 * np.arange(18) / 35)
    turned = (x[..., :18] + 1j * x[..., 18:36]) * np.exp(1j * angle)
    mixer = (
        Blueprint(dataclasses.replace(preset_model("transformer_1b"), depth=1))
        .model.blocks[0]
        .mixer
    )
    got = rotate(jnp.float32(x), np.arange(5)[None], mixer.rotary_dim, 10_000)
    assert_close(got, np.concatenate([turned.real, turned.imag, x[..., 36:]], -1), 1e-5)


@pytest.mark.parametrize("start", [0, 1 << 20, 1 << 24, (1 << 31) - 8])
def test_rotary_positions_are_as_exact_far_into_a_document(start):
    x, position = np.random.default_rng(0).standard_normal((1, 8, 1, 64)), start + np.arange(8)
    angle = position[:, None, None] * 10_000 ** (-np.arange(32) / 32)
    turned = (x[..., :32] + 1j * x[..., 32:]) * np.exp(1j * angle)
    got = rotate(jnp.float32(x), jnp.int32(position[None]), 64, 10_000)
    assert_close(got, np.concatenate([turned.real, turned.imag], -1), 2e-6)


def test_padding_is_moved_once_for_all_layers():
    def moves(depth):
        model = small_model(dataclasses.replace(CONFIG, depth=depth))
        program = jax.make_jaxpr(lambda ids: model(TOKENS, segment_ids=ids)[0])(TOKENS % 3)
        return str(program).count("unique_indices=True")

    assert 0 < moves(1) == moves(8)


@pytest.mark.parametrize("remat", [exhaustive("none"), "full"])
def test_layers_that_share_a_compilation_keep_their_own_weights_and_dropout(remat, monkeypatch):
    model = small_model(
        dataclasses.replace(CONFIG, layers=("taylor", "conv"), depth=4, dropout=0.3)
    )
    options = {"segment_ids": TOKENS % 3, "remat": remat, "dropout_key": jax.random.key(0)}
    traces, call = [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *args: traces.append(1) or call(*args))

    def gradient(**sharing):
        loss = jax.grad(lambda m: jnp.sin(m.hidden(TOKENS, **options, **sharing)[0]).sum())
        return jax.jit(loss)(model)

    shared = gradient(jit_blocks=True)
    assert len(traces) == 2
    assert_close(shared, gradient(), 1e-4)


SYNTHETIC = dataclasses.replace(
    CONFIG, layers=("small_conv",), norm="layer", mlp="identity", learned_positions=11, dropout=0.5
)


def test_the_synthetic_block_against_its_formula():
    model = small_model(SYNTHETIC)
    w = {name.removeprefix("blocks.0."): np.float64(x) for name, x in weights_of(model).items()}

    def norm(h, name):
        h = (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5)
        return h * w[f"{name}.gain"] + w[f"{name}.bias"]

    h = w["embedding"][TOKENS] + w["positions.table"]
    h += model.blocks[0].mixer(norm(h, "mixer_norm"))[0]
    h = norm(h + norm(h, "mlp_norm"), "final_norm")
    assert_close(model(TOKENS)[0], h @ w["embedding"].T, 1e-5)


def test_learned_positions_count_a_documents_real_tokens():
    model, ids = small_model(SYNTHETIC), np.array([[1, 1, 0, 2, 0, 2, 2, 0, 2, 2, 2]] * 2)
    call = jax.jit(lambda *args: model(args[0], state=args[1], segment_ids=args[2]))
    _, state = call(TOKENS[:, :6], model.init_state(2), ids[:, :6])
    logits, state = call(TOKENS[:, 6:], state, ids[:, 6:])
    assert_close(logits[:, -1], call(TOKENS[:, ids[0] == 2], None, None)[0][:, -1], 1e-5)
    assert np.isnan(call(TOKENS[:, :6], state, ids[:, :6] * 0 + 2)[0][:, -1]).all()
    with pytest.raises(UserError, match="raise model.learned_positions"):
        call(np.tile(TOKENS, 2), None, None)


def test_dropout_needs_a_key_and_keeps_the_mean():
    run = jax.jit(lambda key: small_model(SYNTHETIC).hidden(TOKENS, dropout_key=key)[0])
    plain, first, second = run(None), run(jax.random.key(0)), run(jax.random.key(1))
    assert not np.allclose(plain, first) and not np.allclose(first, second)
    dropped = dropout(jnp.ones(20_000), 0.25, jax.random.key(0), 0)
    assert (float(dropped.mean()), float((dropped == 0).mean())) == pytest.approx(
        (1, 0.25), abs=0.015
    )


def test_the_mixer_and_the_mlp_are_dropped_apart():
    config = dataclasses.replace(CONFIG, mlp="identity", dropout=0.5)
    block, ones = small_model(config).blocks[0], np.ones((1, 20, 16), np.float32)
    call = Call(block, key=jax.random.key(0))
    rows = call.add(call.add(0 * ones, ones), 3 * ones)[0]
    assert max(len(set(row)) for row in rows.tolist()) == 4


def test_the_authors_initialisation():
    config = dataclasses.replace(CONFIG, width=128)
    weights = jax.jit(lambda: weights_of(based_jax.LanguageModel(config, rngs=nnx.Rngs(0))))()
    for name, w in weights.items():
        if name.endswith(("gain", "bias")):
            assert (w == name.endswith("gain")).all()
        elif name.endswith("conv.kernel"):
            assert 0.55 < abs(w).max() < 3**-0.5
        else:
            std = 0.02 / 8**0.5 if name.endswith("out.kernel") else 0.02
            assert np.std(w) == pytest.approx(std, rel=0.1), name


def test_bfloat16_computes_over_float32_weights():
    model = small_model(dataclasses.replace(CONFIG, dtype="bfloat16"))
    logits, gradient = jax.jit(jax.value_and_grad(lambda m: m(TOKENS)[0].std()))(model)
    assert {x.dtype.name for x in jax.tree.leaves((logits, gradient))} == {"float32"}
    exact = jax.jit(lambda m: m(TOKENS)[0].std())(small_model())
    assert 0 < abs(logits - exact) < 0.02 * exact


@pytest.mark.parametrize("token", [-1, 40])
def test_a_token_outside_the_vocabulary_raises_or_is_nan_unless_it_is_padding(token):
    tokens = np.array([[1, token]])
    with pytest.raises(UserError, match=f"token id {token} is outside"):
        small_model()(tokens)
    run = jax.jit(lambda model, tokens, ids: model(tokens, segment_ids=ids)[0])
    assert np.isnan(run(small_model(), tokens, np.array([[1, 1]]))[0, 1]).all()
    assert np.isfinite(run(small_model(), tokens, np.array([[1, 0]]))).all()


def test_running_a_model_imports_no_training_library():
    program = """
import sys, based_jax
from flax import nnx
config = based_jax.ModelConfig(vocab_size=8, width=32, layers=("conv", "taylor", "window"))
nnx.eval_shape(lambda: based_jax.LanguageModel(config, rngs=nnx.Rngs(0))([[1, 2]])[0])
based_jax.generate
heavy = {"grain", "orbax", "pydantic", "tokenizers", "matplotlib", "torch"} & set(sys.modules)
sys.exit(", ".join(heavy) or 0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
