"""What a run learns from: its tokenizer, a batch for any step, and its held-out parts."""

from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from based_jax.config.schema import Config
from based_jax.data import tokenizers
from based_jax.data.batches import Batch, stack, training_rows
from based_jax.data.bucket_reads import read_each
from based_jax.data.completions import CompletionData
from based_jax.data.held_out_sets import open_sets, summarise
from based_jax.data.labelled import LabelledData
from based_jax.data.protocol import Judge, TrainingData
from based_jax.data.sources import open_source
from based_jax.data.task_data import TaskData
from based_jax.system import storage
from pallas_kernels.errors import UserError


class TextData(TrainingData):
    def __init__(self, config: Config) -> None:
        data, vocab_size = config.data, config.model.vocab_size
        self.tokenizer = tokenizer = tokenizers.open_tokenizer(data.tokenizer)
        tokenizers.check_fits(tokenizer, vocab_size)
        if data.weights and len(data.weights) != len(data.train):
            raise UserError(
                f"data.weights has {len(data.weights)} numbers for {len(data.train)} sources; "
                "give one for each --data"
            )
        groups = [(path,) for path in data.train] if data.weights else [data.train]
        sources = [
            open_source(paths, tokenizer, text_field=data.text_field, format=data.format)
            for paths in groups
        ]
        streams = [
            training_rows(source, data, vocab_size, tokenizer.unscored_id) for source in sources
        ]
        for stream in streams:
            stream[0]  # Foreign token files may hold ids that this model lacks.
        self.stream = grain.MapDataset.mix(streams, data.weights) if data.weights else streams[0]
        self.edge_ids = [int(sources[0].tokens(i, i + 1)[0]) for i in (0, len(sources[0]) - 1)]
        self.fingerprints = {
            "tokenizer": tokenizers.fingerprint(tokenizer),
            "data": ",".join(source.fingerprint() for source in sources),
        }

        self.shapes, self.longest_test = [(data.length, data.length)], data.length
        self._batch_size, self._limited = config.train.batch_size, config.train.eval_tokens
        self._remote = any(map(storage.is_remote, data.train))
        self.held_out = {
            split: open_sets(paths, tokenizer, data, vocab_size, config.train.eval_tokens)
            for split, paths in (("validation", data.eval), ("test", data.test))
            if paths or (split == "validation" and not data.train)
        }
        self.checksums = {split: found.checksum for split, found in self.held_out.items()}

    def batch(self, step: int, rows: Sequence[int]) -> Batch:
        places = (step * self._batch_size + row for row in rows)
        return stack(read_each(self.stream.__getitem__, places, self._remote))

    def scores(self, split: str, judge: Judge) -> dict[str, Any]:
        """Each of several texts also has `loss/NAME` and so on."""
        joined, named, _ = self.held_out[split]
        sums = {name: judge.loss(text) for name, text in named.items()}
        # End to end, the first could use up the limit.
        whole = np.sum([*sums.values()], axis=0) if sums and self._limited else judge.loss(joined)
        each = {f"{key}/{name}": x for name in sums for key, x in summarise(*sums[name]).items()}
        return summarise(*whole) | each


def open_data(config: Config) -> TrainingData:
    if config.task is not None:
        return TaskData(config)
    if config.data.prompt_field is not None:
        return CompletionData(config)
    return LabelledData(config) if config.data.classes else TextData(config)
