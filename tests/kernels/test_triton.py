"""What is special to the Triton kernels. The two suites hold them to the definitions."""

import functools
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("jax_triton", exc_type=ImportError)

import triton
import triton.language as tl

from benchmarks.kernel_report import gpu, programs
from pallas_kernels.core.segments import PADDING
from pallas_kernels.core.triton_call import launch
from pallas_kernels.errors import UserError
from pallas_kernels.taylor import reference as taylor_reference
from pallas_kernels.taylor import triton as taylor
from pallas_kernels.taylor.api import TAYLOR
from pallas_kernels.taylor.features import zero_moments
from pallas_kernels.tools.targets import compile_for
from pallas_kernels.window import reference as window_reference
from pallas_kernels.window import triton as window
from pallas_kernels.window.ring import Ring
from tests.kernels.backends import TOLERANCE, assert_close, exhaustive, normal, options

pytestmark = pytest.mark.triton

SHARED_BYTES = 99 * 1024  # The most that a block gets on sm_86 and sm_89.


@pytest.fixture
def interpret():
    return options(TAYLOR, "triton").get("interpret", False)


def pulled_back(function, *inputs):
    """The outputs, and the gradients for a random cotangent of each."""
    results, pull_back = jax.vjp(function, *inputs)
    leaves, tree = jax.tree.flatten(results)
    cotangents = normal(9, *(x.shape for x in leaves))
    return results, pull_back(tree.unflatten(cotangents))


@triton.jit
def copy_first_half(x, out, plan: tl.constexpr):
    offsets = tl.program_id(0) * plan + tl.arange(0, plan // 2)
    tl.store(out + offsets, tl.load(x + offsets))


def copy_halves(x, interpret):
    tiles = {"programs_per_row": 1, "warps": 1, "stages": 1}
    return launch(copy_first_half, [x], [x], x.shape[1], **tiles, interpret=interpret)[0]


def test_the_interpreter_poisons_what_is_not_written():
    out = copy_halves(jnp.arange(4.0)[None], interpret=True)
    np.testing.assert_array_equal(out, [[0, 1, np.nan, np.nan]])


def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(UserError, match="bfloat16"):
        copy_halves(jnp.ones((1, 4), jnp.bfloat16), interpret=True)


def test_refusals_say_why():
    fitting, wide = (jax.ShapeDtypeStruct((1, 1, 1, n), "float32") for n in (16, 512))
    assert "width at most 32" in taylor.unsupported(wide, fitting)
    assert "at most 256" in taylor.unsupported(fitting, wide)
    assert "in a row" in taylor.unsupported(*[fitting.update(shape=(1, 2**27, 1, 16))] * 2)
    assert "at most 128" in window.unsupported(wide, wide, wide, True)


def test_small_tiles_share_the_gradient_of_the_state(interpret):
    """Width 20 is a whole strip and a ragged one. Row 1 ends with a chunk of padding."""
    documents = np.array([[0] * 19, [0] * 3 + [1] * 9 + [PADDING] * 7], np.int32)
    real = (documents != PADDING)[..., None, None]
    q, k, v = (x * real for x in normal(0, *[(2, 19, 1, n) for n in (16, 16, 20)]))
    _, moments = taylor_reference.attend(k, q, v, zero_moments(2, 1, 16, 20), None, None)

    def run(attend, *inputs):
        out, moments = attend(*inputs, documents, jnp.array([-0.1]))
        return out * real, moments

    tiled = functools.partial(taylor.attend, interpret=interpret, chunk=16, strip=16)
    got, want = (
        jax.jit(functools.partial(pulled_back, functools.partial(run, attend)))(q, k, v, moments)
        for attend in (tiled, taylor_reference.attend)
    )
    assert_close(got, want, TOLERANCE["float32"])


def test_float16_sums_may_outgrow_float16(interpret):
    q, k, v = (100 * x for x in normal(0, *[(1, 70, 1, 16)] * 3, dtype="float16"))
    inputs = (q, k, v, zero_moments(1, 1, 16, 16), None, None)
    want = taylor_reference.attend(*inputs)
    assert abs(want[1].numerator).max() > jnp.finfo(jnp.float16).max
    assert_close(taylor.attend(*inputs, interpret=interpret), want, TOLERANCE["float16"])


def test_vmap_and_checkpoint_with_width_70(interpret):
    """Only the queries are mapped, and the keys begin with some history."""
    q, k, v = normal(0, (2, 1, 40, 2, 70), (1, 50, 1, 70), (1, 50, 1, 24))

    def gradients(attend):
        mapped = jax.vmap(jax.checkpoint(lambda *x: attend(*x, None, 37)), (0, None, None))
        return jax.jit(functools.partial(pulled_back, mapped))(q, k, v)

    tiled = functools.partial(window.attend, interpret=interpret, block=16, step=16)
    assert_close(gradients(tiled), gradients(window_reference.attend), TOLERANCE["float32"])


def test_a_long_ring_is_read_only_where_it_is_filled(interpret):
    slots, length = window.RING_BLOCK + 40, jnp.array([5, window.RING_BLOCK + 3, 9000])
    q, k, v = normal(0, (3, 1, 2, 70), (3, 1, slots, 70), (3, 1, slots, 24))
    filled = (jnp.arange(slots) < length[:, None])[:, None, :, None]
    poisoned = Ring(*(jnp.where(filled, x, jnp.nan) for x in (k, v)), length)
    want = window_reference.decode(q, Ring(k, v, length))
    assert_close(window.decode(q, poisoned, interpret=interpret), want, TOLERANCE["float32"])


@pytest.mark.compilers
def test_interpreting_and_compiling_share_a_process():
    def attend(x, interpret=False):
        return window.attend(x, x, x, None, 4, interpret=interpret)

    x = jnp.ones((1, 5, 1, 16), jnp.float16)
    assert (attend(x, interpret=True) == 1).all()
    gradient = jax.grad(lambda x: jax.vmap(jax.checkpoint(attend))(x).sum())
    assert "triton_kernel_call" in compile_for("a100", gradient, x[None]).as_text()
    assert (attend(x, interpret=True) == 1).all()


@pytest.mark.compilers
def test_decoding_overwrites_the_moments():
    _, (attend, arguments) = programs.taylor("triton", 64, state=True, documents=False, decay=False)
    text = compile_for("a100", attend, *arguments).as_text()
    assert "output_to_operand_aliasing={{1}: (3, {}), {2}: (4, {})}" in text


@pytest.mark.compilers
@pytest.mark.parametrize(
    "target, full",
    [("a100", True), ("h100", True), exhaustive("h100", False), exhaustive("a100", False)],
)
@pytest.mark.parametrize("width", [exhaustive(64), 112])
def test_bfloat16_kernels_fit_the_chip(target, width, full):
    kernels = gpu.compiled_kernels(
        target,
        *programs.taylor("triton", width, state=full, documents=full, decay=full),
        *programs.window("triton", width, 64 if full else None, state=full, documents=full),
    )
    assert len(kernels) == 11 + 2 * full
    for kernel in kernels:
        assert kernel.spill_bytes == 0, kernel
        assert kernel.shared_bytes <= SHARED_BYTES, kernel
        assert kernel.matrix_instructions > 0 or kernel.name == "taylor_decode", kernel


@pytest.mark.compilers
@pytest.mark.exhaustive
@pytest.mark.parametrize("target", gpu.TARGETS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_types_use_tensor_cores_and_do_not_spill(dtype, target):
    kernels = gpu.compiled_kernels(
        target,
        *programs.taylor("triton", 64, state=True, documents=True, decay=True, dtype=dtype),
        *programs.window("triton", 64, 64, state=True, documents=True, dtype=dtype),
        *programs.linear("triton", 64, 64, delta=True, dtype=dtype),
    )
    for kernel in kernels:
        assert kernel.spill_bytes == 0, kernel
        assert kernel.shared_bytes <= SHARED_BYTES, kernel
        assert kernel.matrix_instructions > 0 or kernel.name.endswith("decode"), kernel


@pytest.fixture
def oldest_ptxas(tmp_path, monkeypatch):
    """Installs it as the `cuda12` extra would. `make test-compilers` fetches it."""
    (wheels := tmp_path / "nvidia").mkdir()
    (wheels / "cuda_nvcc").symlink_to(pathlib.Path(sys.prefix, "oldest-ptxas/nvidia/cuda_nvcc"))
    monkeypatch.syspath_prepend(tmp_path)
    for variable in "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH":
        monkeypatch.delenv(variable, raising=False)
    return str(wheels / "cuda_nvcc/bin/ptxas")


@pytest.mark.compilers
@pytest.mark.parametrize("target", [exhaustive("a100"), "h100"])
def test_the_oldest_ptxas_assembles_every_kernel(target, oldest_ptxas):
    calls = [
        *programs.taylor("triton", 64, dim=8, gate=True),
        *programs.window("triton", 64, 64, state=True, documents=True),
        *programs.linear("triton", 64, 64, delta=True),
        *programs.selective("triton"),
    ]
    assert len(gpu.compiled_kernels(target, *calls, ptxas=oldest_ptxas)) == 21


@pytest.mark.compilers
def test_it_refuses_the_ptx_that_triton_writes_when_left_alone(oldest_ptxas, monkeypatch):
    own = pathlib.Path(triton.__file__).with_name("backends") / "nvidia/bin/ptxas-blackwell"
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(own))
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        gpu.compiled_kernels("h100", programs.selective("triton")[1], ptxas=oldest_ptxas)
    assert refusal.value.cmd[0] == oldest_ptxas
