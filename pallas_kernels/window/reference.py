"""Window attention as it is defined: quadratic in length, for tests."""

import jax
import jax.numpy as jnp

from pallas_kernels.window.ring import Ring


def unsupported(q: jax.Array, k: jax.Array, v: jax.Array, plain: bool) -> str | None:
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
) -> jax.Array:
    """The function that every window back end computes.

    Args:
        q: [batch, time, heads, dim].
        k, v: [batch, history + time, kv_heads, dim]. The queries belong to the last keys.
        documents: [batch, history + time], or None for one document. A query sees only keys
            with its own number, so it always sees itself. Equal numbers are side by side.
        window: the most keys that a query sees, or None for no limit.
    """
    length, keys = q.shape[1], k.shape[1]
    distance = jnp.arange(keys - length, keys)[:, None] - jnp.arange(keys)
    visible = ((distance >= 0) & (distance < (window or keys)))[None]
    if documents is not None:
        visible &= documents[:, -length:, None] == documents[:, None, :]
    return _softmax_attention(q, k, v, visible)


def decode(q: jax.Array, ring: Ring, *, interpret: bool = False) -> jax.Array:
    """One query [batch, 1, heads, dim] against a ring that already holds its key."""
    visible = jnp.arange(ring.slots) < jnp.maximum(ring.length, 1)[:, None, None]
    return _softmax_attention(q, ring.keys.swapaxes(1, 2), ring.values.swapaxes(1, 2), visible)


def _softmax_attention(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    k, v = (x.astype(jnp.float32).repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bihd,bjhd->bhij", q, k, precision="highest") * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores, where=visible[:, None])
    return jnp.einsum("bhij,bjhd->bihd", weights, v, precision="highest").astype(q.dtype)
