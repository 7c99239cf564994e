"""The sums Σ payload ⊗ monomials(writer), as five float32 tiles of [strip, 32 features].

Feature f is x[f % 16] times a partner. Registers cannot be indexed, so both factors come from
products with one-hot matrices, which are exact and leave them laid out for the next product.

A reader's one-hot matrices also hold the Taylor coefficients, which are powers of two.
"""

import triton
import triton.language as tl

from pallas_kernels.taylor import features
from pallas_kernels.taylor.triton.chunk import DIM, SCALE, dot, locate

FEATURES = tl.constexpr(features.feature_count(DIM.value))
CONSTANT = tl.constexpr(features.monomial_count(DIM.value) - 1)  # The index of the feature 1.
GROUP = tl.constexpr(32)
GROUPS = tl.constexpr(FEATURES.value // GROUP.value)


@triton.jit
def partner(feature: tl.tensor) -> tl.tensor:
    """The index of a feature's second factor, or -1 if it has none. See `features.factors`."""
    is_pair = (feature >= DIM) & (feature < CONSTANT)
    return tl.where(is_pair, (feature + feature // DIM + DIM - 1) % DIM, -1)


@triton.jit
def load(moments: tl.tensor, plan: tl.constexpr) -> tuple:
    sums = ()  # type: tuple
    for group in tl.static_range(GROUPS):
        if plan.has_moments:
            pointers, inside = _place(moments, group, plan)
            sums += (tl.load(pointers, inside, 0.0),)
        else:
            sums += (tl.full([plan.strip, GROUP], 0, tl.float32),)
    return sums


@triton.jit
def store(moments: tl.tensor, sums: tl.tuple, plan: tl.constexpr) -> None:
    for group in tl.static_range(GROUPS):
        pointers, inside = _place(moments, group, plan)
        # Vectorised, it would share the load's addresses, which then hold registers all along.
        tl.store(tl.max_contiguous(pointers, [1, 1]), sums[group], inside)


@triton.jit
def read(
    sums: tl.tuple, x: tl.tensor, gate: tl.tensor, out: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """Adds gate · features(x) · sums to `out` [chunk, strip]."""
    first = (dot(x, _first_picks(SCALE, x.dtype), None, plan) * gate[:, None]).to(x.dtype)
    for group in tl.static_range(GROUPS):
        second = _second_factor(x, _reader_picks(group, x.dtype), group, plan)
        mapped = _with_constant(first * second, gate, group)
        out = dot(mapped, tl.trans(sums[group].to(x.dtype)), out, plan)
    return out


@triton.jit
def slope(sums: tl.tuple, x: tl.tensor, probe: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The gradient in x of probe · (features(x) · sums)."""
    first_picks = _first_picks(SCALE, x.dtype)
    first = dot(x, first_picks, None, plan).to(x.dtype)
    dx = tl.full([plan.chunk, DIM], 0, tl.float32)
    for group in tl.static_range(GROUPS):
        second_picks = _reader_picks(group, x.dtype)
        d_mapped = dot(probe, sums[group].to(x.dtype), None, plan).to(x.dtype)
        d_first = d_mapped * _second_factor(x, second_picks, group, plan)
        dx = dot(d_first, tl.trans(first_picks), dx, plan)
        dx = dot(d_mapped * first, tl.trans(second_picks), dx, plan)
    return dx


@triton.jit
def write(
    sums: tl.tuple,
    y: tl.tensor,
    payload: tl.tensor,
    gate: tl.tensor,
    keep: tl.tensor,
    plan: tl.constexpr,
) -> tuple:
    """keep · sums + Σ gate · payload ⊗ monomials(y)."""
    first = (dot(y, _first_picks(1.0, y.dtype), None, plan) * gate[:, None]).to(y.dtype)
    updated = ()  # type: tuple
    for group in tl.static_range(GROUPS):
        picks = _one_hot(partner(_features_of(group)), 1.0, y.dtype)
        mapped = _with_constant(first * _second_factor(y, picks, group, plan), gate, group)
        updated += (dot(tl.trans(payload), mapped, sums[group] * keep, plan),)
    return updated


@triton.jit
def _first_picks(scale: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return _one_hot(_features_of(0) % DIM, scale, dtype)


@triton.jit
def _reader_picks(group: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    # Of the pairs, the first group has just the squares. Other pairs occur twice in s²/2.
    return _one_hot(partner(_features_of(group)), SCALE / 2 if group == 0 else SCALE, dtype)


@triton.jit
def _second_factor(
    x: tl.tensor, picks: tl.tensor, group: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    second = dot(x, picks, None, plan)
    if group == 0:
        second = tl.where(_features_of(group)[None, :] < DIM, 1.0, second)
    return second.to(x.dtype)


@triton.jit
def _with_constant(mapped: tl.tensor, gate: tl.tensor, group: tl.constexpr) -> tl.tensor:
    if group == CONSTANT // GROUP:
        is_constant = _features_of(group)[None, :] == CONSTANT
        mapped = tl.where(is_constant, gate[:, None].to(mapped.dtype), mapped)
    return mapped


@triton.jit
def _features_of(group: tl.constexpr) -> tl.tensor:
    return tl.arange(0, GROUP) + group * GROUP


@triton.jit
def _one_hot(index: tl.tensor, hot: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.where(tl.arange(0, DIM)[:, None] == index[None, :], hot, 0.0).to(dtype)


@triton.jit
def _place(moments: tl.tensor, group: tl.constexpr, plan: tl.constexpr) -> tuple:
    row, head, strip = locate(plan)
    columns = strip * plan.strip + tl.arange(0, plan.strip)[:, None]
    corner = moments + (row * plan.heads + head) * FEATURES * plan.value_dim
    inside = tl.broadcast_to(columns < plan.value_dim, plan.strip, GROUP)
    return corner + (_features_of(group)[None, :] * plan.value_dim + columns), inside
