"""Nemotron-H without experts. Each layer has one branch: Mamba-2, attention or a ReLU² MLP."""

from based_jax.model.config import MAX_DEPTH, LayerConfig
from based_jax.weights.formats import llama, mamba
from based_jax.weights.formats.family import Family
from based_jax.weights.formats.settings import Settings
from based_jax.weights.formats.settings_table import (
    Flat,
    Row,
    SettingsTable,
    checked,
    fixed,
    implied,
    same,
)
from based_jax.weights.formats.weights_table import WeightsTable, linear, plain

_LETTERS = {"M": "mamba2", "*": "attention", "-": "none"}
_WORDS = {"linear_attention": "mamba2", "full_attention": "attention", "mlp": "none"}
_WORDS |= {"mamba": "mamba2", "attention": "attention"}


def _read_layers(settings: Settings, _: Flat) -> Flat:
    """Their class takes the depth from the list, whatever `num_hidden_layers` says."""
    pattern = settings.get("hybrid_override_pattern", str, "ME*-")
    words = settings.get("layers_block_type", list, settings.get("layer_types", list, None))
    key, given, kinds = "layers_block_type", words, _WORDS
    if words is None:
        key, given, kinds = "hybrid_override_pattern", pattern, _LETTERS
    if not 0 < len(given) <= MAX_DEPTH or any(str(word) not in kinds for word in given):
        raise settings.refuse(key, given)
    layers = [kinds[word] for word in given]
    with_mlp = {"none": LayerConfig(mlp="relu2")} if "none" in layers else {}
    return {"layers": layers, "mlp": "none", "per_layer": with_mlp}


def _write_layers(flat: Flat) -> Flat:
    letters = {kind: letter for letter, kind in _LETTERS.items()}
    pattern = "".join(letters[kind] for kind in flat["layers"])
    return {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


def _overridden(row: Row, older: Row, key: str) -> Row:
    """Where a config has `key`, which `older` reads, their class lets it win."""

    def read(settings: Settings, flat: Flat) -> Flat:
        newer = row.read(settings, flat)
        return newer if settings.get(key, object, None) is None else older.read(settings, flat)

    return Row(read, row.write)


def _renamed(theirs: str, older: str, ours: str, kind: type, default: object) -> Row:
    return _overridden(same(theirs, ours, kind, default), same(older, ours, kind), older)


def _read_sizes(settings: Settings, flat: Flat) -> Flat:
    kv_heads = None if settings.is_null("num_key_value_heads") else flat["attention.kv_heads"]
    channels = flat["mamba2.heads"] * settings.size("mamba_head_dim", 64)
    return {"mamba2.channels": channels, "attention.kv_heads": kv_heads}


def _write_sizes(flat: Flat) -> Flat:
    return {"mamba_head_dim": flat["mamba2.channels"] // flat["mamba2.heads"]}


NEMOTRON_H = Family(
    "Nemotron-H",
    SettingsTable(
        ["attention", "mamba2"],
        [
            *llama.identity("nemotron_h", "NemotronHForCausalLM"),
            Row(_read_layers, _write_layers),
            same("intermediate_size", "mlp_width", default=21_504),
            same("mlp_bias", "mlp_bias", bool, False),
            fixed("mlp_hidden_act", "relu2"),
            fixed("mamba_hidden_act", "silu"),
            checked("num_nextn_predict_layers", 0),
            same("layer_norm_epsilon", "norm_epsilon mamba2.norm_epsilon", float, 1e-5),
            implied("tied_head", False),
            *llama.heads(kv_heads=8, head_dim=128),
            implied("attention.rotary_fraction", 0.0),
            same("mamba_num_heads", "mamba2.heads", default=128),
            Row(_read_sizes, _write_sizes),
            same("ssm_state_size", "mamba2.state_dim", default=128),
            same("use_bias", "mamba2.bias", bool, False),
            _renamed("n_groups", "mamba_n_groups", "mamba2.groups", int, 8),
            _renamed("conv_kernel", "mamba_d_conv", "mamba2.taps", int, 4),
            _renamed("use_conv_bias", "mamba_conv_bias", "mamba2.conv_bias", bool, True),
            _overridden(mamba.STEP_LIMITS, mamba.step_limits("mamba_dt_limit"), "mamba_dt_limit"),
        ],
        # These set initial values, pick a kernel or size the experts, or their class ignores them.
        [
            *llama.INERT,
            *("time_step_*", "mamba_dt_*", "*chunk_size", "use_mamba_kernels", "*_cache_dtype"),
            *("num_hidden_layers", "num_logits_to_keep", "rescale_prenorm_residual", "auto_map"),
            *("attention_bias", "mamba_proj_bias", "*expand", "tie_word_embeddings", "mtp_*"),
            *("attention_head_dim", "rms_norm_eps", "residual_in_fp32", "mamba_num_groups"),
            *("*expert*", "moe_*", "*router*", "routed_*", "n_group", "*topk*"),
        ],
    ),
    WeightsTable(
        ["backbone.embeddings.weight", "backbone.embedding.weight"],
        plain("backbone.norm_f.weight", "final_norm.gain"),
        "backbone.layers",
        [
            plain("norm.weight", "mixer_norm.gain"),
            plain("norm.weight", "mlp_norm.gain"),
            *linear("mixer.up_proj", "mlp.value"),
            *linear("mixer.down_proj", "mlp.out"),
        ],
        {
            "mamba2": mamba.mamba2_weights("mixer"),
            "attention": [
                *linear("mixer.q_proj", "query"),
                *linear("mixer.k_proj", "key"),
                *linear("mixer.v_proj", "value"),
                *linear("mixer.o_proj", "out"),
            ],
            "none": [],
        },
    ),
)
