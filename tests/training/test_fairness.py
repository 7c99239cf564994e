import json
import math
import random
import shutil

import pytest
from etils import epath

import based_jax
from based_jax.runs import rows as sweep_rows
from based_jax.runs import summary
from based_jax.sweeps import Point, Sweep, fairness
from based_jax.system import hosts
from based_jax.training import stopping
from based_jax.training.metrics import read_rows
from based_jax.training.step import Trainer
from tests.cli.commands import based, mistake
from tests.training.small_runs import assert_same_bits, stop_at

STEPS = range(100, 1001, 100)


def limited(*changes):
    keys = ["train.steps=1000", "train.stop_gain=0.01", "train.stop_accuracy=null"]
    return based_jax.load_config("mqar", [*keys, *changes])


@pytest.mark.parametrize(
    "score, leader, changes, expected",
    [
        (lambda s: s / 1000, None, [], ("cap", 1000, 1000)),
        (lambda s: min(s, 200) / 1000, None, [], ("levelled", 400, 500)),
        (lambda s: min(s, 400) / 1000, None, [], ("levelled", 800, 1000)),
        (lambda s: min(s, 500) / 1000, None, [], ("cap", 1000, 1000)),  # No room for the fall.
        (lambda s: 0.3 * (s > 200) + s / 1e4, None, ["train.min_steps=300"], ("cap", 1000, 1000)),
        (lambda s: 0.0, None, ["optimizer.warmup_steps=300"], ("levelled", 400, 500)),
        (lambda s: s / 1000 * (s != 400), None, [], ("cap", 1000, 1000)),  # One bad score.
        (lambda s: s / 1000, None, ["train.stop_accuracy=0.55"], ("solved", 600, 600)),
        (lambda s: s / 2000, lambda s: s / 1000, [], ("cap", 1000, 1000)),  # Half as fast.
        (lambda s: s / 3000, lambda s: s / 1000, [], ("behind", 200, 200)),
        (lambda s: s / 3000, lambda s: s / 1000, ["train.min_steps=600"], ("behind", 400, 400)),
        (lambda s: 0.5, lambda s: 0.5, ["train.min_steps=600"], ("levelled", 600, 750)),
        (lambda s: 0.1, lambda s: 0.1 + 0.8 * (s > 600), [], ("cap", 1000, 1000)),  # Waiting.
    ],
)
def test_how_a_run_ends(score, leader, changes, expected):
    curve, ahead = ([(s, f(s)) for s in STEPS] if f else () for f in (score, leader))
    assert stopping.ending(curve, limited(*changes), ahead) == expected


def searched(given, score, ended="levelled"):
    """The rates that a search tries if `score(rate)` is their accuracy, and its marked rows."""
    rows = {}
    while due := [r for r, row in fairness.search(given, rows.get).items() if row is None]:
        rows[due[0]] = {"point": {}, "learning_rate": due[0], "seed": 0, "ended": ended} | {
            "validation": {"accuracy": score(due[0]), "loss": 1},
            "steps": 100,
        }
    return list(rows), summary.marked(list(rows.values()))


@pytest.mark.parametrize("seed", range(20))
def test_the_search_brackets_a_peak_within_its_reach(seed):
    rng = random.Random(seed)
    peak, given = 0.01 * 2 ** rng.uniform(-4, 4), [0.01, 0.02, 0.005][: rng.randint(1, 3)]
    tried, rows = searched(given, lambda rate: -abs(math.log(rate / peak)))
    best = summary.best_rate(rows)
    assert min(tried) < best < max(tried) and abs(math.log2(best / peak)) < 0.51
    assert not rows[0]["at_edge"] and not rows[0]["capped"]
    assert sum(rate not in given for rate in tried if rate > 2.01 * max(best, *given)) == 0


def test_of_the_rates_that_solve_a_task_the_soonest_is_best():
    ends = {1: ("solved", 900, 0.999), 2: ("solved", 300, 0.995), 4: ("levelled", 200, 0.9)}
    rows = [
        {"learning_rate": rate, "seed": 0, "ended": why, "steps": steps}
        | {"validation": {"accuracy": accuracy}}
        for rate, (why, steps, accuracy) in ends.items()
    ]
    assert summary.best_rate(rows) == 2


def test_a_search_does_not_follow_noise_along_a_plateau():
    tried, rows = searched([1, 3], lambda rate: 0.5 + 1e-4 * rate)
    assert tried == [3, 1, 9] and not rows[0]["at_edge"]


def test_a_search_that_runs_out_is_marked_and_one_that_solves_the_task_is_not():
    tried, rows = searched([1, 3], lambda rate: rate, ended="cap")
    assert tried == [3, 1, 9, 27, 81, 243, 729, 2190]
    assert all(row["at_edge"] and row["capped"] for row in rows)
    tried, rows = searched([1, 3], lambda rate: rate, ended="solved")
    assert len(tried) == 8 and not rows[0]["at_edge"]


SMALL = ["model.layers=small_conv,attention", "task.pairs=1", "task.length=4", "model.width=16"]
SMALL += ["train.steps=80", "examples.test_count=64", "train.stop_accuracy=null"]
SMALL += ["train.eval_every=8", "train.log_every=1", "train.stop_gain=0.05", "train.min_steps=32"]
SMALL += ["optimizer.schedule=wsd", "optimizer.final_fraction=0"]
FAIR = ["sweep", "--config=mqar", "--set", *SMALL, "--fair"]


def stored(workdir):
    return sweep_rows.read_rows(epath.Path(workdir, "rows.jsonl"))


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    workdir, traces, update = tmp_path_factory.mktemp("fair"), [], Trainer.update
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "update", lambda *args: traces.append(1) or update(*args))
        result = based(*FAIR, "--rates=0.002,0.02", "--seeds=0,1", f"--workdir={workdir}")
    assert len(traces) == 1
    return workdir, result


@pytest.mark.slow
def test_a_fair_sweep_widens_stops_and_levels_off(swept):
    (point,), rows = swept[1]["points"], stored(swept[0])
    assert [row["learning_rate"] for row in rows[:3]] == [0.02, 0.002, 0.2]
    assert [rows[1][key] for key in ("ended", "behind", "steps")] == ["behind", 0.02, 16]
    ((seeds, _),) = summary.results(rows)
    assert [(row["seed"], row["ended"]) for row in seeds] == [(0, "levelled"), (1, "levelled")]
    assert point["test_accuracy"] > 0.95 and not point["capped"] and not point["at_edge"]


@pytest.mark.slow
def test_a_stopped_rate_goes_on_when_its_rival_is_gone(swept, tmp_path):
    shutil.copytree(swept[0], tmp_path, dirs_exist_ok=True)
    (cut,) = (row for row in stored(tmp_path) if row["learning_rate"] == 0.002)
    based(*FAIR[:-1], "--rates=0.002", f"--workdir={tmp_path}")
    (row,) = stored(tmp_path)
    assert row["run"] == cut["run"] and row["steps"] > cut["steps"] and "behind" not in row
    assert row["at_edge"] and row["curve"][:2] == cut["curve"]


@pytest.mark.slow
def test_training_together_ends_each_run_alike(swept, tmp_path):
    rate = summary.best_rate(stored(swept[0]))
    based(*FAIR[:-1], f"--rates={rate}", "--seeds=2,0,1", "--together=yes", f"--workdir={tmp_path}")
    ((alone, _),) = summary.results(stored(swept[0]))
    for got, want in zip(stored(tmp_path)[1:], alone, strict=True):
        assert (got["ended"], got["steps"]) == (want["ended"], want["steps"])
        assert got["test"]["loss"] == pytest.approx(want["test"]["loss"], rel=0.02)


@pytest.mark.slow
def test_the_rate_falls_once_a_run_is_level_even_across_interruptions(swept, tmp_path):
    row = summary.results(stored(swept[0]))[0].rows[0]
    (config := tmp_path / "config.yaml").write_text(json.dumps(row["config"]))
    level, peak = row["steps"] * 4 // 5, row["learning_rate"]
    for step in level, level + 3:
        cut = based_jax.train(config, tmp_path / "run", callbacks=[stop_at(step)])
        assert not cut.metrics["finished"]
    model, metrics = based_jax.train(config, tmp_path / "run")
    assert (metrics["step"], metrics["ended"]) == (row["steps"], "levelled")
    assert_same_bits(model, based_jax.load(swept[0] / "runs" / row["run"]))
    rates = [r["learning_rate"] for r in read_rows(epath.Path(tmp_path, "run/metrics.jsonl"))]
    fall = [peak * (1 - n / (level // 4)) for n in range(level // 4)]
    assert rates == pytest.approx([peak] * level + fall)


@pytest.mark.slow
def test_a_tuning_seed_chooses_the_rate_and_is_not_reported(swept, tmp_path):
    shutil.copytree(swept[0], tmp_path, dirs_exist_ok=True)
    flags = "--rates=0.002,0.02", f"--workdir={tmp_path}"
    (point,) = based(*FAIR, *flags, "--seeds=1", "--tuning_seed=0")["points"]
    ((both, _),) = summary.results(stored(swept[0]))
    assert (point["seeds"], point["test_accuracy"]) == (1, both[1]["test"]["accuracy"])
    assert "rate_chosen_on_seed" not in point
    assert based(*FAIR, *flags, "--seeds=0,1")["points"] == swept[1]["points"]


@pytest.mark.slow
def test_a_rate_can_be_chosen_on_a_shorter_run(tmp_path):
    short, long = (limited(*SMALL[:4], "train.stop_gain=null", f"train.steps={n}") for n in (2, 3))
    plan = Sweep([Point({}, long, tuned_on=short)], [1e-9, 0.01], [1, 2], tuning_seed=0)
    rows, finished = plan.run(epath.Path(tmp_path))
    runs = [(row["seed"], row["learning_rate"], row["steps"]) for row in rows]
    assert finished and runs == [(0, 1e-9, 2), (0, 0.01, 2), (1, 0.01, 3), (2, 0.01, 3)]
    assert summary.results(rows)[0].rows == rows[2:]


def test_a_tuning_seed_at_its_cap_does_not_mark_the_point():
    scores = {"point": {}, "learning_rate": 1, "validation": {"accuracy": 0.5, "loss": 1}}
    tuning = scores | {"seed": 0, "ended": "cap", "tuning": True}
    assert summary.marked([tuning])[0]["capped"]
    assert summary.results([tuning])[0].chose_rate == {0}
    assert not summary.marked([tuning, scores | {"seed": 1, "ended": "levelled"}])[0]["capped"]


def test_mistakes(tmp_path):
    assert "the same" in mistake(*FAIR, "--tuning_seed=0", f"--workdir={tmp_path}")
    with pytest.raises(ValueError, match="tuning_seed"):
        Sweep([Point({}, limited(), tuned_on=limited())])
    assert "positive" in mistake(*FAIR, "--rates=0,0.1", f"--workdir={tmp_path}")
    keys = ["--config=tiny", "--set", "train.stop_gain=0.01", "train.eval_every=null"]
    assert "train.eval_every" in mistake("train", *keys, f"--workdir={tmp_path}")


def test_a_long_curve_reaches_the_other_hosts_whole(monkeypatch):
    monkeypatch.setattr(hosts.jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "on_any", bool)
    monkeypatch.setattr(hosts.multihost_utils, "process_allgather", lambda mine: [mine, mine])
    curve = [[step, step / 997] for step in range(500)]
    assert hosts.from_first(lambda: curve) == curve


@pytest.mark.parametrize(("score", "why"), [(0.3, "cap"), (0.5, "levelled"), (-3, "levelled")])
def test_a_later_seed_is_not_level_far_below_the_first(score, why):
    first = stopping.as_example([(100, 0.9 if score > 0 else -1)])
    curve = [(step, score) for step in range(100, 1001, 100)]
    assert stopping.ending(curve, limited(), first).why == why
