"""The flash kernels. A program owns a block of one head's tokens, and steps along their band.

The forward pass saves each query's log₂ Σ weights, from which the backward pass rebuilds the
weights twice: by queries for dq, and by keys for dk and dv. Nothing is summed atomically.
"""

import triton
import triton.language as tl

from pallas_kernels.core.triton_tiles import dot
from pallas_kernels.window.triton import band, tiles
from pallas_kernels.window.triton.tiles import head_of


@triton.jit
def window_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    plan: tl.constexpr,
) -> None:
    row, head, first = _locate(plan.heads, plan.query_blocks, plan.block, True)
    q, out = head_of(q, row, head, plan.q), head_of(out, row, head, plan.out)
    kv_head = head // plan.group
    k, v = head_of(k, row, kv_head, plan.k), head_of(v, row, kv_head, plan.v)
    time = first + tl.arange(0, plan.block)
    spans = band.keys_seen_by(time, starts + row * plan.keys, plan)
    begin, end, common = band.extent(spans)

    queries = tiles.load(q, first, plan.queries, plan.block, plan.q)
    softmax = tiles.empty_softmax(plan.block, plan.value_dim)
    for start in range(begin, end, plan.step):
        keys = tiles.load(k, start, end, plan.step, plan.k)
        values = tiles.load(v, start, end, plan.step, plan.v)
        scores = band.mask(tiles.scores_of(queries, keys, plan), start, spans, common)
        softmax = tiles.extend_softmax(softmax, scores, values)

    peak, total, weighted = softmax
    tiles.store(out, first, plan.queries, weighted * (1 / total)[:, None], plan.out)
    log_totals += _scalars_of(row, head, plan)
    tl.store(log_totals + time, peak + tl.log2(total), time < plan.queries)


@triton.jit
def window_backward_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    d_totals: tl.tensor,
    dq: tl.tensor,
    baselines: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Also leaves each query's baseline, d_out · out, for the keys' kernel."""
    row, head, first = _locate(plan.heads, plan.query_blocks, plan.block, True)
    q, dq = head_of(q, row, head, plan.q), head_of(dq, row, head, plan.q)
    out, d_out = head_of(out, row, head, plan.out), head_of(d_out, row, head, plan.out)
    kv_head = head // plan.group
    k, v = head_of(k, row, kv_head, plan.k), head_of(v, row, kv_head, plan.v)
    time = first + tl.arange(0, plan.block)
    spans = band.keys_seen_by(time, starts + row * plan.keys, plan)
    begin, end, common = band.extent(spans)

    queries = tiles.load(q, first, plan.queries, plan.block, plan.q)
    outputs = tiles.load(out, first, plan.queries, plan.block, plan.out)
    d_outputs = tiles.load(d_out, first, plan.queries, plan.block, plan.out)
    baseline = tl.sum(outputs.to(tl.float32) * d_outputs, 1)
    scalars = _scalars_of(row, head, plan) + time
    if plan.has_totals:
        baseline -= tl.load(d_totals + scalars, time < plan.queries, 0.0)
    tl.store(baselines + scalars, baseline, time < plan.queries)
    log_total = tl.load(log_totals + scalars, time < plan.queries, 0.0)

    d_queries = tl.zeros(queries.shape, tl.float32)
    for start in range(begin, end, plan.step):
        keys = tiles.load(k, start, end, plan.step, plan.k)
        values = tiles.load(v, start, end, plan.step, plan.v)
        scores = band.mask(tiles.scores_of(queries, keys, plan), start, spans, common)
        weights = tl.exp2(scores - log_total[:, None])
        d_scores = weights * (dot(d_outputs, tl.trans(values), None) - baseline[:, None])
        d_queries = dot(d_scores, keys, d_queries)
    tiles.store(dq, first, plan.queries, d_queries * plan.scale, plan.q)


@triton.jit
def window_backward_keys(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    log_totals: tl.tensor,
    baselines: tl.tensor,
    ends: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    plan: tl.constexpr,
) -> None:
    row, kv_head, first = _locate(plan.kv_heads, plan.key_blocks, plan.block, False)
    spans = band.queries_seeing(first + tl.arange(0, plan.block), ends + row * plan.keys, plan)
    begin, end, common = band.extent(spans)

    keys = tiles.load(head_of(k, row, kv_head, plan.k), first, plan.keys, plan.block, plan.k)
    values = tiles.load(head_of(v, row, kv_head, plan.v), first, plan.keys, plan.block, plan.v)
    d_keys, d_values = tl.zeros(keys.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    for member in range(plan.group):
        head = kv_head * plan.group + member
        own_q, own_d_out = head_of(q, row, head, plan.q), head_of(d_out, row, head, plan.out)
        for start in range(begin, end, plan.step):
            queries = tiles.load(own_q, start, end, plan.step, plan.q)
            d_outputs = tiles.load(own_d_out, start, end, plan.step, plan.out)
            time = start + tl.arange(0, plan.step)
            scalars = _scalars_of(row, head, plan) + time
            log_total = tl.load(log_totals + scalars, time < end, 0.0)
            baseline = tl.load(baselines + scalars, time < end, 0.0)

            scores = band.mask(tiles.scores_of(keys, queries, plan), start, spans, common)
            weights = tl.exp2(scores - log_total[None, :])
            d_values = dot(weights, d_outputs, d_values)
            d_scores = weights * (dot(values, tl.trans(d_outputs), None) - baseline[None, :])
            d_keys = dot(d_scores, queries, d_keys)
    tiles.store(head_of(dk, row, kv_head, plan.k), first, plan.keys, d_keys * plan.scale, plan.k)
    tiles.store(head_of(dv, row, kv_head, plan.v), first, plan.keys, d_values, plan.v)


@triton.jit
def _locate(
    heads: tl.constexpr, blocks: tl.constexpr, block: tl.constexpr, last_first: tl.constexpr
) -> tuple:
    """This program's row, head and first token. The blocks with the longest bands go first."""
    program = tl.program_id(0)
    index = blocks - 1 - program % blocks if last_first else program % blocks
    return (program // (blocks * heads)).to(tl.int64), program // blocks % heads, index * block


@triton.jit
def _scalars_of(row: tl.tensor, head: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The offset of a head in a [batch, heads, time] array."""
    return (row * plan.heads + head) * plan.queries
