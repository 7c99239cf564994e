"""Pairs of inputs that a model cannot tell apart, though their answers differ."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from based_jax.mixers import SparseAttention
from based_jax.model.language_model import LanguageModel
from based_jax.tasks import Evaluation, PermutationComposition, TwoSum
from based_jax.theory.rounding import RoundedModel
from pallas_kernels.errors import UserError

AT_ONCE = 4096
Rows = Callable[[np.ndarray], np.ndarray]
"""Maps each row of tokens to a row of numbers."""


class Witness(NamedTuple):
    """Two inputs with different answers and, as running the model showed, the same outputs.

    Attributes:
        tokens: [2, length], each ending in the same query.
        answers: [2].
        outputs: [2, 1 + thoughts], from the query on.
    """

    tokens: np.ndarray
    answers: np.ndarray
    outputs: np.ndarray


def recurrent_witness(
    model: RoundedModel,
    task: Evaluation | PermutationComposition | TwoSum,
    *,
    thoughts: int = 0,
    tries: int = 1 << 20,
    seed: int = 0,
) -> Witness:
    """Searches random tables for two that leave one state. No later thought can part them."""

    def tables() -> Iterator[np.ndarray]:
        for part in range(-(-tries // AT_ONCE)):
            yield task.sample(AT_ONCE, (seed, part)).tokens[:, : task.size]

    for pair in _collisions(tables(), lambda tokens: model(tokens)[1]):
        queries = task.query_for(pair.ravel()) if isinstance(task, TwoSum) else range(task.size)
        for query in queries:
            tokens = np.insert(pair, task.size, query, axis=1)
            first, second = answers = task.solve(tokens)[:, -1]
            if first != second:
                outputs = model(tokens, thoughts)[0][:, task.size :]
                if (outputs[0] == outputs[1]).all():
                    return Witness(tokens, answers, outputs)
    raise UserError(
        f"no two of {tries:,} tables share a state of {model.state_bits} bits; "
        "round it further, or raise tries"
    )


def sparse_witness(
    task: TwoSum, block: int, compress: Rows, answer: Rows, *, tries: int = 1 << 20
) -> Witness:
    """Fills the table with a block b, and hides a block a of the same summary where it is unread.

    Args:
        block: B, which divides the table's size.
        compress: blocks [count, B] to their summaries [count, ...].
        answer: the model: inputs [count, length] to its output at the last token.
    """
    if block < 1 or task.size % block:
        raise UserError(f"the block ({block}) must divide the table's size ({task.size})")
    sets = itertools.islice(
        itertools.combinations_with_replacement(range(task.universe), block), tries
    )
    batches = iter(lambda: list(itertools.islice(sets, AT_ONCE)), [])
    for a, b in _collisions(map(np.array, batches), compress):
        a, b = (a, b) if set(a) - set(b) else (b, a)
        if not set(a) - set(b):
            continue
        plain = np.append(np.tile(b, task.size // block), task.query_for(min(set(a) - set(b))))
        for start in range(0, task.size, block):
            tokens = np.stack([plain, plain])
            tokens[1, start : start + block] = a
            outputs = np.asarray(answer(tokens)).reshape(2, -1)
            if (outputs[0] == outputs[1]).all():
                return Witness(tokens, task.solve(tokens)[:, -1], outputs)
        raise UserError("the model notices a change in any block; the argument needs k < n/B")
    raise UserError(f"no two of the first {tries:,} blocks share a summary; round it further")


def block_summaries(model: LanguageModel) -> Rows:
    """The compressor of a model whose first layer is sparse attention: what its state holds."""
    if not isinstance(model.blocks[0].mixer, SparseAttention):
        raise UserError("the model's first layer must be sparse attention")

    @jax.jit
    def compress(model: LanguageModel, blocks: jax.Array) -> jax.Array:
        _, state = model.hidden(blocks, state=model.init_state(*blocks.shape))
        return state.layers[0].summaries[:, :, 0]  # type: ignore[union-attr]

    return lambda blocks: np.asarray(compress(model, blocks))


def _collisions(batches: Iterator[np.ndarray], summarise: Rows) -> Iterator[np.ndarray]:
    """Pairs [2, length] of rows with equal summaries."""
    seen: dict[bytes, np.ndarray] = {}
    for batch in batches:
        for row, summary in zip(batch, np.asarray(summarise(batch)), strict=True):
            other = seen.setdefault(summary.tobytes(), row)
            if other is not row:
                yield np.stack([other, row])
