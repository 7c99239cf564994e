"""Sequence parallelism: the state with which each device starts its own stretch of time.

Call these inside `shard_map`, with time split over the mesh axis `axis`. Only summaries travel:
one Taylor state, or a few tokens, from each device.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import segments
from pallas_kernels.taylor.api import TaylorState
from pallas_kernels.taylor.features import Moments


def preceding_tokens(
    arrays: Sequence[jax.Array], segment_ids: jax.Array | None, reach: int, axis: str
) -> tuple[list[jax.Array], jax.Array]:
    """A short padded sequence that ends with the last `reach` real tokens before this stretch.

    Returns it for each of `arrays` [batch, time, ...], and its segment ids.
    """
    batch, length = arrays[0].shape[:2]
    ids = jnp.ones((batch, length), jnp.int32) if segment_ids is None else segment_ids
    reach = min(max(reach, 1), length)
    _, source, _ = segments.move_padding(ids)
    # A stretch with fewer real tokens than that sends them all, and some padding.
    first = jnp.maximum((ids != 0).sum(axis=1) - reach, 0)
    index = jnp.take_along_axis(source, first[:, None] + jnp.arange(reach), axis=1)

    def gather(x: jax.Array) -> jax.Array:
        return jax.lax.all_gather(
            jax.vmap(lambda row, i: row[i])(x, index), axis, axis=1, tiled=True
        )

    earlier = jnp.arange(jax.lax.axis_size(axis) * reach) < jax.lax.axis_index(axis) * reach
    return [gather(x) for x in arrays], gather(ids) * earlier


def preceding_taylor_state(
    own: TaylorState,
    segment_ids: jax.Array | None,
    length: int,
    log_decay: jax.Array | None,
    axis: str,
) -> TaylorState:
    """Joins the earlier stretches, given the state that this one leaves when it starts empty.

    (a₁, S₁) and then (a₂, S₂) is (a₁a₂, a₂S₁ + S₂), where a is the decay over a stretch's real
    tokens, or 0 if a document starts in it.
    """
    ids = jnp.ones((len(own.segment), length), jnp.int32) if segment_ids is None else segment_ids
    count = (ids != 0).sum(axis=1)
    unbroken = segments.arrange(ids).documents.max(axis=1) <= 0
    stretches = jax.lax.all_gather((own, count, unbroken), axis)

    def join(before: TaylorState, inputs: tuple) -> tuple[TaylorState, None]:
        device, (stretch, count, unbroken) = inputs
        counts = (device < jax.lax.axis_index(axis)) & (count > 0)
        continues = unbroken & ((before.segment == 0) | (before.segment == stretch.segment))
        keep, add = (~counts | continues)[:, None, None], counts[:, None, None]
        decay = (
            1 if log_decay is None else jnp.exp(log_decay[:, None] * (add * count[:, None, None]))
        )
        old, new = before.moments, stretch.moments
        moments = Moments(
            (keep * decay)[..., None] * old.numerator + add[..., None] * new.numerator,
            keep * old.denominator + add * new.denominator,
        )
        return TaylorState(moments, jnp.where(counts, stretch.segment, before.segment)), None

    devices = jnp.arange(jax.lax.axis_size(axis))
    return jax.lax.scan(join, jax.tree.map(jnp.zeros_like, own), (devices, stretches))[0]
