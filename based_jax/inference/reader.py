"""One sequence, read and written a piece at a time, with a state that grows as it must."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from based_jax.blocks.base import grown
from based_jax.inference import generation
from based_jax.inference.not_finite import not_finite
from based_jax.inference.sampling import NO_TOKEN, Sampler
from based_jax.model.language_model import LanguageModel, State
from based_jax.nn.axes import mesh_of, replicate
from based_jax.system.memory import check_fits, tree_bytes
from pallas_kernels.errors import UserError

LEAST_ROOM = 256
# Few, since each is compiled.
PIECES = (1, 64, 256, generation.PREFILL_PIECE)


class Reader:
    """A model and its state after some tokens.

    Attributes:
        length: how many tokens it has read.
        room: how many the state can hold, if it is of a kind that grows.
        logits: those after the last token.
    """

    def __init__(self, model: LanguageModel, max_length: int | None = None) -> None:
        if max_length is not None and max_length < 1:
            raise UserError(f"max_length must be at least 1, not {max_length}")
        with mesh_of(model.embedding.get_value()):
            model = generation.cast_for_inference(model)
        # Flattening a model takes longer than a small one's step, so it is done once.
        self._weights, structure = jax.tree.flatten(model)
        self.model = jax.tree.unflatten(structure, self._weights)  # The caller may train on.
        self._read = _program(structure)
        self.max_length, self.length, self.room = max_length, 0, 0
        self.state: Any = None
        self.logits: Any = None
        self._shared = False

    def fork(self) -> "Reader":
        """The two share the state until one of them reads on."""
        self._shared = True
        return copy.copy(self)

    def read(self, piece: Sequence[int]) -> None:
        """At most `PREFILL_PIECE` ids."""
        self.make_room(len(piece))
        padding = [0] * (next(size for size in PIECES if size >= len(piece)) - len(piece))
        tokens = np.array([[*padding, *piece]], np.int32)
        segment_ids = np.array([padding + [1] * len(piece)], np.int32) if piece[1:] else None
        with self.mesh():
            if self._shared:  # A step writes into the state that it is given.
                self.state, self._shared = _copied(self.state), False
            self.logits, self.state = self._read(self._weights, self.state, tokens, segment_ids)
        self.length += len(piece)

    def choose(self, sampler: Sampler, key: jax.Array | None, step: int) -> int:
        """The next token, drawn as `generate` draws its `step`-th."""
        with self.mesh():
            token = int(_choose(self.logits, key, step, sampler))
        if token == NO_TOKEN:
            raise not_finite(self.model.config)
        return token

    def make_room(self, more: int) -> None:
        needed = self.length + more
        if needed > (self.max_length or needed):
            raise UserError(
                f"{needed} tokens are more than max_length ({self.max_length}); raise it"
            )
        if needed <= self.room and self.state is not None:
            return
        room = self.max_length or _rounded(needed)
        with self.mesh():
            wanted = generation.empty_state.eval_shape(self.model, 1, room)
            check_fits(tree_bytes(wanted), "the context's state", "feed it less")
            if self.state is None:
                self.state = generation.empty_state(self.model, 1, room)
            else:
                layers = zip(self.model.blocks, self.state.layers, wanted.layers, strict=True)
                self.state = self.state._replace(layers=tuple(grown(*layer) for layer in layers))
        self.room = room

    def mesh(self) -> Any:
        return mesh_of(self._weights[0])


def _rounded(length: int) -> int:
    """Few sizes, since each is compiled; and little to spare, since attention reads it all."""
    step = 1 << length.bit_length() - (0 if length < 2048 else 3)
    return max(LEAST_ROOM, -(-length // step) * step)


@functools.lru_cache(maxsize=16)
def _program(structure: Any) -> Callable[..., Any]:
    def read(weights: list, state: State, tokens: jax.Array, segment_ids: Any) -> tuple:
        model = jax.tree.unflatten(structure, weights)
        features, state = model.hidden(
            tokens, state=state, segment_ids=segment_ids, jit_blocks=True
        )
        return replicate(model.logits(features[:, -1])), state

    return jax.jit(read, donate_argnames="state")


@jax.jit
def _copied(state: State) -> State:
    return jax.tree.map(jnp.copy, state)


@functools.partial(jax.jit, static_argnames="sampler")
def _choose(logits: jax.Array, key: jax.Array | None, step: int, sampler: Sampler) -> jax.Array:
    return replicate(sampler.choose(logits, jax.random.key(0) if key is None else key, step)[0])
