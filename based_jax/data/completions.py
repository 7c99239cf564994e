"""Prompts with their completions, of which only the completions are scored."""

import os
import zlib
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from based_jax.common.token_ids import IGNORED
from based_jax.config.schema import Config, DataConfig
from based_jax.data import listing, records, tokenizers
from based_jax.data.batches import Batch, stack
from based_jax.data.held_out_sets import summarise
from based_jax.data.protocol import Judge, TrainingData
from based_jax.system import terminal
from pallas_kernels.errors import UserError

Example = tuple[np.ndarray, np.ndarray]
"""Its tokens, and the label after each."""


class CompletionData(TrainingData):
    def __init__(self, config: Config) -> None:
        data, self._batch_size = config.data, config.train.batch_size
        self.tokenizer = tokenizer = tokenizers.open_tokenizer(data.tokenizer)
        tokenizers.check_fits(tokenizer, config.model.vocab_size)
        if not data.train:
            raise UserError("data.prompt_field needs --data, a table of prompts and completions")
        examples = read_completions(data, tokenizer, data.train)
        # Before packing, so that a sorted file does not fill each row with one kind.
        order = np.random.RandomState(data.seed).permutation(len(examples))
        rows: Any = Packed([examples[index] for index in order], data.length)
        self._stream = grain.MapDataset.source(rows).seed(data.seed).shuffle().repeat()
        limit, splits = config.train.eval_tokens, {"validation": data.eval, "test": data.test}
        held = {s: read_completions(data, tokenizer, p, limit) for s, p in splits.items() if p}
        self.held_out = {split: Packed(found, data.length) for split, found in held.items()}
        self.checksums = {split: _checksum(found) for split, found in held.items()}
        self.fingerprints = {
            "tokenizer": tokenizers.fingerprint(tokenizer),
            "data": _checksum(examples),
        }
        self.shapes, self.longest_test = [(data.length, data.length)], data.length

    def batch(self, step: int, rows: Sequence[int]) -> Batch:
        return stack([self._stream[step * self._batch_size + row] for row in rows])

    def scores(self, split: str, judge: Judge) -> dict[str, Any]:
        return summarise(*judge.loss(self.held_out[split]))


class Packed:
    """Whole examples side by side, as separate documents, in rows of `length` tokens."""

    def __init__(self, examples: Sequence[Example], length: int) -> None:
        self._rows: list[list[Example]] = []
        self._length, room = length, 0
        for example in examples:
            if len(example[0]) > room:
                self._rows.append([])
                room = length
            self._rows[-1].append(example)
            room -= len(example[0])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Batch:
        tokens, ids = np.zeros((2, self._length), np.int32)
        labels, start = np.full(self._length, IGNORED, np.int32), 0
        for number, example in enumerate(self._rows[index] if index < len(self) else (), 1):
            place = np.s_[start : (start := start + len(example[0]))]
            tokens[place], labels[place], ids[place] = *example, number
        return Batch(tokens, labels, ids)


def read_completions(
    data: DataConfig,
    tokenizer: tokenizers.Tokenizer,
    paths: Sequence[str],
    limit: int | None = None,
) -> list[Example]:
    """The records, up to `limit` scored tokens. A token that spans the join is the completion's."""
    assert data.prompt_field is not None
    # Where a table has both, `text` is usually the two joined.
    fields = [[data.prompt_field], ["completion"] * (data.text_field == "text") + [data.text_field]]
    files = listing.expand(paths, data.format)
    found = (row for file in files for row in records.read_fields(file, fields, data.format))
    examples, cut, left = [], 0, limit or np.inf
    for place, prompt, completion in found:
        if not isinstance(prompt, str) or not isinstance(completion, str):
            raise UserError(f"{place}: the prompt and the completion must be text; mend or drop it")
        try:
            alone, whole = (tokenizer.encode_prompt(text) for text in (prompt, prompt + completion))
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        shared = len(os.path.commonprefix([alone, whole]))
        ids = [tokenizer.special.prefix_id] * (not shared) + whole + [tokenizer.eos_id]
        read = max(shared, 1)
        # A long one loses the start of its prompt, down to half a row, and then its own end.
        dropped = max(0, min(len(ids) - 1 - data.length, read - (data.length + 1) // 2))
        cut += len(ids) - 1 > data.length
        kept = np.array(ids[dropped:][: int(min(data.length + 1, read - dropped + left))], np.int32)
        unscored = (np.arange(1, len(kept)) < read - dropped) | (kept[1:] == tokenizer.unscored_id)
        examples.append((kept[:-1], np.where(unscored, IGNORED, kept[1:])))
        if (left := left - int((examples[-1][1] != IGNORED).sum())) <= 0:
            break
    if cut:
        terminal.warn_once(f"{cut} of the examples in {paths[0]} were cut to data.length.")
    return examples


def _checksum(examples: Sequence[Example]) -> str:
    """After the count of scored tokens, as a held-out text's is."""
    tokens, labels = (
        np.concatenate(column).astype("<i4") for column in zip(*examples, strict=True)
    )
    return f"{(labels != IGNORED).sum()}:{zlib.crc32(tokens, zlib.crc32(labels)):08x}"
