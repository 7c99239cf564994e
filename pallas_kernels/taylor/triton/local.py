"""The parts of dq and dk that come from pairs within a chunk. All chunks run in parallel."""

import triton
import triton.language as tl

from pallas_kernels.taylor.triton import chunk
from pallas_kernels.taylor.triton.chunk import DIM, SCALE, dot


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
    dq: tl.tensor,
    dk: tl.tensor,
    d_denominators: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Also leaves the gradient of each token's denominator, for the walks."""
    start = chunk.locate(plan)[2] * plan.chunk
    d_weights = tl.full([plan.chunk, plan.chunk], 0, tl.float32)
    baseline = tl.full([plan.chunk], 0, tl.float32)
    for first in range(0, plan.value_dim, plan.strip):
        columns = first + tl.arange(0, plan.strip)
        values = chunk.load_tile(v, start, columns, plan.value_dim, plan)
        outputs = chunk.load_tile(out, start, columns, plan.value_dim, plan)
        d_outputs = chunk.load_tile(d_out, start, columns, plan.value_dim, plan)
        d_weights = dot(d_outputs, tl.trans(values), d_weights, plan)
        baseline += tl.sum(outputs.to(tl.float32) * d_outputs, 1)
    reciprocal = chunk.load_scalars(reciprocals, start, plan)
    chunk.store_scalars(d_denominators, start, -baseline * reciprocal, plan)

    dims = tl.arange(0, DIM)
    queries, keys = chunk.load_pair(q, k, start, plan)
    d_weights = chunk.decay_pairs(d_weights, chunk.load_rate(log_decay, plan), plan)
    d_weights = (d_weights - baseline[:, None]) * reciprocal[:, None]
    d_scores = d_weights * (1 + dot(queries, tl.trans(keys), None, plan) * SCALE)
    d_scores = tl.where(chunk.visible(documents, start, plan), d_scores, 0.0).to(keys.dtype)
    chunk.store_tile(dq, start, dims, DIM, dot(d_scores, keys, None, plan) * SCALE, plan)
    chunk.store_tile(
        dk, start, dims, DIM, dot(tl.trans(d_scores), queries, None, plan) * SCALE, plan
    )
