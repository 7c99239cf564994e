"""What each stretch keeps of the moments that enter it. See `core/stretches.py`."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core.segments import PADDING
from pallas_kernels.core.stretches import decay_over
from pallas_kernels.taylor.features import Moments


def kept_by_stretches(
    edges: np.ndarray,
    length: int,
    documents: jax.Array | None,
    log_decay: jax.Array | None,
    gate: jax.Array | None = None,
) -> Moments:
    """A factor for each sum, which broadcasts to [batch, heads, stretches]."""
    if gate is not None:  # It has the documents folded in.
        kept = decay_over(jax.lax.stop_gradient(gate), edges)
        return Moments(kept, kept)
    if documents is None:
        documents = jnp.zeros((1, length), jnp.int32)
    real = jnp.minimum(edges, (documents != PADDING).sum(axis=1, keepdims=True))
    held = jnp.take_along_axis(jnp.pad(documents, ((0, 0), (1, 0))), real, axis=1)
    kept = (jnp.diff(held) == 0).astype(jnp.float32)[:, None]
    if log_decay is None:
        return Moments(kept, kept)
    return Moments(kept * jnp.exp(log_decay[:, None] * jnp.diff(real)[:, None]), kept)
