"""Which keys count for which queries, and how much: documents, padding and decay.

A key reaches a query of its own chunk directly. It reaches a later one in three legs: it is
written to the state at the end of its chunk, carried over whole chunks, and read. Every leg has a
mask, which is all that the denominator sees, and a decay, which the numerator sees as well. No
decay spans a negative number of steps, so none can overflow. A forget gate weighs both sums, so it
is a part of the mask.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.decay import Running
from pallas_kernels.core.segments import PADDING, first_tokens
from pallas_kernels.core.tpu_tiles import CHUNK, PACKED_ROWS
from pallas_kernels.taylor.forgetting import Decays
from pallas_kernels.taylor.tpu.tiles import as_column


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
    """The kernels' constant operands.

    Attributes:
        log_decay: [heads, 1, CHUNK], equal along the lanes.
        gate: its arrays are [batch, heads, 1, time].
    """

    boundaries: Boundaries | None
    log_decay: jax.Array | None
    gate: Decays | None


def make_context(
    documents: jax.Array | None, log_decay: jax.Array | None, gate: jax.Array | None
) -> Context:
    """Prepares `documents` [batch, time], `log_decay` [heads] and `gate` [batch, heads, 1, time].

    This runs outside the kernels, on a whole number of chunks.
    """
    if log_decay is not None:
        log_decay = jnp.broadcast_to(log_decay[:, None, None], (len(log_decay), 1, CHUNK))
    boundaries = None if documents is None else _find_boundaries(documents)
    return Context(boundaries, log_decay, None if gate is None else _find_decays(gate))


def _find_decays(gate: jax.Array) -> Decays:
    chunks = lax.stop_gradient(gate).reshape(*gate.shape[:2], -1, CHUNK)
    return jax.tree.map(
        lambda x: jnp.broadcast_to(x, chunks.shape).reshape(gate.shape), Decays.of(chunks)
    )


def _find_boundaries(documents: jax.Array) -> Boundaries:
    batch = len(documents)
    # Padding starts nothing: it trails the last document.
    starts = first_tokens(documents).reshape(batch, -1, CHUNK)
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
    gate: jax.Array | None

    def mask(self, x: jax.Array) -> jax.Array:
        """Applies the leg to a term of the denominator."""
        x = x if self.gate is None else x * self.gate
        return x if self.visible is None else jnp.where(self.visible, x, 0)

    def fade(self, x: jax.Array) -> jax.Array:
        """Applies the decay alone."""
        return x if self.decay is None else x * self.decay

    def weigh(self, x: jax.Array) -> jax.Array:
        """Applies the leg to a term of the numerator."""
        if all(part is None for part in self):
            return x
        return x * self.mask(jnp.float32(1) if self.decay is None else self.decay)


class Legs(NamedTuple):
    """The legs of a block of chunks. Their arrays broadcast to these shapes.

    Attributes:
        within: [chunks, keys, queries].
        write: [chunks, 1, keys].
        carry: [chunks, 1, the state's columns]; the denominator's column has no decay.
        read: [chunks, 1, queries].
    """

    within: Leg
    write: Leg
    carry: Leg
    read: Leg


def make_legs(context: Context, value_dim: int) -> Legs:
    """Builds the legs inside a kernel, from a `context` cut into [chunks, 1, CHUNK]."""
    boundaries, log_decay, gate = context
    columns = value_dim + PACKED_ROWS
    key, query = (lax.broadcasted_iota(jnp.int32, (1, CHUNK, CHUNK), axis) for axis in (1, 2))
    position = lax.broadcasted_iota(jnp.int32, (1, 1, CHUNK), 2)
    visible = key <= query
    if boundaries is None:
        write_steps, carry_steps = CHUNK - 1 - position, jnp.full_like(position, CHUNK)
        written = carried = reading = None
    else:
        start, write_steps, carry_steps = boundaries
        visible &= key >= start
        written, carried, reading = write_steps >= 0, carry_steps[..., :columns] >= 0, start < 0

    def decay(steps: jax.Array, width: int = CHUNK) -> jax.Array | None:
        if log_decay is None:
            return None
        return jnp.exp(jnp.maximum(steps, 0).astype(jnp.float32) * log_decay)[..., :width]

    within = write = keep = read = None
    if gate is not None:
        between = gate.running.since(Running(*map(as_column, gate.running)))
        within = jnp.exp(jnp.where(key < query, between, 0))
        write, keep, read = gate.write, gate.keep[..., :columns], gate.read

    return Legs(
        within=Leg(visible, decay(query - key), within),
        write=Leg(written, decay(write_steps), write),
        carry=Leg(carried, decay(jnp.where(position < value_dim, carry_steps, 0), columns), keep),
        read=Leg(reading, decay(position + 1), read),
    )


def carry_state(
    carry: Leg, state: jax.Array, added: jax.Array, *, reverse: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Takes `state` through a block's chunks, each of which fades it and adds to it.

    Returns the state that enters each chunk, and the one that leaves the block.
    """
    order = range(len(added))
    entering = {}
    for n in reversed(order) if reverse else order:
        entering[n] = state
        # A leg that is the same in every chunk is held once.
        leg = Leg(*(None if x is None else x[n % len(x)] for x in carry))
        state = leg.weigh(state) + added[n]
    return jnp.stack([entering[n] for n in order]), state
