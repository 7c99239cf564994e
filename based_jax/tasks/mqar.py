"""Multi-query associative recall."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np

from based_jax.system.token_ids import IGNORED
from based_jax.tasks.base import Examples, Seed, Task, distinct
from pallas_kernels.errors import UserError


@dataclasses.dataclass(frozen=True)
class MQAR(Task):
    """Pairs of key and value, then each key once more among filler. Its label is its value.

    Attributes:
        vocab_size: keys come from its lower half, less 0, and values from its upper half.
        length: the tokens in an example; even, and at least four for each pair.
        pairs: the number of pairs, and of queries.
        power: the s-th slot for a query has weight s^(power - 1), so that early ones are likelier.
        filler: `any` token, as the authors drew it, which can repeat a key where no answer is
            due; or `collision_free`, any token but this example's keys.
    """

    kind = "mqar"
    vocab_size: int = 8192
    length: int = 64
    pairs: int = 4
    power: float = 0.01
    filler: Literal["any", "collision_free"] = "any"

    def __post_init__(self) -> None:
        self._check(pairs=1, length=4 * self.pairs, vocab_size=2 * self.pairs + 2)
        if self.length % 2 or not math.isfinite(self.power):
            raise UserError("length must be even, and power finite")

    @property
    def value_count(self) -> int:
        return self.vocab_size - self.vocab_size // 2

    def sample(self, count: int, seed: Seed) -> Examples:
        rng, half, prefix = np.random.default_rng(seed), self.vocab_size // 2, 2 * self.pairs
        keys = 1 + distinct(rng, count, self.pairs, half - 1)
        values = half + distinct(rng, count, self.pairs, self.value_count)
        # Gumbel noise draws the slots by weight, one after another; the n-th key gets the n-th.
        log_weights = (self.power - 1) * np.log1p(np.arange((self.length - prefix) // 2))
        ranks = -log_weights - rng.gumbel(size=(count, len(log_weights)))
        queries = prefix + 2 * ranks.argsort(axis=1)[:, : self.pairs]

        tokens = self._filler(rng, keys).astype(np.int32)
        labels = np.full_like(tokens, IGNORED)
        tokens[:, :prefix:2], tokens[:, 1:prefix:2] = keys, values
        np.put_along_axis(tokens, queries, keys, axis=1)
        np.put_along_axis(labels, queries, values, axis=1)
        return Examples(tokens, labels)

    def solve(self, tokens: np.ndarray) -> np.ndarray:
        """The value of every key that recurs, which includes filler that repeats one."""
        prefix, answers = 2 * self.pairs, np.full(np.shape(tokens), IGNORED, np.int32)
        for row, answer in zip(np.asarray(tokens).tolist(), answers, strict=True):
            table = dict(zip(row[:prefix:2], row[1:prefix:2], strict=True))
            answer[prefix:] = [table.get(token, IGNORED) for token in row[prefix:]]
        return answers

    def score(self, examples: Examples, predictions: np.ndarray) -> dict[str, Any]:
        """Besides `accuracy`, the shares of all queries that are wrong in each way.

        `misalignment` is a token within two places of the right value: its own key, the next
        key, or an adjacent pair's value. `interference` is any other pair's value. `by_distance`
        counts queries and right answers by their distance from the value, in powers of two.
        """
        prefix, answers = examples.tokens[:, None, : 2 * self.pairs], examples.answers
        places = np.arange(2 * self.pairs)
        source = (prefix == answers[..., None]).argmax(axis=-1)
        copied, right = prefix == predictions[..., None], predictions == answers
        near = ~right & (copied & (abs(places - source[..., None]) <= 2)).any(axis=-1)
        far = ~right & ~near & copied[..., 1::2].any(axis=-1)
        octave = np.log2(examples.positions - source).astype(int)
        return {
            "accuracy": float(right.mean()),
            "interference": float(far.mean()),
            "misalignment": float(near.mean()),
            "other_errors": float((~right & ~near & ~far).mean()),
            "by_distance": [
                [1 << n, int((octave == n).sum()), int(right[octave == n].sum())]
                for n in np.unique(octave).tolist()
            ],
        }

    def shortcuts(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """One stored value is right for one query of each example."""
        return {"the example's first value": np.broadcast_to(tokens[:, 1:2], tokens.shape)}

    def _filler(self, rng: np.random.Generator, keys: np.ndarray) -> np.ndarray:
        shape = len(keys), self.length
        if self.filler == "any":
            return rng.integers(self.vocab_size, size=shape)
        tokens = rng.integers(self.vocab_size - self.pairs, size=shape)
        for key in np.sort(keys).T:
            tokens += tokens >= key[:, None]
        return tokens
