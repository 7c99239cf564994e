"""Copying a string whole, and copying what lies among blanks."""

import dataclasses

import numpy as np

from based_jax.system.token_ids import IGNORED
from based_jax.tasks.base import Examples, Seed, Task, distinct
from pallas_kernels.errors import UserError

MARK, BLANK = 0, 1


@dataclasses.dataclass(frozen=True)
class Copying(Task):
    """A random string, a mark, and the string again. Each label is the copy's next token.

    Attributes:
        vocab_size: the mark is 0, and the string has the other ids.
        length: the tokens in an example, which is twice the string's.
    """

    kind = "copying"
    vocab_size: int = 32
    length: int = 32

    def __post_init__(self) -> None:
        self._check(vocab_size=3, length=2)
        if self.length % 2:
            raise UserError(f"length must be even, not {self.length}")

    def sample(self, count: int, seed: Seed) -> Examples:
        string = np.random.default_rng(seed).integers(1, self.vocab_size, (count, self.length // 2))
        tokens = np.hstack([string, np.full((count, 1), MARK), string[:, :-1]], dtype=np.int32)
        return Examples(tokens, self.solve(tokens))

    def solve(self, tokens: np.ndarray) -> np.ndarray:
        string = np.asarray(tokens)[:, : self.length // 2]
        return np.hstack([np.full_like(string, IGNORED), string], dtype=np.int32)

    def shortcuts(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        string, copy = np.split(np.asarray(tokens), 2, axis=1)
        before = np.pad(string[:, :-1], ((0, 0), (1, 0)), constant_values=MARK)
        first = (copy[:, :, None] == before[:, None]).argmax(axis=-1)
        guesses = np.hstack([string, np.take_along_axis(string, first, axis=1)])
        return {"what first followed this token": guesses}


@dataclasses.dataclass(frozen=True)
class SelectiveCopying(Task):
    """A few tokens among blanks, and then as many marks. The n-th mark's label is the n-th token.

    Attributes:
        vocab_size: the mark is 0, the blank is 1, and the tokens to copy have the other ids.
        length: the tokens in an example.
        copied: how many there are to copy.
    """

    kind = "selective_copying"
    vocab_size: int = 16
    length: int = 32
    copied: int = 6

    def __post_init__(self) -> None:
        self._check(vocab_size=4, copied=1, length=2 * self.copied)

    def sample(self, count: int, seed: Seed) -> Examples:
        rng, tokens = np.random.default_rng(seed), np.full((count, self.length), BLANK, np.int32)
        places = distinct(rng, count, self.copied, self.length - self.copied)
        np.put_along_axis(tokens, places, rng.integers(2, self.vocab_size, places.shape), axis=1)
        tokens[:, -self.copied :] = MARK
        return Examples(tokens, self.solve(tokens))

    def solve(self, tokens: np.ndarray) -> np.ndarray:
        answers = np.full(np.shape(tokens), IGNORED, np.int32)
        answers[:, -self.copied :] = tokens[tokens > BLANK].reshape(len(tokens), -1)
        return answers

    def shortcuts(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        counts = (tokens[..., None] == np.arange(2, self.vocab_size)).sum(axis=1)
        commonest = np.broadcast_to(2 + counts.argmax(axis=1)[:, None], tokens.shape)
        return {"the example's commonest token": commonest}
