"""Padding and document boundaries, reduced to one simple form.

Callers mark padding with segment id 0, anywhere in a row. `Rows` moves it to the end, so that
every kernel and mixer sees real tokens side by side, numbered by document.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.errors import UserError

PADDING = -1
"""The document number of a padding token."""


class Rows(NamedTuple):
    """A batch of rows, with each row's padding moved to its end.

    Attributes:
        documents: [batch, time]. 0 while the carried document continues, one more at each new
            document, and `PADDING` after the last real token.
        last_segment: [batch]. The segment id to carry into the next call.
        source: [batch, time]. The position that each moved token came from.
        target: [batch, time]. The position that each of the caller's tokens moved to.
    """

    documents: jax.Array
    last_segment: jax.Array
    source: jax.Array
    target: jax.Array

    def compact(self, x: jax.Array) -> jax.Array:
        """Moves the padding of `x` [batch, time, ...] to the end and zeroes it."""
        return self._zero_padding(_permute(x, self.source))

    def restore(self, x: jax.Array) -> jax.Array:
        """Undoes `compact`, leaving zeros at the caller's padding."""
        return _permute(self._zero_padding(x), self.target)

    def _zero_padding(self, x: jax.Array) -> jax.Array:
        real = jnp.expand_dims(self.documents != PADDING, range(2, x.ndim))
        return jnp.where(real, x, 0)


def arrange(segment_ids: jax.Array, carried_segment: jax.Array | None = None) -> Rows:
    """Plans the move for `segment_ids` [batch, time].

    `carried_segment` [batch] is the id of the last real token of earlier calls. Where it is 0,
    no id has been seen, and the first real token continues whatever came before.
    """
    batch, length = segment_ids.shape
    segment_ids = segment_ids.astype(jnp.int32)
    if carried_segment is None:
        carried_segment = jnp.zeros(batch, jnp.int32)
    real = segment_ids != 0
    real_so_far = jnp.cumsum(real, axis=1)
    count = real_so_far[:, -1:]
    time = jnp.broadcast_to(jnp.arange(length), (batch, length))
    target = jnp.where(real, real_so_far - 1, count + time - real_so_far)
    source = jnp.put_along_axis(time, target, time, axis=1, inplace=False)

    ids = jnp.concatenate([carried_segment[:, None], _permute(segment_ids, source)], axis=1)
    starts = (ids[:, 1:] != ids[:, :-1]) & (ids[:, :-1] != 0)
    documents = jnp.where(time < count, jnp.cumsum(starts, axis=1), PADDING)
    last_segment = jnp.take_along_axis(ids, count, axis=1)[:, 0]
    return Rows(documents.astype(jnp.int32), last_segment, source, target)


def positions(documents: jax.Array, carried: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's index in its document, and the length of the last document.

    `carried` [batch] is the number of tokens that document 0 already has.
    """
    time = jnp.arange(documents.shape[1])
    starts = documents > jnp.pad(documents[:, :-1], ((0, 0), (1, 0)))
    origin = jax.lax.cummax(jnp.where(starts, time, -carried[:, None]), axis=1)
    return time - origin, (documents != PADDING).sum(axis=1) - origin[:, -1]


def positions_in_place(
    segment_ids: jax.Array | None,
    length: int,
    carried: jax.Array,
    carried_segment: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """`positions` for tokens that stay where the caller has them, and the id to carry on."""
    if segment_ids is None:
        return carried[:, None] + jnp.arange(length), carried + length, carried_segment
    rows = arrange(segment_ids, carried_segment)
    position, total = positions(rows.documents, carried)
    return rows.restore(position), total, rows.last_segment


def flag_overflow(
    out: jax.Array, documents: jax.Array, position: jax.Array, capacity: int
) -> jax.Array:
    """Raises if a document outgrew a state of `capacity` tokens; under `jit`, gives NaN there."""
    overflowed = (documents != PADDING) & (position >= capacity)
    if not isinstance(overflowed, jax.core.Tracer) and overflowed.any():
        raise UserError(f"the document outgrew a state of {capacity} tokens; raise max_length")
    return jnp.where(jnp.expand_dims(overflowed, range(2, out.ndim)), jnp.nan, out)


def check_segment_ids(segment_ids: jax.Array, shape: tuple[int, ...]) -> None:
    """Raises unless `segment_ids` are integers of shape [batch, time]."""
    if segment_ids.shape != shape or jnp.issubdtype(segment_ids.dtype, jnp.inexact):
        raise UserError(
            f"segment_ids must be integers of shape {shape}, "
            f"not {segment_ids.dtype} of shape {segment_ids.shape}"
        )


def _permute(x: jax.Array, order: jax.Array) -> jax.Array:
    if x.shape[1] == 1:
        return x
    return jax.vmap(lambda row, i: row.at[i].get(mode="promise_in_bounds", unique_indices=True))(
        jnp.asarray(x), order
    )
