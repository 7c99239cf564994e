"""Learned absolute positions, counted in real tokens from the start of each document."""

import jax
import jax.numpy as jnp
from flax import nnx

from based_jax.nn.layers import normal, parameter
from pallas_kernels.core import segments
from pallas_kernels.errors import UserError

Counters = tuple[jax.Array, jax.Array | None]
"""The current document's length so far, and its segment id."""


class LearnedPositions(nnx.Module):
    def __init__(self, count: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.table = parameter(normal(rngs, (count, width)), (None, "embed"), decayed=False)

    def init_state(self, batch_size: int) -> Counters:
        return jnp.zeros(batch_size, jnp.int32), jnp.zeros(batch_size, jnp.int32)

    def __call__(
        self, h: jax.Array, state: Counters | None, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, Counters | None]:
        """A position past the table raises where that is certain, and otherwise gives NaN."""
        count, length = len(self.table[...]), h.shape[1]
        carried = state or (jnp.zeros(1, jnp.int32), None)
        position, total, segment = segments.positions_in_place(segment_ids, length, *carried)
        concrete = not isinstance(position, jax.core.Tracer)
        if (segment_ids is None and length > count) or (concrete and position.max() >= count):
            raise UserError(f"a document is over {count} tokens; raise model.learned_positions")
        h += jnp.take(self.table[...], position, axis=0, fill_value=jnp.nan)
        return h, state and (total, segment)
