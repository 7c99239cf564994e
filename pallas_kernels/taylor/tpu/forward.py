"""The output: one scan, forward in time.

In subscripts, i is a query, j a key, d their width, f a feature and c a column of values.
"""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.taylor.tpu.chunks import CHUNK, Chunk, Context
from pallas_kernels.taylor.tpu.scan import scan_chunks
from pallas_kernels.taylor.tpu.tiles import SCALE, append_row, matmul, monomials


def forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    state: jax.Array | None,
    context: Context,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns the output, the reciprocal of its denominator, and the new state."""
    batch, heads, value_dim, length = v.shape
    state, (out, normalizer) = scan_chunks(
        _step,
        state,
        inputs=(q, k, v),
        outputs=(v, jax.ShapeDtypeStruct((batch, heads, 1, length), jnp.float32)),
        context=context,
        value_dim=value_dim,
        name="taylor_forward",
        interpret=interpret,
    )
    return out, normalizer, state


def _step(
    chunk: Chunk, state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    dot = functools.partial(matmul, dtype=v.dtype)
    value_dim = len(v)
    q = q.astype(jnp.float32) * SCALE

    weights = chunk.within.mask(taylor(dot("dj,di->ji", k, q)))
    numerator = dot("cj,ji->ci", v, chunk.within.fade(weights))
    denominator = weights.sum(axis=0, keepdims=True)

    earlier = dot("fc,fi->ci", state, monomials(q, square_weight=0.5))
    numerator += chunk.read.weigh(earlier[:value_dim])
    denominator += chunk.read.mask(earlier[value_dim : value_dim + 1])

    normalizer = 1 / denominator
    return advance(chunk, state, k, v), (numerator * normalizer, normalizer)


def taylor(scores: jax.Array) -> jax.Array:
    """The exponential, to second order."""
    return 1 + scores * (1 + 0.5 * scores)


def written_values(chunk: Chunk, v: jax.Array) -> jax.Array:
    """[v, 1], as it stands in the state at the end of the chunk."""
    ones = jnp.ones((1, CHUNK), jnp.float32)
    return append_row(chunk.write.weigh(v), chunk.write.mask(ones), v.dtype)


def advance(chunk: Chunk, state: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """The state at the end of the chunk."""
    added = matmul("fj,cj->fc", monomials(k), written_values(chunk, v), v.dtype)
    return chunk.carry.weigh(state) + added
