"""Linear attention as it is defined: a token at a time, for tests."""

import functools

import jax
import jax.numpy as jnp


def unsupported(q: jax.Array, v: jax.Array, channel_gates: bool) -> str | None:
    """Takes every shape, type and rule."""
    return None


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    memory: jax.Array,
    gate: jax.Array,
    strength: jax.Array | None,
    *,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The function that every back end computes.

    Args:
        q, k: [batch, time, heads, key_dim], zero at padding.
        v: [batch, time, heads, value_dim], of the same type.
        memory: [batch, heads, key_dim, value_dim], in float32.
        gate: [batch, time, heads] or [batch, time, heads, key_dim], from `gate_documents`.
        strength: [batch, time, heads] in float32, or None without the delta rule.

    Returns:
        The output, in `v`'s type, and the new memory.
    """
    tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), (q, k, v, gate, strength))
    memory, out = jax.lax.scan(lambda memory, token: advance(memory, *token), memory, tokens)
    return out.swapaxes(0, 1), memory


def advance(
    memory: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    gate: jax.Array,
    strength: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """The memory after one token, and that token's output."""
    q, k = (x.astype(jnp.float32) for x in (q, k))
    # As a product, since on a CPU a multiplication and a sum take four times as long.
    read = functools.partial(jnp.einsum, "bhk,bhkv->bhv", precision="highest")
    memory *= jnp.exp(gate).reshape(*gate.shape[:2], -1, 1)
    written = v.astype(jnp.float32)
    if strength is not None:
        written = strength[..., None] * (written - read(k, memory))
    memory += k[..., None] * written[:, :, None]
    return memory, read(q, memory).astype(v.dtype)
