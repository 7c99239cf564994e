"""What a window kernel knows when it is compiled."""

import dataclasses

import triton


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape of one row of an array."""

    length: int
    heads: int
    width: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """Shapes, tiles and options.

    Attributes:
        queries, keys: how many a row has. The queries belong to the last keys.
        window: the most keys that a query sees.
        block: the tokens that one program owns.
        step: the tokens that it visits at a time.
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
    def q(self) -> Layout:
        return Layout(self.queries, self.heads, self.dim)

    @property
    def k(self) -> Layout:
        return Layout(self.keys, self.kv_heads, self.dim)

    @property
    def v(self) -> Layout:
        return Layout(self.keys, self.kv_heads, self.value_dim)

    @property
    def out(self) -> Layout:
        return Layout(self.queries, self.heads, self.value_dim)

    @property
    def ring_keys(self) -> Layout:
        return Layout(self.keys, 1, self.dim)

    @property
    def ring_values(self) -> Layout:
        return Layout(self.keys, 1, self.value_dim)
