"""Full attention, and wide windows, in plain XLA.

As in FlashAttention, a block of queries meets one tile of keys at a time, the softmax is merged
across tiles, and the backward pass recomputes it, so memory is linear in length.

A query sees one unbroken range of keys. Tiles that no query of a block sees are skipped, and those
that all of them see need no mask. Scores are [key, query], with a group's heads side by side among
the queries. Every operand is laid out beforehand as its product reads it, since on a CPU a
transposition inside the loop costs as much as the product.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.derivatives import with_backward
from pallas_kernels.core.gradients import with_derivatives_of
from pallas_kernels.core.layout import materialised, pad_time
from pallas_kernels.core.precision import einsum_for
from pallas_kernels.core.segments import document_edges
from pallas_kernels.window.ring import EMPTY

BLOCK = 256
# Finite, so that a tile with no visible key gives exp(0) rather than NaN before it is outweighed.
MASKED = -1e30


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array,
    window: int,
    block: int | None = None,
    totals: bool = False,
) -> Any:
    """See `reference.attend`."""
    batch, length, heads, dim = q.shape
    history, kv_heads = k.shape[1] - length, k.shape[2]
    # Half of each tile on the diagonal is wasted, which a short sequence feels.
    span = block or (BLOCK if k.shape[1] > 4 * BLOCK else BLOCK // 2)
    block = min(span, length)
    before, after = -history % span, -length % span
    k, v = (pad_time(x, after, before=before) for x in (k, v))
    documents = pad_time(documents, after, EMPTY, before)
    last = before + history + jnp.arange(length + -length % block)
    first = jnp.maximum(document_edges(documents)[0][:, last], last - window + 1)
    sight = _Sight(first.reshape(len(first), -1, block).swapaxes(0, 1), last.reshape(-1, block))

    def tiles(x: jax.Array) -> jax.Array:
        return x.reshape(batch, -1, span, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    q = pad_time(q, -length % block).reshape(batch, -1, block, heads, dim)
    blocks = q.transpose(1, 0, 3, 2, 4).reshape(q.shape[1], batch, kv_heads, -1, dim)
    out, log_total = _TILED[totals](blocks, tiles(k), tiles(v), sight)

    def by_time(x: jax.Array, width: int) -> jax.Array:
        x = x.reshape(-1, batch, heads, block, width).transpose(1, 0, 3, 2, 4)
        return x.reshape(batch, -1, heads, width)[:, :length]

    out = by_time(out, v.shape[3])
    return (out, by_time(log_total, 1)[..., 0]) if totals else out


def differentiable(forward: Callable, backward: Callable, totals: bool) -> Callable:
    """From q, k, v and a mask to the output, and with `totals` the log of its denominators.

    `forward` saves those arguments first and that log last.
    """

    def with_totals(*arguments: Any) -> tuple:
        out, saved = forward(*arguments)
        return (out, saved[-1] if totals else None), saved

    return with_backward(with_totals, lambda saved, d: backward(saved, *d), lambda saved: saved[:4])


class _Sight(NamedTuple):
    """The `first` [batch or 1, block] and `last` [block] keys that a block's queries see."""

    first: jax.Array
    last: jax.Array

    def fold(self, keys: jax.Array, visit: Callable[..., Any], carry: Any) -> Any:
        """Calls `visit(tile, mask, carry)` for each tile in sight; `mask` is applied to scores."""
        span = keys.shape[3]
        start, stop = self.first.min() // span, self.last[-1] // span + 1
        clear_start = -(-self.first.max() // span)
        clear = jnp.maximum((self.last[0] + 1) // span - clear_start, 0)

        def visit_edge(n: jax.Array, carry: Any) -> Any:
            tile = jnp.where(n < clear_start, n, n + clear)
            return visit(tile, functools.partial(self._masked, tile * span), carry)

        carry = lax.fori_loop(start, stop - clear, visit_edge, carry)
        return lax.fori_loop(0, clear, lambda n, x: visit(clear_start + n, lambda s: s, x), carry)

    def fold_fixed(self, keys: jax.Array, visit: Callable[..., Any], carry: Any) -> Any:
        """`fold` in a loop of fixed length, which alone can be differentiated in reverse."""
        span = keys.shape[3]

        def step(carry: Any, tile: jax.Array) -> tuple[Any, None]:
            seen = (self.first.min() // span <= tile) & (tile <= self.last[-1] // span)
            mask = functools.partial(self._masked, tile * span)
            return lax.cond(seen, functools.partial(visit, tile, mask), lambda x: x, carry), None

        # Each is made again in the backward pass, or every block's scores would be kept.
        steps = functools.partial(lax.scan, jax.checkpoint(step), xs=jnp.arange(len(keys)))
        return jax.checkpoint(steps)(carry)[0]

    def _masked(self, offset: jax.Array, scores: jax.Array) -> jax.Array:
        key = offset + jnp.arange(scores.shape[2])[:, None]
        first, last = (jnp.tile(x, scores.shape[3] // x.shape[-1]) for x in self)
        visible = (first[:, None] <= key) & (key <= last)
        # Stored as numbers: XLA would turn a fused mask into a select, which is slow on a CPU.
        return scores + materialised(jnp.where(visible, 0, jnp.float32(MASKED)))[:, None]


def _both_layouts(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = materialised(x)
    return x, materialised(x.mT)


def _forward(fold: Callable, q: jax.Array, k: jax.Array, v: jax.Array, sight: _Sight) -> tuple:
    """Arrays are [blocks or tiles, batch, kv_heads, queries or keys, dim]."""
    product, scale = _product_for(q), q.shape[-1] ** -0.5
    keys = materialised(k)
    # A row of ones under the values makes their product sum the weights too.
    values = _both_layouts(jnp.concatenate([v, jnp.ones_like(v[..., :1])], axis=-1))[1]

    def attend_block(inputs: tuple) -> tuple:
        queries, sight = inputs
        queries = _both_layouts(queries)[1]

        def visit(tile: jax.Array, mask: Callable, so_far: tuple) -> tuple:
            scores = mask(product(keys[tile], queries))
            peak = jnp.maximum(so_far[0], scores.max(axis=2, keepdims=True))
            weights = jnp.exp((scores - peak) * scale).astype(q.dtype)
            shrink = materialised(jnp.exp((so_far[0] - peak) * scale))
            return peak, so_far[1] * shrink + product(values[tile], weights)

        sums = jnp.zeros((*values.shape[1:4], q.shape[3]), jnp.float32)
        peak, sums = fold(sight, k, visit, (sums[:, :, :1] + MASKED, sums))
        total = sums[:, :, -1:]
        out = materialised(sums[:, :, :-1] * (1 / total)).mT
        return out.astype(q.dtype), peak * scale + jnp.log(total)

    out, log_total = lax.map(attend_block, (q, sight))
    return out, log_total


def _backward(fold: Callable, saved: tuple, d_out: jax.Array, d_total: Any) -> tuple:
    q, k, v, sight, out, log_total = saved
    product, scale = _product_for(q), q.shape[-1] ** -0.5
    (keys, keys_t), values = _both_layouts(k), materialised(v)

    def pull_block(dk_dv: tuple, inputs: tuple) -> tuple:
        queries, sight, out, log_total, d_out, d_total = inputs
        baseline = (d_out.astype(jnp.float32) * out).sum(axis=-1)[:, :, None]
        baseline = baseline if d_total is None else baseline - d_total
        (queries, queries_t), (d_out, d_out_t) = _both_layouts(queries), _both_layouts(d_out)

        def visit(tile: jax.Array, mask: Callable, gradients: tuple) -> tuple:
            dq, dk, dv, rounding = gradients
            weights = jnp.exp(mask(product(keys[tile], queries_t)) * scale - log_total)
            d_weights = product(values[tile], d_out_t)
            d_scores = (weights * (d_weights - baseline) * scale).astype(q.dtype)
            if rounding:
                excess, mean_keys = rounding
                excess += d_scores.sum(axis=2, keepdims=True, dtype=jnp.float32)
                rounding = excess, mean_keys + product(keys_t[tile], weights.astype(q.dtype))
            return (
                dq + product(keys_t[tile], d_scores),
                _added(dk, tile, product(d_scores, queries)),
                _added(dv, tile, product(weights.astype(q.dtype), d_out)),
                rounding,
            )

        dq = jnp.zeros(queries_t.shape, jnp.float32)
        rounding: tuple = ()
        if q.dtype != jnp.float32:  # See `shared_mean.py`.
            rounding = (jnp.zeros_like(baseline) if d_total is None else -d_total * scale), dq
        dq, dk, dv, rounding = fold(sight, k, visit, (dq, *dk_dv, rounding))
        if rounding:
            excess, mean_keys = rounding
            dq -= excess * mean_keys
        return (dk, dv), dq.mT.astype(q.dtype)

    zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in (k, v))
    dq: jax.Array
    (dk, dv), dq = lax.scan(pull_block, zeros, (q, sight, out, log_total, d_out, d_total))
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None


def _differentiable(one_pass: Callable) -> Callable:
    return with_derivatives_of(
        functools.partial(one_pass, _Sight.fold_fixed), functools.partial(one_pass, _Sight.fold)
    )


def _forward_and_save(*arguments: Any) -> tuple:
    out, log_total = _differentiable(_forward)(*arguments)
    return out, (*arguments, out, log_total)


_TILED = {
    totals: differentiable(_forward_and_save, lambda *x: _differentiable(_backward)(*x), totals)
    for totals in (False, True)
}


def _product_for(x: jax.Array) -> Callable[..., jax.Array]:
    return functools.partial(einsum_for(x.dtype), "bhij,bhjk->bhik")


def _added(x: jax.Array, tile: jax.Array, update: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(x, x[tile] + update, tile, axis=0)
