"""How a TPU multiplies, inverts and turns the tiles of a chunk."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.core.tpu_tiles import CHUNK, matmul
from pallas_kernels.linear.chunk import Ops, invert_by_doubling

_rough_dot = functools.partial(matmul, dtype=jnp.dtype(jnp.bfloat16))


def ops_for(dtype: jnp.dtype) -> Ops:
    if dtype == jnp.bfloat16:
        return Ops(_rough_dot, _split_dot, _refined_inverse, turn)
    dot = functools.partial(matmul, dtype=dtype)
    return Ops(dot, dot, functools.partial(invert_by_doubling, dot), turn)


def turn(vectors: jax.Array) -> jax.Array:
    """From rows [stack, 1, size] to columns [stack, size, 1], or back, by whole tiles."""
    if vectors.shape[1] == 1:
        return jnp.stack([jnp.broadcast_to(x, (CHUNK, x.size)).T[:, :1] for x in vectors])
    return jnp.stack([jnp.broadcast_to(x, (x.size, CHUNK)).T[:1] for x in vectors])


def _split_dot(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Also multiplies what rounding takes from a float32 operand: three passes at most, not six."""
    total = _rough_dot(subscripts, a, b)
    if a.dtype == jnp.float32:
        total += _rough_dot(subscripts, a - a.astype(jnp.bfloat16), b)
    if b.dtype == jnp.float32:
        total += _rough_dot(subscripts, a, b - b.astype(jnp.bfloat16))
    return total


def _refined_inverse(lower: jax.Array) -> jax.Array:
    """A rough inverse X, and one Newton step, X + X (I - (I + L) X), which squares its error."""
    rough = invert_by_doubling(_rough_dot, lower).astype(jnp.bfloat16)
    residual = jnp.eye(CHUNK, dtype=jnp.float32) - rough - _split_dot("ij,jk->ik", lower, rough)
    return rough + _rough_dot("ij,jk->ik", rough, residual)
