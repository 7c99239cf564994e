"""Mamba and Mamba-2, in the layout of `transformers`."""

from typing import Any

from based_jax.weights.formats import llama
from based_jax.weights.formats.family import Family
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
from based_jax.weights.formats.weights_table import Weight, WeightsTable, linear, plain

# These set initial values or pick a kernel, or are left over from the original's configs.
_INERT = (
    *llama.INERT,
    *("time_step_*", "rescale_prenorm_residual", "residual_in_fp32", "chunk_size", "use_mambapy"),
    *("use_associative_scan", "d_model", "d_inner", "n_layer", "fused_add_norm", "ssm_cfg"),
    *("pad_vocab_size_multiple", "norm_before_gate", "intermediate_size", "layer_types"),
)
_INFINITY = {"__float__": "Infinity"}

MAMBA_WEIGHTS = [
    *linear("mixer.in_proj", "value", "gate"),
    *linear("mixer.conv1d", "conv", taps=True),
    *linear("mixer.x_proj", "select"),
    *linear("mixer.dt_proj", "step"),
    *linear("mixer.out_proj", "out"),
    plain("mixer.dt_proj.bias", "step_bias"),
    plain("mixer.A_log", "log_rate"),
    plain("mixer.D", "skip"),
]


def mamba2_weights(mixer: str) -> list[Weight]:
    return [
        *linear(f"{mixer}.in_proj", "gate", "value", "key", "query", "step"),
        *linear(f"{mixer}.conv1d", "convs.2", "convs.1", "convs.0", taps=True),
        *linear(f"{mixer}.out_proj", "out"),
        plain(f"{mixer}.dt_bias", "step_bias"),
        plain(f"{mixer}.A_log", "log_rate"),
        plain(f"{mixer}.D", "skip"),
        plain(f"{mixer}.norm.weight", "gain"),
    ]


def backbone(kind: str, rows: list[Weight]) -> WeightsTable:
    return WeightsTable(
        ["backbone.embeddings.weight", "backbone.embedding.weight"],
        plain("backbone.norm_f.weight", "final_norm.gain"),
        "backbone.layers",
        [plain("norm.weight", "mixer_norm.gain")],
        {kind: rows},
    )


def step_rank(key: str) -> Row:
    def read(settings: Settings, _: Flat) -> Flat:
        unset = settings.get(key, object, "auto") == "auto"
        return {"mamba.step_rank": None if unset else settings.size(key)}

    return Row(read, lambda flat: {key: flat["mamba.step_rank"]})


def head_width(key: str) -> Row:
    """They state what the other sizes imply."""

    def width(flat: Flat) -> int:
        channels = flat.get("mamba2.channels") or flat["mamba2.expansion"] * flat["width"]
        return channels // flat["mamba2.heads"]

    def read(settings: Settings, flat: Flat) -> Flat:
        settings.require(key, width(flat), "auto")
        return {}

    return Row(read, lambda flat: {key: width(flat)})


def step_limits(key: str) -> Row:
    def read(settings: Settings, _: Flat) -> Flat:
        limits: Any = settings.get(key, list, [0, _INFINITY])
        match limits:
            case [int() | float() as least, most] if most in (_INFINITY, float("inf")):
                return {"mamba2.min_step": float(least)}
            case [int() | float() as least, int() | float() as most]:
                return {"mamba2.min_step": float(least), "mamba2.max_step": float(most)}
        raise settings.refuse(key, limits)

    def write(flat: Flat) -> Flat:
        least = float(flat["mamba2.min_step"])
        if (most := flat["mamba2.max_step"]) is None:
            return {key: [least, _INFINITY]} if least else {}
        return {key: [least, float(most)]}

    return Row(read, write)


def expansion(key: str) -> Row:
    """Ours may state the channels in its place."""
    row = same(key, "mamba2.expansion", default=2)
    return row._replace(write=lambda flat: {key: max(flat["mamba2.channels"] // flat["width"], 1)})


STEP_LIMITS = step_limits("time_step_limit")


def _read_expansion(settings: Settings, flat: Flat) -> Flat:
    """A stated `intermediate_size` overrides `expand`."""
    channels = settings.size("intermediate_size", settings.size("expand", 2) * flat["width"])
    if channels % flat["width"]:
        raise settings.refuse("intermediate_size", channels)
    return {"mamba.expansion": channels // flat["width"]}


def _shared(kind: str, state_dim: int, tied: bool) -> list[Row]:
    return [
        all_layers("num_hidden_layers", kind),
        implied("mlp", "none"),
        fixed("hidden_act", "silu"),
        checked("rms_norm", True),
        same("layer_norm_epsilon", "norm_epsilon mamba2.norm_epsilon", float, 1e-5),
        same("tie_word_embeddings", "tied_head", bool, tied),
        same("state_size", f"{kind}.state_dim", default=state_dim),
        same("conv_kernel", f"{kind}.taps", default=4),
        same("use_bias", f"{kind}.bias", bool, False),
        same("use_conv_bias", f"{kind}.conv_bias", bool, True),
    ]


MAMBA = Family(
    "Mamba",
    SettingsTable(
        ["mamba"],
        [
            *llama.identity("mamba", "MambaForCausalLM"),
            *_shared("mamba", state_dim=16, tied=True),
            Row(_read_expansion, lambda flat: {"expand": flat["mamba.expansion"]}),
            step_rank("time_step_rank"),
        ],
        _INERT,
    ),
    backbone("mamba", MAMBA_WEIGHTS),
)
MAMBA2 = Family(
    "Mamba-2",
    SettingsTable(
        ["mamba2"],
        [
            *llama.identity("mamba2", "Mamba2ForCausalLM"),
            *_shared("mamba2", state_dim=128, tied=False),
            expansion("expand"),
            same("num_heads", "mamba2.heads", default=128),
            same("n_groups", "mamba2.groups", default=8),
            head_width("head_dim"),
            STEP_LIMITS,
        ],
        _INERT,
    ),
    backbone("mamba2", mamba2_weights("mixer")),
)
