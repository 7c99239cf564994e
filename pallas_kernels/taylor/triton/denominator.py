"""The sums Σ weight · monomials(writer), which need no features.

They are held as n = Σ w, m = Σ w·y and G = Σ w·y yᵀ, and read as n + x·m + xᵀG x / 2.
The moments' alignment padding only rides along, so that its gradient is that of the definition.
"""

import triton
import triton.language as tl

from pallas_kernels.taylor.triton.chunk import locate
from pallas_kernels.taylor.triton.numerator import CONSTANT, DIM, FEATURES, dot


@triton.jit
def load(moments: tl.tensor, plan: tl.constexpr) -> tuple:
    if plan.has_moments:
        moments += _offset(plan)
        n, m = tl.load(moments + CONSTANT), tl.load(moments + tl.arange(0, DIM))
        gram = tl.load(moments + _pairs()[0])
        padding = tl.load(moments + _tail())
    else:
        n, m = tl.full([], 0, tl.float32), tl.zeros([DIM], tl.float32)
        gram = tl.zeros([DIM, DIM], tl.float32)
        padding = tl.zeros([FEATURES - CONSTANT], tl.float32)
    return n, m, gram, padding


@triton.jit
def store(moments: tl.tensor, sums: tl.tuple, plan: tl.constexpr) -> None:
    """Every strip holds the same sums, so the first one stores them."""
    n, m, gram, padding = sums
    if locate(plan)[2] == 0:
        moments += _offset(plan)
        feature, is_owner = _pairs()
        tl.store(moments + tl.arange(0, DIM), m)
        tl.store(moments + feature, gram, is_owner)
        tl.store(moments + _tail(), tl.where(_tail() == CONSTANT, n, padding))


@triton.jit
def read(sums: tl.tuple, x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    n, m, gram, _ = sums
    return n + tl.sum(x * (m[None, :] + 0.5 * dot(x, gram.to(x.dtype), None, plan)), 1)


@triton.jit
def slope(sums: tl.tuple, x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The gradient of `read` in x."""
    m, gram = sums[1:3]
    return m[None, :] + dot(x, gram.to(x.dtype), None, plan)


@triton.jit
def write(
    sums: tl.tuple, y: tl.tensor, weight: tl.tensor, keep: tl.tensor, plan: tl.constexpr
) -> tuple:
    n, m, gram, padding = sums
    weighted = y * weight[:, None]
    gram = dot(tl.trans(weighted.to(y.dtype)), y, gram * keep, plan)
    return n * keep + tl.sum(weight, 0), m * keep + tl.sum(weighted, 0), gram, padding * keep


@triton.jit
def _offset(plan: tl.constexpr) -> tl.tensor:
    row, head, _ = locate(plan)
    return (row * plan.heads + head) * FEATURES


@triton.jit
def _tail() -> tl.tensor:
    return tl.arange(CONSTANT, FEATURES)


@triton.jit
def _pairs() -> tuple:
    """The feature that holds G[i, j], and whether x[i] is its first factor."""
    i, j = tl.arange(0, DIM)[:, None], tl.arange(0, DIM)[None, :]
    ahead, behind = (j - i + DIM) % DIM, (i - j + DIM) % DIM
    is_owner = ahead * DIM + i < CONSTANT - DIM
    return tl.where(is_owner, ahead * DIM + i, behind * DIM + j) + DIM, is_owner
