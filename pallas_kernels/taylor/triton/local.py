"""The parts of dq and dk that come from pairs within a chunk. All chunks run in parallel."""

import triton
import triton.language as tl

from pallas_kernels.core.triton_tiles import dot, load_tile, locate, split_dot, store_tile
from pallas_kernels.taylor.triton import chunk

# The lines of `flows`: into each query, out of each key, and the cotangent of its own weight.
INTO, OUT_OF, OWN, LINES = map(tl.constexpr, range(4))


@triton.jit
def taylor_local_slopes(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    reciprocals: tl.tensor,
    documents: tl.tensor,
    log_decay: tl.tensor,
    gate: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    d_denominators: tl.tensor,
    flows: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Also leaves the gradient of each token's denominator, for the walks.

    With a forget gate it sums the flows, and leaves out each token's pair with itself.
    """
    start = locate(plan)[2] * plan.chunk
    d_weights = tl.full([plan.chunk, plan.chunk], 0, tl.float32)
    baseline = tl.full([plan.chunk], 0, tl.float32)
    for first in range(0, plan.value_dim, plan.strip):
        columns = first + tl.arange(0, plan.strip)
        values = load_tile(v, start, columns, plan.value_dim, plan)
        outputs = load_tile(out, start, columns, plan.value_dim, plan)
        d_outputs = load_tile(d_out, start, columns, plan.value_dim, plan)
        d_weights = dot(d_outputs, tl.trans(values), d_weights)
        baseline += tl.sum(outputs * d_outputs, 1)
    reciprocal = chunk.load_scalars(reciprocals, start, plan)
    chunk.store_scalars(d_denominators, start, -baseline * reciprocal, plan)

    dims = tl.arange(0, plan.span)
    queries, keys = chunk.load_pair(q, k, start, plan)
    d_weights = chunk.decay_pairs(d_weights, chunk.load_rate(log_decay, plan), plan)
    d_weights = (d_weights - baseline[:, None]) * reciprocal[:, None]
    scores = dot(queries, tl.trans(keys), None) * plan.scale
    visible = chunk.visible(documents, start, plan)
    if plan.has_gate:
        time = tl.arange(0, plan.chunk)
        is_own = time[:, None] == time[None, :]
        own = tl.sum(tl.where(is_own, d_weights, 0.0), 1)
        visible &= ~is_own
        d_weights = chunk.forget_pairs(d_weights, gate, start, plan)
        flow = tl.where(visible, d_weights * (1 + scores * (1 + 0.5 * scores)), 0.0)
        tl.store(chunk.line(flows, start, INTO, LINES, plan), tl.sum(flow, 1))
        tl.store(chunk.line(flows, start, OUT_OF, LINES, plan), tl.sum(flow, 0))
        tl.store(chunk.line(flows, start, OWN, LINES, plan), own)
    d_scores = tl.where(visible, d_weights * (1 + scores), 0.0)
    d_queries = split_dot(d_scores, keys, None, plan) * plan.scale
    store_tile(dq, start, dims, plan.dim, d_queries, plan)
    d_keys = split_dot(tl.trans(d_scores), queries, None, plan) * plan.scale
    store_tile(dk, start, dims, plan.dim, d_keys, plan)
