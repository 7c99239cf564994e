"""One token: a kernel that reads the memory once and writes it back in place."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.core.interpreter import tpu_call
from pallas_kernels.core.layout import largest_divisor
from pallas_kernels.linear.tpu.tiles import turn

MOST_HEADS_PER_BLOCK = 8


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
    """Computes `xla.decode`."""
    flat = jax.lax.collapse(memory, 0, 2)
    block = largest_divisor(len(flat), MOST_HEADS_PER_BLOCK)
    factors = jax.tree.map(
        lambda x: jnp.broadcast_to(x[..., None], v.shape), (jnp.exp(gate), strength)
    )
    rows = jax.tree.map(
        lambda x: x.astype(jnp.float32).reshape(len(flat), 1, -1), (q, k, v, *factors)
    )

    def spec(x: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((block, *x.shape[1:]), lambda i: (i, 0, 0))

    call = tpu_call(
        _kernel,
        out_shape=jax.eval_shape(lambda *x: x, flat, rows[2]),
        grid=(len(flat) // block,),
        in_specs=jax.tree.map(spec, (flat, rows)),
        out_specs=(spec(flat), spec(rows[2])),
        input_output_aliases={0: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
        name="linear_decode",
    )
    flat, out = call(flat, rows)
    return out.reshape(v.shape).astype(v.dtype), flat.reshape(memory.shape)


def _kernel(old: Any, rows: Any, new: Any, out: Any) -> None:
    q, k, written, decay, strength = jax.tree.map(lambda ref: ref[...], rows)
    q, k, memory = turn(q), turn(k), decay * old[...]
    if strength is not None:
        written = strength * (written - (k * memory).sum(axis=1, keepdims=True))
    memory += k * written
    new[...] = memory
    out[...] = (q * memory).sum(axis=1, keepdims=True)
