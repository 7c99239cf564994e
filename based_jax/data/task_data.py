"""A run's synthetic examples. Like text, each batch follows from the step alone."""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from based_jax import tokenizers
from based_jax.config.loading import from_fields, to_fields
from based_jax.config.schema import Config
from based_jax.data.batches import Batch
from based_jax.data.protocol import Judge, TrainingData
from based_jax.nn import kinds
from based_jax.system.token_ids import IGNORED
from based_jax.tasks.base import Examples, Seed, Task
from pallas_kernels.errors import UserError

_STREAMS = {"train": 0, "validation": 1, "test": 2}
MAX_EPOCH_STEPS = 1 << 20


class Variation(NamedTuple):
    """The task with some settings changed, and how many examples of it there are."""

    settings: dict[str, Any]
    task: Task
    size: int


class TaskData(TrainingData):
    """An epoch visits the training variations in order, and no batch mixes them."""

    def __init__(self, config: Config) -> None:
        self._batch_size, self._seed = config.train.batch_size, config.data.seed
        sets, self._fresh = config.examples, config.examples.fresh
        self.train = [_vary(config, entry, self._batch_size) for entry in sets.train]
        unsized = [variation.settings for variation in self.train]
        self.test = [_vary(config, entry, sets.test_count) for entry in sets.test or unsized]
        if sum(v.size for v in self.train) > MAX_EPOCH_STEPS * self._batch_size:
            raise UserError(f"an epoch has at most {MAX_EPOCH_STEPS:,} steps; lower a count")
        self.longest_test = max(variation.task.length for variation in self.test)
        self.fingerprints = _of_own_task(self.train[0].task)
        self.checksums = {"validation": "", "test": ""}
        self.tokenizer = tokenizers.numerals(config.model.vocab_size)
        self._epoch = [
            (index, part)
            for index, variation in enumerate(self.train)
            for part in range(math.ceil(variation.size / self._batch_size))
        ]
        shapes = [(v.task.length, _sample(v.task, 1, 0).answers.size) for v in self.train]
        self.shapes = [shapes[index] for index, _ in self._epoch]
        if not self._fresh:
            self._draw = functools.cache(self._draw)  # type: ignore[method-assign]

    def batch(self, step: int, rows: Sequence[int]) -> Batch:
        epoch, place = divmod(step, len(self._epoch))
        return rows_of(self._draw(epoch * self._fresh, *self._epoch[place]), rows)

    def held_out(self, split: str, index: int) -> Examples:
        _, task, size = self.test[index]
        return _sample(task, size, (self._seed, _STREAMS[split], index))

    def scores(self, split: str, judge: Judge) -> dict[str, Any]:
        """Each test variation's under `sets`, and their plain means `accuracy` and `loss`."""
        sets = []
        for index, (settings, task, _) in enumerate(self.test):
            answers, losses = judge.predict(examples := self.held_out(split, index))
            loss = float(losses[examples.answers != IGNORED].mean())
            sets.append(settings | {"loss": loss} | task.score(examples, answers))
        means = {key: float(np.mean([s[key] for s in sets])) for key in ("accuracy", "loss")}
        return means | {"sets": sets}

    def _draw(self, epoch: int, index: int, part: int) -> Examples:
        _, task, size = self.train[index]
        count = min(self._batch_size, size - part * self._batch_size)
        return _sample(task, count, (self._seed, _STREAMS["train"], index, part, epoch))


def _sample(task: Task, count: int, seed: Seed) -> Examples:
    """A task of the user's own is held to the form that ours have."""
    examples = task.sample(count, seed)
    if kinds.is_built_in(task):
        return examples
    name, shape = f"{type(task).__name__}.sample", (count, task.length)
    arrays = [np.asarray(x) for x in examples] if isinstance(examples, tuple) else []
    if [(x.shape, x.dtype.kind in "iu") for x in arrays] != [(shape, True)] * 2:
        raise UserError(
            f"{name} must give Examples(tokens, labels), two arrays of integers of shape {shape}; "
            f"it gave {[f'{x.dtype}{list(x.shape)}' for x in arrays] or type(examples).__name__}"
        )
    tokens, labels = arrays
    if not (answers := labels[labels != IGNORED]).size:
        raise UserError(f"{name} gave no label but {IGNORED}, so there is nothing to learn")
    for what, ids in ("token", tokens), ("label", answers):
        if (wrong := ids[(ids < 0) | (ids >= task.vocab_size)]).size:
            raise UserError(
                f"{name} gave the {what} {wrong[0]}, but its vocab_size is {task.vocab_size}; "
                f"a position that is not scored has the label {IGNORED}"
            )
    return Examples(np.int32(tokens), np.int32(labels))  # type: ignore[arg-type]


def _of_own_task(task: Task) -> dict[str, Any]:
    """It is known by what it draws. Another NumPy may draw otherwise, which is no edit."""
    if kinds.is_built_in(task):
        return {}
    drawn = [np.stack(_sample(task, 16, (0, 0))).tobytes() for _ in range(2)]
    if drawn[0] != drawn[1]:
        raise UserError(
            f"{type(task).__name__}.sample gave other examples for the same seed, so a run could "
            "not resume; draw from `np.random.default_rng(seed)`"
        )
    numpy = "_".join(np.__version__.split(".")[:2])
    return {f"task@{numpy}": hashlib.sha256(drawn[0]).hexdigest()[:16]}


def rows_of(examples: Examples, rows: Sequence[int]) -> Batch:
    """Some rows, with labels only where there are any. Rows past the end have nothing to score."""
    index = np.minimum(rows, len(examples.tokens) - 1)
    labels = np.where((index == rows)[:, None], examples.answers[index], IGNORED)
    return Batch(examples.tokens[index], labels, positions=np.int32(examples.positions[index]))


def _vary(config: Config, entry: dict[str, Any], default_size: int) -> Variation:
    settings = dict(entry)
    size = settings.pop("count", default_size)
    if type(size) not in (int, float) or size % 1 or size < 1:
        raise UserError(f"a count of examples must be a whole number from 1, not {size!r}")
    fields = to_fields(config.task) | settings
    fields.pop("kind")
    task: Any = from_fields(type(config.task), fields, "task.")
    model = config.model
    for name, needed in ("vocab_size", task.vocab_size), ("learned_positions", task.length):
        if needed > (getattr(model, name) or needed):
            raise UserError(f"the task needs model.{name} of at least {needed}; raise it")
    return Variation(settings, task, int(size))
