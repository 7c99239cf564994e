"""Other people's files: whole ones load, and anything else is one clear line."""

import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import based_jax
from based_jax import hub
from based_jax.model.weights import weights_of
from pallas_kernels.errors import UserError
from tests.pretrained.test_golden import GOLDEN, golden


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDEN / "based_a", tmp_path / "copy")


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit(load_file(path)), path)


def assert_is_based_a(model):
    want = weights_of(golden("based_a")[0])
    for name, got in weights_of(model).items():
        np.testing.assert_array_equal(got, want[name])


def test_a_pytorch_archive_gives_the_same_weights(folder):
    (folder / "model.safetensors").unlink()
    assert_is_based_a(based_jax.load(folder))


def test_a_trainers_prefix_and_counters_and_one_tied_copy(folder):
    def edit(tensors):
        del tensors["transformer.embeddings.word_embeddings.weight"]
        counters = {"val_metrics.num-tokens.count": np.zeros(1)}
        return {f"model.{name}": x for name, x in tensors.items()} | counters

    edit_tensors(folder, edit)
    assert_is_based_a(based_jax.load(folder))


def test_a_hub_id_downloads_only_what_it_needs(monkeypatch):
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return GOLDEN / "based_a" / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_is_based_a(based_jax.load("owner/based@refs/pr/1"))
    assert asked == [("owner/based", n, "refs/pr/1") for n in ("config.json", "model.safetensors")]
    assert not hub.is_hub_id("tests/missing")


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda t: t | {"extra.weight": np.zeros(1)}, "unknown weight extra.weight"),
        (lambda t: {k: x for k, x in t.items() if "ln_f" not in k}, "lacks .* transformer.ln_f"),
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"] + 1}, "should be tied"),
        (lambda t: t | {"transformer.ln_f.weight": np.zeros(5)}, r"shape \(5,\)"),
    ],
)
def test_wrong_weights_are_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(UserError, match=message):
        based_jax.load(folder)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"rms_norm": False}, "rms_norm"),
        ({"qkv_proj_bias": None}, "qkv_proj_bias"),
        ({"n_positions": 1024}, "n_positions"),
        ({"model_type": "bert"}, "model_type"),
        ({"n_embd": "wide"}, "n_embd"),
        ({"mixer": {"_target_": "os.system"}}, "mixer._target_"),
        ({"mixer": {"_target_": "BaseConv", "expand_proj": 4, "dilation": 2}}, "mixer.dilation"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        based_jax.load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json"])
def test_a_truncated_file_is_named(folder, name):
    if name == "pytorch_model.bin":
        (folder / "model.safetensors").unlink()
    (folder / name).write_bytes((folder / name).read_bytes()[:-500])
    with pytest.raises(UserError, match=name):
        based_jax.load(folder)


def test_pickled_code_is_not_run(folder):
    marker = folder / "ran"

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    (folder / "model.safetensors").unlink()
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"weight": Payload()}))
    with pytest.raises(UserError, match="asks to run .*open"):
        based_jax.load(folder)
    assert not marker.exists()


def test_a_transformers_mlp_width_is_read_from_its_weights(tmp_path):
    folder = shutil.copytree(GOLDEN / "attn_a", tmp_path / "copy")

    def narrow(name, x):
        return x[:256] if "fc1" in name else x[:, :128].copy() if "fc2" in name else x

    edit_tensors(folder, lambda tensors: {name: narrow(name, x) for name, x in tensors.items()})
    assert based_jax.load(folder).config.mlp_width == 128
