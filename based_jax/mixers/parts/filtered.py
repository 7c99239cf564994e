"""The short convolutions that many mixers put on their queries, keys and values."""

from collections.abc import Iterable, Sequence

import jax

from based_jax.nn.short_conv import ShortConv


def empty_histories(convs: Iterable[ShortConv], batch_size: int) -> tuple[jax.Array, ...]:
    return tuple(conv.empty_history(batch_size) for conv in convs)


def filtered(
    convs: Iterable[ShortConv],
    inputs: Iterable[jax.Array],
    histories: Sequence[jax.Array],
    documents: jax.Array | None,
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    """Each input through its own convolution, and the next histories."""
    paths = zip(convs, inputs, histories, strict=True)
    outputs, after = zip(*(conv.over(x, old, documents) for conv, x, old in paths), strict=True)
    return outputs, after
