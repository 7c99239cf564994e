"""A base for mixers that need not know where padding was."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from based_jax.mixers.base import Mixer
from pallas_kernels.core import segments


class RecurrentState(NamedTuple):
    memory: Any
    segment: jax.Array


class RecurrentMixer(Mixer):
    """Moves each row's padding to its end, and numbers its documents, before `mix` sees it."""

    def empty_memory(self, batch_size: int, max_length: int | None) -> Any:
        raise NotImplementedError

    def mix(self, x: jax.Array, memory: Any, documents: jax.Array | None) -> tuple[jax.Array, Any]:
        """`documents` is `segments.Rows.documents`, or None if one unpadded document continues."""
        raise NotImplementedError

    def mix_alone(self, x: jax.Array, documents: jax.Array | None) -> jax.Array:
        """With no state to carry, which some mixers can do faster."""
        return self.mix(x, self.empty_memory(*x.shape[:2]), documents)[0]

    def init_state(self, batch_size: int, max_length: int | None = None) -> RecurrentState:
        memory = self.empty_memory(batch_size, max_length)
        return RecurrentState(memory, jnp.zeros(batch_size, jnp.int32))

    def __call__(
        self,
        x: jax.Array,
        state: RecurrentState | None = None,
        *,
        segment_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, RecurrentState | None]:
        rows = documents = None
        if segment_ids is not None:
            segments.check_segment_ids(segment_ids, x.shape[:2])
            rows = segments.arrange(segment_ids, None if state is None else state.segment)
            x, documents = rows.compact(x), rows.documents
        if state is None:
            y = self.mix_alone(x, documents)
        else:
            y, memory = self.mix(x, state.memory, documents)
            state = RecurrentState(memory, state.segment if rows is None else rows.last_segment)
        return y if rows is None else rows.restore(y), state


def numbered(documents: jax.Array | None, length: int) -> jax.Array:
    """`documents`, spelt out as one row if it is None."""
    return jnp.zeros((1, length), jnp.int32) if documents is None else documents
