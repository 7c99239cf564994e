"""The selective scan for NVIDIA GPUs from Ampere on, in Triton.

One program walks along a strip of one row's channels, a token at a time, with their states in
registers. The forward pass keeps the state with which each chunk starts. The backward pass takes
the chunks in reverse, and rebuilds the states of one in registers. Each strip writes its own share
of the gradients of b and c, so no atomics are needed and the results repeat exactly.

    walks.py   the kernels: forward, backward, and one token
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton

from pallas_kernels.core.triton_call import launch
from pallas_kernels.selective.reference import Tokens
from pallas_kernels.selective.triton import walks

MAX_STATE_DIM = 64
# A thread holds a chunk of states in the backward pass, so more of either would spill.
CHUNK, ENTRIES_PER_THREAD = 8, 4
WARPS, THREADS_PER_WARP, NARROWEST_STRIP = 4, 32, 16


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a kernel knows when it is compiled.

    Attributes:
        rows: `state_dim`, rounded up to a power of two and to whole warps.
        strip: the channels that one program owns.
        save: whether the forward pass writes out the state with which each chunk starts.
    """

    length: int
    state_dim: int
    channels: int
    rows: int
    strip: int
    chunk: int = CHUNK
    save: bool = False

    @property
    def strips(self) -> int:
        return -(-self.channels // self.strip)

    @property
    def warp_levels(self) -> int:
        """How often the warps' shares of a sum over rows are added in pairs."""
        return (self.rows // walks.WARP_ROWS.value).bit_length() - 1

    @property
    def chunks(self) -> int:
        return -(-self.length // self.chunk)


def unsupported(u: jax.Array, a: jax.Array) -> str | None:
    """Why these kernels cannot take such arrays, or None if they can."""
    if a.shape[0] > MAX_STATE_DIM:
        return f"needs a state_dim of at most {MAX_STATE_DIM}"
    return None


def scan(
    tokens: Tokens, a: jax.Array, states: jax.Array, *, interpret: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Computes `reference.scan`."""
    # A kernel's arrays all lead with the batch.
    return _scan(interpret, tokens, jnp.broadcast_to(a, states.shape), states)


def decode(
    tokens: Tokens, a: jax.Array, states: jax.Array, *, interpret: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Computes `reference.scan` for one token, in one pass over the states, in place."""
    # The whole batch is one row here, so that `a` is not copied for each sequence.
    inputs = [x[None] for x in (*tokens, a, states)]
    plan = dataclasses.replace(_plan(tokens, interpret), length=len(states))
    y, states = _launch(
        walks.selective_decode,
        inputs,
        (inputs[0], inputs[-1]),
        plan,
        interpret,
        programs_per_row=plan.length * plan.strips,
        in_place={6: 1},
    )
    return y[0], states[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(interpret: bool, tokens: Tokens, a: jax.Array, states: jax.Array) -> tuple:
    return _forward(interpret, tokens, a, states, save=False)[0]


def _forward(
    interpret: bool, tokens: Tokens, a: jax.Array, states: jax.Array, save: bool = True
) -> tuple[tuple, tuple]:
    plan = dataclasses.replace(_plan(tokens, interpret), save=save)
    shape = jax.ShapeDtypeStruct((len(a), plan.chunks, *a.shape[1:]), jnp.float32)
    outputs = tokens.u, states, shape if save else None
    y, last, firsts = _launch(
        walks.selective_forward, (*tokens, a, states), outputs, plan, interpret
    )
    return (y, last), (tokens, a, firsts)


def _backward(interpret: bool, saved: tuple, cotangents: tuple) -> tuple:
    tokens, a, firsts = saved
    plan = _plan(tokens, interpret)
    shares = jax.ShapeDtypeStruct((len(a), plan.strips, *tokens.b.shape[1:]), jnp.float32)
    inputs, outputs = (*tokens, a, firsts, *cotangents), (*tokens[:2], shares, shares, a, a)
    du, d_step, db, dc, da, d_first = _launch(
        walks.selective_backward, inputs, outputs, plan, interpret
    )
    db, dc = (x.sum(axis=1).astype(tokens.b.dtype) for x in (db, dc))
    return Tokens(du, d_step, db, dc, jnp.zeros_like(tokens.forget)), da, d_first


# Under `jax.checkpoint`, the first of the two forward passes then saves nothing.
_scan.defvjp(_forward, _backward, optimize_remat=True)


def _plan(tokens: Tokens, interpret: bool) -> Plan:
    (_, length, channels), size = tokens.u.shape, tokens.b.shape[2]
    rows = max(triton.next_power_of_2(size), walks.WARP_ROWS.value)
    whole = triton.next_power_of_2(channels)
    # The interpreter pays by the program, so it gets two.
    strip = whole // 2 if interpret else WARPS * THREADS_PER_WARP * ENTRIES_PER_THREAD // rows
    return Plan(length, size, channels, rows, max(min(strip, whole), NARROWEST_STRIP))


def _launch(
    kernel: Any, inputs: Any, outputs: Any, plan: Plan, interpret: bool, **options: Any
) -> list:
    warps = max(plan.rows * plan.strip // (THREADS_PER_WARP * ENTRIES_PER_THREAD), 1)
    options = {"programs_per_row": plan.strips, "warps": warps, "stages": 1} | options
    return launch(kernel, inputs, outputs, plan, interpret=interpret, **options)
