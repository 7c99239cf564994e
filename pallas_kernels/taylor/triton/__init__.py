"""Taylor attention for NVIDIA GPUs from Ampere on, in Triton.

One program walks along one strip of one head's value columns, a chunk of tokens at a time.
Within a chunk it forms the weights 1 + s + s²/2 directly. Earlier chunks reach it through
float32 sums, which stay on the chip from the first token to the last, as do the features.

The weight is symmetric in q and k, so dv is the same walk in reverse with their roles swapped.
A second kernel differentiates the read, and gives dq going forward and dk in reverse. Besides
the inputs and the output, the backward pass needs only each token's denominator.

    walks.py                       the two kernels
    numerator.py, denominator.py   the features, and the sums over other chunks
    chunk.py                       addresses, causality, documents and decay
    decode.py                      the kernel for one token
    plan.py                        compile-time constants
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton

from pallas_kernels.gradients import with_gradient_of
from pallas_kernels.segments import PADDING
from pallas_kernels.taylor import xla
from pallas_kernels.taylor.features import Moments, coefficients
from pallas_kernels.taylor.triton.decode import taylor_decode
from pallas_kernels.taylor.triton.numerator import DIM
from pallas_kernels.taylor.triton.plan import Plan
from pallas_kernels.taylor.triton.walks import taylor_slopes, taylor_values
from pallas_kernels.triton_call import launch

MAX_VALUE_DIM = 256
TILES = [
    {"chunk": chunk, "strip": strip, "warps": warps, "stages": stages}
    for chunk, strip, warps in ((32, 32, 4), (32, 64, 4), (64, 32, 4), (64, 64, 4), (64, 64, 8))
    for stages in (1, 2)
]


def unsupported(q: jax.Array, v: jax.Array) -> str | None:
    """Why these kernels cannot take such arrays, or None if they can."""
    if q.shape[-1] != DIM.value:
        return f"needs queries and keys of width {DIM.value}"
    if v.shape[-1] > MAX_VALUE_DIM:
        return f"needs a value width of at most {MAX_VALUE_DIM}"
    return None


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments | None,
    documents: jax.Array | None,
    log_decay: jax.Array | None,
    *,
    interpret: bool = False,
    chunk: int | None = None,
    strip: int = 64,
    warps: int = 4,
    stages: int = 2,
) -> tuple[jax.Array, Moments | None]:
    """Computes `reference.attend`. `chunk` and `strip` are powers of two from 16."""
    batch, length, heads, value_dim = v.shape
    padded_width = max(16, triton.next_power_of_2(value_dim))
    plan = Plan(
        length,
        heads,
        value_dim,
        chunk=chunk or {"bfloat16": 64, "float16": 32, "float32": 16}[v.dtype.name],
        strip=min(strip, padded_width),
        precision="ieee" if v.dtype == jnp.float32 else "tf32",
        has_moments=moments is not None,
        has_documents=documents is not None,
        has_decay=log_decay is not None,
    )
    if moments is not None and length == 1:
        if documents is None:
            documents = jnp.zeros((batch, 1), jnp.int32)
        step = functools.partial(_decode, dataclasses.replace(plan, strip=padded_width), interpret)
        return with_gradient_of(xla.decode, step)(q, k, v, moments, documents, log_decay)

    counts = None if documents is None else (documents != PADDING).sum(axis=1, dtype=jnp.int32)
    context = (documents, counts, _per_row(log_decay, batch))
    return _attend(_Walker(plan, warps, stages, interpret), q, k, v, moments, context)


class _Walker(NamedTuple):
    """Launches a program for each strip of each head."""

    plan: Plan
    warps: int
    stages: int
    interpret: bool

    def __call__(self, kernel: Any, inputs: tuple, outputs: tuple, reverse: bool = False) -> list:
        return launch(
            kernel,
            inputs,
            outputs,
            dataclasses.replace(self.plan, reverse=reverse),
            programs_per_row=self.plan.heads * self.plan.strips,
            warps=self.warps,
            stages=self.stages,
            interpret=self.interpret,
        )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(walk: _Walker, *inputs: Any) -> tuple[jax.Array, Moments | None]:
    return _forward(walk, *inputs)[0]


def _forward(
    walk: _Walker, q: jax.Array, k: jax.Array, v: jax.Array, moments: Moments | None, context: tuple
) -> tuple:
    batch, length, heads, _ = v.shape
    sums = moments or (None, None)
    per_token = jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
    out, reciprocal, *final = walk(
        taylor_values, (q, k, v, None, *sums, *context), (v, per_token, *sums)
    )
    return (out, moments and Moments(*final)), (q, k, v, moments, context, out, reciprocal)


def _backward(walk: _Walker, saved: tuple, cotangents: tuple) -> tuple:
    q, k, v, moments, context, out, reciprocal = saved
    d_out, d_moments = cotangents
    along_out = (d_out.astype(jnp.float32) * out).sum(axis=-1)
    scalars = (reciprocal, -reciprocal * along_out.mT)
    # The walks apply the coefficients on reading, but the moments' gradient already has them.
    weights = coefficients(DIM.value)
    weights = np.where(weights > 0, weights, np.float32(1))
    sums, d_sums = moments or (None, None), _scaled(d_moments, 1 / weights) or (None, None)
    strips = walk.plan.strips
    shares = jax.ShapeDtypeStruct(
        (*q.shape[:3], strips, DIM.value), q.dtype if strips == 1 else jnp.float32
    )

    dq, _ = walk(taylor_slopes, (q, k, v, d_out, *scalars, *sums, *context), (shares, None))
    dk, d_denominator = walk(
        taylor_slopes,
        (k, q, d_out, v, *scalars, *d_sums, *context),
        (shares, sums[1]),
        reverse=True,
    )
    dv, _, d_numerator, _ = walk(
        taylor_values,
        (k, q, d_out, reciprocal, *d_sums, *context),
        (v, None, sums[0], None),
        reverse=True,
    )
    dq, dk = (x.sum(axis=3).astype(q.dtype) for x in (dq, dk))
    return dq, dk, dv, _scaled(moments and Moments(d_numerator, d_denominator), weights), None


_attend.defvjp(_forward, _backward)


def _decode(
    plan: Plan,
    interpret: bool,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments,
    documents: jax.Array,
    log_decay: jax.Array | None,
) -> tuple[jax.Array, Moments]:
    out, *sums = launch(
        taylor_decode,
        (q, k, v, *moments, documents, _per_row(log_decay, len(q))),
        (v, *moments),
        plan,
        programs_per_row=plan.heads,
        warps=4,
        stages=1,
        in_place={3: 1, 4: 2},
        interpret=interpret,
    )
    return out, Moments(*sums)


def _per_row(log_decay: jax.Array | None, batch: int) -> jax.Array | None:
    return None if log_decay is None else jnp.broadcast_to(log_decay, (batch, len(log_decay)))


def _scaled(moments: Moments | None, weights: np.ndarray) -> Moments | None:
    return moments and Moments(moments.numerator * weights[:, None], moments.denominator * weights)
