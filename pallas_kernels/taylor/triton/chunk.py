"""One chunk of a walk: where its tokens lie, and what causality, documents and decay let pass."""

import math

import triton
import triton.language as tl

from pallas_kernels.core import segments

DIM = tl.constexpr(16)
SCALE = tl.constexpr(DIM.value**-0.5)
PADDING = tl.constexpr(segments.PADDING)
LOG2_E = tl.constexpr(math.log2(math.e))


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
def chunk_start(step: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return (plan.chunks - 1 - step if plan.reverse else step) * plan.chunk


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
def load_pair(
    readers: tl.tensor, writers: tl.tensor, start: tl.tensor, plan: tl.constexpr
) -> tuple:
    """The chunk's queries and keys, in either order."""
    dims = tl.arange(0, DIM)
    return load_tile(readers, start, dims, DIM, plan), load_tile(writers, start, dims, DIM, plan)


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


@triton.jit
def _scalars(array: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tuple:
    """Pointers to [chunk] of a [batch, heads, time] array, and their mask."""
    row, head, _ = locate(plan)
    time = tl.arange(0, plan.chunk)
    first = array + (row * plan.heads + head) * plan.length + start
    return first + time, time < plan.length - start


@triton.jit
def load_scalars(array: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    pointers, inside = _scalars(array, start, plan)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_scalars(array: tl.tensor, start: tl.tensor, x: tl.tensor, plan: tl.constexpr) -> None:
    pointers, inside = _scalars(array, start, plan)
    tl.store(pointers, x, inside)


@triton.jit
def load_count(counts: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The row's number of real tokens."""
    return (
        tl.load(counts + locate(plan)[0])
        if plan.has_documents
        else tl.full((), plan.length, tl.int32)
    )


@triton.jit
def load_rate(log_decay: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The head's log₂ γ."""
    row, head, _ = locate(plan)
    rate = (
        tl.load(log_decay + row * plan.heads + head) if plan.has_decay else tl.zeros((), tl.float32)
    )
    return rate * LOG2_E


@triton.jit
def visible(documents: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Which [reader, writer] pairs of the chunk meet."""
    meet = _distance(plan) >= 0
    if plan.has_documents:
        own = _documents_from(documents, start, plan)
        meet &= own[:, None] == own[None, :]
    return meet


@triton.jit
def weights(
    x: tl.tensor, y: tl.tensor, documents: tl.tensor, start: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """1 + s + s²/2 for the pairs that meet, and 0 for the rest."""
    scores = dot(x, tl.trans(y), None, plan) * SCALE
    return tl.where(visible(documents, start, plan), 1 + scores * (1 + 0.5 * scores), 0.0)


@triton.jit
def load_gates(
    documents: tl.tensor, count: tl.tensor, start: tl.tensor, plan: tl.constexpr
) -> tuple:
    """Who reads the sums over other chunks, who writes to them, and whether they outlive this."""
    if plan.has_documents:
        own = _documents_from(documents, start, plan)
        entering = _document_before(documents, tl.minimum(start, count), plan)
        leaving = _document_before(documents, tl.minimum(start + plan.chunk, count), plan)
        early, late, keep = own == entering, own == leaving, (entering == leaving).to(tl.float32)
    else:
        early, late = tl.full([plan.chunk], 1, tl.int1), tl.arange(0, plan.chunk) < count - start
        keep = 1.0
    return _oriented(early.to(tl.float32), late.to(tl.float32), keep, plan)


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
def weigh_queries(
    gates: tl.tuple, factors: tl.tensor, start: tl.tensor, plan: tl.constexpr
) -> tuple:
    """Puts a factor for each query into its gate: queries read, or in reverse write."""
    read, write, keep = gates
    factor = load_scalars(factors, start, plan)
    return (read, write * factor, keep) if plan.reverse else (read * factor, write, keep)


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
def _documents_from(documents: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    time = tl.arange(0, plan.chunk)
    first = documents + locate(plan)[0] * plan.length + start
    return tl.load(first + time, time < plan.length - start, PADDING)


@triton.jit
def _document_before(documents: tl.tensor, end: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.load(documents + locate(plan)[0] * plan.length + end - 1, end > 0, 0)
