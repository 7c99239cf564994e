"""`based linearize`, on a teacher small enough to know the right answers."""

import json
import pathlib
import signal

import jax
import numpy as np
import pytest

import based_jax
from based_jax import mixers
from based_jax.linearization import ranking
from based_jax.model.weights import weights_of
from based_jax.training.progress import Progress
from tests.cli.commands import based, metrics, mistake, write_text
from tests.kernels.backends import exhaustive
from tests.pretrained.test_families import drawn, folder_of

SMALL = ["window=4", "sinks=1", "feature_dim=2", "length=16", "batch_size=8", "lora_rank=2"]
SMALL += ["fit_tokens=3072", "distill_tokens=1024", "fit_rate=0.02", "distill_rate=0.01"]
QUIET = ["report.tokens=0", "report.documents=0", "report.batch_size=0"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of three layers of attention, the middle one says most, and the last least."""
    model = drawn(
        layers=("attention",),
        depth=3,
        mixers={"attention": mixers.AttentionConfig(heads=2, kv_heads=1)},
    )
    for block, scale in zip(model.blocks, (1, 8, 0.1), strict=True):
        block.mixer.out.kernel.set_value(np.float32(scale) * block.mixer.out.kernel[...])
    based_jax.save(model, folder := tmp_path_factory.mktemp("teacher"), tokenizer="bytes")
    return folder


def command(teacher, workdir, *flags, settings=QUIET):
    return (
        "linearize",
        "--checkpoint",
        teacher,
        "--workdir",
        workdir,
        *flags,
        "--set",
        *SMALL,
        *settings,
    )


def test_with_no_data_it_keeps_the_layer_that_matters_and_trains_nothing(teacher, tmp_path):
    result = based(
        *command(teacher, tmp_path, "--full_layers=1", settings=[*QUIET, "layer=window"])
    )
    assert (result["full_layers"], result["order"]) == ([1], [1, 0, 2])
    rounds = json.loads((tmp_path / "linearization.json").read_text())["rounds"]
    assert list(map(len, rounds)) == [3, 2]
    student = based_jax.load(tmp_path)
    assert student.config.layer_names == ("window", "attention", "window")
    jax.tree.map(
        np.testing.assert_array_equal, *map(weights_of, (student, based_jax.load(teacher)))
    )
    before, after = (row["state_bytes"] for row in result["report"])
    assert 2.9 < before / after < 3
    assert "full_layers was 1 and is now 2" in mistake(
        *command(teacher, tmp_path, "--full_layers=2")
    )


def test_it_says_first_that_transformers_could_not_load_the_result(teacher, tmp_path, capsys):
    flags = ["--full_layers=0"]
    result = based(*command(teacher, tmp_path / "ours", *flags))
    assert "set layer=window and sinks=0" in result["export"]
    assert result["export"] in capsys.readouterr().err
    settings = [*QUIET, "layer=window", "sinks=0"]
    assert "export" not in based(*command(teacher, tmp_path / "both", *flags, settings=settings))
    based_jax.save(based_jax.load(tmp_path / "both"), tmp_path / "out", format="transformers")


def test_a_later_round_outranks_an_earlier_one():
    assert ranking.order([{0: 9, 1: 8, 2: 1, 3: 2}, {0: 3, 1: 4}]) == [1, 0, 3, 2]


@pytest.mark.slow
def test_it_trains_reports_and_resumes_to_the_same_weights(teacher, tmp_path, monkeypatch):
    text = write_text(tmp_path)
    flags = "--full_layers=1", "--data", text, "--eval_data", text
    sizes = [
        "layer=joined",
        "report.length=512",
        "report.tokens=512",
        "report.documents=1",
        "report.state_length=64",
    ]
    before, after = based(*command(teacher, tmp_path / "whole", *flags, settings=sizes))["report"]
    assert after["perplexity"] < before["perplexity"] and after["tokens_per_second"] > 0
    assert after["recall_low"] <= after["recall"] < after["recall_high"]
    fit = [row["loss"] for row in metrics(tmp_path / "whole" / "fit")]
    assert np.mean(fit[-4:]) < 0.9 * np.mean(fit[:4])

    original = Progress.next_inputs

    def signalled(self):
        if self.step == 4:
            signal.raise_signal(signal.SIGTERM)
        return original(self)

    cut = command(teacher, tmp_path / "cut", *flags, settings=[*QUIET, "layer=joined"])
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "next_inputs", signalled)
        assert [based(*cut)["stage"] for _ in range(2)] == ["fit", "distill"]
    assert based(*cut)["finished"]
    whole, resumed = (weights_of(based_jax.load(tmp_path / name)) for name in ("whole", "cut"))
    jax.tree.map(np.testing.assert_array_equal, whole, resumed)
    assert whole["blocks.0.mixer.taylor_bias"].any()


def test_any_mixer_starts_from_the_teachers_projections(teacher, tmp_path):
    based(*command(teacher, tmp_path, "--full_layers=0", settings=[*QUIET, "layer=gated_deltanet"]))
    old, new = (based_jax.load(path).blocks[0].mixer for path in (teacher, tmp_path))
    for name, copies in ("query", 1), ("key", 2), ("value", 2), ("out", 1):
        wanted = np.tile(getattr(old, name).kernel[...], copies)  # Two heads shared one key.
        np.testing.assert_array_equal(getattr(new, name).kernel[...], wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer", [exhaustive("gated_deltanet"), "tests.mixers.users:GatedRecurrence"]
)
def test_any_mixer_is_fitted_and_distilled(layer, teacher, tmp_path):
    text, settings = write_text(tmp_path), [*QUIET, f"layer={layer}", "keep=1"]
    flags = "--full_layers=1", "--data", text, "--eval_data", text
    assert based(*command(teacher, tmp_path / "out", *flags, settings=settings))["finished"]
    fit = [row["loss"] for row in metrics(tmp_path / "out" / "fit")]
    assert np.mean(fit[-4:]) < 0.9 * np.mean(fit[:4])
    fitted, student = (weights_of(based_jax.load(tmp_path / x)) for x in ("out/fit", "out"))
    own = [name for name in student if name.startswith("blocks.0.mixer.")]
    assert own and all(np.any(fitted[name] != student[name]) for name in own)


@pytest.mark.sharded
def test_a_hybrid_in_memory_is_linearised_on_a_mesh(tmp_path):
    (text := tmp_path / "bases.txt").write_text("ACGGTCATTA" * 100)
    settings = [*SMALL, *QUIET, "layer=joined", "mesh.fsdp=2", "mesh.tensor=2", "lora_rank=0"]
    settings += ["train=blocks.*.mixer", "fit_tokens=256", "distill_tokens=256"]
    given = {"data": text, "eval_data": text, "tokenizer": "dna", "overrides": settings}
    teacher = based_jax.load(folder_of("lfm2"))
    student, result = based_jax.linearize(teacher, tmp_path / "out", full_layers=0, **given)
    assert result["finished"] and student.config.layer_names[1] == "joined"
    assert len(student.blocks[1].mixer.query.kernel[...].sharding.device_set) == 8


@pytest.mark.parametrize(
    "flags, settings, message",
    [
        (["--full_layers=4"], [], "has 3 full layers"),
        (["--full_layers=1"], ["keep=3"], "the full layers are [0, 1, 2]"),
        (["--full_layers=1"], ["keep=0,1"], "must list 1"),
        (["--full_layers=1"], ["windw=3"], "did you mean window"),
        (["--full_layers=1"], ["layer=gated_delta"], "unknown mixer 'gated_delta'"),
        (["--full_layers=1"], ["layer=gla", "mixer={key_dm: 4}"], "did you mean gla.key_dim"),
        (["--full_layers=1"], ["layer=gla", "mixer={key_dim: wide}"], "key_dim"),
        (["--full_layers=1"], ["window=16"], "twice the window"),
        (["--full_layers=1", "--data=text.txt"], ["length=1024"], "the data has 2,701 tokens"),
        (["--full_layers=1", "--data=text.txt"], ["train=blocks.*.mixr"], "matches none"),
        (["--full_layers=1", "--eval_data=absent.txt"], [], "absent.txt"),
        (["--full_layers=1"], ["report.length=100"], "do not fit"),
        (["--full_layers=0", "--checkpoint", folder_of("mamba2")], [], "no full attention"),
    ],
)
def test_mistakes_leave_nothing_behind(teacher, flags, settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(write_text(tmp_path).parent)
    assert message in mistake(*command(teacher, "out", *flags, settings=settings))
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_files_is_left_alone(teacher, tmp_path):
    write_text(tmp_path)
    assert "already holds text.txt" in mistake(*command(teacher, tmp_path, "--full_layers=0"))


@pytest.mark.slow
def test_the_recipe_for_one_gpu_traces(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    (tmp_path / "config.json").write_text(
        json.dumps(sizes | {"model_type": "llama", "tie_word_embeddings": True})
    )
    recipe = pathlib.Path(__file__).parents[2] / "launch" / "linearize_1b.flags"
    result = based("linearize", f"--flagfile={recipe}", "--checkpoint", tmp_path, "--plan")
    fit, distill = result["stages"]
    assert fit["tokens"] == distill["tokens"] / 4 > 19e6
    # Three forward passes' worth for each token, at two FLOPs for each of 1.24 billion weights.
    assert 1 < distill["flops"] / (distill["tokens"] * 6 * 1.24e9) < 1.1
    assert result["state_bytes_before"] > 3 * result["state_bytes_after"]
