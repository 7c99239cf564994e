"""Sequences with classes, for fine-tuning a classifier through the same trainer.

The head is the model's own: class c is the c-th spare row past the tokenizer's ids, and is due at
an end-of-document token after the sequence.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import grain
import numpy as np
from etils import epath

from based_jax.common.token_ids import IGNORED
from based_jax.config.schema import Config, DataConfig
from based_jax.data import listing, records, text_files, tokenizers
from based_jax.data.batches import Batch
from based_jax.data.protocol import Judge, TrainingData
from based_jax.data.task_data import rows_of
from based_jax.system import storage, terminal
from based_jax.tasks.base import Examples
from pallas_kernels.errors import UserError

HELD_OUT_ONE_IN = 10


class LabelledData(TrainingData):
    """Without `data.eval`, one training sequence in ten is held out, by a hash of its tokens."""

    def __init__(self, config: Config) -> None:
        data = config.data
        self.tokenizer = tokenizer = tokenizers.open_tokenizer(data.tokenizer)
        if not data.train or data.weights:
            raise UserError("data.classes needs --data, a table or a folder, and no data.weights")
        if (needed := tokenizer.vocab_size + len(data.classes)) > config.model.vocab_size:
            raise UserError(
                f"{len(data.classes)} classes need model.vocab_size of at least {needed}"
            )
        tests = data.test or [p for p in data.train if (storage.resolve(p) / "test").is_dir()]
        paths = {"train": data.train, "validation": data.eval, "test": tests}
        parts = {s: read_examples(data, tokenizer, paths[s], s) for s in paths if paths[s]}
        if not data.eval:
            # Repeats of a sequence then fall on the same side.
            whole, cut = parts["train"]
            held = np.array([zlib.crc32(row) % HELD_OUT_ONE_IN == 0 for row in whole.tokens])
            if held.all() or not held.any():
                raise UserError("there are too few sequences to hold some out; give --eval_data")
            for split, rows in ("train", ~held), ("validation", held):
                parts[split] = Examples(*(x[rows] for x in whole)), cut[rows]
        train, _ = parts.pop("train")
        self.held_out = parts
        self.checksums = {split: _checksum(held) for split, (held, _) in parts.items()}
        self._train, self._batch_size = train, config.train.batch_size
        self._order = grain.MapDataset.range(len(train.tokens)).seed(data.seed).shuffle().repeat()
        self.shapes, self.longest_test = [(data.length, 1)], data.length
        self.fingerprints = {
            "tokenizer": tokenizers.fingerprint(tokenizer),
            "data": _checksum(train),
        }

    def batch(self, step: int, rows: Sequence[int]) -> Batch:
        index: Any = [self._order[step * self._batch_size + row] for row in rows]
        return rows_of(Examples(*(x[index] for x in self._train)), range(len(index)))

    def scores(self, split: str, judge: Judge) -> dict[str, Any]:
        examples, truncated = self.held_out[split]
        return class_scores(examples, *judge.predict(examples), int(truncated.sum()))


def class_scores(
    examples: Examples, predictions: np.ndarray, losses: np.ndarray, truncated: int
) -> dict[str, Any]:
    """With `majority`, the accuracy of always naming these examples' commonest class."""
    return {
        "accuracy": float((predictions == examples.answers).mean()),
        "loss": float(losses.mean()),
        "majority": float(np.bincount(examples.answers[:, 0]).max() / len(predictions)),
        "examples": len(predictions),
        "truncated": truncated,
    }


def _checksum(examples: Examples) -> str:
    return f"{zlib.crc32(examples.tokens, zlib.crc32(examples.labels)):08x}"


def read_examples(
    data: DataConfig, tokenizer: tokenizers.Tokenizer, paths: Sequence[str], split: str
) -> tuple[Examples, np.ndarray]:
    """The examples, and whether each lost its end to `data.length`."""
    classes, length = [str(name) for name in data.classes], data.length
    found = [entry for path in paths for entry in _entries(data, storage.resolve(path), split)]
    tokens = np.full((len(found), length), tokenizer.eos_id, np.int32)
    labels, truncated = np.full_like(tokens, IGNORED), np.zeros(len(found), bool)
    for row, (place, text, label) in enumerate(found):
        if str(label).strip() not in classes:
            names = sorted({str(entry[2]).strip() for entry in found})[:8]
            raise UserError(f"{place}: {label!r} is not in data.classes; the data has {names}")
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"{place}: the sequence is empty or not text; mend or drop it")
        try:
            ids = tokenizer.encode(text.strip())
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        kept = min(len(ids), length - 1)
        tokens[row, :kept], truncated[row] = ids[:kept], kept < len(ids)
        labels[row, kept] = tokenizer.vocab_size + classes.index(str(label).strip())
    if count := truncated.sum():
        terminal.warn(f"{count} sequences of {paths[0]} were cut to data.length.")
    return Examples(tokens, labels), truncated


def _entries(data: DataConfig, path: epath.Path, split: str) -> Iterator[tuple[Any, Any, Any]]:
    """A table's rows; or as Genomic Benchmarks has them, a folder for each class of a file each."""
    if not path.is_dir():
        fields = [[data.text_field, "sequence"], [data.label_field]]
        yield from records.read_fields(path, fields, data.format)
        return
    part = path / ("train" if split == "train" else "test")
    classes = [
        inner for inner in listing.visible(part if part.is_dir() else path) if inner.is_dir()
    ]
    # A run's folder may lie among the classes, and then has nothing visible.
    files = [file for folder in classes for file in listing.visible(folder)]
    if not files or any(file.is_dir() for file in files):
        raise UserError(f"{path} must hold a folder for each class, with a file for each sequence")
    yield from ((file, text_files.whole_text(file), file.parent.name) for file in files)
