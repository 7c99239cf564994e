"""Held-out text: each source by name, all read once before any work depends on them."""

import math
import os
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from based_jax.common.token_ids import unknown_token
from based_jax.config.schema import DataConfig
from based_jax.data.batches import HeldOut, Sequences
from based_jax.data.sources import open_source
from based_jax.data.token_files import Joined, TokenSource
from based_jax.data.tokenizers import Tokenizer
from based_jax.system import storage
from pallas_kernels.errors import UserError

BLOCK_TOKENS, MAX_KEPT_TOKENS = 1 << 22, 1 << 25


class HeldOutSets(NamedTuple):
    """One split's data.

    Attributes:
        joined: the sources end to end.
        named: each source alone, with the whole limit to itself. Empty if there is only one.
        checksum: of all the ids that will be scored.
    """

    joined: HeldOut
    named: dict[str, HeldOut]
    checksum: str


def open_sets(
    paths: Sequence[str], tokenizer: Tokenizer, data: DataConfig, vocab_size: int, limit: int | None
) -> HeldOutSets:
    """With no `paths`, the held-out side of the default corpus."""

    def rows(source: TokenSource) -> HeldOut:
        sequences = Sequences(source, data, vocab_size, tokenizer.unscored_id)
        return HeldOut(sequences, tokenizer.eos_id, limit)

    sources, sums = [], []
    for group in [[path] for path in paths] or [[]]:
        source = open_source(
            group, tokenizer, text_field=data.text_field, format=data.format, held_out=True
        )
        count = rows(source).tokens
        if any(map(storage.is_remote, group)) and count <= MAX_KEPT_TOKENS:
            source = _InMemory(source, count, data.isolate_documents)
        try:
            sums.append(_checked(source, count, vocab_size, tokenizer.unscored_id))
        except UserError as error:
            raise UserError(f"in the held-out data {''.join(group)}: {error}") from None
        sources.append(source)
    named = dict(zip(names_of(paths), map(rows, sources), strict=True)) if paths[1:] else {}
    return HeldOutSets(rows(Joined(sources)), named, ",".join(sums))


def summarise(total: float, tokens: float) -> dict[str, float]:
    if not tokens:
        raise UserError("the held-out data has no token to score; give other data")
    loss = float(total / tokens)
    return {
        "loss": loss,
        "perplexity": math.inf if loss > 700 else math.exp(loss),
        "tokens": int(tokens),
    }


def names_of(paths: Sequence[str]) -> list[str]:
    """Each path from where they part, so the same however they are spelt."""
    whole = [os.fspath(storage.resolve(path)).removeprefix("gs:/") for path in paths]
    if len(set(names := list(map(os.path.basename, whole)))) == len(set(whole)):
        return names
    shared = os.path.commonpath(list(map(os.path.dirname, whole)))
    return [os.path.relpath(path, shared) for path in whole]


class _InMemory:
    """The head of a source in a bucket, where scoring would otherwise wait for every row."""

    def __init__(self, source: TokenSource, count: int, with_starts: bool) -> None:
        self._tokens, self.fingerprint = source.tokens(0, count), source.fingerprint
        self._starts = source.starts(0, count * with_starts)

    def __len__(self) -> int:
        return len(self._tokens)

    def tokens(self, start: int, stop: int) -> np.ndarray:
        return self._tokens[start:stop]

    def starts(self, start: int, stop: int) -> np.ndarray:
        return self._starts[start:stop]


def _checked(source: TokenSource, count: int, vocab_size: int, unscored_id: int | None) -> str:
    """The checksum of the first `count` ids, if the model can score them."""
    checksum, scored = 0, False
    for start in range(0, count, BLOCK_TOKENS):
        tokens = source.tokens(start, min(count, start + BLOCK_TOKENS))
        if (unknown := tokens[(tokens < 0) | (tokens >= vocab_size)]).size:
            raise unknown_token(unknown[0], vocab_size)
        checksum = zlib.crc32(tokens.astype("<u4").tobytes(), checksum)
        scored = scored or bool(np.any(tokens != unscored_id))
    if not scored:
        raise UserError("it has no token to score; give other data")
    return f"{count}:{checksum:08x}"
