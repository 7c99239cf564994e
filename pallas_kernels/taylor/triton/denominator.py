"""The walks of the denominator, whose sums Σ w · monomials(y) need no features.

They are held as n = Σ w, m = Σ w·y and G = Σ w·y yᵀ, and read as n + u·m + uᵀG u / 2, where
u = x / √dim. Going forward x is q, y is k and w is 1. In reverse x is k, y is q, and w is the
gradient of y's denominator.
"""

import triton
import triton.language as tl

from pallas_kernels.taylor.triton import chunk
from pallas_kernels.taylor.triton.chunk import DIM, SCALE, dot
from pallas_kernels.taylor.triton.features import CONSTANT, FEATURES


@triton.jit
def taylor_denominator(
    q: tl.tensor,
    k: tl.tensor,
    sums_in: tl.tensor,
    documents: tl.tensor,
    counts: tl.tensor,
    reciprocals: tl.tensor,
    sums_out: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """One over each token's denominator."""
    count, sums = chunk.load_count(counts, plan), _load(sums_in, plan)
    for step in range(plan.chunks):
        start = chunk.chunk_start(step, plan)
        x, y = chunk.load_pair(q, k, start, plan)
        read, write, keep = chunk.load_gates(documents, count, start, plan)
        n, m, gram = sums[:3]
        terms = x * (m[None, :] + dot(x, gram.to(x.dtype), None, plan) * (SCALE / 2))
        total = tl.sum(chunk.weights(x, y, documents, start, plan), 1)
        total += read * (n + tl.sum(terms, 1) * SCALE)
        chunk.store_scalars(reciprocals, start, 1 / total, plan)
        sums = _write(sums, y, write, keep, plan)
    if plan.has_moments:
        _store(sums_out, sums, plan)


@triton.jit
def taylor_denominator_slopes(
    readers: tl.tensor,
    writers: tl.tensor,
    d_denominators: tl.tensor,
    sums_in: tl.tensor,
    documents: tl.tensor,
    counts: tl.tensor,
    results: tl.tensor,
    sums_out: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """The readers' gradient through the sums."""
    count, sums = chunk.load_count(counts, plan), _load(sums_in, plan)
    for step in range(plan.chunks):
        start = chunk.chunk_start(step, plan)
        x, y = chunk.load_pair(readers, writers, start, plan)
        gates = chunk.load_gates(documents, count, start, plan)
        read, write, keep = chunk.weigh_queries(gates, d_denominators, start, plan)
        m, gram = sums[1:3]
        slope = (m[None, :] + dot(x, gram.to(x.dtype), None, plan) * SCALE) * SCALE
        chunk.store_tile(results, start, tl.arange(0, DIM), DIM, read[:, None] * slope, plan)
        sums = _write(sums, y, write, keep, plan)
    if plan.has_moments and plan.reverse:
        _store(sums_out, sums, plan)


@triton.jit
def _write(
    sums: tl.tuple, y: tl.tensor, weight: tl.tensor, keep: tl.tensor, plan: tl.constexpr
) -> tuple:
    n, m, gram, padding = sums
    weighted = y * weight[:, None]
    gram = dot(tl.trans(weighted.to(y.dtype)), y, gram * keep, plan)
    return n * keep + tl.sum(weight, 0), m * keep + tl.sum(weighted, 0), gram, padding * keep


@triton.jit
def _load(moments: tl.tensor, plan: tl.constexpr) -> tuple:
    """n, m, G, and the moments' padding, which rides along to keep its gradient right."""
    if plan.has_moments:
        moments += _offset(plan)
        n, m = tl.load(moments + CONSTANT), tl.load(moments + tl.arange(0, DIM))
        gram = tl.load(moments + _pairs()[0])
        padding = tl.load(moments + _tail())
    else:
        n, m = tl.full([], 0, tl.float32), tl.zeros([DIM], tl.float32)
        gram = tl.zeros([DIM, DIM], tl.float32)
        padding = tl.zeros([FEATURES - CONSTANT], tl.float32)
    return n, m, gram, padding


@triton.jit
def _store(moments: tl.tensor, sums: tl.tuple, plan: tl.constexpr) -> None:
    n, m, gram, padding = sums
    moments += _offset(plan)
    feature, is_owner = _pairs()
    tl.store(moments + tl.arange(0, DIM), m)
    tl.store(moments + feature, gram, is_owner)
    tl.store(moments + _tail(), tl.where(_tail() == CONSTANT, n, padding))


@triton.jit
def _offset(plan: tl.constexpr) -> tl.tensor:
    row, head, _ = chunk.locate(plan)
    return (row * plan.heads + head) * FEATURES


@triton.jit
def _tail() -> tl.tensor:
    return tl.arange(CONSTANT, FEATURES)


@triton.jit
def _pairs() -> tuple:
    """The feature that holds G[i, j], and whether x[i] is its first factor."""
    i, j = tl.arange(0, DIM)[:, None], tl.arange(0, DIM)[None, :]
    ahead, behind = (j - i + DIM) % DIM, (i - j + DIM) % DIM
    is_owner = ahead * DIM + i < CONSTANT - DIM
    return tl.where(is_owner, ahead * DIM + i, behind * DIM + j) + DIM, is_owner
