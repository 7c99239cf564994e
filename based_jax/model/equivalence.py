"""Whether two configs compute the same logits from the same weights, however each is spelt."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from based_jax.mixers import AttentionConfig, MambaConfig, ScalarDecayConfig, TaylorConfig
from based_jax.mixers.base import mixer_for
from based_jax.model.config import ModelConfig

# These choose initial values, kernels or rounding, or act only in training.
_NO_MATHEMATICS = (
    *("dropout", "embedding_dropout", "output_std", "init_scale", "plain_init"),
    *("dtype", "implementation", "interpret", "precise"),
)


def model_settings(config: ModelConfig) -> dict[str, Any]:
    """The settings outside the mixers, with each that is unset worked out."""
    settings = _fields(config, "layers", "depth", "mixers")
    settings["final_norm"] = config.final_norm or config.norm
    settings["mlp_width"] = config.mlp_width or 2 * config.width
    return settings


def mixer_settings(mixer: Any, width: int) -> dict[str, Any]:
    """The same for a mixer's config."""
    settings, implied = _fields(mixer), dict[str, Any]()
    if isinstance(mixer, AttentionConfig):
        head_dim = mixer.head_dim or width // mixer.heads
        implied = {"kv_heads": mixer.heads, "head_dim": head_dim, "output_bias": mixer.bias}
        implied["score_scale"] = head_dim**-0.5
    elif isinstance(mixer, ScalarDecayConfig):
        value_dim = mixer.value_dim or width // mixer.heads
        implied = {"key_heads": mixer.heads, "key_dim": value_dim, "value_dim": value_dim}
    elif isinstance(mixer, MambaConfig):
        implied = {"step_rank": -(-width // 16)}
    return settings | {key: value for key, value in implied.items() if settings[key] is None}


def differences(ours: ModelConfig, other: ModelConfig) -> Iterator[str]:
    """Each setting of `ours` that `other` does not share, as in `layer 3 (window) has heads=4`."""
    theirs = model_settings(other)
    for key, value in model_settings(ours).items():
        if value != theirs[key] and (ours.mlp == "swiglu" or not key.startswith("mlp_")):
            yield f"the model has {key}={value}"
    if len(ours.layer_names) != len(other.layer_names):
        yield f"the model has {len(ours.layer_names)} layers"
    for index, names in enumerate(zip(ours.layer_names, other.layer_names, strict=False)):
        mixer, counterpart = ours.mixers[names[0]], other.mixers[names[1]]
        kind, theirs = mixer_for(mixer).kind, mixer_settings(counterpart, other.width)
        if mixer_for(mixer) is not mixer_for(counterpart):
            yield f"layer {index} is {kind}"
            continue
        for key, value in mixer_settings(mixer, ours.width).items():
            if value != theirs[key] and key not in _idle(mixer):
                yield f"layer {index} ({kind}) has {key}={value}"


def _idle(mixer: Any) -> list[str]:
    """The settings of parts that are switched off."""
    if isinstance(mixer, AttentionConfig):
        rotary = ["rotary_base", "rotary_scaling"] * (not mixer.rotary_fraction)
        return rotary + ["norm_epsilon"] * (not mixer.qk_norm)
    return ["decay_exponent"] * (isinstance(mixer, TaylorConfig) and not mixer.decay)


def _fields(config: Any, *left_out: str) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(config))
    return {n: getattr(config, n) for n in names if n not in (*_NO_MATHEMATICS, *left_out)}
