"""Walks a function along the chunks of every head, with the sums in tow.

Each strip of each head gets a block of one warpgroup for each stretch of its tokens. Two blocks
share a multiprocessor, so that one's arithmetic overlaps the other's matrix products.

The copy engine fetches chunks ahead of use, straight from [batch, time, heads, dim]. It reads zeros
and drops writes beyond an array's edge, so neither the last chunk nor the last strip must be whole.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.interpreter import without_effects
from pallas_kernels.core.stretches import edges, entering
from pallas_kernels.taylor.features import Moments
from pallas_kernels.taylor.hopper import tiles
from pallas_kernels.taylor.hopper.chunk import Chunk, place_tokens
from pallas_kernels.taylor.hopper.launch import make_kernel
from pallas_kernels.taylor.hopper.sums import FEATURES, PADDED_FEATURES, Sums, selectors
from pallas_kernels.taylor.hopper.tiles import CHUNK, DIM, ROWS, Ref
from pallas_kernels.taylor.stretches import kept_by_stretches

STAGES = 2
"""Buffers per array: one in use, one in flight."""
GRID = ("row", "head", "part")
WIDEST_STRIP = 32


def strip_count(v: jax.Array) -> int:
    return pl.cdiv(v.shape[-1], WIDEST_STRIP)


def token_scalars(v: jax.Array) -> jax.ShapeDtypeStruct:
    """The type of one float per token and strip: [batch, heads, strips, chunks, CHUNK]."""
    batch, length, heads, _ = v.shape
    shape = (batch, heads, strip_count(v), pl.cdiv(length, CHUNK), CHUNK)
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def first_sums(
    extend: Callable[..., Sums],
    inputs: Mapping[str, jax.Array],
    first: Moments | None,
    documents: jax.Array | None,
    log_decay: jax.Array | None,
    *,
    stretches: int,
    reverse: bool = False,
    **options: Any,
) -> Moments | None:
    """The sums with which each stretch starts, from those before all. `extend` adds a chunk."""
    if stretches == 1:
        return jax.tree.map(lambda x: x[:, :, None], first)
    options |= {"stretches": stretches, "reverse": reverse, "return_sums": True}
    _, added = walk(extend, inputs, {}, None, documents, log_decay, **options)
    assert added is not None
    length = inputs["v"].shape[1]
    kept = kept_by_stretches(edges(length, CHUNK, stretches), length, documents, log_decay)
    join = functools.partial(entering, reverse=reverse)
    return Moments._make(map(join, first or (None, None), added, kept))


def walk(
    step: Callable[..., Sums],
    inputs: Mapping[str, jax.Array],
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    sums: Moments | None,
    documents: jax.Array | None,
    log_decay: jax.Array | None,
    *,
    name: str,
    interpret: bool,
    stretches: int,
    return_sums: bool,
    reverse: bool = False,
) -> tuple[dict[str, jax.Array], Moments | None]:
    """Calls `sums = step(chunk, sums, **inputs, **outputs)` on each chunk, in shared memory.

    Args:
        inputs, outputs: `token_scalars`, or arrays [batch, time, heads, width], whose columns
            are dealt out to the strips. Every strip gets the whole of `q` and `k`.
        sums: where each stretch starts, or None for zeros. The denominator has an axis for
            strips too: [batch, heads, stretches, strips, features].

    Returns:
        The outputs, and with `return_sums` those with which each stretch ends.
    """
    v = inputs["v"]
    batch, length, heads, width = v.shape
    strips, chunks = strip_count(v), pl.cdiv(length, CHUNK)
    if documents is None and return_sums and length % CHUNK:
        documents = jnp.zeros((batch, length), jnp.int32)  # Keeps the overhang out of the sums.

    # The copy engine moves whole tiles of 8 tokens, from arrays no shorter than its window.
    copied_length = max(CHUNK, pl.cdiv(length, 8) * 8)
    resize = functools.partial(_resize_time, length=copied_length)
    sources = jax.tree.map(resize, dict(inputs))
    targets = jax.eval_shape(functools.partial(jax.tree.map, resize), dict(outputs))
    lengths = None
    if documents is not None:
        sources["places"], lengths = place_tokens(documents)

    buffers = {key: _buffer(key, x) for key, x in (sources | targets).items()}
    strip_width = buffers["v"].shape[-1]
    if sums is not None:
        sums = _resize_sums(sums, PADDED_FEATURES, strips * strip_width)
    final_type = None
    if return_sums:
        shapes = (PADDED_FEATURES, strips * strip_width), (strips, PADDED_FEATURES)
        final_type = Moments._make(
            jax.ShapeDtypeStruct((batch, heads, stretches, *x), jnp.float32) for x in shapes
        )
    part = plgpu.SMEM((PADDED_FEATURES, strip_width), v.dtype, transforms=buffers["v"].transforms)
    scratch = {
        "buffers": buffers,
        "arrivals": plgpu.Barrier(num_arrivals=len(sources), num_barriers=STAGES),
        # Sums over keys grow with the values' mean. Those over queries have no such cause.
        "numerator": [part] * (2 if reverse else 3),
        "denominator": plgpu.SMEM((PADDED_FEATURES,), jnp.float32),
        "positions": plgpu.SMEM((CHUNK,), jnp.float32),
        "token_weights": [plgpu.SMEM((CHUNK,), jnp.float32)] * 2,
        "selectors": tiles.shared((2, PADDED_FEATURES, DIM), v.dtype, DIM),
        "selectors_arrival": plgpu.Barrier(),
    }
    kernel = make_kernel(
        functools.partial(_kernel, step, chunks, stretches, reverse),
        out_type=(targets, final_type),
        scratch_types=scratch,
        grid=(batch, heads, strips * stretches),
        grid_names=GRID,
        kernel_name=name,
        interpret=interpret,
    )
    args = sources, sums, lengths, log_decay, jnp.asarray(selectors(), v.dtype)
    results, final = (without_effects(kernel) if interpret else kernel)(*args)
    results = jax.tree.map(functools.partial(_resize_time, length=length), results)
    return results, None if final is None else _resize_sums(final, FEATURES, width)


def _kernel(
    step: Callable[..., Sums],
    all_chunks: int,
    stretches: int,
    reverse: bool,
    sources: dict[str, Ref],
    initial: Moments | None,
    lengths: Ref | None,
    log_decay: Ref | None,
    selectors_source: Ref,
    targets: dict[str, Ref],
    final: Moments | None,
    *,
    buffers: dict[str, Ref],
    arrivals: Ref,
    numerator: list[Ref],
    denominator: Ref,
    positions: Ref,
    token_weights: list[Ref],
    selectors: Ref,
    selectors_arrival: Ref,
) -> None:
    row, head, part = map(lax.axis_index, GRID)
    strip, stretch = lax.div(part, stretches), lax.rem(part, stretches)
    most = pl.cdiv(all_chunks, stretches)
    earliest = stretch * most
    chunks = jnp.minimum(most, all_chunks - earliest) if all_chunks % stretches else most
    length = None if lengths is None else lengths[row]
    rate = None if log_decay is None else log_decay[head] / math.log(2)

    def chunk_at(turn: Any) -> Any:
        return earliest + (chunks - 1 - turn if reverse else turn)

    def window(key: str, array: Ref, turn: Any) -> Ref:
        tokens, width = pl.ds(chunk_at(turn) * CHUNK, CHUNK), buffers[key].shape[-1]
        if key == "places":
            return array.at[row, tokens]
        if key in ("q", "k"):
            return array.at[row, tokens, head]
        if array.ndim == 4:
            return array.at[row, tokens, head, pl.ds(strip * width, width)]
        return array.at[row, head, strip, chunk_at(turn)]

    def own_strip(refs: Any) -> Moments:
        columns = pl.ds(strip * sums.width, sums.width)
        numerator = refs.numerator.at[row, head, stretch, :, columns]
        return Moments(numerator, refs.denominator.at[row, head, stretch, strip])

    def fetch(turn: Any, stage: Any) -> None:
        for key, source in sources.items():
            buffer = buffers[key].at[stage]
            plgpu.copy_gmem_to_smem(window(key, source, turn), buffer, arrivals.at[stage])

    def take_turn(turn: jax.Array, blocks: list[jax.Array]) -> list[jax.Array]:
        stage = lax.rem(turn, STAGES)
        staged = {key: buffer.at[stage] for key, buffer in buffers.items()}
        end = (chunk_at(turn) + 1) * CHUNK
        padding = None if length is None else jnp.clip(end - length, 0, CHUNK)
        chunk = Chunk(staged.pop("places", positions), padding, rate)
        # This stage's last outputs must have left, and its next inputs arrived.
        plgpu.wait_smem_to_gmem((STAGES - 1) * len(targets), wait_read_only=True)
        plgpu.barrier_wait(arrivals.at[stage])

        after = step(chunk, sums._replace(blocks=blocks), **staged)
        if targets:  # A walk that only sums never reads them.
            after.publish()
        # Shows the sums to wgmma and the outputs to the copy engine. It is also the barrier
        # after which no warp still reads the inputs that the next fetch overwrites.
        plgpu.commit_smem()
        for key, target in targets.items():
            plgpu.copy_smem_to_gmem(staged[key], window(key, target, turn))
        pl.when(turn + STAGES < chunks)(lambda: fetch(turn + STAGES, stage))
        return after.blocks

    plgpu.copy_gmem_to_smem(selectors_source, selectors, selectors_arrival)
    pl.loop(0, jnp.minimum(STAGES, chunks))(lambda turn: fetch(turn, turn))
    positions[...] = tiles.arange(CHUNK, ROWS).astype(jnp.float32)
    sums = Sums([], numerator, denominator, selectors.at[0], selectors.at[1], token_weights)
    sums = sums.cleared() if initial is None else sums.loaded(own_strip(initial))
    sums.publish()
    plgpu.commit_smem()
    plgpu.barrier_wait(selectors_arrival)

    blocks = lax.fori_loop(0, chunks, take_turn, sums.blocks)

    if final is not None:
        sums._replace(blocks=blocks).store(own_strip(final))
    plgpu.wait_smem_to_gmem(0)


def _buffer(key: str, array: Any) -> Any:
    """Shared memory for `STAGES` chunks of one strip of `array`."""
    if array.ndim != 4:
        return plgpu.SMEM((STAGES, CHUNK), array.dtype)
    whole = array.shape[-1]
    width = DIM if key in ("q", "k", "dq", "dk") else min(whole, WIDEST_STRIP)
    # A run must divide the inner size of every product; the last span has only 32 features.
    return tiles.shared((STAGES, CHUNK, width), array.dtype, math.gcd(whole, width, 32))


def _resize(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Cuts an axis, or pads it with zeros."""
    margins = [(0, size - old if i == axis else 0, 0) for i, old in enumerate(x.shape)]
    return x if x.shape[axis] == size else lax.pad(x, jnp.zeros((), x.dtype), margins)


def _resize_time(x: jax.Array, length: int) -> jax.Array:
    return _resize(x, 1, length) if x.ndim == 4 else x


def _resize_sums(sums: Moments, features: int, width: int) -> Moments:
    numerator = _resize(_resize(sums.numerator, 3, features), 4, width)
    return Moments(numerator, _resize(sums.denominator, 4, features))
