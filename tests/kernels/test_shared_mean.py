"""16-bit inputs with keys that share a mean and queries at right angles to it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from based_jax.mixers import TaylorAttention, TaylorConfig
from benchmarks.kernel_report import rounding
from pallas_kernels import init_taylor_state, taylor_attention
from pallas_kernels.taylor.api import TAYLOR
from pallas_kernels.window import api as window
from tests.kernels.backends import (
    TOLERANCE,
    assert_close,
    in_float64,
    in_pieces,
    options,
    simulated,
    simulated_cases,
    with_gradients,
)
from tests.kernels.test_taylor import definition

LENGTHS = 20, 172


def correlated(value_dim):
    """q, k, v and a cotangent, with entries of size 4. Each document has a mean of its own."""
    rng = np.random.default_rng(0)
    mean = np.repeat(rng.standard_normal((len(LENGTHS), 16)), LENGTHS, axis=0)
    q, noise = rng.standard_normal((2, *mean.shape))
    q -= mean * (q * mean).sum(1, keepdims=True) / (mean * mean).sum(1, keepdims=True)
    v, cotangent = rng.standard_normal((2, len(mean), value_dim))
    arrays = 4 * q, 4 * mean + noise / 10, v + 1, cotangent
    return [jnp.asarray(x[None, :, None], jnp.bfloat16) for x in arrays]


def errors(keywords, value_dim=16):
    """Of the output, dq, dk and dv, against float64, over a call, a decoded token and a call."""
    *arrays, cotangent = correlated(value_dim)
    ids, decay = np.repeat([1, 2], LENGTHS)[None], np.float32([-0.002])
    attend = functools.partial(taylor_attention, numerator_log_decay=decay, **keywords)

    def run(*arrays):
        return in_pieces(attend, arrays, [127, 128], init_taylor_state(1, 1, 16, value_dim), ids)[0]

    got = jax.jit(functools.partial(with_gradients, run))(arrays, cotangent)
    oracle = functools.partial(definition, segment_ids=ids, log_decay=decay)
    got, want = jax.tree.leaves(got), jax.tree.leaves(in_float64(oracle, arrays, cotangent))
    assert all(x.dtype == jnp.bfloat16 for x in got)
    return [
        np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b)
        for a, b in zip(got, want, strict=True)
    ]


def assert_right(errors):
    assert max(np.max(x) for x in errors.values()) < TOLERANCE["bfloat16"], errors


@pytest.mark.parametrize("name", simulated_cases("xla", "tpu", "hopper", "a100"))
def test_taylor_survives_a_mean_for_each_document_across_calls(name):
    with simulated(TAYLOR, name) as keywords:
        # Hopper's second strip is ragged.
        assert np.max(errors(keywords, 48 if name == "hopper" else 16)) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("name", simulated_cases("xla", "tpu", "a100"))
def test_a_window_survives_a_mean_for_each_document(name):
    *arrays, cotangent = correlated(16)
    ids = np.repeat([1, 2], [96, 96])[None]
    arrays[:2] = (jnp.concatenate([x[:, 96:], -x[:, 96:]], axis=1) for x in arrays[:2])

    def dq(dtype, **keywords):
        def attend(*qkv):
            return window.window_attention(*qkv, window=32, segment_ids=ids, **keywords)[0]

        _, pullback = jax.vjp(attend, *(x.astype(dtype) for x in arrays))
        return pullback(cotangent.astype(dtype))[0].astype("float32")

    want = jax.jit(lambda: dq("float32", implementation="reference"))()
    with simulated(window.WINDOW, name) as keywords:
        got = jax.jit(lambda: dq("bfloat16", **keywords))()
    assert np.linalg.norm(got - want) < TOLERANCE["bfloat16"] * np.linalg.norm(want)


@pytest.mark.parametrize("name", simulated_cases("xla", "tpu", "h100"))
@pytest.mark.parametrize("operation", rounding.OPERATIONS)
def test_every_operation_is_right_by_default(operation, name):
    with simulated(TAYLOR, name) as keywords:
        assert_right(rounding.measure(operation, 320, **keywords))


@pytest.mark.parametrize("operation", ["taylor", "mamba2", "window"])
@pytest.mark.parametrize("name", simulated_cases("a100"))
def test_float16_is_too(operation, name):
    with simulated(TAYLOR, name) as keywords:
        assert_right(rounding.measure(operation, 128, "float16", **keywords))


@pytest.mark.parametrize("operation", ["mamba2", "delta_rule"])
def test_xla_is_right_with_the_matmuls_of_a_tpu(operation, rounded_matmuls):
    assert_right(rounding.measure(operation, 320, implementation="xla"))


@pytest.mark.parametrize("name", simulated_cases("xla", "a100"))
def test_a_windows_denominator_keeps_its_gradient_with_a_state_and_padding(name):
    inputs, cotangent = rounding.constructed("window", 100, "bfloat16")
    arrays = inputs["q"], inputs["k"][:, :, 1::2], inputs["v"][:, :, 1::2]
    ids = np.repeat([0, 1], [30, 70])[None]

    def gradients(dtype, **keywords):
        def attend(*qkv):
            state = window.init_window_state(1, 2, 64, window=32, dtype=dtype)
            return window.attend(
                *qkv, window=32, state=state, segment_ids=ids, totals=True, **keywords
            )[:2]

        _, pullback = jax.vjp(attend, *(x.astype(dtype) for x in arrays))
        small = cotangent[..., 0].astype("float32") / 64
        return pullback((cotangent.astype(dtype), small))

    want = jax.jit(lambda: gradients("float32", implementation="reference"))()
    with simulated(window.WINDOW, name) as keywords:
        assert_close(jax.jit(lambda: gradients("bfloat16", **keywords))(), want, 2e-2)


@pytest.mark.parametrize("precise", [False, True])
def test_precise_gives_the_kernel_float32(precise):
    config = TaylorConfig(heads=1, precise=precise, **options(TAYLOR, "tpu"))
    mixer = TaylorAttention(16, config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    program = jax.make_jaxpr(lambda x: mixer(x)[0])(jnp.ones((1, 4, 16), jnp.bfloat16))
    assert program.out_avals[0].dtype == jnp.bfloat16
    assert ("bf16[1,1,16,128]" in str(program)) != precise
