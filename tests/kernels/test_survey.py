"""`based doctor --report` and `scripts/check-gpu`: one kernel's crash or hang spares the rest."""

import json
import os
import subprocess
import tarfile
import threading

import jax
import pytest

from based_jax.cli.main import main
from pallas_kernels.tools import survey
from pallas_kernels.tools.diagnosis import Kernel
from pallas_kernels.tools.isolation import JobLost, Worker
from pallas_kernels.tools.subjects import SUBJECTS


class StandIn(Kernel):
    def check(self):
        if self.backend == "crashes":
            os._exit(9)
        return {"status": "ok"}

    def time(self):
        return {"process": os.getpid()}


def stand_ins(widths):
    return {}, [StandIn("taylor", 8, name, "float32") for name in ("xla", "crashes", "fused")]


def hang():
    threading.Event().wait()


@pytest.mark.slow
def test_a_worker_is_replaced_after_a_hang_or_an_exception():
    worker = Worker()
    with pytest.raises(JobLost, match="no answer"):
        worker.run(hang, 0.1)
    first = worker.run(os.getpid, 120)
    assert worker.run(os.getpid, 120) == first != os.getpid()
    with pytest.raises(JobLost, match="TypeError"):
        worker.run(len, 120)
    assert worker.run(os.getpid, 120) != first
    worker.close()


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_crash_loses_one_row_and_fused_kernels_come_first(workers, monkeypatch, tmp_path):
    monkeypatch.setattr(survey, "_look_around", stand_ins)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    path = tmp_path / "new" / "report.json"
    assert main(["doctor", f"--report={path}", "--width=8", f"--workers={workers}"]) == 1
    report = json.loads(path.read_text())
    xla, crashed, fused = report["kernels"]
    assert crashed["status"] == "FAILED: the process died with status 9"
    assert xla["status"] == fused["status"] == "ok" and xla["process"] == fused["process"]
    assert report["complete"] and not report["ok"]

    phases = survey._phases(stand_ins([8])[1], 8)[:2]
    assert [(action, [kernel.backend for kernel in group]) for action, group in phases] == [
        (action, ["crashes", "fused", "xla"]) for action in ("check", "time")
    ]


def test_a_report_that_checked_nothing_is_not_ok(monkeypatch):
    monkeypatch.setattr(survey, "_look_around", stand_ins)
    *_, report = survey.survey([8], seconds=0)
    assert {row["status"] for row in report["kernels"]} == {survey.NOT_REACHED}
    assert not report["ok"] and not report["complete"]


def test_a_folder_is_refused_as_the_report(tmp_path, capfd):
    assert main(["doctor", f"--report={tmp_path}"]) == 2
    assert "is a folder" in capfd.readouterr().err


@pytest.mark.exhaustive
def test_the_report_checks_and_times_real_kernels(tmp_path):
    path = tmp_path / "report.json"
    assert main(["doctor", f"--report={path}", "--width=16", "--seconds=1000"]) == 0
    rows = json.loads(path.read_text())["kernels"]
    assert {row["operation"] for row in rows} == set(SUBJECTS)
    assert all(
        row["error"] > 0 and row["forward_ms"] > 0 and row["gradient_ms"] > 0 for row in rows
    )


FAKE_PYTHON = """#!/bin/bash
echo "$JAX_COMPILATION_CACHE_DIR"
case "$*" in
  *doctor*) kill -9 $$;;
  *train*)
    run=${4#--workdir=}
    mkdir -p "$run/checkpoints"
    head -c 1000000 /dev/urandom >"$run/checkpoints/weights"
    echo '{}' >"$run/metrics.jsonl";;
esac
"""


def check_gpu(root, folder, *stages):
    (python := folder / "python").write_text(FAKE_PYTHON)
    python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python), "RESULTS": "results"}
    command = [root / "scripts/check-gpu", *stages]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    summary = [line.split() for line in done.stdout.splitlines() if line.startswith("  ")]
    return done, {stage: int(status) for stage, status, _ in summary}


def test_check_gpu_goes_on_after_a_stage_dies_and_leaves_a_small_archive(tmp_path, pytestconfig):
    done, statuses = check_gpu(pytestconfig.rootpath, tmp_path)
    assert list(statuses.items()) == [
        ("correctness", 137),
        ("training", 0),
        ("headline", 0),
        ("peers", 0),
    ]
    assert done.returncode == 1
    results = tmp_path / "results"
    assert len({(results / f"report/{stage}.txt").read_text() for stage in statuses}) == 1
    assert sum(path.stat().st_size for path in results.rglob("*") if path.is_file()) < 10_000
    with tarfile.open(results / "check-gpu.tar.gz") as archive:
        assert {"report/metrics.jsonl", "report/peers.txt", "kernels"} <= set(archive.getnames())


def test_check_gpu_runs_only_the_stages_named(tmp_path, pytestconfig):
    done, statuses = check_gpu(pytestconfig.rootpath, tmp_path, "peers", "tests")
    assert done.returncode == 0 and list(statuses) == ["peers", "tests"]
    done, statuses = check_gpu(pytestconfig.rootpath, tmp_path, "peers", "runs/gpu")
    assert done.returncode == 2 and "no stage 'runs/gpu'" in done.stderr and not statuses


def test_planning_the_checks_starts_no_device(monkeypatch):
    """The worker holds it by then, and a TPU serves one process at a time."""
    monkeypatch.setattr(jax, "local_devices", lambda *_, **__: pytest.fail("a device was started"))
    kernels = [Kernel(name, 64, "triton", "bfloat16") for name in SUBJECTS]
    (_, first), *_ = survey._phases(kernels, 64)
    assert first[0].urgent and not first[-1].urgent
