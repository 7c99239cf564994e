"""One token: features, update, read and normalisation, in one pass over the state, in place.

Each head gets a block of one warpgroup. The copy engine is asked for the head's whole numerator
at once, in slabs of 32 features, and the features are formed while it is on its way. Each slab is
updated, read and sent back as it arrives. Several blocks share a multiprocessor, so memory always
has whole states in flight. Everything is float32, and nothing goes through the tensor cores.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.interpreter import without_effects
from pallas_kernels.taylor import features
from pallas_kernels.taylor.features import Moments
from pallas_kernels.taylor.gates import Gates, make_gates
from pallas_kernels.taylor.hopper.launch import make_kernel
from pallas_kernels.taylor.hopper.sums import FEATURES
from pallas_kernels.taylor.hopper.tiles import COLUMNS, DIM, ROWS, Ref

MAX_DECODE_WIDTH = 256
"""The longest row that the copy engine takes."""
SLAB = 32
SLABS = [pl.ds(start, SLAB) for start in range(0, FEATURES, SLAB)]
GRID = ("head", "row")

LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((SLAB, 16), (8, 16), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
"""A warp has 8 rows, and a thread 4 of every 16 columns. `wgmma`'s 64 rows do not divide 160."""


def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments,
    documents: jax.Array,
    log_decay: jax.Array | None,
    *,
    interpret: bool,
) -> tuple[jax.Array, Moments]:
    """Computes `xla.decode`."""
    gates = make_gates(documents, log_decay, (v.shape[0], v.shape[2]))
    step = functools.partial(_step, interpret)
    args = moments, q[:, 0], k[:, 0], v[:, 0], gates
    out, moments = (without_effects(step) if interpret else step)(*args)
    return out[:, None], moments


def _step(
    interpret: bool, moments: Moments, q: jax.Array, k: jax.Array, v: jax.Array, gates: Gates
) -> tuple[jax.Array, Moments]:
    batch, heads, value_dim = v.shape
    kernel = make_kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct(v.shape, v.dtype),
        scratch_types={
            "numerator": plgpu.SMEM((FEATURES, value_dim), jnp.float32),
            "denominator": plgpu.SMEM((FEATURES,), jnp.float32),
            "result": plgpu.SMEM((value_dim,), v.dtype),
            "arrivals": plgpu.Barrier(num_barriers=len(SLABS)),
        },
        grid=(heads, batch),
        grid_names=GRID,
        kernel_name="taylor_decode",
        interpret=interpret,
    )
    # A reference becomes an input that is aliased to an output.
    state = jax.tree.map(jax.new_ref, moments)
    factors = jnp.asarray(np.stack(features.factors(DIM)), jnp.int32)
    out = kernel(state, q, k, v, gates, factors, jnp.asarray(features.coefficients(DIM)))
    return out, jax.tree.map(jax.freeze, state)


def _kernel(
    state: Any,
    q: Ref,
    k: Ref,
    v: Ref,
    gates: Any,
    factors: Ref,
    coefficients: Ref,
    out: Ref,
    *,
    numerator: Ref,
    denominator: Ref,
    result: Ref,
    arrivals: Ref,
) -> None:
    head, row = map(lax.axis_index, GRID)
    stored: Any = Moments(*(ref.at[row, head] for ref in state))
    for i, slab in enumerate(SLABS):
        plgpu.copy_gmem_to_smem(stored.numerator.at[slab], numerator.at[slab], arrivals.at[i])

    width = v.shape[-1]
    gate = Gates(*(ref[row, head] for ref in gates))
    query, key, value = (_load(x.at[row, head], COLUMNS).astype(jnp.float32) for x in (q, k, v))
    left, right = (_load(factors.at[side], ROWS) for side in range(2))
    queries = _pick(query, left) * _pick(query, right) * _load(coefficients, ROWS)
    keys = _pick(key, left) * _pick(key, right) * gate.real
    sums = gate.denominator * _load(stored.denominator, ROWS) + keys
    denominator[...] = sums
    total = (queries * sums).sum(axis=0)

    read = plgpu.layout_cast(jnp.zeros((SLAB, width), jnp.float32), LAYOUT)
    for i, slab in enumerate(SLABS):
        slab_keys, slab_queries = (
            _spread(x[slab.start : slab.start + SLAB], ROWS, (SLAB, width)) for x in (keys, queries)
        )
        plgpu.barrier_wait(arrivals.at[i])
        updated = gate.numerator * plgpu.load(numerator.at[slab], layout=LAYOUT, optimized=False)
        updated += slab_keys * _spread(value, COLUMNS, (SLAB, width))
        numerator[slab] = updated
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(numerator.at[slab], stored.numerator.at[slab])
        read += slab_queries * updated

    scale = 1 / jnp.where(gate.real > 0, total, 1.0)
    result[...] = (read.sum(axis=0) * scale).astype(result.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(denominator, stored.denominator)
    plgpu.copy_smem_to_gmem(result, out.at[row, head])
    plgpu.wait_smem_to_gmem(0)


def _pick(x: jax.Array, index: jax.Array) -> jax.Array:
    """Entry `index` [FEATURES] of (x[0], …, x[DIM - 1], 1, 0)."""
    shape = (FEATURES, DIM)
    column = plgpu.broadcasted_iota(jnp.int32, shape, COLUMNS, layout=LAYOUT)
    picked = jnp.where(column == _spread(index, ROWS, shape), _spread(x, COLUMNS, shape), 0.0)
    return jnp.where(index == DIM, 1.0, picked.sum(axis=COLUMNS))


def _load(ref: Ref, axis: int) -> jax.Array:
    return plgpu.load(ref, layout=LAYOUT.reduce(1 - axis), optimized=False)


def _spread(vector: jax.Array, axis: int, shape: tuple[int, int]) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), LAYOUT)
