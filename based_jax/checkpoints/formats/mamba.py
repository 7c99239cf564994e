"""The BASED authors' Mamba checkpoints."""

import numpy as np

from based_jax.checkpoints.formats.conversion import Settings, Tensors
from based_jax.mixers import MambaConfig
from based_jax.model.config import ModelConfig

# These set initial values or pick a kernel.
INERT_MIXER_KEYS = ("dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "use_fast_path")


def convert(settings: Settings, tensors: Tensors) -> tuple[ModelConfig, dict[str, np.ndarray]]:
    config = _config(settings)
    weights = {
        "embedding": tensors.tied("backbone.embedding.weight", "lm_head.weight"),
        "final_norm.gain": tensors.take("backbone.norm_f.weight"),
    }
    for index in range(len(config.layer_names)):
        theirs = f"backbone.layers.{index}.mixer."
        value, gate = tensors.kernels(f"{theirs}in_proj.weight", 2)
        mixer = {
            "value.kernel": value,
            "gate.kernel": gate,
            "conv.kernel": tensors.taps(f"{theirs}conv1d.weight"),
            "conv.bias": tensors.take(f"{theirs}conv1d.bias"),
            "select.kernel": tensors.take(f"{theirs}x_proj.weight", 2).T,
            "step.kernel": tensors.take(f"{theirs}dt_proj.weight", 2).T,
            "step_bias": tensors.take(f"{theirs}dt_proj.bias"),
            "log_rate": tensors.take(f"{theirs}A_log", 2).T,
            "skip": tensors.take(f"{theirs}D"),
            "out.kernel": tensors.take(f"{theirs}out_proj.weight", 2).T,
        }
        weights |= {f"blocks.{index}.mixer.{name}": array for name, array in mixer.items()}
        gain = tensors.take(f"backbone.layers.{index}.norm.weight")
        weights[f"blocks.{index}.mixer_norm.gain"] = gain
    return config, weights


def is_the_authors(settings: Settings) -> bool:
    """Whether it reads GPT-2's ids, and not GPT-NeoX's as the Mambas of state-spaces do.

    Both say 50,277 ids. The authors' pads them to 50,288, and keeps keys of a GPT-2 config.
    """
    if settings.get("n_embd", int, None) or settings.size("vocab_size", 50277) == 50257:
        return True
    first = settings.section("ssm_cfg").get("layer", str, "Mamba1") == "Mamba1"
    return first and settings.padded_vocabulary(default=50277, default_multiple=8) == 50288


def _config(settings: Settings) -> ModelConfig:
    settings.require("rms_norm", True)
    settings.require("tie_embeddings", True)
    settings.require("d_intermediate", 0)
    settings.require("attn_layer_idx", [])
    mixer = settings.section("ssm_cfg")
    mixer.require("layer", "Mamba1")
    mixer.require("conv_bias", True)
    mixer.require("bias", False)
    rank = mixer.get("dt_rank", int | str, "auto")
    if isinstance(rank, str) and rank != "auto":
        raise mixer.refuse("dt_rank", rank)
    mamba = MambaConfig(
        state_dim=mixer.size("d_state", 16),
        expansion=mixer.size("expand", 2),
        taps=mixer.size("d_conv", 4),
        step_rank=None if rank == "auto" else rank,
    )
    mixer.refuse_unread(*INERT_MIXER_KEYS)
    return ModelConfig(
        vocab_size=settings.padded_vocabulary(default=50277, default_multiple=8),
        width=settings.size("d_model"),
        layers=("mamba",),
        depth=settings.size("n_layer"),
        mixers={"mamba": mamba},
        mlp="none",
        norm_epsilon=settings.get("norm_epsilon", float, 1e-5),
    )
