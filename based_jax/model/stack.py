"""The layers between the embedding and the head."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from based_jax.blocks.base import Block
from based_jax.blocks.parts import LayerParts
from based_jax.model.config import ModelConfig
from based_jax.nn import kinds, variables
from based_jax.nn.axes import constrain
from based_jax.nn.layers import INIT_STD
from pallas_kernels.core.segments import move_padding, permute


def parts_at(config: ModelConfig, index: int, rngs: nnx.Rngs) -> LayerParts:
    """For a layer, or one past the last, for the final norm."""
    names = config.layer_names
    # Keeps the stream's variance independent of the number of branches that add to it.
    std = config.output_std or INIT_STD * max(config.branches, 1) ** -0.5
    layer = config.layer(names[min(index, len(names) - 1)])
    return LayerParts(config.width, config.dtype, std, rngs, index, len(names), layer, config)


def make_block(config: ModelConfig, index: int, rngs: nnx.Rngs) -> Block:
    parts = parts_at(config, index, rngs)
    return kinds.class_for(parts.layer.block)(parts.layer.block, parts)


def make_blocks(config: ModelConfig, rngs: nnx.Rngs) -> nnx.List:
    return nnx.List([make_block(config, index, rngs) for index in range(len(config.layer_names))])


def make_final_norm(config: ModelConfig, rngs: nnx.Rngs) -> Any:
    return parts_at(config, len(config.layer_names), rngs).norm(config.final_norm or config.norm)


def run_block(block: Block, *arguments: Any) -> tuple[tuple, variables.Changes]:
    """`Block.__call__` as a pure function, for `jit` and `checkpoint`."""
    if all(kinds.is_ours(type(m)) or type(m) in _CONTAINERS for _, m in nnx.iter_modules(block)):
        return block(*arguments), {}
    return variables.on_a_copy(lambda twin: twin(*arguments), block)


_CONTAINERS = nnx.List, nnx.Dict


def through(
    blocks: Sequence[Block],
    h: jax.Array,
    states: Sequence[Any] | None,
    segment_ids: Any,
    key: jax.Array | None = None,
    run: Callable[..., Any] = run_block,
) -> Iterator[tuple[jax.Array, Any, dict[str, Any]]]:
    """Each layer's output and state, and what has been shared so far."""
    shared: dict[str, Any] = {}
    for index, block in enumerate(blocks):
        h = constrain(h, "batch", "time", None)
        own_key = None if key is None else jax.random.fold_in(key, index)
        state = None if states is None else states[index]
        try:
            with jax.named_scope(f"blocks.{index}"):
                given = {} if block.is_plain else shared
                (h, state, given), changes = run(block, h, state, segment_ids, own_key, given)
        except Exception as error:
            error.add_note(f"in layer {index}")
            raise
        variables.write(block, changes)
        shared = shared if block.is_plain else given
        yield h, state, shared


def normalised(norm: Any, h: jax.Array) -> jax.Array:
    """The last norm's output. One of the user's may write to its variables."""
    if kinds.is_ours(type(norm)):
        return norm(h)
    h, changes = variables.on_a_copy(lambda twin: twin(h), norm)
    variables.write(norm, changes)
    return h


class Stack(nnx.Module):
    """A model's blocks and last norm, by a mixer's convention, so that a mixer's checks apply.

    Attributes:
        kept: how many of the layers its output has passed. Changing it compiles nothing.
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.blocks = make_blocks(config, rngs)
        self.final_norm = make_final_norm(config, rngs)
        self.kept = nnx.Variable(jax.numpy.int32(len(self.blocks)))

    def init_state(self, batch_size: int, max_length: int | None = None) -> tuple:
        return tuple(block.init_state(batch_size, max_length) for block in self.blocks)

    def __call__(
        self, x: jax.Array, state: tuple | None = None, *, segment_ids: jax.Array | None = None
    ) -> tuple[jax.Array, tuple | None]:
        ids = source = target = None
        if segment_ids is not None:
            ids, source, target = move_padding(segment_ids)
        out, states = permute(x, source), []
        run = jax.jit(functools.partial(run_block))  # So that equal layers are traced once.
        for index, (h, own, _) in enumerate(through(self.blocks, out, state, ids, run=run)):
            out = jax.numpy.where(index < self.kept[...], h, out)
            states.append(own)
        return permute(normalised(self.final_norm, out), target), state and tuple(states)
