"""The walks of the numerator: two kernels, each in either direction.

A token reads with x what the tokens up to it wrote with y and a payload:

    kernel         direction   x   y   payload   probe   result
    taylor_values  forward     q   k   v                 out
    taylor_values  reverse     k   q   d_out             dv
    taylor_slopes  forward     q   k   v         d_out   dq, from other chunks
    taylor_slopes  reverse     k   q   d_out     v       dk, from other chunks

Each query's share is divided by its denominator. That and all other gates scale what a kernel has
computed, so that loaded tiles go from memory straight into products.
"""

import triton
import triton.language as tl

from pallas_kernels.core.triton_tiles import load_tile, own_chunks, own_strip, split_dot, store_tile
from pallas_kernels.taylor.triton import chunk, features


@triton.jit
def taylor_values(
    readers: tl.tensor,
    writers: tl.tensor,
    payloads: tl.tensor,
    reciprocals: tl.tensor,
    sums_in: tl.tensor,
    documents: tl.tensor,
    counts: tl.tensor,
    log_decay: tl.tensor,
    gate: tl.tensor,
    results: tl.tensor,
    sums_out: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A strip of each reader's weighted sum of payloads."""
    columns = own_strip(plan) * plan.strip + tl.arange(0, plan.strip)
    count, rate = chunk.load_count(counts, plan), chunk.load_rate(log_decay, plan)
    sums = features.load(sums_in, plan)
    # Hoisted out of the loop, the one-hot matrices would take too many registers.
    for step in tl.range(own_chunks(plan)[1], disable_licm=True):
        start = chunk.chunk_start(step, plan)
        x, y = chunk.load_pair(readers, writers, start, plan)
        payload = load_tile(payloads, start, columns, plan.value_dim, plan)
        read, write, keep = _gates(reciprocals, documents, count, rate, gate, start, plan)

        dims = _opaque_dims(reciprocals, start, plan)
        if not plan.summary:
            out = read[:, None] * features.read(sums, x, dims, plan)
            weights = chunk.decay_pairs(chunk.weights(x, y, documents, start, plan), rate, plan)
            weights = chunk.forget_pairs(weights, gate, start, plan)
            reciprocal = chunk.load_scalars(reciprocals, start, plan)
            if plan.reverse:  # Nothing is subtracted from dv, so its weights may be rounded.
                weights = (weights * reciprocal[None, :]).to(x.dtype)
            else:
                weights *= reciprocal[:, None]
            out = split_dot(weights, payload, out, plan)
            store_tile(results, start, columns, plan.value_dim, out, plan)
        sums = features.write(sums, y, payload, write, keep, dims, plan)
    if plan.has_moments or plan.summary:
        features.store(sums_out, sums, plan)


@triton.jit
def taylor_slopes(
    readers: tl.tensor,
    writers: tl.tensor,
    payloads: tl.tensor,
    probes: tl.tensor,
    reciprocals: tl.tensor,
    sums_in: tl.tensor,
    documents: tl.tensor,
    counts: tl.tensor,
    log_decay: tl.tensor,
    gate: tl.tensor,
    history_in: tl.tensor,
    results: tl.tensor,
    history_out: tl.tensor,
    flows: tl.tensor,
    carried: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A strip's share of the readers' gradient through the sums.

    With a forget gate it also gives each reader's flow through the sums. Going forward it keeps
    the sums that enter each chunk, and in reverse it meets them, for the flow `carried` over it.
    """
    strip = own_strip(plan)
    columns = strip * plan.strip + tl.arange(0, plan.strip)
    share = strip * plan.span + tl.arange(0, plan.span)
    count, rate = chunk.load_count(counts, plan), chunk.load_rate(log_decay, plan)
    sums = features.load(sums_in, plan)
    for step in tl.range(own_chunks(plan)[1], disable_licm=True):
        start = chunk.chunk_start(step, plan)
        x, y = chunk.load_pair(readers, writers, start, plan)
        payload = load_tile(payloads, start, columns, plan.value_dim, plan)
        probe = load_tile(probes, start, columns, plan.value_dim, plan)
        read, write, keep = _gates(reciprocals, documents, count, rate, gate, start, plan)

        dims = _opaque_dims(reciprocals, start, plan)
        dx, value = features.slope(sums, x, probe, dims, plan)
        store_tile(results, start, share, plan.strips * plan.span, read[:, None] * dx, plan)
        if plan.has_gate:
            tl.store(chunk.line(flows, start, strip, plan.strips, plan), read * value)
            if plan.reverse:
                flow = keep * features.meet(history_in, start, sums, plan)
                tl.store(chunk.record(carried, start, plan.strips, plan) + strip, flow)
            else:
                features.remember(history_out, start, sums, plan)
        sums = features.write(sums, y, payload, write, keep, dims, plan)


@triton.jit
def _opaque_dims(reciprocals: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """0, 1, 2, …, plus a zero that the assembler cannot know to be one.

    It would otherwise keep every one-hot matrix in registers through the loop, and spill.
    """
    return tl.arange(0, plan.span) + (tl.load(reciprocals + start) < 0).to(tl.int32)


@triton.jit
def _gates(
    reciprocals: tl.tensor,
    documents: tl.tensor,
    count: tl.tensor,
    rate: tl.tensor,
    gate: tl.tensor,
    start: tl.tensor,
    plan: tl.constexpr,
) -> tuple:
    gates = chunk.decayed(chunk.load_gates(documents, count, start, plan), rate, count, start, plan)
    return chunk.weigh_queries(chunk.forgetting(gates, gate, start, plan), reciprocals, start, plan)
