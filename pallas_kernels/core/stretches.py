"""Splits a sequence between a GPU's blocks, when its rows and heads are too few to fill the card.

A stretch of chunks maps the state S to A S + B. A light walk finds each stretch's B, a short scan
joins them into the state that enters each stretch, and the real walks then all start at once. The
backward pass does the same in reverse, with Aᵀ. States are [batch, heads, stretches, ...].
"""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core.candidates import power_of_two
from pallas_kernels.core.layout import pad_time

# With two blocks on a multiprocessor, one's arithmetic overlaps the other's loads and products.
RESIDENT_BLOCKS = 2
# A shorter stretch would spend more on moving its state than on its tokens.
FEWEST_TOKENS = 256


def most_stretches(length: int) -> int:
    return max(length // FEWEST_TOKENS, 1)


def enough_stretches(blocks: int, length: int, multiprocessors: int) -> int:
    """How many stretches fill the card, for a kernel that has `blocks` without any."""
    wanted = power_of_two(-(-RESIDENT_BLOCKS * multiprocessors // blocks))
    return min(wanted, most_stretches(length))


def none_empty(stretches: int, chunks: int) -> int:
    """At most `stretches`, when all but the last have equally many chunks."""
    return -(-chunks // -(-chunks // stretches))


def edges(length: int, chunk: int, stretches: int) -> np.ndarray:
    """The first token of each stretch, and then where the last would end if it were whole."""
    return np.arange(stretches + 1) * chunk * -(-length // (chunk * stretches))


def decay_over(gate: jax.Array, edges: np.ndarray) -> jax.Array:
    """From log decays [batch, time, heads] to each stretch's decay, [batch, heads, stretches]."""
    gate = pad_time(gate, edges[-1] - gate.shape[1])
    return jnp.exp(gate.reshape(len(gate), len(edges) - 1, edges[1], -1).sum(axis=2)).mT


def entering(
    first: jax.Array | None, added: jax.Array, kept: jax.Array, reverse: bool = False
) -> jax.Array:
    """The state with which each stretch starts.

    Args:
        first: [batch, heads, ...], before any stretch, or None for zeros.
        added: each stretch's B.
        kept: each stretch's A, as a number or as a matrix.
    """

    def join(state: jax.Array, stretch: tuple) -> tuple[jax.Array, jax.Array]:
        added, kept = stretch
        if kept.ndim == 2:
            return added + jnp.expand_dims(kept, range(2, state.ndim)) * state, state
        return added + jnp.matmul(kept.mT if reverse else kept, state, precision="highest"), state

    first = jnp.zeros_like(added[:, :, 0]) if first is None else first
    stretches = jnp.moveaxis(added, 2, 0), jnp.moveaxis(kept, 2, 0)
    return jnp.moveaxis(jax.lax.scan(join, first, stretches, reverse=reverse, unroll=4)[1], 0, 2)
