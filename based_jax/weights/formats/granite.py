"""Granite 4.0 without experts: Mamba-2 and attention, with a scalar on each path."""

from based_jax.weights.formats import llama, mamba
from based_jax.weights.formats.family import Family
from based_jax.weights.formats.rotary import rotary
from based_jax.weights.formats.settings import Settings
from based_jax.weights.formats.settings_table import (
    Flat,
    Row,
    SettingsTable,
    checked,
    fixed,
    listed_layers,
    same,
)
from based_jax.weights.formats.weights_table import WeightsTable, linear

# The first two are written: they are the released checkpoints', and every version reads them.
_KINDS = {"attention": "attention", "mamba": "mamba2"}
_KINDS |= {"full_attention": "attention", "linear_attention": "mamba2"}


def _read_positions(settings: Settings, _: Flat) -> Flat:
    settings.require("position_embedding_type", "nope", "rope")
    turns = settings.get("position_embedding_type", str, None) == "rope"
    return {} if turns else {"attention.rotary_fraction": 0.0}


def _write_positions(flat: Flat) -> Flat:
    return {"position_embedding_type": "rope" if flat["attention.rotary_fraction"] else "nope"}


def _read_divisor(settings: Settings, _: Flat) -> Flat:
    if not (divisor := settings.number("logits_scaling", 1.0)):
        raise settings.refuse("logits_scaling", divisor)
    return {"logit_scale": 1 / divisor}


def _unlisted(settings: Settings, depth: int) -> list[str]:
    return settings.get("layers_block_type", list, ["linear_attention"] * depth)


GRANITE = Family(
    "Granite 4.0",
    SettingsTable(
        ["attention", "mamba2"],
        [
            *llama.identity("granitemoehybrid", "GraniteMoeHybridForCausalLM"),
            fixed("num_local_experts", 0, default=8),
            listed_layers(_KINDS, _unlisted),
            same("shared_intermediate_size", "mlp_width", default=1024),
            fixed("hidden_act", "silu"),
            checked("normalization_function", "rmsnorm"),
            same("rms_norm_eps", "norm_epsilon mamba2.norm_epsilon", float, 1e-6),
            same("tie_word_embeddings", "tied_head", bool, False),
            same("embedding_multiplier", "embedding_scale", float, 1.0),
            same("residual_multiplier", "residual_scale", float, 1.0),
            Row(_read_divisor, lambda flat: {"logits_scaling": 1 / flat["logit_scale"]}),
            *llama.heads(),
            same("attention_bias", "attention.bias", bool, False),
            same("attention_multiplier", "attention.score_scale", float, 1.0),
            rotary(longest=2048),
            Row(_read_positions, _write_positions),
            same("mamba_n_heads", "mamba2.heads", default=128),
            same("mamba_n_groups", "mamba2.groups", default=1),
            same("mamba_d_state", "mamba2.state_dim", default=256),
            same("mamba_d_conv", "mamba2.taps", default=4),
            mamba.expansion("mamba_expand"),
            same("mamba_proj_bias", "mamba2.bias", bool, False),
            same("mamba_conv_bias", "mamba2.conv_bias", bool, True),
            mamba.head_width("mamba_d_head"),
            mamba.STEP_LIMITS,
        ],
        # With no experts, their width and their router are idle.
        [
            *llama.INERT,
            *("intermediate_size", "num_experts_per_tok", "*router*"),
            *("mamba_chunk_size", "time_step_*", "init_method"),
        ],
    ),
    WeightsTable(
        llama.EMBEDDING,
        llama.FINAL_NORM,
        llama.LAYER,
        [
            *llama.NORMS,
            *linear("shared_mlp.input_linear", "mlp.gate", "mlp.value"),
            *linear("shared_mlp.output_linear", "mlp.out"),
        ],
        {"attention": llama.ATTENTION, "mamba2": mamba.mamba2_weights("mamba")},
    ),
)
