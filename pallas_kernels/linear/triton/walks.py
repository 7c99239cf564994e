"""The kernels that carry a strip of the memory, or of its cotangent, through a head's tokens.

Names are those of `linear/chunk.py`.
"""

import triton
import triton.language as tl

from pallas_kernels.core.triton_tiles import dot, own_chunks, own_strip, split_dot, store_tile
from pallas_kernels.linear.triton import tiles


@triton.jit
def linear_forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    first: tl.tensor,
    coarse: tl.tensor,
    fine: tl.tensor,
    strengths: tl.tensor,
    weights: tl.tensor,
    inverses: tl.tensor,
    outs: tl.tensor,
    last: tl.tensor,
    memories: tl.tensor,
    writings: tl.tensor,
    plan: tl.constexpr,
) -> None:
    channels = tl.arange(0, plan.key_dim)
    columns = own_strip(plan) * plan.strip + tl.arange(0, plan.strip)
    inside = tiles.inside(columns, plan)
    memory = tiles.first_memory(first, channels, columns, plan)
    earliest, count = own_chunks(plan)
    for index in tl.range(earliest, earliest + count, disable_licm=True):
        start = index * plan.chunk
        k = tiles.load_keys(keys, start, channels, plan)
        if plan.summary == "kept":
            written = tl.full([plan.chunk, plan.strip], 0, k.dtype)
        else:
            written = tiles.load(values, start, columns, plan.value_dim, plan)
        read, write, keep = tiles.across(coarse, fine, index, plan)
        entering = memory
        if plan.saves:
            place = tiles.stored(memories, index, plan)
            tl.store(tiles.matrix(place, channels, columns, plan), memory, inside)
        if plan.delta:
            strength = tl.load(tiles.scalars(strengths, index, plan))[:, None]
            missing = strength * (written - read * dot(k, memory.to(k.dtype), None))
            written = tiles.square_dot(inverses, index, missing, False, plan)
            if plan.saves:
                store_tile(writings, start, columns, plan.value_dim, written, plan)
            memory = split_dot(tl.trans(k), write * written, keep * memory, plan)
        else:
            memory = dot(tl.trans(k), (write * written).to(k.dtype), keep * memory)
        if not plan.summary:
            q = tiles.load_keys(queries, start, channels, plan)
            within = tl.load(tiles.square(weights, index, 0, plan))
            out = read * split_dot(q, entering, None, plan)
            out = dot(within.to(k.dtype), written.to(k.dtype), out)
            store_tile(outs, start, columns, plan.value_dim, out, plan)
    tl.store(tiles.matrix(tiles.carried(last, plan), channels, columns, plan), memory, inside)


@triton.jit
def linear_backward(
    queries: tl.tensor,
    keys: tl.tensor,
    d_outs: tl.tensor,
    d_last: tl.tensor,
    coarse: tl.tensor,
    fine: tl.tensor,
    strengths: tl.tensor,
    weights: tl.tensor,
    inverses: tl.tensor,
    d_values: tl.tensor,
    d_first: tl.tensor,
    d_memories: tl.tensor,
    d_solutions: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Gives dv, and stores the cotangent of the memory that leaves each chunk."""
    channels = tl.arange(0, plan.key_dim)
    columns = own_strip(plan) * plan.strip + tl.arange(0, plan.strip)
    inside = tiles.inside(columns, plan)
    d_memory = tiles.first_memory(d_last, channels, columns, plan)
    earliest, count = own_chunks(plan)
    for step in tl.range(count, disable_licm=True):
        index = earliest + count - 1 - step
        start = index * plan.chunk
        q = tiles.load_keys(queries, start, channels, plan)
        k = tiles.load_keys(keys, start, channels, plan)
        d_out = tiles.load(d_outs, start, columns, plan.value_dim, plan)
        read, write, keep = tiles.across(coarse, fine, index, plan)
        if not plan.summary:
            leaving = tiles.stored(d_memories, index, plan)
            tl.store(tiles.matrix(leaving, channels, columns, plan), d_memory, inside)

        dv = write * split_dot(k, d_memory, None, plan)
        dv += tiles.square_dot(weights, index, d_out, True, plan)
        d_memory = dot(tl.trans(q), (read * d_out).to(k.dtype), keep * d_memory)
        if plan.delta:
            d_solved = tiles.square_dot(inverses, index, dv, True, plan)
            if not plan.summary:
                store_tile(d_solutions, start, columns, plan.value_dim, d_solved, plan)
            dv = tl.load(tiles.scalars(strengths, index, plan))[:, None] * d_solved
            d_memory = dot(tl.trans(k), (-read * dv).to(k.dtype), d_memory)
        if not plan.summary:
            store_tile(d_values, start, columns, plan.value_dim, dv, plan)
    tl.store(tiles.matrix(tiles.carried(d_first, plan), channels, columns, plan), d_memory, inside)


@triton.jit
def linear_decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    old: tl.tensor,
    gates: tl.tensor,
    strengths: tl.tensor,
    outs: tl.tensor,
    new: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """One token, in float32."""
    channels = tl.arange(0, plan.key_dim)
    columns = own_strip(plan) * plan.strip + tl.arange(0, plan.strip)
    inside, row = tiles.inside(columns, plan), columns[None, :]
    q = tl.load(tiles.of_head(queries, plan.key_dim, plan) + channels[:, None]).to(tl.float32)
    k = tl.load(tiles.of_head(keys, plan.key_dim, plan) + channels[:, None]).to(tl.float32)
    written = tl.load(tiles.of_head(values, plan.value_dim, plan) + row, inside, 0.0).to(tl.float32)
    memory = tl.load(tiles.matrix(tiles.carried(old, plan), channels, columns, plan), inside, 0.0)
    memory *= tl.exp(tl.load(tiles.of_head(gates, 1, plan)))
    if plan.delta:
        strength = tl.load(tiles.of_head(strengths, 1, plan))
        written = strength * (written - tl.sum(k * memory, 0)[None, :])
    memory += k * written
    tl.store(tiles.matrix(tiles.carried(new, plan), channels, columns, plan), memory, inside)
    out = tl.sum(q * memory, 0)[None, :]
    tl.store(tiles.of_head(outs, plan.value_dim, plan) + row, out, inside)
