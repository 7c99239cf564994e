"""The gradients: two scans, which keep nothing per chunk.

The first runs forward in time. It rebuilds the state, and gives each query the gradient that
reaches it through the state. The second runs backward and carries the state's cotangent, which
gives keys and values theirs; it also adds everything that happens within a chunk.

Subscripts are those of the forward pass.
"""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.taylor.tpu.chunks import Chunk, Context
from pallas_kernels.taylor.tpu.forward import advance, taylor, written_values
from pallas_kernels.taylor.tpu.scan import scan_chunks
from pallas_kernels.taylor.tpu.tiles import SCALE, append_row, matmul, monomials, monomials_vjp


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    state: jax.Array | None,
    context: Context,
    out: jax.Array,
    normalizer: jax.Array,
    d_out: jax.Array,
    d_state: jax.Array | None,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
    """Returns the gradients of q, k, v and the incoming state."""
    scan = functools.partial(
        scan_chunks, context=context, value_dim=v.shape[2], interpret=interpret
    )
    _, (dq_earlier, d_denominator) = scan(
        _query_step,
        state,
        inputs=(q, k, v, out, normalizer, d_out),
        outputs=(jax.ShapeDtypeStruct(q.shape, jnp.float32), normalizer),
        name="taylor_backward_queries",
    )
    d_state, (dq, dk, dv) = scan(
        _key_step,
        d_state,
        inputs=(q, k, v, normalizer, d_out, d_denominator, dq_earlier),
        outputs=(q, k, v),
        name="taylor_backward_keys",
        reverse=True,
    )
    return dq, dk, dv, d_state


def _query_step(
    chunk: Chunk,
    state: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    out: jax.Array,
    normalizer: jax.Array,
    d_out: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    q = q.astype(jnp.float32) * SCALE
    # Rounded first, as the products will round it: the two cotangents largely cancel.
    d_numerator = (d_out * normalizer).astype(v.dtype)
    d_denominator = -(d_numerator.astype(jnp.float32) * out).sum(axis=0, keepdims=True)

    d_earlier = _read_cotangent(chunk, d_numerator, d_denominator)
    dq = monomials_vjp(q, matmul("fc,ci->fi", state, d_earlier, v.dtype), square_weight=0.5)
    return advance(chunk, state, k, v), (dq, d_denominator)


def _key_step(
    chunk: Chunk,
    d_state: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    normalizer: jax.Array,
    d_out: jax.Array,
    d_denominator: jax.Array,
    dq_earlier: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    dot = functools.partial(matmul, dtype=v.dtype)
    q = q.astype(jnp.float32) * SCALE
    d_numerator = (d_out * normalizer).astype(v.dtype)

    scores = dot("dj,di->ji", k, q)
    weights = chunk.within.fade(chunk.within.mask(taylor(scores)))
    d_weights = chunk.within.fade(dot("cj,ci->ji", v, d_numerator)) + d_denominator
    d_scores = chunk.within.mask(d_weights * (1 + scores))
    dq = dot("dj,ji->di", k, d_scores) + dq_earlier
    dk = dot("di,ji->dj", q, d_scores)
    dv = dot("ci,ji->cj", d_numerator, weights)

    dk += monomials_vjp(k, dot("fc,cj->fj", d_state, written_values(chunk, v)))
    dv += chunk.write.weigh(dot("fc,fj->cj", d_state, monomials(k))[: len(v)])

    d_earlier = _read_cotangent(chunk, d_numerator, d_denominator)
    added = dot("fi,ci->fc", monomials(q, square_weight=0.5), d_earlier)
    return chunk.carry.weigh(d_state) + added, (dq * SCALE, dk, dv)


def _read_cotangent(chunk: Chunk, d_numerator: jax.Array, d_denominator: jax.Array) -> jax.Array:
    """The cotangent of what the queries read from the state."""
    return append_row(
        chunk.read.weigh(d_numerator), chunk.read.mask(d_denominator), d_numerator.dtype
    )
