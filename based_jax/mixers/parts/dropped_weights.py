"""Softmax attention with dropout on its weights. No kernel has that, so it is quadratic."""

import jax
import jax.numpy as jnp

from based_jax.nn.layers import dropout
from pallas_kernels.core import segments
from pallas_kernels.core.layout import repeat_heads
from pallas_kernels.core.precision import einsum_for


def attend_with_dropout(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None,
    window: int | None,
    rate: float,
    key: jax.Array,
) -> jax.Array:
    einsum, (_, length, heads, dim) = einsum_for(q.dtype), q.shape
    k, v = repeat_heads(k, heads), repeat_heads(v, heads)
    ids = segment_ids.ids if isinstance(segment_ids, segments.Arranged) else segment_ids
    real = jnp.ones((1, length), bool) if ids is None else ids != 0
    position, *_ = segments.positions_in_place(segment_ids, length, jnp.zeros(1, jnp.int32), None)
    distance = real.cumsum(axis=1)[..., None] - real.cumsum(axis=1)[:, None]
    reach = jnp.minimum(position[..., None] + 1, window or length)
    visible = jnp.tril(real[:, None] & (distance < reach))[:, None]
    scores = jnp.where(visible, einsum("bihd,bjhd->bhij", q, k) * dim**-0.5, -1e30)
    weights = dropout(jax.nn.softmax(scores), rate, key, 0)
    return einsum("bhij,bjhd->bihd", weights.astype(v.dtype), v).astype(v.dtype)
