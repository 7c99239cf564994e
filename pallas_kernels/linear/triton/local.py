"""The kernels that give every chunk a program of its own. Names are those of `linear/chunk.py`."""

import triton
import triton.language as tl

from pallas_kernels.core.triton_tiles import dot, load_tile, locate, split_dot, store_tile
from pallas_kernels.linear.triton import tiles


@triton.jit
def linear_squares(
    queries: tl.tensor,
    keys: tl.tensor,
    coarse: tl.tensor,
    fine: tl.tensor,
    strengths: tl.tensor,
    weights: tl.tensor,
    inverses: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Stores within ⊙ q kᵀ, and the delta rule's inverse."""
    index = locate(plan)[2]
    scores = _pairs(queries, keys, index * plan.chunk, plan.key_dim, plan.group, plan)
    tiles.store_square(weights, index, tiles.within(coarse, fine, index, 0, plan) * scores, plan)
    if plan.delta:
        lower = _pairs(keys, keys, index * plan.chunk, plan.key_dim, plan.group, plan)
        lower *= tiles.within(coarse, fine, index, 1, plan)
        lower *= tl.load(tiles.scalars(strengths, index, plan))[:, None]
        tiles.store_square(inverses, index, _invert(lower, plan), plan)


@triton.jit
def _invert(lower: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """(I + lower)⁻¹, as `invert_by_doubling` finds it."""
    kind: tl.constexpr = tl.dtype(plan.operand)
    time = tl.arange(0, plan.chunk)
    apart = time[:, None] ^ time[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, plan.levels):
        joins, rough = tl.where(apart >> level == 1, -lower, 0.0).to(kind), inverse.to(kind)
        inverse = dot(dot(rough, joins, None).to(kind), rough, inverse)
    if kind != tl.float32:
        # One Newton step squares the error that rounding left.
        rough = inverse.to(kind)
        residual = split_dot(-lower, rough, tl.where(apart == 0, 1.0, 0.0) - rough, plan)
        inverse = dot(rough, residual.to(kind), rough.to(tl.float32))
    return inverse


@triton.jit
def linear_slopes(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    writings: tl.tensor,
    d_outs: tl.tensor,
    d_solutions: tl.tensor,
    memories: tl.tensor,
    d_memories: tl.tensor,
    coarse: tl.tensor,
    fine: tl.tensor,
    strengths: tl.tensor,
    d_queries: tl.tensor,
    d_keys: tl.tensor,
    up_tos: tl.tensor,
    afters: tl.tensor,
    d_strengths: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """dq, dk and the `Slopes`: first through the pairs of tokens, then through the memory."""
    index, time = locate(plan)[2], tl.arange(0, plan.chunk)
    start = index * plan.chunk
    d_scores = tiles.within(coarse, fine, index, 0, plan)
    d_scores *= _pairs(d_outs, writings, start, plan.value_dim, 1, plan)
    pairs = d_scores * _pairs(queries, keys, start, plan.key_dim, plan.group, plan)
    pairs = tl.where(time[:, None] > time[None, :], pairs, 0.0)
    d_scores = tiles.rounded(d_scores, plan)
    if plan.delta:
        strength = tl.load(tiles.scalars(strengths, index, plan))
        d_overlap = -tiles.within(coarse, fine, index, 1, plan)
        d_overlap *= _pairs(d_solutions, writings, start, plan.value_dim, 1, plan)
        overlaps = d_overlap * _pairs(keys, keys, start, plan.key_dim, plan.group, plan)
        d_strength = tl.sum(overlaps, 1) + _row_products(d_solutions, values, start, plan)
        pairs += strength[:, None] * overlaps
        d_overlap *= strength[:, None]
        d_overlap = (d_overlap + tl.trans(d_overlap)).to(d_scores.dtype)
    up_to, after = tl.sum(pairs, 1) - tl.sum(pairs, 0), tl.full([plan.chunk], 0, tl.float32)

    read, write, keep = tiles.across(coarse, fine, index, plan)
    memory_at = tiles.stored(memories, index, plan)
    d_memory_at = tiles.stored(d_memories, index, plan)
    for first in tl.range(0, plan.key_dim, plan.strip, disable_licm=True):
        channels = first + tl.arange(0, plan.strip)
        q = tiles.load_keys(queries, start, channels, plan)
        k = tiles.load_keys(keys, start, channels, plan)
        dq = read * _through(d_outs, memory_at, start, channels, plan)
        up_to += tl.sum(q * dq, 1)
        store_tile(d_queries, start, channels, plan.key_dim, dot(d_scores, k, dq), plan)

        dk = write * _through(writings, d_memory_at, start, channels, plan)
        after += tl.sum(k * dk, 1)
        if plan.delta:
            dk_read = -read * _through(d_solutions, memory_at, start, channels, plan)
            key_reads = tl.sum(k * dk_read, 1)
            up_to, d_strength = up_to + strength * key_reads, d_strength + key_reads
            dk = dot(d_overlap, k, dk + strength[:, None] * dk_read)
        dk = dot(tl.trans(d_scores), q, dk)
        store_tile(d_keys, start, channels, plan.key_dim, dk, plan)

    kept = keep * _inner_product(memory_at, d_memory_at, plan)
    tl.store(tiles.scalars(up_tos, index, plan), up_to + tl.where(time == plan.chunk - 1, kept, 0))
    tl.store(tiles.scalars(afters, index, plan), after)
    if plan.delta:
        tl.store(tiles.scalars(d_strengths, index, plan), d_strength)


@triton.jit
def _pairs(
    readers: tl.tensor,
    writers: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    group: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tensor:
    """Each reader's product with each writer."""
    total = tl.full([plan.chunk, plan.chunk], 0, tl.float32)
    for first in tl.range(0, width, plan.strip, disable_licm=True):
        columns = first + tl.arange(0, plan.strip)
        x = tiles.rounded(load_tile(readers, start, columns, width, plan, group), plan)
        y = tiles.rounded(load_tile(writers, start, columns, width, plan, group), plan)
        total = dot(x, tl.trans(y), total)
    return total


@triton.jit
def _through(
    payloads: tl.tensor, memory: tl.tensor, start: tl.tensor, rows: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """Each token's payload times some rows of a memory, transposed."""
    total = tl.full([plan.chunk, plan.strip], 0, tl.float32)
    for first in tl.range(0, plan.value_dim, plan.strip, disable_licm=True):
        columns = first + tl.arange(0, plan.strip)
        part = tl.load(tiles.matrix(memory, rows, columns, plan), tiles.inside(columns, plan), 0.0)
        x = tiles.load(payloads, start, columns, plan.value_dim, plan)
        total = split_dot(x, tl.trans(part), total, plan)
    return total


@triton.jit
def _row_products(a: tl.tensor, b: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    total = tl.full([plan.chunk], 0, tl.float32)
    for first in tl.range(0, plan.value_dim, plan.strip, disable_licm=True):
        columns = first + tl.arange(0, plan.strip)
        x = tiles.load(a, start, columns, plan.value_dim, plan).to(tl.float32)
        total += tl.sum(x * tiles.load(b, start, columns, plan.value_dim, plan), 1)
    return total


@triton.jit
def _inner_product(a: tl.tensor, b: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Of two whole memories."""
    size: tl.constexpr = plan.key_dim * plan.value_dim
    total = tl.zeros([2048], tl.float32)
    for first in range(0, size, 2048):
        places = first + tl.arange(0, 2048)
        x = tl.load(a + places, places < size, 0.0)
        total += x * tl.load(b + places, places < size, 0.0)
    return tl.sum(total, 0)
