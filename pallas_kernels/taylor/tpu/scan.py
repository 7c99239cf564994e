"""Runs a step function over the chunks of every head, as one Pallas kernel.

The grid is (batch, heads, blocks). A block holds several chunks, unrolled, so that the compiler
can fill one chunk's waits for the matrix units with another's vector work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.taylor.tpu.chunks import CHUNK, Chunk, Context, make_chunk
from pallas_kernels.taylor.tpu.tiles import FEATURES, PACKED_ROWS

MAX_CHUNKS_PER_BLOCK = 8

Step = Callable[..., tuple[jax.Array, tuple[jax.Array, ...]]]
"""(chunk: Chunk, state, *inputs) -> (state, outputs), on tiles of [rows, CHUNK]."""


def block_length(length: int) -> int:
    """The tokens in a block: the fewest that cover `length` in as few blocks as allowed."""
    blocks = pl.cdiv(length, MAX_CHUNKS_PER_BLOCK * CHUNK)
    return pl.cdiv(length, blocks * CHUNK) * CHUNK


def padded_length(length: int) -> int:
    """`length`, rounded up to whole blocks."""
    return length + -length % block_length(length)


def scan_chunks(
    step: Step,
    state: jax.Array | None,
    inputs: Sequence[jax.Array],
    outputs: Sequence[Any],
    context: Context,
    *,
    value_dim: int,
    name: str,
    interpret: bool,
    reverse: bool = False,
) -> tuple[jax.Array | None, Sequence[jax.Array]]:
    """Like `lax.scan` over chunks of time, for every row and head.

    Args:
        step: the work on one chunk.
        state: [batch, heads, FEATURES, value_dim + PACKED_ROWS], or None to start from zeros and
            return None.
        inputs: arrays of [batch, heads, rows, time], a whole number of blocks long.
        outputs: the shapes and types of the results, laid out like the inputs.
        context: documents and decay.
    """
    batch, heads, _, length = inputs[0].shape
    block = block_length(length)
    blocks = length // block
    columns = value_dim + PACKED_ROWS
    chunks = [slice(start, start + CHUNK) for start in range(0, block, CHUNK)]

    def kernel(
        first_ref: Any,
        input_refs: Any,
        context_refs: Any,
        last_ref: Any,
        output_refs: Any,
        state_ref: Any,
    ) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            state_ref[...] = jnp.zeros_like(state_ref) if first_ref is None else first_ref[...]

        state = state_ref[...]
        log_decay = jax.tree.map(lambda ref: ref[...], context_refs.log_decay)
        for tokens in reversed(chunks) if reverse else chunks:
            boundaries, tiles = _load((context_refs.boundaries, input_refs), tokens)
            chunk = make_chunk(Context(boundaries, log_decay), value_dim, columns)
            state, results = step(chunk, state, *tiles)
            for ref, result in zip(output_refs, results, strict=True):
                ref[:, tokens] = result.astype(ref.dtype)
        state_ref[...] = state
        if last_ref is not None:
            last_ref[...] = state

    def time(t: Any) -> Any:
        return blocks - 1 - t if reverse else t

    def per_token(x: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, x.shape[2], block), lambda b, h, t: (b, h, 0, time(t)))

    def per_row(_: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, 1, block), lambda b, h, t: (b, 0, time(t)))

    def per_head(_: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, 1, CHUNK), lambda b, h, t: (h, 0, 0))

    def per_sequence(_: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, FEATURES, columns), lambda b, h, t: (b, h, 0, 0))

    each = jax.tree.map
    state_spec = each(per_sequence, state)
    context_specs = Context(each(per_row, context.boundaries), each(per_head, context.log_decay))
    return pl.pallas_call(
        kernel,
        out_shape=each(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (state, outputs)),
        grid=(batch, heads, blocks),
        in_specs=(state_spec, each(per_token, inputs), context_specs),
        out_specs=(state_spec, each(per_token, outputs)),
        scratch_shapes=[pltpu.VMEM((FEATURES, columns), jnp.float32)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=INTERPRETER if interpret else False,
        name=name,
    )(state, inputs, context)


def _load(refs: Any, tokens: slice) -> Any:
    return jax.tree.map(lambda ref: ref[:, tokens], refs)


INTERPRETER = pltpu.InterpretParams(
    detect_races=True, uninitialized_memory="nan", num_cores_or_threads=2
)
