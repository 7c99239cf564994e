"""What a Taylor kernel knows when it is compiled."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Plan:
    """Shapes, tiles and options.

    Attributes:
        chunk: the tokens in one step of a walk.
        strip: the value columns that one program owns.
        precision: how `tl.dot` multiplies float32 operands, `ieee` or `tf32`.
        reverse: whether the walk runs from the last token to the first.
        split: what a head's programs share out: its `strips`, its `chunks`, or `nothing`.
    """

    length: int
    heads: int
    value_dim: int
    chunk: int
    strip: int
    precision: str
    has_moments: bool
    has_documents: bool
    has_decay: bool
    reverse: bool = False
    split: Literal["strips", "chunks", "nothing"] = "strips"

    @property
    def strips(self) -> int:
        return -(-self.value_dim // self.strip)

    @property
    def chunks(self) -> int:
        return -(-self.length // self.chunk)

    @property
    def parts(self) -> int:
        """The programs for each head."""
        return {"strips": self.strips, "chunks": self.chunks, "nothing": 1}[self.split]
