"""Each experiment runs from end to end at its smallest scale."""

import importlib
import json
import pathlib
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
from etils import epath

import based_jax
from based_jax import sweeps
from based_jax.runs.rows import RowFolder
from experiments import dna, language_modeling, program
from experiments.bigram import bigram_loss
from tests.cli.commands import write_text
from tests.data.test_tokenizers import byte_pair_file
from tests.experiments.test_published import published
from tests.kernels.backends import exhaustive, exhaustive_but
from tests.pretrained.test_llama_and_export import llama, tensors  # noqa: F401

ROOT = pathlib.Path(__file__).parents[2]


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
        return program.finished((None, {"finished": False}))[1]

    assert program.main("x", "", run, args=[f"--workdir={tmp_path}"]) == 130
    assert not (tmp_path / "results.json").exists()


@pytest.mark.slow
def test_bigram(tmp_path):
    text = write_text(tmp_path)
    result = smoke("bigram", tmp_path, f"--data={text}", f"--eval_data={text}")
    assert result["held_out_tokens"] == text.stat().st_size + 1
    assert all(0 < row["loss"] < np.log(264) for row in result["rows"])


@pytest.mark.exhaustive
def test_repeats_compares_models_of_equal_size(tmp_path):
    first, second = smoke("repeats", tmp_path)["rows"]
    assert first["parameters"] == second["parameters"]
    assert (tmp_path / "repeats.png").exists()


@pytest.mark.slow
def test_questions_get_the_same_answers_both_ways(llama, tmp_path):  # noqa: F811
    result = smoke("questions", tmp_path / "out", f"--checkpoint={llama}", package="benchmarks")
    assert [row["same"] for row in result["rows"]] == [True, True]


@pytest.mark.exhaustive
def test_linearizing(llama, tmp_path):  # noqa: F811
    texts = (f"--{flag}={write_text(tmp_path)}" for flag in ("data", "eval_data", "other_data"))
    rows = smoke("linearizing", tmp_path / "out", f"--checkpoint={llama}", *texts)["rows"]
    default = [row for row in rows if row["part"] == "default"]
    assert [row["full"] for row in default] == [2, 2, 1, 1, 1]
    assert len({row["perplexity"] for row in default}) == 5
    assert len([row for row in rows if row["part"] in ("equal state", "choice")]) == 6


@pytest.mark.exhaustive
def test_needle_weights(llama, tmp_path):  # noqa: F811
    flags = f"--checkpoint={llama}", "--keep=0"
    teacher, window, mean, joined = smoke("needle_weights", tmp_path, *flags, package="benchmarks")[
        "rows"
    ]
    assert teacher["error"] == window["far_weight"] == 0 < mean["far_weight"]
    assert abs(joined["far_weight"]) < mean["far_weight"] / 10


@pytest.mark.exhaustive
def test_throughput_rows_are_complete_and_accurate(tmp_path):
    result = smoke("throughput", tmp_path, package="benchmarks")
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
    rows = smoke("throughput", tmp_path, "--benchmarks=delta_rule", package="benchmarks")["rows"]
    assert {row["phase"] for row in rows if 0 < row["error"] < 1e-4} == {"forward", "gradient"}


@pytest.mark.exhaustive
def test_prepare_rate(tmp_path):
    flags = f"--data={write_text(tmp_path)}", f"--tokenizer={byte_pair_file(tmp_path / 'bpe.json')}"
    rows = smoke("prepare_rate", tmp_path, *flags, package="benchmarks")["rows"]
    assert [row["format"] for row in rows if row["share"] > 0] == ["txt", "jsonl"]


SWEEPS = ["recall_tradeoff", "feature_maps", "equal_state", "hierarchy", "state_limits"]
SWEEPS += ["rounded_tables", "narrow_reads"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["recall_tradeoff", *map(exhaustive, ["equal_state", *SWEEPS[4:]])]
)
def test_a_sweep_runs(name, tmp_path):
    result = smoke(name, tmp_path)
    assert result["finished"] and all(0 <= row["test_accuracy"] <= 1 for row in result["rows"])
    assert (tmp_path / f"{name}.png").exists()


@pytest.mark.slow
def test_a_cut_sweep_resumes_from_its_published_rows(tmp_path):
    smoke("feature_maps", tmp_path / "cut", "--count=2")
    whole = smoke("feature_maps", tmp_path / "new", f"--resume_from={tmp_path}/cut/rows.jsonl")
    assert whole["finished"] and len(whole["rows"]) == 2
    assert len(list(tmp_path.glob("new/runs/*"))) == 1
    assert smoke("feature_maps", tmp_path / "again", f"--rows={tmp_path}/new/rows.jsonl") == whole
    plots = [(tmp_path / folder / "feature_maps.png").read_bytes() for folder in ("new", "again")]
    assert plots[0] == plots[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS[:4])
def test_the_first_releases_results_are_redrawn(name, tmp_path):
    rows = sweeps.read_rows(epath.Path(ROOT, f"tests/formats/v1/experiments/{name}.jsonl.gz"))
    importlib.import_module(f"experiments.{name}").draw(rows, epath.Path(tmp_path))
    assert (tmp_path / f"{name}.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_but(["recall_tradeoff", "feature_maps"], SWEEPS))
def test_the_published_rows_are_the_whole_laptop_plan(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeps.Sweep, "_train", lambda *_: pytest.fail("a run was repeated"))
    experiment = importlib.import_module(f"experiments.{name}")
    workdir = epath.Path(tmp_path)
    RowFolder(workdir / "rows").adopt(published(name))
    plan = experiment.plan(types.SimpleNamespace(scale="laptop", task="hops"), workdir)
    rows, finished = plan.run(workdir)
    assert finished and sweeps.summary(rows) == sweeps.summary(published(name))
    experiment.draw(rows, workdir)


def test_a_table_counts_a_diverged_seed(tmp_path):
    rows = published("language_modeling")
    lost = next(row for row in rows if row["seed"] == 2)
    lost |= {"status": "diverged", "validation": None, "test": None}
    language_modeling.draw(rows, epath.Path(tmp_path))
    based, transformer = (tmp_path / "table1.md").read_text().splitlines()[2:4]
    assert "| inf (7.9 to inf) |" in based and "| 3; 1 diverged |" in based
    assert "| 7.1 (7.0 to 7.3) | 4.1 (3.5 to 4.8) |" in transformer


@pytest.mark.exhaustive
def test_hops(tmp_path):
    rows = smoke("hierarchy", tmp_path)["rows"]
    assert [row["variant"] for row in rows] == ["", "16 bits for 29"]
    assert (tmp_path / "hierarchy.png").exists()


@pytest.mark.exhaustive
def test_composition(tmp_path):
    assert len(smoke("hierarchy", tmp_path, "--task=composition")["rows"]) == 3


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


@pytest.mark.exhaustive
def test_language_modeling(tmp_path):
    text = write_text(tmp_path)
    test = shutil.copy(text, tmp_path / "other.txt")
    flags = [f"--data={text}", f"--eval_data={text}", f"--test_data={test}"]
    assert smoke("language_modeling", tmp_path, *flags)["finished"]
    assert (tmp_path / "table1.md").read_text().count("\n") == 2 + 4
    assert (tmp_path / "language_modeling.png").exists()
    assert "On the slice" in (tmp_path / "table6.md").read_text()


def test_a_markov_chain_finds_the_entropy_of_its_order(tmp_path):
    """Each base is the one two places back, or the next in the alphabet."""
    steps = np.random.default_rng(0).integers(2, size=(5000, 2))
    bases = np.array(list("ACGT"))[steps.cumsum(axis=0).ravel() % 4]
    (tmp_path / "a.fa").write_text(">a\n" + "".join(bases))
    based_jax.prepare(tmp_path / "a.fa", tmp_path / "store", tokenizer="dna")
    counts = dna.counted(tmp_path / "store")
    found = [dna.perplexity(counts, counts, order) for order in (0, 1, 2)]
    assert found == pytest.approx([4, 4, 2], abs=0.02)


@pytest.mark.exhaustive
def test_dna(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "a.fa").write_text(">a\n" + "".join(rng.choice(list("ACGT"), 4000)))
    rows = (f"{''.join(rng.choice(list('ACGT'), 20))},{n % 2}\n" for n in range(80))
    (tmp_path / "a.csv").write_text("sequence,label\n" + "".join(rows))
    flags = f"--fasta={tmp_path / 'a.fa'}", f"--labelled={tmp_path / 'a.csv'}"
    result = smoke("dna", tmp_path / "out", *flags)
    assert result["base_frequency_perplexity"] == pytest.approx(4, abs=0.1)
    assert result["classifiers"][0]["examples"] > 0


@pytest.mark.exhaustive
def test_widths(tmp_path):
    text = write_text(tmp_path)
    result = smoke("widths", tmp_path, f"--data={text}", f"--eval_data={text}", "--model=Attention")
    assert len(result["rows"]) == 4 and all(row["activation"] > 0 for row in result["widths"])
