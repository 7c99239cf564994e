"""What a window kernel knows when it is compiled."""

import dataclasses

import triton
import triton.language as tl


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape of one row of an array."""

    length: int
    heads: int
    width: int


def _layout(length: int, heads: int, width: int) -> tl.constexpr:
    """Triton 3.6 passes no other object from one function to the next."""
    return tl.constexpr(Layout(length, heads, width))


@dataclasses.dataclass(frozen=True)
class Plan:
    """Shapes, tiles and options.

    Attributes:
        queries, keys: how many a row has. The queries belong to the last keys.
        window: the most keys that a query sees.
        block: the tokens that one program owns.
        step: the tokens that it visits at a time.
        has_totals: whether the log of each denominator is a result too, and so has a gradient.
    """

    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    window: int
    block: int
    step: int
    has_documents: bool = False
    has_totals: bool = False

    @property
    def history(self) -> int:
        return self.keys - self.queries

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.heads // self.kv_heads

    @property
    def query_blocks(self) -> int:
        return triton.cdiv(self.queries, self.block)

    @property
    def key_blocks(self) -> int:
        return triton.cdiv(self.keys, self.block)

    @property
    def scale(self) -> float:
        return self.dim**-0.5

    @property
    def q(self) -> tl.constexpr:
        return _layout(self.queries, self.heads, self.dim)

    @property
    def k(self) -> tl.constexpr:
        return _layout(self.keys, self.kv_heads, self.dim)

    @property
    def v(self) -> tl.constexpr:
        return _layout(self.keys, self.kv_heads, self.value_dim)

    @property
    def out(self) -> tl.constexpr:
        return _layout(self.queries, self.heads, self.value_dim)

    @property
    def ring_keys(self) -> tl.constexpr:
        return _layout(self.keys, 1, self.dim)

    @property
    def ring_values(self) -> tl.constexpr:
        return _layout(self.keys, 1, self.value_dim)
