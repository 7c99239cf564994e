"""Taylor attention for NVIDIA Hopper GPUs, in Pallas Mosaic GPU.

One warpgroup walks along one head, 64 tokens at a time. Within a chunk it forms the weights
1 + s + s²/2 directly. Earlier chunks reach it through the sums Σ features(k) ⊗ v and
Σ features(k), which stay on the chip from the first token to the last, as do the features.

The backward pass is two more walks of that kind: one forward, which rebuilds the sums and
gives dq, and one in reverse, whose sums run over queries and give dk and dv. Besides the
inputs and the output, it needs only each token's denominator.

`wgmma` has no true float32, so each operand that a kernel has computed is split into bfloat16
parts. That leaves registers for the sums of 32 value columns. Wider values are cut into strips,
each an independent head with the same queries and keys.

    forward.py, backward.py   the mathematics of one chunk
    decode.py                 one token, in a kernel of its own
    sums.py                   the features, and the sums over earlier chunks
    chunk.py                  causality, documents and decay
    walk.py                   the grid, and the copies to and from the chip
    tiles.py                  registers, shared memory and `wgmma`
    launch.py                 the settings of the compiler and the interpreter
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core.dispatch import Avoidable
from pallas_kernels.core.stretches import none_empty
from pallas_kernels.taylor.features import Moments, wrong_width
from pallas_kernels.taylor.hopper.backward import Residuals, backward
from pallas_kernels.taylor.hopper.decode import MAX_DECODE_WIDTH as MAX_DECODE_WIDTH
from pallas_kernels.taylor.hopper.decode import decode as decode
from pallas_kernels.taylor.hopper.forward import forward
from pallas_kernels.taylor.hopper.tiles import CHUNK, DIM
from pallas_kernels.taylor.hopper.walk import strip_count

MAX_GRID_SIDE = 65_535


def unsupported(q: jax.Array, v: jax.Array, gated: bool = False) -> str | None:
    """Why these kernels cannot take such arrays, or None if they can."""
    if gated:
        return "takes no log_decay"
    # wgmma rounds float32 to TF32, and the sums outgrow float16.
    if q.dtype != jnp.bfloat16 or v.dtype != jnp.bfloat16:
        return Avoidable("needs bfloat16")
    if q.shape[-1] != DIM:
        return wrong_width(q.shape[-1], str(DIM))
    if v.shape[-1] % 16:
        return "needs a value width that is a multiple of 16"
    if max(q.shape[0], q.shape[2]) > MAX_GRID_SIDE:
        return f"takes at most {MAX_GRID_SIDE} rows and heads"
    return None


def blocks(case: Any) -> int:
    """Of a walk, in one stretch."""
    return case.batch * case.heads * strip_count(case.tokens(case.heads, case.value_dim))


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments | None,
    documents: jax.Array | None,
    log_decay: jax.Array | None,
    *,
    interpret: bool = False,
    stretches: int = 1,
) -> tuple[jax.Array, Moments | None]:
    """Computes `reference.attend`, without a gate."""
    stretches = none_empty(stretches, -(-q.shape[1] // CHUNK))
    return _attend(interpret, stretches, q, k, v, moments, documents, log_decay)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(interpret: bool, stretches: int, *inputs: Any) -> tuple[jax.Array, Moments | None]:
    return forward(*inputs, stretches=stretches, keep_denominator=False, interpret=interpret)[:2]


def _attend_and_save(
    interpret: bool, stretches: int, *inputs: Any
) -> tuple[tuple[jax.Array, Moments | None], Residuals]:
    q, k, v, _, documents, log_decay = inputs
    out, moments, reciprocal, first = forward(
        *inputs, stretches=stretches, keep_denominator=True, interpret=interpret
    )
    saved = Residuals._make((q, k, v, first, documents, log_decay, out, reciprocal))
    return (out.astype(v.dtype), moments), saved


def _pull_back(
    interpret: bool, stretches: int, saved: Residuals, cotangents: tuple
) -> tuple[Any, ...]:
    return *backward(saved, *cotangents, stretches=stretches, interpret=interpret), None, None


# Under `jax.checkpoint`, the first of the two forward passes then saves nothing.
_attend.defvjp(_attend_and_save, _pull_back, optimize_remat=True)
