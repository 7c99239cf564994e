"""The cuDNN back end. Without a GPU, JAX's own formula stands in for the library."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels import window_attention
from pallas_kernels.window import cudnn
from tests.kernels.backends import assert_close, in_float64, normal, with_gradients
from tests.kernels.test_window import check, definition

CASES = pytest.mark.parametrize("window, dim", [(None, 70), (16, 112), (64, 64), (500, 64)])


@CASES
def test_padding_and_the_windows_convention(window, dim):
    *arrays, cotangent = normal(0, *[(1, 101, heads, dim) for heads in (2, 1, 1, 2)])
    padded = functools.partial(cudnn.padded_attention, window=window, implementation="xla")
    oracle = functools.partial(definition, window=window, segment_ids=np.ones((1, 101), int))
    got = jax.jit(functools.partial(with_gradients, padded))(arrays, cotangent)
    assert_close(got, in_float64(oracle, arrays, cotangent), 1e-4)


@CASES
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")
def test_on_a_gpu(window, dim):
    check("cudnn", "bfloat16", (2, 301, 2, dim), window, kv_heads=1)


def test_segment_ids_are_refused_and_not_ignored():
    x = jax.numpy.ones((1, 8, 1, 64), "bfloat16")
    with pytest.raises(ValueError, match="cudnn back end cannot run"):
        window_attention(
            x, x, x, window=4, segment_ids=np.ones((1, 8), int), implementation="cudnn"
        )
