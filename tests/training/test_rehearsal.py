"""`based describe --target`, through the real compilers."""

import json
import subprocess
import sys

import pytest

from tests.kernels.backends import on_tpu

pytestmark = pytest.mark.compilers
# One layer of each kind from the 1.3B model: the rest would only repeat them.
SHALLOW = ["--config=based_1b", "--set", "model.depth=3"]


def describe(*args):
    command = [sys.executable, "-m", "based_jax.cli", "describe", "--json", *args]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize(
    "target, settings, kernel",
    [
        on_tpu(
            "v5e:4x4",
            ["mesh.fsdp=4", "mesh.tensor=2", "mesh.sequence=2", "train.batch_size=16"],
            "tpu",
        ),
        ("h100:8", ["mesh.fsdp=8", "train.batch_size=16"], "hopper"),
    ],
)
def test_the_step_compiles_with_fused_kernels_and_fits(target, settings, kernel):
    report = describe(*SHALLOW, *settings, f"--target={target}")
    assert kernel in report["kernels"]
    assert report["fits"] is True
    assert report["memory_bytes_per_chip"] > 12 * report["parameters"] / report["chips"]
    assert "all-gather" in {row["kind"] for row in report["collectives"]}
    assert 0 < report["estimated_mfu"] < 1
    if kernel == "hopper":
        costs = {row["cost"] for row in report["estimated_costs"]}
        assert {"products", "loss: products", "fused kernels"} <= costs


def test_a_bad_mesh_is_warned_of():
    tiny = ["model.depth=1", "model.width=1680", "data.length=128", "train.batch_size=32"]
    report = describe(*SHALLOW, *tiny, "mesh.fsdp=32", "--target=h100:32")
    warnings = [row["warning"] for row in report["warnings"]]
    assert sum("fsdp=32 does not split a dimension of 1680" in w for w in warnings) == 1
    assert any("waits for collectives" in w for w in warnings)


@pytest.mark.libtpu
def test_an_overflow_is_reported():
    report = describe(*SHALLOW, "model.depth=1", "train.batch_size=2048", "--target=v5e:2x2")
    assert report["fits"] is False
    assert report["memory_bytes_per_chip"] > report["capacity_bytes_per_chip"]
