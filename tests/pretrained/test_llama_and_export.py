"""Llama checkpoints in, hybrids made of them, and exports out."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import based_jax
from based_jax import mixers
from based_jax.model.weights import weights_of
from based_jax.system import storage
from pallas_kernels.errors import UserError
from tests.cli.commands import based, metrics, mistake, write_text
from tests.data.test_tokenizers import byte_pair_file

CONFIG = {
    "model_type": "llama",
    "vocab_size": 264,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    "rms_norm_eps": 0.01,
}
SHAPES = {
    "input_layernorm": (16,),
    "post_attention_layernorm": (16,),
    **{f"self_attn.{n}_proj": (rows, 16) for n, rows in zip("qkvo", (16, 8, 8, 16), strict=True)},
    **{f"mlp.{n}_proj": (24, 16) for n in ("gate", "up")},
    "mlp.down_proj": (16, 24),
}
TOKENS = np.random.default_rng(0).integers(0, 264, (1, 12))
logits_of = jax.jit(lambda model: model(TOKENS)[0])


@pytest.fixture(scope="module")
def tensors():
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in SHAPES.items()}
    shapes |= {"model.embed_tokens": (264, 16), "model.norm": (16,), "lm_head": (264, 16)}
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": np.float32(0.5 * rng.standard_normal(s)) for name, s in shapes.items()
    }


@pytest.fixture
def llama(tensors, tmp_path):
    folder = tmp_path / "llama"
    folder.mkdir()
    homes = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(homes.values()):
        save_file({n: x for n, x in tensors.items() if homes[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    byte_pair_file(folder / "tokenizer.json")
    return folder


def llama_in_float64(tensors):
    def weight(name):
        return tensors[f"{name}.weight"].astype(float)

    def norm(h, name):
        return h / np.sqrt((h**2).mean(-1, keepdims=True) + 0.01) * weight(name)

    h = weight("model.embed_tokens")[TOKENS[0]]
    turn = np.exp(1j * np.arange(12)[:, None, None] * 50.0 ** -np.array([0, 0.5]))
    for layer in ("model.layers.0.", "model.layers.1."):
        x = norm(h, layer + "input_layernorm")
        q, k, v = ((x @ weight(f"{layer}self_attn.{n}_proj").T).reshape(12, -1, 4) for n in "qkv")
        q, k = ((a[..., :2] + 1j * a[..., 2:]) * turn for a in (q, k))
        weights = np.tril(np.exp(np.einsum("ihd,jhd->hij", q, k.repeat(2, 1).conj()).real / 2))
        y = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v.repeat(2, 1))
        h = h + y.reshape(12, 16) @ weight(layer + "self_attn.o_proj").T
        x = norm(h, layer + "post_attention_layernorm")
        gate, up = (x @ weight(f"{layer}mlp.{n}_proj").T for n in ("gate", "up"))
        h = h + (gate / (1 + np.exp(-gate)) * up) @ weight(layer + "mlp.down_proj").T
    return norm(h, "model.norm") @ weight("lm_head").T


def test_a_sharded_llama_with_grouped_heads(llama, tensors):
    np.testing.assert_allclose(
        logits_of(based_jax.load(llama))[0], llama_in_float64(tensors), atol=1e-4
    )
    (llama / "part-1.safetensors").unlink()
    with pytest.raises(UserError, match="lacks its shard part-1"):
        based_jax.load(llama)


@pytest.mark.parametrize(
    "change",
    [
        {"rope_scaling": {"rope_type": "llama3"}},
        {"rope_parameters": {"rope_type": "dynamic"}},
        {"sliding_window": 8},
        {"hidden_act": "gelu"},
        {"rope_interleaved": True},
        {"partial_rotary_factor": 0.5},
        {"attn_logit_softcapping": 30.0},
        {"embedding_multiplier": 12},
        {"is_causal": False},
        {"auto_map": {"AutoModel": "own.Model"}},
        {"quantization_config": {"bits": 4}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_that_we_lack_is_refused_by_name(llama, change):
    (llama / "config.json").write_text(json.dumps(CONFIG | change))
    assert next(iter(change)) in mistake("generate", "--checkpoint", llama, "--prompt=a")


@pytest.mark.parametrize(
    "change",
    [
        {"unsloth_version": "2025.3.19", "unsloth_fixed": True, "_commit_hash": "abc"},
        {"sliding_window": None, "use_qk_norm": False, "rope_scaling": {"rope_type": "default"}},
        {"sliding_window": 8, "use_sliding_window": False, "partial_rotary_factor": 1.0},
        {"layer_types": ["full_attention"] * 2, "output_hidden_states": True, "unk_token_id": 0},
        {"trained_by": "someone", "max_length": 4096, "id2label": {"0": "no"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_key_that_changes_nothing_is_passed_over(llama, change):
    before = based_jax.load(llama).config
    (llama / "config.json").write_text(json.dumps(CONFIG | change))
    assert based_jax.load(llama).config == before


@pytest.mark.parametrize("name", ["model.safetensors", "finetune.yaml", "config.json"])
def test_an_export_cut_short_runs_again(name, llama, tmp_path, monkeypatch):
    out, write = tmp_path / "out", storage.write_atomically

    def fill_the_disk(path, content):
        if path.name == name:
            raise OSError("No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write_atomically", fill_the_disk)
        assert "No space" in mistake("export", "--checkpoint", llama, "--output", out)
    command = "export", "--checkpoint", llama, "--output", out, "--replace=0=window"
    based(*command)
    (out / "config.json").unlink()  # As the first release left one.
    based(*command)
    assert based_jax.load(out).config.layer_names == ("window", "attention")
    assert len(list(out.iterdir())) == 4


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_an_export_replaces_nobodys_file(name, llama, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / name).write_text("mine")
    assert name in mistake("export", "--checkpoint", llama, "--output", out)
    assert [path.read_text() for path in out.iterdir()] == ["mine"]


def test_a_new_mixer_inherits_what_its_config_does_not_name(llama, capsys):
    model = based_jax.load(llama)

    def replaced(config):
        return based_jax.replace_mixers(model, {0: config}, rngs=nnx.Rngs(0))

    for config in mixers.WindowConfig(window=12), mixers.WindowConfig(heads=4, window=12):
        np.testing.assert_allclose(logits_of(replaced(config)), logits_of(model), atol=1e-5)
    assert "WARNING" not in capsys.readouterr().err
    assert replaced(mixers.WindowConfig(heads=16)).config == replaced(mixers.WindowConfig()).config
    named = replaced({"kind": "window", "kv_heads": None, "rotary_base": 10_000.0})
    assert named.config.mixers["window"] == mixers.WindowConfig(heads=4)
    ungrouped = replaced({"kind": "window", "kv_heads": None, "window": 12})
    np.testing.assert_allclose(logits_of(ungrouped), logits_of(model), atol=1e-5)
    replaced({"kind": "window", "kv_heads": 1})
    assert "layer 0, these weights are drawn afresh: key.kernel, value" in capsys.readouterr().err


def test_an_export_gives_identical_logits_and_is_never_overwritten(llama, tmp_path):
    command = ["export", "--checkpoint", llama, "--output", tmp_path / "out"]
    based(*command)
    moved = shutil.copytree(tmp_path / "out", tmp_path / "moved")
    np.testing.assert_array_equal(
        logits_of(based_jax.load(moved)), logits_of(based_jax.load(llama))
    )
    assert based_jax.load_tokenizer(moved).encode("the") == [257]
    assert "export to a new folder" in mistake(*command)

    config = json.loads((moved / "config.json").read_text())
    (moved / "config.json").write_text(json.dumps(config | {"format_version": 9}))
    assert "upgrade" in mistake("eval", "--checkpoint", moved)


def test_a_hub_export_cannot_make_us_import(llama, tmp_path, monkeypatch):
    based("export", "--checkpoint", llama, "--output", tmp_path / "out")
    path = tmp_path / "out" / "config.json"
    path.write_text(path.read_text().replace('"kind": "attention"', '"kind": "this:Mixer"'))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **k: path.parent / name)
    with pytest.raises(UserError, match="if you trust it"):
        based_jax.load("owner/model")


def test_replacing_keeps_every_weight_that_fits(llama):
    model = based_jax.load(llama)
    wide = mixers.WindowConfig(heads=4, kv_heads=2, rotary_base=50.0, window=12)
    windowed = based_jax.replace_mixers(model, {0: wide}, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(logits_of(windowed), logits_of(model), atol=1e-5)

    hybrid = based_jax.replace_mixers(model, {1: mixers.TaylorConfig(heads=4)}, rngs=nnx.Rngs(0))
    before, after = weights_of(model), weights_of(hybrid)
    changed = {name for name in after if not np.array_equal(before[name], after[name])}
    assert changed == {f"blocks.1.mixer.{name}.kernel" for name in ("query", "key", "value")}
    old, new = (w["blocks.1.mixer.value.kernel"].reshape(16, -1, 4) for w in (before, after))
    np.testing.assert_array_equal(new, old[:, [0, 0, 1, 1]])


def test_a_hybrid_is_fine_tuned_from_its_export(llama, tmp_path):
    hybrid, run = tmp_path / "hybrid", tmp_path / "run"
    replace = ["--replace=0=window {window: 4}", "--replace=1=taylor"]
    assert based("export", "--checkpoint", llama, "--output", hybrid, *replace)["layers"] == [
        "window",
        "taylor",
    ]
    settings = ["data.length=16", "train.steps=20", "optimizer.learning_rate=0.02"]
    based(
        "train",
        "--config",
        hybrid / "finetune.yaml",
        "--workdir",
        run,
        "--data",
        write_text(tmp_path),
        "--set",
        *settings,
    )
    assert metrics(run)[-1]["loss"] < metrics(run)[0]["loss"] - 1
    assert based_jax.load(run).config.mixers["window"].kv_heads == 2
    assert "no layer 2" in mistake(
        "export", "--checkpoint", llama, "--output", run, "--replace=2=taylor"
    )
