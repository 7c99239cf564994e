"""What a linear attention kernel knows when it is compiled."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Plan:
    """Shapes, tiles and options.

    Attributes:
        chunk: the tokens in one step of a walk.
        strip: the value columns, or key channels, that are taken at once.
        operand: the type in which tiles are multiplied.
        delta: whether the rule is the delta rule.
        group: how many heads share their queries and keys.
        saves: whether the forward walk stores what the backward pass needs.
        stretches: the pieces of the sequence that are walked at once.
        summary: a walk that gives only its last memory. That is what the stretch has `added` to
            zeros, or what it has `kept` of the identity when every value is zero.
        split: what a head's programs share out.
        stages: the depth to which a walk loads ahead.
    """

    length: int
    heads: int
    key_dim: int
    value_dim: int
    chunk: int
    strip: int
    operand: str
    delta: bool
    group: int = 1
    saves: bool = False
    stretches: int = 1
    summary: Literal["", "added", "kept"] = ""
    split: Literal["strips", "chunks"] = "strips"
    warps: int = 8
    stages: int = 2

    @property
    def strips(self) -> int:
        return -(-self.value_dim // self.strip)

    @property
    def chunks(self) -> int:
        return -(-self.length // self.chunk)

    @property
    def parts(self) -> int:
        """The programs for each head."""
        return self.strips * self.stretches if self.split == "strips" else self.chunks

    @property
    def levels(self) -> int:
        """How often a chunk can be halved."""
        return self.chunk.bit_length() - 1

    @property
    def halves(self) -> int:
        """The delta rule stores a square as its rounded value, and what rounding took."""
        return 2 if self.delta and self.operand != "fp32" else 1
