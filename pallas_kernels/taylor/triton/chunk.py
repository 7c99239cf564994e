"""One chunk of a walk: where its tokens lie, and what causality, documents and decay let pass."""

import triton
import triton.language as tl

from pallas_kernels import segments

PADDING = tl.constexpr(segments.PADDING)


@triton.jit
def locate(plan: tl.constexpr) -> tuple:
    """This program's row of the batch, head, and strip of value columns."""
    program = tl.program_id(0).to(tl.int64)
    strip = (program % plan.strips).to(tl.int32)
    return program // (plan.strips * plan.heads), program // plan.strips % plan.heads, strip


@triton.jit
def chunk_start(step: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return (plan.chunks - 1 - step if plan.reverse else step) * plan.chunk


@triton.jit
def tile(
    array: tl.tensor, start: tl.tensor, columns: tl.tensor, width: tl.constexpr, plan: tl.constexpr
) -> tuple:
    """Pointers to [chunk, columns] of a [batch, time, heads, width] array, and their mask."""
    row, head, _ = locate(plan)
    time = tl.arange(0, plan.chunk)[:, None]
    corner = array + ((row * plan.length + start) * plan.heads + head) * width
    inside = (time < plan.length - start) & (columns[None, :] < width)
    return corner + (time * (plan.heads * width) + columns[None, :]), inside


@triton.jit
def load_tile(
    array: tl.tensor, start: tl.tensor, columns: tl.tensor, width: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """A tile, in the type that products take. Long sums outgrow float16, so it becomes TF32."""
    pointers, inside = tile(array, start, columns, width, plan)
    x = tl.load(pointers, inside, 0.0)
    if x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def scalars(array: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tuple:
    """Pointers to [chunk] of a [batch, heads, time] array, and their mask."""
    row, head, _ = locate(plan)
    time = tl.arange(0, plan.chunk)
    first = array + (row * plan.heads + head) * plan.length + start
    return first + time, time < plan.length - start


@triton.jit
def load_scalars(array: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    pointers, inside = scalars(array, start, plan)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def load_row(counts: tl.tensor, log_decay: tl.tensor, plan: tl.constexpr) -> tuple:
    """The row's number of real tokens, and the head's log₂ γ."""
    row, head, _ = locate(plan)
    count = tl.load(counts + row) if plan.has_documents else plan.length
    rate = tl.load(log_decay + row * plan.heads + head) * 1.44269504 if plan.has_decay else 0.0
    return count, rate


@triton.jit
def passage(documents: tl.tensor, count: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tuple:
    """Which [reader, writer] pairs meet, and the gates of the sums over other chunks.

    The gates say who reads the sums, who writes to them, and whether they outlive the chunk.
    """
    time = tl.arange(0, plan.chunk)
    visible = _distance(plan) >= 0
    if plan.has_documents:
        documents += locate(plan)[0] * plan.length
        own = tl.load(documents + start + time, start + time < count, PADDING)
        entering = _document_before(documents, tl.minimum(start, count))
        leaving = _document_before(documents, tl.minimum(start + plan.chunk, count))
        visible &= own[:, None] == own[None, :]
        early, late, keep = own == entering, own == leaving, entering == leaving
    else:
        early, late, keep = tl.full([plan.chunk], 1, tl.int1), time < count - start, 1.0
    return visible, _oriented(early.to(tl.float32), late.to(tl.float32), keep * 1.0, plan)


@triton.jit
def decayed(
    gates: tl.tuple, rate: tl.tensor, count: tl.tensor, start: tl.tensor, plan: tl.constexpr
) -> tuple:
    """The numerator's gates. No power of γ is negative, so none can overflow."""
    read, write, keep = gates
    if plan.has_decay:
        time = tl.arange(0, plan.chunk)
        real = tl.minimum(tl.maximum(count - start, 0), plan.chunk)
        early, late = _power(rate, time + 1), _power(rate, real - 1 - time)
        decays = _oriented(early, late, _power(rate, real), plan)
        read, write, keep = read * decays[0], write * decays[1], keep * decays[2]
    return read, write, keep


@triton.jit
def decay_pairs(pairs: tl.tensor, rate: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Multiplies [reader, writer] by γ to the power of their distance."""
    if plan.has_decay:
        pairs *= _power(rate, _distance(plan))
    return pairs


@triton.jit
def _oriented(early: tl.tensor, late: tl.tensor, keep: tl.tensor, plan: tl.constexpr) -> tuple:
    """Gates to the chunk's early and late edges, as (read, write, keep)."""
    return (late, early, keep) if plan.reverse else (early, late, keep)


@triton.jit
def _distance(plan: tl.constexpr) -> tl.tensor:
    time = tl.arange(0, plan.chunk)
    return time[None, :] - time[:, None] if plan.reverse else time[:, None] - time[None, :]


@triton.jit
def _power(rate: tl.tensor, steps: tl.tensor) -> tl.tensor:
    return tl.exp2(rate * tl.maximum(steps, 0))


@triton.jit
def _document_before(documents: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(documents + end - 1, end > 0, 0)
