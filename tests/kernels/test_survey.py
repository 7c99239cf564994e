"""`based doctor --report` and `scripts/check-gpu`: one kernel's crash or hang spares the rest."""

import json
import os
import subprocess
import threading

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


def test_a_crash_loses_one_row_and_fused_kernels_come_first(monkeypatch, tmp_path):
    monkeypatch.setattr(survey, "_look_around", stand_ins)
    path = tmp_path / "new" / "report.json"
    assert main(["doctor", f"--report={path}", "--width=8"]) == 1
    report = json.loads(path.read_text())
    xla, crashed, fused = report["kernels"]
    assert crashed["status"] == "FAILED: the process died with status 9"
    assert xla["status"] == fused["status"] == "ok" and xla["process"] == fused["process"]
    assert report["complete"] and not report["ok"]

    jobs = [(k.backend, job.__name__) for k, job in survey._jobs(stand_ins([8])[1], 8)]
    assert jobs == [
        (name, job) for name in ("crashes", "fused", "xla") for job in ("check", "time")
    ]


def test_a_report_that_checked_nothing_is_not_ok(monkeypatch):
    monkeypatch.setattr(survey, "_look_around", stand_ins)
    *_, report = survey.survey([8], seconds=0)
    assert {row["status"] for row in report["kernels"]} == {survey.NOT_REACHED}
    assert not report["ok"] and not report["complete"]


def test_a_folder_is_refused_as_the_report(tmp_path, capfd):
    assert main(["doctor", f"--report={tmp_path}"]) == 2
    assert "is a folder" in capfd.readouterr().err


@pytest.mark.slow
def test_the_report_checks_and_times_real_kernels(tmp_path):
    path = tmp_path / "report.json"
    assert main(["doctor", f"--report={path}", "--width=16", "--seconds=1000"]) == 0
    rows = json.loads(path.read_text())["kernels"]
    assert {row["operation"] for row in rows} == set(SUBJECTS) - {"precise taylor"}
    assert all(
        row["error"] > 0 and row["forward_ms"] > 0 and row["gradient_ms"] > 0 for row in rows
    )


def test_check_gpu_goes_on_after_a_stage_dies(tmp_path, pytestconfig):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\ncase "$*" in *doctor*|*"-k hopper") kill -9 $$;; esac\n')
    python.chmod(0o755)
    command = [pytestconfig.rootpath / "scripts/check-gpu", tmp_path / "results"]
    environment = os.environ | {"PYTHON": str(python)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    statuses = dict(line.split() for line in done.stdout.splitlines()[1:])
    assert list(statuses)[:4] == ["doctor", "headline", "delta-rule", "training"]
    assert {name for name, status in statuses.items() if status != "0"} == {
        "doctor",
        "tests-hopper",
    }
    assert done.returncode == 1 and list(statuses)[-1] == "kernels"
