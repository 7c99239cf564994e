"""How arrays lie in memory."""

import jax
import jax.numpy as jnp


def materialised(x: jax.Array) -> jax.Array:
    """Makes XLA write `x` out once, in row-major order, rather than fuse it into its readers."""
    return jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


def pad_time(x: jax.Array, after: int, fill: int = 0, before: int = 0) -> jax.Array:
    return jnp.pad(x, [(0, 0), (before, after)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)
