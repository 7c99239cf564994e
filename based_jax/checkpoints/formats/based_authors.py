"""The authors' BASED and Transformer++ checkpoints: a GPT-2 config with extra fields."""

from typing import Any

import numpy as np

from based_jax.checkpoints.formats.conversion import Settings, Tensors
from based_jax.mixers import AttentionConfig, GatedConvConfig, TaylorConfig, WindowConfig
from based_jax.model.config import MAX_DEPTH, ModelConfig

# Their classes take these, and the released code does nothing with them.
INERT_MIXER_KEYS = ("l_max", "layer_idx", "kernel_sizes", "d_model", "device", "dtype")


def convert(settings: Settings, tensors: Tensors) -> tuple[ModelConfig, dict[str, np.ndarray]]:
    config = _config(settings, tensors)
    weights = {
        "embedding": tensors.tied(
            "transformer.embeddings.word_embeddings.weight", "lm_head.weight"
        ),
        "final_norm.gain": tensors.take("transformer.ln_f.weight"),
    }
    tensors.discard("transformer.decay.decay")
    for index, name in enumerate(config.layer_names):
        layer = _layer(config.mixers[name], tensors, f"transformer.layers.{index}.")
        weights |= {f"blocks.{index}.{key}": array for key, array in layer.items()}
    return config, weights


def _config(settings: Settings, tensors: Tensors) -> ModelConfig:
    settings.require("rms_norm", True, default=False)
    settings.require("activation_function", "swiglu", default="gelu_new")
    for key in ("qkv_proj_bias", "out_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"):
        settings.require(key, False, default=True)
    for key in ("prenorm", "scale_attn_weights", "tie_word_embeddings"):
        settings.require(key, True)
    for key in ("parallel_block", "scale_attn_by_inverse_layer_idx", "use_alibi", "lm_head_bias"):
        settings.require(key, False)
    for key in ("rotary_emb_scale_base", "word_embed_proj_dim", "n_head_kv", "head_dim"):
        settings.require(key, None)
    for key in ("mup_embeddings_multiplier", "mup_output_multiplier", "mup_width_scale"):
        settings.require(key, 1)
    settings.require("mup_scale_qk_dot_by_d", False)
    settings.require("rotary_emb_interleaved", False)
    settings.require("n_positions", 0, default=settings.get("max_position_embeddings", int, 1024))

    depth = settings.get("n_layer", int)
    if not 1 <= depth <= MAX_DEPTH:
        raise settings.refuse("n_layer", depth)
    slots = ["mixer"] * depth
    for slot in ("alt_mixer", "alt_mixer_2"):
        listed = settings.get(f"{slot}_layers", list, [])
        slots = [slot if index in listed else old for index, old in enumerate(slots)]
    names, mixers = {}, {}
    for slot in dict.fromkeys(slots):
        kind, mixer = _mixer(settings, settings.section(slot))
        names[slot] = slot if kind in mixers else kind
        mixers[names[slot]] = mixer
    return ModelConfig(
        vocab_size=settings.padded_vocabulary(),
        width=settings.get("n_embd", int),
        layers=tuple(names[slot] for slot in slots),
        mixers=mixers,
        # The config's value is rounded up, to a multiple that differs between checkpoints.
        mlp_width=tensors.peek("transformer.layers.0.mlp.fc2.weight", 2).shape[1],
        norm_epsilon=settings.get("layer_norm_epsilon", float, 1e-5),
    )


def _mixer(model: Settings, settings: Settings) -> tuple[str, Any]:
    target = settings.get("_target_", str, None)
    if target is None:
        settings.refuse_unread()
        model.require("window_size", [-1, -1])
        return "attention", AttentionConfig(**_attention(model))
    readers = {"BaseConv": _conv, "LinearAttention": _taylor, "SlidingAttention": _window}
    reader = readers.get(target.rpartition(".")[2])
    if reader is None:
        raise settings.refuse("_target_", target)
    mixer = reader(model, settings)
    settings.refuse_unread(*INERT_MIXER_KEYS)
    return mixer


def _conv(model: Settings, settings: Settings) -> tuple[str, GatedConvConfig]:
    settings.require("use_bias", True)
    rows = settings.get("expand_proj", int, 2)
    if rows % 2:
        raise settings.refuse("expand_proj", rows)
    return "conv", GatedConvConfig(expansion=rows // 2, taps=settings.get("kernel_size", int, 3))


def _taylor(model: Settings, settings: Settings) -> tuple[str, TaylorConfig]:
    feature_map = settings.section("feature_map")
    target = feature_map.get("_target_", str, "TaylorExp")
    if not target.endswith("TaylorExp"):
        raise feature_map.refuse("_target_", target)
    feature_dim = settings.get("feature_dim", int, 16)
    feature_map.require("input_dim", feature_dim)
    settings.require("feature_name", "taylor_exp")
    settings.require("parallel_implementation", "quadratic", "linear", "fla_parallel", "fla_chunk")
    settings.require("eps", 1e-12, 1e-6)
    heads = settings.get("num_heads", int, 16)
    settings.require("num_key_value_heads", heads)
    # The released layer ignores `fixed_decay` unless it has the projection too.
    gated = settings.get("use_decay_proj", bool, False)
    if gated:
        model.require("fixed_decay", True, default=False)
        model.require("decay_denom", False, default=True)
    exponent = float(model.get("decay_const", int | float, -3))
    return "taylor", TaylorConfig(heads, feature_dim, decay=gated, decay_exponent=exponent)


def _window(model: Settings, settings: Settings) -> tuple[str, WindowConfig]:
    settings.require("causal", True)
    settings.get("num_heads", int, None)  # Overridden by the model's.
    # Their window is centred on the query, and its later half is masked.
    return "window", WindowConfig(**_attention(model), window=settings.size("window_size") // 2 + 1)


def _attention(model: Settings) -> dict[str, Any]:
    return {
        "heads": model.size("n_head"),
        "rotary_fraction": float(model.get("rotary_emb_fraction", int | float, 0)),
        "rotary_base": float(model.get("rotary_emb_base", int | float, 10_000)),
    }


def _layer(mixer: Any, tensors: Tensors, prefix: str) -> dict[str, np.ndarray]:
    weights = {
        "mixer_norm.gain": tensors.take(f"{prefix}norm1.weight"),
        "mlp_norm.gain": tensors.take(f"{prefix}norm2.weight"),
    }

    def matrices(theirs: str, *ours: str) -> None:
        parts = tensors.kernels(f"{prefix}{theirs}.weight", len(ours))
        weights.update({f"{name}.kernel": part for name, part in zip(ours, parts, strict=True)})

    matrices("mlp.fc1", "mlp.value", "mlp.gate")
    matrices("mlp.fc2", "mlp.out")
    matrices("mixer.out_proj", "mixer.out")
    if isinstance(mixer, GatedConvConfig):
        matrices("mixer.in_proj", "mixer.value", "mixer.gate")
        biases = np.array_split(tensors.take(f"{prefix}mixer.in_proj.bias"), 2)
        weights["mixer.value.bias"], weights["mixer.gate.bias"] = biases
        weights["mixer.out.bias"] = tensors.take(f"{prefix}mixer.out_proj.bias")
        weights["mixer.conv.kernel"] = tensors.taps(f"{prefix}mixer.conv.conv.weight")
    elif isinstance(mixer, TaylorConfig):
        for theirs, ours in ("q", "query"), ("k", "key"), ("v", "value"):
            matrices(f"mixer.proj_{theirs}", f"mixer.{ours}")
        if mixer.decay:
            matrices("mixer.decay_proj", "mixer.gate")
    else:
        matrices("mixer.Wqkv", "mixer.query", "mixer.key", "mixer.value")
    return weights
