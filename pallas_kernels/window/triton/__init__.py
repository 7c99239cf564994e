"""Causal softmax attention for NVIDIA GPUs from Ampere on, in Triton.

This is flash attention, confined to the band that causality, the window and the documents
leave: tiles outside it are never read, and tiles wholly inside it are never masked. Decoding
cuts a long ring into blocks, attends within each in parallel, and merges the results.

    flash.py   the forward and backward kernels
    ring.py    the kernel for one token
    band.py    which tokens meet
    tiles.py   addresses, and the running softmax
    plan.py    compile-time constants
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core.candidates import Case
from pallas_kernels.core.gradients import with_gradient_of
from pallas_kernels.core.segments import document_edges
from pallas_kernels.core.triton_call import launch
from pallas_kernels.window import xla
from pallas_kernels.window.ring import Ring
from pallas_kernels.window.triton import flash
from pallas_kernels.window.triton.plan import Plan
from pallas_kernels.window.triton.ring import window_decode
from pallas_kernels.window.triton.tiles import padded

MAX_WIDTH = 128
MAX_GROUP = 64
RING_BLOCK = 512
TILES = [{"step": 32, "stages": 3}, {"block": 128, "warps": 8, "stages": 3}]


def unsupported(
    q: jax.Array, k: jax.Array, v: jax.Array, plain: bool, totals: bool = False
) -> str | None:
    """Why these kernels cannot take such arrays, or None if they can."""
    if max(q.shape[-1], v.shape[-1]) > MAX_WIDTH:
        return f"needs heads of width at most {MAX_WIDTH}"
    if not plain and q.shape[2] > MAX_GROUP * k.shape[2]:
        return f"decodes at most {MAX_GROUP} query heads for each key head"
    return None


def has_room(case: Case) -> bool:
    """Float32 operands have three parts, which leave no registers for `TILES`."""
    return case.dtype != "float32"


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None,
    window: int | None,
    *,
    interpret: bool = False,
    block: int | None = None,
    step: int | None = None,
    warps: int = 4,
    stages: int = 2,
    totals: bool = False,
) -> Any:
    """Computes `reference.attend`. `block` and `step` are powers of two from 16."""
    _, queries, heads, dim = q.shape
    _, keys, kv_heads, value_dim = v.shape
    usual_block, usual_step = _default_tile(q, v, interpret)
    plan = Plan(
        *(queries, keys, heads, kv_heads, dim, value_dim),
        window=int(min(window or keys, keys)),
        block=block or usual_block,
        step=step or usual_step,
        has_documents=documents is not None,
        has_totals=totals,
    )
    edges = (None, None) if documents is None else document_edges(documents)
    out, log_totals = _attend(_Launcher(plan, warps, stages, interpret), q, k, v, edges)
    return (out, log_totals.mT) if totals else out


def decode(q: jax.Array, ring: Ring, *, interpret: bool = False, totals: bool = False) -> Any:
    """Computes `reference.decode`."""
    plain = functools.partial(xla.decode, totals=totals)
    return with_gradient_of(plain, functools.partial(_decode, interpret, totals))(q, ring)


def _default_tile(q: jax.Array, v: jax.Array, interpret: bool) -> tuple[int, int]:
    """The block and the step. Float32 is multiplied in three parts, which need the registers."""
    if q.dtype != jnp.float32 or interpret:
        return 64, _step(q, v)
    return 32 if max(q.shape[-1], v.shape[-1]) <= 64 else 16, 16


def _step(q: jax.Array, v: jax.Array) -> int:
    """As many tokens as make a tile of 8 KiB, and at most 64."""
    return min(64, 8192 // (padded(max(q.shape[-1], v.shape[-1])) * q.dtype.itemsize))


class _Launcher(NamedTuple):
    plan: Plan
    warps: int
    stages: int
    interpret: bool

    def __call__(self, kernel: Any, inputs: tuple, outputs: tuple, programs_per_row: int) -> list:
        return launch(
            kernel,
            inputs,
            outputs,
            self.plan,
            programs_per_row=programs_per_row,
            warps=self.warps,
            stages=self.stages,
            interpret=self.interpret,
        )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(run: _Launcher, *inputs: Any) -> tuple:
    return _forward(run, *inputs)[0]


def _forward(run: _Launcher, q: jax.Array, k: jax.Array, v: jax.Array, edges: tuple) -> tuple:
    batch, length, heads, _ = q.shape
    outputs = (
        jax.ShapeDtypeStruct((batch, length, heads, v.shape[-1]), q.dtype),
        jax.ShapeDtypeStruct((batch, heads, length), jnp.float32),
    )
    programs = heads * run.plan.query_blocks
    out, log_totals = run(flash.window_forward, (q, k, v, edges[0]), outputs, programs)
    natural = log_totals * math.log(2) if run.plan.has_totals else None
    return (out, natural), (q, k, v, edges, out, log_totals)


def _backward(run: _Launcher, saved: tuple, cotangents: tuple) -> tuple:
    d_out, d_totals = cotangents
    q, k, v, (starts, ends), out, log_totals = saved
    plan, shared = run.plan, (q, k, v, d_out, log_totals)
    dq, baselines = run(
        flash.window_backward_queries,
        (*shared, out, starts, d_totals),
        (q, log_totals),
        plan.heads * plan.query_blocks,
    )
    # This kernel holds two gradients, which leaves registers for shorter steps only.
    run = run._replace(plan=dataclasses.replace(plan, step=min(plan.step, 32)))
    dk, dv = run(
        flash.window_backward_keys,
        (*shared, baselines, ends),
        (k, v),
        plan.kv_heads * plan.key_blocks,
    )
    return dq, dk, dv, None


_attend.defvjp(_forward, _backward)


def _decode(interpret: bool, totals: bool, q: jax.Array, ring: Ring) -> Any:
    batch, _, heads, dim = q.shape
    _, kv_heads, slots, value_dim = ring.values.shape
    step = min(_step(ring.keys, ring.values), padded(slots))
    plan = Plan(1, slots, heads, kv_heads, dim, value_dim, slots, block=RING_BLOCK, step=step)
    parts = (batch, kv_heads, plan.key_blocks, plan.group)
    outputs = (
        jax.ShapeDtypeStruct((*parts, value_dim), q.dtype if slots <= RING_BLOCK else jnp.float32),
        jax.ShapeDtypeStruct(parts, jnp.float32),
    )
    run = _Launcher(plan, warps=4, stages=2, interpret=interpret)
    out, log_totals = run(window_decode, (q, *ring), outputs, kv_heads * plan.key_blocks)
    if slots > RING_BLOCK:
        shares = jax.nn.softmax(log_totals * math.log(2), axis=2)
        out = (shares[..., None] * out).sum(axis=2).astype(q.dtype)
    out = out.reshape(batch, 1, heads, value_dim)
    if not totals:
        return out
    return out, jax.nn.logsumexp(log_totals * math.log(2), axis=2).reshape(batch, 1, heads)
