"""How arrays lie in memory."""

from typing import Any

import jax
import jax.numpy as jnp

LONG_LOOP = 16


def materialised(x: jax.Array) -> jax.Array:
    """Makes XLA write `x` out once, in row-major order, rather than fuse it into its readers."""
    return jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def read_tokens(x: jax.Array, start: jax.Array, count: int) -> jax.Array:
    """Some tokens of [batch, time, heads, dim] as a stack of matrices, [batch × heads, count, dim].

    XLA multiplies such stacks as they lie, and no whole array is ever transposed.
    """
    piece = jax.lax.dynamic_slice_in_dim(x, start, count, axis=1).swapaxes(1, 2)
    return materialised(jax.lax.collapse(piece, 0, 2))


def write_tokens(into: jax.Array, x: jax.Array, start: jax.Array) -> jax.Array:
    """Undoes `read_tokens`."""
    x = materialised(x.astype(into.dtype)).reshape(len(into), -1, *x.shape[1:]).swapaxes(1, 2)
    return jax.lax.dynamic_update_slice_in_dim(into, x, start, axis=1)


def scan_in_pairs(step: Any, carry: Any, inputs: Any, reverse: bool = False) -> tuple[Any, Any]:
    """`lax.scan`. A long one takes two chunks a turn, which keeps a CPU's cores busier."""
    count = len(jax.tree.leaves(inputs)[0])
    return jax.lax.scan(step, carry, inputs, reverse=reverse, unroll=2 if count >= LONG_LOOP else 1)


def repeat_heads(x: jax.Array, heads: int) -> jax.Array:
    """Gives each of `heads` its own copy of [batch, time, fewer heads, dim]. Neighbours share."""
    return x if x.shape[2] == heads else x.repeat(heads // x.shape[2], axis=2)


def largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


def pad_width(x: jax.Array, width: int, axis: int = -1) -> jax.Array:
    """Fills an axis with zeros, up to `width`."""
    edges = [(0, 0)] * x.ndim
    edges[axis] = (0, width - x.shape[axis])
    return jnp.pad(x, edges)


def pad_time(x: jax.Array, after: int, fill: int = 0, before: int = 0) -> jax.Array:
    return jnp.pad(x, [(0, 0), (before, after)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)
