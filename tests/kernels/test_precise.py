"""`precise=True`, on keys that share a mean and queries at right angles to it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from based_jax.mixers import TaylorAttention, TaylorConfig
from pallas_kernels import init_taylor_state, taylor_attention
from pallas_kernels.taylor.api import TAYLOR
from tests.kernels.backends import TOLERANCE, case, in_float64, in_pieces, options, with_gradients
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


def errors(name, precise, value_dim=16):
    """Of the output, dq, dk and dv, against float64, over a call, a decoded token and a call."""
    *arrays, cotangent = correlated(value_dim)
    ids, decay = np.repeat([1, 2], LENGTHS)[None], np.float32([-0.002])
    attend = functools.partial(
        taylor_attention, numerator_log_decay=decay, precise=precise, **options(TAYLOR, name)
    )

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


@pytest.mark.parametrize(
    "name, dtype", [case(x, "bfloat16") for x in ("xla", "tpu", "hopper", "triton")]
)
def test_outputs_and_gradients_survive_cancelling_features(name, dtype):
    assert np.max(errors(name, precise=True)) < TOLERANCE[dtype]


@pytest.mark.slow
def test_hoppers_narrower_strips_add_up():
    assert np.max(errors("hopper", precise=True, value_dim=48)) < TOLERANCE["bfloat16"]


def test_the_default_does_not():
    assert np.max(errors("xla", precise=False)) > TOLERANCE["bfloat16"]


@pytest.mark.parametrize("precise", [False, True])
def test_the_config_reaches_the_kernel(precise):
    config = TaylorConfig(heads=1, implementation="xla", precise=precise)
    mixer = TaylorAttention(16, config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    program = jax.make_jaxpr(lambda x: mixer(x)[0])(jnp.ones((1, 4, 16), jnp.bfloat16))
    assert ("HIGHEST" in str(program)) == precise
