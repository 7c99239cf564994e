"""One token against the ring. A program takes a block of slots, and reads only the filled ones.

The query heads that share a key head are the rows of one tile, so each key is read once.
"""

import triton
import triton.language as tl

from pallas_kernels.window.triton import tiles
from pallas_kernels.window.triton.tiles import padded


@triton.jit
def window_decode(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Attends within each block. `log_totals` [batch, kv_heads, blocks, group] weighs them."""
    program = tl.program_id(0).to(tl.int64)
    kv_head = program // plan.key_blocks  # Counted across the batch.
    begin = tl.program_id(0) % plan.key_blocks * plan.block
    filled = tl.minimum(tl.maximum(tl.load(lengths + kv_head // plan.kv_heads), 1), plan.keys)
    end = tl.minimum(begin + plan.block, filled)
    q += kv_head * plan.group * plan.dim
    k += kv_head * plan.keys * plan.dim
    v += kv_head * plan.keys * plan.value_dim

    queries = tiles.load(q, 0, plan.group, padded(plan.group), plan.ring_keys)
    softmax = tiles.empty_softmax(padded(plan.group), plan.value_dim)
    for start in range(begin, end, plan.step):
        keys = tiles.load(k, start, end, plan.step, plan.ring_keys).to(queries.dtype)
        values = tiles.load(v, start, end, plan.step, plan.ring_values).to(queries.dtype)
        inside = tl.arange(0, plan.step)[None, :] < end - start
        scores = tl.where(inside, tiles.scores_of(queries, keys, plan), float("-inf"))
        softmax = tiles.extend_softmax(softmax, scores, values)

    peak, total, weighted = softmax
    total = tl.maximum(total, 1.0)  # The peak's weight is 1, so this changes only an empty block.
    out += program * plan.group * plan.value_dim
    tiles.store(out, 0, plan.group, weighted / total[:, None], plan.ring_values)
    member = tl.arange(0, padded(plan.group))
    tl.store(log_totals + program * plan.group + member, peak + tl.log2(total), member < plan.group)
