"""Which keys count for which queries, and how much: documents, padding and decay.

A key reaches a query of its own chunk directly. It reaches a later one in three legs: it is
written to the state at the end of its chunk, carried over whole chunks, and read. Every leg has a
mask, which is all that the denominator sees, and a decay, which the numerator sees as well. No
decay spans a negative number of steps, so none can overflow.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.segments import PADDING
from pallas_kernels.taylor.tpu.tiles import LANES

CHUNK = LANES


class Boundaries(NamedTuple):
    """Documents and padding as each chunk sees them. All are int32 [batch, 1, time].

    Attributes:
        start: where in the chunk the token's document starts; negative if before it.
        write_steps: the real tokens after this one in the chunk; negative if this one is padding,
            or its document ends within the chunk.
        carry_steps: the real tokens in the chunk; negative if a document starts in it.
    """

    start: jax.Array
    write_steps: jax.Array
    carry_steps: jax.Array


class Context(NamedTuple):
    """The kernels' constant operands; `log_decay` is [heads, 1, CHUNK], equal along the lanes."""

    boundaries: Boundaries | None
    log_decay: jax.Array | None


def make_context(documents: jax.Array | None, log_decay: jax.Array | None) -> Context:
    """Prepares `documents` [batch, whole chunks] and `log_decay` [heads], outside the kernels."""
    if log_decay is not None:
        log_decay = jnp.broadcast_to(log_decay[:, None, None], (len(log_decay), 1, CHUNK))
    return Context(None if documents is None else _find_boundaries(documents), log_decay)


def _find_boundaries(documents: jax.Array) -> Boundaries:
    batch = len(documents)
    previous = jnp.pad(documents[:, :-1], ((0, 0), (1, 0)))
    # Padding starts nothing: it trails the last document.
    starts = (documents > previous).reshape(batch, -1, CHUNK)
    real = (documents != PADDING).reshape(batch, -1, CHUNK)
    position = jnp.arange(CHUNK, dtype=jnp.int32)
    start = lax.cummax(jnp.where(starts, position, -1), axis=2)
    last_start = start[..., -1:]
    count = real.sum(axis=2, keepdims=True, dtype=jnp.int32)
    write_steps = jnp.where(position >= last_start, count - 1 - position, -1)
    carry_steps = jnp.broadcast_to(jnp.where(last_start < 0, count, -1), start.shape)
    return Boundaries(*(x.reshape(batch, 1, -1) for x in (start, write_steps, carry_steps)))


class Leg(NamedTuple):
    """One leg from a key to a query. None stands for all true, or for all ones."""

    visible: jax.Array | None
    decay: jax.Array | None

    def mask(self, x: jax.Array) -> jax.Array:
        """Applies the leg to a term of the denominator."""
        return x if self.visible is None else jnp.where(self.visible, x, 0)

    def fade(self, x: jax.Array) -> jax.Array:
        """Applies the decay alone."""
        return x if self.decay is None else x * self.decay

    def weigh(self, x: jax.Array) -> jax.Array:
        """Applies the leg to a term of the numerator."""
        if self.decay is None and self.visible is None:
            return x
        return x * self.mask(jnp.float32(1) if self.decay is None else self.decay)


class Chunk(NamedTuple):
    """The legs of one chunk.

    Attributes:
        within: [keys, queries].
        write: [1, keys].
        carry: [1, the state's columns]; the denominator's column has no decay.
        read: [1, queries].
    """

    within: Leg
    write: Leg
    carry: Leg
    read: Leg


def make_chunk(context: Context, value_dim: int, columns: int) -> Chunk:
    """Builds the legs inside a kernel, from a `context` whose arrays are cut to [1, CHUNK]."""
    boundaries, log_decay = context
    key, query = (lax.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), axis) for axis in (0, 1))
    position = lax.broadcasted_iota(jnp.int32, (1, CHUNK), 1)
    visible = key <= query
    if boundaries is None:
        write_steps, carry_steps = CHUNK - 1 - position, jnp.full((1, CHUNK), CHUNK, jnp.int32)
        written = carried = reads = None
    else:
        start, write_steps, carry_steps = boundaries
        visible &= key >= start
        written, carried, reads = write_steps >= 0, carry_steps[:, :columns] >= 0, start < 0

    def decay(steps: jax.Array) -> jax.Array | None:
        if log_decay is None:
            return None
        return jnp.exp(jnp.maximum(steps, 0).astype(jnp.float32) * log_decay[:, : steps.shape[1]])

    return Chunk(
        within=Leg(visible, decay(query - key)),
        write=Leg(written, decay(write_steps)),
        carry=Leg(carried, decay(jnp.where(position < value_dim, carry_steps, 0)[:, :columns])),
        read=Leg(reads, decay(position + 1)),
    )
