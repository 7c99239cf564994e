"""Sequence parallelism, inside `shard_map`: the tokens just before each device's stretch."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.core import segments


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
