"""Every GPU kernel through the public functions. Needs only JAX, so it runs on the oldest too."""

import functools

import jax
import pytest

from pallas_kernels import init_taylor_state, init_window_state, taylor_attention, window_attention
from pallas_kernels.tools.targets import compile_for

pytestmark = pytest.mark.compilers
LENGTH, HEADS, WIDTH = 1024, 4, 112


def both_passes_and_a_step(attend, q, v, state, ids):
    def loss(q, k, v):
        out, new = attend(q, k, v, state=state, segment_ids=ids)
        return out.astype("float32").var(), new

    gradients, new = jax.grad(loss, (0, 1, 2), has_aux=True)(q, q, v)
    return gradients, attend(q, q, v)[0], attend(q[:, :1], q[:, :1], v[:, :1], state=new)


@pytest.mark.parametrize(
    "operation, backend, target, call",
    [
        ("taylor", "hopper", "h100", 'custom_call_target="mosaic_gpu'),
        ("taylor", "triton", "a100", "triton_kernel_call"),
        ("window", "triton", "h100", "triton_kernel_call"),
    ],
)
def test_forward_backward_and_decode_compile(operation, backend, target, call):
    if operation == "taylor":
        attend, dim, state = taylor_attention, 16, init_taylor_state(2, HEADS, 16, WIDTH)
    else:
        attend, dim = functools.partial(window_attention, window=64), WIDTH
        state = init_window_state(2, HEADS, WIDTH, window=64, dtype="bfloat16")
    q, v = (jax.ShapeDtypeStruct((2, LENGTH, HEADS, n), "bfloat16") for n in (dim, WIDTH))
    ids = jax.ShapeDtypeStruct((2, LENGTH), "int32")
    program = functools.partial(
        both_passes_and_a_step, functools.partial(attend, implementation=backend)
    )
    assert compile_for(target, program, q, v, state, ids).as_text().count(call) >= 4
