"""Window attention as it is defined: quadratic in length, for tests."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.window.ring import Ring


def unsupported(
    q: jax.Array, k: jax.Array, v: jax.Array, plain: bool, totals: bool = False
) -> str | None:
    """Takes everything. `plain` says that the call has neither state nor segment ids."""
    return None


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None,
    window: int | None,
    *,
    interpret: bool = False,
    totals: bool = False,
) -> Any:
    """The function that every window back end computes.

    Args:
        q: [batch, time, heads, dim].
        k, v: [batch, history + time, kv_heads, dim]. The queries belong to the last keys.
        documents: [batch, history + time], or None for one document. A query sees only keys
            with its own number, so it always sees itself. Equal numbers are side by side.
        window: the most keys that a query sees, or None for no limit.
        totals: also gives the log of each softmax's denominator, [batch, time, heads] in float32.
    """
    length, keys = q.shape[1], k.shape[1]
    distance = jnp.arange(keys - length, keys)[:, None] - jnp.arange(keys)
    visible = ((distance >= 0) & (distance < (window or keys)))[None]
    if documents is not None:
        visible &= documents[:, -length:, None] == documents[:, None, :]
    return _softmax_attention(q, k, v, visible, totals)


def decode(q: jax.Array, ring: Ring, *, interpret: bool = False, totals: bool = False) -> Any:
    """One query [batch, 1, heads, dim] against a ring that already holds its key."""
    visible = jnp.arange(ring.slots) < jnp.maximum(ring.length, 1)[:, None, None]
    return _softmax_attention(
        q, ring.keys.swapaxes(1, 2), ring.values.swapaxes(1, 2), visible, totals
    )


def _softmax_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, totals: bool
) -> Any:
    k, v = (x.astype(jnp.float32).repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bihd,bjhd->bhij", q, k, precision="highest") * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores, where=visible[:, None])
    out = jnp.einsum("bhij,bjhd->bihd", weights, v, precision="highest").astype(q.dtype)
    return (out, jax.nn.logsumexp(scores, axis=-1, where=visible[:, None]).mT) if totals else out
