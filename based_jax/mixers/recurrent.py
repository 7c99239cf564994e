"""A base for mixers that need not know where padding was."""

from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from based_jax.mixers.base import Mixer
from based_jax.nn import kinds
from based_jax.nn.explicit import on_any_mesh
from based_jax.nn.softmax import without_caches
from pallas_kernels.core import segments
from pallas_kernels.errors import UserError

Memory = TypeVar("Memory")


class RecurrentState(NamedTuple):
    memory: Any
    segment: jax.Array


class RecurrentMixer(Mixer[RecurrentState], Generic[Memory]):
    """A mixer that gives `make_layers`, `empty_memory` and `mix`, and has the rest done for it.

    It moves each row's padding to its end and numbers its documents before `mix` sees it, carries
    the segment id between calls, and runs under any mesh.
    """

    def empty_memory(self, batch_size: int, max_length: int | None) -> Memory:
        """What is remembered before any token: a pytree of arrays that lead with the batch."""
        raise NotImplementedError

    def mix(
        self, x: jax.Array, memory: Memory, documents: jax.Array | None
    ) -> tuple[jax.Array, Memory]:
        """The output for `x` [batch, time, width], and the memory after its last real token.

        Hand `documents` on to the parts of `based_jax.nn`. It is None if one unpadded document
        continues. Otherwise it is [batch, time]: 0 while the memory's document continues, one more
        at each new document, and -1 at the padding, which comes last and where `x` is zero.
        """
        raise NotImplementedError

    def mix_alone(self, x: jax.Array, documents: jax.Array | None) -> jax.Array:
        """With no state to carry, which some mixers can do faster."""
        return self._mixed(x, without_caches(self.empty_memory(*x.shape[:2])), documents)[0]

    def _mixed(
        self, x: jax.Array, memory: Memory, documents: jax.Array | None
    ) -> tuple[jax.Array, Memory]:
        result = self.mix(x, memory, documents)
        if isinstance(result, jax.Array):  # It would be unpacked along its batch.
            raise UserError(f"{type(self).__name__}.mix must return `output, memory`")
        return result

    def init_state(self, batch_size: int, max_length: int | None = None) -> RecurrentState:
        memory = self.empty_memory(batch_size, max_length)
        return RecurrentState(memory, jnp.zeros(batch_size, jnp.int32))

    @on_any_mesh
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
            y, memory = self._mixed(x, state.memory, documents)
            state = RecurrentState(memory, state.segment if rows is None else rows.last_segment)
        return y if rows is None else rows.restore(y), state


def run_mixer(
    mixer: Any, x: jax.Array, state: Any, segment_ids: Any, key: jax.Array | None
) -> tuple[jax.Array, Any]:
    """Calls it with what it takes. A user's own `__call__` is promised plain ids."""
    takes_arranged = kinds.is_ours(type(mixer)) or type(mixer).__call__ is RecurrentMixer.__call__
    if isinstance(segment_ids, segments.Arranged) and not takes_arranged:
        segment_ids = segment_ids.ids
    keywords = {"key": key} if key is not None and mixer.takes_key else {}
    return mixer(x, state=state, segment_ids=segment_ids, **keywords)
