"""Loops over time that skip padding and start afresh at each document.

`documents` is what `RecurrentMixer.mix` is given: `segments.Rows.documents`, or None if one
unpadded document continues.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from pallas_kernels.core import segments, varying
from pallas_kernels.core.layout import pad_time
from pallas_kernels.core.segments import PADDING
from pallas_kernels.errors import UserError

Memory = TypeVar("Memory")

CHUNK = 64


class Chunk(NamedTuple):
    """Which documents a chunk holds.

    Attributes:
        documents: [batch, chunk].
        entering, leaving: [batch, 1]. The memory's document before the chunk, and after it.
    """

    documents: jax.Array
    entering: jax.Array
    leaving: jax.Array

    @property
    def real(self) -> jax.Array:
        return self.documents != PADDING


def scan_chunks(
    step: Callable[..., tuple[Any, Any]],
    memory: Any,
    arrays: tuple,
    documents: jax.Array | None,
) -> tuple[Any, Any]:
    """Folds `step(memory, chunk, *arrays) -> (memory, y)` over `arrays` [batch, time, ...].

    The backward pass keeps one memory for each chunk, and recomputes what lies inside it.
    """
    length = jax.tree.leaves(arrays)[0].shape[1]
    count = -(-length // CHUNK)
    size = -(-length // count)

    def split(x: jax.Array, fill: int = 0) -> jax.Array:
        x = pad_time(x, count * size - length, fill)
        return x.reshape(len(x), count, size, *x.shape[2:]).swapaxes(0, 1)

    def join(y: jax.Array) -> jax.Array:
        return y.swapaxes(0, 1).reshape(y.shape[1], -1, *y.shape[3:])[:, :length]

    documents = split(numbered(documents, length), PADDING)
    leaving = jax.lax.cummax(jnp.maximum(documents.max(axis=-1, keepdims=True), 0))
    entering = jnp.concatenate([jnp.zeros_like(leaving[:1]), leaving[:-1]])
    inputs = Chunk(documents, entering, leaving), *jax.tree.map(split, arrays)
    body: Any = jax.checkpoint(lambda memory, inputs: step(memory, *inputs), prevent_cse=False)
    y: Any
    memory, y = jax.lax.scan(body, varying.alike(memory, inputs), inputs)
    return jax.tree.map(join, y), memory


def scan_tokens(
    step: Callable[..., tuple[Memory, Any]],
    memory: Memory,
    inputs: tuple,
    documents: jax.Array | None,
    *,
    empty: Memory | None = None,
) -> tuple[Any, Memory]:
    """Runs `step(memory, *token) -> (memory, y)` on each real token, in float32.

    The backward pass keeps one memory for every 64 tokens, and recomputes those between.

    Args:
        memory: an array [batch, ...], or a pytree of them.
        inputs: arrays [batch, time, ...], of which `step` gets one token's, [batch, ...].
        documents: as `mix` was given it.
        empty: the memory with which a document starts, if that is not zeros.

    Returns:
        Each token's y, [batch, time, ...] and zero at padding, and the last memory.
    """
    _check_scan(memory, inputs, documents)
    start = jax.tree.map(jnp.zeros_like, memory) if empty is None else empty
    length = jax.tree.leaves(inputs)[0].shape[1]
    # One document in whole chunks needs no masks.
    plain = documents is None and length % -(-length // CHUNK) == 0

    def advance(memory: Any, token: tuple) -> tuple[Any, Any]:
        out = step(memory, *token)
        if not (isinstance(out, tuple) and len(out) == 2 and _shapes(out[0]) == _shapes(memory)):
            raise UserError(
                f"step must return (memory, y), with a memory shaped {_shapes(memory)} as it was "
                f"given; got {_shapes(out)}"
            )
        return jax.tree.map(lambda new, old: new.astype(old.dtype), out[0], memory), out[1]

    def masked(memory: Any, item: tuple) -> tuple[Any, Any]:
        real, starts, token = item
        new, y = advance(_choose(starts, start, memory), token)
        return _choose(real, new, memory), _choose(real, y, jax.tree.map(jnp.zeros_like, y))

    def over_chunk(memory: Any, chunk: Chunk, *arrays: Any) -> tuple[Any, Any]:
        items: Any = jax.tree.map(_widened, arrays)
        if not plain:
            # `step` runs on padding too, where zeros could put a NaN into the weights' gradients.
            firsts = jax.tree.map(lambda x: jax.lax.stop_gradient(x[:, :1]), items)
            stand_ins = _choose(chunk.real[:, 0], firsts, jax.tree.map(jnp.ones_like, firsts))
            previous = jnp.concatenate([chunk.entering, chunk.documents[:, :-1]], axis=1)
            items = chunk.real, chunk.documents > previous, _choose(chunk.real, items, stand_ins)
        memory, y = jax.lax.scan(advance if plain else masked, memory, _swapped(items))
        return memory, _swapped(y)

    return scan_chunks(over_chunk, memory, tuple(inputs), documents)


def positions(
    x: jax.Array, count: jax.Array, documents: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The index [batch, time] of each token of `x` in its document, and the next call's `count`.

    `count` [batch], of int32, is the number of tokens that the current document already has.
    """
    return segments.positions(numbered(documents, x.shape[1]), count)


def token_mean(values: jax.Array, documents: jax.Array | None) -> jax.Array:
    """The mean of `values` [batch, time, ...] over the tokens that are not padding, in float32."""
    real = jnp.broadcast_to(numbered(documents, values.shape[1]) != PADDING, values.shape[:2])
    total = segments.zero_padding(values, documents).sum(axis=(0, 1), dtype=jnp.float32)
    return total / jnp.maximum(real.sum(), 1)


def numbered(documents: jax.Array | None, length: int) -> jax.Array:
    """`documents`, spelt out as one row if it is None."""
    return jnp.zeros((1, length), jnp.int32) if documents is None else documents


def _check_scan(memory: Any, inputs: tuple, documents: jax.Array | None) -> None:
    sizes = {x.shape[:2] for x in jax.tree.leaves((inputs, documents))}
    listed = isinstance(inputs, tuple | list) and jax.tree.leaves(inputs)
    if not listed or len(sizes) != 1 or len(size := sizes.pop()) != 2:
        raise UserError(
            "inputs must be a tuple of arrays that share [batch, time] with documents; "
            f"got {_shapes(inputs)}"
        )
    if any(jnp.shape(x)[:1] != size[:1] for x in jax.tree.leaves(memory)):
        raise UserError(
            f"each array of the memory must lead with the batch, {size[0]}; got {_shapes(memory)}"
        )


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: list(jnp.shape(x)), tree)


def _choose(mask: jax.Array, yes: Any, no: Any) -> Any:
    """`jnp.where` on pytrees, whose arrays lead with the axes of `mask`."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(mask, range(mask.ndim, b.ndim)), a, b), yes, no
    )


def _widened(x: jax.Array) -> jax.Array:
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if narrow else x


def _swapped(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
