"""State tracking: the running product of a word over a group."""

import dataclasses
import functools
import itertools
import math

import numpy as np

from based_jax.tasks.base import Examples, Seed, Task
from pallas_kernels.errors import UserError

MOST_SYMBOLS = 6


@dataclasses.dataclass(frozen=True)
class Words(Task):
    """Each token is a permutation, and its label is the composition of all so far.

    A token's id is its permutation's place in dictionary order, so 0 is the identity.

    Attributes:
        symbols: n, for the group Sₙ. S₃ is the smallest that is not commutative, and S₅ the
            smallest that is not solvable.
        length: the tokens in an example.
    """

    kind = "words"
    symbols: int = 3
    length: int = 32

    def __post_init__(self) -> None:
        if not 2 <= self.symbols <= MOST_SYMBOLS:
            raise UserError(f"symbols must be from 2 to {MOST_SYMBOLS}, not {self.symbols}")
        self._check(length=1)

    @property
    def vocab_size(self) -> int:
        return math.factorial(self.symbols)

    def sample(self, count: int, seed: Seed) -> Examples:
        rng = np.random.default_rng(seed)
        tokens = rng.integers(self.vocab_size, size=(count, self.length), dtype=np.int32)
        return Examples(tokens, self.solve(tokens))

    def solve(self, tokens: np.ndarray) -> np.ndarray:
        table, answers = _group(self.symbols)[0], np.array(tokens, np.int32)
        for t in range(1, answers.shape[1]):
            answers[:, t] = table[answers[:, t], answers[:, t - 1]]
        return answers

    def shortcuts(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        last_two = np.array(tokens)
        last_two[:, 1:] = _group(self.symbols)[0][tokens[:, 1:], tokens[:, :-1]]
        found = {"multiply the last two tokens": last_two}
        if self.symbols > 2:  # Element 1 is a swap, and so stands for the odd ones.
            signs = np.cumsum(_group(self.symbols)[1][tokens], axis=1) % 2
            signs[:, :2] = last_two[:, :2]
            found["track the sign alone"] = signs
        return found


@dataclasses.dataclass(frozen=True)
class Parity(Words):
    """Each token is a bit, and its label says whether the ones so far are odd in number."""

    kind = "parity"
    symbols: int = 2


@functools.cache
def _group(symbols: int) -> tuple[np.ndarray, np.ndarray]:
    """The id of a ∘ b at [a, b], and whether each element is odd."""
    elements = list(itertools.permutations(range(symbols)))
    ids = {element: index for index, element in enumerate(elements)}
    table = [[ids[tuple(a[i] for i in b)] for b in elements] for a in elements]
    odd = [sum(x > y for x, y in itertools.combinations(a, 2)) % 2 for a in elements]
    return np.array(table, np.int32), np.array(odd)
