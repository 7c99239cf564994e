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
            Both are None if the padding was already at the end.
    """

    documents: jax.Array
    last_segment: jax.Array
    source: jax.Array | None
    target: jax.Array | None

    def compact(self, x: jax.Array) -> jax.Array:
        """Moves the padding of `x` [batch, time, ...] to the end and zeroes it."""
        return zero_padding(permute(x, self.source), self.documents)

    def restore(self, x: jax.Array) -> jax.Array:
        """Undoes `compact`, leaving zeros at the caller's padding."""
        return permute(zero_padding(x, self.documents), self.target)


def zero_padding(x: jax.Array, documents: jax.Array | None) -> jax.Array:
    """`x` [batch, time, ...], with zeros where `Rows.documents` has padding."""
    if documents is None:
        return x
    return jnp.where(jnp.expand_dims(documents != PADDING, range(2, x.ndim)), x, 0)


class Arranged(NamedTuple):
    """Segment ids whose padding is already at the end, with their documents numbered from 0.

    A model arranges its tokens once, and gives its layers this in place of the ids. Whatever hands
    its ids on to `arrange` takes it, and then moves nothing.
    """

    ids: jax.Array
    documents: jax.Array

    def after(self, carried: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The documents and last id, when these tokens follow one with the id `carried`."""
        real = self.documents != PADDING
        carried = jnp.zeros(len(real), jnp.int32) if carried is None else carried
        starts_afresh = (carried != 0) & (self.ids[:, 0] != carried)
        ids = jnp.concatenate([carried[:, None], self.ids], axis=1)
        last = jnp.take_along_axis(ids, real.sum(axis=1, keepdims=True), axis=1)[:, 0]
        return self.documents + (real & starts_afresh[:, None]), last


def arrange(segment_ids: jax.Array | Arranged, carried_segment: jax.Array | None = None) -> Rows:
    """Plans the move for `segment_ids` [batch, time].

    `carried_segment` [batch] is the id of the last real token of earlier calls. Where it is 0,
    no id has been seen, and the first real token continues whatever came before.
    """
    if isinstance(segment_ids, Arranged):
        return Rows(*segment_ids.after(carried_segment), None, None)
    arranged, source, target = move_padding(segment_ids)
    return Rows(*arranged.after(carried_segment), source, target)


def move_padding(segment_ids: jax.Array) -> tuple[Arranged, jax.Array, jax.Array]:
    """The ids with their padding at the end, and the `source` and `target` of `Rows`."""
    real = segment_ids != 0
    real_so_far = jnp.cumsum(real, axis=1)
    count = real_so_far[:, -1:]
    time = jnp.broadcast_to(jnp.arange(real.shape[1]), real.shape)
    target = jnp.where(real, real_so_far - 1, count + time - real_so_far)
    source = jnp.put_along_axis(time, target, time, axis=1, inplace=False)

    ids = permute(segment_ids.astype(jnp.int32), source)
    starts = (ids != jnp.roll(ids, 1, axis=1)) & (time > 0)
    documents = jnp.where(time < count, jnp.cumsum(starts, axis=1), PADDING)
    return Arranged(ids, documents.astype(jnp.int32)), source, target


def first_tokens(documents: jax.Array) -> jax.Array:
    """Where a new document starts in `Rows.documents`. Padding starts none."""
    return documents > jnp.pad(documents[:, :-1], ((0, 0), (1, 0)))


def document_edges(documents: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each key, the index of the first key of its document, and of the one after the last."""
    keys = documents.shape[1]
    index = jnp.arange(keys, dtype=jnp.int32)
    changes = documents[:, 1:] != documents[:, :-1]
    starts = jnp.where(jnp.pad(changes, ((0, 0), (1, 0))), index, 0)
    ends = jnp.where(jnp.pad(changes, ((0, 0), (0, 1))), index + 1, keys)
    return jax.lax.cummax(starts, axis=1), jax.lax.cummin(ends, axis=1, reverse=True)


def positions(documents: jax.Array, carried: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's index in its document, and the length of the last document.

    `carried` [batch] is the number of tokens that document 0 already has.
    """
    time = jnp.arange(documents.shape[1], dtype=jnp.int32)
    starts = first_tokens(documents)
    origin = jax.lax.cummax(jnp.where(starts, time, -carried[:, None]), axis=1)
    return time - origin, (documents != PADDING).sum(axis=1, dtype=jnp.int32) - origin[:, -1]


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
    if isinstance(segment_ids, Arranged):
        segment_ids = segment_ids.ids
    if segment_ids.shape != shape or jnp.issubdtype(segment_ids.dtype, jnp.inexact):
        raise UserError(
            f"segment_ids must be integers of shape {shape}, "
            f"not {segment_ids.dtype} of shape {segment_ids.shape}"
        )


def permute(x: jax.Array, order: jax.Array | None) -> jax.Array:
    """Reorders each row of `x` [batch, time, ...] by a `source` or `target` of `Rows`."""
    if order is None or x.shape[1] == 1:
        return x
    return jax.vmap(lambda row, i: row.at[i].get(mode="promise_in_bounds", unique_indices=True))(
        jnp.asarray(x), order
    )
