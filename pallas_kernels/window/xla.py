"""Softmax attention in plain XLA, for any device, shape and type.

A short window is handled here: each block of queries meets all of its keys in one product, and the
backward pass recomputes the softmax. Anything wider goes to `xla_tiled`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.gradients import sealed
from pallas_kernels.core.layout import (
    materialised,
    pad_time,
    read_tokens,
    scan_in_pairs,
    write_tokens,
)
from pallas_kernels.core.precision import einsum_for
from pallas_kernels.window import xla_tiled
from pallas_kernels.window.ring import EMPTY, Ring
from pallas_kernels.window.xla_tiled import MASKED, differentiable

LONGEST_SHORT_WINDOW = 256
SMALL_BLOCK, LARGE_BLOCK = 64, 128
TILES = [{"block": size} for size in (32, 64, 128, 256)]


def unsupported(
    q: jax.Array, k: jax.Array, v: jax.Array, plain: bool, totals: bool = False
) -> str | None:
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
    totals: bool = False,
) -> Any:
    """See `reference.attend`."""
    (batch, length, heads, _), keys = q.shape, k.shape[1]
    window = min(window or keys, keys)
    if documents is None:
        documents = jnp.zeros((1, keys), jnp.int32)
    if window > LONGEST_SHORT_WINDOW:
        return xla_tiled.attend(q, k, v, documents, window, block, totals)
    band = _Band.plan(length, keys, window, block)
    pad = functools.partial(pad_time, after=-length % band.block)
    forward, backward = functools.partial(_forward, band), functools.partial(_backward, band)
    banded = differentiable(sealed(forward), backward, totals)
    out, log_total = banded(pad(q), pad(k), pad(v), pad(documents, fill=EMPTY))
    if not totals:
        return out[:, :length]
    log_total = log_total.reshape(-1, batch, heads, band.block).transpose(1, 0, 3, 2)
    return out[:, :length], log_total.reshape(batch, -1, heads)[:, :length]


def decode(q: jax.Array, ring: Ring, *, interpret: bool = False, totals: bool = False) -> Any:
    """See `reference.decode`."""
    batch, _, heads, dim = q.shape
    einsum = einsum_for(q.dtype)
    grouped = q.reshape(batch, ring.keys.shape[1], -1, dim)
    scores = einsum("bhgd,bhjd->bhgj", grouped, ring.keys) * dim**-0.5
    held = jnp.arange(ring.slots) < ring.length[:, None, None, None]
    scores = jnp.where(held, scores, MASKED)
    out = einsum("bhgj,bhjd->bhgd", jax.nn.softmax(scores).astype(q.dtype), ring.values)
    out = out.reshape(batch, 1, heads, -1).astype(q.dtype)
    return (out, jax.nn.logsumexp(scores, axis=-1).reshape(batch, 1, heads)) if totals else out


class _Band(NamedTuple):
    """`block` queries meet `span` keys at a time. `history` keys precede the first query's."""

    block: int
    span: int
    window: int
    history: int

    @classmethod
    def plan(cls, length: int, keys: int, window: int, block: int | None) -> "_Band":
        block = min(length, block or (SMALL_BLOCK if 2 * window < keys else LARGE_BLOCK))
        return cls(block, min(block + window, keys + -length % block), window, keys - length)

    def start(self, index: jax.Array) -> jax.Array:
        """A tile that would begin before the first key slides forward; `mask` hides the excess."""
        return jnp.maximum(self.history + (index + 1) * self.block - self.span, 0)

    def tile(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """Keys or values, [batch × kv_heads, span, dim]."""
        return read_tokens(x, self.start(index), self.span)

    def queries(self, x: jax.Array, index: jax.Array, stack: int) -> jax.Array:
        """[batch × kv_heads, group × block, dim]: the heads that share keys share a product."""
        x = read_tokens(x, index * self.block, self.block)
        return x.reshape(stack, -1, x.shape[-1])

    def write(self, into: jax.Array, x: jax.Array, index: jax.Array) -> jax.Array:
        """Undoes `queries`."""
        return write_tokens(into, x.reshape(-1, self.block, x.shape[-1]), index * self.block)

    def mask(self, documents: jax.Array, index: jax.Array) -> jax.Array:
        """What to add to the scores, [batch or 1, query, key]."""
        first = self.history + index * self.block
        key = self.start(index) + jnp.arange(self.span)
        distance = first + jnp.arange(self.block)[:, None] - key
        queries = lax.dynamic_slice_in_dim(documents, first, self.block, axis=1)
        keys = lax.dynamic_slice_in_dim(documents, self.start(index), self.span, axis=1)
        visible = (
            (queries[:, :, None] == keys[:, None]) & (distance >= 0) & (distance < self.window)
        )
        return jnp.where(visible, 0, jnp.float32(MASKED))


def _forward(band: _Band, q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array) -> tuple:
    """Scores are [query, key]."""
    einsum, scale, stack = einsum_for(q.dtype), q.shape[-1] ** -0.5, len(k) * k.shape[2]

    def attend_block(out: jax.Array, index: jax.Array) -> tuple:
        scores = einsum("nid,njd->nij", band.queries(q, index, stack), band.tile(k, index))
        mask = materialised(band.mask(documents, index))[:, None]
        scores = (scores.reshape(len(mask), -1, *mask.shape[2:]) * scale + mask).reshape(
            scores.shape
        )
        peak = scores.max(axis=-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(axis=-1, keepdims=True)
        sums = einsum("nij,njd->nid", weights.astype(v.dtype), band.tile(v, index))
        return band.write(out, sums * (1 / total), index), (peak + jnp.log(total))[..., 0]

    empty = jnp.zeros_like(q, shape=(*q.shape[:3], v.shape[-1]))
    out, log_total = scan_in_pairs(attend_block, empty, jnp.arange(q.shape[1] // band.block))
    return out, (q, k, v, documents, out, log_total)


def _backward(band: _Band, saved: tuple, d_out: jax.Array, d_total: jax.Array | None) -> tuple:
    """Scores are [key, query], which dk and dv take as they lie."""
    q, k, v, documents, out, log_total = saved
    einsum, scale, stack = einsum_for(q.dtype), q.shape[-1] ** -0.5, len(k) * k.shape[2]
    baselines = (d_out.astype(jnp.float32) * out).sum(axis=-1, keepdims=True)

    def add_tile(x: jax.Array, index: jax.Array, update: jax.Array) -> jax.Array:
        update = materialised(update).reshape(len(x), -1, *update.shape[1:]).swapaxes(1, 2)
        total = lax.dynamic_slice_in_dim(x, band.start(index), band.span, axis=1) + update
        return lax.dynamic_update_slice_in_dim(x, total, band.start(index), axis=1)

    def pull_block(gradients: tuple, inputs: tuple) -> tuple:
        (dq, dk, dv), (index, log_total, d_total) = gradients, inputs
        queries, d_outs, baseline = (band.queries(x, index, stack) for x in (q, d_out, baselines))
        baseline = baseline.mT if d_total is None else baseline.mT - d_total[:, None]
        keys = band.tile(k, index)
        scores = einsum("njd,nid->nji", keys, queries) * scale
        mask = materialised(jnp.tile(band.mask(documents, index).mT, q.shape[2] // k.shape[2]))[
            :, None
        ]
        scores = (scores.reshape(len(mask), -1, *mask.shape[2:]) + mask).reshape(scores.shape)
        weights = jnp.exp(scores - log_total[:, None])
        d_weights = einsum("njd,nid->nji", band.tile(v, index), d_outs)
        d_scores = (weights * (d_weights - baseline) * scale).astype(q.dtype)
        weights = weights.astype(q.dtype)
        d_queries = einsum("nji,njd->nid", d_scores, keys)
        if q.dtype != jnp.float32:  # See `shared_mean.py`.
            excess = d_scores.sum(axis=1, dtype=jnp.float32)
            excess -= 0 if d_total is None else d_total * scale
            d_queries -= excess[..., None] * einsum("nji,njd->nid", weights, keys)
        dk = add_tile(dk, index, einsum("nji,nid->njd", d_scores, queries))
        dv = add_tile(dv, index, einsum("nji,nid->njd", weights, d_outs))
        return (band.write(dq, d_queries, index), dk, dv), None

    zeros = jnp.zeros_like(q), jnp.zeros_like(k, jnp.float32), jnp.zeros_like(v, jnp.float32)
    blocks = jnp.arange(len(log_total)), log_total, d_total
    (dq, dk, dv), _ = scan_in_pairs(pull_block, zeros, blocks)
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None
