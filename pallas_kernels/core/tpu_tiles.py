"""The shape of a TPU's registers, and products of the tiles in them."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

CHUNK = 128
"""The tokens in a chunk: one on each lane of a vector register."""
PACKED_ROWS = 16
"""The rows of bfloat16 in a vector register."""


def matmul(subscripts: str, a: jax.Array, b: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """An einsum of each pair in two stacks, which multiplies in `dtype` and sums in float32."""
    left, right = subscripts.partition("->")[0].split(",")
    (summed,) = set(left) & set(right)
    axes = ((left.index(summed),), (right.index(summed),)), ((), ())
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT
    # Pair by pair: Mosaic packs the bfloat16 operands of a batched product twice.
    pairs = ((x.astype(dtype), y.astype(dtype)) for x, y in zip(a, b, strict=True))
    return jnp.stack([lax.dot_general(x, y, axes, precision, jnp.float32) for x, y in pairs])


def split_matmul(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """`matmul` in bfloat16, and of what that rounds off float32: three passes at most, not six."""
    rough = functools.partial(matmul, subscripts, dtype=jnp.dtype(jnp.bfloat16))
    total = rough(a, b)
    if a.dtype == jnp.float32:
        total += rough(a - a.astype(jnp.bfloat16), b)
    if b.dtype == jnp.float32:
        total += rough(a, b - b.astype(jnp.bfloat16))
    return total
