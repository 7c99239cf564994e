"""Each experiment runs from end to end at its smallest scale."""

import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from based_jax.training.loop import Outcome
from experiments import program
from experiments.bigram import bigram_loss
from tests.cli.commands import write_text
from tests.data.test_tokenizers import byte_pair_file
from tests.pretrained.test_llama_and_export import llama, tensors  # noqa: F401


def smoke(name, workdir, *args, package="experiments"):
    command = [sys.executable, "-m", f"{package}.{name}", "--scale=smoke", "--json"]
    done = subprocess.run(
        [*command, f"--workdir={workdir}", *args], stdout=subprocess.PIPE, check=True
    )
    result = json.loads(done.stdout)
    assert json.loads((workdir / "results.json").read_text())["rows"] == result["rows"]
    return result


@pytest.mark.parametrize("previous", range(5))
def test_the_bigram_model_is_a_distribution(previous):
    text = np.random.default_rng(0).integers(4, size=12)  # Token 4 is never seen.
    total = sum(np.exp(-bigram_loss(text, np.array([token]), 5, previous)) for token in range(5))
    assert total == pytest.approx(1)


def test_the_bigram_model_finds_a_chains_entropy():
    text = np.cumsum(np.random.default_rng(0).integers(2, size=20_000)) % 7
    assert bigram_loss(text[:15_000], text[15_000:], 7, 0) == pytest.approx(np.log(2), abs=0.01)


def test_an_experiment_reports_nothing_of_a_training_that_was_cut(tmp_path):
    def run(values, workdir):
        return program.finished(Outcome(None, {"finished": False})).metrics

    assert program.main("x", "", run, args=[f"--workdir={tmp_path}"]) == 130
    assert not (tmp_path / "results.json").exists()


@pytest.mark.slow
def test_bigram(tmp_path):
    text = write_text(tmp_path)
    result = smoke("bigram", tmp_path, f"--data={text}", f"--eval_data={text}")
    assert result["held_out_tokens"] == text.stat().st_size + 1
    assert all(0 < row["loss"] < np.log(264) for row in result["rows"])


@pytest.mark.slow
def test_repeats_compares_models_of_equal_size(tmp_path):
    first, second = smoke("repeats", tmp_path)["rows"]
    assert first["parameters"] == second["parameters"]
    assert (tmp_path / "repeats.png").exists()


@pytest.mark.slow
def test_questions_get_the_same_answers_both_ways(llama, tmp_path):  # noqa: F811
    result = smoke("questions", tmp_path / "out", f"--checkpoint={llama}", package="benchmarks")
    assert [row["same"] for row in result["rows"]] == [True, True]


@pytest.mark.slow
def test_linearizing(llama, tmp_path):  # noqa: F811
    texts = (f"--{flag}={write_text(tmp_path)}" for flag in ("data", "eval_data", "other_data"))
    rows = smoke("linearizing", tmp_path / "out", f"--checkpoint={llama}", *texts)["rows"]
    assert [row["full"] for row in rows] == [2, 1, 1, 2, 1, 1]
    assert len({row["perplexity"] for row in rows[:5]}) == 5


@pytest.mark.slow
def test_throughput_rows_are_complete_and_accurate(tmp_path):
    result = smoke("throughput", tmp_path)
    assert {row["phase"] for row in result["rows"]} == {
        "forward",
        "gradient",
        "decode",
        "prefill",
        "train",
    }
    for row in result["rows"]:
        assert row["backend"] and min(row["compile_s"], row["steady_s"], row["floor_ratio"]) > 0
        assert row["phase"] == "train" or row["error"] < 1e-4
    assert len(result["plots"]) == 2


@pytest.mark.slow
def test_the_delta_rule_is_timed_and_accurate(tmp_path):
    rows = smoke("throughput", tmp_path, "--benchmarks=delta_rule")["rows"]
    assert {row["phase"] for row in rows if 0 < row["error"] < 1e-4} == {"forward", "gradient"}


@pytest.mark.slow
def test_hybrid_shrinks_the_state(llama, tmp_path):  # noqa: F811
    text = write_text(tmp_path)
    flags = f"--checkpoint={llama}", f"--data={text}", f"--eval_data={text}"
    loaded, replaced, tuned = smoke("hybrid", tmp_path / "out", *flags)["rows"]
    assert loaded["state_bytes_at_8192"] > replaced["state_bytes_at_8192"]
    assert tuned["loss"] < replaced["loss"]


@pytest.mark.slow
def test_prepare_rate(tmp_path):
    flags = f"--data={write_text(tmp_path)}", f"--tokenizer={byte_pair_file(tmp_path / 'bpe.json')}"
    rows = smoke("prepare_rate", tmp_path, *flags)["rows"]
    assert [row["format"] for row in rows if row["share"] > 0] == ["txt", "jsonl"]


SWEEPS = ["recall_tradeoff", "feature_maps", "equal_state", "hierarchy", "state_limits"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_runs_and_is_redrawn_from_its_rows_alone(name, tmp_path):
    first = smoke(name, tmp_path / "run")
    assert first["finished"] and all(0 <= row["test_accuracy"] <= 1 for row in first["rows"])
    assert smoke(name, tmp_path / "again", f"--rows={tmp_path / 'run' / 'rows.jsonl'}") == first
    plots = [(tmp_path / folder / f"{name}.png").read_bytes() for folder in ("run", "again")]
    assert plots[0] == plots[1]


@pytest.mark.slow
def test_a_cut_sweep_resumes_from_its_published_rows(tmp_path):
    smoke("feature_maps", tmp_path / "cut", "--count=2")
    whole = smoke("feature_maps", tmp_path / "new", f"--resume_from={tmp_path}/cut/rows.jsonl")
    assert whole["finished"] and len(whole["rows"]) == 2
    assert len(list(tmp_path.glob("new/runs/*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS[:4])
def test_a_sweep_begun_with_the_first_release_keeps_its_plan(name, tmp_path):
    rows = pathlib.Path(__file__).parents[1] / f"formats/v1/experiments/{name}.jsonl.gz"
    result = smoke(name, tmp_path, "--scale=laptop", f"--resume_from={rows}")
    assert result["finished"] and result["scale"] == "brief"
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_hops(tmp_path):
    rows = smoke("hierarchy", tmp_path, "--task=hops")["rows"]
    assert [row["variant"] for row in rows] == ["", "16 bits for 29"]
    assert (tmp_path / "hierarchy.png").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SWEEPS)
def test_every_paper_config_traces(name, tmp_path):
    result = smoke(name, tmp_path, "--scale=paper", "--cost")
    assert all(row["flops_per_run"] > 1e11 for row in result["rows"])


@pytest.mark.slow
def test_constructions(tmp_path):
    result = smoke("constructions", tmp_path)
    assert all(row["accuracy"] == 1 for row in result["rows"])
    for witness in result["witnesses"]:
        assert witness["outputs"][0] == witness["outputs"][1]
        assert witness["answers"][0] != witness["answers"][1]


@pytest.mark.slow
def test_language_modeling(tmp_path):
    text = write_text(tmp_path)
    flags = [f"--{name}={text}" for name in ("data", "eval_data", "test_data")]
    assert smoke("language_modeling", tmp_path, *flags)["finished"]
    assert (tmp_path / "table1.md").read_text().count("\n") == 2 + 3
    assert (tmp_path / "language_modeling.png").exists()
    assert "On the slice" in (tmp_path / "table6.md").read_text()


@pytest.mark.slow
def test_dna(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "a.fa").write_text(">a\n" + "".join(rng.choice(list("ACGT"), 4000)))
    rows = (f"{''.join(rng.choice(list('ACGT'), 20))},{n % 2}\n" for n in range(80))
    (tmp_path / "a.csv").write_text("sequence,label\n" + "".join(rows))
    flags = f"--fasta={tmp_path / 'a.fa'}", f"--labelled={tmp_path / 'a.csv'}"
    result = smoke("dna", tmp_path / "out", *flags)
    assert result["base_frequency_perplexity"] == pytest.approx(4, abs=0.1)
    assert result["classifiers"][0]["examples"] > 0
