"""Harder kinds of recall than MQAR: among noise, by keys of several tokens, and after rewrites."""

import dataclasses
from collections.abc import Callable

import numpy as np

from based_jax.system.token_ids import IGNORED
from based_jax.tasks.base import Examples, Seed, Task, distinct
from pallas_kernels.errors import UserError


@dataclasses.dataclass(frozen=True)
class NoisyRecall(Task):
    """Entries of key and value among noise, then each key once more. Its label is its last value.

    Attributes:
        alphabet: how many ids the keys' tokens have. The values have the next as many, and the
            noise as many again.
        length: the tokens in an example. Noise fills what the entries and queries leave.
        pairs: the number of different keys, and of queries.
        key_tokens: the tokens in a key. Keys may share any but not all of them.
        writes: how many entries each key has.
    """

    kind = "noisy_recall"
    alphabet: int = 16
    length: int = 48
    pairs: int = 6
    key_tokens: int = 1
    writes: int = 1

    def __post_init__(self) -> None:
        entries = self.pairs * self.writes * (self.key_tokens + 1)
        least = entries + self.pairs * self.key_tokens
        self._check(alphabet=2, pairs=1, key_tokens=1, writes=1, length=least)
        if self.key_tokens > 62 or not self.pairs <= self.alphabet**self.key_tokens < 2**62:
            raise UserError("alphabet ^ key_tokens must be at least pairs, and below 2^62")

    @property
    def vocab_size(self) -> int:
        return 3 * self.alphabet

    def sample(self, count: int, seed: Seed) -> Examples:
        rng, base, size = np.random.default_rng(seed), self.alphabet, self.key_tokens
        numbers = distinct(rng, count, self.pairs, base**size)
        keys = numbers[..., None] // base ** np.arange(size) % base
        entries = self.pairs * self.writes
        owners = rng.random((count, entries)).argsort(axis=1) % self.pairs
        values = base + rng.integers(base, size=(count, entries, 1))
        written = np.concatenate([np.take_along_axis(keys, owners[..., None], 1), values], axis=-1)

        # An entry takes one of these slots, as each token of noise does.
        slots = self.length - self.pairs * size - entries * size
        starts = np.sort(distinct(rng, count, entries, slots)) + size * np.arange(entries)
        places = (starts[..., None] + np.arange(size + 1)).reshape(count, -1)
        tokens = 2 * base + rng.integers(base, size=(count, self.length), dtype=np.int32)
        np.put_along_axis(tokens, places, written.reshape(count, -1), axis=1)
        tokens[:, -self.pairs * size :] = keys.reshape(count, -1)

        last = np.where(owners[:, None] == np.arange(self.pairs)[:, None], np.arange(entries), 0)
        labels = np.full_like(tokens, IGNORED)
        labels[:, self._queries] = np.take_along_axis(values[..., 0], last.max(axis=-1), axis=1)
        return Examples(tokens, labels)

    def solve(self, tokens: np.ndarray) -> np.ndarray:
        return self._looked_up(tokens, self.key_tokens, lambda values: values[-1])

    def shortcuts(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        def commonest(values: list[int]) -> int:
            return max(values, key=values.count)

        found = {"the example's commonest value": self._looked_up(tokens, 0, commonest)}
        if self.key_tokens > 1:
            found["match the key's last token"] = self._looked_up(tokens, 1, commonest)
        if self.writes > 1:
            rng = np.random.default_rng(0)
            found["any of the key's values"] = self._looked_up(tokens, self.key_tokens, rng.choice)
        return found

    @property
    def _queries(self) -> np.ndarray:
        """Where each ends."""
        return self.length - 1 - self.key_tokens * np.arange(self.pairs)[::-1]

    def _looked_up(self, tokens: np.ndarray, matched: int, choose: Callable) -> np.ndarray:
        """Chooses among the values whose keys end in the same `matched` tokens as the query."""
        answers = np.full(np.shape(tokens), IGNORED, np.int32)
        for row, answer in zip(np.asarray(tokens).tolist(), answers, strict=True):
            table: dict[tuple, list[int]] = {}
            for t, token in enumerate(row):
                if token // self.alphabet == 1:
                    table.setdefault(tuple(row[t - matched : t]), []).append(token)
            for t in self._queries:
                answer[t] = choose(table[tuple(row[t + 1 - matched : t + 1])])
        return answers


@dataclasses.dataclass(frozen=True)
class FuzzyRecall(NoisyRecall):
    """`NoisyRecall` with keys of two tokens from a small alphabet, so that neither one suffices."""

    kind = "fuzzy_recall"
    alphabet: int = 4
    length: int = 40
    key_tokens: int = 2


@dataclasses.dataclass(frozen=True)
class ReassignedRecall(NoisyRecall):
    """`NoisyRecall` in which each key is given a value three times, and only the last counts."""

    kind = "reassigned_recall"
    length: int = 36
    pairs: int = 4
    writes: int = 3
