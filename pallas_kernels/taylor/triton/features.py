"""The sums Σ payload ⊗ monomials(writer), as float32 tiles of [strip, 32 features].

Feature f is x[f % dim] times a partner. Registers cannot be indexed, so both factors come from
products with one-hot matrices, which are exact and leave them laid out for the next product.

Where the Taylor coefficients are powers of two, a reader's one-hot matrices hold them. Other
coefficients would be rounded there, so they scale the sums as those are read.
"""

import triton
import triton.language as tl

from pallas_kernels.core.triton_tiles import dot, own_state, own_strip, split_dot
from pallas_kernels.taylor.triton import plan as plans
from pallas_kernels.taylor.triton.chunk import record

GROUP = tl.constexpr(plans.GROUP)


@triton.jit
def partner(feature: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The index of a feature's second factor, or -1 if it has none. See `features.factors`."""
    is_pair = (feature >= plan.dim) & (feature < plan.constant)
    return tl.where(is_pair, (feature + feature // plan.dim + plan.dim - 1) % plan.dim, -1)


@triton.jit
def load(moments: tl.tensor, plan: tl.constexpr) -> tuple:
    sums = ()  # type: tuple
    for group in tl.static_range(tl.constexpr(plan.groups)):
        if plan.has_moments:
            pointers, inside = _place(moments, group, plan)
            sums += (tl.load(pointers, inside, 0.0),)
        else:
            sums += (tl.full([plan.strip, GROUP], 0, tl.float32),)
    return sums


@triton.jit
def store(moments: tl.tensor, sums: tl.tuple, plan: tl.constexpr) -> None:
    for group in tl.static_range(tl.constexpr(plan.groups)):
        pointers, inside = _place(moments, group, plan)
        # Vectorised, it would share the load's addresses, which then hold registers all along.
        tl.store(tl.max_contiguous(pointers, [1, 1]), sums[group], inside)


@triton.jit
def remember(history: tl.tensor, start: tl.tensor, sums: tl.tuple, plan: tl.constexpr) -> None:
    """Keeps the sums that enter this chunk, for `meet`."""
    for group in tl.static_range(tl.constexpr(plan.groups)):
        tl.store(_place_in_history(history, start, group, plan), sums[group])


@triton.jit
def meet(history: tl.tensor, start: tl.tensor, sums: tl.tuple, plan: tl.constexpr) -> tl.tensor:
    """The inner product of `sums` and those kept for this chunk, with the coefficients."""
    total = tl.full([plan.strip, GROUP], 0, tl.float32)
    for group in tl.static_range(tl.constexpr(plan.groups)):
        earlier = tl.load(_place_in_history(history, start, group, plan))
        total += earlier * sums[group] * _coefficients(group, plan)[None, :]
    return tl.sum(tl.sum(total, 1), 0)


@triton.jit
def read(sums: tl.tuple, x: tl.tensor, dims: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """features(x) · sums, [chunk, strip]."""
    out = tl.full([plan.chunk, plan.strip], 0, tl.float32)
    for group in tl.static_range(tl.constexpr(plan.groups)):
        if group == 0 or not plan.picks_repeat:
            first = dot(x, _first_picks(dims, group, plan.picked_scale, x.dtype, plan), None)
        second = _second_factor(x, _reader_picks(dims, group, x.dtype, plan), group, plan)
        mapped = _with_constant(first * second, group, plan)
        tile = tl.trans(_readable(sums, group, plan))
        out = split_dot(mapped, tile, out, plan, b_parts=plan.sum_parts)
    return out


@triton.jit
def slope(
    sums: tl.tuple, x: tl.tensor, probe: tl.tensor, dims: tl.tensor, plan: tl.constexpr
) -> tuple:
    """The gradient in x of probe · (features(x) · sums) and, with a forget gate, its value."""
    dx = tl.full([plan.chunk, plan.span], 0, tl.float32)
    value = tl.full([plan.chunk], 0, tl.float32)
    for group in tl.static_range(tl.constexpr(plan.groups)):
        if group == 0 or not plan.picks_repeat:
            first_picks = _first_picks(dims, group, plan.picked_scale, x.dtype, plan)
            first = dot(x, first_picks, None)
        second_picks = _reader_picks(dims, group, x.dtype, plan)
        d_mapped = split_dot(
            probe, _readable(sums, group, plan), None, plan, b_parts=plan.sum_parts
        )
        # x · dx counts each term as often as its degree, so those below two are made up.
        if plan.has_gate and group == 0:
            value += (
                tl.sum(tl.where(_features_of(0)[None, :] < plan.dim, d_mapped * first, 0.0), 1) / 2
            )
        if plan.has_gate and group == plan.groups - 1:
            value += tl.sum(
                tl.where(_features_of(group)[None, :] == plan.constant, d_mapped, 0.0), 1
            )
        d_first = d_mapped * _second_factor(x, second_picks, group, plan)
        dx = split_dot(d_first, tl.trans(first_picks), dx, plan, a_parts=plan.sum_parts)
        dx = split_dot(d_mapped * first, tl.trans(second_picks), dx, plan, a_parts=plan.sum_parts)
    if plan.has_gate:
        value += tl.sum(x * dx, 1) / 2
    return dx, value


@triton.jit
def write(
    sums: tl.tuple,
    y: tl.tensor,
    payload: tl.tensor,
    gate: tl.tensor,
    keep: tl.tensor,
    dims: tl.tensor,
    plan: tl.constexpr,
) -> tuple:
    """keep · sums + Σ gate · payload ⊗ monomials(y)."""
    updated = ()  # type: tuple
    for group in tl.static_range(tl.constexpr(plan.groups)):
        if group == 0 or not plan.picks_repeat:
            picks = _first_picks(dims, group, 1.0, y.dtype, plan)
            first = dot(y, picks, None)
        picks = _one_hot(dims, partner(_features_of(group), plan), 1.0, y.dtype)
        mapped = _with_constant(first * _second_factor(y, picks, group, plan), group, plan)
        mapped *= gate[:, None]
        updated += (split_dot(tl.trans(payload), mapped, sums[group] * keep, plan),)
    return updated


@triton.jit
def _readable(sums: tl.tuple, group: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    tile = sums[group]
    if not plan.scale_is_exact:
        tile *= _coefficients(group, plan)[None, :]
    return tile


@triton.jit
def _coefficients(group: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """`features.coefficients`, but 1 for the padding."""
    feature = _features_of(group)
    pairs = tl.where(feature < 2 * plan.dim, 0.5, 1.0) * (plan.scale * plan.scale)
    return tl.where(feature < plan.dim, plan.scale, tl.where(feature < plan.constant, pairs, 1.0))


@triton.jit
def _first_picks(
    dims: tl.tensor,
    group: tl.constexpr,
    scale: tl.constexpr,
    dtype: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tensor:
    return _one_hot(dims, _features_of(group) % plan.dim, scale, dtype)


@triton.jit
def _reader_picks(
    dims: tl.tensor, group: tl.constexpr, dtype: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    # At width 16 the first group has just the squares. Other pairs occur twice in s²/2.
    hot: tl.constexpr = plan.scale / 2 if plan.scale_is_exact and group == 0 else plan.picked_scale
    return _one_hot(dims, partner(_features_of(group), plan), hot, dtype)


@triton.jit
def _second_factor(
    x: tl.tensor, picks: tl.tensor, group: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    second = dot(x, picks, None)
    if group == 0:
        second = tl.where(_features_of(group)[None, :] < plan.dim, 1.0, second)
    return second


@triton.jit
def _with_constant(mapped: tl.tensor, group: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    if group == plan.groups - 1:
        is_constant = _features_of(group)[None, :] == plan.constant
        mapped = tl.where(is_constant, 1.0, mapped)
    return mapped


@triton.jit
def _features_of(group: tl.constexpr) -> tl.tensor:
    return tl.arange(0, GROUP) + group * GROUP


@triton.jit
def _one_hot(
    dims: tl.tensor, index: tl.tensor, hot: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    return tl.where(dims[:, None] == index[None, :], hot, 0.0).to(dtype)


@triton.jit
def _place(moments: tl.tensor, group: tl.constexpr, plan: tl.constexpr) -> tuple:
    columns = own_strip(plan) * plan.strip + tl.arange(0, plan.strip)[:, None]
    corner = moments + own_state(plan) * plan.features * plan.value_dim
    inside = tl.broadcast_to(columns < plan.value_dim, plan.strip, GROUP)
    if plan.ragged and group == plan.groups - 1:
        inside &= _features_of(group)[None, :] < plan.features
    return corner + (_features_of(group)[None, :] * plan.value_dim + columns), inside


@triton.jit
def _place_in_history(
    history: tl.tensor, start: tl.tensor, group: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """Pointers to a tile of [batch, heads, chunks, strips, groups, strip, GROUP]."""
    tile: tl.constexpr = plan.strip * GROUP
    first = record(history, start, plan.strips * plan.groups * tile, plan)
    first += (own_strip(plan) * plan.groups + group) * tile
    return first + (tl.arange(0, plan.strip)[:, None] * GROUP + tl.arange(0, GROUP)[None, :])
