"""Each family of `transformers` against outputs that the library gave, and out again."""

import functools
import json
import shutil

import jax
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import based_jax
from based_jax import mixers
from based_jax.model.equivalence import differences
from based_jax.model.weights import Blueprint, weights_of
from based_jax.system import storage
from based_jax.weights.loading import model_config
from based_jax.weights.torch_archive import archived_tensors
from pallas_kernels.errors import UserError
from tests.cli.commands import based, mistake
from tests.kernels.backends import exhaustive_but
from tests.pretrained.test_golden import GOLDEN, call, golden, logits_in_pieces

HYBRIDS = ["qwen3_5", "granite_hybrid", "lfm2", "olmo_hybrid", "falcon_h1", "nemotron_h"]
FAMILIES = ["llama3", "qwen2", "qwen3", "qwen3_5_vision", "mamba", "mamba2", *HYBRIDS]
every_family = pytest.mark.parametrize("name", FAMILIES)


def folder_of(name):
    return GOLDEN / "transformers" / name


def changed(name, tmp_path, **change):
    folder = shutil.copytree(folder_of(name), tmp_path / name)
    fields = json.loads((folder / "config.json").read_text()) | change
    kept = {key: value for key, value in fields.items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


@every_family
def test_logits_and_the_embeddings_gradient(name):
    model, io = golden(f"transformers/{name}")
    tokens = io["input_ids"]

    def loss(model):
        logits = model(tokens)[0]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        return losses.mean(), logits

    gradient, logits = jax.jit(jax.grad(loss, has_aux=True))(model)
    np.testing.assert_allclose(logits, io["logits"], atol=2e-4, rtol=0)
    want = io["embedding_gradient"]
    assert abs(gradient.embedding[...] - want).max() < 1e-4 * min(1, abs(want).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_but(HYBRIDS, FAMILIES))
def test_in_pieces_token_by_token_and_packed(name):
    model, io = golden(f"transformers/{name}")
    tokens, close = (
        io["input_ids"],
        functools.partial(np.testing.assert_allclose, atol=2e-4, rtol=0),
    )
    for cuts in [25, 50], range(1, 75):
        close(logits_in_pieces(model, tokens, cuts), io["logits"])
    row = np.concatenate([tokens[1, :9], [0, 0], tokens[0], tokens[1]])[None]
    ids = np.repeat([1, 0, 2, 1], [9, 2, 75, 75])[None]
    packed, _ = jax.jit(lambda model: model(row, segment_ids=ids))(model)
    close(packed[0, 11:].reshape(2, 75, -1), io["logits"])


# The library saves Olmo's filters in another cut than the released one, which we write.
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "olmo_hybrid"])
def test_an_export_has_the_librarys_own_tensors(name, tmp_path, capsys):
    based("export", "--checkpoint", folder_of(name), "--output", tmp_path, "--format=transformers")
    assert "no tokenizer" in capsys.readouterr().err
    stored = load_file(folder_of(name) / "model.safetensors")
    want = {
        key.replace("language_model.", ""): x for key, x in stored.items() if "visual" not in key
    }
    got = load_file(tmp_path / "model.safetensors")
    assert got.keys() == want.keys()
    for key in want:
        np.testing.assert_allclose(got[key], want[key], atol=2e-7, rtol=0, strict=True)
    assert not list(differences(model_config(folder_of(name)), model_config(tmp_path)))
    longest = json.loads((tmp_path / "config.json").read_text()).get("max_position_embeddings")
    assert (longest is None) == name.startswith("mamba")


def test_olmo_loads_back_after_an_export(tmp_path):
    model = based_jax.load(folder_of("olmo_hybrid"))
    based_jax.save(model, tmp_path, format="transformers")
    again = based_jax.load(tmp_path)
    assert not list(differences(model.config, again.config))
    np.testing.assert_equal(*(jax.device_get(weights_of(m)) for m in (model, again)))


@pytest.mark.parametrize(
    "change", [{"layers_block_type": ["mlp", "moe"]}, {"mlp_hidden_act": "silu"}]
)
def test_a_nemotron_that_we_lack_is_refused_by_name(change, tmp_path):
    with pytest.raises(UserError, match=f"{min(change)}=.* is not implemented"):
        based_jax.load(changed("nemotron_h", tmp_path, **change))


@pytest.mark.parametrize("name", ["based_a", "based_decay", "attn_a", "mamba_a"])
def test_an_authors_export_has_their_own_tensors(name, tmp_path):
    model, _ = golden(name)
    based_jax.save(model, tmp_path, tokenizer="bytes", format="authors")
    want = load_file(GOLDEN / name / "model.safetensors")
    archive = archived_tensors(storage.resolve(tmp_path / "pytorch_model.bin"))
    for got in load_file(tmp_path / "model.safetensors"), {k: t.read() for k, t in archive.items()}:
        assert got.keys() == want.keys()
        for key in want:
            np.testing.assert_allclose(got[key], want[key], atol=1e-7, rtol=0, strict=True)
    assert not list(differences(model.config, model_config(tmp_path)))


def drawn(**settings):
    blueprint = Blueprint(based_jax.ModelConfig(vocab_size=257, width=16, **settings))
    rng = np.random.default_rng(0)
    return blueprint.build(
        {n: np.float32(rng.normal(0, 0.3, x.shape)) for n, x in blueprint.shapes.items()}
    )


def test_a_narrow_mlp_is_padded_to_the_authors_multiple(tmp_path):
    model = drawn(
        layers=("conv",), mlp_width=24, mixers={"conv": mixers.GatedConvConfig(expansion=1, taps=4)}
    )
    based_jax.save(model, tmp_path, tokenizer="bytes", format="authors")
    back, tokens = based_jax.load(tmp_path), np.arange(9)[None]
    assert back.config.mlp_width == 256
    np.testing.assert_allclose(call(back, tokens, None)[0], call(model, tokens, None)[0], atol=1e-5)


def test_precise_kernels_do_not_make_another_model(tmp_path):
    taylor = mixers.TaylorConfig(heads=2, feature_dim=4, precise=True)
    model = drawn(layers=("taylor",), mixers={"taylor": taylor})
    based_jax.save(model, tmp_path, tokenizer="bytes", format="authors")
    assert based_jax.load(tmp_path).config.layer_names == ("taylor",)


ATTENTION = mixers.AttentionConfig(heads=2)


@pytest.mark.parametrize(
    "format, second, others, message",
    [
        ("transformers", mixers.TaylorConfig(heads=2), {}, "layer 1 is taylor"),
        ("transformers", mixers.AttentionConfig(heads=4), {}, r"layer 1 \(attention\) has heads=4"),
        (
            "transformers",
            mixers.WindowConfig(heads=2, sinks=1),
            {},
            r"layer 1 \(window\) has sinks=1",
        ),
        ("transformers", ATTENTION, {"norm": "layer"}, "has norm=layer"),
        ("transformers", mixers.Mamba2Config(heads=2), {"mlp_bias": True}, "mlp_bias=True"),
        ("authors", mixers.GLAConfig(heads=2), {}, "layer 1 is gla"),
        (
            "authors",
            mixers.WindowConfig(heads=2, kv_heads=1),
            {},
            r"layer 1 \(window\) has kv_heads=1",
        ),
        ("authors", ATTENTION, {"tied_head": False}, "tied_head=False"),
    ],
)
def test_what_a_format_cannot_express_is_named(format, second, others, message, tmp_path):
    model = drawn(layers=("a", "b"), mixers={"a": ATTENTION, "b": second}, **others)
    with pytest.raises(UserError, match=message):
        based_jax.save(model, tmp_path / "out", tokenizer="bytes", format=format)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("granite_hybrid", {"num_local_experts": 4}, "num_local_experts=4"),
        ("granite_hybrid", {"num_local_experts": ...}, "num_local_experts=8"),
        ("qwen3", {"model_type": "qwen3_moe"}, "mixture of experts"),
        ("qwen3", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ("llama3", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ("qwen3_5_vision", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("mamba2", {"quantization": {"bits": 4}}, "quantization"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types"),
        ("mamba2", {"head_dim": 3}, "head_dim=3"),
        ("mamba2", {"time_step_limit": [0.0]}, "time_step_limit"),
        ("mamba", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_a_refusal_comes_before_any_weight_is_fetched(name, change, message, tmp_path, monkeypatch):
    folder, asked = changed(name, tmp_path, **change), []

    def download(repository, file, revision):
        asked.append(file)
        return folder / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert message in mistake("generate", "--checkpoint=owner/model", "--prompt=a")
    assert asked == ["config.json"]


# Keys of the published checkpoints, which were saved by older versions or by their own trainers.
OLDER = {
    "llama3": {
        "rope_parameters": ...,
        "rope_theta": 500.0,
        "rope_scaling": {
            "factor": 8.0,
            "high_freq_factor": 4.0,
            "low_freq_factor": 1.0,
            "original_max_position_embeddings": 32,
            "rope_type": "llama3",
        },
    },
    "qwen2": {
        "layer_types": ...,
        "sliding_window": 32768,
        "max_window_layers": 1,
        "use_mrope": False,
    },
    "qwen3": {
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    },
    "qwen3_5": {
        "layer_types": ...,
        "full_attention_interval": 3,
        "attn_output_gate": True,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mamba_ssm_dtype": "float32",
        "output_gate_type": "swish",
    },
    "mamba": {
        "d_inner": 32,
        "d_model": 16,
        "n_layer": 2,
        "fused_add_norm": True,
        "rms_norm": True,
        "ssm_cfg": {},
        "pad_vocab_size_multiple": 8,
    },
    "mamba2": {
        "norm_before_gate": True,
        "intermediate_size": 32,
        "time_step_limit": [0.0, float("inf")],
    },
    "granite_hybrid": {
        "layer_types": ["mamba", "attention", "mamba"],
        "init_method": "mup",
        "normalization_function": "rmsnorm",
        "rope_scaling": None,
    },
    "lfm2": {
        "layer_types": ...,
        "block_ff_dim": 24,
        "intermediate_size": 16,
        "block_dim": 16,
        "block_norm_eps": 1e-5,
        "block_use_swiglu": True,
        "block_mlp_init_scale": 1.0,
        "conv_dim": 16,
        "conv_dim_out": 16,
        "num_heads": 4,
        "use_pos_enc": True,
        "tie_embedding": False,
        "tie_word_embeddings": ...,
    },
}


@pytest.mark.parametrize("name", OLDER)
def test_older_spellings_and_spare_keys_give_the_same_model(name, tmp_path, capsys):
    assert model_config(changed(name, tmp_path, **OLDER[name])) == model_config(folder_of(name))
    assert not capsys.readouterr().err


def test_qwens_windows_begin_at_max_window_layers(tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    config = model_config(changed("qwen2", tmp_path, layer_types=..., **sliding))
    assert config.layer_names[:2] == ("attention", "window")


def test_bfloat16_shards_with_spare_tensors(tmp_path):
    folder = changed("qwen3_5_vision", tmp_path)
    stored = {
        k: x.astype(ml_dtypes.bfloat16) for k, x in load_file(folder / "model.safetensors").items()
    }
    save_file(
        {name: x.astype(np.float32) for name, x in stored.items()}, folder / "model.safetensors"
    )
    want = weights_of(based_jax.load(folder))
    (folder / "model.safetensors").unlink()
    stored["mtp.fc.weight"] = np.zeros(3)
    homes = {name: f"{index % 3}.safetensors" for index, name in enumerate(stored)}
    for shard in set(homes.values()):
        save_file({n: x for n, x in stored.items() if homes[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    jax.tree.map(np.testing.assert_array_equal, weights_of(based_jax.load(folder)), want)


def test_quantised_weights_are_refused_though_the_config_is_silent(tmp_path):
    path = changed("qwen2", tmp_path) / "model.safetensors"
    save_file(
        {k: x.astype(np.int8) if "up_proj" in k else x for k, x in load_file(path).items()}, path
    )
    with pytest.raises(UserError, match="up_proj.weight is of type I8, and quantised"):
        based_jax.load(path.parent)


def test_a_window_inherits_scaled_positions_and_norms(tmp_path):
    model, io = golden("transformers/qwen3")
    hybrid = based_jax.replace_mixers(model, {1: mixers.WindowConfig(window=75)}, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(call(hybrid, io["input_ids"], None)[0], io["logits"], atol=2e-4)
    command = "export", "--checkpoint", folder_of("qwen3"), "--replace=1=window {window: 75}"
    based(*command, "--format=transformers", "--output", tmp_path / "theirs")
    based_jax.save(hybrid, tmp_path / "ours", tokenizer="dna")
    assert model_config(tmp_path / "theirs") == model_config(tmp_path / "ours") == hybrid.config


@pytest.mark.sharded
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_is_sharded_as_it_loads(name):
    auto = (jax.sharding.AxisType.Auto,) * 3
    mesh = jax.make_mesh((2, 2, 2), ("data", "fsdp", "tensor"), auto)
    model, (_, io) = based_jax.load(folder_of(name), mesh=mesh), golden(f"transformers/{name}")
    value = next(x for key, x in weights_of(model).items() if key.endswith("value.kernel"))
    assert value.sharding.spec == jax.P("fsdp", "tensor")
    with jax.set_mesh(mesh):
        logits, _ = call(model, np.tile(io["input_ids"], (2, 1)), None)
    np.testing.assert_allclose(logits[2:], io["logits"], atol=2e-4)
    context = based_jax.Context(model).feed(io["input_ids"][0, :20])
    assert context.fork().generate_ids(max_new_tokens=1) == [io["logits"][0, 19].argmax()]


def test_the_makers_longest_text_is_handed_on_through_our_own_export(tmp_path):
    source = changed("qwen2", tmp_path, max_position_embeddings=32768)
    for format in "ours", "transformers":
        based_jax.save(
            based_jax.load(source), source := tmp_path / format, tokenizer="dna", format=format
        )
    assert json.loads((source / "config.json").read_text())["max_position_embeddings"] == 32768
