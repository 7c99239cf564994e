"""How a TPU multiplies, inverts and turns the tiles of a chunk."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.core.tpu_tiles import CHUNK, matmul, split_matmul
from pallas_kernels.linear.chunk import Ops, invert_by_doubling

_rough_dot = functools.partial(matmul, dtype=jnp.dtype(jnp.bfloat16))


def ops_for(dtype: jnp.dtype) -> Ops:
    if dtype == jnp.bfloat16:
        return Ops(_rough_dot, split_matmul, _refined_inverse, turn)
    dot = functools.partial(matmul, dtype=dtype)
    return Ops(dot, dot, functools.partial(invert_by_doubling, dot), turn)


def turn(vectors: jax.Array) -> jax.Array:
    """From rows [stack, 1, size] to columns [stack, size, 1], or back, by whole tiles."""
    if vectors.shape[1] == 1:
        return jnp.stack([jnp.broadcast_to(x, (CHUNK, x.size)).T[:, :1] for x in vectors])
    return jnp.stack([jnp.broadcast_to(x, (x.size, CHUNK)).T[:1] for x in vectors])


def _refined_inverse(lower: jax.Array) -> jax.Array:
    """A rough inverse X, and one Newton step, X + X (I - (I + L) X), which squares its error."""
    rough = invert_by_doubling(_rough_dot, lower).astype(jnp.bfloat16)
    residual = jnp.eye(CHUNK, dtype=jnp.float32) - rough - split_matmul("ij,jk->ik", lower, rough)
    return rough + _rough_dot("ij,jk->ik", rough, residual)
