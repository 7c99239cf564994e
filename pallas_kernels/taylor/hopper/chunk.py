"""Who sees whom in one chunk, and how faintly: causality, documents and decay.

All three follow from one number per token, its place: the position in the chunk, plus a gap for
each document begun in the chunk so far. The incoming sums sit at place -1, and the outgoing ones
at the last real token. One place sees another if it is 0 to `CHUNK` steps later.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core.segments import PADDING
from pallas_kernels.taylor.hopper import tiles
from pallas_kernels.taylor.hopper.tiles import CHUNK, ROWS, Ref

DOCUMENT_GAP = 2 * CHUNK


class Weights(NamedTuple):
    """A factor for each of the two sums: a vector of tokens along `ROWS`, or a scalar."""

    numerator: jax.Array
    denominator: jax.Array

    def times(self, other: "Weights") -> "Weights":
        return Weights(self.numerator * other.numerator, self.denominator * other.denominator)


def place_tokens(documents: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The places of `documents` [batch, time], in whole chunks, and each row's real length.

    Padding joins the last document. It lies after every real query and after the outgoing sums,
    so neither sees it.
    """
    batch, length = documents.shape
    documents = jnp.pad(documents, ((0, 0), (0, -length % CHUNK)), constant_values=PADDING)
    real = documents != PADDING
    last = documents.max(axis=1, keepdims=True, initial=0)
    chunks = jnp.where(real, documents, last).reshape(batch, -1, CHUNK)
    carried = jnp.pad(chunks[:, :-1, -1:], ((0, 0), (1, 0), (0, 0)))
    places = jnp.arange(CHUNK) + DOCUMENT_GAP * (chunks - carried)
    return places.reshape(batch, -1).astype(jnp.float32), real.sum(axis=1, dtype=jnp.int32)


class Chunk(NamedTuple):
    """The masks and decays of one chunk. What is None leaves no instructions behind.

    Attributes:
        places: float32 [CHUNK] in shared memory, even when they are just 0, 1, 2, … From an iota
            the compiler lifts whole matrices of masks out of the loop, and spills registers.
        padding: how many tokens at the end are not real. None means one unpadded document.
        log2_decay: the head's rate.
    """

    places: Ref
    padding: jax.Array | None
    log2_decay: jax.Array | None

    def masked(self, pairs: jax.Array, query_axis: int) -> jax.Array:
        """Zeroes `pairs` [CHUNK, CHUNK] where the query does not see the key."""
        steps = self._steps_between_pairs(query_axis)
        return jnp.where(steps >= 0 if self.padding is None else _in_sight(steps), pairs, 0.0)

    def decayed(self, pairs: jax.Array, query_axis: int) -> jax.Array:
        """Fades `pairs` [CHUNK, CHUNK] with the distance from key to query."""
        return pairs * self._decay(self._steps_between_pairs(query_axis))

    def reads(self) -> Weights:
        """How much of the incoming sums each query sees."""
        return self._weights(tiles.load_vector(self.places, ROWS) + 1)

    def writes(self) -> Weights:
        """How much of each key is left in the outgoing sums."""
        return self._weights(self._end() - tiles.load_vector(self.places, ROWS))

    def keeps(self) -> Weights:
        """How much of the incoming sums is left in the outgoing ones."""
        return self._weights(self._end() + 1)

    def _end(self) -> jax.Array:
        last = self.places[CHUNK - 1]
        return last if self.padding is None else last - self.padding.astype(jnp.float32)

    def _steps_between_pairs(self, query_axis: int) -> jax.Array:
        queries, keys = (
            tiles.spread(tiles.load_vector(self.places, axis), axis)
            for axis in (query_axis, 1 - query_axis)
        )
        return queries - keys

    def _weights(self, steps: jax.Array) -> Weights:
        share = jnp.float32(1) if self.padding is None else jnp.where(_in_sight(steps), 1.0, 0.0)
        return Weights(share * self._decay(steps), share)

    def _decay(self, steps: jax.Array) -> jax.Array:
        if self.log2_decay is None:
            return jnp.float32(1)
        # Negative steps are masked, but must not overflow first.
        return jnp.exp2(jnp.abs(steps) * self.log2_decay)


def _in_sight(steps: jax.Array) -> jax.Array:
    return (steps >= 0) & (steps <= CHUNK)
