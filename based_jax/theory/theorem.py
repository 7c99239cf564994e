"""Theorem 1.1 of the hierarchy paper, in exact and logarithmic arithmetic.

For exact answers on every input, at fixed L: L - 1 full layers, each followed by 2^(3L²)
recurrent ones, fail at L-step composition on n tokens if c = Hdp ≤ n^(2^(-4L-2)).
"""

import dataclasses
import math
from fractions import Fraction

from based_jax.tasks.composition import MAX_STEPS
from pallas_kernels.errors import UserError


@dataclasses.dataclass(frozen=True)
class HierarchyTheorem:
    """Theorem 1.1.

    Attributes:
        steps: L, the number of functions composed.
    """

    steps: int

    def __post_init__(self) -> None:
        if not 2 <= self.steps <= MAX_STEPS:
            raise UserError(f"the theorem is computed for 2 to {MAX_STEPS} steps, not {self.steps}")

    @property
    def recurrent_layers(self) -> int:
        """How many may follow each full layer."""
        return 2 ** (3 * self.steps**2)

    @property
    def exponent(self) -> Fraction:
        return Fraction(1, 2 ** (4 * self.steps + 2))

    def threshold(self, length: int) -> float:
        """The largest c that it rules out at this many tokens."""
        try:
            return 2 ** (math.log2(length) * self.exponent)
        except OverflowError:
            return math.inf

    def is_vacuous(self, length: int) -> bool:
        """The proof assumes c ≥ 2, so a threshold below that rules nothing out."""
        return int(length).bit_length() <= self.exponent.denominator

    def log2_least_length(self, token_bits: int) -> float:
        """log₂ of the first n at which it rules out c = `token_bits`."""
        return math.log2(token_bits) * self.exponent.denominator

    def hard_instance(self, token_bits: int) -> dict[str, float]:
        """log₂ of the proof's K, m, each n_l and x_l, and of its bound on the prompt's length."""
        steps = self.steps
        log_k = 8 * math.log2(token_bits * steps) + 6 * steps**2
        return {
            "K": log_k,
            "m": log_k * (1 + sum(8**r for r in range(steps))),
            **{f"n_{r}": log_k * 4 * 8 ** (steps - r - 1) for r in range(1, steps)},
            **{f"x_{r}": log_k * 8 ** (steps - r - 1) for r in range(steps)},
            "prompt": math.log2(token_bits) * 4 * 16**steps,
        }
