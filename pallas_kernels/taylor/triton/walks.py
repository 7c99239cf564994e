"""The two kernels that walk along a head, each in either direction.

A token reads with x what the tokens up to it wrote with y and a payload:

    kernel         direction   x   y   payload   probe   result
    taylor_values  forward     q   k   v                 out
    taylor_values  reverse     k   q   g                 dv
    taylor_slopes  forward     q   k   v         g       dq
    taylor_slopes  reverse     k   q   g         v       dk

g = d_out / denominator is the gradient of the numerator. Kernels take d_out and the reciprocal
apart, and scale the other operand, so that wide tiles go from memory straight into products.
"""

import triton
import triton.language as tl

from pallas_kernels.taylor.triton import chunk, denominator, numerator
from pallas_kernels.taylor.triton.numerator import DIM, SCALE, dot


@triton.jit
def taylor_values(
    readers: tl.tensor,
    writers: tl.tensor,
    payloads: tl.tensor,
    reciprocals: tl.tensor,
    numerator_in: tl.tensor,
    denominator_in: tl.tensor,
    documents: tl.tensor,
    counts: tl.tensor,
    log_decay: tl.tensor,
    results: tl.tensor,
    reciprocals_out: tl.tensor,
    numerator_out: tl.tensor,
    denominator_out: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Sums weighted payloads. Going forward it finds the reciprocals; in reverse it takes them."""
    strip = chunk.locate(plan)[2]
    columns = strip * plan.strip + tl.arange(0, plan.strip)
    count, rate = chunk.load_row(counts, log_decay, plan)
    sums = numerator.load(numerator_in, plan)
    if not plan.reverse:
        totals = denominator.load(denominator_in, plan)

    for step in tl.range(plan.chunks, disable_licm=True):
        start = chunk.chunk_start(step, plan)
        x, y = _load_pair(readers, writers, start, plan)
        payload = chunk.load_tile(payloads, start, columns, plan.value_dim, plan)
        visible, gates = chunk.passage(documents, count, start, plan)
        read, write, keep = chunk.decayed(gates, rate, count, start, plan)

        scores = dot(x, tl.trans(y), None, plan)
        weights = tl.where(visible, 1 + scores * (1 + 0.5 * scores), 0.0)
        if plan.reverse:
            reciprocal = chunk.load_scalars(reciprocals, start, plan)
            weights *= reciprocal[None, :]
            write *= reciprocal
        else:
            reciprocal = 1 / (tl.sum(weights, 1) + gates[0] * denominator.read(totals, x, plan))
            totals = denominator.write(totals, y, gates[1], gates[2], plan)
            if strip == 0:
                pointers, inside = chunk.scalars(reciprocals_out, start, plan)
                tl.store(pointers, reciprocal, inside)

        out = dot(chunk.decay_pairs(weights, rate, plan).to(x.dtype), payload, None, plan)
        out = numerator.read(sums, x, read, out, plan)
        if not plan.reverse:
            out *= reciprocal[:, None]
        targets, wanted = chunk.tile(results, start, columns, plan.value_dim, plan)
        tl.store(targets, out, wanted)
        sums = numerator.write(sums, y, payload, write, keep, plan)

    if plan.has_moments:
        numerator.store(numerator_out, sums, plan)
        if not plan.reverse:
            denominator.store(denominator_out, totals, plan)


@triton.jit
def taylor_slopes(
    readers: tl.tensor,
    writers: tl.tensor,
    payloads: tl.tensor,
    probes: tl.tensor,
    reciprocals: tl.tensor,
    d_denominators: tl.tensor,
    numerator_in: tl.tensor,
    denominator_in: tl.tensor,
    documents: tl.tensor,
    counts: tl.tensor,
    log_decay: tl.tensor,
    results: tl.tensor,
    denominator_out: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Each strip's share of the readers' gradient. The first adds that of the denominator."""
    strip = chunk.locate(plan)[2]
    columns = strip * plan.strip + tl.arange(0, plan.strip)
    share = tl.where(strip == 0, 1.0, 0.0)
    count, rate = chunk.load_row(counts, log_decay, plan)
    sums = numerator.load(numerator_in, plan)
    totals = denominator.load(denominator_in, plan)

    for step in tl.range(plan.chunks, disable_licm=True):
        start = chunk.chunk_start(step, plan)
        x, y = _load_pair(readers, writers, start, plan)
        payload = chunk.load_tile(payloads, start, columns, plan.value_dim, plan)
        probe = chunk.load_tile(probes, start, columns, plan.value_dim, plan)
        reciprocal = chunk.load_scalars(reciprocals, start, plan)
        d_denominator = chunk.load_scalars(d_denominators, start, plan)
        visible, gates = chunk.passage(documents, count, start, plan)
        read, write, keep = chunk.decayed(gates, rate, count, start, plan)
        read_total, write_total, keep_total = gates

        d_weights = chunk.decay_pairs(dot(probe, tl.trans(payload), None, plan), rate, plan)
        if plan.reverse:  # The queries are the writers.
            d_weights = d_weights * reciprocal[None, :] + (share * d_denominator)[None, :]
            write, write_total = write * reciprocal, write_total * d_denominator
        else:
            d_weights = d_weights * reciprocal[:, None] + (share * d_denominator)[:, None]
            read, read_total = read * reciprocal, read_total * d_denominator
        d_scores = tl.where(visible, d_weights * (1 + dot(x, tl.trans(y), None, plan)), 0.0)

        dx = dot(d_scores.to(x.dtype), y, None, plan)
        dx += (share * read_total)[:, None] * denominator.slope(totals, x, plan)
        dx += read[:, None] * numerator.slope(sums, x, probe, plan)
        own = strip * DIM + tl.arange(0, DIM)
        targets, wanted = chunk.tile(results, start, own, plan.strips * DIM, plan)
        tl.store(targets, dx * SCALE, wanted)
        totals = denominator.write(totals, y, write_total, keep_total, plan)
        sums = numerator.write(sums, y, payload, write, keep, plan)

    if plan.has_moments and plan.reverse:
        denominator.store(denominator_out, totals, plan)


@triton.jit
def _load_pair(
    readers: tl.tensor, writers: tl.tensor, start: tl.tensor, plan: tl.constexpr
) -> tuple:
    """The chunk's x / √dim, which is exact, and its y."""
    x = chunk.load_tile(readers, start, tl.arange(0, DIM), DIM, plan)
    return (x * SCALE).to(x.dtype), chunk.load_tile(writers, start, tl.arange(0, DIM), DIM, plan)
