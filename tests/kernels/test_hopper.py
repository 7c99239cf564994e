"""What is special to the Hopper kernels. test_taylor.py holds them to the definition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.core.dispatch import OLDEST_JAX_FOR_FUSED

if jax.__version_info__ < OLDEST_JAX_FOR_FUSED:
    pytest.skip("fused kernels need a newer JAX", allow_module_level=True)

from benchmarks.kernel_report import gpu, programs
from pallas_kernels.core.segments import PADDING
from pallas_kernels.taylor import hopper, reference
from pallas_kernels.taylor.api import TAYLOR
from pallas_kernels.taylor.features import zero_moments
from pallas_kernels.tools.targets import compile_for
from tests.kernels.backends import TOLERANCE, assert_close, exhaustive, normal, options

KERNELS = ["taylor_forward", "taylor_backward_queries", "taylor_backward_keys"]


@pytest.fixture
def attend():
    interpret = options(TAYLOR, "hopper").get("interpret", False)
    return functools.partial(hopper.attend, interpret=interpret)


def inputs(seed, batch, length, value_dim):
    return normal(seed, *[(batch, length, 1, n) for n in (16, 16, value_dim)], dtype="bfloat16")


def shapes(*leading, value_dim=64, dim=16, dtype="bfloat16"):
    return [jax.ShapeDtypeStruct((*leading, n), dtype) for n in (dim, dim, value_dim)]


@pytest.mark.parametrize(
    "arrays, reason",
    [
        (shapes(1, 1, 1, dtype="float32"), "bfloat16"),
        (shapes(1, 1, 1, dtype="float16"), "bfloat16"),
        (shapes(1, 1, 1, dim=8), "width 16"),
        (shapes(1, 1, 1, value_dim=72), "multiple of 16"),
        (shapes(65_536, 1, 1), "at most"),
    ],
)
def test_refusals_say_why(arrays, reason):
    assert reason in hopper.unsupported(*arrays[1:])


@pytest.mark.slow
def test_strips_share_the_gradient_of_the_state(attend):
    """Width 80 is two whole strips and a ragged one. Row 1 is all padding."""
    documents = np.array([[0] * 66 + [PADDING] * 4, [PADDING] * 70], np.int32)
    real = (documents != PADDING)[..., None, None]
    q, k, v = (x * real for x in inputs(0, 2, 70, 80))
    empty = zero_moments(2, 1, 16, 80)
    _, moments = jax.jit(reference.attend)(*inputs(1, 2, 9, 80), empty, None, None)
    d_out, *d_moments = normal(2, v.shape, *(x.shape for x in moments))
    # The last seven features are padding, which nothing reads.
    d_moments = moments._make(x.at[:, :, 153:].set(0) / 16 for x in d_moments)

    def run(attend):
        decay = jnp.array([-0.02])
        (out, after), pull_back = jax.vjp(lambda *x: attend(*x, documents, decay), q, k, v, moments)
        return out * real, after, pull_back(((d_out * real).astype(v.dtype), d_moments))

    got, want = (jax.jit(functools.partial(run, f))() for f in (attend, reference.attend))
    assert_close(got, want, TOLERANCE["bfloat16"])


def test_a_lone_token_returns_its_value_exactly(attend):
    q, k, v = inputs(0, 2, 1, 16)
    np.testing.assert_array_equal(attend(q, k, v, None, None, None)[0], v)


@pytest.mark.slow
def test_checkpoint_shard_map_and_vmap_compose(attend):
    def loss(attend, *arrays):
        return (attend(*arrays, None, None, None)[0].astype(jnp.float32) ** 2).sum()

    def gradients(attend):
        mapped = jax.vmap(jax.grad(jax.checkpoint(functools.partial(loss, attend)), (0, 1, 2)))
        mesh, rows = jax.sharding.Mesh(jax.devices()[:1], ("rows",)), jax.P("rows")
        sharded = jax.shard_map(mapped, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
        return jax.jit(sharded)(*(x[:, None] for x in inputs(0, 2, 20, 32)))

    assert_close(gradients(attend), gradients(reference.attend), TOLERANCE["bfloat16"])


def test_the_backward_pass_saves_one_float_per_token_and_strip():
    def pull_back(*arrays):
        return jax.vjp(lambda *x: hopper.attend(*x, None, None, None)[0], *arrays)[1]

    saved = jax.tree.leaves(jax.eval_shape(pull_back, *shapes(1, 4096, 1)))
    assert sum(x.size for x in saved) == 4096 * (16 + 16 + 64 + 64 + 2)


@pytest.mark.compilers
@pytest.mark.parametrize(
    "extras, gradient",
    [(False, False), (True, True), exhaustive(False, True), exhaustive(True, False)],
)
@pytest.mark.parametrize("value_dim", [exhaustive(64), 112])
def test_kernels_use_wgmma_and_fit_twice_without_spills(value_dim, extras, gradient):
    options = {"state": extras, "documents": extras, "decay": extras}
    both_passes, arguments = programs.taylor("hopper", value_dim, **options)[0]
    forward, _ = programs.taylor("hopper", value_dim)[1]
    kernels = gpu.compiled_kernels("h100", (both_passes if gradient else forward, arguments))
    assert [kernel.name for kernel in kernels] == (KERNELS if gradient else KERNELS[:1])
    for kernel in kernels:
        assert kernel.spill_bytes == 0, kernel
        assert kernel.matrix_instructions > 0 and not kernel.serialized, kernel
        assert kernel.resident >= 2, kernel


@pytest.mark.compilers
@pytest.mark.parametrize("length, value_dim", [(2, 16), (1001, 80)])
def test_ragged_shapes_compile_under_vmap(length, value_dim):
    moments = zero_moments(2, 3, 16, value_dim)
    both_passes, _ = programs.taylor("hopper", value_dim)[0]
    mapped = jax.vmap(lambda *arrays: both_passes(*arrays, moments, None, None, None))
    program = compile_for("h100", mapped, *shapes(5, 2, length, 3, value_dim=value_dim))
    assert program.as_text().count('custom_call_target="mosaic_gpu') == len(KERNELS)


@pytest.mark.compilers
def test_the_forward_pass_copies_nothing_around_the_kernel():
    program = compile_for("h100", hopper.attend, *shapes(16, 8_000, 16), None, None, None)
    assert program.memory_analysis().temp_size_in_bytes < 1 << 20
