"""The launch files, against stand-ins for Slurm's commands and for gcloud."""

import os
import pathlib
import subprocess

import pytest

LAUNCH = pathlib.Path(__file__).parent.parent / "launch"
FLAGS = ["--config=tiny", "--workdir=gs://b/it's $a run"]


def launch(script, folder, commands, flags=FLAGS, **environment):
    for name, body in commands.items():
        (folder / name).write_text(f'#!/bin/bash\ncd "{folder}"\n{body}\n')
        (folder / name).chmod(0o755)
    (folder / "calls").touch()
    environment = os.environ | environment | {"PATH": f"{folder}:{os.environ['PATH']}"}
    done = subprocess.run([LAUNCH / script, *flags], env=environment, timeout=120)
    return done.returncode, (folder / "calls").read_text().splitlines()


@pytest.mark.parametrize(
    "ending, status, requeued",
    [("exit 0", 0, False), ("exit 2", 2, False), ("exit 75", 75, True)]
    + [("kill -TERM $PPID; exit 75", 75, False)],
)
def test_slurm_requeues_only_a_job_that_ran_out_of_time(ending, status, requeued, tmp_path):
    commands = {"srun": f'printf "%s\\n" "$@" >arguments; {ending}', "scontrol": "echo $* >>calls"}
    got = launch("slurm.sbatch", tmp_path, commands, SLURM_JOB_ID="7")
    assert got == (status, ["requeue 7"] * requeued)
    assert (tmp_path / "arguments").read_text().splitlines()[-5:] == [
        "train",
        "--preempted_status=75",
        "--cluster=slurm",
        *FLAGS,
    ]


# Each line of `endings` is what one training leaves: the hosts' status, and the pod's state.
GCLOUD = """
case "$*" in
  *'queued-resources describe'*) cat state 2>/dev/null ;;
  *'tpu-vm describe'*) echo READY ;;
  *'queued-resources create'*) echo create >>calls; echo ACTIVE >state ;;
  *'queued-resources delete'*) echo delete >>calls; rm state ;;
  *'tpu-vm scp'*) cp "$5" host.sh ;;
  *'tpu-vm ssh'*)
    echo train >>calls; read -r status state <endings; sed -i 1d endings; echo "$state" >state
    [ "$status" = lost ] || printf 'based-status %s\\n' "$status" "$status" ;;
esac
"""


@pytest.mark.parametrize(
    "endings, status, calls",
    [
        ("0 ACTIVE", 0, "create train delete"),
        ("75 ACTIVE,0 ACTIVE", 0, "create train train delete"),
        ("lost SUSPENDED," * 3 + "0 ACTIVE", 0, "create train delete " * 4),
        ("2 ACTIVE," * 9, 1, "create train train train delete"),
    ],
)
def test_a_pod_is_made_again_until_the_run_ends(endings, status, calls, tmp_path):
    (tmp_path / "endings").write_text(endings.replace(",", "\n") + "\n")
    commands = {"gcloud": GCLOUD, "git": 'touch "${2#--output=}"'}
    got = launch("tpu-pod", tmp_path, commands, ZONE="z", PAUSE_SECONDS="0")
    assert got == (status, calls.split())
    flags = (tmp_path / "host.sh").read_text().partition("=75 --cluster=tpu")[2].split("\n")[0]
    said = subprocess.check_output(["bash", "-c", f'printf "%s\\n" {flags}'], text=True)
    assert said.splitlines() == FLAGS


def test_both_scripts_can_prepare_a_store(tmp_path):
    flags = ["prepare", "--input=a", "--output=b"]
    (tmp_path / "endings").write_text("0 ACTIVE\n")
    commands = {"srun": "echo $* >calls", "gcloud": GCLOUD, "git": 'touch "${2#--output=}"'}
    _, (call,) = launch("slurm.sbatch", tmp_path, commands, flags)
    assert call.endswith("based prepare --cluster=slurm --input=a --output=b")
    assert launch("tpu-pod", tmp_path, commands, flags, ZONE="z", PAUSE_SECONDS="0")[0] == 0
    script = (tmp_path / "host.sh").read_text()
    assert "based prepare --cluster=tpu '--input=a' '--output=b'" in script


def test_only_the_same_command_takes_over_a_pod(tmp_path):
    def name(*flags):
        (tmp_path / "endings").write_text("0 ACTIVE\n")
        gcloud = '[[ $4 = delete ]] && echo "$5" >name' + GCLOUD
        commands = {"gcloud": gcloud, "git": 'touch "${2#--output=}"'}
        launch("tpu-pod", tmp_path, commands, flags, ZONE="z", PAUSE_SECONDS="0", NAME="")
        return (tmp_path / "name").read_text()

    assert name("--workdir=gs://b/1") == name("--workdir=gs://b/1") != name("--workdir=gs://b/2")
