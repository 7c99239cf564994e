"""The sums Σ payload ⊗ monomials(writer), as five float32 tiles of [strip, 32 features].

Feature f is x[f % 16] times a partner. Registers cannot be indexed, so both factors come from
products with one-hot matrices, which are exact and leave them laid out for the next product.

Readers arrive scaled by 1/√dim. Of the Taylor coefficients that leaves only the squares' 1/2.
"""

import triton
import triton.language as tl

from pallas_kernels.taylor import features
from pallas_kernels.taylor.triton.chunk import locate

DIM = tl.constexpr(16)
SCALE = tl.constexpr(DIM.value**-0.5)
FEATURES = tl.constexpr(features.feature_count(DIM.value))
CONSTANT = tl.constexpr(features.monomial_count(DIM.value) - 1)  # The index of the feature 1.
GROUP = tl.constexpr(32)
GROUPS = tl.constexpr(FEATURES.value // GROUP.value)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, total, input_precision=plan.precision)


@triton.jit
def partner(feature: tl.tensor) -> tl.tensor:
    """The index of a feature's second factor, or -1 if it has none. See `features.factors`."""
    is_pair = (feature >= DIM) & (feature < CONSTANT)
    return tl.where(is_pair, (feature + feature // DIM + DIM - 1) % DIM, -1)


@triton.jit
def load(moments: tl.tensor, plan: tl.constexpr) -> tuple:
    sums = ()
    for group in tl.static_range(GROUPS):
        if plan.has_moments:
            pointers, inside = _place(moments, group, plan)
            sums += (tl.load(pointers, inside, 0.0),)
        else:
            sums += (tl.zeros([plan.strip, GROUP], tl.float32),)
    return sums


@triton.jit
def store(moments: tl.tensor, sums: tl.tuple, plan: tl.constexpr) -> None:
    for group in tl.static_range(GROUPS):
        pointers, inside = _place(moments, group, plan)
        tl.store(pointers, sums[group], inside)


@triton.jit
def read(
    sums: tl.tuple, x: tl.tensor, gate: tl.tensor, out: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """Adds gate · features(x) · sums to `out` [chunk, strip]."""
    first = _first_factor(x, plan) * gate[:, None]
    for group in tl.static_range(GROUPS):
        mapped = _halve_squares(_monomials(x, first, gate, group, plan), group)
        out = dot(mapped.to(x.dtype), tl.trans(sums[group].to(x.dtype)), out, plan)
    return out


@triton.jit
def slope(sums: tl.tuple, x: tl.tensor, probe: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The gradient in x of probe · (features(x) · sums)."""
    first = _first_factor(x, plan)
    d_first = tl.zeros([plan.chunk, GROUP], tl.float32)
    dx = tl.zeros([plan.chunk, DIM], tl.float32)
    for group in tl.static_range(GROUPS):
        d_mapped = _halve_squares(dot(probe, sums[group].to(x.dtype), None, plan), group)
        d_first += d_mapped * _second_factor(x, group, plan)
        picks = _one_hot(partner(_features_of(group)), x.dtype)
        dx = dot((d_mapped * first).to(x.dtype), tl.trans(picks), dx, plan)
    picks = _one_hot(_features_of(0) % DIM, x.dtype)
    return dot(d_first.to(x.dtype), tl.trans(picks), dx, plan)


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
    first = _first_factor(y, plan) * gate[:, None]
    updated = ()
    for group in tl.static_range(GROUPS):
        mapped = _monomials(y, first, gate, group, plan).to(y.dtype)
        updated += (dot(tl.trans(payload), mapped, sums[group] * keep, plan),)
    return updated


@triton.jit
def _monomials(
    x: tl.tensor, first: tl.tensor, gate: tl.tensor, group: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """A group of monomials times `gate`, which `first` already includes."""
    mapped = first * _second_factor(x, group, plan)
    if group == CONSTANT // GROUP:
        mapped = tl.where(_features_of(group)[None, :] == CONSTANT, gate[:, None], mapped)
    return mapped


@triton.jit
def _first_factor(x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return dot(x, _one_hot(_features_of(0) % DIM, x.dtype), None, plan)


@triton.jit
def _second_factor(x: tl.tensor, group: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    feature = _features_of(group)
    second = dot(x, _one_hot(partner(feature), x.dtype), None, plan)
    if group == 0:
        second = tl.where(feature[None, :] < DIM, 1.0, second)
    return second


@triton.jit
def _halve_squares(mapped: tl.tensor, group: tl.constexpr) -> tl.tensor:
    if group == 0:
        mapped *= tl.where(_features_of(0) < DIM, 1.0, 0.5)[None, :]
    return mapped


@triton.jit
def _features_of(group: tl.constexpr) -> tl.tensor:
    return tl.arange(0, GROUP) + group * GROUP


@triton.jit
def _one_hot(index: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.where(tl.arange(0, DIM)[:, None] == index[None, :], 1.0, 0.0).to(dtype)


@triton.jit
def _place(moments: tl.tensor, group: tl.constexpr, plan: tl.constexpr) -> tuple:
    row, head, strip = locate(plan)
    columns = strip * plan.strip + tl.arange(0, plan.strip)[:, None]
    corner = moments + (row * plan.heads + head) * FEATURES * plan.value_dim
    inside = tl.broadcast_to(columns < plan.value_dim, plan.strip, GROUP)
    return corner + (_features_of(group)[None, :] * plan.value_dim + columns), inside
