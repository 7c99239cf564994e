"""Real processes: killed at random, and in pairs on loopback."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from based_jax.runs.restoring import saved_steps
from tests.cli.commands import SMALL, metrics, write_text
from tests.training.test_faults import flip_bits

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("BASED_TEST_KILLS", "4"))


def launch(text, workdir, *settings):
    command = [sys.executable, "-m", "based_jax.cli", "train", "--json", "--workdir", workdir]
    command += ["--data", text, "--eval_data", text, *SMALL, *settings]
    # Every program is cached, so that a restart compiles nothing. Two hosts must survive that.
    environment = os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)


def launch_pair(*args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
    return [launch(*args, "mesh.fsdp=2", *flags, f"--process_id={i}") for i in (0, 1)]


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    assert not any(b"{" in output for output in outputs[1:])
    return json.loads(outputs[0])


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


def history(run):
    return [(row["step"], row["loss"], row.get("eval_loss")) for row in metrics(run)]


def stored_bytes(run):
    from based_jax import load
    from based_jax.model.weights import weights_of

    return {name: w.tobytes() for name, w in weights_of(load(run)).items()}


@pytest.mark.exhaustive
def test_kills_at_random_moments_change_nothing(tmp_path):
    text, whole, broken = write_text(tmp_path), tmp_path / "whole", tmp_path / "broken"
    steps, rng = 30 * KILLS, random.Random(0)
    settings = [f"train.steps={steps}", "train.log_every=1", "train.eval_every=7"]
    settings += ["model.layers=taylor", "train.checkpoint_every=10", "train.eval_tokens=256"]
    finish(launch(text, whole, *settings))

    def unfinished_saves():
        return {path.name for path in (broken / "checkpoints").glob("*tmp*")}

    def rows():
        path = broken / "metrics.jsonl"
        return path.read_text().count("\n") if path.exists() else 0

    during_a_save = 0
    for kill in range(KILLS):
        goal = max(rows(), 10 * kill) + rng.randint(1, 12)
        process = launch(text, broken, *settings)
        try:
            wait_until(lambda goal=goal: rows() >= goal, process)
            if kill % 2:
                wait_until(unfinished_saves, process)
            time.sleep(rng.uniform(0, 0.03))
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL
        during_a_save += bool(unfinished_saves())
    finish(launch(text, broken, *settings))
    print(f"{KILLS} kills, {during_a_save} during a save")
    assert during_a_save
    assert history(broken) == history(whole)
    assert [step for step, *_ in history(broken)] == list(range(1, steps + 1))
    assert stored_bytes(broken) == stored_bytes(whole)


def test_two_hosts_train_stop_together_and_resume(tmp_path):
    text, alone, shared = write_text(tmp_path), tmp_path / "alone", tmp_path / "shared"
    settings = [
        "model.layers=taylor",
        "train.steps=100",
        "train.checkpoint_every=20",
        "train.log_every=10",
    ]

    first, second = launch_pair(text, shared, *settings)
    wait_until(lambda: saved_steps(shared / "checkpoints"), first)
    second.terminate()
    stopped = finish(first, second)
    assert not stopped["finished"]
    assert saved_steps(shared / "checkpoints")[-1] == stopped["step"]

    flip_bits(shared / "checkpoints" / str(stopped["step"]))
    assert finish(*launch_pair(text, shared, *settings))["finished"]
    assert len(list((shared / "damaged").iterdir())) == 1

    # One host resumes what two saved, and sees the same tokens.
    shutil.copytree(shared, alone, ignore=shutil.ignore_patterns("100"))
    finish(launch(text, alone, *settings))
    assert [step for step, *_ in history(shared)] == [1, *range(10, 101, 10)]
    assert history(alone)[-1] == pytest.approx(history(shared)[-1], rel=1e-4)


@pytest.mark.exhaustive
def test_two_hosts_branch_with_every_recipe_as_one_does(tmp_path):
    text, parent = write_text(tmp_path), tmp_path / "parent"
    small = "model.layers=conv", "train.log_every=1", "train.eval_tokens=64"
    finish(launch(text, parent, *small, "train.steps=2"))
    recipe = [*small, "train.steps=4", f"train.branch_from={parent}", f"distill.teacher={parent}"]
    recipe += ["train.branch_optimizer=false", "optimizer.kind=muon", "lora.rank=2"]
    finish(*launch_pair(text, tmp_path / "two", *recipe))
    finish(launch(text, tmp_path / "one", *recipe))
    two, one = (history(tmp_path / name)[-1] for name in ("two", "one"))
    assert two == pytest.approx(one, rel=1e-3, abs=1e-7) and two[0] == 4
