"""Linear attention for Ampere and later GPUs, in Triton.

Only what depends on the memory is done in order. A program walks one strip of a head's value
columns, which never meet, along one stretch of its tokens. Everything else gives each chunk a
program of its own.

    walks.py  the output, dv, and decoding
    local.py  the matrices between a chunk's tokens, and the other gradients
    tiles.py  where scalars and memories lie
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core.candidates import Case
from pallas_kernels.core.chips import target_chip
from pallas_kernels.core.stretches import decay_over, edges, entering, none_empty
from pallas_kernels.core.triton_call import launch
from pallas_kernels.linear.scalars import Scalars, Slopes
from pallas_kernels.linear.triton import local, walks
from pallas_kernels.linear.triton.plan import Plan

SHARES_KEYS = True
KEY_DIMS = (64, 128)
# The first loads a chunk ahead, which leaves room for only one block on each multiprocessor.
TILES = [{"warps": 8, "stages": 2}, {"chunk": 32, "strip": 32}]


def unsupported(q: jax.Array, v: jax.Array, channel_gates: bool) -> str | None:
    """Why the kernels cannot take these shapes and types, or None if they can."""
    if channel_gates:
        return "needs a gate for each head, not for each channel"
    if q.shape[-1] > KEY_DIMS[-1]:
        return f"needs queries and keys of width at most {KEY_DIMS[-1]}"
    _, length, heads, _ = q.shape
    key_dim = min(width for width in KEY_DIMS if width >= q.shape[-1])
    # The second is one head's stored memories, in the shortest chunks.
    if (length + 64) * max(key_dim, v.shape[-1]) * max(heads, key_dim // 16) >= 2**31:
        return "needs fewer than 2³¹ numbers in a row; feed it in pieces"
    return None


def has_room(case: Case) -> bool:
    """Float32 operands have three parts, which leave no registers for `TILES`."""
    return case.dtype == "bfloat16"


def blocks(case: Any) -> int:
    """Of a walk, in one stretch."""
    strip = _own_strip(case.key_dim, case.delta, case.dtype == "bfloat16")
    return case.batch * case.heads * -(-case.value_dim // strip)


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
    strip: int | None = None,
    stretches: int = 1,
    warps: int | None = None,
    stages: int | None = None,
    operand: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Computes `reference.attend`. `operand` is a Triton type to multiply in, such as `fp16`."""
    # A memory can outgrow float16, so that is multiplied as float32.
    operand = operand or ("bf16" if v.dtype == jnp.bfloat16 else "fp32")
    # The largest tiles that do not spill.
    chunk = chunk or (64 if operand != "fp32" or interpret else 16)
    own = 32 if interpret else _own_strip(q.shape[-1], strength is not None, operand != "fp32")
    plan = _plan(q, v, strength, chunk, strip or own, operand)
    if operand != "fp32" and target_chip().family == "hopper":
        plan = dataclasses.replace(plan, warps=4, stages=1)
    plan = dataclasses.replace(
        plan,
        stretches=none_empty(stretches, plan.chunks),
        warps=warps or plan.warps,
        stages=stages or plan.stages,
    )
    return _attend(plan, interpret, q, k, v, memory, gate, strength)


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
    inputs = [q, k, v, memory, gate, strength]
    plan = _plan(q, v, strength, 1, 32, "fp32")
    out, memory = _launch(plan, interpret, walks.linear_decode, inputs, [v, memory], {3: 1})
    return out, memory


def _own_strip(key_dim: int, delta: bool, in_16_bits: bool) -> int:
    roomy = key_dim > 64 and target_chip().family == "hopper"
    return 32 if in_16_bits and (roomy or not delta) else 16


def _plan(
    q: jax.Array, v: jax.Array, strength: jax.Array | None, chunk: int, strip: int, operand: str
) -> Plan:
    (_, length, heads, value_dim), delta = v.shape, strength is not None
    group = heads // q.shape[2]
    return Plan(length, heads, q.shape[3], value_dim, chunk, strip, operand, delta, group)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(plan: Plan, interpret: bool, *inputs: Any) -> tuple[jax.Array, jax.Array]:
    return _forward(plan, interpret, *inputs, saves=False)[0]


def _forward(plan: Plan, interpret: bool, *inputs: Any, saves: bool = True) -> tuple:
    q, k, v, memory, gate, strength = inputs
    running, strength = Scalars.of(gate, strength, plan.chunk)
    scalars = [*running, strength]

    def stored(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, v.dtype if v.dtype == jnp.bfloat16 else jnp.float32)

    chunks = len(v), plan.heads, plan.chunks
    square = stored(*chunks, plan.halves, plan.chunk, plan.chunk)
    memories = jax.ShapeDtypeStruct((*chunks, plan.key_dim, plan.value_dim), jnp.float32)
    squares = _launch(
        dataclasses.replace(plan, split="chunks"),
        interpret,
        local.linear_squares,
        [q, k, *scalars],
        [square, square if plan.delta else None],
    )

    def walk(plan: Plan, memory: jax.Array | None, *kept: Any) -> list:
        out, last = None if plan.summary else v, _states(plan, len(v))
        inputs = [q, k, v, memory, *scalars, *squares]
        return _launch(plan, interpret, walks.linear_forward, inputs, [out, last, *kept])

    kept = None
    if plan.stretches > 1:
        added = walk(dataclasses.replace(plan, summary="added"), None, None, None)[1]
        if plan.delta:
            of_identity = dataclasses.replace(plan, summary="kept", value_dim=plan.key_dim)
            kept = walk(of_identity, None, None, None)[1]
        else:
            kept = decay_over(gate, edges(plan.length, plan.chunk, plan.stretches))
        memory = entering(memory, added, kept)
    out, last, memories, written = walk(
        dataclasses.replace(plan, saves=saves),
        memory,
        memories if saves else None,
        stored(*v.shape) if saves and plan.delta else None,
    )
    return (out, last[:, :, -1]), (q, k, v, scalars, squares, memories, written, kept)


def _backward(plan: Plan, interpret: bool, saved: tuple, cotangents: tuple) -> tuple:
    q, k, v, scalars, squares, memories, written, kept = saved
    d_out, d_memory = cotangents

    def walk(plan: Plan, d_memory: jax.Array | None, dv: Any, *for_slopes: Any) -> list:
        inputs = [q, k, d_out, d_memory, *scalars, *squares]
        outputs = [dv, _states(plan, len(v)), *for_slopes]
        return _launch(plan, interpret, walks.linear_backward, inputs, outputs)

    if plan.stretches > 1:
        added = walk(dataclasses.replace(plan, summary="added"), None, None, None, None)[1]
        d_memory = entering(d_memory, added, kept, reverse=True)
    dv, d_first, d_memories, d_solved = walk(plan, d_memory, v, memories, written)
    by_head = jax.ShapeDtypeStruct((*v.shape[:3], plan.key_dim), q.dtype)
    dq, dk, *slopes = _launch(
        dataclasses.replace(plan, split="chunks"),
        interpret,
        local.linear_slopes,
        [q, k, v, written if plan.delta else v, d_out, d_solved, memories, d_memories, *scalars],
        [by_head, by_head, *scalars],
    )
    dq, dk = (x.reshape(*q.shape[:3], plan.group, -1).sum(axis=3) for x in (dq, dk))
    return dq, dk, dv, d_first[:, :, 0], *Slopes(*slopes).gradients(plan.length, plan.chunk)


# Under `jax.checkpoint`, the first of the two forward passes then saves nothing.
_attend.defvjp(_forward, _backward, optimize_remat=True)


def _states(plan: Plan, batch: int) -> jax.ShapeDtypeStruct:
    shape = batch, plan.heads, plan.stretches, plan.key_dim, plan.value_dim
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _launch(
    plan: Plan,
    interpret: bool,
    kernel: Any,
    inputs: list,
    outputs: list,
    in_place: dict[int, int] | None = None,
) -> list[Any]:
    return launch(
        kernel,
        inputs,
        outputs,
        plan,
        programs_per_row=plan.heads * plan.parts,
        warps=plan.warps,
        stages=plan.stages,
        in_place=in_place,
        interpret=interpret,
    )
