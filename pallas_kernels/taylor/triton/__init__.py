"""Taylor attention for NVIDIA GPUs from Ampere on, in Triton.

One program walks along one strip of one head's value columns, a chunk of tokens at a time.
Within a chunk it forms the weights 1 + s + s²/2 directly. Earlier chunks reach it through
float32 sums, which stay on the chip from the first token to the last, as do the features.
The denominator has light walks of its own, which leaves the registers to the numerator. With
`stretches`, it is split into that many, and the numerator until it has as many programs.

The weight is symmetric in q and k, so dv is the same walk in reverse with their roles swapped.
Other walks differentiate the read, for dq going forward and for dk in reverse. What pairs within
a chunk add to those two needs no sums, and is computed in parallel. Besides the inputs and the
output, the backward pass needs only each token's denominator. A forget gate's gradient also needs
the sums that enter each chunk, which the walk for dq hands to the one for dk.

    numerator.py, denominator.py   the walks
    local.py                       gradients within a chunk
    flows.py                       a forget gate, and its gradient
    decode.py                      the kernel for one token
    features.py                    the features, and the numerator's sums
    chunk.py                       addresses, causality, documents and decay
    plan.py                        compile-time constants
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton

from pallas_kernels.core.chips import target_chip
from pallas_kernels.core.dispatch import Avoidable
from pallas_kernels.core.segments import PADDING
from pallas_kernels.core.stretches import edges, entering, none_empty
from pallas_kernels.core.triton_call import launch
from pallas_kernels.taylor.features import Moments, coefficients, wrong_width
from pallas_kernels.taylor.stretches import kept_by_stretches
from pallas_kernels.taylor.triton.decode import taylor_decode
from pallas_kernels.taylor.triton.denominator import taylor_denominator, taylor_denominator_slopes
from pallas_kernels.taylor.triton.flows import (
    Walked,
    gate_lines,
    gather_flows,
    per_chunk,
    walk_shapes,
)
from pallas_kernels.taylor.triton.local import LINES, taylor_local_slopes
from pallas_kernels.taylor.triton.numerator import taylor_slopes, taylor_values
from pallas_kernels.taylor.triton.plan import Plan

DIMS = (8, 16, 24, 32)
MAX_VALUE_DIM = 256
# Wider strips would spill registers, though they make the features less often.
STRIP = 16
TILES = [{"chunk": 64, "strip": 32}]


def unsupported(q: jax.Array, v: jax.Array, gated: bool = False) -> str | None:
    """Why these kernels cannot take such arrays, or None if they can."""
    if q.shape[-1] > DIMS[-1]:
        return wrong_width(q.shape[-1], f"at most {DIMS[-1]}")
    # The interpreter has no registers to run out of.
    if q.shape[-1] > 16 and v.dtype != jnp.bfloat16 and target_chip().family != "cpu":
        return Avoidable("would spill at a feature width above 16, except in bfloat16")
    if v.shape[-1] > MAX_VALUE_DIM:
        return f"needs a value width of at most {MAX_VALUE_DIM}"
    if v.shape[1] * v.shape[2] * max(v.shape[3], q.shape[3]) >= 2**31:
        return "needs fewer than 2³¹ values in a row of the batch"
    return None


def has_room(case: Any) -> bool:
    """Otherwise `TILES` would spill by the kilobyte, and take minutes to compile."""
    return case.dtype == "bfloat16" and case.dim <= 16 and not case.precise


def blocks(case: Any) -> int:
    """Of the denominator's walks, in one stretch."""
    return case.batch * case.heads


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments | None,
    documents: jax.Array | None,
    log_decay: jax.Array | None,
    gate: jax.Array | None = None,
    *,
    interpret: bool = False,
    scale: float | None = None,
    chunk: int | None = None,
    strip: int | None = None,
    stretches: int = 1,
    warps: int = 4,
    stages: int | None = None,
) -> tuple[jax.Array, Moments | None]:
    """Computes `reference.attend`. `chunk` and `strip` are powers of two from 16."""
    usual_chunk, usual_strip = _default_tile(q, v, interpret)
    stages = stages or (1 if q.shape[-1] > 16 else 2)  # Loading ahead takes registers too.
    tiles = chunk or usual_chunk, strip or usual_strip
    plan = _plan(q, v, moments, documents, log_decay, gate, *tiles, scale)
    counts = None if documents is None else (documents != PADDING).sum(axis=1, dtype=jnp.int32)
    lines = None if gate is None else gate_lines(gate, plan)
    context = (documents, counts, _per_row(log_decay, len(v)), lines)

    def launcher(split: Any, stretches: int) -> _Launcher:
        stretches = none_empty(stretches, plan.chunks)
        own = dataclasses.replace(plan, split=split, stretches=stretches)
        return _Launcher(own, warps, stages, interpret)

    def kept(run: _Launcher) -> Moments:
        ends = edges(plan.length, plan.chunk, run.plan.stretches)
        return kept_by_stretches(ends, plan.length, documents, log_decay, gate)

    wide, light = launcher("strips", -(-stretches // plan.strips)), launcher("nothing", stretches)
    factors = Moments(kept(wide).numerator, kept(light).denominator)
    return _attend(wide, light, q, k, v, moments, gate, context, factors)


def _plan(
    q: jax.Array,
    v: jax.Array,
    moments: Any,
    documents: Any,
    log_decay: Any,
    gate: Any,
    chunk: int,
    strip: int,
    scale: float | None = None,
) -> Plan:
    _, length, heads, width = v.shape
    return Plan(
        length,
        heads,
        q.shape[-1],
        scale or q.shape[-1] ** -0.5,
        width,
        chunk=chunk,
        strip=min(strip, max(16, triton.next_power_of_2(width))),
        operand="bf16" if v.dtype == jnp.bfloat16 else "fp32",
        has_moments=moments is not None,
        has_documents=documents is not None,
        has_decay=log_decay is not None,
        has_gate=gate is not None,
    )


def _default_tile(q: jax.Array, v: jax.Array, interpret: bool) -> tuple[int, int]:
    """The largest chunk and strip that do not spill."""
    if interpret:  # The interpreter pays by the step.
        return 64, 64
    if q.shape[-1] > 16 or v.dtype != jnp.bfloat16:
        return 16, STRIP
    return 64 if target_chip().family == "hopper" else 32, STRIP


class _Launcher(NamedTuple):
    plan: Plan
    warps: int
    stages: int
    interpret: bool

    def __call__(self, kernel: Any, inputs: tuple, outputs: tuple, **changes: Any) -> list:
        plan = dataclasses.replace(self.plan, **changes)
        return launch(
            kernel,
            inputs,
            outputs,
            plan,
            programs_per_row=plan.heads * plan.parts,
            warps=self.warps,
            stages=self.stages,
            interpret=self.interpret,
        )

    def first_sums(
        self, summarise: Callable[..., list], first: jax.Array | None, kept: jax.Array, **way: bool
    ) -> jax.Array | None:
        """The sums with which each walk starts. `summarise` is a `walk` that lacks its sums."""
        if self.plan.stretches == 1:
            return None if first is None else first[:, :, None]
        added = summarise(None, summary=True, **way)[1]
        return entering(first, added, kept, **way)

    def sums(self, batch: int) -> jax.ShapeDtypeStruct:
        plan = self.plan
        columns = (plan.value_dim,) if plan.split == "strips" else ()
        shape = batch, plan.heads, plan.stretches, plan.features, *columns
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def walk(
        self, kernel: Any, before: tuple, after: tuple, outputs: tuple, sums: Any, **changes: Any
    ) -> list:
        """For a kernel that takes its sums between two lists of inputs, and gives them second."""
        last = None if sums is None else self.sums(len(sums))
        outputs = outputs[0], last, *outputs[1:]
        if changes.get("summary"):
            outputs = None, self.sums(len(before[0])), *[None] * len(outputs[2:])
        changes["has_moments"] = sums is not None
        return self(kernel, (*before, sums, *after), outputs, **changes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(wide: _Launcher, light: _Launcher, *inputs: Any) -> tuple[jax.Array, Moments | None]:
    return _forward(wide, light, *inputs, saves=False)[0]


def _forward(
    wide: _Launcher,
    light: _Launcher,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments | None,
    gate: jax.Array | None,
    context: tuple,
    kept: Moments,
    *,
    saves: bool = True,
) -> tuple:
    """The kernels read the gate from `context`. It is an argument only to take its gradient."""
    documents, counts, _, lines = context
    batch, length, heads, _ = v.shape
    numerator, denominator = moments or (None, None)
    per_token = jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
    masks = documents, counts, lines
    walk = functools.partial(light.walk, taylor_denominator, (q, k), masks, (per_token,))
    denominator = light.first_sums(walk, denominator, kept.denominator)
    reciprocals, last_denominator = walk(denominator)

    out = jax.ShapeDtypeStruct(v.shape, jnp.float32 if saves else v.dtype)
    walk = functools.partial(wide.walk, taylor_values, (q, k, v, reciprocals), context, (out,))
    numerator = wide.first_sums(walk, numerator, kept.numerator)
    out, last_numerator = walk(numerator)
    final = moments and Moments(last_numerator[:, :, -1], last_denominator[:, :, -1])
    saved = q, k, v, (numerator, denominator), context, kept, out, reciprocals
    return (out.astype(v.dtype), final), saved


def _backward(wide: _Launcher, light: _Launcher, saved: tuple, cotangents: tuple) -> tuple:
    q, k, v, (numerator, denominator), context, kept, out, reciprocals = saved
    documents, counts, log_decay, lines = context
    (d_out, d_moments), plan = cotangents, wide.plan
    part = jax.ShapeDtypeStruct(q.shape, jnp.float32)
    shares = jax.ShapeDtypeStruct((*q.shape[:3], plan.strips, plan.span), jnp.float32)
    local_flows = None if lines is None else per_chunk(len(q), plan, LINES.value, plan.chunk)
    local_dq, local_dk, d_denominators, local_flows = wide(
        taylor_local_slopes,
        (q, k, v, out, d_out, reciprocals, documents, log_decay, lines),
        (part, part, reciprocals, local_flows),
        split="chunks",
    )

    def wide_slopes(tokens: tuple, sums: Any, earlier: Walked, reverse: bool) -> tuple:
        # With two wide tiles a step, loading ahead makes Ampere spill.
        shallow = wide._replace(stages=max(wide.stages - 1, 1))
        if plan.operand == "fp32":  # Its operands need the registers of twice the warps.
            shallow = shallow._replace(warps=2 * wide.warps)
        by_strip, *walked = shallow(
            taylor_slopes,
            (*tokens, reciprocals, sums, *context, earlier.history),
            (shares, *walk_shapes(v, plan, reverse)[0]),
            reverse=reverse,
            has_moments=sums is not None,
        )
        return by_strip.sum(axis=3)[..., : plan.dim], Walked(*walked)

    def light_slopes(
        pair: tuple, earlier: Walked, sums: Any, reverse: bool, **changes: Any
    ) -> list:
        before, after = (*pair, d_denominators), (documents, counts, lines, earlier.history)
        outputs = part, *walk_shapes(v, plan, reverse)[1]
        kernel = taylor_denominator_slopes
        return light.walk(kernel, before, after, outputs, sums, reverse=reverse, **changes)

    wide_dq, wide_forward = wide_slopes((q, k, v, d_out), numerator, Walked(), reverse=False)
    light_dq, _, *walked = light_slopes((q, k), Walked(), denominator, reverse=False)
    light_forward = Walked(*walked)

    # The walks apply the coefficients on reading, but the moments' gradient already has them.
    weights = coefficients(plan.dim, plan.scale)
    weights = np.where(weights > 0, weights, np.float32(1))
    d_numerator, d_denominator = _scaled(d_moments, 1 / weights) or (None, None)
    walk = functools.partial(wide.walk, taylor_values, (k, q, d_out, reciprocals), context, (v,))
    d_numerator = wide.first_sums(walk, d_numerator, kept.numerator, reverse=True)
    wide_dk, wide_reverse = wide_slopes((k, q, d_out, v), d_numerator, wide_forward, reverse=True)
    dv, d_numerator = walk(d_numerator, reverse=True)
    walk = functools.partial(light_slopes, (k, q), light_forward)
    d_denominator = light.first_sums(walk, d_denominator, kept.denominator, reverse=True)
    light_dk, d_denominator, *walked = walk(d_denominator, reverse=True)

    if d_moments is not None:
        d_moments = _scaled(Moments(d_numerator[:, :, 0], d_denominator[:, :, 0]), weights)
    dq, dk, d_gate = light_dq + wide_dq + local_dq, light_dk + wide_dk + local_dk, None
    if lines is not None:
        flows = local_flows, (wide_forward, light_forward), (wide_reverse, Walked(*walked))
        own_dq, own_dk, d_gate = gather_flows(q, k, reciprocals, *flows, plan.scale)
        dq, dk = dq + own_dq, dk + own_dk
    return dq.astype(q.dtype), dk.astype(k.dtype), dv, d_moments, d_gate, None, None


# Under `jax.checkpoint`, the first of the two forward passes then saves nothing.
_attend.defvjp(_forward, _backward, optimize_remat=True)


def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    moments: Moments,
    documents: jax.Array,
    log_decay: jax.Array | None,
    gate: jax.Array | None = None,
    *,
    interpret: bool,
) -> tuple[jax.Array, Moments]:
    """Computes `xla.decode`."""
    plan = _plan(q, v, moments, documents, log_decay, gate, 1, MAX_VALUE_DIM)
    out, *sums = launch(
        taylor_decode,
        (q, k, v, *moments, documents, _per_row(log_decay, len(q)) if gate is None else gate),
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
