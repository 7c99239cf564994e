"""What every task offers."""

import abc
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
