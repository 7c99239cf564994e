"""Sequence parallelism for linear attention, inside `shard_map`: each device sends two matrices.

A stretch of tokens maps the memory S to A S + B. B is what it leaves when it starts from nothing.
A is its decay; under the delta rule, it is what becomes of the identity when all values are zero.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def attend_across(
    axis: str | tuple[str, ...],
    attend: Callable[..., tuple[jax.Array, jax.Array]],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    memory: jax.Array,
    gate: jax.Array,
    strength: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """`attend` on this device's stretch. Every device has the memories before and after all."""
    _, added = attend(q, k, v, jnp.zeros_like(memory), gate, strength)
    if strength is None:
        kept = jnp.exp(gate.sum(axis=1)).reshape(*memory.shape[:2], -1, 1)
    else:
        size = k.shape[-1]
        identity = jnp.broadcast_to(jnp.eye(size, dtype=jnp.float32), (*memory.shape[:3], size))
        _, kept = attend(
            q, k, jnp.zeros_like(v, shape=(*v.shape[:3], size)), identity, gate, strength
        )

    def join(memory: jax.Array, stretch: tuple) -> tuple[jax.Array, jax.Array]:
        kept, added = stretch
        old = kept * memory if strength is None else jnp.matmul(kept, memory, precision="highest")
        return old + added, memory

    stretches = jax.lax.all_gather((kept, added), axis)
    last, entering = jax.lax.scan(join, memory.astype(jnp.float32), stretches)
    return attend(q, k, v, entering[jax.lax.axis_index(axis)], gate, strength)[0], last
