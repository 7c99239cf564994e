"""Chunked linear attention in plain XLA, for any device, shape, type and rule.

One scan runs `chunk.forward`, and a reversed one `chunk.backward` on the memory that each chunk
began with. Gates on each channel go to `channels.py`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.chips import target_chip
from pallas_kernels.core.derivatives import with_backward
from pallas_kernels.core.gradients import sealed
from pallas_kernels.core.layout import materialised, pad_time, read_tokens, write_tokens
from pallas_kernels.core.precision import einsum_for
from pallas_kernels.linear import channels, reference
from pallas_kernels.linear import chunk as algebra
from pallas_kernels.linear.scalars import Scalars

SHARES_KEYS = True
CHUNK = 64
# Gates on each channel pass over a chunk once for each halving of it, which bounds a CPU.
CPU_CHANNEL_CHUNK = 16
TILES = [{"chunk": size} for size in (32, 64, 128)]


def unsupported(q: jax.Array, v: jax.Array, channel_gates: bool) -> str | None:
    """Takes every shape, type and rule."""
    return None


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    memory: jax.Array,
    gate: jax.Array,
    strength: jax.Array | None,
    *,
    interpret: bool = False,
    chunk: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """See `reference.attend`."""
    length = q.shape[1]
    if chunk is None:
        chunk = CPU_CHANNEL_CHUNK if gate.ndim == 4 and target_chip().platform == "cpu" else CHUNK
    count = -(-length // chunk)
    chunk = -(-length // count)
    if gate.ndim == 4:
        chunk = 1 << (chunk - 1).bit_length()  # It is halved down to single tokens.
        count = -(-length // chunk)
    pad = functools.partial(pad_time, after=count * chunk - length)
    q, k, v, gate, strength = jax.tree.map(pad, (q, k, v, gate, strength))
    if gate.ndim == 4:
        out, memory = _with_channel_gates(chunk, q, k, v, memory, gate, strength)
    else:
        forward, backward = (functools.partial(f, chunk) for f in (_forward, _backward))
        scan = with_backward(sealed(forward), backward, arguments=lambda saved: saved[0])
        out, memory = scan(q, k, v, memory, gate, strength)
    return out[:, :length], memory


def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    memory: jax.Array,
    gate: jax.Array,
    strength: jax.Array | None,
    *,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """One token: the plain recurrence."""
    token = jax.tree.map(lambda x: x[:, 0], (q, k, v, gate, strength))
    memory, out = reference.advance(memory, *token)
    return out[:, None], memory


def _forward(chunk: int, *inputs: Any) -> tuple:
    q, k, v, memory, gate, strength = inputs
    step: Any = functools.partial(algebra.forward, _ops(v.dtype))

    def turn(carry: tuple, item: tuple) -> tuple:
        (memory, out), (start, scalars) = carry, item
        pieces = (_read(x, start, chunk, len(memory)) for x in (q, k, v))
        memory, (piece, saved) = step(memory, *pieces, _stored(scalars))
        return (memory, write_tokens(out, piece, start)), saved

    items = jnp.arange(0, q.shape[1], chunk), _rows(Scalars.of(gate, strength, chunk), chunk)
    saved: Any
    (final, out), saved = lax.scan(turn, (lax.collapse(memory, 0, 2), jnp.zeros_like(v)), items)
    return (out, final.reshape(memory.shape)), (inputs, items, saved)


def _backward(chunk: int, saved: tuple, cotangents: tuple) -> tuple:
    (q, k, v, memory, _, _), items, kept = saved
    d_out, d_memory = cotangents
    step: Any = functools.partial(algebra.backward, _ops(v.dtype))

    def turn(carry: tuple, item: tuple) -> tuple:
        (d_memory, gradients), ((start, scalars), kept) = carry, item
        *qkv, d_piece = (_read(x, start, chunk, len(d_memory)) for x in (q, k, v, d_out))
        d_memory, (*pieces, slopes) = step(d_memory, *qkv, _stored(scalars), kept, d_piece)
        gradients = [_write(*pair, start) for pair in zip(gradients, pieces, strict=True)]
        return (d_memory, gradients), slopes

    first = lax.collapse(d_memory, 0, 2), [jnp.zeros_like(x) for x in (q, k, v)]
    slopes: Any
    (d_memory, gradients), slopes = lax.scan(turn, first, (items, kept), reverse=True)
    slopes = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(*memory.shape[:2], -1), slopes)
    return *gradients, d_memory.reshape(memory.shape), *slopes.gradients(q.shape[1], chunk)


def _with_channel_gates(chunk: int, *inputs: Any) -> tuple[jax.Array, jax.Array]:
    q, k, v, memory, gate, strength = inputs
    batch, length, heads, _ = v.shape

    def split(x: jax.Array) -> jax.Array:
        x = x.reshape(batch, length // chunk, chunk, heads, -1).transpose(1, 0, 3, 2, 4)
        return lax.collapse(x, 1, 3)

    step: Any = functools.partial(channels.forward, _ops(v.dtype))
    turn = jax.checkpoint(lambda memory, item: step(memory, *item), prevent_cse=False)
    items = jax.tree.map(split, (q, k, v, gate, strength))
    final, out = lax.scan(turn, lax.collapse(memory, 0, 2), items)
    out = out.reshape(-1, batch, heads, chunk, v.shape[-1]).transpose(1, 0, 3, 2, 4)
    return out.reshape(v.shape).astype(v.dtype), final.reshape(memory.shape)


def _ops(dtype: jnp.dtype) -> algebra.Ops:
    dot, precise_dot = (functools.partial(_dot, kind) for kind in (dtype, jnp.float32))
    return algebra.Ops(dot, precise_dot, _invert, lambda x: x.mT)


def _dot(dtype: Any, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    stacked = "n" + subscripts.replace(",", ",n").replace("->", "->n")
    return einsum_for(dtype)(stacked, a.astype(jnp.float32), b.astype(jnp.float32))


def _invert(lower: jax.Array) -> jax.Array:
    """Substitution takes the fewest operations, but only a CPU is quick at it."""

    def substitute(lower: jax.Array) -> jax.Array:
        identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
        return jax.scipy.linalg.solve_triangular(lower, identity, lower=True, unit_diagonal=True)

    double = functools.partial(algebra.invert_by_doubling, functools.partial(_dot, jnp.float32))
    return lax.platform_dependent(lower, cpu=substitute, default=double)


def _rows(scalars: Scalars, chunk: int) -> Scalars:
    """From [batch, heads, time] to [chunks, batch × heads, 1, chunk]."""
    return jax.tree.map(
        lambda x: x.reshape(-1, x.shape[-1] // chunk, 1, chunk).swapaxes(0, 1), scalars
    )


def _stored(scalars: Scalars) -> Scalars:
    """Fused into the decays, the slicing of a chunk's scalars would keep them from vectorising."""
    return jax.tree.map(materialised, scalars)


def _read(x: jax.Array, start: jax.Array, chunk: int, stack: int) -> jax.Array:
    """A chunk, with a copy for each head that shares it."""
    piece = read_tokens(x, start, chunk)
    return piece if len(piece) == stack else piece.repeat(stack // len(piece), axis=0)


def _write(into: jax.Array, x: jax.Array, start: jax.Array) -> jax.Array:
    """The gradient of `_read`."""
    shares = jnp.unstack(x.reshape(len(into) * into.shape[2], -1, *x.shape[1:]), axis=1)
    # A CPU adds them several times as fast as it reduces a middle axis.
    return write_tokens(into, functools.reduce(jnp.add, shares), start)
