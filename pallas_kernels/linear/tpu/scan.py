"""Runs a step function over the chunks of every group of heads, as one Pallas kernel."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.core.interpreter import tpu_call
from pallas_kernels.core.tpu_tiles import CHUNK


def scan_chunks(
    step: Callable[..., tuple[jax.Array, Any]],
    memory: jax.Array,
    inputs: tuple,
    outputs: tuple,
    name: str,
    *,
    group: int,
    interpret: bool,
    reverse: bool = False,
) -> tuple[jax.Array, Any]:
    """Like `lax.scan` of `step(memory, *inputs) -> (memory, outputs)`.

    `inputs` and the shapes in `outputs` are trees of [batch, heads, rows, columns]. Time runs
    along the rows, or along the columns of an array that has only one row.
    """
    batch, heads, length, _ = inputs[0].shape
    chunks = length // CHUNK

    def kernel(first_ref: Any, input_refs: Any, memory_ref: Any, output_refs: Any) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            memory_ref[...] = first_ref[...]

        tiles = jax.tree.map(lambda ref: ref[...], input_refs)
        memory_ref[...], results = step(memory_ref[...], *tiles)
        for ref, result in zip(*map(jax.tree.leaves, (output_refs, results)), strict=True):
            ref[...] = result.astype(ref.dtype)

    def time(t: jax.Array) -> jax.Array:
        return chunks - 1 - t if reverse else t

    def per_chunk(x: jax.Array) -> pl.BlockSpec:
        rows, columns = x.shape[2:]
        if rows == 1:
            return pl.BlockSpec((None, group, 1, CHUNK), lambda b, h, t: (b, h, 0, time(t)))
        block = None, group, rows // chunks, columns
        return pl.BlockSpec(block, lambda b, h, t: (b, h, time(t), 0))

    # Its place is the same in every chunk, so it stays in VMEM until the last.
    whole = pl.BlockSpec((None, group, *memory.shape[2:]), lambda b, h, t: (b, h, 0, 0))
    call = tpu_call(
        kernel,
        out_shape=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (memory, outputs)),
        grid=(batch, heads // group, chunks),
        in_specs=(whole, jax.tree.map(per_chunk, inputs)),
        out_specs=(whole, jax.tree.map(per_chunk, outputs)),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name=name,
    )
    return call(memory, inputs)
