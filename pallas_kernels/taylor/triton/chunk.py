"""One chunk of a walk: where its tokens lie, and what causality, documents and decay let pass."""

import math

import triton
import triton.language as tl

from pallas_kernels.core import segments
from pallas_kernels.core.triton_tiles import dot, load_tile, locate, own_chunks

PADDING = tl.constexpr(segments.PADDING)
LOG2_E = tl.constexpr(math.log2(math.e))
# The lines of a forget gate's array, in the order of the leaves of `Decays`.
COARSE, FINE, EARLY, LATE, KEEP, GATE_LINES = map(tl.constexpr, range(6))


@triton.jit
def chunk_start(step: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    first, count = own_chunks(plan)
    return (first + (count - 1 - step if plan.reverse else step)) * plan.chunk


@triton.jit
def load_pair(
    readers: tl.tensor, writers: tl.tensor, start: tl.tensor, plan: tl.constexpr
) -> tuple:
    """The chunk's queries and keys, in either order."""
    dims = tl.arange(0, plan.span)
    x = load_tile(readers, start, dims, plan.dim, plan)
    return x, load_tile(writers, start, dims, plan.dim, plan)


@triton.jit
def _scalars(array: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tuple:
    """Pointers to [chunk] of a [batch, heads, time] array, and their mask."""
    row, head, _ = locate(plan)
    time = tl.arange(0, plan.chunk)
    first = array + (row * plan.heads + head) * plan.length + start
    return first + time, time < plan.length - start


@triton.jit
def record(array: tl.tensor, start: tl.tensor, size: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """A pointer to this chunk's entry in a [batch, heads, chunks, size] array."""
    row, head, _ = locate(plan)
    return array + ((row * plan.heads + head) * plan.chunks + start // plan.chunk) * size


@triton.jit
def line(
    array: tl.tensor, start: tl.tensor, index: tl.tensor, lines: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """Pointers to one of this chunk's lines in a [batch, heads, chunks, lines, chunk] array."""
    first = record(array, start, lines * plan.chunk, plan) + index * plan.chunk
    return first + tl.arange(0, plan.chunk)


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
    scores = dot(x, tl.trans(y), None) * plan.scale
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
def forgetting(gates: tl.tuple, gate: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tuple:
    """Puts the forget gate into the gates of either sum."""
    read, write, keep = gates
    if plan.has_gate:
        early = tl.load(line(gate, start, EARLY, GATE_LINES, plan))
        late = tl.load(line(gate, start, LATE, GATE_LINES, plan))
        whole = tl.load(record(gate, start, GATE_LINES * plan.chunk, plan) + KEEP * plan.chunk)
        decays = _oriented(early, late, whole, plan)
        read, write, keep = read * decays[0], write * decays[1], keep * decays[2]
    return read, write, keep


@triton.jit
def forget_pairs(
    pairs: tl.tensor, gate: tl.tensor, start: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """Multiplies [reader, writer] by the forget gate's decay between the two."""
    if plan.has_gate:
        coarse = tl.load(line(gate, start, COARSE, GATE_LINES, plan))
        fine = tl.load(line(gate, start, FINE, GATE_LINES, plan))
        between = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
        # Pairs in the wrong order are masked, but must not overflow first.
        pairs *= tl.exp2(-tl.abs(between) * LOG2_E)
    return pairs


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
