"""Inside a Triton kernel: which head a program has, and the tiles of its tokens.

A `plan` has `length`, `heads`, `chunk`, `operand`, the type that matmuls take, and
`parts`, the programs for each head. That of a walk also has `chunks` and `stretches`.
"""

import triton
import triton.language as tl

# Three bfloat16 parts of each operand keep all of float32, and run on the tensor cores.
FLOAT32_PRECISION = tl.constexpr("bf16x6")


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a · b, in the type of b. Float32 is not rounded to TF32."""
    return tl.dot(a.to(b.dtype), b, total, input_precision=FLOAT32_PRECISION)


@triton.jit
def split_dot(
    a: tl.tensor,
    b: tl.tensor,
    total: tl.tensor,
    plan: tl.constexpr,
    a_parts: tl.constexpr = 2,
    b_parts: tl.constexpr = 2,
) -> tl.tensor:
    """`dot`, with a float32 operand split into so many 16-bit parts, rather than rounded.

    Each part is far smaller than the one before, so the last parts' products are left out.
    """
    lefts = _split(a, a_parts, plan)
    rights = _split(b, b_parts, plan)
    for i in tl.static_range(len(lefts)):
        for j in tl.static_range(len(rights)):
            if i + j < a_parts or i + j < b_parts:
                total = dot(lefts[i], rights[j], total)
    return total


@triton.jit
def _split(x: tl.tensor, count: tl.constexpr, plan: tl.constexpr) -> tuple:
    """`x` in the type that matmuls take, then what that rounding lost, and so on."""
    parts = (x.to(tl.dtype(plan.operand)),)  # type: tuple
    if x.dtype != parts[0].dtype:
        for index in tl.static_range(count - 1):
            x -= parts[index]
            parts += (x.to(parts[0].dtype),)
    return parts


@triton.jit
def locate(plan: tl.constexpr) -> tuple:
    """This program's row of the batch, its head, and its part: a strip, or a chunk."""
    program = tl.program_id(0)
    row, head = program // (plan.parts * plan.heads), program // plan.parts % plan.heads
    return row.to(tl.int64), head, program % plan.parts


@triton.jit
def own_strip(plan: tl.constexpr) -> tl.tensor:
    """A walk's strip. A head's parts are the strips of its first stretch, then of its second."""
    return locate(plan)[2] % (plan.parts // plan.stretches)


@triton.jit
def own_state(plan: tl.constexpr) -> tl.tensor:
    """The index of a walk's state in [batch, heads, stretches]."""
    return (tl.program_id(0) // (plan.parts // plan.stretches)).to(tl.int64)


@triton.jit
def own_chunks(plan: tl.constexpr) -> tuple:
    """The first chunk of a walk's stretch, and how many it has."""
    most: tl.constexpr = (plan.chunks + plan.stretches - 1) // plan.stretches
    first = tl.program_id(0) // (plan.parts // plan.stretches) % plan.stretches * most
    if plan.chunks % plan.stretches == 0:
        count = tl.full((), most, tl.int32)
    else:
        count = tl.minimum(most, plan.chunks - first)
    return first, count


@triton.jit
def _tile(
    array: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    plan: tl.constexpr,
    group: tl.constexpr = 1,
) -> tuple:
    """Pointers to [chunk, columns] of a [batch, time, heads / group, width] array, and a mask."""
    row, head, _ = locate(plan)
    heads: tl.constexpr = plan.heads // group
    time = tl.arange(0, plan.chunk)[:, None] + start
    corner = array + (row * plan.length * heads + head // group) * width
    inside = (time < plan.length) & (columns[None, :] < width)
    # Offsets within a row have 32 bits. Wider ones would cost registers that a walk lacks.
    return corner + (time * (heads * width) + columns[None, :]), inside


@triton.jit
def load_tile(
    array: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    plan: tl.constexpr,
    group: tl.constexpr = 1,
) -> tl.tensor:
    """A tile, in the type that products take. Long sums outgrow float16, so it is widened."""
    pointers, inside = _tile(array, start, columns, width, plan, group)
    x = tl.load(pointers, inside, 0.0)
    if x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def store_tile(
    array: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    x: tl.tensor,
    plan: tl.constexpr,
) -> None:
    pointers, inside = _tile(array, start, columns, width, plan)
    tl.store(pointers, x, inside)
