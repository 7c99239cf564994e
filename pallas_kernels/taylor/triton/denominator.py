"""The walks of the denominator, whose sums Σ w · monomials(y) need no features.

They are held as n = Σ w, m = Σ w·y and G = Σ w·y yᵀ, and read as n + u·m + uᵀG u / 2, where
u = x / √dim. Going forward x is q, y is k and w is 1. In reverse x is k, y is q, and w is the
gradient of y's denominator.
"""

import triton
import triton.language as tl

from pallas_kernels.core.triton_tiles import own_chunks, own_state, split_dot, store_tile
from pallas_kernels.taylor.triton import chunk


@triton.jit
def taylor_denominator(
    q: tl.tensor,
    k: tl.tensor,
    sums_in: tl.tensor,
    documents: tl.tensor,
    counts: tl.tensor,
    gate: tl.tensor,
    reciprocals: tl.tensor,
    sums_out: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """One over each token's denominator."""
    count, sums = chunk.load_count(counts, plan), _load(sums_in, plan)
    for step in range(own_chunks(plan)[1]):
        start = chunk.chunk_start(step, plan)
        x, y = chunk.load_pair(q, k, start, plan)
        read, write, keep = _gates(documents, count, gate, start, plan)
        if not plan.summary:
            n, m, gram = sums[:3]
            terms = x * (m[None, :] + split_dot(x, gram, None, plan, b_parts=3) * (plan.scale / 2))
            weights = chunk.weights(x, y, documents, start, plan)
            total = tl.sum(chunk.forget_pairs(weights, gate, start, plan), 1)
            total += read * (n + tl.sum(terms, 1) * plan.scale)
            chunk.store_scalars(reciprocals, start, 1 / total, plan)
        sums = _write(sums, y, write, keep, plan)
    if plan.has_moments or plan.summary:
        _store(sums_out + _offset(plan), sums, plan)


@triton.jit
def taylor_denominator_slopes(
    readers: tl.tensor,
    writers: tl.tensor,
    d_denominators: tl.tensor,
    sums_in: tl.tensor,
    documents: tl.tensor,
    counts: tl.tensor,
    gate: tl.tensor,
    history_in: tl.tensor,
    results: tl.tensor,
    sums_out: tl.tensor,
    history_out: tl.tensor,
    flows: tl.tensor,
    carried: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """The readers' gradient through the sums. For a forget gate, see `taylor_slopes`."""
    count, sums = chunk.load_count(counts, plan), _load(sums_in, plan)
    for step in range(own_chunks(plan)[1]):
        start = chunk.chunk_start(step, plan)
        x, y = chunk.load_pair(readers, writers, start, plan)
        gates = _gates(documents, count, gate, start, plan)
        read, write, keep = chunk.weigh_queries(gates, d_denominators, start, plan)
        if not plan.summary:
            m, gram = sums[1:3]
            slope = (
                m[None, :] + split_dot(x, gram, None, plan, b_parts=3) * plan.scale
            ) * plan.scale
            store_tile(
                results, start, tl.arange(0, plan.span), plan.dim, read[:, None] * slope, plan
            )
            if plan.has_gate:
                value = sums[0] + tl.sum(x * (slope + m[None, :] * plan.scale), 1) / 2
                tl.store(chunk.line(flows, start, 0, 1, plan), read * value)
                if plan.reverse:
                    earlier = _load_from(chunk.record(history_in, start, plan.features, plan), plan)
                    tl.store(
                        chunk.record(carried, start, 1, plan), keep * _meet(earlier, sums, plan)
                    )
                else:
                    _store(chunk.record(history_out, start, plan.features, plan), sums, plan)
        sums = _write(sums, y, write, keep, plan)
    if (plan.has_moments or plan.summary) and plan.reverse:
        _store(sums_out + _offset(plan), sums, plan)


@triton.jit
def _gates(
    documents: tl.tensor, count: tl.tensor, gate: tl.tensor, start: tl.tensor, plan: tl.constexpr
) -> tuple:
    return chunk.forgetting(chunk.load_gates(documents, count, start, plan), gate, start, plan)


@triton.jit
def _meet(keys: tl.tuple, queries: tl.tuple, plan: tl.constexpr) -> tl.tensor:
    """The sum of the weights of all pairs from two sums."""
    total = keys[0] * queries[0] + tl.sum(keys[1] * queries[1], 0) * plan.scale
    total += tl.sum(tl.sum(keys[2] * queries[2], 1), 0) * (plan.scale * plan.scale / 2)
    return total + tl.sum(tl.where(_tail(plan) == plan.constant, 0.0, keys[3] * queries[3]), 0)


@triton.jit
def _write(
    sums: tl.tuple, y: tl.tensor, weight: tl.tensor, keep: tl.tensor, plan: tl.constexpr
) -> tuple:
    n, m, gram, padding = sums
    weighted = y * weight[:, None]
    gram = split_dot(tl.trans(weighted), y, gram * keep, plan)
    return n * keep + tl.sum(weight, 0), m * keep + tl.sum(weighted, 0), gram, padding * keep


@triton.jit
def _load(moments: tl.tensor, plan: tl.constexpr) -> tuple:
    """n, m, G, and the moments' padding, which rides along to keep its gradient right."""
    if plan.has_moments:
        n, m, gram, padding = _load_from(moments + _offset(plan), plan)
    else:
        n, m = tl.full([], 0, tl.float32), tl.full([plan.span], 0, tl.float32)
        gram = tl.full([plan.span, plan.span], 0, tl.float32)
        padding = tl.full([plan.features - plan.constant], 0, tl.float32)
    return n, m, gram, padding


@triton.jit
def _load_from(moments: tl.tensor, plan: tl.constexpr) -> tuple:
    dims = tl.arange(0, plan.span)
    inside = dims < plan.dim
    n, m = tl.load(moments + plan.constant), tl.load(moments + dims, inside, 0.0)
    gram = tl.load(moments + _pairs(plan)[0], inside[:, None] & inside[None, :], 0.0)
    return n, m, gram, tl.load(moments + _tail(plan))


@triton.jit
def _store(moments: tl.tensor, sums: tl.tuple, plan: tl.constexpr) -> None:
    n, m, gram, padding = sums
    dims = tl.arange(0, plan.span)
    feature, is_owner = _pairs(plan)
    tl.store(moments + dims, m, dims < plan.dim)
    tl.store(moments + feature, gram, is_owner)
    tl.store(moments + _tail(plan), tl.where(_tail(plan) == plan.constant, n, padding))


@triton.jit
def _offset(plan: tl.constexpr) -> tl.tensor:
    return own_state(plan) * plan.features


@triton.jit
def _tail(plan: tl.constexpr) -> tl.tensor:
    return tl.arange(plan.constant, plan.features)


@triton.jit
def _pairs(plan: tl.constexpr) -> tuple:
    """The feature that holds G[i, j], and whether x[i] is its first factor."""
    i, j = tl.arange(0, plan.span)[:, None], tl.arange(0, plan.span)[None, :]
    ahead, behind = (j - i + plan.dim) % plan.dim, (i - j + plan.dim) % plan.dim
    is_owner = ahead * plan.dim + i < plan.constant - plan.dim
    feature = tl.where(is_owner, ahead * plan.dim + i, behind * plan.dim + j) + plan.dim
    return feature, is_owner & (i < plan.dim) & (j < plan.dim)
