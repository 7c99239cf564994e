"""One query against a ring, a block of slots at a time, merging the softmax as it goes.

For the sake of `Ring.push`, XLA keeps a ring as [batch, slots, kv_heads, dim] while it decodes.
The kernel reads that as one matrix, with an entry for each slot and head, so nothing is copied.
Every head's query meets every entry, and other heads' are masked. That costs little: a matrix
unit's time goes into loading the keys, whether one query then passes or several.

The grid is (batch, blocks). Past a row's last filled block the steps name that block again, so
nothing more is fetched, and they compute nothing.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.core.interpreter import tpu_call
from pallas_kernels.window.ring import Ring
from pallas_kernels.window.tpu.band import LANES
from pallas_kernels.window.xla import MASKED

ENTRIES_PER_BLOCK = 2048


def attend_to_ring(q: jax.Array, ring: Ring, *, interpret: bool) -> jax.Array:
    """Takes and returns arrays as `reference.decode` does."""
    batch, kv_heads, slots, dim = ring.keys.shape
    heads, value_dim = q.shape[2], ring.values.shape[-1]
    entries = slots * kv_heads
    unit = math.lcm(kv_heads, LANES)  # A block is whole slots, and whole registers of scores.
    block = min(entries, max(ENTRIES_PER_BLOCK // unit, 1) * unit)
    own_head = np.arange(heads)[:, None] // (heads // kv_heads) == np.arange(block) % kv_heads

    def as_entries(x: jax.Array) -> jax.Array:
        x = x.swapaxes(1, 2).reshape(batch, entries, -1)
        return x.astype(q.dtype) if x.dtype == jnp.float16 else x  # A TPU cannot load float16.

    def per_entry(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, block, width),
            lambda b, j, filled: (b, jnp.minimum(j, lax.div(filled[b] - 1, block)), 0),
        )

    def per_query(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, heads, width), lambda b, j, filled: (b, 0, 0))

    constant = pl.BlockSpec(own_head.shape, lambda b, j, filled: (0, 0))
    call = tpu_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((batch, heads, value_dim), q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, pl.cdiv(entries, block)),
            in_specs=[constant, per_query(dim), per_entry(dim), per_entry(value_dim)],
            out_specs=per_query(value_dim),
            scratch_shapes=[pltpu.VMEM((heads, n), jnp.float32) for n in (1, 1, value_dim)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="window_decode",
    )
    filled = jnp.clip(ring.length, 1, slots) * kv_heads
    args = filled, own_head.astype(np.int32), q[:, 0], *map(as_entries, ring[:2])
    return call(*args)[:, None]


def _kernel(filled: Any, own_head: Any, *refs: Any) -> None:
    q, keys, values, out, peak, total, weighted = refs
    step = pl.program_id(1)
    remaining = filled[pl.program_id(0)] - step * keys.shape[0]
    precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else lax.Precision.DEFAULT

    def product(a: jax.Array, b: jax.Array, summed_axis_of_b: int) -> jax.Array:
        axes = ((1,), (summed_axis_of_b,)), ((), ())
        return lax.dot_general(a.astype(q.dtype), b.astype(q.dtype), axes, precision, jnp.float32)

    def held(shape: tuple[int, ...], axis: int) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, shape, axis) < remaining

    @pl.when(step == 0)
    def _() -> None:
        peak[...] = jnp.full_like(peak, MASKED)
        total[...] = jnp.zeros_like(total)
        weighted[...] = jnp.zeros_like(weighted)

    @pl.when(remaining > 0)
    def _() -> None:
        scores = product(q[...], keys[...], 1) * q.shape[-1] ** -0.5
        scores = jnp.where(held(scores.shape, 1) & (own_head[...] != 0), scores, MASKED)
        new_peak = jnp.maximum(peak[...], scores.max(axis=1, keepdims=True))
        kept, weights = jnp.exp(peak[...] - new_peak), jnp.exp(scores - new_peak)
        # A block may overhang the ring, and a weight of zero would not cancel a NaN there.
        v = jnp.where(held(values.shape, 0), values[...], 0)
        peak[...] = new_peak
        total[...] = kept * total[...] + weights.sum(axis=1, keepdims=True)
        weighted[...] = kept * weighted[...] + product(weights, v, 0)

    @pl.when(step == pl.num_programs(1) - 1)
    def _() -> None:
        out[...] = (weighted[...] / total[...]).astype(out.dtype)
