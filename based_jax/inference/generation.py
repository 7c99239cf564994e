"""Generation: a prefill in bounded pieces, then one compiled loop."""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from flax import nnx

from based_jax.inference.decoding import decode
from based_jax.inference.not_finite import not_finite
from based_jax.inference.sampling import NO_TOKEN, Sampler
from based_jax.model.language_model import LanguageModel, State, matrices_of
from based_jax.model.weights import is_key
from based_jax.nn.axes import constrain, mesh_of
from based_jax.system.memory import check_fits, tree_bytes
from based_jax.system.token_ids import unknown_token
from pallas_kernels.errors import UserError

PREFILL_PIECE = 1024
SMALLEST_BUCKET = 16
# Positions are 32-bit, and the prompt needs some of them.
MOST_NEW_TOKENS = 1 << 30


def generate(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    key: jax.Array | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: Sequence[int] = (),
    vocab_size: int | None = None,
) -> list[list[int]]:
    """Continues each prompt, and returns the new ids alone.

    Args:
        prompts: lists of ids, of any lengths from 1 up.
        temperature: 0 is greedy; anything above needs a `key`.
        top_k: samples from the k likeliest tokens.
        top_p: samples from the fewest likeliest tokens that hold this much probability.
        stop_tokens: a row ends before the first of these, which is left out.
        vocab_size: the tokenizer's size, so that the model's padding rows are never chosen.
    """
    sampler = Sampler(temperature, top_k, top_p, vocab_size)
    check_request(max_new_tokens, temperature, key)
    stop_tokens = stop_ids(stop_tokens)
    rows = [checked_prompt(prompt, model.config.vocab_size) for prompt in prompts]
    if not rows or not max_new_tokens:
        return [[] for _ in rows]

    capacity = bucket(max_new_tokens)
    stops = np.array([i for i in stop_tokens if 0 <= i < model.config.vocab_size], np.int32)
    with mesh_of(model.embedding.get_value()):
        key = jax.random.key(0) if key is None else unplaced(key)
        model = cast_for_inference(model)
        _check_room(model, rows, capacity)
        logits, state = prefill(model, rows, room=capacity)
        tokens, lengths, _ = decode(
            model, state, logits, key, max_new_tokens, stops, sampler, capacity
        )
    written = list(zip(*jax.device_get((tokens, lengths)), strict=True))
    if any(n < max_new_tokens and row[n] == NO_TOKEN for row, n in written):
        raise not_finite(model.config)
    return [row[:n].tolist() for row, n in written]


def check_request(max_new_tokens: int, temperature: float, key: jax.Array | None) -> None:
    if not 0 <= max_new_tokens <= MOST_NEW_TOKENS:
        raise UserError(f"max_new_tokens must lie between 0 and 2^30, not {max_new_tokens}")
    if key is None and temperature > 0:
        raise UserError("sampling needs a key, such as key=jax.random.key(0)")


def stop_ids(stop_tokens: Iterable[int]) -> list[int]:
    try:
        if not isinstance(stop_tokens, bytes):
            return list(map(operator.index, stop_tokens))
    except TypeError:
        pass
    raise UserError(f"stop_tokens must be a list of token ids, such as [32], not {stop_tokens!r}")


def bucket(length: int) -> int:
    """Rounds up to a power of two, or to whole pieces, so that few shapes compile."""
    if length > PREFILL_PIECE:
        return -(-length // PREFILL_PIECE) * PREFILL_PIECE
    return max(SMALLEST_BUCKET, 1 << int(length - 1).bit_length())


def cast_for_inference(model: LanguageModel) -> LanguageModel:
    """A copy with its matrices in the compute type, so that no step casts them again."""
    if model.embedding.dtype == model.config.dtype:
        return model
    model = nnx.clone(model)
    for matrix, dtype in matrices_of(model):
        matrix.set_value(matrix[...].astype(dtype))
    return model


def prefill(model: LanguageModel, rows: Sequence[np.ndarray], room: int) -> tuple[jax.Array, State]:
    """The logits after each row's last token, and a state with `room` for more tokens."""
    length = bucket(max(map(len, rows)))
    tokens, segment_ids = np.zeros((2, len(rows), length), np.int32)
    for index, row in enumerate(rows):
        # Padded on the left, so that every row's last token is in the last column.
        tokens[index, -len(row) :], segment_ids[index, -len(row) :] = row, 1
    state = empty_state(model, len(rows), length + room)
    for start in range(0, length, PREFILL_PIECE):
        piece = np.s_[:, start : start + PREFILL_PIECE]
        # A piece with no padding needs no masks.
        ids = None if segment_ids[piece].all() else segment_ids[piece]
        logits, state = prefill_piece(model, state, tokens[piece], ids)
    return logits, state


# The weights are unused, but put the state where they are. A state that lay elsewhere would have
# another type than the one that a piece returns, and the second piece would be compiled again.
@functools.partial(jax.jit, static_argnums=(1, 2), keep_unused=True)
def empty_state(model: LanguageModel, batch_size: int, max_length: int) -> State:
    return jax.tree.map(lambda x: constrain(x, "batch"), model.init_state(batch_size, max_length))


@functools.partial(jax.jit, donate_argnames="state")
def prefill_piece(
    model: LanguageModel, state: State, tokens: jax.Array, segment_ids: jax.Array | None
) -> tuple[jax.Array, State | None]:
    features, new_state = model.hidden(
        tokens, state=state, segment_ids=segment_ids, jit_blocks=True
    )
    return model.logits(features[:, -1]), new_state


def unplaced(key: jax.Array) -> jax.Array:
    """The caller may have made it under a mesh other than the model's."""
    if not is_key(key):
        return jax.device_get(key)
    with jax.set_mesh(None):
        bits = jax.device_get(jax.random.key_data(key))
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))


def _check_room(model: LanguageModel, rows: Sequence[np.ndarray], capacity: int) -> None:
    state = empty_state.eval_shape(model, len(rows), bucket(max(map(len, rows))) + capacity)
    devices = max(1, jax.sharding.get_abstract_mesh().size)
    check_fits(
        tree_bytes(state) / devices + 4 * len(rows) * capacity,
        "the state and the new tokens",
        "lower max_new_tokens, or give fewer or shorter prompts",
    )


def checked_prompt(prompt: Sequence[int], vocab_size: int) -> np.ndarray:
    row = np.asarray(prompt)
    if row.ndim != 1 or not row.size or row.dtype.kind not in "iu":
        raise UserError("each prompt must be a list of at least one token id, as in [[1, 2], [3]]")
    unknown = row[(row < 0) | (row >= vocab_size)]
    if unknown.size:
        raise unknown_token(unknown[0], vocab_size)
    return row
