"""The language model."""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from based_jax.model import stack
from based_jax.model.config import ModelConfig
from based_jax.model.positions import LearnedPositions
from based_jax.model.widths import scale_first_weights
from based_jax.nn.axes import shard_count
from based_jax.nn.explicit import on_any_mesh
from based_jax.nn.layers import Dense, dropout, normal, parameter, precision_for, scaled
from based_jax.nn.recurrence import token_mean
from based_jax.system.compiling import shared
from based_jax.system.token_ids import unknown_token
from pallas_kernels.core.segments import PADDING, check_segment_ids, move_padding, permute
from pallas_kernels.errors import UserError

Remat = Literal["none", "matmuls", "full"]

_KEPT_FOR_BACKWARD = {
    "matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


class State(NamedTuple):
    """All that a model remembers. Opaque to callers."""

    layers: tuple[Any, ...]
    positions: Any


class LanguageModel(nnx.Module):
    """Token ids [batch, time] to next-token logits, in one pass or piece by piece.

    Attributes:
        origin: its tokenizer and how it reads text, if `load` or `train` gave it. Copies keep it.
    """

    # Whether `hidden` records `sizes`: the root mean square of the stream before and after layers.
    watched = False

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.origin: Hashable = None
        table = normal(rngs, (config.vocab_size, config.width))
        self.embedding = parameter(table, ("vocab", "embed"), decayed=False)
        self.blocks = stack.make_blocks(config, rngs)
        self.final_norm = stack.make_final_norm(config, rngs)
        self.head = (
            None if config.tied_head else parameter(normal(rngs, table.shape), ("vocab", "embed"))
        )
        count = config.learned_positions
        self.positions = None if count is None else LearnedPositions(count, config.width, rngs=rngs)
        positions = None if self.positions is None else self.positions.table
        for vectors in self.embedding, self.head, positions:
            if vectors is not None and config.init_scale != 1:
                vectors[...] *= config.init_scale
        scale_first_weights(self, config)

    def init_state(self, batch_size: int, max_length: int | None = None) -> State:
        """The state before any token. `max_length` matters only to mixers whose state grows."""
        layers = tuple(block.init_state(batch_size, max_length) for block in self.blocks)
        return State(layers, self.positions and self.positions.init_state(batch_size))

    def __call__(
        self, tokens: ArrayLike, *, state: State | None = None, segment_ids: ArrayLike | None = None
    ) -> tuple[jax.Array, State | None]:
        """Float32 logits [batch, time, vocab_size], and the new state if one was given.

        Segment id 0 is padding; a change between other ids starts a new document. A token
        outside the vocabulary raises, or under `jit` gives NaN.
        """
        features, state = self.hidden(tokens, state=state, segment_ids=segment_ids)
        return self.logits(features), state

    @on_any_mesh
    def hidden(
        self,
        tokens: ArrayLike,
        *,
        state: State | None = None,
        segment_ids: ArrayLike | None = None,
        remat: Remat = "none",
        dropout_key: jax.Array | None = None,
        jit_blocks: bool = False,
    ) -> tuple[jax.Array, State | None]:
        """The features [batch, time, width] that the head reads, and the new state.

        `remat` trades time for memory under `grad`: each block keeps everything (`none`), its
        projections' outputs (`matmuls`), or its input alone (`full`). Dropout needs a key.
        `jit_blocks` compiles each kind of block once, not each layer, inside `jit` or outside.
        """
        if state is not None and len(state.layers) != len(self.blocks):
            raise UserError("the state is another model's; make one with this model's init_state")
        tokens, ids, target = self._arranged(jnp.asarray(tokens), segment_ids)
        h, positions = embedded(self, tokens, None if state is None else state.positions, ids)
        h = dropout(h, self.config.embedding_dropout, dropout_key, len(self.blocks))
        run: Any = stack.run_block
        if remat != "none":
            run = jax.checkpoint(run, policy=_KEPT_FOR_BACKWARD[remat])
        if jit_blocks:
            traced = isinstance(h, jax.core.Tracer)
            # A call copies the cache that it updates, which one token's work cannot repay.
            stepping = state is not None and tokens.shape[1] == 1
            run = shared(run, 1 if stepping else self.config.repeats) if traced else jax.jit(run)
        layers = None if state is None else state.layers
        outputs, states = [h], []
        for h, block_state, _ in stack.through(
            self.blocks, outputs[0], layers, ids, dropout_key, run
        ):
            outputs = [*outputs, h] if self.watched else [h]
            states.append(block_state)
        if self.watched:
            documents = None if ids is None else jnp.where(getattr(ids, "ids", ids), 0, PADDING)
            squares = [token_mean(jnp.square(h).mean(axis=-1), documents) for h in outputs]
            self.sizes = nnx.Intermediate(jnp.sqrt(jnp.stack(squares)), sown=True)
        features = permute(features_of(self, outputs[-1]), target)
        return features, None if state is None else State(tuple(states), positions)

    @on_any_mesh
    def logits(self, features: jax.Array) -> jax.Array:
        """The head: [..., width] to float32 [..., vocab_size]."""
        dtype, table = self.config.dtype, self.embedding if self.head is None else self.head
        return jnp.einsum(
            "...d,vd->...v",
            features.astype(dtype),
            table[...].astype(dtype),
            precision=precision_for(dtype),
            preferred_element_type=jnp.float32,
        )

    def _arranged(
        self, tokens: jax.Array, segment_ids: ArrayLike | None
    ) -> tuple[jax.Array, Any, jax.Array | None]:
        """The tokens and ids with their padding moved once for all layers, and the way back."""
        if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise UserError(
                "tokens must be integers of shape [batch, time], at least one; "
                f"got {tokens.dtype} of shape {tokens.shape}"
            )
        tokens = tokens.astype(jnp.int32)
        if segment_ids is None:
            return tokens, None, None
        check_segment_ids(ids := jnp.asarray(segment_ids), tokens.shape)
        tokens = jnp.where(ids == 0, 0, tokens)
        if shard_count(tokens.shape, ("batch", "time")) > shard_count(tokens.shape, ("batch",)):
            return tokens, ids, None  # Each device arranges its own stretch, so no token travels.
        arranged, source, target = move_padding(ids)
        return permute(tokens, source), arranged, target

    def _embed(self, tokens: jax.Array) -> jax.Array:
        unknown = (tokens < 0) | (tokens >= self.config.vocab_size)
        if not isinstance(unknown, jax.core.Tracer) and unknown.any():
            raise unknown_token(int(tokens[unknown][0]), self.config.vocab_size)
        # Rounded, so that weights already cast for generation give the same outputs.
        rows = jnp.take(self.embedding[...], tokens, axis=0, mode="clip").astype(self.config.dtype)
        return jnp.where(unknown[..., None], jnp.nan, rows.astype(jnp.float32))


def embedded(
    model: LanguageModel, tokens: jax.Array, positions: Any = None, ids: Any = None
) -> tuple[jax.Array, Any]:
    """What the first block reads, and the new state of any learned positions."""
    h = scaled(model._embed(tokens), model.config.embedding_scale)
    return (h, positions) if model.positions is None else model.positions(h, positions, ids)


def features_of(model: LanguageModel, h: jax.Array) -> jax.Array:
    """What the head reads, from what the last block gives."""
    return scaled(
        stack.normalised(model.final_norm, h), model.config.logit_scale / model.config.widening
    )


def matrices_of(model: LanguageModel) -> list[tuple[nnx.Param, Any]]:
    """Each weight that enters a matrix product, and the type in which it does."""
    dense = [(m.kernel, m.dtype) for _, m in nnx.iter_graph(model) if isinstance(m, Dense)]
    return dense + [(t, model.config.dtype) for t in (model.embedding, model.head) if t is not None]
