import jax.numpy as jnp
import numpy as np
import pytest

from based_jax.nn.long_conv import LONGEST_DIRECT, convolve_long


@pytest.mark.parametrize("length", [1, LONGEST_DIRECT, LONGEST_DIRECT + 1])
@pytest.mark.parametrize("lags", [5, None])
def test_both_forms_are_numpys_convolution(length, lags):
    rng = np.random.default_rng(0)
    u, taps = rng.normal(size=(1, length, 3, 2)), rng.normal(size=(min(length, lags or length), 3))
    got = convolve_long(u, jnp.float32(taps))
    for c, i in np.ndindex(3, 2):
        want = np.convolve(u[0, :, c, i], taps[:, c])[:length]
        np.testing.assert_allclose(got[0, :, c, i], want, atol=2e-5)
