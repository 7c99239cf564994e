"""The blocks of the score matrix that hold a visible key, as splash attention wants them listed.

Splash attention would find them by evaluating its mask at every pair of tokens, which is
quadratic in length. A band's blocks follow from the positions of their corners.
"""

from typing import NamedTuple, Self

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

LANES = 128
WINDOW_BLOCK, FULL_BLOCK = 256, 512


class Band(NamedTuple):
    """Query i sees the `window` keys that end with key `history + i`."""

    query_blocks: int
    history: int
    window: int
    block: int

    @classmethod
    def plan(cls, queries: int, keys: int, window: int | None, block: int | None = None) -> Self:
        """Large blocks spread the cost of a grid step, but small ones fit a narrow band better."""
        window = min(int(window or keys), keys)
        if block is None:
            largest = WINDOW_BLOCK if window <= WINDOW_BLOCK else FULL_BLOCK
            block = min(largest, pl.cdiv(keys, LANES) * LANES)
        return cls(pl.cdiv(queries, block), keys - queries, window, block)

    @property
    def key_blocks(self) -> int:
        """Enough for every query, even one that only fills a block, to see its own key."""
        return self.query_blocks + pl.cdiv(self.history, self.block)

    def visible(self, query: jax.Array, key: jax.Array) -> jax.Array:
        """The mask, given both positions among the keys."""
        return (key <= query) & (key > query - self.window)

    def keys_of_queries(self) -> MaskInfo:
        """For the output and dq: a row for each block of queries, listing blocks of keys."""
        start = self.history + self.block * np.arange(self.query_blocks)
        blocks, wanted = self._cover(
            start - self.window + 1, start + self.block - 1, self.key_blocks
        )
        return self._table(blocks, wanted)

    def queries_of_keys(self) -> MaskInfo:
        """For dk and dv: a column for each block of keys, listing blocks of queries."""
        start = self.block * np.arange(self.key_blocks) - self.history
        blocks, wanted = self._cover(start, start + self.block + self.window - 2, self.query_blocks)
        return self._table(blocks.T, wanted.T)

    def _cover(self, first: np.ndarray, last: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
        """Which of `count` blocks hold the tokens `first` to `last`, in rows of equal length."""
        first = np.maximum(first // self.block, 0)[:, None]
        last = np.minimum(last // self.block, count - 1)[:, None]
        blocks = first + np.arange((last - first).max() + 1)
        # A short row repeats its last block, which is then not fetched again.
        return np.clip(blocks, 0, np.maximum(last, 0)), blocks <= last

    def _table(self, blocks: np.ndarray, wanted: np.ndarray) -> MaskInfo:
        # Narrow types, because the tables live in scalar memory.
        return MaskInfo(
            data_next=blocks[None].astype(np.int16),
            mask_next=None,
            block_mask=wanted[None].astype(np.int8),
            partial_mask_blocks=None,
            q_sequence=self.history + np.arange(self.query_blocks * self.block, dtype=np.int32),
        )
