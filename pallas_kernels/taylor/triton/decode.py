"""One token: a program reads a head's moments once, adds the key, and overwrites them."""

import triton
import triton.language as tl

from pallas_kernels.taylor.triton.chunk import PADDING
from pallas_kernels.taylor.triton.features import GROUP, partner


@triton.jit
def taylor_decode(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    numerator_in: tl.tensor,
    denominator_in: tl.tensor,
    documents: tl.tensor,
    log_decay: tl.tensor,
    out: tl.tensor,
    numerator_out: tl.tensor,
    denominator_out: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A forget gate comes in the place of `log_decay`."""
    head = tl.program_id(0).to(tl.int64)  # Counted across the batch.
    document = tl.load(documents + head // plan.heads)
    real = document != PADDING
    keep = tl.where(document <= 0, 1.0, 0.0)
    if plan.has_gate:
        keep *= tl.exp(tl.load(log_decay + head))
    decay = tl.where(real, tl.exp(tl.load(log_decay + head)), 1.0) if plan.has_decay else 1.0
    columns = tl.arange(0, plan.strip)
    inside = columns < plan.value_dim
    value = tl.load(v + head * plan.value_dim + columns, inside, 0.0).to(tl.float32)

    weighted = tl.full([GROUP, plan.strip], 0, tl.float32)
    weights = tl.zeros([GROUP], tl.float32)
    for group in tl.static_range(tl.constexpr(plan.groups)):
        feature = tl.arange(0, GROUP) + group * GROUP
        query = _monomials(q + head * plan.dim, feature, plan.scale, plan) * tl.where(
            feature // plan.dim == 1, 0.5, 1.0
        )
        key = tl.where(real, _monomials(k + head * plan.dim, feature, 1.0, plan), 0.0)
        rows = head * plan.features + feature
        cells = rows[:, None] * plan.value_dim + columns[None, :]
        exists = feature < plan.features if plan.ragged else tl.full([GROUP], 1, tl.int1)
        sums = tl.load(numerator_in + cells, exists[:, None] & inside[None, :], 0.0)
        sums = keep * decay * sums + key[:, None] * value[None, :]
        totals = keep * tl.load(denominator_in + rows, exists, 0.0) + key
        # Several warps may load one cell. All must have done so before any overwrites it.
        tl.debug_barrier()
        tl.store(numerator_out + cells, sums, exists[:, None] & inside[None, :])
        tl.store(denominator_out + rows, totals, exists)
        weighted += query[:, None] * sums
        weights += query * totals
    result = tl.sum(weighted, 0) / tl.where(real, tl.sum(weights, 0), 1.0)
    tl.store(out + head * plan.value_dim + columns, result, inside)


@triton.jit
def _monomials(
    x: tl.tensor, feature: tl.tensor, scale: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """Monomials of scale · x, for the vector that `x` points to."""
    other = partner(feature, plan)
    first = tl.load(x + feature % plan.dim).to(tl.float32) * scale
    second = tl.load(x + other, other >= 0, 0.0).to(tl.float32) * scale
    product = tl.where(feature < plan.dim, first, first * second)
    return tl.where(feature == plan.constant, 1.0, product)
