"""A causal convolution as long as the sequence, by the FFT."""

import jax
import jax.numpy as jnp


def convolve_long(u: jax.Array, taps: jax.Array) -> jax.Array:
    """y_t = Σ_τ taps[τ] ⊙ u_{t-τ} in float32, for `u` [batch, time, ...] and `taps` [lags, ...]."""
    length = u.shape[1]
    size = 2 << (length - 1).bit_length()
    spectrum = jnp.fft.rfft(jnp.float32(u), size, 1) * jnp.fft.rfft(taps, size, 0)
    return jnp.fft.irfft(spectrum, size, 1)[:, :length]
