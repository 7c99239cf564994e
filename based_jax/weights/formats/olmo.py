"""Olmo Hybrid: Gated DeltaNet behind a norm, and attention whose norms follow its branches."""

from collections.abc import Iterator, Mapping

import numpy as np

from based_jax.model.config import LayerConfig
from based_jax.model.weights import Blueprint
from based_jax.weights.formats import llama
from based_jax.weights.formats.family import Family
from based_jax.weights.formats.rotary import rotary
from based_jax.weights.formats.settings import Settings
from based_jax.weights.formats.settings_table import (
    Flat,
    Row,
    SettingsTable,
    fixed,
    implied,
    listed_layers,
    same,
)
from based_jax.weights.formats.weights_table import WeightsTable, linear, plain, under
from based_jax.weights.tensors import Tensor

_ROTARY = rotary(longest=65_536)


def _every_fourth(settings: Settings, depth: int) -> list[str]:
    full = range(3, depth, 4) or [depth - 1]
    return ["full_attention" if index in full else "linear_attention" for index in range(depth)]


def _both_kinds(settings: Settings, flat: Flat) -> Flat:
    """Their class insists on it."""
    if len(set(flat["layers"])) < 2:
        raise settings.refuse("layer_types", settings.get("layer_types", list, None))
    return {"per_layer": {"attention": LayerConfig(block="post_norm")}}


def _read_positions(settings: Settings, flat: Flat) -> Flat:
    """The released models have a null base, which means no positions."""
    rope = settings.section("rope_parameters")
    is_unstated = rope.get("rope_theta", object, None) is None
    turns = not (rope.is_null("rope_theta") or (is_unstated and settings.is_null("rope_theta")))
    return _ROTARY.read(settings, flat) | ({} if turns else {"attention.rotary_fraction": 0.0})


def _write_positions(flat: Flat) -> Flat:
    if flat["attention.rotary_fraction"]:
        return _ROTARY.write(flat)
    return {"rope_parameters": {"rope_type": "default", "rope_theta": None}}


def _read_delta(settings: Settings, flat: Flat) -> Flat:
    key_heads = settings.size("linear_num_key_heads", flat["attention.heads"])
    key_dim = settings.size("linear_key_head_dim", int(0.75 * flat["width"] / key_heads))
    return {
        "gated_deltanet.heads": settings.size("linear_num_value_heads", flat["attention.heads"]),
        "gated_deltanet.key_heads": key_heads,
        "gated_deltanet.key_dim": key_dim,
        "gated_deltanet.value_dim": settings.size("linear_value_head_dim", 2 * key_dim),
    }


def _write_delta(flat: Flat) -> Flat:
    return {
        "linear_num_value_heads": flat["gated_deltanet.heads"],
        "linear_num_key_heads": flat["gated_deltanet.key_heads"],
        "linear_key_head_dim": flat["gated_deltanet.key_dim"],
        "linear_value_head_dim": flat["gated_deltanet.value_dim"],
    }


class _Weights(WeightsTable):
    """The library joins the three filters as it loads them, and saves them in equal thirds."""

    def read(
        self, stored: Mapping[str, Tensor], blueprint: Blueprint, source: str
    ) -> Iterator[tuple[str, np.ndarray]]:
        stored = dict(stored)
        for layer in [name.removesuffix("q_conv1d.weight") for name in stored]:
            names = [f"{layer}{letter}_conv1d.weight" for letter in "qkv"]
            if len(
                {stored[n].shape[1:] for n in names if n in stored}
            ) == 1 and stored.keys() >= set(names):
                stored[f"{layer}conv1d.weight"] = _joined([stored.pop(name) for name in names])
        return super().read(stored, blueprint, source)


def _joined(parts: list[Tensor]) -> Tensor:
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    return Tensor(shape, parts[0].type, lambda: np.concatenate([part.read() for part in parts]))


_CONVS = "convs.0", "convs.1", "convs.2"
OLMO_HYBRID = Family(
    "Olmo Hybrid",
    SettingsTable(
        ["attention", "gated_deltanet"],
        [
            *llama.identity("olmo_hybrid", "OlmoHybridForCausalLM"),
            listed_layers(
                {"full_attention": "attention", "linear_attention": "gated_deltanet"},
                _every_fourth,
            ),
            Row(_both_kinds, lambda _: {}),
            same("intermediate_size", "mlp_width", default=11_008),
            fixed("hidden_act", "silu"),
            same("rms_norm_eps", "norm_epsilon attention.norm_epsilon", float, 1e-6),
            same("tie_word_embeddings", "tied_head", bool, False),
            *llama.heads(),
            same("attention_bias", "attention.bias", bool, False),
            implied("attention.qk_norm", True),
            implied("attention.norm_across_heads", True),
            Row(_read_positions, _write_positions),
            Row(_read_delta, _write_delta),
            same("linear_conv_kernel_dim", "gated_deltanet.taps", default=4),
            same("linear_allow_neg_eigval", "gated_deltanet.negative_eigenvalues", bool, True),
            implied("gated_deltanet.norm_epsilon", 1e-5),
        ],
        [*llama.INERT, "linear_a_log_*", "linear_dt_*"],
    ),
    _Weights(
        llama.EMBEDDING,
        llama.FINAL_NORM,
        llama.LAYER,
        llama.MLP,
        {
            "attention": llama.ATTENTION,
            "gated_deltanet": [
                *linear("linear_attn.q_proj", "query"),
                *linear("linear_attn.k_proj", "key"),
                *linear("linear_attn.v_proj", "value"),
                *linear("linear_attn.q_conv1d", "convs.0", taps=True),
                *linear("linear_attn.k_conv1d", "convs.1", taps=True),
                *linear("linear_attn.v_conv1d", "convs.2", taps=True),
                *linear("linear_attn.g_proj", "gate"),
                *linear("linear_attn.a_proj", "step"),
                *linear("linear_attn.b_proj", "strength"),
                *linear("linear_attn.o_proj", "out"),
                plain("linear_attn.dt_bias", "step_bias"),
                plain("linear_attn.A_log", "log_rate"),
                plain("linear_attn.o_norm.weight", "norm.gain"),
            ],
        },
        blocks={
            "attention": [
                plain("post_attention_layernorm.weight", "mixer_norm.gain"),
                plain("post_feedforward_layernorm.weight", "mlp_norm.gain"),
            ],
            "gated_deltanet": [
                plain("attention_layer_norm.weight", "mixer_norm.gain"),
                plain("feedforward_layer_norm.weight", "mlp_norm.gain"),
            ],
        },
        # The library renames these as it loads them, and may save them under either name.
        alternatives={
            "attention": [plain("feedforward_layer_norm.weight", "mixer_norm.gain")],
            "gated_deltanet": [
                *llama.NORMS,
                *under("mixer", linear("linear_attn.conv1d", *_CONVS, taps=True)),
            ],
        },
    ),
)
