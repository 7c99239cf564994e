"""Runs a step function over the blocks of every head, as one Pallas kernel.

The grid is (batch, heads, blocks). A block is several chunks, which a step takes all at once.
A matrix unit works in order, so one chunk's chain of products would leave it waiting; the same
product in every chunk keeps it full.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.core.interpreter import tpu_call
from pallas_kernels.core.tpu_tiles import CHUNK, PACKED_ROWS
from pallas_kernels.taylor.tpu.legs import Context, make_legs
from pallas_kernels.taylor.tpu.tiles import Features

GRID_SEMANTICS: Any = ("parallel", "parallel", "arbitrary")

Step = Callable[..., tuple[jax.Array, tuple[jax.Array, ...]]]
"""(features, legs, state, *inputs) -> (state, outputs), on arrays of [chunks, rows, CHUNK]."""


def block_length(length: int, max_chunks: int) -> int:
    """The tokens in a block: the fewest that cover `length` in as few blocks as allowed."""
    blocks = pl.cdiv(length, max_chunks * CHUNK)
    return pl.cdiv(length, blocks * CHUNK) * CHUNK


def scan_blocks(
    step: Step,
    state: jax.Array | None,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.Array | jax.ShapeDtypeStruct],
    context: Context,
    *,
    features: Features,
    value_dim: int,
    block: int,
    name: str,
    interpret: bool,
    reverse: bool = False,
) -> tuple[jax.Array | None, Sequence[jax.Array]]:
    """Like `lax.scan` over blocks of time, for every row and head.

    Args:
        step: the work on one block.
        state: [batch, heads, features, value_dim + PACKED_ROWS], or None to start from zeros and
            return None.
        inputs: arrays of [batch, heads, rows, time], a whole number of blocks long; or a state
            for each block, [batch, heads, blocks, features, columns].
        outputs: the shapes and types of the results, laid out like the inputs.
        context: documents and decay.
        block: the tokens in a block.
    """
    batch, heads, _, length = inputs[0].shape
    blocks = length // block
    state_shape = (features.count, value_dim + PACKED_ROWS)

    def kernel(*refs: Any) -> None:
        first_ref, input_refs, context_refs, last_ref, output_refs, state_ref = refs

        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            state_ref[...] = jnp.zeros_like(state_ref) if first_ref is None else first_ref[...]

        legs = make_legs(jax.tree.map(_load_chunks, context_refs), value_dim)
        loaded = (
            ref[...] if _is_states(x) else _load_chunks(ref)
            for x, ref in zip(inputs, input_refs, strict=True)
        )
        state, results = step(features, legs, state_ref[...], *loaded)
        for x, ref, result in zip(outputs, output_refs, results, strict=True):
            ref[...] = (
                result if _is_states(x) else jnp.concatenate(list(result.astype(ref.dtype)), axis=1)
            )
        state_ref[...] = state
        if last_ref is not None:
            last_ref[...] = state

    def time(t: jax.Array) -> jax.Array:
        return blocks - 1 - t if reverse else t

    def per_block(x: jax.Array) -> pl.BlockSpec:
        if _is_states(x):
            shape = (None, None, None, *state_shape)
            return pl.BlockSpec(shape, lambda b, h, t: (b, h, time(t), 0, 0))
        return pl.BlockSpec((None, None, x.shape[2], block), lambda b, h, t: (b, h, 0, time(t)))

    per_row = pl.BlockSpec((None, 1, block), lambda b, h, t: (b, 0, time(t)))
    per_head = pl.BlockSpec((None, 1, CHUNK), lambda b, h, t: (h, 0, 0))
    per_sequence = pl.BlockSpec((None, None, *state_shape), lambda b, h, t: (b, h, 0, 0))
    state_spec = None if state is None else per_sequence
    context_specs = Context(
        jax.tree.map(lambda _: per_row, context.boundaries),
        jax.tree.map(lambda _: per_head, context.log_decay),
        jax.tree.map(per_block, context.gate),
    )
    call = tpu_call(
        kernel,
        out_shape=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (state, outputs)),
        grid=(batch, heads, blocks),
        in_specs=(state_spec, jax.tree.map(per_block, inputs), context_specs),
        out_specs=(state_spec, jax.tree.map(per_block, outputs)),
        scratch_shapes=[pltpu.VMEM(state_shape, jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=GRID_SEMANTICS),
        interpret=interpret,
        name=name,
    )
    return call(state, inputs, context)


def _is_states(x: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return x.ndim == 5


def _load_chunks(ref: Any) -> jax.Array:
    """Reads [rows, tokens] as [chunks, rows, CHUNK], which only renames registers."""
    return jnp.stack(jnp.split(ref[...], ref.shape[1] // CHUNK, axis=1))
