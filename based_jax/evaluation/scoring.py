"""Log-likelihoods of continuations. Each context is read once, and its state serves them all."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from based_jax import hosts
from based_jax.mesh import BatchLayout
from based_jax.model.generation import bucket, cast_for_inference, empty_state
from based_jax.model.language_model import LanguageModel, State
from based_jax.sharding import constrain, replicate

Ids = Sequence[int]
# Tokens of a row at once. A continuation's are fewer, since each has logits.
CONTEXT_PIECE, CONTINUATION_PIECE = 1024, 128
LEAST_ROOM = 64


class Score(NamedTuple):
    """ln p(continuation | context), and whether greedy decoding would have written it."""

    log_likelihood: float
    greedy: bool


def score_continuations(
    model: LanguageModel, pairs: Sequence[tuple[Ids, Ids]], mesh: Mesh, batch_size: int
) -> list[Score]:
    """For (context, continuation) pairs. A context has at least one token."""
    # A context's last token is read with each continuation, whose first token it predicts.
    endings = collections.defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        endings[tuple(context[:-1])].append((index, [context[-1], *continuation]))

    def sizes(prefix: tuple) -> tuple[int, int]:
        return _padded(len(prefix)), max(len(ids) for _, ids in endings[prefix])

    scores: dict[int, Score] = {}
    layout = BatchLayout.holding(batch_size, mesh)
    bar = tqdm(None, "scoring", len(pairs), delay=1, disable=not hosts.is_first())
    with bar, jax.set_mesh(mesh):
        model = cast_for_inference(model)
        for prefixes in _batches(sorted(endings, key=sizes, reverse=True), layout.batch_size):
            jobs = [(row, *ending) for row, p in enumerate(prefixes) for ending in endings[p]]
            jobs.sort(key=lambda job: len(job[2]))
            room = bucket(max(LEAST_ROOM, *(len(prefixes[r]) + len(ids) for r, _, ids in jobs)))
            state = _read(model, prefixes, layout, room)
            for batch in _batches(jobs, layout.batch_size):
                rows, indices, ids = zip(*batch, strict=True)
                own = _rows_of(state, np.resize(rows, layout.batch_size))
                scores.update(zip(indices, _continue(model, own, ids, layout), strict=False))
                bar.update(len(batch))
    return [scores[index] for index in range(len(pairs))]


def _read(model: LanguageModel, prefixes: Sequence[Ids], layout: BatchLayout, room: int) -> Any:
    state: Any = empty_state(model, layout.batch_size, room)
    for tokens, real in _pieces(prefixes, layout, CONTEXT_PIECE):
        _, state = model.hidden(tokens, state=state, segment_ids=real, wrap_block=jax.jit)
    return state


def _continue(
    model: LanguageModel, state: Any, rows: Sequence[Ids], layout: BatchLayout
) -> list[Score]:
    inputs = _pieces([row[:-1] for row in rows], layout, CONTINUATION_PIECE)
    targets = _pieces([row[1:] for row in rows], layout, CONTINUATION_PIECE)
    total, greedy = np.zeros(layout.batch_size), np.ones(layout.batch_size, bool)
    for (tokens, real), (labels, _) in zip(inputs, targets, strict=True):
        features, state = model.hidden(tokens, state=state, segment_ids=real, wrap_block=jax.jit)
        piece_total, piece_greedy = jax.device_get(_judge(model, features, labels, real))
        total, greedy = total + piece_total, greedy & piece_greedy
    return list(map(Score, total.tolist(), greedy.tolist()))


def _padded(length: int) -> int:
    """A sum of at most three powers of two."""
    step = max(4, 1 << max(0, length.bit_length() - 3))
    return -(-length // step) * step


def _pieces(rows: Sequence[Ids], layout: BatchLayout, piece: int) -> Iterator[tuple]:
    """Tokens and segment ids, padded on the right, in powers of two so that few shapes compile."""
    tokens, real = np.zeros((2, layout.batch_size, _padded(max(map(len, rows)))), np.int32)
    for index, row in enumerate(rows):
        tokens[index, : len(row)], real[index, : len(row)] = row, 1
    start = 0
    while left := tokens.shape[1] - start:
        stop = start + min(piece, 1 << (left.bit_length() - 1))
        yield layout.place(tuple(x[layout.rows, start:stop] for x in (tokens, real)))
        start = stop


def _batches(items: list, size: int) -> Iterator[list]:
    return (items[start : start + size] for start in range(0, len(items), size))


@jax.jit
def _rows_of(state: State, rows: jax.Array) -> State:
    return jax.tree.map(lambda x: constrain(x[rows], "batch"), state)


@jax.jit
def _judge(model: LanguageModel, features: jax.Array, labels: jax.Array, real: jax.Array) -> tuple:
    logits = model.logits(features)
    chosen = jax.numpy.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    total = (chosen - jax.nn.logsumexp(logits, axis=-1)).sum(axis=1, where=real != 0)
    greedy = (logits.argmax(axis=-1) == labels).all(axis=1, where=real != 0)
    return replicate(total), replicate(greedy)
