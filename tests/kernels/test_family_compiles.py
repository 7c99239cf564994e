"""The gated kernels and the selective scan, through the compilers, with no device."""

import jax
import pytest

from pallas_kernels.core.dispatch import OLDEST_JAX_FOR_FUSED

if jax.__version_info__ < OLDEST_JAX_FOR_FUSED:
    pytest.skip("fused kernels need a newer JAX", allow_module_level=True)

from benchmarks.kernel_report import programs
from benchmarks.kernel_report.gpu import compiled_kernels
from pallas_kernels.tools.targets import compile_for
from tests.kernels.backends import exhaustive, exhaustive_but

# Each is a back end's programs, for both passes and for decoding.
FAMILY = {
    "delta rule 128": lambda backend: programs.linear(backend, 128, 128, delta=True),
    "delta rule 64": lambda backend: programs.linear(backend, 64, 64, delta=True),
    "linear 128": lambda backend: programs.linear(backend, 128, 128, delta=False),
    "linear 64": lambda backend: programs.linear(backend, 64, 65, delta=False),
    "selective": programs.selective,
    "gated taylor 16": lambda backend: programs.taylor(backend, 112, gate=True),
    "taylor 8": lambda backend: programs.taylor(backend, 64, dim=8),
    "gated taylor 24": lambda backend: programs.taylor(backend, 64, dim=24, gate=True),
    "taylor 32": lambda backend: programs.taylor(backend, 64, dim=32),
}
# Each takes up to a minute, so the chips take turns. `benchmarks.kernel_report` compiles for both.
ON_GPUS = [
    ("delta rule 128", "h100"),
    exhaustive("delta rule 128", "a100"),
    exhaustive("delta rule 64", "a100"),
    exhaustive("linear 128", "h100"),
    ("linear 64", "a100"),
    ("selective", "a100"),
    ("gated taylor 16", "a100"),
    exhaustive("taylor 8", "h100"),
    exhaustive("gated taylor 24", "a100"),
    exhaustive("taylor 32", "h100"),
]
# The most that a block gets. An Ampere's figure is that of the smallest, sm_86.
SHARED_BYTES = {"a100": 99 * 1024, "h100": 227 * 1024}
ONE_OF_EACH = "delta rule 128", "linear 64", "selective", "gated taylor 16"


@pytest.mark.parametrize("name", exhaustive_but(ONE_OF_EACH, FAMILY))
def test_tpu_kernels_lower_to_mosaic(name):
    chip = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    mesh = jax.sharding.AbstractMesh((1,), ("x",), abstract_device=chip)
    with jax.sharding.use_abstract_mesh(mesh):
        lowered = [
            jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))
            for function, arguments in FAMILY[name]("tpu")
        ]
    calls = [program.as_text().count("@tpu_custom_call") for program in lowered]
    assert calls == [3 if "taylor" in name else 2, 1]


@pytest.mark.compilers
@pytest.mark.libtpu
@pytest.mark.parametrize("target", ["v5e:2x2", "v5p:2x2x1", "v6e:2x2"])
@pytest.mark.parametrize("name", FAMILY)
def test_tpu_kernels_compile(name, target):
    for function, arguments in FAMILY[name]("tpu"):
        assert "tpu_custom_call" in compile_for(target, function, *arguments).as_text()


@pytest.mark.compilers
@pytest.mark.triton
@pytest.mark.parametrize("name, target", ON_GPUS)
def test_triton_kernels_fit_the_chip(name, target):
    *chunked, decode = compiled_kernels(target, *FAMILY[name]("triton"))
    assert decode.name.endswith("decode")
    for kernel in *chunked, decode:
        assert kernel.spill_bytes == 0, kernel
        assert kernel.shared_bytes <= SHARED_BYTES[target], kernel
    # Each entry of the scan's state has a decay of its own, so it has no matrix products.
    assert {kernel.matrix_instructions > 0 for kernel in chunked} == {name != "selective"}
    if name == "selective":  # The backward pass's loop has eight tokens in its body.
        assert chunked[-1].barriers <= 2 * 8
