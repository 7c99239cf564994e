"""Who sees whom in one chunk, and how faintly: causality, documents and decay."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.segments import PADDING
from pallas_kernels.taylor.hopper import tiles
from pallas_kernels.taylor.hopper.tiles import CHUNK, Ref


class Weights(NamedTuple):
    """A factor for each of the two sums: a vector over tokens, or a scalar."""

    numerator: jax.Array
    denominator: jax.Array

    def times(self, other: "Weights") -> "Weights":
        return Weights(self.numerator * other.numerator, self.denominator * other.denominator)


def number_by_chunk(documents: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Renumbers `documents` [batch, time] so that 0 continues the chunk before.

    Returns the numbers, in whole chunks, and each row's count of real tokens. Padding joins the
    last document: causality hides it from real queries, and the count keeps it out of the sums.
    """
    batch, length = documents.shape
    documents = jnp.pad(documents, ((0, 0), (0, -length % CHUNK)), constant_values=PADDING)
    real = documents != PADDING
    last = documents.max(axis=1, keepdims=True, initial=0)
    chunks = jnp.where(real, documents, last).reshape(batch, -1, CHUNK)
    carried = jnp.pad(chunks[:, :-1, -1:], ((0, 0), (1, 0), (0, 0)))
    return (chunks - carried).reshape(batch, -1), real.sum(axis=1, dtype=jnp.int32)


class Chunk(NamedTuple):
    """The masks and decays of one chunk. What is None leaves no instructions behind.

    Attributes:
        positions: 0 … CHUNK - 1, as floats in shared memory. Given an iota instead, the compiler
            lifts whole matrices of masks and decays out of the loop, and spills registers.
        documents: [CHUNK] in shared memory, from `number_by_chunk`.
        count: the number of real tokens, as a float.
        log2_decay: the head's rate.
    """

    positions: Ref
    documents: Ref | None
    count: jax.Array
    log2_decay: jax.Array | None

    def masked(self, pairs: jax.Array, query_axis: int) -> jax.Array:
        """Zeroes `pairs` [CHUNK, CHUNK] where the query does not see the key."""
        visible = jnp.greater_equal(*_by_query_and_key(self.positions, query_axis))
        if self.documents is not None:
            visible &= jnp.equal(*_by_query_and_key(self.documents, query_axis))
        return jnp.where(visible, pairs, 0.0)

    def decayed(self, pairs: jax.Array, query_axis: int) -> jax.Array:
        """Fades `pairs` [CHUNK, CHUNK] with the distance from key to query."""
        return pairs * self._decay(jnp.subtract(*_by_query_and_key(self.positions, query_axis)))

    def reads(self, axis: int) -> Weights:
        """How much of the incoming sums each query sees."""
        steps = tiles.load_vector(self.positions, axis) + 1
        if self.documents is None:
            return self._weights(steps)
        return self._weights(steps, tiles.load_vector(self.documents, axis) == 0)

    def writes(self, axis: int) -> Weights:
        """How much of each key is left in the outgoing sums."""
        steps = self.count - 1 - tiles.load_vector(self.positions, axis)
        if self.documents is None:
            return self._weights(steps)
        current = tiles.load_vector(self.documents, axis) == self.documents[CHUNK - 1]
        return self._weights(steps, current & (steps >= 0))

    def keeps(self) -> Weights:
        """How much of the incoming sums is left in the outgoing ones."""
        if self.documents is None:
            return self._weights(self.count)
        return self._weights(self.count, self.documents[CHUNK - 1] == 0)

    def _weights(self, steps: jax.Array, present: jax.Array | None = None) -> Weights:
        share = jnp.float32(1) if present is None else jnp.where(present, 1.0, 0.0)
        return Weights(share * self._decay(steps), share)

    def _decay(self, steps: jax.Array) -> jax.Array:
        if self.log2_decay is None:
            return jnp.float32(1)
        # Negative steps are masked later, but must not overflow first.
        return jnp.exp2(jnp.abs(steps) * self.log2_decay)


def _by_query_and_key(tokens: Ref, query_axis: int) -> list[jax.Array]:
    """For every pair, the query's entry of `tokens` and the key's."""
    axes = query_axis, 1 - query_axis
    return [tiles.spread(tiles.load_vector(tokens, axis), axis) for axis in axes]
