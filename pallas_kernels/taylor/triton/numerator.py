"""The walks of the numerator: two kernels, each in either direction.

A token reads with x what the tokens up to it wrote with y and a payload:

    kernel         direction   x   y   payload   probe   result
    taylor_values  forward     q   k   v                 out
    taylor_values  reverse     k   q   d_out             dv
    taylor_slopes  forward     q   k   v         d_out   dq, from other chunks
    taylor_slopes  reverse     k   q   d_out     v       dk, from other chunks

Each query's share is divided by its denominator. That and all other gates scale the narrow
operand, so that wide tiles go from memory straight into products.
"""

import triton
import triton.language as tl

from pallas_kernels.taylor.triton import chunk, features
from pallas_kernels.taylor.triton.chunk import DIM, dot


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
    results: tl.tensor,
    sums_out: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A strip of each reader's weighted sum of payloads."""
    columns = chunk.locate(plan)[2] * plan.strip + tl.arange(0, plan.strip)
    count, rate = chunk.load_count(counts, plan), chunk.load_rate(log_decay, plan)
    sums = features.load(sums_in, plan)
    # Hoisted out of the loop, the one-hot matrices would take too many registers.
    for step in tl.range(plan.chunks, disable_licm=True):
        start = chunk.chunk_start(step, plan)
        x, y = chunk.load_pair(readers, writers, start, plan)
        payload = chunk.load_tile(payloads, start, columns, plan.value_dim, plan)
        read, write, keep = _gates(reciprocals, documents, count, rate, start, plan)

        weights = chunk.decay_pairs(chunk.weights(x, y, documents, start, plan), rate, plan)
        reciprocal = chunk.load_scalars(reciprocals, start, plan)
        weights *= reciprocal[None, :] if plan.reverse else reciprocal[:, None]
        out = features.read(sums, x, read, dot(weights.to(x.dtype), payload, None, plan), plan)
        chunk.store_tile(results, start, columns, plan.value_dim, out, plan)
        sums = features.write(sums, y, payload, write, keep, plan)
    if plan.has_moments:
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
    results: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A strip's share of the readers' gradient through the sums."""
    strip = chunk.locate(plan)[2]
    columns, share = strip * plan.strip + tl.arange(0, plan.strip), strip * DIM + tl.arange(0, DIM)
    count, rate = chunk.load_count(counts, plan), chunk.load_rate(log_decay, plan)
    sums = features.load(sums_in, plan)
    for step in tl.range(plan.chunks, disable_licm=True):
        start = chunk.chunk_start(step, plan)
        x, y = chunk.load_pair(readers, writers, start, plan)
        payload = chunk.load_tile(payloads, start, columns, plan.value_dim, plan)
        probe = chunk.load_tile(probes, start, columns, plan.value_dim, plan)
        read, write, keep = _gates(reciprocals, documents, count, rate, start, plan)

        dx = read[:, None] * features.slope(sums, x, probe, plan)
        chunk.store_tile(results, start, share, plan.strips * DIM, dx, plan)
        sums = features.write(sums, y, payload, write, keep, plan)


@triton.jit
def _gates(
    reciprocals: tl.tensor,
    documents: tl.tensor,
    count: tl.tensor,
    rate: tl.tensor,
    start: tl.tensor,
    plan: tl.constexpr,
) -> tuple:
    gates = chunk.decayed(chunk.load_gates(documents, count, start, plan), rate, count, start, plan)
    return chunk.weigh_queries(gates, reciprocals, start, plan)
