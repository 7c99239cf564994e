"""The gates of a chunk, for mixers whose recurrence is not that of an op."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from based_jax.nn.recurrence import Chunk
from pallas_kernels.core.segments import PADDING


class Gates(NamedTuple):
    """How much survives each way through a chunk: the decay, and 0 across documents.

    Attributes:
        within: [batch, heads, query, key].
        read: [batch, query, heads, 1]. From the memory to a query.
        write: [batch, key, heads, 1]. From a key to the next memory.
        keep: [batch, heads, 1, 1]. From one memory to the next.
    """

    within: jax.Array
    read: jax.Array
    write: jax.Array
    keep: jax.Array

    @classmethod
    def of(cls, chunk: Chunk, log_decay: jax.Array | None) -> "Gates":
        """`log_decay` [batch, chunk, heads] is what each token applies before it writes."""
        documents, entering, leaving = (x[..., None] for x in chunk)
        real = documents != PADDING
        steps = real * (jnp.float32(0) if log_decay is None else log_decay)
        total, visible = jnp.cumsum(steps, axis=1), jnp.tril(documents == documents.mT)[:, None]
        # Each span is summed alone. As a difference of totals, it would drown in the rounding of
        # any strong decay before it.
        up_to = jnp.tri(steps.shape[1], dtype=jnp.float32)
        between = jnp.matmul(steps.mT[:, :, None] * up_to, jnp.tril(up_to, -1), precision="highest")
        return cls(
            jnp.exp(jnp.where(visible, between, -jnp.inf)),
            ((documents == entering) * jnp.exp(total))[..., None],
            ((documents == leaving) * jnp.exp(between[:, :, -1].mT))[..., None],
            ((entering == leaving) * jnp.exp(total[:, -1:])).mT[..., None],
        )
