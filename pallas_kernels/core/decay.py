"""Gates, documents and padding, reduced to one running sum of log decays in each chunk.

A document's first token forgets everything, and padding forgets nothing. So a kernel that takes a
gate needs to know of neither.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core.segments import PADDING, first_tokens

FORGET = -128.0
"""The lowest log decay that a kernel sees. Its exponential is exactly 0 in float32."""
GRID = 2.0**-8
"""Float32 sums up to 512 multiples of this, each at least `FORGET`, without rounding."""


def gate_documents(log_decay: jax.Array, documents: jax.Array | None) -> jax.Array:
    """`log_decay` [batch, time, ...] in float32, with the `Rows.documents` folded in."""
    log_decay = log_decay.astype(jnp.float32)
    forgets = log_decay < FORGET
    if documents is not None:
        others = range(2, log_decay.ndim)
        log_decay = jnp.where(jnp.expand_dims(documents == PADDING, others), 0, log_decay)
        forgets = (log_decay < FORGET) | jnp.expand_dims(first_tokens(documents), others)
    return jnp.where(forgets, FORGET, log_decay)


class Running(NamedTuple):
    """The log decay from a chunk's start up to and including each token, as coarse + fine.

    The decay between two tokens is a difference of these. In one float32 it would drown in the
    rounding of any strong decay before them. The coarse sums are exact, and the fine ones small,
    so subtract each part apart. All of the gradient flows through `fine`.
    """

    coarse: jax.Array
    fine: jax.Array

    @classmethod
    def of(cls, gated: jax.Array, axis: int) -> "Running":
        """Sums a result of `gate_documents` along `axis`, which runs over one chunk."""
        coarse = jax.lax.stop_gradient(jnp.round(gated / GRID) * GRID)
        return cls(jnp.cumsum(coarse, axis), jnp.cumsum(gated - coarse, axis))

    def since(self, earlier: "Running") -> jax.Array:
        """The log decay after `earlier`'s token, up to and including this one."""
        return (self.coarse - earlier.coarse) + (self.fine - earlier.fine)

    def total(self) -> jax.Array:
        return self.coarse + self.fine
