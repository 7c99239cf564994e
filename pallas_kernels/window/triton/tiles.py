"""What the window kernels share: tiles of tokens, and one step of a running softmax.

Scores are kept in base 2, which is the exponential that the hardware has.
"""

import math

import triton
import triton.language as tl

from pallas_kernels.core.triton_tiles import dot

LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a row that has seen no key yet computes no ∞ - ∞.
NO_SCORE = tl.constexpr(-1e30)


@triton.constexpr_function
def padded(size: int) -> int:
    """The side of a tile that holds `size`: a power of two, and enough for a tensor core."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def load(
    head: tl.tensor, start: tl.tensor, end: tl.tensor, rows: tl.constexpr, layout: tl.constexpr
) -> tl.tensor:
    """`rows` tokens from `start`, zero from `end` on."""
    pointers, inside = _tile(head, start, end, rows, layout)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(
    head: tl.tensor, start: tl.tensor, end: tl.tensor, x: tl.tensor, layout: tl.constexpr
) -> None:
    pointers, inside = _tile(head, start, end, x.shape[0], layout)
    tl.store(pointers, x, inside)


@triton.jit
def head_of(array: tl.tensor, row: tl.tensor, head: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """A head's first token in a [batch, length, heads, width] array."""
    return array + (row * layout.length * layout.heads + head) * layout.width


@triton.jit
def empty_softmax(rows: tl.constexpr, width: tl.constexpr) -> tuple:
    """Each row's highest score, its total weight, and its weighted sum of values."""
    peak, total = tl.full([rows], NO_SCORE, tl.float32), tl.zeros([rows], tl.float32)
    return peak, total, tl.zeros([rows, padded(width)], tl.float32)


@triton.jit
def extend_softmax(softmax: tl.tuple, scores: tl.tensor, values: tl.tensor) -> tuple:
    peak, total, weighted = softmax
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    weighted = dot(weights, values, weighted * shrink[:, None])
    return new_peak, total * shrink + tl.sum(weights, 1), weighted


@triton.jit
def scores_of(a: tl.tensor, b: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return dot(a, tl.trans(b), None) * (LOG2_E * plan.scale)


@triton.jit
def _tile(
    head: tl.tensor, start: tl.tensor, end: tl.tensor, rows: tl.constexpr, layout: tl.constexpr
) -> tuple:
    time, columns = tl.arange(0, rows)[:, None], tl.arange(0, padded(layout.width))[None, :]
    corner = head + tl.cast(start, tl.int64) * (layout.heads * layout.width)
    inside = (time < end - start) & (columns < layout.width)
    return corner + (time * (layout.heads * layout.width) + columns), inside
