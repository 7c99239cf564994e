"""Where a chunk's scalars and memories lie, and the decays that they give."""

import triton
import triton.language as tl

from pallas_kernels.core import decay
from pallas_kernels.core.triton_tiles import dot, load_tile, locate, own_state, split_dot

FORGET = tl.constexpr(decay.FORGET)


@triton.jit
def rounded(x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """In the type that products take."""
    return x.to(tl.dtype(plan.operand))


@triton.jit
def load(
    array: tl.tensor, start: tl.tensor, columns: tl.tensor, width: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    return rounded(load_tile(array, start, columns, width, plan), plan)


@triton.jit
def load_keys(
    array: tl.tensor, start: tl.tensor, channels: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """Or queries. A `group` of heads shares them."""
    return rounded(load_tile(array, start, channels, plan.key_dim, plan, plan.group), plan)


@triton.jit
def of_head(array: tl.tensor, size: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """The start of this program's part of an array of [batch, heads, size]."""
    row, head, _ = locate(plan)
    return array + (row * plan.heads + head) * size


@triton.jit
def scalars(array: tl.tensor, index: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Pointers to chunk `index` of [batch, heads, time]."""
    first = of_head(array, plan.chunks * plan.chunk, plan) + index * plan.chunk
    return first + tl.arange(0, plan.chunk)


@triton.jit
def square(array: tl.tensor, index: tl.tensor, half: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """Pointers to one square of [batch, heads, chunks, halves, chunk, chunk]."""
    size: tl.constexpr = plan.chunk * plan.chunk
    time = tl.arange(0, plan.chunk)
    first = of_head(array, plan.chunks * plan.halves * size, plan)
    first += (index * plan.halves + half) * size
    return first + (time[:, None] * plan.chunk + time[None, :])


@triton.jit
def store_square(array: tl.tensor, index: tl.tensor, x: tl.tensor, plan: tl.constexpr) -> None:
    tl.store(square(array, index, 0, plan), rounded(x, plan))
    if plan.halves == 2:
        tl.store(square(array, index, 1, plan), x - rounded(x, plan))


@triton.jit
def square_dot(
    array: tl.tensor, index: tl.tensor, x: tl.tensor, transposed: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """A stored square times `x`, as `split_dot` would give it."""
    high = rounded(tl.load(square(array, index, 0, plan)), plan)
    total = split_dot(tl.trans(high) if transposed else high, x, None, plan)
    if plan.halves == 2:
        low = rounded(tl.load(square(array, index, 1, plan)), plan)
        total = dot(tl.trans(low) if transposed else low, rounded(x, plan), total)
    return total


@triton.jit
def matrix(
    first: tl.tensor, channels: tl.tensor, columns: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """Pointers into the memory that begins at `first`. Mask them with `inside`."""
    return first + (channels[:, None] * plan.value_dim + columns[None, :])


@triton.jit
def inside(columns: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return columns[None, :] < plan.value_dim


@triton.jit
def carried(array: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The start of this walk's memory in [batch, heads, stretches, key_dim, value_dim]."""
    return array + own_state(plan) * (plan.key_dim * plan.value_dim)


@triton.jit
def first_memory(
    array: tl.tensor, channels: tl.tensor, columns: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """The strip with which a walk starts."""
    if plan.summary == "added":
        memory = tl.full([plan.key_dim, plan.strip], 0, tl.float32)
    elif plan.summary == "kept":
        memory = (channels[:, None] == columns[None, :]).to(tl.float32)
    else:
        place = matrix(carried(array, plan), channels, columns, plan)
        memory = tl.load(place, inside(columns, plan), 0.0)
    return memory


@triton.jit
def stored(array: tl.tensor, index: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The start of one chunk's memory in [batch, heads, chunks, key_dim, value_dim]."""
    size: tl.constexpr = plan.key_dim * plan.value_dim
    return of_head(array, plan.chunks * size, plan) + index * size


@triton.jit
def within(
    coarse: tl.tensor, fine: tl.tensor, index: tl.tensor, gap: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """The decay [reader, writer] between tokens at least `gap` apart, and otherwise 0."""
    high, low = tl.load(scalars(coarse, index, plan)), tl.load(scalars(fine, index, plan))
    time = tl.arange(0, plan.chunk)
    span = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    return tl.exp(tl.where(time[:, None] >= time[None, :] + gap, span, FORGET))


@triton.jit
def across(coarse: tl.tensor, fine: tl.tensor, index: tl.tensor, plan: tl.constexpr) -> tuple:
    """The decay from the chunk's start to each token, from each to its end, and over all of it."""
    high, low = tl.load(scalars(coarse, index, plan)), tl.load(scalars(fine, index, plan))
    last = (index + 1) * plan.chunk - 1
    last_high = tl.load(of_head(coarse, plan.chunks * plan.chunk, plan) + last)
    last_low = tl.load(of_head(fine, plan.chunks * plan.chunk, plan) + last)
    write = tl.exp((last_high - high) + (last_low - low))
    return tl.exp(high + low)[:, None], write[:, None], tl.exp(last_high + last_low)
