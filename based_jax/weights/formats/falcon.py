"""Falcon-H1: attention and Mamba-2 side by side in every layer, with a scalar on each path."""

from based_jax.blocks import SwiGLUConfig
from based_jax.weights.formats import llama, mamba
from based_jax.weights.formats.family import Family
from based_jax.weights.formats.rotary import rotary
from based_jax.weights.formats.settings import Settings
from based_jax.weights.formats.settings_table import (
    Flat,
    Row,
    SettingsTable,
    all_layers,
    checked,
    fixed,
    implied,
    same,
)
from based_jax.weights.formats.weights_table import WeightsTable, linear, plain, under

_PATHS = {"attention": "attention", "mamba2": "ssm"}
_SIDES = {"parallel.input_scales": "in", "parallel.output_scales": "out"}


def _head_dim(flat: Flat) -> int:
    return flat["attention.head_dim"] or flat["width"] // flat["attention.heads"]


def _read_multipliers(settings: Settings, flat: Flat) -> Flat:
    gate, output = settings.numbers("mlp_multipliers", 2)
    key = settings.number("key_multiplier", 1.0)
    sides = {
        ours: {
            mixer: settings.number(f"{path}_{side}_multiplier", 1.0)
            for mixer, path in _PATHS.items()
        }
        for ours, side in _SIDES.items()
    }
    return sides | {
        "mlp": SwiGLUConfig(gate_scale=gate, output_scale=output),
        "attention.score_scale": None if key == 1 else key * _head_dim(flat) ** -0.5,
        "mamba2.projection_scales": settings.numbers("ssm_multipliers", 5),
    }


def _write_multipliers(flat: Flat) -> Flat:
    sides = {
        f"{path}_{side}_multiplier": flat[ours].get(mixer, 1.0)
        for ours, side in _SIDES.items()
        for mixer, path in _PATHS.items()
    }
    return sides | {
        "mlp_multipliers": [float(flat["swiglu.gate_scale"]), float(flat["swiglu.output_scale"])],
        "key_multiplier": flat["attention.score_scale"] / _head_dim(flat) ** -0.5,
        "ssm_multipliers": list(map(float, flat["mamba2.projection_scales"])),
    }


def _read_nullable(settings: Settings, flat: Flat) -> Flat:
    """For these, null means something other than the default."""
    kv_heads = None if settings.is_null("num_key_value_heads") else flat["attention.kv_heads"]
    channels = None if settings.is_null("mamba_d_ssm") else flat["mamba2.channels"]
    conv_bias = flat["mamba2.conv_bias"] and not settings.is_null("mamba_conv_bias")
    return {
        "attention.kv_heads": kv_heads,
        "mamba2.channels": channels,
        "mamba2.conv_bias": conv_bias,
    }


def _read_norm(settings: Settings, _: Flat) -> Flat:
    before = settings.switch(
        "mamba_norm_before_gate", not settings.is_null("mamba_norm_before_gate")
    )
    place = "before_gate" if before else "after_gate"
    return {"mamba2.output_norm": place if settings.switch("mamba_rms_norm", False) else "none"}


def _write_norm(flat: Flat) -> Flat:
    place = flat["mamba2.output_norm"]
    return {"mamba_rms_norm": place != "none", "mamba_norm_before_gate": place == "before_gate"}


FALCON_H1 = Family(
    "Falcon-H1",
    SettingsTable(
        ["attention", "mamba2"],
        [
            *llama.identity("falcon_h1", "FalconH1ForCausalLM"),
            all_layers("num_hidden_layers", "parallel"),
            implied("parallel.kinds", tuple(_PATHS)),
            same("intermediate_size", "mlp_width", default=14_336),
            same("mlp_bias", "mlp_bias", bool, False),
            fixed("hidden_act", "silu"),
            checked("mamba_use_mlp", True),
            checked("attn_layer_indices", None),
            same("rms_norm_eps", "norm_epsilon mamba2.norm_epsilon", float, 1e-5),
            same("tie_word_embeddings", "tied_head", bool, False),
            same("embedding_multiplier", "embedding_scale", float, 1.0),
            same("lm_head_multiplier", "logit_scale", float, 1.0),
            *llama.heads(kv_heads=8),
            same("attention_bias", "attention.bias", bool, False),
            rotary(longest=8192),
            same("mamba_d_ssm", "mamba2.channels", default=1024),
            mamba.expansion("mamba_expand"),
            same("mamba_n_heads", "mamba2.heads", default=128),
            same("mamba_n_groups", "mamba2.groups", default=1),
            same("mamba_d_state", "mamba2.state_dim", default=256),
            same("mamba_d_conv", "mamba2.taps", default=4),
            same("mamba_proj_bias", "mamba2.bias", bool, False),
            same("projectors_bias", "mamba2.output_bias", bool, False),
            same("mamba_conv_bias", "mamba2.conv_bias", bool, True),
            Row(_read_nullable, lambda _: {}),
            mamba.head_width("mamba_d_head"),
            mamba.STEP_LIMITS,
            Row(_read_norm, _write_norm),
            Row(_read_multipliers, _write_multipliers),
        ],
        [
            *llama.INERT,
            "mamba_chunk_size",
            "time_step_*",
            "num_logits_to_keep",
            "mlp_expansion_factor",
        ],
    ),
    WeightsTable(
        llama.EMBEDDING,
        plain("model.final_layernorm.weight", "final_norm.gain"),
        llama.LAYER,
        [
            plain("input_layernorm.weight", "mixer_norm.gain"),
            plain("pre_ff_layernorm.weight", "mlp_norm.gain"),
            *linear("feed_forward.gate_proj", "mlp.gate"),
            *linear("feed_forward.up_proj", "mlp.value"),
            *linear("feed_forward.down_proj", "mlp.out"),
        ],
        {
            "parallel": [
                *under("branches.attention", llama.ATTENTION),
                *under("branches.mamba2", mamba.mamba2_weights("mamba")),
            ]
        },
    ),
)
