import math
import pathlib
import shutil

import numpy as np
import optax
import pytest

import based_jax
from based_jax.cli.main import main
from pallas_kernels.taylor.api import TAYLOR
from tests.cli.commands import SMALL, based, metrics, mistake, write_text
from tests.kernels.backends import exhaustive, options


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, text):
    workdir = tmp_path_factory.mktemp("run")
    based(
        "train",
        *SMALL,
        "train.steps=100",
        "--workdir",
        workdir,
        "--data",
        text,
        "--eval_data",
        text,
    )
    return workdir


def test_a_run_learns_and_keeps_its_records(run):
    rows = metrics(run)
    assert [row["step"] for row in rows] == [1, *range(5, 101, 5)]
    assert rows[0]["loss"] == pytest.approx(math.log(264), abs=0.3)
    assert rows[-1]["eval_loss"] < 0.3
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert list((run / "tensorboard").iterdir())
    assert sorted(int(path.name) for path in (run / "checkpoints").iterdir()) == [50, 75, 100]
    assert based_jax.load_config(run / "config.yaml").train.steps == 100


def test_eval_is_the_mean_cross_entropy_of_every_token(run, tmp_path):
    (tmp_path / "short.txt").write_text("lazy quick fox")
    result = based("eval", "--checkpoint", run, "--data", tmp_path / "short.txt")
    tokens = np.array([[256, *b"lazy quick fox", 256]])
    logits, _ = based_jax.load(run)(tokens[:, :-1])
    want = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
    assert result["tokens"] == 15
    assert result["loss"] == pytest.approx(float(want), rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(want), rel=1e-4)


def test_generate_continues_the_text(run):
    result = based(
        "generate", "--checkpoint", run, "--prompt=the quick", f"--stop_token={ord('.')}"
    )
    assert result["text"] == "the quick brown fox jumps over the lazy dog"


def test_the_same_command_resumes_bit_for_bit(run, text, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / "100")
    based(
        "train", *SMALL, "train.steps=100", "--workdir", copy, "--data", text, "--eval_data", text
    )
    for key in ("step", "loss", "learning_rate"):
        assert [row[key] for row in metrics(copy)] == [row[key] for row in metrics(run)]


def test_a_finished_run_scores_new_held_out_text_and_finds_it_from_anywhere(
    run, text, tmp_path, monkeypatch
):
    monkeypatch.chdir(copy := shutil.copytree(run, tmp_path / "copy"))
    (copy / "new.txt").write_text("lazy quick fox")
    data = f"--data={text}", "--eval_data=new.txt"
    again = based("train", *SMALL, "train.steps=100", "--workdir=.", *data)
    monkeypatch.chdir(tmp_path)
    assert again["eval_tokens"] == 15
    assert based("eval", "--checkpoint=copy")["loss"] == pytest.approx(again["eval_loss"], 1e-5)


def test_the_last_override_wins():
    overrides = "--set", "data.length=1", "data.length=2", "--set", "data.length=3"
    assert based("describe", "--config", "tiny", *overrides)["length"] == 3


def test_describe_measures_the_state():
    result = based(
        "describe", "--config=tiny", "--set=model.layers=taylor,attention", "--length=10"
    )
    taylor, attention, counters = 160 * 65, 2 * 10 * 64, 3
    assert result["state_bytes"] == 4 * (taylor + attention + counters)
    assert result["mixers"][0]["paper_formula_entries"] == 153 * 65


def test_learned_positions_add_their_counters_to_the_state():
    configs = (
        based_jax.load_config("tiny", changes) for changes in ([], ["model.learned_positions=256"])
    )
    # A NumPy integer, as a loop over `np.logspace(...).astype(int)` gives.
    plain, learned = (based_jax.describe(c, length=np.int64(10))["state_bytes"] for c in configs)
    assert learned - plain == 8


@pytest.mark.slow
@pytest.mark.parametrize("kernel, dtype", [("tpu", "float32"), exhaustive("hopper", "bfloat16")])
def test_training_through_a_fused_kernel_matches_xla(kernel, dtype, text, tmp_path):
    def losses(name, **kernel):
        settings = [f"model.dtype={dtype}", "model.layers=taylor", "data.length=160"]
        settings += [f"model.mixers.taylor.{key}={value}" for key, value in kernel.items()]
        loop = ["train.steps=4", "train.batch_size=1", "train.log_every=1"]
        based(
            "train",
            "--config=tiny",
            "--set",
            *settings,
            *loop,
            "--workdir",
            tmp_path / name,
            "--data",
            text,
        )
        return [(row["loss"], row["gradient_norm"]) for row in metrics(tmp_path / name)]

    tolerance = {"float32": 1e-4, "bfloat16": 2e-2}[dtype]
    fused, plain = losses("fused", **options(TAYLOR, kernel)), losses("plain", implementation="xla")
    np.testing.assert_allclose(fused, plain, rtol=tolerance)


@pytest.mark.parametrize(
    "args, message",
    [
        ("--set train.stpes=5", "did you mean train.steps"),
        ("--set model.mixers.taylor.heads=5", "5 heads do not divide the width 64"),
        ("--set model.vocab_size=100", "outside the model's vocabulary of 100"),
        ("--set mesh.tensor=3", "does not make the"),
        ("--data {tmp}/missing.txt", "missing.txt"),
        ("--data {tmp}/empty.txt", "holds no text"),
        ("--data {tmp}/short.txt", "one sequence needs 65"),
        ("--stpes=3", "Unknown command line flag 'stpes'"),
        ("--config=tinny", "did you mean the preset tiny?"),
        ("--config=zebra", "give a YAML file or one of"),
    ],
)
def test_a_mistake_in_training_is_one_line_and_leaves_no_run(args, message, tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("short")
    args = args.format(tmp=tmp_path).split()
    assert message in mistake("train", "--config=tiny", "--workdir", tmp_path / "run", *args)
    assert not (tmp_path / "run" / "run.json").exists()


def test_a_missing_checkpoint_is_one_line(tmp_path):
    assert "no checkpoint at" in mistake("eval", "--checkpoint", tmp_path / "missing")
    assert "is it a checkpoint" in mistake("generate", "--checkpoint", tmp_path, "--prompt=a")


def test_the_version_is_that_of_the_changelog_and_the_citation(capsys):
    root = pathlib.Path(__file__).parents[2]
    assert main(["--version"]) == 0
    _, version = capsys.readouterr().out.split()
    assert f"\n## {version}\n" in (root / "CHANGELOG.md").read_text()
    assert f"\nversion: {version}\n" in (root / "CITATION.cff").read_text()
