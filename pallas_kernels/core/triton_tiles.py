"""Inside a Triton kernel: which head a program has, and the tiles of its tokens.

A `plan` has `length`, `heads`, `chunk`, `precision` and `parts`, the programs for each head.
"""

import triton
import triton.language as tl


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, total, input_precision=plan.precision)


@triton.jit
def locate(plan: tl.constexpr) -> tuple:
    """This program's row of the batch, its head, and its part: a strip, or a chunk."""
    program = tl.program_id(0)
    row, head = program // (plan.parts * plan.heads), program // plan.parts % plan.heads
    return row.to(tl.int64), head, program % plan.parts


@triton.jit
def _tile(
    array: tl.tensor, start: tl.tensor, columns: tl.tensor, width: tl.constexpr, plan: tl.constexpr
) -> tuple:
    """Pointers to [chunk, columns] of a [batch, time, heads, width] array, and their mask."""
    row, head, _ = locate(plan)
    time = tl.arange(0, plan.chunk)[:, None] + start
    corner = array + (row * plan.length * plan.heads + head) * width
    inside = (time < plan.length) & (columns[None, :] < width)
    # Offsets within a row have 32 bits. Wider ones would cost registers that a walk lacks.
    return corner + (time * (plan.heads * width) + columns[None, :]), inside


@triton.jit
def load_tile(
    array: tl.tensor, start: tl.tensor, columns: tl.tensor, width: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """A tile, in the type that products take. Long sums outgrow float16, so it becomes TF32."""
    pointers, inside = _tile(array, start, columns, width, plan)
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
