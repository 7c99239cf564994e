"""The gradients: two scans, which keep nothing per chunk.

The first runs forward in time. It rebuilds the state, and gives each query the gradient that
reaches it through the state. The second runs backward and carries the state's cotangent, which
gives keys and values theirs; it also adds everything that happens within a chunk.

Subscripts are those of the forward pass.
"""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.core.tpu_tiles import matmul
from pallas_kernels.taylor.tpu.forward import taylor, write_keys, written_values
from pallas_kernels.taylor.tpu.legs import Context, Legs, carry_state
from pallas_kernels.taylor.tpu.scan import scan_blocks
from pallas_kernels.taylor.tpu.tiles import SCALE, append_row, monomials, monomials_vjp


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
    block: int,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
    """Returns the gradients of q, k, v and the incoming state."""
    scan = functools.partial(
        scan_blocks, context=context, value_dim=v.shape[2], block=block, interpret=interpret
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
    legs: Legs,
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
    d_denominator = -(d_numerator.astype(jnp.float32) * out).sum(axis=1, keepdims=True)

    states, state = write_keys(legs, state, k, v)
    d_earlier = _read_cotangent(legs, d_numerator, d_denominator)
    dq = monomials_vjp(q, matmul("fc,ci->fi", states, d_earlier, v.dtype), square_weight=0.5)
    return state, (dq, d_denominator)


def _key_step(
    legs: Legs,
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

    d_earlier = _read_cotangent(legs, d_numerator, d_denominator)
    added = dot("fi,ci->fc", monomials(q, square_weight=0.5), d_earlier)
    d_states, d_state = carry_state(legs.carry, d_state, added, reverse=True)

    scores = dot("dj,di->ji", k, q)
    weights = legs.within.fade(legs.within.mask(taylor(scores)))
    d_weights = legs.within.fade(dot("cj,ci->ji", v, d_numerator)) + d_denominator
    d_scores = legs.within.mask(d_weights * (1 + scores))
    dq = dot("dj,ji->di", k, d_scores) + dq_earlier
    dk = dot("di,ji->dj", q, d_scores)
    dv = dot("ci,ji->cj", d_numerator, weights)

    dk += monomials_vjp(k, dot("fc,cj->fj", d_states, written_values(legs, v)))
    dv += legs.write.weigh(dot("fc,fj->cj", d_states[..., : v.shape[1]], monomials(k)))
    return d_state, (dq * SCALE, dk, dv)


def _read_cotangent(legs: Legs, d_numerator: jax.Array, d_denominator: jax.Array) -> jax.Array:
    """The cotangent of what the queries read from the state."""
    return append_row(
        legs.read.weigh(d_numerator), legs.read.mask(d_denominator), d_numerator.dtype
    )
