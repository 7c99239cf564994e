"""Every GPU kernel through the public functions. Needs only JAX, so it runs on the oldest too."""

import functools

import jax
import pytest

from pallas_kernels import (
    init_linear_state,
    init_taylor_state,
    init_window_state,
    linear_attention,
    taylor_attention,
    window_attention,
)
from pallas_kernels.selective.api import selective_scan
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
        ("sinks", "triton", "a100", "triton_kernel_call"),
    ],
)
def test_forward_backward_and_decode_compile(operation, backend, target, call):
    if operation == "taylor":
        attend, dim, state = taylor_attention, 16, init_taylor_state(2, HEADS, 16, WIDTH)
    else:
        sight = {"window": 64, "sinks": 4 * (operation == "sinks")}
        attend, dim = functools.partial(window_attention, **sight), WIDTH
        state = init_window_state(2, HEADS, WIDTH, dtype="bfloat16", **sight)
    q, v = (jax.ShapeDtypeStruct((2, LENGTH, HEADS, n), "bfloat16") for n in (dim, WIDTH))
    ids = jax.ShapeDtypeStruct((2, LENGTH), "int32")
    program = functools.partial(
        both_passes_and_a_step, functools.partial(attend, implementation=backend)
    )
    assert compile_for(target, program, q, v, state, ids).as_text().count(call) >= 4


@pytest.mark.parametrize("operation", ["delta rule", "gated taylor"])
def test_a_gated_operation_compiles(operation):
    def attend(q, k, v, **rest):
        gate = jax.nn.log_sigmoid(k[..., 0].astype("float32"))
        if operation == "gated taylor":
            return taylor_attention(q, k, v, log_decay=gate, implementation="triton", **rest)
        gates = {"log_decay": gate, "strength": jax.numpy.exp(gate)}
        return linear_attention(q, k, v, implementation="triton", **gates, **rest)

    dim, start = (8, init_taylor_state) if operation == "gated taylor" else (64, init_linear_state)
    q, v = (jax.ShapeDtypeStruct((2, LENGTH, HEADS, n), "bfloat16") for n in (dim, 64))
    arguments = q, v, start(2, HEADS, dim, 64), jax.ShapeDtypeStruct((2, LENGTH), "int32")
    program = compile_for("h100", functools.partial(both_passes_and_a_step, attend), *arguments)
    assert program.as_text().count("triton_kernel_call") >= 4


def test_the_selective_scan_compiles():
    def loss(u, a, b):
        return selective_scan(u, u.astype("float32"), a, b, b, implementation="triton")[0].var()

    u, b = (jax.ShapeDtypeStruct((2, LENGTH, n), "bfloat16") for n in (256, 16))
    a = jax.ShapeDtypeStruct((16, 256), "float32")
    assert compile_for("h100", jax.grad(loss), u, a, b).as_text().count("triton_kernel_call") >= 2
