"""A sequence split between a GPU's blocks gives what one walk gives, and fills the card."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from pallas_kernels.core import comparison, stretches
from pallas_kernels.core.candidates import Candidate
from pallas_kernels.core.chips import Chip
from pallas_kernels.core.dispatch import OLDEST_JAX_FOR_FUSED
from pallas_kernels.linear.api import LINEAR, LinearCase
from pallas_kernels.taylor.api import TAYLOR, TaylorCase
from tests.kernels.backends import exhaustive, exhaustive_but, options, simulated

if jax.__version_info__ < OLDEST_JAX_FOR_FUSED:
    pytest.skip("fused kernels need a newer JAX", allow_module_level=True)

from benchmarks.kernel_report import gpu, programs

H100 = Chip("gpu", "NVIDIA H100 80GB HBM3", True, 90, 132)
# Five chunks of 64, the last not full, so that three stretches have 2, 2 and 1.
SIZE = {"batch": 2, "length": 300, "heads": 2, "dtype": "float32"}
PLAIN = TaylorCase(**SIZE, dim=16, value_dim=20)
FULL = PLAIN.replace(state=True, documents=True)
LINEAR_RULE = LinearCase(**SIZE, key_dim=64, value_dim=40)
CASES = {
    "taylor": (TAYLOR, PLAIN),
    "decayed": (TAYLOR, FULL.replace(decayed=True)),
    "gated": (TAYLOR, FULL.replace(gated=True)),
    "linear": (LINEAR, LINEAR_RULE),
    "delta rule": (LINEAR, LINEAR_RULE.replace(delta=True, key_heads=1)),
}


def failure(operation, case, backend, count, interpret):
    candidate, problem = Candidate(backend, (("stretches", count),)), operation.load("self_check")
    errors = comparison.measure_errors(problem, candidate, case, True, interpret=interpret)
    print("worst error: {1:.1e} in {0}".format(*comparison.worst(errors)))
    return comparison.describe_failure(errors, case.dtype)


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_but(["taylor", "delta rule"], CASES))
def test_tritons_stretches_join_exactly(name):
    operation, case = CASES[name]
    interpret = options(operation, "triton").get("interpret", False)
    assert failure(operation, case, "triton", 3, interpret) is None


@pytest.mark.triton
@pytest.mark.slow
def test_a_stretch_that_starts_from_nothing_is_found(monkeypatch):
    interpret = options(LINEAR, "triton").get("interpret", False)
    backend = LINEAR.load("triton")
    monkeypatch.setattr(backend, "entering", lambda first, added, *_, **__: 0 * added)
    assert failure(LINEAR, LINEAR_RULE.replace(batch=1), "triton", 3, interpret)


@pytest.mark.slow
@pytest.mark.parametrize("name", [exhaustive("taylor"), "decayed"])
def test_hoppers_stretches_join(name):
    case = CASES[name][1].replace(batch=1, length=150, heads=1, value_dim=48, dtype="bfloat16")
    interpret = options(TAYLOR, "hopper").get("interpret", False)
    assert failure(TAYLOR, case, "hopper", 2, interpret) is None


@pytest.mark.compilers
@pytest.mark.triton
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["decayed", "gated", "delta rule"])
def test_compiled_stretches_pass_the_self_check_in_bfloat16(name):
    operation, case = CASES[name]
    case = case.replace(batch=1, length=2000, value_dim=64, dtype="bfloat16")
    with simulated(operation, "h100"):
        assert failure(operation, case, "triton", 7, False) is None


def test_matrices_join_in_either_direction():
    rng = np.random.default_rng(0)
    first, added, kept = (rng.normal(size=(1, 1, *n, 2, 2)) for n in ((), (3,), (3,)))
    (s,), (b,), (a,) = first[0], added[0], kept[0]
    forward = [s, a[0] @ s + b[0], a[1] @ (a[0] @ s + b[0]) + b[1]]
    reverse = [a[1].T @ (a[2].T @ s + b[2]) + b[1], a[2].T @ s + b[2], s]
    for want, way in (forward, False), (reverse, True):
        np.testing.assert_allclose(stretches.entering(first, added, kept, way)[0, 0], want, 1e-5)


@pytest.mark.parametrize(
    "batch, length, plans",
    [
        (8, 2048, ["hopper stretches=2", "hopper", "hopper stretches=4"]),
        (1, 32768, ["hopper stretches=16", "hopper", "hopper stretches=32"]),
        (1, 600, ["hopper stretches=2", "hopper"]),
        (1, 1, ["hopper"]),
        (16, 16384, ["hopper"]),
    ],
)
def test_auto_times_the_unsplit_plan_and_a_finer_one_too(batch, length, plans):
    case = PLAIN.replace(batch=batch, length=length, heads=16, value_dim=64, dtype="bfloat16")
    assert list(map(str, TAYLOR.candidates("hopper", case, H100))) == plans


@pytest.mark.compilers
@pytest.mark.triton
@pytest.mark.parametrize(
    "operation, backend, size",
    [
        ("taylor", "hopper", (8, 2048)),
        exhaustive("delta rule", "triton", (8, 2048)),
        ("delta rule", "triton", (1, 8192)),
        exhaustive("taylor", "triton", (8, 2048)),
        exhaustive("taylor", "triton", (1, 8192)),
        exhaustive("taylor", "hopper", (1, 8192)),
    ],
)
def test_every_kernel_fills_an_h100(operation, backend, size):
    work = gpu.compiled_programs("h100", programs.at_training_size(operation, backend, *size))
    assert len(work.kernels) >= 4
    for kernel in work.kernels:
        assert kernel.blocks >= 264 and kernel.resident >= 2 and not kernel.spill_bytes, kernel
    if (operation, size) == ("delta rule", (8, 2048)):
        rows = json.loads(Path("docs/results/side_by_side.json").read_text())["programs"]
        assert 0 < work.bytes_moved <= rows[-1]["bytes_moved"]
        assert (rows[-1]["operation"], rows[-1]["side"]) == (operation, "flash-linear-attention")
