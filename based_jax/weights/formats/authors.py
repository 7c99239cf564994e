"""The authors' BASED and Transformer++ checkpoints: a GPT-2 config with extra fields."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from based_jax.mixers import AttentionConfig, GatedConvConfig, TaylorConfig, WindowConfig
from based_jax.mixers.taylor import log_decay
from based_jax.model.config import ModelConfig
from based_jax.weights.formats.family import Family
from based_jax.weights.formats.settings import Settings
from based_jax.weights.formats.settings_table import depth_in
from based_jax.weights.formats.weights_table import WeightsTable, bare, linear, plain
from based_jax.weights.tensors import Tensor

# Their classes take these, and the released code does nothing with them.
INERT_MIXER_KEYS = ("l_max", "layer_idx", "kernel_sizes", "d_model", "device", "dtype")
SLOTS, MLP_MULTIPLE, CLASSES = ("mixer", "alt_mixer", "alt_mixer_2"), 256, "based.models.mixers"
# What we implement, and what their code assumes if the key is absent.
REQUIRED = {
    "rms_norm": (True, False),
    "activation_function": ("swiglu", "gelu_new"),
    **dict.fromkeys(
        ("qkv_proj_bias", "out_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), (False, True)
    ),
}


def _config(settings: Settings) -> ModelConfig:
    for key, (value, default) in REQUIRED.items():
        settings.require(key, value, default=default)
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

    slots = ["mixer"] * depth_in(settings, "n_layer")
    for slot in SLOTS[1:]:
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
        mlp_width=settings.get("n_inner", int, None) or None,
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
    step = 1.0 if gated else None  # However many heads there are.
    return "taylor", TaylorConfig(
        heads=heads, feature_dim=feature_dim, decay=gated, decay_exponent=exponent, decay_step=step
    )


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


def _fields(config: ModelConfig) -> dict[str, Any]:
    """Each of their three slots holds one mixer, and plain attention needs the first."""
    layers = [config.mixers[name] for name in config.layer_names]
    mixers = sorted(dict.fromkeys(layers), key=lambda mixer: _SLOT_ORDER.index(type(mixer)))
    fields = {key: value for key, (value, _) in REQUIRED.items()} | {
        "model_type": "gpt2",
        "vocab_size": config.vocab_size,
        "pad_vocab_size_multiple": 1,
        "n_embd": config.width,
        "n_layer": len(layers),
        "n_inner": config.mlp_width,
        "n_head": 1,
        "n_positions": 0,
        "layer_norm_epsilon": config.norm_epsilon,
        "residual_in_fp32": True,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0),
    }
    for slot, mixer in reversed(list(zip(SLOTS, mixers, strict=False))):
        own, shared = _mixer_fields(mixer)
        fields |= shared | ({slot: own} if own else {})
        if slot != "mixer" and own:
            fields[f"{slot}_layers"] = [i for i, layer in enumerate(layers) if layer == mixer]
    return fields


_SLOT_ORDER = [AttentionConfig, GatedConvConfig, TaylorConfig, WindowConfig]


def _mixer_fields(mixer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of its slot, and those that it needs of the whole model."""
    if isinstance(mixer, GatedConvConfig):
        own = {"expand_proj": 2 * mixer.expansion, "kernel_size": mixer.taps, "use_bias": True}
        return {"_target_": f"{CLASSES}.convolution.BaseConv", "l_max": 2048, **own}, {}
    if isinstance(mixer, TaylorConfig):
        home = f"{CLASSES}.linear_attention"
        taylor: dict[str, Any] = {"_target_": f"{home}.LinearAttention", "l_max": 2048}
        taylor["feature_map"] = {"_target_": f"{home}.TaylorExp", "input_dim": mixer.feature_dim}
        taylor |= {"num_heads": mixer.heads, "feature_dim": mixer.feature_dim}
        if not mixer.decay:
            return taylor, {}
        decay = {"fixed_decay": True, "decay_denom": False, "decay_const": mixer.decay_exponent}
        return taylor | {"use_decay_proj": True}, decay | {"n_head": mixer.heads}
    shared = {"n_head": mixer.heads, "rotary_emb_base": mixer.rotary_base}
    shared |= {"rotary_emb_fraction": mixer.rotary_fraction, "use_flash_attn": True}
    if not isinstance(mixer, WindowConfig):
        return {}, shared
    own = {"window_size": max(1, 2 * (mixer.window - 1)), "num_heads": mixer.heads, "causal": True}
    return {"_target_": f"{CLASSES}.slide_attention.SlidingAttention", **own}, shared


class _Settings:
    read, write = staticmethod(_config), staticmethod(_fields)


class _Based(Family):
    def as_stored(
        self, config: ModelConfig, fetch: Callable[[], Mapping[str, Tensor]]
    ) -> ModelConfig:
        """The MLP's stated width is rounded up, to a multiple that differs between checkpoints."""
        shapes = {bare(name): tensor.shape for name, tensor in fetch().items()}
        *_, width = shapes.get("transformer.layers.0.mlp.fc2.weight") or [config.mlp_width]
        return dataclasses.replace(config, mlp_width=width)

    def as_written(self, config: ModelConfig) -> ModelConfig:
        units = -(-(config.mlp_width or 2 * config.width) // MLP_MULTIPLE)
        return dataclasses.replace(config, mlp_width=units * MLP_MULTIPLE)

    def constants(self, config: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
        for mixer in (config.mixers[name] for name in config.layer_names):
            if isinstance(mixer, TaylorConfig) and mixer.decay:
                yield "transformer.decay.decay", np.asarray(log_decay(mixer))


_OUT = linear("mixer.out_proj", "out")
_ATTENTION = [*linear("mixer.Wqkv", "query", "key", "value"), *_OUT]
BASED = _Based(
    "BASED",
    _Settings(),
    WeightsTable(
        ["transformer.embeddings.word_embeddings.weight"],
        plain("transformer.ln_f.weight", "final_norm.gain"),
        "transformer.layers",
        [
            plain("norm1.weight", "mixer_norm.gain"),
            plain("norm2.weight", "mlp_norm.gain"),
            *linear("mlp.fc1", "mlp.value", "mlp.gate"),
            *linear("mlp.fc2", "mlp.out"),
        ],
        {
            "attention": _ATTENTION,
            "window": _ATTENTION,
            "conv": [
                *linear("mixer.in_proj", "value", "gate"),
                *linear("mixer.conv.conv", "conv", taps=True),
                *_OUT,
            ],
            "taylor": [
                *linear("mixer.proj_q", "query"),
                *linear("mixer.proj_k", "key"),
                *linear("mixer.proj_v", "value"),
                *linear("mixer.decay_proj", "gate"),
                *_OUT,
            ],
        },
        repeats_tied=True,
    ),
)
