"""What every task offers."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from based_jax.nn import checks, kinds
from based_jax.system.token_ids import IGNORED
from pallas_kernels.errors import UserError

MAX_LENGTH, MAX_VOCABULARY = 1 << 24, 1 << 24
Seed = int | Sequence[int]


class Examples(NamedTuple):
    """Int32 arrays of [count, length]. `labels[b, t]` is the answer due at t, or -100."""

    tokens: np.ndarray
    labels: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        """[count, answers]: where the labels are. If their number varies, it is every position."""
        labelled = self.labels != IGNORED
        if len(set(labelled.sum(axis=1))) > 1:
            labelled = np.ones_like(labelled)
        return np.nonzero(labelled)[1].reshape(len(self.labels), -1)

    @property
    def answers(self) -> np.ndarray:
        """[count, answers]: the labels at those positions."""
        return np.take_along_axis(self.labels, self.positions, axis=1)


class Task(abc.ABC):
    """A distribution of examples of one length.

    A subclass is a frozen dataclass with a `length` and a `vocab_size`. A config names yours as
    `task.kind=module:Class`, and its fields become keys.
    """

    role: ClassVar[str] = "task"
    kind: ClassVar[str]
    vocab_size: Any
    length: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not kinds.is_ours(cls):
            kinds.register(cls, cls)
        elif "kind" in vars(cls):
            kinds.register(cls, cls, cls.kind)

    @abc.abstractmethod
    def sample(self, count: int, seed: Seed) -> Examples:
        """The same arguments give the same examples."""

    @abc.abstractmethod
    def solve(self, tokens: np.ndarray) -> np.ndarray:
        """Answers from the tokens alone, shaped like them. Right wherever there is a label."""

    def score(self, examples: Examples, predictions: np.ndarray) -> dict[str, Any]:
        """`accuracy` and any diagnosis, for predictions shaped like `examples.answers`."""
        answers = examples.answers
        return {"accuracy": float((predictions == answers)[answers != IGNORED].mean())}

    def shortcuts(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """The answers of each way to score without the ability that the task tests, by name."""
        return {}

    def best_shortcut(self, count: int = 2000) -> tuple[str, float]:
        """The name and accuracy of the best of those, or of always giving the commonest answer."""
        examples = Examples(*self.sample(count, 0))
        commonest = np.bincount(examples.labels[examples.labels != IGNORED]).argmax()
        guesses = {"the commonest answer": np.full_like(examples.tokens, commonest)}
        scores = {
            name: self.score(examples, np.take_along_axis(x, examples.positions, 1))["accuracy"]
            for name, x in (guesses | self.shortcuts(examples.tokens)).items()
        }
        return max(scores.items(), key=lambda item: item[1])

    def stretched(self, factor: int) -> "Task":
        """The same task, about `factor` times as long. By default only its `length` changes."""
        task: Any = self
        if "length" not in {field.name for field in dataclasses.fields(task)}:
            raise UserError(
                f"the task {self.kind} has no longer form; give it a `stretched` method"
            )
        return dataclasses.replace(task, length=factor * self.length)

    def _check(self, **least: int) -> None:
        """Raises for a size below its least, a choice that is not offered, or a task too large."""
        checks.literals(self)
        for name, minimum in least.items():
            checks.at_least(minimum, self, name)
        if self.length > MAX_LENGTH or self.vocab_size > MAX_VOCABULARY:
            raise UserError(
                f"the task is past the limit of {MAX_LENGTH:,} tokens an example and "
                f"{MAX_VOCABULARY:,} token ids; make it smaller"
            )


def distinct(rng: np.random.Generator, count: int, size: int, below: int) -> np.ndarray:
    """[count, size]: in each row, different numbers under `below`, in uniform order."""
    if below < 8 * size:
        return rng.random((count, below)).argsort(axis=1)[:, :size]
    # Redrawing repeats favours no number, and spares a sort of the whole vocabulary.
    draws = rng.integers(below, size=(count, size))
    while True:
        order = draws.argsort(axis=1, kind="stable")
        rows, ranks = np.nonzero(np.diff(np.take_along_axis(draws, order, 1)) == 0)
        if not rows.size:
            return draws
        draws[rows, order[rows, ranks + 1]] = rng.integers(below, size=rows.size)
