"""What a Taylor kernel knows when it is compiled."""

import dataclasses
import math
from typing import Literal

from pallas_kernels.taylor.features import feature_count, monomial_count

GROUP = 32
"""The features in one tile."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """Shapes, tiles and options.

    Attributes:
        dim: the width of queries and keys.
        scale: what q·k is multiplied by.
        chunk: the tokens in one step of a walk.
        strip: the value columns that one program owns.
        operand: the type in which tiles are multiplied.
        has_decay, has_gate: whether there is the numerator's constant decay, or a forget gate.
        reverse: whether the walk runs from the last token to the first.
        stretches: the pieces of the sequence that are walked at once.
        summary: whether the walk gives only the sums that its stretch adds.
        split: what a head's programs share out: its `strips`, its `chunks`, or `nothing`.
    """

    length: int
    heads: int
    dim: int
    scale: float
    value_dim: int
    chunk: int
    strip: int
    operand: str
    has_moments: bool
    has_documents: bool
    has_decay: bool
    has_gate: bool
    reverse: bool = False
    stretches: int = 1
    summary: bool = False
    split: Literal["strips", "chunks", "nothing"] = "strips"

    @property
    def span(self) -> int:
        """The columns in a tile of queries or keys: a power of two that a product takes."""
        return max(16, 1 << (self.dim - 1).bit_length())

    @property
    def scale_is_exact(self) -> bool:
        """Whether it is a power of two, which 16 bits hold, at the width that can use that."""
        return self.dim == 16 and math.log2(self.scale).is_integer()

    @property
    def picked_scale(self) -> float:
        """The part of the scale that goes into a reader's one-hot matrices."""
        return self.scale if self.scale_is_exact else 1.0

    @property
    def sum_parts(self) -> int:
        """The bfloat16 parts in which sums are read. dq and the gate's gradient need all three."""
        return 2 if self.reverse and not self.has_gate else 3

    @property
    def features(self) -> int:
        return feature_count(self.dim)

    @property
    def constant(self) -> int:
        """The index of the feature 1."""
        return monomial_count(self.dim) - 1

    @property
    def groups(self) -> int:
        return -(-self.features // GROUP)

    @property
    def ragged(self) -> bool:
        """Whether the last group, which holds the constant, overhangs the features."""
        return self.features % GROUP > 0

    @property
    def picks_repeat(self) -> bool:
        """Whether every group has the same first factors."""
        return GROUP % self.dim == 0

    @property
    def strips(self) -> int:
        return -(-self.value_dim // self.strip)

    @property
    def chunks(self) -> int:
        return -(-self.length // self.chunk)

    @property
    def parts(self) -> int:
        """The programs for each head."""
        if self.split == "chunks":
            return self.chunks
        return self.stretches * (self.strips if self.split == "strips" else 1)
