"""More sizes of each family, made by `transformers`, loaded, trained here, and handed back."""

import json

import jax
import numpy as np
import pytest

import based_jax
from based_jax import mixers
from based_jax.model.weights import weights_of
from based_jax.tokenizers.chat import encode_chat
from tests.pretrained.test_families import FAMILIES, drawn, folder_of

pytestmark = pytest.mark.peers

TOKENS = np.random.default_rng(0).integers(3, 48, (2, 70))
SIZES = {"vocab_size": 48, "hidden_size": 24, "num_hidden_layers": 2}
LLAMA = SIZES | {"intermediate_size": 20, "num_attention_heads": 6, "num_key_value_heads": 3}
DELTA = {"linear_key_head_dim": 6, "linear_value_head_dim": 10, "linear_conv_kernel_dim": 3}
QWEN3_5 = LLAMA | DELTA | {"head_dim": 8, "layer_types": ["full_attention", "linear_attention"]}
GRANITE = LLAMA | {"num_local_experts": 0, "shared_intermediate_size": 28, "mamba_d_state": 5}
GRANITE |= {"mamba_n_heads": 6, "mamba_chunk_size": 16}
OLMO = LLAMA | {"pad_token_id": 0, "eos_token_id": 1}
FALCON = LLAMA | {"mamba_n_heads": 6, "mamba_d_state": 5, "mamba_chunk_size": 16}
NEMOTRON = LLAMA | {"head_dim": 10, "mamba_num_heads": 6, "mamba_head_dim": 7, "n_groups": 3}
NEMOTRON |= {"ssm_state_size": 5, "chunk_size": 16}


def yarn(**more):
    stretch = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
    return {
        "rope_parameters": stretch | {"rope_theta": 30.0} | more,
        "max_position_embeddings": 128,
    }


VARIANTS = {
    "llama, every bias": (
        "llama",
        LLAMA
        | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 10}
        | yarn(mscale=2.0, mscale_all_dim=0.5),
    ),
    "qwen2, windows": (
        "qwen2",
        LLAMA
        | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
        | yarn(attention_factor=0.9),
    ),
    "qwen3, biases": (
        "qwen3",
        LLAMA
        | {
            "attention_bias": True,
            "head_dim": 12,
            "rms_norm_eps": 0.01,
            "tie_word_embeddings": True,
        }
        | yarn(truncate=False, beta_fast=2.0, beta_slow=0.3),
    ),
    "qwen3.5, grouped": (
        "qwen3_5_text",
        QWEN3_5
        | {
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "attention_bias": True,
            "rms_norm_eps": 0.01,
            "tie_word_embeddings": True,
        }
        | yarn(partial_rotary_factor=0.5, mrope_section=[1, 1, 0]),
    ),
    "mamba, biases": (
        "mamba",
        SIZES
        | {
            "use_bias": True,
            "use_conv_bias": False,
            "expand": 3,
            "conv_kernel": 2,
            "state_size": 5,
            "time_step_rank": 3,
            "layer_norm_epsilon": 0.01,
        },
    ),
    "mamba2, groups": (
        "mamba2",
        SIZES
        | {
            "num_heads": 6,
            "head_dim": 12,
            "expand": 3,
            "n_groups": 3,
            "state_size": 5,
            "use_bias": True,
            "use_conv_bias": False,
            "conv_kernel": 3,
            "time_step_limit": (0.02, 0.3),
            "chunk_size": 16,
            "tie_word_embeddings": True,
            "layer_norm_epsilon": 0.01,
        },
    ),
    "granite, groups": (
        "granitemoehybrid",
        GRANITE
        | {
            "layer_types": ["full_attention", "linear_attention"],
            "mamba_n_groups": 2,
            "mamba_proj_bias": True,
            "attention_bias": True,
            "position_embedding_type": "rope",
            "embedding_multiplier": 12,
            "logits_scaling": 49,
            "residual_multiplier": 0.22,
            "tie_word_embeddings": True,
            "time_step_limit": (0.5, float("inf")),
        },
    ),
    "granite, no Mamba": (
        "granitemoehybrid",
        GRANITE | {"layer_types": ["full_attention"] * 2, "attention_multiplier": 0.1},
    ),
    "olmo, no positions": (
        "olmo_hybrid",
        OLMO
        | DELTA
        | {
            "layer_types": ["full_attention", "linear_attention", "full_attention"],
            "num_hidden_layers": 3,
            "linear_num_key_heads": 2,
            "linear_allow_neg_eigval": False,
            "attention_bias": True,
            "rms_norm_eps": 0.01,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": None},
        },
    ),
    "olmo, its defaults": ("olmo_hybrid", OLMO | {"head_dim": 6} | yarn()),
    "falcon, every multiplier": (
        "falcon_h1",
        FALCON
        | {
            "mamba_d_ssm": 30,
            "mamba_n_groups": 3,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "mamba_proj_bias": True,
            "head_dim": 10,
            "mlp_bias": True,
            "lm_head_multiplier": 0.3,
            "embedding_multiplier": 5.6,
            "mlp_multipliers": [0.4, 0.7],
            "key_multiplier": 0.39,
            "attention_in_multiplier": 0.8,
            "attention_out_multiplier": 0.6,
            "ssm_multipliers": [0.3, 0.5, 0.7, 1.3, 1.7],
            "ssm_in_multiplier": 1.25,
            "ssm_out_multiplier": 0.23,
        },
    ),
    "falcon, a norm before the gate": (
        "falcon_h1",
        FALCON
        | {
            "mamba_d_ssm": None,
            "mamba_expand": 3,
            "mamba_n_groups": 2,
            "mamba_rms_norm": True,
            "projectors_bias": True,
            "attention_bias": True,
            "mamba_conv_bias": False,
            "mamba_d_conv": 2,
            "tie_word_embeddings": True,
            "time_step_limit": (0.02, 0.3),
        }
        | yarn(),
    ),
    "falcon, no norm": ("falcon_h1", FALCON | {"mamba_d_ssm": 18}),
    "nemotron, biases": (
        "nemotron_h",
        NEMOTRON
        | {
            "hybrid_override_pattern": "-M*--M",
            "use_bias": True,
            "mlp_bias": True,
            "attention_bias": True,
            "use_conv_bias": False,
            "conv_kernel": 3,
            "layer_norm_epsilon": 0.01,
            "time_step_limit": (0.02, 0.3),
        },
    ),
    "nemotron, no MLP": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "*M", "tie_word_embeddings": True},
    ),
    "lfm2, biases": (
        "lfm2",
        LLAMA
        | {
            "full_attn_idxs": [0],
            "conv_bias": True,
            "conv_L_cache": 5,
            "block_multiple_of": 8,
            "block_ffn_dim_multiplier": 1.5,
            "norm_eps": 0.01,
        },
    ),
}
ours_on = jax.jit(lambda model: model(TOKENS)[0])


@pytest.fixture(scope="module")
def library():
    import transformers

    return transformers


def theirs_on(library, folder):
    import torch

    model, report = library.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        return model(torch.tensor(TOKENS), use_cache=False).logits.numpy()


def assert_agree(library, model, folder):
    want = theirs_on(library, folder)
    np.testing.assert_allclose(ours_on(model), want, atol=2e-4 * min(1, abs(want).max()), rtol=0)


@pytest.mark.parametrize("name", VARIANTS)
def test_other_sizes_in_and_out(library, name, tmp_path):
    import torch

    torch.manual_seed(0)
    kind, settings = VARIANTS[name]
    theirs = library.AutoModelForCausalLM.from_config(
        library.AutoConfig.for_model(kind, **settings)
    )
    with torch.no_grad():
        for weight in theirs.parameters():
            weight += 0.2 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    model = based_jax.load(tmp_path / "theirs")
    assert_agree(library, model, tmp_path / "theirs")
    based_jax.save(model, tmp_path / "back", format="transformers")
    assert_agree(library, model, tmp_path / "back")


@pytest.mark.parametrize("name", [name for name in FAMILIES if "vision" not in name])
def test_trained_here_and_run_there(library, name, tmp_path):
    model = based_jax.load(folder_of(name))
    (tmp_path / "a.txt").write_text("ACGGTCATTA" * 100)
    settings = ["data.tokenizer=dna", f"data.train={tmp_path / 'a.txt'}", "data.length=16"]
    settings += ["train.steps=3", "train.eval_tokens=32", "optimizer.warmup_steps=0"]
    trained = based_jax.train(
        based_jax.load_config("tiny", settings), tmp_path / "run", model=model
    ).model
    before, after = weights_of(model), weights_of(trained)
    assert all((before[key] != after[key]).any() for key in before)
    based_jax.save(trained, tmp_path / "out", format="transformers")
    assert_agree(library, trained, tmp_path / "out")
    tokenizer = library.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode("ac gUr") == list(range(5))


@pytest.mark.parametrize(
    "mixer", [{}, {"bias": True, "output_bias": False}, {"rotary_fraction": 0}]
)
def test_a_model_of_our_own_with_the_byte_tokenizer(library, mixer, tmp_path):
    attention = mixers.AttentionConfig(heads=2, **mixer)
    model = drawn(layers=("attention",), mixers={"attention": attention})
    based_jax.save(model, tmp_path, tokenizer="bytes", format="transformers")
    assert_agree(library, model, tmp_path)
    text, tokenizer = (
        "naïve  字\xa0\xad 🙂 .\n\t\x7f",
        library.AutoTokenizer.from_pretrained(tmp_path),
    )
    assert tokenizer.encode(text) == list(text.encode()) and tokenizer.eos_token_id == 256
    assert tokenizer.decode(list(text.encode())) == text


@pytest.mark.parametrize("opens", [True, False])
def test_special_tokens_and_the_chat_template_travel(library, opens, tmp_path):
    from based_jax.tokenizers import with_special
    from tests.context.test_chat import MESSAGES, TEMPLATE
    from tests.pretrained.test_special_tokens import declare

    named = {"eos_token": "<|turn|>", "bos_token": "<s>", "pad_token": "<|pause|>"}
    settings = named | {"chat_template": TEMPLATE, "add_bos_token": True}
    files = {"tokenizer_config": settings, "generation_config": {"eos_token_id": [3, 2]}}
    ours = based_jax.load_tokenizer(declare(tmp_path / "source", **files))
    ours = with_special(ours, ours.special.as_trained(with_start=opens))
    model = drawn(layers=("attention",), mixers={"attention": mixers.AttentionConfig(heads=2)})
    based_jax.save(model, tmp_path / "ours", tokenizer=ours)
    based_jax.save(
        based_jax.load(tmp_path / "ours"), out := tmp_path / "out", format="transformers"
    )

    theirs = library.AutoTokenizer.from_pretrained(out)
    assert theirs.encode("a b") == ours.encode_prompt("a b") == [1] * opens + ours.encode("a b")
    assert {key: getattr(theirs, key) for key in named} == named
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [3, 2]
    chat = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=True)
    assert chat["input_ids"] == encode_chat(ours, MESSAGES)


def test_pytorch_reads_an_authors_export(tmp_path):
    import safetensors.torch
    import torch

    based_jax.save(drawn(layers=("conv",)), tmp_path, tokenizer="bytes", format="authors")
    want = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(torch.load(tmp_path / "pytorch_model.bin", weights_only=True), want)
