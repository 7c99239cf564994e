"""Banded softmax attention in plain XLA, for any device, shape and type.

Each block of queries walks back from its own keys, one tile at a time, until it leaves the
window; a short window fits in a single tile. As in FlashAttention the softmax is merged across
tiles and recomputed in the backward pass, so memory is linear in length even with no window.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.layout import materialised
from pallas_kernels.precision import einsum_for
from pallas_kernels.window.ring import EMPTY, Ring

LONGEST_SINGLE_TILE_WINDOW = 256
WINDOW_BLOCK, FULL_BLOCK = 32, 128
TILES = [{"block": size} for size in (32, 64, 128, 256)]
# Finite, so that a tile with no visible key gives exp(0) rather than NaN before it is outweighed.
MASKED = -1e30


def unsupported(q: jax.Array, k: jax.Array, v: jax.Array, plain: bool) -> str | None:
    """Takes every shape and type."""
    return None


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None,
    window: int | None,
    *,
    interpret: bool = False,
    block: int | None = None,
) -> jax.Array:
    """See `reference.attend`."""
    batch, length, heads, _ = q.shape
    keys, kv_heads = k.shape[1:3]
    band = _Band.plan(length, keys, window, block)
    if documents is None:
        documents = jnp.zeros((1, keys), jnp.int32)
    after = -length % band.block

    def pad(x: jax.Array, fill: int = 0) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, after)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)

    q = pad(q).reshape(batch, -1, band.block, kv_heads, heads // kv_heads, q.shape[-1])
    out = _banded(band, q.swapaxes(0, 1), pad(k), pad(v), pad(documents, EMPTY))
    return out.swapaxes(0, 1).reshape(batch, -1, heads, v.shape[-1])[:, :length]


def decode(q: jax.Array, ring: Ring, *, interpret: bool = False) -> jax.Array:
    """See `reference.decode`."""
    batch, _, heads, dim = q.shape
    einsum = einsum_for(q.dtype)
    grouped = q.reshape(batch, ring.keys.shape[1], -1, dim)
    scores = einsum("bhgd,bhjd->bhgj", grouped, ring.keys) * dim**-0.5
    held = jnp.arange(ring.slots) < ring.length[:, None, None, None]
    weights = jax.nn.softmax(jnp.where(held, scores, MASKED))
    out = einsum("bhgj,bhjd->bhgd", weights.astype(q.dtype), ring.values)
    return out.reshape(batch, 1, heads, -1).astype(q.dtype)


class _Band(NamedTuple):
    """`block` queries meet `span` keys at a time. `history` keys precede the first query's."""

    block: int
    span: int
    window: int
    history: int

    @classmethod
    def plan(cls, length: int, keys: int, window: int | None, block: int | None) -> "_Band":
        window = min(window or keys, keys)
        narrow = window <= LONGEST_SINGLE_TILE_WINDOW
        block = min(length, block or (WINDOW_BLOCK if narrow and 2 * window < keys else FULL_BLOCK))
        span = block + window if narrow else max(block, FULL_BLOCK)
        return cls(block, min(span, keys + -length % block), window, keys - length)

    def fold_tiles(self, index: jax.Array, visit: Callable[..., Any], carry: Any) -> Any:
        """Calls `visit(end of a tile, carry)` for the tiles of query block `index`."""
        stop = self.history + (index + 1) * self.block
        carry = visit(stop, carry)
        if self.window <= LONGEST_SINGLE_TILE_WINDOW:
            return carry
        count = -(-jnp.minimum(self.block + self.window - 1, stop) // self.span)
        return lax.fori_loop(1, count, lambda n, carry: visit(stop - n * self.span, carry), carry)

    def start(self, stop: jax.Array) -> jax.Array:
        """A tile that would begin before the first key slides forward; `mask` hides the excess."""
        return jnp.maximum(stop - self.span, 0)

    def tile(self, x: jax.Array, stop: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start(stop), self.span, axis=1)

    def mask(self, documents: jax.Array, index: jax.Array, stop: jax.Array) -> jax.Array:
        """What to add to the scores, [batch, 1, 1, query, key]."""
        first = self.history + index * self.block
        key = self.start(stop) + jnp.arange(self.span)
        distance = first + jnp.arange(self.block)[:, None] - key
        queries = lax.dynamic_slice_in_dim(documents, first, self.block, axis=1)
        same = queries[:, :, None] == self.tile(documents, stop)[:, None, :]
        visible = same & (distance >= 0) & (distance < self.window) & (key < stop)
        return materialised(jnp.where(visible, 0, MASKED))[:, None, None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _banded(
    band: _Band, q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array
) -> jax.Array:
    """q: [blocks, batch, block, kv_heads, group, dim]."""
    return _forward(band, q, k, v, documents)[0]


def _forward(band: _Band, q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array) -> tuple:
    einsum, scale = einsum_for(q.dtype), q.shape[-1] ** -0.5

    def attend_block(inputs: tuple) -> tuple:
        index, queries = inputs

        def visit(stop: jax.Array, so_far: tuple | None) -> tuple:
            scores = einsum("bihgd,bjhd->bhgij", queries, band.tile(k, stop)) * scale
            scores += band.mask(documents, index, stop)
            peak = scores.max(axis=-1, keepdims=True)
            if so_far is not None:
                peak = jnp.maximum(peak, so_far[0])
            weights = jnp.exp(scores - peak)
            total = weights.sum(axis=-1, keepdims=True)
            out = einsum("bhgij,bjhd->bhgid", weights.astype(v.dtype), band.tile(v, stop))
            if so_far is None:
                return peak, total, out
            shrink = jnp.exp(so_far[0] - peak)
            return peak, total + shrink * so_far[1], out + shrink * so_far[2]

        peak, total, out = band.fold_tiles(index, visit, None)
        return jnp.moveaxis(out * (1 / total), 3, 1).astype(q.dtype), peak + jnp.log(total)

    out, log_total = lax.map(attend_block, (jnp.arange(len(q)), q))
    return out, (q, k, v, documents, out, log_total)


def _backward(band: _Band, saved: tuple, d_out: jax.Array) -> tuple:
    q, k, v, documents, out, log_total = saved
    einsum, scale = einsum_for(q.dtype), q.shape[-1] ** -0.5

    def add_tile(x: jax.Array, stop: jax.Array, update: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(
            x, band.tile(x, stop) + update, band.start(stop), axis=1
        )

    def pull_block(dk_dv: tuple, inputs: tuple) -> tuple:
        index, queries, out, log_total, d_out = inputs
        baseline = jnp.moveaxis((d_out.astype(jnp.float32) * out).sum(-1, keepdims=True), 1, 3)

        def visit(stop: jax.Array, gradients: tuple) -> tuple:
            dq, dk, dv = gradients
            keys, values = band.tile(k, stop), band.tile(v, stop)
            scores = einsum("bihgd,bjhd->bhgij", queries, keys) * scale
            weights = jnp.exp(scores + band.mask(documents, index, stop) - log_total)
            d_weights = einsum("bihgd,bjhd->bhgij", d_out, values)
            d_scores = (weights * (d_weights - baseline) * scale).astype(q.dtype)
            return (
                dq + einsum("bhgij,bjhd->bihgd", d_scores, keys),
                add_tile(dk, stop, einsum("bhgij,bihgd->bjhd", d_scores, queries)),
                add_tile(dv, stop, einsum("bhgij,bihgd->bjhd", weights.astype(q.dtype), d_out)),
            )

        dq, dk, dv = band.fold_tiles(index, visit, (jnp.zeros(queries.shape, jnp.float32), *dk_dv))
        return (dk, dv), dq.astype(q.dtype)

    zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in (k, v))
    dq: jax.Array
    (dk, dv), dq = lax.scan(pull_block, zeros, (jnp.arange(len(q)), q, out, log_total, d_out))
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None


_banded.defvjp(_forward, _backward)
