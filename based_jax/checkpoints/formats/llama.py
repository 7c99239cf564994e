"""Checkpoints in the Llama format of the `transformers` library."""

import numpy as np

from based_jax.checkpoints.formats.conversion import Settings, Tensors
from based_jax.mixers import AttentionConfig
from based_jax.model.config import MAX_DEPTH, ModelConfig

# These describe training, the tokenizer or the file, and change no logit.
INERT_KEYS = (
    *("architectures", "transformers.js_config", "dtype", "torch_dtype", "use_cache"),
    *("attention_dropout", "hidden_dropout", "initializer_range", "is_llama_config"),
    *("max_position_embeddings", "max_sequence_length", "pretraining_tp", "max_window_layers"),
    *("attn_implementation", "use_flash_attention", "use_flash_attention_2", "use_flash_attn"),
    *("output_attentions", "output_hidden_states", "output_logits", "chunk_size_feed_forward"),
)
MATRICES = {
    "self_attn.q_proj": "mixer.query",
    "self_attn.k_proj": "mixer.key",
    "self_attn.v_proj": "mixer.value",
    "self_attn.o_proj": "mixer.out",
    "mlp.gate_proj": "mlp.gate",
    "mlp.up_proj": "mlp.value",
    "mlp.down_proj": "mlp.out",
}


def convert(settings: Settings, tensors: Tensors) -> tuple[ModelConfig, dict[str, np.ndarray]]:
    config = _config(settings)
    weights = {"final_norm.gain": tensors.take("norm.weight")}
    if config.tied_head:
        weights["embedding"] = tensors.tied("embed_tokens.weight", "lm_head.weight")
    else:
        weights["embedding"] = tensors.take("embed_tokens.weight", 2)
        weights["head"] = tensors.take("lm_head.weight", 2)
    for index in range(len(config.layer_names)):
        theirs, ours = f"layers.{index}.", f"blocks.{index}."
        weights[f"{ours}mixer_norm.gain"] = tensors.take(f"{theirs}input_layernorm.weight")
        weights[f"{ours}mlp_norm.gain"] = tensors.take(f"{theirs}post_attention_layernorm.weight")
        for source, target in MATRICES.items():
            (weights[f"{ours}{target}.kernel"],) = tensors.kernels(f"{theirs}{source}.weight")
            if config.mixers["attention"].bias and target.startswith("mixer"):
                weights[f"{ours}{target}.bias"] = tensors.take(f"{theirs}{source}.bias")
        tensors.discard(f"{theirs}self_attn.rotary_emb.inv_freq")
    return config, weights


def _config(settings: Settings) -> ModelConfig:
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    depth = settings.size("num_hidden_layers")
    settings.require("head_dim", width // heads)
    settings.require("hidden_act", "silu")
    settings.require("mlp_bias", False)
    settings.require("rope_interleaved", False)
    for key in "is_causal", "use_rope":
        settings.require(key, True)
    settings.require("layer_types", ["full_attention"] * min(depth, MAX_DEPTH))
    if settings.get("use_sliding_window", bool, True):
        settings.require("sliding_window", None)
    settings.require("partial_rotary_factor", 1)
    base = settings.get("rope_theta", int | float, 10_000)
    for rope in map(settings.section, ("rope_scaling", "rope_parameters")):
        rope.require("rope_type", "default")
        rope.require("type", "default")
        rope.require("partial_rotary_factor", 1)
        base = rope.get("rope_theta", int | float, base)
        rope.refuse_unread()
    attention = AttentionConfig(
        heads=heads,
        kv_heads=settings.get("num_key_value_heads", int, None),
        rotary_base=float(base),
        bias=settings.get("attention_bias", bool, False),
    )
    config = ModelConfig(
        vocab_size=settings.size("vocab_size"),
        width=width,
        layers=("attention",),
        depth=depth,
        mixers={"attention": attention},
        mlp_width=settings.size("intermediate_size"),
        norm_epsilon=settings.get("rms_norm_eps", float, 1e-6),
        tied_head=settings.get("tie_word_embeddings", bool, False),
    )
    settings.refuse_mathematical("sliding_window", *INERT_KEYS)
    return config
