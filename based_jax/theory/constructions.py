"""Full-attention models that solve the hierarchy paper's tasks exactly, with no training.

The embeddings only spell a token and its position in binary; every lookup is an attention layer.
"""

import math

import numpy as np

from based_jax.model.language_model import LanguageModel
from based_jax.tasks import Composition, Evaluation, PermutationComposition, Task, TwoSum
from based_jax.theory.retrieval import Head, Wiring, binary, bit_count, spelt
from pallas_kernels.errors import UserError


def construct(task: Task) -> LanguageModel:
    """A model of width O(L log n) whose likeliest token is the answer, on every input."""
    if isinstance(task, Composition):
        return _composition(task)
    if isinstance(task, Evaluation | PermutationComposition):
        return _lookup(task)
    if isinstance(task, TwoSum):
        return _two_sum(task)
    raise UserError(f"there is no attention construction for {task.kind}")


def _composition(task: Composition) -> LanguageModel:
    """L + 1 layers: at w, one read of z_0 and then one lookup in each table."""
    if (task.order, task.supervision) != ("paper", "final"):
        raise UserError("the construction is for order=paper and supervision=final")
    wiring, ids = Wiring(task.vocab_size, task.length), np.arange(task.vocab_size)
    radices, parts = [1, 1, *task.radices], task.steps + 2
    sizes = [1, *task.table_sizes]

    # A position's address is its part of the prompt, and within a table the pair (w_l, i_l).
    part, digit, rest = np.full((3, task.length), [[parts - 1], [0], [0]])
    for index, (start, size, radix) in enumerate(zip(task.starts[1:], sizes, radices, strict=True)):
        span = slice(start, start + size)
        part[span], (digit[span], rest[span]) = index, np.divmod(np.arange(size), size // radix)
    part, digit, rest = (wiring.of_position(binary(x, x.max() + 1)) for x in (part, digit, rest))
    entry = wiring.of_token(binary(ids, task.vocab_size))

    heads, found = [], wiring.blank(0)
    for index, (size, radix) in enumerate(zip([task.size, *sizes[1:]], radices, strict=True)):
        asked = wiring.of_token(binary(ids // math.prod(radices[:index]) % radix, radix))
        query = spelt(wiring.one, wiring.constant(index, parts), asked, found)
        key = spelt(wiring.one, part, digit[:, : asked.shape[1]], rest[:, : found.shape[1]])
        found = wiring.blank(bit_count(size))
        heads.append(Head(query, key, entry[:, : found.shape[1]], found))
    return wiring.model(heads, found, task.vocab_size)


def _lookup(task: Evaluation | PermutationComposition) -> LanguageModel:
    """One layer: the query's token is the address of a position."""
    wiring, positions = Wiring(task.size, task.length), np.arange(task.length)
    token = wiring.of_token(binary(np.arange(task.size), task.size))
    place = wiring.of_position(binary(positions, task.size))
    in_table = wiring.of_position(positions[:, None] < task.size)
    found = wiring.blank(token.shape[1])
    query, key = spelt(wiring.one, wiring.one, token), spelt(wiring.one, in_table, place)
    return wiring.model([Head(query, key, token, found)], found, task.size)


def _two_sum(task: TwoSum) -> LanguageModel:
    """One layer: a query looks for -x, and failing that for itself, half a bit worse off."""
    wiring, ids = Wiring(task.vocab_size, task.length), np.arange(task.vocab_size)
    is_query = ids[:, None] >= task.universe
    is_number = wiring.of_token(~is_query)
    number = wiring.of_token(binary(ids, task.universe) * ~is_query)
    wanted = wiring.of_token(binary(-ids % task.universe, task.universe) * is_query)
    found = wiring.blank(1)
    fallback = (number.shape[1] - 0.5) * (wiring.one - is_number)
    query = np.concatenate([spelt(wiring.one, wanted), wiring.one], axis=1)
    key = np.concatenate([spelt(is_number, number), fallback], axis=1)
    return wiring.model([Head(query, key, is_number, found)], found, 2)
