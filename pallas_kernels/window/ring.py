"""The ring buffer of keys and values: a document's token p lives in slot p % slots."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core.segments import PADDING

EMPTY = PADDING - 1
"""The document number of a slot that holds no key. No query has it."""


class Ring(NamedTuple):
    """The newest keys and values of the current document.

    Attributes:
        keys, values: [batch, kv_heads, slots, dim]. Slots from `length` on hold nothing of use.
        length: [batch]. The number of real tokens in the document so far.
    """

    keys: jax.Array
    values: jax.Array
    length: jax.Array

    @property
    def slots(self) -> int:
        return self.keys.shape[2]

    def prepend_to(
        self, k: jax.Array, v: jax.Array, documents: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Puts the slots, oldest first, before new keys, values and their documents."""
        position = self.length[:, None] + jnp.arange(-self.slots, 0)
        held = position >= 0

        def join(stored: jax.Array, new: jax.Array) -> jax.Array:
            old = _take(stored.swapaxes(1, 2), position % self.slots, held)
            return jnp.concatenate([old.astype(new.dtype), new], axis=1)

        documents = jnp.concatenate([jnp.where(held, 0, EMPTY), documents], axis=1)
        return join(self.keys, k), join(self.values, v), documents

    def leaving(self, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each new token, the key and the value that lie `slots` places before it."""
        length = k.shape[1]
        slot = (self.length[:, None] + jnp.arange(min(length, self.slots))) % self.slots

        def delayed(stored: jax.Array, new: jax.Array) -> jax.Array:
            old = jnp.take_along_axis(stored, slot[:, None, :, None], axis=2).swapaxes(1, 2)
            return jnp.concatenate([old.astype(new.dtype), new], axis=1)[:, :length]

        return delayed(self.keys, k), delayed(self.values, v)

    def refill(self, k: jax.Array, v: jax.Array, end: jax.Array, length: jax.Array) -> "Ring":
        """Keeps the tail of the document of `length` tokens that stops before index `end`."""
        age = (length[:, None] - 1 - jnp.arange(self.slots)) % self.slots
        keys, values = (
            _take(x, end[:, None] - 1 - age, age < length[:, None]).swapaxes(1, 2) for x in (k, v)
        )
        return Ring(keys.astype(self.keys.dtype), values.astype(self.values.dtype), length)

    def push(self, k: jax.Array, v: jax.Array, documents: jax.Array) -> "Ring":
        """Writes one token [batch, 1, kv_heads, dim] in place."""
        real = documents[:, 0] != PADDING
        position = jnp.where(documents[:, 0] > 0, 0, self.length)
        slot = jnp.where(real, position % self.slots, self.slots)  # Out of range: dropped.
        rows = jnp.arange(len(slot))
        keys, values = (
            stored.at[rows, :, slot].set(new[:, 0].astype(stored.dtype), mode="drop")
            for stored, new in ((self.keys, k), (self.values, v))
        )
        return Ring(keys, values, position + real)


def _take(x: jax.Array, index: jax.Array, wanted: jax.Array) -> jax.Array:
    taken = jax.vmap(lambda row, i: row.at[i].get(mode="promise_in_bounds"))(x, index)
    return jnp.where(wanted[..., None, None], taken, 0)
