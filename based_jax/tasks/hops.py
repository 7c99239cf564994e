"""Sequential composition in a form that small models can learn."""

import dataclasses
from typing import Any

import numpy as np

from based_jax.system.token_ids import IGNORED
from based_jax.tasks.base import Examples, Seed, Task
from based_jax.tasks.composition import MAX_STEPS
from pallas_kernels.errors import UserError


@dataclasses.dataclass(frozen=True)
class Hops(Task):
    """i_l = z_l(w_l, i_{l-1}), for many queries after the tables z_L … z_1.

    Each table is shuffled, and an entry's token holds its address as well as its value. A query's
    place says where it ends and by which way: there is one for every l and every w_1 … w_l. So, as
    in `Composition`, w arrives after the tables. Its token is an earlier i, from which it starts.
    As a query or as an answer, i_l has the id l m + i_l.

    Attributes:
        steps: L.
        size: m, the values that each i may take.
        branches: the values that each w may take.
        deepest: the most hops that a query takes, for a curriculum; L if unset.
        repeats: how many times the tables are given, which lengthens an example.
    """

    kind = "hops"
    steps: int = 3
    size: int = 4
    branches: int = 2
    deepest: int | None = None
    repeats: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= MAX_STEPS:
            raise UserError(f"steps must be from 1 to {MAX_STEPS}")
        if self.deepest is not None and not 1 <= self.deepest <= self.steps:
            raise UserError(f"deepest must be from 1 to steps, which is {self.steps}")
        self._check(size=2, branches=1, repeats=1)

    @property
    def entries(self) -> int:
        """Those of one table."""
        return self.branches * self.size

    @property
    def vocab_size(self) -> int:
        return self._first_entry + self.steps * self.entries * self.size

    @property
    def length(self) -> int:
        return self.repeats * self.steps * self.entries + sum(self._ways)

    def sample(self, count: int, seed: Seed) -> Examples:
        rng, shape = np.random.default_rng(seed), (count, self.steps, self.entries)
        addresses = self.entries * np.arange(self.steps)[::-1, None] + rng.random(shape).argsort()
        entries = self._first_entry + addresses * self.size + rng.integers(self.size, size=shape)
        ends = self._ends
        starts = (
            ends
            - 1
            - rng.integers(ends.clip(max=self.deepest or self.steps), size=(count, len(ends)))
        )
        queries = starts * self.size + rng.integers(self.size, size=starts.shape)
        tokens = np.hstack([*[entries.reshape(count, -1)] * self.repeats, queries], dtype=np.int32)
        return Examples(tokens, self.solve(tokens))

    def solve(self, tokens: np.ndarray) -> np.ndarray:
        return self._hopped(tokens, skips=False)

    def shortcuts(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        return {"look up the last hop alone": self._hopped(tokens, skips=True)}

    def stretched(self, factor: int) -> "Hops":
        return dataclasses.replace(self, repeats=factor * self.repeats)

    def _hopped(self, tokens: np.ndarray, skips: bool) -> np.ndarray:
        """If it `skips`, a query of several hops gets the commonest value of its last table."""
        entries, queries = np.split(tokens, [-len(self._ends)], axis=1)
        values = np.sort(entries[:, : self.steps * self.entries]) % self.size
        rows = values.reshape(len(tokens), -1, self.size, 1)
        commonest = (rows == np.arange(self.size)).sum(axis=2).argmax(axis=-1)
        starts, i = np.divmod(queries, self.size)
        ends, w = self._ends, np.concatenate([np.arange(ways) for ways in self._ways])
        for table in range(self.steps):
            w, digit = np.divmod(w, self.branches)
            found = np.take_along_axis(values, table * self.entries + digit * self.size + i, axis=1)
            if skips:
                found = np.where(
                    starts == table, found, commonest[:, table * self.branches + digit]
                )
            i = np.where((starts <= table) & (table < ends), found, i)
        return np.hstack([np.full_like(entries, IGNORED), ends * self.size + i], dtype=np.int32)

    def score(self, examples: Examples, predictions: np.ndarray) -> dict[str, Any]:
        """`by_step` is the accuracy at one hop, at two, and so on, and `accuracy` their mean."""
        right, ends = predictions == examples.answers, self._ends
        hops = ends - examples.tokens[:, -len(ends) :] // self.size
        by_step = [float(right[hops == count].mean()) for count in np.unique(hops)]
        return {"accuracy": float(np.mean(by_step)), "by_step": by_step}

    @property
    def _first_entry(self) -> int:
        return (self.steps + 1) * self.size

    @property
    def _ways(self) -> list[int]:
        return [self.branches**end for end in range(1, self.steps + 1)]

    @property
    def _ends(self) -> np.ndarray:
        return np.repeat(np.arange(1, self.steps + 1), self._ways)
