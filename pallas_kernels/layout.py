"""A hint to XLA about memory."""

import jax


def materialised(x: jax.Array) -> jax.Array:
    """Makes XLA write `x` out once, in row-major order, rather than fuse it into its readers."""
    return jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1])).reshape(x.shape)
