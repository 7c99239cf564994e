"""A run's work survives odd folders, passing errors, and failures after a step."""

# ruff: noqa: F811
import asyncio
import errno
import json
import os
import shutil
import signal
import sys
import types

import jax
import pytest
from gcsfs.retry import HttpError
from orbax.checkpoint import StandardCheckpointHandler

import based_jax
from based_jax.cli.main import main
from based_jax.evaluation import perplexity
from based_jax.runs import restoring
from based_jax.runs.restoring import saved_steps
from based_jax.system import cluster, runtime
from based_jax.training.metrics import MetricsLog
from based_jax.training.step import Trainer
from tests.cli.commands import based, metrics, mistake
from tests.test_formats import STORED
from tests.training.test_faults import (  # noqa: F401
    command,
    contents,
    losses,
    original,
    run,
)

UNAVAILABLE = HttpError({"code": 503, "message": "try later"})


def failing(owner, name, error, monkeypatch, when=lambda *args: True):
    real = getattr(owner, name)

    def fail(*args, **kwargs):
        if when(*args):
            raise error
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, fail)


@pytest.mark.parametrize("name", ["a[1]/run[2]", "100% *?#|é"])
@pytest.mark.slow
def test_any_folder_holds_a_run(name, original, command, tmp_path):
    command[4] = tmp_path / name
    based(*command)
    shutil.rmtree(tmp_path / name / "checkpoints" / "12")
    based(*command)
    assert losses(tmp_path / name) == losses(original)
    based_jax.load(tmp_path / name)


def test_a_save_that_cannot_be_read_back_stops_the_run_at_once(command, tmp_path, monkeypatch):
    monkeypatch.setattr(restoring, "for_orbax", lambda folder: folder)
    command[4] = tmp_path / "run[1]"
    assert "checkpoints" in mistake(*command)
    assert metrics(command[4])[-1]["step"] < 12


def test_64_bit_mode_changes_nothing(original, command, tmp_path):
    with jax.enable_x64():
        based(*command)
        weights = jax.tree.leaves(based_jax.load(tmp_path / "run"))
    assert losses(tmp_path / "run") == losses(original)
    assert {w.dtype.name for w in weights} == {"float32"}


@pytest.mark.parametrize("name", ["run.json", "loss.png", "metrics.jsonl", "tokenizer.json"])
@pytest.mark.parametrize("content", ['{"mine": 1}', "notes"])
def test_someones_own_files_are_left_alone(name, content, command, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text(content)
    assert "use a new folder" in mistake(*command)
    assert (tmp_path / "run" / name).read_text() == content


@pytest.mark.parametrize(
    "owner, name, error, step",
    [
        (perplexity, "_losses", OSError(errno.EIO, "Input/output error"), 3),
        (MetricsLog, "publish", UNAVAILABLE, 4),
        (MetricsLog, "write", OSError(errno.EIO, "Input/output error"), 1),
    ],
)
@pytest.mark.slow
def test_a_failure_costs_no_step(owner, name, error, step, original, command, monkeypatch):
    command += ["train.eval_every=3", "train.eval_tokens=64", f"--eval_data={command[2]}"]
    with monkeypatch.context() as patch:
        failing(owner, name, error, patch)
        assert f"Step {step} is saved" in mistake(*command)
    assert saved_steps(command[4] / "checkpoints")[-1] == step
    based(*command)
    assert losses(command[4])[step - 13 :] == losses(original)[step - 13 :]
    assert [row["step"] for row in metrics(command[4]) if "eval_loss" in row] == [3, 6, 9, 12]


def test_sigterm_cuts_an_evaluation_short_and_can_set_the_status(command, monkeypatch):
    command += [f"--eval_data={command[2]}", "--preempted_status=75"]
    batches, score = [], perplexity._losses

    def signalling(*args):
        batches.append(os.kill(os.getpid(), signal.SIGTERM))
        return score(*args)

    with monkeypatch.context() as patch:
        patch.setattr(perplexity, "_losses", signalling)
        assert main(list(map(str, command))) == 75
    assert len(batches) == 1 and saved_steps(command[4] / "checkpoints")[-1] == 12
    assert based(*command)["eval_loss"] == metrics(command[4])[-1]["eval_loss"]


@pytest.mark.parametrize("old, new", [("0.005", "0.405"), ("crc32", "crc33"), ("{", "z")])
def test_changed_notes_are_damage(old, new, original, run, command, capfd):
    notes = run / "checkpoints" / "12" / "notes" / "metadata"
    notes.write_text(notes.read_text().replace(old, new, 1))
    based(*command)
    assert "checkpoint 12 is damaged" in capfd.readouterr().err
    assert losses(run) == losses(original)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ESTALE, "Stale file handle"),
        MemoryError(),
        UNAVAILABLE,
        ValueError("UNAVAILABLE: Error reading gs://bucket/x"),
    ],
    ids=repr,
)
def test_a_checkpoint_that_cannot_be_read_stays_in_place(error, run, command, monkeypatch):
    before, newest = contents(run), lambda _, path: path.parent.name == "12"
    failing(StandardCheckpointHandler, "restore", error, monkeypatch, newest)
    assert "nothing was changed" in mistake(*command)
    assert contents(run) == before


def test_a_passing_error_is_retried(run, command, monkeypatch):
    turns = iter([True, True])
    error = FileNotFoundError("for a moment")
    failing(StandardCheckpointHandler, "restore", error, monkeypatch, lambda *_: next(turns, False))
    assert based(*command)["finished"] and not (run / "damaged").exists()


def test_loading_follows_a_live_run_to_its_next_checkpoint(run, monkeypatch, capfd):
    folder, read = run / "checkpoints", restoring._read
    (folder / "12").rename(run / "next")
    shutil.rmtree(folder / "4")

    def overtaken(*args):
        if (run / "next").exists():
            (run / "next").rename(folder / "12")
            shutil.rmtree(folder / "8")
        return read(*args)

    monkeypatch.setattr(restoring, "_read", overtaken)
    based_jax.load(run)
    assert "damaged" not in capfd.readouterr().err


def edit(run, old, new):
    config = run / "config.yaml"
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))
    return "train", f"--config={config}", f"--workdir={run}"


def test_a_runs_own_config_may_be_edited_only_where_flags_may_change_it(run):
    assert based(*edit(run, " steps: 12", " steps: 13"))["step"] == 13
    said = mistake(*edit(run, "weight_decay: 0.1", "weight_decay: 0.2"))
    assert "optimizer.weight_decay was 0.1 and is now 0.2" in said


def test_an_edited_rate_is_refused_in_a_run_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED, tmp_path / "v1"))
    notes = json.loads((folder / "run/checkpoints/3/notes/metadata").read_text())
    rate = notes["schedule"]["peak"]
    said = mistake(*edit(folder / "run", f"learning_rate: {rate}", "learning_rate: 0.5"))
    assert f"has peak {rate}, and the config 0.5" in said


MIXER = """
import dataclasses, math
from based_jax.mixers import SmallConv, SmallConvConfig

@dataclasses.dataclass(frozen=True)
class Capped(SmallConvConfig):
    cap: float = math.inf

class Mine(SmallConv, config=Capped):
    pass
"""


@pytest.mark.slow
def test_a_users_mixer_may_have_an_infinite_setting_and_may_move(command, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in "first_home", "second_home":
        (tmp_path / f"{name}.py").write_text(MIXER)
    command += ["model.layers=mine", "model.mixers.mine.kind=first_home:Mine", "train.steps=1"]
    based(*command)
    assert based(*command, "train.steps=2")["step"] == 2
    assert based(*edit(tmp_path / "run", "first_home", "second_home"))["finished"]


def test_a_model_too_large_is_refused_before_it_is_drawn(command):
    assert "GiB, and a device has" in mistake(*command, "model.vocab_size=2000000000")


def test_running_out_of_memory_is_one_line(command, monkeypatch):
    monkeypatch.setattr(Trainer, "initial_state", lambda *_: jax.numpy.ones(1 << 60, bool).any())
    assert "out of memory" in mistake(*command)


def test_escape_codes_in_a_name_stay_text(command, tmp_path, capsys):
    command[2] = tmp_path / "\x1b[2Jgone"
    assert "\\x1b[2Jgone" in mistake(*command)


def test_an_accelerator_that_failed_to_start_is_refused(command, tmp_path, monkeypatch):
    (plugin := tmp_path / "plugin-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[jax_plugins]\nxla_cuda13 = absent\n")
    jax.devices()
    monkeypatch.syspath_prepend(tmp_path)
    cluster.connect(None, None, None, None)  # The tests ask for the CPU.
    monkeypatch.setattr(type(jax.config), "jax_platforms", None)
    assert "is installed but started no device" in mistake(*command)
    assert "is installed but started no device" in mistake("doctor")
    assert "is installed but started no device" in mistake("doctor", f"--report={tmp_path}/r.json")


@pytest.mark.parametrize(
    "cores, plugins, changed", [(2, [], True), (200, [], False), (2, ["libtpu"], False)]
)
def test_one_malloc_arena_is_only_for_a_small_cpu(cores, plugins, changed, monkeypatch):
    calls = []
    libc = types.SimpleNamespace(mallopt=lambda *option: calls.append(option))
    monkeypatch.setattr(runtime, "ctypes", types.SimpleNamespace(CDLL=lambda _: libc))
    monkeypatch.setattr(runtime.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(runtime.os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(runtime, "accelerator_plugins", lambda: plugins)
    runtime.keep_freed_memory()
    assert ((runtime.M_ARENA_MAX, 1) in calls) == changed


@pytest.mark.parametrize("chained", [True, False])
def test_a_read_that_orbax_abandons_prints_no_traceback(chained, monkeypatch, capsys):
    """When one read fails, Orbax drops the others, which raise from their `GeneratorExit`."""

    async def read():
        try:
            await asyncio.sleep(0)
        except BaseException as error:
            raise Exception("while reading") from (error if chained else None)

    monkeypatch.setattr(sys, "unraisablehook", None)
    runtime.configure()
    read().send(None)
    assert ("while reading" in capsys.readouterr().err) != chained


def test_several_hosts_keep_their_compilations_beside_the_run(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    cluster.share_compilations("gs://bucket/run")
    assert not settings
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    cluster.share_compilations("gs://bucket/run")
    assert settings["jax_compilation_cache_dir"] == "gs://bucket/run/xla"
    assert settings["jax_persistent_cache_enable_xla_caches"] == "none"
