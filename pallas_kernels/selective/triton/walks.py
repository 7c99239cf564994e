"""The kernels. A state is a tile [rows, strip], and whatever lies outside the arrays reads as 0.

`tokens` holds the pointers to the five arrays of `Tokens`, and `place` is from `_place`.
"""

import triton
import triton.language as tl

# The rows of a tile that one warp holds, with 16 of them in all. Any number gives the same sums.
WARP_ROWS = tl.constexpr(4)


@triton.jit
def selective_forward(
    u: tl.tensor,
    step: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    forget: tl.tensor,
    a: tl.tensor,
    first: tl.tensor,
    y: tl.tensor,
    last: tl.tensor,
    firsts: tl.tensor,
    plan: tl.constexpr,
) -> None:
    row, place, cells, inside = _place(plan)
    size = plan.state_dim * plan.channels
    rates = tl.load(a + row * size + cells, inside, 0.0)
    state = tl.load(first + row * size + cells, inside, 0.0)
    for t in tl.range(plan.length, num_stages=3):
        if plan.save:
            saved = firsts + (row * plan.chunks + t // plan.chunk) * size
            tl.store(saved + cells, state, inside & (t % plan.chunk == 0))
        token = row * plan.length + t
        state = _advance((u, step, b, c, forget), y, rates, state, token, place, plan)
    tl.store(last + row * size + cells, state, inside)


@triton.jit
def selective_decode(
    u: tl.tensor,
    step: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    forget: tl.tensor,
    a: tl.tensor,
    old: tl.tensor,
    y: tl.tensor,
    new: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Here `plan.length` counts the sequences that share one `a`."""
    row, place, cells, inside = _place(plan)
    size = plan.state_dim * plan.channels
    rates = tl.load(a + row // plan.length * size + cells, inside, 0.0)
    state = tl.load(old + row * size + cells, inside, 0.0)
    state = _advance((u, step, b, c, forget), y, rates, state, row, place, plan)
    # Several warps may load one cell. All must have done so before any overwrites it.
    tl.debug_barrier()
    tl.store(new + row * size + cells, state, inside)


@triton.jit
def selective_backward(
    u: tl.tensor,
    step: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    forget: tl.tensor,
    a: tl.tensor,
    firsts: tl.tensor,
    dy: tl.tensor,
    d_last: tl.tensor,
    du: tl.tensor,
    d_step: tl.tensor,
    db: tl.tensor,
    dc: tl.tensor,
    da: tl.tensor,
    d_first: tl.tensor,
    plan: tl.constexpr,
) -> None:
    row, place, cells, inside = _place(plan)
    tokens, size = (u, step, b, c, forget), plan.state_dim * plan.channels
    rates = tl.load(a + row * size + cells, inside, 0.0)
    d_state = tl.load(d_last + row * size + cells, inside, 0.0)
    d_rates = tl.zeros_like(rates)
    for done in range(plan.chunks):
        chunk = plan.chunks - 1 - done
        start = chunk * plan.chunk
        token = row * plan.length + start
        share = tl.program_id(0).to(tl.int64) * plan.length + start

        state = tl.load(firsts + (row * plan.chunks + chunk) * size + cells, inside, 0.0)
        rebuilt = ()
        for i in tl.static_range(tl.constexpr(plan.chunk)):
            here = _unless_past(place, start + i, plan)
            u_t, step_t, b_t, decay = _read(tokens, rates, token + i, here, plan)
            rebuilt += (decay * state,)  # type: ignore[assignment]
            state = rebuilt[i] + b_t * (step_t * u_t)  # type: ignore[misc]

        # A sum across warps takes barriers, so tokens are gathered first and summed together.
        times = tl.arange(0, plan.chunk)[None, :]
        dbs = tl.full([plan.rows, plan.chunk], 0, tl.float32)
        dus = tl.full([plan.rows // WARP_ROWS, WARP_ROWS, plan.strip], 0, tl.float32)
        dcs, d_steps = dbs, dus
        for i in tl.static_range(tl.constexpr(plan.chunk - 1), -1, -1):
            here = _unless_past(place, start + i, plan)
            u_t, step_t, b_t, decay = _read(tokens, rates, token + i, here, plan)
            dy_t, x = _load_row(dy, token + i, here, plan), step_t * u_t
            d_state += _load_column(c, token + i, here, plan) * dy_t
            d_exponent = d_state * rebuilt[i]  # type: ignore[misc]
            d_rates += d_exponent * step_t
            dx = d_state * b_t
            dus = _gather(dus, dx * step_t, i)
            d_steps = _gather(d_steps, d_exponent * rates + dx * u_t, i)
            if i == WARP_ROWS:
                later = dus, d_steps
            dbs = tl.where(times == i, tl.sum(d_state * x, 1)[:, None], dbs)
            read = (rebuilt[i] + b_t * x) * dy_t  # type: ignore[misc]
            dcs = tl.where(times == i, tl.sum(read, 1)[:, None], dcs)
            d_state *= decay
        real = place[3] & (tl.trans(times) < plan.length - start)
        rows = (token + tl.trans(times)) * plan.channels + place[2]
        tl.store(du + rows, _sum_warps(dus, later[0], plan), real)
        tl.store(d_step + rows, _sum_warps(d_steps, later[1], plan), real)
        columns = (share + times) * plan.state_dim + place[0]
        tl.store(db + columns, dbs, place[1] & (times < plan.length - start))
        tl.store(dc + columns, dcs, place[1] & (times < plan.length - start))
    tl.store(da + row * size + cells, d_rates, inside)
    tl.store(d_first + row * size + cells, d_state, inside)


@triton.jit
def _place(plan: tl.constexpr) -> tuple:
    """This program's row of the batch, its indices with their masks, and its cells of a state."""
    program = tl.program_id(0)
    entries = tl.arange(0, plan.rows)[:, None]
    channels = (program % plan.strips * plan.strip + tl.arange(0, plan.strip))[None, :]
    place = entries, entries < plan.state_dim, channels, channels < plan.channels, program >= 0
    row = (program // plan.strips).to(tl.int64)
    return row, place, entries * plan.channels + channels, place[1] & place[3]


@triton.jit
def _unless_past(place: tl.tuple, t: tl.tensor, plan: tl.constexpr) -> tuple:
    """`place`, masked out if the last chunk overhangs there."""
    if plan.length % plan.chunk != 0:
        real = t < plan.length
        place = place[0], place[1] & real, place[2], place[3] & real, real
    return place


@triton.jit
def _advance(
    tokens: tl.tuple,
    y: tl.tensor,
    rates: tl.tensor,
    state: tl.tensor,
    token: tl.tensor,
    place: tl.tuple,
    plan: tl.constexpr,
) -> tl.tensor:
    """Writes a token's output, and returns the state after it."""
    u, step, b, decay = _read(tokens, rates, token, place, plan)
    state = decay * state + b * (step * u)
    _sum_to_row(y, state * _load_column(tokens[3], token, place, plan), token, place, plan)
    return state


@triton.jit
def _read(
    tokens: tl.tuple, rates: tl.tensor, token: tl.tensor, place: tl.tuple, plan: tl.constexpr
) -> tuple:
    """A token's u, step, b and decay."""
    u, step = _load_row(tokens[0], token, place, plan), _load_row(tokens[1], token, place, plan)
    decay = tl.exp(step * rates + tl.load(tokens[4] + token, place[4], 0.0))
    return u, step, _load_column(tokens[2], token, place, plan), decay


@triton.jit
def _load_row(x: tl.tensor, token: tl.tensor, place: tl.tuple, plan: tl.constexpr) -> tl.tensor:
    return tl.load(x + token * plan.channels + place[2], place[3], 0.0).to(tl.float32)


@triton.jit
def _load_column(x: tl.tensor, token: tl.tensor, place: tl.tuple, plan: tl.constexpr) -> tl.tensor:
    return tl.load(x + token * plan.state_dim + place[0], place[1], 0.0).to(tl.float32)


@triton.jit
def _sum_to_row(
    x: tl.tensor, tile: tl.tensor, token: tl.tensor, place: tl.tuple, plan: tl.constexpr
) -> None:
    tl.store(x + token * plan.channels + place[2], tl.sum(tile, 0)[None, :], place[3])


@triton.jit
def _gather(gathered: tl.tensor, tile: tl.tensor, i: tl.constexpr) -> tl.tensor:
    """Sums each warp's rows of token `i`'s tile, and keeps that in one of those rows."""
    sums = tl.sum(tl.reshape(tile, gathered.shape), 1)[:, None, :]
    return tl.where(tl.arange(0, WARP_ROWS)[None, :, None] == i % WARP_ROWS.value, sums, gathered)


@triton.jit
def _sum_warps(earlier: tl.tensor, later: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """From a chunk's two gathered halves to [chunk, strip].

    `tl.sum` would exchange a few numbers at a time, with barriers between. Splitting makes the
    compiler move them all at once, into the threads that store them.
    """
    terms = tl.permute(tl.join(earlier, later), (3, 1, 2, 0))
    for _ in tl.static_range(tl.constexpr(plan.warp_levels)):
        left, right = tl.split(tl.reshape(terms, [plan.chunk, plan.strip, terms.shape[-1] // 2, 2]))
        terms = left + right
    return tl.reshape(terms, [plan.chunk, plan.strip])
