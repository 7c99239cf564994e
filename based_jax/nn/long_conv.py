"""A causal convolution as long as the sequence."""

import jax
import jax.numpy as jnp

# Up to here a matrix product beats the FFT.
LONGEST_DIRECT = 64


def convolve_long(u: jax.Array, taps: jax.Array) -> jax.Array:
    """y_t = Σ_τ taps[τ] ⊙ u_{t-τ} in float32: `u` is [batch, time, c, ...] and `taps` [lags, c]."""
    u, length = jnp.float32(u), u.shape[1]
    if length <= LONGEST_DIRECT:
        lags = jnp.arange(length)[:, None] - jnp.arange(length)
        matrices = jnp.tril(taps.T.at[:, abs(lags)].get(mode="fill", fill_value=0))
        return jnp.einsum("cij,bjc...->bic...", matrices, u, precision="highest")
    size, taps = 2 << (length - 1).bit_length(), taps.reshape(taps.shape + (1,) * (u.ndim - 3))
    return jnp.fft.irfft(jnp.fft.rfft(u, size, 1) * jnp.fft.rfft(taps, size, 0), size, 1)[
        :, :length
    ]
