"""The contracts that every mixer keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from based_jax import mixers
from based_jax.mixers.base import mixer_for
from based_jax.nn import RotaryScaling
from based_jax.testing import check_mixer
from based_jax.testing.contracts import CONTRACTS
from tests.kernels.backends import assert_close, exhaustive, exhaustive_but, in_pieces, normal

WIDTH, LENGTH = 16, 40
CONFIGS = {
    "taylor": mixers.TaylorConfig(heads=2, feature_dim=4),
    "taylor_decay": mixers.TaylorConfig(heads=2, feature_dim=4, decay=True),
    "window": mixers.WindowConfig(heads=2, window=8),
    "attention": mixers.AttentionConfig(heads=4, kv_heads=2, rotary_fraction=0.5),
    "gated_attention": mixers.AttentionConfig(
        heads=2,
        kv_heads=1,
        bias=True,
        head_dim=6,
        output_bias=False,
        qk_norm=True,
        output_gate=True,
        score_scale=0.3,
        rotary_scaling=RotaryScaling("yarn", 4, 16, 1, 2, 1.1),
    ),
    "double_gated_conv": mixers.DoubleGatedConvConfig(bias=True),
    "joined": mixers.JoinedConfig(heads=4, kv_heads=2, window=5, sinks=2, feature_dim=3),
    "conv": mixers.GatedConvConfig(),
    "small_conv": mixers.SmallConvConfig(),
    "linear": mixers.LinearConfig(heads=2),
    "cosformer": mixers.LinearConfig(
        heads=1, feature_map="cosformer", feature_dim=32, cosformer_length=400
    ),
    "scalar_decay": mixers.ScalarDecayConfig(heads=2, key_dim=4, taps=2),
    "gated_deltanet": mixers.GatedDeltaNetConfig(heads=2, taps=2),
    "gated_taylor": mixers.GatedTaylorConfig(heads=2, feature_dim=3),
    "gla": mixers.GLAConfig(heads=2, gate_rank=3, taps=2),
    "log_linear": mixers.LogLinearConfig(heads=2, key_dim=4, taps=2, levels=7),
    "sparse": mixers.SparseConfig(heads=2, kv_heads=1, block=4, selected=2),
    "mamba": mixers.MambaConfig(state_dim=4),
    "mamba2": mixers.Mamba2Config(heads=4, groups=2, state_dim=4, bias=True, max_step=0.05),
    "h3": mixers.H3Config(state_dim=4),
    "hyena": mixers.HyenaConfig(filter_length=50, filter_width=8),
    "negative_eigenvalues": mixers.GatedDeltaNetConfig(
        heads=2, key_heads=2, key_dim=4, taps=2, negative_eigenvalues=True
    ),
    "kimi_delta": mixers.KimiDeltaConfig(heads=2, key_dim=4, taps=2, negative_eigenvalues=True),
    "delta_product": mixers.DeltaProductConfig(heads=2, key_heads=1, key_dim=4, taps=2, steps=3),
    "rebased": mixers.ReBasedConfig(heads=2, feature_dim=4),
    "canon_attention": mixers.CanonAttentionConfig(heads=4, kv_heads=2, taps=3),
    "parallel": mixers.ParallelConfig(
        mixers={
            "near": mixers.WindowConfig(heads=2, window=4, qk_norm=True, norm_across_heads=True),
            "far": mixers.LinearConfig(heads=2),
        },
        input_scales={"far": 0.5},
        output_scales={"near": 2},
    ),
}


@functools.cache
def build(name, dtype="float32"):
    """A mixer with weights large enough for every path through it to matter."""
    config, rng = CONFIGS[name], np.random.default_rng(0)
    mixer = jax.jit(lambda: mixer_for(config)(WIDTH, config, dtype=dtype, rngs=nnx.Rngs(0)))()
    return jax.tree.map(
        lambda w: jnp.asarray(np.float32(np.asarray(w) + 0.25 * rng.standard_normal(w.shape))),
        mixer,
    )


@jax.jit
def call(mixer, x, state=None, segment_ids=None):
    return mixer(x, state=state, segment_ids=segment_ids)


def inputs(seed=0, length=LENGTH):
    return normal(seed, (2, length, WIDTH))[0]


def test_every_public_mixer_is_in_this_suite():
    public = {getattr(mixers, n) for n in mixers.__all__ if n.endswith("Config")}
    assert public - {mixers.NoMixerConfig} == {type(config) for config in CONFIGS.values()}


# Padding at the start, inside a document, between two and at the end; an id that returns; and
# documents that start at a cut, and just before and after one.
IDS = np.array(
    [
        np.repeat([0, 1, 0, 1, 2, 0, 1, 0], [2, 3, 1, 12, 1, 2, 4, 2]),
        np.repeat([1, 2, 0, 2, 1], [8, 2, 9, 1, 7]),
    ]
)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_document_comes_out_as_it_does_alone(name):
    """In one pass, in pieces and token by token, so no output can depend on a later token."""
    mixer = build(name)
    x = np.array(inputs(length=IDS.shape[1]))
    x[IDS == 0] *= 10
    want = np.zeros(x.shape)
    for row, ids in enumerate(IDS):
        real = np.flatnonzero(ids)
        for document in np.split(real, 1 + np.flatnonzero(np.diff(ids[real]))):
            alone = x.copy()
            alone[1 - row, : len(document)] = x[row, document]
            y, no_state = call(mixer, alone)
            want[row, document] = np.asarray(y)[1 - row, : len(document)]
    assert no_state is None

    empty = jax.jit(lambda mixer: mixer.init_state(2, LENGTH))(mixer)
    outputs = [call(mixer, x, None, IDS)[0]]
    for size in 9, 1:
        cuts = range(size, IDS.shape[1], size)
        y, state = in_pieces(functools.partial(call, mixer), [x], cuts, empty, IDS)
        outputs.append(y)
        assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, empty)
    for y in outputs:
        assert_close(np.where(IDS[..., None], y, 0), want, 1e-4)


# One for each fused operation, and the convolution. The test above runs every mixer.
USUAL = "taylor_decay", "window", "gated_attention", "conv", "gated_deltanet", "mamba"


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_but(USUAL, CONFIGS))
def test_contracts(name):
    config = CONFIGS[name]
    # Finite differences compile two more backward passes, so the slow tests have the others.
    skip = [] if name == "conv" else ["gradients"]
    report = check_mixer(config, width=WIDTH, dtype="bfloat16", skip=skip)
    assert report.mixes
    assert report.state_grows == (name.endswith("attention") or name == "sparse")
    # Rounding may rightly turn a close choice among blocks, so sparse is held to its first three.
    assert max(report.bfloat16_errors[: 3 * config.block if name == "sparse" else None]) < 5e-2

    def in_bfloat16(x):
        mixer = mixer_for(config)(WIDTH, config, dtype="bfloat16", rngs=nnx.Rngs(0))
        return mixer(x, mixer.init_state(2, LENGTH))[0]

    assert jax.eval_shape(in_bfloat16, inputs(length=20)).dtype == jnp.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["taylor_decay", "window", "attention", "mamba", exhaustive("gated_deltanet")]
)
def test_gradients_through_each_hand_written_pass_and_each_scan(name):
    skip = CONTRACTS.keys() - {"gradients"}
    assert check_mixer(CONFIGS[name], skip=skip).passed == ["gradients"]


@pytest.mark.exhaustive
def test_a_width_is_found_for_a_default_config():
    assert check_mixer(mixers.TaylorConfig()).mixes
