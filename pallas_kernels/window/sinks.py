"""A document's first keys, which join the window's softmax after they have left it.

They are few, so plain XLA scores them, and any back end that gives its denominator serves.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core import segments
from pallas_kernels.core.precision import einsum_for
from pallas_kernels.window.xla_tiled import MASKED


class Sinks(NamedTuple):
    """The current document's first keys and values so far, [batch, kv_heads, sinks, dim]."""

    keys: jax.Array
    values: jax.Array


def with_sinks(
    out: jax.Array,
    log_total: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None,
    seen: jax.Array | None,
    held: Sinks | None,
    count: int,
    window: int,
) -> tuple[jax.Array, jax.Array, Sinks | None]:
    """Widens a window's `out` and `log_total`. `seen` [batch] tokens came before these."""
    batch, length, heads, dim = q.shape
    numbers = jnp.zeros((batch, length), jnp.int32) if documents is None else documents
    position, last = segments.positions(
        numbers, jnp.zeros(batch, jnp.int32) if seen is None else seen
    )
    start = jnp.arange(length) - position
    pairs = list(zip((k, v), held or (None, None), strict=True))
    # With one document, every query has the same sinks.
    keys, values = (
        _first(*pair, start[:, :1] if documents is None else start, count) for pair in pairs
    )

    einsum, grouped = einsum_for(q.dtype), q.reshape(batch, length, k.shape[2], -1, dim)
    scores = einsum("bthgd,btshd->bthgs", grouped, keys).reshape(batch, length, heads, count)
    departed = jnp.arange(count) <= position[..., None, None] - window
    scores = jnp.concatenate(
        [jnp.where(departed, scores * dim**-0.5, MASKED), log_total[..., None]], -1
    )
    shares = jax.nn.softmax(scores)
    weights = shares[..., :-1].reshape(*grouped.shape[:-1], count).astype(v.dtype)
    out = shares[..., -1:] * out + einsum("bthgs,btshd->bthgd", weights, values).reshape(out.shape)
    if held is not None:
        origin, filled = start[:, -1:], (jnp.arange(count) < last[:, None])[:, None, :, None]
        newest = (_first(*pair, origin, count)[:, 0].swapaxes(1, 2) for pair in pairs)
        held = Sinks(*(jnp.where(filled, x, 0).astype(held.keys.dtype) for x in newest))
    return out.astype(q.dtype), jax.nn.logsumexp(scores, axis=-1), held


def _first(new: jax.Array, held: jax.Array | None, start: jax.Array, count: int) -> jax.Array:
    """The `count` tokens from each `start` [batch, n] on. Those before this call are `held`."""
    index = start[..., None] + jnp.arange(count)
    taken = jax.vmap(lambda row, i: row[jnp.clip(i, 0, len(row) - 1)])(new, index)
    if held is None:
        return taken
    return jnp.where(
        index[..., None, None] < 0, held.swapaxes(1, 2)[:, None].astype(new.dtype), taken
    )
