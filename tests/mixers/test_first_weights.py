"""What a new mixer starts with: in a new model, and in the place of another."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import based_jax
from based_jax import mixers
from based_jax.model.hybrids import replaced, replaced_config


def model(*settings):
    return based_jax.load_config("tiny", ["model.layers=[attention]", *settings]).model


@pytest.mark.parametrize("name", ["ScalarDecay", "GatedDeltaNet", "Mamba2"])
def test_a_lone_head_remembers_a_hundred_tokens_whatever_the_seed(name):
    for seed in range(3):
        config = getattr(mixers, f"{name}Config")(heads=1)
        mixer = getattr(mixers, name)(8, config, rngs=nnx.Rngs(seed))
        decay = jax.nn.softplus(mixer.step_bias[...]) * np.exp(mixer.log_rate[...])
        assert 1 / decay[0] == pytest.approx(100, rel=1e-4)


def test_canon_attention_keeps_the_teachers_groups_and_positions():
    old = mixers.AttentionConfig(heads=4, kv_heads=2, rotary_base=5e5)
    teacher = dataclasses.replace(model(), mixers={"attention": old})
    (new,) = replaced_config(teacher, {0: mixers.CanonAttentionConfig()}).mixers.values()
    assert (new.heads, new.kv_heads, new.rotary_base) == (4, 2, 5e5)


def test_the_size_of_an_h3_head_is_not_inherited():
    old = model("model.layers=[h3]")
    (new,) = replaced_config(old, {0: mixers.GatedDeltaNetConfig(heads=2)}).mixers.values()
    assert new.value_dim is None


def test_fresh_weights_take_the_models_scale():
    def drawn(scale):
        old = based_jax.LanguageModel(model(f"model.init_scale={scale}"), rngs=nnx.Rngs(0))
        new, _ = replaced(old, {0: mixers.TaylorConfig(feature_dim=3)}, nnx.Rngs(1))
        return new.blocks[0].mixer.query.kernel[...]

    np.testing.assert_allclose(drawn(4), 4 * drawn(1), rtol=1e-6)
